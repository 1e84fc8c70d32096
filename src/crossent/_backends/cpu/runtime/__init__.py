"""Selects, compiles and runs kernels.

`tiling` selects a `KernelSpec`, `compile` compiles it, and `plan` divides the rows into blocks.
`scheduler` runs a plan's blocks on `thread_pool`. `launch` is the entry point for Python, and
`xla_ffi` is the one for XLA.

Compiled code passes structures as the address of an array of 64-bit *slots*, and the constants that
name its fields are indices into that array.
"""
