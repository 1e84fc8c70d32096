"""Scaling weights by factors that cancel, so that weighted losses and their sums stay in range.

The formulas multiply each row's loss and weight by the operands "weight_scale" and "headroom".
"class_weight_scale" is the factor that the operand "class_weight" already includes.
"""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from crossent._backends import array_api
from crossent._call import Array, LinearCall, LossCall
from crossent._formulas.context import FLOAT_DTYPE_NAMES
from crossent._formulas.operands import SKIP_VALUE_CHECKS, WEIGHT_NAMES

# A weight below 1 keeps a row's weighted loss finite if the mean is, even if the loss overflows.
_HEADROOM_FLOAT32, _HEADROOM_FLOAT64 = 2.0**-12, 2.0**-40
_UNBOUNDED_FORMULAS = "softmax_cross_entropy", "softmax_kl"


class ArrayLibrary(NamedTuple):
    """The library's own functions, because torch.compile warns about array-api-compat's caches."""

    namespace: Any
    astype: Callable[[Array, Any], Array]
    stop_gradient: Callable[[Array], Array]


def can_widen_weights(call: LossCall) -> bool:
    """Whether float64 arithmetic on each row's weights keeps a kernel's sums in range.

    A float64 "weight_scale" of 1 selects that arithmetic, with no array operation.
    """
    operands = call.operands
    # Without these options, a label's class weight is a factor of its whole row.
    has_row_factors = "labels" in operands and not operands.keys() & {"label_smoothing", "z_loss"}
    if "class_weight" in operands and (
        not has_row_factors or array_api.get_storage_dtype(operands["class_weight"]) == "float64"
    ):
        return False
    has_arrays = any(hasattr(operands.get(name), "dtype") for name in (*WEIGHT_NAMES, "divisor"))
    return has_arrays and type(call) is LossCall and not call.is_float64


def rescale_weights(call: LossCall, library: ArrayLibrary, *, reads_target: bool) -> dict[str, Any]:
    """Return the operands of an equivalent call. No value is read on the host.

    The weights of the counted rows set a mean's scale. Finding those rows for a soft target needs
    temporaries of the target's size, so without `reads_target` all weights set the scale.
    """
    operands = dict(call.operands)
    # `shard_call` checks the shape of class_weight later.
    class_shape = tuple(operands["class_weight"].shape) if "class_weight" in operands else (1,)
    if 0 in call.shape or 0 in class_shape or len(class_shape) != 1:
        return operands
    weights = {
        name: _widen_dtype(call, library, operands[name])
        for name in WEIGHT_NAMES
        if name in operands and array_api.get_storage_dtype(operands[name]) in FLOAT_DTYPE_NAMES
    }
    is_linear = isinstance(call, LinearCall)
    if call.reduction != "mean":
        if len(weights) == 2:
            operands |= _WeightScaler(call, library, weights).balance_weights()
        return operands
    divisor = operands.get("divisor")
    if weights and "unweighted_mean" not in operands:
        operands |= _WeightScaler(call, library, weights).normalize_weights(reads_target)
        if divisor is not None:
            return operands
    may_overflow = (
        call.formula in _UNBOUNDED_FORMULAS or "pos_weight" in operands or call.is_float64
    )
    # The linear loss chooses its own scale for float16 gradients, from the weights alone.
    if may_overflow and not is_linear:
        operands["headroom"] = _HEADROOM_FLOAT64 if call.is_float64 else _HEADROOM_FLOAT32
        if divisor is not None:
            operands["divisor"] = _scale_divisor(
                library, _widen_dtype(call, library, divisor), operands["headroom"]
            )
    return operands


def _widen_dtype(call: LossCall, library: ArrayLibrary, x: Array) -> Array:
    """Convert an array to the compute dtype, unless its own is wider."""
    dtype_name = "float64" if call.is_float64 else "float32"
    if array_api.get_storage_dtype(x) in ("float", "float64", dtype_name):
        return x
    return library.astype(x, getattr(library.namespace, dtype_name))


def _scale_divisor(library: ArrayLibrary, divisor: Array | float, scale: Array | float) -> Array:
    """A negative divisor keeps its value, for the error message."""
    if isinstance(divisor, float):
        return divisor * scale
    return library.namespace.where(divisor < 0, divisor, divisor * scale)


