"""The formulas as array operations, for torch.func, forward mode and higher derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from crossent._adapters.torch import autocast, checks, internals
from crossent._adapters.torch.call_spec import CallSpec
from crossent._backends import array_api, array_api_linear
from crossent._call import LinearCall, LossCall
from crossent._formulas.context import get_gradient_name


def evaluate(call: LossCall) -> Tensor | tuple[Tensor, ...]:
    if call.is_sharded:
        raise NotImplementedError(
            "process_group supports only reverse-mode first derivatives in logits, or in hidden, "
            "weight and bias."
        )
    if "max_scratch_bytes" in call.operands:
        raise ValueError(
            "max_scratch_bytes allows only reverse-mode first derivatives in hidden, weight and "
            "bias. torch.func, forward mode and other derivatives materialize the full logits."
        )
    if isinstance(call, LinearCall):
        losses, weights, *extras = array_api_linear.evaluate_chunk(
            call, {}, _evaluate_rows, autocast.matmul
        )
    else:
        (losses, weights), extras = _evaluate_rows(call), []
    loss: Tensor = array_api.reduce_loss(call, losses, weights)
    return (loss, *extras) if extras else loss


def compute_gradients(
    call: LossCall, names: Sequence[str], grad_outputs: Sequence[Tensor]
) -> dict[str, Tensor]:
    """`grad_outputs` are those of the loss and, if the call returns one, of the entropy."""

    def compute_differentiable_outputs(call: LossCall) -> list[Tensor]:
        result = evaluate(call)
        return list(result[: len(grad_outputs)]) if isinstance(result, tuple) else [result]

    return _compute_vjp(call, names, compute_differentiable_outputs, grad_outputs)


def _evaluate_rows(call: LossCall) -> tuple[Tensor, Tensor]:
    """Return each row's loss and weight, with the formula's analytic derivatives."""
    inputs = call.inputs
    # Upcast outside the Function, so that a half-precision gradient is rounded once, at the end.
    tensors = [
        x.to(torch.promote_types(x.dtype, torch.float32)) if name in inputs else x
        for name, x in call.operands.items()
        if isinstance(x, Tensor)
    ]
    return _RowLosses.apply(CallSpec(call), *tensors)  # type: ignore[no-any-return]


def _run_formula(call: LossCall) -> tuple[Tensor, Tensor]:
    """Return each row's loss and weight, from array operations that autodiff can trace."""
    loss, weight, *_ = array_api.evaluate(call, is_differentiated=True)
    return loss.clone(), weight.clone()


def _compute_vjp(
    call: LossCall,
    names: Sequence[str],
    function: Callable[[LossCall], Sequence[Tensor]],
    grad_outputs: Sequence[Tensor],
) -> dict[str, Tensor]:
    """Return the vector-Jacobian product of `function(call)` for each named operand."""

    def compute_outputs(primals: dict[str, Tensor]) -> list[Tensor]:
        return list(function(call.with_operands(call.operands | primals)))

    primals = {name: call.operands[name] for name in names}
    if not internals.has_saved_tensor_hooks():
        return dict(torch.func.vjp(compute_outputs, primals)[1](list(grad_outputs))[0])
    # torch.func raises under saved-tensor hooks.
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad():
        # With views, a tensor that is passed as two arguments gets a separate gradient for each.
        primals = {name: x.view_as(x) for name, x in primals.items()}
        pairs = zip(compute_outputs(primals), grad_outputs, strict=True)
        outputs, cotangents = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        gradients = torch.autograd.grad(
            outputs,
            list(primals.values()),
            cotangents,
            create_graph=is_differentiated,
            materialize_grads=True,
        )
    return dict(zip(names, gradients, strict=True))


def _compute_analytic_gradients(
    call: LossCall, names: Sequence[str]
) -> tuple[array_api.Evaluation, list[str], list[str]]:
    """Return the evaluation, the names whose gradients it holds, and those left to autodiff."""
    analytic_names = [name for name in names if name in call.inputs]
    output_names = [get_gradient_name(name) for name in analytic_names]
    evaluation = array_api.evaluate(call, output_names, is_differentiated=True)
    return evaluation, analytic_names, [name for name in names if name not in analytic_names]


class _RowLosses(torch.autograd.Function):
    """Each row's loss and weight. Autodiff of the loss itself would be inaccurate in the tails."""

    generate_vmap_rule = True

    @staticmethod
    def forward(spec: CallSpec, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return _run_formula(spec.bind_tensors(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.spec, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        names, tensors = ctx.spec.tensor_names, ctx.saved_tensors
        checks.check_storages(names, tensors)
        call = ctx.spec.bind_tensors(tensors)
        grad_input_names = [
            name for name, needed in zip(names, ctx.needs_input_grad[1:], strict=True) if needed
        ]
        evaluation, analytic_names, autodiff_names = _compute_analytic_gradients(
            call, grad_input_names
        )
        cotangents = [torch.zeros_like(evaluation.loss) if x is None else x for x in grad_outputs]
        grad_loss = array_api.expand_class_axis(
            call, array_api.mask_ignored_rows(evaluation, cotangents[0])
        )
        gradients = {
            name: (gradient * grad_loss).sum_to_size(call.operands[name].shape)
            for name, gradient in zip(analytic_names, evaluation.outputs, strict=True)
        }
        if autodiff_names:
            gradients |= _compute_vjp(call, autodiff_names, _run_formula, cotangents)
        return None, *(gradients.get(name) for name in names)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, Tensor]:
        named_tangents = zip(ctx.spec.tensor_names, tangents[1:], strict=True)
        nonzero_tangents = {name: x for name, x in named_tangents if x is not None}
        # With forward mode disabled, the tangent of an outer level would be zero.
        with internals.enable_forward_mode():
            call = ctx.spec.bind_tensors([internals.get_primal(x) for x in ctx.saved_tensors])
            evaluation, analytic_names, autodiff_names = _compute_analytic_gradients(
                call, list(nonzero_tangents)
            )
            loss_tangent, weight_tangent = zeros = [torch.zeros_like(x) for x in evaluation[:2]]
            if autodiff_names:
                # A VJP is linear in its cotangents, so its own VJP is the JVP.
                compute_vjp = partial(_compute_vjp, call, autodiff_names, _run_formula)
                compute_jvp = torch.func.vjp(compute_vjp, zeros)[1]
                ((loss_tangent, weight_tangent),) = compute_jvp(
                    {name: nonzero_tangents[name] for name in autodiff_names}
                )
            for name, gradient in zip(analytic_names, evaluation.outputs, strict=True):
                product = gradient * nonzero_tangents[name]
                product = product if call.axis is None else product.sum(call.axis)
                loss_tangent = loss_tangent + array_api.mask_ignored_rows(evaluation, product)
        return loss_tangent, weight_tangent
