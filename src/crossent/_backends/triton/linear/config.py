"""What a linear call asks of the kernels, derived from its shapes and options alone."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Literal

from torch import Tensor

from crossent._backends.layout import round_up
from crossent._backends.triton.linear.schedule import Kind, Problem
from crossent._call import LinearCall

# How the logits' gradient relates to E: as a multiple of it, or with one of two further terms.
Form = Literal["plain", "smoothing", "entropy"]

# TMA needs row strides that are multiples of 16 bytes.
FEATURE_ALIGNMENT = 8
# Beyond this factor from 1, the kernels' float32 rates would leave the normal range.
_MAX_OPTION = 1e15


def is_supported(call: LinearCall) -> bool:
    """Whether the kernels compute this call, given a suitable device and dtype."""
    return (
        "labels" in call.operands
        and prod(call.row_shape) > 0
        and call.operands["weight"].numel() > 0
        and all(
            1 / _MAX_OPTION < call.operands.get(name, 1.0) < _MAX_OPTION
            for name in ("softcap", "temperature")
        )
    )


def get_form(call: LinearCall) -> Form:
    if "entropy" in call.extras:
        return "entropy"
    return "smoothing" if "label_smoothing" in call.operands else "plain"


def count_statistics(call: LinearCall) -> int:
    """The number of leading rows of the statistics table that the call uses."""
    return {"plain": 2 + len(call.extras), "entropy": 4, "smoothing": 6}[get_form(call)]


def has_readable_rows(matrix: Tensor) -> bool:
    """Whether a (..., features) tensor is a matrix of aligned rows without being copied."""
    *sizes, feature_count = matrix.shape
    *strides, feature_stride = matrix.stride()
    dimensions = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    row_stride = dimensions[-1][1] if dimensions else feature_count
    return bool(
        feature_stride == 1
        and row_stride >= feature_count
        and not any(
            x % FEATURE_ALIGNMENT
            for x in (feature_count, row_stride, matrix.data_ptr() // matrix.itemsize)
        )
        and all(outer[1] == prod(inner) for outer, inner in pairwise(dimensions))
    )


def to_readable_rows(matrix: Tensor) -> Tensor:
    feature_count = matrix.shape[-1]
    if not has_readable_rows(matrix):
        padded = matrix.new_empty((*matrix.shape[:-1], round_up(feature_count, FEATURE_ALIGNMENT)))
        padded[..., :feature_count], padded[..., feature_count:] = matrix, 0
        matrix = padded
    return matrix.view(-1, matrix.shape[-1])


def build_problem(
    call: LinearCall, grad_input_names: Sequence[str], *, can_store: bool, is_eager: bool
) -> Problem:
    """`can_store` lets forward hold large buffers. With `is_eager`, backward may modify them."""
    operands, form = call.operands, get_form(call)
    hidden, weight = operands["hidden"], operands["weight"]
    row_count, class_count = prod(call.row_shape), operands.get("largest_shard", call.shape[-1])
    feature_count = round_up(weight.shape[1], FEATURE_ALIGNMENT)
    has_class_gradient = any(name != "hidden" for name in grad_input_names)

    # The two further terms need E without the cap's derivative, and overwrite it.
    can_transform = "softcap" not in operands
    kinds: list[Kind] = []
    if grad_input_names and can_store and (can_transform or form != "smoothing"):
        is_worth_keeping = has_class_gradient or (form == "entropy" and can_transform)
        if is_worth_keeping and (form == "plain" or is_eager):
            kinds.append("keep")
        # A row's upstream gradient can scale its hidden gradient afterwards, but not a sum of rows.
        if call.reduction != "none" or not has_class_gradient:
            kinds.append("accumulate")

    copied_rows = 0
    if "max_scratch_bytes" in operands:
        is_padded = feature_count != weight.shape[1]
        for name, count in ("hidden", row_count), ("weight", class_count):
            # All ranks must select one schedule, and so must a traced graph and its execution.
            is_layout_known = is_eager and not call.is_sharded
            is_copied = not (is_layout_known and has_readable_rows(operands[name]))
            copied_rows += count * (is_copied + (is_padded and name in grad_input_names))
        if call.is_sharded:
            # The hidden gradient is summed over the ranks in float32.
            copied_rows += 2 * row_count
    return Problem(
        row_count,
        class_count,
        feature_count,
        hidden.itemsize,
        tuple(grad_input_names),
        tuple(kinds),
        is_eager,
        count_statistics(call),
        copied_rows * feature_count * hidden.itemsize,
        operands.get("max_scratch_bytes"),
    )
