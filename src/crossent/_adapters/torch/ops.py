"""The registered operators of a row loss, which tracers record and dispatch modes intercept.

Programs saved by torch.export refer to the operators' names and schemas, so those are fixed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from crossent._adapters.torch import backward, cpu, devices, internals, launch, transforms
from crossent._adapters.torch.allocation import allocate_gradient, get_loss_dtype
from crossent._adapters.torch.call_spec import CallSpec, get_requires_grad_names, get_tensors
from crossent._adapters.torch.schema import (
    CALL_SCHEMA,
    TENSORS_INDEX,
    get_non_tensor_gradients,
    pack_call,
    pack_gradients,
    unpack_call,
    unpack_for_launch,
)
from crossent._call import LossCall


def evaluate(call: LossCall) -> Tensor:
    """Call `crossent::loss`, which has its own derivative."""
    return _loss_operator(*pack_call(call))[0]  # type: ignore[no-any-return]


def evaluate_compiled(call: LossCall) -> Tensor:
    """Record `crossent::forward` and `crossent::gradients` in a compiled graph."""
    return _trace_operators(*pack_call(call))  # type: ignore[no-any-return]


def evaluate_transformed(call: LossCall) -> Tensor | tuple[Tensor, ...]:
    """Record the array operations of `transforms` in a compiled graph."""
    return _trace_array_operations(*pack_call(call))  # type: ignore[no-any-return]


def compute_gradients(
    call: LossCall, names: Sequence[str], grad_output: Tensor, saved: launch.Saved
) -> list[Tensor]:
    """`launch.compute_gradients`, through `crossent::gradients`."""
    if not isinstance(saved, Tensor):
        saved = torch.as_tensor(saved, dtype=get_loss_dtype(call), device=grad_output.device)
    return torch.ops.crossent.gradients(" ".join(names), grad_output, saved, *pack_call(call))  # type: ignore[no-any-return]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _trace_array_operations(*packed: Any) -> Tensor | tuple[Tensor, ...]:
    # Dynamo rejects a Function with a forward-mode rule, but AOTAutograd can trace it.
    return transforms.evaluate(unpack_call(*packed))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _trace_operators(*packed: Any) -> Tensor:
    call, tensors = unpack_call(*packed), packed[TENSORS_INDEX]
    fuse_gradient = (
        # CUDA graphs of a compiled function allow no allocation that the graph does not track.
        tensors[0].is_cpu
        and launch.can_fuse_gradient(call, get_requires_grad_names(call))
        and torch.is_grad_enabled()
        and not internals.has_saved_tensor_hooks()
    )
    return _CompiledLoss.apply(packed, fuse_gradient, *tensors)  # type: ignore[no-any-return]


class _CompiledLoss(torch.autograd.Function):
    """AOTAutograd traces through this, so the graph's operators need no autograd layer."""

    @staticmethod
    def forward(ctx: Any, packed: tuple[Any, ...], fuse_gradient: bool, *tensors: Tensor) -> Tensor:
        backward.save_context(ctx, unpack_call(*packed), tensors)
        loss, ctx.saved = torch.ops.crossent.forward(fuse_gradient, *packed)
        return loss  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        gradients = backward.compute_gradients(ctx, needed, [grad_output], compute_gradients)
        return None, None, *gradients


def _run_forward(fuse_gradient: bool, *packed: Any) -> list[Tensor]:
    """Return the loss, and the saved values for `_run_backward`.

    If `fuse_gradient` is true, store the input gradient in `saved.gradient`. It is a Python
    attribute, not an operator output, so the compiled graph does not track it. The graph would
    always scale an output in a separate pass, since it cannot test whether `grad_output` is 1.
    """
    call, like = unpack_for_launch(*packed), packed[TENSORS_INDEX][0]
    saved: launch.Saved
    if fuse_gradient:
        fused = cpu.FusedLossAndGradient(CallSpec(call))
        loss, saved, gradient = fused.run_forward(get_tensors(call))
    else:
        (loss, saved), gradient = launch.get_device_module(like).compute_loss(call), None
    if like.is_cpu:
        saved = loss.new_full((1,), saved)
    saved.gradient = gradient
    return [loss, saved]


def _allocate_forward_outputs(fuse_gradient: bool, *packed: Any) -> list[Tensor]:
    call, like = unpack_call(*packed), packed[TENSORS_INDEX][0]
    shape = call.row_shape if call.reduction == "none" else ()
    return [like.new_empty(shape, dtype=get_loss_dtype(call)), devices.allocate_saved(call, like)]


def _run_backward(
    names: str, grad_output: Tensor, saved: launch.Saved, *packed: Any
) -> list[Tensor]:
    gradient, saved.gradient = getattr(saved, "gradient", None), None
    if gradient is not None:
        gradient = cpu.FusedLossAndGradient.run_backward(gradient, grad_output)
    if gradient is not None:
        return [gradient]
    return launch.compute_gradients(unpack_for_launch(*packed), names.split(), grad_output, saved)


def _allocate_gradients(
    names: str, grad_output: Tensor, saved: Tensor, *packed: Any
) -> list[Tensor]:
    call = unpack_call(*packed)
    return [allocate_gradient(call, call.operands[name], call.is_float64) for name in names.split()]


def _define_operator(
    name: str,
    leading_schema: str,
    implementation: Callable[..., list[Tensor]],
    fake_implementation: Callable[..., list[Tensor]],
) -> None:
    """Omit the checks and autograd layer of `custom_op`, which take longer than a small kernel."""
    name, schema = f"crossent::{name}", f"({leading_schema}, {CALL_SCHEMA}) -> Tensor[]"
    torch.library.define(name, schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(name, "default", torch.compiler.disable(implementation))
    torch.library.register_fake(name, fake_implementation)


_define_operator("forward", "bool fuses", _run_forward, _allocate_forward_outputs)
_define_operator(
    "gradients", "str wanted, Tensor upstream, Tensor saved", _run_backward, _allocate_gradients
)

_loss_operator = torch.library.custom_op(
    "crossent::loss",
    lambda *packed: tuple(_run_forward(False, *packed)),
    mutates_args=(),
    schema=f"({CALL_SCHEMA}) -> (Tensor, Tensor)",
)
_loss_operator.register_fake(lambda *packed: tuple(_allocate_forward_outputs(False, *packed)))


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, saved = output
    ctx.mark_non_differentiable(saved)
    backward.save_context(ctx, unpack_call(*inputs), [*inputs[TENSORS_INDEX], saved])
    ctx.non_tensor_gradients = get_non_tensor_gradients(inputs)


def _differentiate_operator(ctx: Any, grad_output: Tensor, grad_saved: Tensor) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[TENSORS_INDEX]
    gradients = backward.compute_gradients(ctx, needed, [grad_output], compute_gradients)
    return pack_gradients(ctx, gradients)


_loss_operator.register_autograd(_differentiate_operator, setup_context=_set_up_context)
