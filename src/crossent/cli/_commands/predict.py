"""Write a saved model's class probabilities for a table's rows.

The output is CSV with the table's id and target columns, if present, and one column per class.
`crossent score` reads it directly.
"""

import argparse
import io

from crossent.cli import _options, _outputs
from crossent.cli._report import Report, print_note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "model",
        type=_options.parse_model_path,
        metavar="MODEL",
        help="a file from `crossent train --save`",
    )
    add_argument("table", metavar="TABLE", help=_options.TABLE_FORMATS)
    help_text = "write the CSV to this file (default: -, which is standard output)"
    add_argument("-o", "--output", type=_options.parse_output_path, metavar="FILE", help=help_text)
    _outputs.add_force_option(parser)
    add_argument("--keep", metavar="COLUMNS", help="additional columns to copy, comma-separated")
    _options.add_reader_options(parser)


def run_command(arguments: argparse.Namespace) -> Report:
    output = arguments.output
    if output:
        inputs = [arguments.model, arguments.table]
        _outputs.check_output_path(output, "--output", force=arguments.force, inputs=inputs)
        if output.suffix.lower() in (".gz", ".parquet", ".tsv", ".xlsx"):
            raise ValueError(f"--output writes CSV, so its name should not end in {output.suffix}.")
    elif arguments.json:
        raise ValueError("--json needs --output FILE, since the CSV would share standard output.")

    from crossent.cli._tables import model_file
    from crossent.cli._tables.atomic_write import write_atomically
    from crossent.cli._tables.cells import format_value
    from crossent.cli._tables.predictions import write_predictions

    model = model_file.load_model(arguments.model)
    with _options.open_table_reader(arguments) as reader:
        table = reader.open(arguments.table, model.features.names)
        with (
            write_atomically(output, replace=arguments.force)
            if output
            else _outputs.buffer_standard_output() as file
        ):
            stream = io.TextIOWrapper(file, "utf-8", newline="")
            keep = table.find_columns(arguments.keep)
            prediction_summary = write_predictions(reader.database, model, table, keep, stream)
            stream.detach()
    row_count = prediction_summary.row_count
    for name, count in prediction_summary.unknown_counts.items():
        print_note(
            f"{format_value(name)} has a new or rare category in {count:,} of {row_count:,} rows, "
            "which are predicted from the other columns."
        )
    for name, (cell, category) in prediction_summary.numeric_matches.items():
        print_note(
            f"{format_value(name)} has {format_value(cell)}, which was matched to the model's "
            f"{format_value(category)}."
        )
    summary = {
        "rows": row_count,
        "columns": prediction_summary.columns,
        "output": str(output),
    }
    return Report(
        summary | {"unknown_categories": prediction_summary.unknown_counts},
        [f"Saved the probabilities for {row_count:,} rows to {output}"] if output else [],
    )
