"""The `launch.DeviceModule` for accelerators: Triton kernels on CUDA, else array operations.

Nothing here synchronizes with the device, so invalid values produce NaN, and CUDA graphs can
capture every launch.
"""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from math import isfinite, prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from crossent._adapters.torch import checks
from crossent._adapters.torch.allocation import get_loss_dtype
from crossent._adapters.torch.call_spec import CallSpec
from crossent._backends import array_api
from crossent._backends.triton import tiling
from crossent._backends.triton.spec import SAVED_HEADER_SIZE, SAVED_SLOT_COUNT
from crossent._call import LossCall
from crossent._formulas.context import get_gradient_name

if TYPE_CHECKING:
    from crossent._backends.triton.plan import Mode, Plan

_HAS_TRITON = find_spec("triton") is not None
_GRAD_OUTPUT_SLOT_COUNT = 1024
_grad_output_slots: dict[tuple[Any, ...], int] = {}


def has_kernels(tensor: Tensor) -> bool:
    # Triton supports NVIDIA's GPUs from compute capability 8.0.
    is_nvidia = tensor.is_cuda and torch.version.hip is None
    return is_nvidia and _HAS_TRITON and torch.cuda.get_device_properties(tensor.device).major >= 8


def allocate_saved(call: LossCall, like: Tensor) -> Tensor:
    """Forward saves the total weight and, in a GPU kernel, the reductions of wide rows."""
    if like.is_cpu or not has_kernels(like):
        return like.new_empty(1, dtype=get_loss_dtype(call))
    size = SAVED_HEADER_SIZE
    if call.axis is not None and call.shape[call.axis] > tiling.MAX_UNSAVED_CLASSES:
        size += SAVED_SLOT_COUNT * (prod(call.row_shape) + tiling.MAX_ROW_PARTS)
    return like.new_empty(size, dtype=torch.float64)


def _splits_rows(call: LossCall, prediction: Tensor) -> bool:
    """Whether the kernels divide each row among several programs."""
    if call.axis is None:
        return False
    sizes = prod(call.row_shape), call.shape[call.axis]
    return tiling.select_split_count(*sizes, prediction.stride(call.axis)) > 1


def _get_plan(call: LossCall, outputs: dict[str, Tensor], mode: "Mode") -> "Plan":
    from crossent._backends.triton.plan import get_plan

    return get_plan(call, outputs, mode)


def _run_forward_plan(plan: "Plan", arguments: dict[str, Any]) -> None:
    plan.run(arguments)
    arguments["saved"].reduction_format = plan.saved_format


def compute_loss(call: LossCall) -> tuple[Tensor, Tensor]:
    """Return the loss and the tensor of `allocate_saved`."""
    prediction = call.operands[call.inputs[0]]
    saved = allocate_saved(call, prediction)
    if not has_kernels(prediction):
        loss, row_weights, *_ = array_api.evaluate(call, is_differentiated=False)
        saved[0] = total_weight = row_weights.sum()
        return array_api.reduce_loss(call, loss, total_weight).contiguous(), saved
    is_reduced = call.reduction != "none"
    loss = prediction.new_empty(() if is_reduced else call.row_shape, dtype=get_loss_dtype(call))
    outputs = {} if is_reduced else {"loss": loss}
    arguments = call.operands | outputs | {"saved": saved, "reduced loss": loss}
    _run_forward_plan(_get_plan(call, outputs, "forward"), arguments)
    return loss, saved


def fill_outputs(call: LossCall, outputs: dict[str, Tensor], saved: Tensor | None = None) -> None:
    """With `saved` from forward, the derivatives of a mean are divided by the total weight."""
    prediction = call.operands[call.inputs[0]]
    if has_kernels(prediction):
        plan = _get_plan(call, outputs, "fill" if saved is None else "backward")
        if saved is None:
            saved = prediction.new_empty(SAVED_HEADER_SIZE, dtype=torch.float64)
        elif getattr(saved, "reduction_format", None) != plan.saved_format:
            # A saved-tensor hook may restore the logits with other strides, and so other tiles.
            plan = _get_plan(call, outputs, "recompute")
        plan.run(call.operands | outputs | {"saved": saved})
        return
    operands = call.operands | outputs
    if saved is not None and call.divides_by_weight:
        operands["total_weight"] = saved[0]
    results = array_api.evaluate(
        call.with_operands(operands), outputs, is_differentiated=False
    ).outputs
    for output, values in zip(outputs.values(), results, strict=True):
        output.copy_(values)


