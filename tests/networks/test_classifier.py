import pickle
import signal
import threading

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax
from sklearn.datasets import load_digits, make_classification
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from crossent.networks import DivergenceError, NetworkClassifier, SparseAutoencoder
from crossent.networks.compiled import trainer

X, Y = load_digits(return_X_y=True)
X, Y = X[:600] / 16, Y[:600]


def build_classifier(**options):
    defaults = {"hidden_layer_sizes": (20,), "max_epochs": 5, "random_state": 0}
    return NetworkClassifier(**defaults | options)


def assert_same_parameters(a, b):
    for first, second in zip(a.coefs_ + a.intercepts_, b.coefs_ + b.intercepts_, strict=True):
        np.testing.assert_array_equal(first, second)


@parametrize_with_checks(
    [
        NetworkClassifier(),
        NetworkClassifier((8,), "sigmoid", "sigmoid", "sgd", 0.5, max_epochs=20, l2=0.1),
        SparseAutoencoder(4, max_iter=5),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline_finds_the_better_rate():
    pipeline = make_pipeline(SparseAutoencoder(16, max_iter=30, random_state=0), StandardScaler())
    pipeline.steps.append(("net", build_classifier(max_epochs=20)))
    search = GridSearchCV(pipeline, {"net__learning_rate": [1e-7, 0.01]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"net__learning_rate": 0.01}
    assert search.best_score_ > 0.7


@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_partial_fit_with_pickling_matches_fit(solver):
    incremental = build_classifier(solver=solver, l2=1.0)
    for _ in range(5):
        incremental = pickle.loads(pickle.dumps(incremental.partial_fit(X, Y)))
    fitted = build_classifier(solver=solver, l2=1.0).fit(X, Y)
    assert_same_parameters(incremental, fitted)
    assert incremental.history_ == fitted.history_
    assert [record["epoch"] for record in fitted.history_] == [1, 2, 3, 4, 5]


def test_partial_fit_accepts_only_the_declared_classes():
    model = build_classifier(learning_rate=0.1).partial_fit(X[:1], ["b"], classes=["c", "a", "b"])
    assert model.predict(X[:1]).tolist() == ["b"]
    with pytest.raises(ValueError, match="'d', which is not among"):
        model.partial_fit(X[:2], ["a", "d"])
    with pytest.raises(ValueError, match="differs from the first call"):
        model.partial_fit(X[:1], ["a"], classes=["a", "b"])
    with pytest.raises(ValueError, match="multi-label"):
        model.partial_fit(X[:2], [[0, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize("loss", ["softmax", "sigmoid", "quadratic"])
def test_multi_label_targets_are_learned(loss):
    labels = np.column_stack([Y % 2 == 0, Y < 5, Y == 7])
    model = build_classifier(loss=loss, learning_rate=0.02, max_epochs=40).fit(X, labels)
    assert model.score(X, labels) > 0.97
    np.testing.assert_array_equal(model.predict_proba(X) > 0.5, model.predict(X))


def test_zero_weight_rows_are_ignored():
    weights = np.arange(len(X)) % 3 > 0
    weighted = build_classifier().fit(X, Y, sample_weight=weights)
    assert_same_parameters(weighted, build_classifier().fit(X[weights], Y[weights]))


def test_sample_weights_apply_with_batch_size_one():
    model = build_classifier(hidden_layer_sizes=(), solver="sgd", learning_rate=0.02, batch_size=1)
    model.fit(np.zeros((400, 1)), np.arange(400) % 2, sample_weight=[1, 4] * 200)
    assert model.predict_proba([[0]])[0, 1] == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_early_stopping_keeps_the_best_epoch(loss):
    noisy = make_classification(300, flip_y=0.4, random_state=0)
    model = build_classifier(
        loss=loss, learning_rate=0.01, max_epochs=200, early_stopping=True, tol=0
    )
    snapshots = [model.predict_proba(noisy[0]) for _ in model.iter_fit(*noisy)]
    costs = [record["validation_loss"] for record in model.history_]
    assert model.best_epoch_ == np.argmin(costs) + 1
    assert model.n_iter_ == model.best_epoch_ + model.n_iter_no_change < 200
    np.testing.assert_array_equal(model.predict_proba(noisy[0]), snapshots[model.best_epoch_ - 1])
    assert not hasattr(model, "partial_fit")


def test_validation_rows_are_not_trained_on():
    random = np.random.default_rng(0)
    inputs, labels = random.standard_normal((100, 200)), np.arange(100) % 2
    model = build_classifier(
        learning_rate=0.01, max_epochs=30, early_stopping=True, validation_fraction=0.5
    )
    last = model.set_params(n_iter_no_change=30).fit(inputs, labels).history_[-1]
    assert last["loss"] < 0.01
    assert last["validation_loss"] > np.log(2)
    assert last["validation_accuracy"] < 0.75


def test_history_records_the_log_loss():
    model = build_classifier(solver="sgd", learning_rate=1e-12, max_epochs=1).fit(X, Y)
    assert model.history_[0]["loss"] == pytest.approx(log_loss(Y, model.predict_proba(X)), 1e-9)


def test_initial_weights_have_the_documented_variance_for_every_loss():
    frozen = {"hidden_layer_sizes": (300,), "solver": "sgd", "learning_rate": 1e-30}
    normal = build_classifier(init="normal", **frozen).partial_fit(X, Y)
    assert_same_parameters(
        normal, build_classifier(init="normal", loss="quadratic", **frozen).fit(X, Y)
    )
    standard_deviations = [normal.coefs_[0].std(), normal.intercepts_[0].std()]
    np.testing.assert_allclose(standard_deviations, 1, rtol=0.1)
    scaled = build_classifier(**frozen).partial_fit(X, Y)
    np.testing.assert_allclose([x.var() for x in scaled.coefs_], [1 / 64, 2 / 300], rtol=0.1)


@pytest.mark.parametrize(
    ("scale", "options", "cause"),
    [
        (1, {"solver": "sgd", "learning_rate": 1e30}, "learning rate, 1e\\+30, is too high"),
        (1, {"solver": "sgd", "learning_rate": 1e4, "activation": "tanh"}, "cost rose.*too high"),
        (1, {"learning_rate": 1e3}, "too high"),
        (1e4, {"solver": "sgd"}, "inputs are not scaled"),
        (1e30, {}, "overflowed.*inputs are not scaled"),
        (1, {"solver": "sgd", "l2": 1e6}, "l2 is too large"),
    ],
)
def test_divergence_names_its_cause(scale, options, cause):
    model = build_classifier(**options)
    with pytest.raises(DivergenceError, match=cause):
        model.fit(np.float32(scale * X), Y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_diverging_epoch_does_not_change_the_parameters():
    model = build_classifier(solver="sgd").fit(X, Y)
    with pytest.raises(DivergenceError, match="epoch 6"):
        model.set_params(learning_rate=1e30).partial_fit(X, Y)
    assert_same_parameters(model, build_classifier(solver="sgd").fit(X, Y))


def raise_interrupt(record):
    raise KeyboardInterrupt


NINE_FEATURES = pd.DataFrame(X[:, :9]).add_prefix("x")
FAILED_FITS = {
    "NaN": ({}, (NINE_FEATURES * np.nan, Y), {}),
    "one class": ({}, (NINE_FEATURES, 0 * Y), {}),
    "bad weights": ({}, (NINE_FEATURES, Y), {"sample_weight": -Y}),
    "too few rows to hold out": ({"validation_fraction": 0.9}, (NINE_FEATURES[:2], Y[:2]), {}),
    "divergence": ({"learning_rate": 1e300}, (NINE_FEATURES, Y % 3), {}),
    "autoencoder, NaN": ({}, (NINE_FEATURES * np.nan,), {}),
    "autoencoder, divergence": ({"beta": 1e308}, (NINE_FEATURES * 5,), {}),
    "autoencoder, Ctrl-C": ({}, (NINE_FEATURES * 5,), {"monitor": raise_interrupt}),
}


@pytest.mark.parametrize("case", FAILED_FITS)
@pytest.mark.parametrize("was_fitted", [False, True])
def test_failed_fit_restores_the_estimator(case, was_fitted):
    parameters, data, options = FAILED_FITS[case]
    model = (
        SparseAutoencoder(4, max_iter=2)
        if "auto" in case
        else build_classifier(early_stopping=True)
    )
    before = pickle.dumps((model.fit(X, Y) if was_fitted else model).set_params(**parameters))
    with pytest.raises((ValueError, KeyboardInterrupt)):
        model.fit(*data, **options)
    assert pickle.dumps(model) == before


def test_failed_first_partial_fit_sets_no_attributes():
    model = build_classifier()
    with pytest.raises(ValueError, match="not among"):
        model.partial_fit(NINE_FEATURES, Y, classes=[0, 1])
    assert vars(model) == vars(build_classifier())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("activation", "reference_activation"),
    [("sigmoid", expit), ("tanh", np.tanh), ("relu", lambda z: np.maximum(z, 0))],
)
def test_blocked_prediction_matches_numpy(activation, reference_activation, dtype):
    model = build_classifier(hidden_layer_sizes=(7,), activation=activation).fit(X.astype(dtype), Y)
    inputs = np.tile(X.astype(dtype), (4, 1))[1:] * 3
    (first, second), biases = model.coefs_, model.intercepts_
    expected = log_softmax(
        reference_activation(inputs @ first + biases[0]) @ second + biases[1], axis=1
    )
    rtol = 200 * np.finfo(dtype).eps
    np.testing.assert_allclose(model.predict_log_proba(inputs), expected, rtol, strict=True)


def test_log_probability_near_zero_is_accurate():
    model = build_classifier(hidden_layer_sizes=()).fit([[0.0], [1.0]], [0, 1])
    model.coefs_, model.intercepts_ = [np.array([[0.0, 50.0]])], [np.zeros(2)]
    np.testing.assert_allclose(model.predict_log_proba([[1.0]]), [[-50, -np.exp(-50)]], 1e-12)


def test_mismatched_weight_shape_is_rejected_before_compiled_code_runs():
    model = build_classifier().fit(X, Y)
    model.coefs_[0] = np.zeros((1000, 20))
    with pytest.raises(ValueError, match="do not match the layer sizes"):
        model.partial_fit(X, Y)


def test_sigint_interrupts_within_an_epoch(monkeypatch):
    compile_loop, batch_counts = trainer.compile_training_loop, []

    def compile_interrupting_loop(*types):
        def run_steps(*arguments):
            if arguments[-1]:
                batch_counts.append(arguments[5])
                if len(batch_counts) == 1:
                    threading.Thread(target=signal.raise_signal, args=[signal.SIGINT]).start()
            return compile_loop(*types)(*arguments)

        return run_steps

    monkeypatch.setattr(trainer, "compile_training_loop", compile_interrupting_loop)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            build_classifier(hidden_layer_sizes=(1000, 1000), batch_size=1).fit(X, Y)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sum(batch_counts) < len(X) / 2


@pytest.mark.parametrize(
    ("options", "y", "weights", "message"),
    [
        ({"hidden_layer_sizes": (5, 0)}, Y, None, "hidden_layer_sizes"),
        ({"hidden_layer_sizes": (2.5,)}, Y, None, "hidden_layer_sizes"),
        ({"loss": "hinge"}, Y, None, "'loss' parameter"),
        ({"learning_rate": np.nan}, Y, None, "'learning_rate' parameter"),
        ({}, 0 * Y, None, "two classes"),
        ({}, np.column_stack([Y, Y]), None, "only 0s and 1s"),
        ({}, Y, -np.ones(len(Y)), "Negative"),
    ],
)
def test_invalid_input_is_rejected(options, y, weights, message):
    with pytest.raises(ValueError, match=message):
        build_classifier(**options).fit(X, y, sample_weight=weights)
