"""Validate class and multi-label targets, and encode them for the loss kernels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import column_or_1d


def validate_targets(y: Any) -> NDArray[Any]:
    """Return classes of shape (rows,), or 0/1 indicators of shape (rows, labels)."""
    y = y.toarray() if issparse(y) else y
    if y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    if y.ndim == 2 and not np.isin(y, (0, 1)).all():
        raise ValueError("A multi-label y (several columns) must contain only 0s and 1s.")
    return np.asarray(y)


def get_classes(y: NDArray[Any], declared_classes: ArrayLike | None) -> NDArray[Any]:
    if y.ndim == 2:
        return np.arange(y.shape[1])
    classes = np.asarray(unique_labels(y if declared_classes is None else declared_classes))
    if len(classes) < 2:
        raise ValueError(
            f"Training needs at least two classes, but there is one class: {classes.tolist()}. "
            "For partial_fit, pass all classes as `classes`."
        )
    return classes


def encode_targets(y: NDArray[Any], classes: NDArray[Any], *, as_indices: bool) -> NDArray[Any]:
    if y.ndim == 2:
        if y.shape[1] != len(classes):
            raise ValueError(f"y has {y.shape[1]} labels, but the model has {len(classes)}.")
        return np.ascontiguousarray(y, bool)
    if (unknown := ~np.isin(y, classes)).any():
        raise ValueError(
            f"y contains {y[unknown][:1].tolist()[0]!r}, which is not among the model's classes. "
            "Pass them all as `classes` in the first call to partial_fit."
        )
    indices = np.searchsorted(classes, y).astype(np.int64)
    return indices if as_indices else indices[:, None] == np.arange(len(classes))
