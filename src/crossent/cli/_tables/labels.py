"""Map the spellings in a column to classes or categories."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from crossent.cli._tables import cells
from crossent.cli._tables.batches import Batch, TextColumn
from crossent.cli._tables.cells import (
    NameIndex,
    casefold_label,
    format_value,
    format_values,
    get_match_key,
)
from crossent.cli._tables.table import Table

MAX_CLASSES = 10_000

_MISSING_LABEL_MARKERS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "?"}


class LabelMatcher:
    """Maps one column's labels to classes. It rejects 3.1 and 3.10 mapping to the same class."""

    def __init__(self, classes: list[str]) -> None:
        self.classes, self._names = classes, NameIndex(classes)
        self._first_labels: dict[int, str] = {}

    def get_class_index(self, label: str) -> int:
        if not label.strip():
            raise ValueError("the label is missing")
        if (index := self._names.find_unique(label)) is None:
            class_list = format_values(self.classes)
            raise ValueError(f"the label {format_value(label)} is none of the classes {class_list}")
        first = self._first_labels.setdefault(index, label)
        if casefold_label(first) != casefold_label(label):
            question = _format_equal_numbers_error(label, first)
            raise ValueError(f"{question}, or else add a forecast column for each")
        return index

    def are_equivalent(self, label_a: str, label_b: str) -> bool:
        """Return whether cells from two files denote the same value."""
        is_same_class = self._names.find_unique(label_a) == self._names.find_unique(label_b)
        return is_same_class and get_match_key(label_a) == get_match_key(label_b)


def _format_equal_numbers_error(label: str, first: str) -> str:
    return (
        f"is {format_value(label)} the class {format_value(first)}? If so, spell them identically"
    )


def get_distinct_labels(counts: Counter[str]) -> list[str]:
    """Return the labels by descending frequency, each in its most frequent spelling."""
    totals: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for text, count in counts.most_common():
        if casefold_label(text):
            totals[spellings.setdefault(casefold_label(text), cells.normalize_label(text))] += count
    return [label for label, _ in totals.most_common()]


def merge_spellings(texts: TextColumn, case: str | None = None) -> TextColumn:
    """Merge the spellings of each value into the most frequent one, preserving table order.

    Short labels can differ only in case, such as a and A. If both are frequent they stay distinct,
    unless `case` is "ignore". With "keep", case always distinguishes values.
    """
    spellings = [cells.normalize_label(text) for text in texts.distinct]
    counts: Counter[str] = Counter()
    for label_text, count in zip(spellings, np.bincount(texts.codes).tolist(), strict=True):
        counts[label_text] += count
    most_frequent: dict[str, str] = {}
    canonical = {}
    for label_text, count in counts.most_common():
        first = most_frequent.setdefault(casefold_label(label_text), label_text)
        may_differ = len(label_text) <= 2 and count >= max(2, counts[first] / 10)
        is_distinct = case == "keep" or (may_differ and case != "ignore")
        canonical[label_text] = label_text if is_distinct else first
    order = {
        text: index
        for index, text in enumerate(dict.fromkeys(map(canonical.__getitem__, spellings)))
    }
    return TextColumn(
        list(order), np.array([order[canonical[text]] for text in spellings])[texts.codes]
    )


def encode_target_column(
    table: Table, target: int, all_rows: Batch, case: str | None, *, is_text: bool
) -> tuple[list[str], NDArray[np.intp]]:
    """Return the sorted classes, and each row's class index."""
    distinct, codes = merge_spellings(all_rows.factorize_text(-1), case)
    counts = np.bincount(codes)
    message_prefix = f"{table.name}: {format_value(table.names[target])} has {len(distinct):,}"
    if len(distinct) > MAX_CLASSES:
        raise ValueError(f"{message_prefix} classes. The limit is {MAX_CLASSES:,}.")
    if len(distinct) > max(20, len(codes) / 2):
        raise ValueError(
            f"{message_prefix} values in {len(codes):,} rows, but --target needs classes."
        )
    seen: dict[str, str] = {}
    for code in np.argsort(-counts, kind="stable"):
        label, cause = distinct[code], None
        first = seen.setdefault(get_match_key(label).rstrip(".,;:"), label)
        if not label:
            cause = "the label is missing"
        elif label.lower() in _MISSING_LABEL_MARKERS and not is_text:
            cause = (
                f"{format_value(label)} marks a missing label. If it is a class, pass the column "
                "to --text"
            )
        elif first != label and casefold_label(first) == casefold_label(label) and not case:
            cause = (
                f"is {format_value(label)} the class {format_value(first)}? Pass --case ignore or "
                "--case keep"
            )
        elif (
            casefold_label(first) != casefold_label(label)
            and get_match_key(first) == get_match_key(label)
            and not is_text
        ):
            cause = (
                f"{_format_equal_numbers_error(label, first)}, or else pass the column to --text"
            )
        elif get_match_key(first) != get_match_key(label) and counts[code] == 1:
            cause = (
                f"{format_value(label)} occurs only here, and looks like a typo of "
                f"{format_value(first)}"
            )
        if cause:
            raise table.create_error(all_rows.row_numbers[np.argmax(codes == code)], target, cause)
    if len(distinct) < 2:
        raise ValueError(f"{message_prefix} class, but training needs at least two.")
    order = sorted(
        range(len(distinct)),
        key=lambda code: (
            cells.parse_number_candidates(distinct[code]).get(".", np.inf),
            casefold_label(distinct[code]),
        ),
    )
    return [distinct[code] for code in order], np.argsort(order)[codes]
