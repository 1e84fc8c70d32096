"""Converting and rescaling the operands of a call. See `_adapters.Adapter`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossent._adapters import numpy as numpy_adapter
from crossent._adapters.torch import checks
from crossent._backends import rescaling
from crossent._call import Array, LossCall
from crossent._formulas.operands import WEIGHT_NAMES

_DTYPE_KINDS = (
    dict.fromkeys([torch.float64, torch.float32, torch.float16, torch.bfloat16], "float")
    | dict.fromkeys([torch.int8, torch.int16, torch.int32, torch.int64], "int")
    | dict.fromkeys([torch.uint8, torch.uint16, torch.uint32, torch.uint64], "int")
    | {torch.bool: "bool"}
)
_ARRAY_LIBRARY = rescaling.ArrayLibrary(torch, lambda x, dtype: x.to(dtype), lambda x: x.detach())


def get_dtype_kind(dtype: torch.dtype) -> str:
    return _DTYPE_KINDS.get(dtype, "")


def as_array(name: str, value: object, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        if isinstance(value, list | tuple | float | int):
            tensor = torch.tensor(value, device=like.device)
            if not tensor.is_floating_point():
                return tensor
            # The default dtype may be narrower than the compute dtype.
            dtype = torch.promote_types(tensor.dtype, like.dtype)
            dtype = torch.promote_types(dtype, torch.float32)
            if name in WEIGHT_NAMES and like.device.type != "mps":
                # Only the weights' ratios enter a mean, so they need not fit into float32.
                dtype = torch.float64
            return torch.tensor(value, dtype=dtype, device=like.device)
        return torch.as_tensor(np.array(numpy_adapter.as_array(name, value)), device=like.device)
    if value.dtype not in _DTYPE_KINDS or value.layout != torch.strided or value.is_nested:
        raise TypeError(
            f"{name} must be a dense tensor of real numbers, got {value.dtype} ({value.layout})."
        )
    checks.check_storage(name, value)
    if value is not like and value.device != like.device:
        if value.ndim:
            raise ValueError(
                f"{name} is on {value.device}, but the other input is on {like.device}."
            )
        return value.to(like.device)
    return value


def as_floats(name: str, value: object, like: Tensor) -> Tensor:
    tensor = as_array(name, value, like)
    if tensor.is_floating_point():
        return tensor
    checks.check_quantization(name, tensor)
    return tensor.to(torch.promote_types(like.dtype, torch.float32))


def to_numpy(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def rescale_weights(call: LossCall, *, reads_target: bool) -> dict[str, Any]:
    return rescaling.rescale_weights(call, _ARRAY_LIBRARY, reads_target=reads_target)
