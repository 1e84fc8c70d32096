"""The CPU kernels as a JAX primitive. XLA allocates a full-size temporary for each formula pass.

The primitive has the same results as the array operations, and falls back to them under vmap and
export, and on any device but a single CPU.
"""

import re
from collections.abc import Sequence
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from crossent._adapters.jax.call_spec import CallSpec, Operands
from crossent._backends import array_api
from crossent._backends.layout import Layout
from crossent._call import Array, LossCall

# With fewer elements, loading Numba and a kernel costs more time than the kernel saves.
_MIN_KERNEL_ELEMENTS = 16_384


class _PrimitiveParams(NamedTuple):
    spec: CallSpec
    derivative_names: tuple[str, ...]
    operand_names: tuple[str, ...]

    def bind_arrays(self, arrays: Sequence[Array]) -> LossCall:
        operands = dict(zip(self.operand_names, arrays, strict=True))
        return self.spec.bind_operands(operands)  # type: ignore[no-any-return]


def evaluate(
    spec: CallSpec, derivative_names: tuple[str, ...], operands: Operands
) -> array_api.Evaluation:
    """Evaluate the formula. `derivatives` adds the analytic JVP rule to this function."""
    params = _PrimitiveParams(spec, derivative_names, tuple(operands))
    run = _primitive.bind if _can_use_kernels(spec, operands) else _run_formula
    loss, weight, is_invalid, is_counted, *outputs = run(*operands.values(), params=params)
    return array_api.Evaluation(loss, weight, is_invalid, is_counted, outputs)


def _can_use_kernels(spec: CallSpec, operands: Operands) -> bool:
    return (
        all(isinstance(size, int) for size in spec.shape)
        and prod(spec.shape) >= _MIN_KERNEL_ELEMENTS
        and jax.default_backend() == "cpu"
        and jax.sharding.get_abstract_mesh().empty
        and all(jax.typeof(x).sharding.mesh.empty for x in operands.values())
        and _read_ffi_version()[0] == 0
    )


