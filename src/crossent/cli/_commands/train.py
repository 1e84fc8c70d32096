"""Train a network on a table, or one network per cost on images.

With --target, DATA is a table of numbers and text. The network is scored on a held-out fifth of the
rows, and --save writes it for `crossent predict`.

On images, all networks use the same initial weights and batches. Each is scored on the test images
after every epoch, and the learning curves are plotted.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossent.cli import _options, _outputs
from crossent.cli._report import Report
from crossent.cli._tables import STANDARD_STREAM

if TYPE_CHECKING:
    from crossent.networks import NetworkClassifier

# Sigmoid units under SGD need larger steps than the estimator's own default.
_SIGMOID_SGD_RATE = 0.5
# (default for images, default for a table). The former is Nielsen's network, which exposes the
# difference between the costs. The latter is chosen for accuracy.
_DEFAULTS: dict[str, tuple[Any, Any]] = {
    "loss": (["quadratic", "sigmoid"], ["softmax"]),
    "hidden": ([30], [64]),
    "activation": ("sigmoid", "relu"),
    "solver": ("sgd", "adam"),
    "batch_size": (10, 32),
    "epochs": (30, 200),
    "l2": (0.0, 1.0),
    "init": ("normal", "scaled"),
}
_TABLE_OPTIONS = "save", "force", "id", "ignore", "text", "case", "encoding", "decimal"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_with_defaults(name: str, help_text: str, **kwargs: Any) -> None:
        images, table = (_options.format_default(default) for default in _DEFAULTS[name])
        help_text = f"{help_text} (default: {images}; for a table: {table})"
        parser.add_argument(f"--{name.replace('_', '-')}", help=help_text, **kwargs)

    _options.add_data_options(parser, f"a table with --target ({_options.TABLE_FORMATS}), or else ")
    help_text = "the costs to compare; sigmoid and softmax are cross-entropies"
    add_with_defaults("loss", help_text, nargs="+", choices=("quadratic", "sigmoid", "softmax"))
    help_text = "units in each hidden layer, or no number for no hidden layer"
    add_with_defaults("hidden", help_text, nargs="*", type=_options.parse_count, metavar="N")
    add_with_defaults("activation", "the hidden activation", choices=("sigmoid", "tanh", "relu"))
    add_with_defaults("solver", "the optimiser", choices=("sgd", "adam"))
    parser.add_argument(
        "--learning-rate",
        nargs="+",
        type=_options.parse_positive,
        metavar="X",
        help=f"one for all costs, or one for each (default: for sgd {_SIGMOID_SGD_RATE} with "
        "sigmoid units and 0.1 with others; for adam 0.001, or 0.005 on a small table)",
    )
    add_with_defaults("batch_size", "examples in each step", type=_options.parse_count, metavar="N")
    add_with_defaults("epochs", "passes over the data", type=_options.parse_count, metavar="N")
    help_text = "weight decay, as lambda in lambda/(2n) * sum(w^2)"
    add_with_defaults("l2", help_text, type=_options.parse_non_negative, metavar="X")
    help_text = "initial weights: normal is N(0, 1), which saturates units; scaled does not"
    add_with_defaults("init", help_text, choices=("normal", "scaled"))
    help_text = "train on at most this many images"
    parser.add_argument("--examples", type=_options.parse_count, metavar="N", help=help_text)
    _outputs.add_plot_option(parser, "learning-curves")

    table = parser.add_argument_group("tables")
    table.add_argument("--target", metavar="COLUMN", help="the column of classes to learn")
    help_text = "write the model to this file"
    table.add_argument("--save", type=_options.parse_model_path, metavar="MODEL", help=help_text)
    _outputs.add_force_option(table)
    help_text = "the id column, which is copied to the predictions and is not a feature"
    table.add_argument("--id", metavar="COLUMN", help=help_text)
    table.add_argument("--ignore", metavar="COLUMNS", help="columns to exclude, comma-separated")
    table.add_argument("--text", metavar="COLUMNS", help="columns whose numbers are categories")
    help_text = "whether labels that differ only in letter case are different classes"
    table.add_argument("--case", choices=("keep", "ignore"), help=help_text)
    _options.add_reader_options(table)


def run_command(arguments: argparse.Namespace) -> Report:
    is_table = arguments.target is not None
    for name, defaults in _DEFAULTS.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, defaults[is_table])
    return _train_on_table(arguments) if is_table else _train_on_images(arguments)


def _train_on_table(arguments: argparse.Namespace) -> Report:
    if arguments.data is None:
        raise ValueError("--target needs a table: crossent train TABLE --target COLUMN.")
    if len(arguments.loss) > 1 or arguments.examples:
        raise ValueError("A table takes one --loss, and no --examples.")
    if arguments.save:
        _outputs.check_output_path(
            arguments.save, "--save", force=arguments.force, inputs=[arguments.data]
        )
    if arguments.plot and _outputs.resolve_plot_path(arguments) == arguments.save:
        raise ValueError("--plot and --save name the same file.")

    from crossent.cli._commands import train_table

    return train_table.train_and_report(arguments, *_build_classifiers(arguments))


def _train_on_images(arguments: argparse.Namespace) -> Report:
    is_file = arguments.data == STANDARD_STREAM or Path(arguments.data or ".").is_file()
    if is_file or any(getattr(arguments, name) for name in _TABLE_OPTIONS):
        cause = f"{arguments.data} is not a directory of images. " if is_file else ""
        raise ValueError(f"{cause}To train on a table, name its column of classes with --target.")
    plot_path = _outputs.resolve_plot_path(arguments)
    models = _build_classifiers(arguments)

    from crossent.cli._commands import train_images

    return train_images.train_and_report(arguments, models, plot_path)


def _build_classifiers(arguments: argparse.Namespace) -> list[NetworkClassifier]:
    from crossent.networks import NetworkClassifier

    losses = arguments.loss
    sigmoid_sgd = (arguments.activation, arguments.solver) == ("sigmoid", "sgd")
    rates = arguments.learning_rate or [_SIGMOID_SGD_RATE if sigmoid_sgd else "auto"]
    if len(rates) not in (1, len(losses)):
        raise ValueError(
            f"--learning-rate has {len(rates)} values. Pass one, or one for each of: "
            f"{', '.join(losses)}."
        )
    return [
        NetworkClassifier(
            hidden_layer_sizes=arguments.hidden,
            activation=arguments.activation,
            loss=loss,
            solver=arguments.solver,
            learning_rate=rates[index % len(rates)],
            batch_size=arguments.batch_size,
            max_epochs=arguments.epochs,
            l2=arguments.l2,
            init=arguments.init,
            random_state=arguments.seed,
        )
        for index, loss in enumerate(losses)
    ]
