"""The shape of a program's tile. This module does not need Triton.

A tile has shape (rows, lanes, group). A lane is a group of adjacent classes in one thread, so
reducing over the last axis needs no communication. A row that fits in registers is one group.
"""

from math import prod
from typing import NamedTuple

from crossent._backends.layout import IterationSpace

# For rows with more classes, forward saves its reductions so that backward reads the logits once.
MAX_UNSAVED_CLASSES = 1024
# Few long rows are split into parts, of which there are at most this many in all.
MAX_ROW_PARTS = 8192
_MAX_RESIDENT_CLASSES = 4096
# Rounding errors grow with each step: these many are allowed in float32.
_MAX_SUM_STEPS, _MAX_ONLINE_STEPS = 128, 64
_VECTOR_BYTES = 16


class Tiling(NamedTuple):
    rows: int
    lanes: int
    group: int
    warp_count: int
    # Elements in 16 bytes of the primary operand.
    vector_size: int
    # Whether one tile holds whole rows, which are then loaded once.
    is_resident: bool = False
    # Whether the classes before and after a row's 16-byte aligned part get a tile of their own.
    has_edges: bool = False
    # The number of programs that share a row.
    split_count: int = 1
    uses_online_softmax: bool = False
    uses_float64_sums: bool = False
    uses_int64_columns: bool = False
    uses_int64_rows: bool = False


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def select_elementwise_tiling(row_count: int, item_size: int) -> Tiling:
    vector_size = _VECTOR_BYTES // item_size
    tiling = Tiling(256 * vector_size, 1, 1, 8, vector_size, is_resident=True)
    return tiling._replace(uses_int64_rows=row_count > 2**30)


def select_split_count(row_count: int, class_count: int, class_stride: int) -> int:
    """Return the number of programs that share a row."""
    # With a strided class axis, a program takes 16 rows and has an eighth of the threads.
    max_rows, max_parts, part_size = (
        (64, 1024, 32768) if class_stride == 1 else (2048, MAX_ROW_PARTS, 1024)
    )
    if row_count > max_rows or class_count <= 2 * part_size:
        return 1
    max_split_count = min(
        max_parts // round_up_to_power_of_two(row_count), 1024 if class_stride == 1 else 128
    )
    return min(round_up_to_power_of_two(class_count) // part_size, max_split_count)


def select_tiling(
    space: IterationSpace, item_size: int, *, is_light: bool, split_count: int
) -> Tiling:
    """`is_light` marks a formula that needs at most 64 registers a thread."""
    class_count, class_stride = space.class_count, space.class_strides[space.primary_operand_index]
    row_strides = [dimension.strides[space.primary_operand_index] for dimension in space.dimensions]
    row_count = prod(dimension.size for dimension in space.dimensions)
    inner_size, vector_size = space.dimensions[0].size, _VECTOR_BYTES // item_size
    padded_class_count = round_up_to_power_of_two(class_count)

    if inner_size > 1 and 0 < row_strides[0] < class_stride:
        # Threads run along the rows, but not so far that each has a long loop over the classes.
        max_rows = (128 if class_count <= _MAX_SUM_STEPS else 4) * min(vector_size, 4)
        rows = min(round_up_to_power_of_two(row_count), max_rows)
        lanes = min(128 * min(vector_size, 4) // rows, padded_class_count)
        tiling = Tiling(rows, lanes, min(4 if is_light else 2, padded_class_count), 4, vector_size)
    elif class_count <= _MAX_RESIDENT_CLASSES:
        warp_count = max(4, padded_class_count // (512 if is_light else 256))
        is_vectorized = class_count >= 128 or class_count % vector_size == 0
        per_thread = (8 if is_vectorized else 4) * (2 if is_light else 1)
        rows = max(1, 32 * warp_count * per_thread // padded_class_count)
        tiling = Tiling(rows, 1, padded_class_count, warp_count, vector_size, is_resident=True)
    else:
        is_wide = class_count // split_count > 16384
        warp_count = (32 if is_light and split_count == 1 else 16) if is_wide else 8
        # Two loads in flight for each thread, unless that leaves much of the last step idle.
        unroll_factor = 2 if is_light and class_count * item_size > 2**17 else 1
        tiling = Tiling(1, 32 * warp_count * unroll_factor, vector_size, warp_count, vector_size)

    step_count = -(-class_count // (tiling.lanes * tiling.group * split_count))
    is_misaligned = any(size % vector_size for size in (class_count, *row_strides))
    is_online_shape = class_stride == 1 or class_count <= MAX_UNSAVED_CLASSES
    return tiling._replace(
        has_edges=class_stride == 1 and class_count >= 128 and is_misaligned,
        split_count=split_count,
        uses_online_softmax=(
            not tiling.is_resident and is_online_shape and step_count <= _MAX_ONLINE_STEPS
        ),
        uses_float64_sums=step_count > _MAX_SUM_STEPS,
        uses_int64_columns=class_count > 2**30,
        uses_int64_rows=row_count > 2**30,
    )
