"""Timing a loss and its gradients on a GPU, and compiling all cases in parallel beforehand."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from harness import parse_arguments

ROUND_COUNT = 3
ROUND_SECONDS = 0.15


def create_random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def create_labels(class_count, *shape):
    return torch.randint(class_count, shape, device="cuda")


def create_step(loss_function, trainable, *others):
    """Return a function that computes the loss and its gradients in the `trainable` tensors."""
    leaves = [x.detach().requires_grad_() for x in trainable]

    def run_step():
        loss = loss_function(*leaves, *others)
        return loss, *torch.autograd.grad(loss, leaves)

    return run_step


def measure_seconds(step, call_count):
    """Wall time for each call, with the launches queued as they are in training."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / call_count


def measure_milliseconds(steps):
    """Each step's median time, over rounds in which the steps alternate."""
    call_counts, times = {}, {name: [] for name in steps}
    for name, step in steps.items():
        step()
        call_counts[name] = max(1, round(ROUND_SECONDS / measure_seconds(step, 1)))
    for _ in range(ROUND_COUNT):
        for name, step in steps.items():
            times[name].append(measure_seconds(step, call_counts[name]))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def measure_peak_megabytes(step):
    """The peak above the inputs, gradients included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def check_losses_agree(steps):
    losses = {name: step()[0].item() for name, step in steps.items()}
    for name, loss in losses.items():
        if not abs(loss - losses["crossent"]) <= 2e-2 * abs(losses["crossent"]):
            raise AssertionError(f"{name} disagrees with crossent: {losses}")


def _compile_case(build_steps, name):
    for contender, step in build_steps(name).items():
        if contender != "eager":
            step()
    torch.cuda.synchronize()


def select_and_compile(description, cases, build_steps, worker_count):
    """Return the names of the selected cases, whose kernels are then in the compilers' caches."""
    texts = parse_arguments(description).filters
    names = [name for name in cases if any(text in name for text in texts)]
    # The workers are the parallelism, so Inductor need not start a pool in each.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile_case, [build_steps] * len(names), names))
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    return names
