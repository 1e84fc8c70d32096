"""Accumulators for the sums and maxima of a pass over the classes."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from crossent._backends.cpu.codegen.ir import F64, BinaryOp, Variable, VectorBuilder, VectorValue

# Each lane accumulates a chunk of this many values in the compute dtype, and the chunks' results
# are summed in float64. A single float32 accumulator has an error of 3e-5 on 50,000 equal values.
CHUNK_LENGTH = 64


class Reduction(NamedTuple):
    identity: float
    combine: BinaryOp
    # The dtype in which the chunks' results are combined. None means the compute dtype.
    total_dtype: ir.Type | None = None


SUM = Reduction(0.0, operator.add, F64)


class Accumulators:
    """One accumulator per expression of a pass. The first `update` determines how many."""

    def __init__(
        self, builder: VectorBuilder, reduction: Reduction, dtype: ir.Type | None = None
    ) -> None:
        self.builder, self.reduction = builder, reduction
        self.dtype = dtype or builder.compute_dtype
        self.variables: list[Variable] = []

    def update(self, values: Sequence[VectorValue]) -> None:
        identity, combine, _ = self.reduction
        if not self.variables:
            self.variables = [Variable(self.builder, self.dtype, identity) for _ in values]
        for variable, value in zip(self.variables, values, strict=True):
            variable.set(combine(value.to_dtype(self.dtype), variable.get()))

    def get_and_reset(self) -> list[VectorValue]:
        return [variable.get_and_reset() for variable in self.variables]
