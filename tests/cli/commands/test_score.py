import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn.metrics import accuracy_score, log_loss

from crossent import info
from crossent.cli._tables.labels import MAX_CLASSES

CLASSES = ["dog", "ant", "cat"]


def approx(value):
    return pytest.approx(value, rel=1e-11)


def approx_mean_loss(*probabilities):
    return approx(-np.log(probabilities).mean())


def write_csv(text, name="f.csv"):
    Path(name).write_text(text.replace("|", "\n") + "\n", "utf-8")


@pytest.fixture
def run_score(run_command):
    return lambda options: run_command("score", *options.split(), "--json")


@pytest.fixture
def table(monkeypatch):
    """Write 5,000 rows, which are read in several batches."""
    monkeypatch.setattr("crossent.cli._tables.table._BATCH_CELLS", 1)
    random, size = np.random.default_rng(0), 5000
    table = pd.DataFrame(random.dirichlet([1, 2, 3], size), columns=CLASSES)
    table["y"], table["w"] = random.choice(CLASSES, size), random.integers(0, 4, size)
    table["id"] = np.arange(size)
    table.to_csv("f.csv", index=False)
    return table


def compute_losses(table):
    return -np.log([getattr(row, row.y) for row in table.itertuples()])


def test_the_report_matches_scipy_and_scikit_learn(run_score, table):
    result, losses = run_score("f.csv --truth y"), compute_losses(table)
    mean, base = log_loss(table.y, table[sorted(CLASSES)]), stats.entropy(table.y.value_counts())
    interval = stats.ttest_1samp(losses, 0).confidence_interval()
    assert (result["rows"], result["cross_entropy"]) == (5000, approx(mean))
    assert result["interval"] == approx(list(interval))
    assert result["cross_entropy_bits"] == approx(mean / math.log(2))
    assert result["perplexity"] == approx(math.exp(mean))
    assert (result["base_rate_entropy"], result["gain"]) == approx((base, base - mean))
    assert result["accuracy"] == approx(accuracy_score(table.y, table[CLASSES].idxmax(axis=1)))
    assert [entry["loss"] for entry in result["classes"]] == approx(
        [losses[table.y == name].mean() for name in CLASSES]
    )
    assert [row["row"] for row in result["costliest_rows"]] == list(np.argsort(-losses)[:10] + 2)


def test_weight_column_weights_the_mean_and_its_interval(run_score, table):
    result, losses = run_score("f.csv --truth y --weight w"), compute_losses(table)
    mean, size = np.average(losses, weights=table.w), (table.w > 0).sum()
    error = np.linalg.norm(table.w * (losses - mean)) / table.w.sum() * (size / (size - 1)) ** 0.5
    assert result["cross_entropy"] == approx(mean)
    assert result["interval"] == approx(list(stats.t.interval(0.95, size - 1, mean, error)))
    assert result["zero_weight_rows"] == 5000 - size


@pytest.mark.parametrize(
    ("truth", "forecast"),
    [
        ([1, 0, 0], [1, 1e-20, 3e-30]),
        ([0, 0, 1], [1, 0, 1e-300]),
        ([1, 1e-25, 0], [1, 1e-20, 0]),
        ([0.25, 0.75, 0], [0.5, 0.5, 0]),
        ([0.2, 0.3, 0.5], [0.33, 0.33, 0.33]),
    ],
)
def test_extreme_probabilities_are_accurate(run_score, truth, forecast):
    write_csv("a,b,c,p_a,p_b,p_c|" + ",".join(map(str, truth + forecast)))
    result = run_score("f.csv --truth a,b,c --prob p_a,p_b,p_c")
    expected = info.cross_entropy(truth, forecast), info.entropy(truth)
    actual = result["cross_entropy"], result["base_rate_entropy"]
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_extreme_logits_are_accurate(run_score, table):
    table[CLASSES] = np.log(table[CLASSES]) + 3
    table.to_csv("logits.csv", index=False)
    expected = run_score("f.csv --truth y")["cross_entropy"]
    assert run_score("logits.csv --truth y --logits")["cross_entropy"] == approx(expected)
    write_csv("y,z|1,-2000|0,-1000")
    result = run_score("f.csv --truth y --prob z --logits")
    assert (result["cross_entropy"], result["perplexity"]) == (1000, "Infinity")


