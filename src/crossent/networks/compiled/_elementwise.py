"""Transpose and Adam kernels. Arrays are passed by address and padded to the vector width."""

from crossent._backends.cpu.codegen.ir import VectorBuilder, VectorValue
from crossent._backends.cpu.codegen.ops import VectorOps
from crossent._backends.cpu.codegen.shuffle import transpose_vectors
from crossent._formulas.context import Value
from crossent.networks.compiled._vectors import to_pointer, vector_intrinsic

# Kingma and Ba's defaults.
MEAN_DECAY, SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8


@vector_intrinsic
def copy_transposed(
    builder: VectorBuilder,
    out: VectorValue,
    source: VectorValue,
    row_count: VectorValue,
    column_count: VectorValue,
) -> None:
    with (
        builder.for_range(0, row_count, builder.width) as row,
        builder.for_range(0, column_count, builder.width) as column,
    ):
        tile_origin = to_pointer(source).offset_by(row * column_count + column)
        tile = [tile_origin.offset_by(column_count * lane).load() for lane in range(builder.width)]
        for lane, vector in enumerate(transpose_vectors(builder, tile)):
            to_pointer(out).offset_by((column + lane) * row_count + row).store(vector)


@vector_intrinsic
def apply_adam_update(
    builder: VectorBuilder,
    parameters: VectorValue,
    gradients: VectorValue,
    means: VectorValue,
    squares: VectorValue,
    count: VectorValue,
    rate: VectorValue,
    correction: VectorValue,
) -> None:
    """Emit one Adam step.

    `rate` includes the first moment's bias correction, and `correction` is the bias correction of
    the second moment's square root.
    """
    ops = VectorOps(builder)
    with builder.for_range(0, count, builder.width) as index:
        gradient = to_pointer(gradients).offset_by(index).load()

        def update_moment(averages: VectorValue, decay: float, sample: Value) -> Value:
            element = to_pointer(averages).offset_by(index)
            average = ops.fma(element.load(), decay, (1 - decay) * sample)
            # With zero gradients the moments would decay to subnormals, which are slow.
            element.store(ops.where(ops.abs(average) < 2**20 * ops.tiny, 0.0, average))
            return average

        mean = update_moment(means, MEAN_DECAY, gradient)
        root = builder.call_elementwise(
            "llvm.sqrt", update_moment(squares, SQUARE_DECAY, gradient * gradient)
        )
        element = to_pointer(parameters).offset_by(index)
        # root − root is NaN if the second moment overflows. Otherwise the step would be 0, and the
        # divergence would go undetected.
        step = mean * rate / ops.fma(root, correction, _EPSILON) + (root - root)
        element.store(element.load() - step)
