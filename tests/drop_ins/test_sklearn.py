import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from signatures import get_parameters
from sklearn import metrics
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from crossent.sklearn import log_loss

_rng = np.random.default_rng(0)
Q = _rng.dirichlet(np.ones(3), 40)
Q[:2] = [0, 1, 0]
Y = np.arange(40) % 3
NAMES = np.array(["cat", "ant", "bee"])[Y]
CASES = {
    "integers": (Y, Q, {}),
    "sparse integers": (Y * 7 + 2, Q, {}),
    "negative integers": (Y - 1, Q, {}),
    "integral floats": (Y * 1.0, Q, {}),
    "strings": (NAMES, Q, {}),
    "lists": (NAMES.tolist(), Q.tolist(), {}),
    "pandas": (pd.Series(NAMES), pd.DataFrame(Q), {}),
    "categories": (pd.Series(NAMES, dtype="category"), Q, {}),
    "a column": (Y[:, None], Q, {}),
    "one-hot": (np.eye(3)[Y], Q, {}),
    "multi-hot": (Q > 0.3, Q, {}),
    "booleans": (Y == 1, Q[:, 1], {}),
    "two strings, one column": (np.where(Y, "spam", "ham"), Q[:, 1:2], {}),
    "two columns": (Y == 1, np.stack([1 - Q[:, 1], Q[:, 1]], 1), {}),
    "one-hot, one column": (np.eye(2)[Y % 2], Q[:, 1], {}),
    "absent class": (Y % 2 * 2, Q, {"labels": [0, 1, 2]}),
    "one class present": (["b"] * 40, Q[:, 0], {"labels": ["a", "b"]}),
    "float32": (Y, Q.astype("f"), {}),
    "float16": (Y, Q.astype("e"), {}),
    "hard predictions": (Y == 1, Y % 2, {}),
}


def test_signature():
    assert get_parameters(log_loss) == get_parameters(metrics.log_loss)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    "sample_weight", [None, list(np.arange(40) % 5)], ids=["unweighted", "weighted"]
)
def test_matches_scikit_learn(case, normalize, sample_weight):
    y_true, q, options = CASES[case]
    options = options | {"normalize": normalize, "sample_weight": sample_weight}
    actual = log_loss(y_true, q, **options)
    assert type(actual) is float
    rtol = {"float32": 1e-6, "float16": 2e-3}.get(case, 1e-12)
    assert_allclose(actual, metrics.log_loss(y_true, q, **options), rtol=rtol)


@pytest.mark.parametrize("dtype", ["<U9", ">U9", "S9"])
@pytest.mark.parametrize("checksum_bits", [20, 3], ids=["distinct", "colliding"])
def test_many_string_labels(checksum_bits, dtype, monkeypatch):
    monkeypatch.setattr("crossent.sklearn._CHECKSUM_BITS", checksum_bits)
    rng = np.random.default_rng(0)
    names = rng.choice(list("abcdefghijk" if dtype == "S9" else "abcdéfghij語"), (12, 9))
    names = np.unique([*names.view("U9").flat, "", "a", "aa"]).astype(dtype)
    class_indices = np.arange(21_000) % len(names)
    q = np.broadcast_to(rng.dirichlet(np.ones(len(names))), (len(class_indices), len(names)))
    assert_allclose(
        log_loss(names[class_indices], q), -np.log(q[0, class_indices]).mean(), rtol=1e-12
    )


def test_y_pred_is_an_alias_of_y_proba():
    assert log_loss(Y, y_pred=Q) == log_loss(Y, y_proba=Q)


def test_unnormalized_rows_warn_and_are_not_renormalized():
    with pytest.warns(UserWarning, match="do not sum to one"):
        assert_allclose(log_loss([0, 1], [[0.5, 0.4], [0.1, 0.25]]), np.log(8) / 2, rtol=1e-14)


def test_small_probability_of_the_other_class_is_accurate():
    assert_allclose(log_loss([0], [1e-12], labels=[0, 1]), 1e-12, rtol=1e-11)


def test_as_a_scorer():
    x, y = load_iris(return_X_y=True)
    scorer = metrics.make_scorer(log_loss, greater_is_better=False, response_method="predict_proba")
    model = LogisticRegression(max_iter=500)
    for target in (y, np.where(y == 1, "yes", "no")):
        scores = [cross_val_score(model, x, target, scoring=s) for s in (scorer, "neg_log_loss")]
        assert_allclose(*scores, rtol=1e-12)


@pytest.mark.parametrize(
    ("y_true", "q", "options", "message"),
    [
        (NAMES, Q, {"labels": ["cat", "ant", "bee"]}, r"sorted labels \['ant', 'bee', 'cat'\]"),
        (Y, Q, {"labels": [0, 1, 5]}, r"y_true contains \[2\]"),
        (Y, Q, {"labels": [0, 1, 2, 3]}, "has 3 classes"),
        (Y % 2, Q, {}, "Pass all the classes"),
        (Y * 0, Q[:, 0], {}, "Pass all the classes"),
        (Y[1:], Q, {}, "40 samples"),
        (Y / 2, Q, {}, "non-integer floats"),
        (Q, Q, {}, "only 0 and 1"),
        (["a", None], [0.5, 0.5], {}, "missing"),
        ([0, 1], [0.5, 1.5], {}, r"y_proba\[1\] is 1.5"),
        ([0, 1], [[0.5, 0.5], [-0.5, 1]], {}, r"y_proba\[1, 0\] is -0.5"),
        ([0, 1], [[0.5, np.nan], [0, 1]], {}, "NaN"),
        (Y, Q, {"sample_weight": Y * 0}, "sum to 0"),
        (Y, Q, {"sample_weight": Y * 0, "normalize": False}, "one nonzero value"),
        (Y, Q, {"sample_weight": np.where(Y, 1, np.inf), "normalize": False}, "finite"),
        (Y, Q, {"normalize": "no"}, "normalize must be True or False"),
        (Y, Q, {"y_pred": Q}, "only one"),
        ([], [], {}, "empty"),
    ],
)
def test_invalid_arguments_raise_value_error(y_true, q, options, message):
    with pytest.raises(ValueError, match=message):
        log_loss(y_true, q, **options)
