"""Runs plans from XLA's threads through its foreign function interface, without the GIL.

An XLA executable stores its plan as an attribute, with a key instead of the kernel's address, so
that JAX can cache it on disk. The handler looks the key up in a registry that has one entry per
kernel and thread count, regardless of the number of shapes.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache

import numba
import numpy as np
from llvmlite import binding
from numpy.typing import NDArray

from crossent._backends.cache_key import compute_cache_key
from crossent._backends.cpu import abi
from crossent._backends.cpu.runtime.compile import compile_cached, compile_kernel
from crossent._backends.cpu.runtime.intrinsics import (
    allocate_stack_slots,
    as_int64_pointer,
    get_symbol_address,
    jit_internal,
)
from crossent._backends.cpu.runtime.plan import Plan
from crossent._backends.cpu.runtime.scheduler import (
    PLAN_HEADER_SLOTS,
    PLAN_KERNEL,
    get_block_worker_address,
    run_plan,
)
from crossent._backends.cpu.runtime.thread_count import get_default_thread_count
from crossent._backends.cpu.runtime.thread_pool import get_thread_pool
from crossent._backends.cpu.spec import KernelSpec

# Field offsets of the structures in xla/ffi/api/c_api.h, in 64-bit slots, for major version 0.
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS, _FRAME_ATTRIBUTES = 1, 5, 10, 20
_LIST_SIZE, _LIST_ITEMS = 2, 4
_BUFFER_DATA, _ARRAY_SIZE, _ARRAY_DATA = 3, 1, 2
_EXTENSION_TYPE, _EXTENSION_METADATA = 1, 3
_METADATA_VERSION, _METADATA_TRAITS, _METADATA_STATE_TYPE = 3, 4, 5
# The value of `_EXTENSION_TYPE` when XLA queries the handler's metadata instead of running it.
_METADATA_QUERY = 1

# The registry is a linked list of entries with these fields. Its head has only `_NEXT`.
_NEXT, _KEY, _KERNEL, _BLOCK_WORKER, _POOL, _THREAD_COUNT = range(6)
_REGISTRY_SYMBOL = "crossent_xla_kernels"
_registry_lock = threading.Lock()

_MAX_PACKED_ARGS = abi.MAX_OPERANDS + 2
# The class strides, at most 64 dimensions, and the segment dimension.
_MAX_PLAN_SLOTS = PLAN_HEADER_SLOTS + 66 * (abi.MAX_OPERANDS + 1)


def _leak_reference(obj: object) -> None:
    """Prevent deallocation, because XLA may still use `obj` while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))


@cache
def _get_registry_head() -> NDArray[np.int64]:
    head = np.zeros(1, np.int64)
    _leak_reference(head)
    binding.add_symbol(_REGISTRY_SYMBOL, head.ctypes.data)
    return head


@cache
def _register_kernel(spec: KernelSpec, thread_count: int) -> int:
    """Add a registry entry, and return its key, which is the same in every process."""
    key = int(compute_cache_key("cpu", (spec, thread_count))[:15], 16)
    kernel, pool = compile_kernel(spec).address, get_thread_pool(thread_count)
    fields = key, kernel, get_block_worker_address(), pool, thread_count
    with _registry_lock:
        head = _get_registry_head()
        entry = np.array([head[_NEXT], *fields], np.int64)
        _leak_reference(entry)
        head[_NEXT] = entry.ctypes.data
    return key


def serialize_plan(plan: Plan) -> tuple[int, NDArray[np.int64]]:
    """Return the kernel's key, and the attribute: the plan's descriptor and its segment count."""
    key = _register_kernel(plan.spec, get_default_thread_count() if plan.is_parallel else 1)
    attribute = np.append(plan.descriptor, plan.segment_count)
    attribute[PLAN_KERNEL] = key
    return key, attribute


@jit_internal
def _run_call_frame(frame_address: int) -> None:
    frame = as_int64_pointer(frame_address)
    attribute = as_int64_pointer(as_int64_pointer(frame[_FRAME_ATTRIBUTES])[0])
    serialized, plan_size = as_int64_pointer(attribute[_ARRAY_DATA]), attribute[_ARRAY_SIZE] - 1
    entry = as_int64_pointer(as_int64_pointer(get_symbol_address(_REGISTRY_SYMBOL))[_NEXT])
    while entry[_KEY] != serialized[PLAN_KERNEL]:
        entry = as_int64_pointer(entry[_NEXT])

    # The attribute belongs to the executable, so set the kernel's address in a copy.
    plan_address = allocate_stack_slots(_MAX_PLAN_SLOTS)
    plan = as_int64_pointer(plan_address)
    for index in range(plan_size):
        plan[index] = serialized[index]
    plan[PLAN_KERNEL] = entry[_KERNEL]

    args_address = allocate_stack_slots(_MAX_PACKED_ARGS)
    packed_args, buffer_count = as_int64_pointer(args_address), 0
    for buffer_list in (_FRAME_ARGUMENTS, _FRAME_RESULTS):
        buffers = as_int64_pointer(frame[buffer_list + _LIST_ITEMS])
        for index in range(frame[buffer_list + _LIST_SIZE]):
            packed_args[buffer_count] = as_int64_pointer(buffers[index])[_BUFFER_DATA]
            buffer_count += 1
    # The last buffer is not an operand. Replace it with a split plan's segment index and count.
    is_invalid = as_int64_pointer(packed_args[buffer_count - 1])
    packed_args[buffer_count - 1], packed_args[buffer_count] = 0, serialized[plan_size]
    thread_args = entry[_BLOCK_WORKER], entry[_POOL], entry[_THREAD_COUNT]
    is_invalid[0] = run_plan(plan_address, args_address, 1.0, *thread_args)[2]


@cache
def compile_handler(minor_version: int) -> Callable[[int], int]:
    """Return the FFI handler as a ctypes function. Its one attribute is from `serialize_plan`.

    Its arguments and results are the plan's operands, then a split plan's table of partial results.
    A final result of 8 bytes is nonzero if any input is invalid.
    """

    def handle_call(frame_address: int) -> int:
        extension_address = as_int64_pointer(frame_address)[_FRAME_EXTENSION]
        extension = as_int64_pointer(extension_address)
        if extension_address and extension[_EXTENSION_TYPE] & 0xFFFFFFFF == _METADATA_QUERY:
            metadata = as_int64_pointer(extension[_EXTENSION_METADATA])
            # Two int32 fields: major version 0, then the minor version.
            metadata[_METADATA_VERSION] = minor_version << 32
            metadata[_METADATA_TRAITS] = metadata[_METADATA_STATE_TYPE] = 0
        else:
            _run_call_frame(frame_address)
        return 0

    # The registry's symbol must be defined before the handler is linked.
    with _registry_lock:
        _get_registry_head()
    handler = compile_cached(
        numba.cfunc, numba.int64(numba.int64), handle_call, minor_version, _nrt=False
    )
    _leak_reference(handler)
    return handler.ctypes  # type: ignore[no-any-return]
