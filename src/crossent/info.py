"""Information measures of probabilities: p is the true distribution and q the predicted one.

Values and gradients are those of p/Σp and q/Σq. On a GPU, and under JAX's transforms or
`torch.func`, an invalid probability produces NaN instead of an error.
"""

from math import log

from crossent._adapters import select_adapter
from crossent._api import validation
from crossent._api.validation import loss_function
from crossent._call import Array, LossCall
from crossent._formulas.operands import LOG_BASE_SCALE

__all__ = ["binary_cross_entropy", "cross_entropy", "entropy", "kl_divergence"]


def _create_call(formula: str, base: float | None, **raw_operands: Array) -> LossCall:
    adapter, reference_array = select_adapter(*raw_operands.values())
    operands = {
        name: adapter.as_floats(name, value, reference_array)
        for name, value in raw_operands.items()
    }
    shape = _broadcast_shapes(
        tuple(operands["p"].shape), tuple(operands.get("q", operands["p"]).shape)
    )
    if base is not None:
        if validation.validate_float("base", base, positive=True) == 1:
            raise ValueError("base is 1, but must be positive and not 1.")
        operands[LOG_BASE_SCALE] = 1 / log(base)
    return LossCall(adapter, formula, operands, shape, None, "none")


def _broadcast_shapes(p_shape: tuple[int, ...], q_shape: tuple[int, ...]) -> tuple[int, ...]:
    if p_shape == q_shape:
        return p_shape
    rank_difference = len(q_shape) - len(p_shape)
    size_pairs = list(
        zip((1,) * rank_difference + p_shape, (1,) * -rank_difference + q_shape, strict=True)
    )
    if any(n != m and n != 1 and m != 1 for n, m in size_pairs):
        raise ValueError(f"p of shape {p_shape} and q of shape {q_shape} do not broadcast.")
    return tuple(m if n == 1 else n for n, m in size_pairs)


def _set_distribution_axis(call: LossCall, axis: int, normalize: bool) -> LossCall:
    validation.set_axis(call, axis, "the probabilities")
    if normalize:
        call.operands["normalize"] = 1
    return call


@loss_function
def entropy(
    p: Array, *, axis: int = -1, base: float | None = None, normalize: bool = False
) -> LossCall:
    """Compute the entropy of each distribution.

    H(p) = −Σ p·ln p.

    Args:
        p: Distributions, of shape (..., classes) for the default `axis`.
        axis: The class axis.
        base: The base of the logarithm. None means e.
        normalize: Whether the rows are counts, which may have any positive sum.

    Returns:
        An array of the shape of `p` without `axis`.

    Raises:
        ValueError: If a shape or option is invalid, an entry is negative, or a row's sum is more
            than 2 % from 1 without `normalize`.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> round(float(entropy([1, 1, 2], base=2, normalize=True)), 12)
        1.5
    """
    return _set_distribution_axis(_create_call("entropy", base, p=p), axis, normalize)


@loss_function
def cross_entropy(
    p: Array, q: Array, *, axis: int = -1, base: float | None = None, normalize: bool = False
) -> LossCall:
    """Compute the cross-entropy of each pair of distributions.

    H(p, q) = −Σ p·ln q.

    Args:
        p: The true distributions, of shape (..., classes) for the default `axis`.
        q: The predicted distributions, of a shape that broadcasts with `p`.
        axis: The class axis.
        base: The base of the logarithm. None means e.
        normalize: Whether the rows are counts, which may have any positive sum.

    Returns:
        An array of the broadcast shape without `axis`.

    Raises:
        ValueError: If a shape or option is invalid, an entry is negative, or a row's sum is more
            than 2 % from 1 without `normalize`.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> round(float(cross_entropy([1, 0], [0.25, 0.75], base=2)), 12)
        2.0
    """
    return _set_distribution_axis(_create_call("cross_entropy", base, p=p, q=q), axis, normalize)


@loss_function
def kl_divergence(
    p: Array, q: Array, *, axis: int = -1, base: float | None = None, normalize: bool = False
) -> LossCall:
    """Compute the KL divergence of each pair of distributions.

    D(p‖q) = Σ p·ln(p/q). The result is never negative.

    Args:
        p: The true distributions, of shape (..., classes) for the default `axis`.
        q: The predicted distributions, of a shape that broadcasts with `p`.
        axis: The class axis.
        base: The base of the logarithm. None means e.
        normalize: Whether the rows are counts, which may have any positive sum.

    Returns:
        An array of the broadcast shape without `axis`.

    Raises:
        ValueError: If a shape or option is invalid, an entry is negative, or a row's sum is more
            than 2 % from 1 without `normalize`.
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> round(float(kl_divergence([0.5, 0.5], [0.25, 0.75])), 6)
        0.143841
    """
    return _set_distribution_axis(_create_call("kl_divergence", base, p=p, q=q), axis, normalize)


@loss_function
def binary_cross_entropy(p: Array, q: Array, *, base: float | None = None) -> LossCall:
    """Compute the elementwise cross-entropy between Bernoulli probabilities.

    loss = −[p·ln q + (1 − p)·ln(1 − q)], and its gradient in q is (q − p)/(q·(1 − q)).

    Args:
        p: The true probabilities in [0, 1], of any shape.
        q: The predicted probabilities in [0, 1], of a shape that broadcasts with `p`.
        base: The base of the logarithm. None means e.

    Returns:
        An array of the broadcast shape.

    Raises:
        ValueError: If the shapes do not broadcast, `base` is invalid, or a probability is outside
            [0, 1].
        TypeError: If an argument does not hold real numbers.

    Examples:
        >>> round(float(binary_cross_entropy(1, 1e-60)), 5)
        138.15511
    """
    return _create_call("binary_cross_entropy", base, p=p, q=q)
