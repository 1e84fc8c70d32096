"""The cache key must change with every source file that a kernel is built from."""

import importlib.util
import shutil
from pathlib import Path

import grimp
import pytest

import crossent
from crossent._backends import cache_key, cpu

PACKAGE_DIRECTORY = Path(crossent.__file__).parent


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """A copy of the package, which `cache_key` hashes instead of the original."""
    directory = tmp_path / "crossent"
    shutil.copytree(PACKAGE_DIRECTORY, directory, ignore=shutil.ignore_patterns("__pycache__"))
    for module in (cache_key, cache_key._formulas):
        monkeypatch.setattr(module, "__file__", str(directory / get_source_path(module.__name__)))
    yield directory
    cache_key._hash_kernel_sources.cache_clear()


def get_source_path(module_name):
    return Path(importlib.util.find_spec(module_name).origin).relative_to(PACKAGE_DIRECTORY)


def compute_fresh_key():
    cache_key._hash_kernel_sources.cache_clear()
    return cache_key.compute_cache_key("cpu", None)


def edit_changes_key(path):
    previous_key = compute_fresh_key()
    with path.open("a") as file:
        file.write("# Edited.\n")
    return compute_fresh_key() != previous_key


def test_editing_the_cpu_backend_or_any_module_it_imports_changes_the_key(package_copy):
    graph = grimp.build_graph("crossent", cache_dir=None)
    modules = graph.find_descendants(cpu.__name__)
    modules |= graph.find_upstream_modules(cpu.__name__, as_package=True)
    paths = sorted(map(get_source_path, modules))
    assert {"codegen", "runtime"} <= {path.parent.name for path in paths}
    assert [path for path in paths if not edit_changes_key(package_copy / path)] == []


def test_key_ignores_the_install_location_and_unrelated_modules(package_copy, monkeypatch):
    assert not edit_changes_key(package_copy / "info.py")
    key_of_copy = compute_fresh_key()
    monkeypatch.undo()
    assert compute_fresh_key() == key_of_copy
