"""Kernels that merge the tiles' statistics into each row's loss and gradient coefficients."""

import triton
import triton.language as tl

from crossent._backends.triton.linear.numerics import (
    ALPHA,
    BETA,
    GAMMA,
    GENERIC_ARGUMENTS,
    LABEL_ENTRY,
    LABEL_LOGIT,
    LOG2_E,
    LOWEST,
    MAX_LOGIT,
    MEAN_WEIGHT,
    MEAN_WEIGHTED_LOGIT,
    PREDICTION,
    PREDICTION_ENTRY,
    ROW_SCALE,
    SHIFT,
    SUM_EXP_EXCLUDING_MAX,
    SUM_EXP_LOG,
    apply_softcap,
    count_chunk_rows,
    log1p,
)

MERGED_ROWS, BLOCK_ROWS = tl.constexpr(16), tl.constexpr(128)
_MERGED_TILES = tl.constexpr(128)
# E stays below exp of this, so that it and the row scale are both far from the ends of the range.
_MAX_LOG_EXPONENTIAL = tl.constexpr(40.0)


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def merge_statistics(
    statistics: tl.tensor,
    table: tl.tensor,
    counted_row_count: tl.tensor,
    first_row: tl.int32,
    capacity: tl.int32,
    row_count: tl.int64,
    tile_count: tl.int32,
    softcap: tl.float32,
    inverse_temperature: tl.float32,
    CAP: tl.constexpr,
    FORM: tl.constexpr,
    STATISTIC_COUNT: tl.constexpr,
    HAS_PREDICTION: tl.constexpr,
) -> None:
    """`statistics` has shape (tiles, STATISTIC_COUNT, capacity). A tile may be a whole shard."""
    rows = tl.program_id(0) * MERGED_ROWS + tl.arange(0, MERGED_ROWS)
    is_counted = rows < count_chunk_rows(counted_row_count, first_row, capacity)
    tiles = tl.arange(0, _MERGED_TILES)[:, None]
    tile_stride = tl.cast(capacity, tl.int64) * STATISTIC_COUNT

    maximum = tl.full([MERGED_ROWS], LOWEST, tl.float32)
    for start in range(0, tile_count, _MERGED_TILES):
        mask = (start + tiles < tile_count) & is_counted[None, :]
        pointer = statistics + (start + tiles) * tile_stride + rows[None, :]
        maximum = tl.maximum(
            maximum, tl.max(tl.load(pointer + MAX_LOGIT * capacity, mask, LOWEST), 0)
        )
    origin = apply_softcap(maximum, softcap, CAP)[0]

    zeros = tl.zeros([MERGED_ROWS], tl.float32)
    sum_exp_excluding_max, maximum_count, extra_sum, mean_weight = zeros, zeros, zeros, zeros
    prediction = tl.full([MERGED_ROWS], float("inf"), tl.float32)
    for start in range(0, tile_count, _MERGED_TILES):
        mask = (start + tiles < tile_count) & is_counted[None, :]
        pointer = statistics + (start + tiles) * tile_stride + rows[None, :]
        # The defaults are those of a fully masked tile.
        tile_maximum = tl.load(pointer + MAX_LOGIT * capacity, mask, LOWEST)
        tile_sum_exp = tl.load(pointer + SUM_EXP_EXCLUDING_MAX * capacity, mask, -1.0)
        is_maximum = (tile_maximum == maximum[None, :]) & (tile_sum_exp != -1)
        centered_logit = tl.maximum(
            apply_softcap(tile_maximum, softcap, CAP)[0] - origin[None, :], LOWEST
        )
        decay = tl.exp2(centered_logit * (inverse_temperature * LOG2_E))
        total = (1 + tile_sum_exp) * decay
        sum_exp_excluding_max += tl.sum(tl.where(is_maximum, tile_sum_exp, total), 0)
        maximum_count += tl.sum(tl.where(is_maximum, 1.0, 0.0), 0)
        if HAS_PREDICTION:
            classes = tl.load(pointer + PREDICTION * capacity, is_maximum, float("inf"))
            prediction = tl.minimum(prediction, tl.min(classes, 0))
        if FORM == "entropy":
            sum_exp_log = tl.load(pointer + SUM_EXP_LOG * capacity, mask, 0.0)
            extra_sum += tl.sum(
                sum_exp_log * decay + total * centered_logit * inverse_temperature, 0
            )
        if FORM == "smoothing":
            fractions = tl.load(pointer + MEAN_WEIGHT * capacity, mask, 0.0)
            weighted_logits = tl.load(pointer + MEAN_WEIGHTED_LOGIT * capacity, mask, 0.0)
            extra_sum += tl.sum(weighted_logits + fractions * centered_logit, 0)
            mean_weight += tl.sum(fractions, 0)

    output = table + first_row + rows
    tl.store(output + MAX_LOGIT * row_count, maximum, is_counted)
    tl.store(
        output + SUM_EXP_EXCLUDING_MAX * row_count,
        sum_exp_excluding_max + (maximum_count - 1),
        is_counted,
    )
    if HAS_PREDICTION:
        tl.store(output + PREDICTION * row_count, prediction, is_counted)
    if FORM == "entropy":
        tl.store(output + SUM_EXP_LOG * row_count, extra_sum, is_counted)
    if FORM == "smoothing":
        tl.store(output + MEAN_WEIGHTED_LOGIT * row_count, extra_sum, is_counted)
        tl.store(output + MEAN_WEIGHT * row_count, mean_weight, is_counted)


