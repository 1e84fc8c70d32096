"""Match forecast columns to classes."""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossent.cli._tables import cells
from crossent.cli._tables.cells import NameIndex, format_value, format_values, get_match_key
from crossent.cli._tables.table import Table

# Conventional (negative, positive) label pairs.
_CONVENTIONAL_PAIRS = [
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("negative", "positive"),
]
# Affixes that mark a column as the forecast of the label in its name, unlike "not" or "model".
_FORECAST_AFFIX = re.compile(
    r"(p|pr|prob|proba|probability|pred|logit|score|class|of|[\W_])*", re.I
)
_WORD_BOUNDARY = re.compile(r"(?<![^\W\d_])|(?![^\W\d_])")
_MAX_BOUNDARIES = 24


class Classes(NamedTuple):
    """One forecast column per class, or a single column for the second of two classes."""

    names: list[str]
    columns: list[int]
    # Whether the truth is a number in [0, 1] instead of a label.
    fractional: bool = False


def _group_by_affix(names: dict[int, str]) -> dict[tuple[str, str], dict[int, str]]:
    """Group names by (prefix, suffix), mapping each column to its stem: p_cat has the stem cat."""
    groups: dict[tuple[str, str], dict[int, str]] = {}
    for column, name in names.items():
        boundaries = [
            boundary.start()
            for boundary in _WORD_BOUNDARY.finditer(name)
            if not re.fullmatch(r"\d\d", name[max(boundary.start() - 1, 0) : boundary.start() + 1])
        ]
        for start, end in combinations(sorted({0, *boundaries[:_MAX_BOUNDARIES], len(name)}), 2):
            affix = name[:start].lower(), name[end:].lower()
            groups.setdefault(affix, {})[column] = name[start:end]
    return groups


def _find_label_indices(names: Iterable[str], labels: Iterable[str]) -> set[int]:
    lookup = NameIndex(names)
    return {index for label in labels if (index := lookup.find_unique(label)) is not None}


def match_columns(truths: Sequence[str], forecasts: Sequence[str]) -> list[int]:
    """Return each forecast column's truth index: by name if all stems match, otherwise in order."""
    complete_groups = [
        [list(group.values()) for group in groups.values() if len(group) == len(names)]
        for names in (truths, forecasts)
        for groups in [_group_by_affix(dict(enumerate(names)))]
    ]
    conflicts = []
    for truth_stems in complete_groups[0]:
        lookup = NameIndex(truth_stems)
        for forecast_stems in complete_groups[1]:
            order = [
                truth_index
                for stem in forecast_stems
                if (truth_index := lookup.find_unique(stem)) is not None
            ]
            if len(set(order)) == len(truths):
                return order
            # Numeric stems are no conflict, since one list may be 0-based and the other 1-based.
            conflicts += [
                (truths[truth_index], name)
                for forecast_index, (name, stem) in enumerate(
                    zip(forecasts, forecast_stems, strict=True)
                )
                if (truth_index := lookup.find_unique(stem)) is not None
                and truth_index != forecast_index
                and not cells.parse_number_candidates(stem)
            ]
    if conflicts:
        raise ValueError(
            f"{' and '.join(map(format_value, conflicts[0]))} have matching names but different "
            "indices in their lists. List the columns in the same order."
        )
    return list(range(len(truths)))


def match_label_columns(
    table: Table,
    specified: list[int],
    unassigned: list[int],
    labels: Sequence[str],
    *,
    logits: bool,
) -> Classes:
    """Match `labels` by name to the `specified` columns, or else to the `unassigned` ones."""
    groups = _group_by_affix({column: table.names[column] for column in specified or unassigned})
    keys = set(map(get_match_key, labels))
    scores = {
        affix: len(_find_label_indices(group.values(), labels))
        for affix, group in groups.items()
        if len(group) >= len(specified) and keys & set(map(get_match_key, group.values()))
    }
    max_score = max(scores.values(), default=0)
    best_affixes = [affix for affix, score in scores.items() if score == max_score]
    if not max_score:
        remedy = "Rename them" if specified else "Name the forecasts' columns with --prob"
        raise ValueError(
            f"{table.name}: none of "
            f"{format_values([table.names[c] for c in specified or unassigned])} is named after "
            f"one of the labels {format_values(labels)}. {remedy}."
        )
    group = groups[("", "") if ("", "") in best_affixes else best_affixes[0]]
    if specified:
        return Classes([cells.normalize_text(group[column]) for column in specified], specified)

    def get_matched_columns(group: dict[int, str]) -> list[int]:
        return [list(group)[index] for index in sorted(_find_label_indices(group.values(), labels))]

    choices = {tuple(get_matched_columns(groups[affix])) for affix in best_affixes}
    if ("", "") not in best_affixes and len(choices) > 1:
        first, second = ([table.names[c] for c in choice] for choice in sorted(choices)[:2])
        raise ValueError(
            f"{table.name}: the forecasts could be {format_values(first)} or "
            f"{format_values(second)}. Choose with --prob."
        )
    columns = get_matched_columns(group)
    unmatched_columns = [column for column in group if column not in columns]
    if logits:
        _reject_unmatched_logits(
            table, unmatched_columns, has_common_affix=("", "") not in best_affixes
        )
    else:
        columns = sorted(columns + _find_absent_class_columns(table, columns, unmatched_columns))
    return Classes([cells.normalize_text(group[column]) for column in columns], columns)


