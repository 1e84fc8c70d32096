"""Read a table of examples, and split it into training and test rows."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import train_test_split

from crossent.cli._tables import cells
from crossent.cli._tables.batches import Batch
from crossent.cli._tables.cells import get_match_key
from crossent.cli._tables.features import (
    Features,
    fit_number_feature,
    fit_text_feature,
    read_example_batches,
)
from crossent.cli._tables.labels import encode_target_column, merge_spellings
from crossent.cli._tables.table import Table

MAX_CELLS, MAX_INPUTS = 100_000_000, 1_000_000_000

# One row in five is held out, from each class with at least five rows.
_ROWS_PER_TEST_ROW = 5
_ID_NAME = re.compile(r"(?i:unnamed: 0|index|row|(.*[ _.-])?(id|uuid))|.*[a-z](Id|ID)")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.]\d\d?[-/.]|[ -]\w{3,9}[ -])(\d\d){1,2})([ T]\d\d?:.*)?"
)


class Subset(NamedTuple):
    inputs: NDArray[Any]
    labels: NDArray[np.intp]
    row_numbers: NDArray[np.int64]


class Examples(NamedTuple):
    classes: list[str]
    features: Features
    train: Subset
    test: Subset
    # The ID columns, and the other columns that are not features.
    ids: list[str]
    unused: list[str]


def read_examples(
    table: Table,
    target: int,
    *,
    ignored: list[int],
    as_text: list[int],
    case: str | None,
    seed: int,
) -> Examples:
    # Sort by name, so that the model does not depend on the file's column order.
    columns = sorted(
        (c for c in range(len(table.names)) if c != target and c not in ignored and table.names[c]),
        key=lambda column: get_match_key(table.names[column]),
    )
    for column in columns:
        table.find_column(table.names[column])  # Raises for duplicate names, which are ambiguous.
    numbers = [c for c in columns if c not in as_text and _is_numeric_column(table, c)]
    non_numeric = set(columns) - set(numbers)
    texts = [
        c for c in columns if c in non_numeric and (c in as_text or not _is_date_column(table, c))
    ]
    all_rows = _read_all_rows(table, numbers, [*texts, target])
    classes, labels = encode_target_column(table, target, all_rows, case, is_text=target in as_text)
    train, test = _split_rows(labels, seed)

    features, ids = Features([], []), []
    used_numbers, used_texts = [], []
    for index, column in enumerate(numbers):
        name, values = table.names[column], all_rows.numbers[index]
        if _is_named_id(name, values) or _is_row_counter(values):
            ids.append(name)
        elif number_feature := fit_number_feature(name, values[train]):
            features.numbers.append(number_feature)
            used_numbers.append(index)
    for index, column in enumerate(texts):
        name, merged = table.names[column], merge_spellings(all_rows.factorize_text(index))
        if _is_named_id(name, merged.codes):
            ids.append(name)
        elif text_feature := fit_text_feature(name, merged._replace(codes=merged.codes[train])):
            features.texts.append(text_feature)
            used_texts.append(merged)
    if not features.width:
        raise ValueError(f"{table.name} has no usable feature column besides the target.")
    if (size := features.width * len(labels)) > MAX_INPUTS:
        raise ValueError(
            f"{table.name} has {size:,} input values after encoding, and the limit is "
            f"{MAX_INPUTS:,}. Exclude columns with many categories with --ignore."
        )

    def build_subset(rows: NDArray[np.intp]) -> Subset:
        selected_texts = [
            column_texts._replace(codes=column_texts.codes[rows]) for column_texts in used_texts
        ]
        inputs = features.encode_inputs(
            all_rows.numbers[:, rows][used_numbers], selected_texts, np.float32
        )
        return Subset(inputs, labels[rows], all_rows.row_numbers[rows])

    used_names = {*features.names, *ids}
    unused = [table.names[column] for column in columns if table.names[column] not in used_names]
    unused += [
        f"column {index + 1}"
        for index, name in enumerate(table.names)
        if not name and any(table.head[index])
    ]
    return Examples(classes, features, build_subset(train), build_subset(test), ids, unused)


def _is_numeric_column(table: Table, column: int) -> bool:
    """Return whether the column is mostly numeric. Its other cells then raise when read."""
    counts = Counter(table.head[column])
    if all(map(cells.is_missing, counts)):
        counts = table.count_values(column, 1000)
    present = Counter({text: n for text, n in counts.items() if not cells.is_missing(text)})
    non_numeric = Counter(
        {text: n for text, n in present.items() if not cells.parse_number_candidates(text)}
    )
    # An ordinal scale, such as 0, 1, 2 and 3+, is categorical.
    is_ordinal = len(present) <= 20 and non_numeric.total() > len(non_numeric)
    return non_numeric.total() <= present.total() / 5 and not is_ordinal


def _is_date_column(table: Table, column: int) -> bool:
    """Detect dates, which as categories would not generalize to later days or other formats."""
    present = [text for text in table.head[column] if not cells.is_missing(text)]
    return bool(present) and all(_DATE.fullmatch(text.strip()) for text in present)


def _read_all_rows(table: Table, numbers: list[int], texts: list[int]) -> Batch:
    batches, size = [], 0
    interned: dict[str, str] = {}
    for batch in read_example_batches(
        table, numbers, texts, "Correct it, or pass the column to --text"
    ):
        if (size := size + batch.numbers.size + batch.texts.size) > MAX_CELLS:
            raise ValueError(f"{table.name} has more than {MAX_CELLS:,} cells, the training limit.")
        # Intern the strings, to store each distinct value once.
        columns = [
            np.array([interned.setdefault(text, text) for text in distinct], object)[codes]
            for distinct, codes in map(batch.factorize_text, range(len(texts)))
        ]
        batches.append(batch._replace(texts=np.stack(columns)))
    return Batch(*(np.concatenate(arrays, axis=-1) for arrays in zip(*batches, strict=True)))


def _is_named_id(name: str, values: NDArray[Any]) -> bool:
    """Detect an ID column, allowing a few duplicates. It leaks the class if the table is sorted."""
    return bool(_ID_NAME.fullmatch(name)) and len(np.unique(values)) >= 0.9 * len(values)


def _is_row_counter(values: NDArray[np.float64]) -> bool:
    return len(values) >= 20 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _split_rows(labels: NDArray[np.intp], seed: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    rows = np.arange(len(labels))
    test = eligible_rows = rows[np.bincount(labels)[labels] >= _ROWS_PER_TEST_ROW]
    if len(eligible_rows):
        _, test = train_test_split(
            eligible_rows,
            test_size=1 / _ROWS_PER_TEST_ROW,
            stratify=labels[eligible_rows],
            random_state=seed,
        )
    return np.setdiff1d(rows, test, assume_unique=True), np.sort(test)
