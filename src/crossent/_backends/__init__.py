"""The backends that run a formula: CPU kernels, Triton kernels and array operations."""
