"""The adapter for JAX arrays.

`evaluate` compiles a call with `jax.jit`. `linear` scans over chunks of rows, `derivatives` adds
the analytic gradients to a row loss, and `kernels` runs the CPU kernels as a primitive.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from crossent._adapters import numpy as numpy_adapter
from crossent._adapters.jax import linear
from crossent._adapters.jax.call_spec import CallSpec, Operands, strip_operands
from crossent._adapters.jax.derivatives import evaluate_rows
from crossent._backends import array_api, array_api_linear, rescaling
from crossent._backends.errors import raise_invalid_value
from crossent._call import Array, LinearCall, LossCall
from crossent._formulas.divergence import split_inverse
from crossent._formulas.operands import RANGE_FACTOR_NAMES, WEIGHT_NAMES

_ARRAY_LIBRARY = rescaling.ArrayLibrary(jnp, jnp.astype, jax.lax.stop_gradient)

get_dtype_kind = numpy_adapter.get_dtype_kind
# Only a retry after an error calls this, with concrete arrays. `_evaluate_compiled` rescales too.
rescale_weights = numpy_adapter.rescale_weights


def as_array(name: str, value: object, like: Array) -> Array:
    if not isinstance(value, jax.Array):
        array = numpy_adapter.as_array(name, value)
        if get_dtype_kind(array.dtype) == "int":
            # JAX would wrap an integer outside its dtype's range, possibly to a valid class index.
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
            if array.size and not limits.min <= array.min() <= array.max() <= limits.max:
                array = (
                    array.astype(float) if name != "target" else array.clip(limits.min, limits.max)
                )
        if name in WEIGHT_NAMES and _compute_narrowing_scale(array) != 1:
            return array  # `evaluate` converts it, once the reduction is known.
        return jnp.asarray(array)
    if not get_dtype_kind(value.dtype):
        raise TypeError(f"{name} must hold real numbers of 16 to 64 bits, got {value.dtype}.")
    return value


def as_floats(name: str, value: object, like: Array) -> Array:
    array = as_array(name, value, like)
    return array if get_dtype_kind(array.dtype) == "float" else array.astype(float)


def to_numpy(array: Array) -> Array:
    return np.asarray(array)


def get_backend_name(call: LossCall) -> str:
    return "xla"


def _compute_narrowing_scale(weights: Array) -> float:
    """Return a factor that centers float64 weights in float32's range, or 1 if they fit in it."""
    if weights.dtype != np.float64 or jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return 1.0
    positive = weights[weights > 0]
    if not positive.size or weights.min() < 0 or positive.max() == np.inf:
        return 1.0
    min_exponent, max_exponent = np.log2(positive.min()), np.log2(positive.max())
    if min_exponent > -126 and max_exponent < 127:
        return 1.0
    return float(2.0 ** -np.ceil(max((min_exponent + max_exponent) / 2, max_exponent - 126, -1023)))


def _narrow_host_weights(call: LossCall) -> None:
    """Convert the weights that `as_array` left in NumPy. A mean does not depend on their scale."""
    operands = call.operands
    for name in WEIGHT_NAMES:
        if not isinstance(weights := operands.get(name), np.ndarray):
            continue
        if call.reduction == "mean" and isinstance(operands.get("divisor", 1.0), float):
            scale = _compute_narrowing_scale(weights)
            if operands.get("divisor"):
                scale = 1 / operands["divisor"]
                operands["divisor"] = 1.0
            if name == "class_weight" and "z_loss" in operands:
                operands["z_loss"] *= scale
            weights = weights * scale
        with np.errstate(over="ignore"):
            operands[name] = jnp.asarray(weights)


def evaluate(call: LossCall) -> Array | tuple[Array, ...]:
    _narrow_host_weights(call)
    if isinstance(rho := call.operands.get("rho"), float):
        call.operands["one_less_rho"] = 1 - rho
    if call.formula == "softmax_kl" and "temperature" in call.operands:
        high, low = split_inverse(call.operands["temperature"])
        call.operands.update(inverse_temperature_high=high, inverse_temperature_low=low)
    max_chunk_rows = None
    if isinstance(call, LinearCall) and "max_scratch_bytes" in call.operands:
        call = call.with_operands(dict(call.operands))
        max_chunk_rows = linear.compute_max_chunk_rows(call, call.operands.pop("max_scratch_bytes"))
    result, is_invalid = _evaluate_compiled(strip_operands(call), max_chunk_rows, call.operands)
    # Reading the flag would break a trace or synchronize an accelerator. There the loss is NaN.
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (is_invalid, *call.operands.values()))
    if not is_traced and all(x.platform == "cpu" for x in is_invalid.devices()) and is_invalid:
        raise_invalid_value(
            array_api_linear.build_counting_call(call) if isinstance(call, LinearCall) else call
        )
    return result


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate_compiled(
    spec: CallSpec, max_chunk_rows: int | None, operands: Operands
) -> tuple[Array | tuple[Array, ...], Array]:
    """Return the result, and whether any value is invalid."""
    operands = rescaling.rescale_weights(
        spec.bind_operands(operands), _ARRAY_LIBRARY, reads_target=spec.call_type is LossCall
    )
    operands = {name: jnp.asarray(x) for name, x in operands.items()}
    # XLA would merge constant factors that are separate because their product is out of range.
    factors = {name: operands[name] for name in RANGE_FACTOR_NAMES if name in operands}
    operands |= jax.lax.optimization_barrier(factors)
    call = spec.bind_operands(operands)
    # Upcast outside the custom JVP, so that a half-precision gradient is rounded once, at the end.
    compute_dtype = jnp.float64 if call.is_float64 else jnp.float32
    operands = operands | {name: operands[name].astype(compute_dtype) for name in call.inputs}
    if spec.call_type is LinearCall:
        result, is_invalid = linear.evaluate(spec, max_chunk_rows, operands)
    else:
        loss, weight, is_invalid = evaluate_rows(call.with_operands(operands))
        result = array_api.reduce_loss(call, loss, weight)
    return result, is_invalid.any()
