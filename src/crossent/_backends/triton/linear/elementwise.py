"""Kernels that read or modify a block of E outside the matmuls."""

import triton
import triton.language as tl

from crossent._backends.triton.linear.numerics import (
    ALPHA,
    BETA,
    GAMMA,
    GENERIC_ARGUMENTS,
    LABEL_ENTRY,
    LOG2_E,
    PREDICTION,
    PREDICTION_ENTRY,
    ROW_SCALE,
    combine_gradient,
    count_chunk_rows,
)

ENTRY_ROWS, TRANSFORM_CLASSES, BIAS_CLASSES = (
    tl.constexpr(128),
    tl.constexpr(4096),
    tl.constexpr(64),
)
_BIAS_ROWS = tl.constexpr(128)


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def transform_exponentials(
    exponentials: tl.tensor,
    coefficients: tl.tensor,
    class_weight: tl.tensor | None,
    counted_row_count: tl.tensor,
    row_stride: tl.int64,
    first_row: tl.int32,
    capacity: tl.int32,
    FORM: tl.constexpr,
) -> None:
    """Replace E with the logits' gradient of that `FORM`, the rows' padding included."""
    block_count = tl.cdiv(row_stride, TRANSFORM_CLASSES)
    row, block = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    if row < count_chunk_rows(counted_row_count, first_row, capacity):
        columns = block * TRANSFORM_CLASSES + tl.arange(0, TRANSFORM_CLASSES)
        pointer, mask = exponentials + row * row_stride + columns, columns < row_stride
        values, weights = tl.load(pointer, mask, 0.0).to(tl.float32), 1.0
        if class_weight is not None:
            weights = tl.load(class_weight + columns, mask, 0.0)
        alpha = tl.load(coefficients + ALPHA * capacity + row)
        beta = tl.load(coefficients + BETA * capacity + row)
        gamma = tl.load(coefficients + GAMMA * capacity + row)
        logs = tl.log2(values) * (1 / LOG2_E)
        tl.store(pointer, combine_gradient(values, logs, weights, alpha, beta, gamma, FORM), mask)


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def write_exact_entries(
    exponentials: tl.tensor,
    coefficients: tl.tensor,
    table: tl.tensor,
    packed_labels: tl.tensor,
    counted_row_count: tl.tensor,
    row_stride: tl.int64,
    first_row: tl.int32,
    capacity: tl.int32,
    row_count: tl.int64,
    first_class: tl.int32,
    class_count: tl.int32,
    FORM: tl.constexpr,
) -> None:
    """Set the label's entry and, for the entropy's gradient, the most likely class's."""
    rows = tl.program_id(0) * ENTRY_ROWS + tl.arange(0, ENTRY_ROWS)
    is_counted = rows < count_chunk_rows(counted_row_count, first_row, capacity)
    pointer = exponentials + rows.to(tl.int64) * row_stride
    column = tl.load(packed_labels + first_row + rows, is_counted, 0) - first_class
    mask = is_counted & (column >= 0) & (column < class_count)
    tl.store(pointer + column, tl.load(coefficients + LABEL_ENTRY * capacity + rows, mask), mask)
    if FORM == "entropy":
        prediction = tl.load(table + PREDICTION * row_count + first_row + rows, is_counted, 0.0)
        other = prediction.to(tl.int32) - first_class
        mask = is_counted & (other >= 0) & (other < class_count) & (other != column)
        tl.store(
            pointer + other, tl.load(coefficients + PREDICTION_ENTRY * capacity + rows, mask), mask
        )


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def add_bias_gradient(
    exponentials: tl.tensor,
    coefficients: tl.tensor,
    grad_bias: tl.tensor,
    counted_row_count: tl.tensor,
    row_stride: tl.int64,
    first_row: tl.int32,
    capacity: tl.int32,
    class_count: tl.int32,
) -> None:
    """Add Eᵀ·v. The rows of E are padded to whole tiles, so the loads need no class mask."""
    columns = tl.program_id(0) * BIAS_CLASSES + tl.arange(0, BIAS_CLASSES)
    chunk_row_count = count_chunk_rows(counted_row_count, first_row, capacity)
    total = tl.zeros([_BIAS_ROWS, BIAS_CLASSES], tl.float32)
    for start in range(0, chunk_row_count, _BIAS_ROWS):
        rows = (start + tl.arange(0, _BIAS_ROWS))[:, None]
        scales = tl.load(coefficients + ROW_SCALE * capacity + rows, rows < chunk_row_count, 0.0)
        pointer = exponentials + rows.to(tl.int64) * row_stride + columns[None, :]
        total += scales * tl.load(pointer, rows < chunk_row_count, 0.0).to(tl.float32)
    mask = columns < class_count
    tl.store(grad_bias + columns, tl.load(grad_bias + columns, mask) + tl.sum(total, 0), mask)
