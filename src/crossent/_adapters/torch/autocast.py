"""The dtypes of the linear losses' matmuls under autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from crossent._call import LinearCall


def needs_cast(call: LinearCall) -> bool:
    """Whether CUDA autocast applies to the call. CPU autocast does not change a linear loss."""
    is_on_cuda: bool = call.operands["hidden"].is_cuda
    return is_on_cuda and torch.is_autocast_enabled("cuda") and not call.is_float64


def cast_matmul_inputs(call: LinearCall) -> LinearCall:
    dtype = torch.get_autocast_dtype("cuda")
    inputs = {name: call.operands[name].to(dtype) for name in ("hidden", "weight")}
    return call.with_operands(call.operands | inputs)


def disable_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Disable autocast on the tensor's device type, if that type supports autocast."""
    device_type = tensor.device.type
    if not torch.amp.is_autocast_available(device_type):
        return nullcontext()
    return torch.autocast(device_type, enabled=False)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return a·b, without autocast's rounding to half precision."""
    if a.is_cpu and torch.is_autocast_enabled("cpu"):
        # Backward may run under autocast too, which leaves only float64 unchanged. On a GPU the
        # kernels' gradient products have half-precision operands as well.
        return (a.double() @ b.double()).to(a.dtype)
    with disable_autocast(a):
        return a @ b
