"""The linear losses as a scan over chunks of rows."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp

from crossent._adapters.jax.call_spec import CallSpec, Operands
from crossent._adapters.jax.derivatives import evaluate_rows, get_nonzero_tangents
from crossent._backends import array_api, array_api_linear
from crossent._backends.linear import MAX_CHUNK_ROWS, ScratchEstimate, select_chunk_size
from crossent._call import Array, LinearCall
from crossent._formulas.operands import CHUNKED_NAMES

# XLA materializes a product before adding it, so the weight's gradient is updated in blocks.
_WEIGHT_BLOCK_COUNT = 16


class _ScanConfig(NamedTuple):
    """The static arguments, which are fixed when the loss is called."""

    spec: CallSpec
    max_chunk_rows: int | None
    # JAX may trace a derivative rule after the caller's `default_matmul_precision` has exited.
    precision: str | None


def compute_max_chunk_rows(call: LinearCall, max_scratch_bytes: int) -> int:
    """Convert the memory bound to a row limit. `call` has the inputs before they are upcast.

    The factors are XLA's temporaries for the value and gradients on a CPU, with a margin.
    """
    operands, item_size = call.operands, 8 if call.is_float64 else 4
    class_count, feature_count = operands["weight"].shape
    fixed_items = 16 * prod(call.row_shape) + 24 * class_count + 2**17
    # Transposing the scan holds an accumulator and a product. `_sum_losses_jvp` needs neither.
    is_transposed = call.reduction == "none" or bool(call.extras)
    for name, transposed_copy_count in ("hidden", 1), ("weight", 2):
        # An upcast input adds its copy and its gradient's accumulator.
        is_upcast = operands[name].dtype.itemsize < item_size
        copy_count = transposed_copy_count * is_transposed + 2 * is_upcast
        fixed_items += copy_count * operands[name].size + operands[name].size // 8
    row_items = 64 + 4 * feature_count + (5 if "target" in operands else 4) * class_count
    estimate = ScratchEstimate(fixed_items * item_size, row_items * item_size)
    return min(estimate.get_max_rows(max_scratch_bytes), MAX_CHUNK_ROWS)


class _ChunkedRows:
    """A chunk is an array of row indices. Needed rows come first, so later chunks are skipped."""

    def __init__(self, config: _ScanConfig, operands: Operands) -> None:
        self.call: LinearCall = config.spec.bind_operands(operands)
        self.matmul = partial(jnp.matmul, precision=config.precision)
        self.row_count = prod(self.call.row_shape)
        # XLA holds about three arrays of the logits' size.
        item_size = 3 * operands["hidden"].dtype.itemsize
        self.chunk_size = select_chunk_size(
            self.call, self.row_count, item_size, max_rows=config.max_chunk_rows
        )
        self.row_checks = self._check_rows()
        self.is_needed = array_api_linear.find_needed_rows(self.call, self.row_checks).reshape(-1)
        self.chunks = self._split_indices(jnp.argsort(~self.is_needed, stable=True))

    def _split_indices(self, indices: Array) -> Array:
        """Pad the last chunk with an index that is out of range."""
        padding = 0, -self.row_count % self.chunk_size
        padded = jnp.pad(indices, padding, constant_values=self.row_count)
        return padded.reshape(-1, self.chunk_size)

    def _check_rows(self) -> array_api.Evaluation:
        """Compute each row's weight and validity, which do not depend on the logits."""
        call = self.call
        if "target" not in call.operands or self.row_count <= self.chunk_size:
            return array_api.evaluate(
                array_api_linear.build_counting_call(call), is_differentiated=False
            )

        # A soft target is checked by chunks, because XLA would hold temporaries of its size.
        @jax.checkpoint
        def check_chunk(chunk: Array) -> array_api.Evaluation:
            chunk_call = call.with_operands(call.operands | self._gather_rows(chunk, {}))
            chunk_call.shape, chunk_call.axis = (self.chunk_size, call.shape[-1]), 1
            counting_call = array_api_linear.build_counting_call(chunk_call)
            return array_api.evaluate(counting_call, is_differentiated=False)

        results = jax.lax.map(check_chunk, self._split_indices(jnp.arange(self.row_count)))
        return jax.tree.map(  # type: ignore[no-any-return]
            lambda x: x.reshape(-1)[: self.row_count].reshape(call.row_shape), results
        )

    def gather_chunk(self, chunk: Array) -> Operands:
        """Return the chunk's rows of each operand, and the mask "needed", false for padding."""
        return self._gather_rows(chunk, {"needed": self.is_needed})

    def _gather_rows(self, chunk: Array, flattened: Operands) -> Operands:
        operands, row_shape = self.call.operands, self.call.row_shape
        for name in CHUNKED_NAMES:
            if name in operands:
                shape = array_api_linear.get_broadcast_shape(name, operands[name], row_shape)
                broadcast = jnp.broadcast_to(operands[name], shape)
                flattened[name] = broadcast.reshape(self.row_count, *shape[len(row_shape) :])
        return {name: x.at[chunk].get(mode="fill", fill_value=0) for name, x in flattened.items()}

    def scan_chunks[Carry](
        self, step: Callable[[Carry, Array], tuple[Carry, list[Array]]], carry: Carry
    ) -> tuple[Carry, list[Array]]:
        """Return the last carry, and each of the step's results in the original row order."""
        # Under shard_map, both branches of the `cond` must vary over the same mesh axes.
        skipped_results = [
            jax.lax.full_like(x, -1 if x.dtype.kind == "i" else 0)
            for x in jax.eval_shape(step, carry, self.chunks[0])[1]
        ]

        def skip_chunk(carry: Carry, chunk: Array) -> tuple[Carry, list[Array]]:
            return carry, skipped_results

        @jax.checkpoint
        def step_if_needed(carry: Carry, chunk: Array) -> tuple[Carry, list[Array]]:
            return jax.lax.cond(self.is_needed[chunk[0]], step, skip_chunk, carry, chunk)  # type: ignore[no-any-return]

        carry, results = jax.lax.scan(step_if_needed, carry, self.chunks)
        inverse_order = jnp.argsort(self.chunks.reshape(-1))[: self.row_count]
        return carry, [x.reshape(-1)[inverse_order].reshape(self.call.row_shape) for x in results]


