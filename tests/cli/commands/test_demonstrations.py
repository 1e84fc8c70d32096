"""`train` on images, `neuron`, `autoencode` and `derive`."""

import numpy as np
import pytest
from scipy.special import expit

from crossent.cli import main
from crossent.networks._idx import read_idx_directory


def test_train_without_arguments_compares_both_costs(run_command, capsys, figures):
    assert main(["train"]) == 0
    output, progress = capsys.readouterr()
    assert progress.count("30/30") == 2

    result = run_command("train", "--json")
    quadratic, cross_entropy = result["runs"]
    assert (result["training_examples"], result["test_examples"]) == (1437, 360)
    assert cross_entropy["test_accuracy"] > max(0.95, quadratic["test_accuracy"])
    assert (
        cross_entropy["history"][0]["test_accuracy"]
        > quadratic["history"][0]["test_accuracy"] + 0.2
    )
    for summary in quadratic, cross_entropy:
        (line,) = (line for line in output.splitlines() if line.strip().startswith(summary["name"]))
        assert f"{summary['test_accuracy']:.2%}" in line
    for axes, key in zip(
        figures["learning-curves.png"].axes, ["test_accuracy", "loss"], strict=True
    ):
        for curve, summary in zip(axes.lines, result["runs"], strict=True):
            assert curve.get_label().startswith(summary["name"])
            expected = [[record["epoch"], record[key]] for record in summary["history"]]
            assert curve.get_xydata().tolist() == expected


def test_train_starts_every_cost_from_the_same_weights(run_command):
    losses = "quadratic", "sigmoid", "softmax"
    result = run_command(
        "train", "--json", "--epochs", "1", "--learning-rate", "1e-30", "--loss", *losses
    )
    assert [summary["loss"] for summary in result["runs"]] == list(losses)
    assert len({summary["test_accuracy"] for summary in result["runs"]}) == 1


def test_train_forwards_its_options(run_command):
    options = "--hidden 12 7 --activation relu --solver adam --init scaled --epochs 2 --examples 90"
    result = run_command("train", "--json", *options.split(), "--learning-rate", "0.01", "0.02")
    assert (result["layers"], result["training_examples"]) == ([64, 12, 7, 10], 90)
    assert [(x["learning_rate"], len(x["history"])) for x in result["runs"]] == [
        (0.01, 2),
        (0.02, 2),
    ]


def test_neuron_prints_and_plots_the_outputs(run_command, figures):
    output = run_command("neuron")
    expected = ["0.093956", "0.011638", "0.202848", "0.012009"]
    assert all(value in output for value in expected)
    *output_axes, gradient_axes = figures["neuron.png"].axes
    curves = [curve.get_ydata() for axes in output_axes for curve in axes.lines[:2]]
    assert [f"{curve[300]:.6f}" for curve in curves] == expected
    (z, quadratic), (_, cross_entropy) = (curve.get_data() for curve in gradient_axes.lines[-2:])
    np.testing.assert_allclose(quadratic, expit(z) ** 2 * expit(-z), rtol=1e-12)
    np.testing.assert_allclose(cross_entropy, expit(z), rtol=1e-12)


def test_neuron_initial_logits_do_not_depend_on_the_inputs(run_command):
    options = "--inputs 0.5 -2 3 --target 1 --start 0 0 0 0 --steps 20"
    runs = run_command("neuron", "--json", *options.split())["runs"]
    first_outputs = [summary["first_output"] for summary in runs[::2]]
    np.testing.assert_allclose(first_outputs, 1 / (1 + np.exp([1.5, 4, 0])))
    assert all(summary["final_output"] > summary["first_output"] for summary in runs)


def test_autoencode_plots_non_square_images(run_command, idx_directory, figures):
    result = run_command(
        "autoencode", str(idx_directory), "--json", "--units", "30", "--iterations", "40"
    )
    assert len(result["unit_means"]) == 30
    assert result["mean_activation"] == pytest.approx(0.1, abs=0.05)
    assert result["test_rms_error"] < 0.3
    axes = {axes.get_label(): axes for axes in figures[result["picture"]].axes}
    assert axes["A"].lines[0].get_ydata().tolist() == sorted(result["unit_means"])
    # Each 8×7 image is followed by a one-pixel separator in both directions.
    filters = axes["F"].images[0].get_array().reshape(5, 9, 6, 8)[:, :8, :, :7]
    np.testing.assert_array_equal(np.abs(filters).max(axis=(1, 3)), np.ones((5, 6)))
    tiles = axes["R"].images[0].get_array().reshape(2, 9, 8, 8)[:, :8, :, :7]
    originals, reconstructions = tiles.transpose(0, 2, 1, 3).reshape(2, 8, 56)
    np.testing.assert_array_equal(originals, read_idx_directory(idx_directory)[1].pixels[:8])
    rms_error = np.sqrt(((reconstructions - originals) ** 2).mean())
    assert rms_error == pytest.approx(result["test_rms_error"], rel=0.25)


def test_derive_prints_text_latex_and_json(run_command):
    assert "L = -y*log(a) + (y - 1)*log(1 - a)" in run_command("derive")
    latex = run_command("derive", "exp", "--latex")
    assert latex.startswith(r"\begin{align*}")
    assert r"\frac{\partial L}{\partial a} &= 1 - \frac{y}{a}" in latex
    assert run_command("derive", "identity", "--json")["loss"] == "a**2/2 - a*y"
