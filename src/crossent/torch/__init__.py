"""Drop-ins for PyTorch's cross-entropies: the same signatures, conventions and result dtypes."""

from collections.abc import Callable
from math import nan
from typing import TYPE_CHECKING, Any

from crossent import info
from crossent._api import linear, losses, validation
from crossent._api.validation import loss_function
from crossent._backends.errors import InvalidValueError
from crossent._call import LossCall
from crossent._extras import require_extra
from crossent._formulas.operands import MAX_NEGATIVE_LOG_PROB, MIN_DENOMINATOR, SKIP_VALUE_CHECKS

with require_extra("torch"):
    import torch
    from torch import Tensor
    from torch.fx import Proxy

    from crossent._adapters.torch.autocast import disable_autocast
    from crossent._adapters.torch.checks import check_storage
    from crossent._adapters.torch.internals import get_legacy_reduction

if TYPE_CHECKING:
    from crossent.torch._linear_module import LinearCrossEntropyLoss

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "linear_cross_entropy",
]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute the softmax cross-entropy, like `torch.nn.functional.cross_entropy`.

    Per row, loss = −Σ weight·y·ln softmax(input).

    Args:
        input: Logits of shape (classes,) or (batch, classes, ...).
        target: Class indices of shape () or (batch, ...), or probabilities of the input's shape.
        weight: Class weights of shape (classes,).
        size_average: Deprecated, as in PyTorch. Use `reduction`.
        ignore_index: Rows with this class index contribute 0.
        reduce: Deprecated, as in PyTorch. Use `reduction`.
        reduction: "mean", "sum" or "none".
        label_smoothing: ε in [0, 1], which replaces y with (1 − ε)·y + ε/classes.

    Returns:
        A scalar tensor, or for reduction="none" a tensor of shape () or (batch, ...).

    Raises:
        ValueError: If a shape or option is invalid, or a class index is out of range on the CPU.
        TypeError: If `input` does not have a floating-point dtype.

    Examples:
        >>> cross_entropy(torch.tensor([[20.0, 0.0]]), torch.tensor([0]))
        tensor(2.0612e-09)
    """
    if isinstance(input, Proxy) or isinstance(target, Proxy):
        return _record_fx_node(cross_entropy, locals())
    target = _squeeze_unbatched_label(input, target)
    reduction = _resolve_reduction(size_average, reduce, reduction)
    loss = _compute_softmax_loss(
        input, target, weight, ignore_index, reduction, float(label_smoothing)
    )
    return _cast_result(loss, _get_softmax_result_dtype(input, target, weight))


@loss_function
def _compute_softmax_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> LossCall:
    _require_floats("input", input)
    call = losses.softmax_cross_entropy.build_call(
        input,
        target,
        axis=min(input.ndim - 1, 1),
        class_weight=weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    if ignore_index >= 0:
        _require_indices(target)
    return _apply_torch_conventions(call)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """Compute a linear layer's cross-entropy, like `torch.nn.functional.linear_cross_entropy`.

    loss = cross_entropy(input·linear_weightᵀ + linear_bias, target), computed in chunks if
    `linear_weight` has two dimensions.

    Args:
        input: Shape (..., features).
        linear_weight: Shape (classes, features), or (classes, *positions, features) for an input
            of shape (batch, features).
        target: Class indices of shape (..., *positions), or probabilities of the logits' shape.
        linear_bias: Shape (classes, *positions).
        weight: Class weights of shape (classes,).
        reduction: "mean", "sum" or "none".
        ignore_index: Rows with this class index contribute 0. None means −100.
        label_smoothing: ε in [0, 1], which replaces y with (1 − ε)·y + ε/classes.
        options: Ignored. It selects the chunking in PyTorch.

    Returns:
        A scalar tensor, or for reduction="none" a tensor of shape (..., *positions).

    Raises:
        ValueError: If a shape or option is invalid, or a class index is out of range on the CPU.
        TypeError: If `input` or `linear_weight` does not have a floating-point dtype.

    Examples:
        >>> linear_cross_entropy(torch.ones(1, 3), torch.zeros(2, 3), torch.tensor([0]))
        tensor(0.6931)
    """
    if isinstance(input, Proxy) or isinstance(target, Proxy):
        return _record_fx_node(linear_cross_entropy, locals())
    _require_floats("input", input)
    _require_floats("linear_weight", linear_weight)
    target = _squeeze_unbatched_label(input, target)
    if ignore_index is not None:
        _require_indices(target)
    loss_options: dict[str, Any] = {
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "label_smoothing": float(label_smoothing),
        "reduction": reduction,
    }
    if linear_weight.ndim > 2:
        # Each position has its own weight matrix, so the chunked linear loss does not apply.
        logits = _compute_position_logits(input, linear_weight, linear_bias)
        loss = cross_entropy(logits, target, weight, **loss_options)
    else:
        call = linear.linear_cross_entropy.build_call(
            input, linear_weight, target, bias=linear_bias, class_weight=weight, **loss_options
        )
        loss = call.adapter.evaluate(_apply_torch_conventions(call))
    return _cast_result(loss, _get_softmax_result_dtype(input, target, weight))


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Compute the sigmoid cross-entropy, like `F.binary_cross_entropy_with_logits`.

    Per element, with a = σ(input), loss = −weight·[pos_weight·y·ln a + (1 − y)·ln(1 − a)].

    Args:
        input: Logits of any shape.
        target: y, of the input's shape.
        weight: Element weights that broadcast to the input's shape.
        size_average: Deprecated, as in PyTorch. Use `reduction`.
        reduce: Deprecated, as in PyTorch. Use `reduction`.
        reduction: "mean", "sum" or "none".
        pos_weight: Weights of the positive term that broadcast to the input's shape.

    Returns:
        A scalar tensor, or for reduction="none" a tensor of the input's shape.

    Raises:
        ValueError: If a shape or option is invalid.
        TypeError: If `input` does not have a floating-point dtype.

    Examples:
        >>> binary_cross_entropy_with_logits(torch.tensor([-10.0]), torch.tensor([0.0]))
        tensor(4.5399e-05)
    """
    if isinstance(input, Proxy) or isinstance(target, Proxy):
        return _record_fx_node(binary_cross_entropy_with_logits, locals())
    reduction = _resolve_reduction(size_average, reduce, reduction)
    weight, pos_weight = (
        _expand_to_rank(weight, input.ndim),
        _expand_to_rank(pos_weight, input.ndim),
    )
    loss = _compute_sigmoid_loss(input, target, weight, pos_weight, reduction)
    return _cast_result(loss, target.dtype if target.is_floating_point() else input.dtype)