class _WeightScaler:
    """Its public methods return the operands that change."""

    def __init__(self, call: LossCall, library: ArrayLibrary, weights: dict[str, Array]) -> None:
        self.call, self.library, self.weights = call, library, weights
        self.namespace = library.namespace

    def balance_weights(self) -> dict[str, Array]:
        """Move the scale of tiny class weights to the sample weights, which apply last."""
        scale = self._compute_scale(self.weights["class_weight"]).clip(1.0)
        return self._scale_class_weights(scale) | self._scale_row_weights(1 / scale)

    def normalize_weights(self, reads_target: bool) -> dict[str, Array]:
        """Scale the largest weight of a mean, or its divisor, to about 1."""
        operands, call = {}, self.call
        row_weights = None
        if "labels" in call.operands:
            row_weights = self._gather_row_weights()
        elif reads_target and call.formula == "softmax_cross_entropy":
            row_weights = self._average_row_weights()
        divisor = self._convert_divisor() if "divisor" in call.operands else None
        if "class_weight" in self.weights:
            # With label smoothing, every row uses every class's weight.
            uses_all_classes = row_weights is None or "label_smoothing" in call.operands
            scale = self._compute_scale(
                self.weights["class_weight"] if uses_all_classes else row_weights
            )
            if divisor is not None:
                scale = self.namespace.minimum(scale, self._compute_scale(divisor))
                divisor = _scale_divisor(self.library, divisor, scale)
            operands = self._scale_class_weights(scale, may_overflow=not uses_all_classes)
            row_weights = None if row_weights is None else row_weights * scale

        has_sample_weight = "sample_weight" in self.weights
        if divisor is not None and isinstance(call, LinearCall) and not has_sample_weight:
            operands["divisor"] = divisor
        elif divisor is not None:
            scale = self._compute_scale(divisor)
            operands |= self._scale_row_weights(scale) | {
                "divisor": _scale_divisor(self.library, divisor, scale)
            }
        elif has_sample_weight:
            products = self.weights["sample_weight"]
            if row_weights is not None:
                products = products * row_weights.clip(max=1.0)
            operands |= self._scale_row_weights(self._compute_scale(products))
        return operands

    def _compute_scale(self, weights: Array) -> Array:
        """1/max(weights), as a normal number. Invalid weights give 1, and reach the checks."""
        namespace, tiny = self.namespace, float(self.namespace.finfo(weights.dtype).tiny)
        max_weight = namespace.where(weights < 0, inf, self.library.stop_gradient(weights)).max()
        is_valid = (max_weight > 0) & (max_weight < inf)
        return 1 / namespace.where(is_valid, max_weight.clip(tiny, 1 / tiny), 1)

    def _scale_class_weights(self, scale: Array, *, may_overflow: bool = False) -> dict[str, Array]:
        namespace, class_weight = self.namespace, self.weights["class_weight"]
        scaled = class_weight * scale
        if may_overflow:
            # The weight of a class that no row has would be rejected as infinite.
            dtype = namespace.float64 if self.call.is_float64 else namespace.float32
            clipped = scaled.clip(max=float(namespace.finfo(dtype).max))
            is_valid = (class_weight >= 0) & (class_weight < inf)
            scaled = namespace.where(
                is_valid | (SKIP_VALUE_CHECKS in self.call.operands), clipped, class_weight
            )
        return {"class_weight": scaled, "class_weight_scale": scale}

    def _scale_row_weights(self, scale: Array) -> dict[str, Array]:
        if not isinstance(self.call, LinearCall):
            return {"weight_scale": scale}
        sample_weight = self.weights["sample_weight"]
        scaled = sample_weight * scale
        # The weight of an ignored row may overflow. Any valid value can replace it.
        return {"sample_weight": self.namespace.where(scaled < inf, scaled, sample_weight)}

    def _gather_row_weights(self) -> Array:
        """Each row's class weight in that operand's dtype, and 0 in ignored rows."""
        operands, namespace = self.call.operands, self.namespace
        labels = operands["labels"]
        if array_api.get_storage_dtype(labels) not in ("int32", "int64"):
            labels = self.library.astype(labels, namespace.int32)
        reference = next(iter(self.weights.values()))
        if "class_weight" in self.weights:
            weights = self.library.stop_gradient(reference)[labels.clip(0, len(reference) - 1)]
        else:
            weights = namespace.ones_like(labels, dtype=reference.dtype)
        if "class_weight" in self.weights and "sample_weight" in operands:
            weights = weights * (operands["sample_weight"] != 0)
        if "ignore_index" in operands:
            weights = weights * (labels != operands["ignore_index"])
        return weights

    def _average_row_weights(self) -> Array:
        """Like `_gather_row_weights` for a soft target: each row's mean class weight."""
        operands, namespace = self.call.operands, self.namespace
        names = "target", "class_weight", SKIP_VALUE_CHECKS
        counting = {name: operands[name] for name in names if name in operands}
        if "sample_weight" in operands:
            counting["sample_weight"] = operands["sample_weight"] != 0
        reference = next(iter(self.weights.values()))
        zero = namespace.zeros_like(namespace.reshape(reference, (-1,))[0])
        counting["logits"] = namespace.broadcast_to(zero, self.call.shape)
        call = LossCall(None, "counted_rows", counting, self.call.shape, self.call.axis, "none")
        weights = self.library.stop_gradient(
            array_api.evaluate(call, is_differentiated=False).weight
        )
        return weights.clip(max=float(namespace.finfo(weights.dtype).max))

    def _convert_divisor(self) -> Array:
        divisor = _widen_dtype(self.call, self.library, self.call.operands["divisor"])
        if not isinstance(divisor, float):
            return divisor
        reference = next(iter(self.weights.values()))
        # Only float64 holds every Python float, but MPS does not support it.
        is_mps = getattr(reference, "is_mps", False)
        dtype = self.namespace.float32 if is_mps else self.namespace.float64
        return self.namespace.full((), divisor, dtype=dtype, device=reference.device)
