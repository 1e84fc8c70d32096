"""The linear losses of a chunk of rows as array operations, for a framework to differentiate.

A `chunk` maps each of the call's `CHUNKED_NAMES` to that operand's rows in the chunk, and "needed"
to their mask from `find_needed_rows`. An operand that it lacks is used whole.
"""

from collections.abc import Callable, Sequence

from crossent._backends import array_api
from crossent._call import Array, LinearCall, LossCall
from crossent._formulas.operands import PER_ROW_NAMES

# Returns an unreduced call's loss and weight, with the analytic gradients attached.
type Evaluate = Callable[[LossCall], Sequence[Array]]
# The framework's matrix product, with its precision fixed.
type Matmul = Callable[[Array, Array], Array]


def get_broadcast_shape(name: str, operand: Array, row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a chunked operand's shape with every row. Features and classes add a last axis."""
    return row_shape if name in PER_ROW_NAMES else (*row_shape, operand.shape[-1])


def _select_divisor(call: LinearCall) -> dict[str, Array]:
    """An unreduced call takes the divisor only to check it."""
    return {"divisor": call.operands["divisor"]} if "divisor" in call.operands else {}


def build_counting_call(call: LinearCall) -> LossCall:
    """Build the call that checks all targets and weights. Its loss is 0 only in ignored rows."""
    ops = array_api.ArrayContext(call).ops
    shape = (*call.row_shape, call.operands.get("all_classes", call.shape[-1]))
    placeholder = ops.namespace.broadcast_to(ops.to_compute_dtype(0.0), shape)
    # Kernels order their loops by the logits' strides, so a full-size target replaces the logits.
    logits = call.operands.get("target", placeholder)
    return call.build_logits_call(logits, _select_divisor(call), "counted_rows")


def find_needed_rows(call: LinearCall, counting: array_api.Evaluation) -> Array:
    """Return the mask of the counted rows and of those whose weight of 0 has a derivative.

    `counting` is the evaluation of `build_counting_call(call)`.
    """
    namespace, is_counted = array_api.ArrayContext(call).namespace, counting.loss != 0
    weight = call.operands.get("sample_weight")
    if weight is None or not namespace.isdtype(weight.dtype, "real floating"):
        return is_counted
    is_finite = namespace.all(namespace.isfinite(call.operands["hidden"]), axis=-1)
    return is_counted | ((weight == 0) & is_finite)


def evaluate_chunk(
    call: LinearCall, chunk: dict[str, Array], evaluate: Evaluate, matmul: Matmul
) -> list[Array]:
    """Return each row's loss, its weight, and the call's extras. An empty `chunk` is all rows."""
    if not chunk:
        counting = array_api.evaluate(build_counting_call(call), is_differentiated=False)
        chunk = {"needed": find_needed_rows(call, counting)}
    return evaluate_logits(call, compute_logits(call, chunk, matmul), chunk, evaluate)


def mask_hidden(call: LinearCall, chunk: dict[str, Array]) -> Array:
    """Return "hidden" with 0 in unneeded rows, whose NaN would reach the weight's gradient."""
    ops, is_needed = array_api.ArrayContext(call).ops, chunk["needed"][..., None]
    return ops.where(is_needed, ops.to_compute_dtype((call.operands | chunk)["hidden"]), 0.0)


def compute_logits(call: LinearCall, chunk: dict[str, Array], matmul: Matmul) -> Array:
    ops = array_api.ArrayContext(call).ops
    logits = matmul(mask_hidden(call, chunk), ops.to_compute_dtype(call.operands["weight"]).T)
    if "bias" in call.operands:
        bias = ops.to_compute_dtype(call.operands["bias"])
        logits = logits + ops.namespace.broadcast_to(bias, logits.shape)
    return ops.to_compute_dtype(logits)


def evaluate_logits(
    call: LinearCall, logits: Array, chunk: dict[str, Array], evaluate: Evaluate
) -> list[Array]:
    """Like `evaluate_chunk`, given the chunk's logits."""
    namespace, is_needed = array_api.ArrayContext(call).namespace, chunk["needed"]
    overrides = {name: x for name, x in chunk.items() if name not in ("hidden", "needed")}
    weight = (call.operands | chunk).get("sample_weight", is_needed)
    overrides["sample_weight"] = namespace.where(is_needed, weight, namespace.zeros_like(weight))
    overrides |= _select_divisor(call)
    loss, weight, *_ = evaluate(call.build_logits_call(logits, overrides, "softmax_cross_entropy"))
    results = [loss, weight]
    if "entropy" in call.extras:
        entropy = call.build_logits_call(logits, {"sample_weight": is_needed}, "softmax_entropy")
        results.append(evaluate(entropy)[0])
    if "prediction" in call.extras:
        argmax = namespace.argmax(logits, axis=-1)
        results.append(namespace.where(is_needed & ~namespace.isnan(loss), argmax, -1))
    return results
