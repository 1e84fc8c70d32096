"""The generated row kernels on the shapes that select each kind of tile, and their launches."""

import ast
import itertools
import logging
from math import inf, nan

import numpy as np
import oracle
import pytest
import torch
from mpmath import mp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import crossent as ce
from crossent._backends.triton import codegen, launch, plan, source
from crossent._formulas.context import get_gradient_name

LOSSES = {
    "plain": lambda z, labels, other, **x: ce.softmax_cross_entropy(z, labels, **x),
    "smoothing": lambda z, labels, other, **x: ce.softmax_cross_entropy(
        z, labels, label_smoothing=0.1, z_loss=0.01, temperature=0.8, **x
    ),
    "weights": lambda z, labels, other, **x: ce.softmax_cross_entropy(
        z, labels, class_weight=other[0].abs(), softcap=20.0, **x
    ),
    "soft": lambda z, labels, other, **x: ce.softmax_cross_entropy(z, other.softmax(1), **x),
    "kl": lambda z, labels, other, **x: ce.softmax_kl(z, target_logits=other, **x),
    "entropy": lambda z, labels, other, **x: ce.softmax_entropy(z, **x),
}
SHAPES = {
    "narrow": (700, 10),
    "resident with edges": (11, 1001),
    "loop with edges": (9, 5003),
    "wide": (3, 50_257),
    "split": (2, 70_001),
}


def create_inputs(shape, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    logits, other = (3 * torch.randn(shape, generator=generator) for _ in range(2))
    labels = torch.randint(shape[1], shape[:1], generator=generator)
    # Labels in a row's unaligned head and tail, and an ignored row.
    labels[0], labels[1], labels[2:3] = shape[1] - 1, 0, -100
    return logits.to(device, dtype).requires_grad_(), labels.to(device), other.to(device)


def compute_step(loss_function, logits, *arguments, grad_output=1.0, **options):
    loss = loss_function(logits, *arguments, **options)
    return loss.detach(), torch.autograd.grad(loss, logits, torch.full_like(loss, grad_output))[0]


def compute_in_float64(loss_function, logits, labels, other, **options):
    """`torch.func` takes the array backend, which shares no generated code."""
    loss, pullback = torch.func.vjp(
        lambda z: loss_function(z, labels, other.double(), **options), logits.detach().double()
    )
    return loss, pullback(torch.ones_like(loss))[0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", LOSSES)
def test_every_tile_matches_float64(device, name, shape):
    inputs = create_inputs(SHAPES[shape], device)
    options = {"reduction": "none"} if name in ("smoothing", "entropy") else {}
    loss, gradient = compute_step(LOSSES[name], *inputs, **options)
    expected_loss, expected_gradient = compute_in_float64(LOSSES[name], *inputs, **options)
    assert_close(loss.double(), expected_loss, rtol=1e-5, atol=0)
    # The absolute term covers the entries that are differences of two larger terms.
    atol = 0 if name in ("plain", "weights") else 1e-6 * expected_gradient.abs().max().item()
    assert_close(gradient.double(), expected_gradient, rtol=2e-5, atol=atol)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_views_of_any_alignment_give_the_same_result(device, dtype):
    logits, labels, _ = create_inputs((5, 4203), device, dtype)
    expected = compute_step(ce.softmax_cross_entropy, logits, labels, reduction="sum")
    for offset, row_stride in [(0, 4208), (0, 4205), (3, 4203), (8, 4203)]:
        view = logits.new_full((22_000,), nan).as_strided((5, 4203), (row_stride, 1), offset)
        view.copy_(logits.detach()).requires_grad_()
        actual = compute_step(ce.softmax_cross_entropy, view, labels, reduction="sum")
        assert_close(actual, expected)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 30.0}])
# The results here are above 1e-60, and 4,500 classes at the oracle's 340 digits would be slow.
@mp.workdps(80)
def test_online_softmax_meets_the_contract(device, options):
    """Rising logits rescale the sums at every step. A lane may start with masked classes."""
    class_count, random = 4500, np.random.default_rng(0)
    logits = np.stack([np.linspace(-40, 30, class_count), *random.normal(0, 9, (2, class_count))])
    logits[1, 4000] = 70
    if "label_smoothing" not in options:
        logits[2, :2100] = -inf
    logits, labels = logits.astype(np.float32), [7, 4000, 4499]
    tensors = (
        torch.tensor(logits, device=device).requires_grad_(),
        torch.tensor(labels, device=device),
    )
    losses, gradient = compute_step(ce.softmax_cross_entropy, *tensors, reduction="none", **options)
    tolerance_factor = max(1, options.get("softcap", 0) / 10)
    for row, label in enumerate(labels):
        expected = oracle.softmax_cross_entropy(
            logits[row], np.arange(class_count) == label, **options
        )
        oracle.assert_meets_contract(
            losses[row].cpu(), expected[0], tolerance_factor=tolerance_factor
        )
        oracle.assert_meets_contract(
            gradient[row].cpu(), expected[1], tolerance_factor=tolerance_factor
        )


@pytest.mark.parametrize("name", ["plain", "kl"])
def test_strided_classes_survive_a_hook_that_changes_strides(device, name):
    logits, labels, other = create_inputs((20, 4200), device)
    expected = [x.float() for x in compute_in_float64(LOSSES[name], logits, labels, other)]
    transposed = logits.T.contiguous().T
    atol = 1e-6 * expected[1].abs().max().item() if name == "kl" else 0
    assert_close(
        compute_step(LOSSES[name], transposed, labels, other), expected, rtol=2e-5, atol=atol
    )
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        actual = compute_step(LOSSES[name], transposed, labels, other)
    assert_close(actual, expected, rtol=2e-5, atol=atol)


