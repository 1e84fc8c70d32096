"""Everything that a generated kernel's source depends on."""

from typing import NamedTuple

from crossent._backends.triton.tiling import Tiling

# Entries of the float64 operand "saved". Each row's reduction results follow them.
TOTAL_WEIGHT_INDEX, INVALID_FLAG_INDEX, SAVED_HEADER_SIZE = 0, 1, 2
SAVED_SLOT_COUNT = 16


class Extent(NamedTuple):
    """A size or stride: `factor`, times a kernel argument if `is_variable`.

    The factor tells the compiler the divisibility that vector loads need.
    """

    factor: int
    is_variable: bool


class OperandSpec(NamedTuple):
    name: str
    # An element type, or "float" or "int" for an option that is passed by value.
    dtype: str
    class_stride: Extent
    # One for each row dimension, innermost first. A single one applies to the flat row index.
    row_strides: tuple[Extent, ...]
    # Whether its rows reach a 16-byte boundary at the same class as the primary operand's.
    is_coaligned: bool


class KernelSpec(NamedTuple):
    formula: str
    operands: tuple[OperandSpec, ...]
    primary_name: str
    is_float64: bool
    has_classes: bool
    class_count: Extent
    row_count: Extent
    # The sizes of all row dimensions but the outermost.
    inner_sizes: tuple[Extent, ...]
    tiling: Tiling
    # The operands to write, and which of "loss" and "weight" to sum over each program's rows.
    outputs: tuple[str, ...] = ()
    sums: tuple[str, ...] = ()
    # The results of this many passes are read from "saved" instead of being computed.
    loaded_pass_count: int = 0
    # Whether to write the results of the computed passes to "saved", and how many passes to save.
    saved_pass_count: int = 0
    # The number of partial sums of the total weight in "sums". With 0, "saved" has the total.
    weight_partial_count: int | None = None
    # Whether to validate `class_weight` and write the result to "saved".
    validates_class_weight: bool = False
    # Whether an output may alias an input, which other threads may still be reading.
    is_in_place: bool = False
