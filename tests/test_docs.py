"""Run the examples in the README, docs/ and examples/."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from idx_files import write_digits

from crossent.cli import main

ROOT = Path(__file__).parent.parent
CODE_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.S | re.M)
EXAMPLES = {
    page: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := CODE_BLOCK.findall(page.read_text("utf-8")))
}
# Small generated datasets replace the directories that a reader would download.
DATASET_DIRECTORIES = {"mnist/", "fashion-mnist/"}
SOURCE_DIRECTORIES = "tests/", "benchmarks/", "scripts/", "examples/"


def check_shell_command(tokens, capsys):
    """Run a `crossent` command, or check the make targets and paths of any other.

    The others install, test or benchmark the project, which takes minutes.
    """
    program, *arguments = (token for token in tokens if not re.match(r"[A-Z_]+=", token))
    if program == "crossent":
        for directory in DATASET_DIRECTORIES.intersection(arguments):
            write_digits(Path(directory))
        capsys.readouterr()
        assert main(arguments) == 0, capsys.readouterr().err
        assert capsys.readouterr().out
    elif program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.M)
        assert set(arguments) <= set(targets)
    else:
        for token in tokens:
            if token.startswith(SOURCE_DIRECTORIES):
                assert any(ROOT.glob(token.partition("::")[0])), token


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_page_examples_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, block in EXAMPLES[page]:
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            if tokens := shlex.split(line, comments=True):
                check_shell_command(tokens, capsys)


def test_lightgbm_matches_its_built_in_objectives():
    example = runpy.run_path(ROOT / "examples" / "lightgbm_objective.py")
    assert max(example["compare_objectives"]().values()) < 1e-6
