"""Select the truth, forecast and weight columns from one to three tables."""

from typing import NamedTuple

from crossent.cli._tables import cells, class_columns
from crossent.cli._tables.cells import NameIndex, format_value, format_values
from crossent.cli._tables.class_columns import Classes
from crossent.cli._tables.labels import MAX_CLASSES, get_distinct_labels
from crossent.cli._tables.reader import Reader
from crossent.cli._tables.table import Table


class Request(NamedTuple):
    """The options of `crossent score` that select files and columns."""

    file: str
    truth: str
    prob: str | None = None
    positive: str | None = None
    logits: bool = False
    weight: str | None = None
    solution: str | None = None
    id: str | None = None
    against: str | None = None
    against_prob: str | None = None


class Columns(NamedTuple):
    """A selection of columns from one table."""

    table: Table
    indices: tuple[int, ...]
    is_text: bool = False

    @property
    def names(self) -> list[str]:
        return [self.table.names[index] for index in self.indices]


class ForecastColumns:
    """Opens the tables of a request, and determines the classes and their columns."""

    def __init__(self, reader: Reader, request: Request) -> None:
        if request.solution and not request.id:
            raise ValueError("--solution needs --id, the column that pairs the two files' rows.")
        if request.against_prob and not request.against:
            raise ValueError("--against-prob needs --against.")
        self.request = request
        local_truth = None if request.solution else request.truth
        self.table = truth_table = reader.open(
            request.file, [local_truth, request.prob, request.id]
        )
        if request.solution:
            truth_table = reader.open(request.solution, [request.truth, request.id])
        truth = Columns(truth_table, tuple(truth_table.find_columns(request.truth)))
        self.weight: Columns | None = None
        if request.weight:
            # Prefer the solution's weights, so that a submission cannot override them.
            weight_table = truth_table if truth_table.has_column(request.weight) else self.table
            self.weight = Columns(weight_table, (weight_table.find_column(request.weight),))
        specified = self.table.find_columns(request.prob)
        if truth_table is self.table and set(specified) & set(truth.indices):
            raise ValueError("--truth and --prob name the same column.")
        if len(truth.indices) > 1:
            self.classes, self.truth = self._match_truth_columns(truth, specified)
        else:
            self.classes = self._match_truth_labels(truth, specified)
            self.truth = truth._replace(is_text=not self.classes.fractional)
        if len(self.classes.names) > MAX_CLASSES:
            raise ValueError(f"{self.table.name} has more than {MAX_CLASSES:,} classes, the limit.")
        if request.positive and len(self.classes.columns) > 1:
            raise ValueError("--positive requires a single column in --prob.")
        # The forecast columns of FILE, followed by those of --against.
        self.forecasts = [Columns(self.table, tuple(self.classes.columns))]
        # Columns present in both files. A mismatch means that the rows are paired incorrectly.
        self.shared_columns: list[tuple[Columns, Columns]] = []
        if request.against:
            self.forecasts.append(self._open_comparison_table(reader, request.against))
            self.shared_columns = self._find_shared_columns(self.forecasts[1])

    def _match_truth_columns(self, truth: Columns, specified: list[int]) -> tuple[Classes, Columns]:
        if not specified and truth.table is not self.table:
            specified = [self.table.find_column(name) for name in truth.names]
        if len(specified) != len(truth.indices):
            raise ValueError(f"--truth names {len(truth.names)} columns, so --prob needs as many.")
        names = [self.table.names[column] for column in specified]
        order = tuple(
            truth.indices[index] for index in class_columns.match_columns(truth.names, names)
        )
        return Classes(names, specified), Columns(truth.table, order)

    def _match_truth_labels(self, truth: Columns, specified: list[int]) -> Classes:
        table, request, (column,) = self.table, self.request, truth.indices
        assigned = {
            selection.indices[0]
            for selection in (truth, self.weight)
            if selection and selection.table is table
        }
        assigned.update(table.find_columns(request.id))
        unassigned = [c for c in range(len(table.names)) if c not in assigned and table.names[c]]
        if not specified and request.solution and len(unassigned) == 1:
            specified = unassigned
        may_be_fractional = (
            len(specified) == 1 and cells.get_match_key(request.positive or "1") == "1"
        )
        if may_be_fractional and _has_fractional_values(truth.table, column):
            name = table.names[specified[0]]
            if not request.positive and class_columns.infer_forecast_class(name, ["0", "1"]) == "0":
                raise ValueError(
                    f"{table.name}: {format_value(name)} is named like a forecast of 0, but "
                    "fractional outcomes need one of 1. If it forecasts 1, pass --positive 1."
                )
            return Classes(["0", "1"], specified, fractional=True)
        if len(specified) != 1 and (
            classes := self._infer_classes_from_head(truth, specified, unassigned)
        ):
            return classes
        counts = truth.table.count_values(column, 4 * MAX_CLASSES)
        labels = get_distinct_labels(counts)
        if not labels:
            raise ValueError(
                f"{truth.table.name}: the column {format_value(truth.names[0])} is empty."
            )
        if len(labels) > MAX_CLASSES:
            raise ValueError(f"{truth.table.name} has more than {MAX_CLASSES:,} labels, the limit.")
        spellings = list(dict.fromkeys(filter(None, map(cells.normalize_label, counts))))
        if len(specified) != 1:
            classes = class_columns.match_label_columns(
                table, specified, unassigned, spellings, logits=request.logits
            )
            if len(classes.columns) > 1:
                return classes
            specified = classes.columns
        if len(labels) == 1 < len(spellings):
            raise ValueError(
                f"{truth.table.name}: are {format_values(spellings)} one class or several? Spell "
                "each class consistently, or pass one --prob column per class."
            )
        classes = class_columns.match_binary_column(table, specified[0], labels, request.positive)
        return classes._replace(fractional=classes.names == ["0", "1"])

    def _infer_classes_from_head(
        self, truth: Columns, specified: list[int], unassigned: list[int]
    ) -> Classes | None:
        """Infer the classes from the first rows if they are unambiguous, avoiding a full scan."""
        table, labels = self.table, set(truth.table.head[truth.indices[0]])
        candidates = specified or unassigned
        lookup = NameIndex(table.names[column] for column in candidates)
        named = {
            candidates[index] for index in map(lookup.find_unique, labels) if index is not None
        }
        others = [column for column in candidates if column not in named]
        if len(named) < 2 or (others and (specified or self.request.logits)):
            return None
        if not all(_is_non_forecast_column(table.head[column]) for column in others):
            return None
        columns = [column for column in candidates if column in named]
        return Classes([table.names[column] for column in columns], columns)

    def _open_comparison_table(self, reader: Reader, path: str) -> Columns:
        request = self.request
        names = self.forecasts[0].names
        expected_columns = [request.against_prob] if request.against_prob else names
        other = reader.open(path, [request.id, *expected_columns])
        columns = other.find_columns(request.against_prob) or [
            other.find_column(name) for name in names
        ]
        if len(columns) != len(names):
            raise ValueError(
                f"--against-prob needs {len(names)} columns, as for {format_values(names)}."
            )
        other_names = [other.names[column] for column in columns]
        if len(names) == 1 and cells.get_match_key(other_names[0]) != cells.get_match_key(names[0]):
            negative, positive = self.classes.names
            if class_columns.infer_forecast_class(other_names[0], self.classes.names) == negative:
                raise ValueError(
                    f"{other.name}: {format_value(other_names[0])} is named like a forecast of "
                    f"{format_value(negative)}, but {format_value(names[0])} forecasts "
                    f"{format_value(positive)}. Compare forecasts of the same class."
                )
        order = class_columns.match_columns(other_names, names)
        return Columns(other, tuple(columns[index] for index in order))

    def _find_shared_columns(self, forecasts: Columns) -> list[tuple[Columns, Columns]]:
        other = forecasts.table
        shared = [(self.truth.table, name) for name in self.truth.names]
        if not self.request.id and self.table.has_column("id"):
            shared.append((self.table, "id"))
        return [
            (_select_text_column(table, name), _select_text_column(other, name))
            for table, name in shared
            if other.has_column(name) and other.find_column(name) not in forecasts.indices
        ]


def _select_text_column(table: Table, name: str) -> Columns:
    return Columns(table, (table.find_column(name),), is_text=True)


def _is_non_forecast_column(texts: list[str]) -> bool:
    """Return whether most cells are text or numbers above 1, as in an ID column."""
    values = (
        cells.parse_number_candidates(text).values() for text in texts if not cells.is_missing(text)
    )
    return sum(min(candidates, default=2) > 1 for candidates in values) > len(texts) / 2


def _has_fractional_values(table: Table, column: int) -> bool:
    values = class_columns.parse_head_values(table, column)
    return values is not None and bool(((values > 0) & (values < 1)).any())
