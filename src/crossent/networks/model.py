"""Network parameters, inference and training examples.

Users' pickles name `Parameters` in this module, so it has no leading underscore.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.special import log_expit

from crossent._api.losses import sigmoid_cross_entropy, sigmoid_quadratic, softmax_cross_entropy
from crossent.networks.compiled._activations import ACTIVATIONS as ACTIVATIONS
from crossent.networks.compiled._activations import apply_activation

LOSSES: dict[str, Callable[..., Any]] = {
    "softmax": softmax_cross_entropy,
    "sigmoid": sigmoid_cross_entropy,
    "quadratic": sigmoid_quadratic,
}
# The costs of models that have only sigmoid outputs: the neuron and the autoencoder.
SIGMOID_COSTS: dict[str, Callable[..., Any]] = {
    "quadratic": sigmoid_quadratic,
    "cross-entropy": sigmoid_cross_entropy,
}
# Rows per inference block: enough to amortize reading the weights.
_BLOCK_ROWS = 2048


class DivergenceError(ValueError):
    """Training overflowed, or its cost grew excessively. The message names the likely cause.

    Examples:
        >>> from crossent.networks import DivergenceError, NetworkClassifier
        >>> model = NetworkClassifier(solver="sgd", learning_rate=1e300, random_state=0)
        >>> try:
        ...     model.fit(np.eye(2), [0, 1])
        ... except DivergenceError as error:
        ...     print("too high" in str(error))
        True
    """


class Parameters(NamedTuple):
    """Each layer's weights, of shape (fan_in, units), and biases, of shape (units,)."""

    weights: list[NDArray[Any]]
    biases: list[NDArray[Any]]

    def list_arrays(self) -> list[NDArray[Any]]:
        return self.weights + self.biases


def compute_layer_logits(
    inputs: NDArray[Any], weights: NDArray[Any], biases: NDArray[Any]
) -> NDArray[Any]:
    """Return inputs·weights + biases, of shape (rows, units)."""
    logits: NDArray[Any] = inputs @ weights
    logits += biases
    return logits


def initialize_parameters(
    sizes: Sequence[int],
    init: str,
    activation: str,
    random_state: np.random.RandomState,
    dtype: DTypeLike,
) -> Parameters:
    """Draw initial parameters.

    "normal" uses N(0, 1), and "scaled" preserves the variance of the activations from layer to
    layer.
    """
    parameters = Parameters([], [])
    for layer, (inputs, units) in enumerate(pairwise(sizes)):
        weights, biases = random_state.standard_normal((inputs, units)), np.zeros(units)
        if init == "normal":
            biases = random_state.standard_normal(units)
        else:
            # A ReLU halves the second moment of its input.
            weights *= sqrt((2 if layer and activation == "relu" else 1) / inputs)
        parameters.weights.append(weights.astype(dtype))
        parameters.biases.append(biases.astype(dtype))
    return parameters


class Examples(NamedTuple):
    """The `rows` of the C-contiguous `inputs`, each with a target and a positive weight."""

    inputs: NDArray[Any]
    rows: NDArray[np.intp]
    # int64 class indices for softmax, otherwise bool of shape (len(rows), outputs).
    targets: NDArray[Any]
    weights: NDArray[np.float64]

    def select_rows(self, indices: NDArray[np.intp] | NDArray[np.bool_]) -> Examples:
        return Examples(
            self.inputs, self.rows[indices], self.targets[indices], self.weights[indices]
        )


class Network(NamedTuple):
    """The parameters, with keys of `ACTIVATIONS` and `LOSSES`."""

    parameters: Parameters
    activation: str
    loss: str

    @property
    def formula(self) -> str:
        return LOSSES[self.loss].__name__

    def compute_logits(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Map `inputs` of shape (rows, features) to logits of shape (rows, outputs)."""
        if len(inputs) > _BLOCK_ROWS:
            starts = range(0, len(inputs), _BLOCK_ROWS)
            return np.concatenate(
                [self.compute_logits(inputs[start : start + _BLOCK_ROWS]) for start in starts]
            )
        *hidden, last = zip(*self.parameters, strict=True)
        for layer in hidden:
            inputs = apply_activation(self.activation, compute_layer_logits(inputs, *layer))
        return compute_layer_logits(inputs, *last)

    def compute_log_probabilities(self, logits: NDArray[Any]) -> NDArray[Any]:
        """Return log-probabilities of exclusive classes. Sigmoid outputs are normalized."""
        scores = logits if self.loss == "softmax" else log_expit(logits)
        # The loss of the top class stays accurate when its probability rounds to 1.
        top_class = scores.argmax(axis=1)
        log_probs: NDArray[Any] = scores - scores[np.arange(len(scores)), top_class][:, None]
        log_probs -= softmax_cross_entropy(scores, top_class, reduction="none")[:, None]
        return log_probs

    def compute_cost(self, logits: NDArray[Any], examples: Examples) -> float:
        """Return the loss summed over outputs and averaged over examples, without the L2 term."""
        costs = LOSSES[self.loss](logits, examples.targets, reduction="none")
        return float(np.average(costs.reshape(len(logits), -1).sum(1), weights=examples.weights))
