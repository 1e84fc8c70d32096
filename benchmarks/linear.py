"""The linear loss with its gradients, at the size of GPT-2's head, in float32. Linux only."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from harness import (
    check_agreement,
    format_milliseconds,
    measure_median_times,
    measure_peak_bytes,
    print_header,
    print_row,
)

import crossent as ce

TOKEN_COUNT, FEATURE_COUNT, CLASS_COUNT = 2048, 768, 50_257
LOSSES = {
    "crossent": ce.linear_cross_entropy,
    "plain PyTorch": lambda hidden, weight, labels: F.cross_entropy(hidden @ weight.T, labels),
    "PyTorch's chunked path": partial(
        F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions()
    ),
}


def create_inputs(token_count=TOKEN_COUNT, ignored_fraction=0.0):
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((token_count, FEATURE_COUNT), np.float32)
    weight = rng.standard_normal((CLASS_COUNT, FEATURE_COUNT), np.float32) / np.float32(
        FEATURE_COUNT**0.5
    )
    labels = rng.integers(CLASS_COUNT, size=token_count)
    labels[rng.permutation(token_count)[: int(token_count * ignored_fraction)]] = -100
    return hidden, weight, labels


def create_autograd_step(loss, hidden, weight, labels):
    hidden, weight = (torch.from_numpy(x).requires_grad_() for x in (hidden, weight))

    def run_step():
        hidden.grad = weight.grad = None
        value = loss(hidden, weight, torch.from_numpy(labels))
        value.backward()
        return value.data, hidden.grad, weight.grad

    return run_step


def create_numpy_step(*arrays):
    def run_step():
        value, gradients = ce.value_and_grad(ce.linear_cross_entropy)(*arrays)
        return value, *gradients

    return run_step


def create_jax_step(loss, *arrays):
    import jax

    function, arrays = jax.jit(jax.value_and_grad(loss, (0, 1))), jax.device_put(arrays)
    return lambda: jax.block_until_ready(jax.tree.leaves(function(*arrays)))


def compute_optax_loss(hidden, weight, labels):
    import optax

    return optax.softmax_cross_entropy_with_integer_labels(hidden @ weight.T, labels).mean()


def create_matmul_step(library, hidden, weight):
    """The three unchunked matmuls alone, into preallocated outputs."""
    shapes = (TOKEN_COUNT, CLASS_COUNT), hidden.shape, weight.shape
    arrays = hidden, weight, *(np.ones(shape, np.float32) for shape in shapes)
    hidden, weight, logits, grad_hidden, grad_weight = map(library.asarray, arrays)

    def run_step():
        library.matmul(hidden, weight.T, out=logits)
        library.matmul(logits, weight, out=grad_hidden)
        library.matmul(logits.T, hidden, out=grad_weight)

    return run_step


def print_comparison(case, implementations, matmul_step=None):
    check_agreement(implementations)
    times = measure_median_times(
        implementations | ({"three matmuls alone": matmul_step} if matmul_step else {}), rounds=3
    )
    for name, seconds in times.items():
        print_row(case, name, format_milliseconds(seconds), f"{seconds / times['crossent']:.2f}")


def measure_scratch_megabytes(name, token_count):
    def create_step(arrays):
        return (
            create_numpy_step(*arrays)
            if name == "NumPy"
            else create_autograd_step(LOSSES[name], *arrays)
        )

    create_step(create_inputs(64))()
    arrays = create_inputs(token_count)
    return (measure_peak_bytes(create_step(arrays)) - arrays[0].nbytes - arrays[1].nbytes) / 1e6


def print_times():
    print_header(
        "2,048 × 768 × 50,257", "Case", "Implementation", "Milliseconds", "Over crossent's"
    )
    arrays, half_ignored = create_inputs(), create_inputs(ignored_fraction=0.5)
    steps = {name: create_autograd_step(loss, *arrays) for name, loss in LOSSES.items()}
    print_comparison("PyTorch", steps, create_matmul_step(torch, *arrays[:2]))
    print_comparison(
        "half ignored",
        {name: create_autograd_step(LOSSES[name], *half_ignored) for name in list(LOSSES)[:2]},
    )
    print_comparison(
        "NumPy", {"crossent": create_numpy_step(*arrays)}, create_matmul_step(np, *arrays[:2])
    )
    losses = {"crossent": ce.linear_cross_entropy, "optax": compute_optax_loss}
    print_comparison("JAX", {name: create_jax_step(loss, *arrays) for name, loss in losses.items()})


def print_memory():
    print_header("Peak memory beyond inputs and gradients", "Implementation", "Tokens", "MB")
    for name, token_count in [
        *((name, TOKEN_COUNT) for name in ["NumPy", *LOSSES]),
        ("crossent", 10 * TOKEN_COUNT),
    ]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            megabytes = process.submit(measure_scratch_megabytes, name, token_count).result()
        print_row(name, f"{token_count:,}", f"{megabytes:.0f}")
    import jax

    for name, loss in {
        "crossent in JAX": ce.linear_cross_entropy,
        "optax": compute_optax_loss,
    }.items():
        program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*create_inputs()).compile()
        print_row(
            name, f"{TOKEN_COUNT:,}", f"{program.memory_analysis().temp_size_in_bytes / 1e6:.0f}"
        )


if __name__ == "__main__":
    print_times()
    print_memory()
