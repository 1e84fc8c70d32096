import warnings

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from signatures import get_parameters

from crossent.scipy import entropy

_rng = np.random.default_rng(0)
P, Q = _rng.random((2, 3, 4, 5))
WITH_NAN = np.where(_rng.random(P.shape) < 0.2, np.nan, P)
WITH_NAN[:, 0, 0] = np.nan
ARGUMENTS = {
    "one": [P],
    "two": [P, Q],
    "broadcast": [P[0, :, :1], Q],
    "counts": [[[1, 0], [2, 5]], [[1, 1], [0, 5]]],
    "bools": [[True, False, True]],
    "float32": [P.astype("f"), Q.astype("f")],
    "mixed": [P.astype("f"), Q],
    "scalar": [3.0],
    "empty": [np.zeros((0, 3))],
    "zero sums": [[[0, 1, 1], [0, 2, 1]], [[1, 0, 1], [1, 0, 3]]],
    "zero sum": [[0, 0]],
    "infinite": [[np.inf, 1]],
    "nan": [WITH_NAN],
    "nan in qk": [Q, WITH_NAN],
    "masked": [np.ma.masked_less(P, 0.2), Q],
}


def test_signature():
    assert get_parameters(entropy) == get_parameters(scipy.stats.entropy)


@pytest.mark.parametrize("case", ARGUMENTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"axis": -1, "base": 2, "keepdims": True}, {"nan_policy": "omit", "base": 0.5}],
    ids=str,
)
def test_matches_scipy(case, options):
    with warnings.catch_warnings(action="ignore"):
        expected = scipy.stats.entropy(*ARGUMENTS[case], **options)
    actual = entropy(*ARGUMENTS[case], **options)
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    # SciPy's own error in a small KL is up to 1e-11.
    assert_allclose(actual, expected, rtol=2e-4 if actual.dtype == "f" else 1e-10, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize("qk", [None, 2, 2.0, np.float64(2), [1, 2, 3]], ids=repr)
def test_result_dtype(dtype, qk):
    pk = np.array([1, 1, 3], dtype)
    actual = entropy(pk, qk)
    assert actual.dtype == scipy.stats.entropy(pk, qk).dtype
    assert_allclose(actual, scipy.stats.entropy([1, 1, 3], qk), rtol=1e-6)


@pytest.mark.parametrize("axis", [None, (0, 2), (-1,)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_several_axes(axis, keepdims):
    options = {"axis": axis, "keepdims": keepdims}
    assert_allclose(
        entropy(P, Q, **options), scipy.stats.entropy(P, Q, **options), 1e-12, strict=True
    )


def test_accurate_where_scipy_loses_precision():
    assert_allclose(entropy([0.3, 0.7], [0.3 + 1e-9, 0.7 - 1e-9]), 2.3809524e-18, rtol=1e-6)
    assert_allclose(entropy([1, 1e-20]), 4.7051702e-19, rtol=1e-7)


@pytest.mark.parametrize(
    ("pk", "options", "message"),
    [
        (WITH_NAN, {"nan_policy": "raise"}, "contains nan"),
        (P, {"nan_policy": "skip"}, "nan_policy must be"),
        (P, {"base": -2}, "base is -2"),
        (P, {"axis": 3}, "axis 3"),
        ([3e-20, -1e-20], {}, r"pk\[1\] is -1e-20"),
    ],
)
def test_invalid_arguments_raise_value_error(pk, options, message):
    with pytest.raises(ValueError, match=message):
        entropy(pk, **options)
