"""The matrix multiplication of the forward pass, the backward pass and the update.

BLAS would require gathering each batch's rows, repacking the weights at every step, and a separate
pass for the bias or the update. At these sizes that takes longer than the arithmetic.
"""

from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from crossent._backends.cpu.codegen.ir import F64, Variable, VectorBuilder, VectorValue
from crossent._backends.cpu.runtime.compile import compile_cached
from crossent._backends.cpu.runtime.intrinsics import (
    allocate_stack_slots,
    as_float64_pointer,
    as_int64_pointer,
    atomic_add,
    jit_internal,
)
from crossent._backends.cpu.runtime.thread_pool import run_parallel
from crossent.networks.compiled._vectors import (
    SOURCE_DIGEST,
    TILE_ROWS,
    VECTOR_BYTES,
    to_pointer,
    vector_intrinsic,
)

# Offset tables must have this many readable entries past their end, for prefetching.
PREFETCH_PADDING = 32
# Below this many multiplications, one thread is faster than two.
MIN_PARALLEL_MULTIPLICATIONS = 2_000_000
_CHUNKS_PER_THREAD = 4


class IndexedMatrix(NamedTuple):
    """A matrix whose entry (i, j) is at address start + row_offsets[i] + column_offsets[j].

    It reads a shuffled batch without a copy. `row_offsets` and `column_offsets` are the addresses
    of int64 tables of byte offsets.
    """

    start: int
    row_offsets: int
    row_count: int
    column_offsets: int
    column_count: int


class Workers(NamedTuple):
    gemm_address: int
    pool: int
    thread_count: int


# Indices into a job's packed 64-bit arguments.
_LEFT, _ROW_OFFSETS, _ROW_COUNT, _COLUMN_OFFSETS, _DEPTH, _RIGHT, _WIDTH, _OUT, _BASE = range(9)
_BASE_STRIDE, _BETA, _ALPHA, _CHUNK_ROWS = range(9, 13)
# On a separate cache line to avoid false sharing: it is the only field that the workers write.
_NEXT_ROW = 24
_JOB_SIZE = _NEXT_ROW + 8


@jit_internal
def transpose_matrix(matrix: IndexedMatrix) -> IndexedMatrix:
    return IndexedMatrix(
        matrix.start,
        matrix.column_offsets,
        matrix.column_count,
        matrix.row_offsets,
        matrix.row_count,
    )


