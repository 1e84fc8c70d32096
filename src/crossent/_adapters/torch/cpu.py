"""The `launch.DeviceModule` for CPU tensors. It passes their data pointers to the CPU kernels."""

from collections.abc import Sequence
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from crossent._adapters.torch.allocation import (
    CPU,
    allocate_gradient,
    allocate_on_cpu,
    get_loss_dtype,
)
from crossent._adapters.torch.call_spec import CallSpec
from crossent._adapters.torch.openmp import get_thread_config
from crossent._backends.cpu import get_program
from crossent._backends.errors import raise_invalid_value
from crossent._call import LossCall
from crossent._formulas.context import get_gradient_name

if TYPE_CHECKING:
    from crossent._backends.cpu.runtime.launch import Program

_MAX_FLOAT32 = torch.finfo(torch.float32).max


def compute_loss(call: LossCall) -> tuple[Tensor, float]:
    """Return the loss and the total weight."""
    if call.reduction == "none":
        loss = allocate_on_cpu(call.row_shape, get_loss_dtype(call))
        return loss, _run_kernel(call, {"loss": loss}, 1.0)[1]
    loss_sum, total_weight = _run_kernel(call, {}, 1.0)
    return _create_scalar_loss(call, loss_sum, total_weight, call.is_float64), total_weight


def fill_outputs(call: LossCall, outputs: dict[str, Tensor]) -> None:
    _run_kernel(call, outputs, 1.0)


def fill_gradients(
    call: LossCall, outputs: dict[str, Tensor], grad_output: Tensor, saved: Tensor | float
) -> None:
    total_weight = float(saved) if call.divides_by_weight else 1.0
    _run_kernel(call, outputs | {"grad_output": grad_output}, total_weight)


def can_fuse_gradient(call: LossCall, prediction: Tensor) -> bool:
    # Training in float16 scales the loss, and a float16 gradient cannot be scaled afterwards.
    return prediction.dtype != torch.float16


class FusedLossAndGradient:
    """Forward writes the gradient for a `grad_output` of 1, and backward scales it in place."""

    def __init__(self, spec: CallSpec) -> None:
        self.spec, self.options = spec, spec.get_options()
        self.prediction_index = spec.tensor_names.index(spec.call.inputs[0])
        # None makes the kernel divide the gradient by the rows' total weight.
        self.gradient_divisor = None if spec.call.divides_by_weight else 1.0
        self.program: Program | None = None

    def run_forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, float, Tensor]:
        """Return the loss, the total weight and the gradient."""
        spec = self.spec
        call = spec.call
        gradient = allocate_gradient(call, tensors[self.prediction_index], spec.is_float64)
        if self.program is None:
            names = *spec.tensor_names, get_gradient_name(call.inputs[0])
            operands = dict(zip(names, (*tensors, gradient), strict=True))
            self.program = _get_tensor_program(call, operands | self.options)
        arguments = (*map(Tensor.data_ptr, tensors), gradient.data_ptr(), *self.options.values())
        loss_sum, total_weight, is_invalid = self.program.run(
            arguments, get_thread_config, self.gradient_divisor
        )
        if is_invalid or "divisor" in spec.tensor_names:
            call = spec.bind_tensors(tensors)
        if is_invalid:
            raise_invalid_value(call)
        loss = _create_scalar_loss(call, loss_sum, total_weight, spec.is_float64)
        return loss, total_weight, gradient

    @staticmethod
    def run_backward(state: Tensor, grad_output: Tensor, ctx: object = None) -> Tensor | None:
        """`state` is the gradient. No input is read, so they may have changed since forward."""
        if (factor := grad_output.item()) == 1:
            return state
        # Half precision must be rounded only once, and ignored rows must stay exactly 0.
        return state.mul_(factor) if state.itemsize >= 4 and isfinite(factor) else None


def _create_scalar_loss(
    call: LossCall, loss_sum: float, total_weight: float, is_float64: bool
) -> Tensor:
    value = call.compute_mean(loss_sum, total_weight) if call.reduction == "mean" else loss_sum
    if not is_float64 and abs(value) > _MAX_FLOAT32:
        # Rounded by NumPy, because PyTorch raises if a number overflows the dtype.
        value = float(np.float32(value))
    dtype = torch.float64 if is_float64 else torch.float32
    return torch.scalar_tensor(value, dtype=dtype, device=CPU)


def _get_tensor_program(call: LossCall, operands: dict[str, Any]) -> "Program":
    layouts: list[Any] = [
        (name, type(x)) if isinstance(x, (int, float)) else (name, x.dtype, x.shape, x.stride())
        for name, x in operands.items()
    ]
    return get_program(call.formula, call.shape, call.axis, True, *layouts)


def _run_kernel(
    call: LossCall, extra_operands: dict[str, Tensor], gradient_divisor: float
) -> tuple[float, float]:
    """Return the sums of the rows' losses and weights, or raise if an input value is invalid."""
    operands = call.operands | extra_operands
    arguments = [x if isinstance(x, (int, float)) else x.data_ptr() for x in operands.values()]
    loss_sum, total_weight, is_invalid = _get_tensor_program(call, operands).run(
        tuple(arguments), get_thread_config, gradient_divisor
    )
    if is_invalid:
        raise_invalid_value(call)
    return loss_sum, total_weight
