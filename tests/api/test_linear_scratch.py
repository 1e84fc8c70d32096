"""`max_scratch_bytes` bounds the measured peak, and does not change the results."""

import re
import tracemalloc
from functools import partial
from itertools import accumulate

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.profiler import ProfilerActivity, profile

import crossent as ce

ROW_COUNT, FEATURE_COUNT, CLASS_COUNT = 600, 128, 4001
CASES = {
    "mean": ("float32", False, "mean"),
    "half precision, unreduced": ("float16", False, "none"),
    "soft target": ("float32", True, "sum"),
}


def create_inputs(dtype="float32", is_soft=False):
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((2, ROW_COUNT // 2, FEATURE_COUNT)).astype(dtype)
    weight = (rng.standard_normal((CLASS_COUNT, FEATURE_COUNT)) / 10).astype(dtype)
    if is_soft:
        return hidden, weight, np.full((2, ROW_COUNT // 2, CLASS_COUNT), 1 / CLASS_COUNT, "f")
    return hidden, weight, rng.integers(CLASS_COUNT, size=(2, ROW_COUNT // 2))


def measure_numpy(arrays, **options):
    """Each `measure` function returns the temporary bytes, and the loss and gradients."""
    function = ce.value_and_grad(ce.linear_cross_entropy)
    function(*arrays, **options)  # Compiles the kernels.
    tracemalloc.start()
    loss, gradients = function(*arrays, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - sum(x.nbytes for x in gradients), [loss.sum(), *gradients]


def measure_torch(arrays, **options):
    hidden, weight, target = map(torch.from_numpy, arrays)
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = ce.linear_cross_entropy(*inputs, target, **options).sum()
        gradients = torch.autograd.grad(loss, inputs)
    events = [x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"]
    peak = max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))
    return peak - sum(x.nbytes for x in gradients), [loss.detach(), *gradients]


def measure_jax(arrays, **options):
    step = jax.value_and_grad(lambda *x: ce.linear_cross_entropy(*x, **options).sum(), (0, 1))
    compiled = jax.jit(step).lower(*arrays).compile()
    return compiled.memory_analysis().temp_size_in_bytes, jax.tree.leaves(compiled(*arrays))


def get_min_scratch_bytes(function, *arguments, bound=1, **options):
    with pytest.raises(ValueError, match=f"max_scratch_bytes is {bound}, but") as error:
        function(*arguments, max_scratch_bytes=bound, **options)
    return int(re.search(r"at least (\d+)", str(error.value))[1])


@pytest.mark.parametrize("measure", [measure_numpy, measure_torch, measure_jax])
@pytest.mark.parametrize("case", CASES)
def test_peak_is_within_the_bound(measure, case):
    dtype, is_soft, reduction = CASES[case]
    arrays = create_inputs(dtype, is_soft)
    bound = get_min_scratch_bytes(measure, arrays, reduction=reduction)
    if measure is measure_torch and reduction == "none":
        # Backward also needs the accumulators.
        bound = get_min_scratch_bytes(measure, arrays, bound=bound, reduction=reduction)
    bound += 1_500_000
    unbounded_peak, expected = measure(arrays, reduction=reduction)
    peak, results = measure(arrays, reduction=reduction, max_scratch_bytes=bound)
    assert 0 < peak <= bound < unbounded_peak
    for actual, reference in zip(results, expected, strict=True):
        tolerance = (2e-3 if dtype == "float16" else 2e-5) * abs(reference).max()
        assert_allclose(actual, reference, rtol=0, atol=tolerance)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jax.numpy.asarray])
def test_the_reported_minimum_is_exact(convert):
    hidden, weight, labels = create_inputs()
    arrays = [convert(x) for x in (hidden[0, :3], weight[:5], labels[0, :3] % 5)]
    minimum = get_min_scratch_bytes(ce.linear_token_stats, *arrays)
    assert get_min_scratch_bytes(ce.linear_token_stats, *arrays, bound=minimum - 1) == minimum
    for bound in minimum, 2**40:
        actual = ce.linear_token_stats(*arrays, max_scratch_bytes=bound)
        assert_allclose(np.array(actual), np.array(ce.linear_token_stats(*arrays)), rtol=1e-5)
    with pytest.raises(ValueError, match=r"target\[0\] is"):
        ce.linear_token_stats(*arrays[:2], arrays[2] + 5, max_scratch_bytes=minimum)


@pytest.mark.parametrize(("bound", "error"), [(0, ValueError), (-1, ValueError), (1e9, TypeError)])
def test_invalid_bounds(bound, error):
    with pytest.raises(error, match="max_scratch_bytes must be"):
        ce.linear_cross_entropy([[1.0]], [[1.0]], [0], max_scratch_bytes=bound)


def test_bound_applies_to_a_compiled_call():
    torch.compiler.reset()
    compiled = torch.compile(ce.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    tensors = torch.ones(3, 2), torch.ones(4, 2), torch.tensor([0, 1, 2])
    minimum = get_min_scratch_bytes(compiled, *tensors)
    assert_allclose(compiled(*tensors, max_scratch_bytes=minimum), np.log(4), rtol=1e-6)


def test_route_that_materializes_the_logits_raises():
    function = partial(ce.linear_cross_entropy, max_scratch_bytes=2**30)
    with pytest.raises(ValueError, match="max_scratch_bytes allows only"):
        torch.func.grad(function)(torch.ones(1, 2), torch.ones(4, 2), torch.tensor([0]))
