"""Exact, fast cross-entropy and its family for NumPy, PyTorch and JAX."""

from crossent import info
from crossent._api.gradients import grad_and_hessian, value_and_grad
from crossent._api.linear import TokenStats, linear_cross_entropy, linear_token_stats
from crossent._api.losses import (
    sigmoid_cross_entropy,
    sigmoid_quadratic,
    sigmoid_sparsity_penalty,
    softmax_cross_entropy,
    softmax_entropy,
    softmax_kl,
)

__version__ = "0.1.0"

__all__ = [
    "TokenStats",
    "grad_and_hessian",
    "info",
    "linear_cross_entropy",
    "linear_token_stats",
    "sigmoid_cross_entropy",
    "sigmoid_quadratic",
    "sigmoid_sparsity_penalty",
    "softmax_cross_entropy",
    "softmax_entropy",
    "softmax_kl",
    "value_and_grad",
]

# Pickles and `help` then refer to these by their public names, not by a private module's.
for _name in __all__:
    if _name != "info":
        globals()[_name].__module__ = __name__
