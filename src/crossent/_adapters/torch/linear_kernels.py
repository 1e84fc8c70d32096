"""A linear loss by the Triton matmuls: an `autograd.Function` in eager mode, else two operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from crossent._adapters.torch import backward, devices, distributed, internals, launch
from crossent._adapters.torch.allocation import allocate_linear_results
from crossent._adapters.torch.call_spec import get_tensors
from crossent._adapters.torch.schema import (
    CALL_SCHEMA,
    TENSORS_INDEX,
    get_non_tensor_gradients,
    pack_call,
    pack_gradients,
    unpack_call,
    unpack_for_launch,
)
from crossent._backends import array_api
from crossent._backends.array_api_linear import build_counting_call
from crossent._backends.triton.linear import config, state
from crossent._backends.triton.linear.schedule import select_kind
from crossent._call import LinearCall
from crossent._formulas.weighting import divide_by_weight

# The forward operator's arguments before the packed call.
_LEADING_ARGUMENT_COUNT = 2


def has_matmul_kernels(hidden: Tensor, weight: Tensor) -> bool:
    # The tiles are sized for Hopper's shared memory, and float16 lacks the range for exp(logit).
    is_bfloat16 = hidden.dtype == weight.dtype == torch.bfloat16
    return (
        is_bfloat16
        and devices.has_kernels(hidden)
        and torch.cuda.get_device_properties(hidden.device).major == 9
    )


def is_supported(call: LinearCall) -> bool:
    hidden, weight = call.operands["hidden"], call.operands["weight"]
    return has_matmul_kernels(hidden, weight) and not call.is_float64 and config.is_supported(call)


def evaluate(call: LinearCall, *, is_eager: bool) -> Sequence[Tensor]:
    """Return outputs that start with the loss and the extras."""
    names = [n for n in call.inputs if call.operands[n].requires_grad and torch.is_grad_enabled()]
    # Saved-tensor hooks (checkpointing, offloading) could not free the buffers that forward holds.
    can_store = not internals.has_saved_tensor_hooks()
    if is_eager:
        return _EagerLinearLoss.apply(call, names, can_store, *get_tensors(call))  # type: ignore[no-any-return]
    return _forward_operator(" ".join(names), can_store, *pack_call(call))  # type: ignore[no-any-return]


def _get_shard(call: LinearCall) -> state.Shard | None:
    if not call.is_sharded:
        return None
    group = distributed.get_group(call)
    return state.Shard(group.rank(), group.size(), partial(distributed.all_reduce_sum, call))


def _run_forward(
    call: LinearCall, names: Sequence[str], *, can_store: bool, is_eager: bool
) -> tuple[list[Tensor], state.State]:
    """Return the loss and the extras, and the state for backward."""
    from crossent._backends.triton.linear.driver import run_forward

    hidden = call.operands["hidden"]
    problem = config.build_problem(call, names, can_store=can_store, is_eager=is_eager)
    # A row's factor is its sample weight: 0 if it is ignored, and NaN if its input is invalid.
    factors, weights = hidden.new_empty((2, *call.row_shape), dtype=torch.float64)
    devices.fill_outputs(build_counting_call(call), {"loss": factors, "row_weight": weights})
    scale = divide_by_weight(
        array_api.ArrayContext(call).ops, 1.0, array_api.compute_divisor(call, weights)
    )
    is_counted = factors != 0
    row_factors = torch.where(is_counted, factors * scale, 0.0)
    with torch.cuda.device_of(hidden):
        outputs, saved = run_forward(
            call, problem, is_counted.view(-1), row_factors.view(-1), _get_shard(call)
        )
    loss, *extras = (x.view(call.row_shape) for x in outputs.values())
    if "entropy" in call.extras:
        extras[0] = extras[0] * factors.float()
    # Detached, the results are not views, which autograd would not allow to be modified.
    return [
        x.detach() for x in (array_api.reduce_loss(call, loss * factors, weights), *extras)
    ], saved


def _run_backward(
    call: LinearCall,
    names: Sequence[str],
    saved: state.State,
    grad_loss: Tensor,
    grad_entropy: Tensor | None,
    *,
    is_eager: bool,
) -> list[Tensor]:
    from crossent._backends.triton.linear.driver import run_backward

    problem = config.build_problem(call, names, can_store=False, is_eager=is_eager)
    with torch.cuda.device_of(grad_loss):
        return run_backward(call, problem, saved, grad_loss, grad_entropy, _get_shard(call))


def _compute_gradients(
    ctx: Any,
    needs_input_grad: Sequence[bool],
    optional_grad_outputs: Sequence[Tensor | None],
    *,
    is_eager: bool,
) -> Sequence[Tensor | None]:
    """Return a gradient, or None, for each of the call's tensors."""
    # Backward consumes the large buffers, so a second backward recomputes them.
    saved, ctx.state = ctx.state, {name: ctx.state[name] for name in state.ROW_STATE_NAMES}
    optional_grad_outputs = optional_grad_outputs[: ctx.grad_output_count]
    grad_outputs = backward.materialize_grad_outputs(optional_grad_outputs)
    if not grad_outputs:
        return [None] * len(needs_input_grad)
    # If this is None, backward skips a pass over the exponentials.
    grad_entropy = optional_grad_outputs[1] if len(grad_outputs) > 1 else None

    def run_kernels(
        call: LinearCall, names: Sequence[str], grad_loss: Tensor, _: None
    ) -> list[Tensor]:
        if is_eager and launch.can_launch_directly(grad_outputs):
            return _run_backward(call, names, saved, grad_loss, grad_entropy, is_eager=True)
        # An operator may not modify its inputs, as backward does with an eager forward's buffers.
        inputs = ctx.state if is_eager else saved
        arguments = (
            " ".join(names),
            " ".join(inputs),
            list(inputs.values()),
            grad_loss,
            grad_entropy,
        )
        return _backward_operator(*arguments, *pack_call(call))  # type: ignore[no-any-return]

    return backward.compute_gradients(ctx, needs_input_grad, grad_outputs, run_kernels)


