"""When the gradient matmuls run, and on how many rows and classes. This does not need Triton.

| Kind | Forward | Backward | Matmuls |
|---|---|---|---|
| "keep" | stores all of E | both gradients | 3 |
| "accumulate" | gradients in float32, by chunks of rows | scales them | 3 |
| "recompute" | statistics only | E again by blocks of classes, then both gradients | 4 |
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Literal, NamedTuple

from crossent._backends.layout import round_up

# Rows and classes in a tile of the first matmul.
TILE_ROWS, TILE_CLASSES = 128, 256
MAX_SPLIT_COUNT = 16
# The default size of a chunk of E. Accumulating the weight's gradient costs a pass over it for each
# chunk, and the other uses need only enough rows or classes to fill the device.
ACCUMULATED_CHUNK_BYTES, CHUNK_BYTES = 1_750_000_000, 900_000_000
# With shorter chunks, accumulating takes longer than a fourth matmul.
MIN_ACCUMULATED_ROWS = 1024
# Below this size of E, a second block's launches cost more than its memory is worth.
_MIN_DIVIDED_BYTES = 2**26
_PARTIAL_SUM_ELEMENTS, _STATISTICS_BYTES = 2**24, 2**26
# Tables and vectors with one entry for each row or class.
_BYTES_PER_ROW, _BYTES_PER_CLASS = 160, 16

Kind = Literal["keep", "accumulate", "recompute"]


class Problem(NamedTuple):
    row_count: int
    # That of the largest shard, so that all ranks select the same chunks.
    class_count: int
    feature_count: int
    item_size: int
    grad_input_names: tuple[str, ...]
    allowed_kinds: tuple[Kind, ...]
    # Whether the buffer of the weight's gradient may hold part of E until backward.
    can_reuse_gradient: bool
    statistic_count: int
    # Copies of operands whose layout the kernels cannot read.
    copied_bytes: int
    max_scratch_bytes: int | None


class Schedule(NamedTuple):
    kind: Kind
    chunk_row_count: int


def count_partial_sum_rows(row_count: int, feature_count: int) -> int:
    """The rows of the hidden gradient's float32 buffer, which has room for splitting its sums."""
    padded = round_up(row_count, 2 * TILE_ROWS)
    return max(padded, min(MAX_SPLIT_COUNT * padded, _PARTIAL_SUM_ELEMENTS // feature_count))


def count_separate_classes(problem: Problem, class_count: int) -> int:
    """How many leading classes keep E in a buffer of their own.

    The other classes keep theirs in the leading rows of the weight's gradient. Backward consumes
    that part first, while it writes only the trailing rows.
    """
    if not problem.can_reuse_gradient or "weight" not in problem.grad_input_names:
        return class_count
    elements = round_up(class_count, TILE_CLASSES) * problem.row_count
    if elements * problem.item_size < _MIN_DIVIDED_BYTES:
        return class_count
    needed = -(-elements // (problem.row_count + problem.feature_count))
    return min(round_up(needed, TILE_CLASSES), class_count)


def _estimate_forward_bytes(problem: Problem, row_count: int) -> int:
    """What every schedule needs: the tables, and one chunk's packed rows and tile statistics."""
    tables = _BYTES_PER_ROW * problem.row_count + _BYTES_PER_CLASS * problem.class_count
    tile_count = -(-problem.class_count // TILE_CLASSES)
    row_bytes = problem.feature_count * problem.item_size + 4 * problem.statistic_count * tile_count
    return problem.copied_bytes + tables + row_count * row_bytes


def _estimate_gradient_bytes(problem: Problem, row_count: int, class_count: int) -> int:
    """A block of E, the scaled rows and the hidden gradient's partial sums."""
    names, features = problem.grad_input_names, problem.feature_count
    elements = row_count * (round_up(class_count, TILE_CLASSES) + features * ("weight" in names))
    partial_sums = count_partial_sum_rows(row_count, features) * features * ("hidden" in names)
    return elements * problem.item_size + 4 * partial_sums


def _estimate_accumulate_bytes(problem: Problem, row_count: int) -> int:
    sizes = {"hidden": problem.row_count, "weight": problem.class_count}
    accumulator_rows = sum(sizes.get(name, 0) for name in problem.grad_input_names)
    return (
        _estimate_forward_bytes(problem, row_count)
        + _estimate_gradient_bytes(problem, row_count, problem.class_count)
        + 4 * accumulator_rows * problem.feature_count
    )


def _estimate_recompute_bytes(problem: Problem, class_count: int) -> int:
    forward_bytes = _estimate_forward_bytes(problem._replace(statistic_count=0), problem.row_count)
    return forward_bytes + _estimate_gradient_bytes(problem, problem.row_count, class_count)


def _select_size(
    problem: Problem, total: int, step: int, default: int, estimate: Callable[[int], int]
) -> int:
    """The size, at most `default`, of equal parts of `total` that fit. 0 if `step` does not."""
    max_size = max(default // step, 1) * step
    if problem.max_scratch_bytes is not None:
        sizes = range(step, min(max_size, round_up(total, step)) + 1, step)
        max_size = step * bisect_right(
            sizes, problem.max_scratch_bytes, key=lambda size: estimate(min(size, total))
        )
    return max_size and min(round_up(-(-total // -(-total // max_size)), step), total)


def select_block_class_count(problem: Problem) -> int:
    """The classes for which backward recomputes E at a time."""
    default = CHUNK_BYTES // (problem.row_count * problem.item_size)
    return _select_size(
        problem,
        problem.class_count,
        TILE_CLASSES,
        default,
        lambda size: _estimate_recompute_bytes(problem, size),
    )


def _select_accumulated_row_count(problem: Problem) -> int:
    chunk_bytes = ACCUMULATED_CHUNK_BYTES if "weight" in problem.grad_input_names else CHUNK_BYTES
    default = chunk_bytes // (round_up(problem.class_count, TILE_CLASSES) * problem.item_size)
    return _select_size(
        problem,
        problem.row_count,
        TILE_ROWS,
        max(default, 2 * MIN_ACCUMULATED_ROWS),
        lambda size: _estimate_accumulate_bytes(problem, size),
    )


def select_kind(problem: Problem) -> Kind:
    row_count, names, bound = problem.row_count, problem.grad_input_names, problem.max_scratch_bytes
    if bound is not None:
        minimum = _estimate_forward_bytes(problem, min(TILE_ROWS, row_count))
        if names:
            # A second backward recomputes whatever the schedule, so every call must be able to.
            minimum = max(minimum, _estimate_recompute_bytes(problem, TILE_CLASSES))
        if bound < minimum:
            raise ValueError(
                f"max_scratch_bytes is {bound}, but this call needs at least {minimum}."
            )

    if "keep" in problem.allowed_kinds:
        separate_count = count_separate_classes(problem, problem.class_count)
        if bound is None:
            # No more than "accumulate" would take, so that memory stops growing with the rows.
            limit = ACCUMULATED_CHUNK_BYTES + 4 * problem.class_count * problem.feature_count
            is_within_limit = row_count * separate_count * problem.item_size <= limit
        else:
            size = _estimate_gradient_bytes(problem, row_count, separate_count)
            is_within_limit = _estimate_forward_bytes(problem, row_count) + size <= bound
        if is_within_limit:
            return "keep"
    if "accumulate" in problem.allowed_kinds and (
        bound is None
        or _select_accumulated_row_count(problem) >= min(MIN_ACCUMULATED_ROWS, row_count)
    ):
        return "accumulate"
    return "recompute"


def select_schedule(problem: Problem) -> Schedule:
    kind = select_kind(problem)
    if kind == "keep":
        return Schedule(kind, problem.row_count)
    if kind == "accumulate":
        return Schedule(kind, _select_accumulated_row_count(problem))
    row_bytes = 4 * problem.statistic_count * -(-problem.class_count // TILE_CLASSES)
    size = _select_size(
        problem,
        problem.row_count,
        TILE_ROWS,
        _STATISTICS_BYTES // row_bytes,
        lambda size: _estimate_forward_bytes(problem, size),
    )
    return Schedule(kind, size)
