"""Runs a call's plans from Python."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import numba
from numpy.typing import NDArray

from crossent._backends.cpu.codegen.memory import get_item_size
from crossent._backends.cpu.runtime.compile import compile_cached
from crossent._backends.cpu.runtime.intrinsics import PackedArgsType, get_packed_args_address
from crossent._backends.cpu.runtime.plan import Plan
from crossent._backends.cpu.runtime.scheduler import Totals, get_block_worker_address, run_plan
from crossent._backends.cpu.runtime.thread_count import ThreadConfig
from crossent._backends.cpu.runtime.thread_pool import get_thread_pool
from crossent._backends.layout import Layout
from crossent._formulas import FORMULAS
from crossent._formulas.context import format_dtype
from crossent._formulas.operands import ROW_WEIGHT_FACTOR_NAMES

# For each operand: an option's value, a NumPy array, or an array's address.
type OperandValues = tuple[float | NDArray[Any], ...]


def build_layout(
    strides_in_items: bool,
    name: str,
    dtype: Any,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] = (),
) -> Layout:
    """Convert an operand of `get_program` to a layout with strides in bytes."""
    if shape is None:
        return Layout(name, dtype.__name__)
    storage_dtype = format_dtype(dtype)
    scale = get_item_size(storage_dtype) if strides_in_items else 1
    return Layout(name, storage_dtype, tuple(shape), tuple(stride * scale for stride in strides))


def _launch_plan(
    plan_address: int,
    packed_args: OperandValues,
    total_weight: float,
    block_worker: int,
    pool: int,
    thread_count: int,
) -> Totals:
    args_address = get_packed_args_address(packed_args)
    return run_plan(plan_address, args_address, total_weight, block_worker, pool, thread_count)


@cache
def _compile_launcher() -> Callable[[int, OperandValues, float, int, int, int], Totals]:
    """Compile `_launch_plan`. The compiled function releases the GIL."""
    int64 = numba.int64
    signature = int64, PackedArgsType(), numba.float64, int64, int64, int64
    dispatcher = compile_cached(numba.njit, signature, _launch_plan, nogil=True, _nrt=False)
    # Calling the overload directly skips the dispatcher's type matching.
    return dispatcher.get_overload(signature)  # type: ignore[no-any-return]


class Program:
    """A call's compiled kernels, which run on any operands that have the same layouts."""

    def __init__(
        self, formula: str, shape: tuple[int, ...], axis: int | None, layouts: list[Layout]
    ) -> None:
        self._plan_arguments = formula, shape, axis, layouts
        self.plan = Plan(*self._plan_arguments)
        self._launch, self._block_worker = _compile_launcher(), get_block_worker_address()
        is_weighted = any(layout.name in ROW_WEIGHT_FACTOR_NAMES for layout in layouts)
        self._has_unit_weights = not FORMULAS[formula].has_target_weights and not is_weighted

    @cached_property
    def _weight_sum_plan(self) -> Plan:
        return Plan(*self._plan_arguments, weights_only=True)

    def run(
        self,
        values: OperandValues,
        get_thread_config: Callable[[], ThreadConfig],
        total_weight: float | None,
    ) -> Totals:
        """Return the sum of the losses, the sum of the weights, and whether any input is invalid.

        Derivatives are divided by `total_weight`. None means the sum of the rows' weights, which
        may need an extra kernel first. Small calls skip the cost of `get_thread_config`.
        """
        plan, pool, thread_count = self.plan, 0, 1
        if plan.is_parallel:
            thread_count, gomp_parallel = get_thread_config()
            pool = get_thread_pool(thread_count, gomp_parallel)
            if plan.segment_count > 1:
                values += plan.allocate_split_args()
        launch, worker = self._launch, self._block_worker
        if total_weight is None and self._has_unit_weights:
            total_weight = plan.row_count
        elif total_weight is None:
            sum_plan = self._weight_sum_plan
            sum_thread_count = thread_count if sum_plan.is_parallel else 1
            total_weight = launch(sum_plan.address, values, 1.0, worker, pool, sum_thread_count)[1]
        return launch(plan.address, values, total_weight, worker, pool, thread_count)
