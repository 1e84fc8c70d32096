import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from safetensors import safe_open

from crossent.cli import main
from crossent.cli._tables import examples, model_file

FIXTURES = Path(__file__).parent / "data"
TRAIN = "train t.csv --target plan --epochs 30 --save model"


@pytest.fixture
def table():
    """Write a table whose target, plan, is a function of age and town."""
    random, size = np.random.default_rng(0), 300
    table = pd.DataFrame(
        {
            "id": np.arange(size) + 1000,
            "name": [f"person {n}" for n in range(size)],
            "joined": random.choice(["2024-01-31", "2024-02-01"], size),
            "age": random.uniform(20, 80, size).round(1),
            "income": np.where(random.random(size) < 0.2, np.nan, random.normal(3e4, 1e4, size)),
            "town": random.choice(["Oslo", "São Paulo", ""], size),
        }
    )
    table["plan"] = np.where(
        table.town == "Oslo", "gold", np.where(table.age > 50, "basic", "trial")
    )
    table.to_csv("t.csv", index=False)
    return table


@pytest.fixture
def predict(run_command):
    return lambda *arguments: pd.read_csv(io.StringIO(run_command("predict", *map(str, arguments))))


def read_model_metadata(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["model"])


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_saved_model_reproduces_the_test_score(run_command, table, loss, figures):
    result = run_command(*TRAIN.split(), "--json", "--loss", loss, "--plot")
    assert result["test"]["accuracy"] > 0.9
    assert (result["number_columns"], result["text_columns"]) == (["age", "income"], ["town"])
    assert (result["id_columns"], result["unused_columns"]) == (["id"], ["joined", "name"])
    *curves, best_epoch_line = figures[result["picture"]].axes[0].lines
    for curve, key in zip(curves, ["loss", "validation_loss"], strict=True):
        expected = [[record["epoch"], record[key]] for record in result["history"]]
        assert curve.get_xydata().tolist() == expected
    assert best_epoch_line.get_xdata()[0] == result["epoch"]

    train, test = examples._split_rows(np.unique(table.plan, return_inverse=True)[1], seed=0)
    table.iloc[test, ::-1].to_csv("test.csv", index=False)
    run_command("predict", "model", "test.csv", "--output", "p.csv")
    assert list(pd.read_csv("p.csv")) == ["id", "plan", "basic", "gold", "trial"]
    score = run_command("score", "p.csv", "--truth", "plan", "--json")
    assert score["cross_entropy"] == pytest.approx(result["test"]["cross_entropy"], rel=1e-5)

    # The preprocessing is fitted on the training rows only.
    age, income = read_model_metadata("model")["numbers"]
    assert age["mean"] == pytest.approx(table.age[train].mean(), rel=1e-12)
    assert income["fill"] == pytest.approx(table.income[train].median(), rel=1e-12)


def test_table_format_does_not_change_the_model(run_command, predict, table):
    run_command(*TRAIN.split())
    expected = predict("model", "t.csv")
    table.loc[0, ["plan", "town"]] = table.plan[0].upper(), f" {table.town[0].lower()} "
    table.iloc[:, ::-1].to_csv("t.csv", sep=";", decimal=",", encoding="utf-16", index=False)
    run_command(*TRAIN.split(), "--force")
    pd.testing.assert_frame_equal(predict("model", "t.csv").iloc[:, 2:], expected.iloc[:, 2:])


def test_a_model_of_format_version_1_still_predicts_the_same(predict):
    """The fixture records a released format. Do not regenerate it."""
    actual = predict(FIXTURES / "version-1.safetensors", FIXTURES / "rows.csv")
    expected = pd.read_csv(FIXTURES / "version-1.csv")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-10, atol=0)


def test_a_dash_is_a_standard_stream_and_never_a_file(run_command, run_expecting_error, table):
    arguments = "predict", str(FIXTURES / "version-1.safetensors"), str(FIXTURES / "rows.csv")
    printed = run_command(*arguments)
    assert run_command(*arguments, "-o", "-") == printed
    assert "--json needs --output FILE" in run_expecting_error(*arguments, "-o", "-", "--json")
    assert "cannot be piped" in run_expecting_error(*TRAIN.split(), "--save", "-")
    assert "cannot be piped" in run_expecting_error("predict", "-", "t.csv")
    assert os.listdir() == ["t.csv"]
    run_command(*arguments, "-o", "./-")
    assert Path("-").read_text("utf-8") == printed


