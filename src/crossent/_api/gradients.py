"""Derivatives for NumPy arrays, computed in the same pass as the loss."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossent._adapters import numpy as numpy_adapter
from crossent._api.losses import sigmoid_cross_entropy, softmax_cross_entropy
from crossent._api.weight_guard import guard_weights, needs_rescaling, rescale_for_retry
from crossent._backends.errors import InvalidValueError
from crossent._call import Array, LinearCall, LossCall, MeanRangeError
from crossent._formulas.context import get_gradient_name


def value_and_grad(loss: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """Create a NumPy function that computes a loss and its gradient in one pass.

    The gradient is ∂(Σ loss)/∂x, where x is the logits, or the last array of an `info` function.

    Args:
        loss: A crossent loss, or a function of `crossent.info`.

    Returns:
        A function that takes the arguments of `loss` and returns (value, gradient). The gradient
        has the shape and dtype of x. The keyword `out` is an array that receives the gradient, and
        may be x itself. For the linear loss, the gradient is a tuple with one array each for
        `hidden`, `weight` and, if given, `bias`.

    Raises:
        TypeError: If `loss` is not a crossent function. The returned function raises it for
            PyTorch tensors and JAX arrays.

    Examples:
        >>> loss, gradient = value_and_grad(softmax_cross_entropy)([[0.0, 0.0]], [0])
        >>> gradient
        array([[-0.5,  0.5]])
    """
    build_call = getattr(loss, "build_call", None)
    if build_call is None:
        raise TypeError(f"value_and_grad requires a crossent loss function, got {loss!r}.")

    def evaluate(*arguments: Array, out: Array = None, **options: Any) -> tuple[Array, Array]:
        call = build_call(*arguments, **options)
        try:
            return differentiate_call(guard_weights(call), out)
        except (MeanRangeError, InvalidValueError) as error:
            if not needs_rescaling(error):
                raise
        call.can_retry = False
        return differentiate_call(rescale_for_retry(call), out)

    def differentiate_call(call: LossCall, out: Array) -> tuple[Array, Array]:
        name, input_array = _get_differentiated_input(call)
        if type(call) is LinearCall:
            if out is not None:
                raise ValueError(
                    "out is not supported for the linear loss, which has several gradients."
                )
            value, gradients = numpy_adapter.evaluate_linear(call, call.inputs)
            return value, tuple(gradients)
        if out is not None:
            _validate_out(call, name, out)
        if input_array.shape != call.shape:
            return _differentiate_broadcast_input(call, name, out)
        gradient = np.empty_like(input_array) if out is None else np.asarray(out)
        value = numpy_adapter.evaluate(call, {get_gradient_name(name): gradient})
        return value, gradient if out is None else out

    return evaluate


def grad_and_hessian(
    loss: Callable[..., Array],
) -> Callable[..., tuple[NDArray[np.floating], NDArray[np.floating]]]:
    """Create a NumPy function that computes the derivatives used by gradient boosting.

    With L = Σ loss, gradient = ∂L/∂zᵢ and hessian = ∂²L/∂zᵢ², the diagonal of the Hessian.

    Args:
        loss: `softmax_cross_entropy` or `sigmoid_cross_entropy`.

    Returns:
        A function that takes the arguments of `loss` and returns (gradient, hessian), both of the
        logits' shape. Its `reduction` defaults to "sum".

    Raises:
        TypeError: If `loss` is another function. The returned function raises it for PyTorch
            tensors and JAX arrays.

    Examples:
        >>> grad_and_hessian(sigmoid_cross_entropy)([0.0], [1])
        (array([-0.5]), array([0.25]))
    """
    if loss not in (softmax_cross_entropy, sigmoid_cross_entropy):
        raise TypeError(
            "grad_and_hessian requires softmax_cross_entropy or sigmoid_cross_entropy, "
            f"got {loss!r}."
        )

    def evaluate(*arguments: Array, **options: Any) -> tuple[Array, Array]:
        call = loss.build_call(*arguments, **{"reduction": "sum"} | options)
        call = rescale_for_retry(call) if call.reduction == "mean" else guard_weights(call)
        name, logits = _get_differentiated_input(call)
        gradient, hessian = np.empty_like(logits), np.empty_like(logits)
        numpy_adapter.evaluate(call, {get_gradient_name(name): gradient, "hessian": hessian})
        return gradient, hessian

    return evaluate


def _get_differentiated_input(call: LossCall) -> tuple[str, Array]:
    if call.adapter is not numpy_adapter:
        raise TypeError(
            "value_and_grad and grad_and_hessian require NumPy arrays. With PyTorch or JAX, call "
            "the loss itself and use backward() or jax.grad."
        )
    name = call.inputs[0]
    return name, call.operands[name]


def _differentiate_broadcast_input(call: LossCall, name: str, out: Array) -> tuple[Array, Array]:
    input_array, broadcast_gradient = call.operands[name], np.empty(call.shape)
    value = numpy_adapter.evaluate(call, {get_gradient_name(name): broadcast_gradient})
    padded_shape = (1,) * (broadcast_gradient.ndim - input_array.ndim) + input_array.shape
    gradient = np.empty_like(input_array) if out is None else out
    axes = tuple(axis for axis, size in enumerate(padded_shape) if size == 1)
    gradient[...] = broadcast_gradient.sum(axes).reshape(input_array.shape)
    return value, gradient


def _validate_out(call: LossCall, name: str, out: Array) -> None:
    input_array = call.operands[name]
    if not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (
        input_array.shape,
        input_array.dtype,
    ):
        actual = f"{out.dtype} {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
        raise ValueError(
            f"out must be a {input_array.dtype} array of shape {input_array.shape}, got {actual}."
        )
    if not out.flags.writeable:
        raise ValueError("out is read-only.")
    for other_name, other in call.operands.items():
        if type(other) is not np.ndarray or not np.may_share_memory(out, other):
            continue
        if other_name == name and out.__array_interface__ == other.__array_interface__:
            # An invalid value must raise before the logits are overwritten.
            numpy_adapter.evaluate(call)
        elif np.shares_memory(out, other):
            argument_name = "target" if other_name == "labels" else other_name
            raise ValueError(
                f"out overlaps {argument_name}, but must be {name} itself or separate memory."
            )
