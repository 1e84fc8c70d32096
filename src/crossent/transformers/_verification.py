"""Compare the patched and original losses on a few tokens, to detect errors before training."""

import copy
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from crossent._adapters.torch.internals import TorchDispatchMode, is_mutating_operator
from crossent.transformers._errors import raise_unsupported_model
from crossent.transformers._forward import run_without_logits

_TOKEN_COUNT = 8


class _ReadOnlyMode(TorchDispatchMode):
    """Raises if an operation would modify one of the given tensors in place."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.addresses = {x.untyped_storage().data_ptr() for x in tensors} - {0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_in_place = is_mutating_operator(func) and isinstance(args[0], Tensor)
        if is_in_place and args[0].untyped_storage().data_ptr() in self.addresses:
            raise RuntimeError("Verification must not modify the model's tensors.")
        return func(*args, **kwargs or {})


def verify_patched_loss(model: PreTrainedModel, class_count: int) -> None:
    """Raise `UnsupportedModelError` if the patch changes the loss on test tokens.

    The check is skipped if the model cannot run on `input_ids` alone. Every later call still
    rejects unsupported operations.
    """
    tensors = [*model.parameters(), *model.buffers()]
    # Sharded parameters would need the other processes, and offloaded ones a copy.
    if any(x.is_meta or type(x.data) is not Tensor for x in tensors):
        return
    device = tensors[0].device
    tokens = torch.arange(1, _TOKEN_COUNT + 1, device=device)[None] % class_count
    inputs = {"input_ids": tokens, "labels": tokens, "return_dict": True}
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False

    def compute_loss(forward: Callable[[], Any]) -> float:
        devices = [] if device.type == "cpu" else [device]
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
            return float(forward().loss)

    try:
        # Some models replace submodules for a short input, so run a copy that shares the tensors.
        model_copy = copy.deepcopy(model, {id(x): x for x in tensors})
        model_copy.eval()  # type: ignore[no-untyped-call]
        forward = partial(type(model_copy).forward, model_copy)
        with _ReadOnlyMode(tensors):
            original_loss = compute_loss(partial(forward, **inputs))
    except Exception:
        return
    patched_loss = compute_loss(partial(run_without_logits, model_copy, forward, (), inputs))
    # The original model rounds its logits to its dtype. The linear loss does not.
    dtypes = {x.dtype for x in model.parameters() if x.is_floating_point()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    tolerance = max(1e-3, *(4 * torch.finfo(dtype).eps for dtype in dtypes))
    max_error = tolerance * max(1, abs(original_loss))
    if math.isfinite(original_loss) and not abs(patched_loss - original_loss) <= max_error:
        raise_unsupported_model(
            f"on test tokens it is {original_loss:.6g} with them and {patched_loss:.6g} without"
        )
