"""Generates a kernel's LLVM IR by running the formula on values that emit instructions.

`kernel` emits the loop over tiles of rows. `tile` implements the formulas' interface for one tile,
and `inner_reduction` and `outer_reduction` add the loops over the classes. `ir`, `memory`, `ops`
and `shuffle` are the vector primitives. Python control flow in this package runs at compile time;
only `builder.for_range`, `builder.if_then` and `builder.if_else` emit runtime control flow.
"""
