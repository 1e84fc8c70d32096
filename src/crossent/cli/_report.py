"""Command output: progress on standard error, and results on standard output."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Table as RichTable


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The number of leading, left-aligned text columns. The other columns are numeric.
    name_columns: int = 1


class Report(NamedTuple):
    """A command's results, as JSON `data` and as human-readable `parts`."""

    data: dict[str, Any]
    parts: Sequence[str | Table]

    def print_results(self, *, as_json: bool) -> None:
        if as_json:
            print(json.dumps(_replace_nonfinite(self.data), indent=2, allow_nan=False))
            return
        console = _create_console(stderr=False)
        for part in self.parts:
            if isinstance(part, Table):
                console.print(_build_rich_table(part, console.encoding))
            else:
                lines = (escape_unprintable(line, console.encoding) for line in part.split("\n"))
                console.print("\n".join(lines), soft_wrap=True)


def print_note(text: str) -> None:
    print(escape_unprintable(text), file=sys.stderr)


def escape_unprintable(text: str, encoding: str = "utf-8") -> str:
    """Escape control characters, which labels and file names can contain."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    # A legacy encoding, as in redirected output on Windows, may lack ρ or ∂.
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _replace_nonfinite(value: object) -> object:
    """Replace NaN with null and inf with "Infinity", which Python and JavaScript both parse."""
    if isinstance(value, dict):
        return {name: _replace_nonfinite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_replace_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value


def _create_console(*, stderr: bool) -> Console:
    from rich.console import Console

    # Do not interpret paths and labels as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _build_rich_table(table: Table, encoding: str) -> RichTable:
    import rich.box
    import rich.table

    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for index, name in enumerate(table.columns):
        rich_table.add_column(
            name, justify="left" if index < table.name_columns else "right", overflow="fold"
        )
    for row in table.rows:
        rich_table.add_row(*(escape_unprintable(cell, encoding) for cell in row))
    return rich_table


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Show progress bars, which are erased on an exception. Each task needs a `status` field."""
    from rich import progress

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=_create_console(stderr=True),
    )
    bars.start()
    try:
        yield bars
    except BaseException:
        bars.live.transient = True
        bars.live.stop()
        raise
    bars.stop()
