"""The chunk loop of the linear losses, which never holds more than a chunk of the logits.

For each chunk of rows: logits = hidden·weightᵀ + bias; the softmax kernel turns the logits into
grad_logits; grad_hidden = grad_logits·weight; and grad_weight += grad_logitsᵀ·hidden.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from crossent._backends import array_api
from crossent._backends.array_api_linear import build_counting_call, get_broadcast_shape
from crossent._backends.layout import round_up
from crossent._call import Array, LinearCall, LossCall
from crossent._formulas.context import format_dtype, get_gradient_name
from crossent._formulas.operands import CHUNKED_NAMES
from crossent._formulas.weighting import divide_by_weight

# Classes per matmul on the CPU, so that widened weights and partial products stay in the cache.
CLASS_BLOCK_SIZE = 1024
CHUNK_BYTES, MAX_CHUNK_ROWS = 75_000_000, 4096
# Tensor cores need matrix dimensions and row strides that are multiples of this many elements.
ALIGNMENT = 64


class ScratchEstimate(NamedTuple):
    """An upper bound on temporary memory: `fixed_bytes`, plus `row_bytes` per row of the chunk."""

    fixed_bytes: int
    row_bytes: int

    def get_max_rows(self, max_scratch_bytes: int) -> int:
        if max_scratch_bytes < (minimum := self.fixed_bytes + self.row_bytes):
            raise ValueError(
                f"max_scratch_bytes is {max_scratch_bytes}, but this call needs at least {minimum}."
            )
        return (max_scratch_bytes - self.fixed_bytes) // self.row_bytes


def select_chunk_size(
    call: LinearCall, row_count: int, item_size: int, scale: int = 1, max_rows: int | None = None
) -> int:
    """Return the row count of equal chunks. `scale` multiplies the default limits."""
    class_count = call.operands.get("largest_shard", call.shape[-1])
    row_bytes = class_count * item_size * (2 if "target" in call.operands else 1)
    # Each chunk reads the weight and its gradient, and too few rows would not amortize that.
    min_size = max(call.operands["weight"].shape[1] // 4, 1)
    max_size = min(max(CHUNK_BYTES * scale // row_bytes, min_size), MAX_CHUNK_ROWS * scale)
    max_size = max_size if max_rows is None else min(max_size, max_rows)
    if not row_count:
        return 1
    chunk_count = -(-row_count // max_size)
    return int(-(-row_count // chunk_count))


class LinearBackend(ABC):
    """The operations that the loop needs from a framework, beyond the array API."""

    # Whether values can be read without synchronization, so that ignored rows can be skipped.
    is_host = True
    # The `scale` of `select_chunk_size`.
    chunk_scale = 1

    def __init__(self, call: LinearCall) -> None:
        self.ops = array_api.ArrayContext(call).ops
        self.namespace = self.ops.namespace
        # The dtype of the matmuls' inputs, including grad_logits. The logits and the accumulated
        # gradients have the compute dtype.
        self.matmul_dtype = self.ops.compute_dtype

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.namespace.empty(shape, dtype=dtype, device=self.ops.device)

    @abstractmethod
    def write_outputs(self, call: LossCall, outputs: dict[str, Array]) -> None:
        """Evaluate an unreduced call into the named arrays."""

    @abstractmethod
    def write_product(self, a: Array, b: Array, out: Array, *, add: bool) -> None:
        """Compute out = a @ b, or out += a @ b with `add`."""


class LinearResult(NamedTuple):
    # The reduced loss, then the call's extras.
    results: list[Array]
    # In the compute dtype, and still to be multiplied by `scale`.
    gradients: list[Array]
    scale: Array


def evaluate_in_chunks(
    call: LinearCall,
    backend: LinearBackend,
    grad_input_names: Sequence[str],
    grad_outputs: dict[str, Array] | None = None,
) -> LinearResult:
    """`grad_outputs` are per-row upstream gradients, under their operand names."""
    ops, namespace, shape = backend.ops, backend.namespace, call.row_shape
    max_rows = None
    if "max_scratch_bytes" in call.operands:
        call = call.with_operands(dict(call.operands))
        max_bytes = call.operands.pop("max_scratch_bytes")
        max_rows = _estimate_scratch(call, backend, grad_input_names).get_max_rows(max_bytes)
    counts, weights = (backend.empty(shape, ops.compute_dtype) for _ in range(2))
    backend.write_outputs(build_counting_call(call), {"loss": counts, "row_weight": weights})

    is_counted = namespace.reshape(counts, (-1,)) != 0
    loop = _ChunkLoop(call, backend, grad_input_names, grad_outputs or {}, is_counted)
    loop.process_chunks(max_rows)
    loss, *extras = (namespace.reshape(values, shape) for values in loop.outputs.values())
    if extras:
        extras[-1] = namespace.astype(extras[-1], namespace.int64)
    divisor = ops.to_compute_dtype(array_api.compute_divisor(call, weights))
    scale = divide_by_weight(ops, 1.0, divisor)
    if loop.loss_scale is not None:
        scale = scale / loop.loss_scale
    if not backend.is_host:
        # An accelerator cannot raise, so its `counts` are NaN in rows with invalid input.
        zero_or_nan = 0 * counts
        loss, scale = loss + zero_or_nan, scale + zero_or_nan.sum()
    gradients = [
        namespace.reshape(loop.gradients[name], call.operands[name].shape)
        for name in grad_input_names
    ]
    results = [array_api.reduce_loss(call, loss, weights), *extras]
    return LinearResult(results, gradients, ops.to_compute_dtype(scale))


def _estimate_scratch(
    call: LinearCall, backend: LinearBackend, grad_input_names: Sequence[str]
) -> ScratchEstimate:
    """The estimate is equal on every rank of a sharded call, whose chunks must match."""
    operands, dtype = call.operands, backend.ops.compute_dtype
    item_size, row_count = _get_item_size(backend, dtype), prod(call.row_shape)
    class_count = round_up(operands.get("largest_shard", call.shape[-1]), ALIGNMENT)
    feature_count = operands["weight"].shape[1]
    sizes = {"hidden": row_count * feature_count, "weight": class_count * feature_count}
    # A gradient of the compute dtype is its own accumulator.
    fixed = sum(sizes.get(name, 0) for name in grad_input_names if operands[name].dtype != dtype)
    # Per-row masks, weights and indices; per-class vectors; NumPy's buffers.
    fixed += 16 * row_count + 8 * class_count + 2**16
    # A row's indices, and the copies of its hidden state and of that state's gradient.
    per_row = 64 + 6 * feature_count
    if _uses_blocks(call, backend):
        # Widened or packed blocks of the weight, and partial products.
        block_size = min(CLASS_BLOCK_SIZE, class_count)
        fixed += 5 * block_size * feature_count
        per_row += 2 * block_size
    class_bytes = _get_bytes_per_logit(backend, has_gradients=bool(grad_input_names))
    if "target" in operands:
        class_bytes += operands["target"].dtype.itemsize
    return ScratchEstimate(fixed * item_size, per_row * item_size + class_count * class_bytes)


def _get_item_size(backend: LinearBackend, dtype: object) -> int:
    return int(backend.namespace.finfo(dtype).bits) // 8


def _get_bytes_per_logit(backend: LinearBackend, *, has_gradients: bool) -> int:
    """Count the logit, and its gradient if that has another dtype and so cannot overwrite it."""
    dtypes = {backend.ops.compute_dtype}
    if has_gradients:
        dtypes.add(backend.matmul_dtype)
    return sum(_get_item_size(backend, dtype) for dtype in dtypes)


def _uses_blocks(call: LinearCall, backend: LinearBackend) -> bool:
    return backend.is_host or call.operands["weight"].dtype != backend.matmul_dtype


class _ChunkLoop:
    """Fills `outputs` and `gradients`, in which the row dimensions are flattened."""

    def __init__(
        self,
        call: LinearCall,
        backend: LinearBackend,
        grad_input_names: Sequence[str],
        grad_outputs: dict[str, Array],
        is_counted: Array,
    ) -> None:
        self.call, self.backend, self.is_counted = call, backend, is_counted
        self.namespace, dtype = backend.namespace, backend.ops.compute_dtype
        chunked = {name: call.operands[name] for name in CHUNKED_NAMES if name in call.operands}
        self.chunked_operands = chunked | grad_outputs
        self.weight = call.operands["weight"]
        row_count, (class_count, feature_count) = prod(call.row_shape), self.weight.shape
        self.outputs = {name: backend.empty((row_count,), dtype) for name in ("loss", *call.extras)}
        shapes = {
            "hidden": (row_count, feature_count),
            "weight": (class_count, feature_count),
            "bias": (class_count,),
        }
        self.gradients = {name: backend.empty(shapes[name], dtype) for name in grad_input_names}
        self.loss_scale = self._compute_loss_scale(grad_outputs) if grad_input_names else None

    def _compute_loss_scale(self, grad_outputs: dict[str, Array]) -> Array | None:
        """Return a factor that scales a float16 grad_logits to at most about 1024, else None."""
        if format_dtype(self.backend.matmul_dtype) != "float16" or not len(self.is_counted):
            return None
        ops, operands = self.backend.ops, self.call.operands
        bounds = (
            sum(abs(x) for x in grad_outputs.values())
            if grad_outputs
            else ops.to_compute_dtype(1.0)
        )
        bounds = bounds * abs(ops.to_compute_dtype(operands.get("sample_weight", 1.0)))
        is_counted = self.namespace.reshape(self.is_counted, self.call.row_shape)
        bound = ops.where(is_counted, bounds, 0.0).max()
        if "class_weight" in operands:
            bound = bound * abs(ops.to_compute_dtype(operands["class_weight"])).max()
        bound = ops.to_compute_dtype(bound / operands.get("temperature", 1.0))
        return 1024 / ops.where(bound > 0, bound, 1.0)

    def process_chunks(self, max_rows: int | None) -> None:
        backend, namespace, total_row_count = self.backend, self.namespace, len(self.is_counted)
        if backend.is_host:
            (row_indices,) = namespace.nonzero(self.is_counted)
        else:
            row_indices = namespace.arange(total_row_count, device=backend.ops.device)
        row_count = len(row_indices)
        for name, values in (self.outputs | self.gradients).items():
            # The first chunk overwrites the weight's gradient, and each chunk its own rows.
            if name == "bias" or row_count < (1 if name == "weight" else total_row_count):
                values[...] = -1 if name == "prediction" else 0
        item_size = _get_bytes_per_logit(backend, has_gradients=bool(self.gradients))
        size = select_chunk_size(self.call, row_count, item_size, backend.chunk_scale, max_rows)
        logits = grad_logits = self._allocate_chunk(size, backend.ops.compute_dtype)
        if self.gradients and backend.matmul_dtype != backend.ops.compute_dtype:
            grad_logits = self._allocate_chunk(size, backend.matmul_dtype)
        # Slices avoid gathers and scatters, which take longer than the matmuls of a few classes.
        can_slice = backend.is_host and self.call.row_shape == (row_count,)
        for start in range(0, row_count, size):
            span = slice(start, min(start + size, row_count))
            rows = span if can_slice else row_indices[span]
            count = span.stop - start
            self._process_chunk(rows, logits[:count], grad_logits[:count], is_first=start == 0)

    def _allocate_chunk(self, row_count: int, dtype: object) -> Array:
        class_count = len(self.weight)
        row_stride = class_count if self.backend.is_host else round_up(class_count, ALIGNMENT)
        return self.backend.empty((row_count, row_stride), dtype)[:, :class_count]

    def _gather_rows(self, rows: Array) -> dict[str, Array]:
        """Index each chunked operand by flat indices, or by a slice if the rows are 1-D."""
        # The indices are unraveled, because flattening a strided operand would copy all of it.
        shape, index = self.call.row_shape or (1,), [rows]
        for size in reversed(shape[1:]):
            index[:1] = index[0] // size, index[0] % size
        chunk = {}
        for name, x in self.chunked_operands.items():
            full_shape = get_broadcast_shape(name, x, shape)
            x = x if x.shape == full_shape else self.namespace.broadcast_to(x, full_shape)
            chunk[name] = x[tuple(index)]
        return chunk

    def _list_class_blocks(self) -> list[slice]:
        class_count = len(self.weight)
        if _uses_blocks(self.call, self.backend):
            starts = [*range(0, class_count, CLASS_BLOCK_SIZE)]
        else:
            # One aligned matmul, and one for the remaining classes.
            starts = [0, class_count - class_count % ALIGNMENT]
        return [slice(a, b) for a, b in pairwise([*starts, class_count]) if a < b]

    def _load_weight(self, block: slice) -> Array:
        return self.namespace.astype(self.weight[block], self.backend.matmul_dtype, copy=False)

    def _process_chunk(
        self, rows: slice | Array, logits: Array, grad_logits: Array, *, is_first: bool
    ) -> None:
        backend, namespace, gradients = self.backend, self.namespace, self.gradients
        chunk, is_view = self._gather_rows(rows), isinstance(rows, slice)
        # A view is copied, because its strides may make the matmuls slow.
        hidden = namespace.astype(chunk.pop("hidden"), backend.matmul_dtype, copy=is_view)
        if not backend.is_host:
            hidden = namespace.where(self.is_counted[rows][:, None], hidden, 0.0)
        for block in self._list_class_blocks():
            backend.write_product(hidden, self._load_weight(block).T, logits[:, block], add=False)
        if "bias" in self.call.operands:
            logits += backend.ops.to_compute_dtype(self.call.operands["bias"])

        outputs = {name: values[rows] for name, values in self.outputs.items()}
        derivatives = {get_gradient_name("logits"): grad_logits} if gradients else {}
        if self.loss_scale is not None:
            chunk["grad_output"] = chunk.get("grad_output", 1.0) * self.loss_scale
        backend.write_outputs(self.call.build_logits_call(logits, chunk), outputs | derivatives)

        if "hidden" in gradients:
            outputs["hidden"] = gradients["hidden"][rows]
        for block in self._list_class_blocks():
            grad_block = grad_logits[:, block]
            if "hidden" in gradients:
                weight = self._load_weight(block)
                backend.write_product(grad_block, weight, outputs["hidden"], add=block.start > 0)
            if "weight" in gradients:
                grad_weight = gradients["weight"][block]
                backend.write_product(grad_block.T, hidden, grad_weight, add=not is_first)
        if "bias" in gradients:
            gradients["bias"] += namespace.sum(grad_logits, axis=0, dtype=backend.ops.compute_dtype)
        if not is_view:
            for name, values in outputs.items():
                (self.outputs | gradients)[name][rows] = values
