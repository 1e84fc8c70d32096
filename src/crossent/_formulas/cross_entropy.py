"""Softmax cross-entropy. `mass` is the target after label smoothing and class weights:

    loss        = −Σ mass·ln probability = total_mass·log_normalizer − Σ mass·shifted_logit
    gradient[k] = total_mass·probability[k] − mass[k]

Both terms of the loss are nonnegative, so nothing cancels. `softmax` defines the other names.
"""

from typing import NamedTuple

from crossent._formulas.checks import check_class_weight, check_labels, load_distribution
from crossent._formulas.context import (
    ClassExpression,
    FormulaContext,
    FormulaResult,
    Value,
    get_gradient_name,
)
from crossent._formulas.divergence import compute_entropy
from crossent._formulas.numerics import multiply_zero_safe
from crossent._formulas.softmax import Softmax


class _LossTerms(NamedTuple):
    total_mass: Value
    # Σ mass·shifted_logit, with the scale that `ScaledDifferences.unscale_product` removes.
    weighted_difference: Value
    # With respect to the logits after the cap and the temperature.
    gradient: ClassExpression

    def compute_loss(self, softmax: Softmax, weight: Value = None) -> Value:
        """Return the loss, or its product with `weight`, which may be finite if the loss is not."""
        mass, difference = self.total_mass, self.weighted_difference
        if weight is not None:
            mass, difference = mass * weight, difference * weight
        return mass * softmax.log_normalizer - softmax.differences.unscale_product(difference)


def softmax_cross_entropy(context: FormulaContext) -> FormulaResult:
    ops = context.ops
    target, weight = _load_target(context)
    has_uniform_smoothing = (
        "labels" in context and "label_smoothing" in context and "class_weight" not in context
    )
    softmax = Softmax(context, needs_mean_difference=has_uniform_smoothing)
    factor = None
    if has_uniform_smoothing:
        terms = _compute_smoothed_label_loss(context, softmax)
    elif "labels" in context and "label_smoothing" not in context:
        mass = weight
        can_defer_weight = not ("z_loss" in context or context.is_differentiated)
        if "class_weight" in context and "weight_scale" in context and can_defer_weight:
            # As a factor of the row, the class weight is multiplied in "weight_scale"'s dtype.
            mass, factor = ops.where(weight == 0, 0.0, 1.0), weight
        terms = _compute_hard_label_loss(context, softmax, mass)
    else:
        terms = _compute_soft_label_loss(context, softmax, _build_mass(context, target))

    # The z-loss is λ·logsumexp². `z_loss_gradient` is its derivative with respect to logsumexp.
    loss, z_loss_gradient = terms.compute_loss(softmax), None
    if "z_loss" in context:
        z_loss = context["z_loss"]
        if "class_weight_scale" in context:
            # The mean's divisor has this factor, although class weights do not multiply z_loss.
            z_loss = ops.to_compute_dtype(context["class_weight_scale"] * z_loss)
        z_loss_gradient = softmax.scale_logsumexp(2 * z_loss)
        loss = loss + z_loss_gradient * softmax.scale_logsumexp(0.5)
        # An overflow would give inf·0 = NaN for the classes of probability 0.
        z_loss_gradient = ops.clamp_max(z_loss_gradient, ops.max_finite)
        z_loss_gradient = ops.clamp_min(z_loss_gradient, -ops.max_finite)

    def compute_weighted_loss(row_weight: Value) -> Value:
        product = terms.compute_loss(softmax, row_weight)
        if z_loss_gradient is None:
            return product
        return product + z_loss_gradient * softmax.scale_logsumexp(0.5 * row_weight)

    def compute_first_derivative() -> Value:
        if z_loss_gradient is None:
            return terms.gradient()
        return terms.gradient() + z_loss_gradient * softmax.probability()

    def compute_second_derivative() -> Value:
        p = softmax.probability()
        variance = p * softmax.compute_complement(softmax.exp_shifted())
        if z_loss_gradient is None:
            return terms.total_mass * variance
        return (terms.total_mass + z_loss_gradient) * variance + 2 * z_loss * p * p

    def compute_hessian() -> Value:
        first, second = compute_first_derivative(), compute_second_derivative()
        return softmax.apply_second_order_chain_rule(first, second)

    probability_coefficient = terms.total_mass
    if z_loss_gradient is not None:
        probability_coefficient = probability_coefficient + z_loss_gradient
    gradient = softmax.build_gradient(compute_first_derivative, lambda: probability_coefficient)
    derivatives = {get_gradient_name("logits"): gradient, "hessian": compute_hessian}
    extras = {"prediction": softmax.compute_argmax()} if "prediction" in context else {}
    return FormulaResult(loss, derivatives, weight, extras, {"loss": compute_weighted_loss}, factor)


def count_rows(context: FormulaContext) -> FormulaResult:
    """Run only the checks and weights of `softmax_cross_entropy`, with a loss of 1 in every row."""
    return FormulaResult(context.ops.to_compute_dtype(1.0), {}, _load_target(context)[1])