@jit_internal
def gemm(
    workers: Workers,
    out: int,
    beta: float,
    base: int,
    base_stride: int,
    alpha: float,
    left: IndexedMatrix,
    right: int,
    width: int,
) -> None:
    """Compute out = beta·base + alpha·left·right, bitwise equal for any thread count.

    Rows of `out` and `right` have `width` elements, a multiple of the vector width. `base` has a
    row stride of `base_stride` elements, and may alias `out`.
    """
    address = allocate_stack_slots(_JOB_SIZE)
    job, factors = as_int64_pointer(address), as_float64_pointer(address)
    job[_LEFT], job[_ROW_OFFSETS], job[_ROW_COUNT], job[_COLUMN_OFFSETS], job[_DEPTH] = left
    job[_RIGHT], job[_WIDTH], job[_OUT] = right, width, out
    job[_BASE], job[_BASE_STRIDE], factors[_BETA], factors[_ALPHA] = base, base_stride, beta, alpha
    tile_count = -(-left.row_count // TILE_ROWS)
    is_large = left.row_count * left.column_count * width >= MIN_PARALLEL_MULTIPLICATIONS
    thread_count = min(workers.thread_count, tile_count) if is_large else 1
    chunk_count = thread_count * _CHUNKS_PER_THREAD if thread_count > 1 else 1
    job[_CHUNK_ROWS], job[_NEXT_ROW] = max(tile_count // chunk_count, 1) * TILE_ROWS, 0
    run_parallel(workers.pool, workers.gemm_address, address, thread_count)


@cache
def compile_gemm_worker(dtype: np.dtype[Any]) -> Any:
    """Compile the per-thread entry point, whose address is `Workers.gemm_address`."""
    dtype_tag = dtype.type(0)

    def process_row_chunks(address: int) -> None:
        job = as_int64_pointer(address)
        while True:
            first = atomic_add(address, _NEXT_ROW, job[_CHUNK_ROWS])
            if first >= job[_ROW_COUNT]:
                return
            _multiply_rows(
                dtype_tag, address, first, min(first + job[_CHUNK_ROWS], job[_ROW_COUNT])
            )

    variant = SOURCE_DIGEST, dtype.name
    return compile_cached(
        numba.cfunc, numba.void(numba.int64), process_row_chunks, variant, _nrt=False
    )


@vector_intrinsic
def _multiply_rows(
    builder: VectorBuilder, address: VectorValue, start: VectorValue, stop: VectorValue
) -> None:
    job = [
        to_pointer(address, "int64").offset_by(field).load_scalar() for field in range(_CHUNK_ROWS)
    ]
    paired_width = job[_WIDTH] & -(2 * builder.width)
    with builder.for_range(start, stop, TILE_ROWS) as row:
        with builder.for_range(0, paired_width, 2 * builder.width) as column:
            _emit_tile(builder, job, row, column, vector_count=2)
        with builder.llvm.if_then((paired_width < job[_WIDTH]).value):
            _emit_tile(builder, job, row, paired_width, vector_count=1)


def _emit_tile(
    builder: VectorBuilder,
    job: list[VectorValue],
    first_row: VectorValue,
    column: VectorValue,
    vector_count: int,
) -> None:
    left, right = to_pointer(job[_LEFT]), to_pointer(job[_RIGHT]).offset_by(column)
    row_offsets = to_pointer(job[_ROW_OFFSETS], "int64")
    column_offsets = to_pointer(job[_COLUMN_OFFSETS], "int64")
    # A tile that extends past the last row recomputes that row, and stores it only once.
    rows = [builder.minimum(first_row + row, job[_ROW_COUNT] - 1) for row in range(TILE_ROWS)]
    starts = [left.offset_by_bytes(row_offsets.offset_by(row).load_scalar()) for row in rows]
    accumulators = [
        [Variable(builder, builder.compute_dtype, 0.0) for _ in range(vector_count)] for _ in rows
    ]
    next_row_offsets = row_offsets.offset_by(first_row + TILE_ROWS)

    with builder.for_range(0, job[_DEPTH], 1) as step:
        offset = column_offsets.offset_by(step).load_scalar()
        # Shuffled rows miss the cache. Prefetch one line of the following rows per step,
        # round-robin.
        prefetch_row = step & (64 // left.item_size - 1)
        left.offset_by_bytes(
            next_row_offsets.offset_by(prefetch_row).load_scalar() + offset
        ).prefetch()
        factors = [
            right.offset_by(step * job[_WIDTH] + v * builder.width).load()
            for v in range(vector_count)
        ]
        for start, totals in zip(starts, accumulators, strict=True):
            entry = start.offset_by_bytes(offset).load_broadcast()
            for factor, total in zip(factors, totals, strict=True):
                total.set(builder.call_elementwise("llvm.fmuladd", entry, factor, total.get()))

    beta, alpha = (job[field].bitcast(F64) for field in (_BETA, _ALPHA))
    for index, totals in enumerate(accumulators):
        row, products = first_row + index, [total.get_and_reset() * alpha for total in totals]
        with builder.llvm.if_then((row < job[_ROW_COUNT]).value, likely=True):
            base = to_pointer(job[_BASE]).offset_by(row * job[_BASE_STRIDE] + column)
            out = to_pointer(job[_OUT]).offset_by(row * job[_WIDTH] + column)
            for v, product in enumerate(products):
                base_values = base.offset_by_bytes(v * VECTOR_BYTES).load()
                result = builder.call_elementwise("llvm.fmuladd", base_values, beta, product)
                out.offset_by_bytes(v * VECTOR_BYTES).store(result)
