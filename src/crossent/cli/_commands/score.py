"""Score a table of forecasts by their cross-entropy.

The forecasts are one column of probabilities for two classes, or one column for each class. Columns
that are named after the labels are found without --prob.
"""

import argparse
import math
from typing import Any

from crossent.cli import _options, _outputs
from crossent.cli._report import Report, Table

_MAX_LISTED_CLASSES, _MAX_LISTED_ROWS = 20, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("file", metavar="FILE", help=f"the forecasts: {_options.TABLE_FORMATS}")
    help_text = "the column of labels or of outcomes from 0 to 1, or one column per class: a,b,c"
    add_argument("--truth", required=True, metavar="COLUMN", help=help_text)
    add_argument("--prob", metavar="COLUMNS", help="the forecasts' columns, comma-separated")
    add_argument("--positive", metavar="LABEL", help="the class that a single column forecasts")
    add_argument("--weight", metavar="COLUMN", help="the column of the rows' weights")
    scale = parser.add_mutually_exclusive_group()
    scale.add_argument("--logits", action="store_true", help="the forecasts are logits")
    parse_clip = _options.make_number_parser(
        float, "a number between 0 and 0.5", lambda x: 0 < x < 0.5
    )
    help_text = "clamp probabilities to at least this, such as 1e-15 (default: no clipping)"
    scale.add_argument("--clip", type=parse_clip, metavar="X", help=help_text)
    add_argument(
        "--solution", metavar="FILE", help="take the truth from this table, joined by --id"
    )
    add_argument("--id", metavar="COLUMN", help="the column that pairs the rows of several tables")
    help_text = "compare with these forecasts of the same rows, paired by --id or else in order"
    add_argument("--against", metavar="FILE", help=help_text)
    add_argument(
        "--against-prob", metavar="COLUMNS", help="that table's columns, if their names differ"
    )
    _options.add_reader_options(parser)
    _outputs.add_plot_option(parser, "score", optional=True)


def run_command(arguments: argparse.Namespace) -> Report:
    plot_path = _outputs.resolve_plot_path(arguments) if arguments.plot else None

    from crossent.cli._tables.forecast_columns import ForecastColumns, Request
    from crossent.cli._tables.forecasts import read_rows
    from crossent.cli._tables.scoring import Score, score_rows

    request = Request(*(getattr(arguments, name) for name in Request._fields))
    with _options.open_table_reader(arguments) as reader:
        selection = ForecastColumns(reader, request)
        classes, name = selection.classes.names, selection.table.name
        scores = [
            Score(classes, logits=request.logits, clip=arguments.clip, reliability=bool(plot_path))
            for _ in selection.forecasts
        ]
        result = score_rows(read_rows(reader, selection), name, scores)
    columns = selection.forecasts[0].names
    positive = classes[1] if len(columns) == 1 else None
    metadata = {"file": name, "columns": columns, "positive": positive, "clip": arguments.clip}
    result = metadata | result
    if request.against:
        result["against"] = {"file": selection.forecasts[1].table.name} | result["against"]
    parts = _build_report_parts(result)
    if plot_path:
        from crossent.cli import _plots

        _plots.save_figure(_plots.plot_scores(result), plot_path)
        result["picture"] = str(plot_path)
        parts.append(f"Saved the reliability diagram and the loss by class to {plot_path}")
    return Report(result, parts)


