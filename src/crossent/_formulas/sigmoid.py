"""Losses of sigmoid units.

σ(−z) and 1 − target are carried alongside σ(z) and the target. Then the residual σ(z) − target is
(1 − target)·σ(z) − target·σ(−z), which stays accurate where σ(z) rounds to 1.
"""

from math import inf

from crossent._formulas.checks import check_weight, load_probability
from crossent._formulas.context import (
    ElementwiseOps,
    FormulaContext,
    FormulaResult,
    Value,
    get_gradient_name,
)
from crossent._formulas.numerics import (
    compute_kl_term,
    compute_log_ratio,
    compute_sigmoid_pair,
    multiply_zero_safe,
)

# If the largest activation is at least e⁻¹⁶, those that underflow are below 1e-30 of the total.
_SATURATED_LOGIT = -16.0


def sigmoid_cross_entropy(context: FormulaContext) -> FormulaResult:
    ops, z = context.ops, context["logits"]
    target, one_minus_target = load_probability(context, "target")
    if "label_smoothing" in context:
        # Not (1 − y)·(1 − ε) + ε/2, in which XLA may add the constants first and lose a small ε.
        shift = (target - one_minus_target) * (context["label_smoothing"] / 2)
        target, one_minus_target = target - shift, one_minus_target + shift
    total_mass: Value = 1.0
    if "pos_weight" in context:
        pos_weight = ops.to_compute_dtype(context["pos_weight"])
        target = target * check_weight(context, "pos_weight", pos_weight)
        total_mass = target + one_minus_target
    sigmoid_z, sigmoid_neg_z = compute_sigmoid_pair(ops, z)
    # −ln σ(±z) is ln(1 + e^−|z|) for the more likely outcome, and |z| more for the other.
    softplus = ops.log1p_near_zero(ops.exp(-ops.abs(z)))
    unlikely_mass = ops.where(z < 0, target, one_minus_target)
    loss = ops.fma(total_mass, softplus, multiply_zero_safe(context, unlikely_mass, ops.abs(z)))

    def compute_weighted_loss(weight: Value) -> Value:
        common_term = total_mass * softplus * weight
        return common_term + multiply_zero_safe(context, unlikely_mass * weight, ops.abs(z))

    def compute_gradient() -> Value:
        return one_minus_target * sigmoid_z - target * sigmoid_neg_z

    return FormulaResult(
        loss,
        {
            get_gradient_name("logits"): compute_gradient,
            "hessian": lambda: total_mass * sigmoid_z * sigmoid_neg_z,
        },
        weighted_outputs={"loss": compute_weighted_loss} if "pos_weight" in context else {},
    )


def sigmoid_quadratic(context: FormulaContext) -> FormulaResult:
    target, one_minus_target = load_probability(context, "target")
    sigmoid_z, sigmoid_neg_z = compute_sigmoid_pair(context.ops, context["logits"])
    residual = one_minus_target * sigmoid_z - target * sigmoid_neg_z
    derivatives = {get_gradient_name("logits"): lambda: residual * sigmoid_z * sigmoid_neg_z}
    return FormulaResult(0.5 * residual * residual, derivatives)


class _MeanActivation:
    """A unit's mean of σ(z) or of σ(−z) over the examples: total/example_count·e^shift."""

    def __init__(self, context: FormulaContext, total: Value, shift: Value, target: Value) -> None:
        ops, example_count = context.ops, context.class_count
        self.target, self.nonzero_target = target, ops.where(target == 0, 1.0, target)
        self.mean = total / example_count * ops.exp(shift)
        self.log_ratio = compute_log_ratio(ops, total / example_count, self.nonzero_target) + shift
        self.gradient_factor = target / ops.where(total == 0, 1.0, total)

    def compute_penalty(self, ops: ElementwiseOps, complement: "_MeanActivation") -> Value:
        """Return this outcome's term of D(target‖mean)."""
        # Near 1, the mean and its target have lost digits that their complements retain.
        is_near_one = (complement.mean < 0.5) & (complement.target < 0.5)
        relative_change = (complement.target - complement.mean) / self.nonzero_target
        relative_change = ops.where(is_near_one, relative_change, 0.0)
        u = ops.where(is_near_one, ops.log1p(relative_change), self.log_ratio)
        u, finite_u = (ops.where(self.target == 0, if_zero, u) for if_zero in (inf, 0.0))
        return compute_kl_term(ops, self.target, self.mean, u, finite_u)[0]


def sigmoid_sparsity_penalty(context: FormulaContext) -> FormulaResult:
    """Each row is a unit, and the class axis runs over the examples."""
    ops, z = context.ops, context.load_per_class("logits")
    rho, one_minus_rho = load_probability(context, "rho")
    # JAX rounds a Python number to float32, so its adapter computes 1 − ρ on the host.
    one_minus_rho = ops.to_compute_dtype(context.get("one_less_rho", one_minus_rho))
    sigmoid_z = context.cache_expression(lambda: compute_sigmoid_pair(ops, z())[0])
    sigmoid_neg_z = context.cache_expression(lambda: compute_sigmoid_pair(ops, z())[1])
    # A saturated unit's activations would underflow, so they are divided by e^shift.
    active_shift, inactive_shift = (
        ops.where((max_logit < _SATURATED_LOGIT) & (max_logit > -inf), max_logit, 0.0)
        for max_logit in context.max(lambda: [z(), -z()])
    )

    def scale_sigmoid(x: Value, sigmoid_x: Value, sigmoid_neg_x: Value, shift: Value) -> Value:
        """σ(x)/e^shift, from σ(x) = eˣ·σ(−x)."""

        def compute_scaled() -> Value:
            is_negative = x < 0
            product = ops.exp(ops.clamp_max(x, 0.0) - shift) * sigmoid_neg_x
            return ops.where(is_negative, product, sigmoid_x)

        return ops.select_fast_path(shift < 0, lambda: sigmoid_x, compute_scaled)

    def compute_activations() -> list[Value]:
        return [
            scale_sigmoid(z(), sigmoid_z(), sigmoid_neg_z(), active_shift),
            scale_sigmoid(-z(), sigmoid_neg_z(), sigmoid_z(), inactive_shift),
        ]

    active_total, inactive_total = context.sum(compute_activations)
    active = _MeanActivation(context, active_total, active_shift, rho)
    inactive = _MeanActivation(context, inactive_total, inactive_shift, one_minus_rho)

    def compute_gradient() -> Value:
        scaled_active, scaled_inactive = compute_activations()
        inactive_term = inactive.gradient_factor * scaled_inactive * sigmoid_z()
        return inactive_term - active.gradient_factor * scaled_active * sigmoid_neg_z()

    loss = active.compute_penalty(ops, inactive) + inactive.compute_penalty(ops, active)
    return FormulaResult(loss, {get_gradient_name("logits"): compute_gradient})
