"""The drop-ins and estimators against their peers on random shapes, worst first.

Usage: python benchmarks/interfaces.py [--seed N] [TEXT ...]
"""

import tracemalloc
import warnings
from functools import partial

import harness
import numpy as np
import pandas as pd
import scipy.stats
import torch
import torch.nn.functional as F
from harness import (
    check_agreement,
    format_milliseconds,
    format_shape,
    measure_median_times,
    parse_arguments,
    print_header,
    print_row,
    select_cases,
)
from sklearn import metrics
from sklearn._loss import HalfBinomialLoss, HalfMultinomialLoss
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import crossent as ce
import crossent.scipy
import crossent.sklearn
import crossent.torch
from crossent.networks import NetworkClassifier, SparseAutoencoder

# Each case runs at one to two times each of these numbers of elements.
SIZES = 1_000, 100_000, 1_000_000
HIDDEN_SIZE, EPOCH_COUNT, ITERATION_COUNT = 50, 2, 5


def create_gradient_step(loss, leaves, *other_tensors):
    def run_step():
        value = loss(*leaves, *other_tensors)
        return value.detach(), *torch.autograd.grad(value, leaves, torch.ones_like(value))

    return run_step


def build_torch_case(name, rng, shape, *, weight=False, **options):
    """A function of torch.nn.functional or a module of torch.nn, with its gradients."""
    row_count, class_count = shape
    draw_uniform = lambda *size: torch.from_numpy(rng.random(size, np.float32))  # noqa: E731
    leaves, target = [draw_uniform(*shape)], draw_uniform(*shape).round()
    if not name.startswith(("binary", "BCE")):
        target = torch.from_numpy(rng.integers(class_count, size=row_count))
    if name.lower().startswith("linear"):
        leaves = [
            draw_uniform(row_count, HIDDEN_SIZE) - 0.5,
            draw_uniform(class_count, HIDDEN_SIZE) - 0.5,
        ]
    options |= {"weight": draw_uniform(class_count)} if weight else {}
    leaves = [leaf.requires_grad_() for leaf in leaves]
    if name.islower():
        losses = [partial(getattr(module, name), **options) for module in (crossent.torch, F)]
    elif name.startswith("Linear"):
        modules = [
            getattr(module, name)(HIDDEN_SIZE, class_count) for module in (crossent.torch, torch.nn)
        ]
        modules[0].load_state_dict(modules[1].state_dict())
        losses, leaves = modules, leaves[:1]
    else:
        losses = [getattr(module, name)(**options) for module in (crossent.torch, torch.nn)]
    return [create_gradient_step(loss, leaves, target) for loss in losses]


def build_log_loss_case(rng, shape, *, labels, binary=False, convert_table=np.asarray):
    row_count, class_count = (shape[0] * shape[1], 2) if binary else shape
    q = rng.random(row_count) if binary else rng.dirichlet(np.ones(class_count), row_count)
    arguments = labels(rng.permutation(row_count) % class_count), convert_table(q)
    return [partial(module.log_loss, *arguments) for module in (crossent.sklearn, metrics)]


def to_string_labels(indices):
    return np.array([f"class {index}" for index in range(indices.max() + 1)])[indices]


def build_entropy_case(rng, shape, *, arrays=1, **options):
    counts = rng.random((arrays, *shape))
    return [partial(module.entropy, *counts, **options) for module in (crossent.scipy, scipy.stats)]


def build_hessian_case(rng, shape, *, binary):
    logits = rng.standard_normal(shape[0] * shape[1] if binary else shape)
    labels = rng.integers(2 if binary else shape[1], size=len(logits))
    loss = ce.sigmoid_cross_entropy if binary else ce.softmax_cross_entropy
    peer = HalfBinomialLoss() if binary else HalfMultinomialLoss(n_classes=shape[1])
    return [
        partial(ce.grad_and_hessian(loss), logits, labels),
        partial(peer.gradient_hessian, labels.astype(float), logits, n_threads=2),
    ]


