"""Gradient descent for one sigmoid neuron on one example."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from crossent._api.gradients import value_and_grad
from crossent.networks.model import SIGMOID_COSTS, DivergenceError


class Trajectory(NamedTuple):
    """Arrays with one entry for the initial state and one after each update."""

    weights: NDArray[Any]
    bias: NDArray[Any]
    logit: NDArray[Any]
    output: NDArray[Any]
    # ∂L/∂z.
    gradient: NDArray[Any]


def train_neuron(
    weights: ArrayLike,
    bias: float,
    *,
    loss: str = "cross-entropy",
    inputs: ArrayLike = 1.0,
    target: float = 0.0,
    learning_rate: float = 0.15,
    steps: int = 300,
) -> Trajectory:
    """Train a = σ(w·x + b) on one example with the "quadratic" or "cross-entropy" cost.

    >>> round(float(train_neuron(2.0, 2.0, loss="quadratic").output[-1]), 6)
    0.202848
    """
    if loss not in SIGMOID_COSTS:
        raise ValueError(f"loss must be one of {list(SIGMOID_COSTS)}, got {loss!r}.")
    if steps < 0 or not learning_rate > 0:
        raise ValueError(
            f"Expected learning_rate > 0 and steps >= 0, got {learning_rate} and {steps}."
        )
    if np.size(weights) != np.size(inputs):
        raise ValueError(
            f"Expected one weight per input, got {np.size(weights)} for {np.size(inputs)} inputs."
        )
    # The bias is the weight of one more input, which is always 1.
    x, parameters = np.append(inputs, 1.0), np.empty((steps + 1, np.size(weights) + 1))
    current = np.append(weights, float(bias))
    logits, gradients = np.empty((2, steps + 1))
    differentiate = value_and_grad(SIGMOID_COSTS[loss])
    with np.errstate(over="ignore", invalid="ignore"):
        for step in range(steps + 1):
            parameters[step], logits[step] = current, current @ x
            gradients[step] = differentiate([logits[step]], [float(target)])[1][0]
            current = current - learning_rate * gradients[step] * x
    if not np.isfinite(logits).all():
        raise DivergenceError(
            "w·x + b is not finite. Most likely the inputs or the learning rate are too large."
        )
    return Trajectory(parameters[:, :-1], parameters[:, -1], logits, expit(logits), gradients)
