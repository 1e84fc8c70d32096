"""Compiles kernels and runtime functions with Numba, or loads them from the disk cache."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numba
from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.sigutils import normalize_signature
from numba.core.typing import Signature

from crossent._backends.cache_key import compute_cache_key
from crossent._backends.cpu.codegen.kernel import emit_kernel
from crossent._backends.cpu.runtime.disk_cache import VerifiedCache
from crossent._backends.cpu.runtime.intrinsics import TypedIntrinsic, literal_intrinsic
from crossent._backends.cpu.spec import KernelSpec

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit the held lock and deadlock.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )

# A spec cannot be a compile-time constant in Numba, so a kernel refers to it by a string key.
_specs_by_key: dict[str, KernelSpec] = {}


def compile_cached(
    decorator: Callable[..., Dispatcher | CFunc],
    signature: Signature | tuple[types.Type, ...],
    function: Callable[..., object],
    variant: object = None,
    **options: object,
) -> Dispatcher | CFunc:
    """Compile `function` eagerly. `decorator` is `numba.njit` or `numba.cfunc`.

    Each `variant` has its own cache file, so its repr must identify all that `function` captures.
    """
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "crossent's CPU kernels have no interpreted form and need Numba's JIT compiler. "
            "Unset NUMBA_DISABLE_JIT."
        )
    # Numba derives the name of the cache file from `__qualname__`.
    function.__qualname__ = f"{function.__name__}_{compute_cache_key('cpu', variant)}"
    options["error_model"] = "numpy"
    # Given a signature, the decorators would compile before the cache could be replaced.
    if decorator is numba.cfunc:
        compiled = CFunc(function, normalize_signature(signature), {}, options)
    else:
        compiled = decorator(**options)(function)
    with suppress(RuntimeError):  # No cache directory is writable.
        compiled._cache = VerifiedCache(function)
    if decorator is numba.cfunc:
        compiled.compile()
    else:
        compiled.compile(signature)
        compiled.disable_compile()
    return compiled


@literal_intrinsic
def _run_kernel_body(
    typing_context: object, key: types.StringLiteral, args_address: types.Type
) -> TypedIntrinsic:
    def codegen(
        context: BaseContext, llvm: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]
    ) -> ir.Value:
        emit_kernel(llvm, _specs_by_key[key.literal_value], arguments[1])
        return context.get_dummy_value()

    return numba.void(key, args_address), codegen


@cache
def compile_kernel(spec: KernelSpec) -> CFunc:
    """Return the kernel for `spec`, a C function with the calling convention of `abi`."""
    key = compute_cache_key("cpu", spec)
    _specs_by_key[key] = spec

    def kernel(args_address: int) -> None:
        _run_kernel_body(key, args_address)

    return compile_cached(numba.cfunc, numba.void(numba.int64), kernel, spec, _nrt=False)
