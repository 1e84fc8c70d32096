"""The two cross-entropies with their gradients, in float32, against PyTorch and optax.

Usage: python benchmarks/core.py [TEXT]   runs the cases whose names contain TEXT.
"""

import contextlib
import multiprocessing
import os
import sys

import numpy as np
import torch.nn.functional as F
from harness import (
    check_agreement,
    format_milliseconds,
    format_shape,
    geometric_mean,
    measure_median_times,
    measure_seconds_per_call,
    print_header,
    print_row,
)
from steps import compile_static, create_autograd_step, create_jax_step

import crossent as ce

CASES = [
    *(("softmax", s) for s in [(32, 10), (256, 1000), (65_536, 100), (10**6, 10), (2048, 50_257)]),
    *(("sigmoid", (size,)) for size in [256, 100_000, 10**7]),
]
CROSSENT_LOSSES = {"softmax": ce.softmax_cross_entropy, "sigmoid": ce.sigmoid_cross_entropy}
TORCH_LOSSES = {"softmax": F.cross_entropy, "sigmoid": F.binary_cross_entropy_with_logits}
PEERS = ["eager", "eager THP", "compiled", "optax"]


def create_inputs(kind, shape):
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal(shape, np.float32)
    if kind == "softmax":
        return logits, rng.integers(shape[1], size=shape[0])
    return logits, rng.integers(2, size=shape).astype(np.float32)


def run_eager_worker(connection):
    case = step = None
    with contextlib.suppress(EOFError):
        while requested_case := connection.recv():
            if requested_case != case:
                case, step = (
                    requested_case,
                    create_autograd_step(
                        TORCH_LOSSES[requested_case[0]], *create_inputs(*requested_case)
                    ),
                )
                step()
            connection.send(measure_seconds_per_call(step))


class EagerWithHugePages:
    """PyTorch reads THP_MEM_ALLOC_ENABLE once, so this runs in a separate process."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.connection, worker_connection = context.Pipe()
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
        context.Process(target=run_eager_worker, args=(worker_connection,), daemon=True).start()
        del os.environ["THP_MEM_ALLOC_ENABLE"]
        self.case = None

    def measure_round(self):
        self.connection.send(self.case)
        return self.connection.recv()


def measure_case(kind, shape, huge_pages):
    import optax

    logits, target = create_inputs(kind, shape)
    out = np.empty_like(logits)
    loss_and_grad = ce.value_and_grad(CROSSENT_LOSSES[kind])
    optax_loss = {
        "softmax": optax.softmax_cross_entropy_with_integer_labels,
        "sigmoid": optax.sigmoid_binary_cross_entropy,
    }[kind]
    implementations = {
        "NumPy": lambda: loss_and_grad(logits, target),
        "out=": lambda: loss_and_grad(logits, target, out=out),
        "autograd": create_autograd_step(CROSSENT_LOSSES[kind], logits, target),
        "JAX": create_jax_step(CROSSENT_LOSSES[kind], logits, target),
        "eager": create_autograd_step(TORCH_LOSSES[kind], logits, target),
        "compiled": create_autograd_step(compile_static(TORCH_LOSSES[kind]), logits, target),
        "optax": create_jax_step(lambda z, y: optax_loss(z, y).mean(), logits, target),
    }
    check_agreement(implementations)
    huge_pages.case = kind, shape
    return measure_median_times(
        implementations | {"eager THP": huge_pages, "copy": lambda: np.copyto(out, logits)}
    )


def main(name_filter=""):
    huge_pages = EagerWithHugePages()
    columns = ["NumPy", "out=", "autograd", "JAX", *PEERS, "copy"]
    print_header("Milliseconds for loss and gradient", "Case", *columns)
    ratios = {}
    for kind, shape in CASES:
        if name_filter not in (name := f"{kind} {format_shape(shape)}"):
            continue
        times = measure_case(kind, shape, huge_pages)
        print_row(name, *(format_milliseconds(times[column]) for column in columns))
        ratios[name] = {
            "NumPy over the fastest peer": min(times[peer] for peer in PEERS) / times["NumPy"],
            "autograd over eager or compiled": min(times["eager"], times["compiled"])
            / times["autograd"],
            "autograd over eager": times["eager"] / times["autograd"],
            "JAX over optax": times["optax"] / times["JAX"],
            "out= over a copy": times["copy"] / times["out="],
        }
    columns = list(next(iter(ratios.values())))
    means = {column: geometric_mean(row[column] for row in ratios.values()) for column in columns}
    print_header("Speed-ups (above 1, crossent is faster)", "Case", *columns)
    for name, row in (ratios | {"geometric mean": means}).items():
        print_row(name, *(f"{row[column]:.2f}×" for column in columns))


if __name__ == "__main__":
    main(*sys.argv[1:])
