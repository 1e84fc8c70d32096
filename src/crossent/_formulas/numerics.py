"""Numerically stable building blocks that several formulas use."""

from math import inf, log

from crossent._formulas.context import ElementwiseOps, FormulaContext, Value
from crossent._formulas.series import get_exp_remainder_series

# Beyond this |ln(q/p)|, q − p − p·ln(q/p) magnifies its terms' errors by less than 2.4.
_SERIES_LIMIT = 2.0


def multiply_zero_safe(context: FormulaContext, mass: Value, x: Value) -> Value:
    """mass·x, with 0·∞ = 0. Where `mass` is 0, a NaN in x may not propagate."""
    is_zero = mass == 0
    if context.is_differentiated:
        # A finite x must stay, because it is the derivative with respect to `mass`.
        is_zero = is_zero & (context.ops.abs(x) == inf)
    return mass * context.ops.where(is_zero, 0.0, x)


def subtract_exactly(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the rounded a − b and its rounding error (Knuth's two-sum)."""
    difference = a - b
    effective_b = a - difference
    return difference, (a - (difference + effective_b)) + (effective_b - b)


def compute_sigmoid_pair(ops: ElementwiseOps, z: Value) -> tuple[Value, Value]:
    """Return σ(z) and σ(−z). Neither is formed by subtraction from 1, which would cancel."""
    decay = ops.exp(-ops.abs(z))
    large = 1 / (1 + decay)
    small = decay * large
    return ops.where(z < 0, small, large), ops.where(z < 0, large, small)


def compute_log_ratio(ops: ElementwiseOps, a: Value, b: Value) -> Value:
    """ln(a/b), also where the quotient overflows or is subnormal."""
    ratio, is_zero = a / b, a == 0
    underflows, overflows = ratio < ops.tiny, ratio > 1 / ops.tiny

    def compute_rescaled_log() -> Value:
        exponent = 900 if ops.is_float64 else 100
        power = 2.0**exponent
        direction = ops.where(underflows, 1.0, ops.where(overflows, -1.0, 0.0))
        # With a single factor, XLA would rewrite the two divisions as a product that overflows.
        a_scale, b_scale = (
            ops.where(direction == 0, 1.0, ops.where(direction == sign, power, 1 / power))
            for sign in (1, -1)
        )
        rescaled = ops.where(is_zero, 1.0, a * a_scale) / ops.where(is_zero, 1.0, b * b_scale)
        return ops.log(rescaled) - direction * (2 * exponent * log(2))

    # Zeros are common, so they must not take the slow branch.
    log_ratio = ops.select_fast_path(
        (underflows | overflows) & ~is_zero, lambda: ops.log_of_normal(ratio), compute_rescaled_log
    )
    return ops.where(is_zero, -inf, log_ratio)


def compute_kl_term(
    ops: ElementwiseOps, p: Value, q: Value, u: Value, finite_u: Value
) -> tuple[Value, Value]:
    """Return one class's term of D(p‖q), and q − p, given u = ln(q/p).

    As p and q both sum to 1, D = Σ p·(eᵘ − 1 − u), in which no term is negative. `finite_u` is u,
    or a finite placeholder where |u| is large.
    """
    uses_series = ops.abs(u) < _SERIES_LIMIT
    small_u = ops.where(uses_series, u, 0.0)
    coefficients = get_exp_remainder_series(ops.is_float64, _SERIES_LIMIT)
    series_term = p * small_u * small_u * ops.evaluate_polynomial(small_u, coefficients)
    q_minus_p = ops.where(uses_series, ops.fma(p, small_u, series_term), q - p)
    return ops.where(uses_series, series_term, q_minus_p - p * finite_u), q_minus_p
