"""Runs a plan: threads claim blocks of rows and call the kernel on them.

Block boundaries depend only on the plan, and the blocks' totals are summed in block order. Results
are therefore bitwise equal for any thread count and any assignment of blocks to threads.
"""

from functools import cache

import numba
from numba.core.ccallback import CFunc

from crossent._backends.cpu import abi
from crossent._backends.cpu.runtime.compile import compile_cached
from crossent._backends.cpu.runtime.intrinsics import (
    allocate_heap,
    allocate_stack_slots,
    as_float64_pointer,
    as_int64_pointer,
    atomic_add,
    atomic_exchange,
    atomic_load,
    call_address,
    free_heap,
    jit_internal,
)
from crossent._backends.cpu.runtime.thread_pool import run_parallel
from crossent._backends.cpu.target import CACHE_LINE_BYTES

# The sum of the losses, the sum of the weights, and whether any input is invalid.
type Totals = tuple[float, float, bool]

MAX_BLOCKS = 512

# The fields of a plan's descriptor. Each operand's class stride follows. Then come the dimensions
# of the rows, innermost first, each as its size and every operand's stride.
PLAN_KERNEL, _OPERAND_COUNT, _DIMENSION_COUNT, _ROW_COUNT, _ROWS_PER_BLOCK = range(5)
_CLASS_COUNT, _ROWS_PER_ITERATION, _SEGMENT_LENGTH, _HEAP_BYTES_PER_THREAD = range(5, 9)
PLAN_HEADER_SLOTS = 9

# The fields of a job, which is the state that the threads of one `run_plan` call share.
_PLAN, _PACKED_ARGS, _STAGE, _TOTAL_WEIGHT, _BLOCK_COUNT, _THREAD_COUNT = range(6)
_NEXT_THREAD_INDEX, _HEAP_SCRATCH, _BLOCK_RECORDS = range(6, 9)
# A job has one record per block: a flag that the claiming thread sets, then the kernel's totals.
_IS_CLAIMED, _BLOCK_TOTALS = range(2)
_RECORD_SLOTS = _BLOCK_TOTALS + abi.TOTAL_COUNT
_JOB_SLOTS = _BLOCK_RECORDS + _RECORD_SLOTS * MAX_BLOCKS
# `allocate_stack_slots` needs a literal, and Numba does not treat a module attribute as one.
_ARGS_SLOTS = abi.SLOT_COUNT


@jit_internal
def _run_block(job_address: int, block: int, thread_index: int) -> None:
    job, args_address = as_int64_pointer(job_address), allocate_stack_slots(_ARGS_SLOTS)
    plan, packed_args = as_int64_pointer(job[_PLAN]), as_int64_pointer(job[_PACKED_ARGS])
    args, operand_count = as_int64_pointer(args_address), plan[_OPERAND_COUNT]
    inner_dimension = PLAN_HEADER_SLOTS + operand_count
    args[abi.CLASS_COUNT] = plan[_CLASS_COUNT]
    args[abi.ROWS_PER_ITERATION] = plan[_ROWS_PER_ITERATION]
    args[abi.SEGMENT_LENGTH] = plan[_SEGMENT_LENGTH]
    args[abi.STAGE], args[abi.TOTAL_WEIGHT] = job[_STAGE], job[_TOTAL_WEIGHT]
    args[abi.HEAP_SCRATCH] = job[_HEAP_SCRATCH] + thread_index * plan[_HEAP_BYTES_PER_THREAD]
    for index in range(abi.TOTAL_COUNT):
        args[abi.FIRST_TOTAL + index] = 0

    # The row stride is constant only within the innermost dimension, so call the kernel once for
    # each part of the block that stays within it.
    row = block * plan[_ROWS_PER_BLOCK]
    stop = min(row + plan[_ROWS_PER_BLOCK], plan[_ROW_COUNT])
    while row < stop:
        for operand in range(operand_count):
            slot = abi.FIRST_OPERAND + abi.SLOTS_PER_OPERAND * operand
            args[slot + abi.DATA] = packed_args[operand]
            args[slot + abi.ROW_STRIDE] = plan[inner_dimension + 1 + operand]
            args[slot + abi.CLASS_STRIDE] = plan[PLAN_HEADER_SLOTS + operand]
        # Unravel `row` into one index per dimension, and advance the addresses to that row.
        flat_index = row
        for dimension_index in range(plan[_DIMENSION_COUNT]):
            dimension = inner_dimension + dimension_index * (1 + operand_count)
            index = flat_index % plan[dimension]
            flat_index //= plan[dimension]
            for operand in range(operand_count):
                slot = abi.FIRST_OPERAND + abi.SLOTS_PER_OPERAND * operand
                args[slot + abi.DATA] += index * plan[dimension + 1 + operand]
        inner_size = plan[inner_dimension]
        args[abi.ROW_COUNT] = min(stop - row, inner_size - row % inner_size)
        args[abi.IS_FIRST_RANGE] = row == 0
        call_address(plan[PLAN_KERNEL], args_address)
        row += args[abi.ROW_COUNT]

    record = _BLOCK_RECORDS + _RECORD_SLOTS * block
    for index in range(abi.TOTAL_COUNT):
        job[record + _BLOCK_TOTALS + index] = args[abi.FIRST_TOTAL + index]


