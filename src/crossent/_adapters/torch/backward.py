"""The backward pass that the eager routes and the registered operators share."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from crossent._adapters.torch import checks, transforms
from crossent._adapters.torch.call_spec import CallSpec
from crossent._adapters.torch.internals import is_plain_backward
from crossent._call import LinearCall, LossCall


def save_context(ctx: Any, call: LossCall, tensors: Sequence[Tensor]) -> None:
    """Save the call for `compute_gradients`. `tensors` may end with forward's saved values."""
    ctx.save_for_backward(*tensors)
    # A second reference to the tensors would outlive backward, and defeat checkpointing.
    ctx.spec = CallSpec(call)


def compute_gradients(
    ctx: Any,
    needs_input_grad: Sequence[bool],
    grad_outputs: Sequence[Tensor],
    run_kernels: Callable[[Any, Sequence[str], Tensor, Any], list[Tensor]],
) -> list[Tensor | None]:
    """Return a gradient, or None, for each of the call's tensors.

    `run_kernels(call, names, grad_loss, saved)` computes the first derivatives in `call.inputs`.
    Array operations compute the other operands' gradients, and all of them if this backward is
    differentiated or batched.
    """
    # Checkpointing allows only one read of `saved_tensors`.
    tensors, names = ctx.saved_tensors, ctx.spec.tensor_names
    checks.check_storages(names, tensors)
    checks.check_storages(repeat("grad_output"), grad_outputs)
    saved = tensors[-1] if len(tensors) > len(names) else getattr(ctx, "saved", None)
    call = ctx.spec.bind_tensors(tensors[: len(names)])
    grad_input_names = [n for n, needed in zip(names, needs_input_grad, strict=True) if needed]
    supported_names = call.inputs if all(map(is_plain_backward, grad_outputs)) else ()
    gradients: dict[str, Tensor] = {}
    if kernel_names := [name for name in grad_input_names if name in supported_names]:
        results = run_kernels(call, kernel_names, grad_outputs[0], saved)
        gradients.update(zip(kernel_names, results, strict=True))
    if other_names := [name for name in grad_input_names if name not in gradients]:
        gradients.update(transforms.compute_gradients(call, other_names, grad_outputs))
    return [gradients.get(name) for name in names]


def save_linear_context(
    ctx: Any, call: LinearCall, tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """Of a linear call's `outputs`, only the loss and the entropy are differentiable."""
    save_context(ctx, call, tensors)
    ctx.grad_output_count = 2 if "entropy" in call.extras else 1
    ctx.mark_non_differentiable(*outputs[ctx.grad_output_count :])
    # Else autograd would allocate zeros for every unused output, buffers and gradients included.
    ctx.set_materialize_grads(False)


def materialize_grad_outputs(grad_outputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Replace each None with zeros. Return an empty list if all are None."""
    like = next((x for x in grad_outputs if x is not None), None)
    if like is None:
        return []
    return [torch.zeros_like(like) if x is None else x for x in grad_outputs]
