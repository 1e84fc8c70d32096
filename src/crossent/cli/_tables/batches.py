"""A batch of table rows as NumPy arrays."""

from typing import NamedTuple

import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray


class TextColumn(NamedTuple):
    """A dictionary-encoded text column: its distinct values, and each row's index into them."""

    distinct: list[str]
    codes: NDArray[np.intp]


class Batch(NamedTuple):
    """Arrays with rows on the last axis, so that operations on a few columns vectorize."""

    row_numbers: NDArray[np.int64]
    # NaN where a cell is missing.
    numbers: NDArray[np.float64]
    texts: NDArray[np.object_]

    def select_rows(self, selection: slice | NDArray[np.bool_]) -> Batch:
        return Batch(
            self.row_numbers[selection], self.numbers[:, selection], self.texts[:, selection]
        )

    def factorize_text(self, column_index: int) -> TextColumn:
        codes, distinct = pd.factorize(self.texts[column_index])
        return TextColumn(list(distinct), codes)
