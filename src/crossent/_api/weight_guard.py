"""Decide when a call's weights must be rescaled to keep its weighted sums in range."""

from typing import TypeVar

from crossent._backends.rescaling import can_widen_weights
from crossent._call import LinearCall, LossCall, MeanRangeError

_Call = TypeVar("_Call", bound=LossCall)


def guard_weights(call: LossCall) -> LossCall:
    """Keep weighted sums in range.

    The CPU kernels return those sums, so their weights are rescaled only after a sum is out of
    range.
    """
    # A tiny class weight times a huge sample weight does not show in those sums.
    has_both_weights = "class_weight" in call.operands and "sample_weight" in call.operands
    if (call.reduction != "mean" and not has_both_weights) or _is_rescaled(call):
        return call
    if call.adapter.get_backend_name(call) != "cpu_kernels":
        return rescale_in_advance(call)
    call = _rescale_weights(call, reads_target=False) if has_both_weights else call
    call.can_retry = True
    return call


def needs_rescaling(error: Exception) -> bool:
    # The kernels read a float64 class_weight above the working precision's range as infinite.
    return isinstance(error, MeanRangeError) or error.args[0] == "class_weight"


def rescale_for_retry(call: LossCall) -> LossCall:
    return call if _is_rescaled(call) else _rescale_weights(call, reads_target=True)


def _is_rescaled(call: LossCall) -> bool:
    """`set_reduction` rescales linear calls, and `shard_call` the sharded ones."""
    return type(call) is LinearCall or call.is_sharded


def rescale_in_advance(call: _Call) -> _Call:
    backend_name = call.adapter.get_backend_name(call)
    if backend_name == "xla":
        return call  # The JAX adapter rescales inside its compiled function.
    if backend_name == "triton" and can_widen_weights(call):
        return call.with_operands(call.operands | {"weight_scale": 1.0})
    # Under torch.func the formulas make temporaries of the target's size anyway.
    is_eager_cpu = backend_name in ("cpu_kernels", "cpu_arrays")
    return _rescale_weights(call, reads_target=type(call) is LossCall and is_eager_cpu)


def _rescale_weights(call: _Call, *, reads_target: bool) -> _Call:
    return call.with_operands(call.adapter.rescale_weights(call, reads_target=reads_target))
