"""Make a model's head return deferred logits for one forward pass."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from crossent._adapters.torch.internals import has_forward_hooks
from crossent.transformers._deferred import DeferredLogits, ForwardState, LogitsExpression
from crossent.transformers._errors import raise_unsupported_head, raise_unsupported_model


def get_head(model: PreTrainedModel) -> nn.Module:
    """Return the head. It is not cached, because resizing and adapters replace it."""
    head = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    if not isinstance(head, nn.Module):
        raise_unsupported_model("get_output_embeddings() returns no head")
    return head


def get_class_count(head: nn.Module) -> int:
    widths = [module.out_features for module in head.modules() if isinstance(module, nn.Linear)]
    if not widths:
        raise_unsupported_head(f"its head, a {type(head).__name__}, contains no torch.nn.Linear")
    return max(widths)


class _DeferLinearMode(TorchFunctionMode):
    """Defers each `F.linear` with `class_count` outputs. Other operations run unchanged."""

    def __init__(self, head: nn.Module, forward_state: ForwardState) -> None:
        super().__init__()
        self.class_count = get_class_count(head)
        # FSDP frees the gathered parameters in a forward hook, before the loss has read them.
        self.must_copy = any(map(has_forward_hooks, head.modules()))
        self.forward_state = forward_state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.defer_linear if func is F.linear else func)(*args, **kwargs or {})

    def defer_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(weight) != self.class_count:
            return F.linear(input, weight, bias)
        for operand in (input, weight, bias):
            if operand is not None and type(operand) not in (Tensor, nn.Parameter):
                raise_unsupported_head(
                    f"its head multiplies a {type(operand).__name__}, not a plain tensor"
                )
        self.forward_state.check_grad_mode("its head")
        with torch.no_grad():
            # A zero-size matmul gives the output dtype, including under autocast.
            prototype = F.linear(input.new_empty(0, input.shape[-1]), weight[:0]).flatten()
        if self.must_copy:
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        return DeferredLogits(LogitsExpression(self.forward_state, input, weight, bias, prototype))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def defer_logits(head: nn.Module, forward_state: ForwardState) -> Callable[[], None]:
    """Wrap `head.forward` and return a function that restores it. Hooks and wrappers still run."""
    forward, own_forward, thread_id = head.forward, vars(head).get("forward"), threading.get_ident()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run_deferred_forward(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread_id:
            return forward(*args, **kwargs)
        with _DeferLinearMode(head, forward_state):
            return forward(*args, **kwargs)

    head.forward = run_deferred_forward
    return partial(restore_forward, head, own_forward)


def restore_forward(module: nn.Module, own_forward: Callable[..., Any] | None) -> None:
    """Restore the instance attribute `forward`, or delete it if `own_forward` is None."""
    if own_forward is None:
        del module.forward
    else:
        module.forward = own_forward
