"""Input validation and error handling shared by the estimators."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

# Other dtypes are converted to the first entry.
FLOAT_DTYPES = np.float64, np.float32


@contextmanager
def restore_on_failure(estimator: BaseEstimator) -> Iterator[None]:
    """Restore all attributes on any exception. `validate_data` sets some before training starts."""
    saved_attributes = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = saved_attributes
        raise


def validate_inputs(estimator: BaseEstimator, X: ArrayLike) -> NDArray[Any]:
    """Validate `X` for a fitted estimator.

    The fast path skips scikit-learn's checks, which take longer than a small prediction.
    """
    if not (estimator.__sklearn_is_fitted__() and _can_skip_validation(estimator, X)):
        check_is_fitted(estimator)
        X = validate_data(estimator, X, reset=False, dtype=FLOAT_DTYPES)
    return np.asarray(X)


def _can_skip_validation(estimator: BaseEstimator, X: ArrayLike) -> bool:
    """Return whether `validate_data` would accept `X` without a conversion or a warning."""
    return (
        type(X) is np.ndarray
        and X.dtype in FLOAT_DTYPES
        and X.shape[1:] == (estimator.n_features_in_,)
        and not hasattr(estimator, "feature_names_in_")
        and X.size > 0
        and X.flags.c_contiguous
        and bool(np.isfinite(np.vdot(X, X)))
    )
