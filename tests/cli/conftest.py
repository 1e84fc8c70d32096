import json

import pytest
from idx_files import write_digits
from matplotlib.image import imread

from crossent.cli import _plots, main


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.fixture
def run_command(capsys):
    """Run a command that must succeed, and return its output, parsed if it is JSON."""

    def run_command(*arguments):
        assert main(arguments) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run_command


@pytest.fixture
def run_expecting_error(capsys):
    """Run a command that must fail with empty standard output, and return its error line."""

    def run_expecting_error(*arguments):
        try:
            status = main(arguments)
        except SystemExit as system_exit:
            status = system_exit.code
        output, errors = capsys.readouterr()
        assert status != 0
        assert not output
        (line,) = errors.splitlines()
        return line

    return run_expecting_error


@pytest.fixture
def figures(monkeypatch):
    """Record each figure that a command saves, keyed by file name."""
    figures, save_figure = {}, _plots.save_figure

    def record_figure(figure, path):
        save_figure(figure, path)
        assert imread(path).std() > 0.05
        figures[str(path)] = figure

    monkeypatch.setattr(_plots, "save_figure", record_figure)
    return figures


@pytest.fixture
def idx_directory(tmp_path):
    return write_digits(tmp_path / "images")
