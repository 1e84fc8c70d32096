"""Formulas as array operations: for JAX, for devices with no kernel and for higher derivatives."""

from collections.abc import Collection, Sequence
from functools import cache
from math import nan
from typing import Any, NamedTuple

import array_api_compat

from crossent._call import Array, LossCall
from crossent._formulas import FORMULAS
from crossent._formulas.context import (
    ClassExpression,
    ClassExpressions,
    ElementwiseOps,
    FormulaContext,
    Value,
    format_dtype,
)
from crossent._formulas.operands import (
    AUTODIFF_MASKED_NAMES,
    PER_CLASS_NAMES,
    PER_ROW_NAMES,
    WEAK_SCALAR_NAMES,
)
from crossent._formulas.weighting import compute_gradient_scale, evaluate_weighted, reduce_mean


def _is_number(x: Value) -> bool:
    # Under torch.compile, numbers may be symbols that are neither `int` nor `float`.
    return type(x) in (int, float) or not hasattr(x, "dtype")


def get_storage_dtype(operand: Value) -> str:
    """Return the name of an array's dtype or of a number's type."""
    return type(operand).__name__ if _is_number(operand) else format_dtype(operand.dtype)


class ArrayOps(ElementwiseOps):
    def __init__(self, namespace: Any, is_float64: bool, device: object) -> None:
        self.namespace, self.is_float64, self.device = namespace, is_float64, device
        self.compute_dtype = namespace.float64 if is_float64 else namespace.float32

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if _is_number(condition):
            return if_true if condition else if_false
        if _is_number(if_true) and _is_number(if_false):
            if_true = self.to_compute_dtype(if_true)
        return self.namespace.where(condition, if_true, if_false)

    def to_compute_dtype(self, x: Value) -> Value:
        if _is_number(x):
            return self.namespace.full((), x, dtype=self.compute_dtype, device=self.device)
        return self.namespace.astype(x, self.compute_dtype, copy=False)

    def exp(self, x: Value) -> Value:
        return self.namespace.exp(self.to_compute_dtype(x))

    def expm1(self, x: Value) -> Value:
        return self.namespace.expm1(x)

    def log(self, x: Value) -> Value:
        return self.namespace.log(x)

    def log1p(self, x: Value) -> Value:
        return self.namespace.log1p(x)


class ArrayContext(FormulaContext):
    """Evaluates all rows at once. Per-row values keep the class axis, with size 1."""

    ops: ArrayOps

    def __init__(self, call: LossCall, *, is_differentiated: bool = False) -> None:
        self.call, self.is_differentiated = call, is_differentiated
        primary = call.operands[call.inputs[0]]
        self.namespace = array_api_compat.array_namespace(primary)
        device = primary.device if array_api_compat.is_torch_array(primary) else None
        self.ops = ArrayOps(self.namespace, call.is_float64, device)
        self.class_count = 1 if call.axis is None else call.shape[call.axis]
        self.is_invalid: Value = self.namespace.zeros((), dtype=self.namespace.bool, device=device)
        self._is_gathering = False

    def __contains__(self, name: str) -> bool:
        return name in self.call.operands

    def get_storage_dtype(self, name: str) -> str:
        return get_storage_dtype(self.call.operands[name])

    def _align_operand(self, name: str) -> Value:
        """Reshape an array operand to the call's rank."""
        operand, axis, rank = self.call.operands[name], self.call.axis, len(self.call.shape)
        shape = tuple(operand.shape)
        if axis is not None and name in PER_CLASS_NAMES:
            shape = shape + (1,) * (rank - 1 - axis)
        elif axis is not None and name in PER_ROW_NAMES:
            shape = (1,) * (rank - 1 - len(shape)) + shape
            shape = (*shape[:axis], 1, *shape[axis:])
        return self.namespace.reshape(operand, (1,) * (rank - len(shape)) + shape)

    def __getitem__(self, name: str) -> Value:
        operand = self.call.operands[name]
        if _is_number(operand) or name in WEAK_SCALAR_NAMES:
            return operand
        if name == "labels":
            return self._load_labels()
        value = self._align_operand(name)
        if self.get_storage_dtype(name) != "float64":
            value = self.ops.to_compute_dtype(value)
        return self._mask_for_autodiff(value) if name in AUTODIFF_MASKED_NAMES else value

    def _load_labels(self) -> Value:
        info = self.namespace.__array_namespace_info__()
        index_dtype = info.default_dtypes(device=self.ops.device)["indexing"]
        labels = self.namespace.astype(self._align_operand("labels"), index_dtype, copy=False)
        if self.get_storage_dtype("labels").startswith("uint"):
            # Clamped to the largest signed value, so that no label wraps to `ignore_index`.
            return self.namespace.where(labels < 0, self.namespace.iinfo(index_dtype).max, labels)
        return labels

    def _mask_for_autodiff(self, value: Value) -> Value:
        # Masking only the results would leave 0·NaN in the derivatives of ignored rows.
        return self.mask_ignored(value) if self.is_differentiated else value

    def load_per_class(self, name: str) -> ClassExpression:
        ops = self.ops
        operand = self.namespace.broadcast_to(self._align_operand(name), self.call.shape)

        def load_operand() -> Value:
            if not self._is_gathering:
                return self._mask_for_autodiff(ops.to_compute_dtype(operand))
            labels = ops.clamp_max(ops.clamp_min(self["labels"], 0), self.class_count - 1)
            if array_api_compat.is_torch_array(operand):
                # PyTorch's take_along_axis would specialize torch.compile's dynamic shapes.
                gathered = operand.gather(self.call.axis, labels)
            else:
                gathered = self.namespace.take_along_axis(operand, labels, axis=self.call.axis)
            return self._mask_for_autodiff(ops.to_compute_dtype(gathered))

        return load_operand

    def cache_expression(self, expression: ClassExpression) -> ClassExpression:
        cached = cache(expression)
        return lambda: expression() if self._is_gathering else cached()

    def sum(self, expressions: ClassExpressions) -> Sequence[Value]:
        return [self.namespace.sum(x, axis=self.call.axis, keepdims=True) for x in expressions()]

    def max(self, expressions: ClassExpressions) -> Sequence[Value]:
        return [self.namespace.max(x, axis=self.call.axis, keepdims=True) for x in expressions()]

    def gather_at_label(self, expression: ClassExpression) -> Value:
        self._is_gathering = True
        value, labels = expression(), self["labels"]
        self._is_gathering = False
        return self.ops.where((labels >= 0) & (labels < self.class_count), value, 0.0)

    def _build_class_indices(self) -> Value:
        assert self.call.axis is not None
        indices = self.namespace.arange(self.class_count, device=self.ops.device)
        shape = [1] * len(self.call.shape)
        shape[self.call.axis] = self.class_count
        return self.namespace.reshape(indices, tuple(shape))

    def get_label_mask(self) -> Value:
        return self["labels"] == self._build_class_indices()

    def get_class_index(self) -> Value:
        return self.ops.to_compute_dtype(self._build_class_indices())

    def check_once(self, check: ClassExpression) -> None:
        is_ignored, self.is_ignored = self.is_ignored, None
        check()
        self.is_ignored = is_ignored

    def flag_invalid(self, condition: Value, name: str, value: Value, message: str) -> None:
        namespace, device = self.namespace, self.ops.device
        if _is_number(condition):
            condition = namespace.full((), bool(condition), dtype=namespace.bool, device=device)
        if self.call.axis is not None and condition.ndim:
            condition = namespace.any(condition, axis=self.call.axis, keepdims=True)
        if self.is_ignored is not None:
            condition = condition & ~self.is_ignored
        self.is_invalid = self.is_invalid | condition

    def to_row_shape(self, value: Value) -> Array:
        """Convert a per-row value to an array of the unreduced loss's shape."""
        shape, axis = self.call.shape, self.call.axis
        keepdims_shape = shape if axis is None else (*shape[:axis], 1, *shape[axis + 1 :])
        value = self.ops.to_compute_dtype(value) if _is_number(value) else value
        value = self.namespace.broadcast_to(value, keepdims_shape)
        return self.namespace.reshape(value, self.call.row_shape)


