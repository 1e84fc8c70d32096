"""Entropy and KL divergence from logits. `softmax` defines the names."""

from collections.abc import Callable
from math import inf

from crossent._formulas.context import (
    ClassExpression,
    FormulaContext,
    FormulaResult,
    Value,
    get_gradient_name,
)
from crossent._formulas.logit_transform import DIFFERENCE_SCALE
from crossent._formulas.numerics import compute_kl_term, subtract_exactly
from crossent._formulas.softmax import Softmax


def softmax_entropy(context: FormulaContext) -> FormulaResult:
    entropy, gradient = compute_entropy(Softmax(context))
    return FormulaResult(entropy, {get_gradient_name("logits"): gradient})


def compute_entropy(softmax: Softmax) -> tuple[Value, ClassExpression]:
    """Return log_normalizer − Σ probability·shifted_logit, and its gradient in the logits."""
    context = softmax.context

    def compute_finite_shifted() -> Value:
        return context.ops.where(softmax.shifted_logit() == -inf, 0.0, softmax.shifted_logit())

    (weighted_sum,) = context.sum(lambda: [softmax.exp_shifted() * compute_finite_shifted()])
    mean_shifted = weighted_sum * softmax.inverse_normalizer

    def compute_deviation() -> Value:
        return mean_shifted - compute_finite_shifted()

    gradient = softmax.build_gradient(
        lambda: softmax.probability() * compute_deviation(), compute_deviation
    )
    return softmax.log_normalizer - mean_shifted, gradient


def softmax_kl(context: FormulaContext) -> FormulaResult:
    """D(p‖q) = Σ q − p − p·u, where u = ln(q/p) = logit_change − normalizer_change.

    `logit_change` is q's shifted logit minus p's, and `normalizer_change` is the same for the log
    normalizers. A class whose `logit_change` is below −outlier_limit is an *outlier*.
    """
    ops = context.ops
    p, q = Softmax(context, "target_logits"), Softmax(context, "logits")
    unscale = p.differences.unscale
    scaled_change = context.cache_expression(_build_scaled_change(context, p, q))
    # Formed from the sums without their maxima, so that its error is relative to those sums.
    sum_change = q.sum_exp_excluding_max - p.sum_exp_excluding_max
    magnitude = ops.log1p(
        ops.abs(sum_change) * ops.where(sum_change < 0, q.inverse_normalizer, p.inverse_normalizer)
    )
    normalizer_change = ops.where(sum_change < 0, -magnitude, magnitude)

    # Above this `logit_change`, p is 0. Below its negative, p·logit_change may be significant
    # although p underflows or the change overflows, so outliers have a separate, scaled sum.
    outlier_limit = 1024.0 if ops.is_float64 else 256.0

    def compute_log_ratios() -> tuple[Value, Value]:
        """Return u, and u without `logit_change` where that is beyond the limit."""
        logit_change = unscale(scaled_change())
        u = logit_change - normalizer_change
        return u, ops.where(ops.abs(logit_change) < outlier_limit, u, -normalizer_change)

    def compute_term_and_difference() -> tuple[Value, Value]:
        return compute_kl_term(ops, p.probability(), q.probability(), *compute_log_ratios())

    q_minus_p = context.cache_expression(lambda: compute_term_and_difference()[1])

    def prepare_outlier_term() -> tuple[Value, Callable[[Value], Value]]:
        """Return the outlier mask, and a function for p.exp_shifted·(outlier's change − offset)."""
        # Expressions are cached, so they must be evaluated outside the branch that uses them.
        change, shifted_logit, is_masked = scaled_change(), p.shifted_logit(), q.logit() == -inf
        logit = p.logit()
        is_outlier = ~(unscale(change) > -outlier_limit) & (logit > -inf)

        def compute_outlier_term(offset: Value) -> Value:
            factor = ops.where(is_outlier & ~is_masked, change, 0.0) - offset
            if "temperature" in context and not (ops.is_float64 or p.shifts_by_scaled_difference):
                factor = factor * (1 + _compute_shift_error(p, logit, shifted_logit))
            # The fourth root of `exp_shifted`, which may itself underflow.
            root = ops.exp(0.25 * shifted_logit)
            return ops.where(is_outlier & is_masked, -inf, factor * root * root * root * root)

        return is_outlier, compute_outlier_term

    def compute_addends() -> list[Value]:
        addends = [compute_term_and_difference()[0], q_minus_p()]
        is_outlier, compute_outlier_term = prepare_outlier_term()
        outlier_term = ops.select_fast_path(
            is_outlier, lambda: ops.to_compute_dtype(0.0), lambda: compute_outlier_term(0.0)
        )
        return [*addends, outlier_term]

    # An error ε in `normalizer_change` makes q − p sum to ε and adds ε²/2 to the terms' sum.
    total, error, outlier_sum = context.sum(compute_addends)
    inlier_loss, outlier_mean = total - 0.5 * error * error, outlier_sum * p.inverse_normalizer

    def compute_target_gradient(weight: Value) -> Value:
        inlier_part = p.probability() * (-compute_log_ratios()[1] - inlier_loss)
        inlier_part = ops.multiply_flush_to_zero(p.apply_chain_rule(inlier_part), weight)
        compute_outlier_term = prepare_outlier_term()[1]

        def add_outlier_part() -> Value:
            outlier_part = compute_outlier_term(outlier_mean) * (p.inverse_normalizer * weight)
            return inlier_part - unscale(p.apply_chain_rule(outlier_part))

        return ops.select_fast_path(outlier_sum < 0, lambda: inlier_part, add_outlier_part)

    return FormulaResult(
        ops.clamp_min(inlier_loss - unscale(outlier_mean), 0.0),
        {
            get_gradient_name("logits"): lambda: q.apply_chain_rule(q_minus_p()),
            get_gradient_name("target_logits"): lambda: compute_target_gradient(1.0),
        },
        weighted_outputs={
            "loss": lambda weight: inlier_loss * weight - unscale(outlier_mean * weight),
            get_gradient_name("target_logits"): compute_target_gradient,
        },
    )


