"""The three matmuls: persistent kernels whose operands are TMA descriptors."""

import triton
import triton.language as tl

from crossent._backends.triton.linear import schedule
from crossent._backends.triton.linear.numerics import (
    ALPHA,
    BETA,
    GAMMA,
    GENERIC_ARGUMENTS,
    LOG2_E,
    LOWEST,
    MAX_LOGIT,
    MEAN_WEIGHT,
    MEAN_WEIGHTED_LOGIT,
    PREDICTION,
    SHIFT,
    SUM_EXP_EXCLUDING_MAX,
    SUM_EXP_LOG,
    apply_softcap,
    combine_gradient,
    count_chunk_rows,
)

_MAX_SPLIT_COUNT = tl.constexpr(schedule.MAX_SPLIT_COUNT)


@triton.jit
def locate_tile(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """Tiles that run together span `GROUP` row tiles, and so share operands in the L2 cache."""
    first = index // (GROUP * column_tiles) * GROUP
    size, offset = tl.minimum(row_tiles - first, GROUP), index % (GROUP * column_tiles)
    return first + offset % size, offset // size


@triton.jit
def split_columns(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    if COUNT == 1:
        return (tile,)
    else:
        left, right = tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        return split_columns(left, COUNT // 2) + split_columns(right, COUNT // 2)


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def compute_exponentials(
    packed_hidden: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    exponentials: tl.tensor_descriptor | None,
    statistics: tl.tensor | None,
    coefficients: tl.tensor | None,
    bias: tl.tensor | None,
    class_weight: tl.tensor | None,
    table: tl.tensor,
    counted_row_count: tl.tensor,
    first_row: tl.int32,
    capacity: tl.int32,
    row_count: tl.int64,
    first_class: tl.int32,
    class_count: tl.int32,
    total_class_count: tl.int32,
    feature_count: tl.int32,
    softcap: tl.float32,
    inverse_temperature: tl.float32,
    CAP: tl.constexpr,
    FORM: tl.constexpr,
    STATISTIC_COUNT: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_PREDICTION: tl.constexpr,
    PART: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """For one chunk of rows and one block of classes, write E, the tiles' statistics, or both.

    With `coefficients`, write the logits' gradient of that `FORM` instead of E. `bias` and
    `class_weight` are float32, begin at the block and are padded to whole tiles, with -inf and 0.
    Without `HAS_BIAS`, `bias` is 0 and only masks the last tile.
    """
    ROWS: tl.constexpr = packed_hidden.block_shape[0]
    CLASSES: tl.constexpr = weight.block_shape[0]
    FEATURES: tl.constexpr = weight.block_shape[1]
    chunk_row_count = count_chunk_rows(counted_row_count, first_row, capacity)
    row_tiles, class_tiles = tl.cdiv(chunk_row_count, ROWS), tl.cdiv(class_count, CLASSES)
    rate, step_count = inverse_temperature * LOG2_E, tl.cdiv(feature_count, FEATURES)
    # Otherwise the compiler emits the epilogue a second time, for an empty inner loop.
    tl.assume(step_count > 0)
    for index in tl.range(
        tl.program_id(0), row_tiles * class_tiles, tl.num_programs(0), flatten=True
    ):
        row_tile, class_tile = locate_tile(index, row_tiles, class_tiles, GROUP)
        logits = tl.zeros([ROWS, CLASSES], tl.float32)
        for step in range(step_count):
            hidden_tile = packed_hidden.load([row_tile * ROWS, step * FEATURES])
            weight_tile = weight.load([class_tile * CLASSES, step * FEATURES])
            logits = tl.dot(hidden_tile, weight_tile.T, logits)

        rows = row_tile * ROWS + tl.arange(0, ROWS)
        is_counted = rows < chunk_row_count
        if exponentials is not None:
            shift = tl.load(table + SHIFT * row_count + first_row + rows, is_counted, 0.0)
            # The weight's gradient reads the rows that fill the last tile, so their E must be 0.
            shift = tl.where(is_counted, apply_softcap(shift, softcap, CAP)[0], float("inf"))
        if statistics is not None:
            # A finite maximum keeps the centered logits of a fully masked tile from being NaN.
            maximum = tl.full([ROWS], LOWEST, tl.float32)
            sum_exp_excluding_max, maximum_count = (
                tl.zeros([ROWS], tl.float32),
                tl.zeros([ROWS], tl.float32),
            )
            extra_sum, mean_weight = tl.zeros([ROWS], tl.float32), 0.0
            prediction = tl.full([ROWS], CLASSES, tl.int32)
        else:
            origin = shift
        if coefficients is not None:
            alpha = tl.load(coefficients + ALPHA * capacity + rows, is_counted, 0.0)[:, None]
            beta = tl.load(coefficients + BETA * capacity + rows, is_counted, 0.0)[:, None]
            gamma = tl.load(coefficients + GAMMA * capacity + rows, is_counted, 0.0)[:, None]

        # `PART` classes at a time, or the temporaries spill registers.
        parts = split_columns(logits, CLASSES // PART)
        for part in tl.static_range(CLASSES // PART):
            z, first_column = parts[part], class_tile * CLASSES + part * PART
            if bias is not None and (HAS_BIAS or first_column + PART > class_count):
                z += tl.load(bias + first_column + tl.arange(0, PART))[None, :]
            if statistics is not None:
                previous_maximum, maximum = maximum, tl.maximum(maximum, tl.max(z, 1))
                new_origin = apply_softcap(maximum, softcap, CAP)[0]
                if part > 0:
                    # Rescale the sums to the new maximum.
                    has_new_maximum, max_change = (
                        maximum > previous_maximum,
                        tl.maximum(origin - new_origin, LOWEST),
                    )
                    decay = tl.exp2(max_change * rate)
                    total = (sum_exp_excluding_max + maximum_count) * decay
                    sum_exp_excluding_max = tl.where(has_new_maximum, total, sum_exp_excluding_max)
                    maximum_count = tl.where(has_new_maximum, 0.0, maximum_count)
                    prediction = tl.where(has_new_maximum, CLASSES, prediction)
                    if FORM == "entropy":
                        extra_sum = extra_sum * decay + total * max_change
                    if FORM == "smoothing":
                        extra_sum += mean_weight * max_change
                origin = new_origin
            capped, softcap_derivative = apply_softcap(z, softcap, CAP)
            centered_logit = capped - origin[:, None]
            exponential = tl.exp2(centered_logit * rate)
            weights = 1.0
            if class_weight is not None:
                weights = tl.load(class_weight + first_column + tl.arange(0, PART))[None, :]
            if statistics is not None:
                is_maximum = z == maximum[:, None]
                one_at_maximum = tl.where(is_maximum, 1.0, 0.0)
                sum_exp_excluding_max += tl.sum(exponential - one_at_maximum, 1)
                maximum_count += tl.sum(one_at_maximum, 1)
                if HAS_PREDICTION:
                    offsets = tl.where(is_maximum, tl.arange(0, PART)[None, :], CLASSES)
                    prediction = tl.minimum(prediction, part * PART + tl.min(offsets, 1))
                if FORM == "entropy":
                    extra_sum += tl.sum(exponential * tl.maximum(centered_logit, LOWEST), 1)
                if FORM == "smoothing":
                    # Divided first, because finite masks would overflow the sum.
                    fractions = weights * (1.0 / total_class_count)
                    extra_sum += tl.sum(
                        tl.where(fractions == 0, 0.0, centered_logit) * fractions, 1
                    )
                    mean_weight += tl.sum(fractions)
                if exponentials is not None:
                    exponential *= tl.exp2((origin - shift) * rate)[:, None]
            if coefficients is not None:
                log_exponential = centered_logit * inverse_temperature
                exponential = combine_gradient(
                    exponential, log_exponential, weights, alpha, beta, gamma, FORM
                )
            if exponentials is not None:
                exponentials.store(
                    [row_tile * ROWS, first_column],
                    (exponential * softcap_derivative).to(weight.dtype),
                )

        if statistics is not None:
            tile = tl.cast(first_class // CLASSES + class_tile, tl.int64)
            pointer = statistics + tile * STATISTIC_COUNT * capacity + rows
            tl.store(pointer + MAX_LOGIT * capacity, maximum, is_counted)
            tl.store(
                pointer + SUM_EXP_EXCLUDING_MAX * capacity,
                sum_exp_excluding_max + (maximum_count - 1),
                is_counted,
            )
            if HAS_PREDICTION:
                prediction += first_class + class_tile * CLASSES
                tl.store(pointer + PREDICTION * capacity, prediction.to(tl.float32), is_counted)
            if FORM == "entropy":
                tl.store(
                    pointer + SUM_EXP_LOG * capacity, extra_sum * inverse_temperature, is_counted
                )
            if FORM == "smoothing":
                tl.store(pointer + MEAN_WEIGHTED_LOGIT * capacity, extra_sum, is_counted)
                tl.store(pointer + MEAN_WEIGHT * capacity, mean_weight, is_counted)


@triton.jit
def store_tile(
    output: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    """A float32 tile does not fit in shared memory beside the pipeline's stages. Its halves do."""
    halves = split_columns(tile.to(output.dtype), 2)
    for half in tl.static_range(2):
        position = [row, column + half * (tile.shape[1] // 2)]
        if ADD:
            # Each address has one writer in a launch, so the result is deterministic.
            output.atomic_add(position, halves[half])
        else:
            output.store(position, halves[half])


@triton.jit
def select_split_count(
    row_tiles: tl.tensor,
    feature_tiles: tl.tensor,
    max_row_tiles: tl.tensor,
    program_count: tl.tensor,
) -> tl.tensor:
    """Into how many parts to split the classes, so that the last wave of tiles is nearly full."""
    split_counts = tl.arange(1, _MAX_SPLIT_COUNT + 1)
    tile_counts = tl.maximum(row_tiles, 1) * feature_tiles * split_counts
    occupancy = tile_counts / (tl.cdiv(tile_counts, program_count) * program_count)
    scores = tl.where(
        split_counts * row_tiles <= max_row_tiles, occupancy - 0.005 * split_counts, -1.0
    )
    return tl.argmax(scores, 0) + 1


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def multiply_by_weight(
    exponentials: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    partial_sums: tl.tensor_descriptor,
    counted_row_count: tl.tensor,
    first_row: tl.int32,
    capacity: tl.int32,
    max_row_tiles: tl.int32,
    class_count: tl.int32,
    feature_count: tl.int32,
    ADD: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Write or add E·weight, with the parts of the split sum one below the other."""
    ROWS: tl.constexpr = exponentials.block_shape[0]
    CLASSES: tl.constexpr = weight.block_shape[0]
    FEATURES: tl.constexpr = weight.block_shape[1]
    row_tiles = tl.cdiv(count_chunk_rows(counted_row_count, first_row, capacity), ROWS)
    feature_tiles = tl.cdiv(feature_count, FEATURES)
    split_count = select_split_count(row_tiles, feature_tiles, max_row_tiles, tl.num_programs(0))
    tile_count, step_count = (
        row_tiles * feature_tiles,
        tl.cdiv(tl.cdiv(class_count, CLASSES), split_count),
    )
    for index in range(tl.program_id(0), tile_count * split_count, tl.num_programs(0)):
        split = index // tile_count
        row_tile, feature_tile = locate_tile(index % tile_count, row_tiles, feature_tiles, GROUP)
        total = tl.zeros([ROWS, FEATURES], tl.float32)
        for step in range(split * step_count, (split + 1) * step_count):
            exponential_tile = exponentials.load([row_tile * ROWS, step * CLASSES])
            total = tl.dot(
                exponential_tile, weight.load([step * CLASSES, feature_tile * FEATURES]), total
            )
        store_tile(
            partial_sums, (split * row_tiles + row_tile) * ROWS, feature_tile * FEATURES, total, ADD
        )


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def multiply_by_hidden(
    exponentials: tl.tensor_descriptor,
    scaled_hidden: tl.tensor_descriptor,
    grad_weight: tl.tensor_descriptor,
    counted_row_count: tl.tensor,
    first_row: tl.int32,
    capacity: tl.int32,
    class_count: tl.int32,
    feature_count: tl.int32,
    ADD: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Write or add Eᵀ·scaled_hidden."""
    ROWS: tl.constexpr = exponentials.block_shape[0]
    CLASSES: tl.constexpr = exponentials.block_shape[1]
    FEATURES: tl.constexpr = scaled_hidden.block_shape[1]
    chunk_row_count = count_chunk_rows(counted_row_count, first_row, capacity)
    class_tiles, feature_tiles = tl.cdiv(class_count, CLASSES), tl.cdiv(feature_count, FEATURES)
    tile_count = class_tiles * feature_tiles
    if ADD:
        tile_count = tl.where(chunk_row_count > 0, tile_count, 0)
    # Without counted rows E is uninitialized, so the one step reads zeros from beyond its end.
    first_step = tl.where(chunk_row_count > 0, 0, tl.cdiv(capacity, ROWS))
    step_count = tl.maximum(tl.cdiv(chunk_row_count, ROWS), 1)
    tl.assume(step_count > 0)
    for index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), flatten=True):
        class_tile, feature_tile = locate_tile(index, class_tiles, feature_tiles, GROUP)
        total = tl.zeros([CLASSES, FEATURES], tl.float32)
        for step in range(step_count):
            exponential_tile = exponentials.load([(first_step + step) * ROWS, class_tile * CLASSES])
            hidden_tile = scaled_hidden.load([step * ROWS, feature_tile * FEATURES])
            total = tl.dot(exponential_tile.T, hidden_tile, total)
        store_tile(grad_weight, class_tile * CLASSES, feature_tile * FEATURES, total, ADD)
