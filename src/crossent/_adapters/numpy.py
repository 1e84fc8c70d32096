"""The adapter for NumPy arrays and everything that converts to them. It runs the CPU kernels."""

from functools import cache
from typing import Any

import numpy as np

from crossent._backends import linear as chunk_loop
from crossent._backends import rescaling
from crossent._backends.cpu import get_program
from crossent._backends.cpu.runtime.thread_count import get_default_thread_config
from crossent._backends.errors import raise_invalid_value
from crossent._call import Array, LinearCall, LossCall
from crossent._formulas.context import FLOAT_DTYPE_NAMES

_ARRAY_LIBRARY = rescaling.ArrayLibrary(np, np.asarray, np.asarray)
_INTEGER_KINDS = {"i": "int", "u": "int", "b": "bool"}


@cache
def get_dtype_kind(dtype: np.dtype[Any]) -> str:
    if not dtype.isnative:
        return ""
    return "float" if dtype.name in FLOAT_DTYPE_NAMES else _INTEGER_KINDS.get(dtype.kind, "")


def as_array(name: str, value: object, like: None = None) -> Array:
    if type(value) is np.ndarray and get_dtype_kind(value.dtype):
        return value
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise TypeError(
            f"{name} is a masked array, and its mask would be lost. Mask classes with -inf logits "
            "and rows with a sample_weight of 0."
        )
    try:
        array = np.asarray(value)
        if array.dtype == object and array.size:  # pandas' nullable columns convert to objects.
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if not get_dtype_kind(array.dtype):
        raise TypeError(f"{name} must hold real numbers of at most 64 bits, got {array.dtype}.")
    return array


def as_floats(name: str, value: object, like: None = None) -> Array:
    array = as_array(name, value)
    return array if get_dtype_kind(array.dtype) == "float" else array.astype(np.float64)


def to_numpy(array: Array) -> Array:
    return array


def get_backend_name(call: LossCall) -> str:
    return "cpu_kernels"


def rescale_weights(call: LossCall, *, reads_target: bool) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        operands = rescaling.rescale_weights(call, _ARRAY_LIBRARY, reads_target=reads_target)
    # Operations on 0-d arrays return NumPy scalars, which the kernels do not accept.
    return {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in operands.items()}


def evaluate(call: LossCall, derivatives: dict[str, Array] | None = None) -> Array:
    """Return the loss, and fill the arrays in `derivatives`, which have the call's shape."""
    if type(call) is LinearCall:
        return evaluate_linear(call)[0]
    loss = try_evaluate(call, derivatives)
    return raise_invalid_value(call) if loss is None else loss


def try_evaluate(call: LossCall, derivatives: dict[str, Array] | None = None) -> Array | None:
    """Like `evaluate`, but return None for an invalid value instead of locating it and raising."""
    operands = call.operands | derivatives if derivatives else call.operands
    loss_dtype = np.float64 if call.is_float64 else np.float32
    if call.reduction == "none" and "loss" not in operands:
        operands = operands | {"loss": np.empty(call.row_shape, loss_dtype)}
    layouts: list[Any] = [
        (name, x.dtype, x.shape, x.strides) if type(x) is np.ndarray else (name, type(x))
        for name, x in operands.items()
    ]
    program = get_program(call.formula, call.shape, call.axis, False, *layouts)
    # None makes the kernel divide the derivatives by the rows' total weight.
    gradient_divisor = None if derivatives and call.divides_by_weight else 1.0
    loss_sum, total_weight, is_invalid = program.run(
        tuple(operands.values()), get_default_thread_config, gradient_divisor
    )
    if is_invalid:
        return None
    if call.reduction == "none":
        return operands["loss"] if call.row_shape else operands["loss"][()]
    return loss_dtype(
        call.compute_mean(loss_sum, total_weight) if call.reduction == "mean" else loss_sum
    )


class _NumPyLinearBackend(chunk_loop.LinearBackend):
    def write_outputs(self, call: LossCall, outputs: dict[str, Array]) -> None:
        evaluate(call, outputs)

    def write_product(self, a: Array, b: Array, out: Array, *, add: bool) -> None:
        if add:
            out += a @ b
        else:
            np.matmul(a, b, out=out)


def evaluate_linear(
    call: LinearCall, grad_input_names: tuple[str, ...] = ()
) -> tuple[Array | tuple[Array, ...], list[Array]]:
    """Return the result, and the gradients of the named inputs."""
    with np.errstate(all="ignore"):
        linear_result = chunk_loop.evaluate_in_chunks(
            call, _NumPyLinearBackend(call), grad_input_names
        )
        for gradient in linear_result.gradients:
            gradient *= linear_result.scale
        pairs = zip(grad_input_names, linear_result.gradients, strict=True)
        gradients = [x.astype(call.operands[name].dtype, copy=False) for name, x in pairs]
    results = tuple(np.asarray(result)[()] for result in linear_result.results)
    return results if call.extras else results[0], gradients
