"""Printing the nodes of a traced formula that read kernel arguments and memory."""

from math import inf
from typing import NamedTuple

from crossent._backends.triton.graph import Level, Node
from crossent._backends.triton.source import SourceWriter, format_constant
from crossent._backends.triton.spec import (
    INVALID_FLAG_INDEX,
    TOTAL_WEIGHT_INDEX,
    Extent,
    KernelSpec,
)


class Columns(NamedTuple):
    """The variables that describe the classes of one tile."""

    # A tile's classes are origin + lane_start + offset. The origin is "" for 0.
    origin: str
    lane_start: str
    offset: str
    store_mask: str
    load_mask: str
    # Whether the masks are constant within each group.
    has_lane_masks: bool = False
    eviction_policy: str = ""


def format_range(size: int, axis: int) -> str:
    return f"tl.arange(0, {size})[{', '.join(':' if i == axis else 'None' for i in range(3))}]"


class AccessWriter(SourceWriter):
    """A subclass writes the loops, and points `row_indices`, `row_mask` and `columns` at a tile."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.tiling = spec, spec.tiling
        rows, lanes, group = self.tiling[:3]
        super().__init__(
            {
                Level.ROW: f"[{rows}, 1, 1]",
                Level.LANE: f"[{rows}, {lanes}, 1]",
                Level.CLASS: f"[{rows}, {lanes}, {group}]",
            }
        )
        self.operands = {operand.name: operand for operand in spec.operands}
        # The annotation of each argument that the source uses. Pointers have none.
        self.annotations: dict[str, str] = {}
        self.index_dtype = "int64" if self.tiling.uses_int64_columns else "int32"
        self.row_indices: list[str] = []
        self.row_mask = ""
        self.columns = Columns("", "", "", "", "")

    def use_argument(self, name: str, dtype: str = "") -> str:
        self.annotations[name] = dtype and f": tl.{dtype}"
        return name.replace(" ", "_")

    def format_extent(self, name: str, extent: Extent, dtype: str = "int64") -> str:
        if not extent.is_variable:
            return str(extent.factor)
        argument = self.use_argument(name, dtype)
        return argument if extent.factor == 1 else f"({argument} * {extent.factor})"

    def format_class_count(self) -> str:
        return self.format_extent("class_count", self.spec.class_count, self.index_dtype)

    def format_row_offset(self, name: str) -> str:
        strides = self.operands[name].row_strides
        indices = ["row"] if len(strides) == 1 else self.row_indices
        terms = [
            f"{indices[axis]} * {self.format_extent(f'{name} stride {axis}', stride)}"
            for axis, stride in enumerate(strides)
            if stride.factor
        ]
        return " + ".join(terms) or "0"

    def format_pointer(self, name: str, column: str = "", origin: str = "") -> str:
        operand, row_offset = self.operands[name], self.format_row_offset(name)
        if origin and operand.is_coaligned:
            # An identity, from which the compiler infers the alignment.
            size = self.tiling.vector_size
            row_offset = f"({row_offset} + {origin}) // {size} * {size}"
        elif origin:
            column = f"{origin} + {column}"
        pointer = f"{self.use_argument(name)} + ({row_offset})"
        if not column:
            return pointer
        if operand.class_stride == Extent(1, is_variable=False):
            return f"{pointer} + ({column})"
        stride = self.format_extent(f"{name} class stride", operand.class_stride)
        return f"{pointer} + ({column}).to(tl.int64) * {stride}"

    def format_class_pointer(self, name: str) -> str:
        columns = self.columns
        pointer = self.format_pointer(
            name, f"{columns.lane_start} + {columns.offset}", columns.origin
        )
        return f"tl.broadcast_to({pointer}, {self.shapes[Level.CLASS]})"

    def format_eviction_policy(self, name: str) -> str:
        is_per_row = any(stride.factor for stride in self.operands[name].row_strides)
        policy = self.columns.eviction_policy
        return f', eviction_policy="{policy}"' if policy and is_per_row else ""

    def format_node(self, node: Node, *inputs: str) -> str:
        name, dtype, columns = node.attribute, f"tl.{node.dtype}", self.columns
        match node.op:
            case "argument":
                return f"tl.full([], {self.use_argument(name, node.dtype)}, {dtype})"
            case "class_count":
                return f"tl.cast({self.format_class_count()}, tl.int64)"
            case "invalid_flag":
                return f"tl.load({self.use_argument('saved')} + {INVALID_FLAG_INDEX})"
            case "total_weight" if count := self.spec.weight_partial_count:
                pointer = self.use_argument("weight sums")
                indices = f"tl.arange(0, {count})"
                return (
                    f"tl.sum(tl.load({pointer} + {indices}))"
                    if count > 1
                    else f"tl.load({pointer})"
                )
            case "total_weight":
                return f"tl.load({self.use_argument('saved')} + {TOTAL_WEIGHT_INDEX})"
            case "load_row" if node.level == Level.UNIFORM:
                # An empty batch's per-row operands have no memory.
                return f"tl.load({self.use_argument(name)}, tile_count > 0).to({dtype})"
            case "load_row":
                pointer = f"tl.broadcast_to({self.format_pointer(name)}, {self.shapes[Level.ROW]})"
                return f"tl.load({pointer}, {self.row_mask}).to({dtype})"
            case "gather":
                column = self.format_broadcast(node.inputs[0], Level.ROW)
                mask = f"{self.row_mask} & ({column} >= 0)"
                return f"tl.load({self.format_pointer(name, column)}, {mask}).to({dtype})"
            case "load_class":
                pointer, policy = self.format_class_pointer(name), self.format_eviction_policy(name)
                return f"tl.load({pointer}, {columns.load_mask}{policy}).to({dtype})"
            case "is_column":
                # In this order, each class costs one comparison with a constant.
                column = (
                    f"{self.format_broadcast(node.inputs[0], Level.ROW)} - {columns.origin or 0}"
                )
                return f"{column} - {columns.lane_start} == {columns.offset}"
            case "column":
                column = f"{columns.origin or 0} + {columns.lane_start} + {columns.offset}"
                return f"tl.broadcast_to({column}, {self.shapes[Level.CLASS]}).to({dtype})"
            case "reduce_group":
                value = self.format_broadcast(node.inputs[0], Level.CLASS)
                identity = format_constant(0.0 if name == "sum" else -inf, node.dtype)
                if columns.has_lane_masks:
                    reduced = f"tl.{name}({value}, 2, keep_dims=True)"
                    return f"tl.where({columns.load_mask}, {reduced}, {identity})"
                masked = f"tl.where({columns.load_mask}, {value}, {identity})"
                return f"tl.{name}({masked}, 2, keep_dims=True)"
            case "reduce_lanes" if self.shapes[Level.LANE] == self.shapes[Level.ROW]:
                return inputs[0]
            case "reduce_lanes":
                return f"tl.{name}({inputs[0]}, 1, keep_dims=True)"
        return super().format_node(node, *inputs)
