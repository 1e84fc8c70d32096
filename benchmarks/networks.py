"""Time an epoch of SGD in float32, against scikit-learn, PyTorch and a jitted JAX scan.

Usage: python benchmarks/networks.py DIRECTORY [TEXT]

It runs the cases whose names contain TEXT on the first 50,000 images in a directory of IDX files.
All implementations use the same initial weights, sigmoid hidden units and softmax cross-entropy,
and shuffle in each epoch. crossent and scikit-learn run through partial_fit, with input validation.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from harness import format_milliseconds, measure_median_times, print_header, print_row
from sklearn.neural_network import MLPClassifier

from crossent.networks import NetworkClassifier
from crossent.networks._idx import read_idx_directory

CASES = [(30, 10), (100, 10), (30, 200), (100, 200)]
EXAMPLES, LEARNING_RATE, WARM_UP_EPOCHS = 50_000, 0.1, 3
# The implementations shuffle differently, so their test accuracies can differ by this much.
ACCURACY_TOLERANCE = 0.01


def make_estimator_epoch(model, initial_parameters, X, y):
    model.partial_fit(X[:200], y[:200], classes=np.unique(y))
    for array, value in zip(model.coefs_ + model.intercepts_, initial_parameters, strict=True):
        array[...] = value
    return lambda: model.partial_fit(X, y).coefs_ + model.intercepts_


def make_torch_epoch(initial_parameters, X, y, batch_size):
    first, second = (torch.nn.Linear(*weights.shape) for weights in initial_parameters[:2])
    parameters = [first.weight, second.weight, first.bias, second.bias]
    for parameter, value in zip(parameters, initial_parameters, strict=True):
        parameter.data.copy_(torch.from_numpy(value.T))
    model = torch.nn.Sequential(first, torch.nn.Sigmoid(), second)
    optimizer = torch.optim.SGD(parameters, LEARNING_RATE)
    X, y = torch.from_numpy(X), torch.from_numpy(y)
    torch.manual_seed(0)

    def run_epoch():
        for rows in torch.randperm(len(X)).split(batch_size):
            optimizer.zero_grad()
            logits = model(X.index_select(0, rows))
            torch.nn.functional.cross_entropy(logits, y[rows]).backward()
            optimizer.step()
        return [parameter.detach().numpy().T for parameter in parameters]

    return run_epoch


def compute_logits(parameters, X):
    first, second, first_bias, second_bias = parameters
    return jax.nn.sigmoid(X @ first + first_bias) @ second + second_bias


def make_jax_epoch(initial_parameters, X, y, batch_size):
    def compute_cost(parameters, X, y):
        return optax.softmax_cross_entropy_with_integer_labels(
            compute_logits(parameters, X), y
        ).mean()

    @jax.jit
    def scan_batches(parameters, X, y, batches):
        def run_step(parameters, rows):
            gradients = jax.grad(compute_cost)(parameters, X[rows], y[rows])
            return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, parameters, gradients), None

        return jax.lax.scan(run_step, parameters, batches)[0]

    parameters = [jnp.asarray(array) for array in initial_parameters]
    X, y = jnp.asarray(X), jnp.asarray(y)
    random = np.random.default_rng(0)

    def run_epoch():
        batches = random.permutation(len(X)).reshape(-1, batch_size)
        parameters[:] = jax.block_until_ready(scan_batches(parameters, X, y, batches))
        return parameters

    return run_epoch


def measure_case(hidden, batch_size, X, y, test):
    random = np.random.default_rng(0)
    shapes = (X.shape[1], hidden), (hidden, y.max() + 1)
    initial_parameters = [
        random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes
    ]
    initial_parameters += [np.zeros(shape[1], np.float32) for shape in shapes]
    shared = {"hidden_layer_sizes": (hidden,), "solver": "sgd", "batch_size": batch_size}
    classifier = NetworkClassifier(
        activation="sigmoid", learning_rate=LEARNING_RATE, random_state=0, **shared
    )
    sklearn_classifier = MLPClassifier(
        activation="logistic",
        learning_rate_init=LEARNING_RATE,
        momentum=0,
        nesterovs_momentum=False,
        alpha=0,
        random_state=np.random.RandomState(0),
        **shared,
    )
    implementations = {
        "crossent": make_estimator_epoch(classifier, initial_parameters, X, y),
        "scikit-learn": make_estimator_epoch(sklearn_classifier, initial_parameters, X, y),
        "PyTorch": make_torch_epoch(initial_parameters, X, y, batch_size),
        "JAX scan": make_jax_epoch(initial_parameters, X, y, batch_size),
    }
    for run_epoch in [*implementations.values()] * WARM_UP_EPOCHS:
        run_epoch()
    accuracies = {
        name: float((compute_logits(run_epoch(), test.pixels).argmax(axis=1) == test.labels).mean())
        for name, run_epoch in implementations.items()
    }
    if np.ptp(list(accuracies.values())) > ACCURACY_TOLERANCE:
        raise AssertionError(f"The implementations' test accuracies disagree: {accuracies}")
    return measure_median_times(implementations)


def main(directory, name_filter=""):
    train, test = read_idx_directory(directory)
    X, y = train.pixels[:EXAMPLES], train.labels[:EXAMPLES].astype(np.int64)
    peers = "scikit-learn", "PyTorch", "JAX scan"
    print_header("Milliseconds an epoch, and crossent's speed-up", "Case", "crossent", *peers)
    for hidden, batch_size in CASES:
        if name_filter in (name := f"{X.shape[1]}-{hidden}-{y.max() + 1}, batches of {batch_size}"):
            times = measure_case(hidden, batch_size, X, y, test or train)
            crossent_seconds = times["crossent"]
            cells = (
                f"{format_milliseconds(times[peer])} ({times[peer] / crossent_seconds:.1f}×)"
                for peer in peers
            )
            print_row(name, format_milliseconds(crossent_seconds), *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
