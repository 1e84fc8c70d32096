"""The formulas' elementwise operations on vectors. The C library's exp and log are scalar."""

from crossent._backends.cpu.codegen.ir import F64, I32, I64, VectorBuilder
from crossent._backends.cpu.target import has_feature
from crossent._backends.polynomials import PolynomialOps
from crossent._formulas.context import ClassExpression, Value


class VectorOps(PolynomialOps):
    def __init__(self, builder: VectorBuilder) -> None:
        self.builder = builder
        self.is_float64 = builder.compute_dtype == F64
        self.has_fma = has_feature("fma")

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if isinstance(condition, bool):
            return if_true if condition else if_false
        return self.builder.where(condition, if_true, if_false)

    def to_compute_dtype(self, x: Value) -> Value:
        return self.builder.cast(x, self.builder.compute_dtype)

    def abs(self, x: Value) -> Value:
        return self.builder.call_elementwise("llvm.fabs", x)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.builder.call_elementwise("llvm.fmuladd", a, b, c)

    def difference_of_products(self, a: Value, b: Value, c: Value, d: Value) -> Value:
        # Kahan's difference of products: the second fma recovers the rounding error of c·d.
        product = c * d
        difference = self.builder.call_elementwise("llvm.fma", a, b, -product)
        return difference - self.builder.call_elementwise("llvm.fma", c, d, -product)

    def select_fast_path(
        self, needs_general: Value, fast: ClassExpression, general: ClassExpression
    ) -> Value:
        fast_result = fast()
        return self.builder.if_else(
            ~needs_general.reduce_any(),
            lambda: fast_result,
            lambda: self.where(needs_general, general(), fast_result),
        )

    def multiply_flush_to_zero(self, x: Value, factor: Value) -> Value:
        # Flush x to 0 if the product would be subnormal. Subnormals are many times slower, both
        # here and in the matrix multiplications that consume the result.
        threshold = self.tiny / self.clamp_max(self.clamp_min(self.abs(factor), 2.0**-23), 1.0)
        underflows = self.abs(x) < self.where(threshold > self.tiny, threshold, 0.0)
        return self.where(underflows, 0.0, x) * factor

    def bitcast_to_int(self, x: Value) -> Value:
        return x.bitcast(I64 if self.is_float64 else I32)

    def bitcast_to_float(self, bits: Value) -> Value:
        return bits.bitcast(self.builder.compute_dtype)

    def convert_small_integer(self, n: Value) -> Value:
        # Converting from int32 is one instruction on every target; int64 needs AVX-512 for that.
        return self.to_compute_dtype(n.to_dtype(I32))

    def is_ordered_unequal(self, a: Value, b: Value) -> Value:
        return a.compare("!=", b)
