"""The table of operands: the named arrays and numbers that a call passes to a backend.

Programs saved with torch.export store the names, so an existing name must not change.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple


class OperandKind(Enum):
    # Broadcasts to the call's shape.
    PER_ELEMENT = auto()
    # Broadcasts to the unreduced loss's shape, which lacks the class axis. It may be 0-d.
    PER_ROW = auto()
    # A vector along the class axis.
    PER_CLASS = auto()
    # A Python number, which a tracer may replace with a 0-d array.
    SCALAR = auto()
    # A factor of a linear loss's matrix product. No formula reads it.
    MATRIX = auto()


class Operand(NamedTuple):
    name: str
    kind: OperandKind
    # Whether a caller can differentiate with respect to it. A formula's `inputs` have analytic
    # gradients, and the other differentiable operands use the framework's autodiff.
    is_differentiable: bool = False
    # A scalar takes the dtype of the value it is combined with, unless this is true.
    keeps_precision: bool = False
    # Whether a caller may pass a Python float in place of the array.
    accepts_float: bool = False
    # A caller's weight. Only its ratios enter a mean, so it may be rescaled to stay in range.
    is_weight: bool = False
    # Whether it multiplies each row's weight in the mean's divisor.
    scales_row_weight: bool = False
    # One of two factors whose product may be out of range, so a compiler must not merge them.
    is_range_factor: bool = False
    # Whether the linear losses split it into chunks of rows.
    is_chunked: bool = False
    # Whether an elementwise formula reads it as 0 in ignored rows under autodiff.
    is_masked_for_autodiff: bool = False


_ELEMENT, _ROW, _CLASS, _SCALAR, _MATRIX = OperandKind

# Descriptive aliases of stored names.
LOG_BASE_SCALE = "unit"
MAX_NEGATIVE_LOG_PROB = "most_surprise"
MIN_DENOMINATOR = "least_variance"
SKIP_VALUE_CHECKS = "lenient"

# A sharded call's reductions: one shard's partial results, and each stage's totals over all shards.
PARTIAL_NAMES = tuple(f"part_{index}" for index in range(3))
TOTAL_NAMES = tuple(tuple(f"total_{stage}_{index}" for index in range(3)) for stage in range(6))

_TABLE = (
    # Predictions and targets.
    Operand("logits", _ELEMENT, is_differentiable=True, is_masked_for_autodiff=True),
    Operand("target_logits", _ELEMENT, is_differentiable=True),
    Operand("p", _ELEMENT, is_differentiable=True),
    Operand("q", _ELEMENT, is_differentiable=True),
    Operand("hidden", _MATRIX, is_differentiable=True, is_chunked=True),
    Operand("weight", _MATRIX, is_differentiable=True),
    Operand("bias", _CLASS, is_differentiable=True),
    Operand("labels", _ROW, is_chunked=True),
    Operand(
        "target", _ELEMENT, is_differentiable=True, is_chunked=True, is_masked_for_autodiff=True
    ),
    Operand("rho", _ROW, is_differentiable=True, accepts_float=True),
    # Weights.
    Operand("class_weight", _CLASS, is_differentiable=True, is_weight=True),
    Operand(
        "sample_weight",
        _ROW,
        is_differentiable=True,
        is_weight=True,
        scales_row_weight=True,
        is_chunked=True,
    ),
    Operand(
        "pos_weight",
        _ELEMENT,
        is_differentiable=True,
        accepts_float=True,
        is_masked_for_autodiff=True,
    ),
    Operand("divisor", _ROW, is_differentiable=True, accepts_float=True),
    # Options.
    Operand("ignore_index", _SCALAR),
    Operand("label_smoothing", _SCALAR),
    Operand("softcap", _SCALAR),
    Operand("temperature", _SCALAR),
    Operand("z_loss", _SCALAR),
    Operand("max_scratch_bytes", _SCALAR, keeps_precision=True),
    Operand(LOG_BASE_SCALE, _SCALAR, keeps_precision=True),
    # Options of the drop-ins. "empty_mean" is the mean of a batch whose total weight is 0.
    Operand("clip", _SCALAR, keeps_precision=True),
    Operand("empty_mean", _SCALAR, keeps_precision=True),
    Operand("sum_tolerance", _SCALAR, keeps_precision=True),
    Operand(MAX_NEGATIVE_LOG_PROB, _SCALAR, keeps_precision=True),
    Operand(MIN_DENOMINATOR, _SCALAR, keeps_precision=True),
    # Factors that keep extreme options and weighted sums in range.
    Operand("softcap_scale", _SCALAR, is_range_factor=True),
    Operand("temperature_scale", _SCALAR, is_range_factor=True),
    Operand("class_weight_scale", _ROW),
    Operand("weight_scale", _ROW, scales_row_weight=True),
    Operand("headroom", _SCALAR, scales_row_weight=True, is_range_factor=True),
    # Computed on the host in float64, because JAX rounds Python numbers to float32.
    Operand("inverse_temperature_high", _SCALAR),
    Operand("inverse_temperature_low", _SCALAR),
    Operand("one_less_rho", _SCALAR, keeps_precision=True),
    # Sharded calls.
    Operand("all_classes", _SCALAR, keeps_precision=True),
    Operand("first_class", _SCALAR, keeps_precision=True),
    Operand("group", _SCALAR, keeps_precision=True),
    Operand("largest_shard", _SCALAR, keeps_precision=True),
    *(Operand(name, _ROW) for names in (PARTIAL_NAMES, *TOTAL_NAMES) for name in names),
    # The backward pass: the gradients of the outputs, and what the forward pass saved.
    Operand("grad_output", _ROW),
    Operand("grad_loss", _ROW),
    Operand("grad_entropy", _ROW),
    Operand("saved", _ROW),
    Operand("total_weight", _ROW),
    # Outputs. The derivatives, which `is_derivative` recognizes, have the call's shape.
    Operand("loss", _ROW),
    Operand("row_weight", _ROW),
    Operand("counted", _ROW),
    Operand("entropy", _ROW),
    Operand("prediction", _ROW),
)
OPERANDS = {operand.name: operand for operand in _TABLE}

# A flag has no value to read: formulas only test `name in context`. A call stores it among its
# operands, as 1, because the schema of the saved PyTorch operators has no argument for flags.
FLAGS = frozenset(
    {"normalize", "predict", "subtract_capped_logits", "unweighted_mean", SKIP_VALUE_CHECKS}
)


def _select_names(predicate: Callable[[Operand], bool]) -> tuple[str, ...]:
    return tuple(operand.name for operand in _TABLE if predicate(operand))


# Views of the table, computed once because every call tests them.
PER_ROW_NAMES = frozenset(_select_names(lambda x: x.kind is _ROW))
PER_CLASS_NAMES = frozenset(_select_names(lambda x: x.kind is _CLASS))
WEAK_SCALAR_NAMES = frozenset(_select_names(lambda x: x.kind is _SCALAR and not x.keeps_precision))
FLOAT_ARGUMENT_NAMES = WEAK_SCALAR_NAMES | frozenset(_select_names(lambda x: x.accepts_float))
AUTODIFF_MASKED_NAMES = frozenset(_select_names(lambda x: x.is_masked_for_autodiff))
WEIGHT_NAMES = _select_names(lambda x: x.is_weight)
ROW_WEIGHT_FACTOR_NAMES = _select_names(lambda x: x.scales_row_weight)
RANGE_FACTOR_NAMES = _select_names(lambda x: x.is_range_factor)
CHUNKED_NAMES = _select_names(lambda x: x.is_chunked)
