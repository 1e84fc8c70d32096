"""Kernels that move rows between the caller's order and the packed order, counted rows first."""

import triton
import triton.language as tl

from crossent._backends.triton.linear.matmuls import select_split_count
from crossent._backends.triton.linear.numerics import (
    GENERIC_ARGUMENTS,
    LABEL_LOGIT,
    SHIFT,
    count_chunk_rows,
)

BLOCK_ROWS, _BLOCK_FEATURES = tl.constexpr(8), tl.constexpr(512)
INDEX_ROWS, _INDEX_FEATURES = tl.constexpr(64), tl.constexpr(128)


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def index_rows(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    labels: tl.tensor,
    cumulative_counts: tl.tensor,
    source_rows: tl.tensor,
    packed_labels: tl.tensor,
    table: tl.tensor,
    hidden_row_stride: tl.int64,
    weight_row_stride: tl.int64,
    row_count: tl.int64,
    first_class: tl.int64,
    class_count: tl.int64,
    feature_count: tl.int32,
) -> None:
    """Record each packed row's source row, label and label logit, which is 0 in other shards."""
    rows = tl.program_id(0).to(tl.int64) * INDEX_ROWS + tl.arange(0, INDEX_ROWS)
    is_row = rows < row_count
    counts = tl.load(cumulative_counts + rows, is_row, 0)
    is_counted = counts > tl.load(cumulative_counts + rows - 1, is_row & (rows > 0), 0)
    counted_row_count = tl.load(cumulative_counts + row_count - 1)
    packed_rows = tl.where(is_counted, counts - 1, counted_row_count + rows - counts)
    label = tl.load(labels + rows, is_row, 0).to(tl.int64)
    is_local = is_counted & (label >= first_class) & (label < first_class + class_count)
    columns = tl.where(is_local, label - first_class, 0)
    # The diagonal of a matmul, which the tensor cores then round as they do the other logits.
    products = tl.zeros([INDEX_ROWS, INDEX_ROWS], tl.float32)
    for start in range(0, feature_count, _INDEX_FEATURES):
        features = start + tl.arange(0, _INDEX_FEATURES)[None, :]
        mask = is_local[:, None] & (features < feature_count)
        x = tl.load(hidden + rows[:, None] * hidden_row_stride + features, mask, 0.0)
        w = tl.load(weight + columns[:, None] * weight_row_stride + features, mask, 0.0)
        products = tl.dot(x, w.T, products)
    logits = tl.sum(tl.where(rows[:, None] == rows[None, :], products, 0.0), 1)
    if bias is not None:
        logits += tl.load(bias + columns, is_local, 0.0)
    tl.store(source_rows + packed_rows, rows, is_row)
    tl.store(packed_labels + packed_rows, label, is_row)
    tl.store(table + LABEL_LOGIT * row_count + packed_rows, logits, is_row)
    tl.store(table + SHIFT * row_count + packed_rows, logits, is_row)


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def gather_rows(
    hidden: tl.tensor,
    output: tl.tensor,
    row_scales: tl.tensor | None,
    source_rows: tl.tensor,
    counted_row_count: tl.tensor,
    hidden_row_stride: tl.int64,
    first_row: tl.int32,
    capacity: tl.int32,
    feature_count: tl.int32,
) -> None:
    """Pack one chunk, optionally scaled. Ignored rows may hold NaN, and become 0."""
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    is_counted = rows < count_chunk_rows(counted_row_count, first_row, capacity)
    sources = (
        hidden
        + tl.load(source_rows + first_row + rows, is_counted, 0).to(tl.int64) * hidden_row_stride
    )
    for start in range(0, feature_count, _BLOCK_FEATURES):
        features = start + tl.arange(0, _BLOCK_FEATURES)[None, :]
        values = tl.load(sources + features, is_counted & (features < feature_count), 0.0)
        if row_scales is not None:
            values = values.to(tl.float32) * tl.load(row_scales + rows, is_counted, 0.0)
        tl.store(
            output + rows * feature_count + features,
            values,
            (rows < capacity) & (features < feature_count),
        )


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def scatter_rows(
    partial_sums: tl.tensor,
    grad_hidden: tl.tensor,
    row_scales: tl.tensor,
    source_rows: tl.tensor,
    counted_row_count: tl.tensor,
    first_row: tl.int32,
    capacity: tl.int32,
    max_row_tiles: tl.int32,
    program_count: tl.int32,
    feature_count: tl.int32,
    TILE_ROWS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """Add the parts that `multiply_by_weight` wrote, scale them, and restore the caller's order."""
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    chunk_row_count = count_chunk_rows(counted_row_count, first_row, capacity)
    row_tiles, feature_tiles = (
        tl.cdiv(chunk_row_count, TILE_ROWS),
        tl.cdiv(feature_count, TILE_FEATURES),
    )
    split_count = select_split_count(row_tiles, feature_tiles, max_row_tiles, program_count)
    is_row, is_counted = rows < capacity, rows < chunk_row_count
    scales = tl.load(row_scales + rows, is_counted, 0.0)
    destinations = (
        grad_hidden
        + tl.load(source_rows + first_row + rows, is_row, 0).to(tl.int64) * feature_count
    )
    for start in range(0, feature_count, _BLOCK_FEATURES):
        features = start + tl.arange(0, _BLOCK_FEATURES)[None, :]
        total = tl.zeros([BLOCK_ROWS, _BLOCK_FEATURES], tl.float32)
        for split in range(split_count):
            offsets = (split * row_tiles * TILE_ROWS + rows) * feature_count + features
            total += tl.load(partial_sums + offsets, is_counted & (features < feature_count), 0.0)
        tl.store(destinations + features, total * scales, is_row & (features < feature_count))
