"""Losses of a linear layer's logits, computed in chunks without materializing the logits."""

from typing import NamedTuple

from crossent._adapters import select_adapter
from crossent._api import validation
from crossent._api.validation import ProcessGroup, loss_function
from crossent._call import Array, LinearCall, LossCall

# The kernels store the predicted class as a float32, which is exact up to this value.
_MAX_PREDICTED_CLASSES = 2**24


class TokenStats(NamedTuple):
    """The result of `linear_token_stats`. Each field has one value per token."""

    log_prob: Array
    entropy: Array
    prediction: Array


@loss_function
def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    class_weight: Array = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    sample_weight: Array = None,
    reduction: str = "mean",
    divisor: Array = None,
    process_group: ProcessGroup | None = None,
    max_scratch_bytes: int | None = None,
) -> LinearCall:
    """Compute the softmax cross-entropy of a linear layer without materializing its logits.

    loss = softmax_cross_entropy(logit_scale·(hidden·weightᵀ + bias), target), computed in chunks.

    Args:
        hidden: Shape (..., features).
        weight: Shape (classes, features). With `process_group`, this rank's classes.
        target: Class indices of shape (...), or probabilities of shape (..., classes). It is
            not shifted for next-token prediction.
        bias: Shape (classes,).
        logit_scale: A positive factor of the logits, applied before `softcap`.
        softcap: c > 0, which replaces each finite logit z with c·tanh(z/c).
        temperature: A positive number that divides the logits, after `softcap`.
        class_weight: Non-negative weights of shape (classes,).
        ignore_index: Rows with this class index contribute 0. None ignores no row.
        label_smoothing: ε in [0, 1], which replaces y with (1 − ε)·y + ε/classes.
        z_loss: λ >= 0, which adds λ·logsumexp(z)² to each row's loss.
        sample_weight: Non-negative weights of the unreduced loss's rank, each size equal or 1.
        reduction: "mean" (the sum divided by the total weight), "sum" or "none".
        divisor: A number or 0-d array that replaces the total weight in the mean.
        process_group: A `torch.distributed` group whose ranks hold consecutive slices of the
            classes. Each rank passes the same indices and options, and receives the full loss.
        max_scratch_bytes: An upper bound on temporary memory beyond the inputs, results and
            gradients. A smaller bound takes more time. None selects the fastest chunk size.

    Returns:
        A scalar, or for reduction="none" an array of shape (...).

    Raises:
        ValueError: If `max_scratch_bytes` is below the minimum, which the message states.
        ValueError: If a shape or option is invalid, or a target or weight is out of range.
            On a GPU, and under JAX's transforms or `torch.func`, such a value produces NaN.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> round(float(linear_cross_entropy([[1.0]], [[0.0], [0.0]], [1])), 6)
        0.693147
    """
    call = _create_linear_call(
        "softmax_cross_entropy", hidden, weight, bias, logit_scale, softcap, temperature
    )
    validation.add_softmax_target(call, target, ignore_index)
    validation.add_cross_entropy_options(
        call, class_weight, label_smoothing, z_loss, is_sharded=process_group is not None
    )
    validation.set_reduction(call, sample_weight, reduction, divisor)
    _add_scratch_bound(call, max_scratch_bytes)
    return validation.shard_call(call, process_group) if process_group is not None else call


def linear_token_stats(
    hidden: Array,
    weight: Array,
    target: Array,
    *,
    bias: Array = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int | None = -100,
    max_scratch_bytes: int | None = None,
) -> TokenStats:
    """Compute per-token statistics of a linear layer without materializing its logits.

    With p = softmax(logit_scale·(hidden·weightᵀ + bias)), log_prob = ln p[target],
    entropy = −Σ p·ln p and prediction = argmax p. The first two are differentiable.

    Args:
        hidden: Shape (..., features).
        weight: Shape (classes, features), with at most 2²⁴ classes.
        target: Class indices of shape (...).
        bias: Shape (classes,).
        logit_scale: A positive factor of the logits, applied before `softcap`.
        softcap: c > 0, which replaces each finite logit z with c·tanh(z/c).
        temperature: A positive number that divides the logits, after `softcap`.
        ignore_index: Rows with this class index contribute 0. None ignores no row.
        max_scratch_bytes: An upper bound on temporary memory beyond the inputs, results and
            gradients. A smaller bound takes more time. None selects the fastest chunk size.

    Returns:
        A `TokenStats` of three arrays of shape (...). An ignored token has the values 0, 0 and −1.

    Raises:
        ValueError: If `max_scratch_bytes` is below the minimum, which the message states.
        ValueError: If a shape or option is invalid, or a class index is out of range.
            On a GPU, and under JAX's transforms or `torch.func`, such a value produces NaN.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> linear_token_stats([[1.0]], [[0.0], [2.0]], [0]).prediction
        array([1])
    """
    call = _create_linear_call(
        "token_statistics", hidden, weight, bias, logit_scale, softcap, temperature
    )
    validation.add_softmax_target(call, target, ignore_index)
    if "labels" not in call.operands:
        raise ValueError("linear_token_stats requires integer class indices as target.")
    call.reduction = "none"
    _add_scratch_bound(call, max_scratch_bytes)
    loss, entropy, prediction = evaluate_with_prediction(call)
    return TokenStats(-loss, entropy, prediction)


def evaluate_with_prediction(call: LossCall) -> tuple[Array, ...]:
    """Return a linear call's results, followed by each row's argmax class."""
    if call.shape[-1] > _MAX_PREDICTED_CLASSES:
        raise ValueError(
            f"Predictions are limited to {_MAX_PREDICTED_CLASSES:,} classes, "
            f"got {call.shape[-1]:,}."
        )
    call.operands["predict"] = 1
    return call.adapter.evaluate(call)  # type: ignore[no-any-return]


def _add_scratch_bound(call: LinearCall, max_scratch_bytes: int | None) -> None:
    if max_scratch_bytes is None:
        return
    bound = validation.validate_int("max_scratch_bytes", max_scratch_bytes)
    if not 0 < bound < 2**63:
        raise ValueError(f"max_scratch_bytes must be None or in [1, 2**63), got {bound}.")
    call.operands["max_scratch_bytes"] = bound


def _create_linear_call(
    formula: str,
    hidden: Array,
    weight: Array,
    bias: Array,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
) -> LinearCall:
    adapter, reference_array = select_adapter(hidden, weight, bias)
    raw_operands = {"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})
    operands = {
        name: adapter.as_floats(name, value, reference_array)
        for name, value in raw_operands.items()
    }
    hidden_shape, weight_shape = tuple(operands["hidden"].shape), tuple(operands["weight"].shape)
    if len(weight_shape) != 2 or hidden_shape[-1:] != weight_shape[1:]:
        raise ValueError(
            "hidden and weight must have shapes (..., features) and (classes, features), got "
            f"{hidden_shape} and {weight_shape}."
        )
    call = LinearCall(
        adapter, formula, operands, (*hidden_shape[:-1], weight_shape[0]), None, "sum"
    )
    if bias is not None:
        validation.add_vector_operand(call, "bias", operands["bias"], weight_shape[0], "class")
    scale = validation.validate_float("logit_scale", logit_scale, positive=True)
    validation.add_softmax_options(call, -1, softcap, temperature, scale)
    return call
