"""The calling convention of a kernel: `void kernel(int64 *args)`.

One call processes a range of rows that have a constant stride. The constants here are indices into
`args`, whose 64-bit slots hold integers, addresses or the bits of a float64.
"""

# Inputs. `IS_FIRST_RANGE` is 1 if the range starts at the call's first row.
ROW_COUNT, CLASS_COUNT, ROWS_PER_ITERATION, SEGMENT_LENGTH = range(4)
STAGE, IS_FIRST_RANGE, TOTAL_WEIGHT, HEAP_SCRATCH = range(4, 8)

# Float64 totals that the kernel adds to. `INVALID` is nonzero if an input value is invalid, and
# `UNFINISHED` is nonzero if a split kernel needs another stage.
LOSS, WEIGHT, INVALID, UNFINISHED = range(8, 12)
FIRST_TOTAL, TOTAL_COUNT = LOSS, 4

# Each operand has three slots. `DATA` is an array's address or an option's value, and the strides
# are in bytes.
FIRST_OPERAND, SLOTS_PER_OPERAND = 12, 3
DATA, ROW_STRIDE, CLASS_STRIDE = range(SLOTS_PER_OPERAND)

MAX_OPERANDS = 32
SLOT_COUNT = FIRST_OPERAND + SLOTS_PER_OPERAND * MAX_OPERANDS
