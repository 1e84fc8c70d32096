"""An in-memory DuckDB connection with no extensions, a memory limit and one-line errors."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
from numpy.typing import NDArray

WIDE_COLUMNS = 200

# Joins and sorts above this limit spill to the temporary directory.
_MEMORY_LIMIT_MB = 160
# A lower limit evicts the joined tables, freeing memory for scoring.
_MEMORY_LIMIT_AFTER_JOINS_MB = 64
# A scan allocates buffers for 2,048 rows per column, which cannot spill.
_NARROW_COLUMNS, _MB_PER_COLUMN = 30, 3
# Per-thread buffers count against the limit. Four threads exceed it in a large join.
_MAX_THREADS, MAX_JOIN_THREADS = 4, 2


def connect_database(temporary_directory: Path) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "enable_external_file_cache": False,
            "memory_limit": f"{_MEMORY_LIMIT_MB}MB",
            "temp_directory": str(temporary_directory / "spill"),
        }
    )
    limit_threads(database, _MAX_THREADS)
    return database


def limit_threads(database: duckdb.DuckDBPyConnection, max_threads: int) -> None:
    ((thread_count,),) = database.execute("SELECT current_setting('threads')").fetchall()
    database.execute(f"SET threads = {min(thread_count, max_threads)}")


def set_memory_limit(
    database: duckdb.DuckDBPyConnection, column_count: int, *, joined: bool = False
) -> None:
    """Set the memory limit and the optimizers for a scan of `column_count` columns."""
    megabytes = _MEMORY_LIMIT_AFTER_JOINS_MB if joined else _MEMORY_LIMIT_MB
    megabytes += _MB_PER_COLUMN * max(0, column_count - _NARROW_COLUMNS)
    database.execute(f"SET memory_limit = '{megabytes}MB'")
    # On a wide table these optimizers take longer than the scan.
    slow_optimizers = "expression_rewriter,common_subexpressions,common_subplan"
    database.execute(
        f"SET disabled_optimizers = '{slow_optimizers if column_count > WIDE_COLUMNS else ''}'"
    )


def create_cursor(database: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    """Create a cursor. Each streamed result needs its own."""
    return database.cursor().execute("SET enable_progress_bar = false")


def format_floats(
    database: duckdb.DuckDBPyConnection, values: NDArray[np.float64]
) -> NDArray[np.object_]:
    """Format floats like `repr`, but in DuckDB: `repr` would dominate the time to write a CSV."""
    with translate_duckdb_errors("the results"):
        connection = create_cursor(database).register("numbers", {"x": values.ravel()})
        texts = connection.execute("SELECT x::VARCHAR AS x FROM numbers").fetchnumpy()["x"]
    return np.reshape(texts, values.shape)


def quote_sql_literal(text: object) -> str:
    """Quote a path or separator. Column names are never quoted, because queries use indices."""
    return "'" + str(text).replace("'", "''") + "'"


@contextmanager
def translate_duckdb_errors(
    name: str, convert_line_to_row: Callable[[int], int] = int
) -> Iterator[None]:
    """Convert DuckDB errors to a one-line `ValueError`, and interrupts to `KeyboardInterrupt`."""
    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except RuntimeError as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    except duckdb.Error as error:
        text = str(error)
        line = re.search(r"CSV Error on Line: (\d+)", text)
        location = f"{name}, row {convert_line_to_row(int(line[1]))}" if line else name
        raise ValueError(f"{location}: {_describe_error(text)}.") from None


def _describe_error(text: str) -> str:
    if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", text):
        comparison = "more" if int(counts[2]) > int(counts[1]) else "fewer"
        return f"it has {comparison} cells than the header's {counts[1]}"
    for fragment, cause in (
        ("unterminated quote", "a quotation mark is not closed, or text follows the closing one"),
        ("Invalid unicode", "this is not UTF-8 text. Pass the file's --encoding"),
        ("Maximum line size", "it is too long, or a quotation mark is not closed"),
        (
            "state machine reached an invalid state",
            "its line endings or quotation marks are inconsistent",
        ),
    ):
        if fragment in text:
            return cause
    return "it cannot be read. " + text.partition("\n")[0].rstrip(".")