@pytest.mark.parametrize("pairing", ["", "--id id", "--id id --solution solution.csv"])
def test_two_models_are_compared_row_by_row(run_score, table, pairing):
    other = table.copy()
    other[CLASSES] = softmax(np.log(table[CLASSES]) / 2, axis=1)
    differences = compute_losses(table) - compute_losses(other)
    (other.sample(frac=1, random_state=1) if pairing else other).to_csv("other.csv", index=False)
    table[["y", "id"]].sample(frac=1, random_state=2).to_csv("solution.csv", index=False)
    result = run_score(f"f.csv --truth y --against other.csv {pairing}")["against"]
    assert result["cross_entropy"] == approx(compute_losses(other).mean())
    assert result["difference"] == approx(differences.mean())
    interval = stats.ttest_1samp(differences, 0).confidence_interval()
    assert result["difference_interval"] == approx(list(interval))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("y,p|1,0.8|0,0.3", "--prob p"),
        ("y,p|1.0,80%|0.00,30 %", "--prob p"),
        ("y,p|TRUE,0.8|false,0.3", "--prob p"),
        ("y,p|1,0.8|-1,0.3", "--prob p"),
        ("y,p|0,0.8|1,0.3", "--prob p --positive 0"),
        ("y,prob_0|0,0.8|1,0.3", "--prob prob_0"),
        ("y,p|ham,0.8|spam,0.3", "--prob p --positive Ham"),
        ("y,P(ham)|ham,0.8|spam,0.3", ""),
        ("y,p|1,0.8|1,0.7", "--prob p"),
        ("y,b,a|a,0.2,0.8|b,0.7,0.3", "--prob a,b"),
        ("y,a,A|a,0.8,0.2|A,0.3,0.7", ""),
        ("y,.pred_b,.pred_a|A,0.2,0.8|b,0.7,0.3", ""),
        ("y,c10,c11|10,0.8,0.2|11.0,0.3,0.7", ""),
        ("y,3.10,3.1|3.1,0.2,0.8|3.10,0.7,0.3", ""),
        ("y,p_100,p_1E2|1E2,0.2,0.8|100,0.7,0.3", ""),
        ("y,p|3.10,0.8|3.1,0.3", "--prob p --positive 3.10"),
        ("y,2.5,1|2.50,0.8,0.2|1.000,0.3,0.7", ""),
        ("y,p|1.000,0.8|0.000,0.3", "--prob p"),
        ("y,0,1|-0.0,0.8,0.2|1e+00,0.3,0.7", ""),
        ("y,a,b,age,c|a,0.8,0.19,3.5,0.01|b,0.295,0.7,4.5,0.005", ""),
        ("y,a,b|a,0.808,0.202|b,0.297,0.693", ""),
        ("y,a,b,w|a,0.8,0.2,2|b,0.3,0.7,2|b,1,0,0", "--weight w"),
        ("is_b,is_a,p_a,p_b|0,1,0.8,0.2|1,0,0.3,0.7", "--truth is_b,is_a --prob p_a,p_b"),
        ("s,t,u,v|1,0,0.8,0.2|0,1,0.3,0.7", "--truth s,t --prob u,v"),
        ("y1,y2,p0,p1|1,0,0.8,0.2|0,1,0.3,0.7", "--truth y1,y2 --prob p0,p1"),
    ],
)
def test_equivalent_forecast_formats_have_equal_loss(run_score, text, options):
    write_csv(text)
    assert run_score(f"f.csv --truth y {options}")["cross_entropy"] == approx_mean_loss(0.8, 0.7)


def test_fractional_truth(run_score):
    write_csv("y,p|1,0.8|0.5,0.3")
    result = run_score("f.csv --truth y --prob p")
    assert result["cross_entropy"] == approx_mean_loss(0.8, 0.8, 0.3, 0.7)
    assert result["accuracy"] == 0.75
    assert run_score("f.csv --truth y --prob p --positive 1") == result


def test_a_class_that_first_occurs_late_is_found(run_score):
    write_csv("y,a,b,c|" + "a,0.5,0.5,0|b,0.5,0.5,0|" * 1000 + "c,0.25,0.25,0.5")
    assert run_score("f.csv --truth y")["cross_entropy"] == approx_mean_loss(0.5)


def test_absent_class_is_detected_from_probabilities_after_the_first_rows(run_score):
    rows = "a,0.5,0.5,0,0,0|b,0.5,0.5,0,0,0|" * 1000 + "a,0.5,0.49,0.01,0,3.5"
    write_csv("y,a,b,c,unused,fee|" + rows)
    result = run_score("f.csv --truth y")
    assert (result["columns"], result["cross_entropy"]) == (["a", "b", "c"], approx_mean_loss(0.5))


