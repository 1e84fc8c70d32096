"""Triton kernels for CUDA tensors.

Row losses: `tracing` records a formula as a `graph`, `codegen` prints that as Triton source for the
tile shape that `tiling` selects, and `plan` caches the launches of a call. `linear` holds the
matmul kernels of the linear losses.
"""
