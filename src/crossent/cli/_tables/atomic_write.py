"""Write a file atomically."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_not_exists(path: Path) -> None:
    if os.path.lexists(path):
        raise ValueError(f"{path} exists. Choose another name, or replace it with --force.")


@contextmanager
def write_atomically(path: Path, *, replace: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file, which is renamed to `path` after it is written and synced."""
    target = Path(os.path.realpath(path))
    temporary_path = target.with_name(f".crossent-{secrets.token_hex(8)}.part")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        # Check again, since another process may have created `path` in the meantime.
        if not replace:
            check_not_exists(path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
