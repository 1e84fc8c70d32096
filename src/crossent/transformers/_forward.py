"""Run one forward pass that returns the token accuracy instead of the logits."""

from collections.abc import Callable
from dataclasses import field, make_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from crossent.transformers._deferred import DeferredLogits, ForwardState
from crossent.transformers._errors import raise_unsupported_head, raise_unsupported_model
from crossent.transformers._head import defer_logits, get_head


def run_without_logits(
    model: PreTrainedModel,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    forward_state = ForwardState(torch.is_grad_enabled())
    if (token_count := kwargs.get("num_items_in_batch")) is not None:
        # With no tokens the model would compute 0/0. Pass it 1 instead, and pass divisor=0 to the
        # linear loss, which accepts that only if every token is ignored.
        kwargs = kwargs | {"num_items_in_batch": token_count + (token_count == 0)}
        forward_state.divisor = (token_count != 0) * 1.0
    restore_head = defer_logits(get_head(model), forward_state)
    try:
        output = forward(*args, **kwargs)
    finally:
        restore_head()
    if forward_state.token_accuracy is None:
        raise_unsupported_head("no F.linear output of its head reaches a cross-entropy")
    return _replace_logits(output, forward_state.token_accuracy)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _replace_logits(output: Any, token_accuracy: Tensor) -> Any:
    def drop_deferred(value: Any) -> Any:
        return None if isinstance(value, DeferredLogits) else value

    if isinstance(output, ModelOutput):
        values = {name: drop_deferred(value) for name, value in output.items()}
        return _build_output(type(output), values | {"token_accuracy": token_accuracy})
    if type(output) is not tuple:
        raise_unsupported_model(
            f"it returns them in a {type(output).__name__}, not a ModelOutput or a tuple"
        )
    return (*map(drop_deferred, output), token_accuracy)


def _build_output(output_type: type, values: dict[str, Any]) -> Any:
    return _add_accuracy_field(output_type)(**values)


@cache
def _add_accuracy_field(output_type: type) -> type:
    """Subclass `output_type` to add `token_accuracy`, since DDP and FSDP copy only fields."""
    return make_dataclass(
        output_type.__name__,
        [("token_accuracy", Tensor | None, field(default=None))],
        bases=(output_type,),
        # Pickle cannot find this class by name.
        namespace={"__reduce__": lambda self: (_build_output, (output_type, dict(self)))},
    )
