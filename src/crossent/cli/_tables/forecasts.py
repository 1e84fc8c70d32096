"""Read validated, row-aligned batches of truths, forecasts and weights from one to three tables."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent._formulas.checks import SUM_TOLERANCE
from crossent.cli._tables.batches import Batch
from crossent.cli._tables.cells import format_value, format_values
from crossent.cli._tables.forecast_columns import Columns, ForecastColumns
from crossent.cli._tables.joins import IdIndex, zip_batches
from crossent.cli._tables.labels import LabelMatcher
from crossent.cli._tables.reader import Reader
from crossent.cli._tables.table import Table

# Tolerance for values that were rounded to float32.
_ROUNDING_TOLERANCE = 1e-6


class Rows(NamedTuple):
    """A batch with matrices of shape (classes, rows). Truths and probabilities sum to 1 per row."""

    row_numbers: NDArray[np.int64]
    truth: NDArray[np.float64]
    # The probabilities or logits of FILE, followed by those of --against.
    forecasts: list[NDArray[np.float64]]
    weights: NDArray[np.float64]


def read_rows(reader: Reader, selection: ForecastColumns) -> Iterator[Rows]:
    read_forecast = _read_logits if selection.request.logits else _read_probabilities
    truth, weight = selection.truth, selection.weight
    matcher = LabelMatcher(selection.classes.names)
    read_truth = partial(_read_one_hot, matcher=matcher) if truth.is_text else _read_probabilities
    hint = "" if selection.request.id else ". If the order differs, pair the rows with --id"
    for batches in _read_grouped_batches(reader, selection):
        for columns_a, columns_b in selection.shared_columns:
            _check_columns_agree(columns_a, columns_b, batches, matcher, hint)
        row_numbers = batches[selection.forecasts[0]].row_numbers
        yield Rows(
            row_numbers,
            read_truth(truth, batches[truth]),
            [read_forecast(columns, batches[columns]) for columns in selection.forecasts],
            _read_weights(weight, batches[weight]) if weight else np.ones(len(row_numbers)),
        )


def _read_grouped_batches(
    reader: Reader, selection: ForecastColumns
) -> Iterator[dict[Columns, Batch]]:
    """Read each table once, and split its batches by column group."""
    groups = [
        selection.weight,
        *selection.forecasts,
        selection.truth,
        *chain(*selection.shared_columns),
    ]
    # Per table: (numeric columns, text columns).
    columns_by_table: dict[Table, tuple[list[int], list[int]]] = {selection.table: ([], [])}
    slices = {}
    for group in dict.fromkeys(filter(None, groups)):
        indices = columns_by_table.setdefault(group.table, ([], []))[group.is_text]
        slices[group] = slice(len(indices), len(indices) + len(group.indices))
        indices.extend(group.indices)
    tables = list(columns_by_table)
    streams = [table.read_batches(*columns_by_table[table]) for table in tables]
    if selection.request.id and len(tables) > 1:
        with reader.limit_join_resources():
            reference_ids, *other_ids = (IdIndex(table, selection.request.id) for table in tables)
            streams[1:] = [
                ids.read_aligned_batches(reference_ids, *columns_by_table[ids.table])
                for ids in other_ids
            ]
    for batches in zip_batches(tables, streams):
        yield {
            group: Batch(rows, numbers[group_slice], texts[group_slice])
            for group, group_slice in slices.items()
            for rows, numbers, texts in [batches[tables.index(group.table)]]
        }


def _check_columns_agree(
    columns_a: Columns,
    columns_b: Columns,
    batches: dict[Columns, Batch],
    matcher: LabelMatcher,
    hint: str,
) -> None:
    (texts_a,), (texts_b,) = batches[columns_a].texts, batches[columns_b].texts
    for index in np.flatnonzero(texts_a != texts_b):
        if not matcher.are_equivalent(texts_a[index], texts_b[index]):
            raise columns_b.table.create_error(
                batches[columns_b].row_numbers[index],
                columns_b.indices[0],
                f"it has {format_value(texts_b[index])}, but {columns_a.table.name} has "
                f"{format_value(texts_a[index])}{hint}",
            )


def _read_one_hot(columns: Columns, batch: Batch, matcher: LabelMatcher) -> NDArray[np.float64]:
    distinct, codes = batch.factorize_text(0)
    class_indices = np.empty(len(distinct), np.intp)
    for code, label in enumerate(distinct):
        try:
            class_indices[code] = matcher.get_class_index(label)
        except ValueError as error:
            row = batch.row_numbers[np.argmax(codes == code)]
            raise columns.table.create_error(row, columns.indices[0], str(error)) from None
    truth = np.zeros((len(matcher.classes), len(codes)))
    truth[class_indices[codes], np.arange(len(codes))] = 1
    return truth


def _read_weights(columns: Columns, batch: Batch) -> NDArray[np.float64]:
    is_valid = (batch.numbers >= 0) & (batch.numbers < np.inf)
    cause = "is not a weight: it must be finite and >= 0"
    columns.table.check_values(batch, columns.indices, is_valid, cause)
    return np.asarray(batch.numbers[0])


def _read_probabilities(columns: Columns, batch: Batch) -> NDArray[np.float64]:
    values = batch.numbers
    min_value, max_value = values.min(), values.max()
    if not (min_value >= 0 and max_value <= 1):
        is_valid = (values >= -_ROUNDING_TOLERANCE) & (values <= 1 + _ROUNDING_TOLERANCE)
        columns.table.check_values(
            batch, columns.indices, is_valid, "is not a probability from 0 to 1"
        )
        values = values.clip(0, 1)
    if len(values) == 1:
        return np.concatenate([1 - values, values])
    totals = values.sum(axis=0)
    if (is_invalid := np.abs(totals - 1) > SUM_TOLERANCE + _ROUNDING_TOLERANCE).any():
        cause = f"{format_values(columns.names)} sum to {totals[is_invalid.argmax()]:.6g}, not to 1"
        raise columns.table.create_error(batch.row_numbers[is_invalid.argmax()], None, cause)
    return np.asarray(values / totals)


def _read_logits(columns: Columns, batch: Batch) -> NDArray[np.float64]:
    values = batch.numbers
    columns.table.check_values(batch, columns.indices, values < np.inf, "is not a valid logit")
    if len(values) == 1:
        return np.concatenate([np.zeros_like(values), values])
    if (impossible := values.max(axis=0) == -np.inf).any():
        raise columns.table.create_error(
            batch.row_numbers[impossible.argmax()], None, "every logit is -inf"
        )
    return values
