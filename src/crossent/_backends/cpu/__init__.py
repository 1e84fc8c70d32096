"""SIMD kernels for arrays in host memory.

`runtime` selects a `KernelSpec` from a call's shapes and strides, has `codegen` generate the kernel
from the formula, and runs it on a thread pool. Both import `spec`, `abi` and `target`.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crossent._backends.cpu.runtime.launch import Program


@lru_cache(maxsize=2048)
def get_program(
    formula: str,
    shape: tuple[int, ...],
    axis: int | None,
    strides_in_items: bool,
    *operands: tuple[Any, ...],
) -> "Program":
    """Return the cached program for calls with these operand types and layouts.

    An array operand is (name, dtype, shape, strides), and an option is (name, float or int).
    Strides are in elements if `strides_in_items` is true, and in bytes otherwise.
    """
    # Importing Numba takes longer than all other imports, so defer it to the first kernel.
    from crossent._backends.cpu.runtime.launch import Program, build_layout

    layouts = [build_layout(strides_in_items, *operand) for operand in operands]
    return Program(formula, shape, axis, layouts)
