"""Launching a Triton kernel repeatedly, without Triton's dispatch."""

import os
import shutil
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_binaries: dict[tuple[Any, ...], Any] = {}


def _check_c_compiler() -> None:
    """Triton builds its launchers with the compiler that CC names, or else with gcc or clang."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        raise RuntimeError(
            f"crossent's CUDA kernels use Triton, which needs a C compiler, but "
            f"{' or '.join(names)} was not found. Install gcc, or set CC to a compiler's path."
        ) from None


def _compile_and_launch(
    kernel: Any, grid: tuple[int, int, int], arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Return the binary, or None under Triton's interpreter."""
    try:
        # The kernels rely on each product being rounded, and use fma where it need not be.
        return kernel[grid](*arguments, **options, enable_fp_fusion=False)
    except (RuntimeError, FileNotFoundError):
        _check_c_compiler()
        raise


class Launcher:
    """One launch of a cached plan. Every call must have the first one's types and alignment."""

    def __init__(
        self, kernel: Any, program_count: int, argument_names: Sequence[str], **options: Any
    ) -> None:
        self.kernel, self.grid, self.options = kernel, (program_count, 1, 1), options
        self.get_arguments = itemgetter(*argument_names)
        self.launch_binary: Callable[..., None] | None = None

    def __call__(self, arguments: dict[str, Any]) -> None:
        values = self.get_arguments(arguments)
        if self.launch_binary is not None:
            self.launch_binary(*values)
        elif (
            binary := _compile_and_launch(self.kernel, self.grid, values, self.options)
        ) is not None:
            self.launch_binary = binary[self.grid]


def _get_specialization(argument: Any) -> Any:
    """What Triton may compile a kernel for, given this argument."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, int):
        return argument % 16 == 0, argument == 1
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    return type(argument)


def launch_kernel(
    kernel: Any, device: torch.device, program_count: int, *arguments: Any, **options: Any
) -> None:
    """Launch on the current device, `device`. `options` has the remaining parameters by name.

    Integer parameters must have type annotations, and constexpr ones must be in `options`.
    """
    constants = [
        x if isinstance(x, int | str) else _get_specialization(x) for x in options.values()
    ]
    key = (id(kernel), device, *map(_get_specialization, arguments), *constants)
    grid = program_count, 1, 1
    if (binary := _binaries.get(key)) is None:
        _binaries[key] = _compile_and_launch(kernel, grid, arguments, options)
    else:
        binary[grid](*arguments, *[options[name] for name in kernel.arg_names[len(arguments) :]])
