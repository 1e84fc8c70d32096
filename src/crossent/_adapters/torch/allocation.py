"""Uninitialized output tensors, for the kernels and for the operators' fake implementations."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from crossent._call import LinearCall, LossCall

CPU = torch.device("cpu")
# From this size on, page faults cost more than the system call that requests huge pages.
_MIN_HUGE_PAGE_BYTES = 1 << 22


def get_loss_dtype(call: LossCall) -> torch.dtype:
    return torch.float64 if call.is_float64 else torch.float32


def allocate_gradient(call: LossCall, like: Tensor, is_float64: bool) -> Tensor:
    """Return a tensor for the gradient of the input `like`, with the call's shape."""
    if like.shape != call.shape:
        # Autograd sums over the broadcast dimensions, and only then rounds to the input's dtype.
        return like.new_empty(call.shape, dtype=torch.float64 if is_float64 else torch.float32)
    gradient = torch.empty_like(like)
    return _request_huge_pages(gradient) if type(gradient) is Tensor and like.is_cpu else gradient


def allocate_on_cpu(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _request_huge_pages(torch.empty(shape, dtype=dtype, device=CPU))


def allocate_linear_results(call: LinearCall) -> list[Tensor]:
    """Return tensors for the loss and the extras."""
    dtype, hidden = get_loss_dtype(call), call.operands["hidden"]
    layouts = [(call.row_shape if call.reduction == "none" else (), dtype)]
    layouts += [(call.row_shape, torch.int64 if n == "prediction" else dtype) for n in call.extras]
    return [hidden.new_empty(shape, dtype=dtype) for shape, dtype in layouts]


def _request_huge_pages(tensor: Tensor) -> Tensor:
    """Faulting in small pages would take longer than a kernel. The request is only a hint."""
    if sys.platform == "linux" and tensor.nbytes >= _MIN_HUGE_PAGE_BYTES:
        offset = -tensor.data_ptr() % mmap.PAGESIZE
        _load_madvise()(tensor.data_ptr() + offset, tensor.nbytes - offset, mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _load_madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise
