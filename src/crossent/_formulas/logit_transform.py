"""The soft cap c and the temperature T, which map a logit z to f(z) = c·tanh(z/c)/T.

Softmax depends only on differences f(a) − f(b). This module computes them without cancellation or
overflow.

The options are *extreme* if T is outside [2^−10, 2^100] (up to 2^900 in float64), or c is outside
[2^−60, 2^16·min(T, 1)]. `add_softmax_options` then passes each as two factors, the operands `name`
and `name + "_scale"`.
"""

from collections.abc import Mapping
from math import inf

from crossent._formulas.context import FormulaContext, Value
from crossent._formulas.numerics import compute_sigmoid_pair

# Small enough for a class-weighted sum of the largest differences of logits to be finite.
DIFFERENCE_SCALE = 2.0**-6
_MAX_SUBTRACTED_SOFTCAP = 64.0


def can_subtract_capped_logits(options: Mapping[str, Value]) -> bool:
    """Whether a backend may set the flag "subtract_capped_logits" for the cross-entropy.

    Plain subtraction takes half the instructions of `_subtract_softcapped_ordered`. Its absolute
    error grows with softcap/temperature, which the accuracy bound allows up to max(10, softcap).
    """
    softcap = options.get("softcap", inf)
    max_range = min(max(10.0, softcap), _MAX_SUBTRACTED_SOFTCAP)
    return bool(softcap / options.get("temperature", 1.0) <= max_range)


def _divide_by_option(
    context: FormulaContext, x: Value, name: str, numerator: float = 1.0
) -> Value:
    """x·numerator/option, where an absent option is 1."""
    if name not in context:
        return x if numerator == 1 else x * numerator
    return _divide_by_scale(context, x * (numerator / context[name]), name)


def _divide_by_scale(context: FormulaContext, x: Value, name: str) -> Value:
    return x * (1 / context[f"{name}_scale"]) if f"{name}_scale" in context else x


def apply_temperature(context: FormulaContext, x: Value) -> Value:
    return _divide_by_option(context, x, "temperature")


def divide_by_half_softcap(context: FormulaContext, x: Value) -> Value:
    """2x/c, the sigmoid's argument in tanh(x/c) = 2σ(2x/c) − 1."""
    return _divide_by_option(context, x, "softcap", 2.0)


def compute_softcap_sigmoids(context: FormulaContext, logit: Value) -> tuple[Value, Value]:
    """σ(2z/c) and σ(−2z/c). The cap's derivative is 4 times their product."""
    return compute_sigmoid_pair(context.ops, divide_by_half_softcap(context, logit))


def compute_softcap_sech(context: FormulaContext, logit: Value) -> Value:
    """sech(z/c), the square root of the cap's derivative."""
    ops = context.ops
    decay = ops.exp(-ops.abs(_divide_by_option(context, logit, "softcap")))
    return 2 * decay / (1 + decay * decay)


class ScaledDifferences:
    """Differences of capped logits, scaled so that they are finite if both logits are.

    f(a) − f(b) overflows for a = `finfo.min` and T < 1, although its product with a target mass
    may be finite. So the losses sum mass·difference, and remove the scale last.

    A scaled difference is DIFFERENCE_SCALE·T·(f(a) − f(b)). A cap that is not extreme bounds f, so
    then `is_unscaled` is true and the difference is f(a) − f(b) itself.
    """

    def __init__(self, context: FormulaContext) -> None:
        self.context = context
        # Validation adds this operand if either the temperature or the cap is extreme.
        self.is_extreme = "temperature_scale" in context
        self.is_unscaled = "softcap" in context and not self.is_extreme

    def subtract(self, logit: Value, max_logit: Value) -> Value:
        """Return the scaled difference for logit ≤ max_logit. A logit of −inf gives −inf."""
        context, ops = self.context, self.context.ops
        if "softcap" not in context:
            return self._subtract_uncapped(logit, max_logit)
        is_masked = logit == -inf
        if "subtract_capped_logits" in context and self.is_unscaled:
            low, high = (compute_softcap_sigmoids(context, x)[0] for x in (logit, max_logit))
            # 2c·σ(2z/c) differs from c·tanh(z/c) by a constant.
            scale = apply_temperature(context, 2 * context["softcap"])
            return ops.where(is_masked, -inf, low - high) * scale
        finite_logit = ops.where(is_masked, max_logit, logit)
        difference = self._subtract_softcapped_ordered(finite_logit, max_logit)
        return ops.where(is_masked, -inf, difference)

    def subtract_finite(self, a: Value, b: Value) -> Value:
        """Return the scaled difference for finite logits in either order."""
        ops = self.context.ops
        if "softcap" not in self.context:
            return self._subtract_uncapped(a, b)
        low, high = ops.where(a < b, a, b), ops.where(a < b, b, a)
        difference = self._subtract_softcapped_ordered(low, high)
        return ops.where(a < b, difference, -difference)

    def _subtract_uncapped(self, a: Value, b: Value) -> Value:
        ops = self.context.ops
        if self.is_extreme:
            # If b's product is subnormal, an FMA would give a nonzero result for a == b.
            return ops.where(a == b, a - b, a * DIFFERENCE_SCALE - b * DIFFERENCE_SCALE)
        return ops.fma(a, DIFFERENCE_SCALE, b * -DIFFERENCE_SCALE)

    def _subtract_softcapped_ordered(self, low: Value, high: Value) -> Value:
        """Return the scaled difference for low ≤ high as a product, which cannot cancel.

        c·tanh(low/c) − c·tanh(high/c) = 2c·σ(2·high/c)·σ(−2·low/c)·expm1(2·(low − high)/c).
        """
        context, ops, softcap = self.context, self.context.ops, self.context["softcap"]
        sigmoid_high = compute_softcap_sigmoids(context, high)[0]
        sigmoid_neg_low = compute_softcap_sigmoids(context, low)[1]
        if self.is_unscaled:
            factor = (2 * softcap) * sigmoid_high * sigmoid_neg_low
            exponent = divide_by_half_softcap(context, low - high)
            return apply_temperature(context, factor * ops.expm1(exponent))
        uncapped = self._subtract_uncapped(low, high)
        exponent = _divide_by_option(context, uncapped, "softcap", 2 / DIFFERENCE_SCALE)
        scaled_expm1 = ops.expm1(exponent) * (softcap * DIFFERENCE_SCALE) * context["softcap_scale"]
        factor = 2 * sigmoid_high * sigmoid_neg_low
        # A tiny exponent may have underflowed. There expm1(x) = x, and c cancels.
        return factor * ops.where(exponent > -(2.0**-60), 2 * uncapped, scaled_expm1)

    def unscale(self, difference: Value) -> Value:
        """Convert a scaled difference to f(a) − f(b)."""
        if self.is_unscaled:
            return difference
        return _divide_by_option(self.context, difference, "temperature", 1 / DIFFERENCE_SCALE)

    def scale_mass(self, mass: Value) -> Value:
        """Apply 1/T to `mass` if T < 1, so that its product with a difference cannot underflow."""
        if self.is_unscaled or "temperature" not in self.context:
            return mass
        return mass * self.context.ops.clamp_min(1 / self.context["temperature"], 1.0)

    def unscale_product(self, product: Value) -> Value:
        """Convert scale_mass(mass)·difference to mass·(f(a) − f(b))."""
        context = self.context
        if self.is_unscaled or "temperature" not in context:
            return self.unscale(product)
        factor = context.ops.clamp_max(1 / context["temperature"], 1.0) / DIFFERENCE_SCALE
        return _divide_by_scale(context, product * factor, "temperature")
