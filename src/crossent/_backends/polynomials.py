"""exp and log from arithmetic and bit operations alone, for the kernels of every device."""

from abc import abstractmethod
from math import inf, log, sqrt

import numpy as np

from crossent._formulas.context import ElementwiseOps, Value
from crossent._formulas.series import get_atanh_series, get_expm1_series

# ln 2 as a sum of two parts. The high part has few bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058e-4
# The maximum of |f/(2 + f)| for √½ ≤ 1 + f ≤ √2.
_MAX_REDUCED_ARGUMENT = 3 - 2 * sqrt(2)


class PolynomialOps(ElementwiseOps):
    # Whether a fused multiply-add, which rounds only once, is guaranteed.
    has_fma = False

    @property
    def _fraction_bits(self) -> int:
        return 52 if self.is_float64 else 23

    @abstractmethod
    def bitcast_to_int(self, x: Value) -> Value:
        """Reinterpret a float of the compute dtype as a signed integer of the same size."""

    @abstractmethod
    def bitcast_to_float(self, bits: Value) -> Value:
        """The inverse of `bitcast_to_int`."""

    def convert_small_integer(self, n: Value) -> Value:
        """Convert an integer that fits in int32 to the compute dtype."""
        return self.to_compute_dtype(n)

    def is_ordered_unequal(self, a: Value, b: Value) -> Value:
        """Return a ≠ b, except that the result is false if either is NaN."""
        return (a < b) | (a > b)

    def _reduce_exp_argument(self, x: Value) -> tuple[Value, Value]:
        """Return 2ⁿ and r with x = n·ln 2 + r, |r| ≤ ½ ln 2. Below the normal range 2ⁿ is 0."""
        bias = 1023 if self.is_float64 else 127
        x = self.clamp_min(x, -bias * log(2))
        # Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
        rounding_offset = 1.5 * 2.0**self._fraction_bits + bias
        offset_n = self.fma(x, 1 / log(2), rounding_offset)
        n, r = offset_n - rounding_offset, x
        for ln2_part in [log(2)] if self.has_fma else [_LN2_HIGH, _LN2_LOW]:
            r = self.fma(n, -ln2_part, r)
        return self.bitcast_to_float(self.bitcast_to_int(offset_n) << self._fraction_bits), r

    def exp(self, x: Value) -> Value:
        power, r = self._reduce_exp_argument(x)
        return power * self.evaluate_polynomial(
            r, [1.0, *get_expm1_series(self.is_float64, relative=False)]
        )

    def expm1(self, x: Value) -> Value:
        power, r = self._reduce_exp_argument(x)
        coefficients = get_expm1_series(self.is_float64, relative=True)
        return self.fma(power * r, self.evaluate_polynomial(r, coefficients), power - 1)

    def _encode_constant(self, constant: float) -> int:
        """Return the bits of `constant` in the compute dtype."""
        item_size = 8 if self.is_float64 else 4
        return int(np.array(constant, f"f{item_size}").view(f"i{item_size}"))

    def _extract_exponent(self, x: Value) -> tuple[Value, Value]:
        """Return n with √½ ≤ x/2ⁿ < √2, as a float and as an integer in the exponent field."""
        offset_bits = self.bitcast_to_int(x) - self._encode_constant(sqrt(0.5))
        exponent_bits = offset_bits & -(1 << self._fraction_bits)
        return self.convert_small_integer(exponent_bits >> self._fraction_bits), exponent_bits

    def _evaluate_log1p_series(self, f: Value, limit: float, addend: Value = None) -> Value:
        """Return ln(1 + f) + addend as 2·atanh(s) + addend, for s = f/(2 + f) and |s| ≤ limit."""
        s = f / (2 + f)
        series = self.evaluate_polynomial(s * s, [2.0, *get_atanh_series(self.is_float64, limit)])
        return s * series if addend is None else self.fma(s, series, addend)

    def log_of_normal(self, x: Value) -> Value:
        n, exponent_bits = self._extract_exponent(x)
        # Multiply by 2⁻ⁿ instead of subtracting from the exponent field, so that NaN propagates.
        scale = self.bitcast_to_float(self._encode_constant(1.0) - exponent_bits)
        f = self.fma(x, scale, -1.0)
        return self._evaluate_log1p_series(f, _MAX_REDUCED_ARGUMENT, n * log(2))

    def log(self, x: Value) -> Value:
        is_subnormal = x < self.tiny
        normalized = self.where(is_subnormal, x * 2.0**64, x)
        n, exponent_bits = self._extract_exponent(normalized)
        f = self.bitcast_to_float(self.bitcast_to_int(normalized) - exponent_bits) - 1
        n = self.where(is_subnormal, n - 64, n)
        result = self._evaluate_log1p_series(f, _MAX_REDUCED_ARGUMENT, n * log(2))
        return self.where(x == 0, -inf, self.where(x < inf, result, x))

    def log1p(self, x: Value) -> Value:
        one_plus_x = 1 + x
        n, exponent_bits = self._extract_exponent(one_plus_x)
        mantissa = self.bitcast_to_float(self.bitcast_to_int(one_plus_x) - exponent_bits)
        # If n is 0, use x itself, which has the digits that 1 + x lost. That also propagates NaN.
        f = self.where(self.is_ordered_unequal(one_plus_x, mantissa), mantissa - 1, x)
        return self._evaluate_log1p_series(f, _MAX_REDUCED_ARGUMENT, n * log(2))

    def log1p_near_zero(self, x: Value) -> Value:
        return self._evaluate_log1p_series(x, 1 / 3)
