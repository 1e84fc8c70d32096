"""The kernel that turns the programs' partial sums into the reduced loss."""

from functools import partial

import triton
import triton.language as tl

from crossent._backends.triton.source import generate_function
from crossent._backends.triton.spec import TOTAL_WEIGHT_INDEX
from crossent._formulas.context import ElementwiseOps, Value
from crossent._formulas.weighting import reduce_mean

_BLOCK_SIZE = tl.constexpr(2048)
_TOTAL_WEIGHT_INDEX = tl.constexpr(TOTAL_WEIGHT_INDEX)


@partial(generate_function, is_float64=True)
def compute_mean(ops: ElementwiseOps, total: Value, divisor: Value, empty_mean: Value) -> Value:
    mean = reduce_mean(ops, lambda x: x, total, divisor, 0.0)
    return mean + ops.where(divisor == 0, empty_mean, 0.0)


@triton.jit
def sum_partials(pointer: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros([_BLOCK_SIZE], tl.float64)
    for start in range(0, count, _BLOCK_SIZE):
        indices = start + tl.arange(0, _BLOCK_SIZE)
        total += tl.load(pointer + indices, indices < count, 0.0)
    return tl.sum(total)


@triton.jit(do_not_specialize=["divisor_pointer"])
def reduce_loss(
    loss: tl.tensor,
    saved: tl.tensor,
    loss_sums: tl.tensor,
    weight_sums: tl.tensor | None,
    divisor_pointer: tl.tensor | None,
    divisor: tl.float64,
    empty_mean: tl.float64,
    loss_sum_count: tl.int32,
    weight_sum_count: tl.int32,
) -> None:
    """Divide by the sum of `weight_sums`, else by `divisor_pointer`'s value, else by `divisor`."""
    if weight_sums is not None:
        total_weight = sum_partials(weight_sums, weight_sum_count)
    elif divisor_pointer is not None:
        total_weight = tl.load(divisor_pointer).to(tl.float64)
    else:
        total_weight = tl.full([], divisor, tl.float64)
    total = sum_partials(loss_sums, loss_sum_count)
    tl.store(loss, compute_mean(total, total_weight, tl.full([], empty_mean, tl.float64)))
    tl.store(saved + _TOTAL_WEIGHT_INDEX, total_weight)
