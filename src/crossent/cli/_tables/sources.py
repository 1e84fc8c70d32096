"""Convert a file or standard input to a format that DuckDB reads: Parquet or UTF-8 text."""

import gzip
import re
import shutil
import sys
import zlib
from array import array
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import chardet

from crossent.cli._tables import STANDARD_STREAM

MAX_LINE_LENGTH = 2_000_000

_SAMPLE_BYTES = 2**20
# Copying a larger file would take as long as parsing it.
_MAX_COPIED_BYTES = 2**25
_GZIP_MAGIC, _PARQUET_MAGIC = b"\x1f\x8b", b"PAR1"
_WORKBOOK_MAGICS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Source(NamedTuple):
    name: str
    # Contains no characters that DuckDB would interpret as a glob or a URL.
    path: Path
    is_parquet: bool
    # For each blank line removed from the copy, the number of lines that precede it in the copy.
    blank_lines: Sequence[int] = ()
    encoding: str = "utf-8"


def prepare_source(input_path: str, encoding: str | None, temporary_directory: Path) -> Source:
    """Detect the format and encoding of `input_path`, and make a converted copy if needed."""
    name = "standard input" if input_path == STANDARD_STREAM else input_path
    path = _make_seekable(input_path, temporary_directory / "bytes")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == _PARQUET_MAGIC:
        copy = (
            path
            if _is_literal_path(path)
            else Path(shutil.copyfile(path, temporary_directory / "parquet"))
        )
        return Source(name, copy.absolute(), is_parquet=True)
    if magic in _WORKBOOK_MAGICS:
        raise ValueError(f"{name} is a workbook or a zip archive. Save the table as CSV.")
    opener: Any = gzip.open if magic.startswith(_GZIP_MAGIC) else open
    try:
        with opener(path, "rb") as file:
            # The extra byte tells chardet that the sample may end inside a character.
            encoding = encoding or _detect_encoding(file.read(_SAMPLE_BYTES + 1), name)
        is_large = opener is open and path.stat().st_size > _MAX_COPIED_BYTES
        if (
            is_large
            and _is_literal_path(path)
            and re.fullmatch("(?i)utf[-_]?8([-_]sig)?", encoding)
        ):
            return Source(name, path.absolute(), is_parquet=False)
        with opener(path, "rt", encoding=encoding) as text:
            blank_lines = _copy_lines(text, temporary_directory / "text", name)
        return Source(name, temporary_directory / "text", False, blank_lines, encoding)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name} is not a valid gzip file: {error}.") from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a known text encoding.") from None
    except UnicodeError:
        raise ValueError(f"{name} is not valid {encoding} text. Pass its --encoding.") from None


def _make_seekable(input_path: str, spool_path: Path) -> Path:
    """Return a seekable file, copying a pipe or standard input to `spool_path`."""
    if input_path != STANDARD_STREAM and Path(input_path).is_file():
        return Path(input_path)
    with spool_path.open("wb") as copy:
        if input_path == STANDARD_STREAM:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        else:
            with open(input_path, "rb") as pipe:
                shutil.copyfileobj(pipe, copy)
    return spool_path


def _is_literal_path(path: Path) -> bool:
    text = path.absolute().as_posix()
    return text.isprintable() and not re.search(r"[*?\[\\]", text)


def _detect_encoding(sample: bytes, name: str) -> str:
    detected = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, prefer_superset=False)["encoding"]
    if detected is None:
        raise ValueError(f"{name} is neither Parquet nor text. If it is text, pass its --encoding.")
    # UTF-8 is a superset of ASCII, and the bytes after the sample may need it.
    return "utf-8" if detected == "ascii" else detected


def _copy_lines(text: TextIO, path: Path, name: str) -> Sequence[int]:
    blank_lines, line_count = array("q"), 0
    with path.open("w", encoding="utf-8", newline="") as copy:
        for line in iter(partial(text.readline, MAX_LINE_LENGTH + 1), ""):
            if len(line) > MAX_LINE_LENGTH:
                raise ValueError(
                    f"{name}, row {line_count + len(blank_lines) + 1} is longer than the limit of "
                    f"{MAX_LINE_LENGTH:,} characters."
                )
            line = line.removeprefix("\ufeff")
            if line.isspace():
                blank_lines.append(line_count)
            else:
                copy.write(line)
                line_count += 1
    return blank_lines
