"""Forward and backward of the linear losses, as sequences of launches for each schedule."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from crossent._backends.layout import round_up
from crossent._backends.triton.linear.config import Form
from crossent._backends.triton.linear.launches import Block, Chunk, Launches
from crossent._backends.triton.linear.numerics import LABEL_LOGIT
from crossent._backends.triton.linear.schedule import (
    TILE_CLASSES,
    Problem,
    count_partial_sum_rows,
    select_block_class_count,
    select_schedule,
)
from crossent._backends.triton.linear.state import (
    ROW_STATE_NAMES,
    Shard,
    State,
    allocate_tensors,
    get_gradient_layouts,
    get_state_layouts,
)
from crossent._call import LinearCall


def _get_kept_blocks(state: State, class_count: int) -> list[Block]:
    """The block inside the weight's gradient comes first: the other's result overwrites it."""
    row_count, separate_count = state["exponentials"].shape
    if "weight_buffer" not in state:
        return [Block(0, class_count, state["exponentials"])]
    row_stride = round_up(class_count - separate_count, TILE_CLASSES)
    buffer = state["weight_buffer"].as_strided((row_count, row_stride), (row_stride, 1))
    return [
        Block(separate_count, class_count - separate_count, buffer),
        Block(0, separate_count, state["exponentials"]),
    ]


def run_forward(
    call: LinearCall,
    problem: Problem,
    is_counted: Tensor,
    row_factors: Tensor,
    shard: Shard | None,
) -> tuple[dict[str, Tensor], State]:
    """Return each row's unweighted loss and extras, and the state.

    `row_factors` is the derivative of the result in each row's loss.
    """
    schedule = select_schedule(problem)
    state = allocate_tensors(call, get_state_layouts(call, problem, schedule.kind))
    state["row_factors"].copy_(row_factors)
    torch.cumsum(is_counted, 0, dtype=torch.int32, out=state["cumulative_counts"])
    launches, row_count, class_count = Launches(call, state), problem.row_count, call.shape[-1]
    launches.index_rows(call.operands["labels"].contiguous())
    if shard:
        shard.all_reduce(state["table"][int(LABEL_LOGIT) :])

    outputs = {name: state["table"].new_zeros(row_count) for name in ("loss", *call.extras[:-1])}
    if call.extras:
        outputs["prediction"] = state["table"].new_full((row_count,), -1, dtype=torch.int64)
    blocks = [Block(0, class_count, None)]
    if schedule.kind == "keep":
        blocks = _get_kept_blocks(state, class_count)
    elif schedule.kind == "accumulate":
        buffer = launches.hidden.new_empty(
            schedule.chunk_row_count, round_up(class_count, TILE_CLASSES)
        )
    # The entropy's upstream gradient is not known yet, and usually there is none.
    form: Form = "plain" if launches.form == "entropy" else launches.form
    for first_row in range(0, row_count, schedule.chunk_row_count):
        chunk = Chunk(first_row, min(schedule.chunk_row_count, row_count - first_row))
        if schedule.kind == "accumulate":
            blocks = [Block(0, class_count, buffer[: chunk.row_count])]
        _compute_chunk_losses(launches, chunk, blocks, outputs, shard)
        if schedule.kind == "accumulate" or (schedule.kind == "keep" and form == "plain"):
            coefficients = launches.compute_coefficients(chunk, form, state["row_factors"], None)
            _convert_to_gradient(launches, chunk, blocks, form, coefficients)
        if schedule.kind == "accumulate":
            gradients = {name: state[name] for name in problem.grad_input_names}
            _multiply_kept_blocks(launches, chunk, blocks, coefficients, gradients)
    return outputs, state


def _compute_chunk_losses(
    launches: Launches,
    chunk: Chunk,
    blocks: Sequence[Block],
    outputs: dict[str, Tensor],
    shard: Shard | None,
) -> None:
    packed_hidden, table = launches.gather_rows(chunk), launches.table
    shape = launches.statistic_count, chunk.row_count
    tile_statistics = table.new_empty(-(-launches.class_count // TILE_CLASSES), *shape)
    for block in blocks:
        launches.compute_exponentials(chunk, block, packed_hidden, tile_statistics=tile_statistics)
    launches.merge_statistics(chunk, tile_statistics)
    if shard:
        # Each rank's merged statistics are those of one large tile.
        rank_statistics = table.new_zeros(shard.rank_count, *shape)
        rank_statistics[shard.rank] = table[: shape[0], chunk.first_row :][:, : shape[1]]
        shard.all_reduce(rank_statistics)
        launches.merge_statistics(chunk, rank_statistics)
    if blocks[0].exponentials is None:
        launches.compute_losses(chunk, outputs, None)
        return
    retry_row_count = torch.zeros_like(launches.counted_row_count)
    launches.compute_losses(chunk, outputs, retry_row_count)
    for block in blocks:
        launches.compute_exponentials(
            chunk, block, packed_hidden, counted_row_count=retry_row_count
        )


def _convert_to_gradient(
    launches: Launches, chunk: Chunk, blocks: Sequence[Block], form: Form, coefficients: Tensor
) -> None:
    for block in blocks:
        if form != "plain":
            launches.transform_exponentials(chunk, block, coefficients)
        launches.write_exact_entries(chunk, block, form, coefficients)


def _multiply_blocks(
    launches: Launches,
    chunk: Chunk,
    blocks: Iterable[Block],
    coefficients: Tensor,
    gradients: State,
) -> None:
    """Compute the chunk's rows of the hidden gradient, and its part of the other two."""
    is_first_chunk = chunk.first_row == 0
    if "hidden" in gradients:
        buffer_rows = count_partial_sum_rows(chunk.row_count, launches.feature_count)
        partial_sums = launches.table.new_empty(buffer_rows, launches.feature_count)
    if "weight" in gradients:
        scaled_hidden = launches.gather_rows(chunk, coefficients)
    if "bias" in gradients and is_first_chunk:
        gradients["bias"].zero_()
    for index, block in enumerate(blocks):
        if "hidden" in gradients:
            launches.multiply_by_weight(chunk, block, partial_sums, add=index > 0)
        if "bias" in gradients:
            launches.add_bias_gradient(chunk, block, coefficients, gradients["bias"])
        if "weight" in gradients:
            launches.multiply_by_hidden(
                chunk, block, scaled_hidden, gradients["weight"], add=not is_first_chunk
            )
    if "hidden" in gradients:
        launches.scatter_rows(chunk, partial_sums, coefficients, gradients["hidden"])


