"""Open all tables of one command in one database."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from crossent.cli._tables import STANDARD_STREAM
from crossent.cli._tables.database import (
    MAX_JOIN_THREADS,
    connect_database,
    limit_threads,
    set_memory_limit,
    translate_duckdb_errors,
)
from crossent.cli._tables.headers import read_header
from crossent.cli._tables.sources import prepare_source
from crossent.cli._tables.table import Table


class Reader:
    """Opens tables. Their temporary copies are valid for the reader's lifetime."""

    def __init__(
        self,
        temporary_directory: Path,
        encoding: str | None,
        decimal: str | None,
        print_note: Callable[[str], None],
    ) -> None:
        self._print_note = print_note
        self.database = connect_database(temporary_directory)
        self._temporary_directory = temporary_directory
        self._encoding, self._decimal = encoding, decimal
        self._opened_paths: list[str] = []
        self._column_count = 0

    def open(self, path: str, expected_columns: Sequence[str | None]) -> Table:
        """Open a table, locating its header by the `expected_columns`."""
        if path == STANDARD_STREAM and path in self._opened_paths:
            raise ValueError("Only one table can come from standard input.")
        self._opened_paths.append(path)
        temporary_directory = self._temporary_directory / str(len(self._opened_paths))
        temporary_directory.mkdir()
        source = prepare_source(path, self._encoding, temporary_directory)
        if not self._encoding and not source.encoding.lower().startswith("utf"):
            self._print_note(
                f"Reading {source.name} as {source.encoding}. If that is wrong, pass --encoding."
            )
        with translate_duckdb_errors(source.name):
            header = read_header(
                self.database,
                source,
                [name for name in expected_columns if name],
                temporary_directory,
            )
        table = Table(self.database, source, header, self._decimal)
        self._column_count += len(table.names)
        set_memory_limit(self.database, self._column_count)
        return table

    @contextmanager
    def limit_join_resources(self) -> Iterator[None]:
        """Limit the threads during joins, then lower the memory limit to evict the joined rows."""
        limit_threads(self.database, MAX_JOIN_THREADS)
        yield
        with translate_duckdb_errors("the joined tables"):
            set_memory_limit(self.database, self._column_count, joined=True)


@contextmanager
def open_reader(
    encoding: str | None = None,
    decimal: str | None = None,
    print_note: Callable[[str], None] = print,
) -> Iterator[Reader]:
    with tempfile.TemporaryDirectory(prefix="crossent-") as temporary_directory:
        reader = Reader(Path(temporary_directory), encoding, decimal, print_note)
        with reader.database:
            yield reader
