import io
import subprocess
import sys
from pathlib import Path

import pytest

from crossent.cli import _COMMANDS, main
from crossent.networks import NetworkClassifier


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_output_supports_a_legacy_encoding(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    assert main(["derive", "exp"]) == 0
    assert b"L = a - y*log(a)" in stream.buffer.getvalue()


def test_only_an_explicit_plot_path_is_replaced(run_command, figures):
    Path("neuron.png").write_text("existing")
    assert run_command("neuron", "--json", "--steps", "1")["picture"] == "neuron-2.png"
    assert Path("neuron.png").read_text() == "existing"
    run_command("neuron", "--steps", "1", "--plot", "neuron.png")
    assert list(figures) == ["neuron-2.png", "neuron.png"]


def test_directory_name_is_not_parsed_as_markup(run_command, idx_directory):
    name = r"[bold]$x^$ :smile:"
    idx_directory.rename(name)
    assert name in run_command("train", name, "--epochs", "1", "--plot", "curves.svg")
    assert name in Path("curves.svg").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("unknown", "invalid choice"),
        ("derive exp(z)", "invalid choice"),
        ("train --epochs 0", "an integer from 1"),
        ("train --seed -1", "an integer from 0"),
        ("train --learning-rate nan", "above 0"),
        ("train --learning-rate 1 2 3", "one for each"),
        ("train missing", "does not exist"),
        ("train --plot missing/x.png", "no directory missing"),
        ("train --plot notes.txt", "ends in .png"),
        ("neuron --target 2", "from 0 to 1"),
        ("neuron --inputs 1 2 --start 1 2", "needs 3 numbers"),
        ("autoencode --rho 1", "between 0 and 1"),
    ],
)
def test_invalid_arguments_print_one_error_line(run_expecting_error, command, message):
    assert message in run_expecting_error(*command.split())
    assert not list(Path().iterdir())


def test_divergence_prints_one_error_line(run_expecting_error):
    assert "too high" in run_expecting_error(
        "train", "--loss", "softmax", "--learning-rate", "1e30"
    )


def test_keyboard_interrupt_prints_one_error_line(run_expecting_error, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(NetworkClassifier, "score", raise_interrupt)
    assert run_expecting_error("train") == "crossent train: interrupted"


@pytest.mark.parametrize("name", _COMMANDS)
def test_help_imports_no_slow_packages(name):
    result = run_python(
        "import atexit, sys; from crossent.cli import main\n"
        "slow = {'numba', 'sklearn', 'scipy', 'matplotlib', 'rich', 'sympy'}\n"
        "atexit.register(lambda: print(slow & set(sys.modules)))\n"
        f"main([{name!r}, '--help'])"
    )
    assert "--json" in result.stdout
    assert result.stdout.endswith("set()\n")


def test_scoring_probabilities_loads_no_kernel_or_estimator():
    Path("f.csv").write_text("y,p\n1,0.5\n")
    result = run_python(
        "import sys; from crossent.cli import _plots, main\n"
        "main('score f.csv --truth y --prob p'.split())\n"
        "print({'numba', 'sklearn'} & set(sys.modules))"
    )
    assert "0.693147" in result.stdout
    assert result.stdout.endswith("set()\n")


def test_missing_extra_prints_the_install_command():
    result = run_python(
        "import sys; sys.modules['sympy'] = None\n"
        "from crossent.cli import main; sys.exit(main(['derive']))"
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.endswith('pip install ".[cli]"')
