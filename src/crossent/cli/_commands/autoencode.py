"""Train a sparse autoencoder and plot its filters.

The plot shows each unit's filter, test images with their reconstructions, and the units' mean
activations against the target rho.
"""

import argparse

from crossent.cli import _options, _outputs
from crossent.cli._report import Report, Table, show_progress

# The UFLDL tutorial's size for MNIST. Smaller images get one unit per pixel.
_MAX_UNITS = 196


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_data_options(parser)
    help_text = f"hidden units (default: {_MAX_UNITS}, or one per pixel if that is fewer)"
    parser.add_argument("--units", type=_options.parse_count, metavar="N", help=help_text)
    _options.add_option(
        parser, "--rho", 0.1, "the target mean activation", type=_options.parse_fraction
    )
    help_text = "the sparsity penalty's weight (default: 12 for cross-entropy, 3 for quadratic)"
    parser.add_argument("--beta", type=_options.parse_non_negative, metavar="X", help=help_text)
    help_text = (
        "weight decay (default: 0.012 or 0.003 for 784 pixels, and in proportion for others)"
    )
    parser.add_argument("--l2", type=_options.parse_non_negative, metavar="X", help=help_text)
    choices = "cross-entropy", "quadratic"
    _options.add_option(parser, "--loss", choices[0], "the reconstruction cost", choices=choices)
    _options.add_option(
        parser,
        "--iterations",
        400,
        "the maximum number of L-BFGS iterations",
        type=_options.parse_count,
    )
    help_text = "train on at most this many images"
    _options.add_option(parser, "--examples", 10_000, help_text, type=_options.parse_count)
    _outputs.add_plot_option(parser, "autoencoder")


def run_command(arguments: argparse.Namespace) -> Report:
    plot_path = _outputs.resolve_plot_path(arguments)

    from crossent.cli import _plots
    from crossent.cli._datasets import load_images
    from crossent.networks import SparseAutoencoder

    dataset = load_images(arguments.data, arguments.seed, arguments.examples)
    model = SparseAutoencoder(
        n_components=arguments.units or min(_MAX_UNITS, dataset.train.pixels.shape[1]),
        rho=arguments.rho,
        beta="auto" if arguments.beta is None else arguments.beta,
        l2="auto" if arguments.l2 is None else arguments.l2,
        loss=arguments.loss,
        max_iter=arguments.iterations,
        random_state=arguments.seed,
    )
    with show_progress() as progress:
        task = progress.add_task("L-BFGS", total=model.max_iter, status="")
        model.fit(
            dataset.train.pixels,
            monitor=lambda step: progress.update(
                task, advance=1, status=f"cost {step['loss']:.5g}"
            ),
        )
        progress.update(task, total=model.n_iter_)
    reconstructions = model.inverse_transform(model.transform(dataset.test.pixels))
    _plots.save_figure(_plots.plot_autoencoder(model, dataset.test, reconstructions), plot_path)

    means = model.mean_activation_
    metrics = {
        "rho": model.rho,
        "mean_activation": float(means.mean()),
        "lowest_unit": float(means.min()),
        "highest_unit": float(means.max()),
        "test_rms_error": float(((reconstructions - dataset.test.pixels) ** 2).mean() ** 0.5),
    }
    columns = "Target rho", "Mean activation", "Lowest unit", "Highest unit", "Test RMS error"
    settings = {
        "units": model.n_components,
        "loss": model.loss,
        "beta": model.beta_,
        "l2": model.l2_,
        "seed": arguments.seed,
    }
    details = {"iterations": model.n_iter_, "unit_means": means.tolist(), "history": model.history_}
    return Report(
        dataset.build_summary() | settings | metrics | details | {"picture": str(plot_path)},
        [
            dataset.format_description(),
            f"{model.n_components:,} units, {model.loss} reconstruction, "
            f"{model.n_iter_:,} iterations",
            Table(columns, [[f"{metric:.4f}" for metric in metrics.values()]], name_columns=0),
            f"Saved the filters, reconstructions and activations to {plot_path}",
        ],
    )
