"""Copies between a row-major operand and a scratch buffer that has one vector per class.

A tile may be several registers wide. It is copied in *strips* of one register's worth of rows.
"""

from collections.abc import Callable
from functools import partial

from crossent._backends.cpu.codegen.args import OperandArgs
from crossent._backends.cpu.codegen.ir import I64, ValueLike, VectorBuilder, VectorValue
from crossent._backends.cpu.codegen.memory import Pointer
from crossent._backends.cpu.codegen.shuffle import deinterleave_vectors, transpose_vectors
from crossent._backends.cpu.codegen.tile import Tile

_PREFETCH_DISTANCE_BYTES = 4096


class Transposer:
    """Copies a tile of `operand` to `scratch` if `is_input` is true, and back otherwise."""

    def __init__(self, tile: Tile, operand: OperandArgs, *, is_input: bool) -> None:
        self.tile, self.builder, self.spec = tile, tile.builder, tile.spec
        self.operand, self.is_input, self.scratch = operand, is_input, tile.allocate_scratch()

    def emit_copy(self) -> None:
        builder, width = self.builder, self.spec.register_width
        with builder.use_width(width):
            if self.operand.access == "interleaved":
                for strip_row in range(0, self.spec.tile_width, width):
                    self._copy_contiguous_strip(strip_row)
                return
            with (
                builder.for_range(0, self.tile.row_count, width) as strip_start,
                builder.for_range(0, self.tile.args.segment_length, width) as first_class,
            ):
                self._copy_square(strip_start, first_class)

    def _copy_contiguous_strip(self, strip_start: int) -> None:
        """Copy a strip whose rows are adjacent, and so fill one register per class."""
        tile, width, class_count = self.tile, self.builder.width, self.spec.static_class_count
        start = self.operand.get_pointer(tile.first_row + strip_start)
        element_count = (tile.row_count - strip_start) * class_count
        is_full = tile.active_rows.count is None
        accesses = [
            (
                start.offset_by(offset),
                None if is_full else self.builder.get_prefix_mask(element_count - offset),
            )
            for offset in range(0, width * class_count, width)
        ]
        shuffle = partial(deinterleave_vectors, inverse=not self.is_input)
        self._copy_vectors(accesses, strip_start, shuffle)

    def _copy_square(self, strip_start: VectorValue, first_class: VectorValue) -> None:
        """Copy one register's worth of classes from each row of a strip."""
        builder, tile, operand, width = self.builder, self.tile, self.operand, self.builder.width
        start = operand.get_pointer(tile.first_row + strip_start).offset_by(first_class)
        row_count = tile.row_count - strip_start
        class_mask = builder.get_prefix_mask(tile.args.segment_length - first_class)
        is_partial = row_count < width
        # A strip with missing rows goes through a full square on the stack, to stay in bounds.
        padded = Pointer.allocate_stack(builder, I64, width**2).with_dtype(operand.storage_dtype)

        def copy_partial_strip() -> None:
            with (
                builder.if_then(is_partial, likely=False),
                builder.for_range(0, row_count, 1) as row,
            ):
                pair = (
                    start.offset_by_bytes(row * operand.row_stride),
                    padded.offset_by(row * width),
                )
                source, destination = pair if self.is_input else reversed(pair)
                values = source.with_integer_dtype().load(class_mask)
                destination.with_integer_dtype().store(values, class_mask)

        if self.is_input:
            copy_partial_strip()
        row_pointers = [padded.select_if(is_partial, start)]
        row_stride = builder.where(is_partial, width * padded.item_size, operand.row_stride)
        while len(row_pointers) < width:
            row_pointers.append(row_pointers[-1].offset_by_bytes(row_stride))
        self._copy_vectors(
            [(pointer, class_mask) for pointer in row_pointers],
            first_class * self.spec.tile_width + strip_start,
            transpose_vectors,
        )
        if not self.is_input:
            copy_partial_strip()

    def _copy_vectors(
        self,
        accesses: list[tuple[Pointer, VectorValue | None]],
        scratch_index: ValueLike,
        shuffle: Callable[[VectorBuilder, list[VectorValue]], list[VectorValue]],
    ) -> None:
        """Copy between `accesses`, which are (pointer, mask) pairs, and as many scratch classes."""
        columns = [
            self.scratch.offset_by(scratch_index + index * self.spec.tile_width)
            for index in range(len(accesses))
        ]
        if not self.spec.weights_only:
            # Hardware prefetchers do not follow masked accesses, so each one would miss the cache.
            for pointer, _ in accesses:
                pointer.offset_by_bytes(_PREFETCH_DISTANCE_BYTES).prefetch()
        if self.is_input:
            loaded = [
                self.tile.ops.to_compute_dtype(pointer.load(mask)) for pointer, mask in accesses
            ]
            for column, vector in zip(columns, shuffle(self.builder, loaded), strict=True):
                column.store(vector)
        else:
            shuffled = shuffle(self.builder, [column.load() for column in columns])
            for (pointer, mask), vector in zip(accesses, shuffled, strict=True):
                pointer.store(vector, mask)
