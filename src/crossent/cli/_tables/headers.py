"""Locate a table's header, and build the SQL that reads its data rows."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import duckdb

from crossent.cli._tables.cells import (
    get_match_key,
    is_missing,
    normalize_text,
    parse_number_candidates,
)
from crossent.cli._tables.database import quote_sql_literal, set_memory_limit
from crossent.cli._tables.sources import MAX_LINE_LENGTH, Source

MAX_COLUMNS = 20_000
MAX_ROWS_ABOVE_HEADER = 50

_SNIFFED_LINES = 20
_NUMBER_TYPE = re.compile(r"FLOAT|DOUBLE|DECIMAL\(\d+,\d+\)")
_DIALECT = "quote='\"', escape='\"', comment='', compression='none', hive_partitioning=false"


class Header(NamedTuple):
    names: list[str]
    # SQL for the data rows, whose columns are c0, c1 and so on.
    rows_sql: str
    # The number of rows before the first data row, excluding blank lines removed from the source.
    rows_above: int = 0
    separator: str = ","
    # Parquet columns with a numeric type, to which the decimal mark does not apply.
    numeric_columns: frozenset[int] = frozenset()


def read_header(
    database: duckdb.DuckDBPyConnection,
    source: Source,
    expected_columns: Sequence[str],
    temporary_directory: Path,
) -> Header:
    """Select the first row that contains the most `expected_columns`, which skips title rows."""
    # Sniffing scans a sample whose width is not yet known.
    set_memory_limit(database, MAX_COLUMNS)
    if source.is_parquet:
        scan = f"read_parquet({quote_sql_literal(source.path)}, hive_partitioning=false)"
        names, types, *_ = zip(*database.execute(f"DESCRIBE FROM {scan}").fetchall(), strict=True)
        _check_width(source, len(names))
        columns = ", ".join(f"c{column}" for column in range(len(names)))
        numeric_columns = frozenset(
            index for index, type_name in enumerate(types) if _NUMBER_TYPE.fullmatch(type_name)
        )
        return Header(
            list(map(normalize_text, names)),
            f"(FROM {scan} AS file({columns}))",
            numeric_columns=numeric_columns,
        )
    with source.path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = list(islice(file, MAX_ROWS_ABOVE_HEADER + _SNIFFED_LINES))
    if not lines:
        raise ValueError(f"{source.name} is empty.")
    _check_width(source, max(lines[0].count(mark) for mark in ",;\t|") + 1)
    keys = {
        get_match_key(name) for option in expected_columns for name in (option, *option.split(","))
    }
    expected_count = len(
        {get_match_key(name) for option in expected_columns for name in option.split(",")}
    )
    best, best_rank = None, (-1, False)
    for header in _iter_header_candidates(database, source, lines, temporary_directory / "head"):
        rank = len(keys & set(map(get_match_key, header.names))), sum(map(bool, header.names)) > 1
        if rank > best_rank:
            best, best_rank = header, rank
        if rank >= (expected_count, True):
            break
    assert best is not None
    _check_width(source, len(best.names))
    return best


def _check_width(source: Source, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"{source.name} has {column_count:,} columns. The limit is {MAX_COLUMNS:,}."
        )


def _iter_header_candidates(
    database: duckdb.DuckDBPyConnection, source: Source, lines: list[str], sample: Path
) -> Iterator[Header]:
    """Yield each of the first lines as a header, with the separator that DuckDB detects there."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    for start in range(min(len(lines), MAX_ROWS_ABOVE_HEADER + 1)):
        # Also sniff the line alone, since a malformed row below it can mislead DuckDB.
        for count in _SNIFFED_LINES, 1:
            sample.write_text("".join(lines[start : start + count]), "utf-8")
            separator = _detect_separator(database, sample)
            records = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
            names = [normalize_text(name) for name in next(records)]
            next_row = next(records, names)
            if not any(names[len(next_row) :]):
                names = names[: len(next_row)]
            earlier_rows = list(csv.reader(lines[:start], delimiter=separator))
            if not _is_data_row(names, earlier_rows, next_row):
                rows_above = len(earlier_rows) + 1
                rows_sql = _build_csv_sql(source, separator, rows_above, len(names))
                yield Header(names, rows_sql, rows_above, separator)


def _is_data_row(row: list[str], earlier_rows: list[list[str]], next_row: list[str]) -> bool:
    """Detect a data row in which a cell happens to equal an expected column name.

    Such a row is numeric in the same columns as the next row. Also, an earlier row (the header) has
    as many filled cells, allowing for an unnamed index column. A title has fewer.
    """
    min_filled = max(2, sum(map(bool, row)) - 1)
    if not any(
        sum(bool(cell.strip()) for cell in earlier_row) >= min_filled
        for earlier_row in earlier_rows
    ):
        return False
    pairs = (pair for pair in zip(row, next_row, strict=False) if not any(map(is_missing, pair)))
    return all(
        bool(parse_number_candidates(cell)) == bool(parse_number_candidates(next_cell))
        for cell, next_cell in pairs
    )


def _detect_separator(database: duckdb.DuckDBPyConnection, sample: Path) -> str:
    options = f"{_DIALECT}, skip=0, all_varchar=true, ignore_errors=true"
    try:
        query = f"SELECT Delimiter FROM sniff_csv({quote_sql_literal(sample)}, {options})"
        return str(database.execute(query).fetchall()[0][0])
    except duckdb.InvalidInputException:
        # Not a parsable table. If this is the header, reading reports the malformed row.
        return ","


def _build_csv_sql(source: Source, separator: str, rows_above: int, width: int) -> str:
    # Specify the whole dialect, so that DuckDB neither skips rows nor infers dates.
    columns = ", ".join(f"c{column}: 'VARCHAR'" for column in range(width))
    return (
        f"read_csv({quote_sql_literal(source.path)}, {_DIALECT}, auto_detect=false, header=false, "
        f"delim={quote_sql_literal(separator)}, skip={rows_above}, columns={{{columns}}}, "
        f"max_line_size={MAX_LINE_LENGTH}, buffer_size={2 * MAX_LINE_LENGTH})"
    )
