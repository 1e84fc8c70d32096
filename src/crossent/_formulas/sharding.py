"""Softmax cross-entropy on one process's shard of the classes."""

from collections.abc import Sequence

from crossent._formulas.context import FormulaContext, FormulaResult, Value
from crossent._formulas.cross_entropy import softmax_cross_entropy
from crossent._formulas.operands import PARTIAL_NAMES, TOTAL_NAMES
from crossent._formulas.staging import ReplayContext, UnresolvedReduction


class _ShardContext(ReplayContext):
    """Shows the formula global labels and the global class count.

    The operand "labels" is relative to "first_class", and "class_weight" covers this shard only.
    """

    def __init__(
        self, context: FormulaContext, reduction_results: Sequence[Sequence[Value]]
    ) -> None:
        super().__init__(context, reduction_results)
        self.class_count = context["all_classes"]

    def __getitem__(self, name: str) -> Value:
        value = self.inner[name]
        return value + self.inner["first_class"] if name == "labels" else value


def sharded_cross_entropy(context: FormulaContext) -> FormulaResult:
    """Return the shard's partial results of the first reduction without totals, else the loss."""
    totals = [
        [context[name] for name in names if name in context]
        for names in TOTAL_NAMES
        if names[0] in context
    ]
    shard = _ShardContext(context, totals)
    try:
        return softmax_cross_entropy(shard)
    except UnresolvedReduction as reduction:
        partials = dict(zip(PARTIAL_NAMES, shard.run_reduction(reduction), strict=False))
        return FormulaResult(context.ops.to_compute_dtype(0.0), {}, extras=partials)
