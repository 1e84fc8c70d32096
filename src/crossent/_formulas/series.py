"""Polynomial coefficients from Chebyshev economization, which needs fewer terms than Taylor's.

Each term count is the smallest whose error is within a few ulps.
"""

from collections.abc import Callable
from functools import cache
from math import factorial, log

from numpy.polynomial import Chebyshev, Polynomial

# Later terms are below float64's rounding error on all the intervals used.
_TAYLOR_TERM_COUNT = 26


def _economize_series(
    get_coefficient: Callable[[int], float], low: float, high: float, term_count: int
) -> list[float]:
    """Drop the highest Chebyshev components on [low, high], which spreads the error evenly."""
    taylor = Polynomial([get_coefficient(n) for n in range(_TAYLOR_TERM_COUNT)])
    truncated = taylor.convert(kind=Chebyshev, domain=[low, high]).truncate(term_count)
    return [float(x) for x in truncated.convert(kind=Polynomial).coef]


@cache
def get_expm1_series(is_float64: bool, *, relative: bool) -> list[float]:
    """(eˣ − 1)/x for |x| ≤ ½ ln 2. Without `relative`, it is accurate enough only for eˣ."""
    term_count = (10 if is_float64 else 5) + relative
    return _economize_series(lambda n: 1 / factorial(n + 1), -log(2) / 2, log(2) / 2, term_count)


@cache
def get_exp_remainder_series(is_float64: bool, limit: float) -> list[float]:
    """(eˣ − 1 − x)/x² for |x| ≤ limit ≤ 2."""
    return _economize_series(lambda n: 1 / factorial(n + 2), -limit, limit, 16 if is_float64 else 9)


@cache
def get_atanh_series(is_float64: bool, limit: float) -> list[float]:
    """2·(atanh s − s)/s³ as a polynomial in s², for |s| ≤ limit ≤ ⅓."""
    float32_count, float64_count = (3, 6) if limit < 0.18 else (4, 9)
    term_count = float64_count if is_float64 else float32_count
    return _economize_series(lambda n: 2 / (2 * n + 3), 0.0, limit * limit, term_count)