def split_inverse(temperature: Value) -> tuple[Value, Value]:
    """Split the float64 1/temperature into a float32 number and the remainder (Veltkamp)."""
    inverse = 1 / temperature
    shifted = inverse * (2.0**29 + 1)
    high = shifted - (shifted - inverse)
    return high, inverse - high


def _compute_shift_error(softmax: Softmax, logit: Value, shifted_logit: Value) -> Value:
    """Return the exact shifted logit minus `shifted_logit`.

    Near −100, its three float32 roundings would exceed the accuracy bound after exponentiation.
    """
    context, ops = softmax.context, softmax.context.ops
    if "inverse_temperature_high" in context:
        # JAX rounds the temperature to float32, so its adapter splits it on the host.
        high, low = context["inverse_temperature_high"], context["inverse_temperature_low"]
    else:
        high, low = split_inverse(context["temperature"])
    difference, residual = subtract_exactly(logit, softmax.max_logit)
    error = ops.fma(difference, high, -shifted_logit) + ops.fma(difference, low, residual * high)
    return ops.where((shifted_logit < -32) & (shifted_logit > -256), error, 0.0)


def _build_scaled_change(context: FormulaContext, p: Softmax, q: Softmax) -> ClassExpression:
    """q.scaled_difference − p.scaled_difference, without their rounding errors.

    Those errors would exceed a small change. The result is not finite where either logit is −inf.
    """
    ops = context.ops
    if "softcap" not in context:
        offset, offset_error = subtract_exactly(*(x.max_logit * DIFFERENCE_SCALE for x in (q, p)))

        def compute_change() -> Value:
            difference, error = subtract_exactly(*(x.logit() * DIFFERENCE_SCALE for x in (q, p)))
            return (difference - offset) + (error - offset_error)

        return compute_change

    capped_offset = p.differences.subtract_finite(q.max_logit, p.max_logit)

    def compute_capped_change() -> Value:
        is_masked = (q.logit() == -inf) | (p.logit() == -inf)
        finite_logits = (ops.where(is_masked, 0.0, x.logit()) for x in (q, p))
        difference = p.differences.subtract_finite(*finite_logits)
        q_difference, p_difference = q.scaled_difference(), p.scaled_difference()
        # Both forms are equal in exact arithmetic. The one with smaller operands rounds less.
        is_smaller = ops.abs(difference) + ops.abs(capped_offset) <= -(q_difference + p_difference)
        return ops.where(
            is_smaller & ~is_masked, difference - capped_offset, q_difference - p_difference
        )

    return compute_capped_change