def test_a_file_on_standard_input_is_not_replaced(table):
    command = [sys.executable, "-m", "crossent.cli", "predict", "m", "-", "-o", "t.csv", "--force"]
    with open("t.csv") as file:
        result = subprocess.run(command, stdin=file, capture_output=True, text=True)
    assert "t.csv is an input" in result.stderr


def test_new_categories_are_counted(run_command):
    arguments = FIXTURES / "version-1.safetensors", FIXTURES / "rows.csv", "-o", "p.csv", "--json"
    assert run_command("predict", *map(str, arguments))["unknown_categories"] == {"town": 1}


def test_formula_like_cells_are_escaped_and_score_reads_them(run_command, predict, table):
    table["plan"] = table.plan.map({"gold": "=1+1", "basic": "-1", "trial": "plan"})
    table["name"] = "@" + table.name
    table.to_csv("t.csv", index=False)
    run_command(*TRAIN.split(), "--id", "name")
    run_command("predict", "model", "t.csv", "-o", "p.csv")
    predictions = pd.read_csv("p.csv")
    assert (predictions.name[0], set(predictions.plan)) == ("'@person 0", {"'=1+1", "-1", "plan"})
    for truth in [], ["--solution", "t.csv", "--id", "name"]:
        assert run_command("score", "p.csv", "--truth", "plan", "--json", *truth)["accuracy"] > 0.9


def test_kept_columns_round_trip(predict):
    notes = ['say "hi"', "a,b", "two\nlines", " x "]
    pd.read_csv(FIXTURES / "rows.csv").assign(**{'a "note"': notes}).to_csv("t.csv", index=False)
    predictions = predict(FIXTURES / "version-1.safetensors", "t.csv", "--keep", 'a "note"')
    assert list(predictions['a "note"']) == notes


def test_id_column_is_excluded_despite_a_duplicate_row(run_command, table):
    pd.concat([table, table[:1]]).rename(columns={"name": "user_id"}).to_csv("t.csv", index=False)
    result = run_command(*TRAIN.split(), "--json")
    assert (result["id_columns"], result["number_columns"]) == (
        ["id", "user_id"],
        ["age", "income"],
    )


@pytest.mark.parametrize("cell", ["gold", "1003"])
def test_data_row_containing_the_target_name_is_not_the_header(run_expecting_error, table, cell):
    table.to_csv("t.csv", na_rep="NA")
    assert f"no column '{cell}'. Its columns are '', 'id'" in run_expecting_error(
        "train", "t.csv", "--target", cell
    )


def test_a_rare_class_and_a_tiny_table_train(run_command, table):
    table.loc[0, "plan"] = "staff"
    table.to_csv("t.csv", index=False)
    assert "staff" in run_command(*TRAIN.split(), "--json")["classes"]
    Path("t.csv").write_text("x,plan\n1,10\n2,9.0\n3,9\n")
    result = run_command(*TRAIN.split(), "--json", "--force")
    assert (result["classes"], result["test"]) == (["9", "10"], None)


def test_short_labels_that_differ_in_case_require_the_case_option(
    run_command, run_expecting_error, table
):
    table.assign(plan=table.plan.map({"gold": "a", "basic": "A", "trial": "b"})).to_csv("t.csv")
    assert "--case" in run_expecting_error(*TRAIN.split())
    for case, count in ("keep", 3), ("ignore", 2):
        assert (
            len(run_command(*TRAIN.split(), "--json", "--force", "--case", case)["classes"])
            == count
        )


def test_numerically_equal_labels_require_the_text_option(run_command, run_expecting_error, table):
    table["plan"] = table.plan.map({"gold": "3.10", "basic": "3.1", "trial": "4"})
    table.to_csv("t.csv", index=False)
    assert "spell them identically, or else pass the column to --text" in run_expecting_error(
        *TRAIN.split()
    )
    assert run_command(*TRAIN.split(), "--json", "--text", "plan")["classes"] == [
        "3.1",
        "3.10",
        "4",
    ]
    run_command("predict", "model", "t.csv", "-o", "p.csv")
    scored = run_command("score", "p.csv", "--truth", "plan", "--json")["classes"]
    assert {entry["class"]: entry["rows"] for entry in scored} == dict(table.plan.value_counts())


