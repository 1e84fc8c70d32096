"""Small networks that train on the library's loss kernels, with scikit-learn's interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from crossent._extras import require_extra

if TYPE_CHECKING:
    from crossent.networks.autoencoder import SparseAutoencoder
    from crossent.networks.classifier import NetworkClassifier
    from crossent.networks.model import DivergenceError

__all__ = ["DivergenceError", "NetworkClassifier", "SparseAutoencoder"]

_LAZY_IMPORTS = {
    "DivergenceError": "model",
    "NetworkClassifier": "classifier",
    "SparseAutoencoder": "autoencoder",
}


def __getattr__(name: str) -> object:
    """Import the estimators lazily, so that commands that do not use scikit-learn start faster."""
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with require_extra("cli"):
        return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
