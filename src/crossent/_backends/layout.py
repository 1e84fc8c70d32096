"""A kernel's iteration space: the class axis, and as few row dimensions as the strides allow."""

from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from crossent._formulas import FORMULAS
from crossent._formulas.operands import PER_CLASS_NAMES, PER_ROW_NAMES

# Tiles along a shorter dimension would be mostly empty.
_MIN_INNER_SIZE = 8


class Layout(NamedTuple):
    """An operand's dtype, shape and strides. A number passed by value has no shape."""

    name: str
    storage_dtype: str
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


class Dimension(NamedTuple):
    size: int
    # One stride per operand.
    strides: list[int]


class IterationSpace(NamedTuple):
    is_float64: bool
    # The largest input, whose strides decide the order of the loops.
    primary_operand_index: int
    class_count: int
    class_strides: list[int]
    # The row dimensions, innermost first.
    dimensions: list[Dimension]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def build_iteration_space(
    formula: str,
    shape: Sequence[int],
    axis: int | None,
    layouts: Sequence[Layout],
    *,
    prefer_long_inner: bool = True,
) -> IterationSpace:
    """With `prefer_long_inner`, a very short innermost dimension swaps with a longer next one."""
    inputs = [layout for layout in layouts if layout.name in FORMULAS[formula].inputs]
    is_float64 = any(layout.storage_dtype == "float64" for layout in inputs)
    primary_index = layouts.index(max(inputs, key=lambda layout: prod(layout.shape)))
    strides = [_broadcast_strides(shape, axis, layout) for layout in layouts]
    dimensions = [Dimension(size, [s[d] for s in strides]) for d, size in enumerate(shape)]
    class_count, class_strides = (1, [0] * len(layouts)) if axis is None else dimensions.pop(axis)
    merged = _merge_dimensions(dimensions, primary_index, len(layouts))
    is_inner_short = len(merged) > 1 and merged[0].size < min(_MIN_INNER_SIZE, merged[1].size)
    if prefer_long_inner and is_inner_short:
        merged[:2] = merged[1], merged[0]
    return IterationSpace(is_float64, primary_index, class_count, class_strides, merged)


def _broadcast_strides(shape: Sequence[int], axis: int | None, layout: Layout) -> list[int]:
    """Return an operand's stride in each dimension of the call, and 0 where it is broadcast."""
    strides = [
        0 if size == 1 else stride
        for size, stride in zip(layout.shape, layout.strides, strict=True)
    ]
    if axis is not None and layout.name in PER_CLASS_NAMES:
        return [strides[0] if dimension == axis else 0 for dimension in range(len(shape))]
    if axis is None or layout.name not in PER_ROW_NAMES:
        return [0] * (len(shape) - len(strides)) + strides
    strides = [0] * (len(shape) - 1 - len(strides)) + strides
    return [*strides[:axis], 0, *strides[axis:]]


def _merge_dimensions(
    dimensions: list[Dimension], primary_index: int, operand_count: int
) -> list[Dimension]:
    """Sort the dimensions innermost first, and merge those contiguous in every operand."""
    merged: list[Dimension] = []
    innermost_first = sorted(
        dimensions, key=lambda d: [abs(s) or inf for s in (d.strides[primary_index], *d.strides)]
    )
    for size, strides in innermost_first:
        if size == 1:
            continue
        if merged and strides == [stride * merged[-1].size for stride in merged[-1].strides]:
            merged[-1] = Dimension(merged[-1].size * size, merged[-1].strides)
        else:
            merged.append(Dimension(size, strides))
    return merged or [Dimension(1, [0] * operand_count)]
