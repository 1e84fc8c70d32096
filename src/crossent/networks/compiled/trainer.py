"""Allocate a network's buffers for the compiled loop, and run epochs."""

from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from crossent._backends.cpu.runtime.plan import Plan
from crossent._backends.cpu.runtime.scheduler import get_block_worker_address
from crossent._backends.cpu.runtime.thread_count import get_default_thread_count
from crossent._backends.cpu.runtime.thread_pool import get_thread_pool
from crossent._backends.layout import Layout
from crossent._formulas.context import get_gradient_name
from crossent.networks.compiled._activations import get_activation_index
from crossent.networks.compiled._gemm import (
    MIN_PARALLEL_MULTIPLICATIONS,
    PREFETCH_PADDING,
    Workers,
    compile_gemm_worker,
)
from crossent.networks.compiled._steps import LAYER_DTYPE, LoopConfig, compile_training_loop
from crossent.networks.compiled._vectors import VECTOR_BYTES
from crossent.networks.model import Examples, Network, Parameters

# Python handles SIGINT only between compiled calls, so limit the multiplications per call.
_MAX_MULTIPLICATIONS_PER_CALL = 200_000_000
_SAMPLE_ROWS = 256


class OptimizerSettings(NamedTuple):
    solver: str
    learning_rate: float
    batch_size: int
    # λ/n.
    decay: float


class AdamState(NamedTuple):
    """Adam's step count and first and second moments. Users' pickles name this class."""

    steps: int
    means: Parameters
    squares: Parameters


