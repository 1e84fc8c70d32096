"""The GPU kernels without a GPU: run by Triton's interpreter, and compiled for two cards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from crossent._backends.triton.launch import Launcher

TESTS = Path(__file__).parent.parent
HOPPER_SHARED_BYTES = 227 * 1024


def run_python(*arguments, **environment):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    ("pattern", "keyword"),
    [
        ("formulas/test_*.py", "triton"),
        ("api/test_*.py", "triton"),
        ("gpu/test_row_kernels.py", ""),
        ("gpu/test_*linear*.py", ""),
    ],
)
def test_suites_pass_under_the_interpreter(pattern, keyword):
    """Triton reads TRITON_INTERPRET when it is imported, so this takes a new process."""
    options = "-q", "-p", "no:cacheprovider", "-k", keyword, "-m", "not large"
    environment = {
        "TRITON_INTERPRET": "1",
        "CROSSENT_BACKENDS": "triton",
        "CROSSENT_EXAMPLES": "2",
    }
    assert " passed" in run_python(
        "-m", "pytest", *options, *sorted(TESTS.glob(pattern)), **environment
    )


def compile_kernels(capability, group, cache_directory):
    environment = {
        "TRITON_CACHE_DIR": str(cache_directory),
        "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]),
    }
    output = run_python(TESTS / "gpu/compile_for_gpu.py", capability, group, **environment)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize(("capability", "group"), [(80, "common"), (90, "common"), (90, "other")])
def test_row_kernels_move_16_bytes_at_a_time_and_spill_nothing(capability, group, tmp_path):
    kernels = compile_kernels(capability, group, tmp_path)
    assert [kernel for kernel in kernels if kernel["spilled_bytes"]] == []
    writers = [
        k for k in kernels if any(name.startswith("gradient_of") for name in k["parameters"])
    ]
    assert {kernel["case"] for kernel in writers} == {kernel["case"] for kernel in kernels}
    assert [k for k in writers if not (k["wide_loads"] and k["wide_stores"])] == []


def test_linear_kernels_use_tensor_cores_and_spill_nothing(tmp_path):
    kernels = compile_kernels(90, "linear", tmp_path)
    assert [
        k for k in kernels if k["spilled_bytes"] or k["shared_bytes"] > HOPPER_SHARED_BYTES
    ] == []
    matmuls = {kernel["kernel"] for kernel in kernels if kernel["uses_wgmma"]}
    assert matmuls == {
        "index_rows",
        "compute_exponentials",
        "multiply_by_weight",
        "multiply_by_hidden",
    }
    assert [kernel for kernel in kernels if kernel["serializes_wgmma"]] == []


@pytest.mark.parametrize("compiler", [None, "/missing/cc"])
def test_missing_c_compiler_is_named(monkeypatch, tmp_path, compiler):
    from triton.runtime.build import compile_module_from_src

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    # What Triton's driver does before the first launch.
    kernel = {
        (1, 1, 1): lambda *arguments, **options: compile_module_from_src("int x;", "launcher")
    }
    with pytest.raises(RuntimeError, match=f"but {compiler or 'gcc or clang'} was not found"):
        Launcher(kernel, 1, ["a", "b"])({"a": 0, "b": 0})