def parse_head_values(table: Table, column: int) -> NDArray[np.float64] | None:
    """Return the column's values in the first rows, or None if it is not numeric."""
    try:
        values = np.array([table.parse_number(text, column) for text in table.head[column]])
    except ValueError:
        return None
    return None if np.isnan(values).all() else values


def _is_fractional(values: NDArray[np.float64]) -> bool:
    return bool((np.modf(values)[0] ** 2 > 0).any())


def _reject_unmatched_logits(
    table: Table, unmatched_columns: list[int], *, has_common_affix: bool
) -> None:
    """Raise if an unmatched column may hold logits. Unlike probabilities, no row sum can decide."""
    numbers = _parse_numeric_heads(table, unmatched_columns)
    candidates = [table.names[c] for c in numbers if has_common_affix or _is_fractional(numbers[c])]
    if candidates:
        raise ValueError(
            f"{table.name}: no label is {format_values(candidates)}, so it is unclear which "
            "columns hold logits. Name them all with --prob."
        )


def _parse_numeric_heads(table: Table, columns: list[int]) -> dict[int, NDArray[np.float64]]:
    return {c: head for c in columns if (head := parse_head_values(table, c)) is not None}


def _find_absent_class_columns(
    table: Table, matched_columns: list[int], unmatched_columns: list[int]
) -> list[int]:
    """Find the columns of classes that occur in no row. Omitting them would understate the loss."""
    values = _parse_numeric_heads(table, unmatched_columns)
    if not any(_is_fractional(head) or not head.any() for head in values.values()):
        return []
    values |= _parse_numeric_heads(table, matched_columns)
    # In a sorted file, such a column can be 0 in all of the first rows.
    if zero_columns := [c for c in unmatched_columns if c in values and not values[c].any()]:
        later_values = table.read_first_positive_rows(list(values), zero_columns)
        values = {
            c: np.append(values[c], extra_values)
            for c, extra_values in zip(values, later_values, strict=True)
        }
    candidates = [c for c in unmatched_columns if c in values and _is_fractional(values[c])]
    missing_mass = 1 - sum(
        (np.nan_to_num(values[c]) for c in matched_columns if c in values), np.zeros(1)
    )
    residual, added = missing_mass, list[int]()
    for column in sorted(candidates, key=lambda column: -np.nansum(values[column])):
        new_residual = residual - np.nan_to_num(values[column])
        if np.abs(new_residual).sum() < np.abs(residual).sum():
            residual, added = new_residual, [*added, column]
    return added if np.abs(residual).sum() < np.abs(missing_mass).sum() / 2 else []


def match_binary_column(
    table: Table, column: int, labels: list[str], positive: str | None
) -> Classes:
    """Order the two most frequent labels as (negative, positive). Other labels raise when read."""
    name = table.names[column]
    keys = set(map(get_match_key, labels[:2]))
    convention = next((list(pair) for pair in _CONVENTIONAL_PAIRS if keys <= set(pair)), None)
    pair = labels[:2]
    if convention:
        pair = [
            next(
                (text for text in pair if cells.casefold_label(text) == conventional_label),
                conventional_label,
            )
            for conventional_label in convention
        ]
    lookup = NameIndex(pair)
    if positive is None:
        positive = infer_forecast_class(name, pair, is_conventional=bool(convention))
    if positive is None and len(labels) > 2:
        raise ValueError(
            f"{table.name}: {format_value(name)} can forecast two classes, but the labels are "
            f"{format_values(labels)}. Pass one --prob column per class."
        )
    if positive is None:
        raise ValueError(
            f"{table.name}: is {format_value(name)} the forecast of "
            f"{' or of '.join(map(format_value, pair))}? Select the class with --positive."
        )
    index = lookup.find_unique(positive)
    if len(pair) == 1:
        names = [pair[0], positive] if index is None else [f"not {pair[0]}", pair[0]]
    elif index is None:
        raise ValueError(
            f"--positive {format_value(positive)} is neither of the labels {format_values(pair)}."
        )
    else:
        names = [pair[1 - index], pair[index]]
    return Classes(names, [column])


def infer_forecast_class(
    name: str, pair: list[str], *, is_conventional: bool = False
) -> str | None:
    """Return the class that column `name` forecasts, if its name or a convention implies one."""
    lookup = NameIndex(pair)
    mentions = [
        (index, bool(_FORECAST_AFFIX.fullmatch(start + end)))
        for (start, end), group in _group_by_affix({0: name}).items()
        if (index := lookup.find_unique(group[0])) is not None
    ]
    named_indices = {index for index, has_forecast_affix in mentions if has_forecast_affix}
    if len(named_indices) == 1:
        return pair[named_indices.pop()]
    return pair[1] if is_conventional and all(index for index, _ in mentions) else None
