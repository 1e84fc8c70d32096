"""Entropy, cross-entropy and KL divergence from probabilities, each divided by its row's sum."""

from math import inf, nan

from crossent._formulas.checks import (
    check_probability,
    load_counts,
    load_distribution,
    load_probability,
)
from crossent._formulas.context import (
    ClassExpression,
    ElementwiseOps,
    FormulaContext,
    FormulaResult,
    Value,
    get_gradient_name,
)
from crossent._formulas.numerics import compute_log_ratio, multiply_zero_safe
from crossent._formulas.operands import MAX_NEGATIVE_LOG_PROB, MIN_DENOMINATOR
from crossent._formulas.series import get_atanh_series

# A class is dominant above this probability. The margin over ½ keeps it unique despite rounding.
_DOMINANT_PROBABILITY = 0.6


class _Distribution:
    """`mass` is the operand as stored, and `total` is Σ mass·scale. Only counts have a `scale`."""

    def __init__(self, context: FormulaContext, name: str) -> None:
        self.ops, self.scale = context.ops, None
        if "normalize" in context:
            self.mass, self.scale, self.total = load_counts(context, name)
        else:
            self.mass, self.total = load_distribution(context, name)
        self.inverse_total = 1 / self.total

    def apply_scale(self, x: Value) -> Value:
        return x if self.scale is None else x * self.scale

    def divide_by_sum(self, x: Value) -> Value:
        return self.apply_scale(x * self.inverse_total)

    def scaled_mass(self) -> Value:
        return self.apply_scale(self.mass())

    def probability(self) -> Value:
        return self.scaled_mass() * self.inverse_total

    def is_dominant_class(self) -> Value:
        return self.scaled_mass() > _DOMINANT_PROBABILITY * self.total

    def has_underflow(self) -> Value:
        # Zeros are common, so they must not take the slow branches.
        return (self.probability() < self.ops.tiny) & (self.mass() > 0)

    def compute_log_sum(self) -> Value:
        log_total = self.ops.log(self.total)
        return log_total if self.scale is None else log_total - self.ops.log_of_normal(self.scale)

    def compute_log_probability(self) -> Value:
        ops, underflows, is_zero = self.ops, self.has_underflow(), self.mass() == 0

        def compute_from_mass() -> Value:
            x = ops.where(underflows, self.mass(), ops.where(is_zero, 1.0, self.probability()))
            return ops.log(x) - ops.where(underflows, self.compute_log_sum(), 0.0)

        log_probability = ops.select_fast_path(
            underflows, lambda: ops.log_of_normal(self.probability()), compute_from_mass
        )
        return ops.where(is_zero, -inf, log_probability)


def _sum_other_classes(
    context: FormulaContext, p: _Distribution, q: _Distribution
) -> tuple[Value, Value]:
    """Return 1 − p and 1 − q at q's dominant class as sums, because subtraction would cancel."""
    p_sum, q_sum = context.sum(
        lambda: [context.ops.where(q.is_dominant_class(), 0.0, x.scaled_mass()) for x in (p, q)]
    )
    return p_sum * p.inverse_total, q_sum * q.inverse_total


def _build_q_gradient(
    ops: ElementwiseOps, p: _Distribution, q: _Distribution, complements: tuple[Value, Value]
) -> ClassExpression:
    """(q − p)/q for the normalized rows, divided by q's sum. The cross-entropy and KL share it."""
    p_complement, q_complement = complements
    dominant_class_gradient = q.divide_by_sum(
        (p_complement - q_complement) / ops.clamp_min(1 - q_complement, 0.5)
    )
    # A scale above 1 applies last, because both terms may overflow where their difference does not.
    final_scale, inverse_sum = 1.0, q.inverse_total
    if q.scale is not None:
        final_scale = ops.clamp_min(q.scale, 1.0)
        inverse_sum = inverse_sum * ops.clamp_max(q.scale, 1.0)

    def compute_gradient() -> Value:
        divisor = ops.where((p.mass() == 0) & (q.mass() == 0), 1.0, q.mass() * final_scale)

        def divide_masses() -> Value:
            underflows = p.has_underflow()
            # The quotient of a large mass could overflow before p's scale applies.
            shift = ops.where(p.mass() > 2.0**-30, 2.0**-90 if ops.is_float64 else 2.0**-60, 1.0)
            quotient = ops.where(underflows, p.mass() * shift, p.probability()) / divisor
            normalized = quotient * p.inverse_total * p.apply_scale(1 / shift)
            return ops.where(underflows, normalized, quotient)

        p_over_q = ops.select_fast_path(
            p.has_underflow(), lambda: p.probability() / divisor, divide_masses
        )
        return ops.where(
            q.is_dominant_class(), dominant_class_gradient, (inverse_sum - p_over_q) * final_scale
        )

    return compute_gradient


