"""Docstrings, signatures and static types of the public functions."""

import inspect
import pickle
import pkgutil
import pydoc
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import crossent as ce
import crossent.scipy
import crossent.sklearn
import crossent.torch

ROOT = Path(__file__).parents[2]
PUBLIC_FUNCTIONS = {
    f"{module.__name__}.{name}": function
    for module in (ce, ce.info, crossent.scipy, crossent.sklearn, crossent.torch)
    for name in module.__all__
    if inspect.isfunction(function := getattr(module, name))
}
EXPECTED_TYPES = {
    "ce.softmax_cross_entropy(tensor, tensor, axis=0)": "Tensor$",
    "ce.linear_cross_entropy(tensor, tensor, [0])": "Tensor$",
    "ce.softmax_kl(jax_array, target_logits=jax_array)": r"jax\S*\.Array$",
    "ce.info.entropy(array)": r"numpy\.ndarray\[.*floating",
    "ce.softmax_entropy(logits=[[0.0]])": "Any$",
    "ce.linear_token_stats(array, array, [0])": "TokenStats",
    "ce.__version__": "str$",
}


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_has_every_section_and_parameter(name):
    function = PUBLIC_FUNCTIONS[name]
    docstring = inspect.getdoc(function)
    assert re.findall(r"^(\w+):$", docstring, re.M) == ["Args", "Returns", "Raises", "Examples"]
    documented = re.findall(r"^    (\w+): ", docstring.partition("Returns:")[0], re.M)
    assert documented == list(inspect.signature(function).parameters)
    assert ">>> " in docstring


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_introspection_does_not_show_the_internal_call_type(name):
    function = PUBLIC_FUNCTIONS[name]
    return_annotation = inspect.signature(function).return_annotation
    assert return_annotation == typing.get_type_hints(function)["return"]
    assert not re.search(r"Call\b", repr(return_annotation))
    assert not re.search(r"Call\b", pydoc.plain(pydoc.render_doc(function)))


@pytest.mark.parametrize("name", sorted(set(ce.__all__) - {"info"}))
def test_pickles_refer_to_the_public_name(name):
    data = pickle.dumps(getattr(ce, name), protocol=0)
    assert data.startswith(f"ccrossent\n{name}\n".encode())
    assert pickle.loads(data) is getattr(ce, name)


def test_only_documented_top_level_modules_are_public():
    names = {module.name for module in pkgutil.iter_modules(ce.__path__)}
    expected = {"cli", "info", "networks", "scipy", "sklearn", "torch", "transformers"}
    assert {name for name in names if not name.startswith("_")} == expected


def test_mypy_infers_the_result_framework_and_checks_options(tmp_path):
    lines = [
        "import jax, torch, crossent as ce, numpy as np",
        "type Floats = np.ndarray[tuple[int], np.dtype[np.float32]]",
        "def check(tensor: torch.Tensor, jax_array: jax.Array, array: Floats) -> None:",
        *(f"    reveal_type({expression})" for expression in EXPECTED_TYPES),
        "    ce.softmax_entropy(tensor, temperature='1')",
    ]
    script = tmp_path / "usage.py"
    script.write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "src", script]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600).stdout
    actual_types = re.findall(r'Revealed type is "(.*)"', output)
    assert len(actual_types) == len(EXPECTED_TYPES), output
    for actual, pattern in zip(actual_types, EXPECTED_TYPES.values(), strict=True):
        assert re.search(pattern, actual), output
    assert re.findall(r"usage\.py:(\d+): error", output) == [str(len(lines))], output


def test_package_metadata_reads_the_version_attribute():
    assert re.fullmatch(r"\d+\.\d+\.\d+\S*", ce.__version__)
    assert 'version = { attr = "crossent.__version__" }' in (ROOT / "pyproject.toml").read_text()
