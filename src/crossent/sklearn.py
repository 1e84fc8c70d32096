"""A drop-in for `sklearn.metrics.log_loss`. It does not require scikit-learn."""

import warnings
from functools import cache
from math import isinf, isnan, nan, sqrt
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crossent._adapters import numpy as numpy_adapter
from crossent._api import validation
from crossent._backends.errors import InvalidValueError
from crossent._call import Array, LossCall
from crossent._formulas.operands import SKIP_VALUE_CHECKS

__all__ = ["log_loss"]

_BOOL_TYPES = bool, np.bool
_CHECKSUM_BITS = 20
# For fewer strings, sorting is faster than allocating a table of all checksums.
_MIN_STRINGS_FOR_CHECKSUMS = 20_000


def log_loss(
    y_true: ArrayLike,
    y_proba: ArrayLike | None = None,
    *,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    y_pred: ArrayLike | str = "deprecated",
) -> float:
    """Compute the log loss of predicted probabilities, like `sklearn.metrics.log_loss`.

    Per sample, loss = −ln y_proba[true class], with y_proba clipped to [eps, 1 − eps] of its dtype.

    Args:
        y_true: Labels of shape (samples,), or indicators of shape (samples, classes).
        y_proba: Shape (samples, classes), with the columns in sorted label order. Or shape
            (samples,), for the greater of two labels.
        normalize: Whether to return the weighted mean instead of the sum.
        sample_weight: Shape (samples,).
        labels: All class labels in sorted order. None infers them from `y_true`.
        y_pred: An alias of `y_proba`.

    Returns:
        The mean or the sum over the samples.

    Raises:
        ValueError: If the shapes or labels do not match, `labels` is not sorted, a probability is
            NaN or outside [0, 1], or `sample_weight` is all zero or not finite.

    Examples:
        >>> round(log_loss(["spam", "ham"], [0.5, 0.5]), 6)
        0.693147
    """
    if not isinstance(normalize, _BOOL_TYPES):
        raise ValueError(f"normalize must be True or False, got {normalize!r}.")
    if not isinstance(y_pred, str):
        if y_proba is not None:
            raise ValueError("y_pred is an alias of y_proba: pass only one of them.")
        y_proba = y_pred
    q = numpy_adapter.as_floats("y_proba", y_proba)
    if q.ndim not in (1, 2) or not q.size:
        raise ValueError(f"y_proba must be non-empty with 1 or 2 dimensions, got shape {q.shape}.")
    call = _build_call(np.asarray(y_true), q[:, 0] if q.shape[1:] == (1,) else q, labels)
    eps = _get_epsilon(q.dtype)
    call.operands.update({"clip": eps, SKIP_VALUE_CHECKS: 1, "empty_mean": nan})
    validation.set_reduction(call, sample_weight, "mean" if normalize else "sum", None)

    if sample_weight is not None and len(call.operands["sample_weight"]) != len(q):
        raise ValueError(f"sample_weight must have one value for each of the {len(q)} samples.")

    loss = numpy_adapter.try_evaluate(
        call.with_operands(call.operands | {"sum_tolerance": sqrt(eps) + 1e-8})
    )
    if loss is None:
        try:
            loss = numpy_adapter.evaluate(call)
        except InvalidValueError as error:
            raise error.rename_operand(q="y_proba") from None
        warnings.warn(
            "The y_prob values do not sum to one. Make sure to pass probabilities.", stacklevel=2
        )
    if isnan(loss):
        raise ValueError("y_proba or sample_weight contains NaN or inf, or the weights sum to 0.")
    # Only these two results need a pass over the weights.
    if sample_weight is not None and (loss == 0 or isinf(loss)):
        weights = call.operands["sample_weight"]
        if not weights.any() or np.isinf(weights).any():
            raise ValueError("sample_weight must be finite and have at least one nonzero value.")
    return float(loss)


@cache
def _get_epsilon(dtype: np.dtype[np.floating]) -> float:
    return float(np.finfo(dtype).eps)


