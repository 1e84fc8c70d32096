"""The process's thread limits. The adapters import this at start-up, so it must not load Numba."""

import os

MAX_THREADS = 256

# The thread count, and the address of `GOMP_parallel` to run on that OpenMP runtime's threads, or
# 0 to run on crossent's own.
type ThreadConfig = tuple[int, int]


def get_usable_core_count() -> int:
    """Return the number of cores in the process's affinity mask, at most `MAX_THREADS`."""
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)
    return min(os.cpu_count() or 1, MAX_THREADS)


def get_default_thread_count() -> int:
    """Return the usable core count, limited by OMP_NUM_THREADS."""
    # The variable may list one count per nesting level, starting with the outermost.
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    max_threads = int(limit) if limit.isdecimal() and int(limit) > 0 else MAX_THREADS
    return min(max_threads, get_usable_core_count())


def get_default_thread_config() -> ThreadConfig:
    return get_default_thread_count(), 0
