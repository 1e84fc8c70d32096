"""Labels are read as typed, and standard error names a detected code page."""

from pathlib import Path

import pytest

from crossent.cli import main

CITIES = ["Málaga", "A Coruña", "Logroño", "León"]


def write_table(labels, encoding, row_count):
    rows = (
        f"{index % len(labels)}.5,{labels[index % len(labels)]}\n" for index in range(row_count)
    )
    Path("t.csv").write_text("x,y\n" + "".join(rows), encoding)


def train_and_predict(capsys, *options):
    """Return the predicted table's column names and the standard error of `predict`."""
    assert main(["train", "t.csv", "--target", "y", "--epochs", "1", "--save", "m", *options]) == 0
    capsys.readouterr()
    assert main(["predict", "m", "t.csv", *options]) == 0
    output, errors = capsys.readouterr()
    return set(output.partition("\n")[0].split(",")), errors


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_unicode_labels_are_read_without_a_note(capsys, encoding):
    write_table("éèà", encoding, 60)
    columns, errors = train_and_predict(capsys)
    assert columns >= set("éèà")
    assert "--encoding" not in errors


@pytest.mark.parametrize("row_count", [40, 5000])
def test_a_detected_code_page_is_named(capsys, row_count):
    write_table(CITIES, "cp1252", row_count)
    columns, errors = train_and_predict(capsys)
    assert columns >= set(CITIES)
    assert "Reading t.csv as Windows-1252. If that is wrong, pass --encoding." in errors


def test_encoding_option_overrides_detection(capsys):
    write_table("éèà", "cp1252", 60)
    columns, errors = train_and_predict(capsys, "--encoding", "cp1252")
    assert columns >= set("éèà")
    assert "--encoding" not in errors