def _compute_row_results(config: _ScanConfig, operands: Operands) -> list[Array]:
    """Return the losses and the extras. Reverse mode recomputes the logits: four matmuls in all."""
    rows = _ChunkedRows(config, operands)

    def compute_results(chunk_operands: Operands) -> list[Array]:
        loss, _, *extras = array_api_linear.evaluate_chunk(
            rows.call, chunk_operands, evaluate_rows, rows.matmul
        )
        return [loss, *extras]

    if not rows.row_count:
        return compute_results({})
    return rows.scan_chunks(
        lambda _, chunk: (None, compute_results(rows.gather_chunk(chunk))), None
    )[1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_losses(config: _ScanConfig, operands: Operands) -> Array:
    return _compute_row_results(config, operands)[0].sum()


def _sum_losses_jvp(
    config: _ScanConfig, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[Array, Array]:
    """A sum's gradients need no cotangent, so one scan computes them too: three matmuls in all."""
    (operands,), nonzero_tangents = primals, get_nonzero_tangents(tangents[0])
    rows = _ChunkedRows(config, operands)
    if not rows.row_count or nonzero_tangents.keys() - set(rows.call.inputs):
        return jax.jvp(
            lambda x: _compute_row_results(config, operands | x)[0].sum(),
            ({name: operands[name] for name in nonzero_tangents},),
            (nonzero_tangents,),
        )

    def accumulate_gradients(gradients: Operands, chunk: Array) -> tuple[Operands, list[Array]]:
        call, chunk_operands, gradients = rows.call, rows.gather_chunk(chunk), dict(gradients)

        def compute_losses(logits: Array) -> Array:
            return array_api_linear.evaluate_logits(call, logits, chunk_operands, evaluate_rows)[0]

        logits = array_api_linear.compute_logits(call, chunk_operands, rows.matmul)
        losses, compute_vjp = jax.vjp(compute_losses, logits)
        (grad_logits,) = compute_vjp(jnp.ones_like(losses))
        if "hidden" in gradients:
            grad_hidden = rows.matmul(grad_logits, operands["weight"])
            grad_hidden = jnp.where(chunk_operands["needed"][:, None], grad_hidden, 0)
            gradients["hidden"] = gradients["hidden"].at[chunk].set(grad_hidden, mode="drop")
        if "weight" in gradients:
            hidden = array_api_linear.mask_hidden(call, chunk_operands)
            gradients["weight"] = _add_product(
                gradients["weight"], grad_logits, hidden, rows.matmul
            )
        if "bias" in gradients:
            gradients["bias"] += grad_logits.sum(0)
        return gradients, [losses]

    flattened = operands | {"hidden": operands["hidden"].reshape(rows.row_count, -1)}
    zeros = {name: jnp.zeros_like(flattened[name]) for name in nonzero_tangents}
    gradients, (losses,) = rows.scan_chunks(accumulate_gradients, zeros)
    products = (gradients[name].reshape(x.shape) * x for name, x in nonzero_tangents.items())
    return losses.sum(), sum(product.sum() for product in products)


_sum_losses.defjvp(_sum_losses_jvp, symbolic_zeros=True)


def _add_product(
    grad_weight: Array, grad_logits: Array, hidden: Array, matmul: array_api_linear.Matmul
) -> Array:
    """Return grad_weight + grad_logitsᵀ·hidden, without a second array of that size."""

    def update_block(total: Array, start: Array, size: int) -> Array:
        block = jax.lax.dynamic_slice_in_dim(total, start, size)
        block += matmul(jax.lax.dynamic_slice_in_dim(grad_logits, start, size, axis=1).T, hidden)
        return jax.lax.dynamic_update_slice_in_dim(total, block, start, axis=0)

    size, remainder = divmod(len(grad_weight), _WEIGHT_BLOCK_COUNT)
    grad_weight = jax.lax.fori_loop(
        0, _WEIGHT_BLOCK_COUNT, lambda i, total: update_block(total, i * size, size), grad_weight
    )
    return update_block(grad_weight, len(grad_weight) - remainder, remainder)


def _cast_to_common_varying_axes(operands: Operands) -> Operands:
    """Under shard_map, make each device compute its own term of a replicated operand's gradient.

    JAX then sums the terms once, outside the scan, whose steps a device may skip.
    """
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in operands.items()}
    axes = frozenset().union(*varying.values())
    return {
        name: jax.lax.pcast(x, tuple(axes - varying[name]), to="varying") if axes else x
        for name, x in operands.items()
    }


def evaluate(
    spec: CallSpec, max_chunk_rows: int | None, operands: Operands
) -> tuple[Array | tuple[Array, ...], Array]:
    """Return the result, and for each row whether it has an invalid value."""
    config = _ScanConfig(spec, max_chunk_rows, jax.config.jax_default_matmul_precision)
    operands = _cast_to_common_varying_axes(operands)
    rows = _ChunkedRows(config, operands)
    call, row_checks = rows.call, rows.row_checks
    nan_factor = jnp.where(row_checks.is_invalid, jnp.nan, 1)
    if call.reduction == "none" or call.extras:
        loss, *extras = _compute_row_results(config, operands)
    else:
        loss, extras, nan_factor = _sum_losses(config, operands), [], nan_factor.prod()
    loss = array_api.reduce_loss(call, loss * nan_factor, row_checks.weight)
    return (loss, *extras) if extras else loss, row_checks.is_invalid
