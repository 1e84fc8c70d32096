"""The formulas' interface for one tile: a group of rows whose per-row values have one lane each.

Each `sum`, `max` or `write_derivatives` emits a *pass*, which is a loop over the classes. Inside
it, the formula's per-class expressions are evaluated at the current `Cursor`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

from llvmlite import ir

from crossent._backends.cpu import abi
from crossent._backends.cpu.codegen.accumulators import SUM, Reduction
from crossent._backends.cpu.codegen.args import KernelArgs
from crossent._backends.cpu.codegen.ir import F32, F64, I32, I64, Variable, VectorValue
from crossent._backends.cpu.codegen.memory import MaskedAccess, Pointer, get_dtype_name
from crossent._backends.cpu.codegen.ops import VectorOps
from crossent._backends.cpu.spec import (
    HEAP_SCRATCH_BUFFERS,
    PARTIALS_PER_SEGMENT,
    STACK_SCRATCH_ELEMENTS,
)
from crossent._formulas.context import ClassExpression, ClassExpressions, FormulaContext, Value
from crossent._formulas.operands import WEAK_SCALAR_NAMES


class Cursor(NamedTuple):
    """The position of a pass: one vector of a row's classes, or one class of all the tile's rows.

    `load` and `store` take an operand's name. Lookups and checks use only the first two fields.
    """

    load: Callable[[str], VectorValue]
    active_lanes: MaskedAccess
    # The position as an element offset into a scratch buffer.
    scratch_index: VectorValue | None = None
    # Each lane's class as an int32, relative to the start of the segment.
    class_indices: VectorValue | None = None
    store: Callable[[str, VectorValue], None] | None = None
    prefetch: Callable[[], None] | None = None


class _CachedExpression:
    """A per-class expression that its first pass stores in scratch memory and later passes load."""

    def __init__(self, tile: "Tile", expression: ClassExpression) -> None:
        self.tile, self.expression, self.scratch = tile, expression, tile.allocate_scratch()
        self.storing_pass: int | None = None
        # Emitted before it is known whether a later pass will load the value.
        self.unused_stores: list[ir.Instruction] = []

    def evaluate(self, cursor: Cursor) -> Value:
        tile = self.tile
        tile.prefetch_once(cursor)
        if cursor.scratch_index is None or not tile.spec.scratch_location:
            return self.expression()
        pointer = self.scratch.offset_by(cursor.scratch_index)
        if self.storing_pass not in (None, tile.pass_number):
            self.unused_stores.clear()
            return pointer.load()
        self.storing_pass, value = tile.pass_number, self.expression()
        self.unused_stores.append(pointer.store(value))
        return value


class Tile(FormulaContext):
    """The base class of tiles. Subclasses implement `emit_class_loop`.

    `is_full` promises that no row is masked. `exit_block` continues with the next tile.
    """

    def __init__(
        self, args: KernelArgs, first_row: VectorValue, exit_block: ir.Block, *, is_full: bool
    ) -> None:
        self.args, self.spec, self.builder = args, args.spec, args.builder
        self.first_row, self.exit_block = first_row, exit_block
        self.ops, self.class_count = VectorOps(args.builder), args.class_count
        self.row_count = self.builder.minimum(args.row_count - first_row, args.rows_per_tile)
        if is_full:
            self.row_count = self.builder.cast(args.rows_per_tile, I64, vector=False)
        self.builder.assume(self.row_count > 0)
        self.active_rows = MaskedAccess(self.builder, None if is_full else self.row_count)
        # Passes are numbered from 1, so a `_prefetching_pass` of 0 disables prefetching.
        self.pass_number = 0
        self._prefetching_pass = 0 if self.spec.weights_only or self.spec.is_split else None
        self._stage_count = self._partial_count = 0
        self._cursor: Cursor | None = None
        self._values_at_cursor: dict[object, Value] = {}
        self._operand_expressions: dict[str, ClassExpression] = {}
        self._cached_expressions: list[_CachedExpression] = []
        self._segment_labels: VectorValue | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.args.operands

    def get_storage_dtype(self, name: str) -> str:
        return self.args.operands[name].storage_dtype

    def __getitem__(self, name: str) -> Value:
        operand = self.args.operands[name]
        if operand.is_by_value:
            return operand.data.bitcast(F64 if operand.storage_dtype == "float" else I64)
        if name in WEAK_SCALAR_NAMES:
            scalar = operand.get_pointer(0).load_scalar()
            return scalar.to_dtype(I64 if name == "ignore_index" else F64)
        if operand.access == "broadcast":
            value = operand.broadcast_value
        else:
            start = operand.get_pointer(self.first_row)
            value = self.active_rows.load(start, operand.row_stride, operand.access)
        if name == "labels":
            return value.to_dtype(I64)
        return value if value.dtype == F64 else self.ops.to_compute_dtype(value)

    def write_per_row(self, name: str, value: Value) -> None:
        operand = self.args.operands[name]
        self.args.written_names.add(name)
        value = self.builder.cast(value, F64 if operand.storage_dtype == "float64" else F32)
        start = operand.get_pointer(self.first_row)
        self.active_rows.store(value, start, operand.row_stride, operand.access)

    @property
    def cursor(self) -> Cursor:
        assert self._cursor is not None, "A per-class expression was evaluated outside a pass."
        return self._cursor

    @contextmanager
    def use_cursor(self, cursor: Cursor) -> Iterator[None]:
        self._cursor, self._values_at_cursor = cursor, {}
        yield
        self._cursor = None

    def _memoize_at_cursor(self, key: object, emit: Callable[[Cursor], Value]) -> Value:
        cursor = self.cursor
        if key not in self._values_at_cursor:
            self._values_at_cursor[key] = emit(cursor)
        return self._values_at_cursor[key]

    def load_per_class(self, name: str) -> ClassExpression:
        if name not in self._operand_expressions:
            self._operand_expressions[name] = self.create_operand_expression(name)
        return self._operand_expressions[name]

    def create_operand_expression(self, name: str) -> ClassExpression:
        def load() -> Value:
            return self._memoize_at_cursor(
                name, lambda cursor: self.ops.to_compute_dtype(cursor.load(name))
            )

        # A strided load takes one instruction per lane, so later passes read a contiguous copy.
        return self.cache_expression(load) if self.args.operands[name].access == "strided" else load

    def cache_expression(self, expression: ClassExpression) -> ClassExpression:
        cached = _CachedExpression(self, expression)
        self._cached_expressions.append(cached)
        return lambda: self._memoize_at_cursor(expression, cached.evaluate)

    def allocate_scratch(self) -> Pointer:
        """Return a buffer of the compute dtype, to be indexed by `Cursor.scratch_index`."""
        builder, args = self.builder, self.args
        if self.spec.scratch_location != "heap":
            return Pointer.allocate_stack(builder, builder.compute_dtype, STACK_SCRATCH_ELEMENTS)
        buffer_index = len(self._cached_expressions)
        assert buffer_index < HEAP_SCRATCH_BUFFERS
        heap_address = args.load_slot(abi.HEAP_SCRATCH)
        heap = Pointer.from_integer(heap_address, get_dtype_name(builder.compute_dtype))
        rows_per_buffer = 1 if self.spec.vector_axis == "classes" else builder.width
        return heap.offset_by(args.padded_length * (rows_per_buffer * buffer_index))

    def prefetch_once(self, cursor: Cursor) -> None:
        """Prefetch only in the first pass with a cached expression, which is compute-bound."""
        prefetch = cursor.prefetch
        if prefetch and self._prefetching_pass in (None, self.pass_number):
            self._prefetching_pass = self.pass_number
            self._memoize_at_cursor(prefetch, lambda _: prefetch())

    def remove_unused_stores(self) -> None:
        """Delete the stores to scratch memory that no later pass loads."""
        for cached in self._cached_expressions:
            for store in cached.unused_stores:
                store.parent.instructions.remove(store)

    @abstractmethod
    def emit_class_loop(
        self, expressions: ClassExpressions, reduction: Reduction
    ) -> list[VectorValue]:
        """Evaluate `expressions` at each class of the segment, and return per-row reductions."""

    def _emit_pass(self, expressions: ClassExpressions, reduction: Reduction) -> list[VectorValue]:
        self.pass_number += 1
        self._segment_labels = self._load_segment_labels() if "labels" in self else None
        return self.emit_class_loop(expressions, reduction)

    def sum(self, expressions: ClassExpressions) -> Sequence[Value]:
        return self._reduce_segments(lambda: self._emit_pass(expressions, SUM), SUM)

    def max(self, expressions: ClassExpressions) -> Sequence[Value]:
        reduction = Reduction(-inf, self.builder.maximum)
        return self._reduce_segments(lambda: self._emit_pass(expressions, reduction), reduction)

    def write_derivatives(self, derivatives: dict[str, ClassExpression]) -> None:
        """Store each expression in the output operand of its name."""

        def write(store: Callable[[str, VectorValue], None] | None) -> list[Value]:
            assert store is not None
            # Evaluate all before storing any, because an output may alias an input.
            for name, value in [(name, evaluate()) for name, evaluate in derivatives.items()]:
                store(name, value)
            return []

        if self.spec.vector_axis == "elements":
            write(self.write_per_row)
        else:
            self._emit_pass(lambda: write(self.cursor.store), SUM)

    def _load_segment_labels(self) -> VectorValue:
        """Return int32 labels relative to the start of the segment, or −1 outside the segment."""
        labels = self["labels"] - self.args.segment_start
        in_segment = (labels >= 0) & (labels < self.args.segment_length)
        return self.builder.where(in_segment, labels, -1).to_dtype(I32)

    def gather_at_label(self, expression: ClassExpression) -> Value:
        builder = self.builder

        def gather_in_segment() -> list[VectorValue]:
            labels = self._load_segment_labels()
            has_label = (labels >= 0) & self.active_rows.mask

            def load(name: str) -> VectorValue:
                operand = self.args.operands[name]
                offsets = builder.get_lane_indices(I64) * operand.row_stride
                offsets = offsets + labels.to_dtype(I64) * operand.class_stride
                start = operand.get_pointer(self.first_row)
                return start.gather(builder.where(has_label, offsets, 0))

            with self.use_cursor(Cursor(load, self.active_rows)):
                return [builder.where(has_label, expression(), 0.0)]

        return self._reduce_segments(gather_in_segment, SUM)[0]

    def get_label_mask(self) -> Value:
        return self._segment_labels == self.cursor.class_indices

    def get_class_index(self) -> Value:
        assert self.cursor.class_indices is not None
        segment_start = self.builder.cast(self.args.segment_start, I32, vector=False)
        return self.ops.to_compute_dtype(self.cursor.class_indices + segment_start)

    def flag_invalid(self, condition: Value, name: str, value: Value, message: str) -> None:
        active = self._cursor.active_lanes if self._cursor else self.active_rows
        is_invalid = active.mask & condition
        if self.is_ignored is not None:
            is_invalid = is_invalid & ~self.is_ignored
        self.args.record_invalid(is_invalid)

    def check_once(self, check: ClassExpression) -> None:
        builder, args = self.builder, self.args
        with (
            builder.if_then((args.is_first_range != 0) & (self.first_row == 0)),
            builder.for_range(0, args.class_count, builder.width) as start,
        ):
            lanes = MaskedAccess(builder, builder.minimum(args.class_count - start, builder.width))

            def load(name: str) -> VectorValue:
                operand = args.operands[name]
                return lanes.load(operand.get_pointer(0, start), operand.class_stride, "strided")

            # Lanes are classes here, so the per-row mask does not apply.
            ignored_rows, self.is_ignored = self.is_ignored, None
            with self.use_cursor(Cursor(load, lanes)):
                check()
            self.is_ignored = ignored_rows

    def _reduce_segments(
        self, emit_partials: Callable[[], list[VectorValue]], reduction: Reduction
    ) -> list[Value]:
        """Combine this segment's partial results with those of the row's other segments.

        The scheduler runs a split kernel once per stage. Stage n computes the formula's n-th
        reduction over its segment, stores the result in the "partials" table and exits the tile.
        Later stages skip that computation and combine the table's entries of all segments.
        """
        builder, args = self.builder, self.args
        if not self.spec.is_split:
            return [self.ops.to_compute_dtype(result) for result in emit_partials()]
        table, first_index = args.operands["partials"], self._partial_count

        def get_entry(segment: VectorValue, index: int) -> Pointer:
            return table.get_pointer(self.first_row, segment).offset_by(first_index + index)

        with builder.if_then(args.stage == self._stage_count):
            partials = emit_partials()
            for index, partial in enumerate(partials):
                entry = get_entry(args.operands["segment_index"].data, index)
                self.active_rows.store(partial, entry, table.row_stride, "strided")
            args.add_to_total(abi.UNFINISHED, 1.0)
            builder.llvm.branch(self.exit_block)
        self._stage_count += 1
        self._partial_count += len(partials)
        assert self._partial_count <= PARTIALS_PER_SEGMENT

        totals = [Variable(builder, F64, reduction.identity) for _ in partials]
        with builder.for_range(0, args.operands["segment_count"].data, 1) as segment:
            for index, total in enumerate(totals):
                entry = get_entry(segment, index)
                partial = self.active_rows.load(entry, table.row_stride, "strided")
                total.set(reduction.combine(partial, total.get()))
        return [self.ops.to_compute_dtype(total.get_and_reset()) for total in totals]
