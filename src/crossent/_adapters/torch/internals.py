"""Every use of a private PyTorch name. tests/adapters/test_torch_internals.py tests each one.

The predicates on the cached eager route are defined here whole, to save a Python call each.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn._reduction import legacy_get_string
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

if TYPE_CHECKING:
    from torch.utils.flop_counter import FlopCounterMode

# The shared library through which the symbols of PyTorch's OpenMP runtime resolve.
EXTENSION_PATH: str = torch._C.__file__

get_legacy_reduction = legacy_get_string
tree_leaves = _pytree.tree_leaves
disable_subclass_torch_function = torch._C.DisableTorchFunctionSubclass

_PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_transformed() -> bool:
    """Whether a torch.func transform or forward-mode autodiff is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a tracer or a dispatch mode is active. Neither would see a direct kernel launch."""
    return bool(is_compiling() or torch._C._len_torch_dispatch_stack())


def is_plain_tensor(tensor: Tensor) -> bool:
    """Whether it is neither a subclass, a lazily negated view nor a zero tensor without memory."""
    return type(tensor) in _PLAIN_TYPES and not (tensor.is_neg() or tensor._is_zerotensor())


def is_plain_backward(grad_output: Tensor) -> bool:
    """Whether this backward is not itself differentiated, and `grad_output` is not batched."""
    is_differentiated = torch.is_grad_enabled() or forward_ad._current_level >= 0
    return not is_differentiated and torch._C._has_storage(grad_output)


def has_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks are active, as under checkpointing or offloading."""
    if is_compiling():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def has_python_dispatch(value: object) -> bool:
    """Whether `value` is of a tensor subclass that defines `__torch_dispatch__`."""
    return getattr(value, "_python_dispatch", False)


def has_freed_storage(tensor: Tensor) -> bool:
    """Whether the tensor has elements, but its storage has been resized to 0."""
    if tensor._python_dispatch or not torch._C._has_storage(tensor):  # type: ignore[attr-defined]
        return False
    is_empty = not tensor.untyped_storage().nbytes()
    return is_empty and tensor.numel() > 0 and not tensor._is_zerotensor()


def make_wrapper_subclass[T: Tensor](
    cls: type[T], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> T:
    """Return an instance of `cls` that has a tensor's metadata, but no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether `module` itself, excluding its submodules, has a forward hook."""
    return bool(module._forward_hooks)


def is_mutating_operator(operator: torch._ops.OpOverload) -> bool:
    """Whether the operator's schema declares that it writes to an argument."""
    return operator._schema.is_mutable


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return the C implementation of `function.apply`, without the Python layer for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def enable_forward_mode() -> AbstractContextManager[None]:
    """Enable forward-mode autodiff inside a `jvp` rule, where PyTorch disables it."""
    return forward_ad._set_fwd_grad_enabled(True)


def get_primal(tensor: Tensor) -> Tensor:
    """`unpack_dual` has no batching rule, so it is applied inside any `vmap` wrappers."""
    if not _functorch.is_batchedtensor(tensor):
        return forward_ad.unpack_dual(tensor).primal  # type: ignore[no-any-return]
    batch_dim, level = _functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)
    primal = get_primal(_functorch.get_unwrapped(tensor))
    return _functorch._add_batch_dim(primal, batch_dim, level)


def is_onednn_enabled() -> bool:
    return torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()


def matmul_onednn(a: Tensor, b: Tensor) -> Tensor:
    """Return a·b from oneDNN, through the operator that Inductor uses."""
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")  # type: ignore[no-any-return]


def get_active_flop_counters() -> list["FlopCounterMode"]:
    # Deferred, because `flop_counter` imports Triton.
    from torch.utils.flop_counter import _FlopCounterMode

    modes = _get_current_dispatch_mode_stack()
    return [mode.counter for mode in modes if isinstance(mode, _FlopCounterMode)]