class Evaluation(NamedTuple):
    """Per-row results, and the requested outputs. `loss` includes the row's weight."""

    loss: Array
    weight: Array
    is_invalid: Array
    is_counted: Array
    outputs: list[Array]


def evaluate(
    call: LossCall, outputs: Collection[str] = (), *, is_differentiated: bool
) -> Evaluation:
    """Evaluate the unreduced loss. No value is read on the host, so invalid rows give NaN."""
    context = ArrayContext(call, is_differentiated=is_differentiated)
    namespace, ops = context.namespace, context.ops
    if is_differentiated and "sample_weight" in context:
        # The derivative in a weight of 0 is the row's unweighted loss, if that is finite.
        ones = {"sample_weight": namespace.ones_like(call.operands["sample_weight"])}
        loss = evaluate(call.with_operands(call.operands | ones), is_differentiated=False).loss
        context.can_ignore_zero_weight = ~namespace.isfinite(expand_class_axis(call, loss))
    # Without the operand "grad_output", the framework's autodiff applies the divisor.
    gradient_scale = None
    if "grad_output" in context:
        gradient_scale = compute_gradient_scale(context, context.get("total_weight", 1.0))
    result = evaluate_weighted(FORMULAS[call.formula].evaluate, context, gradient_scale)
    # As a factor, the NaN also reaches the derivatives that autodiff computes.
    nan_factor = ops.where(context.is_invalid, nan, 1.0)

    def compute_output(name: str) -> Array:
        if name in result.extras:
            return context.to_row_shape(result.extras[name] * nan_factor)
        return namespace.broadcast_to(result.derivatives[name]() * nan_factor, call.shape)

    return Evaluation(
        # A final `where` stops XLA from splitting the formula into many full-size steps.
        context.to_row_shape(ops.where(context.is_invalid, nan, result.loss * nan_factor)),
        context.to_row_shape(result.weight),
        context.to_row_shape(context.is_invalid),
        context.to_row_shape(result.extras["counted"]) != 0,
        [compute_output(name) for name in outputs],
    )


def reduce_loss(call: LossCall, loss: Array, weight: Array) -> Array:
    """Apply `call.reduction` to the rows' losses."""
    ops = ArrayContext(call).ops
    if call.reduction == "none":
        return ops.to_compute_dtype(loss)
    if call.reduction == "sum":
        return ops.to_compute_dtype(ops.namespace.sum(loss))
    divisor = compute_divisor(call, weight)
    if not _is_number(divisor) and get_storage_dtype(divisor) != "float64":
        divisor = ops.to_compute_dtype(divisor)

    def sum_rows(x: Array) -> Array:
        # A final `where` stops XLA from broadcasting the divisor to a full-size temporary.
        return ops.namespace.sum(ops.where(x == x, x, nan) if call.axis is None else x)

    empty_mean = call.operands.get("empty_mean", 0.0)
    return ops.to_compute_dtype(reduce_mean(ops, sum_rows, loss, divisor, empty_mean))


def compute_divisor(call: LossCall, weight: Array) -> Value:
    """Return the divisor of the losses' sum, given the rows' weights."""
    return weight.sum() if call.divides_by_weight else call.operands.get("divisor", 1.0)


def mask_ignored_rows(evaluation: Evaluation, per_row: Array) -> Array:
    """Set a tangent or an upstream gradient to 0 in ignored rows, where it may be NaN."""
    return array_api_compat.array_namespace(per_row).where(evaluation.is_counted, per_row, 0.0)


def expand_class_axis(call: LossCall, per_row: Array) -> Array:
    """Insert the class axis into an array of the unreduced loss's shape, for broadcasting."""
    if call.axis is None:
        return per_row
    return array_api_compat.array_namespace(per_row).expand_dims(per_row, axis=call.axis)