@triton.jit
def load_softmax(
    entries: tl.tensor,
    mask: tl.tensor,
    row_count: tl.tensor,
    softcap: tl.tensor,
    inverse_temperature: tl.tensor,
    CAP: tl.constexpr,
) -> tl.tuple:
    """Return the capped maximum, the sum without it, and the centered, tempered label and shift."""
    maximum = tl.load(entries + MAX_LOGIT * row_count, mask, 0.0)
    sum_exp_excluding_max = tl.load(entries + SUM_EXP_EXCLUDING_MAX * row_count, mask, 0.0)
    # A row with +inf, or with only -inf, has no softmax.
    sum_exp_excluding_max = tl.where(
        (maximum == float("inf")) | (sum_exp_excluding_max < 0), float("nan"), sum_exp_excluding_max
    )
    origin = apply_softcap(maximum, softcap, CAP)[0]
    label_logit = apply_softcap(
        tl.load(entries + LABEL_LOGIT * row_count, mask, 0.0), softcap, CAP
    )[0]
    centered_label_logit = (label_logit - origin) * inverse_temperature
    # If the other classes sum to under 1/2, each of their centered logits is below -ln 2.
    is_maximum = (centered_label_logit > 0) | (
        (centered_label_logit > -0.35) & (sum_exp_excluding_max < 0.5)
    )
    shift = apply_softcap(tl.load(entries + SHIFT * row_count, mask, 0.0), softcap, CAP)[0]
    return (
        origin,
        sum_exp_excluding_max,
        tl.where(is_maximum, 0.0, centered_label_logit),
        (shift - origin) * inverse_temperature,
    )


@triton.jit
def load_label_weight(
    class_weight: tl.tensor | None, labels: tl.tensor, mask: tl.tensor, total_class_count: tl.tensor
) -> tl.tensor:
    if class_weight is None:
        return 1.0
    else:
        label = tl.load(labels, mask, 0)
        return tl.load(class_weight + label, mask & (label >= 0) & (label < total_class_count), 0.0)


