"""`crossent train TABLE`: train one network, score it on held-out rows, and save it."""

import argparse
from typing import Any

import numpy as np

from crossent.cli import _options, _outputs
from crossent.cli._commands.score import build_metrics_table
from crossent.cli._report import Report, Table, show_progress
from crossent.cli._tables import model_file
from crossent.cli._tables.cells import format_value, format_values
from crossent.cli._tables.examples import Examples, read_examples
from crossent.cli._tables.forecasts import Rows
from crossent.cli._tables.scoring import Score, score_rows
from crossent.networks import NetworkClassifier
from crossent.networks.model import Network

# With fewer rows a validation split is too small, so only weight decay regularizes.
_MIN_EARLY_STOPPING_ROWS = 50
# A small table has few steps per epoch, so Adam needs a larger learning rate to converge.
_SMALL_TABLE_ROWS, _SMALL_TABLE_RATE = 1000, 0.005
_SCORE_BATCH_ELEMENTS = 2**20


def train_and_report(arguments: argparse.Namespace, classifier: NetworkClassifier) -> Report:
    with _options.open_table_reader(arguments) as reader:
        table = reader.open(arguments.data, [arguments.target])
        target = table.find_column(arguments.target)
        examples = read_examples(
            table,
            target,
            ignored=table.find_columns(arguments.ignore) + table.find_columns(arguments.id),
            as_text=table.find_columns(arguments.text),
            case=arguments.case,
            seed=arguments.seed,
        )
    ids = [table.names[column] for column in table.find_columns(arguments.id)] + examples.ids
    train = examples.train
    classifier.set_params(early_stopping=len(train.labels) >= _MIN_EARLY_STOPPING_ROWS)
    is_small = len(train.labels) < _SMALL_TABLE_ROWS
    if is_small and (classifier.solver, classifier.learning_rate) == ("adam", "auto"):
        classifier.set_params(learning_rate=_SMALL_TABLE_RATE)
    with show_progress() as progress:
        task = progress.add_task("Epochs", total=classifier.max_epochs, status="")
        for record in classifier.iter_fit(train.inputs, train.labels):
            progress.update(task, advance=1, status=f"cost {record['loss']:.4f}")
        progress.update(task, total=classifier.n_iter_)
    network = classifier._get_network()
    result = {
        "data": table.name,
        "target": table.names[target],
        "classes": examples.classes,
        "training_examples": len(train.labels),
        "test_examples": len(examples.test.labels),
        "number_columns": [feature.name for feature in examples.features.numbers],
        "text_columns": [feature.name for feature in examples.features.texts],
        "id_columns": ids,
        "unused_columns": examples.unused,
        "layers": [examples.features.width, *arguments.hidden, len(examples.classes)],
        "seed": arguments.seed,
        "epoch": classifier.best_epoch_ or classifier.n_iter_,
        "history": classifier.history_,
        "test": _score_test_rows(network, examples) if len(examples.test.labels) else None,
        "model": arguments.save and str(arguments.save),
    }
    if arguments.save:
        model = model_file.Model(
            table.names[target], examples.classes, examples.features, network, ids
        )
        model_file.save_model(model, arguments.save, replace=arguments.force)
    parts = _build_report_parts(result)
    if arguments.plot:
        from crossent.cli import _plots

        plot_path = _outputs.resolve_plot_path(arguments)
        _plots.save_figure(
            _plots.plot_table_costs(classifier.history_, result["epoch"], table.name), plot_path
        )
        result["picture"] = str(plot_path)
        parts.append(f"Saved the learning curve to {plot_path}")
    return Report(result, parts)


def _score_test_rows(network: Network, examples: Examples) -> dict[str, Any]:
    test, classes = examples.test, np.arange(len(examples.classes))
    batch_rows = max(1, _SCORE_BATCH_ELEMENTS // len(classes))

    def predict_rows(selection: slice) -> Rows:
        scores = network.compute_log_probabilities(
            network.compute_logits(test.inputs[selection].astype(np.float64))
        )
        truth = (classes[:, None] == test.labels[selection]).astype(np.float64)
        return Rows(test.row_numbers[selection], truth, [scores.T], np.ones(len(scores)))

    batches = (
        predict_rows(np.s_[start : start + batch_rows])
        for start in range(0, len(test.labels), batch_rows)
    )
    return score_rows(batches, "the test set", [Score(examples.classes, logits=True, clip=None)])


def _build_report_parts(result: dict[str, Any]) -> list[str | Table]:
    parts: list[str | Table] = [
        f"{result['data']}: {result['training_examples']:,} training and "
        f"{result['test_examples']:,} test rows",
        f"Classes of {format_value(result['target'])}: {format_values(result['classes'])}",
    ]
    for title, name in (
        ("Numbers", "number_columns"),
        ("Categories", "text_columns"),
        ("Excluded as ids", "id_columns"),
        ("Excluded as dates, unnamed, constant or nearly unique", "unused_columns"),
    ):
        if result[name]:
            parts.append(f"{title}: {format_values(result[name])}")
    parts.append(
        f"A {'-'.join(map(str, result['layers']))} network, after {result['epoch']} epochs"
    )
    if result["test"]:
        parts += ["On the test rows:", build_metrics_table(result["test"])]
    else:
        parts.append("No test rows were held out, because no class has at least five rows.")
    saved = result["model"]
    return [
        *parts,
        f"Saved the model to {saved}" if saved else "Add --save FILE to keep the model.",
    ]
