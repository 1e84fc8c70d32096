"""Printing a traced formula as a Triton kernel.

Each program loops over tiles of rows. For a tile it makes one pass over the classes for each level
of dependent reductions, writes the per-row outputs, and makes a last pass for the derivatives.
Consecutive passes run in opposite directions, so that a pass starts on what is in the L2 cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from crossent._backends.triton.access import AccessWriter, Columns, format_range
from crossent._backends.triton.graph import Level, Node
from crossent._backends.triton.source import format_constant, load_source
from crossent._backends.triton.spec import (
    INVALID_FLAG_INDEX,
    SAVED_HEADER_SIZE,
    SAVED_SLOT_COUNT,
    Extent,
    KernelSpec,
)
from crossent._backends.triton.tracing import Reduction, trace_formula
from crossent._formulas.context import is_derivative

_VALIDATION_BLOCK_SIZE = 4096


class GeneratedKernel(NamedTuple):
    function: Any
    # For each parameter: an operand's name, or the name of a size or stride.
    argument_names: tuple[str, ...]


class _KernelWriter(AccessWriter):
    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        self.trace = trace_formula(spec)
        outputs = self.trace.outputs
        self.class_outputs = {
            name: x for name, x in outputs.items() if spec.has_classes and is_derivative(name)
        }
        self.row_outputs = {n: x for n, x in outputs.items() if n not in self.class_outputs}
        self.pass_count = max((r.pass_index + 1 for r in self.trace.reductions), default=0)
        if spec.saved_pass_count:
            self.pass_count = min(self.pass_count, spec.saved_pass_count)
        self.computed_pass_count = max(self.pass_count - spec.loaded_pass_count, 0)
        self.has_class_loop = bool(self.computed_pass_count or self.class_outputs)
        self.is_split = self.tiling.split_count > 1 and self.has_class_loop
        self.load_row_mask = self.head_size = self.body_size = ""
        self.resident_tiles: dict[bool, tuple[Columns, dict[int, str]]] = {}

    @contextmanager
    def override_shape(self, level: Level, shape: list[int]) -> Iterator[None]:
        previous, self.shapes[level] = self.shapes[level], str(shape)
        yield
        self.shapes[level] = previous

    def write_kernel(self) -> None:
        spec, trace = self.spec, self.trace
        if spec.validates_class_weight and trace.invalid_classes is not None:
            self.write_class_weight_validation(trace.invalid_classes)
        tile_count = self.use_argument("tile_count", "int32")
        if self.is_split:
            tile_count += f" * {self.tiling.split_count}"
        if "expected_grad_output" in self.operands:
            tile_count = self.write_early_exit(tile_count)
        updates = [node for reduction in trace.reductions for node in reduction.updates]
        self.hoist_inputs([*trace.outputs.values(), *trace.sums.values(), *updates], Level.UNIFORM)
        for name in trace.sums:
            self.write_line(f"{name}_sum = tl.zeros({self.get_sum_shape()}, tl.float64)")
        with self.open_block(
            f"for index in range(tl.program_id(0), {tile_count}, tl.num_programs(0))"
        ):
            self.write_tile_loop_body()
        for name in trace.sums:
            pointer = self.use_argument(f"{name} sums")
            self.write_line(f"tl.store({pointer} + tl.program_id(0), tl.sum({name}_sum))")

    def write_class_weight_validation(self, invalid_classes: Node) -> None:
        size, class_count = _VALIDATION_BLOCK_SIZE, self.format_class_count()
        with (
            self.open_block("if tl.program_id(0) == 0"),
            self.override_shape(Level.CLASS, [1, 1, size]),
        ):
            self.write_line(f"is_invalid = tl.zeros([1, 1, {size}], tl.int32)")
            with self.open_block(f"for first_class in range(0, {class_count}, {size})"):
                offset = format_range(size, 2)
                mask = self.assign_variable("mask", f"first_class + {offset} < {class_count}")
                self.columns = Columns("", "first_class", offset, mask, mask)
                (flags,) = self.emit_nodes([invalid_classes])
                self.write_line(f"is_invalid |= ({flags} & {mask}).to(tl.int32)")
            saved = self.use_argument("saved")
            self.write_line(f"tl.store({saved} + {INVALID_FLAG_INDEX}, tl.max(is_invalid))")

    def write_early_exit(self, tile_count: str) -> str:
        self.write_line("# Forward has already written the gradient for `expected_grad_output`.")
        grad_output = self.assign_variable(
            "grad_output_value", f"tl.load({self.use_argument('grad_output')})"
        )
        expected = self.use_argument("expected_grad_output", "float64")
        is_written = f"{grad_output} == tl.full([], {expected}, tl.float64)"
        self.write_line(f"is_written = {is_written}")
        with self.open_block("if (tl.program_id(0) == 0) & (is_written == 0)"):
            self.write_line(f"tl.store({self.use_argument('last grad_output')}, {grad_output})")
        return f"tl.where(is_written, 0, {tile_count})"

    def get_sum_shape(self) -> list[int]:
        if self.spec.has_classes and self.has_class_loop:
            return [self.tiling.rows, 1, 1]
        return [self.tiling.rows // min(self.tiling.vector_size, self.tiling.rows)]

    def write_tile_loop_body(self) -> None:
        tiling, tile = self.tiling, "index"
        if self.is_split:
            self.write_line(f"split = tl.cast(index % {tiling.split_count}, tl.{self.index_dtype})")
            tile = f"index // {tiling.split_count}"
        self.write_line(f"first_row = tl.cast({tile}, tl.int64) * {tiling.rows}")
        self.write_line(f"row = first_row + {format_range(tiling.rows, 0)}")
        self.write_row_indices()
        row_count = self.format_extent("row_count", self.spec.row_count)
        if self.spec.has_classes or self.spec.row_count.factor == tiling.vector_size:
            self.write_tile(f"row < {row_count}")
            return
        # A mask that changes within a vector would make every load scalar.
        with self.open_block(f"if first_row + {tiling.rows} <= {row_count}"):
            self.write_tile(f"tl.full({self.shapes[Level.ROW]}, 1, tl.int1)")
        with self.open_block("else"):
            self.write_tile(f"row < {row_count}")

    def write_row_indices(self) -> None:
        """Unravel the flat row index, so that a tile is full however short a dimension is."""
        if not self.spec.inner_sizes:
            return
        dtype = "int64" if self.tiling.uses_int64_rows else "int32"
        quotient = self.assign_variable("quotient", f"row.to(tl.{dtype})")
        for axis, extent in enumerate(self.spec.inner_sizes):
            size = self.format_extent(f"size {axis}", extent, dtype)
            self.row_indices.append(
                self.assign_variable("index", f"({quotient} % {size}).to(tl.int64)")
            )
            quotient = self.assign_variable("quotient", f"{quotient} // {size}")
        self.row_indices.append(self.assign_variable("index", f"{quotient}.to(tl.int64)"))

    def write_tile(self, row_mask: str) -> None:
        self.row_mask = self.load_row_mask = self.assign_variable("row_mask", row_mask)
        if self.has_class_loop:
            self.write_row_extents()
        for pass_index in range(self.pass_count):
            reductions = [r for r in self.trace.reductions if r.pass_index == pass_index]
            if pass_index < self.spec.loaded_pass_count:
                for reduction in reductions:
                    self.write_reduction_load(reduction)
            else:
                self.write_reduction_pass(reductions, pass_index - self.spec.loaded_pass_count)

        self.hoist_inputs([*self.trace.outputs.values(), *self.trace.sums.values()], Level.ROW)
        for name, node in self.row_outputs.items():
            pointer = f"tl.broadcast_to({self.format_pointer(name)}, {self.shapes[Level.ROW]})"
            self.write_line(
                f"tl.store({pointer}, {self.format_broadcast(node, Level.ROW)}, {self.row_mask})"
            )
        for name, node in self.trace.sums.items():
            self.write_row_sum(name, node)
        if self.class_outputs:
            self.write_line("# Derivatives.")
            if self.spec.is_in_place:
                self.write_line("tl.debug_barrier()")
            self.write_class_loop(self.write_class_outputs, self.computed_pass_count)

    def write_row_extents(self) -> None:
        # Where a vector spans several rows, a mask for each row would make the loads scalar.
        is_row_major = self.operands[self.spec.primary_name].class_stride == Extent(1, False)
        if self.trace.skipped_rows is not None and is_row_major:
            (is_skipped,) = self.emit_nodes([self.trace.skipped_rows])
            self.load_row_mask = self.assign_variable(
                "row_mask", f"{self.row_mask} & ~{is_skipped}"
            )
        self.body_size, size = self.format_class_count(), self.tiling.vector_size
        if self.tiling.has_edges:
            offset = f"row * 0 + {self.format_row_offset(self.spec.primary_name)}"
            self.head_size = self.assign_variable(
                "head_size", f"(-({offset}) & {size - 1}).to(tl.int32)"
            )
            body_size = f"({self.body_size} - {self.head_size}) // {size} * {size}"
            self.body_size = self.assign_variable("body_size", body_size)

    def write_row_sum(self, name: str, node: Node) -> None:
        value, shape = (
            f"tl.where({self.row_mask}, {self.format_broadcast(node, Level.ROW)}, 0)",
            self.get_sum_shape(),
        )
        if len(shape) > 1:
            self.write_line(f"{name}_sum += {value}.to(tl.float64)")
            return
        # Each thread adds its own values first, scaled exactly so that their sum cannot overflow.
        size = self.tiling.rows // shape[0]
        mean = f"tl.sum(tl.reshape({value} * {1 / size}, [{shape[0]}, {size}]), 1)"
        self.write_line(f"{name}_sum += {mean}.to(tl.float64) * {size}")

    def format_saved_pointer(self, slot: int, split: str) -> str:
        if slot >= SAVED_SLOT_COUNT:
            raise ValueError(f"{self.spec.formula} needs more than {SAVED_SLOT_COUNT} saved slots.")
        offset = SAVED_HEADER_SIZE + slot * self.tiling.split_count
        return f"{self.format_pointer('saved')} + (row * 0 + {offset} + {split})"

    def write_reduction_load(self, reduction: Reduction) -> None:
        split_count = self.tiling.split_count
        values = []
        for slot, state in enumerate(reduction.states, reduction.first_slot):
            pointer = self.format_saved_pointer(slot, format_range(split_count, 1))
            values.append(
                self.assign_variable(
                    "state", f"tl.load({pointer}, {self.row_mask}).to(tl.{state.dtype})"
                )
            )
        if split_count > 1:
            with self.override_shape(Level.LANE, [self.tiling.rows, split_count, 1]):
                values = self.write_merge(reduction, values)
        self.names.update({x.index: v for x, v in zip(reduction.results, values, strict=True)})

    def write_merge(self, reduction: Reduction, states: list[str]) -> list[str]:
        with self.open_scope({x.index: v for x, v in zip(reduction.states, states, strict=True)}):
            return self.emit_nodes(reduction.merges)

    def write_reduction_pass(self, reductions: list[Reduction], loop_index: int) -> None:
        self.write_line(f"# Reduction pass {reductions[0].pass_index + 1}.")
        updates = [node for reduction in reductions for node in reduction.updates]
        self.hoist_inputs(updates, Level.ROW)
        states = {}
        for reduction in reductions:
            for node, value in zip(reduction.states, reduction.initial_values, strict=True):
                initial = format_constant(value, node.dtype)
                initial = f"tl.full({self.shapes[Level.LANE]}, {initial}, tl.{node.dtype})"
                states[node.index] = self.assign_variable("state", initial)
        with self.open_scope(dict(states)):
            self.write_class_loop(
                partial(self.write_updates, list(states.values()), updates), loop_index
            )
        for reduction in reductions:
            values = self.write_merge(reduction, [states[x.index] for x in reduction.states])
            self.names.update({x.index: v for x, v in zip(reduction.results, values, strict=True)})
            if self.spec.saved_pass_count:
                for slot, result in enumerate(values, reduction.first_slot):
                    pointer = self.format_saved_pointer(slot, "split" if self.is_split else "0")
                    self.write_line(f"tl.store({pointer}, {result}, {self.row_mask})")

    def write_updates(self, states: list[str], updates: list[Node]) -> None:
        for state, value in zip(states, self.emit_nodes(updates), strict=True):
            self.write_line(f"{state} = {value}")

    def write_class_outputs(self) -> None:
        # All are computed before any is stored, because an output may alias an input.
        self.emit_nodes(list(self.class_outputs.values()))
        for name, node in self.class_outputs.items():
            pointer, value = (
                self.format_class_pointer(name),
                self.format_broadcast(node, Level.CLASS),
            )
            policy = self.format_eviction_policy(name)
            self.write_line(f"tl.store({pointer}, {value}, {self.columns.store_mask}{policy})")

    def write_class_loop(self, write_body: Callable[[], None], loop_index: int) -> None:
        """Call `write_body` for each tile of classes: the edges, then the aligned body."""
        tiling = self.tiling
        if tiling.has_edges:
            width = max(2 * tiling.vector_size // tiling.lanes, 1)
            with self.override_shape(Level.CLASS, [tiling.rows, tiling.lanes, width]):
                self.write_resident_tile(
                    write_body, partial(self.locate_edges, width), is_edge=True
                )
        if tiling.is_resident:
            self.write_resident_tile(write_body, partial(self.locate_body, "0"), is_edge=False)
            return
        block_size, loop_count = tiling.lanes * tiling.group, self.computed_pass_count
        loop_count += bool(self.class_outputs)
        policy = "evict_first" if loop_index == loop_count - 1 else "evict_last"
        policy = policy if loop_count > 1 and tiling.rows == 1 else ""
        size = block_size * (tiling.split_count if self.is_split else 1)
        step_count = self.assign_variable(
            "step_count", f"({self.format_class_count()} + {size - 1}) // {size}"
        )
        with self.open_block(f"for step in range({step_count})"):
            step = f"{step_count} - 1 - step" if loop_index % 2 else "step"
            step = f"split * {step_count} + {step}" if self.is_split else step
            start = f"tl.cast({step}, tl.{self.index_dtype}) * {block_size}"
            self.columns = self.locate_body(start)._replace(eviction_policy=policy)
            write_body()

    def write_resident_tile(
        self, write_body: Callable[[], None], locate: Callable[[], Columns], *, is_edge: bool
    ) -> None:
        """The tile's per-class values stay in registers from one pass to the next."""
        if is_edge not in self.resident_tiles or not self.tiling.is_resident:
            self.resident_tiles[is_edge] = locate(), {}
        self.columns, names = self.resident_tiles[is_edge]
        with self.open_scope(names):
            write_body()

    def locate_body(self, start: str) -> Columns:
        tiling = self.tiling
        lane_start = self.assign_variable(
            "lane_start", f"{start} + {format_range(tiling.lanes, 1)} * {tiling.group}"
        )
        offset = format_range(tiling.group, 2)
        divisor = tiling.vector_size if tiling.has_edges else self.spec.class_count.factor
        has_lane_masks = divisor % tiling.group == 0
        column = lane_start if has_lane_masks else f"{lane_start} + {offset}"
        masks = self.write_masks(f"{column} < {self.body_size}")
        return Columns(self.head_size, lane_start, offset, *masks, has_lane_masks)

    def locate_edges(self, width: int) -> Columns:
        size = self.tiling.vector_size
        slot = self.assign_variable(
            "slot", f"{format_range(self.tiling.lanes, 1)} * {width} + {format_range(width, 2)}"
        )
        tail = f"{self.head_size} + {self.body_size} + {slot} - {size}"
        column = self.assign_variable("column", f"tl.where({slot} < {size}, {slot}, {tail})")
        end = f"tl.where({slot} < {size}, {self.head_size}, {self.format_class_count()})"
        end = f"tl.where(split == 0, {end}, 0)" if self.is_split else end
        return Columns("", column, "0", *self.write_masks(f"{column} < {end}"))

    def write_masks(self, class_mask: str) -> tuple[str, str]:
        class_mask = self.assign_variable("class_mask", class_mask)
        return f"{self.row_mask} & {class_mask}", f"{self.load_row_mask} & {class_mask}"


@cache
def generate_kernel(spec: KernelSpec) -> GeneratedKernel:
    writer = _KernelWriter(spec)
    writer.write_kernel()
    names = sorted(writer.annotations, key=lambda name: bool(writer.annotations[name]))
    identifiers = {name: name.replace(" ", "_") for name in names}
    # A cached launch reuses the binary, so only the alignment in the plan's key may specialize it.
    generic = [
        identifier
        for name, identifier in identifiers.items()
        if writer.annotations[name]
        or name not in writer.operands
        or not any(
            x.factor
            for x in (writer.operands[name].class_stride, *writer.operands[name].row_strides)
        )
    ]
    parameters = [identifiers[name] + writer.annotations[name] for name in names]
    source = writer.build_source(spec.formula, parameters, f"(do_not_specialize={generic})")
    return GeneratedKernel(load_source(spec.formula, source), tuple(names))
