"""Running a formula once on graph nodes, to record its reductions and outputs."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import inf, nan
from typing import NamedTuple

from crossent._backends.triton.graph import Graph, Level, Node, walk_inputs
from crossent._backends.triton.spec import KernelSpec
from crossent._formulas import FORMULAS
from crossent._formulas.context import (
    ClassExpression,
    ClassExpressions,
    FormulaContext,
    OnlineReduction,
    Value,
    get_gradient_name,
)
from crossent._formulas.operands import WEAK_SCALAR_NAMES
from crossent._formulas.weighting import compute_gradient_scale, evaluate_weighted


class Reduction(NamedTuple):
    """A traced `OnlineReduction`. `updates` and `merges` are expressions in `states`."""

    initial_values: Sequence[float]
    states: list[Node]
    updates: list[Node]
    merges: list[Node]
    results: list[Node]
    # The position of its first result among a row's entries in "saved".
    first_slot: int

    @property
    def pass_index(self) -> int:
        return self.results[0].pass_count - 1


class Trace(NamedTuple):
    outputs: dict[str, Node]
    sums: dict[str, Node]
    # The reductions that the outputs, the sums or the saved results depend on.
    reductions: list[Reduction]
    # The rows that are ignored whatever their classes hold, so that those need no load.
    skipped_rows: Node | None
    # For each class, whether its weight is invalid.
    invalid_classes: Node | None
    # Whether each row has weight 1 in the mean.
    has_unit_weights: bool


class _TracingContext(FormulaContext):
    ops: Graph

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.ops = spec, Graph(spec.is_float64)
        self.operands = {operand.name: operand for operand in spec.operands}
        self.use_online_softmax = spec.tiling.uses_online_softmax
        self.class_count = self.ops.add_node("class_count", dtype="int64", is_weak=True)
        self.reductions: list[Reduction] = []
        self.is_invalid: Value = False
        self.skipped_rows: Node | None = None
        self.invalid_classes: Node | None = None
        self._invalid_elements: Value = False
        self._is_gathering = False

    def __contains__(self, name: str) -> bool:
        return name in self.operands

    def get_storage_dtype(self, name: str) -> str:
        return self.operands[name].dtype

    def __getitem__(self, name: str) -> Value:
        ops, operand = self.ops, self.operands[name]
        if operand.dtype in ("int", "float"):
            is_weak = operand.dtype == "int" or name in WEAK_SCALAR_NAMES
            dtype = operand.dtype + "64"
            value = ops.add_node("argument", attribute=name, dtype=dtype, is_weak=is_weak)
            # Rounded as autograd's tensor is, so that forward and backward give the same bits.
            return ops.to_compute_dtype(value) if name == "grad_output" else value
        level = Level.ROW if any(x.factor for x in operand.row_strides) else Level.UNIFORM
        if name != "labels":
            dtype = "float64" if operand.dtype == "float64" else ops.compute_dtype
            return ops.add_node("load_row", attribute=name, dtype=dtype, level=level)
        labels = ops.add_node("load_row", attribute=name, dtype="int64", level=level)
        # Clamped to the largest signed value, so that no label wraps to `ignore_index`.
        return ops.where(labels < 0, 2**63 - 1, labels) if operand.dtype == "uint64" else labels

    def _get_label_column(self) -> Value:
        """Each row's label, or -1 where that is out of range."""
        labels = self["labels"]
        return self.ops.where((labels >= 0) & (labels < self.class_count), labels, -1)

    def load_per_class(self, name: str) -> ClassExpression:
        def load() -> Value:
            add_node = partial(self.ops.add_node, attribute=name, dtype=self.ops.compute_dtype)
            if self._is_gathering:
                return add_node("gather", self._get_label_column(), level=Level.ROW)
            return add_node("load_class", level=Level.CLASS)

        return load

    def cache_expression(self, expression: ClassExpression) -> ClassExpression:
        return expression

    def gather_at_label(self, expression: ClassExpression) -> Value:
        self._is_gathering = True
        value = expression()
        self._is_gathering = False
        return self.ops.where(self._get_label_column() >= 0, value, 0.0)

    def get_label_mask(self) -> Value:
        if self._is_gathering:
            return True
        dtype = "int64" if self.spec.tiling.uses_int64_columns else "int32"
        column = self.ops.to_dtype(self._get_label_column(), dtype)
        return self.ops.add_node("is_column", column, dtype="int1", level=Level.CLASS)

    def get_class_index(self) -> Value:
        return self.ops.add_node("column", dtype=self.ops.compute_dtype, level=Level.CLASS)

    def ignore_rows(self, condition: Value) -> None:
        super().ignore_rows(condition)
        if isinstance(self.is_ignored, Node) and not self.is_ignored.pass_count:
            self.skipped_rows = self.is_ignored

    def flag_invalid(self, condition: Value, name: str, value: Value, message: str) -> None:
        if isinstance(condition, Node) and condition.level == Level.CLASS:
            self._invalid_elements = condition | self._invalid_elements
        else:
            is_counted = True if self.is_ignored is None else ~self.is_ignored
            self.is_invalid = (condition & is_counted) | self.is_invalid

    def check_once(self, check: ClassExpression) -> None:
        check()
        if self._invalid_elements is not False:
            self.invalid_classes, self._invalid_elements = self._invalid_elements, False
            flag = self.ops.add_node("invalid_flag", dtype="float64")
            self.is_invalid = (flag != 0) | self.is_invalid

    def sum(self, expressions: ClassExpressions) -> Sequence[Value]:
        values = expressions()
        is_invalid, self._invalid_elements = self._invalid_elements, False
        values = [self.ops.where(is_invalid, nan, value) for value in values]
        reduction = OnlineReduction(
            [0.0] * len(values),
            lambda state, _, sum_of: [a + sum_of(b) for a, b in zip(state, values, strict=True)],
            lambda state, _, sum_of: [sum_of(x) for x in state],
        )
        is_float64 = any(getattr(x, "dtype", "") == "float64" and not x.is_weak for x in values)
        results = self._add_reduction(reduction, is_float64 or self.spec.tiling.uses_float64_sums)
        if is_invalid is not False:
            # An invalid term has made its sum NaN, and the formula might only compare that sum.
            self.flag_invalid(results[0] != results[0], "", None, "")
        return results if is_float64 else [self.ops.to_compute_dtype(x) for x in results]

    def max(self, expressions: ClassExpressions) -> Sequence[Value]:
        values = expressions()

        def update_maxima(
            state: Sequence[Value], max_of: Callable[[Value], Value], _: object
        ) -> list[Value]:
            maxima = [max_of(self.ops.to_compute_dtype(value)) for value in values]
            return [self.ops.where(b > a, b, a) for a, b in zip(state, maxima, strict=True)]

        return self.reduce_online(
            OnlineReduction(
                [-inf] * len(values),
                update_maxima,
                lambda state, max_of, _: [max_of(x) for x in state],
            )
        )

    def reduce_online(self, reduction: OnlineReduction) -> Sequence[Value]:
        return self._add_reduction(reduction, is_float64=False)

    def _add_reduction(self, reduction: OnlineReduction, is_float64: bool) -> list[Node]:
        ops, first_slot = self.ops, sum(len(reduction.states) for reduction in self.reductions)
        dtype = "float64" if is_float64 else ops.compute_dtype
        slots = range(first_slot, first_slot + len(reduction.initial_state))

        def add_reduction_node(op: str, level: Level, function: str, value: Value) -> Node:
            (value,) = ops.promote(value, is_float=True, is_weak=False)
            return ops.add_node(op, value, attribute=function, dtype=value.dtype, level=level)

        def trace_function(
            function: Callable[..., Sequence[Value]], op: str, level: Level
        ) -> list[Node]:
            reducers = (partial(add_reduction_node, op, level, name) for name in ("max", "sum"))
            return [ops.to_dtype(x, dtype) for x in function(states, *reducers)]

        states = [ops.add_node("state", attribute=i, dtype=dtype, level=Level.LANE) for i in slots]
        updates = trace_function(reduction.update, "reduce_group", Level.LANE)
        merges = trace_function(reduction.merge, "reduce_lanes", Level.ROW)
        results = [
            ops.add_node("reduction", *updates, *merges, attribute=i, dtype=dtype, level=Level.ROW)
            for i in slots
        ]
        self.reductions.append(
            Reduction(reduction.initial_state, states, updates, merges, results, first_slot)
        )
        return results

    def mask_invalid(self, value: Value) -> Node:
        """Return `value`, or NaN in rows with invalid input."""
        ops = self.ops
        (value,) = ops.promote(value, is_float=True, is_weak=False)
        if value.op == "where" and max(x.level for x in value.inputs[:2]) < value.level:
            # Merged with the selection of ignored rows, which saves an instruction for each class.
            condition, row_value, other = value.inputs
            row_value = ops.where(self.is_invalid, nan, row_value)
            return ops.where(condition | self.is_invalid, row_value, other)  # type: ignore[no-any-return]
        return ops.where(self.is_invalid, nan, value)  # type: ignore[no-any-return]


