"""A tensor subclass that records operations on logits without computing the logits."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from crossent._adapters.torch.internals import (
    disable_subclass_torch_function,
    make_wrapper_subclass,
    tree_leaves,
)
from crossent._api import linear
from crossent.transformers._errors import raise_unsupported_model, raise_unsupported_operation


@dataclass
class ForwardState:
    """State shared by all deferred logits of one forward pass."""

    is_grad_enabled: bool
    divisor: Tensor | float | None = None  # Applies if reduction="sum".
    token_accuracy: Tensor | None = None
    gradient_hooks: OrderedDict[int, Callable[[], None]] = field(default_factory=OrderedDict)

    def check_grad_mode(self, name: str) -> None:
        """Reject `name` inside a custom autograd function, whose backward would be skipped.

        Such a function is detected by the change of grad mode.
        """
        if torch.is_grad_enabled() != self.is_grad_enabled:
            raise_unsupported_operation(f"it applies {name} with a different grad mode")

    def run_gradient_hooks(self, _: Tensor) -> None:
        for hook in self.gradient_hooks.values():
            hook()


@dataclass(frozen=True)
class LogitsExpression:
    """The expression scale·z, or cap·tanh(scale·z), where z = hidden·weightᵀ + bias."""

    forward_state: ForwardState
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    prototype: Tensor  # Empty, with the dtype and device of the logits.
    scale: float = 1.0
    cap: float | None = None


class DeferredLogits(Tensor):
    """A tensor with the logits' shape and no storage, limited to the `_OPERATION_RULES`."""

    expression: LogitsExpression

    @staticmethod
    def __new__(cls, expression: LogitsExpression) -> Self:
        shape = (*expression.hidden.shape[:-1], len(expression.weight))
        prototype = expression.prototype
        logits = make_wrapper_subclass(cls, shape, prototype.dtype, prototype.device)
        logits.expression = expression
        return logits

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredLogits(shape={tuple(self.shape)})"

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        kwargs = kwargs or {}
        if name in _METADATA_OPERATIONS:
            with disable_subclass_torch_function():
                return func(*args, **kwargs)
        if name not in _OPERATION_RULES or "out" in kwargs:
            raise_unsupported_operation(f"it applies {name} to them")
        logits = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        if not args or args[0] is not logits:
            raise_unsupported_operation(f"it combines them with other values in {name}")
        if name != "requires_grad":
            logits.expression.forward_state.check_grad_mode(name)
        return _OPERATION_RULES[name](func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise_unsupported_operation(f"it applies {func} to them")


def _replace_expression(logits: DeferredLogits, **changes: Any) -> DeferredLogits:
    return DeferredLogits(replace(logits.expression, **changes))


def _requires_grad(_: object, logits: DeferredLogits) -> bool:
    expression = logits.expression
    return expression.forward_state.is_grad_enabled and any(
        x.requires_grad
        for x in (expression.hidden, expression.weight, expression.bias)
        if x is not None
    )


def _register_hook(
    _: object, logits: DeferredLogits, hook: Callable[[Tensor], Tensor | None]
) -> RemovableHandle:
    """Run `hook` before the loss's backward. FSDP gathers the head's parameters in such a hook."""

    def run_hook() -> None:
        if (gradient := hook(logits)) is not None and gradient is not logits:
            raise_unsupported_model("a hook changes their gradient")

    hooks = logits.expression.forward_state.gradient_hooks
    handle = RemovableHandle(hooks)
    hooks[handle.id] = run_hook
    return handle


def _convert_dtype(
    func: Callable[..., Tensor], logits: DeferredLogits, *args: Any, **kwargs: Any
) -> DeferredLogits:
    prototype = func(logits.expression.prototype, *args, **kwargs)
    if not prototype.is_floating_point():
        raise_unsupported_operation(f"it converts them to {prototype.dtype}")
    return _replace_expression(logits, prototype=prototype)


def _reshape_tokens(
    func: Callable[..., Tensor], logits: DeferredLogits, *args: Any, **kwargs: Any
) -> DeferredLogits:
    hidden = logits.expression.hidden
    result = func(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args, **kwargs)
    if result.shape[-1:] != logits.shape[-1:] or result.dtype != logits.dtype:
        raise_unsupported_operation(
            f"it reshapes their {logits.shape[-1]} classes into {tuple(result.shape)}"
        )
    return _replace_expression(logits, hidden=hidden.reshape(*result.shape[:-1], hidden.shape[-1]))


def _index_logits(_: object, logits: DeferredLogits, index: Any) -> DeferredLogits:
    """Apply a token index to the hidden states, and a class slice to the weight and bias."""

    def count_indexed_dimensions(item: Any) -> int:
        if item is None or item is Ellipsis or isinstance(item, bool):
            return 0
        if isinstance(item, slice):
            return 1
        item = torch.as_tensor(item)
        return int(item.ndim) if item.dtype in (torch.bool, torch.uint8) else 1

    expression, items = logits.expression, index if isinstance(index, tuple) else (index,)
    has_inner_ellipsis = any(item is Ellipsis for item in items[:-1])
    if not has_inner_ellipsis and sum(map(count_indexed_dimensions, items)) < logits.ndim:
        return _replace_expression(logits, hidden=expression.hidden[index])
    *token_indices, class_slice = items
    if not isinstance(class_slice, slice):
        raise_unsupported_operation("it indexes their class axis with a non-slice index")
    logits = _replace_expression(logits, hidden=expression.hidden[(*token_indices, slice(None))])
    if class_slice == slice(None):
        return logits
    bias = None if expression.bias is None else expression.bias[class_slice]
    return _replace_expression(logits, weight=expression.weight[class_slice], bias=bias)


def _is_per_class(logits: DeferredLogits, other: Any) -> bool:
    """Return whether the factor `other` can be folded into the weight and bias."""
    if type(other) not in (Tensor, torch.nn.Parameter) or logits.expression.cap is not None:
        return False
    return bool(other.ndim <= 1 and other.numel() in (1, logits.shape[-1]))


def _scale_logits(
    func: Callable[..., Tensor], logits: DeferredLogits, other: Any, **kwargs: Any
) -> DeferredLogits:
    is_scalar = isinstance(other, int | float) and 0 < other < math.inf
    if kwargs or not (is_scalar or _is_per_class(logits, other)):
        raise_unsupported_operation(
            "it scales them by neither a positive scalar nor a pre-softcap per-class factor"
        )
    factor, expression = other if "mul" in func.__name__ else 1 / other, logits.expression
    if not is_scalar:
        bias = None if expression.bias is None else expression.bias * factor
        prototype = expression.prototype.to(torch.result_type(expression.prototype, factor))
        return _replace_expression(
            logits, weight=expression.weight * factor[..., None], bias=bias, prototype=prototype
        )
    if expression.cap is None:
        return _replace_expression(logits, scale=expression.scale * factor)
    return _replace_expression(logits, cap=expression.cap * factor)


def _apply_softcap(_: object, logits: DeferredLogits) -> DeferredLogits:
    if logits.expression.cap is not None:
        raise_unsupported_operation("it applies a softcap twice")
    return _replace_expression(logits, cap=1.0)


def _add_logits(_: object, logits: DeferredLogits, other: object, **kwargs: Any) -> DeferredLogits:
    """Add two linear outputs, such as a head's and a LoRA adapter's, by concatenating features."""
    if not isinstance(other, DeferredLogits) or other.shape != logits.shape or kwargs:
        raise_unsupported_operation(
            "it adds a value other than a linear output of the same shape to them"
        )
    first, second = logits.expression, other.expression
    if first.cap is not None or second.cap is not None:
        raise_unsupported_operation("it adds to them after a softcap")
    ratio, bias = second.scale / first.scale, first.bias
    if second.bias is not None:
        bias = second.bias * ratio + (0 if bias is None else bias)
    hidden = torch.cat([first.hidden, second.hidden * ratio], -1)
    weight = torch.cat([first.weight, second.weight], -1)
    return _replace_expression(
        logits,
        hidden=hidden,
        weight=weight,
        bias=bias,
        prototype=first.prototype + second.prototype,
    )


def _compute_cross_entropy(
    func: Callable[..., Tensor], logits: DeferredLogits, target: Tensor, **options: Any
) -> Tensor:
    """Evaluate the linear loss. `F.cross_entropy` passes all of its options as keywords."""
    if func is not F.cross_entropy or logits.ndim != 2 or target.is_floating_point():
        raise_unsupported_operation(
            "its cross-entropy does not take (tokens, classes) logits and class indices"
        )
    if options["size_average"] is not None or options["reduce"] is not None:
        raise_unsupported_operation("its cross-entropy uses the deprecated size_average or reduce")
    expression, reduction = logits.expression, options["reduction"]
    forward_state, target = expression.forward_state, target.to(expression.hidden.device)
    if not expression.weight.untyped_storage().size():
        raise_unsupported_model("the head's weight is freed before the loss")
    divisor = forward_state.divisor if reduction == "sum" else None
    call = linear.linear_cross_entropy.build_call(
        expression.hidden,
        expression.weight,
        target,
        bias=expression.bias,
        logit_scale=expression.scale,
        softcap=None if expression.cap is None else 1.0,
        temperature=1 / (expression.cap or 1.0),
        class_weight=options["weight"],
        ignore_index=options["ignore_index"],
        label_smoothing=options["label_smoothing"],
        reduction=reduction if divisor is None else "mean",
        divisor=divisor.to(target.device) if isinstance(divisor, Tensor) else divisor,
    )
    loss, prediction = linear.evaluate_with_prediction(call)
    if forward_state.token_accuracy is None:
        is_valid = target != options["ignore_index"]
        correct_count = (is_valid & (prediction == target)).sum()
        accuracy = correct_count / is_valid.sum().clamp(min=1)
        forward_state.token_accuracy = accuracy.to(logits.device)
    if loss.requires_grad:
        loss.register_hook(forward_state.run_gradient_hooks)
    result: Tensor = loss.to(logits.device, torch.promote_types(logits.dtype, torch.float32))
    return result


_METADATA_OPERATIONS = {
    *("shape", "size", "ndim", "dim", "numel", "__len__", "_base"),
    *("dtype", "is_floating_point", "is_complex", "device", "is_cpu", "is_cuda"),
}
_OPERATION_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["to", "type_as", "float", "double", "half", "bfloat16"], _convert_dtype),
    **dict.fromkeys(["view", "reshape", "flatten", "contiguous"], _reshape_tokens),
    **dict.fromkeys(["mul", "__mul__", "__rmul__", "div", "__truediv__"], _scale_logits),
    **dict.fromkeys(["add", "__add__"], _add_logits),
    "__getitem__": _index_logits,
    "tanh": _apply_softcap,
    "cross_entropy": _compute_cross_entropy,
    "requires_grad": _requires_grad,
    "register_hook": _register_hook,
}