def test_numerically_equal_categories_are_distinct(run_command, table, capsys):
    table["town"] = table.town.map({"Oslo": "3.10", "São Paulo": "3.1", "": "2.5"})
    table.to_csv("t.csv", index=False)
    run_command(*TRAIN.split(), "--text", "town")
    assert sorted(read_model_metadata("model")["texts"][0]["categories"]) == ["2.5", "3.1", "3.10"]
    table.replace("2.5", "2.50").to_csv("t.csv", index=False)
    assert main(["predict", "model", "t.csv"]) == 0
    assert capsys.readouterr().err == "'town' has '2.50', which was matched to the model's '2.5'.\n"


@pytest.mark.parametrize(
    ("row", "column", "value", "message"),
    [
        (5, "plan", "", "row 7, column 'plan': the label is missing"),
        (5, "plan", "NA", "row 7, column 'plan': 'NA' marks a missing label"),
        (5, "plan", "gold.", "a typo of 'gold'"),
        (5, "age", "about 40", "row 7, column 'age': 'about 40' is not a number"),
        (5, "age", "inf", "row 7, column 'age': inf is too large"),
        (slice(None), "plan", "gold", "at least two"),
        (slice(None), "plan", np.arange(300) / 7, "needs classes"),
    ],
)
def test_invalid_table_prints_one_error_line(
    run_expecting_error, table, row, column, value, message
):
    table = table.astype(object)
    table.loc[row, column] = value
    table.to_csv("t.csv", index=False)
    assert message in run_expecting_error(*TRAIN.split())
    assert os.listdir() == ["t.csv"]


@pytest.mark.parametrize("output", [[], ["-o", "p.csv"]])
def test_predict_writes_all_rows_or_none(run_expecting_error, output):
    Path("t.csv").write_text((FIXTURES / "rows.csv").read_text("utf-8") + "Total,200,1,\n", "utf-8")
    line = run_expecting_error("predict", str(FIXTURES / "version-1.safetensors"), "t.csv", *output)
    assert "row of totals" in line
    assert os.listdir() == ["t.csv"]


def test_existing_output_requires_force(run_command, run_expecting_error, table):
    Path("model").write_text("existing")
    assert "--force" in run_expecting_error(*TRAIN.split())
    assert Path("model").read_text() == "existing"
    assert "is an input" in run_expecting_error(*TRAIN.split(), "--save", "./t.csv", "--force")
    run_command(*TRAIN.split(), "--force")
    assert "is an input" in run_expecting_error(
        "predict", "model", "t.csv", "-o", "model", "--force"
    )
    Path("p.csv").write_text("existing")
    assert "--force" in run_expecting_error("predict", "model", "t.csv", "-o", "p.csv")
    assert "--target" in run_expecting_error("train", "t.csv")


def test_failed_save_preserves_the_existing_model(monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("no space")

    Path("model").write_text("existing")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        model_file.save_model(
            model_file.load_model(FIXTURES / "version-1.safetensors"), Path("model"), replace=True
        )
    assert (os.listdir(), Path("model").read_text()) == (["model"], "existing")


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"format_version": "2"}, {}, "format version 2"),
        ({"format": "pt"}, {}, "its format field differs"),
        ({"model": "{}"}, {}, "it lacks 'numbers'"),
        ({}, {"layers.0.biases": np.zeros(99)}, "layer shapes disagree"),
        ({}, {"layers.1.biases": np.full(3, np.nan)}, "not finite"),
    ],
)
def test_unknown_or_corrupt_model_is_rejected(run_expecting_error, metadata, tensors, message):
    path = FIXTURES / "version-1.safetensors"
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | tensors, "model", metadata)
    assert message in run_expecting_error("predict", "model", str(FIXTURES / "rows.csv"))


def test_truncated_model_is_rejected(run_expecting_error):
    shutil.copyfile(FIXTURES / "version-1.safetensors", "model")
    os.truncate("model", os.path.getsize("model") - 1)
    assert "not a valid model" in run_expecting_error(
        "predict", "model", str(FIXTURES / "rows.csv")
    )
