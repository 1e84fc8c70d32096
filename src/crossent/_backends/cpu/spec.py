"""The compile-time parameters of a kernel. Equal specs share one compiled kernel."""

from typing import Literal, NamedTuple

# The capacity of one scratch buffer on the stack, in elements.
STACK_SCRATCH_ELEMENTS = 8192
# The number of scratch buffers that each thread has on the heap.
HEAP_SCRATCH_BUFFERS = 10
# The number of partial reduction results that each segment of a split row can store.
PARTIALS_PER_SEGMENT = 24
# The capacity of the buffer into which short elementwise rows are packed, in elements.
PACK_BUFFER_ELEMENTS = 2048

# How the elements of consecutive lanes are arranged in memory:
#   contiguous   Adjacent.
#   broadcast    All lanes read one element.
#   strided      Any other constant stride.
#   transposed   Lanes are rows, but classes are adjacent, so a tile is transposed into scratch.
#   interleaved  Like transposed, and the rows are adjacent too, with a static class count.
type Access = Literal["contiguous", "broadcast", "strided", "transposed", "interleaved"]


class OperandSpec(NamedTuple):
    name: str
    # An array's dtype name, or "float" or "int" for an option that is passed by value.
    storage_dtype: str
    access: Access = "broadcast"
    # Whether the operand is copied to a contiguous buffer (see `KernelSpec.packs_rows`).
    is_packed: bool = False

    @property
    def is_by_value(self) -> bool:
        return self.storage_dtype in ("float", "int")


class KernelSpec(NamedTuple):
    formula: str
    is_float64: bool
    # Whether the kernel only sums the rows' weights, which a mean's gradient is divided by.
    weights_only: bool
    operands: tuple[OperandSpec, ...] = ()
    # The axis that vector lanes run along. An elementwise loss has no classes and uses "elements".
    vector_axis: Literal["classes", "rows", "elements"] = "elements"
    # The number of registers processed per loop iteration.
    unroll_factor: int = 1
    # For vector_axis="rows": whether rows are so short that sums need no float64 accumulator.
    has_short_rows: bool = False
    # For vector_axis="rows": whether to prefetch later rows. With few rows, they are another
    # thread's.
    prefetch_rows: bool = False
    # The class count that the kernel is specialized for, or 0 if it is a runtime argument.
    static_class_count: int = 0
    # For vector_axis="elements": whether the elements are in short non-contiguous rows, which are
    # packed. The kernel's class count is then the row length.
    packs_rows: bool = False
    # Where expensive per-class expressions are cached between passes. None recomputes them.
    scratch_location: Literal["stack", "heap"] | None = None
    # Whether each row is split into segments that different threads can process.
    is_split: bool = False

    @property
    def item_size(self) -> int:
        """The size of the compute dtype in bytes."""
        return 8 if self.is_float64 else 4

    @property
    def register_width(self) -> int:
        """The lanes in 64 bytes. Without AVX-512, LLVM uses two or four hardware registers."""
        return 64 // self.item_size

    @property
    def tile_width(self) -> int:
        """The lanes of a per-row value, which is the maximum number of rows in a tile."""
        return self.register_width * (1 if self.vector_axis == "classes" else self.unroll_factor)