def test_short_dimensions_share_a_tile(device, launches):
    logits, _, other = create_inputs((300, 23), device)
    options = {"pos_weight": other[:1, 3:].abs(), "sample_weight": other[:, :1].abs()}
    results = [
        compute_step(ce.sigmoid_cross_entropy, z[:, 3:], other[:, 3:] > 0, **options)
        for z in (logits, logits.double())
    ]
    assert len(launches[1]["loss sums"]) == -(-300 * 20 // 1024)
    assert_close(results[0], [x.float() for x in results[1]], rtol=1e-5, atol=0)


def test_online_softmax_of_invalid_rows_is_nan(device):
    logits, labels, _ = create_inputs((6, 5003), device)
    logits.data[0], logits.data[1, 5002], logits.data[2], logits.data[3, 9] = -inf, inf, nan, nan
    labels[4] = 5003
    losses, gradient = compute_step(ce.softmax_cross_entropy, logits, labels, reduction="none")
    expected = [True, True, False, True, True, False]
    assert losses.isnan().tolist() == gradient.isnan().all(1).tolist() == expected
    assert not gradient[2].any()


@pytest.fixture
def launches(monkeypatch):
    """The named arguments of each launch."""
    recorded, call = [], launch.Launcher.__call__

    def record_launch(self, arguments):
        recorded.append(arguments)
        call(self, arguments)

    monkeypatch.setattr(launch.Launcher, "__call__", record_launch)
    return recorded


@pytest.mark.parametrize("shape", ["narrow", "loop with edges", "split"])
def test_a_repeated_call_makes_four_launches_from_its_cached_plan(device, launches, shape):
    logits, labels, _ = create_inputs(SHAPES[shape], device)
    compute_step(ce.softmax_cross_entropy, logits, labels)
    launches.clear()
    miss_count = plan._build_plan.cache_info().misses
    compute_step(ce.softmax_cross_entropy, logits, labels)
    assert len(launches) == 4
    assert plan._build_plan.cache_info().misses == miss_count


@pytest.mark.parametrize("scale", [1e-40, 1.0, 1e38])
def test_weights_of_any_size_need_no_further_operation(device, launches, scale):
    logits, labels, other = create_inputs((6, 50), device)
    weights = {
        "class_weight": other[0].abs() / 10 * scale,
        "sample_weight": other[:, 0].abs() / 10 * scale,
    }
    actual = compute_step(ce.softmax_cross_entropy, logits, labels, **weights)
    assert len(launches) == 4
    # The kernels get the caller's tensors, not rescaled copies.
    assert all(launches[0][name] is weight for name, weight in weights.items())
    wide = {name: weight.double() / scale for name, weight in weights.items()}
    expected = compute_step(ce.softmax_cross_entropy, logits.double(), labels, **wide)
    assert_close(actual, [x.float() for x in expected], rtol=1e-5, atol=0)


def test_forward_stores_a_gradient_only_for_a_plain_reduced_loss(device, launches):
    logits, labels, _ = create_inputs((4, 50), device)

    def writes_gradient(compute_loss):
        launches.clear()
        compute_loss()
        return any(get_gradient_name("logits") in arguments for arguments in launches)

    def compute_loss(**options):
        return ce.softmax_cross_entropy(logits, labels, **options)

    assert writes_gradient(compute_loss)
    assert not writes_gradient(lambda: compute_loss(reduction="none"))
    assert not writes_gradient(torch.no_grad()(compute_loss))
    assert not writes_gradient(lambda: checkpoint(compute_loss, use_reentrant=False))


@pytest.mark.parametrize("class_count", [50, 5003])
def test_gradient_is_rounded_once_whatever_forward_expected(device, class_count):
    logits, labels, _ = create_inputs((4, class_count), device, torch.float16)
    wide = logits.detach().float().requires_grad_()
    results = {}
    for grad_output in (1.0, 3000.0, 3000.0, 1.0, 0.0, inf, 3000.0):
        result = compute_step(ce.softmax_cross_entropy, logits, labels, grad_output=grad_output)
        assert_close(
            result, results.setdefault(grad_output, result), rtol=0, atol=0, equal_nan=True
        )
    expected = compute_step(ce.softmax_cross_entropy, wide, labels, grad_output=3000.0)[1]
    assert_close(results[3000.0][1].float(), expected, rtol=2**-11 + 1e-6, atol=2**-25)
    assert not results[inf][1][2].any()


def test_backward_exits_if_forward_expected_its_grad_output(device):
    row_counts = itertools.count(3)

    def is_recomputed(grad_output):
        logits, labels, _ = create_inputs((next(row_counts), 2001), device)
        loss = ce.softmax_cross_entropy(logits, labels)
        # Only a backward that recomputes sees this change.
        logits.data[0, 0] = nan
        gradient = torch.autograd.grad(loss, logits, torch.full_like(loss, grad_output))[0]
        return gradient.isnan().any().item()

    assert [is_recomputed(x) for x in (1.0, 0.25, 0.25, 1.0, 1.0)] == [
        False,
        True,
        False,
        True,
        False,
    ]


def test_logged_source_uses_only_public_triton_names(device, caplog):
    for function in (plan._build_plan, codegen.generate_kernel, source.load_source):
        function.cache_clear()
    with caplog.at_level(logging.DEBUG, "crossent.triton"):
        compute_step(LOSSES["weights"], *create_inputs((4, 333), device))
    modules = [ast.parse(record.getMessage()) for record in caplog.records]
    attributes = {
        x.attr for module in modules for x in ast.walk(module) if isinstance(x, ast.Attribute)
    }
    assert {"jit", "load", "store", "exp2"} <= attributes
    assert not any(name.startswith("_") for name in attributes)
