"""Tiles for short rows or an outer class axis: a pass visits one class of all rows at a time."""

from llvmlite import ir

from crossent._backends.cpu.codegen.accumulators import CHUNK_LENGTH, Accumulators, Reduction
from crossent._backends.cpu.codegen.args import KernelArgs
from crossent._backends.cpu.codegen.ir import I32, ValueLike, VectorValue
from crossent._backends.cpu.codegen.memory import Pointer
from crossent._backends.cpu.codegen.tile import Cursor, Tile
from crossent._backends.cpu.codegen.transpose import Transposer
from crossent._backends.cpu.spec import Access
from crossent._formulas.context import ClassExpression, ClassExpressions, Value

_PREFETCH_DISTANCE_ROWS = 64


class RowVectorizedTile(Tile):
    """Lanes are rows. Elementwise losses also use this class, with one element per row."""

    def __init__(
        self, args: KernelArgs, first_row: VectorValue, exit_block: ir.Block, *, is_full: bool
    ) -> None:
        super().__init__(args, first_row, exit_block, is_full=is_full)
        # Passes access a transposed operand through its scratch buffer.
        self._transposed_buffers: dict[str, Pointer] = {}

    def create_operand_expression(self, name: str) -> ClassExpression:
        operand, expression = self.args.operands[name], super().create_operand_expression(name)
        if operand.is_transposed:
            self._create_transposer(name, is_input=True).emit_copy()
        # Classes with a large stride map to the same cache sets, so load them only once.
        return self.cache_expression(expression) if operand.access == "contiguous" else expression

    def write_derivatives(self, derivatives: dict[str, ClassExpression]) -> None:
        names = [name for name in derivatives if self.args.operands[name].is_transposed]
        transposers = [self._create_transposer(name, is_input=False) for name in names]
        super().write_derivatives(derivatives)
        for transposer in transposers:
            transposer.emit_copy()

    def gather_at_label(self, expression: ClassExpression) -> Value:
        if not self.spec.has_short_rows:
            return super().gather_at_label(expression)
        # On short rows, a masked sum is faster than a gather.
        return self.sum(lambda: [self.ops.where(self.get_label_mask(), expression(), 0.0)])[0]

    def emit_class_loop(
        self, expressions: ClassExpressions, reduction: Reduction
    ) -> list[VectorValue]:
        builder, length = self.builder, self.args.segment_length
        may_unroll = self.spec.static_class_count > 0

        def reduce_chunk(start: ValueLike, stop: VectorValue) -> list[VectorValue]:
            accumulators = Accumulators(builder, reduction)
            with builder.for_range(start, stop, 1, may_unroll=may_unroll) as class_index:
                with self.use_cursor(self._create_cursor(class_index)):
                    values = expressions()
                accumulators.update(values)
            return accumulators.get_and_reset()

        if self.spec.has_short_rows:
            return reduce_chunk(0, length)
        totals = Accumulators(builder, reduction, reduction.total_dtype)
        with builder.for_range(0, length, CHUNK_LENGTH) as start:
            totals.update(reduce_chunk(start, builder.minimum(start + CHUNK_LENGTH, length)))
        return totals.get_and_reset()

    def _create_cursor(self, class_index: VectorValue) -> Cursor:
        lanes, scratch_index = self.active_rows, class_index * self.builder.width

        def locate_operand(name: str) -> tuple[Pointer, VectorValue, Access]:
            operand = self.args.operands[name]
            pointer = operand.get_pointer(self.first_row, class_index)
            return pointer, operand.row_stride, operand.access

        def load(name: str) -> VectorValue:
            if name in self._transposed_buffers:
                return self._transposed_buffers[name].offset_by(scratch_index).load()
            return lanes.load(*locate_operand(name))

        def store(name: str, value: VectorValue) -> None:
            if name in self._transposed_buffers:
                self._transposed_buffers[name].offset_by(scratch_index).store(value)
            else:
                lanes.store(value, *locate_operand(name))

        def prefetch() -> None:
            for operand in self.args.prefetch_operands.values():
                row = self.first_row + _PREFETCH_DISTANCE_ROWS
                operand.get_pointer(row, class_index).prefetch()

        return Cursor(
            load=load,
            active_lanes=lanes,
            scratch_index=scratch_index,
            class_indices=class_index.to_dtype(I32),
            store=store,
            prefetch=prefetch if self.spec.prefetch_rows else None,
        )

    def _create_transposer(self, name: str, *, is_input: bool) -> Transposer:
        transposer = Transposer(self, self.args.operands[name], is_input=is_input)
        self._transposed_buffers[name] = transposer.scratch
        return transposer
