"""Typed expression graphs, which formulas build by running on `Node` values.

Equal expressions are one node. Type promotion follows NumPy: options are weakly typed, as Python
numbers are, so they combine in float64 and take the dtype of the operand that they meet.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import partialmethod
from math import e, log2
from typing import Any, NoReturn

import numpy as np

from crossent._backends.polynomials import PolynomialOps
from crossent._formulas.context import Value

_DTYPE_ORDER = "int1", "int32", "int64", "float32", "float64"
_COMPARISONS = frozenset({"<", "<=", ">", ">=", "==", "!="})


class Level(IntEnum):
    """What a value varies with. It is computed in the outermost loop that its level allows."""

    UNIFORM = 0
    ROW = 1
    LANE = 2
    CLASS = 3


class Node:
    """One operation. `attribute` is its non-node parameter, such as an operand's name."""

    def __init__(
        self,
        graph: "Graph",
        op: str,
        inputs: tuple["Node", ...],
        attribute: Any,
        dtype: str,
        level: Level,
        is_weak: bool,
    ) -> None:
        self.graph, self.op, self.inputs, self.attribute = graph, op, inputs, attribute
        self.dtype, self.level, self.is_weak = dtype, level, is_weak
        self.index = len(graph.nodes)
        # The number of passes over the classes that must precede this value.
        self.pass_count: int = max((x.pass_count for x in inputs), default=0) + (op == "reduction")

    def _apply_operator(self, op: str, other: Value) -> Any:
        return self.graph.apply_binary(op, self, other)

    def _apply_reflected(self, op: str, other: Value) -> Any:
        return self.graph.apply_binary(op, other, self)

    __add__ = __radd__ = partialmethod(_apply_operator, "+")
    __mul__ = __rmul__ = partialmethod(_apply_operator, "*")
    __and__ = __rand__ = partialmethod(_apply_operator, "&")
    __or__ = __ror__ = partialmethod(_apply_operator, "|")
    __sub__, __rsub__ = partialmethod(_apply_operator, "-"), partialmethod(_apply_reflected, "-")
    __truediv__, __rtruediv__ = (
        partialmethod(_apply_operator, "/"),
        partialmethod(_apply_reflected, "/"),
    )
    __lshift__, __rshift__ = (
        partialmethod(_apply_operator, "<<"),
        partialmethod(_apply_operator, ">>"),
    )
    __lt__, __le__ = partialmethod(_apply_operator, "<"), partialmethod(_apply_operator, "<=")
    __gt__, __ge__ = partialmethod(_apply_operator, ">"), partialmethod(_apply_operator, ">=")
    __eq__: Any = partialmethod(_apply_operator, "==")
    __ne__: Any = partialmethod(_apply_operator, "!=")

    def __neg__(self) -> Any:
        # Triton's negation is 0 - x, which loses the sign of zero and costs an instruction.
        return self * -1

    def __invert__(self) -> Any:
        return self.graph.add_node("not", self, dtype="int1")

    def __bool__(self) -> NoReturn:
        raise TypeError("A traced value has no truth value. Use `where`.")


def walk_inputs(roots: Iterable[Node], stop_indices: Iterable[int] = ()) -> Iterator[Node]:
    """Yield the roots and their transitive inputs, inputs first, stopping at `stop_indices`."""
    stop_indices, visited_nodes, stack = set(stop_indices), {}, list(roots)
    while stack:
        node = stack.pop()
        if node.index not in stop_indices and node.index not in visited_nodes:
            visited_nodes[node.index] = node
            stack.extend(node.inputs)
    return (visited_nodes[index] for index in sorted(visited_nodes))


def _is_one_plus_exponential(node: Node) -> bool:
    is_sum = node.op == "binary" and node.attribute == "+"
    return is_sum and [(x.op, x.attribute) for x in node.inputs] == [
        ("call", "exp2"),
        ("constant", 1),
    ]