def _compute_cross_entropy(
    context: FormulaContext, p: _Distribution, q: _Distribution
) -> FormulaResult:
    ops, complements = context.ops, _sum_other_classes(context, p, q)
    dominant_value = -ops.log1p_near_zero(-ops.clamp_max(complements[1], 0.5))
    negative_log_q = context.cache_expression(
        lambda: ops.where(q.is_dominant_class(), dominant_value, -q.compute_log_probability())
    )

    def compute_addends() -> list[Value]:
        # Mass on an impossible class gives +inf even where its probability underflows.
        mass = ops.where(negative_log_q() == inf, p.mass(), p.probability())
        return [multiply_zero_safe(context, mass, negative_log_q())]

    (loss,) = context.sum(compute_addends)
    # A NaN in q must propagate even where p is 0.
    loss = ops.where(q.total > 0, loss, nan)
    return FormulaResult(
        loss,
        {
            get_gradient_name("p"): lambda: p.divide_by_sum(negative_log_q() - loss),
            get_gradient_name("q"): _build_q_gradient(ops, p, q, complements),
        },
    )


def entropy(context: FormulaContext) -> FormulaResult:
    # The cross-entropy's gradient in q is 0 at q = p, so its gradient in p is the entropy's.
    p = _Distribution(context, "p")
    return _compute_cross_entropy(context, p, p)


def cross_entropy(context: FormulaContext) -> FormulaResult:
    return _compute_cross_entropy(context, _Distribution(context, "p"), _Distribution(context, "q"))


def kl_divergence(context: FormulaContext) -> FormulaResult:
    """Σ q − p − p·u with u = ln(q/p), in which no term is negative."""
    ops = context.ops
    p, q = _Distribution(context, "p"), _Distribution(context, "q")
    q_minus_p, log_ratio = _build_difference(context, p, q), _build_log_ratio(ops, p, q)

    def compute_term_and_log_ratio() -> tuple[Value, Value]:
        p_value, q_value, u = p.probability(), q.probability(), log_ratio()
        is_impossible = u == -inf
        direct_term = (q_value - p_value) - p_value * ops.where(is_impossible, 0.0, u)
        direct_term = ops.where(is_impossible, inf, direct_term)
        # u = 2·atanh(s) = 2s + remainder, and q − p − 2s·p = (q − p)·s has no cancellation.
        s = q_minus_p() / ops.clamp_min(p_value + q_value, ops.tiny)
        coefficients = get_atanh_series(ops.is_float64, 1 / 3)
        remainder = s * s * s * ops.evaluate_polynomial(s * s, coefficients)
        uses_series = (ops.abs(s) < 1 / 3) & (p_value >= ops.tiny)
        return (
            ops.where(uses_series, q_minus_p() * s - p_value * remainder, direct_term),
            ops.where(uses_series, 2 * s + remainder, u),
        )

    # Subnormal terms may have been rounded below 0.
    loss = ops.clamp_min(context.sum(lambda: [compute_term_and_log_ratio()[0]])[0], 0.0)

    def compute_p_gradient() -> Value:
        u_at_zero = ops.where(q.mass() == 0, 0.0, inf)
        u = ops.where(p.mass() == 0, u_at_zero, compute_term_and_log_ratio()[1])
        return p.divide_by_sum(-u - loss)

    q_gradient = _build_q_gradient(ops, p, q, _sum_other_classes(context, p, q))
    derivatives = {get_gradient_name("p"): compute_p_gradient, get_gradient_name("q"): q_gradient}
    return FormulaResult(loss, derivatives)


def _build_log_ratio(ops: ElementwiseOps, p: _Distribution, q: _Distribution) -> ClassExpression:
    """ln(q/p) with the absolute error of a rounded quotient, and 0 where p is 0."""

    def compute_log() -> Value:
        is_zero, p_value, q_value = p.mass() == 0, p.probability(), q.probability()
        underflows = (p_value < ops.tiny) | (q_value < ops.tiny)

        def compute_from_masses() -> Value:
            p_mass = ops.where(is_zero, 1.0, p.mass())
            numerator = ops.where(underflows, q.mass(), q_value)
            denominator = ops.where(underflows, p_mass, p_value)
            log_sum_ratio = p.compute_log_sum() - q.compute_log_sum()
            log_ratio = compute_log_ratio(ops, numerator, denominator)
            return log_ratio + ops.where(underflows, log_sum_ratio, 0.0)

        log_ratio = ops.select_fast_path(
            underflows & ~is_zero, lambda: ops.log_of_normal(q_value / p_value), compute_from_masses
        )
        return ops.where(is_zero, 0.0, log_ratio)

    return compute_log