def _run_unclaimed_blocks(job_address: int) -> None:
    """The function that each thread runs. Any one thread can complete the whole job."""
    job = as_int64_pointer(job_address)
    block_count = job[_BLOCK_COUNT]
    thread_index = atomic_add(job_address, _NEXT_THREAD_INDEX, 1)
    # An OpenMP team may have more threads than the job has scratch memory for.
    if thread_index >= job[_THREAD_COUNT]:
        return
    # Threads start far apart, so that their page faults are on different pages.
    first_block = thread_index * block_count // job[_THREAD_COUNT]
    for offset in range(block_count):
        block = (first_block + offset) % block_count
        flag = _BLOCK_RECORDS + _RECORD_SLOTS * block + _IS_CLAIMED
        if atomic_load(job_address, flag) == 0 and atomic_exchange(job_address, flag, 1) == 0:
            _run_block(job_address, block, thread_index)


@jit_internal
def run_plan(
    plan_address: int,
    packed_args: int,
    total_weight: float,
    block_worker: int,
    pool: int,
    thread_count: int,
) -> Totals:
    """Run all stages of a plan, and return its totals.

    `packed_args` is the address of one slot per operand, holding its address or value.
    `block_worker` is `get_block_worker_address()`: cached code cannot embed an address. `pool` is
    from `get_thread_pool`, and may be 0 if `thread_count` is 1.
    """
    job_address, plan = allocate_stack_slots(_JOB_SLOTS), as_int64_pointer(plan_address)
    job, job_floats = as_int64_pointer(job_address), as_float64_pointer(job_address)
    block_count = (plan[_ROW_COUNT] + plan[_ROWS_PER_BLOCK] - 1) // plan[_ROWS_PER_BLOCK]
    job[_PLAN], job[_PACKED_ARGS], job[_STAGE] = plan_address, packed_args, 0
    job[_BLOCK_COUNT], job[_THREAD_COUNT] = block_count, max(min(thread_count, block_count), 1)
    job_floats[_TOTAL_WEIGHT] = total_weight
    heap_bytes = job[_THREAD_COUNT] * plan[_HEAP_BYTES_PER_THREAD]
    heap = allocate_heap(heap_bytes + CACHE_LINE_BYTES) if heap_bytes else 0
    if heap_bytes and not heap:
        raise MemoryError
    job[_HEAP_SCRATCH] = (heap + CACHE_LINE_BYTES) & -CACHE_LINE_BYTES
    invalid_count = 0.0
    # One iteration per stage. Only a split kernel has more than one.
    while True:
        job[_NEXT_THREAD_INDEX] = 0
        for block in range(block_count):
            job[_BLOCK_RECORDS + _RECORD_SLOTS * block + _IS_CLAIMED] = 0
        run_parallel(pool, block_worker, job_address, job[_THREAD_COUNT])
        loss = weight = unfinished_count = 0.0
        for block in range(block_count):
            totals = _BLOCK_RECORDS + _RECORD_SLOTS * block + _BLOCK_TOTALS - abi.FIRST_TOTAL
            loss += job_floats[totals + abi.LOSS]
            weight += job_floats[totals + abi.WEIGHT]
            invalid_count += job_floats[totals + abi.INVALID]
            unfinished_count += job_floats[totals + abi.UNFINISHED]
        if not unfinished_count:
            free_heap(heap)
            return loss, weight, invalid_count > 0
        job[_STAGE] += 1


@cache
def _compile_block_worker() -> CFunc:
    return compile_cached(numba.cfunc, numba.void(numba.int64), _run_unclaimed_blocks, _nrt=False)


def get_block_worker_address() -> int:
    return int(_compile_block_worker().address)
