"""Keys for the compilers' disk caches, which track only the file of the compiled function."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from crossent import _formulas


def hash_sources(paths: Iterable[Path]) -> str:
    """Return a digest of the files' contents that does not depend on the order of `paths`."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


@cache
def _hash_kernel_sources(backend: str) -> str:
    """Hash the modules that all backends share, the `backend` package and the formulas."""
    backends_directory = Path(__file__).parent
    packages = backends_directory / backend, Path(_formulas.__file__).parent
    package_sources = (path for package in packages for path in package.rglob("*.py"))
    return hash_sources([*backends_directory.glob("*.py"), *package_sources])


def compute_cache_key(backend: str, variant: object) -> str:
    """Return a digest of `repr(variant)` and of every source file of the backend's kernels."""
    return hashlib.sha256(f"{_hash_kernel_sources(backend)} {variant!r}".encode()).hexdigest()[:24]