def _build_difference(
    context: FormulaContext, p: _Distribution, q: _Distribution
) -> ClassExpression:
    """q − p for the normalized rows, without the rounding errors of the two sums.

    The pivot is p's largest class. The exact determinant q·p_pivot − p·q_pivot is 0 for
    proportional rows, so it isolates the difference of nearly proportional ones.
    """
    ops = context.ops
    (p_max,) = context.max(lambda: [p.mass()])
    (q_at_p_max,) = context.max(lambda: [ops.where(p.mass() == p_max, q.mass(), 0.0)])
    p_pivot, q_pivot = p.apply_scale(p_max), q.apply_scale(q_at_p_max)
    denominator = p_pivot * q.total
    determinant = context.cache_expression(
        lambda: ops.difference_of_products(q.scaled_mass(), p_pivot, p.scaled_mass(), q_pivot)
    )
    (determinant_sum,) = context.sum(lambda: [determinant()])
    # For rows that differ much at the pivot, plain subtraction is more accurate.
    is_close = ops.abs(determinant_sum) < 0.5 * denominator
    scale = 1 / ops.where(is_close, denominator, 1.0)

    def compute_difference() -> Value:
        exact = (determinant() - p.probability() * determinant_sum) * scale
        # The determinant of tiny masses underflows.
        is_exact = is_close & (p.probability() * denominator > ops.tiny * 2.0**10)
        return ops.where(is_exact, exact, q.probability() - p.probability())

    return compute_difference


def log_loss(context: FormulaContext) -> FormulaResult:
    """−ln q at the labels, or summed over an indicator "target". q is clipped, not normalized."""
    ops, q = context.ops, context.load_per_class("q")
    (total,) = context.sum(lambda: [check_probability(context, "q", q())])
    if "sum_tolerance" in context:
        is_unnormalized = ops.abs(total - 1) > context["sum_tolerance"]
        context.flag_invalid(is_unnormalized, "q", total, "sums to {}, not to 1")

    def compute_negative_log(x: Value) -> Value:
        return -ops.log(ops.clamp_max(ops.clamp_min(x, context["clip"]), 1 - context["clip"]))

    if "labels" in context:
        loss = compute_negative_log(context.gather_at_label(q))
    else:
        (loss,) = context.sum(
            lambda: [context.load_per_class("target")() * compute_negative_log(q())]
        )
    return FormulaResult(ops.where(total >= 0, loss, nan), {})


def binary_cross_entropy(context: FormulaContext) -> FormulaResult:
    """The options are scikit-learn's clip, and PyTorch's clamps of the value and the gradient."""
    ops = context.ops
    p, one_minus_p = load_probability(context, "p")
    q, one_minus_q = load_probability(context, "q")
    smaller = ops.where(q < 0.5, q, one_minus_q)
    if "clip" in context:
        smaller = ops.clamp_min(smaller, context["clip"])
    unlikely_loss, likely_loss = -ops.log(smaller), -ops.log1p_near_zero(-smaller)
    if MAX_NEGATIVE_LOG_PROB in context:
        unlikely_loss = ops.clamp_max(unlikely_loss, context[MAX_NEGATIVE_LOG_PROB])
    # −ln q and −ln(1 − q).
    positive_loss = ops.where(q < 0.5, unlikely_loss, likely_loss)
    negative_loss = ops.where(q < 0.5, likely_loss, unlikely_loss)

    def compute_q_gradient() -> Value:
        if MIN_DENOMINATOR in context:
            residual = one_minus_p * q - p * one_minus_q
            return residual / ops.clamp_min(q * one_minus_q, context[MIN_DENOMINATOR])
        denominator = ops.where((one_minus_p == 0) & (one_minus_q == 0), 1.0, one_minus_q)
        return one_minus_p / denominator - p / ops.where((p == 0) & (q == 0), 1.0, q)

    return FormulaResult(
        multiply_zero_safe(context, p, positive_loss)
        + multiply_zero_safe(context, one_minus_p, negative_loss),
        {
            get_gradient_name("p"): lambda: positive_loss - negative_loss,
            get_gradient_name("q"): compute_q_gradient,
        },
    )
