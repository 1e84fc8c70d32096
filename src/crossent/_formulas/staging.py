"""Running a formula one reduction, or stage, at a time.

A formula requests its reductions in a fixed order. Given the results of the first few, it can be
replayed up to the next one. Between stages, processes can combine their partial results.
"""

from collections.abc import Sequence
from typing import Literal

from crossent._formulas.context import ClassExpression, ClassExpressions, FormulaContext, Value

type ReductionKind = Literal["sum", "max", "gather"]


class UnresolvedReduction(Exception):
    """Stops a replay at the first reduction whose results are not known."""

    def __init__(self, kind: ReductionKind, expressions: ClassExpressions) -> None:
        self.kind, self.expressions = kind, expressions


class ReplayContext(FormulaContext):
    """Takes the reductions' results from `reduction_results`, and delegates the rest to `inner`."""

    def __init__(self, inner: FormulaContext, reduction_results: Sequence[Sequence[Value]]) -> None:
        self._reduction_results = iter(reduction_results)
        self.inner, self.ops, self.class_count = inner, inner.ops, inner.class_count

    def _get_reduction_result(
        self, kind: ReductionKind, expressions: ClassExpressions
    ) -> Sequence[Value]:
        for results in self._reduction_results:
            return results
        raise UnresolvedReduction(kind, expressions)

    def sum(self, expressions: ClassExpressions) -> Sequence[Value]:
        return self._get_reduction_result("sum", expressions)

    def max(self, expressions: ClassExpressions) -> Sequence[Value]:
        return self._get_reduction_result("max", expressions)

    def gather_at_label(self, expression: ClassExpression) -> Value:
        return self._get_reduction_result("gather", lambda: [expression()])[0]

    def run_reduction(self, reduction: UnresolvedReduction) -> Sequence[Value]:
        """Run the reduction in `inner`."""
        if reduction.kind == "gather":
            return [self.inner.gather_at_label(lambda: reduction.expressions()[0])]
        reduce = self.inner.sum if reduction.kind == "sum" else self.inner.max
        return reduce(reduction.expressions)

    def __contains__(self, name: str) -> bool:
        return name in self.inner

    def __getitem__(self, name: str) -> Value:
        return self.inner[name]

    def get_storage_dtype(self, name: str) -> str:
        return self.inner.get_storage_dtype(name)

    def load_per_class(self, name: str) -> ClassExpression:
        return self.inner.load_per_class(name)

    def cache_expression(self, expression: ClassExpression) -> ClassExpression:
        return self.inner.cache_expression(expression)

    def get_label_mask(self) -> Value:
        return self.inner.get_label_mask()

    def get_class_index(self) -> Value:
        return self.inner.get_class_index()

    def flag_invalid(self, condition: Value, name: str, value: Value, message: str) -> None:
        self.inner.flag_invalid(condition, name, value, message)

    def check_once(self, check: ClassExpression) -> None:
        self.inner.check_once(check)

    def ignore_rows(self, condition: Value) -> None:
        self.inner.ignore_rows(condition)

    def mask_ignored(self, value: Value) -> Value:
        return self.inner.mask_ignored(value)
