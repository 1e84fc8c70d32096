"""A linear loss by the chunk loop: an `autograd.Function` in eager mode, else an operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossent._adapters.torch import backward, distributed, internals, launch
from crossent._adapters.torch.allocation import (
    allocate_linear_results,
    allocate_on_cpu,
    get_loss_dtype,
)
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
from crossent._backends import linear as chunk_loop
from crossent._call import LinearCall, LossCall

_HALF_DTYPES = torch.float16, torch.bfloat16
# oneDNN compiles code for each new shape, which takes longer than a smaller matmul.
_MIN_ONEDNN_MULTIPLY_COUNT = 2**24
# The operator's arguments before the packed call.
_LEADING_ARGUMENT_COUNT = 3


def _should_use_onednn(a: Tensor, b: Tensor) -> bool:
    """On AMD processors, oneDNN's matmul is twice as fast as MKL's, which `torch.mm` uses."""
    return (
        a.is_cpu
        and a.dtype == torch.float32
        and a.numel() * b.shape[1] >= _MIN_ONEDNN_MULTIPLY_COUNT
        and torch.backends.mkl.is_available()
        and internals.is_onednn_enabled()
    )


class _TorchLinearBackend(chunk_loop.LinearBackend):
    def __init__(self, call: LinearCall) -> None:
        super().__init__(call)
        hidden, weight = call.operands["hidden"], call.operands["weight"]
        self.is_host = hidden.is_cpu
        if hidden.is_cuda:
            self.chunk_scale = 13  # About a gibibyte.
            # Only CUDA accumulates half-precision products in float32. Other devices upcast.
            supports_bfloat16 = torch.cuda.get_device_capability(hidden.device) >= (8, 0)
            is_half = hidden.dtype == weight.dtype and hidden.dtype in _HALF_DTYPES
            is_supported = supports_bfloat16 or hidden.dtype == torch.float16
            if is_half and is_supported and not call.is_float64:
                self.matmul_dtype = hidden.dtype

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return allocate_on_cpu(shape, dtype) if self.is_host else super().empty(shape, dtype)

    def write_outputs(self, call: LossCall, outputs: dict[str, Tensor]) -> None:
        if call.is_sharded and call.formula != "counted_rows":
            call = distributed.all_reduce_row_statistics(call)
        launch.fill_outputs(call, outputs)

    def write_product(self, a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
        if _should_use_onednn(a, b):
            if a.stride(0) == 1 and a.numel() > b.numel() + out.numel():
                # oneDNN would copy `a` to transpose it, and `b` and `out` are smaller to copy.
                a, b, out = b.T, a.T, out.T
            # For padded rows, oneDNN falls back to code that is ten times slower.
            b = b if b.T.is_contiguous() else b.contiguous()
            (out.add_ if add else out.copy_)(internals.matmul_onednn(a, b))
            return
        options: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
        if add:
            torch.addmm(out, a, b, out=out, **options)
        else:
            torch.mm(a, b, out=out, **options)


def evaluate(call: LinearCall, *, is_eager: bool) -> Sequence[Tensor]:
    """Return outputs that start with the loss and the extras."""
    precomputed_grad_names = []
    # Precomputed gradients are stored on `ctx`, where saved-tensor hooks cannot free them.
    has_saved_tensor_hooks = internals.has_saved_tensor_hooks()
    if call.reduction != "none" and torch.is_grad_enabled() and not has_saved_tensor_hooks:
        precomputed_grad_names = [name for name in call.inputs if call.operands[name].requires_grad]
    if is_eager:
        return _EagerLinearLoss.apply(call, precomputed_grad_names, *get_tensors(call))  # type: ignore[no-any-return]
    return _linear_operator(" ".join(precomputed_grad_names), None, None, *pack_call(call))  # type: ignore[no-any-return]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_chunk_loop(
    call: LinearCall,
    grad_input_names: Sequence[str],
    grad_loss: Tensor | None,
    grad_entropy: Tensor | None,
) -> list[Tensor]:
    """Return the loss, the extras, a scale, and the named gradients before that scale."""
    grad_outputs = {} if grad_loss is None else {"grad_output": grad_loss}
    if grad_entropy is not None:
        grad_outputs = {"grad_loss": grad_outputs["grad_output"], "grad_entropy": grad_entropy}
    backend = _TorchLinearBackend(call)
    results, gradients, scale = chunk_loop.evaluate_in_chunks(
        call, backend, grad_input_names, grad_outputs
    )
    # Detached, the outputs are not views, which autograd would not allow to be modified.
    return [x.detach() for x in (*results, scale, *gradients)]


def _save_context(
    ctx: Any,
    call: LinearCall,
    tensors: Sequence[Tensor],
    precomputed_grad_names: list[str],
    outputs: list[Tensor],
) -> None:
    """`outputs` are those of `_run_chunk_loop`."""
    backward.save_linear_context(ctx, call, tensors, outputs)
    scale, *gradients = outputs[1 + len(call.extras) :]
    ctx.precomputed = dict(zip(precomputed_grad_names, gradients, strict=True)), scale


def _compute_gradients(
    ctx: Any,
    needs_input_grad: Sequence[bool],
    optional_grad_outputs: Sequence[Tensor | None],
    *,
    is_eager: bool,
) -> Sequence[Tensor | None]:
    """Return a gradient, or None, for each of the call's tensors."""
    # The caller takes ownership of the precomputed gradients, so a second backward recomputes.
    (precomputed, precomputed_scale), ctx.precomputed = ctx.precomputed, ({}, None)
    grad_outputs = backward.materialize_grad_outputs(optional_grad_outputs[: ctx.grad_output_count])
    if not grad_outputs:
        return [None] * len(needs_input_grad)

    def run_kernels(
        call: LinearCall, names: Sequence[str], grad_loss: Tensor, saved: None
    ) -> list[Tensor]:
        if list(precomputed) == names:
            scale, gradients = precomputed_scale, list(precomputed.values())
        else:
            grad_rows = grad_loss if call.reduction == "none" else None
            grad_entropy = grad_outputs[1] if "entropy" in call.extras else None
            if is_eager and launch.can_launch_directly(grad_outputs):
                outputs = _run_chunk_loop(call, names, grad_rows, grad_entropy)
            else:
                packed = pack_call(call)
                outputs = _linear_operator(" ".join(names), grad_rows, grad_entropy, *packed)
            scale, *gradients = outputs[1 + len(call.extras) :]
        scale = scale if call.reduction == "none" else scale * grad_loss
        if call.is_sharded and "hidden" in names:
            distributed.all_reduce_sum(call, gradients[names.index("hidden")])
        # A tracer may hold a reference to the operator's outputs, so those are not modified.
        return [
            _scale_gradient(gradient, scale, call.operands[name].dtype, in_place=is_eager)
            for name, gradient in zip(names, gradients, strict=True)
        ]

    return backward.compute_gradients(ctx, needs_input_grad, grad_outputs, run_kernels)


