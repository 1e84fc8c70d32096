"""Parse, normalize and format the text of table cells."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import lru_cache

# Missing-value markers of spreadsheets, R, pandas and databases.
_MISSING_MARKERS = {
    "",
    "na",
    "n/a",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "none",
    "\\n",
    "?",
    "-",
    "–",
    "—",
    ".",
}
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d{1,4})?|[+-]?inf(?:inity)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}
# Fast path for machine-written numbers, in which the point cannot be a thousands separator.
_POINT_NUMBER = re.compile(r"-?(?:0\.\d+|\d+\.(?:\d\d?|\d{4,}))(?:e[+-]?\d{1,4})?", re.ASCII)
_PLAIN_NUMBER = re.compile(r"[+-]?(?:0|[1-9]\d{0,39})(?:[.,]0{1,2}|\.\d+)?(?:e[+-]?\d\d?)?", re.A)
# Labels that may differ from their numeric value: version 3.10, 1.000 as a thousand, code 1E2.
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?\d+(?:\.\d*[1-9]0+|\.000|[eE]\d+)")
_SYMBOLS = str.maketrans({"−": "-", "–": "-", "$": None, "€": None, "£": None, "¥": None})
_FORMULA_PREFIXES = "=", "+", "-", "@"
_MAX_FORMATTED_LENGTH, _MAX_FORMATTED_VALUES = 60, 12


def normalize_text(text: str) -> str:
    """Collapse whitespace, apply NFC, and remove the quote that `escape_formula` adds."""
    text = " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())
    return text[1:] if text[:1] == "'" and text[1:2] in _FORMULA_PREFIXES else text


def normalize_label(text: str) -> str:
    """Normalize a label: 1, 1.0 and 1e+00 become "1", but 007 and 3.10 keep their zeros."""
    text = normalize_text(text)
    return text if _AMBIGUOUS_NUMBER.fullmatch(text) else _canonicalize_number(text)


@lru_cache(maxsize=2**16)
def casefold_label(text: str) -> str:
    """Normalize a label, also removing differences in letter case, character width and spacing."""
    return normalize_label(unicodedata.normalize("NFKC", text).replace("_", " ")).casefold()


@lru_cache(maxsize=2**16)
def get_match_key(text: str) -> str:
    """Like `casefold_label`, but equal for 3.1 and 3.10, since files format numbers differently."""
    return _canonicalize_number(casefold_label(text))


def _canonicalize_number(text: str) -> str:
    if not _PLAIN_NUMBER.fullmatch(text.lower()):
        return text
    # -0.0 is falsy, so it becomes 0.
    digits = f"{Decimal(text.replace(',', '.')) or Decimal(0):f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def is_missing(text: str) -> bool:
    """Return whether a numeric cell is missing. In a text column, "None" or "NA" can be a value."""
    return normalize_text(text).casefold() in _MISSING_MARKERS


def parse_number_candidates(text: str) -> dict[str, float]:
    """Return the cell's value for each decimal mark under which it parses as a number."""
    if _POINT_NUMBER.fullmatch(text):
        return {".": float(text)}
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS).strip(" \t\r\n\0").lower()
    if text[:1] + text[-1:] == "()" or text.endswith("-"):
        text = "-" + text[:-1].removeprefix("(")
    is_percentage = text.endswith("%")
    text = text.removesuffix("%").strip()
    return {
        mark: float(Decimal(_remove_group_separators(text, mark)).scaleb(-2 * is_percentage))
        for mark, pattern in _NUMBER_PATTERNS.items()
        if pattern.fullmatch(text)
    }


def _remove_group_separators(text: str, mark: str) -> str:
    return re.sub(rf"[^\w+\-{mark}]", "", text).replace(mark, ".")


@lru_cache(maxsize=2**16)
def parse_number(text: str, decimal: str | None) -> float:
    """Parse a cell, returning NaN if it is missing.

    Ambiguous cells such as 1,234 need `decimal`.
    """
    values = parse_number_candidates(text)
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    if values and decimal:
        return values[decimal]
    if values:
        raise ValueError(
            f"{format_value(text)} could be {values['.']:g} or {values[',']:g}. "
            "Pass --decimal point or --decimal comma"
        )
    if is_missing(text):
        return math.nan
    raise ValueError(f"{format_value(text)} is not a number")


def escape_formula(text: str) -> str:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES) and not parse_number_candidates(text)
    return f"'{text}" if is_formula else text


def format_value(text: str) -> str:
    return repr(text if len(text) <= _MAX_FORMATTED_LENGTH else text[:_MAX_FORMATTED_LENGTH] + "…")


def format_values(texts: Sequence[str]) -> str:
    suffix = (
        f" and {len(texts) - _MAX_FORMATTED_VALUES:,} more"
        if len(texts) > _MAX_FORMATTED_VALUES
        else ""
    )
    return ", ".join(map(format_value, texts[:_MAX_FORMATTED_VALUES])) + suffix


class NameIndex:
    """Looks up text among names: by normalized spelling first, then by `get_match_key`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._indices_by_label: dict[str, list[int]] = {}
        self._indices_by_key: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._indices_by_label.setdefault(normalize_label(name), []).append(index)
            self._indices_by_key.setdefault(get_match_key(name), []).append(index)

    def find_all(self, text: str) -> list[int]:
        indices = self._indices_by_label.get(normalize_label(text))
        return indices or self._indices_by_key.get(get_match_key(text), [])

    def find_unique(self, text: str) -> int | None:
        """Return the index of the only matching name, or None."""
        indices = self.find_all(text)
        return indices[0] if len(indices) == 1 else None
