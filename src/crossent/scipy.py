"""A drop-in for `scipy.stats.entropy`. It does not require SciPy."""

from math import prod
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, NDArray

from crossent import info
from crossent._adapters import numpy as numpy_adapter
from crossent._backends.errors import InvalidValueError
from crossent._call import Array
from crossent._formulas.operands import SKIP_VALUE_CHECKS

__all__ = ["entropy"]


def entropy(
    pk: ArrayLike,
    qk: ArrayLike | None = None,
    base: float | None = None,
    axis: int | tuple[int, ...] | None = 0,
    *,
    nan_policy: Literal["propagate", "omit", "raise"] = "propagate",
    keepdims: bool = False,
) -> NDArray[np.floating] | np.floating:
    """Compute the entropy of `pk`, or its KL divergence from `qk`, like `scipy.stats.entropy`.

    With p = pk/Σpk and q = qk/Σqk, the result is −Σ p·ln p, or with `qk` Σ p·ln(p/q).

    Args:
        pk: Non-negative counts or probabilities, of any shape. Masked entries are omitted.
        qk: Like `pk`, of a shape that broadcasts with it.
        base: The base of the logarithm. None means e.
        axis: The axis or axes to sum over. None means all.
        nan_policy: Whether NaN entries "propagate", are omitted ("omit") or "raise".
        keepdims: Whether to keep the summed axes with size 1.

    Returns:
        A NumPy scalar or array, of the broadcast shape without `axis`.

    Raises:
        ValueError: If an entry is negative, an option is invalid, or nan_policy="raise" finds NaN.

    Examples:
        >>> round(float(entropy([1, 1, 2], base=2)), 12)
        1.5
    """
    values = (pk,) if qk is None else (pk, qk)
    arrays, masks, promoted_values = [], [], []
    rank, has_scalar_or_empty = 1, False
    # One loop for all of these, because each comprehension adds several percent to a small call.
    for name, value in zip(("pk", "qk"), values, strict=False):
        if isinstance(value, np.ma.MaskedArray):
            masks.append(value.mask)
            value = value.data
        array = numpy_adapter.as_array(name, value)
        arrays.append(array)
        # As in SciPy, Python scalars do not widen an array's dtype.
        promoted_values.append(value if type(value) in (int, float) else array)
        rank = max(rank, array.ndim)
        has_scalar_or_empty = has_scalar_or_empty or not (array.size and array.ndim)
    # As in SciPy, float16 inputs return float32.
    dtype = np.promote_types(np.result_type(*promoted_values, 1.0), np.float32)
    masks += _compute_nan_masks(arrays, nan_policy)
    axes = normalize_axis_tuple(tuple(range(rank)) if axis is None else axis, rank)

    is_empty = None
    if masks or len(axes) != 1 or has_scalar_or_empty:
        arrays, is_empty = _flatten_axes(arrays, masks, axes)
    function = info.entropy if qk is None else info.kl_divergence
    class_axis = axes[0] if is_empty is None else -1
    call = function.build_call(*arrays, axis=class_axis, base=base, normalize=True)
    call.operands[SKIP_VALUE_CHECKS] = 1
    try:
        result: NDArray[np.floating] = numpy_adapter.evaluate(call)
    except InvalidValueError as error:
        raise error.rename_operand(p="pk", q="qk") from None
    if is_empty is not None:
        result = np.where(is_empty, 0, result)[()]
    result = result.astype(dtype, copy=False)
    return np.expand_dims(result, axes) if keepdims else result


def _compute_nan_masks(arrays: list[Array], nan_policy: str) -> list[Array]:
    if nan_policy == "propagate":
        return []
    if nan_policy == "omit":
        return [np.isnan(array) for array in arrays]
    if nan_policy != "raise":
        raise ValueError(f'nan_policy must be "propagate", "omit" or "raise", got {nan_policy!r}.')
    if any(np.isnan(array).any() for array in arrays):
        raise ValueError("The input contains nan values")
    return []


def _flatten_axes(
    arrays: list[Array], masks: list[Array], axes: tuple[int, ...]
) -> tuple[list[Array], Array]:
    """Merge `axes` into a last axis, with masked entries at 0. Also return the empty-row mask."""
    is_omitted: Array = np.zeros(
        np.broadcast_shapes((1,), *(array.shape for array in arrays)), bool
    )
    for mask in masks:
        is_omitted |= mask
    row_shape = [size for index, size in enumerate(is_omitted.shape) if index not in axes]
    class_count = prod(is_omitted.shape[index] for index in axes)

    def reshape_to_rows(array: Array) -> Array:
        return np.moveaxis(array, axes, range(-len(axes), 0)).reshape(*row_shape, class_count)

    rows = [
        reshape_to_rows(np.where(is_omitted, 0, x)) if class_count else np.ones((*row_shape, 1))
        for x in arrays
    ]
    return rows, reshape_to_rows(is_omitted).all(-1)
