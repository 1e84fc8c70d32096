"""Validation of types, shapes and options for every framework. It never reads array data."""

import inspect
import operator
from collections.abc import Callable
from functools import wraps
from math import inf
from numbers import Real
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    ParamSpec,
    Protocol,
    SupportsIndex,
    TypeVar,
    cast,
    overload,
)

import numpy as np

from crossent import _adapters
from crossent._api.weight_guard import (
    guard_weights,
    needs_rescaling,
    rescale_for_retry,
    rescale_in_advance,
)
from crossent._backends.errors import InvalidValueError
from crossent._call import Array, LinearCall, LossCall, MeanRangeError

if TYPE_CHECKING:
    import jax
    import torch
    from numpy.typing import NDArray
    from torch.distributed import ProcessGroup as ProcessGroup
else:
    # Keeps the public annotations resolvable without importing PyTorch.
    type ProcessGroup = Any

_Parameters = ParamSpec("_Parameters")
_OtherParameters = ParamSpec("_OtherParameters")
_Call = TypeVar("_Call", bound=LossCall)
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class LossFunction(Protocol[_Parameters]):
    """A public loss. Its result belongs to the framework of its first argument."""

    @overload
    def __call__(
        self: "LossFunction[Concatenate[Any, _OtherParameters]]",
        prediction: "NDArray[Any]",
        /,
        *arguments: _OtherParameters.args,
        **options: _OtherParameters.kwargs,
    ) -> "NDArray[np.floating] | Any": ...

    @overload
    def __call__(
        self: "LossFunction[Concatenate[Any, _OtherParameters]]",
        prediction: "torch.Tensor",
        /,
        *arguments: _OtherParameters.args,
        **options: _OtherParameters.kwargs,
    ) -> "torch.Tensor": ...

    @overload
    def __call__(
        self: "LossFunction[Concatenate[Any, _OtherParameters]]",
        prediction: "jax.Array",
        /,
        *arguments: _OtherParameters.args,
        **options: _OtherParameters.kwargs,
    ) -> "jax.Array": ...

    @overload
    def __call__(self, *arguments: _Parameters.args, **options: _Parameters.kwargs) -> Array: ...

    def build_call(
        self, *arguments: _Parameters.args, **options: _Parameters.kwargs
    ) -> LossCall: ...


def loss_function(build_call: Callable[_Parameters, LossCall]) -> LossFunction[_Parameters]:
    """Wrap a function that validates its arguments into a `LossCall`, to return that call's loss.

    The wrapper exposes it as the attribute `build_call`, for `value_and_grad` and the drop-ins.
    """

    def build_guarded_call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> LossCall:
        return guard_weights(build_call(*arguments, **options))

    @wraps(build_call)
    def evaluate(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> Array:
        try:
            return _adapters.evaluate(build_guarded_call, arguments, options)
        except (MeanRangeError, InvalidValueError) as error:
            if not needs_rescaling(error):
                raise
        call = rescale_for_retry(build_call(*arguments, **options))
        return call.adapter.evaluate(call)

    evaluate.__annotations__ = build_call.__annotations__ | {"return": Array}
    # Without `__signature__`, `help` follows `__wrapped__` and shows `LossCall` as the return type.
    signature = inspect.signature(build_call).replace(return_annotation=Array)
    vars(evaluate).update(__signature__=signature, build_call=build_call)
    return cast("LossFunction[_Parameters]", evaluate)


def create_call(formula: str, logits: Array, other: Array = None) -> LossCall:
    """Create a call on `logits`. `other` selects the framework if `logits` is not a tensor."""
    adapter, reference_array = _adapters.select_adapter(logits, other)
    logits = adapter.as_floats("logits", logits, reference_array)
    return LossCall(adapter, formula, {"logits": logits}, tuple(logits.shape), None, "sum")


def convert_operand(call: LossCall, name: str, value: Array) -> Array:
    return call.adapter.as_array(name, value, call.operands[call.inputs[0]])


def set_axis(call: LossCall, axis: int, name: str = "logits") -> None:
    rank = len(call.shape)
    axis = validate_int("axis", axis)
    if not -rank <= axis < rank:
        raise ValueError(f"axis={axis} is out of range for {name} of shape {call.shape}.")
    call.axis = axis % rank
    if call.shape[axis] == 0:
        raise ValueError(f"{name} must have size >= 1 along axis={axis}, got shape {call.shape}.")


def validate_int(name: str, value: SupportsIndex) -> int:
    if type(value) is int:
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None


def is_number(value: object) -> bool:
    return isinstance(value, float | int | Real) or (type(value) is np.ndarray and not value.ndim)


def validate_float(
    name: str, value: float, *, positive: bool = False, max_value: float = inf
) -> float:
    """Return `value` as a float, if it is finite and in [0, max_value]."""
    if not is_number(value):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}.")
    if not (0 <= value <= max_value and value < inf) or (positive and value == 0):
        domain = "positive and finite" if positive else "non-negative and finite"
        raise ValueError(
            f"{name} is {value}, but must be {domain if max_value == inf else 'in [0, 1]'}."
        )
    return float(value)


