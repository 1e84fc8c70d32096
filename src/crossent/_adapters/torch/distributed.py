"""Classes sharded over a process group. Ranks exchange a few numbers per row, and no logits."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossent._adapters.torch import launch
from crossent._adapters.torch.allocation import get_loss_dtype
from crossent._backends.stages import list_reductions
from crossent._call import LinearCall, LossCall
from crossent._formulas.operands import PARTIAL_NAMES, TOTAL_NAMES

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Operators accept no Python objects, so a call refers to its group by an index into this list.
# Weak references let a destroyed group's threads end, which else may abort the process at exit.
_groups: list[weakref.ref["ProcessGroup"]] = []
# A rank with invalid arguments sends this in place of its sizes.
_INVALID_SIZE = -1


@dataclass
class _PendingGroup:
    """A group whose other ranks may be waiting for this rank's sizes."""

    group: "ProcessGroup"
    has_sent_sizes: bool = False


def build_call_collectively(
    build_call: Callable[..., LossCall], arguments: tuple[Any, ...], options: dict[str, Any]
) -> LossCall:
    """If one rank's arguments are invalid, raise on every rank instead of blocking the others."""
    pending = _PendingGroup(options["process_group"])
    try:
        return build_call(*arguments, **options | {"process_group": pending})
    except Exception:
        if not pending.has_sent_sizes and isinstance(pending.group, dist.ProcessGroup):
            _exchange_sizes(pending.group, arguments[0].device, _INVALID_SIZE, _INVALID_SIZE)
        raise


def _exchange_sizes(
    group: "ProcessGroup", device: torch.device, class_count: int, row_count: int
) -> list[list[int]]:
    """Return every rank's class count, and every rank's row count."""
    sizes = torch.zeros(dist.get_world_size(group), 2, dtype=torch.int64, device=device)
    sizes[dist.get_rank(group)] = sizes.new_tensor([class_count, row_count])
    dist.all_reduce(sizes, group=group)
    return sizes.T.tolist()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_uncompiled(function: Callable[[LossCall], object], call: LossCall) -> object:
    return function(call)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def shard_call(call: LossCall, group: "ProcessGroup | _PendingGroup") -> LossCall:
    """Add this rank's class range to the operands. Every rank must make the same calls."""
    assert call.axis is not None
    prediction = call.operands[call.inputs[0]]
    if isinstance(group, _PendingGroup):
        group.has_sent_sizes, group = True, group.group
    rank = dist.get_rank(group)
    class_counts, row_counts = _exchange_sizes(
        group, prediction.device, call.shape[call.axis], torch.Size(call.row_shape).numel()
    )
    if _INVALID_SIZE in class_counts:
        raise ValueError(
            f"Rank {class_counts.index(_INVALID_SIZE)} of process_group has invalid arguments, "
            "such as a shard with no classes. See the error on that rank."
        )
    if len(set(row_counts)) > 1:
        raise ValueError(f"All ranks must pass the same rows, got row counts {row_counts}.")
    total_class_count = sum(class_counts)
    class_weight = call.operands.get("class_weight")
    if class_weight is not None and tuple(class_weight.shape) != (total_class_count,):
        raise ValueError(
            f"class_weight must have shape ({total_class_count},), one value for each class of all "
            f"ranks, got shape {tuple(class_weight.shape)}."
        )
    if (reference := weakref.ref(group)) not in _groups:
        _groups.append(reference)
    call.operands.update(
        group=_groups.index(reference),
        first_class=sum(class_counts[:rank]),
        all_classes=total_class_count,
        largest_shard=max(class_counts),
    )
    if isinstance(call, LinearCall):
        return call
    # Validated over all classes, an invalid value raises on every rank and blocks none.
    shape = (*call.shape[: call.axis], total_class_count, *call.shape[call.axis + 1 :])
    operands = call.operands | {"logits": prediction.new_zeros(()).expand(shape)}
    validation_call = LossCall(call.adapter, "counted_rows", operands, shape, call.axis, "none")
    launch.fill_outputs(validation_call, {})
    return all_reduce_row_statistics(call)


@torch.no_grad()
def all_reduce_row_statistics(call: LossCall) -> LossCall:
    """Return a call on this rank's classes that has each reduction's result over all classes."""
    assert call.axis is not None
    operands, first_class = dict(call.operands), call.operands["first_class"]
    operands["labels"] = operands["labels"].long() - first_class
    if "class_weight" in operands:
        end_class = first_class + call.shape[call.axis]
        operands["class_weight"] = operands["class_weight"][first_class:end_class]
    local_call = LossCall(
        call.adapter, "sharded_cross_entropy", operands, call.shape, call.axis, call.reduction
    )
    stages = list_reductions(call.formula, tuple(operands))
    for names, (kind, result_count) in zip(TOTAL_NAMES, stages, strict=False):
        shape = result_count, *call.row_shape
        results = operands["logits"].new_empty(shape, dtype=get_loss_dtype(call))
        launch.fill_outputs(local_call, dict(zip(PARTIAL_NAMES, results, strict=False)))
        operation = dist.ReduceOp.MAX if kind == "max" else dist.ReduceOp.SUM
        dist.all_reduce(results, operation, get_group(call))
        operands.update(zip(names, results, strict=False))
    return local_call


def get_group(call: LossCall) -> "ProcessGroup":
    return _groups[call.operands["group"]]()  # type: ignore[no-any-return]


def all_reduce_sum(call: LossCall, tensor: Tensor) -> None:
    """Sum `tensor` over the ranks in place. Each rank has the terms of its own classes."""
    dist.all_reduce(tensor, group=get_group(call))
