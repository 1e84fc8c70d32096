"""The interface that formulas are written against and that each backend implements.

A formula operates on a batch of rows. A `Value` holds one number per row and supports Python's
operators. A `ClassExpression` is a function without arguments that returns one number per class.
The backend evaluates it inside its loop over the classes, so only a reduction (`sum`, `max`,
`gather_at_label`, `reduce_online`), `check_once` or the store of a derivative may call it.
An elementwise loss has no class axis: each element is a row.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

# A backend's own type (an LLVM vector, a graph node, an array), or a Python number.
type Value = Any
type ClassExpression = Callable[[], Value]
# Several class expressions that one pass evaluates together.
type ClassExpressions = Callable[[], Sequence[Value]]
type Reducer = Callable[[Value], Value]

# How far rounding may move a probability of each dtype out of [0, 1].
_TOLERANCES = {"float64": 2.0**-50, "float32": 2.0**-21, "float16": 2.0**-10, "bfloat16": 2.0**-7}
FLOAT_DTYPE_NAMES = frozenset(_TOLERANCES)


class ElementwiseOps(ABC):
    """Elementwise functions in the compute dtype, which is float32 or float64."""

    is_float64: bool

    @property
    def tiny(self) -> float:
        """The smallest positive normal number."""
        return 2.0**-1022 if self.is_float64 else 2.0**-126

    @property
    def max_finite(self) -> float:
        return (2 - 2.0**-52) * 2.0**1023 if self.is_float64 else (2 - 2.0**-23) * 2.0**127

    @abstractmethod
    def where(self, condition: Value, if_true: Value, if_false: Value, /) -> Value: ...

    @abstractmethod
    def to_compute_dtype(self, x: Value) -> Value: ...

    @abstractmethod
    def exp(self, x: Value) -> Value:
        """eˣ for x ≤ 0. Subnormal results may be 0."""

    @abstractmethod
    def expm1(self, x: Value) -> Value:
        """eˣ − 1 for x ≤ 0."""

    @abstractmethod
    def log(self, x: Value) -> Value:
        """ln x for finite x ≥ 0."""

    @abstractmethod
    def log1p(self, x: Value) -> Value:
        """ln(1 + x) for finite x > −1."""

    def log_of_normal(self, x: Value) -> Value:
        """ln x for tiny ≤ x ≤ 1/tiny. A backend may implement it faster than `log`."""
        return self.log(x)

    def log1p_near_zero(self, x: Value) -> Value:
        """ln(1 + x) for −½ ≤ x ≤ 1. A backend may implement it faster than `log1p`."""
        return self.log1p(x)

    def difference_of_products(self, a: Value, b: Value, c: Value, d: Value) -> Value:
        """a·b − c·d without the products' rounding errors."""
        ab, cd = self._multiply_exactly(a, b), self._multiply_exactly(c, d)
        return (ab[0] - cd[0]) + (ab[1] - cd[1]) + (ab[2] - cd[2])

    def _multiply_exactly(self, a: Value, b: Value) -> tuple[Value, Value, Value]:
        """a·b as three addends, from halves of the factors whose products are exact (Dekker)."""
        # Multiplication by a power of two is exact, so contraction to an FMA changes nothing.
        shift = 2.0**27 if self.is_float64 else 2.0**12
        a_high, b_high = ((x * shift + x) - ((x * shift + x) - x) for x in (a, b))
        a_low, b_low = a - a_high, b - b_high
        return a_high * b_high, a_high * b_low + a_low * b_high, a_low * b_low

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """a·b + c, rounded once or twice, whichever is faster."""
        return a * b + c

    def select_fast_path(
        self, needs_general: Value, fast: Callable[[], Value], general: Callable[[], Value], /
    ) -> Value:
        """Return `general()`. A backend that can branch uses `fast()` unless `needs_general`."""
        return general()

    def multiply_flush_to_zero(self, x: Value, factor: Value) -> Value:
        """x·factor. If |x| < 1e-31 (float64: 1e-301), a subnormal product may be 0."""
        return x * factor

    # These use `where`, so they propagate a NaN in x and have a one-sided derivative at the kink.
    def abs(self, x: Value) -> Value:
        return self.where(x < 0, -x, x)

    def clamp_min(self, x: Value, bound: Value) -> Value:
        return self.where(x < bound, bound, x)

    def clamp_max(self, x: Value, bound: Value) -> Value:
        return self.where(x > bound, bound, x)

    def evaluate_polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        """Σ coefficients[n]·xⁿ by Horner's rule."""
        total: Value = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total


