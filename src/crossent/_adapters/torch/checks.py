"""Errors for tensors whose memory does not hold their values."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from crossent._adapters.torch.internals import has_freed_storage, has_python_dispatch
from crossent._call import LossCall

# A freed storage starts at address 0, so its tensors' data pointers are their byte offsets.
_MAX_OFFSET_BYTES = 2**40


def check_storage(name: str, tensor: Tensor) -> None:
    """Raise if the storage has been resized to 0, which is how FSDP frees a parameter."""
    if torch.compiler.is_compiling():
        return
    tensor = torch.func.debug_unwrap(tensor)
    if has_freed_storage(tensor):
        raise RuntimeError(
            f"{name} has shape {tuple(tensor.shape)}, but its storage has been freed. With FSDP, "
            "compute the loss and its gradients while the parameters are gathered."
        )


def check_storages(names: Iterable[str], tensors: Iterable[Tensor]) -> None:
    for name, tensor in zip(names, tensors, strict=False):
        check_storage(name, tensor)


def check_pointers(names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    """A faster `check_storages`, for plain tensors on the CPU or CUDA."""
    for tensor in tensors:
        if tensor.data_ptr() < _MAX_OFFSET_BYTES:
            return check_storages(names, tensors)


def check_quantization(name: str, tensor: Tensor) -> None:
    """Raise for a parameter subclass with integer values, whose scales are stored separately."""
    is_subclass = isinstance(tensor, torch.nn.Parameter) and type(tensor) is not torch.nn.Parameter
    if is_subclass and name == "weight" and not tensor.is_floating_point():
        raise _create_subclass_error({name: tensor})


@contextmanager
def explain_subclass_errors(call: LossCall) -> Iterator[None]:
    """Name the tensor subclass whose `__torch_dispatch__` rejects crossent's operator."""
    try:
        yield
    except (NotImplementedError, TypeError) as error:
        subclasses = {name: x for name, x in call.operands.items() if has_python_dispatch(x)}
        if not subclasses:
            raise
        raise _create_subclass_error(subclasses) from error


def _create_subclass_error(tensors: dict[str, Tensor]) -> TypeError:
    description = " and ".join(f"{name} is a {type(x).__name__}" for name, x in tensors.items())
    return TypeError(
        f"{description}, which crossent's kernels cannot read. Pass a plain floating-point tensor, "
        "for example from dequantize() or full_tensor()."
    )
