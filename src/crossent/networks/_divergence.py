"""Detect diverged training and diagnose the likely cause."""

import numpy as np

from crossent.networks.compiled.trainer import OptimizerSettings
from crossent.networks.model import DivergenceError, Examples, Network

# Bounded activations keep a diverged network's cost finite, so also detect growth by this factor.
_GROWTH_LIMIT = 100
# Standardised inputs seldom exceed this.
_LARGE_INPUT = 50


def check_divergence(
    network: Network,
    cost: float,
    initial_cost: float,
    epoch: int,
    examples: Examples,
    settings: OptimizerSettings,
) -> None:
    """Raise `DivergenceError` on overflow, or if `cost` has grown by `_GROWTH_LIMIT`.

    The baseline is the larger of `initial_cost` and the cost of a uniform prediction, so that a
    nearly converged network does not cause false positives.
    """
    output_count = len(network.parameters.biases[-1])
    uniform_cost = np.log(output_count) if network.loss == "softmax" else output_count * np.log(2)
    if not np.isfinite(cost) or not all(
        np.isfinite(x).all() for x in network.parameters.list_arrays()
    ):
        symptom = "the cost or the parameters overflowed"
    elif cost > _GROWTH_LIMIT * max(initial_cost, uniform_cost):
        symptom = f"the cost rose from about {initial_cost:.3g} to {cost:.3g}"
    else:
        return
    rate, max_input = settings.learning_rate, max(examples.inputs.max(), -examples.inputs.min())
    if settings.solver == "sgd" and rate * settings.decay > 1:
        cause = (
            "l2 is too large: each step multiplies the weights by "
            f"{1 - rate * settings.decay:.3g}. Lower l2 or the learning rate"
        )
    elif max_input > _LARGE_INPUT:
        cause = (
            f"the inputs are not scaled: they reach {max_input:.3g}. Standardise them, or lower "
            f"the learning rate from {rate:g}"
        )
    else:
        cause = f"the learning rate, {rate:g}, is too high. Reduce it at least tenfold"
    raise DivergenceError(f"Training diverged in epoch {epoch}: {symptom}. Most likely {cause}.")