def add_float_option(
    call: LossCall, name: str, value: float | None, neutral_value: float, *, max_value: float = inf
) -> None:
    """Add an option unless it equals `neutral_value`, so that the kernel omits its code."""
    if value is None:
        return
    value = validate_float(name, value, max_value=max_value)
    if value != neutral_value:
        call.operands[name] = value


def add_loss_factor(call: LossCall, name: str, value: float, neutral_value: float) -> None:
    """Add an option that multiplies a term of the loss, and so must fit the compute dtype."""
    add_float_option(call, name, value, neutral_value)
    if call.operands.get(name, neutral_value) > _MAX_FLOAT32 and not call.is_float64:
        raise ValueError(f"{name} is {value}, but must be finite in float32.")


def add_softmax_options(
    call: LossCall, axis: int, softcap: float | None, temperature: float, logit_scale: float = 1.0
) -> None:
    """Add `axis`, `softcap` and `temperature`. The caller has validated `logit_scale`."""
    set_axis(call, axis)
    if softcap is None and type(temperature) is float and temperature == logit_scale == 1.0:
        return
    # For logit_scale s, c·tanh(s·z/c)/T equals a softcap of c/s with a temperature of T/s.
    temperature = (
        1.0 if temperature is None else validate_float("temperature", temperature, positive=True)
    )
    temperature, operands = temperature / logit_scale, call.operands
    limit, min_temperature = (2.0**900, 1e-280) if call.is_float64 else (2.0**100, 1e-30)
    if call.formula == "softmax_kl":
        # Its gradients omit probabilities that underflow, which a lower temperature would magnify.
        min_temperature = 1e-8 if call.is_float64 else 1e-4
    if temperature < min_temperature:
        name = "temperature" if logit_scale == 1 else "temperature/logit_scale"
        dtype = "float64" if call.is_float64 else "float32"
        raise ValueError(f"{name} is {temperature}, but must be >= {min_temperature} in {dtype}.")
    is_extreme = not 2.0**-10 <= temperature <= limit
    if softcap is not None:
        softcap = validate_float("softcap", softcap, positive=True) / logit_scale
        operands["softcap"] = softcap
        is_extreme = is_extreme or not 2.0**-60 <= softcap <= 2.0**16 * min(temperature, 1.0)
    if temperature != 1:
        operands["temperature"] = temperature
    if is_extreme:
        _split_option(call, "temperature", temperature, limit)
        if softcap is not None:
            _split_option(call, "softcap", softcap, limit)


def _split_option(call: LossCall, name: str, value: float, limit: float) -> None:
    """Store an option as two factors in [1/limit, limit], which fit the compute dtype.

    A `value` beyond their product's range is clamped, which changes no result.
    """
    call.operands[name] = first_factor = min(max(value, 1 / limit), limit)
    call.operands[f"{name}_scale"] = min(max(value / first_factor, 1 / limit), limit)


def add_logits_shaped_operand(call: LossCall, name: str, value: Array) -> None:
    if tuple(value.shape) != call.shape:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must have the logits' shape {call.shape}."
        )
    call.operands[name] = value


