"""Every loss through every interface, on random inputs, worst first.

Usage: python benchmarks/sweep.py [--seed N] [TEXT ...]
"""

import jax
import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F
from harness import (
    check_agreement,
    format_milliseconds,
    format_shape,
    geometric_mean,
    measure_median_times,
    parse_arguments,
    print_header,
    print_row,
    select_cases,
)
from steps import compile_static
from sweep_cases import CASES

import crossent as ce

PEERS = "eager", "torch.compile", "optax"


def to_tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def bind_options(case, function):
    """Bind the case's options to `function`, which then takes all arrays by position."""
    options, first_keyword = case.options or {}, len(case.arrays) - len(case.keywords)

    def call_with_options(*arrays):
        keyword_arrays = dict(zip(case.keywords, arrays[first_keyword:], strict=True))
        return function(*arrays[:first_keyword], **keyword_arrays, **options)

    return call_with_options


def create_numpy_step(case):
    call = bind_options(
        case, case.crossent_loss if case.wrt is None else ce.value_and_grad(case.crossent_loss)
    )
    return lambda: call(*case.arrays)


def create_torch_step(case, loss):
    tensors = list(map(to_tensor, case.arrays))
    if case.wrt is None:
        return lambda: loss(*tensors)
    leaf = tensors[case.wrt].requires_grad_()
    return lambda: (value := loss(*tensors), torch.autograd.grad(value, leaf)[0])


def create_jax_step(case, loss):
    function = jax.jit(loss if case.wrt is None else jax.value_and_grad(loss, case.wrt))
    arrays = jax.device_put(case.arrays)
    return lambda: jax.block_until_ready(function(*arrays))


def wrap_float64_results(step):
    def compute_results():
        result = step()
        result = result if isinstance(result, tuple) else (result,)
        return [np.asarray(x.detach().double() if torch.is_tensor(x) else x, float) for x in result]

    return compute_results


def measure_case(case):
    crossent_loss = bind_options(case, case.crossent_loss)
    implementations = {
        "NumPy": create_numpy_step(case),
        "PyTorch": create_torch_step(case, crossent_loss),
        "JAX": create_jax_step(case, crossent_loss),
        "eager": create_torch_step(case, case.torch_loss),
        "torch.compile": create_torch_step(case, compile_static(case.torch_loss)),
        "optax": create_jax_step(case, case.jax_loss),
        "PyTorch, compiled": create_torch_step(case, torch.compile(crossent_loss)),
    }
    steps_to_check = {name: wrap_float64_results(step) for name, step in implementations.items()}
    if case.arrays[0].itemsize == 2:
        # The peers' half-precision sums overflow or stall.
        steps_to_check = {name: step for name, step in steps_to_check.items() if name not in PEERS}
    check_agreement(steps_to_check, 2e-2)
    return measure_median_times(implementations, rounds=3)


def measure_training_step(rng):
    """A step of a two-layer network, in which the loss shares the cores with PyTorch's pool."""
    x, labels = torch.randn(389, 96), torch.from_numpy(rng.integers(3001, size=389))
    model = torch.nn.Sequential(torch.nn.Linear(96, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3001))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def run_training_step(loss):
        optimizer.zero_grad()
        loss(model(x), labels).backward()
        optimizer.step()

    losses = {"PyTorch": ce.softmax_cross_entropy, "eager": F.cross_entropy}
    losses["torch.compile"] = compile_static(F.cross_entropy)
    run_training_step(losses["torch.compile"])
    return measure_median_times(
        {name: lambda loss=loss: run_training_step(loss) for name, loss in losses.items()}
    )


def format_rows(name, shape, times):
    """Yield each interface's speed-up: NumPy's over every peer, a framework's over its own."""
    peers_by_interface = {
        "NumPy": PEERS,
        "PyTorch": PEERS[:2],
        "PyTorch, compiled": PEERS[1:2],
        "JAX": PEERS[2:],
    }
    for interface in peers_by_interface.keys() & times.keys():
        peer = min(peers_by_interface[interface], key=times.get)
        cells = name, format_shape(shape), interface, format_milliseconds(times[interface]), peer
        yield times[peer] / times[interface], cells


def main():
    rows = []
    for name, build, rng in select_cases(CASES, parse_arguments(__doc__)):
        case = build(rng)
        with jax.enable_x64(case.arrays[0].dtype == np.float64):
            rows += format_rows(name, case.arrays[0].shape, measure_case(case))
    print_header(
        "Worst first", "Case", "Shape", "Interface", "Milliseconds", "Fastest peer", "Speed-up"
    )
    for ratio, cells in sorted(rows):
        print_row(*cells, f"{ratio:.2f}×")
    for interface in sorted({cells[2] for _, cells in rows}):
        mean = geometric_mean(ratio for ratio, cells in rows if cells[2] == interface)
        print_row("geometric mean", "", interface, "", "", f"{mean:.2f}×")
    for ratio, cells in format_rows(
        "a whole training step", (389, 3001), measure_training_step(np.random.default_rng(0))
    ):
        print_row(*cells, f"{ratio:.2f}×")


if __name__ == "__main__":
    main()