class _EagerLinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: LinearCall, names: list[str], can_store: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, ctx.state = _run_forward(call, names, can_store=can_store, is_eager=True)
        backward.save_linear_context(ctx, call, tensors, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        return None, None, None, *_compute_gradients(ctx, needed, grad_outputs, is_eager=True)


def _get_traced_layouts(names: str, can_store: bool, call: LinearCall) -> state.Layouts:
    problem = config.build_problem(call, names.split(), can_store=can_store, is_eager=False)
    return state.get_state_layouts(call, problem, select_kind(problem))


@torch.library.custom_op(
    "crossent::linear_forward",
    mutates_args=(),
    schema=f"(str grad_input_names, bool can_store, {CALL_SCHEMA}) -> Tensor[]",
)
def _forward_operator(names: str, can_store: bool, *packed: Any) -> list[Tensor]:
    call = unpack_for_launch(*packed)
    outputs, saved = _run_forward(call, names.split(), can_store=can_store, is_eager=False)
    return [*outputs, *saved.values()]


@_forward_operator.register_fake
def _allocate_forward_outputs(names: str, can_store: bool, *packed: Any) -> list[Tensor]:
    call = unpack_call(*packed)
    saved = state.allocate_tensors(call, _get_traced_layouts(names, can_store, call))
    return [*allocate_linear_results(call), *saved.values()]


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    names, can_store, *packed = inputs
    call = unpack_call(*packed)
    state_names = _get_traced_layouts(names, can_store, call)
    ctx.state = dict(zip(state_names, output[1 + len(call.extras) :], strict=True))
    backward.save_linear_context(ctx, call, packed[TENSORS_INDEX], output)
    ctx.non_tensor_gradients = get_non_tensor_gradients(packed)


def _differentiate_operator(ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[_LEADING_ARGUMENT_COUNT + TENSORS_INDEX]
    gradients = _compute_gradients(ctx, needed, grad_outputs, is_eager=False)
    return None, None, *pack_gradients(ctx, gradients)


_forward_operator.register_autograd(_differentiate_operator, setup_context=_set_up_context)


@torch.library.custom_op(
    "crossent::linear_backward",
    mutates_args=(),
    schema="(str grad_input_names, str state_names, Tensor[] state, Tensor grad_loss, "
    f"Tensor? grad_entropy, {CALL_SCHEMA}) -> Tensor[]",
)
def _backward_operator(
    names: str,
    state_names: str,
    tensors: list[Tensor],
    grad_loss: Tensor,
    grad_entropy: Tensor | None,
    *packed: Any,
) -> list[Tensor]:
    call = unpack_for_launch(*packed)
    saved = dict(zip(state_names.split(), tensors, strict=True))
    return _run_backward(call, names.split(), saved, grad_loss, grad_entropy, is_eager=False)


@_backward_operator.register_fake
def _allocate_gradients(names: str, *arguments: Any) -> list[Tensor]:
    operands = unpack_call(*arguments[4:]).operands
    return [operands[name].new_empty(operands[name].shape) for name in names.split()]
