"""Transposes and horizontal reductions, built from lane shuffles."""

import operator
from itertools import pairwise

from crossent._backends.cpu.codegen.ir import BinaryOp, VectorBuilder, VectorValue


def _interleave_blocks(
    builder: VectorBuilder, a: VectorValue, b: VectorValue, block_size: int
) -> tuple[VectorValue, VectorValue]:
    """In blocks of `block_size` lanes, return (a0, b0, a2, b2, ...) and (a1, b1, a3, b3, ...)."""
    width = builder.width
    even = [lane + (width - block_size if lane & block_size else 0) for lane in range(width)]
    odd = [lane + (width if lane & block_size else block_size) for lane in range(width)]
    return (
        VectorValue(builder, builder.shuffle(a.value, b.value, even)),
        VectorValue(builder, builder.shuffle(a.value, b.value, odd)),
    )


def transpose_vectors(builder: VectorBuilder, rows: list[VectorValue]) -> list[VectorValue]:
    """Transpose a square matrix of `builder.width` vectors, halving the block size each round."""
    rows, block_size = list(rows), builder.width // 2
    while block_size:
        for i in range(builder.width):
            if not i & block_size:
                j = i + block_size
                rows[i], rows[j] = _interleave_blocks(builder, rows[i], rows[j], block_size)
        block_size //= 2
    return rows


def _permute_elements(
    builder: VectorBuilder,
    vectors: list[VectorValue],
    source_order: list[int],
    target_order: list[int],
) -> list[VectorValue]:
    """Permute elements across `vectors`. Each order lists the element IDs, lane by lane."""
    width, results = builder.width, []
    vector_and_lane = {element: divmod(i, width) for i, element in enumerate(source_order)}
    for start in range(0, len(target_order), width):
        sources = [vector_and_lane[element] for element in target_order[start : start + width]]
        # A shuffle has two inputs, so merge the source vectors into the result one at a time.
        first_index, *other_indices = sorted({vector_index for vector_index, _ in sources})
        result, result_lanes = vectors[first_index].value, [lane for _, lane in sources]
        for merged_index in other_indices or [first_index]:
            indices = [
                width + lane if vector_index == merged_index else result_lane
                for (vector_index, lane), result_lane in zip(sources, result_lanes, strict=True)
            ]
            result = builder.shuffle(result, vectors[merged_index].value, indices)
            result_lanes = list(range(width))
        results.append(VectorValue(builder, result))
    return results


def _list_transpose_orders(row_count: int, column_count: int) -> list[list[int]]:
    """List orders of a matrix's elements that lead from row-major to column-major.

    Each step halves every group of columns, so that an output vector has few source vectors.
    """
    column_groups, orders = [range(column_count)], []
    while True:
        orders.append(
            [
                row * column_count + column
                for group in column_groups
                for row in range(row_count)
                for column in group
            ]
        )
        if len(column_groups) == column_count:
            return orders
        halves = ((group[: len(group) // 2], group[len(group) // 2 :]) for group in column_groups)
        column_groups = [half for pair in halves for half in pair if half]


def deinterleave_vectors(
    builder: VectorBuilder, vectors: list[VectorValue], *, inverse: bool = False
) -> list[VectorValue]:
    """Convert n vectors that hold a row-major matrix of n columns to one vector per column."""
    orders = _list_transpose_orders(builder.width, len(vectors))
    for source_order, target_order in pairwise(orders[::-1] if inverse else orders):
        vectors = _permute_elements(builder, vectors, source_order, target_order)
    return vectors


def reduce_each_vector(
    builder: VectorBuilder, vectors: list[VectorValue], combine: BinaryOp
) -> VectorValue:
    """Given `builder.width` vectors, return one whose lane i is the reduction of vectors[i]."""
    while half := len(vectors) // 2:
        vectors = [
            combine(*_interleave_blocks(builder, vectors[i], vectors[i + half], half))
            for i in range(half)
        ]
    return vectors[0]


def reduce_to_width(
    builder: VectorBuilder, vector: VectorValue, width: int, combine: BinaryOp
) -> VectorValue:
    """Combine the two halves of `vector` repeatedly, until it has `width` lanes."""
    while (half := vector.value.type.count // 2) >= width:
        low, high = (
            VectorValue(builder, builder.shuffle(vector.value, vector.value, list(lanes)))
            for lanes in (range(half), range(half, 2 * half))
        )
        vector = combine(low, high)
    return vector


def sum_lanes(builder: VectorBuilder, vector: VectorValue) -> VectorValue:
    return reduce_to_width(builder, vector, 1, operator.add).extract_lane(0)