@cache
def _read_ffi_version() -> list[int]:
    """Return the major and minor version of XLA's foreign function interface."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    return list(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _run_formula(
    *arrays: Array, params: _PrimitiveParams, is_differentiated: bool = False
) -> list[Array]:
    """Return the fields of an `array_api.Evaluation` as a flat list, from array operations."""
    call, names = params.bind_arrays(arrays), params.derivative_names
    *row_results, outputs = array_api.evaluate(call, names, is_differentiated=is_differentiated)
    return [*row_results, *outputs]


def _run_kernel(*arrays: Array, params: _PrimitiveParams) -> list[Array]:
    """Return the results of `_run_formula`, from a kernel."""
    call, names = params.bind_arrays(arrays), params.derivative_names
    # XLA eliminates the results of which only the shape and dtype are used.
    loss, weight, is_invalid, is_counted, *derivatives = _run_formula(*arrays, params=params)
    templates = {"loss": loss} | dict(zip(names, derivatives, strict=True))
    if call.axis is None:
        outputs, _ = _call_ffi(call, templates)
    else:
        # Weights and checks may take passes over the classes too, so the kernel computes them.
        # The array operations run only to locate the rows, once the kernel reports an invalid one.
        outputs, has_invalid = _call_ffi(
            call, templates | {"row_weight": weight, "counted": weight}
        )
        weight, is_counted = outputs["row_weight"], outputs["counted"] != 0
        is_invalid = jax.lax.cond(
            has_invalid,
            lambda: array_api.evaluate(call, is_differentiated=False).is_invalid,
            lambda: jnp.zeros(call.row_shape, bool),
        )
    nan_factor = jnp.where(is_invalid, jnp.nan, 1)
    derivatives = [outputs[name] * array_api.expand_class_axis(call, nan_factor) for name in names]
    loss = jnp.where(is_invalid, jnp.nan, outputs["loss"])
    return [loss, weight, is_invalid, is_counted, *derivatives]


def _call_ffi(call: LossCall, templates: dict[str, Array]) -> tuple[dict[str, Array], Array]:
    """Return outputs with the templates' shapes and dtypes, and whether any value is invalid."""
    from crossent._backends.cpu.runtime import xla_ffi
    from crossent._backends.cpu.runtime.plan import Plan

    operands = call.operands
    if "divisor" in operands:
        # The kernel only validates the divisor. The division is outside the primitive.
        operands = operands | {"grad_output": operands["divisor"]}
    layouts = [_get_row_major_layout(name, x) for name, x in (operands | templates).items()]
    plan = Plan(call.formula, call.shape, call.axis, layouts)
    kernel_key, serialized_plan = xla_ffi.serialize_plan(plan)
    scratch = plan.allocate_split_args()[:1] if plan.segment_count > 1 else ()
    scratch_types = [jax.ShapeDtypeStruct((x.nbytes // 4,), jnp.int32) for x in scratch]
    result_types = [*templates.values(), *scratch_types, jax.ShapeDtypeStruct((2,), jnp.int32)]
    function = jax.ffi.ffi_call(_register_target(kernel_key), result_types)
    *outputs, invalid_flag = function(*operands.values(), plan=serialized_plan)
    return dict(zip(templates, outputs, strict=False)), invalid_flag.any()


def _get_row_major_layout(name: str, x: Array) -> Layout:
    strides = tuple(prod(x.shape[axis + 1 :]) * x.dtype.itemsize for axis in range(x.ndim))
    return Layout(name, x.dtype.name, x.shape, strides)


@cache
def _register_target(kernel_key: int) -> str:
    from crossent._backends.cpu.runtime import xla_ffi

    # With a name for each kernel, a program whose kernel this process lacks fails to load.
    target = f"crossent_{kernel_key:x}"
    handler = xla_ffi.compile_handler(_read_ffi_version()[1])
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler))
    return target


def _lowering_rule(
    context: mlir.LoweringRuleContext, *arguments: Any, params: _PrimitiveParams
) -> Any:
    module = context.module_context
    is_export = module.lowering_parameters.for_export
    is_cpu_lowering = tuple(module.platforms) == ("cpu",) and not is_export
    is_single_device = getattr(module.axis_context, "num_devices", 0) == 1
    function = _run_kernel if is_cpu_lowering and is_single_device else _run_formula
    return mlir.lower_fun(function)(context, *arguments, params=params)


def _batching_rule(
    axis_data: object,
    arrays: Sequence[Array],
    axes: Sequence[int | None],
    *,
    params: _PrimitiveParams,
) -> tuple[list[Array], Sequence[int | None]]:
    if all(axis is None for axis in axes):
        results = _primitive.bind(*arrays, params=params)
        return results, [None] * len(results)
    results = jax.vmap(partial(_run_formula, params=params), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _jvp_rule(
    arrays: Sequence[Array], tangents: Sequence[Array], *, params: _PrimitiveParams
) -> tuple[list[Array], list[Array]]:
    """This runs only if JAX has dropped the `custom_jvp` around the primitive, as in a scan."""
    indices = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def run_formula(*primals: Array) -> list[Array]:
        by_index = dict(enumerate(arrays)) | dict(zip(indices, primals, strict=True))
        return _run_formula(*by_index.values(), params=params, is_differentiated=True)

    return jax.jvp(run_formula, [arrays[i] for i in indices], [tangents[i] for i in indices])


def _abstract_eval_rule(*types: object, params: _PrimitiveParams) -> Sequence[object]:
    return jax.make_jaxpr(partial(_run_formula, params=params))(*types).out_avals  # type: ignore[no-any-return]


_primitive = Primitive("crossent_rows")
_primitive.multiple_results = True
_primitive.def_impl(_run_formula)
_primitive.def_abstract_eval(_abstract_eval_rule)
mlir.register_lowering(_primitive, _lowering_rule)
ad.primitive_jvps[_primitive] = _jvp_rule
batching.fancy_primitive_batchers[_primitive] = _batching_rule
