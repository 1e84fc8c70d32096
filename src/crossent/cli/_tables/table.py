"""An open table: column lookup, the first rows, and batched reading of selected columns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import duckdb
import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

from crossent.cli._tables import cells
from crossent.cli._tables.batches import Batch
from crossent.cli._tables.cells import NameIndex, format_value, format_values
from crossent.cli._tables.database import (
    WIDE_COLUMNS,
    create_cursor,
    translate_duckdb_errors,
)
from crossent.cli._tables.headers import Header
from crossent.cli._tables.sources import Source

_HEAD_ROWS, _HEAD_CELLS = 1000, 50_000
_BATCH_CELLS, _VECTOR_ROWS = 2**19, 2048


class Table:
    """Identifies columns by index, and rows by the row numbers that a spreadsheet displays."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        source: Source,
        header: Header,
        decimal: str | None,
    ) -> None:
        self._database, self._source, self._header = database, source, header
        self.name, self.names, self.rows_sql = source.name, header.names, header.rows_sql
        self._lookup, self._explicit_decimal = NameIndex(self.names), decimal

    def has_column(self, name: str) -> bool:
        return bool(self._lookup.find_all(name))

    def find_column(self, name: str) -> int:
        indices = self._lookup.find_all(name)
        if len(indices) > 1:
            raise ValueError(f"{self.name} has {len(indices)} columns named {format_value(name)}.")
        if not indices:
            raise ValueError(
                f"{self.name} has no column {format_value(name)}. Its columns are "
                f"{format_values(self.names)}."
            )
        return indices[0]

    def find_columns(self, names: str | None) -> list[int]:
        """Resolve comma-separated names, or one name that contains a comma, to column indices."""
        if names is None:
            return []
        indices = [
            self.find_column(name)
            for name in ([names] if self.has_column(names) else names.split(","))
        ]
        if len(set(indices)) < len(indices):
            raise ValueError(f"{format_value(names)} names a column of {self.name} twice.")
        return indices

    def create_error(self, row: int, column: int | None, cause: str) -> ValueError:
        location = "" if column is None else f", column {format_value(self.names[column])}"
        return ValueError(f"{self.name}, row {row}{location}: {cause}.")

    def get_row_numbers(self, row_indices: Any) -> Any:
        """Convert 0-based data row indices to spreadsheet row numbers."""
        return self._convert_line_to_row(row_indices + self._header.rows_above + 1)

    def _convert_line_to_row(self, lines: Any) -> Any:
        return lines + np.searchsorted(self._source.blank_lines, lines)

    def _translate_errors(self) -> AbstractContextManager[None]:
        return translate_duckdb_errors(self.name, self._convert_line_to_row)

    def run_query(self, sql: str) -> list[tuple[Any, ...]]:
        with self._translate_errors():
            return create_cursor(self._database).execute(sql).fetchall()

    @cached_property
    def head(self) -> list[list[str]]:
        """Each column's cells in the first non-blank rows."""
        count = min(_HEAD_ROWS, max(20, _HEAD_CELLS // len(self.names)))
        rows = self.run_query(
            f"SELECT COLUMNS(*)::VARCHAR FROM {self.rows_sql} "
            f"WHERE NOT ({self.build_blank_sql(0)}) LIMIT {count}"
        )
        if not rows:
            raise ValueError(f"{self.name} has no rows below its header.")
        return [[cell or "" for cell in column] for column in zip(*rows, strict=True)]

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark for ambiguous cells such as 1,234, or None if it cannot be inferred."""
        if self._explicit_decimal:
            return self._explicit_decimal
        text_columns = [
            column
            for index, column in enumerate(self.head)
            if index not in self._header.numeric_columns
        ]
        marked_cells = {cell for column in text_columns for cell in column if "," in cell}
        if not marked_cells and self._header.separator != ";":
            return "."
        marked_cells.update(cell for column in text_columns for cell in column if "." in cell)
        marks = {
            next(iter(candidates))
            for candidates in map(cells.parse_number_candidates, marked_cells)
            if len(candidates) == 1
        }
        return marks.pop() if len(marks) == 1 else None

    def parse_number(self, text: str, column: int) -> float:
        return cells.parse_number(
            text, "." if column in self._header.numeric_columns else self.decimal
        )

    def count_values(self, column: int, limit: int) -> Counter[str]:
        """Count the column's `limit` most frequent values over all rows."""
        rows = self.run_query(
            f"SELECT c{column}::VARCHAR AS text, count(*) AS n FROM {self.rows_sql} "
            f"WHERE text IS NOT NULL GROUP BY text ORDER BY n DESC, text LIMIT {limit}"
        )
        return Counter(dict(rows))

    def read_first_positive_rows(
        self, columns: Sequence[int], filter_columns: Sequence[int]
    ) -> NDArray[np.float64]:
        """Return `columns` for the first rows in which any of `filter_columns` is positive."""
        names = {column: f"n{index}" for index, column in enumerate(columns)}
        # OFFSET keeps DuckDB from copying a wide table's expression into each term of the filter.
        rows = self.run_query(
            f"SELECT {', '.join(names.values())} "
            f"FROM ({self.build_select_sql(columns, [])} OFFSET 0) "
            f"WHERE greatest({', '.join(map(names.__getitem__, filter_columns))}) > 0 "
            f"LIMIT {len(self.head[0])}"
        )
        return np.array(rows, float).reshape(-1, len(columns)).T

    def build_blank_sql(self, first_column: int) -> str:
        """Build a predicate for all-empty rows, which short-circuits on `first_column`."""
        row = ", ".join(f"c{column}" for column in range(len(self.names)))
        return (
            f"CASE WHEN c{first_column}::VARCHAR >= '!' THEN false "
            f"ELSE trim(concat({row}, ''), ' \t') = '' END"
        )

    def _build_number_sql(self, cell: str) -> str:
        """Build SQL for the common formats. It returns NULL for the rest, which Python parses."""
        text = f"{cell}::VARCHAR"
        if self.decimal == ".":
            direct_cast = f"TRY_CAST({cell} AS DOUBLE)"
            return f"coalesce({direct_cast}, TRY_CAST(replace({text}, '%', 'e-2') AS DOUBLE))"
        if self.decimal == ",":
            comma_cast = f"TRY_CAST(replace(replace({text}, ',', '.'), '%', 'e-2') AS DOUBLE)"
            return f"CASE WHEN NOT contains({text}, '.') THEN {comma_cast} END"
        may_be_thousands = f"regexp_matches({text}, '[1-9]\\d{{0,2}}\\.\\d{{3}}\\s*$')"
        return f"CASE WHEN NOT {may_be_thousands} THEN TRY_CAST({text} AS DOUBLE) END"

    def build_select_sql(self, numbers: Sequence[int], texts: Sequence[int]) -> str:
        """Build the query that `read_batches` runs."""
        originals = f"[{', '.join(f'c{column}::VARCHAR' for column in numbers)}]::VARCHAR[]"
        if len(numbers) > WIDE_COLUMNS:
            # One expression over a list, since planning one for each column would take long.
            values = [f"list_transform({originals}, lambda x: {self._build_number_sql('x')}) AS n"]
            projections = [f"n[{index + 1}] AS n{index}" for index in range(len(numbers))]
            unparsed = f"list_count(n) < list_count({originals})"
        else:
            numeric_columns = self._header.numeric_columns
            casts = (
                f"c{c}::DOUBLE" if c in numeric_columns else self._build_number_sql(f"c{c}")
                for c in numbers
            )
            values = [f"{value} AS n{index}" for index, value in enumerate(casts)]
            projections = [f"n{index}" for index in range(len(numbers))]
            unparsed = " OR ".join(
                f"n{index} IS NULL AND c{c} IS NOT NULL" for index, c in enumerate(numbers)
            )
        projections += [
            f"coalesce(c{column}::VARCHAR, '') AS t{index}" for index, column in enumerate(texts)
        ]
        return (
            f"SELECT {', '.join(projections)}, "
            f"{self.build_blank_sql([*texts, *numbers][0])} AS blank, "
            f"CASE WHEN {unparsed or 'false'} THEN {originals} END AS unparsed "
            f"FROM (SELECT {', '.join(['*', *values])} FROM {self.rows_sql})"
        )

    def read_batches(
        self, numbers: Sequence[int], texts: Sequence[int], sql: str | None = None, hint: str = ""
    ) -> Iterator[Batch]:
        """Yield batches of the columns `numbers` and `texts`, skipping blank rows.

        `sql` replaces the default query, and must select each row's original `position`. `hint` is
        appended to the error for a non-numeric cell.
        """
        vector_count = max(1, _BATCH_CELLS // _VECTOR_ROWS // (len(numbers) + len(texts) + 2))
        start, is_empty = 0, True
        with self._translate_errors():
            result = create_cursor(self._database).execute(
                sql or self.build_select_sql(numbers, texts)
            )
            while len(frame := result.fetch_df_chunk(vector_count)):
                end = start + len(frame)
                row_indices = frame["position"].to_numpy() if sql else np.arange(start, end)
                width = len(numbers) + len(texts)
                batch = Batch(
                    self.get_row_numbers(row_indices),
                    np.array(frame.iloc[:, : len(numbers)].to_numpy(float).T, order="C"),
                    frame.iloc[:, len(numbers) : width].to_numpy(object).T,
                )
                self._parse_remaining_numbers(batch, numbers, frame["unparsed"], hint)
                is_nonblank, start = ~frame["blank"].to_numpy(), end
                if is_nonblank.any():
                    is_empty = False
                    yield batch if is_nonblank.all() else batch.select_rows(is_nonblank)
        if is_empty:
            raise ValueError(f"{self.name} has no rows below its header.")

    def _parse_remaining_numbers(
        self, batch: Batch, columns: Sequence[int], unparsed: pd.Series, hint: str
    ) -> None:
        originals = unparsed.to_numpy()
        for row in np.flatnonzero(unparsed.notna()):
            texts = originals[row].tolist()
            for index in np.flatnonzero(np.isnan(batch.numbers[:, row])).tolist():
                try:
                    batch.numbers[index, row] = self.parse_number(
                        texts[index] or "", columns[index]
                    )
                except ValueError as error:
                    cause = f"{error}. {hint}" if hint else str(error)
                    raise self.create_error(batch.row_numbers[row], columns[index], cause) from None

    def check_values(
        self, batch: Batch, columns: Sequence[int], is_valid: NDArray[np.bool_], cause: str
    ) -> None:
        """Raise for the first cell where `is_valid` is false. `batch.numbers` holds `columns`."""
        if not is_valid.all():
            row, index = np.argwhere(~is_valid.T)[0]
            value = batch.numbers[index, row]
            cause = "the value is missing" if np.isnan(value) else f"{value:.10g} {cause}"
            raise self.create_error(batch.row_numbers[row], columns[index], cause)
