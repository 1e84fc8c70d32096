"""Output options and paths. Each path is validated before the command starts computing."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from crossent.cli._tables import STANDARD_STREAM
from crossent.cli._tables.atomic_write import check_not_exists

_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


def add_plot_option(parser: argparse.ArgumentParser, name: str, *, optional: bool = False) -> None:
    """Add --plot, for `resolve_plot_path`. Without a FILE its value is True."""
    parser.add_argument(
        "--plot",
        nargs="?",
        const=True,
        type=Path,
        metavar="FILE",
        help=f"{'draw a' if optional else 'write the'} plot to this .png, .svg or .pdf "
        f"(without FILE: {name}.png, or the next free numbered name)",
    )
    parser.set_defaults(plot_name=name)


def resolve_plot_path(arguments: argparse.Namespace) -> Path:
    """Return the path from --plot, which may be replaced, or else an unused default name."""
    path = arguments.plot
    if not isinstance(path, Path):
        path, suffix_number = Path(f"{arguments.plot_name}.png"), 1
        while os.path.lexists(path):
            suffix_number += 1
            path = Path(f"{arguments.plot_name}-{suffix_number}.png")
    if path.suffix.lower() not in _PLOT_SUFFIXES or path.is_dir():
        raise ValueError(f"--plot needs a file that ends in .png, .svg or .pdf, not {path}.")
    _check_writable(path, "--plot")
    return path


def add_force_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")


def check_output_path(path: Path, flag: str, *, force: bool, inputs: list[str | Path]) -> None:
    """Validate an output path. An input file is never replaced, even with --force."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{flag} needs a regular file, which {path} is not.")
    input_paths = [
        "/dev/stdin" if input_path == STANDARD_STREAM else input_path for input_path in inputs
    ]
    if path.exists() and any(
        os.path.exists(input_path) and path.samefile(input_path) for input_path in input_paths
    ):
        raise ValueError(f"{path} is an input of this command. Choose another name with {flag}.")
    if not force:
        check_not_exists(path)
    _check_writable(path, flag)


def _check_writable(path: Path, flag: str) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written: there is no directory {path.parent}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{path} cannot be written. Choose another path with {flag}.")


@contextmanager
def buffer_standard_output() -> Iterator[BinaryIO]:
    """Buffer the output in a temporary file, so that a failure writes no partial table."""
    with tempfile.TemporaryFile() as buffer:
        yield buffer
        buffer.seek(0)
        shutil.copyfileobj(buffer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
