"""One method for each kernel of the linear losses, which passes it one call's operands."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crossent._backends.layout import round_up
from crossent._backends.triton.launch import launch_kernel
from crossent._backends.triton.linear import elementwise, matmuls, packing, statistics
from crossent._backends.triton.linear.config import (
    Form,
    count_statistics,
    get_form,
    to_readable_rows,
)
from crossent._backends.triton.linear.numerics import COEFFICIENT_COUNT, ROW_SCALE
from crossent._backends.triton.linear.schedule import TILE_CLASSES, TILE_ROWS
from crossent._call import LinearCall
from crossent._formulas.logit_transform import can_subtract_capped_logits

# The depth of a matmul's step, and the classes that the first one's epilogue takes at a time.
_STEP, _PART = 64, 64
# The row tiles that run together in each matmul.
_GROUPS = {"exponentials": 16, "hidden": 8, "weight": 8}
_MATMUL_OPTIONS = {"num_warps": 8, "num_stages": 3}


class Chunk(NamedTuple):
    """A range of packed rows."""

    first_row: int
    row_count: int


class Block(NamedTuple):
    """A range of classes, and its E for one chunk, with rows padded to whole tiles."""

    first_class: int
    class_count: int
    exponentials: Any

    @property
    def classes(self) -> slice:
        return slice(self.first_class, self.first_class + self.class_count)

    def create_descriptor(self, *tile_shape: int) -> TensorDescriptor:
        shape, strides = [len(self.exponentials), self.class_count], self.exponentials.stride()
        return TensorDescriptor(self.exponentials, shape, list(strides), list(tile_shape))


def _create_descriptor(matrix: Tensor, *tile_shape: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, list(tile_shape))


def _count_blocks(size: int, block_size: Any) -> int:
    return -(-size // int(block_size))


class Launches:
    """`state` has the tensors "cumulative_counts", "source_rows", "packed_labels" and "table"."""

    def __init__(self, call: LinearCall, state: dict[str, Tensor]) -> None:
        operands = call.operands
        self.hidden, self.weight = (to_readable_rows(operands[n]) for n in ("hidden", "weight"))
        self.row_count, self.feature_count = self.hidden.shape
        self.class_count, self.first_class = len(self.weight), operands.get("first_class", 0)
        self.total_class_count = operands.get("all_classes", self.class_count)
        self.cumulative_counts, self.table = state["cumulative_counts"], state["table"]
        self.source_rows, self.packed_labels = state["source_rows"], state["packed_labels"]
        self.counted_row_count = self.cumulative_counts[-1:]
        self.device = self.hidden.device
        self.program_count = torch.cuda.get_device_properties(self.device).multi_processor_count

        self.form = get_form(call)
        cap = "difference" if can_subtract_capped_logits(operands) else "product"
        self.softmax_options = {
            "softcap": operands.get("softcap", 1.0),
            "inverse_temperature": 1 / operands.get("temperature", 1.0),
            "CAP": cap if "softcap" in operands else "none",
        }
        self.loss_options = {
            name: operands.get(name, 0.0) for name in ("label_smoothing", "z_loss")
        }
        self.loss_options["class_weight_scale"] = operands.get("class_weight_scale")
        self.statistic_count, self.has_prediction = count_statistics(call), bool(call.extras)

        self.has_bias = "bias" in operands
        # The mask's branch also keeps Triton 3.6 from spilling in the soft cap's epilogue.
        is_padded = self.has_bias or self.class_count % TILE_CLASSES or "softcap" in operands
        self.bias = self._pad_classes(operands.get("bias", 0.0), -inf) if is_padded else None
        self.class_weight = self.smoothing_weight = None
        if "class_weight" in operands:
            self.class_weight = operands["class_weight"].float().contiguous()
        if self.form == "smoothing":
            weights = (
                1.0
                if self.class_weight is None
                else self.class_weight[self.first_class :][: self.class_count]
            )
            self.smoothing_weight = self._pad_classes(weights, 0.0)
        # Of the two gradient tiles that the tensor cores are fastest on, the one with less padding.
        is_wide = round_up(self.feature_count, 256) <= 1.03 * round_up(self.feature_count, 128)
        self.tile_height, self.tile_features = (128, 256) if is_wide else (256, 128)

    def _launch_kernel(
        self, kernel: Any, program_count: int, *arguments: Any, **options: Any
    ) -> None:
        launch_kernel(kernel, self.device, program_count, *arguments, **options)

    def _pad_classes(self, values: Tensor | float, padding: float) -> Tensor:
        padded = self.table.new_full((round_up(self.class_count, TILE_CLASSES),), padding)
        padded[: self.class_count] = values
        return padded

    def index_rows(self, labels: Tensor) -> None:
        self._launch_kernel(
            packing.index_rows,
            _count_blocks(self.row_count, packing.INDEX_ROWS),
            self.hidden,
            self.weight,
            self.bias,
            labels,
            self.cumulative_counts,
            self.source_rows,
            self.packed_labels,
            self.table,
            self.hidden.stride(0),
            self.weight.stride(0),
            self.row_count,
            self.first_class,
            self.class_count,
            self.feature_count,
        )

    def gather_rows(self, chunk: Chunk, coefficients: Tensor | None = None) -> Tensor:
        output = self.hidden.new_empty(chunk.row_count, self.feature_count)
        self._launch_kernel(
            packing.gather_rows,
            _count_blocks(chunk.row_count, packing.BLOCK_ROWS),
            self.hidden,
            output,
            None if coefficients is None else coefficients[int(ROW_SCALE)],
            self.source_rows,
            self.counted_row_count,
            self.hidden.stride(0),
            *chunk,
            self.feature_count,
        )
        return output

    def compute_exponentials(
        self,
        chunk: Chunk,
        block: Block,
        packed_hidden: Tensor,
        *,
        tile_statistics: Tensor | None = None,
        coefficients: Tensor | None = None,
        counted_row_count: Tensor | None = None,
    ) -> None:
        has_statistics = tile_statistics is not None
        is_plain = not has_statistics and coefficients is None
        weights = None if is_plain else self.smoothing_weight
        self._launch_kernel(
            matmuls.compute_exponentials,
            self.program_count,
            _create_descriptor(packed_hidden, TILE_ROWS, _STEP),
            _create_descriptor(self.weight[block.classes], TILE_CLASSES, _STEP),
            None if block.exponentials is None else block.create_descriptor(TILE_ROWS, _PART),
            tile_statistics,
            coefficients,
            None if self.bias is None else self.bias[block.first_class :],
            None if weights is None else weights[block.first_class :],
            self.table,
            self.counted_row_count if counted_row_count is None else counted_row_count,
            *chunk,
            self.row_count,
            block.first_class,
            block.class_count,
            self.total_class_count,
            self.feature_count,
            FORM="plain" if is_plain else self.form,
            STATISTIC_COUNT=self.statistic_count if has_statistics else 0,
            HAS_BIAS=self.has_bias,
            HAS_PREDICTION=self.has_prediction and has_statistics,
            PART=_PART,
            GROUP=_GROUPS["exponentials"],
            **self.softmax_options,
            **_MATMUL_OPTIONS,
        )

    def merge_statistics(self, chunk: Chunk, tile_statistics: Tensor) -> None:
        self._launch_kernel(
            statistics.merge_statistics,
            _count_blocks(chunk.row_count, statistics.MERGED_ROWS),
            tile_statistics,
            self.table,
            self.counted_row_count,
            *chunk,
            self.row_count,
            len(tile_statistics),
            FORM=self.form,
            STATISTIC_COUNT=self.statistic_count,
            HAS_PREDICTION=self.has_prediction,
            **self.softmax_options,
        )

    def compute_losses(
        self, chunk: Chunk, outputs: dict[str, Tensor], retry_row_count: Tensor | None
    ) -> None:
        self._launch_kernel(
            statistics.compute_losses,
            _count_blocks(chunk.row_count, statistics.BLOCK_ROWS),
            self.table,
            self.source_rows,
            self.packed_labels,
            self.class_weight,
            outputs["loss"],
            outputs.get("entropy"),
            outputs.get("prediction"),
            self.counted_row_count,
            retry_row_count,
            *chunk,
            self.row_count,
            self.total_class_count,
            FORM=self.form,
            **self.softmax_options,
            **self.loss_options,
        )

    def compute_coefficients(
        self, chunk: Chunk, form: Form, grad_loss: Tensor, grad_entropy: Tensor | None
    ) -> Tensor:
        coefficients = self.table.new_empty(COEFFICIENT_COUNT, chunk.row_count)
        self._launch_kernel(
            statistics.compute_coefficients,
            _count_blocks(chunk.row_count, statistics.BLOCK_ROWS),
            self.table,
            self.source_rows,
            self.packed_labels,
            self.class_weight,
            grad_loss,
            grad_entropy,
            coefficients,
            self.counted_row_count,
            *chunk,
            self.row_count,
            self.total_class_count,
            FORM=form,
            **self.softmax_options,
            **self.loss_options,
        )
        return coefficients

    def transform_exponentials(self, chunk: Chunk, block: Block, coefficients: Tensor) -> None:
        row_stride, weights = block.exponentials.stride(0), self.smoothing_weight
        block_count = _count_blocks(row_stride, elementwise.TRANSFORM_CLASSES)
        self._launch_kernel(
            elementwise.transform_exponentials,
            chunk.row_count * block_count,
            block.exponentials,
            coefficients,
            None if weights is None else weights[block.first_class :],
            self.counted_row_count,
            row_stride,
            *chunk,
            FORM=self.form,
        )

    def write_exact_entries(
        self, chunk: Chunk, block: Block, form: Form, coefficients: Tensor
    ) -> None:
        self._launch_kernel(
            elementwise.write_exact_entries,
            _count_blocks(chunk.row_count, elementwise.ENTRY_ROWS),
            block.exponentials,
            coefficients,
            self.table,
            self.packed_labels,
            self.counted_row_count,
            block.exponentials.stride(0),
            *chunk,
            self.row_count,
            self.first_class + block.first_class,
            block.class_count,
            FORM=form,
        )

    def add_bias_gradient(
        self, chunk: Chunk, block: Block, coefficients: Tensor, grad_bias: Tensor
    ) -> None:
        self._launch_kernel(
            elementwise.add_bias_gradient,
            _count_blocks(block.class_count, elementwise.BIAS_CLASSES),
            block.exponentials,
            coefficients,
            grad_bias[block.classes],
            self.counted_row_count,
            block.exponentials.stride(0),
            *chunk,
            block.class_count,
        )

    def multiply_by_weight(
        self, chunk: Chunk, block: Block, partial_sums: Tensor, *, add: bool
    ) -> None:
        self._launch_kernel(
            matmuls.multiply_by_weight,
            self.program_count,
            block.create_descriptor(self.tile_height, _STEP),
            _create_descriptor(self.weight[block.classes], _STEP, self.tile_features),
            _create_descriptor(partial_sums, self.tile_height, self.tile_features // 2),
            self.counted_row_count,
            *chunk,
            len(partial_sums) // self.tile_height,
            block.class_count,
            self.feature_count,
            ADD=add,
            GROUP=_GROUPS["hidden"],
            **_MATMUL_OPTIONS,
        )

    def scatter_rows(
        self, chunk: Chunk, partial_sums: Tensor, coefficients: Tensor, grad_hidden: Tensor
    ) -> None:
        self._launch_kernel(
            packing.scatter_rows,
            _count_blocks(chunk.row_count, packing.BLOCK_ROWS),
            partial_sums,
            grad_hidden,
            coefficients[int(ROW_SCALE)],
            self.source_rows,
            self.counted_row_count,
            *chunk,
            len(partial_sums) // self.tile_height,
            self.program_count,
            self.feature_count,
            TILE_ROWS=self.tile_height,
            TILE_FEATURES=self.tile_features,
        )

    def multiply_by_hidden(
        self, chunk: Chunk, block: Block, scaled_hidden: Tensor, grad_weight: Tensor, *, add: bool
    ) -> None:
        self._launch_kernel(
            matmuls.multiply_by_hidden,
            self.program_count,
            block.create_descriptor(_STEP, self.tile_height),
            _create_descriptor(scaled_hidden, _STEP, self.tile_features),
            _create_descriptor(
                grad_weight[block.classes], self.tile_height, self.tile_features // 2
            ),
            self.counted_row_count,
            *chunk,
            block.class_count,
            self.feature_count,
            ADD=add,
            GROUP=_GROUPS["weight"],
            **_MATMUL_OPTIONS,
        )