def _scale_gradient(
    gradient: Tensor, scale: Tensor, dtype: torch.dtype, *, in_place: bool
) -> Tensor:
    if not in_place:
        return (gradient * scale).to(dtype)
    if gradient.is_cpu or gradient.dtype == dtype:
        return gradient.mul_(scale).to(dtype)
    # This scales and converts in one pass. On the CPU it would make a float32 copy.
    return torch.mul(gradient, scale, out=torch.empty_like(gradient, dtype=dtype))


class _EagerLinearLoss(torch.autograd.Function):
    """Dispatching the operator would take as long as a small call's kernels."""

    @staticmethod
    def forward(
        ctx: Any, call: LinearCall, precomputed_grad_names: list[str], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = _run_chunk_loop(call, precomputed_grad_names, None, None)
        _save_context(ctx, call, tensors, precomputed_grad_names, outputs)
        return tuple(outputs[: 1 + len(call.extras)])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        return None, None, *_compute_gradients(ctx, needed, grad_outputs, is_eager=True)


# Programs saved by torch.export refer to this name and schema, so those are fixed.
@torch.library.custom_op(
    "crossent::linear",
    mutates_args=(),
    schema=f"(str wanted, Tensor? of_loss, Tensor? of_entropy, {CALL_SCHEMA}) -> Tensor[]",
)
def _linear_operator(
    names: str, grad_loss: Tensor | None, grad_entropy: Tensor | None, *packed: Any
) -> list[Tensor]:
    return _run_chunk_loop(unpack_for_launch(*packed), names.split(), grad_loss, grad_entropy)  # type: ignore[no-any-return]


@_linear_operator.register_fake
def _allocate_outputs(
    names: str, grad_loss: Tensor | None, grad_entropy: Tensor | None, *packed: Any
) -> list[Tensor]:
    call = unpack_call(*packed)
    dtype, hidden = get_loss_dtype(call), call.operands["hidden"]
    shapes = [(), *(call.operands[name].shape for name in names.split())]
    return [*allocate_linear_results(call), *(hidden.new_empty(x, dtype=dtype) for x in shapes)]


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    names, packed = inputs[0].split(), inputs[_LEADING_ARGUMENT_COUNT:]
    _save_context(ctx, unpack_call(*packed), packed[TENSORS_INDEX], names, output)
    ctx.non_tensor_gradients = get_non_tensor_gradients(packed)


def _differentiate_operator(ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[_LEADING_ARGUMENT_COUNT + TENSORS_INDEX]
    gradients = _compute_gradients(ctx, needed, grad_outputs, is_eager=False)
    return None, None, None, *pack_gradients(ctx, gradients)


_linear_operator.register_autograd(_differentiate_operator, setup_context=_set_up_context)