def _format_metric(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "undefined"
    return f"{value:.6f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.4g}"


def _format_interval(interval: list[float] | None) -> str:
    return " to ".join(map(_format_metric, interval)) if interval else ""


def build_metrics_table(result: dict[str, Any]) -> Table:
    """Build the table of summary metrics from `Score.build_summary`."""
    relative_gain = result["relative_gain"]
    gain = (
        f" ({relative_gain:.1%})"
        if relative_gain is not None and math.isfinite(relative_gain)
        else ""
    )
    rows = [
        [
            "Cross-entropy, nats",
            _format_metric(result["cross_entropy"]),
            _format_interval(result["interval"]),
        ],
        [
            "Cross-entropy, bits",
            _format_metric(result["cross_entropy_bits"]),
            _format_interval(result["interval_bits"]),
        ],
        ["Perplexity", _format_metric(result["perplexity"]), ""],
        ["Base-rate entropy, nats", _format_metric(result["base_rate_entropy"]), ""],
        ["Gain over the base rate", _format_metric(result["gain"]) + gain, ""],
        ["Accuracy", f"{result['accuracy']:.2%}", ""],
    ]
    return Table(["Measure", "Value", "95 % interval"], rows)


def _build_report_parts(result: dict[str, Any]) -> list[str | Table]:
    from crossent.cli._tables.cells import format_value, format_values

    forecast = (
        f" as the forecast of {format_value(result['positive'])}" if result["positive"] else ""
    )
    parts: list[str | Table] = [
        f"{result['file']}: {result['rows']:,} rows, {len(result['classes']):,} classes, "
        f"{format_values(result['columns'])}{forecast}"
    ]
    if result["zero_weight_rows"]:
        parts.append(f"Rows of weight 0, which are ignored: {result['zero_weight_rows']:,}")
    if result["clip"]:
        parts.append(f"Probabilities below {result['clip']:g} were clipped")
    parts += [build_metrics_table(result), *_format_infinite_rows(result, result["file"])]

    classes = result["classes"]
    if len(classes) > _MAX_LISTED_CLASSES:
        parts.append(
            f"The {_MAX_LISTED_CLASSES} classes with the highest loss (--json has them all)"
        )
        classes = sorted(classes, key=lambda class_result: -(class_result["loss"] or 0))
        classes = classes[:_MAX_LISTED_CLASSES]
    by_class = [
        [
            class_result["class"],
            f"{class_result['rows']:,.1f}".removesuffix(".0"),
            _format_metric(class_result["loss"]),
        ]
        for class_result in classes
    ]
    highest_losses = [
        [
            str(row["row"]),
            row["truth"] + (f" ({row['truth_share']:.0%})" if row["truth_share"] < 1 else ""),
            f"{row['probability']:.4g}",
            _format_metric(row["loss"]),
        ]
        for row in result["costliest_rows"][:_MAX_LISTED_ROWS]
    ]
    parts.append(Table(["Class", "Rows", "Mean loss"], by_class))
    parts.append(Table(["Costliest rows", "Truth", "Its probability", "Loss"], highest_losses, 2))
    return parts + (_format_comparison(result, result["against"]) if "against" in result else [])


def _format_infinite_rows(result: dict[str, Any], reference_file: str) -> list[str]:
    count, rows = result["infinite_row_count"], result["infinite_rows"]
    if not count:
        return []
    suffix = f" and {count - len(rows):,} more" if count > len(rows) else ""
    location = "" if reference_file == result["file"] else f" of {reference_file}"
    return [
        f"The loss is inf: {result['file']} assigns the truth a probability of 0 in "
        f"row{'s' * (count > 1)} {', '.join(map(str, rows))}{suffix}{location}. "
        "Pass --clip to bound it."
    ]


def _format_comparison(result: dict[str, Any], other: dict[str, Any]) -> list[str | Table]:
    interval = other["difference_interval"]
    rows = [
        [
            model_result["file"],
            _format_metric(model_result["cross_entropy"]),
            _format_interval(model_result["interval"]),
        ]
        for model_result in (result, other)
    ]
    rows.append(
        ["Paired difference", _format_metric(other["difference"]), _format_interval(interval)]
    )
    parts: list[str | Table] = [Table(["Forecasts", "Cross-entropy", "95 % interval"], rows)]
    if interval and interval[0] <= 0 <= interval[1]:
        parts.append("The interval includes 0, so these rows do not show which is better.")
    elif interval:
        parts.append(f"{(result if interval[1] < 0 else other)['file']} is better.")
    return [*parts, *_format_infinite_rows(other, result["file"])]