def add_softmax_target(call: LossCall, target: Array, ignore_index: int | None) -> None:
    target = convert_operand(call, "target", target)
    kind, shape = call.adapter.get_dtype_kind(target.dtype), tuple(target.shape)
    if kind == "int" and shape == call.row_shape:
        call.operands["labels"] = target
        if ignore_index is not None:
            call.operands["ignore_index"] = validate_int("ignore_index", ignore_index)
    elif kind == "float" and shape == call.shape:
        call.operands["target"] = target
    else:
        hint = ""
        if shape in (call.row_shape, call.shape):
            hint = f" Convert it to {'floats' if shape == call.shape else 'integers'}."
        raise ValueError(
            f"target is {target.dtype} of shape {shape}. For logits of shape {call.shape} with "
            f"axis={call.axis} it must be integer class indices of shape {call.row_shape}, or "
            f"float probabilities of shape {call.shape}.{hint}"
        )


def add_cross_entropy_options(
    call: LossCall, class_weight: Array, label_smoothing: float, z_loss: float, *, is_sharded: bool
) -> None:
    assert call.axis is not None
    if is_sharded and "labels" not in call.operands:
        raise ValueError("process_group requires integer class indices as target.")
    if class_weight is not None and is_sharded:
        # Its length is validated after the ranks have exchanged their class counts.
        call.operands["class_weight"] = convert_operand(call, "class_weight", class_weight)
    elif class_weight is not None:
        add_vector_operand(call, "class_weight", class_weight, call.shape[call.axis], "class")
    if label_smoothing:
        add_float_option(call, "label_smoothing", label_smoothing, 0.0, max_value=1.0)
    if z_loss:
        add_loss_factor(call, "z_loss", z_loss, 0.0)


def shard_call(call: _Call, process_group: ProcessGroup) -> _Call:
    if not hasattr(call.adapter, "shard_call"):
        raise TypeError("process_group requires PyTorch tensors.")
    if type(call) is not LinearCall:
        call = rescale_in_advance(call)
    return cast(_Call, call.adapter.shard_call(call, process_group))


def add_vector_operand(
    call: LossCall, name: str, value: Array, length: int, entry_name: str
) -> None:
    value = convert_operand(call, name, value)
    if tuple(value.shape) != (length,):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must have shape ({length},), with one "
            f"value per {entry_name}."
        )
    call.operands[name] = value


def add_weight_operand(
    call: LossCall, name: str, weight: Array, *, allow_scalar: bool = False
) -> None:
    """Require equal ranks: broadcasting would align per-row weights with the last axis."""
    weight = convert_operand(call, name, weight)
    shape, loss_shape = tuple(weight.shape), call.row_shape
    is_broadcastable = len(shape) == len(loss_shape) and all(
        n == 1 or n == m for n, m in zip(shape, loss_shape, strict=True)
    )
    if not is_broadcastable and (shape or not allow_scalar):
        raise ValueError(
            f"{name} has shape {shape}, but must have the rank of the unreduced loss "
            f"{loss_shape}, each dimension equal or 1."
            f"{_format_reshape_hint(name, shape, loss_shape)}"
        )
    call.operands[name] = weight


def _format_reshape_hint(name: str, shape: tuple[int, ...], loss_shape: tuple[int, ...]) -> str:
    sizes = tuple(size for size in shape if size != 1)
    offsets = [
        i
        for i in range(len(loss_shape) - len(sizes) + 1)
        if loss_shape[i : i + len(sizes)] == sizes
    ]
    shapes = {(1,) * i + sizes + (1,) * (len(loss_shape) - i - len(sizes)): None for i in offsets}
    return f" Use {' or '.join(f'{name}.reshape({s})' for s in shapes)}." if shapes else ""


def set_reduction(call: LossCall, sample_weight: Array, reduction: str, divisor: Array) -> LossCall:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}.')
    call.reduction = reduction
    if sample_weight is not None:
        add_weight_operand(call, "sample_weight", sample_weight)
    if divisor is not None:
        if reduction != "mean":
            raise ValueError(f'divisor requires reduction="mean", got reduction={reduction!r}.')
        divisor = (
            validate_float("divisor", divisor)
            if is_number(divisor)
            else convert_operand(call, "divisor", divisor)
        )
        if not isinstance(divisor, float) and divisor.ndim:
            raise ValueError(f"divisor must be a number or 0-d, got shape {tuple(divisor.shape)}.")
        call.operands["divisor"] = divisor
    if type(call) is LinearCall:
        call.operands = rescale_in_advance(call).operands
    return call
