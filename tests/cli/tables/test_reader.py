import gzip
import io
import math
import sys

import duckdb
import numpy as np
import pytest

from crossent.cli._tables import cells, headers, sources
from crossent.cli._tables.reader import open_reader

CLEAN = 'label,p,size\nZoë,0.25,1234.5\n"Lee, Ann",0.5,-2\n#3,0.125,7\n'
EUROPEAN = "label;p;size\nZoë;0,25;1.234,5\nLee, Ann;0,5;-2\n#3;0,125;7\n"
EXPECTED = ["Zoë", "Lee, Ann", "#3"], [[0.25, 0.5, 0.125], [1234.5, -2, 7]]


def read_table(path, **options):
    with open_reader(**options) as reader:
        table = reader.open(str(path), ["label", "p,size"])
        batches = list(
            table.read_batches(table.find_columns("p,size"), table.find_columns("label"))
        )
    rows, numbers, texts = (np.concatenate(arrays, -1) for arrays in zip(*batches, strict=True))
    return [cells.normalize_text(text) for text in texts[0]], numbers.tolist(), rows.tolist()


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs": EUROPEAN.replace(";", "\t"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": EUROPEAN.replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "old Mac line endings": CLEAN.replace("\n", "\r"),
    "mixed line endings": CLEAN.replace("\n", "\r\n", 2),
    "decomposed accent": CLEAN.replace("ë", "e\u0308"),
    "title": "Size, by label\n\n" + EUROPEAN,
    "title in a cell of two lines": '"Label\nreport",,\n,,\n' + CLEAN,
    "title that is a column's name": "Label,,\n" + CLEAN,
    "title as wide as the table": "Sizes, by label, 2024\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n#", "\n\n  \n,,\n , , \n#") + "\n\n",
    "spaces and letter case": CLEAN.replace("label,p,size", " Label , P,SIZE ").replace(
        ",0", ", 0"
    ),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "percentages": CLEAN.replace("0.25", "25%").replace("0.125", "12.5 %"),
    "accounting format": CLEAN.replace("1234.5", '"$1,234.50"').replace("-2", "(2)"),
    "typographic minus": CLEAN.replace("-2", "−2"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants_parse_to_equal_values(write_file, variant):
    assert read_table(write_file(VARIANTS[variant]))[:2] == EXPECTED


@pytest.mark.parametrize("label", ["Luë Töbâ-Buçgägô", "Вумо Вулепе", "凰吵捡颗", "Tadu 👩‍🎨 ✅"])
def test_sparse_utf_8_text_is_not_detected_as_a_code_page(write_file, label):
    for rows in 1, 3, 20:
        text = "label,p,size\n" + f"{label},0.9136340002842525,1.9912250057210786e-05\n" * rows
        assert read_table(write_file(text))[0] == [label] * rows


def test_windows_encoding_is_detected_or_specified(write_file):
    path = write_file(EUROPEAN.replace("Zoë", "Größe in München").encode("cp1252"))
    assert read_table(path)[0][0] == "Größe in München"
    assert read_table(path, encoding="cp1251")[0][0] == "GrцЯe in Mьnchen"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_encoding_sample_may_end_inside_a_character(write_file, monkeypatch, encoding):
    for size in range(16, 40, 4):
        monkeypatch.setattr(sources, "_SAMPLE_BYTES", size)
        assert read_table(write_file(CLEAN.encode(encoding)))[:2] == EXPECTED


@pytest.mark.parametrize("variant", ["clean", "BOM", "title", "title in a cell of two lines"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_large_file_is_read_in_place(write_file, monkeypatch, variant, line_end):
    monkeypatch.setattr(sources, "_MAX_COPIED_BYTES", 0)
    monkeypatch.delattr(sources, "_copy_lines")
    content = write_file(VARIANTS[variant]).read_bytes().replace(b"\n", line_end)
    assert read_table(write_file(content, "it's.csv.gz"))[:2] == EXPECTED


def test_parquet_and_standard_input(write_file, tmp_path, monkeypatch):
    duckdb.read_csv(str(write_file(CLEAN))).write_parquet(str(tmp_path / "t.parquet"))
    assert read_table(tmp_path / "t.parquet") == (*EXPECTED, [1, 2, 3])
    for content in (tmp_path / "t.parquet").read_bytes(), VARIANTS["gzip"], VARIANTS["UTF-16"]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert read_table("-")[:2] == EXPECTED


@pytest.mark.parametrize("decimal", [None, ","])
@pytest.mark.parametrize("wide_columns", [0, 200])
def test_decimal_mark_does_not_apply_to_numeric_parquet_columns(
    tmp_path, monkeypatch, decimal, wide_columns
):
    monkeypatch.setattr("crossent.cli._tables.table.WIDE_COLUMNS", wide_columns)
    rows = duckdb.sql("SELECT 'a' AS label, '0,5' AS p, 1.234::DOUBLE AS size")
    rows.write_parquet(str(tmp_path / "t.parquet"))
    assert read_table(tmp_path / "t.parquet", decimal=decimal)[1] == [[0.5], [1.234]]


def test_path_is_not_expanded_as_a_glob(write_file, monkeypatch):
    monkeypatch.setattr(sources, "_MAX_COPIED_BYTES", 0)
    write_file("label,p,size\nother,1,1\n", "t1.csv")
    assert read_table(write_file(CLEAN, "t[1].csv"))[:2] == EXPECTED
    with pytest.raises(FileNotFoundError):
        read_table(write_file(CLEAN).with_name("*.csv"))


def test_extension_autoloading_is_disabled():
    with open_reader() as reader:
        names = "autoinstall_known_extensions", "autoload_known_extensions"
        query = f"SELECT value FROM duckdb_settings() WHERE name IN {names}"
        assert reader.database.execute(query).fetchall() == [("false",), ("false",)]


def test_joins_limit_threads_and_then_lower_the_memory_limit():
    query = "SELECT current_setting('threads'), current_setting('memory_limit')"
    with open_reader() as reader:
        reader.database.execute("SET threads = 4")
        with reader.limit_join_resources():
            assert reader.database.execute(query).fetchall() == [(2, "152.5 MiB")]
        assert reader.database.execute(query).fetchall() == [(2, "61.0 MiB")]


def test_rows_are_numbered_as_in_a_spreadsheet(write_file):
    assert read_table(write_file("Title\n\n" + VARIANTS["empty rows"]))[2] == [4, 5, 10]


def test_decimal_mark_is_inferred_from_other_cells(write_file):
    assert read_table(write_file("label;p;size\na;0,5;1.234\n"))[1][1] == [1234]
    assert read_table(write_file("label;p;size\na;0.5;1.234\n"))[1][1] == [1.234]
    assert read_table(write_file("label;p;size\na;1;1.234\n"), decimal=",")[1][1] == [1234]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("label,p,size\n", "no rows"),
        ("label,q,size\na,1,1\n", "no column 'p'. Its columns are 'label', 'q', 'size'"),
        ("label,p,p,size\na,1,1,1\n", "2 columns named 'p'"),
        (CLEAN + "\nb,0,5,1\n", "row 6: it has more cells"),
        (CLEAN + "b,0.5\n", "row 5: it has fewer cells"),
        (CLEAN + '"b,0.5,1\nc,0.5,1\n', "row 5: a quotation mark"),
        (CLEAN + "b,#DIV/0!,1\n", "row 5, column 'p': '#DIV/0!' is not a number"),
        ("label;p;size\na;1;1.234\n", "row 2, column 'size': '1.234' could be 1.234 or 1234"),
        ('label,p,size\na,1,"1,234"\n', "could be 1234 or 1.234"),
        (VARIANTS["gzip"][:-9], "not a valid gzip file"),
        (b"PAR1 and no more", "cannot be read"),
        (b"PK\x03\x04", "workbook"),
        ("," * headers.MAX_COLUMNS, "The limit is 20,000"),
        ("a" * (sources.MAX_LINE_LENGTH + 1), "row 1 is longer than the limit"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_read_errors_name_the_file_and_cause(write_file, content, message):
    with pytest.raises(ValueError, match=f"table.csv.*{message}"):
        read_table(write_file(content))


def test_missing_numbers_are_nan(write_file):
    numbers = read_table(write_file("label,p,size\na,,NaN\nb,NA,n/a\nc,nan,1\n"))[1]
    assert [math.isnan(value) for row in numbers for value in row] == [True] * 5 + [False]
