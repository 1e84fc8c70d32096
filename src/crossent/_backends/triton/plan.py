"""The launches of a row loss, cached by dtypes, shapes, strides and alignment.

Forward makes at most three: the total weight if the gradient needs it, the loss with any gradient,
and the sum of the programs' losses. Backward makes one. Rows that are split over several programs
take one more launch for each reduction pass.
"""

from functools import lru_cache
from math import gcd, prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from crossent._backends.array_api import get_storage_dtype
from crossent._backends.layout import IterationSpace, Layout, build_iteration_space
from crossent._backends.triton.codegen import generate_kernel
from crossent._backends.triton.launch import Launcher
from crossent._backends.triton.spec import SAVED_SLOT_COUNT, Extent, KernelSpec, OperandSpec
from crossent._backends.triton.summation import reduce_loss
from crossent._backends.triton.tiling import (
    MAX_UNSAVED_CLASSES,
    Tiling,
    round_up_to_power_of_two,
    select_elementwise_tiling,
    select_split_count,
    select_tiling,
)
from crossent._backends.triton.tracing import trace_formula
from crossent._call import LossCall
from crossent._formulas import FORMULAS
from crossent._formulas.context import is_derivative
from crossent._formulas.logit_transform import can_subtract_capped_logits
from crossent._formulas.operands import PER_ROW_NAMES

# "recompute" is a backward that does not read the saved reductions. "fill" writes outputs, possibly
# in place, and has no forward.
Mode = Literal["forward", "backward", "recompute", "fill"]

_ALL_PASSES = SAVED_SLOT_COUNT
_ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
# Grids depend on the shape alone, so that the order of summation is the same on every card.
_MAX_FORWARD_PROGRAMS, _MAX_WEIGHT_PROGRAMS = 8192, 512
# Backward usually exits at once, which takes longer with a larger grid.
_MAX_BACKWARD_WARPS = 132 * 128


class PlanKey(NamedTuple):
    formula: str
    shape: tuple[int, ...]
    axis: int | None
    reduction: str
    mode: Mode
    layouts: tuple[Layout, ...]
    output_names: tuple[str, ...]
    # A compiled kernel is specific to the device and to its pointers' alignment.
    device: torch.device
    alignments: tuple[bool, ...]


def get_plan(call: LossCall, outputs: dict[str, Tensor], mode: Mode) -> "Plan":
    operands = call.operands | outputs
    if call.formula == "softmax_cross_entropy" and can_subtract_capped_logits(operands):
        operands["subtract_capped_logits"] = 1
    tensors = [x for x in operands.values() if isinstance(x, Tensor)]
    layouts = tuple(
        Layout(name, get_storage_dtype(x), tuple(x.shape), x.stride())
        if isinstance(x, Tensor)
        else Layout(name, "float" if isinstance(x, float) else "int")
        for name, x in operands.items()
    )
    alignments = tuple(x.data_ptr() % 16 == 0 for x in tensors)
    signature = call.formula, call.shape, call.axis, call.reduction, mode, layouts, tuple(outputs)
    return _build_plan(PlanKey(*signature, tensors[0].device, alignments))


@lru_cache(maxsize=2048)
def _build_plan(key: PlanKey) -> "Plan":
    return Plan(key)


