"""Eager plans, cached by dtypes, shapes, strides and options, for calls that a loop repeats.

Validating a call and building its plan takes as long as a kernel on 100,000 elements.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor, strided

from crossent._adapters.torch import dispatch
from crossent._adapters.torch.autograd import EagerPlan
from crossent._adapters.torch.call_spec import get_tensors
from crossent._adapters.torch.internals import is_plain_tensor, is_traced, is_transformed
from crossent._call import LossCall

type _Key = tuple[Hashable, ...]
# A plan, and the index of each of its tensors among the public function's arguments.
type _Entry = tuple[EagerPlan, list[int]]

_MAX_CACHE_SIZE = 2048
_OPTION_TYPES = frozenset({int, float, bool, str, type(None)})
_plan_cache: dict[_Key, _Entry] = {}


def evaluate(
    build_call: Callable[..., LossCall], arguments: tuple[Any, ...], options: dict[str, Any]
) -> dispatch.Result:
    """Return the result of `build_call(*arguments, **options)`, from a cached plan if possible."""
    values = (*arguments, *options.values()) if options else arguments
    key = _build_key(build_call, options, values)
    if not key or (entry := _plan_cache.get(key)) is None:
        if options.get("process_group") is not None:
            from crossent._adapters.torch.distributed import build_call_collectively

            return dispatch.evaluate(build_call_collectively(build_call, arguments, options))
        call = build_call(*arguments, **options)
        if not key or (entry := _build_entry(call, values)) is None:
            return dispatch.evaluate(call)
        if len(_plan_cache) >= _MAX_CACHE_SIZE:
            _plan_cache.clear()
        _plan_cache[key] = entry
    plan, indices = entry
    return plan.evaluate([values[index] for index in indices])


def _build_key(build_call: Hashable, option_names: Iterable[str], values: tuple[Any, ...]) -> _Key:
    """Return all of a call but its tensors' values, or () if the call cannot be cached.

    A key implies that `dispatch.select_route` would return "eager".
    """
    if is_transformed() or is_traced():
        return ()
    key: list[Any] = [build_call, *option_names]
    for x in values:
        if type(x) in _OPTION_TYPES:
            key += type(x), x
        elif is_plain_tensor(x) and x.layout is strided and not x.is_nested:
            key += x.dtype, x.shape, x.stride(), x.requires_grad
            if not x.is_cpu:
                # Triton compiles a kernel for its pointers' alignment.
                key += x.device, x.is_cuda and x.data_ptr() % 16 == 0
        else:
            return ()
    return tuple(key)


def _build_entry(call: LossCall, values: tuple[Any, ...]) -> _Entry | None:
    """Return None for a linear call, or unless each tensor argument is exactly one operand.

    That excludes a tensor that validation converted or read, and one that was passed twice.
    """
    index_by_id = {id(x): index for index, x in enumerate(values) if isinstance(x, Tensor)}
    indices = [index_by_id.get(id(x), -1) for x in get_tensors(call)]
    expected = [index for index, x in enumerate(values) if isinstance(x, Tensor)]
    if type(call) is not LossCall or sorted(indices) != expected:
        return None
    return EagerPlan(call), indices