def fill_gradients(
    call: LossCall, outputs: dict[str, Tensor], grad_output: Tensor, saved: Tensor
) -> None:
    fill_outputs(call.with_operands(call.operands | {"grad_output": grad_output}), outputs, saved)


def can_fuse_gradient(call: LossCall, prediction: Tensor) -> bool:
    # Split rows take a launch for each pass anyway.
    return (
        prediction.shape == call.shape
        and has_kernels(prediction)
        and not _splits_rows(call, prediction)
    )


@cache
def _get_grad_output_table() -> Tensor:
    """Host memory that kernels can write. It is never freed, since CUDA graphs may point to it."""
    with torch.inference_mode(False):
        table = torch.ones(_GRAD_OUTPUT_SLOT_COUNT, dtype=torch.float64, device="cpu")
        return table.pin_memory() if torch.cuda.is_available() else table


class FusedLossAndGradient:
    """Forward writes the gradient for an expected `grad_output`, and backward verifies that value.

    Backward's kernel exits at once if `grad_output` is the expected one. Otherwise it recomputes
    the gradient, so that it is rounded once, and reports `grad_output` to the host. The next
    forward expects that value, so a constant loss scale has no cost either. The host reads it
    without synchronizing: a stale value costs time and changes no result.
    """

    def __init__(self, spec: CallSpec) -> None:
        self.spec, self.tensor_names, self.options = spec, spec.tensor_names, spec.get_options()
        self.prediction_name = spec.call.inputs[0]
        self.gradient_name = get_gradient_name(self.prediction_name)
        # Calls that differ in their batch size or options' values are one term of one objective.
        call = spec.call
        class_shape = call.shape[1:][-1:] if call.axis is None else call.shape[call.axis]
        key = call.formula, call.reduction, class_shape, *call.operands
        slot = _grad_output_slots.setdefault(key, len(_grad_output_slots) % _GRAD_OUTPUT_SLOT_COUNT)
        self.last_grad_output = _get_grad_output_table()[slot : slot + 1]
        self.last_grad_output_array = self.last_grad_output.numpy()
        self.forward_plan: Plan | None = None
        self.backward_plan: Plan | None = None

    def run_forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, tuple[Tensor, float]]:
        """Return the loss, the saved reductions, and the gradient with its `grad_output`."""
        arguments: dict[str, Any] = dict(
            zip(self.tensor_names, tensors, strict=True), **self.options
        )
        prediction = arguments[self.prediction_name]
        gradient = arguments[self.gradient_name] = torch.empty_like(prediction)
        if self.forward_plan is None:
            call = self.spec.bind_tensors(tensors)
            self.loss_dtype = get_loss_dtype(call)
            self.saved_size = len(allocate_saved(call, prediction))
            call.operands["grad_output"] = 1.0
            self.forward_plan = _get_plan(call, {self.gradient_name: gradient}, "forward")
        plan = self.forward_plan
        expected = self.last_grad_output_array.item() if plan.reuses_reductions else 1.0
        # 0 would compare equal to -0, and a loss scale is finite.
        arguments["grad_output"] = expected = expected if expected and isfinite(expected) else 1.0
        loss = arguments["reduced loss"] = prediction.new_empty((), dtype=self.loss_dtype)
        saved = arguments["saved"] = prediction.new_empty(self.saved_size, dtype=torch.float64)
        _run_forward_plan(plan, arguments)
        return loss, saved, (gradient, expected)

    def run_backward(self, state: tuple[Tensor, float], grad_output: Tensor, ctx: Any) -> Tensor:
        tensors = ctx.saved_tensors
        checks.check_pointers(self.tensor_names, tensors)
        gradient, expected = state
        arguments: dict[str, Any] = dict(
            zip(self.tensor_names, tensors, strict=True), **self.options
        )
        arguments["grad_output"], arguments["expected_grad_output"] = grad_output, expected
        if self.backward_plan is None:
            call = self.spec.call.with_operands(arguments)
            self.backward_plan = _get_plan(call, {self.gradient_name: gradient}, "backward")
        arguments[self.gradient_name], arguments["saved"] = gradient, ctx.saved
        arguments["last grad_output"] = self.last_grad_output
        self.backward_plan.run(arguments)
        return gradient