class Trainer:
    """Trains a copy of the network, and owns every array that the compiled loop addresses."""

    def __init__(
        self,
        network: Network,
        examples: Examples,
        settings: OptimizerSettings,
        adam: AdamState | None,
    ) -> None:
        self._network, self._examples = network, examples
        self._dtype = examples.inputs.dtype
        # Normalize over all rows, not per batch, so that weights also apply with batch_size=1.
        self._weights = (examples.weights / examples.weights.mean()).astype(self._dtype)
        self._batch_size = min(settings.batch_size, len(examples.rows))
        self._step_count = adam.steps if adam else 0
        self._buffers: list[NDArray[Any]] = []
        self._plans: dict[int, Plan] = {}

        weights = network.parameters.weights
        self._sizes = [len(weights[0]), *(matrix.shape[1] for matrix in weights)]
        outputs_match = examples.targets.shape[1:] in ((), (self._sizes[-1],))
        if examples.inputs.shape[1] != self._sizes[0] or not outputs_match:
            raise ValueError(f"The shapes of X and y do not match the layer sizes {self._sizes}.")
        vector_width = VECTOR_BYTES // self._dtype.itemsize
        self._widths = [-(-size // vector_width) * vector_width for size in self._sizes]
        count = sum((input_width + 1) * width for input_width, width in pairwise(self._widths))
        self._values, gradients, self._means, self._squares = self._allocate_aligned(4, count)
        self._store_parameters(self._values, network.parameters)
        if adam:
            self._store_parameters(self._means, adam.means)
            self._store_parameters(self._squares, adam.squares)

        self._layers = self._allocate_layers(gradients)
        last = self._layers[-1]
        self._loss_args = np.array([0, 0, last["outputs"], last["deltas"]], np.int64)
        is_large = count * self._batch_size >= MIN_PARALLEL_MULTIPLICATIONS
        thread_count = get_default_thread_count() if is_large else 1
        self._config = LoopConfig(
            Workers(
                compile_gemm_worker(self._dtype).address,
                get_thread_pool(thread_count),
                thread_count,
            ),
            get_activation_index(network.activation),
            float(settings.learning_rate),
            float(settings.decay),
            settings.solver == "adam",
            count,
            self._values.ctypes.data,
            gradients.ctypes.data,
            self._means.ctypes.data,
            self._squares.ctypes.data,
            examples.inputs.ctypes.data,
            self._sizes[0],
            self._allocate_offsets(max(*self._sizes, self._batch_size), 1),
            self._retain_buffer(np.ones(self._batch_size, self._dtype)),
            self._loss_args.ctypes.data,
            get_block_worker_address(),
        )
        self._run_steps = compile_training_loop(self._dtype, numba.typeof(self._config))

    def run_epoch(self, order: NDArray[np.intp], *, is_training: bool = True) -> float:
        """Run over the examples at the indices `order`, and return their mean cost."""
        examples, size = self._examples, self._batch_size
        offsets = np.zeros(len(order) + PREFETCH_PADDING, np.int64)
        offsets[: len(order)] = examples.rows[order] * examples.inputs.strides[0]
        targets = np.take(examples.targets, order, axis=0)
        weights = self._weights[order]
        max_batch_count = max(
            _MAX_MULTIPLICATIONS_PER_CALL // (len(self._values) * max(size, 32)), 1
        )
        first_row, total = 0, 0.0
        while remaining := len(order) - first_row:
            row_count = min(size, remaining)
            batch_count = min(remaining // row_count, max_batch_count)
            total += self._run_steps(
                self._dtype.type(0),
                self._config,
                self._layers,
                self._get_loss_plan(row_count).address,
                row_count,
                batch_count,
                offsets[first_row:].ctypes.data,
                targets[first_row:].ctypes.data,
                targets[0].nbytes,
                weights[first_row:].ctypes.data,
                weights.itemsize,
                self._step_count,
                is_training,
            )
            self._step_count += batch_count if is_training else 0
            first_row += row_count * batch_count
        return total / len(order)

    def estimate_cost(self) -> float:
        """Return the mean cost of evenly spaced examples, without updating the parameters."""
        count = len(self._weights)
        sample = np.arange(0, count, -(-count // _SAMPLE_ROWS))
        return self.run_epoch(sample, is_training=False) / float(self._weights[sample].mean())

    def get_network(self) -> Network:
        return self._network._replace(parameters=self._copy_parameters(self._values))

    def get_adam_state(self) -> AdamState | None:
        if not self._config.use_adam:
            return None
        return AdamState(
            self._step_count,
            self._copy_parameters(self._means),
            self._copy_parameters(self._squares),
        )

    def _retain_buffer(self, array: NDArray[Any]) -> int:
        self._buffers.append(array)
        return array.ctypes.data

    def _allocate_aligned(self, *shape: int) -> NDArray[Any]:
        """Allocate a zeroed array, aligned so that no vector crosses a cache line."""
        size = prod(shape) * self._dtype.itemsize
        raw = np.zeros(size + VECTOR_BYTES, np.uint8)
        padding = -self._retain_buffer(raw) % VECTOR_BYTES
        return raw[padding : padding + size].view(self._dtype).reshape(shape)

    def _allocate_offsets(self, count: int, step: int) -> int:
        stride = step * self._dtype.itemsize
        return self._retain_buffer(np.arange(count + PREFETCH_PADDING, dtype=np.int64) * stride)

    def _get_parameter_views(self, flat: NDArray[Any]) -> Parameters:
        """Return unpadded views of `flat`. The padding has zero gradient, so it remains zero."""
        views = Parameters([], [])
        shapes = zip(pairwise(self._sizes), pairwise(self._widths), strict=True)
        for (inputs, units), (input_width, width) in shapes:
            size = (input_width + 1) * width
            block, flat = flat[:size].reshape(-1, width), flat[size:]
            views.weights.append(block[:inputs, :units])
            views.biases.append(block[-1, :units])
        return views

    def _store_parameters(self, flat: NDArray[Any], parameters: Parameters) -> None:
        for view, array in zip(
            self._get_parameter_views(flat).list_arrays(), parameters.list_arrays(), strict=True
        ):
            view[...] = array

    def _copy_parameters(self, flat: NDArray[Any]) -> Parameters:
        return Parameters(
            *([view.copy() for view in views] for views in self._get_parameter_views(flat))
        )

    def _allocate_layers(self, gradients: NDArray[Any]) -> NDArray[Any]:
        layers = np.zeros(len(self._sizes) - 1, LAYER_DTYPE)
        layers["units"], layers["width"] = self._sizes[1:], self._widths[1:]
        names = "weights", "biases", "weight_gradient", "bias_gradient"
        groups = *self._get_parameter_views(self._values), *self._get_parameter_views(gradients)
        for name, views in zip(names, groups, strict=True):
            layers[name] = [view.ctypes.data for view in views]
        for layer, (input_width, width) in zip(layers, pairwise(self._widths), strict=True):
            layer["transposed"] = self._allocate_aligned(width, input_width).ctypes.data
            layer["outputs"] = self._allocate_aligned(self._batch_size, width).ctypes.data
            layer["deltas"] = self._allocate_aligned(self._batch_size, width).ctypes.data
            layer["row_offsets"] = self._allocate_offsets(self._batch_size, width)
        return layers

    def _get_loss_plan(self, row_count: int) -> Plan:
        """Return the loss kernel's plan for a batch, with operands in the order of `_loss_args`."""
        if row_count not in self._plans:
            shape = row_count, self._sizes[-1]
            dtype_name, size = self._dtype.name, self._dtype.itemsize
            if self._network.loss == "softmax":
                axis, target = 1, Layout("labels", "int64", (row_count,), (8,))
                weight = Layout("sample_weight", dtype_name, (row_count,), (size,))
            else:
                axis, target = None, Layout("target", "bool", shape, (shape[1], 1))
                weight = Layout("sample_weight", dtype_name, (row_count, 1), (size, size))
            logits = Layout("logits", dtype_name, shape, (self._widths[-1] * size, size))
            layouts = target, weight, logits, logits._replace(name=get_gradient_name("logits"))
            self._plans[row_count] = Plan(
                self._network.formula, shape, axis, layouts, allow_split=False
            )
        return self._plans[row_count]
