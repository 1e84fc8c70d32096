"""Hidden-layer activations and their derivatives, for training and prediction.

Compiled code passes arrays by address. Their sizes are multiples of the vector width.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from crossent._backends.cpu.codegen.ir import VectorBuilder, VectorValue
from crossent._backends.cpu.codegen.ops import VectorOps
from crossent._backends.cpu.runtime.compile import compile_cached
from crossent._formulas.context import ElementwiseOps, Value
from crossent._formulas.numerics import compute_sigmoid_pair
from crossent.networks.compiled._vectors import (
    SOURCE_DIGEST,
    VECTOR_BYTES,
    to_pointer,
    vector_intrinsic,
)


class _Activation(NamedTuple):
    output: Callable[[ElementwiseOps, Value], Value]
    derivative_from_output: Callable[[ElementwiseOps, Value], Value]


def _compute_tanh(ops: ElementwiseOps, z: Value) -> Value:
    exp_minus_one = ops.expm1(-2 * ops.abs(z))
    return ops.where(z < 0, exp_minus_one, -exp_minus_one) / (2 + exp_minus_one)


ACTIVATIONS = {
    "sigmoid": _Activation(
        lambda ops, z: compute_sigmoid_pair(ops, z)[0], lambda ops, a: a * (1 - a)
    ),
    "tanh": _Activation(_compute_tanh, lambda ops, a: (1 - a) * (1 + a)),
    "relu": _Activation(
        lambda ops, z: ops.clamp_min(z, 0.0), lambda ops, a: ops.where(a > 0, 1.0, 0.0)
    ),
}


def get_activation_index(activation: str) -> int:
    """Return the `activation_index` that selects this activation in compiled code."""
    return list(ACTIVATIONS).index(activation)


def _emit_activation_loops(
    builder: VectorBuilder, activation_index: VectorValue, count: VectorValue
) -> Iterator[tuple[_Activation, VectorValue]]:
    """Emit one loop per activation, each guarded by a test of `activation_index`."""
    for candidate_index, activation in enumerate(ACTIVATIONS.values()):
        with (
            builder.llvm.if_then((activation_index == candidate_index).value),
            builder.for_range(0, count, builder.width) as index,
        ):
            yield activation, index


@vector_intrinsic
def activate_in_place(
    builder: VectorBuilder, activation_index: VectorValue, values: VectorValue, count: VectorValue
) -> None:
    for activation, index in _emit_activation_loops(builder, activation_index, count):
        element = to_pointer(values).offset_by(index)
        element.store(activation.output(VectorOps(builder), element.load()))


@vector_intrinsic
def multiply_by_derivative(
    builder: VectorBuilder,
    activation_index: VectorValue,
    deltas: VectorValue,
    outputs: VectorValue,
    count: VectorValue,
) -> None:
    for activation, index in _emit_activation_loops(builder, activation_index, count):
        derivative = activation.derivative_from_output(
            VectorOps(builder), to_pointer(outputs).offset_by(index).load()
        )
        element = to_pointer(deltas).offset_by(index)
        element.store(element.load() * derivative)


def apply_activation(activation: str, logits: NDArray[Any]) -> NDArray[Any]:
    """Apply the activation to float32 or float64 `logits`, in place if they are contiguous."""
    values = np.ascontiguousarray(logits)
    tail_buffer = np.zeros(VECTOR_BYTES // values.itemsize, values.dtype)
    _compile_activation(values.dtype)(
        get_activation_index(activation), values.reshape(-1), tail_buffer
    )
    return values


@cache
def _compile_activation(dtype: np.dtype[Any]) -> Any:
    dtype_tag = dtype.type(0)

    def activate_array(
        activation_index: int, values: NDArray[Any], tail_buffer: NDArray[Any]
    ) -> None:
        """Process the remainder that is shorter than a vector in `tail_buffer`."""
        tail_start = len(values) - len(values) % len(tail_buffer)
        activate_in_place(dtype_tag, activation_index, np.int64(values.ctypes.data), tail_start)
        for index in range(tail_start, len(values)):
            tail_buffer[index - tail_start] = values[index]
        activate_in_place(
            dtype_tag, activation_index, np.int64(tail_buffer.ctypes.data), len(tail_buffer)
        )
        for index in range(tail_start, len(values)):
            values[index] = tail_buffer[index - tail_start]

    array, variant = numba.from_dtype(dtype)[::1], (SOURCE_DIGEST, dtype.name)
    signature = numba.int64, array, array
    return compile_cached(numba.njit, signature, activate_array, variant, nogil=True)
