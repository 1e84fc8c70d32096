"""One adapter for each array library. It converts arguments and joins a backend to its autodiff."""

import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from crossent._adapters import numpy as numpy_adapter
from crossent._call import Array, LossCall


class Adapter(Protocol):
    """The functions of each adapter module. PyTorch's also has `shard_call`."""

    def get_dtype_kind(self, dtype: Any) -> str:
        """Return "float", "int" or "bool", or "" for a dtype that the kernels cannot read."""

    def as_array(self, name: str, value: object, like: Array) -> Array:
        """Convert the argument `name` to the library's array type, on the device of `like`."""

    def as_floats(self, name: str, value: object, like: Array) -> Array:
        """Like `as_array`, but also convert integers and booleans to floats."""

    def to_numpy(self, array: Array) -> Array:
        """Convert an operand, to locate an invalid value for an error message."""

    def get_backend_name(self, call: LossCall) -> str:
        """Return what will compute the call, which determines when its weights are rescaled.

        - "cpu_kernels": CPU kernels that return their sums to Python.
        - "cpu_arrays": array operations that run eagerly on the CPU.
        - "triton": Triton kernels.
        - "xla": a function that JAX compiles.
        - "other": a traced graph, or array operations on another device.
        """

    def rescale_weights(self, call: LossCall, *, reads_target: bool) -> dict[str, Any]:
        """Run `_backends.rescaling.rescale_weights` with the library's array operations."""

    def evaluate(self, call: LossCall) -> Array:
        """Return the loss, which the library's autodiff can differentiate."""


def evaluate(
    build_call: Callable[..., LossCall], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Array:
    """Return the result of the call that `build_call` builds from a public function's arguments."""
    if arguments and type(arguments[0]) is not np.ndarray and "torch" in sys.modules:
        torch = sys.modules["torch"]
        if isinstance(arguments[0], torch.Tensor) and not torch.compiler.is_compiling():
            return _import_torch_plan_cache().evaluate(build_call, arguments, options)
    call = build_call(*arguments, **options)
    return call.adapter.evaluate(call)


@cache
def _import_torch_plan_cache() -> ModuleType:
    """An import statement in `evaluate` would run the import machinery on every call."""
    from crossent._adapters.torch import plan_cache

    return plan_cache


def select_adapter(*values: object) -> tuple[Adapter, Array]:
    """Return the adapter for the first tensor or JAX array and that value, or NumPy's and None."""
    for value in values:
        if type(value) is np.ndarray:
            continue
        # A framework that the program has not imported cannot have created the value.
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            import crossent._adapters.torch as torch_adapter

            return torch_adapter, value
        if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
            import crossent._adapters.jax as jax_adapter

            return jax_adapter, value
    return numpy_adapter, None
