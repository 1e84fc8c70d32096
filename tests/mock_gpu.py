"""Running the Triton kernels on CPU tensors: under the interpreter, or only to compile them."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from crossent._adapters.torch import devices

# Few enough multiprocessors for the interpreter, and coprime to the tests' tile counts.
_DEVICE_PROPERTIES = SimpleNamespace(major=9, multi_processor_count=5)


def _widen_bfloat16(handle):
    if handle.dtype != tl.bfloat16:
        return handle.data
    return (handle.data.astype(np.uint32) << 16).view(np.float32)


def _create_dot(builder, a, b, accumulator, *options):
    product = _widen_bfloat16(a) @ _widen_bfloat16(b)
    return interpreter.TensorHandle(product + accumulator.data, tl.float32)


def _add_to_descriptor(descriptor, offsets, value):
    descriptor.store(offsets, descriptor.load(offsets) + value)


def _create_fp_trunc(builder, source, dtype):
    if dtype.scalar != tl.bfloat16:
        return builder.cast_impl(source, dtype)
    rounded = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)


_call_device_function = interpreter.InterpretedFunction.__call__
_patched_modules = set()


def _call_without_repatching(function, *arguments, **options):
    """The interpreter patches all of `triton.language` in every call, which doubles its time."""
    if function.fn.__module__ in _patched_modules:
        return function.rewrite()(*arguments, **options)
    _patched_modules.add(function.fn.__module__)
    return _call_device_function(function, *arguments, **options)


def mock_cuda_dispatch():
    """Return a context manager under which CPU tensors take the routes of an H100."""
    replacements = [
        (torch.Tensor, "is_cpu", property(lambda tensor: False)),
        (devices, "has_kernels", lambda tensor: True),
        (torch.cuda, "get_device_properties", lambda device: _DEVICE_PROPERTIES),
    ]
    if triton.knobs.runtime.interpret:
        # What the interpreter lacks. It also truncates to bfloat16, where the hardware rounds.
        replacements += [
            (interpreter.InterpretedFunction, "__call__", _call_without_repatching),
            (libdevice, "fast_dividef", lambda a, b: a / b),
            (interpreter.InterpreterBuilder, "create_dot", _create_dot),
            (interpreter.InterpreterBuilder, "create_fp_trunc", _create_fp_trunc),
            (tl.core.tensor_descriptor_base, "atomic_add", _add_to_descriptor),
        ]
    patches = ExitStack()
    for replacement in replacements:
        patches.enter_context(mock.patch.object(*replacement))
    return patches