def _multiply_kept_blocks(
    launches: Launches,
    chunk: Chunk,
    blocks: Sequence[Block],
    coefficients: Tensor,
    gradients: State,
) -> None:
    """One matmul after the other, so that their temporary buffers do not coexist."""
    for name, gradient in gradients.items():
        if name != "weight":
            _multiply_blocks(launches, chunk, blocks, coefficients, {name: gradient})
    # Last, because it overwrites the block that its buffer holds.
    if "weight" in gradients:
        _multiply_blocks(launches, chunk, blocks, coefficients, {"weight": gradients["weight"]})


def _recompute_blocks(
    launches: Launches, problem: Problem, chunk: Chunk, form: Form, coefficients: Tensor
) -> Iterator[Block]:
    """Yield each block of the logits' gradient, all in one buffer."""
    size, packed_hidden = select_block_class_count(problem), launches.gather_rows(chunk)
    buffer = packed_hidden.new_empty(chunk.row_count, round_up(size, TILE_CLASSES))
    for first_class in range(0, launches.class_count, size):
        block = Block(first_class, min(size, launches.class_count - first_class), buffer)
        launches.compute_exponentials(
            chunk, block, packed_hidden, coefficients=None if form == "plain" else coefficients
        )
        launches.write_exact_entries(chunk, block, form, coefficients)
        yield block


def run_backward(
    call: LinearCall,
    problem: Problem,
    state: State,
    grad_loss: Tensor,
    grad_entropy: Tensor | None,
    shard: Shard | None,
) -> list[Tensor]:
    """Return the gradients in `problem.grad_input_names`. This empties `state` of its buffers."""
    names, dtype = problem.grad_input_names, call.operands["hidden"].dtype
    scales: dict[str, Tensor | None] = dict.fromkeys(names)
    if grad_entropy is None and all(name in state for name in names):
        gradients = {name: state.pop(name) for name in names}
        # An ignored row's gradient stays 0 whatever its upstream gradient is.
        row_scales = torch.where(state["row_factors"] == 0, 0.0, grad_loss.reshape(-1))[:, None]
        scales = {name: row_scales if name == "hidden" else grad_loss for name in names}
    else:
        launches, chunk = Launches(call, state), Chunk(0, problem.row_count)
        form: Form = (
            "plain" if launches.form == "entropy" and grad_entropy is None else launches.form
        )
        if grad_entropy is not None:
            grad_entropy = (state["row_factors"] * grad_entropy.reshape(-1)).float()
        grad_loss = (state["row_factors"] * grad_loss.reshape(-1)).float()
        coefficients = launches.compute_coefficients(chunk, form, grad_loss, grad_entropy)
        # The two further terms need E without the cap's derivative.
        is_kept = "exponentials" in state and (form == "plain" or "softcap" not in call.operands)
        blocks = _get_kept_blocks(state, call.shape[-1]) if is_kept else []
        buffers = {"weight": state["weight_buffer"]} if "weight_buffer" in state else {}
        for name in state.keys() - ROW_STATE_NAMES:
            del state[name]
        unallocated = problem._replace(grad_input_names=tuple(n for n in names if n not in buffers))
        # The ranks' parts of the hidden gradient are summed before they are rounded.
        layouts = get_gradient_layouts(call, unallocated, torch.float32 if shard else dtype, dtype)
        gradients = allocate_tensors(call, layouts)
        gradients |= {name: buffer for name, buffer in buffers.items() if name in names}
        if is_kept:
            if form != "plain":
                _convert_to_gradient(launches, chunk, blocks, form, coefficients)
            _multiply_kept_blocks(launches, chunk, blocks, coefficients, gradients)
        else:
            recomputed = _recompute_blocks(launches, problem, chunk, form, coefficients)
            _multiply_blocks(launches, chunk, recomputed, coefficients, gradients)
    if shard and "hidden" in gradients:
        shard.all_reduce(gradients["hidden"])
    return [_round_gradient(gradients.pop(n), scales[n], call.operands[n]) for n in names]


def _round_gradient(gradient: Tensor, scale: Tensor | None, source: Tensor) -> Tensor:
    """Scale `gradient`, and return it with the dtype and shape of `source`."""
    gradient = gradient[..., : source.shape[-1]]
    if scale is None:
        return gradient.to(source.dtype).contiguous().view(source.shape)
    output = source.new_empty(gradient.shape)
    return torch.mul(gradient, scale, out=output).view(source.shape)
