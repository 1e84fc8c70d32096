"""Packing a call into the argument types that a registered operator accepts.

A packed call is the formula, the operands' names (tensors first, joined by spaces), the tensors,
the options, the shape, the axis and the reduction. Programs saved by torch.export contain it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossent._adapters.torch import arrays, checks
from crossent._call import LinearCall, LossCall
from crossent._formulas.operands import FLOAT_ARGUMENT_NAMES, WEAK_SCALAR_NAMES

CALL_SCHEMA = (
    "str formula, str names, Tensor[] tensors, Scalar[] options, "
    "SymInt[] shape, int? axis, str reduction"
)
TENSORS_INDEX = 2


def pack_call(call: LossCall) -> tuple[Any, ...]:
    # As a Python number, an option that changes from step to step would recompile each time.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    call = call.with_operands(dict(call.operands))
    for name, x in list(call.operands.items()):
        if isinstance(x, float) and name in FLOAT_ARGUMENT_NAMES:
            call.operands[name] = one * x
    tensors = {name: x for name, x in call.operands.items() if isinstance(x, Tensor)}
    options = {name: x for name, x in call.operands.items() if name not in tensors}
    names = " ".join([*tensors, *options])
    values = list(tensors.values()), list(options.values())
    return call.formula, names, *values, list(call.shape), call.axis, call.reduction


def unpack_call(*packed: Any) -> Any:
    """Return a `LossCall` or a `LinearCall`, without reading a tensor."""
    formula, names, tensors, options, shape, axis, reduction = packed
    operands = dict(zip(names.split(), [*tensors, *options], strict=True))
    call_type = LinearCall if "hidden" in operands else LossCall
    # The call has its route already. Of the adapter it needs only `to_numpy`, for error messages.
    return call_type(arrays, formula, operands, tuple(shape), axis, reduction)


def unpack_for_launch(*packed: Any) -> Any:
    """Like `unpack_call`, but check the storages and convert the wrapped options to numbers."""
    call = unpack_call(*packed)
    checks.check_storages(call.operands, packed[TENSORS_INDEX])
    is_on_cpu = call.operands[call.inputs[0]].is_cpu
    for name, x in list(call.operands.items()):
        # CPU kernels read a wrapped per-row operand as a tensor.
        if isinstance(x, Tensor) and (name in WEAK_SCALAR_NAMES or (x.is_cpu and not is_on_cpu)):
            call.operands[name] = x.item()
    return call


def get_non_tensor_gradients(packed: Sequence[Any]) -> list[list[Tensor] | None]:
    """Return what an operator's backward must return for the arguments after the tensors.

    Autograd takes an empty list for a list of tensors, and expects an empty list for it.
    """
    return [[] if x == [] else None for x in packed[TENSORS_INDEX + 1 :]]


def pack_gradients(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Return an operator's gradient for each argument of the packed call."""
    return None, None, gradients, *ctx.non_tensor_gradients
