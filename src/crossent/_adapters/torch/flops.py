"""The FLOP counts of the linear losses' operators, for `torch.utils.flop_counter`."""

from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

import crossent._adapters.torch.linear  # Registers an operator.
import crossent._adapters.torch.linear_kernels  # noqa: F401 - registers operators
from crossent._adapters.torch.internals import get_active_flop_counters
from crossent._adapters.torch.schema import CALL_SCHEMA, unpack_call

_CALL_ARGUMENT_COUNT = len(CALL_SCHEMA.split(","))


def _count_matmul_flops(arguments: tuple[Any, ...], matmul_count: int) -> int:
    """Ignored rows are counted."""
    call = unpack_call(*arguments[-_CALL_ARGUMENT_COUNT:])
    feature_count: int = call.operands["weight"].shape[1]
    return 2 * prod(call.shape) * feature_count * matmul_count


def _count_matrix_gradients(grad_input_names: str) -> int:
    return len({"hidden", "weight"} & set(grad_input_names.split()))


def _count_loop_flops(names: str, *arguments: Any, out_val: object = None) -> int:
    return _count_matmul_flops(arguments, 1 + _count_matrix_gradients(names))


def _count_forward_flops(names: str, *arguments: Any, out_val: object = None) -> int:
    """Forward and backward count as the plain linear layer does, whatever their schedule."""
    return _count_matmul_flops(arguments, 1)


def _count_backward_flops(names: str, *arguments: Any, out_val: object = None) -> int:
    return _count_matmul_flops(arguments, _count_matrix_gradients(names))


_FORMULAS = {
    torch.ops.crossent.linear: _count_loop_flops,
    torch.ops.crossent.linear_forward: _count_forward_flops,
    torch.ops.crossent.linear_backward: _count_backward_flops,
}
for operator, formula in _FORMULAS.items():
    register_flop_formula(operator, get_raw=True)(formula)


def update_active_counters() -> None:
    """A counter copies the registry when it is created, which may precede this module's import."""
    for counter in get_active_flop_counters():
        counter.flop_registry = _FORMULAS | counter.flop_registry
