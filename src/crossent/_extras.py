"""Import errors that name the optional extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Replace a `ModuleNotFoundError` in the block with one that states the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not error.name:  # An installed package failed to load, and its message states the cause.
            raise
        package = error.name.partition(".")[0]
        raise ModuleNotFoundError(format_install_hint(package, extra), name=package) from None


def format_install_hint(package: str, extra: str) -> str:
    return f'{package} is missing. In a clone of crossent, run: pip install ".[{extra}]"'
