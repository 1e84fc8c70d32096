"""Loading weights, labels, probabilities and distributions, and flagging values out of domain.

NaN is never flagged: it propagates to the result. Drop-ins whose peer accepts any number set the
flag `SKIP_VALUE_CHECKS`. Then weights and "target" are used unchecked, and counts that sum to 0
give NaN.
"""

from math import inf

from crossent._formulas.context import ClassExpression, ElementwiseOps, FormulaContext, Value
from crossent._formulas.operands import SKIP_VALUE_CHECKS

SUM_TOLERANCE = 0.02


def check_weight(context: FormulaContext, name: str, weight: Value) -> Value:
    """Flag a negative or infinite `weight`, and return it unchanged."""
    if SKIP_VALUE_CHECKS not in context:
        message = "is {}, but weights must be finite and not negative"
        context.flag_invalid((weight < 0) | (weight == inf), name, weight, message)
    return weight


def check_class_weight(context: FormulaContext) -> None:
    weight = context.load_per_class("class_weight")
    context.check_once(lambda: check_weight(context, "class_weight", weight()))


def check_labels(context: FormulaContext) -> None:
    """Ignore the rows whose label is "ignore_index", and flag the other labels out of range."""
    labels = context["labels"]
    if "ignore_index" in context:
        context.ignore_rows(labels == context["ignore_index"])
    message = "is {}, but class indices run from 0 to {last_class}"
    context.flag_invalid((labels < 0) | (labels >= context.class_count), "labels", labels, message)


def _is_unchecked(context: FormulaContext, name: str) -> bool:
    is_bool = context.get_storage_dtype(name) == "bool"
    return is_bool or (name == "target" and SKIP_VALUE_CHECKS in context)


def check_probability(context: FormulaContext, name: str, p: Value) -> Value:
    """Flag a `p` that is outside [0, 1] by more than rounding, and return it clamped."""
    if _is_unchecked(context, name):
        return p
    tolerance = context.get_rounding_tolerance(name)
    is_outside = (p < -tolerance) | (p > 1 + tolerance)
    context.flag_invalid(is_outside, name, p, "is {}, but must lie in [0, 1]")
    return context.ops.clamp_max(context.ops.clamp_min(p, 0.0), 1.0)


def load_probability(context: FormulaContext, name: str) -> tuple[Value, Value]:
    """Return a per-row p and 1 − p. The subtraction precedes any rounding to float32."""
    p = check_probability(context, name, context[name])
    return context.ops.to_compute_dtype(p), context.ops.to_compute_dtype(1 - p)


def _load_nonnegative(context: FormulaContext, name: str) -> ClassExpression:
    entry = context.load_per_class(name)
    return lambda: context.ops.clamp_min(entry(), 0.0)


def _check_and_sum(
    context: FormulaContext, name: str, addend: ClassExpression, min_value: Value
) -> Value:
    """Sum `addend` over the classes, and flag the operand's entries below `min_value`."""
    entry = context.load_per_class(name)

    def check_and_load() -> list[Value]:
        context.flag_invalid(entry() < min_value, name, entry(), "is {}, but must not be negative")
        return [addend()]

    return context.sum(check_and_load)[0]


def load_distribution(
    context: FormulaContext, name: str, *, ignore_empty: bool = False
) -> tuple[ClassExpression, Value]:
    """Return an operand whose rows must sum to 1, and that sum.

    With `ignore_empty`, rows that sum to 0 are ignored.
    """
    if _is_unchecked(context, name):
        entry = context.load_per_class(name)
        return entry, context.sum(lambda: [entry()])[0]
    mass, tolerance = _load_nonnegative(context, name), context.get_rounding_tolerance(name)
    total = _check_and_sum(context, name, mass, -tolerance)
    if ignore_empty:
        context.ignore_rows(total == 0)
    hint = "" if ignore_empty else ", or pass normalize=True for counts"
    message = "sums to {} along axis {axis}, not to 1. Check that `axis` is the class axis" + hint
    is_unnormalized = context.ops.abs(total - 1) > SUM_TOLERANCE + max(tolerance, 1e-6)
    context.flag_invalid(is_unnormalized, name, total, message)
    return mass, total


def load_counts(context: FormulaContext, name: str) -> tuple[ClassExpression, Value, Value]:
    """Return an operand whose rows have any sum, a power of two, and the sum of their product.

    The power of two keeps that sum and its reciprocal normal, even if the plain sum overflows.
    """
    ops, mass = context.ops, _load_nonnegative(context, name)
    magnitude = ops.clamp_max(context.sum(lambda: [mass()])[0], ops.max_finite)
    scale = _compute_count_scale(ops, magnitude)
    min_value = -context.get_rounding_tolerance(name) * magnitude
    total = _check_and_sum(context, name, lambda: mass() * scale, min_value)
    if SKIP_VALUE_CHECKS not in context:
        message = "sums to {} along axis {axis}, so it cannot be normalized"
        context.flag_invalid((total == 0) | (total == inf), name, total, message)
    return mass, scale, total


def _compute_count_scale(ops: ElementwiseOps, magnitude: Value) -> Value:
    """Return a normal power of two that scales a normal `magnitude` into [2⁻⁸, 2²⁴]."""

    def search_exponent() -> Value:
        scale, product = ops.to_compute_dtype(1.0), magnitude
        for exponent in (512, 256, 128) * ops.is_float64 + (64, 32, 16, 8, 4):
            step = 2.0**exponent
            factor = ops.where(product > step, 1 / step, ops.where(product < 1 / step, step, 1.0))
            scale, product = scale * factor, product * factor
        return scale

    is_extreme = (magnitude < 2.0**-8) | (magnitude > 2.0**24)
    return ops.select_fast_path(is_extreme, lambda: ops.to_compute_dtype(1.0), search_exponent)
