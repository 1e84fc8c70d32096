"""The commands' plots. They avoid pyplot, so they open no window and use no global state."""

import io
import warnings
from collections.abc import Sequence
from math import ceil, sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from crossent._api.gradients import value_and_grad
from crossent.cli._report import escape_unprintable

# The networks import scikit-learn, which `score --plot` does not need.
if TYPE_CHECKING:
    from crossent.networks import SparseAutoencoder
    from crossent.networks._idx import Images
    from crossent.networks._neuron import Trajectory

# From Okabe and Ito's colour-blind-safe palette.
_ORANGE, _BLUE, _GREEN = "#D55E00", "#0072B2", "#009E73"
_COLOURS = {"quadratic": _ORANGE, "cross-entropy": _BLUE, "sigmoid": _BLUE, "softmax": _GREEN}
_LINE_STYLES = "-", "--", ":", "-."
_MAX_FILTERS, _MAX_RECONSTRUCTIONS = 400, 8
_MAX_BARS, _MAX_CAPTION_LENGTH = 20, 32


def save_figure(figure: Figure, path: Path) -> None:
    # Render in memory first, so that an error or Ctrl-C does not corrupt an existing file.
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # Missing glyphs render as boxes, and the plot remains usable.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=110)
    path.write_bytes(buffer.getvalue())


def _label_axes(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def plot_learning_curves(runs: Sequence[dict[str, Any]], data_name: str) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Learning curves on {escape_unprintable(data_name)}", parse_math=False)
    accuracy, cost = figure.subplots(1, 2)
    for index, run in enumerate(runs):
        repeats = sum(earlier["loss"] == run["loss"] for earlier in runs[:index])
        for axes, key in (accuracy, "test_accuracy"), (cost, "loss"):
            axes.plot(
                [record["epoch"] for record in run["history"]],
                [record[key] for record in run["history"]],
                color=_COLOURS[run["loss"]],
                linestyle=_LINE_STYLES[repeats % len(_LINE_STYLES)],
                marker="." if len(run["history"]) <= 50 else "",
                label=f"{run['name']}, η = {run['learning_rate']:g}",
            )
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _label_axes(accuracy, "Test accuracy", "epoch", "")
    _label_axes(cost, "Training cost, each in its own units", "epoch", "")
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    accuracy.legend(frameon=False)
    cost.set_yscale("log")
    return figure


def plot_table_costs(
    history: Sequence[dict[str, float]], best_epoch: int, data_name: str
) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    figure.suptitle(f"Learning curve on {_format_caption(Path(data_name).name)}", parse_math=False)
    axes, epochs = figure.subplots(), [record["epoch"] for record in history]
    for key, name, colour in (
        ("loss", "training", _BLUE),
        ("validation_loss", "validation", _ORANGE),
    ):
        if key in history[0]:
            axes.plot(epochs, [record[key] for record in history], color=colour, label=name)
    axes.axvline(best_epoch, color="grey", linestyle=":", label="the epoch kept")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False)
    _label_axes(axes, "", "epoch", "cost")
    return figure