def token_statistics(context: FormulaContext) -> FormulaResult:
    """Each row's loss, entropy and argmax. The first two each have an upstream gradient."""
    check_labels(context)
    softmax = Softmax(context)
    terms = _compute_hard_label_loss(context, softmax, 1.0)
    entropy, entropy_gradient = compute_entropy(softmax)
    grad_loss = context.get("grad_loss", 1.0)
    grad_entropy = context.get("grad_entropy", 1.0)
    loss_gradient = softmax.build_gradient(terms.gradient, lambda: 1.0)

    def compute_gradient() -> Value:
        return grad_loss * loss_gradient() + grad_entropy * entropy_gradient()

    extras = {"entropy": context.mask_ignored(entropy), "prediction": softmax.compute_argmax()}
    derivatives = {get_gradient_name("logits"): compute_gradient}
    return FormulaResult(terms.compute_loss(softmax), derivatives, extras=extras)


def _load_target(context: FormulaContext) -> tuple[ClassExpression, Value]:
    """Check the target. Return it as probabilities, and the row's mean class weight under it."""
    if "class_weight" in context:
        check_class_weight(context)
    if "labels" in context:
        check_labels(context)
        weight: Value = 1.0
        if "class_weight" in context:
            weight = context.gather_at_label(context.load_per_class("class_weight"))
        return lambda: context.ops.where(context.get_label_mask(), 1.0, 0.0), weight
    target, total = load_distribution(context, "target", ignore_empty=True)
    if "class_weight" not in context:
        return target, 1.0
    class_weight = context.load_per_class("class_weight")
    (weighted_total,) = context.sum(lambda: [target() * class_weight()])
    return target, weighted_total / context.ops.where(total == 0, 1.0, total)


def _build_mass(context: FormulaContext, target: ClassExpression) -> ClassExpression:
    def compute_mass() -> Value:
        mass = target()
        if "label_smoothing" in context:
            smoothing = context["label_smoothing"]
            mass = context.ops.fma(mass, 1 - smoothing, smoothing / context.class_count)
        if "class_weight" in context:
            mass = mass * context.load_per_class("class_weight")()
        return mass

    return compute_mass


def _gather_label(context: FormulaContext, softmax: Softmax) -> tuple[Value, Value]:
    """Return `scaled_difference` and `exp_shifted` at the label."""
    # If the maximum is tiny, rounding may leave a subnormal difference of either sign.
    difference = context.ops.clamp_max(context.gather_at_label(softmax.scaled_difference), 0.0)
    return difference, softmax.exponentiate(softmax.differences.unscale(difference))


def _compute_hard_label_loss(context: FormulaContext, softmax: Softmax, mass: Value) -> _LossTerms:
    """All of `mass` is on the label, so a gather replaces a pass over the classes."""
    difference, label_exp = _gather_label(context, softmax)
    label_gradient = -mass * softmax.compute_complement(label_exp)
    scale = mass * softmax.inverse_normalizer

    def compute_gradient() -> Value:
        is_label = context.get_label_mask()
        return context.ops.where(is_label, label_gradient, softmax.exp_shifted() * scale)

    scaled_mass = softmax.differences.scale_mass(mass)
    return _LossTerms(mass, multiply_zero_safe(context, scaled_mass, difference), compute_gradient)


def _compute_smoothed_label_loss(context: FormulaContext, softmax: Softmax) -> _LossTerms:
    """The other classes have equal mass, at most 1/2, so `mean_difference` replaces a pass."""
    ops, smoothing = context.ops, context["label_smoothing"]
    difference, label_exp = _gather_label(context, softmax)
    uniform_mass = smoothing / context.class_count
    other_mass = smoothing - uniform_mass
    # p − y = (1 − y)·p − y·(1 − p), where y = 1 − other_mass.
    positive_term = other_mass * label_exp * softmax.inverse_normalizer
    label_gradient = positive_term - (1 - other_mass) * softmax.compute_complement(label_exp)

    def compute_gradient() -> Value:
        other_gradient = ops.fma(softmax.exp_shifted(), softmax.inverse_normalizer, -uniform_mass)
        return ops.where(context.get_label_mask(), label_gradient, other_gradient)

    scale_mass = softmax.differences.scale_mass
    label_term = multiply_zero_safe(context, scale_mass(1 - smoothing), difference)
    weighted_difference = label_term + scale_mass(smoothing) * softmax.mean_difference
    return _LossTerms(1.0, weighted_difference, compute_gradient)


def _compute_soft_label_loss(
    context: FormulaContext, softmax: Softmax, mass: ClassExpression
) -> _LossTerms:
    ops = context.ops

    def compute_addends() -> list[Value]:
        class_mass, is_max = mass(), softmax.is_max()
        scaled_mass = softmax.differences.scale_mass(class_mass)
        product = multiply_zero_safe(context, scaled_mass, softmax.scaled_difference())
        return [product, ops.where(is_max, class_mass, 0.0), ops.where(is_max, 0.0, class_mass)]

    weighted_difference, mass_at_max, mass_below_max = context.sum(compute_addends)
    total_mass, sum_exp = mass_at_max + mass_below_max, softmax.sum_exp_excluding_max
    # For a dominant class (p > 1/2), p·total_mass − mass would cancel. That class has
    # exp_shifted == 1. If there is none, `dominant_exp` is 2, which matches no class.
    dominant_exp = ops.where(sum_exp < 1, 1.0, 2.0)
    dominant_gradient = (mass_below_max - mass_at_max * sum_exp) * softmax.inverse_normalizer
    scale = total_mass * softmax.inverse_normalizer

    def compute_gradient() -> Value:
        exp_shifted = softmax.exp_shifted()
        is_dominant = exp_shifted == dominant_exp
        return ops.where(is_dominant, dominant_gradient, exp_shifted * scale - mass())

    return _LossTerms(total_mass, weighted_difference, compute_gradient)
