"""Packing for elementwise losses on short non-contiguous rows, as with a per-label `pos_weight`.

One vector per row would leave most lanes inactive, so groups of rows are copied to contiguous
buffers on the stack.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

from crossent._backends.cpu.codegen.args import KernelArgs, OperandArgs
from crossent._backends.cpu.codegen.ir import I64, VectorValue
from crossent._backends.cpu.codegen.memory import MaskedAccess, Pointer
from crossent._backends.cpu.spec import PACK_BUFFER_ELEMENTS, Access


@contextmanager
def emit_packing_loop(args: KernelArgs) -> Iterator[KernelArgs]:
    """Loop over groups of rows, and yield arguments that describe a group as a flat array."""
    builder, group_size = args.builder, args.rows_per_iteration
    with builder.for_range(0, args.row_count, group_size) as first_row:
        row_count = builder.minimum(args.row_count - first_row, group_size)
        flat_args, buffers = copy(args), {}
        flat_args.row_count, flat_args.operands = row_count * args.class_count, dict(args.operands)
        for name, storage_dtype, access, is_packed in args.spec.operands:
            operand = args.operands[name]
            if is_packed:
                # One register of padding, because the last row is copied as whole vectors.
                capacity = PACK_BUFFER_ELEMENTS + args.spec.register_width
                buffer = Pointer.allocate_stack(builder, I64, capacity).with_dtype(storage_dtype)
                _copy_rows(args, operand, first_row, row_count, buffer, to_buffer=True)
                flat_args.operands[name], buffers[name] = operand.as_contiguous(buffer), buffer
            elif access == "contiguous":
                flat_args.operands[name] = operand.as_contiguous(operand.get_pointer(first_row))
        yield flat_args
        for name, buffer in buffers.items():
            if name in flat_args.written_names:
                _copy_rows(args, args.operands[name], first_row, row_count, buffer, to_buffer=False)


def _copy_rows(
    args: KernelArgs,
    operand: OperandArgs,
    first_row: VectorValue,
    row_count: VectorValue,
    buffer: Pointer,
    *,
    to_buffer: bool,
) -> None:
    builder, row_length = args.builder, args.class_count
    # A strided operand is copied one element at a time, which is a contiguous access of width 1.
    width = 1 if operand.access == "strided" else args.spec.register_width
    with (
        builder.use_width(width),
        builder.for_range(0, row_count, 1) as row,
        builder.for_range(0, row_length, width) as column,
    ):
        lanes = MaskedAccess(builder, None if width == 1 else row_length - column, always_mask=True)
        unpacked = operand.get_pointer(first_row + row, column).with_integer_dtype()
        packed = buffer.offset_by(row * row_length + column).with_integer_dtype()
        if to_buffer:
            access: Access = "broadcast" if operand.access == "broadcast" else "contiguous"
            packed.store(lanes.load(unpacked, operand.class_stride, access))
        else:
            lanes.store(packed.load(), unpacked, operand.class_stride, "contiguous")
