"""The training loop. Options are runtime arguments, so it is compiled once per dtype."""

from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from crossent._backends.cpu.runtime.compile import compile_cached
from crossent._backends.cpu.runtime.intrinsics import as_int64_pointer, jit_internal
from crossent._backends.cpu.runtime.scheduler import run_plan
from crossent.networks.compiled._activations import activate_in_place, multiply_by_derivative
from crossent.networks.compiled._elementwise import (
    MEAN_DECAY,
    SQUARE_DECAY,
    apply_adam_update,
    copy_transposed,
)
from crossent.networks.compiled._gemm import IndexedMatrix, Workers, gemm, transpose_matrix
from crossent.networks.compiled._vectors import SOURCE_DIGEST

# A layer's sizes and array addresses. Array rows are padded from `units` to `width` elements.
LAYER_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("units", "width"),
            *("weights", "biases", "weight_gradient", "bias_gradient", "transposed"),
            *("outputs", "deltas", "row_offsets"),
        )
    ]
)


class LoopConfig(NamedTuple):
    """Arguments that are constant across steps. Arrays are passed as integer addresses."""

    workers: Workers
    activation: int
    learning_rate: float
    # λ/n. The L2 term adds decay·weight to the weight's gradient.
    decay: float
    use_adam: bool
    # Four flat arrays of `parameter_count` elements, each covering all layers.
    parameter_count: int
    parameters: int
    gradients: int
    means: int
    squares: int
    examples: int
    feature_count: int
    # Byte offsets of consecutive elements, and a vector of ones as the input of the biases.
    column_offsets: int
    ones: int
    # The loss kernel's packed operand addresses, and its worker entry point.
    loss_args: int
    loss_worker: int


@jit_internal
def _as_indexed_matrix(config: LoopConfig, layer: Any, start: int, row_count: int) -> IndexedMatrix:
    return IndexedMatrix(start, layer.row_offsets, row_count, config.column_offsets, layer.units)


@jit_internal
def _run_forward(
    dtype_tag: np.floating, config: LoopConfig, layers: NDArray[np.void], inputs: IndexedMatrix
) -> None:
    for index in range(len(layers)):
        layer = layers[index]
        out, width = layer.outputs, layer.width
        gemm(config.workers, out, 1.0, layer.biases, 0, 1.0, inputs, layer.weights, width)
        if index < len(layers) - 1:
            activate_in_place(dtype_tag, config.activation, out, inputs.row_count * width)
        inputs = _as_indexed_matrix(config, layer, out, inputs.row_count)


@jit_internal
def _update_parameters(
    config: LoopConfig,
    layer: Any,
    values: int,
    gradient: int,
    inputs: IndexedMatrix,
    decay: float,
) -> None:
    """Compute the gradient decay·values + inputsᵀ·deltas. SGD fuses it into the update."""
    out, beta, alpha = gradient, decay, 1.0
    if not config.use_adam:
        out, beta, alpha = values, 1 - config.learning_rate * decay, -config.learning_rate
    width = layer.width
    gemm(
        config.workers,
        out,
        beta,
        values,
        width,
        alpha,
        transpose_matrix(inputs),
        layer.deltas,
        width,
    )


@jit_internal
def _run_backward(
    dtype_tag: np.floating, config: LoopConfig, layers: NDArray[np.void], batch: IndexedMatrix
) -> None:
    row_count = batch.row_count
    ones = IndexedMatrix(config.ones, config.column_offsets, row_count, config.column_offsets, 1)
    for index in range(len(layers) - 1, -1, -1):
        layer, inputs = layers[index], batch
        if index > 0:
            previous_layer = layers[index - 1]
            inputs = _as_indexed_matrix(config, previous_layer, previous_layer.outputs, row_count)
            deltas = _as_indexed_matrix(config, layer, layer.deltas, row_count)
            out, width = previous_layer.deltas, previous_layer.width
            copy_transposed(dtype_tag, layer.transposed, layer.weights, width, layer.width)
            # beta is 0, so `base` can be any finite row.
            base = previous_layer.biases
            gemm(config.workers, out, 0.0, base, 0, 1.0, deltas, layer.transposed, width)
            multiply_by_derivative(
                dtype_tag, config.activation, out, previous_layer.outputs, row_count * width
            )
        _update_parameters(
            config, layer, layer.weights, layer.weight_gradient, inputs, config.decay
        )
        _update_parameters(config, layer, layer.biases, layer.bias_gradient, ones, 0.0)


@jit_internal
def _apply_adam_step(dtype_tag: np.floating, config: LoopConfig, step: int) -> None:
    rate = config.learning_rate / (1 - MEAN_DECAY ** float(step))
    correction = (1 - SQUARE_DECAY ** float(step)) ** -0.5
    arrays = config.parameters, config.gradients, config.means, config.squares
    apply_adam_update(dtype_tag, *arrays, config.parameter_count, rate, correction)


def _run_steps(
    dtype_tag: np.floating,
    config: LoopConfig,
    layers: NDArray[np.void],
    plan: int,
    row_count: int,
    batch_count: int,
    example_offsets: int,
    targets: int,
    target_stride: int,
    weights: int,
    weight_stride: int,
    step_count: int,
    is_training: bool,
) -> float:
    """Return the summed cost of `batch_count` batches, updating after each if `is_training`.

    `example_offsets`, `targets` and `weights` are the addresses of arrays in batch order.
    """
    packed_args, total = as_int64_pointer(config.loss_args), 0.0
    for batch_index in range(batch_count):
        first_row = batch_index * row_count
        offsets = example_offsets + 8 * first_row
        batch = IndexedMatrix(
            config.examples, offsets, row_count, config.column_offsets, config.feature_count
        )
        _run_forward(dtype_tag, config, layers, batch)
        packed_args[0] = targets + first_row * target_stride
        packed_args[1] = weights + first_row * weight_stride
        total += run_plan(plan, config.loss_args, float(row_count), config.loss_worker, 0, 1)[0]
        if is_training:
            _run_backward(dtype_tag, config, layers, batch)
            if config.use_adam:
                _apply_adam_step(dtype_tag, config, step_count + batch_index + 1)
    return total


@cache
def compile_training_loop(dtype: np.dtype[Any], config_type: Any) -> Any:
    """Compile `_run_steps`. The compiled function releases the GIL."""
    layers = numba.from_dtype(LAYER_DTYPE)[::1]
    signature = numba.from_dtype(dtype), config_type, layers, *[numba.int64] * 9, numba.boolean
    variant = SOURCE_DIGEST, dtype.name
    return compile_cached(numba.njit, signature, _run_steps, variant, nogil=True)
