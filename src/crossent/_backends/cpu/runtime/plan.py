"""A plan: the kernel for a call's shapes and strides, and the division of its rows into blocks."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from crossent._backends.cpu.runtime.compile import compile_kernel
from crossent._backends.cpu.runtime.scheduler import MAX_BLOCKS
from crossent._backends.cpu.runtime.tiling import CACHE_CAPACITY_ELEMENTS, select_tiling
from crossent._backends.cpu.spec import PARTIALS_PER_SEGMENT, OperandSpec
from crossent._backends.layout import Dimension, Layout, build_iteration_space, round_up

# A block takes several microseconds, so the atomic operation that claims it is negligible.
_BLOCK_ELEMENTS = 16_384
# Below this size, the calling thread finishes before a worker can join.
_MIN_PARALLEL_ELEMENTS = 65_536
# With fewer tiles than this, long rows are split into segments so that every thread has work.
_MIN_UNSPLIT_TILES = 16
_MAX_SEGMENTS = 64
# Kernels compare class indices within a segment as int32.
_MAX_SEGMENT_LENGTH = 2**30
# The extra operands of a split kernel. "segment_index" is passed as 0 and has a stride of 1 along
# the segment dimension, so the scheduler's address arithmetic turns it into the index.
_SPLIT_OPERANDS = (
    OperandSpec("partials", "float64", "strided"),
    OperandSpec("segment_index", "int"),
    OperandSpec("segment_count", "int"),
)


class Plan:
    """How to run `formula` on operands with these layouts, passed in the order of `layouts`.

    If `segment_count` > 1, the values of `allocate_split_args` must follow the operands. With
    `allow_split=False`, only rows of more than 2³⁰ classes are split.

    Attributes:
        spec: The kernel's compile-time parameters.
        descriptor: The int64 array that `scheduler.run_plan` reads.
        address: The address of `descriptor`, which is valid while the plan is alive.
        is_parallel: Whether the call is large enough to use several threads.
    """

    def __init__(
        self,
        formula: str,
        shape: Sequence[int],
        axis: int | None,
        layouts: Sequence[Layout],
        *,
        weights_only: bool = False,
        allow_split: bool = True,
    ) -> None:
        space = build_iteration_space(
            formula, shape, axis, layouts, prefer_long_inner=axis is not None
        )
        self.row_count = prod(dimension.size for dimension in space.dimensions)
        reads_classes = not weights_only or any(layout.name == "target" for layout in layouts)
        element_count = self.row_count * (space.class_count if reads_classes else 1)
        self.is_parallel = element_count >= _MIN_PARALLEL_ELEMENTS

        spec, space, rows_per_iteration, heap_bytes_per_thread = select_tiling(
            formula, space, layouts, has_classes=axis is not None, weights_only=weights_only
        )
        class_count, class_strides = space.class_count, space.class_strides
        dimensions = space.dimensions
        has_few_tiles = self.row_count < _MIN_UNSPLIT_TILES * rows_per_iteration
        may_split = has_few_tiles and allow_split and not weights_only
        segment_length = _select_segment_length(class_count, spec.tile_width, may_split)
        self.segment_count = -(-class_count // segment_length)
        if self.segment_count > 1:
            spec = spec._replace(operands=spec.operands + _SPLIT_OPERANDS, is_split=True)
            dimensions, class_strides = _add_segment_dimension(
                dimensions, class_strides, segment_length, self.segment_count
            )
        self.spec = spec

        # Unlike `self.row_count`, this counts segments, and packed rows instead of their elements.
        row_count = prod(dimension.size for dimension in dimensions)
        rows_per_block = max(_BLOCK_ELEMENTS // segment_length, -(-row_count // MAX_BLOCKS), 1)
        # In the order of the descriptor's fields in `scheduler`.
        slots = [
            compile_kernel(spec).address,
            len(spec.operands),
            len(dimensions),
            row_count,
            round_up(rows_per_block, rows_per_iteration),
            class_count,
            rows_per_iteration,
            segment_length,
            heap_bytes_per_thread,
            *class_strides,
        ]
        for size, strides in dimensions:
            slots += [size, *strides]
        self.descriptor = np.array(slots, np.int64)
        self.address: int = self.descriptor.ctypes.data

    def allocate_split_args(self) -> tuple[NDArray[np.float64], int, int]:
        """Return the values of `_SPLIT_OPERANDS`, with a new table for partial results."""
        partials = np.empty((self.row_count, self.segment_count, PARTIALS_PER_SEGMENT))
        return partials, 0, self.segment_count


def _select_segment_length(class_count: int, alignment: int, may_split: bool) -> int:
    should_split = may_split and class_count >= CACHE_CAPACITY_ELEMENTS
    if class_count <= _MAX_SEGMENT_LENGTH and not should_split:
        return class_count
    length = max(-(-class_count // _MAX_SEGMENTS), 2 * _BLOCK_ELEMENTS)
    return min(round_up(length, alignment), _MAX_SEGMENT_LENGTH)


def _add_segment_dimension(
    dimensions: list[Dimension], class_strides: list[int], segment_length: int, segment_count: int
) -> tuple[list[Dimension], list[int]]:
    """Add the segments as the outermost dimension, and append the strides of `_SPLIT_OPERANDS`.

    The kernel reads all segments of the partials table, so that is the table's class axis.
    """
    bytes_per_segment = 8 * PARTIALS_PER_SEGMENT
    new_dimensions, partials_stride = [], bytes_per_segment * segment_count
    for size, strides in dimensions:
        new_dimensions.append(Dimension(size, [*strides, partials_stride, 0, 0]))
        partials_stride *= size
    segment_strides = [stride * segment_length for stride in class_strides]
    new_dimensions.append(Dimension(segment_count, [*segment_strides, 0, 1, 0]))
    return new_dimensions, [*class_strides, bytes_per_segment, 0, 0]