def create_linear_inputs(rng, shape):
    hidden, weight = (rng.random((size, HIDDEN_SIZE), np.float32) - 0.5 for size in shape)
    return hidden, weight, rng.integers(shape[1], size=shape[0])


def build_token_stats_case(rng, shape):
    def compute_fused(*tensors):
        return torch.stack(ce.linear_token_stats(*tensors)[:2])

    def compute_unfused(hidden, weight, labels):
        log_probs = (hidden @ weight.T).log_softmax(-1)
        log_probs.argmax(-1)
        return torch.stack(
            [log_probs.gather(1, labels[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)]
        )

    *leaves, labels = map(torch.from_numpy, create_linear_inputs(rng, shape))
    leaves = [leaf.requires_grad_() for leaf in leaves]
    return [
        create_gradient_step(function, leaves, labels)
        for function in (compute_fused, compute_unfused)
    ]


def build_linear_loss_case(rng, shape):
    return [partial(ce.value_and_grad(ce.linear_cross_entropy), *create_linear_inputs(rng, shape))]


def build_classifier_case(rng, shape, *, method, activation="relu"):
    X, y = rng.standard_normal(shape, np.float32), np.arange(shape[0]) % 7
    common_options = {"batch_size": min(64, len(X)), "random_state": 0}
    estimator = NetworkClassifier(
        (HIDDEN_SIZE,), activation, max_epochs=EPOCH_COUNT, **common_options
    ).fit(X, y)
    activation = activation.replace("sigmoid", "logistic")
    peer = MLPClassifier((HIDDEN_SIZE,), activation, max_iter=EPOCH_COUNT, **common_options).fit(
        X, y
    )
    peer.coefs_, peer.intercepts_ = estimator.coefs_, estimator.intercepts_
    if method == "fit":  # They start from different weights, so only the epochs can agree.
        return [lambda model=model: model.fit(X, y).n_iter_ for model in (estimator, peer)]
    return [partial(getattr(model, method), X) for model in (estimator, peer)]


def build_autoencoder_case(rng, shape, *, method):
    X = rng.random(shape, np.float32)
    model = SparseAutoencoder(HIDDEN_SIZE, max_iter=ITERATION_COUNT, random_state=0).fit(X)
    x, fitted = torch.from_numpy(X), [torch.from_numpy(a) for a in model.coefs_ + model.intercepts_]

    def fit():
        layers = torch.nn.Linear(shape[1], HIDDEN_SIZE), torch.nn.Linear(HIDDEN_SIZE, shape[1])
        parameters = [parameter for layer in layers for parameter in layer.parameters()]
        options = {"max_eval": 100, "history_size": 10, "line_search_fn": "strong_wolfe"}
        optimizer = torch.optim.LBFGS(parameters, max_iter=ITERATION_COUNT, **options)

        def compute_cost():
            optimizer.zero_grad()
            activations = layers[0](x).sigmoid()
            means, rho = activations.mean(0), torch.full((HIDDEN_SIZE,), model.rho)
            total = F.binary_cross_entropy_with_logits(
                layers[1](activations), x, reduction="sum"
            ) / len(x)
            total = total + model.beta_ * F.binary_cross_entropy(means, rho, reduction="sum")
            total = total + model.l2_ / 2 * sum(layer.weight.square().sum() for layer in layers)
            total.backward()
            return total.detach()

        optimizer.step(compute_cost)
        return optimizer.state[parameters[0]]["n_iter"]

    if method == "fit":
        return [lambda: model.fit(X).n_iter_, fit]
    return [partial(model.transform, X), lambda: torch.addmm(fitted[2], x, fitted[0]).sigmoid_()]


OPTIONS = {"": {}, ", weight": {"weight": True}, ", none": {"reduction": "none"}}
SMOOTHED = OPTIONS | {", smoothing": {"label_smoothing": 0.1}}
CASES = {
    f"torch {name}{suffix}": partial(build_torch_case, name, **options)
    for name in crossent.torch.__all__
    for suffix, options in (OPTIONS if "binary" in name else SMOOTHED).items()
    if name.islower() or not options
} | {
    "log_loss, integers": partial(build_log_loss_case, labels=np.asarray),
    "log_loss, texts": partial(build_log_loss_case, labels=to_string_labels),
    "log_loss, binary": partial(build_log_loss_case, labels=np.asarray, binary=True),
    "log_loss, pandas": partial(
        build_log_loss_case,
        labels=lambda y: pd.Series(to_string_labels(y)),
        convert_table=pd.DataFrame,
    ),
    "scipy entropy, first axis": build_entropy_case,
    "scipy entropy, last axis": partial(build_entropy_case, axis=-1),
    "scipy entropy, all axes": partial(build_entropy_case, axis=None),
    "scipy entropy, two arrays": partial(build_entropy_case, arrays=2),
    "grad_and_hessian, softmax": partial(build_hessian_case, binary=False),
    "grad_and_hessian, sigmoid": partial(build_hessian_case, binary=True),
    "linear_token_stats": build_token_stats_case,
    "classifier fit": partial(build_classifier_case, method="fit"),
    "classifier predict": partial(build_classifier_case, method="predict"),
    "classifier predict_proba": partial(build_classifier_case, method="predict_proba"),
    "classifier predict, sigmoid": partial(
        build_classifier_case, method="predict", activation="sigmoid"
    ),
    "autoencoder fit": partial(build_autoencoder_case, method="fit"),
    "autoencoder transform": partial(build_autoencoder_case, method="transform"),
}
GROWTH_CASES = {
    f"growth: {name}": build
    for name, build in (CASES | {"linear loss": build_linear_loss_case}).items()
    if name.startswith(("classifier", "autoencoder", "linear loss"))
}


def measure_speedups(name, build, rng):
    # After NumPy's matmuls its BLAS threads spin for a tenth of a second, and would slow PyTorch.
    harness.PAUSE_SECONDS = 0.2 if name.startswith("autoencoder") else 0.02
    for size in SIZES:
        # Rows outnumber columns, so that every class occurs.
        column_count = int(3 * (size**0.5 / 3) ** rng.random())
        shape = int(size * rng.uniform(1, 2)) // column_count + 1, column_count
        implementations = dict(zip(("crossent", "peer"), build(rng, shape), strict=True))
        check_agreement({key: partial(run_as_tuple, step) for key, step in implementations.items()})
        seconds, peer_seconds = measure_median_times(implementations, rounds=3).values()
        times = format_milliseconds(seconds), format_milliseconds(peer_seconds)
        yield peer_seconds / seconds, name, format_shape(shape), *times


def run_as_tuple(step):
    return result if isinstance(result := step(), tuple) else (result,)


def measure_time_and_memory(step):
    seconds = measure_median_times({"crossent": step}, rounds=3)["crossent"]
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main():
    select = partial(select_cases, arguments=parse_arguments(__doc__))
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows = [row for case in select(CASES) for row in measure_speedups(*case)]
    print_header("Worst first", "Case", "Shape", "Milliseconds", "Peer's time", "Speed-up")
    for ratio, *cells in sorted(rows):
        print_row(*cells, f"{ratio:.2f}×")
    print_header("From 5,000×200 to ten times the rows", "Case", "Time", "Peak memory", "Final MB")
    for name, build, rng in select(GROWTH_CASES):
        small, large = (measure_time_and_memory(build(rng, (n, 200))[0]) for n in (5_000, 50_000))
        growths = (f"{after / before:.1f}×" for before, after in zip(small, large, strict=True))
        print_row(name, *growths, f"{large[1] / 1e6:.1f}")


if __name__ == "__main__":
    main()
