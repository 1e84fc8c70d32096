"""Device functions and table layouts that the linear kernels share."""

from math import e, log2

import triton
import triton.language as tl

from crossent._backends.triton.source import generate_function
from crossent._formulas.context import ElementwiseOps, Value
from crossent._formulas.numerics import compute_sigmoid_pair

LOG2_E = tl.constexpr(log2(e))
LOWEST = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)

# Arguments whose divisibility or alignment varies from call to call and gains nothing. A kernel is
# compiled once for all their values.
GENERIC_ARGUMENTS = (
    "counted_row_count",
    "first_row",
    "capacity",
    "row_count",
    "first_class",
    "class_count",
    "total_class_count",
    "tile_count",
    "max_row_tiles",
    "program_count",
)

# Rows of the statistics of a tile of classes, and of their merge. A centered logit is the capped
# logit less the capped maximum, and exp_centered is exp(centered logit / temperature).
# The largest logit before the cap, and the sum of exp_centered without one maximum's term.
MAX_LOGIT, SUM_EXP_EXCLUDING_MAX = tl.constexpr(0), tl.constexpr(1)
# The first class with the largest logit, and the sum of exp_centered * ln(exp_centered).
PREDICTION, SUM_EXP_LOG = tl.constexpr(2), tl.constexpr(3)
# Over all classes, the means of class_weight * centered logit and of class_weight.
MEAN_WEIGHTED_LOGIT, MEAN_WEIGHT = tl.constexpr(4), tl.constexpr(5)
# The row table has two more: the label's logit and the shift of E, both before the cap.
LABEL_LOGIT, SHIFT = tl.constexpr(6), tl.constexpr(7)

# Rows of the gradient's coefficients: v, then α, β and γ, then the two exact entries.
ROW_SCALE, ALPHA, BETA, GAMMA = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
LABEL_ENTRY, PREDICTION_ENTRY = tl.constexpr(4), tl.constexpr(5)
COEFFICIENT_COUNT = 6


@generate_function
def log1p(ops: ElementwiseOps, x: Value) -> Value:
    return ops.log1p(x)


@generate_function
def compute_softcap_by_difference(ops: ElementwiseOps, z: Value, softcap: Value) -> Value:
    """The capped logit, with an absolute error of a few ulp of `softcap`, and its derivative."""
    sigmoid, complement = compute_sigmoid_pair(ops, z * (2 / softcap))
    return softcap * (sigmoid - complement), 4 * sigmoid * complement


@generate_function
def compute_softcap_by_product(ops: ElementwiseOps, z: Value, softcap: Value) -> Value:
    """The same with a small relative error, in twice the instructions."""
    x = z * (2 / softcap)
    sigmoid, complement = compute_sigmoid_pair(ops, x)
    factor = ops.where(z < 0, complement, -sigmoid)
    return softcap * (factor * ops.expm1(-ops.abs(x))), 4 * sigmoid * complement


@triton.jit
def apply_softcap(z: tl.tensor, softcap: tl.tensor, CAP: tl.constexpr) -> tl.tuple:
    """Return the capped logit and its derivative. A masked logit stays -inf."""
    if CAP == "none":
        return z, 1.0
    else:
        if CAP == "difference":
            capped, softcap_derivative = compute_softcap_by_difference(z, softcap)
        else:
            capped, softcap_derivative = compute_softcap_by_product(z, softcap)
        return tl.where(z == float("-inf"), z, capped), softcap_derivative


@triton.jit
def combine_gradient(
    exponential: tl.tensor,
    log_exponential: tl.tensor,
    class_weight: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    gamma: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """E·(α + β·ln E) − γ·class_weight, where `FORM` says which of β and γ is not 0."""
    if FORM == "entropy":
        return exponential * (alpha + beta * tl.maximum(log_exponential, -100.0))
    else:
        return exponential * alpha - gamma * class_weight


@triton.jit
def count_chunk_rows(
    counted_row_count: tl.tensor, first_row: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(counted_row_count) - first_row, 0), capacity)
