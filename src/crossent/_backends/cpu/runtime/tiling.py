"""Selects a kernel's vector axis and operand access patterns from shapes and strides alone."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from crossent._backends.cpu.codegen.memory import get_item_size
from crossent._backends.cpu.spec import (
    HEAP_SCRATCH_BUFFERS,
    PACK_BUFFER_ELEMENTS,
    STACK_SCRATCH_ELEMENTS,
    Access,
    KernelSpec,
    OperandSpec,
)
from crossent._backends.cpu.target import has_feature
from crossent._backends.layout import IterationSpace, Layout, round_up
from crossent._formulas.operands import PER_ROW_NAMES

# A tile of this many elements is evicted from the CPU cache between passes.
CACHE_CAPACITY_ELEMENTS = 131_072
# Contiguous rows of at most this many registers are faster transposed than class-vectorized.
_MAX_SHORT_ROW_REGISTERS = 3
# From this row count, an unrolled kernel with a static class count is worth its compile time.
_MIN_ROWS_TO_SPECIALIZE = 2048
_MAX_STATIC_CLASS_COUNT = 16
# Unroll only along an axis that is at least this many registers long.
_MIN_REGISTERS_TO_UNROLL = 16
_MAX_PACKED_ROW_LENGTH = 128


class Tiling(NamedTuple):
    spec: KernelSpec
    # The call's iteration space. With `spec.packs_rows`, its innermost dimension is the class axis.
    space: IterationSpace
    # The rows per iteration of the kernel's outermost loop: one tile, or one packed group.
    rows_per_iteration: int
    heap_bytes_per_thread: int = 0


def select_tiling(
    formula: str,
    space: IterationSpace,
    layouts: Sequence[Layout],
    *,
    has_classes: bool,
    weights_only: bool,
) -> Tiling:
    spec = KernelSpec(formula, space.is_float64, weights_only)
    if not has_classes:
        return _select_elementwise_tiling(spec, space, layouts)
    padded_length = round_up(space.class_count, spec.register_width)
    if _should_vectorize_classes(spec, space, layouts[space.primary_operand_index]):
        spec = _vectorize_classes(spec, space)
        # Use as many rows as fit in stack scratch. A tile that needs heap scratch has one row.
        rows_per_tile = max(min(STACK_SCRATCH_ELEMENTS // padded_length, spec.tile_width), 1)
        min_scratch_elements = padded_length
    else:
        spec = _vectorize_rows(spec, space)
        rows_per_tile, min_scratch_elements = spec.tile_width, padded_length * spec.tile_width

    heap_bytes = 0
    is_broadcast = space.class_strides[space.primary_operand_index] == 0
    if min_scratch_elements <= STACK_SCRATCH_ELEMENTS:
        spec = spec._replace(scratch_location="stack")
    elif min_scratch_elements < CACHE_CAPACITY_ELEMENTS and not (is_broadcast or weights_only):
        spec = spec._replace(scratch_location="heap")
        heap_bytes = HEAP_SCRATCH_BUFFERS * min_scratch_elements * spec.item_size
    return Tiling(_add_operands(spec, space, layouts), space, rows_per_tile, heap_bytes)


def _should_vectorize_classes(spec: KernelSpec, space: IterationSpace, primary: Layout) -> bool:
    class_count, inner_rows = space.class_count, space.dimensions[0]
    class_stride = space.class_strides[space.primary_operand_index]
    if class_count > inner_rows.size and inner_rows.size < spec.register_width // 2:
        return True
    if _classify_stride(primary, class_stride) == "contiguous":
        return class_count > _MAX_SHORT_ROW_REGISTERS * spec.register_width
    is_innermost = abs(class_stride) < abs(inner_rows.strides[space.primary_operand_index])
    return class_count >= spec.register_width and is_innermost


def _limit_unroll_factor(unroll_factor: int) -> int:
    """Unrolling hides the latency of exp. Without AVX-512, LLVM already splits each vector."""
    return unroll_factor if has_feature("avx512f") else 1


def _vectorize_classes(spec: KernelSpec, space: IterationSpace) -> KernelSpec:
    should_unroll = space.class_count >= _MIN_REGISTERS_TO_UNROLL * spec.register_width
    unroll_factor = _limit_unroll_factor(4) if should_unroll else 1
    return spec._replace(vector_axis="classes", unroll_factor=unroll_factor)


def _vectorize_rows(spec: KernelSpec, space: IterationSpace) -> KernelSpec:
    class_count, inner_rows = space.class_count, space.dimensions[0]
    has_short_rows = class_count <= _MAX_SHORT_ROW_REGISTERS * spec.register_width
    has_many_rows = prod(size for size, _ in space.dimensions) >= _MIN_ROWS_TO_SPECIALIZE
    should_unroll = (
        has_many_rows and inner_rows.size >= _MIN_REGISTERS_TO_UNROLL * spec.register_width
    )
    is_row_major = (
        space.class_strides[space.primary_operand_index]
        < inner_rows.strides[space.primary_operand_index]
    )
    is_static = has_many_rows and is_row_major and class_count <= _MAX_STATIC_CLASS_COUNT
    return spec._replace(
        vector_axis="rows",
        unroll_factor=_limit_unroll_factor(2 if has_short_rows else 4) if should_unroll else 1,
        has_short_rows=has_short_rows,
        prefetch_rows=has_many_rows,
        static_class_count=class_count if is_static else 0,
    )


def _classify_stride(layout: Layout, stride: int) -> Access:
    if stride == 0:
        return "broadcast"
    return "contiguous" if stride == get_item_size(layout.storage_dtype) else "strided"


def _select_access(spec: KernelSpec, space: IterationSpace, index: int, layout: Layout) -> Access:
    inner_rows, class_stride = space.dimensions[0], space.class_strides[index]
    row_stride = inner_rows.strides[index]
    if spec.vector_axis == "classes" and layout.name not in PER_ROW_NAMES:
        return _classify_stride(layout, class_stride)
    if inner_rows.size == 1 and layout.shape:
        # Any access pattern is correct for one row, so reuse the most common kernel.
        return "contiguous"
    access = _classify_stride(layout, row_stride)
    if (
        access == "strided"
        and _classify_stride(layout, class_stride) == "contiguous"
        and spec.scratch_location == "stack"
    ):
        is_contiguous = row_stride == spec.static_class_count * class_stride
        return "interleaved" if is_contiguous else "transposed"
    return access


def _add_operands(spec: KernelSpec, space: IterationSpace, layouts: Sequence[Layout]) -> KernelSpec:
    operands = (
        OperandSpec(layout.name, layout.storage_dtype, _select_access(spec, space, index, layout))
        for index, layout in enumerate(layouts)
    )
    return spec._replace(operands=tuple(operands))


def _select_elementwise_tiling(
    spec: KernelSpec, space: IterationSpace, layouts: Sequence[Layout]
) -> Tiling:
    spec = spec._replace(vector_axis="elements", unroll_factor=_limit_unroll_factor(2))
    inner, *outer = space.dimensions
    if not outer or not 0 < inner.size <= _MAX_PACKED_ROW_LENGTH:
        return Tiling(_add_operands(spec, space, layouts), space, spec.tile_width)
    operands = []
    for layout, stride, row_stride in zip(layouts, inner.strides, outer[0].strides, strict=True):
        access = _classify_stride(layout, stride)
        is_packed = access == "strided" or row_stride != stride * inner.size
        operands.append(OperandSpec(layout.name, layout.storage_dtype, access, is_packed))
    space = space._replace(class_count=inner.size, class_strides=inner.strides, dimensions=outer)
    spec = spec._replace(operands=tuple(operands), packs_rows=True)
    return Tiling(spec, space, PACK_BUFFER_ELEMENTS // inner.size)