def _build_call(y_true: Array, q: Array, labels: Array) -> LossCall:
    if y_true.ndim not in (1, 2) or len(y_true) != len(q):
        raise ValueError(f"y_true has shape {y_true.shape}, but y_proba has {len(q)} samples.")
    classes = None if labels is None else _validate_labels(labels)
    column_count = q.shape[1] if q.ndim == 2 else 2
    if y_true.ndim == 2 and y_true.shape[1] > 1:
        target = numpy_adapter.as_array("y_true", y_true)
        if target.dtype != bool and not ((target == 0) | (target == 1)).all():
            raise ValueError("y_true has several columns, so it must hold only 0 and 1.")
        class_count = target.shape[1]
        q = np.stack([1 - q, q], axis=1) if q.ndim == 1 else q
    else:
        classes, target = _encode_labels(y_true.reshape(-1), classes)
        class_count = len(classes)
    if class_count != column_count or (classes is not None and len(classes) != column_count):
        hint = " Pass all the classes as `labels`." if labels is None else ""
        description = f"{class_count} columns in y_true" if classes is None else classes
        raise ValueError(f"y_proba has {column_count} classes, but found {description}.{hint}")
    if q.ndim == 1:
        operands = {"q": q, "p": target.astype(q.dtype)}
        return LossCall(numpy_adapter, "binary_cross_entropy", operands, q.shape, None, "sum")
    operands = {"q": q, "labels" if target.ndim == 1 else "target": target}
    return LossCall(numpy_adapter, "log_loss", operands, q.shape, 1, "sum")


def _validate_labels(labels: Array) -> list[Any]:
    classes: list[Any] = np.asarray(labels).tolist()
    if classes != sorted(set(classes)):
        raise ValueError(
            f"labels is {classes}, but scikit-learn pairs the columns of y_proba with the sorted "
            f"labels {sorted(set(classes))}, regardless of order. Sort both."
        )
    return classes


def _encode_labels(y_true: Array, classes: list[Any] | None) -> tuple[list[Any], Array]:
    """Return the sorted classes, and each sample's class index."""
    unique_labels, class_indices = _find_unique(y_true)
    if any(isinstance(label, float) and not label.is_integer() for label in unique_labels):
        raise ValueError(
            "y_true contains NaN or non-integer floats, but must contain class labels."
        )
    if classes is None or classes == unique_labels:
        return unique_labels, class_indices
    index_of = {label: index for index, label in enumerate(classes)}
    if unknown_labels := [label for label in unique_labels if label not in index_of]:
        raise ValueError(f"y_true contains {unknown_labels}, which is not in labels={classes}.")
    return classes, np.array([index_of[label] for label in unique_labels])[class_indices]


def _find_unique(values: Array) -> tuple[list[Any], Array]:
    """Equivalent to `np.unique` with `return_inverse`, without sorting all the values."""
    if values.dtype.kind in "biu":
        min_value, max_value = int(values.min()), int(values.max())
        if min_value >= 0 and max_value <= len(values) + 1000:
            indices = values.astype(np.intp, copy=False)
            is_present = np.zeros(max_value + 1, bool)
            is_present[indices] = True
            unique_labels = is_present.nonzero()[0].tolist()
            if len(unique_labels) <= max_value:
                indices = (is_present.cumsum() - 1)[indices]
            return unique_labels, indices
    use_checksums = values.dtype.kind in "SU" and len(values) > _MIN_STRINGS_FOR_CHECKSUMS
    if use_checksums and (result := _find_unique_strings(values)):
        return result
    if values.dtype != object:
        unique_values = np.unique(values)
        return unique_values.tolist(), unique_values.searchsorted(values)
    labels = values.tolist()
    try:
        unique_labels = sorted(set(labels))
    except TypeError:
        raise ValueError("y_true mixes labels of different types, or has missing ones.") from None
    index_of = {label: index for index, label in enumerate(unique_labels)}
    return unique_labels, np.fromiter(map(index_of.__getitem__, labels), np.intp, len(labels))


def _find_unique_strings(strings: Array) -> tuple[list[Any], Array] | None:
    """`_find_unique` that sorts one string per checksum. Returns None on a checksum collision."""
    code_dtype = np.uint32 if strings.dtype.kind == "U" else np.uint8
    codes = np.ascontiguousarray(strings).view(code_dtype).reshape(len(strings), -1)
    checksums = _compute_checksums(codes)
    # One representative row per checksum, sorted by its string.
    row_by_checksum = np.full(2**_CHECKSUM_BITS, -1, np.int32)
    row_by_checksum[checksums] = np.arange(len(strings), dtype=np.int32)
    representatives = row_by_checksum[row_by_checksum >= 0]
    representatives = representatives[strings[representatives].argsort()]

    index_of = np.empty_like(row_by_checksum)
    index_of[checksums[representatives]] = np.arange(len(representatives))
    class_indices = index_of[checksums]
    # Detect collisions by comparing every string with its representative.
    if not np.array_equal(codes[representatives].take(class_indices, axis=0), codes):
        return None
    return strings[representatives].tolist(), class_indices


def _compute_checksums(codes: Array) -> Array:
    """Return the high bits of each row's dot product with fixed random numbers, modulo 2³²."""
    multipliers = np.random.default_rng(0).integers(2**32, size=codes.shape[1], dtype=np.uint32)
    return (np.einsum("ij,j->i", codes, multipliers) >> (32 - _CHECKSUM_BITS)).astype(np.intp)
