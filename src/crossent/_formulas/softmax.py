"""The softmax of a row of logits z. With f the soft cap and temperature (see `logit_transform`):

    shifted_logit[k]      = f(z[k]) − f(max_logit) ≤ 0
    exp_shifted[k]        = exp(shifted_logit[k])
    sum_exp_excluding_max = Σ exp_shifted − 1
    normalizer            = 1 + sum_exp_excluding_max
    probability[k]        = exp_shifted[k] / normalizer
    −ln probability[k]    = log1p(sum_exp_excluding_max) − shifted_logit[k]

The maximum's term is exactly 1 and is left out of the sum. In a confident row the other terms total
less than the machine epsilon, and adding them to 1 would round the loss and its gradient to 0.
"""

from collections.abc import Sequence
from math import inf, nan

from crossent._formulas.context import (
    ClassExpression,
    FormulaContext,
    OnlineReduction,
    Reducer,
    Value,
)
from crossent._formulas.logit_transform import (
    ScaledDifferences,
    apply_temperature,
    compute_softcap_sech,
    compute_softcap_sigmoids,
    divide_by_half_softcap,
)
from crossent._formulas.numerics import compute_sigmoid_pair, multiply_zero_safe


class Softmax:
    """The constructor runs the reductions over the classes.

    Per-row values: `max_logit`, `sum_exp_excluding_max`, `inverse_normalizer`, `log_normalizer`
    and, with `needs_mean_difference`, `mean_difference`, the mean of `scaled_difference` over the
    classes, which label smoothing needs for its uniform term.

    Class expressions: `logit`, `is_max`, `shifted_logit`, `exp_shifted`, `probability` and
    `scaled_difference`, which is `shifted_logit` scaled so that it cannot overflow.
    """

    def __init__(
        self, context: FormulaContext, name: str = "logits", *, needs_mean_difference: bool = False
    ) -> None:
        self.context, ops = context, context.ops
        self.logit, self.differences = context.load_per_class(name), ScaledDifferences(context)
        self.scaled_difference: ClassExpression = self._compute_scaled_difference
        if "softcap" in context:
            self.scaled_difference = context.cache_expression(self.scaled_difference)
        self.exp_shifted = context.cache_expression(lambda: self.exponentiate(self.shifted_logit()))
        self.needs_mean_difference = needs_mean_difference
        self.max_logit, sum_exp, self.mean_difference = (
            self._reduce_in_one_pass()
            if context.use_online_softmax
            else self._reduce_in_two_passes()
        )
        # A row that contains +inf, or only −inf, has no softmax.
        self.sum_exp_excluding_max = ops.where(ops.abs(self.max_logit) == inf, nan, sum_exp)
        self.inverse_normalizer = 1 / (1 + self.sum_exp_excluding_max)
        self.log_normalizer = ops.log1p(self.sum_exp_excluding_max)

    def _reduce_in_two_passes(self) -> tuple[Value, Value, Value]:
        """Return `max_logit`, `sum_exp_excluding_max`, and `mean_difference` or None."""
        context, ops = self.context, self.context.ops
        (self.max_logit,) = context.max(lambda: [self.logit()])
        if context.is_differentiated:
            (max_count,) = context.sum(lambda: [ops.where(self.is_max(), 1.0, 0.0)])
            self._has_unique_max = max_count == 1

        def compute_addends() -> list[Value]:
            one_at_max = ops.where(self.is_max(), 1.0, 0.0)
            addends = [self.exp_shifted() - one_at_max, one_at_max]
            if self.needs_mean_difference:
                addends.append(self.scaled_difference() * (1.0 / context.class_count))
            return addends

        # Several logits may equal the maximum. Only one of them is excluded from the sum.
        sum_below_max, max_count, *mean = context.sum(compute_addends)
        return self.max_logit, sum_below_max + (max_count - 1), mean[0] if mean else None

    def _reduce_in_one_pass(self) -> tuple[Value, Value, Value]:
        """Online softmax: each lane has a running maximum, and rescales its sums when that rises.

        The state is the maximum, the sum of `exp_shifted` below it, and the number of logits equal
        to it. `mean_difference` adds its partial sum and the fraction of the classes in that sum.
        """
        context, ops = self.context, self.context.ops

        def rescale_sums(state: Sequence[Value], new_max: Value) -> list[Value]:
            old_max, sum_below_max, max_count, *mean_state = state
            has_risen, shift = old_max < new_max, self._shift_logit(old_max, new_max)
            rescaled = (sum_below_max + max_count) * self.exponentiate(shift)
            sums = [
                ops.where(has_risen, rescaled, sum_below_max),
                ops.where(has_risen, 0.0, max_count),
            ]
            if mean_state:
                (mean, fraction), change = mean_state, self.differences.subtract(old_max, new_max)
                sums += [mean + ops.where(fraction > 0, fraction * change, 0.0), fraction]
            return sums

        def update_state(state: Sequence[Value], max_of: Reducer, sum_of: Reducer) -> list[Value]:
            logit = self.logit()
            new_max = ops.where(max_of(logit) > state[0], max_of(logit), state[0])
            shifted_logit = self._shift_logit(logit, new_max)
            one_at_max = ops.where(logit == new_max, 1.0, 0.0)
            addends = [self.exponentiate(shifted_logit) - one_at_max, one_at_max]
            if self.needs_mean_difference:
                difference = self.differences.subtract(logit, new_max)
                addends += [difference * (1.0 / context.class_count), 1.0 / context.class_count]
            pairs = zip(rescale_sums(state, new_max), addends, strict=True)
            return [new_max, *(total + sum_of(addend) for total, addend in pairs)]

        def merge_states(state: Sequence[Value], max_of: Reducer, sum_of: Reducer) -> list[Value]:
            new_max = max_of(state[0])
            return [new_max, *map(sum_of, rescale_sums(state, new_max))]

        # With an initial maximum of −inf, a logit of −inf would be shifted to NaN.
        initial = [-ops.max_finite] + [0.0] * (4 if self.needs_mean_difference else 2)
        reduction = OnlineReduction(initial, update_state, merge_states)
        max_logit, sum_below_max, max_count, *mean_state = context.reduce_online(reduction)
        max_logit = ops.where(max_count == 0, -inf, max_logit)
        return max_logit, sum_below_max + (max_count - 1), mean_state[0] if mean_state else None

    def exponentiate(self, shifted_logit: Value) -> Value:
        """Return exp(`shifted_logit`).

        With an extreme option, results near underflow are 0: see `build_gradient`.
        """
        ops = self.context.ops
        result = ops.exp(shifted_logit)
        if not self.differences.is_extreme:
            return result
        return ops.where(result < 4 * ops.tiny, 0.0, result)

    def is_max(self) -> Value:
        return self.logit() == self.max_logit

    @property
    def shifts_by_scaled_difference(self) -> bool:
        # Otherwise plain subtraction suffices: if it overflows, `exp_shifted` is 0 in any case.
        return "softcap" in self.context or self.differences.is_extreme

    def _shift_logit(self, logit: Value, max_logit: Value) -> Value:
        if self.shifts_by_scaled_difference:
            return self.differences.unscale(self.differences.subtract(logit, max_logit))
        return apply_temperature(self.context, logit - max_logit)

    def shifted_logit(self) -> Value:
        if self.shifts_by_scaled_difference:
            return self.differences.unscale(self.scaled_difference())
        return self._detach_max(self._shift_logit(self.logit(), self.max_logit))

    def _compute_scaled_difference(self) -> Value:
        return self._detach_max(self.differences.subtract(self.logit(), self.max_logit))

    def _detach_max(self, difference: Value) -> Value:
        """Under autodiff, replace max_logit − max_logit with a constant 0.

        Otherwise autodiff adds and subtracts a term near 1, which rounds away the small ones.
        """
        if not self.context.is_differentiated:
            return difference
        return self.context.ops.where(self._has_unique_max & self.is_max(), 0.0, difference)

    def probability(self) -> Value:
        return self.exp_shifted() * self.inverse_normalizer

    def compute_complement(self, exp_shifted: Value) -> Value:
        """1 − probability, from the other classes' terms, so that it is accurate near 0."""
        return (self.sum_exp_excluding_max + (1 - exp_shifted)) * self.inverse_normalizer

    def compute_argmax(self) -> Value:
        """Return the lowest index of `max_logit`, or −1 if the row is ignored or has no softmax."""
        context, ops = self.context, self.context.ops
        (negated_index,) = context.max(
            lambda: [ops.where(self.is_max(), -context.get_class_index(), -inf)]
        )
        index_plus_one = ops.where(self.sum_exp_excluding_max >= 0, 1 - negated_index, 0.0)
        return context.mask_ignored(index_plus_one) - 1

    def scale_logsumexp(self, factor: Value) -> Value:
        """factor·logsumexp, which may be finite although the logsumexp is not."""
        zero = self.context.ops.to_compute_dtype(0.0)
        scaled_max = self.differences.subtract_finite(self.max_logit, zero)
        return self.differences.unscale(scaled_max * factor) + self.log_normalizer * factor

    def apply_chain_rule(self, derivative: Value) -> Value:
        """Convert a derivative with respect to f(z) to one with respect to z."""
        context = self.context
        if self.differences.is_extreme:
            # sech² may underflow although its quotient by the temperature does not.
            sech = self._compute_sech()
            return derivative * (apply_temperature(context, sech) * sech)
        if "softcap" in context:
            sigmoid_z, sigmoid_neg_z = compute_softcap_sigmoids(context, self.logit())
            derivative = derivative * (4 * sigmoid_z * sigmoid_neg_z)
        return apply_temperature(context, derivative)

    def apply_second_order_chain_rule(
        self, first_derivative: Value, second_derivative: Value
    ) -> Value:
        """Return second_derivative·f′(z)² + first_derivative·f″(z).

        f″(z) = −(2/c)·tanh(z/c)·f′(z).
        """
        context, ops = self.context, self.context.ops
        second_derivative = self.apply_chain_rule(second_derivative)
        if "softcap" not in context:
            return self.apply_chain_rule(second_derivative)
        x = divide_by_half_softcap(context, self.logit())
        sigmoid_x, sigmoid_neg_x = compute_sigmoid_pair(ops, x)
        tanh = ops.expm1(-ops.abs(x)) * ops.where(x < 0, sigmoid_neg_x, -sigmoid_x)
        second_derivative = self.apply_chain_rule(second_derivative)
        return second_derivative - divide_by_half_softcap(
            context, self.apply_chain_rule(first_derivative * tanh)
        )

    def _compute_sech(self) -> Value:
        if "softcap" not in self.context:
            return self.context.ops.to_compute_dtype(1.0)
        return compute_softcap_sech(self.context, self.logit())

    def build_gradient(
        self, derivative: ClassExpression, probability_coefficient: ClassExpression
    ) -> ClassExpression:
        """Return the gradient with respect to the logits, given `derivative` with respect to f(z).

        A tiny temperature magnifies probabilities that underflow and so are 0 in `derivative`.
        Their terms, `probability_coefficient`·probability/T, are added here from exp(shifted/2).
        The maximum's entry subtracts their sum.
        """
        context, ops = self.context, self.context.ops
        if not self.differences.is_extreme:
            return lambda: self.apply_chain_rule(derivative())

        def compute_underflowed_term() -> Value:
            sqrt_exp_shifted = ops.where(
                self.exp_shifted() == 0, ops.exp(0.5 * self.shifted_logit()), 0.0
            )
            sqrt_over_temperature = apply_temperature(context, sqrt_exp_shifted)
            weighted_sqrt = multiply_zero_safe(context, sqrt_exp_shifted, probability_coefficient())
            return sqrt_over_temperature * weighted_sqrt * self.inverse_normalizer

        (underflowed_sum,) = context.sum(lambda: [compute_underflowed_term()])

        def compute_gradient() -> Value:
            correction = ops.where(self.is_max(), -underflowed_sum, compute_underflowed_term())
            sech = self._compute_sech()
            return self.apply_chain_rule(derivative()) + correction * sech * sech

        return compute_gradient
