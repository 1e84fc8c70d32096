"""Argument parsers, and the options that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossent.cli._report import print_note
from crossent.cli._tables import STANDARD_STREAM

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from crossent.cli._tables.reader import Reader

TABLE_FORMATS = "CSV, TSV, either gzipped, Parquet, or - for standard input"

_DECIMAL_MARKS = {"point": ".", "comma": ","}


def make_number_parser[Number: (int, float)](
    number_type: type[Number], expected: str, is_valid: Callable[[Number], bool]
) -> Callable[[str], Number]:
    def parse_number(text: str) -> Number:
        try:
            value = number_type(text)
            if math.isfinite(value) and is_valid(value):
                return value
        except ValueError, OverflowError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return parse_number


def make_integer_parser(min_value: int, max_value: int) -> Callable[[str], int]:
    return make_number_parser(
        int, f"an integer from {min_value} to {max_value:,}", lambda x: min_value <= x <= max_value
    )


parse_count = make_integer_parser(1, 1_000_000)
parse_finite = make_number_parser(float, "a finite number", lambda x: True)
parse_positive = make_number_parser(float, "a number above 0", lambda x: x > 0)
parse_non_negative = make_number_parser(float, "a number of 0 or more", lambda x: x >= 0)
parse_fraction = make_number_parser(float, "a number between 0 and 1", lambda x: 0 < x < 1)


def parse_output_path(text: str) -> Path | None:
    """Return None for the standard stream, because `Path` normalizes "./-" to "-"."""
    return None if text == STANDARD_STREAM else Path(text)


def parse_model_path(text: str) -> Path:
    if not (path := parse_output_path(text)):
        raise argparse.ArgumentTypeError("a model must be a named file, and cannot be piped with -")
    return path


def format_default(default: object) -> str:
    return " ".join(map(str, default)) if isinstance(default, list) else str(default)


def add_option(
    parser: argparse.ArgumentParser, flag: str, default: object, help_text: str, **kwargs: Any
) -> None:
    """Add an option whose help ends with its default."""
    if "choices" not in kwargs:
        kwargs.setdefault("metavar", "X" if isinstance(default, float) else "N")
    help_text = f"{help_text} (default: {format_default(default)})"
    parser.add_argument(flag, default=default, help=help_text, **kwargs)


def add_data_options(parser: argparse.ArgumentParser, table_help: str = "") -> None:
    parser.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help=f"{table_help}a directory of IDX files, such as MNIST's (default: scikit-learn's "
        "1,797 small digits)",
    )
    help_text = "the seed of the initial weights, the test split and the shuffling"
    add_option(parser, "--seed", 0, help_text, type=make_integer_parser(0, 2**32 - 1))


def add_reader_options(parser: argparse._ActionsContainer) -> None:
    """Add the options that `open_table_reader` reads."""
    help_text = "the text encoding, such as cp1252 (default: detected)"
    parser.add_argument("--encoding", metavar="NAME", help=help_text)
    help_text = "the decimal mark, for ambiguous numbers such as 1,234"
    parser.add_argument("--decimal", choices=_DECIMAL_MARKS, help=help_text)


def open_table_reader(arguments: argparse.Namespace) -> AbstractContextManager[Reader]:
    from crossent.cli._tables.reader import open_reader

    return open_reader(arguments.encoding, _DECIMAL_MARKS.get(arguments.decimal), print_note)
