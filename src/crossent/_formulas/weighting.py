"""Sample weights, the logarithm's base and the mean's divisor, which apply to every loss."""

from collections.abc import Callable
from functools import reduce
from math import inf
from operator import mul
from typing import Protocol

from crossent._formulas.checks import check_weight
from crossent._formulas.context import ClassExpression, FormulaContext, FormulaResult, Value
from crossent._formulas.operands import LOG_BASE_SCALE, ROW_WEIGHT_FACTOR_NAMES


class SupportsWhere(Protocol):
    def where(self, condition: Value, if_true: Value, if_false: Value, /) -> Value: ...


def evaluate_weighted(
    formula: Callable[[FormulaContext], FormulaResult],
    context: FormulaContext,
    gradient_scale: Value | None,
) -> FormulaResult:
    """Run a formula, apply the rows' weights, and multiply its derivatives by `gradient_scale`."""
    ops, factors = context.ops, []
    if "sample_weight" in context:
        sample_weight = check_weight(context, "sample_weight", context["sample_weight"])
        context.ignore_rows((sample_weight == 0) & context.can_ignore_zero_weight)
        factors.append(sample_weight)
    # `rescaling` adds these to a mean. They multiply both the loss and the weight, so they cancel.
    scales = [
        context[name]
        for name in ROW_WEIGHT_FACTOR_NAMES
        if name != "sample_weight" and name in context
    ]
    factors += scales
    row_weight = reduce(mul, factors) if factors else 1.0
    if LOG_BASE_SCALE in context:
        factors.append(context[LOG_BASE_SCALE])

    result = formula(context)
    if result.factor is not None:
        factors.append(result.factor)
    if "divisor" in context:
        # Checked last and only in counted rows, so that a batch that is all padding may pass 0.
        divisor, message = context["divisor"], "is {}, but must be positive and finite"
        context.flag_invalid((divisor <= 0) | (divisor == inf), "divisor", divisor, message)

    loss, coefficient = result.loss, 1.0 if gradient_scale is None else gradient_scale
    if factors:
        factor = reduce(mul, factors)
        loss, coefficient = loss * factor, coefficient * factor
        if "loss" in result.weighted_outputs:
            loss = ops.where(result.loss == inf, result.weighted_outputs["loss"](factor), loss)
    coefficient = ops.to_compute_dtype(coefficient)

    def scale_derivative(name: str, derivative: ClassExpression) -> ClassExpression:
        if name in result.weighted_outputs:
            return lambda: context.mask_ignored(result.weighted_outputs[name](coefficient))
        return lambda: context.mask_ignored(ops.multiply_flush_to_zero(derivative(), coefficient))

    if "unweighted_mean" in context:
        weight = reduce(mul, scales, context.get("class_weight_scale", 1.0))
    else:
        weight = context.mask_ignored(result.weight * row_weight)
    loss = context.mask_ignored(loss)
    derivatives = {name: scale_derivative(name, x) for name, x in result.derivatives.items()}
    extras = {"loss": loss, "row_weight": weight, "counted": context.mask_ignored(1.0)}
    return FormulaResult(loss, derivatives, weight, {**extras, **result.extras})


def compute_gradient_scale(context: FormulaContext, total_weight: Value) -> Value:
    """Return the upstream gradient over the divisor. `total_weight` is 1 except in a mean."""
    grad_output = context.get("grad_output", 1.0)
    return divide_by_weight(context.ops, grad_output, context.get("divisor", total_weight))


def reduce_mean(
    ops: SupportsWhere,
    sum_rows: Callable[[Value], Value],
    loss: Value,
    divisor: Value,
    empty_mean: float,
) -> Value:
    """Return sum_rows(loss)/divisor. A divisor of 0 gives `empty_mean`, unless a loss is NaN."""
    loss = ops.where((divisor == 0) & (loss == inf), 0.0, loss)
    # Divide first: masks such as `finfo.min` give huge losses, whose sum would overflow.
    mean = sum_rows(divide_by_weight(ops, loss, divisor))
    return mean + ops.where(divisor == 0, empty_mean, 0.0) if empty_mean else mean


def divide_by_weight(ops: SupportsWhere, value: Value, total_weight: Value) -> Value:
    """Return value/total_weight, or 0 if `total_weight` is 0."""
    return value / ops.where(total_weight == 0, inf, total_weight)
