"""Align the rows of several tables, by ID or by row order."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from crossent.cli._tables.batches import Batch
from crossent.cli._tables.cells import format_value
from crossent.cli._tables.table import Table

_TABLE_COUNTER = count()


class IdIndex:
    """A table's IDs, validated as unique and stored in DuckDB, which can spill to disk."""

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.column = table, table.find_column(name)
        self._table_name = f"ids{next(_TABLE_COUNTER)}"
        # Compare IDs as text, since long IDs would collide as floats. Normalize 7.0 to 7, and
        # remove the quote that `escape_formula` adds.
        normalization_pattern = r"^(-?\d+)[.,]0{1,2}$|^''([=+@-].*)"
        text = f"trim(nfc_normalize(coalesce(c{self.column}::VARCHAR, '')))"
        table.run_query(
            f"CREATE TABLE {self._table_name} AS "
            f"SELECT {table.build_blank_sql(self.column)} AS blank, "
            rf"regexp_replace({text}, '{normalization_pattern}', '\1\2') AS id "
            f"FROM {table.rows_sql}"
        )
        self._rows_sql = f"(SELECT rowid AS position, id FROM {self._table_name} WHERE NOT blank)"
        self._raise_on_match(f"FROM {self._rows_sql} WHERE id = ''", "the id is missing")
        duplicates_sql = (
            f"SELECT max(position) AS position, id FROM {self._rows_sql} "
            "GROUP BY id HAVING count(*) > 1"
        )
        self._raise_on_match(duplicates_sql, "the id {id} is also in an earlier row")

    def _raise_on_match(self, sql: str, cause: str, other: str = "") -> None:
        for row_index, text in self.table.run_query(f"FROM ({sql}) ORDER BY position LIMIT 1"):
            row = self.table.get_row_numbers(row_index)
            raise self.table.create_error(
                row, self.column, cause.format(id=format_value(text), other=other)
            )

    def read_aligned_batches(
        self, reference: IdIndex, numbers: Sequence[int], texts: Sequence[int]
    ) -> Iterator[Batch]:
        for ids, other in (reference, self), (self, reference):
            unmatched_sql = f"FROM {ids._rows_sql} ANTI JOIN {other._rows_sql} USING (id)"
            ids._raise_on_match(unmatched_sql, "the id {id} is not in {other}", other.table.name)
        table_name = f"rows{next(_TABLE_COUNTER)}"
        self.table.run_query(
            f"CREATE TABLE {table_name} AS {self.table.build_select_sql(numbers, texts)}"
        )
        # Use two statements, so that the join and the sort do not need memory at the same time.
        self.table.run_query(
            f"CREATE TABLE {table_name}_order AS "
            "SELECT own.position, reference.position AS reference_index "
            f"FROM {self._rows_sql} AS own JOIN {reference._rows_sql} AS reference "
            "USING (id) ORDER BY own.position"
        )
        # Materialize the result, because a streamed sort would hold memory that the next one needs.
        self.table.run_query(
            f"CREATE TABLE {table_name}_sorted AS FROM (FROM {table_name} WHERE NOT blank) "
            f"POSITIONAL JOIN {table_name}_order ORDER BY reference_index; "
            f"DROP TABLE {table_name}; DROP TABLE {table_name}_order"
        )
        return self.table.read_batches(numbers, texts, f"FROM {table_name}_sorted")


def zip_batches(
    tables: Sequence[Table], streams: Sequence[Iterator[Batch]]
) -> Iterator[list[Batch]]:
    """Yield one batch from each stream, trimmed to equal lengths."""
    pending: list[Batch | None] = [None] * len(streams)
    while True:
        pending = [
            batch or next(stream, None) for batch, stream in zip(pending, streams, strict=True)
        ]
        batches = [batch for batch in pending if batch]
        if not batches:
            return
        if len(batches) < len(pending):
            longer = next(table for table, batch in zip(tables, pending, strict=True) if batch)
            shorter = next(table for table, batch in zip(tables, pending, strict=True) if not batch)
            raise longer.create_error(
                batches[0].row_numbers[0], None, f"{shorter.name} ends before this row"
            )
        size = min(len(batch.row_numbers) for batch in batches)
        yield [batch.select_rows(np.s_[:size]) for batch in batches]
        pending = [
            batch.select_rows(np.s_[size:]) if len(batch.row_numbers) > size else None
            for batch in batches
        ]
