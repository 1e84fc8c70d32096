"""Compare the compiled loop with finite differences and with PyTorch's optimisers."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.special import expit, log_expit, log_softmax
from sklearn.linear_model import LogisticRegression

from crossent._backends.cpu.runtime.thread_count import get_usable_core_count
from crossent._backends.cpu.runtime.thread_pool import get_thread_pool
from crossent.networks import NetworkClassifier
from crossent.networks.compiled import trainer

LOSSES = ["softmax", "sigmoid", "quadratic"]
ACTIVATIONS = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda z: np.maximum(z, 0)}


def make_dataset(row_count, feature_count, class_count, dtype=np.float64):
    random = np.random.default_rng(0)
    X = random.standard_normal((row_count, feature_count)).astype(dtype)
    return X, np.arange(row_count) % class_count, random.uniform(0.2, 3, row_count)


def copy_parameters(model):
    return [array.copy() for array in model.coefs_ + model.intercepts_]


def compute_reference_cost(arrays, X, targets, weights, model):
    """Compute the documented cost without the library."""
    matrices, biases = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    z = X @ matrices[0] + biases[0]
    for matrix, bias in zip(matrices[1:], biases[1:], strict=True):
        z = ACTIVATIONS[model.activation](z) @ matrix + bias
    terms = {
        "softmax": -targets * log_softmax(z, axis=1),
        "sigmoid": -targets * log_expit(z) - (1 - targets) * log_expit(-z),
        "quadratic": (expit(z) - targets) ** 2 / 2,
    }[model.loss]
    penalty = model.l2 / 2 * sum((matrix**2).sum() for matrix in matrices)
    return (weights @ terms.sum(axis=1) + penalty) / weights.sum()


def compute_finite_differences(function, arrays, step=1e-6):
    for array in arrays:
        gradients = np.empty_like(array)
        for index, value in np.ndenumerate(array.copy()):
            array[index] = value + step
            upper_value = function()
            array[index] = value - step
            gradients[index] = (upper_value - function()) / (2 * step)
            array[index] = value
        yield gradients


def check_gradient(X, y, targets, weights, **options):
    model = NetworkClassifier(solver="sgd", learning_rate=0.01, l2=0.7, random_state=0, **options)
    before = copy_parameters(model.partial_fit(X, y, sample_weight=weights))
    after = copy_parameters(model.partial_fit(X, y, sample_weight=weights))
    gradients = compute_finite_differences(
        lambda: compute_reference_cost(before, X, targets, weights, model), before
    )
    for gradient, old, new in zip(gradients, before, after, strict=True):
        np.testing.assert_allclose((old - new) / 0.01, gradient, rtol=1e-6, atol=1e-8)
    unpenalised = compute_reference_cost(before, X, targets, weights, model.set_params(l2=0))
    assert model.history_[-1]["loss"] == pytest.approx(unpenalised, rel=1e-12)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("hidden", [(), (5,), (19, 9)])
def test_a_step_follows_the_finite_difference_gradient(hidden, activation, loss):
    X, y, weights = make_dataset(23, 4, 3)
    options = {"hidden_layer_sizes": hidden, "activation": activation, "loss": loss}
    check_gradient(X, y, np.eye(3)[y], weights, **options)


@pytest.mark.parametrize("loss", ["sigmoid", "quadratic"])
def test_a_multi_label_step_follows_the_finite_difference_gradient(loss):
    X, _, weights = make_dataset(23, 4, 3)
    labels = (X[:, :3] > 0).astype(int)
    check_gradient(X, labels, labels, weights, hidden_layer_sizes=(5,), loss=loss)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 3e-5)])
@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize(
    ("features", "hidden", "classes", "batch_size"),
    [(1, (1,), 2, 7), (33, (50, 17), 21, 13), (300, (100,), 10, 120)],
)
def test_epochs_match_pytorch(features, hidden, classes, batch_size, solver, dtype, tolerance):
    X, y, weights = make_dataset(150, features, classes, dtype)
    random = np.random.RandomState(0)
    options = {"solver": solver, "learning_rate": 0.01, "batch_size": batch_size, "l2": 3.0}
    model = NetworkClassifier(hidden, "tanh", random_state=random, **options)
    # A negligible SGD step initializes the weights without creating Adam's state.
    model.set_params(solver="sgd", learning_rate=1e-30).partial_fit(X, y).set_params(**options)
    tensors = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in copy_parameters(model)
    ]
    matrices, biases = tensors[: len(hidden) + 1], tensors[len(hidden) + 1 :]
    groups = [{"params": matrices, "weight_decay": 3.0 / weights.sum()}, {"params": biases}]
    optimizer = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[solver](groups, lr=0.01)
    reference_random = np.random.RandomState()
    reference_random.set_state(random.get_state())

    for _ in range(2):
        model.partial_fit(X, y, sample_weight=weights)
        for rows in np.split(reference_random.permutation(150), range(batch_size, 150, batch_size)):
            z = torch.tensor(X[rows]).double() @ matrices[0] + biases[0]
            for matrix, bias in zip(matrices[1:], biases[1:], strict=True):
                z = z.tanh() @ matrix + bias
            costs = torch.nn.functional.cross_entropy(z, torch.tensor(y[rows]), reduction="none")
            optimizer.zero_grad()
            (costs * torch.tensor(weights[rows] / weights.mean())).mean().backward()
            optimizer.step()
    for actual, expected in zip(copy_parameters(model), tensors, strict=True):
        assert actual.dtype == dtype
        # Compare norms, because Adam amplifies the rounding error of near-zero gradients.
        assert (
            np.linalg.norm(actual - expected.detach().numpy()) < tolerance * expected.norm().item()
        )


@pytest.mark.parametrize(("loss", "classes"), [("softmax", 3), ("sigmoid", 2)])
def test_no_hidden_layer_is_logistic_regression(loss, classes):
    X, y, _ = make_dataset(60, 4, classes)
    X[:, 0] += y
    model = NetworkClassifier((), loss=loss, solver="sgd", learning_rate=1.0, l2=2.0)
    model.set_params(max_epochs=1500, random_state=0).fit(X, y)
    expected = LogisticRegression(alpha=2.0, tol=1e-10).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), rtol=1e-5)


def test_results_are_bitwise_equal_for_any_thread_count(monkeypatch):
    X, y, _ = make_dataset(500, 300, 10, np.float32)
    results, thread_counts = [], []

    def record_thread_count(thread_count):
        thread_counts.append(thread_count)
        return get_thread_pool(thread_count)

    monkeypatch.setattr(trainer, "get_thread_pool", record_thread_count)
    for threads in "1", "4":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        model = NetworkClassifier(batch_size=200, max_epochs=3, random_state=0)
        results.append(np.concatenate([x.ravel() for x in copy_parameters(model.fit(X, y))]))
    np.testing.assert_array_equal(*results)
    assert thread_counts == [1, min(4, get_usable_core_count())]


def test_generic_cpu_target_matches_native(tmp_path):
    script = """
import sys, numpy as np
from crossent.networks import NetworkClassifier
X = np.random.default_rng(0).standard_normal((70, 33), np.float32)
model = NetworkClassifier((20, 9), "tanh", batch_size=14, max_epochs=2, random_state=0)
np.save(sys.argv[1], model.fit(X, np.arange(70) % 3).predict_proba(X))
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    for name, variables in ("native.npy", {}), ("generic.npy", generic):
        command = [sys.executable, "-c", script, tmp_path / name]
        subprocess.run(command, env=os.environ | variables, check=True)
    native_result, generic_result = (
        np.load(tmp_path / "native.npy"),
        np.load(tmp_path / "generic.npy"),
    )
    np.testing.assert_allclose(generic_result, native_result, rtol=1e-5)


def test_class_count_above_the_row_splitting_threshold():
    classes = np.arange(140_000)
    network = NetworkClassifier(hidden_layer_sizes=(), random_state=0)
    network.partial_fit(np.zeros((2, 1)), [3, 139_999], classes=classes)
    np.testing.assert_allclose(network.history_[0]["loss"], np.log(len(classes)), rtol=1e-12)