class Plan:
    def __init__(self, key: PlanKey) -> None:
        self.key, self.launchers = key, list[Launcher]()
        self.layouts = {layout.name: layout for layout in key.layouts}
        self.row_shape = tuple(size for axis, size in enumerate(key.shape) if axis != key.axis)
        # Sizes, strides and other arguments that are the same for every call.
        self.constants: dict[str, Any] = {}
        # The number of programs that write each kind of partial sum.
        self.sum_counts: dict[str, int] = {}
        self.divides_by_weight = key.reduction == "mean" and "divisor" not in self.layouts
        self.row_count = prod(self.row_shape)
        self.spec = self._build_spec(self._select_tiling())
        self.is_split = self.spec.tiling.split_count > 1
        if key.mode == "forward":
            self._add_forward_launches()
        elif key.mode != "fill":
            spec = self.spec._replace(
                loaded_pass_count=_ALL_PASSES if "saved" in self.layouts else 0,
                weight_partial_count=0 if self.divides_by_weight else None,
            )
            self._add_launch(spec, _MAX_BACKWARD_WARPS // spec.tiling.warp_count)
        else:
            self._add_weight_launch(sums_weights=False)
            self._add_launch(self.spec._replace(is_in_place=True), _MAX_FORWARD_PROGRAMS)

    @property
    def reuses_reductions(self) -> bool:
        """Whether backward's gradient is bit-identical to one that forward writes."""
        return self.key.axis is None or "saved" in self.layouts

    @property
    def saved_format(self) -> tuple[int, bool]:
        """What the meaning of the saved reductions depends on, besides the call's shape."""
        tiling = self.spec.tiling
        return (
            (tiling.split_count, tiling.uses_online_softmax)
            if "saved" in self.layouts
            else (0, False)
        )

    def run(self, arguments: dict[str, Any]) -> None:
        """`arguments` has the operands, the outputs and "saved"."""
        arguments = self.constants | arguments
        for name, count in self.sum_counts.items():
            arguments[name] = arguments["saved"].new_empty(count)
        with torch.cuda.device_of(arguments["saved"]):
            for launcher in self.launchers:
                launcher(arguments)

    def _build_space(self) -> IterationSpace:
        key, layouts = self.key, list(self.layouts.values())
        return build_iteration_space(
            key.formula, key.shape, key.axis, layouts, prefer_long_inner=False
        )

    def _select_tiling(self) -> Tiling:
        """Select the tiling, and add the operand "saved" if the rows' reductions are saved."""
        key, space = self.key, self._build_space()
        item_size = _ITEM_SIZES[key.layouts[space.primary_operand_index].storage_dtype]
        if key.axis is None:
            return select_elementwise_tiling(self.row_count, item_size)
        split_count = 1
        if key.mode in ("forward", "backward") and space.class_count > MAX_UNSAVED_CLASSES:
            prediction_index = list(self.layouts).index(FORMULAS[key.formula].inputs[0])
            class_stride = space.class_strides[prediction_index]
            split_count = select_split_count(self.row_count, space.class_count, class_stride)
            row_size, shape = SAVED_SLOT_COUNT * split_count, self.row_shape
            strides = tuple(row_size * prod(shape[axis + 1 :]) for axis in range(len(shape)))
            self.layouts["saved"] = Layout("saved", "float64", shape, strides)
        is_light = "labels" in self.layouts and "class_weight" not in self.layouts
        is_light = (is_light or key.formula == "softmax_entropy") and not space.is_float64
        return select_tiling(space, item_size, is_light=is_light, split_count=split_count)

    def _build_spec(self, tiling: Tiling) -> KernelSpec:
        key, space, vector_size = self.key, self._build_space(), tiling.vector_size
        primary_index, sizes = space.primary_operand_index, [x.size for x in space.dimensions]

        def add_size(name: str, value: int, is_vectorized: bool) -> Extent:
            factor = gcd(value, vector_size) if is_vectorized else 1
            self.constants[name] = value // factor
            return Extent(factor, is_variable=True)

        def add_stride(name: str, value: int, is_vectorized: bool) -> Extent:
            return Extent(value, False) if value in (0, 1) else add_size(name, value, is_vectorized)

        operands = []
        for index, (name, dtype, *_) in enumerate(self.layouts.values()):
            class_stride, strides = (
                space.class_strides[index],
                [x.strides[index] for x in space.dimensions],
            )
            is_coaligned = class_stride == 1 and not any(
                (x.strides[index] - x.strides[primary_index]) % vector_size
                for x in space.dimensions
            )
            if strides[1:] == [
                stride * size for stride, size in zip(strides, sizes[:-1], strict=False)
            ]:
                strides = strides[:1]
            is_vectorized = key.axis is None or name not in PER_ROW_NAMES
            row_extents = [
                add_stride(f"{name} stride {i}", x, is_vectorized) for i, x in enumerate(strides)
            ]
            class_extent = add_stride(f"{name} class stride", class_stride, True)
            operands.append(
                OperandSpec(name, dtype, class_extent, tuple(row_extents), is_coaligned)
            )
        has_row_vectors = key.axis is None or space.class_strides[primary_index] != 1
        return KernelSpec(
            key.formula,
            tuple(operands),
            operands[primary_index].name,
            space.is_float64,
            key.axis is not None,
            add_size("class_count", space.class_count, True),
            add_size("row_count", self.row_count, has_row_vectors),
            tuple(add_size(f"size {i}", x, has_row_vectors) for i, x in enumerate(sizes[:-1])),
            tiling,
            key.output_names,
        )

    def _count_tiles(self, tiling: Tiling) -> int:
        return -(-self.row_count // tiling.rows)

    def _add_launch(
        self, spec: KernelSpec, max_program_count: int, *, is_exact: bool = False
    ) -> None:
        """With `is_exact`, launch `max_program_count` programs even if some have no tile."""
        kernel, tile_count = generate_kernel(spec), self._count_tiles(spec.tiling)
        program_count = max_program_count
        if not is_exact:
            split_count = 1 if spec.sums else spec.tiling.split_count
            program_count = min(max(tile_count * split_count, 1), max_program_count)
        self.sum_counts |= {f"{name} sums": program_count for name in spec.sums}
        # The launches of one plan may have different tiles.
        tile_count_name = f"tile_count of launch {len(self.launchers)}"
        self.constants[tile_count_name] = tile_count
        launcher = Launcher(
            kernel.function,
            program_count,
            [tile_count_name if name == "tile_count" else name for name in kernel.argument_names],
            num_warps=spec.tiling.warp_count,
            # Without this, the assembler spills in order to save registers.
            maxnreg=min(2048 // spec.tiling.warp_count, 255),
        )
        self.launchers.append(launcher)

    def _add_weight_launch(self, *, sums_weights: bool) -> None:
        """The launch before the main one, if any: it validates and sums the weights."""
        has_class_check = trace_formula(self.spec).invalid_classes is not None
        if not (sums_weights or has_class_check):
            return
        spec = self.spec._replace(
            outputs=(), sums=("weight",) * sums_weights, validates_class_weight=has_class_check
        )
        max_program_count = _MAX_WEIGHT_PROGRAMS if sums_weights else 1
        tiles_per_program = 1
        if spec.has_classes and not trace_formula(spec).reductions:
            spec, tiles_per_program = (
                spec._replace(tiling=select_elementwise_tiling(self.row_count, 4)),
                8,
            )
        program_count = -(-self._count_tiles(spec.tiling) // tiles_per_program)
        program_count = min(round_up_to_power_of_two(program_count), max_program_count)
        self._add_launch(spec, program_count, is_exact=True)

    def _add_forward_launches(self) -> None:
        spec, is_reduced = self.spec, self.key.reduction != "none"
        row_count = float(self.row_count)
        sums_weights = self.divides_by_weight and not trace_formula(spec).has_unit_weights
        writes_gradient = any(map(is_derivative, spec.outputs))
        self._add_weight_launch(sums_weights=sums_weights and writes_gradient)
        if sums_weights and writes_gradient:
            spec = spec._replace(weight_partial_count=self.sum_counts["weight sums"])
        elif self.divides_by_weight and writes_gradient:
            self.constants["total_weight"] = row_count
            operand = OperandSpec("total_weight", "float", Extent(0, False), (), False)
            spec = spec._replace(operands=(*spec.operands, operand))
        sums = ("loss",) * is_reduced + ("weight",) * (sums_weights and not writes_gradient)

        if self.is_split:
            reductions = trace_formula(spec._replace(saved_pass_count=_ALL_PASSES)).reductions
            for index in sorted({reduction.pass_index for reduction in reductions}):
                pass_spec = spec._replace(
                    outputs=(), loaded_pass_count=index, saved_pass_count=index + 1
                )
                self._add_launch(pass_spec, _MAX_FORWARD_PROGRAMS)
            spec = spec._replace(loaded_pass_count=_ALL_PASSES)
        elif "saved" in self.layouts:
            spec = spec._replace(saved_pass_count=_ALL_PASSES)
        self._add_launch(spec._replace(sums=sums), _MAX_FORWARD_PROGRAMS)
        if is_reduced:
            self._add_reduction_launch(row_count if self.divides_by_weight else 1.0)

    def _add_reduction_launch(self, default_divisor: float) -> None:
        has_divisor_tensor = (
            "divisor" in self.layouts and self.layouts["divisor"].storage_dtype != "float"
        )
        self.constants |= {
            "none": None,
            "default_divisor": default_divisor,
            "empty_mean": 0.0,
            "loss sum count": self.sum_counts["loss sums"],
            "weight sum count": self.sum_counts.get("weight sums", 0),
        }
        names = (
            "reduced loss",
            "saved",
            "loss sums",
            "weight sums" if "weight sums" in self.sum_counts else "none",
            "divisor" if has_divisor_tensor else "none",
            "divisor"
            if "divisor" in self.layouts and not has_divisor_tensor
            else "default_divisor",
            "empty_mean",
            "loss sum count",
            "weight sum count",
        )
        self.launchers.append(Launcher(reduce_loss, 1, names, num_warps=8))