@triton.jit
def scale_z_loss(z_loss: tl.tensor, class_weight_scale: tl.tensor | None) -> tl.tensor:
    """The mean's divisor has the class weights' scale, although they do not multiply z-loss."""
    if class_weight_scale is not None:
        z_loss = (z_loss * tl.load(class_weight_scale)).to(tl.float32)
    return z_loss


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def compute_losses(
    table: tl.tensor,
    source_rows: tl.tensor,
    packed_labels: tl.tensor,
    class_weight: tl.tensor | None,
    losses: tl.tensor,
    entropies: tl.tensor | None,
    predictions: tl.tensor | None,
    counted_row_count: tl.tensor,
    retry_row_count: tl.tensor | None,
    first_row: tl.int32,
    capacity: tl.int32,
    row_count: tl.int64,
    total_class_count: tl.int32,
    softcap: tl.float32,
    inverse_temperature: tl.float32,
    label_smoothing: tl.float32,
    z_loss: tl.float32,
    class_weight_scale: tl.tensor | None,
    CAP: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Write the unweighted results in the caller's order, and move the shifts that are too far."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mask = rows < count_chunk_rows(counted_row_count, first_row, capacity)
    entries, source = table + first_row + rows, tl.load(source_rows + first_row + rows, mask, 0)
    origin, sum_exp_excluding_max, centered_label_logit, centered_shift = load_softmax(
        entries, mask, row_count, softcap, inverse_temperature, CAP
    )
    overflows = mask & (tl.abs(centered_shift) > _MAX_LOG_EXPONENTIAL)
    tl.store(entries + SHIFT * row_count, tl.load(entries + MAX_LOGIT * row_count, mask), overflows)
    if retry_row_count is not None:
        # Every writer stores the same value.
        tl.store(retry_row_count + 0 * rows, tl.load(counted_row_count), overflows)

    log_total = log1p(sum_exp_excluding_max)
    label_weight = load_label_weight(
        class_weight, packed_labels + first_row + rows, mask, total_class_count
    )
    mass = label_weight * (1 - label_smoothing) + tl.zeros_like(log_total)
    loss = mass * (log_total - tl.where(mass == 0, 0.0, centered_label_logit))
    if FORM == "smoothing":
        mean_weight = tl.load(entries + MEAN_WEIGHT * row_count, mask, 0.0)
        mean_weighted_logit = tl.load(entries + MEAN_WEIGHTED_LOGIT * row_count, mask, 0.0)
        loss += (
            label_smoothing * mean_weight * log_total
            - label_smoothing * mean_weighted_logit * inverse_temperature
        )
    logsumexp = origin * inverse_temperature + log_total
    z_loss = scale_z_loss(z_loss, class_weight_scale)
    if z_loss != 0:
        loss += z_loss * logsumexp * logsumexp
    tl.store(losses + source, loss, mask)
    if entropies is not None:
        sum_exp_log = tl.load(entries + SUM_EXP_LOG * row_count, mask, 0.0)
        tl.store(entropies + source, log_total - sum_exp_log / (1 + sum_exp_excluding_max), mask)
    if predictions is not None:
        prediction = tl.load(entries + PREDICTION * row_count, mask, 0.0)
        tl.store(predictions + source, tl.where(sum_exp_excluding_max >= 0, prediction, -1.0), mask)


@triton.jit(do_not_specialize=GENERIC_ARGUMENTS)
def compute_coefficients(
    table: tl.tensor,
    source_rows: tl.tensor,
    packed_labels: tl.tensor,
    class_weight: tl.tensor | None,
    grad_loss: tl.tensor,
    grad_entropy: tl.tensor | None,
    coefficients: tl.tensor,
    counted_row_count: tl.tensor,
    first_row: tl.int32,
    capacity: tl.int32,
    row_count: tl.int64,
    total_class_count: tl.int32,
    softcap: tl.float32,
    inverse_temperature: tl.float32,
    label_smoothing: tl.float32,
    z_loss: tl.float32,
    class_weight_scale: tl.tensor | None,
    CAP: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """`grad_loss` and `grad_entropy` have one value for each row, in the caller's order."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mask = rows < count_chunk_rows(counted_row_count, first_row, capacity)
    entries, source = table + first_row + rows, tl.load(source_rows + first_row + rows, mask, 0)
    origin, sum_exp_excluding_max, centered_label_logit, centered_shift = load_softmax(
        entries, mask, row_count, softcap, inverse_temperature, CAP
    )
    inverse_total, label_exp = (
        1 / (1 + sum_exp_excluding_max),
        tl.exp2(centered_label_logit * LOG2_E),
    )
    probability, complement = (
        label_exp * inverse_total,
        (sum_exp_excluding_max + (1 - label_exp)) * inverse_total,
    )
    # Each probability is this times its E.
    normalizer = tl.exp2(centered_shift * LOG2_E) * inverse_total

    label_weight = load_label_weight(
        class_weight, packed_labels + first_row + rows, mask, total_class_count
    )
    uniform_mass = label_smoothing / total_class_count
    label_mass = label_weight * ((1 - label_smoothing) + uniform_mass)
    # The mass on the other classes, and z-loss's gradient, which acts like such mass.
    other_mass = tl.zeros_like(origin)
    if FORM == "smoothing":
        mean_weight = tl.load(entries + MEAN_WEIGHT * row_count, mask, 0.0)
        other_mass = label_smoothing * mean_weight - uniform_mass * label_weight
    z_loss = scale_z_loss(z_loss, class_weight_scale)
    if z_loss != 0:
        other_mass += 2 * z_loss * (origin * inverse_temperature + log1p(sum_exp_excluding_max))
    total_mass = label_mass + other_mass
    label_entry = other_mass * probability - label_mass * complement

    row_grad_loss, output = tl.load(grad_loss + source, mask, 0.0), coefficients + rows
    if FORM == "plain":
        # If z-loss cancels the mass, a negligible one keeps the label's entry finite.
        total_mass = tl.where(total_mass == 0, 1e-10 * label_mass, total_mass)
        label_entry = tl.where(total_mass == 0, 0.0, label_entry / total_mass / normalizer)
        row_scale = row_grad_loss * total_mass * normalizer
    elif FORM == "smoothing":
        row_scale = row_grad_loss
        tl.store(output + ALPHA * capacity, total_mass * normalizer, mask)
        tl.store(output + GAMMA * capacity, uniform_mass, mask)
    else:
        row_scale, row_grad_entropy = 1.0, tl.load(grad_entropy + source, mask, 0.0)
        mean_centered_logit = tl.load(entries + SUM_EXP_LOG * row_count, mask, 0.0) * inverse_total
        alpha = (
            row_grad_loss + row_grad_entropy * (mean_centered_logit - centered_shift)
        ) * normalizer
        tl.store(output + ALPHA * capacity, alpha, mask)
        tl.store(output + BETA * capacity, -row_grad_entropy * normalizer, mask)
        label_term = probability * (mean_centered_logit - tl.maximum(centered_label_logit, LOWEST))
        label_entry = row_grad_loss * label_entry + row_grad_entropy * label_term
        # For a confident row, α + β·ln E would cancel at the maximum.
        softcap_derivative = apply_softcap(
            tl.load(entries + MAX_LOGIT * row_count, mask, 0.0), softcap, CAP
        )[1]
        prediction_entry = (
            (row_grad_loss + row_grad_entropy * mean_centered_logit)
            * inverse_total
            * softcap_derivative
        )
        tl.store(output + PREDICTION_ENTRY * capacity, prediction_entry, mask)
    softcap_derivative = apply_softcap(
        tl.load(entries + LABEL_LOGIT * row_count, mask, 0.0), softcap, CAP
    )[1]
    tl.store(output + LABEL_ENTRY * capacity, label_entry * softcap_derivative, mask)
    tl.store(output + ROW_SCALE * capacity, row_scale * inverse_temperature, mask)
