"""Compilation, the disk cache and Numba's settings."""

PRINT_LOSS = "print(ce.sigmoid_quadratic([0.0], [1]))"
EXPECTED = ["0.125"]


def test_second_process_reuses_cache_files(run_script, tmp_path):
    def run_and_get_modification_times():
        assert run_script(PRINT_LOSS, NUMBA_CACHE_DIR=str(tmp_path)) == EXPECTED
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    modification_times = run_and_get_modification_times()
    assert modification_times
    assert run_and_get_modification_times() == modification_times


def test_corrupted_cache_files_are_recompiled(run_script, tmp_path):
    assert run_script(PRINT_LOSS, NUMBA_CACHE_DIR=str(tmp_path)) == EXPECTED
    paths = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert len(paths) >= 3
    corrupted = {}
    for index, path in enumerate(paths):
        content = path.read_bytes()
        zeroed = content[:500] + bytes(1024) + content[1524:]
        corrupted[path] = [zeroed, content[: len(content) // 2], b""][index % 3]
        path.write_bytes(corrupted[path])
    assert run_script(PRINT_LOSS, NUMBA_CACHE_DIR=str(tmp_path)) == EXPECTED
    assert all(path.read_bytes() != content for path, content in corrupted.items())


def test_compiles_without_a_writable_cache_directory(run_script, tmp_path):
    # Permissions do not apply to root, but no user can create a directory inside a file.
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert run_script(PRINT_LOSS, **environment) == EXPECTED


def test_disabled_jit_error_names_the_environment_variable(run_script):
    error = run_script(PRINT_LOSS, expect_error=True, NUMBA_DISABLE_JIT="1")
    assert error.startswith("RuntimeError")
    assert "Unset NUMBA_DISABLE_JIT" in error


def test_numpy_call_imports_numba_lazily_and_no_framework(run_script):
    script = """
        import sys
        def print_loaded():
            print("loaded:", *{"numba", "torch", "jax", "sklearn", "pandas"} & set(sys.modules))
        print_loaded()
        ce.softmax_cross_entropy(np.zeros((2000, 500), np.float32), np.zeros(2000, np.int64))
        print_loaded()
    """
    assert run_script(script) == ["loaded:", "loaded:", "numba"]
