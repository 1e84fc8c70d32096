"""Write a model's class probabilities for a table, as CSV that `crossent score` reads."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import TextIO

import duckdb
import numpy as np

from crossent.cli._tables.batches import TextColumn
from crossent.cli._tables.cells import casefold_label, escape_formula, get_match_key
from crossent.cli._tables.database import format_floats
from crossent.cli._tables.features import TextFeature, read_example_batches
from crossent.cli._tables.model_file import Model
from crossent.cli._tables.table import Table

_BATCH_VALUES = 2**19
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


@dataclass
class PredictionSummary:
    columns: list[str]
    row_count: int = 0
    # Per text column: the number of cells with an unknown category.
    unknown_counts: Counter[str] = field(default_factory=Counter)
    # Per text column: one (cell, category) pair that matched only as numbers, such as 3.10 and 3.1.
    numeric_matches: dict[str, tuple[str, str]] = field(default_factory=dict)

    def record_categories(self, feature: TextFeature, texts: TextColumn) -> None:
        indices = feature.find_category_indices(texts.distinct)
        if count := int((indices[texts.codes] < 0).sum()):
            self.unknown_counts[feature.name] += count
        for text, index in zip(texts.distinct, indices, strict=True):
            if index >= 0 and casefold_label(text) != casefold_label(feature.categories[index]):
                self.numeric_matches.setdefault(feature.name, (text, feature.categories[index]))


def write_predictions(
    database: duckdb.DuckDBPyConnection, model: Model, table: Table, keep: list[int], output: TextIO
) -> PredictionSummary:
    """Write the IDs, the `keep` columns and the target, if present, then one column per class."""
    numbers = [table.find_column(feature.name) for feature in model.features.numbers]
    texts = [table.find_column(feature.name) for feature in model.features.texts]
    ids, target = (
        [table.find_column(name) for name in names if table.has_column(name)]
        for names in (model.ids, [model.target])
    )
    copied_columns = list(dict.fromkeys([*ids, *keep, *target]))
    names, prefix = [table.names[column] for column in copied_columns], ""
    reserved_keys = set(map(get_match_key, [*names, model.target]))
    while any(get_match_key(prefix + label) in reserved_keys for label in model.classes):
        prefix += "p_"
    names += [prefix + label for label in model.classes]
    output.write(",".join(_quote_csv_cells(names)) + "\n")

    max_width = max(max(weights.shape) for weights in model.network.parameters.weights)
    chunk_rows, summary = max(1, _BATCH_VALUES // max_width), PredictionSummary(names)
    for batch in read_example_batches(table, numbers, [*texts, *copied_columns]):
        for start in range(0, len(batch.row_numbers), chunk_rows):
            chunk = batch.select_rows(np.s_[start : start + chunk_rows])
            categories = [chunk.factorize_text(index) for index in range(len(texts))]
            inputs = model.features.encode_inputs(chunk.numbers, categories, np.float64)
            logits = model.network.compute_logits(inputs)
            # Clamp underflowed probabilities, because a 0 would give an infinite loss.
            probabilities = np.exp(model.network.compute_log_probabilities(logits))
            probabilities = np.maximum(probabilities, np.finfo(float).tiny)
            columns = [_quote_csv_cells(column.tolist()) for column in chunk.texts[len(texts) :]]
            columns += format_floats(database, probabilities.T).tolist()
            output.write("\n".join(map(",".join, zip(*columns, strict=True))) + "\n")
            for feature, column in zip(model.features.texts, categories, strict=True):
                summary.record_categories(feature, column)
        summary.row_count += len(batch.row_numbers)
    return summary


def _quote_csv_cells(texts: list[str]) -> list[str]:
    """Quote text cells. The csv module is slower, because it also scans the probabilities."""
    cells = map(escape_formula, texts)
    return ['"' + c.replace('"', '""') + '"' if _NEEDS_QUOTES.search(c) else c for c in cells]
