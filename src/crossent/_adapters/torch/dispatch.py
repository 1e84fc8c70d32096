"""Selecting and running the route of a validated call.

The modules that register operators import PyTorch's compiler, which takes about a second, so they
are imported on first use. `import a.b as b` is the form that torch.compile can trace.
"""

from typing import Literal

import torch
from torch import Tensor

from crossent._adapters.torch import (
    autocast,
    autograd,
    checks,
    devices,
    internals,
    launch,
    transforms,
)
from crossent._adapters.torch.call_spec import get_tensors
from crossent._call import LinearCall, LossCall

type Route = Literal[
    # An `autograd.Function` that launches the kernels directly.
    "eager",
    # A registered operator, which dispatch modes and tensor subclasses can intercept.
    "operator",
    # Array operations, which torch.func and forward mode can differentiate and batch.
    "transform",
    # Registered operators in the graph of torch.compile.
    "compile",
    # One registered operator with its own derivative, in the graph of torch.export.
    "export",
    # Array operations in the graph of torch.compile.
    "compiled_transform",
    # Leave the graph, and select again. A sharded linear loss runs collectives between kernels.
    "graph_break",
]
# The loss, or for a linear call with extras a tuple of the loss and those.
type Result = Tensor | tuple[Tensor, ...]


def select_route(call: LossCall) -> Route:
    is_transformed = internals.is_transformed()
    if not torch.compiler.is_compiling():
        if is_transformed:
            return "transform"
        return "eager" if launch.can_launch_directly(get_tensors(call)) else "operator"
    if type(call) is LinearCall and call.is_sharded:
        return "graph_break"
    if is_transformed:
        return "compiled_transform"
    return "export" if torch.compiler.is_exporting() else "compile"


def get_backend_name(call: LossCall) -> str:
    """See `_adapters.Adapter`."""
    prediction, is_transformed = call.operands[call.inputs[0]], internals.is_transformed()
    if not prediction.is_cpu:
        return "triton" if not is_transformed and devices.has_kernels(prediction) else "other"
    if internals.is_traced():
        return "other"
    return "cpu_arrays" if is_transformed else "cpu_kernels"


def evaluate(call: LossCall) -> Result:
    route = select_route(call)
    if route == "graph_break":
        import crossent._adapters.torch.distributed as distributed

        return distributed.run_uncompiled(evaluate, call)  # type: ignore[no-any-return]
    if route != "operator":
        return _run_route(call, route)
    with checks.explain_subclass_errors(call):
        return _run_route(call, route)


def _run_route(call: LossCall, route: Route) -> Result:
    if type(call) is LinearCall and autocast.needs_cast(call):
        call = autocast.cast_matmul_inputs(call)
        # The cast of a parameter subclass or of a negated view is a plain tensor.
        route = select_route(call)
    if route == "transform":
        return transforms.evaluate(call)
    if type(call) is LinearCall and route != "compiled_transform":
        return _run_linear_route(call, route)
    if route == "eager":
        return autograd.EagerPlan(call).evaluate(get_tensors(call))
    import crossent._adapters.torch.ops as ops

    if route == "compiled_transform":
        return ops.evaluate_transformed(call)
    return ops.evaluate_compiled(call) if route == "compile" else ops.evaluate(call)


def _run_linear_route(call: LinearCall, route: Route) -> Result:
    """The routes "operator", "compile" and "export" call the same registered operator."""
    import crossent._adapters.torch.linear as linear
    import crossent._adapters.torch.linear_kernels as linear_kernels

    if route == "operator":
        import crossent._adapters.torch.flops as flops

        flops.update_active_counters()
    if linear_kernels.is_supported(call):
        outputs = linear_kernels.evaluate(call, is_eager=route == "eager")
    else:
        outputs = linear.evaluate(call, is_eager=route == "eager")
    return tuple(outputs[: 1 + len(call.extras)]) if call.extras else outputs[0]