class Graph(PolynomialOps):
    """The elementwise operations of the formulas, recorded instead of executed."""

    def __init__(self, is_float64: bool) -> None:
        self.is_float64 = is_float64
        self.compute_dtype = "float64" if is_float64 else "float32"
        self.nodes: dict[tuple[Any, ...], Node] = {}

    def add_node(
        self,
        op: str,
        *inputs: Node,
        dtype: str,
        attribute: Any = None,
        level: Level | None = None,
        is_weak: bool | None = None,
    ) -> Node:
        if level is None:
            level = max((x.level for x in inputs), default=Level.UNIFORM)
        if is_weak is None:
            is_weak = bool(inputs) and all(x.is_weak for x in inputs)
        # `repr` distinguishes -0.0 from 0.0 and makes NaN equal to itself.
        key = op, tuple(x.index for x in inputs), repr(attribute), dtype, level, is_weak
        if key not in self.nodes:
            self.nodes[key] = Node(self, op, inputs, attribute, dtype, level, is_weak)
        return self.nodes[key]

    def to_dtype(self, x: Value, dtype: str, *, is_weak: bool = False) -> Node:
        if not isinstance(x, Node):
            return self.add_node("constant", attribute=x, dtype=dtype, is_weak=is_weak)
        if x.dtype == dtype and x.is_weak == is_weak:
            return x
        return self.add_node("to_dtype", x, dtype=dtype, is_weak=is_weak)

    def promote(self, *operands: Value, is_float: bool = False, is_weak: bool = True) -> list[Node]:
        """Convert the operands to their common dtype."""
        nodes = [x for x in operands if isinstance(x, Node)]
        is_weak = is_weak and all(x.is_weak for x in nodes)
        dtypes = [x.dtype for x in nodes]
        has_float = any(isinstance(x, float) for x in operands) or any("float" in d for d in dtypes)
        if is_float or has_float or not nodes:
            dtypes = [x.dtype for x in nodes if not x.is_weak]
            dtypes.append("float64" if is_weak else self.compute_dtype)
        dtype = max(dtypes, key=_DTYPE_ORDER.index)
        return [self.to_dtype(x, dtype, is_weak=is_weak) for x in operands]

    def apply_binary(self, op: str, a: Value, b: Value) -> Value:
        if isinstance(b, bool) and op in ("&", "|"):
            return a if b == (op == "&") else b
        if op in ("*", "/") and not isinstance(b, Node) and b == 1 and "float" in a.dtype:
            return a
        a, b = self.promote(a, b, is_float=op == "/")
        if op == "/" and _is_one_plus_exponential(b):
            # A divisor in [1, 2] needs none of the range scaling that doubles a division's cost.
            return self.add_node("fast_divide", a, b, dtype=a.dtype)
        dtype = "int1" if op in _COMPARISONS else a.dtype
        return self.add_node("binary", a, b, attribute=op, dtype=dtype)

    def _call_function(self, function: str, *operands: Value) -> Node:
        inputs = self.promote(*operands)
        return self.add_node("call", *inputs, attribute=function, dtype=inputs[0].dtype)

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if not isinstance(condition, Node):
            return if_true if condition else if_false
        if_true, if_false = self.promote(if_true, if_false, is_weak=condition.is_weak)
        return self.add_node("where", condition, if_true, if_false, dtype=if_true.dtype)

    def to_compute_dtype(self, x: Value) -> Value:
        return self.to_dtype(x, self.compute_dtype)

    def abs(self, x: Value) -> Value:
        return self._call_function("abs", x) if isinstance(x, Node) else abs(x)

    def clamp_min(self, x: Value, bound: Value) -> Value:
        # The one-instruction form would also propagate a NaN in `bound`.
        if isinstance(x, Node) and isinstance(bound, float):
            return self._call_function("maximum", x, bound)
        return super().clamp_min(x, bound)

    def clamp_max(self, x: Value, bound: Value) -> Value:
        if isinstance(x, Node) and isinstance(bound, float):
            return self._call_function("minimum", x, bound)
        return super().clamp_max(x, bound)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self._call_function("fma", a, b, c)

    def exp(self, x: Value) -> Value:
        x = self.to_compute_dtype(x)
        if self.is_float64:
            return super().exp(x)
        # For results above 1e-20, rounding x·log2(e) adds a relative error under 3.3e-6.
        # A constant factor or a temperature is merged into log2(e), which saves a rounding.
        factor: Value = log2(e)
        if x.op == "binary" and x.attribute == "*":
            value, scale = x.inputs
            if scale.op == "constant" and abs(scale.attribute) <= 1:
                x, factor = value, scale.attribute * factor
            elif scale.op == "to_dtype" and scale.inputs[0].is_weak:
                limit = float(np.finfo(np.float32).max)
                x, factor = (
                    value,
                    self.clamp_min(self.clamp_max(scale.inputs[0] * factor, limit), -limit),
                )
        return self._call_function("exp2", x * factor)

    def bitcast_to_int(self, x: Value) -> Value:
        return self.add_node(
            "bitcast", self.to_compute_dtype(x), dtype="int64" if self.is_float64 else "int32"
        )

    def bitcast_to_float(self, bits: Value) -> Value:
        return self.add_node("bitcast", bits, dtype=self.compute_dtype)
