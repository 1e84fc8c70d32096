"""Running the CPU kernels on PyTorch's OpenMP threads.

Those threads spin for milliseconds after each PyTorch operation, so inside a training step a
separate thread pool would compete with them for the cores.
"""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

import torch

from crossent._adapters.torch.internals import EXTENSION_PATH
from crossent._backends.cpu.runtime.thread_count import get_usable_core_count

# Linux sets this flag, in the ninth field of /proc/self/stat, after a fork without an exec.
_PF_FORKNOEXEC = 0x40


@cache
def _find_gomp_parallel() -> int:
    """Return the address of GOMP_parallel, or 0 if it is missing or might hang.

    It hangs in a forked child. Only the process flags record a fork before this module's import.
    """
    if sys.platform != "linux":
        return 0
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        function = ctypes.CDLL(EXTENSION_PATH).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return 0 if flags & _PF_FORKNOEXEC else ctypes.cast(function, ctypes.c_void_p).value or 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_find_gomp_parallel.cache_clear)


def get_thread_config() -> tuple[int, int]:
    """Return the thread count, and the address of GOMP_parallel or 0 for crossent's own pool."""
    thread_count, gomp_parallel = torch.get_num_threads(), _find_gomp_parallel()
    if gomp_parallel:
        # The OpenMP runtime has already taken the CPU affinity into account.
        return thread_count, gomp_parallel
    return min(thread_count, get_usable_core_count()), 0
