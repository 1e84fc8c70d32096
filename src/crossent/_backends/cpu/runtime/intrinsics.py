"""Primitives that Numba lacks: raw pointers, atomics, locks and indirect calls.

Compiled code calls each intrinsic without the `llvm` parameter. Addresses are int64 values.
"""

import platform
from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from crossent._backends.cpu import abi
from crossent._backends.cpu.codegen.ir import F64, I32, I64, POINTER

# What an intrinsic's typing function returns: its signature and its code generator.
type TypedIntrinsic = tuple[Signature, Callable[..., ir.Value]]
type Intrinsic = Callable[..., Any]


def jit_internal[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that only compiled code calls, and so needs no Python wrapper."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def literal_intrinsic(infer_types: Callable[..., TypedIntrinsic]) -> Intrinsic:
    """Define an intrinsic whose constant arguments have literal types, which carry their values."""
    return cast(Intrinsic, intrinsic(prefer_literal=True)(infer_types))


def _intrinsic_returning(return_type: types.Type) -> Callable[[Callable[..., ir.Value]], Intrinsic]:
    """Return a decorator that defines an intrinsic from `emit(llvm, *arguments)`."""

    def define_intrinsic(emit: Callable[..., ir.Value]) -> Intrinsic:
        def codegen(
            context: BaseContext, llvm: ir.IRBuilder, signature: Signature, star_args: ir.Value
        ) -> ir.Value:
            value = emit(llvm, *cgutils.unpack_tuple(llvm, star_args[0]))
            return context.get_dummy_value() if return_type == types.void else value

        def infer_types(typing_context: object, *argument_types: types.Type) -> TypedIntrinsic:
            nonliteral_types = [types.unliteral(argument) for argument in argument_types]
            return return_type(types.StarArgTuple.from_types(nonliteral_types)), codegen

        infer_types.__name__ = emit.__name__
        return cast(Intrinsic, intrinsic(infer_types))

    return define_intrinsic


def _get_slot_pointer(llvm: ir.IRBuilder, address: ir.Value, slot: ir.Value) -> ir.Value:
    return llvm.gep(llvm.inttoptr(address, I64.as_pointer()), [slot])


def _call_external(
    llvm: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return llvm.call(cgutils.get_or_insert_function(llvm.module, signature, name), arguments)


@_intrinsic_returning(types.CPointer(types.int64))
def as_int64_pointer(llvm: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return llvm.inttoptr(address, I64.as_pointer())


@_intrinsic_returning(types.CPointer(types.float64))
def as_float64_pointer(llvm: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return llvm.inttoptr(address, F64.as_pointer())


@literal_intrinsic
def allocate_stack_slots(typing_context: object, count: types.IntegerLiteral) -> TypedIntrinsic:
    """Return the address of `count` uninitialized int64 slots in the caller's stack frame."""

    def codegen(context: BaseContext, llvm: ir.IRBuilder, *_: object) -> ir.Value:
        with llvm.goto_entry_block():
            return llvm.ptrtoint(llvm.alloca(I64, count.literal_value), I64)

    return types.int64(count), codegen


@literal_intrinsic
def get_symbol_address(typing_context: object, name: types.StringLiteral) -> TypedIntrinsic:
    """Resolve a symbol at load time. An embedded address would be invalid in cached code."""

    def codegen(context: BaseContext, llvm: ir.IRBuilder, *_: object) -> ir.Value:
        symbol_type = ir.FunctionType(ir.VoidType(), [])
        symbol = cgutils.get_or_insert_function(llvm.module, symbol_type, name.literal_value)
        return llvm.ptrtoint(symbol, I64)

    return types.int64(name), codegen


@_intrinsic_returning(types.void)
def call_address(llvm: ir.IRBuilder, function: ir.Value, argument: ir.Value) -> None:
    """Call the `void function(int64)` at an address."""
    signature = ir.FunctionType(ir.VoidType(), [I64])
    llvm.call(llvm.inttoptr(function, signature.as_pointer()), [argument])


@_intrinsic_returning(types.void)
def call_gomp_parallel(
    llvm: ir.IRBuilder, gomp_parallel: ir.Value, function: ir.Value, argument: ir.Value
) -> None:
    """Call `function(argument)` on every thread of an OpenMP team."""
    signature = ir.FunctionType(ir.VoidType(), [I64, I64, I32, I32])
    # Requesting a smaller team than the default would terminate the runtime's idle threads.
    default_team_size, flags = I32(0), I32(0)
    arguments = [function, argument, default_team_size, flags]
    llvm.call(llvm.inttoptr(gomp_parallel, signature.as_pointer()), arguments)


@_intrinsic_returning(types.int64)
def atomic_load(llvm: ir.IRBuilder, address: ir.Value, slot: ir.Value) -> ir.Value:
    return llvm.load_atomic(_get_slot_pointer(llvm, address, slot), "seq_cst", 8)


@_intrinsic_returning(types.int64)
def atomic_exchange(
    llvm: ir.IRBuilder, address: ir.Value, slot: ir.Value, value: ir.Value
) -> ir.Value:
    """Store `value` in the slot, and return the previous value."""
    return llvm.atomic_rmw("xchg", _get_slot_pointer(llvm, address, slot), value, "seq_cst")


@_intrinsic_returning(types.int64)
def atomic_add(llvm: ir.IRBuilder, address: ir.Value, slot: ir.Value, value: ir.Value) -> ir.Value:
    """Add `value` to the slot, and return the previous value."""
    return llvm.atomic_rmw("add", _get_slot_pointer(llvm, address, slot), value, "seq_cst")


@_intrinsic_returning(types.void)
def spin_pause(llvm: ir.IRBuilder) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        _call_external(llvm, "llvm.x86.sse2.pause", ir.VoidType())


# CPython's raw allocator and locks are portable and do not need the GIL.
@_intrinsic_returning(types.int64)
def allocate_heap(llvm: ir.IRBuilder, byte_count: ir.Value) -> ir.Value:
    return llvm.ptrtoint(_call_external(llvm, "PyMem_RawMalloc", POINTER, byte_count), I64)


@_intrinsic_returning(types.void)
def free_heap(llvm: ir.IRBuilder, address: ir.Value) -> None:
    _call_external(llvm, "PyMem_RawFree", ir.VoidType(), llvm.inttoptr(address, POINTER))


@_intrinsic_returning(types.void)
def acquire_lock(llvm: ir.IRBuilder, lock: ir.Value, timeout_microseconds: ir.Value) -> None:
    """Block until the lock is acquired or the timeout expires. A negative timeout never does."""
    pointer = llvm.inttoptr(lock, POINTER)
    _call_external(llvm, "PyThread_acquire_lock_timed", I32, pointer, timeout_microseconds, I32(0))


@_intrinsic_returning(types.void)
def release_lock(llvm: ir.IRBuilder, lock: ir.Value) -> None:
    _call_external(llvm, "PyThread_release_lock", ir.VoidType(), llvm.inttoptr(lock, POINTER))


class PackedArgsType(types.Type):  # type: ignore[misc]
    """The Numba type of a tuple of ints, floats and NumPy arrays, unboxed to one slot per item.

    An array's slot holds its data address. Numba's own array types would recompile for each dtype,
    rank, layout and read-only flag, and unboxing them takes longer than a small kernel.
    """

    def __init__(self) -> None:
        super().__init__("crossent_packed_args")


register_model(PackedArgsType)(models.OpaqueModel)


@_intrinsic_returning(types.int64)
def get_packed_args_address(llvm: ir.IRBuilder, packed_args: ir.Value) -> ir.Value:
    return llvm.ptrtoint(packed_args, I64)


@unbox(PackedArgsType)  # type: ignore[untyped-decorator]
def _unbox_packed_args(numba_type: PackedArgsType, items: ir.Value, unboxer: Any) -> NativeValue:
    llvm, api = unboxer.builder, unboxer.pyapi
    slots = cgutils.alloca_once(llvm, I64, size=abi.MAX_OPERANDS)
    with cgutils.for_range(llvm, api.tuple_size(items)) as loop:
        item = _call_external(llvm, "PyTuple_GetItem", api.pyobj, items, loop.index)
        # The PyObject header ends with `ob_type`. The next field is a float's value or an array's
        # data pointer, so one load serves both.
        fields = llvm.bitcast(item, I64.as_pointer())
        header_slots = object.__basicsize__ // 8
        item_type = llvm.load(llvm.gep(fields, [I64(header_slots - 1)]))
        int_type = llvm.ptrtoint(api.get_c_object("PyLong_Type"), I64)
        slot = llvm.gep(slots, [loop.index])
        with llvm.if_else(llvm.icmp_signed("==", item_type, int_type)) as (if_int, otherwise):
            with if_int:
                llvm.store(api.long_as_longlong(item), slot)
            with otherwise:
                llvm.store(llvm.load(llvm.gep(fields, [I64(header_slots)])), slot)
    return NativeValue(llvm.bitcast(slots, cgutils.voidptr_t), is_error=api.c_api_error())
