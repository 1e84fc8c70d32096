"""A validated request for one loss, which the public functions pass to a framework's adapter."""

from math import inf
from typing import Any, Self

from crossent._formulas import FORMULAS
from crossent._formulas.operands import WEIGHT_NAMES
from crossent._formulas.weighting import reduce_mean

# A NumPy array, a PyTorch tensor or a JAX array; as an argument, also a list or a pandas object.
type Array = Any


class _FloatOps:
    def where(self, condition: bool, if_true: float, if_false: float) -> float:
        return if_true if condition else if_false


_FLOAT_OPS = _FloatOps()
# Outside this range of a mean's divisor, weighted losses or gradients may underflow or overflow.
_MIN_DIVISOR, _MAX_DIVISOR = 2.0**-26, 2.0**60


class MeanRangeError(ArithmeticError):
    """The sums of a mean are out of range. The caller evaluates it again with rescaled weights."""


class LossCall:
    """A formula's name, its operands and its reduction.

    Attributes:
        adapter: The module that evaluates the call for its framework, or None inside a backend.
        formula: A key of `FORMULAS`.
        operands: The operands and flags that are present, by their names in `OPERANDS` and `FLAGS`.
            Each is an array of one framework, a `float` or an `int`.
        shape: The shape that the per-element operands broadcast to.
        axis: The class axis, or None for an elementwise loss.
        reduction: "mean", "sum" or "none".
        can_retry: Whether `compute_mean` may raise `MeanRangeError`.
    """

    __slots__ = ("adapter", "axis", "can_retry", "formula", "operands", "reduction", "shape")

    def __init__(
        self,
        adapter: Any,
        formula: str,
        operands: dict[str, Any],
        shape: tuple[int, ...],
        axis: int | None,
        reduction: str,
        can_retry: bool = False,
    ) -> None:
        self.adapter = adapter
        self.formula = formula
        self.operands = operands
        self.shape = shape
        self.axis = axis
        self.reduction = reduction
        self.can_retry = can_retry

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The unreduced loss's shape."""
        shape, axis = self.shape, self.axis
        return shape if axis is None else shape[:axis] + shape[axis + 1 :]

    @property
    def is_sharded(self) -> bool:
        """Whether the classes are divided among the ranks of a process group."""
        return "first_class" in self.operands

    @property
    def divides_by_weight(self) -> bool:
        return self.reduction == "mean" and "divisor" not in self.operands

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the operands with analytic gradients, the prediction first."""
        return FORMULAS[self.formula].inputs

    @property
    def is_float64(self) -> bool:
        """Whether the loss is float64. Otherwise it is float32, also for half-precision inputs."""
        for name in self.inputs:  # noqa: SIM110 - a generator would slow a small call by 10 %
            if self.operands[name].dtype.itemsize == 8:
                return True
        return False

    def compute_mean(self, total_loss: float, total_weight: float) -> float:
        """Return the mean, given the sums that a CPU kernel returns."""
        operands = self.operands
        divisor = float(operands.get("divisor", total_weight))
        if _MIN_DIVISOR < divisor < _MAX_DIVISOR and total_loss < inf:
            return total_loss / divisor
        if self.can_retry and (total_loss == inf or not operands.keys().isdisjoint(WEIGHT_NAMES)):
            raise MeanRangeError
        empty_mean = operands.get("empty_mean", 0.0)
        return float(reduce_mean(_FLOAT_OPS, float, total_loss, divisor, empty_mean))

    def with_operands(self, operands: dict[str, Any]) -> Self:
        fields = self.shape, self.axis, self.reduction, self.can_retry
        return type(self)(self.adapter, self.formula, operands, *fields)


class LinearCall(LossCall):
    """A call whose logits are hidden·weightᵀ + bias, and are never materialized in full.

    `shape` is the logits' shape, with the classes last.
    """

    __slots__ = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("hidden", "weight", "bias") if "bias" in self.operands else ("hidden", "weight")

    @property
    def extras(self) -> tuple[str, ...]:
        """The per-row outputs after the loss. If there are any, the adapter returns a tuple."""
        if self.formula == "token_statistics":
            return "entropy", "prediction"
        return ("prediction",) if "predict" in self.operands else ()

    def build_logits_call(
        self, logits: Array, overrides: dict[str, Array], formula: str = ""
    ) -> LossCall:
        """Build the unreduced call on a chunk's logits. `overrides` has its other operands."""
        excluded = (*self.inputs, "divisor", "predict")
        inherited = {name: x for name, x in self.operands.items() if name not in excluded}
        operands, shape = {"logits": logits} | inherited | overrides, tuple(logits.shape)
        formula = formula or self.formula
        return LossCall(self.adapter, formula, operands, shape, len(shape) - 1, "none")
