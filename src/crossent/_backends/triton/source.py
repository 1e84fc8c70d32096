"""Printing graph nodes as lines of Triton source, and loading that source."""

import hashlib
import linecache
import logging
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from inspect import signature
from math import isfinite
from typing import Any

import numpy as np

from crossent._backends.triton.graph import Graph, Level, Node, walk_inputs
from crossent._formulas.context import Value

_IMPORTS = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n\n"
)
_LOGGER = logging.getLogger("crossent.triton")


def format_constant(value: float, dtype: str) -> str:
    if "float" not in dtype:
        return str(value) if abs(value) < 2**31 else f"tl.full([], {value}, tl.int64)"
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    value = rounded if dtype == "float32" else float(value)
    literal = repr(value) if isfinite(value) else f'float("{value}")'
    # Triton reads a literal as float32, unless that would be subnormal.
    is_literal = dtype == "float32" and not 0 < abs(value) < 2.0**-126
    return literal if is_literal else f"tl.full([], {literal}, tl.{dtype})"


class SourceWriter:
    """Assigns each node to a variable once. A subclass formats the nodes that access memory."""

    def __init__(self, shapes: dict[Level, str]) -> None:
        self.shapes = {Level.UNIFORM: "[]"} | shapes
        self.lines: list[str] = []
        self.names: ChainMap[int, str] = ChainMap()
        self._depth = 1
        self._variable_count = 0

    def write_line(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def create_name(self, stem: str) -> str:
        self._variable_count += 1
        return f"{stem}{self._variable_count}"

    def assign_variable(self, stem: str, expression: str) -> str:
        name = self.create_name(stem)
        self.write_line(f"{name} = {expression}")
        return name

    @contextmanager
    def open_scope(self, names: dict[int, str]) -> Iterator[None]:
        """Record the variables of new nodes in `names`, which is not visible afterwards."""
        self.names = self.names.new_child(names)
        yield
        self.names = self.names.parents

    @contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        self.write_line(header + ":")
        self._depth += 1
        with self.open_scope({}):
            yield
        self._depth -= 1

    def hoist_inputs(self, roots: Iterable[Node], max_level: Level) -> None:
        """Emit the inputs of `roots` that do not vary beyond `max_level`."""
        for node in walk_inputs(roots, self.names):
            if node.level > max_level:
                continue
            if node.op == "constant":
                self.names[node.index] = format_constant(node.attribute, node.dtype)
            else:
                inputs = [self.names[x.index] for x in node.inputs]
                self.names[node.index] = self.assign_variable("v", self.format_node(node, *inputs))

    def emit_nodes(self, nodes: Sequence[Node]) -> list[str]:
        """Return the nodes' variables, after emitting whatever is missing."""
        self.hoist_inputs(nodes, Level.CLASS)
        return [self.names[node.index] for node in nodes]

    def format_broadcast(self, node: Node, level: Level) -> str:
        name = self.names[node.index]
        if node.level == Level.UNIFORM:
            return f"tl.full({self.shapes[level]}, {name}, tl.{node.dtype})"
        return name if node.level == level else f"tl.broadcast_to({name}, {self.shapes[level]})"

    def format_node(self, node: Node, *inputs: str) -> str:
        if all(x.op == "constant" for x in node.inputs):
            # Triton would evaluate literals with Python's arithmetic.
            inputs = tuple(self.format_broadcast(x, Level.UNIFORM) for x in node.inputs)
        match node.op, node.attribute:
            case "binary", operator if node.dtype == "int1" and node.level == Level.UNIFORM:
                # The interpreter would broadcast a bare scalar comparison as its operands' type.
                return f"tl.where({inputs[0]} {operator} {inputs[1]}, True, False)"
            case "binary", operator:
                return f"{inputs[0]} {operator} {inputs[1]}"
            case "not", _:
                return f"~{inputs[0]}"
            case "where", _:
                values = inputs[1:]
                if node.dtype == "int64":
                    values = tuple(f"tl.cast({x}, tl.int64)" for x in values)
                return f"tl.where({inputs[0]}, {', '.join(values)})"
            case "to_dtype", _:
                return f"{inputs[0]}.to(tl.{node.dtype})"
            case "bitcast", _:
                return f"{inputs[0]}.to(tl.{node.dtype}, bitcast=True)"
            case "fast_divide", _:
                operands = ", ".join(self.format_broadcast(x, node.level) for x in node.inputs)
                return f"libdevice.fast_dividef({operands})"
            case "call", "fma":
                operands = ", ".join(self.format_broadcast(x, node.level) for x in node.inputs)
                return f"tl.fma({operands})"
            case "call", "maximum" | "minimum":
                return f"tl.{node.attribute}({', '.join(inputs)}, tl.PropagateNan.ALL)"
            case "call", function:
                return f"tl.{function}({inputs[0]})"
        raise ValueError(f"No Triton expression is defined for op={node.op!r}.")

    def build_source(self, name: str, parameters: Iterable[str], options: str = "") -> str:
        header = [f"@triton.jit{options}", f"def {name}(", *(f"    {x}," for x in parameters), "):"]
        return _IMPORTS + "\n".join([*header, *self.lines, ""])


@cache
def load_source(name: str, source: str) -> Any:
    """Execute `source` and return its function `name`."""
    filename = f"crossent_{name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    _LOGGER.debug("# %s\n%s", filename, source)
    # Triton reads a function's source with `inspect`, which looks in this cache.
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def generate_function(function: Callable[..., Value], *, is_float64: bool = False) -> Any:
    """Turn `function(ops, x, *scalars)` into a Triton function of `x` and the scalars."""
    graph, parameters = Graph(is_float64), list(signature(function).parameters)[1:]
    writer = SourceWriter({Level.ROW: f"{parameters[0]}.shape"})
    arguments: list[Node] = []
    for name in parameters:
        level = Level.UNIFORM if arguments else Level.ROW
        node = graph.add_node("argument", attribute=name, dtype=graph.compute_dtype, level=level)
        writer.names[node.index] = name
        arguments.append(node)
    results = function(graph, *arguments)
    names = writer.emit_nodes(results if isinstance(results, tuple) else [results])
    writer.write_line(f"return {', '.join(names)}")
    return load_source(function.__name__, writer.build_source(function.__name__, parameters))
