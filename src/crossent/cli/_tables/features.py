"""Encode a table's columns as network inputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.cli._tables.batches import Batch, TextColumn
from crossent.cli._tables.cells import NameIndex, get_match_key
from crossent.cli._tables.table import Table

MAX_CATEGORIES = 200

_TOTAL_LABELS = {"total", "totals", "grand total", "sum"}


class NumberFeature(NamedTuple):
    """The input (x − mean)/scale, with x = `fill` if missing, and an optional missing indicator."""

    name: str
    fill: float
    mean: float
    scale: float
    flags_missing: bool

    @property
    def width(self) -> int:
        return 1 + self.flags_missing


class TextFeature(NamedTuple):
    """A one-hot encoding, in which "" is the empty cell. Unknown categories encode as zeros."""

    name: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def find_category_indices(self, texts: Sequence[str]) -> NDArray[np.intp]:
        """Return each text's category index, or -1 if it is unknown."""
        indices = map(NameIndex(self.categories).find_unique, texts)
        return np.array([-1 if index is None else index for index in indices])


class Features(NamedTuple):
    numbers: list[NumberFeature]
    texts: list[TextFeature]

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.numbers + self.texts]

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.numbers + self.texts)

    def encode_inputs(
        self, numbers: NDArray[np.float64], texts: Sequence[TextColumn], dtype: type[np.floating]
    ) -> NDArray[np.floating]:
        inputs, start = np.zeros((numbers.shape[1], self.width), dtype), 0
        for number, values in zip(self.numbers, numbers, strict=True):
            missing = np.isnan(values)
            inputs[:, start] = (np.where(missing, number.fill, values) - number.mean) / number.scale
            if number.flags_missing:
                inputs[:, start + 1] = missing
            start += number.width
        for text, (distinct, codes) in zip(self.texts, texts, strict=True):
            category_indices = text.find_category_indices(distinct)[codes]
            known_rows = np.flatnonzero(category_indices >= 0)
            inputs[known_rows, start + category_indices[known_rows]] = 1
            start += text.width
        return inputs


def read_example_batches(
    table: Table, numbers: Sequence[int], texts: Sequence[int], hint: str = ""
) -> Iterator[Batch]:
    """Yield the table's batches, rejecting a leading units row or a trailing totals row."""
    nonempty_cells = [column[0] for column in table.head if column[0].strip()]
    is_units_row = set(nonempty_cells) == {"-"} and not table.head[0][0]
    for batch in table.read_batches(numbers, [*texts, 0], hint=hint):
        if is_units_row:
            raise table.create_error(
                batch.row_numbers[0], None, "this looks like a row of units. Remove it"
            )
        # Squares of larger values overflow the variance.
        is_valid = ~(np.abs(batch.numbers) > 1e150)
        table.check_values(
            batch, numbers, is_valid, "is too large. Leave the cell empty if it is unknown"
        )
        yield batch._replace(texts=batch.texts[:-1])
    last_key = get_match_key(batch.texts[-1, -1])
    if (
        last_key.rstrip(":") in _TOTAL_LABELS
        and list(map(get_match_key, table.head[0])).count(last_key) < 2
    ):
        raise table.create_error(
            batch.row_numbers[-1], 0, "this looks like a row of totals. Remove it"
        )


def fit_number_feature(name: str, values: NDArray[np.float64]) -> NumberFeature | None:
    """Fit the imputation and scaling. Return None if the column is empty or constant."""
    missing = np.isnan(values)
    if missing.all() or (values == values[0]).all():
        return None
    fill = float(np.median(values[~missing]))
    imputed_values = np.where(missing, fill, values)
    # Rounding can make the standard deviation of equal values nonzero.
    standard_deviation = float(imputed_values.std()) if np.ptp(imputed_values) else 0
    return NumberFeature(
        name, fill, float(imputed_values.mean()), standard_deviation or 1.0, bool(missing.any())
    )


def fit_text_feature(name: str, texts: TextColumn) -> TextFeature | None:
    """Select the categories. Return None if the column is constant or nearly unique, like names."""
    counts = np.bincount(texts.codes)
    most_frequent = np.sort(np.argsort(counts, kind="stable")[-MAX_CATEGORIES:])
    categories = [texts.distinct[code] for code in most_frequent if counts[code] > 1]
    if not categories or not 1 < np.count_nonzero(counts) <= max(20, 0.9 * len(texts.codes)):
        return None
    return TextFeature(name, categories)
