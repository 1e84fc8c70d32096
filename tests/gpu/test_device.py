"""What only a real GPU can show. `make gpu` runs this, and the shared suite on the same device."""

import pytest
import torch
from torch.testing import assert_close

import crossent as ce

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LOSSES = {
    "softmax": lambda z, y: ce.softmax_cross_entropy(z, y, class_weight=z.new_ones(z.shape[1])),
    "sigmoid": lambda z, y: ce.sigmoid_cross_entropy(z, z.detach() > 1, divisor=7),
    "kl": lambda z, y: ce.softmax_kl(z, target_logits=z.detach().flip(0)),
    "linear": lambda z, y: ce.linear_cross_entropy(
        z[:, :64], z[:, 64:128], y.clamp(max=95), divisor=7
    ),
}
every_loss = pytest.mark.parametrize("name", LOSSES)


def inputs(device="cuda", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    z = torch.randn(96, 40_000, generator=generator).bfloat16().to(device, dtype).requires_grad_()
    return z, torch.randint(40_000, (96,), generator=generator).to(device)


def run_step(function, z, labels):
    loss = function(z, labels)
    return loss.detach(), torch.autograd.grad(loss, z)[0]


def assert_identical(first, second):
    assert_close(first, second, rtol=0, atol=0)


@every_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_agrees_with_the_cpu_repeatably_and_leaves_the_logits(name, dtype):
    z, labels = inputs(dtype=dtype)
    before, actual = z.detach().clone(), run_step(LOSSES[name], z, labels)
    assert_identical((run_step(LOSSES[name], z, labels), z.detach()), (actual, before))
    loss, gradient = run_step(LOSSES[name], *inputs("cpu", dtype))
    assert_close(actual[0].cpu(), loss, rtol=1e-5, atol=0)
    error = (actual[1].cpu().float() - gradient.float()).norm() / gradient.float().norm()
    # On tensor cores, the logits' gradient has the inputs' precision.
    assert error < (1e-5 if dtype == torch.float32 else 5e-3 if name == "linear" else 1e-3)


@every_loss
def test_never_waits_for_the_device_and_is_captured_by_a_graph(name):
    z, labels = inputs()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        run_step(LOSSES[name], z, labels)
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_step(LOSSES[name], z, labels)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run_step(LOSSES[name], z, labels)
    z.data.mul_(2)
    labels[::3] = -100
    graph.replay()
    assert_identical(captured, run_step(LOSSES[name], z, labels))


@every_loss
def test_compiles_whole(name):
    torch.compiler.reset()
    compiled = torch.compile(LOSSES[name], fullgraph=True)
    assert_close(run_step(compiled, *inputs()), run_step(LOSSES[name], *inputs()))


def test_more_than_2_to_the_31_logits():
    z = torch.randn(8200, 262_144, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.full((8200,), 262_143, device="cuda")

    def compute_total_loss(z, labels):
        return ce.softmax_cross_entropy(z, labels, reduction="sum")

    tail = z[-3:].detach().requires_grad_()
    assert_identical(
        run_step(compute_total_loss, z, labels)[1][-3:],
        run_step(compute_total_loss, tail, labels[-3:])[1],
    )


def create_layer(row_count, feature_count, class_count, dtype=torch.bfloat16):
    torch.manual_seed(0)
    hidden = torch.randn(row_count, feature_count, device="cuda")
    weight = torch.randn(class_count, feature_count, device="cuda") * 4 / feature_count**0.5
    labels = torch.randint(class_count, (row_count,), device="cuda")
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels


def compute_relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"])
def test_log_probabilities_of_a_real_head_match_float64(dtype):
    is_autocast = dtype == "autocast"
    hidden, weight, labels = create_layer(
        700, 4096, 50_257, torch.float32 if is_autocast else dtype
    )
    labels[::2] = (hidden @ weight.T).argmax(1)[::2]
    with torch.autocast("cuda", torch.bfloat16, enabled=is_autocast):
        log_probs = ce.linear_token_stats(hidden, weight, labels).log_prob
    wide = [(x.bfloat16() if is_autocast else x).double() for x in (hidden, weight)]
    expected = -torch.nn.functional.cross_entropy(wide[0] @ wide[1].T, labels, reduction="none")
    assert_close(log_probs.double(), expected, rtol=0, atol=1e-3)
    gradients = torch.autograd.grad(log_probs.sum(), (hidden, weight))
    for gradient, reference in zip(
        gradients, torch.autograd.grad(expected.sum(), wide), strict=True
    ):
        assert compute_relative_error(gradient, reference) < 4e-3


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_linear_loss_of_more_than_2_to_the_31_logits(reduction):
    hidden, weight, labels = create_layer(8400, 64, 262_144)

    def compute_gradients(first_row):
        options = {
            "reduction": reduction,
            "max_scratch_bytes": 10**10 if reduction == "none" else None,
        }
        loss = ce.linear_cross_entropy(hidden[first_row:], weight, labels[first_row:], **options)
        grad_output = (torch.arange(first_row, 8400, device="cuda") >= 8300).float()
        return torch.autograd.grad(loss, (hidden, weight), grad_output if loss.ndim else None)

    whole, tail = compute_gradients(0), compute_gradients(8300)
    assert compute_relative_error(whole[0][8300:], tail[0][8300:].double()) < 2e-3
    if reduction == "none":
        assert compute_relative_error(whole[1], tail[1].double()) < 2e-3


def measure_scratch_bytes(hidden, weight, labels, **options):
    def count_bytes(statistic):
        return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]

    torch.cuda.reset_peak_memory_stats()
    loss = ce.linear_cross_entropy(hidden, weight, labels, **options)
    gradients = torch.autograd.grad(loss.sum(), [x for x in (hidden, weight) if x.requires_grad])
    assert all(gradient.isfinite().all() for gradient in [x[:1] for x in gradients])
    return count_bytes("peak") - count_bytes("current")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("megabytes", [150, 350, 700])
def test_scratch_stays_within_its_bound(megabytes, reduction, dtype):
    inputs, options = create_layer(5000, 500, 50_257, dtype), {"reduction": reduction}
    # The first call allocates cuBLAS's workspace.
    measure_scratch_bytes(*inputs, **options)
    bound = megabytes * 10**6
    assert bound / 4 < measure_scratch_bytes(*inputs, max_scratch_bytes=bound, **options) <= bound


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_default_scratch_does_not_grow_with_tokens_times_classes(reduction):
    # The logits would take 26 GB.
    assert measure_scratch_bytes(*create_layer(100_000, 64, 131_072), reduction=reduction) < 2.1e9


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_own_device():
    first, second = (run_step(LOSSES["softmax"], *inputs(f"cuda:{index}")) for index in (0, 1))
    assert_close(first, second, rtol=0, atol=0, check_device=False)