@loss_function
def _compute_sigmoid_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: str
) -> LossCall:
    _require_floats("input", input)
    call = losses.sigmoid_cross_entropy.build_call(
        input, target, pos_weight=pos_weight, sample_weight=weight, reduction=reduction
    )
    return _apply_torch_conventions(call)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Compute the cross-entropy of probabilities, like `F.binary_cross_entropy`.

    Per element, with q = input, loss = −weight·[y·ln q + (1 − y)·ln(1 − q)]. As in PyTorch, each
    logarithm is clamped to >= −100, and the gradient's denominator q·(1 − q) to >= 1e-12.

    Args:
        input: Probabilities in [0, 1], of any shape.
        target: y in [0, 1], of the input's shape.
        weight: Element weights that broadcast to the input's shape.
        size_average: Deprecated, as in PyTorch. Use `reduction`.
        reduce: Deprecated, as in PyTorch. Use `reduction`.
        reduction: "mean", "sum" or "none".

    Returns:
        A scalar tensor, or for reduction="none" a tensor of the input's shape.

    Raises:
        ValueError: If a shape or option is invalid, or a value is outside [0, 1] on the CPU.
        TypeError: If `input` does not have a floating-point dtype.

    Examples:
        >>> binary_cross_entropy(torch.tensor([0.0]), torch.tensor([1.0]))
        tensor(100.)
    """
    if isinstance(input, Proxy) or isinstance(target, Proxy):
        return _record_fx_node(binary_cross_entropy, locals())
    reduction = _resolve_reduction(size_average, reduce, reduction)
    try:
        loss = _compute_probability_loss(
            input, target, _expand_to_rank(weight, input.ndim), reduction
        )
    except InvalidValueError as error:
        raise error.rename_operand(p="target", q="input") from None
    return _cast_result(loss, input.dtype)


@loss_function
def _compute_probability_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str
) -> LossCall:
    _require_floats("input", input)
    if target.shape != input.shape:  # `info` would broadcast them.
        raise ValueError(
            f"target must have the input's shape {tuple(input.shape)}, got {tuple(target.shape)}."
        )
    call = info.binary_cross_entropy.build_call(target, input)
    call.operands.update({MAX_NEGATIVE_LOG_PROB: 100.0, MIN_DENOMINATOR: 1e-12})
    return _apply_torch_conventions(validation.set_reduction(call, weight, reduction, None))


def _record_fx_node(function: Callable[..., Tensor], values: dict[str, Any]) -> Any:
    """`torch.fx` proxies have no shapes to check, so the whole call becomes one node."""
    return torch.overrides.handle_torch_function(function, values.values(), **values)


def _require_floats(name: str, tensor: Tensor) -> None:
    """The result takes the input's dtype, and an integer dtype would truncate it."""
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}.")


def _squeeze_unbatched_label(input: Tensor, target: Tensor) -> Tensor:
    """PyTorch accepts a class index of shape (1,) for a 1-D input."""
    if input.ndim == 1 and target.shape == (1,) and not target.is_floating_point():
        return target[0]
    return target


