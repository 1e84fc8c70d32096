"""Reproduce the published training results, and print them as Markdown tables.

Usage: python scripts/reproduce.py neuron
       python scripts/reproduce.py nielsen MNIST_DIRECTORY [--seeds N]
       python scripts/reproduce.py fashion FASHION_MNIST_DIRECTORY
       python scripts/reproduce.py autoencoder MNIST_DIRECTORY

The exit status is 1 if a result is outside its tolerance.
"""

import argparse
import sys
from functools import partial

import numpy as np
from sklearn.preprocessing import StandardScaler

from crossent.networks import NetworkClassifier, SparseAutoencoder
from crossent.networks._idx import read_idx_directory
from crossent.networks._neuron import train_neuron

SEEDS = 0, 1, 2
# Initial (weight, bias): the outputs after 300 updates under the quadratic and cross-entropy costs.
NEURON = {(0.6, 0.9): (0.093956, 0.011638), (2.0, 2.0): (0.202848, 0.012009)}
# Nielsen, Neural Networks and Deep Learning, chapters 1 and 3: cost, H, η, λ and accuracy.
NIELSEN = [
    ("quadratic", 30, 3.0, 0, 95.42),
    ("sigmoid", 30, 0.5, 0, 95.49),
    ("sigmoid", 30, 0.5, 5, 96.49),
    ("quadratic", 100, 3.0, 0, 96.59),
    ("sigmoid", 100, 0.5, 0, 96.82),
]
NIELSEN_TOLERANCE, FASHION_MIN_ACCURACY, SPARSITY_TOLERANCE = 0.5, 88.0, 0.02


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*columns):
    print_row(*columns)
    print_row(*["---"] * len(columns))


def format_scores(scores):
    return ", ".join(f"{score:.2f}" for score in scores)


def reproduce_neuron():
    print_header("Start", "Quadratic", "Cross-entropy")
    for (weight, bias), expected in NEURON.items():
        outputs = [
            train_neuron(weight, bias, loss=loss).output[-1]
            for loss in ("quadratic", "cross-entropy")
        ]
        print_row(f"w = {weight:g}, b = {bias:g}", *(f"{output:.6f}" for output in outputs))
        yield np.allclose(outputs, expected, rtol=0, atol=5e-7)


def reproduce_nielsen(train, test, seed_count):
    train = train.select_rows(slice(50_000))

    def compute_best_accuracy(model):
        epochs = model.iter_fit(train.pixels, train.labels)
        return 100 * max(model.score(test.pixels, test.labels) for _ in epochs)

    range_title = f"Lowest, median and highest of {seed_count} seeds"
    print_header(
        "Cost", "H", "η", "λ", "Published", "Seeds 0 to 2", "Best minus published", range_title
    )
    for loss, hidden, rate, l2, published in NIELSEN:
        options = {"batch_size": 10, "max_epochs": 30, "l2": l2, "init": "normal"}
        scores = [
            compute_best_accuracy(
                NetworkClassifier(
                    hidden, "sigmoid", loss, "sgd", rate, random_state=seed, **options
                )
            )
            for seed in range(seed_count)
        ]
        cost = "cross-entropy" if loss == "sigmoid" else loss
        first_scores, quantiles = scores[: len(SEEDS)], np.quantile(scores, [0, 0.5, 1])
        difference = max(first_scores) - published
        print_row(
            cost,
            hidden,
            rate,
            l2,
            published,
            format_scores(first_scores),
            f"{difference:+.2f}",
            format_scores(quantiles),
        )
        yield abs(difference) <= NIELSEN_TOLERANCE


def reproduce_fashion(train, test):
    scaler = StandardScaler().fit(train.pixels)
    inputs, test_inputs = scaler.transform(train.pixels), scaler.transform(test.pixels)
    scores = []
    for seed in SEEDS:
        model = NetworkClassifier(learning_rate=1e-4, l2=60, early_stopping=True, random_state=seed)
        scores.append(100 * model.fit(inputs, train.labels).score(test_inputs, test.labels))
    print_header("Published", "Mean", "Seeds 0 to 2")
    print_row(87.1, f"{np.mean(scores):.2f}", format_scores(scores))
    yield min(scores) >= FASHION_MIN_ACCURACY


def reproduce_autoencoder(train, _):
    print_header("Reconstruction cost", "β", "λ", "Mean activation", "Lowest unit", "Highest unit")
    for loss in "cross-entropy", "quadratic":
        model = SparseAutoencoder(loss=loss, random_state=0).fit(train.pixels[:10_000])
        means = model.mean_activation_
        cells = (f"{x:.3f}" for x in (means.mean(), means.min(), means.max()))
        print_row(loss, f"{model.beta_:g}", f"{model.l2_:g}", *cells)
        yield abs(means.mean() - model.rho) <= SPARSITY_TOLERANCE


def main():
    parser = argparse.ArgumentParser(usage=__doc__.partition("Usage: ")[2])
    parser.add_argument("result", choices=["neuron", "nielsen", "fashion", "autoencoder"])
    parser.add_argument("directory", nargs="?", help="the four IDX files")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="seed count for nielsen")
    arguments = parser.parse_args()
    if arguments.result == "neuron":
        checks = reproduce_neuron()
    elif arguments.directory is None:
        parser.error(f"{arguments.result} needs a directory of IDX files")
    else:
        train, test = read_idx_directory(arguments.directory)
        if test is None:
            parser.error(f"{arguments.directory} has no test images")
        reproduce = {
            "nielsen": partial(reproduce_nielsen, seed_count=max(arguments.seeds, len(SEEDS))),
            "fashion": reproduce_fashion,
            "autoencoder": reproduce_autoencoder,
        }
        checks = reproduce[arguments.result](train, test)
    if failure_count := sum(not passed for passed in checks):
        sys.exit(f"Results outside their tolerance: {failure_count}.")


if __name__ == "__main__":
    main()
