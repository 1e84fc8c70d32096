"""The adapter for PyTorch tensors. Start reading at `dispatch`, which selects a call's route.

From the top layer down:

- `plan_cache` skips validation and `dispatch` for a repeated eager call.
- `autograd` (eager), `ops` (tracers) and `transforms` (torch.func) are the routes of a row loss.
  `linear` and `linear_kernels` are those of a linear loss. `backward` is their shared backward.
- `distributed` exchanges row statistics between the ranks of a process group.
- `launch` runs a formula without autograd, through `cpu` or `devices`.
- `internals` wraps every private name of PyTorch.
"""

from typing import TYPE_CHECKING

from crossent._adapters.torch.arrays import (
    as_array,
    as_floats,
    get_dtype_kind,
    rescale_weights,
    to_numpy,
)
from crossent._adapters.torch.dispatch import evaluate, get_backend_name
from crossent._call import LossCall

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = [
    "as_array",
    "as_floats",
    "evaluate",
    "get_backend_name",
    "get_dtype_kind",
    "rescale_weights",
    "shard_call",
    "to_numpy",
]


def shard_call(call: LossCall, process_group: "ProcessGroup") -> LossCall:
    import crossent._adapters.torch.distributed as distributed

    return distributed.shard_call(call, process_group)  # type: ignore[no-any-return]
