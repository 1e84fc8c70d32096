"""The calls of `cases.py`, on tensors."""

import pytest
import torch
from cases import CALLS

parametrize_calls = pytest.mark.parametrize("name", CALLS)


def get_tensor_call(name, dtype=torch.float64):
    """Return the function and its tensors, of which the floating-point ones require gradients."""
    function, arrays = CALLS[name]
    tensors = [torch.tensor(array) for array in arrays]
    return function, [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in tensors]


def compute_loss_and_gradients(function, tensors):
    loss = function(*tensors)
    grad_output = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).reshape(loss.shape)
    return loss, torch.autograd.grad(loss, [x for x in tensors if x.requires_grad], grad_output)