def _compute_position_logits(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Logits of shape (batch, classes, ...) from a weight of shape (classes, ..., features)."""
    if input.ndim != 2 or input.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"linear_weight of shape {tuple(weight.shape)} requires an input of shape "
            f"(batch, {weight.shape[-1]}), got {tuple(input.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(
            f"linear_bias must have shape {tuple(weight.shape[:-1])}, got {tuple(bias.shape)}."
        )
    for name, tensor in ("input", input), ("linear_weight", weight), ("linear_bias", bias):
        if tensor is not None:
            check_storage(name, tensor)
    # Logits are never rounded to half precision.
    dtype = torch.float64 if torch.float64 in (input.dtype, weight.dtype) else torch.float32
    with disable_autocast(input):
        logits: Tensor = torch.tensordot(input.to(dtype), weight.to(dtype), ([-1], [-1]))
    return logits if bias is None else logits + bias


def _resolve_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return get_legacy_reduction(size_average, reduce)


def _expand_to_rank(weight: Tensor | None, rank: int) -> Tensor | None:
    """Prepend axes of size 1, as PyTorch broadcasts weights against the last dimensions."""
    if weight is None or weight.ndim >= rank:
        return weight
    return weight[(None,) * (rank - weight.ndim)]


def _require_indices(target: Tensor) -> None:
    """PyTorch rejects `ignore_index` with probabilities, whereas crossent's losses ignore it."""
    if target.is_floating_point():
        raise ValueError("ignore_index requires class indices as target, got probabilities.")


def _apply_torch_conventions(call: LossCall) -> LossCall:
    """PyTorch skips value checks, and weights the mean's divisor only for class indices."""
    call.operands.update({SKIP_VALUE_CHECKS: 1, "empty_mean": nan})
    if "labels" not in call.operands:
        call.operands["unweighted_mean"] = 1
    return call


def _get_softmax_result_dtype(input: Tensor, target: Tensor, weight: Tensor | None) -> torch.dtype:
    if not target.is_floating_point():
        return input.dtype
    dtype = torch.promote_types(input.dtype, target.dtype)
    return dtype if weight is None else torch.promote_types(dtype, weight.dtype)


def _cast_result(loss: Tensor, dtype: torch.dtype) -> Tensor:
    if loss.dtype == dtype:
        return loss
    # Autocast runs PyTorch's losses in float32.
    device = loss.device.type
    is_autocast_enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(
        device
    )
    return loss.to(torch.promote_types(dtype, torch.float32) if is_autocast_enabled else dtype)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """A `torch.nn.CrossEntropyLoss` that calls `crossent.torch.cross_entropy`.

    Args:
        weight: Class weights of shape (classes,).
        size_average: Deprecated, as in PyTorch. Use `reduction`.
        ignore_index: Rows with this class index contribute 0.
        reduce: Deprecated, as in PyTorch. Use `reduction`.
        reduction: "mean", "sum" or "none".
        label_smoothing: ε in [0, 1], which replaces y with (1 − ε)·y + ε/classes.

    Raises:
        ValueError: From `forward`, if a shape or option is invalid, or a class index is out of
            range on the CPU.
        TypeError: From `forward`, if `input` does not have a floating-point dtype.

    Examples:
        >>> CrossEntropyLoss()(torch.tensor([[20.0, 0.0]]), torch.tensor([0]))
        tensor(2.0612e-09)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class BCEWithLogitsLoss(torch.nn.BCEWithLogitsLoss):
    """A `torch.nn.BCEWithLogitsLoss` that calls crossent's `binary_cross_entropy_with_logits`.

    Args:
        weight: Element weights that broadcast to the input's shape.
        size_average: Deprecated, as in PyTorch. Use `reduction`.
        reduce: Deprecated, as in PyTorch. Use `reduction`.
        reduction: "mean", "sum" or "none".
        pos_weight: Weights of the positive term that broadcast to the input's shape.

    Raises:
        ValueError: From `forward`, if a shape or option is invalid.
        TypeError: From `forward`, if `input` does not have a floating-point dtype.

    Examples:
        >>> BCEWithLogitsLoss()(torch.tensor([-10.0]), torch.tensor([0.0]))
        tensor(4.5399e-05)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class BCELoss(torch.nn.BCELoss):
    """A `torch.nn.BCELoss` that calls `crossent.torch.binary_cross_entropy`.

    Args:
        weight: Element weights that broadcast to the input's shape.
        size_average: Deprecated, as in PyTorch. Use `reduction`.
        reduce: Deprecated, as in PyTorch. Use `reduction`.
        reduction: "mean", "sum" or "none".

    Raises:
        ValueError: From `forward`, if a shape or option is invalid, or a value is outside [0, 1]
            on the CPU.
        TypeError: From `forward`, if `input` does not have a floating-point dtype.

    Examples:
        >>> BCELoss()(torch.tensor([0.0]), torch.tensor([1.0]))
        tensor(100.)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


def __getattr__(name: str) -> Any:
    # Imported lazily, so that the other drop-ins do not depend on its base class in PyTorch.
    if name == "LinearCrossEntropyLoss":
        from crossent.torch._linear_module import LinearCrossEntropyLoss

        return LinearCrossEntropyLoss
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
