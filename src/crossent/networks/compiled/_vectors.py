"""The SIMD vector width, and a decorator that turns vector code generators into intrinsics."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from crossent._backends.cache_key import hash_sources
from crossent._backends.cpu.codegen.ir import POINTER, VectorBuilder, VectorValue, get_bit_width
from crossent._backends.cpu.codegen.memory import Pointer, get_dtype_name

_HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
VECTOR_BYTES = 64 if _HAS_AVX512 else 32
# The GEMM keeps two accumulator vectors per row in registers: 20 of 32 with AVX-512 or NEON (two
# registers per vector), and 10 of 16 with AVX2.
TILE_ROWS = 10 if _HAS_AVX512 else 5

# Part of every cache key, because Numba tracks only the file of the function that it compiles.
SOURCE_DIGEST = hash_sources(Path(__file__).parent.rglob("*.py"))


def vector_intrinsic(emit: Callable[..., None]) -> Any:
    """Make `emit(builder, *scalars)` callable from compiled code as `emit(dtype_tag, *scalars)`.

    `dtype_tag` is any scalar of the compute dtype.
    """

    def infer_types(typing_context: Any, *argument_types: Any) -> Any:
        def generate(context: Any, llvm: ir.IRBuilder, signature: Any, packed: Any) -> Any:
            dtype_tag, *scalars = cgutils.unpack_tuple(llvm, packed[0])
            builder = VectorBuilder(
                llvm, 8 * VECTOR_BYTES // get_bit_width(dtype_tag.type), dtype_tag.type
            )
            emit(builder, *(VectorValue(builder, scalar) for scalar in scalars))
            return context.get_dummy_value()

        nonliteral_types = [numba.types.unliteral(argument) for argument in argument_types]
        return numba.void(numba.types.StarArgTuple.from_types(nonliteral_types)), generate

    infer_types.__name__ = emit.__name__
    return intrinsic(infer_types)


def to_pointer(address: VectorValue, storage_dtype: str | None = None) -> Pointer:
    """Convert `address` to a pointer to `storage_dtype`, which defaults to the compute dtype."""
    builder = address.builder
    start = builder.llvm.inttoptr(address.value, POINTER)
    return Pointer(builder, start, storage_dtype or get_dtype_name(builder.compute_dtype))
