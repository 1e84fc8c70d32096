"""The named tensors that forward leaves for backward. This module does not need Triton.

Those in `ROW_STATE_NAMES` have a few numbers for each row and always suffice. The others save a
matmul: the accumulated gradients under their inputs' names, or the buffers that keep E.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from crossent._backends.layout import round_up
from crossent._backends.triton.linear.schedule import (
    TILE_CLASSES,
    Kind,
    Problem,
    count_separate_classes,
)
from crossent._call import LinearCall

ROW_STATE_NAMES = "row_factors", "cumulative_counts", "source_rows", "packed_labels", "table"
# See `numerics` for what its rows hold.
_TABLE_ROW_COUNT = 8

type State = dict[str, Tensor]
type Layouts = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Shard(NamedTuple):
    """This process's part in a call whose classes are sharded."""

    rank: int
    rank_count: int
    # Sums a tensor over the ranks, in place.
    all_reduce: Callable[[Tensor], None]


def get_gradient_layouts(
    call: LinearCall, problem: Problem, hidden_dtype: torch.dtype, weight_dtype: torch.dtype
) -> Layouts:
    layouts: Layouts = {
        "hidden": ((problem.row_count, problem.feature_count), hidden_dtype),
        "weight": ((call.shape[-1], problem.feature_count), weight_dtype),
        "bias": ((call.shape[-1],), torch.float32),
    }
    return {name: layouts[name] for name in problem.grad_input_names}


def get_state_layouts(call: LinearCall, problem: Problem, kind: Kind) -> Layouts:
    row_count, class_count, dtype = problem.row_count, call.shape[-1], call.operands["hidden"].dtype
    layouts: Layouts = {
        "row_factors": ((row_count,), torch.float32),
        "cumulative_counts": ((row_count,), torch.int32),
        "source_rows": ((row_count,), torch.int32),
        "packed_labels": ((row_count,), torch.int32),
        "table": ((_TABLE_ROW_COUNT, row_count), torch.float32),
    }
    if kind == "accumulate":
        layouts |= get_gradient_layouts(call, problem, torch.float32, torch.float32)
    elif kind == "keep":
        separate_count = count_separate_classes(problem, class_count)
        layouts["exponentials"] = (row_count, round_up(separate_count, TILE_CLASSES)), dtype
        if separate_count < class_count:
            layouts["weight_buffer"] = (class_count, problem.feature_count), dtype
    return layouts


def allocate_tensors(call: LinearCall, layouts: Layouts) -> State:
    new_empty = call.operands["hidden"].new_empty
    return {name: new_empty(shape, dtype=dtype) for name, (shape, dtype) in layouts.items()}
