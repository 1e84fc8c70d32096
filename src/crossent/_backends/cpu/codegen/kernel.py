"""The body of a kernel: a loop that evaluates the formula on each tile of a range of rows."""

from contextlib import nullcontext

from llvmlite import ir

from crossent._backends.cpu import abi
from crossent._backends.cpu.codegen.args import KernelArgs
from crossent._backends.cpu.codegen.inner_reduction import ClassVectorizedTile
from crossent._backends.cpu.codegen.ir import (
    F32,
    F64,
    ValueLike,
    Variable,
    VectorBuilder,
    VectorValue,
)
from crossent._backends.cpu.codegen.memory import Pointer
from crossent._backends.cpu.codegen.outer_reduction import RowVectorizedTile
from crossent._backends.cpu.codegen.packing import emit_packing_loop
from crossent._backends.cpu.codegen.shuffle import sum_lanes
from crossent._backends.cpu.codegen.tile import Tile
from crossent._backends.cpu.spec import KernelSpec
from crossent._formulas import FORMULAS
from crossent._formulas.weighting import compute_gradient_scale, evaluate_weighted

# Up to this class count, masking is a large part of a tile's cost, so full tiles get a separate
# loop without masks.
_MAX_UNMASKED_CLASS_COUNT = 7


def emit_kernel(llvm: ir.IRBuilder, spec: KernelSpec, args_address: ir.Value) -> None:
    """Emit the kernel for `spec`. `args_address` is the int64 address of its slots (see `abi`)."""
    builder = VectorBuilder(llvm, spec.tile_width, F64 if spec.is_float64 else F32)
    args = KernelArgs(spec, Pointer.from_integer(VectorValue(builder, args_address), "int64"))
    totals = {slot: Variable(builder, F64, 0.0) for slot in (abi.LOSS, abi.WEIGHT)}
    tile_class = ClassVectorizedTile if spec.vector_axis == "classes" else RowVectorizedTile

    def emit_tile_loop(args: KernelArgs, start: ValueLike, stop: ValueLike, is_full: bool) -> None:
        with builder.for_range(start, stop, args.rows_per_tile) as first_row:
            exit_block = llvm.append_basic_block("next_tile")
            tile = tile_class(args, first_row, exit_block, is_full=is_full)
            for slot, amount in _emit_tile(tile).items():
                totals[slot].set(totals[slot].get() + amount)
            llvm.branch(exit_block)
            llvm.position_at_end(exit_block)

    has_few_classes = 0 < spec.static_class_count <= _MAX_UNMASKED_CLASS_COUNT
    with emit_packing_loop(args) if spec.packs_rows else nullcontext(args) as loop_args:
        masked_start: ValueLike = 0
        if spec.vector_axis == "elements" or has_few_classes:
            masked_start = loop_args.row_count & -builder.width
            emit_tile_loop(loop_args, 0, masked_start, is_full=True)
        emit_tile_loop(loop_args, masked_start, loop_args.row_count, is_full=False)
    for slot, total in totals.items():
        args.add_to_total(slot, sum_lanes(builder, total.get()))
    if not spec.weights_only:
        args.add_to_total(abi.INVALID, args.is_invalid.get().reduce_any().to_dtype(F64))


def _emit_tile(tile: Tile) -> dict[int, VectorValue]:
    """Evaluate the formula, write the outputs, and return the per-row amounts by total's slot.

    LLVM eliminates everything that is neither written nor returned, including whole passes.
    """
    args, spec = tile.args, tile.spec
    result = evaluate_weighted(
        FORMULAS[spec.formula].evaluate, tile, compute_gradient_scale(tile, args.total_weight)
    )

    amounts = {abi.WEIGHT: result.weight}
    if not spec.weights_only:
        if derivatives := {name: x for name, x in result.derivatives.items() if name in tile}:
            tile.write_derivatives(derivatives)
        for name, value in result.extras.items():
            if name in tile:
                tile.write_per_row(name, value)
        # An unreduced call and a backward pass do not use the loss's sum.
        if "loss" not in tile and "grad_output" not in tile:
            amounts[abi.LOSS] = result.loss
    tile.remove_unused_stores()
    mask = tile.active_rows.mask
    if spec.is_split:
        # Every segment computes the row's results, so only the first one adds them to the totals.
        mask = mask & (args.segment_start == 0)
    return {slot: tile.builder.where(mask, amount, 0.0) for slot, amount in amounts.items()}
