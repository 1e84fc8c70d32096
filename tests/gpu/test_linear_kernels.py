"""The linear losses' matmul kernels against float64, for every schedule."""

import re
from math import inf, nan
from unittest.mock import Mock

import oracle
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import crossent as ce
from crossent._adapters.torch import linear_kernels
from crossent._backends.triton.linear import driver, schedule

KINDS = ["keep", "accumulate", "recompute"]
# bfloat16 rounds E, the scaled hidden states and the gradient, each by at most 2**-8.
GRADIENT_TOLERANCE = 3 * 2**-8


@pytest.fixture(autouse=True)
def divide_small_exponentials(monkeypatch):
    monkeypatch.setattr(schedule, "_MIN_DIVIDED_BYTES", 0)


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    """Prefer one schedule, with several chunks and blocks even for small inputs."""

    def select_kind(problem):
        return request.param if request.param in problem.allowed_kinds else "recompute"

    for module in (schedule, linear_kernels):
        monkeypatch.setattr(module, "select_kind", select_kind)
    for name in ("ACCUMULATED_CHUNK_BYTES", "CHUNK_BYTES", "_STATISTICS_BYTES"):
        monkeypatch.setattr(schedule, name, 0)
    monkeypatch.setattr(schedule, "MIN_ACCUMULATED_ROWS", 64)
    return request.param


def create_inputs(device, row_shape=(3, 70), feature_count=136, class_count=600):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(*row_shape, feature_count, generator=generator)
    weight = torch.randn(class_count, feature_count, generator=generator) * 3 / feature_count**0.5
    bias = torch.randn(class_count, generator=generator)
    labels = torch.randint(class_count, row_shape, generator=generator)
    # A third of the labels are the most likely class, and a quarter are ignored.
    draws = torch.rand(row_shape, generator=generator)
    labels = torch.where(draws < 0.33, (hidden @ weight.T + bias).argmax(-1), labels)
    labels = torch.where(draws > 0.75, -100, labels)
    floats = [x.bfloat16().to(device).requires_grad_() for x in (hidden, weight, bias)]
    return *floats, labels.to(device)


def compute_reference(hidden, weight, bias, labels, **options):
    """Each row's loss, entropy and prediction in plain PyTorch, and its weight in the mean."""
    is_counted = labels != -100
    logits = torch.where(is_counted[..., None], hidden, 0) @ weight.T + bias
    logits = logits * options.get("logit_scale", 1)
    if softcap := options.get("softcap"):
        logits = torch.where(logits == -inf, logits, softcap * torch.tanh(logits / softcap))
    logits = logits / options.get("temperature", 1)
    log_probs, smoothing = logits.log_softmax(-1), options.get("label_smoothing", 0)
    class_weight = options.get("class_weight", torch.ones_like(bias)).double()
    one_hot = torch.nn.functional.one_hot(labels.long().clamp(min=0), len(weight)).double()
    mass = (one_hot * (1 - smoothing) + smoothing / len(weight)) * class_weight
    loss = -(mass * torch.where(mass == 0, 0, log_probs)).sum(-1)
    loss = loss + options.get("z_loss", 0) * logits.logsumexp(-1) ** 2
    entropy = -(log_probs.exp() * log_probs.clamp(min=-1e300)).sum(-1)
    factor = is_counted * options.get("sample_weight", 1)
    prediction = torch.where(is_counted, logits.argmax(-1), -1)
    return loss * factor, entropy * factor, prediction, (one_hot @ class_weight) * factor


def compute_gradients(outputs, inputs):
    grad_outputs = [
        torch.linspace(0.5 - index, 2, x.numel(), dtype=x.dtype, device=x.device).view(x.shape)
        for index, x in enumerate(outputs)
    ]
    inputs = [x for x in inputs if x.requires_grad]
    return torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph=True)


def convert_to_float64(tensors):
    return [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]


def assert_gradients_close(actual, expected):
    for gradient, reference in zip(actual, expected, strict=True):
        assert (gradient.dtype, gradient.shape) == (torch.bfloat16, reference.shape)
        # Row by row, so that no row of small gradients can hide behind the others.
        dim = -1 if reference.ndim > 1 else None
        errors, sizes = (gradient.double() - reference).norm(dim=dim), reference.norm(dim=dim)
        assert (errors <= GRADIENT_TOLERANCE * sizes + 1e-4 * sizes.mean()).all()


def check_loss(hidden, weight, bias, labels, reduction="mean", **options):
    inputs = hidden, weight, bias
    loss = ce.linear_cross_entropy(
        hidden, weight, labels, bias=bias, reduction=reduction, **options
    )
    wide = convert_to_float64(inputs)
    expected, _, _, row_weights = compute_reference(*wide, labels, **options)
    if reduction != "none":
        divisor = options.get("divisor", row_weights.sum().detach()) if reduction == "mean" else 1
        expected = expected.sum() / divisor
    assert_close(loss, expected.float(), rtol=2e-5, atol=2e-5)
    gradients = compute_gradients([loss], inputs)
    assert_gradients_close(gradients, compute_gradients([expected], wide))
    return loss, gradients


