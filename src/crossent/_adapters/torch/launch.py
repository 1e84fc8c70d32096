"""Running a row loss's formula without autograd, through one interface for every device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from crossent._adapters.torch import cpu, devices
from crossent._adapters.torch.allocation import allocate_gradient
from crossent._adapters.torch.call_spec import CallSpec
from crossent._adapters.torch.internals import is_plain_tensor, is_traced
from crossent._call import LossCall
from crossent._formulas.context import get_gradient_name

# What forward computes for backward. On the CPU it is the total weight, as a float or a tensor.
# Elsewhere it is the tensor of `devices.allocate_saved`.
type Saved = Any


class FusedLossAndGradient(Protocol):
    """A reduced loss whose forward pass also writes the prediction's gradient.

    That halves the work. The gradient's memory is held from forward on, like the log-probabilities
    of PyTorch's own loss. An instance serves all calls that differ only in their tensors' values.
    """

    def run_forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Saved, Any]:
        """Return the loss, the saved values, and a state that holds the gradient."""

    def run_backward(self, state: Any, grad_output: Tensor, ctx: Any) -> Tensor | None:
        """Return the gradient, or None if the caller must recompute it. This consumes `state`.

        `ctx.saved_tensors` holds forward's tensors, and `ctx.saved` its saved values.
        """


class DeviceModule(Protocol):
    """The interface of the modules `cpu` and `devices`."""

    def compute_loss(self, call: LossCall) -> tuple[Tensor, Saved]: ...

    def fill_outputs(self, call: LossCall, outputs: dict[str, Tensor]) -> None:
        """Write the named per-row outputs, and derivatives of the sum over the rows."""

    def fill_gradients(
        self, call: LossCall, outputs: dict[str, Tensor], grad_output: Tensor, saved: Saved
    ) -> None:
        """Write the named gradients of the loss that `compute_loss` returned."""

    def can_fuse_gradient(self, call: LossCall, prediction: Tensor) -> bool: ...

    @property
    def FusedLossAndGradient(self) -> Callable[[CallSpec], FusedLossAndGradient]: ...


def get_device_module(tensor: Tensor) -> DeviceModule:
    return cpu if tensor.is_cpu else devices


def can_launch_directly(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors' memory holds their values, and no tracer has to record the launch."""
    return not is_traced() and all(map(is_plain_tensor, tensors))


def can_fuse_gradient(call: LossCall, requires_grad_names: list[str]) -> bool:
    """Whether the call can use a `FusedLossAndGradient`."""
    name = call.inputs[0]
    if call.reduction == "none" or requires_grad_names != [name]:
        return False
    prediction = call.operands[name]
    return get_device_module(prediction).can_fuse_gradient(call, prediction)


def compute_gradients(
    call: LossCall, names: Sequence[str], grad_output: Tensor, saved: Saved
) -> list[Tensor]:
    """Return the gradients of the named inputs, in the layouts of `allocate_gradient`."""
    outputs = {
        get_gradient_name(name): allocate_gradient(call, call.operands[name], call.is_float64)
        for name in names
    }
    get_device_module(grad_output).fill_gradients(call, outputs, grad_output, saved)
    return list(outputs.values())


def fill_outputs(call: LossCall, outputs: dict[str, Tensor]) -> None:
    get_device_module(call.operands[call.inputs[0]]).fill_outputs(call, outputs)