def test_submission_is_joined_to_solution_by_id(run_score):
    write_csv("id,a,b|9007199254740993,0.8,0.2|9007199254740992,0.3,0.7")
    write_csv("ID,b,a|9007199254740992.0,1,0|,,| 9007199254740993 ,0,1", "s.csv")
    result = run_score("f.csv --solution s.csv --id id --truth b,a")
    assert result["cross_entropy"] == approx_mean_loss(0.8, 0.7)


def test_two_files_must_agree_on_labels_that_are_equal_as_numbers(run_expecting_error):
    write_csv("y,3.1,3.10|3.1,0.8,0.2|3.10,0.3,0.7")
    write_csv("y,3.1,3.10|3.10,0.3,0.7|3.1,0.8,0.2", "g.csv")
    line = run_expecting_error("score", "f.csv", "--truth", "y", "--against", "g.csv")
    assert "row 2, column 'y': it has '3.10', but f.csv has '3.1'" in line


def test_zero_probability_of_the_true_class_is_infinite_unless_clipped(run_score, run_command):
    write_csv("y,p|1,0.5||1,0|0,0|0,1")
    result = run_score("f.csv --truth y --prob p")
    assert (float(result["cross_entropy"]), result["infinite_rows"]) == (math.inf, [4, 6])
    assert "rows 4, 6" in run_command("score", "f.csv", "--truth", "y", "--prob", "p", "--plot")
    clipped = run_score("f.csv --truth y --prob p --clip 1e-20")
    assert clipped["cross_entropy"] == approx_mean_loss(0.5, 1e-20, 1, 1e-20)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y,p|1,0.5|0,1.2", "--prob p", "f.csv, row 3, column 'p': 1.2 is not a probability"),
        ("y,p|1,0.5|0,", "--prob p", "f.csv, row 3, column 'p': the value is missing"),
        ("y,p|1,0.5|,0.5", "--prob p", "f.csv, row 3, column 'y': the value is missing"),
        ("y,p|1,0.5|0,0.5|0,0.1|1,0.5|2,0.1", "--prob p", "row 6, column 'y': 2 is not"),
        ("y,a,b|,0.5,0.5", "", "f.csv: the column 'y' is empty"),
        ("y,p|a,0.5|b,0.5", "--prob p", "--positive"),
        ("y,p|1,0.5|2,0.5", "--prob p", "--positive"),
        ("y,not_a|a,0.5|b,0.5", "", "--positive"),
        ("y,model0|0,0.5|1,0.5", "--prob model0", "--positive"),
        ("y,p|a,0.5|b,0.5", "--prob p --positive c", "neither of the labels"),
        ("y,p|a,0.5|b,0.5|c,0.5", "--prob p --positive a", "row 4, column 'y': the label 'c'"),
        ("y,a,b|a,0.5,0.5|c,0.5,0.5", "--prob a,b", "row 3, column 'y': the label 'c'"),
        ("y,a,b|a,0.5,0.5|b,0.5,0.53", "", "f.csv, row 3: 'a', 'b' sum to 1.03"),
        ("y,u,v|a,0.5,0.5|b,0.5,0.5", "--prob u,v", "named after"),
        ("y,p_a,p_b,q_a,q_b|a,1,0,1,0|b,0,1,0,1", "", "Choose with --prob"),
        ("y,a,b,c|a,1.5,2.5,0.5|b,0.5,1.5,2.5", "--logits", "which columns hold logits"),
        ("y,z_a,z_b,z_c|a,1,0,5|b,0,1,5", "--logits", "no label is 'z_c'"),
        ("y,p|a,0.8|A,0.3", "--prob p --positive a", "'A', 'a' one class or several"),
        ("y,3.1,4|3.1,1,0|4,0,1|3.10,1,0", "", "row 4, column 'y': is '3.10' the class '3.1'?"),
        ("y,1,4|1,1,0|4,0,1|1.000,1,0", "", "row 4, column 'y': is '1.000' the class '1'?"),
        ("y,p|3.1,1|4,0|4,0|3.10,1", "--prob p --positive 4", "is '3.10' the class '3.1'?"),
        ("y,a,b|a,-inf,-inf|b,0,1", "--logits", "row 2: every logit is -inf"),
        ("y,p,w|1,0.5,-1", "--prob p --weight w", "row 2, column 'w': -1 is not a weight"),
        ("y,p,w|1,0.5,0", "--prob p --weight w", "no row with a weight above 0"),
        ("y,p_0|0,0.8|1,0.3|0.5,0.5", "--prob p_0", "--positive 1"),
        (
            "a,b,p_b,p_x|1,0,0.2,0.8",
            "--truth a,b --prob p_b,p_x",
            "'b' and 'p_b' have matching names",
        ),
        (
            "y,p_a,p_b|a,0.8,0.2|b,0.3,0.7",
            "--prob p_a --against f.csv --against-prob p_b",
            "'p_b' is named like a forecast of 'b'",
        ),
        ("y,p|1,0.5", "--prob y", "the same column"),
        (
            "id,p|1,0.5|2,0.5|1,0.5",
            "--solution s.csv --id id",
            "row 4, column 'id': the id '1' is also",
        ),
        (
            "id,p|1,0.5|,0.5",
            "--solution s.csv --id id",
            "f.csv, row 3, column 'id': the id is missing",
        ),
        (
            "id,p|1,0.5",
            "--solution s.csv --id id",
            "s.csv, row 3, column 'id': the id '2' is not in f.csv",
        ),
        ("id,p|1,0.5|2,0.5|3,0.5", "--solution s.csv --id id", "f.csv, row 4, column 'id'"),
        ("id,p|1,0.5", "--solution s.csv", "needs --id"),
        ("y,p|1,0.5", "--prob p --against s.csv", "s.csv, row 3: f.csv ends before"),
        ("y,p|0,0.5|1,0.5", "--prob p --against s.csv", "s.csv, row 2, column 'y': it has '1'"),
        ("id,y,p|2,1,0.5|1,0,0.5", "--prob p --against s.csv", "pair the rows with --id"),
    ],
)
def test_invalid_or_ambiguous_input_prints_one_error_line(
    run_expecting_error, text, options, message
):
    write_csv(text)
    write_csv("id,y,p|1,1,0.5|2,0,0.5", "s.csv")
    assert message in run_expecting_error("score", "f.csv", "--truth", "y", *options.split())


