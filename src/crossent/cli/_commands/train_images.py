"""`crossent train` on images: train one network per cost, and plot the learning curves."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crossent.cli import _plots
from crossent.cli._datasets import Dataset, load_images
from crossent.cli._report import Report, Table, show_progress
from crossent.networks import NetworkClassifier

_COST_NAMES = {
    "quadratic": "quadratic",
    "sigmoid": "sigmoid cross-entropy",
    "softmax": "softmax cross-entropy",
}


def train_and_report(
    arguments: argparse.Namespace, models: list[NetworkClassifier], plot_path: Path
) -> Report:
    dataset = load_images(arguments.data, arguments.seed, arguments.examples)
    runs = []
    with show_progress() as progress:
        for model in models:
            task = progress.add_task(_COST_NAMES[model.loss], total=arguments.epochs, status="")
            start = time.perf_counter()
            for accuracy in _train_and_evaluate(model, dataset):
                progress.update(task, advance=1, status=f"{accuracy:.1%} accuracy")
            runs.append(_summarize_run(model, time.perf_counter() - start))
    _plots.save_figure(_plots.plot_learning_curves(runs, dataset.name), plot_path)

    sizes = [models[0].n_features_in_, *arguments.hidden, len(models[0].classes_)]
    shared_options = "activation", "solver", "batch_size", "epochs", "l2", "init", "seed"
    settings = {"layers": sizes} | {name: getattr(arguments, name) for name in shared_options}
    return Report(
        dataset.build_summary() | settings | {"runs": runs, "picture": str(plot_path)},
        [
            dataset.format_description(),
            f"A {'-'.join(map(str, sizes))} network, from the same initial weights for each cost",
            _build_comparison_table(runs),
            f"Saved the learning curves to {plot_path}",
        ],
    )


def _train_and_evaluate(model: NetworkClassifier, dataset: Dataset) -> Iterator[float]:
    """Train, yielding each epoch's test accuracy and adding it to the epoch's record."""
    for record in model.iter_fit(dataset.train.pixels, dataset.train.labels):
        record["test_accuracy"] = model.score(dataset.test.pixels, dataset.test.labels)
        yield record["test_accuracy"]


def _summarize_run(model: NetworkClassifier, seconds: float) -> dict[str, Any]:
    best = max(model.history_, key=lambda record: record["test_accuracy"])
    return {
        "loss": model.loss,
        "name": _COST_NAMES[model.loss],
        "learning_rate": model.learning_rate_,
        "test_accuracy": model.history_[-1]["test_accuracy"],
        "best_test_accuracy": best["test_accuracy"],
        "best_epoch": best["epoch"],
        "seconds": seconds,
        "history": model.history_,
    }


def _build_comparison_table(runs: list[dict[str, Any]]) -> Table:
    accuracies = (f"Test accuracy\n{when}" for when in ("after epoch 1", "at the end"))
    return Table(
        ["Cost", "Rate", *accuracies, "Best\n(epoch)"],
        [
            [
                run["name"],
                f"{run['learning_rate']:g}",
                f"{run['history'][0]['test_accuracy']:.2%}",
                f"{run['test_accuracy']:.2%}",
                f"{run['best_test_accuracy']:.2%} ({run['best_epoch']})",
            ]
            for run in runs
        ],
    )
