"""Mini-batch training in compiled code.

`trainer` allocates the buffers and calls the loop in `_steps`. That loop consists of the matrix
multiplication in `_gemm`, the kernels in `_activations` and `_elementwise`, and the library's loss
kernels. Users' pickles name `trainer.AdamState`, so its module has no leading underscore.
"""