def test_a_thousand_classes(run_score):
    table = pd.DataFrame(np.full((3, 1000), 0.001)).add_prefix("c").assign(y=["c0", "c7", "c999"])
    table["c7"] = "0.1 %"
    table.to_csv("f.csv", index=False)
    assert run_score("f.csv --truth y")["cross_entropy"] == approx_mean_loss(0.001)


def test_too_many_labels_are_rejected(run_expecting_error):
    write_csv("y,a,b|" + "|".join(f"x{n},0.5,0.5" for n in range(MAX_CLASSES + 1)))
    assert "10,000 labels, the limit" in run_expecting_error("score", "f.csv", "--truth", "y")


def test_plot_shows_reliability_and_loss_by_class(run_score, table, figures):
    result = run_score("f.csv --truth y --plot")
    confidence, is_correct = table[CLASSES].max(axis=1), table[CLASSES].idxmax(axis=1) == table.y
    expected = is_correct.groupby((confidence * 10).astype(int)).mean()
    assert [entry["observed"] for entry in result["reliability"]] == approx(list(expected))
    reliability_axes, class_axes = figures["score.png"].axes
    forecasts, frequencies = reliability_axes.lines[1].get_data()
    assert list(forecasts) == approx(list(confidence.groupby((confidence * 10).astype(int)).mean()))
    assert list(frequencies) == approx(list(expected))
    class_losses = (
        pd.Series(compute_losses(table)).groupby(table.y).mean().sort_values(ascending=False)
    )
    assert [label.get_text() for label in class_axes.get_yticklabels()] == list(class_losses.index)
    assert [bar.get_width() for bar in class_axes.patches] == approx(list(class_losses))


def test_names_and_labels_are_not_parsed_as_sql_or_markup(run_command):
    labels = "[bold]$x^$", "'); DROP TABLE t; --\x1b[2J"
    pd.DataFrame({'y"; --': labels, labels[0]: 0.25, labels[1]: 0.75}).to_csv("f.csv", index=False)
    output = run_command("score", "f.csv", "--truth", 'y"; --', "--plot", "f.svg")
    assert f"{-np.log([0.25, 0.75]).mean():.6f}" in output
    assert "\x1b" not in output
    assert f"  {labels[0]}  " in output
    assert labels[0] in Path("f.svg").read_text("utf-8")