@cache
def trace_formula(spec: KernelSpec) -> Trace:
    context, formula = _TracingContext(spec), FORMULAS[spec.formula]
    total_weight = context.get("total_weight", 1.0)
    if spec.weight_partial_count is not None:
        total_weight = context.ops.add_node("total_weight", dtype="float64")
    result = evaluate_weighted(
        formula.evaluate, context, compute_gradient_scale(context, total_weight)
    )

    outputs = {
        name: context.mask_invalid(
            result.extras[name] if name in result.extras else result.derivatives[name]()
        )
        for name in spec.outputs
    }
    (weight,) = context.ops.promote(result.weight, is_float=True, is_weak=False)
    all_sums = {"loss": context.mask_invalid(result.loss), "weight": weight}
    sums = {name: all_sums[name] for name in spec.sums}
    roots = [*outputs.values(), *sums.values()]
    if spec.saved_pass_count:
        # A later launch may compute the loss or any gradient from the saved results.
        names = [
            name for name in map(get_gradient_name, formula.inputs) if name in result.derivatives
        ]
        roots += [
            *all_sums.values(),
            *(context.mask_invalid(result.derivatives[name]()) for name in names),
        ]
    live_slots = {node.attribute for node in walk_inputs(roots) if node.op == "reduction"}
    reductions = [r for r in context.reductions if live_slots & {x.attribute for x in r.results}]
    has_unit_weights = weight.op == "constant" and weight.attribute == 1
    return Trace(
        outputs, sums, reductions, context.skipped_rows, context.invalid_classes, has_unit_weights
    )