OPTIONS = {
    "plain": {},
    "none": {"reduction": "none", "temperature": 0.7, "z_loss": 0.01},
    "softcap": {"softcap": 8.0, "divisor": 7},
    "smoothing": {"label_smoothing": 0.1, "reduction": "sum"},
    "every option": {
        "logit_scale": 2.0,
        "softcap": 100.0,
        "temperature": 0.8,
        "label_smoothing": 0.2,
        "z_loss": 0.01,
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_loss_and_gradients_match_float64(device, kind, name):
    hidden, weight, bias, labels = create_inputs(device)
    options = dict(OPTIONS[name])
    if name != "plain":
        options["class_weight"] = (torch.arange(600, device=device) % 5) / 2
        options["sample_weight"] = torch.tensor([[2.0], [0.0], [0.5]], device=device)
    hidden.data[labels == -100] = nan
    check_loss(hidden, weight, bias, labels, **options)


@pytest.mark.parametrize(
    ("row_shape", "feature_count", "class_count"),
    [((), 1, 2), ((5,), 13, 1), ((129,), 256, 257), ((2, 3), 520, 1031)],
)
def test_any_shape(device, row_shape, feature_count, class_count):
    *floats, labels = create_inputs(device, row_shape, feature_count, class_count)
    check_loss(*floats, labels.clamp(min=0))


def test_strided_operands(device):
    hidden, weight, bias, labels = create_inputs(device, (2, 9), 24, 300)
    strided = hidden[:, :-1], weight.T.contiguous().T, bias.repeat_interleave(2)[::2]
    check_loss(*strided, labels[:, 1:].short())
    check_loss(hidden[..., 8:], weight[1:, :16], bias[1:], labels.clamp(max=298))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trainable", [(0,), (1,), (0, 2)])
def test_frozen_operands(device, trainable, reduction):
    *floats, labels = create_inputs(device, (40,), 16, 300)
    floats = [x.detach().requires_grad_(index in trainable) for index, x in enumerate(floats)]
    check_loss(*floats, labels, reduction)


@pytest.mark.parametrize("softcap", [None, 9.0])
@pytest.mark.parametrize("output_count", [1, 2])
def test_token_statistics(device, kind, output_count, softcap):
    hidden, weight, bias, labels = create_inputs(device, (150,), 24)
    # A tie across tiles goes to the first class, and masked classes fill a whole tile.
    hidden.data[0], labels[0], bias.data[[9, 520]], bias.data[256:512] = 0, 1, 8, -inf
    labels[(labels >= 256) & (labels < 512)] = 7
    inputs = (
        hidden,
        weight.requires_grad_(kind != "accumulate"),
        bias.requires_grad_(kind != "accumulate"),
    )
    options = {"softcap": softcap, "temperature": 0.9}
    stats = ce.linear_token_stats(hidden, weight, labels, bias=bias, **options)
    wide = convert_to_float64(inputs)
    loss, entropy, prediction, _ = compute_reference(*wide, labels, **options)
    assert_close(stats, (-loss.float(), entropy.float(), prediction), rtol=2e-5, atol=2e-5)
    assert_gradients_close(
        compute_gradients(stats[:output_count], inputs),
        compute_gradients([-loss, entropy][:output_count], wide),
    )


def create_exact_inputs(device, logits):
    """Inputs whose logits are exactly `logits`, so that grad_weight is their gradient."""
    logits = torch.tensor(logits, device=device).bfloat16()
    return torch.eye(len(logits), device=device).bfloat16(), logits.T.contiguous().requires_grad_()


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}, {"z_loss": 1e-3, "temperature": 2.0}])
def test_tails_match_the_oracle(device, kind, options):
    """Confident rows, rows that are wrong by thousands, ties and a common offset."""
    rows = [[20, 0], [60, 0], [0, 39], [0, 41], [-3000, 2000], [5, 5], [4096, 4064]]
    logits = [[first, *[min(first, second) - 64] * 298, second] for first, second in rows]
    hidden, weight = create_exact_inputs(device, logits)
    labels = torch.zeros(len(rows), dtype=torch.int64, device=device)
    losses = ce.linear_cross_entropy(hidden, weight, labels, reduction="none", **options)
    ce.linear_cross_entropy(hidden, weight, labels, reduction="sum", **options).backward()
    for row, loss, gradient in zip(weight.T.tolist(), losses.tolist(), weight.grad.T, strict=True):
        expected = oracle.softmax_cross_entropy(row, [1] + [0] * 299, **options)
        tolerance_factor = max(1, options.get("softcap", 0) / 10)
        oracle.assert_meets_contract(
            torch.tensor(loss).numpy(), expected[0], tolerance_factor=tolerance_factor
        )
        oracle.assert_meets_contract(
            gradient.float().cpu(), expected[1], tolerance_factor=GRADIENT_TOLERANCE / 1e-5
        )


