"""A pool of worker threads that run in compiled code, so that submitting a job needs no GIL.

Numba's threading layers are unsuitable: OpenMP hangs in a forked child and changes PyTorch's thread
count, and the workqueue layer aborts when two threads call it.

The pool runs one job at a time, and a job is one function that several threads call:

1. The submitter publishes the function, sets `_FREE_WORKER_SLOTS` and wakes sleeping workers.
2. A worker joins by decrementing `_FREE_WORKER_SLOTS`, calls the function, and increments
   `_FINISHED_WORKERS`. An idle worker spins briefly and then sleeps on its own lock.
3. The submitter calls the function too. It then resets `_FREE_WORKER_SLOTS` to 0 and waits only for
   the workers that have joined, so a worker that is slow to wake cannot delay it.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import numba
from numba.core.dispatcher import Dispatcher

from crossent._backends.cpu.runtime.compile import compile_cached
from crossent._backends.cpu.runtime.intrinsics import (
    acquire_lock,
    as_int64_pointer,
    atomic_add,
    atomic_exchange,
    atomic_load,
    call_address,
    call_gomp_parallel,
    jit_internal,
    release_lock,
    spin_pause,
)
from crossent._backends.cpu.runtime.thread_count import MAX_THREADS

# About 0.1 ms, which covers the time between a forward and a backward pass, or between two stages.
_MAX_SPINS = 4000
_BACKOFF_MICROSECONDS = 50
_NO_TIMEOUT = -1

# The fields of a pool's shared state. `_BACKOFF_LOCK` is never released: a timed acquire of it is
# a portable sleep.
_GOMP_PARALLEL, _IS_BUSY, _FUNCTION, _ARGUMENT = range(4)
_FREE_WORKER_SLOTS, _FINISHED_WORKERS, _BACKOFF_LOCK, _WORKER_RECORDS = range(4, 8)
# One record per worker follows. `_WAKE_LOCK` is a binary semaphore that starts locked: the worker
# sleeps by acquiring it, and the submitter wakes the worker by releasing it.
_RECORD_FIELD_COUNT = 2
_IS_SLEEPING, _WAKE_LOCK = range(_RECORD_FIELD_COUNT)


@jit_internal
def run_parallel(pool: int, function: int, argument: int, thread_count: int) -> None:
    """Call `function(argument)` on this thread and on up to `thread_count` − 1 workers.

    The function must complete the job however many threads call it. If the pool is busy, only this
    thread does, and with OpenMP every thread of the team does. All calls end before this returns.
    """
    state = as_int64_pointer(pool)
    if thread_count > 1 and state[_GOMP_PARALLEL]:
        call_gomp_parallel(state[_GOMP_PARALLEL], function, argument)
        return
    if thread_count == 1 or atomic_exchange(pool, _IS_BUSY, 1):
        call_address(function, argument)
        return
    worker_count = thread_count - 1
    state[_FUNCTION], state[_ARGUMENT], state[_FINISHED_WORKERS] = function, argument, 0
    atomic_exchange(pool, _FREE_WORKER_SLOTS, worker_count)
    for worker_index in range(worker_count):
        record = _WORKER_RECORDS + _RECORD_FIELD_COUNT * worker_index
        if atomic_exchange(pool, record + _IS_SLEEPING, 0):
            release_lock(state[record + _WAKE_LOCK])
    call_address(function, argument)

    # The counter is negative if several workers raced for the last slot.
    joined_count = worker_count - max(atomic_exchange(pool, _FREE_WORKER_SLOTS, 0), 0)
    spin_count = 0
    while atomic_load(pool, _FINISHED_WORKERS) < joined_count:
        spin_count += 1
        spin_pause()
        if spin_count > _MAX_SPINS:
            # Yield the core, because the worker may have been preempted on it.
            acquire_lock(state[_BACKOFF_LOCK], _BACKOFF_MICROSECONDS)
    atomic_exchange(pool, _IS_BUSY, 0)


def _run_worker_loop(pool: int, worker_index: int) -> None:
    state, record = as_int64_pointer(pool), _WORKER_RECORDS + _RECORD_FIELD_COUNT * worker_index
    spin_count = 0
    while True:
        # Load first, so that idle workers do not write to the shared cache line.
        has_job = atomic_load(pool, _FREE_WORKER_SLOTS) > 0
        if has_job and atomic_add(pool, _FREE_WORKER_SLOTS, -1) > 0:
            call_address(state[_FUNCTION], state[_ARGUMENT])
            atomic_add(pool, _FINISHED_WORKERS, 1)
            spin_count = 0
        elif spin_count < _MAX_SPINS:
            spin_count += 1
            spin_pause()
        else:
            spin_count = 0
            atomic_exchange(pool, record + _IS_SLEEPING, 1)
            # Check for a job again after setting `_IS_SLEEPING`, to avoid a lost wakeup. If the
            # submitter cleared the flag, it will release this worker's lock, so the worker must
            # acquire it.
            has_job = atomic_load(pool, _FREE_WORKER_SLOTS) > 0
            if not has_job or atomic_exchange(pool, record + _IS_SLEEPING, 0) == 0:
                acquire_lock(state[record + _WAKE_LOCK], _NO_TIMEOUT)


@cache
def _compile_worker_loop() -> Dispatcher:
    signature = numba.void(numba.int64, numba.int64)
    return compile_cached(numba.njit, signature, _run_worker_loop, nogil=True, _nrt=False)


def _load_c_api_function(name: str, *argument_types: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)((name, ctypes.pythonapi))


def _create_acquired_lock() -> int:
    lock = _load_c_api_function("PyThread_allocate_lock")()
    _load_c_api_function("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


class _ThreadPool:
    def __init__(self, gomp_parallel: int) -> None:
        field_count = _WORKER_RECORDS + _RECORD_FIELD_COUNT * MAX_THREADS
        # Never freed, because workers may still read it while the interpreter shuts down.
        calloc = _load_c_api_function("PyMem_RawCalloc", ctypes.c_size_t, ctypes.c_size_t)
        self.address = calloc(field_count, 8)
        self.state = (ctypes.c_int64 * field_count).from_address(self.address)
        self.state[_GOMP_PARALLEL] = gomp_parallel
        self.state[_BACKOFF_LOCK] = _create_acquired_lock()
        self.worker_count = 0
        self._start_lock = threading.Lock()

    def start_workers(self, worker_count: int) -> None:
        """Start threads until the pool has `worker_count` workers."""
        loop = _compile_worker_loop()
        with self._start_lock:
            for worker_index in range(self.worker_count, worker_count):
                record = _WORKER_RECORDS + _RECORD_FIELD_COUNT * worker_index
                self.state[record + _WAKE_LOCK] = _create_acquired_lock()
                arguments = self.address, worker_index
                threading.Thread(target=loop, args=arguments, name="crossent", daemon=True).start()
                self.worker_count = worker_index + 1


@cache
def _get_process_pool(gomp_parallel: int) -> _ThreadPool:
    return _ThreadPool(gomp_parallel)


if hasattr(os, "register_at_fork"):
    # A forked child has no workers, and may have inherited a pool that is marked as busy.
    os.register_at_fork(after_in_child=_get_process_pool.cache_clear)


def get_thread_pool(thread_count: int, gomp_parallel: int = 0) -> int:
    """Return the address of this process's pool, with at least `thread_count` − 1 workers.

    If `gomp_parallel` is the address of `GOMP_parallel`, the pool has no workers and runs its jobs
    on the threads of that OpenMP runtime.
    """
    pool = _get_process_pool(gomp_parallel)
    if not gomp_parallel and pool.worker_count < thread_count - 1:
        pool.start_workers(thread_count - 1)
    return pool.address
