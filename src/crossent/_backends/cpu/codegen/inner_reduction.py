"""Tiles for wide rows: a pass visits one row at a time, and its lanes are that row's classes."""

from llvmlite import ir

from crossent._backends.cpu.codegen.accumulators import CHUNK_LENGTH, Accumulators, Reduction
from crossent._backends.cpu.codegen.ir import BOOL, I32, VectorBuilder, VectorValue
from crossent._backends.cpu.codegen.memory import MaskedAccess, Pointer
from crossent._backends.cpu.codegen.shuffle import reduce_each_vector, reduce_to_width
from crossent._backends.cpu.codegen.tile import Cursor, Tile
from crossent._backends.cpu.spec import Access
from crossent._formulas.context import ClassExpressions, is_derivative


class _RowScope:
    """Inside the loop over a tile's rows, maps a per-row vector to the current row's value.

    The vector is spilled to the stack before the loop, and each iteration broadcasts one element.
    """

    def __init__(self, builder: VectorBuilder, preheader: ir.Block, row: VectorValue) -> None:
        self.builder, self.preheader, self.row = builder, preheader, row
        self.tile_width = builder.width
        # By the vector's id and the width. Each entry holds the vector, so its id is not reused.
        self.broadcasts: dict[tuple[int, int], tuple[VectorValue, ir.Value]] = {}
        # The loop body gets a new block, so that broadcasts can be appended to this one later.
        self.row_prologue = builder.llvm.block
        body = builder.llvm.append_basic_block("row")
        builder.llvm.branch(body)
        builder.llvm.position_at_end(body)

    def __call__(self, per_row: VectorValue) -> ir.Value:
        builder = self.builder
        key = id(per_row), builder.width
        if key not in self.broadcasts:
            builder.row_scope = None
            is_mask = per_row.dtype == BOOL
            spill_dtype = I32 if is_mask else per_row.dtype
            spill = Pointer.allocate_stack(builder, spill_dtype, self.tile_width)
            with builder.llvm.goto_block(self.preheader), builder.use_width(self.tile_width):
                spill.store(per_row)
            with builder.llvm.goto_block(self.row_prologue):
                broadcast = spill.offset_by(self.row).load_broadcast()
                self.broadcasts[key] = per_row, (broadcast != 0 if is_mask else broadcast).value
            builder.row_scope = self
        return self.broadcasts[key][1]


class ClassVectorizedTile(Tile):
    def emit_class_loop(
        self, expressions: ClassExpressions, reduction: Reduction
    ) -> list[VectorValue]:
        builder, width, length = self.builder, self.builder.width, self.args.segment_length
        unrolled_width = width * self.spec.unroll_factor
        chunk_size = CHUNK_LENGTH * unrolled_width
        current_chunk = Accumulators(builder, reduction)
        previous_chunks = Accumulators(builder, reduction, reduction.total_dtype)

        def evaluate(
            row: VectorValue, start: VectorValue, lanes: MaskedAccess
        ) -> list[VectorValue]:
            with self.use_cursor(self._create_cursor(row, start, lanes)):
                return [lanes.fill_inactive(value, reduction.identity) for value in expressions()]

        def emit_unrolled_loop(
            row: VectorValue, first: VectorValue, stop: VectorValue
        ) -> list[VectorValue]:
            with builder.use_width(unrolled_width):
                accumulators = Accumulators(builder, reduction)
                with builder.for_range(first, stop, unrolled_width) as start:
                    accumulators.update(evaluate(row, start, MaskedAccess(builder)))
                results = accumulators.get_and_reset()
            return [reduce_to_width(builder, x, width, reduction.combine) for x in results]

        preheader = builder.llvm.block
        with builder.for_range(0, self.row_count, 1) as row:
            builder.row_scope = _RowScope(builder, preheader, row)
            with builder.for_range(0, length, chunk_size) as first:
                stop = builder.minimum(first + chunk_size, length)
                tail_start = stop & -unrolled_width
                current_chunk.update(emit_unrolled_loop(row, first, tail_start))
                with builder.for_range(tail_start, stop, width) as start:
                    lanes = MaskedAccess(builder, stop - start, always_mask=True)
                    current_chunk.update(evaluate(row, start, lanes))
                with builder.if_then(stop < length):
                    previous_chunks.update(current_chunk.get_and_reset())
            # Per expression, a width × width matrix of partial results with one vector per row.
            matrices = [
                Pointer.allocate_stack(builder, builder.compute_dtype, width**2)
                for _ in current_chunk.variables
            ]
            for matrix, current, previous in zip(
                matrices,
                current_chunk.get_and_reset(),
                previous_chunks.get_and_reset(),
                strict=True,
            ):
                matrix_row = matrix.offset_by(row * width)
                matrix_row.store(reduction.combine(current, previous.to_dtype(current.dtype)))
            builder.row_scope = None

        # Reducing all rows together takes a third of the instructions of reducing each separately.
        results = []
        for matrix in matrices:
            vectors = [matrix.offset_by(index * width).load() for index in range(width)]
            per_row = reduce_each_vector(builder, vectors, reduction.combine)
            results.append(self.active_rows.fill_inactive(per_row, 0.0))
        return results

    def _create_cursor(self, row: VectorValue, start: VectorValue, lanes: MaskedAccess) -> Cursor:
        """Return the cursor at the tile's row `row` and the vector of classes from `start`."""
        args = self.args

        def locate_operand(name: str) -> tuple[Pointer, VectorValue, Access]:
            operand = args.operands[name]
            if operand.access == "contiguous":
                # `offset_by` makes the class stride a compile-time constant.
                pointer = operand.get_pointer(self.first_row + row).offset_by(start)
            else:
                pointer = operand.get_pointer(self.first_row + row, start)
            return pointer, operand.class_stride, operand.access

        def prefetch() -> None:
            # Inputs for the next tile, and outputs for this tile's last pass.
            for name, operand in args.prefetch_operands.items():
                distance = 0 if is_derivative(name) else args.rows_per_tile
                operand.get_pointer(self.first_row + row + distance).offset_by(start).prefetch()

        return Cursor(
            load=lambda name: lanes.load(*locate_operand(name)),
            active_lanes=lanes,
            scratch_index=row * args.padded_length + start,
            class_indices=self.builder.get_lane_indices(I32) + start.to_dtype(I32),
            store=lambda name, value: lanes.store(value, *locate_operand(name)),
            prefetch=prefetch,
        )
