"""Time a float32 training step of distilgpt2 on 2 × 1,024 tokens. Linux only.

It compares the original and the patched model, in time and in peak memory.
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import torch
from harness import (
    check_agreement,
    measure_median_times,
    measure_peak_bytes,
    print_header,
    print_row,
)
from transformers import AutoModelForCausalLM

from crossent.transformers import patch

NAMES = "original", "patched"


def make_training_step(name, options):
    """Build a forward and backward step.

    It omits the optimiser, which the patch does not affect.
    """
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], options.dropout)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **rates).train()
    if name == "patched":
        patch(model)
    if options.checkpointing:
        model.activation_checkpointing_enable()
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (2, 1024))

    def run_step(length=None):
        torch.manual_seed(0)
        loss = model(tokens[:, :length], labels=tokens[:, :length]).loss
        loss.backward()
        gradient = model.lm_head.weight.grad
        model.zero_grad()
        return loss.detach(), gradient

    return run_step


def measure_peak_megabytes(name, options):
    """Return the process's peak memory, and the increase caused by two steps."""
    run_step = make_training_step(name, options)
    run_step(length=8)  # Pages the weights in and loads the kernels.
    added = measure_peak_bytes(lambda: [run_step()[0] for _ in range(2)])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, added / 1e6


def print_memory(options):
    print_header("Peak memory, in MB", "Of", *NAMES, "Saved")
    peaks = []
    for name in NAMES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks.append(process.submit(measure_peak_megabytes, name, options).result())
    for scope, original, patched in zip(["the process", "the step"], *peaks, strict=True):
        print_row(scope, f"{original:,.0f}", f"{patched:,.0f}", f"{1 - patched / original:.0%}")


def print_times(options):
    print_header("Forward and backward", "Model", "Seconds", "Speed over the original's")
    steps = {name: make_training_step(name, options) for name in NAMES}
    check_agreement(steps)
    times = measure_median_times(steps, rounds=3)
    for name, seconds in times.items():
        print_row(name, f"{seconds:.2f}", f"{times['original'] / seconds:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dropout", type=float, default=0.1, help="the checkpoint's is 0.1")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations")
    parser.add_argument("--only", choices=["memory", "time"])
    options = parser.parse_args()
    # Measure memory first, because a child inherits its parent's peak memory.
    if options.only != "time":
        print_memory(options)
    if options.only != "memory":
        print_times(options)
