"""Wrap a loss as a step that returns its value and gradient, in each framework."""

import torch


def create_autograd_step(loss, logits, *other_arrays):
    logits = torch.from_numpy(logits).requires_grad_()
    other_arrays = [torch.from_numpy(array) for array in other_arrays]

    def run_step():
        logits.grad = None
        value = loss(logits, *other_arrays)
        value.backward()
        return value.data, logits.grad

    return run_step


def compile_static(loss):
    torch.compiler.reset()
    return torch.compile(loss, dynamic=False)


def create_jax_step(loss, *arrays):
    import jax

    function = jax.jit(jax.value_and_grad(loss))
    arrays = [jax.numpy.asarray(array) for array in arrays]

    def run_step():
        value, gradient = function(*arrays)
        return value, gradient.block_until_ready()

    return run_step
