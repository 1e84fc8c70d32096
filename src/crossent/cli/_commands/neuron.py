"""Train one sigmoid neuron under both costs.

It learns one example from a mild start, and from a saturated start where it is confidently wrong.
The plot shows the output at each update, and each cost's gradient against z = w.x + b.
"""

import argparse

from crossent.cli import _options, _outputs
from crossent.cli._report import Report, Table, show_progress

# The weight and the bias for one input of 1 and a target of 0.
_STARTS = {"mild": (0.6, 0.9), "saturated": (2.0, 2.0)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "the example's inputs, one or several"
    _options.add_option(
        parser, "--inputs", [1.0], help_text, nargs="+", type=_options.parse_finite, metavar="X"
    )
    parse_probability = _options.make_number_parser(
        float, "a number from 0 to 1", lambda x: 0 <= x <= 1
    )
    _options.add_option(
        parser, "--target", 0.0, "the output to learn, from 0 to 1", type=parse_probability
    )
    parser.add_argument(
        "--start",
        nargs="+",
        type=_options.parse_finite,
        metavar="X",
        help="add a custom start: a weight for each input, then the bias",
    )
    _options.add_option(
        parser, "--learning-rate", 0.15, "the step size", type=_options.parse_positive
    )
    _options.add_option(
        parser, "--steps", 300, "updates", type=_options.make_integer_parser(1, 100_000)
    )
    _outputs.add_plot_option(parser, "neuron")


def _build_initial_parameters(
    arguments: argparse.Namespace,
) -> dict[str, tuple[list[float], float]]:
    """Return initial (weights, bias). Each named start has a fixed |z| and the wrong sign."""
    inputs, sign = arguments.inputs, -1 if arguments.target > 0.5 else 1
    squared_norm = sum(x * x for x in inputs)
    starts = {}
    for name, (weight, bias) in _STARTS.items():
        weights = [sign * weight * x / (squared_norm or 1) for x in inputs]
        starts[name] = weights, sign * (bias if squared_norm else bias + weight)
    if arguments.start:
        *weights, bias = arguments.start
        if len(weights) != len(inputs):
            raise ValueError(
                f"--start needs {len(inputs) + 1} numbers: a weight for each input, then the bias."
            )
        starts["custom"] = weights, bias
    return starts


def run_command(arguments: argparse.Namespace) -> Report:
    plot_path, starts = _outputs.resolve_plot_path(arguments), _build_initial_parameters(arguments)

    from crossent.cli import _plots
    from crossent.networks._neuron import train_neuron
    from crossent.networks.model import SIGMOID_COSTS

    names = "inputs", "target", "learning_rate", "steps"
    settings = {name: getattr(arguments, name) for name in names}
    cases = [(start, loss) for start in starts for loss in SIGMOID_COSTS]
    with show_progress() as progress:
        task = progress.add_task("neurons", status="")
        trajectories = {
            (start, loss): train_neuron(*starts[start], loss=loss, **settings)
            for start, loss in progress.track(cases, task_id=task)
        }
    _plots.save_figure(_plots.plot_neuron(trajectories, arguments.target), plot_path)

    runs = [
        {
            "start": start,
            "loss": loss,
            "weights": starts[start][0],
            "bias": starts[start][1],
            "first_output": trajectory.output[0],
            "first_gradient": trajectory.gradient[0],
            "final_output": trajectory.output[-1],
            "outputs": trajectory.output.tolist(),
        }
        for (start, loss), trajectory in trajectories.items()
    ]
    metrics = "first_output", "first_gradient", "final_output"
    inputs = ", ".join(f"{x:g}" for x in arguments.inputs)
    return Report(
        settings | {"runs": runs, "picture": str(plot_path)},
        [
            f"Inputs {inputs}; target {arguments.target:g}; {arguments.steps:,} updates at a "
            f"learning rate of {arguments.learning_rate:g}",
            Table(
                ["Start", "Cost", "First output", "First gradient", "Final output"],
                [[run["start"], run["loss"], *(f"{run[x]:.6f}" for x in metrics)] for run in runs],
                name_columns=2,
            ),
            f"Saved the outputs and the gradients to {plot_path}",
        ],
    )