def test_entropy_of_a_confidently_wrong_row_is_exact(device, kind):
    hidden, weight = create_exact_inputs(device, [[0, 30, 2], [30, 0, 2], [-900, 25, 0]])
    entropy = ce.linear_token_stats(hidden, weight, torch.zeros(3, device=device).long()).entropy
    entropy.sum().backward()
    for row, value, gradient in zip(
        weight.T.tolist(), entropy.detach().cpu(), weight.grad.T, strict=True
    ):
        expected = oracle.softmax_entropy(row)
        oracle.assert_meets_contract(value, expected[0])
        oracle.assert_meets_contract(
            gradient.float().cpu(), expected[1], tolerance_factor=GRADIENT_TOLERANCE / 1e-5
        )


def test_confident_rows_keep_their_tails_despite_the_matmul_rounding(device):
    _, weight, _, labels = create_inputs(device, (64,))
    labels = labels.clamp(min=0)
    hidden = (4 * weight[labels]).detach()
    losses = ce.linear_cross_entropy(hidden, weight, labels, reduction="none")
    logits = hidden.double() @ weight.double().T
    gaps = (logits - logits.gather(1, labels[:, None])).scatter(1, labels[:, None], -inf)
    assert losses.max() < 1e-4
    assert_close(losses.double(), gaps.exp().sum(1).log1p(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_masks_and_invalid_rows(device, kind, softcap):
    hidden, weight, bias, _ = create_inputs(device, (3,), 8, 300)
    bias.data[5] = -inf

    def compute_losses(labels, bias=bias, **options):
        labels, options = torch.tensor(labels, device=device), {"reduction": "none"} | options
        return ce.linear_cross_entropy(
            hidden, weight, labels, bias=bias, softcap=softcap, **options
        )

    losses = compute_losses([5, 300, 1])
    assert losses[0] == inf
    assert losses.isnan().tolist() == [False, True, False]
    assert compute_losses([0, 1, 2], label_smoothing=0.1).tolist() == [inf] * 3
    gradients = compute_gradients(
        [compute_losses([5, 0, 1], reduction="sum")], (hidden, weight, bias)
    )
    assert all(gradient.isfinite().all() for gradient in gradients)
    for broken in (torch.full_like(bias, -inf), *(bias.where(bias > -inf, x) for x in (inf, nan))):
        loss = compute_losses([0, -100, 2], broken.detach(), reduction="mean")
        grad_hidden, grad_weight = compute_gradients([loss], (hidden, weight))
        assert loss.isnan()
        assert grad_weight.isnan().any()
        assert grad_hidden.isnan().any(1).tolist() == [True, False, True]


def test_tiny_temperature_keeps_the_gradients_finite(device):
    hidden, weight, _, _ = create_inputs(device, (32,), 1024, 200)
    labels = (hidden.float() @ weight.float().T).argmax(1)
    loss = ce.linear_cross_entropy(hidden, weight, labels, temperature=1e-8)
    assert all(x.isfinite().all() for x in compute_gradients([loss], (hidden, weight)))


def test_finite_masks_with_smoothing_and_a_temperature(device):
    *floats, labels = create_inputs(device, (9,), 8, 300)
    floats[2].data[270:] = torch.finfo(torch.bfloat16).min
    check_loss(*floats, labels.clamp(max=269), "none", temperature=0.7, label_smoothing=0.1)


def test_all_rows_ignored(device, kind):
    hidden, weight, bias, labels = create_inputs(device, (130,), 8, 300)
    hidden.data[:], weight.data[0] = nan, nan
    loss = ce.linear_cross_entropy(hidden, weight, torch.full_like(labels, -100), bias=bias)
    assert loss == 0
    assert not any(x.any() for x in compute_gradients([loss], (hidden, weight, bias)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_backward_and_checkpointing(device, reduction):
    hidden, weight, bias, labels = create_inputs(device, (20,), 264)
    loss, first = check_loss(hidden, weight, bias, labels, reduction)
    second = compute_gradients([loss], (hidden, weight, bias))
    assert_gradients_close(second, [x.double() for x in first])
    options = {"bias": bias, "reduction": reduction, "use_reentrant": False}
    loss = checkpoint(ce.linear_cross_entropy, hidden, weight, labels, **options)
    assert_close(compute_gradients([loss], (hidden, weight, bias)), second, rtol=0, atol=0)


def test_ignored_row_drops_its_grad_output(device):
    hidden, weight, _, labels = create_inputs(device, (20,), 8, 300)
    for frozen_weight in (weight, weight.detach()):
        losses = ce.linear_cross_entropy(hidden, frozen_weight, labels, reduction="none")
        (gradient,) = torch.autograd.grad(losses, hidden, torch.where(labels < 0, nan, 1.0))
        assert gradient.isfinite().all()
        assert torch.equal(gradient.any(1), labels >= 0)


@pytest.mark.parametrize("name", ["mean", "frozen", "statistics"])
def test_compiles_whole(device, name):
    def compute_loss(hidden, weight, labels):
        if name == "statistics":
            return sum(x.square().sum() for x in ce.linear_token_stats(hidden, weight, labels)[:2])
        return 3 * ce.linear_cross_entropy(hidden, weight, labels, softcap=30.0)

    torch.compiler.reset()
    compiled = torch.compile(
        compute_loss, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    # The second and third row counts take a graph with dynamic shapes.
    for row_count in (20, 30, 130):
        hidden, weight, _, labels = create_inputs(device, (row_count,), 16, 300)
        inputs = [hidden] if name == "frozen" else [hidden, weight]
        weight.requires_grad_(name != "frozen")
        losses = [function(hidden, weight, labels) for function in (compiled, compute_loss)]
        assert_close(*losses)
        actual, expected = (torch.autograd.grad(loss, inputs) for loss in losses)
        for gradient, reference in zip(actual, expected, strict=True):
            assert (gradient - reference).norm() < 2**-8 * reference.norm()


def test_operators_serve_a_dispatch_mode(device, kind):
    hidden, weight, bias, labels = create_inputs(device, (20,), 8, 300)
    with FlopCounterMode(display=False) as counter:
        check_loss(hidden, weight, bias, labels)
    counts, flops = counter.get_flop_counts()["Global"], 2 * 20 * 8 * 300
    assert counts[torch.ops.crossent.linear_forward] == flops
    assert counts[torch.ops.crossent.linear_backward] == 2 * flops


@pytest.mark.parametrize(
    ("options", "frozen", "matmul_count"),
    [({}, False, 3), ({"reduction": "none"}, False, 3), ({"reduction": "none"}, True, 2)],
)
def test_matmul_count(device, monkeypatch, options, frozen, matmul_count):
    hidden, weight, _, labels = create_inputs(device, (20,), 264)
    class_counts = []

    def record_calls(method):
        def recording_method(self, chunk, block, *arguments, **keywords):
            # The launch that repeats an overflowed chunk has no rows here.
            if "counted_row_count" not in keywords:
                class_counts.append(block.class_count)
            method(self, chunk, block, *arguments, **keywords)

        return recording_method

    for name in ("compute_exponentials", "multiply_by_weight", "multiply_by_hidden"):
        monkeypatch.setattr(driver.Launches, name, record_calls(getattr(driver.Launches, name)))
    weight.requires_grad_(not frozen)
    ce.linear_cross_entropy(hidden, weight, labels, **options).sum().backward()
    assert sum(class_counts) == matmul_count * len(weight)


def test_too_small_a_scratch_bound_names_a_sufficient_one(device):
    hidden, weight, bias, labels = create_inputs(device, (20,), 8)
    with pytest.raises(ValueError, match="max_scratch_bytes is 1000, but") as error:
        ce.linear_cross_entropy(hidden, weight, labels, bias=bias, max_scratch_bytes=1000)
    minimum = int(re.search(r"at least (\d+)", str(error.value))[1])
    check_loss(hidden, weight, bias, labels, max_scratch_bytes=minimum)


def test_drop_in_and_patched_model_run_the_matmul_kernels(device, monkeypatch):
    from transformers import AutoModelForCausalLM, LlamaConfig

    from crossent.torch import linear_cross_entropy
    from crossent.transformers import patch

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=300, num_hidden_layers=1, initializer_range=0.5, **sizes)
    model = patch(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)).train()
    monkeypatch.setattr(driver, "run_forward", run_forward := Mock(wraps=driver.run_forward))
    tokens, weight = torch.randint(300, (2, 9), device=device), model.lm_head.weight
    output = model(tokens, labels=tokens)
    hidden, labels = model.model(tokens)[0][:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
    drop_in_loss = linear_cross_entropy(hidden, weight, labels)
    assert run_forward.call_count == 2
    wide = convert_to_float64([weight])
    logits = hidden.detach().double() @ wide[0].T
    expected = torch.nn.functional.cross_entropy(logits, labels)
    assert_close((output.loss, drop_in_loss), (expected.float(), expected.bfloat16()))
    assert output.token_accuracy == (logits.argmax(1) == labels).float().mean()
    assert_gradients_close(
        compute_gradients([output.loss], [weight]), compute_gradients([expected], wide)
    )
