"""The eager route of a row loss: an `autograd.Function` that launches the kernels directly."""

from typing import Any

import torch
from torch import Tensor

from crossent._adapters.torch import backward, checks, launch
from crossent._adapters.torch.call_spec import CallSpec, get_requires_grad_names
from crossent._adapters.torch.internals import (
    get_direct_apply,
    has_saved_tensor_hooks,
    is_plain_backward,
    is_plain_tensor,
    is_traced,
)
from crossent._call import LossCall


class EagerPlan:
    """Every decision about a call that does not depend on its tensors' values, on any device."""

    def __init__(self, call: LossCall) -> None:
        self.spec = CallSpec(call)
        self.requires_grad_names = get_requires_grad_names(call)
        prediction = call.operands[call.inputs[0]]
        self.has_pointers = prediction.is_cpu or prediction.is_cuda
        self.device_module = launch.get_device_module(prediction)
        self.fused: launch.FusedLossAndGradient | None = None
        if launch.can_fuse_gradient(call, self.requires_grad_names):
            self.fused = self.device_module.FusedLossAndGradient(self.spec)

    def evaluate(self, tensors: list[Tensor]) -> Tensor:
        if self.has_pointers:
            checks.check_pointers(self.spec.tensor_names, tensors)
        if self.requires_grad_names and torch.is_grad_enabled():
            return _apply_eager_loss(self, *tensors)
        return self.device_module.compute_loss(self.spec.bind_tensors(tensors))[0]


class _EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: EagerPlan, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.spec = plan.spec
        # Do not precompute the gradient under saved-tensor hooks (checkpointing, offloading): it
        # is stored on `ctx`, where the hooks cannot free it.
        if plan.fused and not has_saved_tensor_hooks():
            ctx.fused = plan.fused
            loss, ctx.saved, ctx.fused_state = plan.fused.run_forward(tensors)
        else:
            loss, ctx.saved = plan.device_module.compute_loss(plan.spec.bind_tensors(tensors))
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        can_launch = is_plain_tensor(grad_output) and not is_traced()
        # The caller takes ownership of the precomputed gradient, so a second backward recomputes.
        state, ctx.fused_state = getattr(ctx, "fused_state", None), None
        if state is not None and can_launch and is_plain_backward(grad_output):
            gradient = ctx.fused.run_backward(state, grad_output, ctx)
            if gradient is not None:
                return tuple([gradient if needed else None for needed in ctx.needs_input_grad])
        run_kernels = launch.compute_gradients
        if not can_launch:
            # Deferred, because registering the operators imports PyTorch's compiler.
            from crossent._adapters.torch.ops import compute_gradients as run_kernels
        needs_input_grad = ctx.needs_input_grad[1:]
        return None, *backward.compute_gradients(ctx, needs_input_grad, [grad_output], run_kernels)


# torch.func never takes this route, so its part of `Function.apply` is skipped.
_apply_eager_loss = get_direct_apply(_EagerLoss)
