"""A kernel's runtime arguments (see `abi`), loaded once at the start of the kernel."""

import operator
from copy import copy

from crossent._backends.cpu import abi
from crossent._backends.cpu.codegen.ir import BOOL, F64, I64, ValueLike, Variable, VectorValue
from crossent._backends.cpu.codegen.memory import Pointer
from crossent._backends.cpu.codegen.shuffle import reduce_to_width
from crossent._backends.cpu.spec import KernelSpec, OperandSpec
from crossent._formulas.operands import PER_CLASS_NAMES, PER_ROW_NAMES


class OperandArgs:
    """One operand's address (or value) and its strides in bytes."""

    def __init__(self, slots: Pointer, index: int, spec: OperandSpec) -> None:
        self.storage_dtype, self.access = spec.storage_dtype, spec.access
        self.is_by_value = spec.is_by_value
        self.is_transposed = spec.access in ("transposed", "interleaved")
        first_slot = abi.FIRST_OPERAND + abi.SLOTS_PER_OPERAND * index
        self.data, self.row_stride, self.class_stride = (
            slots.offset_by(first_slot + field).load_scalar()
            for field in (abi.DATA, abi.ROW_STRIDE, abi.CLASS_STRIDE)
        )
        if spec.access == "broadcast" and not spec.is_by_value:
            # Loaded once, so that LLVM can hoist the expressions that use it out of the loops.
            self.broadcast_value = self.get_pointer(0).load_broadcast()

    def get_pointer(self, row: ValueLike, class_index: ValueLike = 0) -> Pointer:
        start = Pointer.from_integer(self.data, self.storage_dtype)
        return start.offset_by_bytes(row * self.row_stride + class_index * self.class_stride)

    def as_contiguous(self, start: Pointer) -> "OperandArgs":
        """Return a copy that addresses contiguous elements from `start`, one per row."""
        operand = copy(self)
        operand.data, operand.access = start.to_integer(), "contiguous"
        operand.row_stride = start.builder.cast(start.item_size, I64, vector=False)
        return operand


class KernelArgs:
    """The range of rows that one kernel call processes, and the totals that it adds to."""

    def __init__(self, spec: KernelSpec, slots: Pointer) -> None:
        builder = slots.builder
        self.spec, self.slots, self.builder = spec, slots, builder
        self.operands = {
            operand.name: OperandArgs(slots, index, operand)
            for index, operand in enumerate(spec.operands)
        }
        self.row_count = self.load_slot(abi.ROW_COUNT)
        self.class_count = self.load_slot(abi.CLASS_COUNT)
        self.rows_per_iteration = self.load_slot(abi.ROWS_PER_ITERATION)
        max_segment_length = self.load_slot(abi.SEGMENT_LENGTH)
        self.stage = self.load_slot(abi.STAGE)
        self.is_first_range = self.load_slot(abi.IS_FIRST_RANGE)
        self.total_weight = self.load_slot(abi.TOTAL_WEIGHT).bitcast(F64)
        if spec.static_class_count:
            self.class_count = builder.cast(spec.static_class_count, I64, vector=False)
        self.rows_per_tile: ValueLike = (
            self.rows_per_iteration if spec.vector_axis == "classes" else spec.tile_width
        )
        self.written_names: set[str] = set()
        # Only arrays of the logits' size benefit from prefetching.
        self.prefetch_operands = {
            name: operand
            for name, operand in self.operands.items()
            if operand.access == "contiguous"
            and name not in PER_ROW_NAMES
            and name not in PER_CLASS_NAMES
        }
        self.is_invalid = Variable(builder, BOOL, False)

        # The segment is the range of classes to process: the whole row, unless the kernel is split.
        self.segment_start: ValueLike = 0
        self.segment_length = self.class_count
        if spec.is_split:
            self.segment_start = self.operands["segment_index"].data * max_segment_length
            remaining = self.class_count - self.segment_start
            self.segment_length = builder.minimum(remaining, max_segment_length)
        builder.assume(self.segment_length > 0)
        register_width = spec.register_width
        self.padded_length = (self.segment_length + (register_width - 1)) & -register_width

    def load_slot(self, slot: int) -> VectorValue:
        return self.slots.offset_by(slot).load_scalar()

    def record_invalid(self, is_invalid: VectorValue) -> None:
        """Record the true lanes of `is_invalid`, which may be wider than a tile."""
        tile_width = self.spec.tile_width
        is_invalid = reduce_to_width(self.builder, is_invalid, tile_width, operator.or_)
        with self.builder.use_width(tile_width):
            self.is_invalid.set(self.is_invalid.get() | is_invalid)

    def add_to_total(self, slot: int, amount: ValueLike) -> None:
        total = self.slots.offset_by(slot)
        total.store_scalar((total.load_scalar().bitcast(F64) + amount).bitcast(I64))