def plot_scores(result: dict[str, Any]) -> Figure:
    """Plot reliability and loss by class. `result` is the output of `crossent score --json`."""
    models = [result, *([result["against"]] if "against" in result else [])]
    names = [class_result["class"] for class_result in result["classes"]]
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    reliability, by_class = figure.subplots(1, 2)
    reliability.plot([0, 1], [0, 1], ":", color="grey")
    losses = np.array(
        [[class_result["loss"] for class_result in model["classes"]] for model in models], float
    )
    class_order = np.argsort(-losses[0], kind="stable")[:_MAX_BARS]
    height, curves = 0.8 / len(models), []
    for index, (model, colour) in enumerate(zip(models, (_BLUE, _ORANGE), strict=False)):
        x, y, row_counts = np.array(
            [[b["forecast"], b["observed"], b["rows"]] for b in model["reliability"]]
        ).T
        curves += reliability.plot(x, y, color=colour)
        reliability.scatter(
            x, y, 10 + 150 * row_counts / row_counts.max(), colour, alpha=0.7, clip_on=False
        )
        values = losses[index, class_order]
        bar_offsets = np.arange(len(class_order)) - 0.4 + (index + 0.5) * height
        bars = by_class.barh(bar_offsets, np.nan_to_num(values, posinf=0), height, color=colour)
        texts = ["no rows" if np.isnan(value) else f"{value:.3g}" for value in values]
        by_class.bar_label(bars, texts, padding=3, fontsize=8)

    class_caption = _format_caption(names[1]) if len(names) == 2 else "the likeliest class"
    _label_axes(reliability, "Reliability (larger dots hold more rows)", "", "observed frequency")
    reliability.set_xlabel(f"forecast probability of {class_caption}", parse_math=False)
    reliability.set(xlim=(0, 1), ylim=(0, 1))
    title_suffix = (
        f", the highest {len(class_order)} of {len(names):,}"
        if len(names) > len(class_order)
        else ""
    )
    _label_axes(by_class, f"Loss by class{title_suffix}", "mean cross-entropy, nats", "")
    by_class.set_yticks(
        range(len(class_order)),
        [_format_caption(names[class_index]) for class_index in class_order],
        parse_math=False,
    )
    by_class.invert_yaxis()
    by_class.margins(x=0.12)
    by_class.set_xlim(left=0)
    by_class.grid(False, axis="y")
    labels = [
        f"{_format_caption(Path(m['file']).name)}: {m['cross_entropy']:.4g} nats" for m in models
    ]
    legend = figure.legend(curves, labels, loc="outside upper center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _format_caption(text: str) -> str:
    return escape_unprintable(
        text if len(text) <= _MAX_CAPTION_LENGTH else text[:_MAX_CAPTION_LENGTH] + "…"
    )


def plot_neuron(trajectories: dict[tuple[str, str], Trajectory], target: float) -> Figure:
    """Plot the outputs and gradients of the `trajectories`, which are keyed by (start, loss)."""
    from crossent.networks.model import SIGMOID_COSTS

    starts = list(dict.fromkeys(start for start, _ in trajectories))
    figure = Figure(figsize=(3.6 * (len(starts) + 1), 3.6), layout="constrained")
    *output_axes, gradient_axes = figure.subplots(1, len(starts) + 1)
    for (start, loss), trajectory in trajectories.items():
        axes = output_axes[starts.index(start)]
        axes.plot(trajectory.output, color=_COLOURS[loss], label=loss)
        _label_axes(
            axes, f"{start.capitalize()} start, z = {trajectory.logit[0]:.3g}", "update", "output a"
        )
        gradient_axes.plot(trajectory.logit[0], trajectory.gradient[0], "o", color=_COLOURS[loss])
        if loss == "cross-entropy":
            point = trajectory.logit[0], trajectory.gradient[0]
            gradient_axes.annotate(start, point, (4, -12), textcoords="offset points", fontsize=9)
    for axes in output_axes:
        axes.axhline(target, color="grey", linestyle=":", label="target")
        axes.set_ylim(-0.03, 1.03)
    output_axes[0].legend(frameon=False)

    logit_limit = max(8, *(1.1 * abs(trajectory.logit[0]) for trajectory in trajectories.values()))
    logits = np.linspace(-1, 1, 801) * logit_limit
    for loss, cost in SIGMOID_COSTS.items():
        _, gradients = value_and_grad(cost)(logits, np.full_like(logits, target), reduction="sum")
        gradient_axes.plot(logits, gradients, color=_COLOURS[loss])
    _label_axes(gradient_axes, f"Gradient for the target {target:g}", "z", "∂L/∂z")
    return figure


def plot_autoencoder(
    model: SparseAutoencoder, originals: Images, reconstructions: NDArray[Any]
) -> Figure:
    figure = Figure(figsize=(12, 6.6), layout="constrained")
    axes = figure.subplot_mosaic("FR;FA", width_ratios=(1.15, 1), height_ratios=(1, 1.7))

    filters = model.components_[:_MAX_FILTERS]
    scaled = filters / np.abs(filters).max(axis=1, keepdims=True).clip(min=1e-30)
    mosaic = _tile_images(scaled, originals.shape, ceil(sqrt(len(filters))))
    axes["F"].imshow(mosaic, cmap="gray", vmin=-1, vmax=1, interpolation="nearest")
    axes["F"].set_title(f"Filters of {len(filters)} units (white excites, black inhibits)")

    image_count = min(_MAX_RECONSTRUCTIONS, len(reconstructions))
    pairs = np.concatenate([originals.pixels[:image_count], reconstructions[:image_count]])
    mosaic = _tile_images(pairs, originals.shape, image_count)
    axes["R"].imshow(mosaic, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes["R"].set_title("Test images above their reconstructions")
    for name in "FR":
        axes[name].set_axis_off()

    means = np.sort(model.mean_activation_)
    axes["A"].plot(np.arange(1, len(means) + 1), means, ".", color=_BLUE, label="one unit")
    axes["A"].axhline(model.rho, color=_ORANGE, label=f"target ρ = {model.rho:g}")
    axes["A"].set_ylim(0, 1.25 * max(means[-1], model.rho))
    axes["A"].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes["A"].legend(frameon=False, loc="lower right")
    _label_axes(axes["A"], f"Mean activations, {means.mean():.3f} on average", "units, sorted", "")
    return figure


def _tile_images(images: NDArray[Any], shape: tuple[int, ...], column_count: int) -> NDArray[Any]:
    """Tile the images in a grid, separated by transparent (NaN) lines."""
    blank_count = -len(images) % column_count
    padding = (0, blank_count), (0, 1), (0, 1)
    tiles = np.pad(images.reshape(-1, *shape), padding, constant_values=np.nan)
    return np.block([list(line) for line in tiles.reshape(-1, column_count, *tiles.shape[1:])])