class OnlineReduction(NamedTuple):
    """A one-pass reduction: each vector lane updates its own state, and the states merge last.

    `update` and `merge` take the state and two reducers, the maximum and the sum, and return the
    new state.
    """

    initial_state: Sequence[float]
    # Its reducers reduce a class expression over the lane's next few classes.
    update: Callable[[Sequence[Value], Reducer, Reducer], Sequence[Value]]
    # Its reducers reduce over the lanes. A merged state can be merged again.
    merge: Callable[[Sequence[Value], Reducer, Reducer], Sequence[Value]]


class FormulaContext(ABC):
    """A batch of rows and the named operands of one call."""

    ops: ElementwiseOps
    class_count: Value
    # The rows that contribute exactly 0, or None if there are none. The others are "counted".
    is_ignored: Value | None = None
    # Whether a framework's autodiff may trace the formula's arithmetic, for higher derivatives.
    is_differentiated = False
    # The rows that a sample weight of 0 ignores. The others keep their derivative in that weight.
    can_ignore_zero_weight: Value = True
    # Whether a second pass over a row costs more than `reduce_online`, which avoids it.
    use_online_softmax = False

    @abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether the call has this operand or flag."""

    @abstractmethod
    def __getitem__(self, name: str) -> Value:
        """Load a scalar or per-row operand, in the compute dtype unless its own is wider."""

    def get(self, name: str, default: Value) -> Value:
        if name in self:
            return self[name]
        return default

    @abstractmethod
    def get_storage_dtype(self, name: str) -> str:
        """Return the name of the operand's dtype, or "float" or "int" for a Python number."""

    @abstractmethod
    def load_per_class(self, name: str) -> ClassExpression:
        """Load an operand that has a class axis, in the compute dtype."""

    @abstractmethod
    def cache_expression(self, expression: ClassExpression, /) -> ClassExpression:
        """Mark an expression as cheaper to store between passes than to recompute."""

    @abstractmethod
    def sum(self, expressions: ClassExpressions, /) -> Sequence[Value]:
        """Sum each expression over the classes, in one pass."""

    @abstractmethod
    def max(self, expressions: ClassExpressions, /) -> Sequence[Value]:
        """Return each expression's maximum over the classes. A backend may skip NaN."""

    def reduce_online(self, reduction: OnlineReduction, /) -> Sequence[Value]:
        """Return the final state. Only a backend that sets `use_online_softmax` implements it."""
        raise NotImplementedError

    @abstractmethod
    def gather_at_label(self, expression: ClassExpression, /) -> Value:
        """Evaluate the expression at each row's label. An out-of-range label gives 0."""

    @abstractmethod
    def get_label_mask(self) -> Value:
        """In a class expression: whether the class is the row's label."""

    @abstractmethod
    def get_class_index(self) -> Value:
        """In a class expression: the class's index, in the compute dtype."""

    @abstractmethod
    def flag_invalid(self, condition: Value, name: str, value: Value, message: str, /) -> None:
        """Flag the operand `name` as invalid in the counted rows where `condition` holds.

        `message` follows the operand's name and index in the error, with {} for `value`.
        """

    @abstractmethod
    def check_once(self, check: ClassExpression) -> None:
        """Run a per-class check that does not depend on the row."""

    def ignore_rows(self, condition: Value) -> None:
        """Ignore these rows in all later checks and in the results, whatever they contain."""
        self.is_ignored = condition if self.is_ignored is None else self.is_ignored | condition

    def mask_ignored(self, value: Value) -> Value:
        """Return `value`, or exactly 0 in ignored rows."""
        return value if self.is_ignored is None else self.ops.where(self.is_ignored, 0.0, value)

    def get_rounding_tolerance(self, name: str) -> float:
        return _TOLERANCES.get(self.get_storage_dtype(name), 0.0)


class FormulaResult(NamedTuple):
    loss: Value
    # Keyed by `get_gradient_name(operand)` or "hessian". Only requested ones are evaluated.
    derivatives: dict[str, ClassExpression]
    # The row's contribution to the mean's divisor.
    weight: Value = 1.0
    # Further per-row outputs by name. They are not weighted.
    extras: Mapping[str, Value] = MappingProxyType({})
    # For "loss" or a derivative that may overflow although its product with the row's weight does
    # not: a function from that weight to the product. For "loss" it is used only on overflow.
    weighted_outputs: Mapping[str, Callable[[Value], Value]] = MappingProxyType({})
    # A factor that is still to be applied to the loss and the derivatives, if any.
    factor: Value = None


def get_gradient_name(name: str) -> str:
    """Return the name of the output that holds the gradient with respect to an operand."""
    return "gradient of " + name


def is_derivative(name: str) -> bool:
    return name == "hessian" or name.startswith(get_gradient_name(""))


def format_dtype(dtype: object) -> str:
    """Return a NumPy, JAX or PyTorch dtype's name, such as "float32"."""
    return str(dtype).removeprefix("torch.")
