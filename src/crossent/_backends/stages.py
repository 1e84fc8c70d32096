"""The reductions that a formula requests, found by replaying it on a single element."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from crossent._backends.array_api import ArrayContext
from crossent._call import LossCall
from crossent._formulas import FORMULAS
from crossent._formulas.context import Value
from crossent._formulas.operands import PER_ROW_NAMES, WEAK_SCALAR_NAMES
from crossent._formulas.staging import ReductionKind, ReplayContext, UnresolvedReduction


@cache
def list_reductions(formula: str, names: tuple[str, ...]) -> tuple[tuple[ReductionKind, int], ...]:
    """Return each reduction's kind and result count, for a call with operands of these names."""
    operands = {
        name: 1.0 if name in WEAK_SCALAR_NAMES else np.ones(() if name in PER_ROW_NAMES else 1)
        for name in names
    }
    call = LossCall(None, formula, operands, (1,), 0, "none")
    stages: list[tuple[ReductionKind, int]] = []
    reduction_results: list[Sequence[Value]] = []
    with np.errstate(all="ignore"):
        while True:
            context = ReplayContext(ArrayContext(call), reduction_results)
            try:
                FORMULAS[formula].evaluate(context)
            except UnresolvedReduction as reduction:
                reduction_results.append(context.run_reduction(reduction))
                stages.append((reduction.kind, len(reduction_results[-1])))
            else:
                return tuple(stages)
