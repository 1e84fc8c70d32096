"""The linear losses equal the softmax losses of the full logits, for any chunk size."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest
import torch
from backend_runners import bfloat16
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from samples import f32, generators, softmax_options
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import crossent as ce
import crossent.torch
from crossent._adapters.jax import linear as jax_linear
from crossent._adapters.torch import linear, schema
from crossent._backends import linear as chunk_loop

CLASS_COUNT, FEATURE_COUNT = 11, 4


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunk_loop, "MAX_CHUNK_ROWS", 4)
    monkeypatch.setattr(chunk_loop, "CLASS_BLOCK_SIZE", 3)
    monkeypatch.setattr(jax_linear, "_WEIGHT_BLOCK_COUNT", 3)


def create_arrays(rng, shape=(3, 5)):
    hidden, weight = (
        rng.standard_normal((*shape, FEATURE_COUNT)),
        rng.standard_normal((CLASS_COUNT, FEATURE_COUNT)),
    )
    labels = np.where(rng.random(shape) < 0.3, -100, rng.integers(CLASS_COUNT, size=shape))
    return hidden, weight, labels, rng.standard_normal(CLASS_COUNT)


def create_tensors(dtype=torch.float64):
    arrays = map(torch.tensor, create_arrays(np.random.default_rng(0)))
    return [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in arrays]


def compute_loss_with_bias(hidden, weight, labels, bias, **options):
    return ce.linear_cross_entropy(hidden, weight, labels, bias=bias, **options)


def compute_all_gradients(backend, hidden, weight, target, **options):
    if not backend.has_autodiff:
        return backend.compute_loss_and_grad(
            ce.linear_cross_entropy, hidden, weight, target, **options
        )
    input_keys = [0, 1, "bias"] if options.get("bias") is not None else [0, 1]
    results = [
        backend.compute_loss_and_grad(
            ce.linear_cross_entropy, hidden, weight, target, wrt=n, **options
        )
        for n in input_keys
    ]
    return results[0][0], [gradient for _, gradient in results]


@settings(max_examples=settings.default.max_examples // 2)
@given(
    rng=generators,
    shape=st.sampled_from([(9,), (3, 5), ()]),
    cap_options=softmax_options,
    flags=st.tuples(*[st.booleans()] * 4),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_equals_the_unfused_loss(backend, rng, shape, cap_options, flags, reduction):
    is_soft, has_bias, is_weighted, is_smoothed = flags
    hidden, weight, labels, bias = create_arrays(rng, shape)
    target = (
        rng.dirichlet(np.ones(CLASS_COUNT), shape) * (labels >= 0)[..., None] if is_soft else labels
    )
    bias, scale = (bias, 0.3) if has_bias else (None, 1)
    options = cap_options | {"reduction": reduction}
    if is_weighted:
        options["sample_weight"] = np.asarray(rng.integers(3, size=shape) * 0.7)
        options["class_weight"] = rng.random(CLASS_COUNT) * (np.arange(CLASS_COUNT) % 3 > 0)
    if is_smoothed:
        options |= {"label_smoothing": 0.1, "z_loss": 0.01}
    logits = scale * (hidden @ weight.T + (0 if bias is None else bias))
    loss, grad_logits = ce.value_and_grad(ce.softmax_cross_entropy)(logits, target, **options)
    grad_logits = scale * grad_logits.reshape(-1, CLASS_COUNT)
    expected = [
        (grad_logits @ weight).reshape(hidden.shape),
        grad_logits.T @ hidden.reshape(-1, FEATURE_COUNT),
        grad_logits.sum(0),
    ]

    hidden[labels < 0] = np.nan
    actual, gradients = compute_all_gradients(
        backend, hidden, weight, target, bias=bias, logit_scale=scale, **options
    )
    assert_allclose(actual, loss, rtol=1e-11, strict=True)
    assert len(gradients) == 2 + has_bias
    for actual_array, expected_array in zip(gradients, expected, strict=False):
        assert_allclose(actual_array, expected_array, rtol=1e-9, atol=1e-13, strict=True)


def test_strided_rows_without_ignored_rows(backend):
    hidden, weight, labels, _ = create_arrays(np.random.default_rng(0), (18,))
    hidden, labels = hidden[::2], labels[::2] % CLASS_COUNT
    loss_and_grad = ce.value_and_grad(ce.softmax_cross_entropy)
    loss, grad_logits = loss_and_grad(hidden @ weight.T, labels)
    actual, gradients = compute_all_gradients(
        backend, hidden, weight, labels, sample_weight=np.ones(1)
    )
    expected = loss, grad_logits @ weight, grad_logits.T @ hidden
    for actual_array, expected_array in zip([actual, *gradients], expected, strict=True):
        assert_allclose(actual_array, expected_array, rtol=1e-9, strict=True)


@pytest.mark.large
def test_sums_across_chunks_are_float32(backend, monkeypatch):
    monkeypatch.setattr(chunk_loop, "MAX_CHUNK_ROWS", 100)
    monkeypatch.setattr(chunk_loop, "CLASS_BLOCK_SIZE", 200)
    arrays = np.ones((1024, 1), bfloat16), np.zeros((512, 1), bfloat16), np.zeros(1024, int)
    loss, (_, gradient) = compute_all_gradients(backend, *arrays, reduction="sum")
    assert_allclose(loss, np.float32(6388.0444), rtol=1e-6, strict=True)
    assert_array_equal(gradient[:2, 0], np.array([-1022, 2], bfloat16), strict=True)


@pytest.mark.parametrize("row_count", [0, 6])
def test_empty_or_fully_ignored_batch(backend, row_count):
    arrays = np.ones((row_count, 2), "f"), np.ones((3, 2), "f"), np.full(row_count, -100)
    loss, gradients = compute_all_gradients(backend, *arrays)
    assert loss == 0
    assert [(x.shape, x.any()) for x in gradients] == [((row_count, 2), False), ((3, 2), False)]


def test_error_reports_the_index_in_the_original_shape(backend):
    hidden, weight, labels, _ = create_arrays(np.random.default_rng(0))
    invalid_labels = np.where(np.arange(15).reshape(3, 5) == 13, CLASS_COUNT, labels)
    for target, options, message in [
        (invalid_labels, {}, r"target\[2, 3\] is 11"),
        (labels, {"divisor": 0}, "divisor"),
    ]:
        if backend.raises_on_invalid_value:
            with pytest.raises(ValueError, match=message):
                backend.compute_loss_and_grad(
                    ce.linear_cross_entropy, hidden, weight, target, **options
                )
        else:
            for result in backend.compute_loss_and_grad(
                ce.linear_cross_entropy, hidden, weight, target, **options
            ):
                assert np.isnan(result).any()
    with pytest.raises(ValueError, match=r"\(classes, features\)"):
        backend.compute_loss_and_grad(ce.linear_cross_entropy, hidden, weight.T, labels)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jax.numpy.asarray])
def test_token_stats(convert):
    hidden, weight, labels, bias = create_arrays(np.random.default_rng(1))
    hidden, weight, bias = map(f32, (hidden, weight, bias))
    hidden[0, 0], labels[0, 0], bias[[3, 7]] = 0, 1, 9  # A tie selects the lowest index.
    logits, options = 2 * (hidden @ weight.T + bias), {"softcap": 50.0, "temperature": 3.0}
    stats = ce.linear_token_stats(
        *map(convert, (hidden, weight, labels)), bias=bias, logit_scale=2, **options
    )
    assert type(stats.prediction) is type(convert(labels))
    options |= {"reduction": "none", "sample_weight": labels >= 0}
    assert_allclose(stats.log_prob, -ce.softmax_cross_entropy(logits, labels, **options), rtol=2e-5)
    assert_allclose(stats.entropy, ce.softmax_entropy(logits, **options), rtol=2e-5)
    assert_array_equal(stats.prediction, np.where(labels >= 0, logits.argmax(-1), -1))


def _compute_token_stats(hidden, weight, labels, bias):
    return ce.linear_token_stats(hidden, weight, labels, bias=bias, softcap=4.0)[:2]


FUNCTIONS = {
    "mean": compute_loss_with_bias,
    "none": lambda *x: compute_loss_with_bias(*x, reduction="none", z_loss=0.1),
    "token stats": _compute_token_stats,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_derivative_in_pytorch(name):
    assert gradcheck(FUNCTIONS[name], create_tensors(), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(FUNCTIONS[name], create_tensors(), fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_derivative_in_jax(name):
    from jax.test_util import check_grads

    hidden, weight, labels, bias = create_arrays(np.random.default_rng(0))
    with jax.enable_x64(True):
        function = jax.jit(lambda h, w, b: FUNCTIONS[name](h, w, labels, b))
        check_grads(function, (hidden, weight, bias), 2, ["rev"], eps=1e-6, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiles_with_fullgraph(name):
    def compute_results(function, inputs):
        values = torch.utils._pytree.tree_leaves(function(*inputs))
        total = sum(value.square().sum() for value in values)
        return values, torch.autograd.grad(total, [x for x in inputs if x.requires_grad])

    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[name], fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(
        compute_results(compiled, create_tensors()),
        compute_results(FUNCTIONS[name], create_tensors()),
    )


@pytest.mark.parametrize("grad_input_names", ["", "hidden weight"])
def test_operator_passes_opcheck(grad_input_names):
    call = ce.linear_cross_entropy.build_call(*create_tensors(torch.float32)[:3], softcap=3.0)
    checks = torch.library.opcheck(
        linear._linear_operator, (grad_input_names, None, None, *schema.pack_call(call))
    )
    assert set(checks.values()) == {"SUCCESS"}


@pytest.fixture
def multiplication_counts(monkeypatch):
    """Record the number of scalar multiplications of each matmul in PyTorch's chunk loop."""
    counts, write_product = [], linear._TorchLinearBackend.write_product

    def count_multiplications(self, a, b, out, add):
        counts.append(a.numel() * b.shape[1])
        write_product(self, a, b, out, add=add)

    monkeypatch.setattr(linear._TorchLinearBackend, "write_product", count_multiplications)
    return counts


@pytest.mark.parametrize(
    ("reduction", "frozen_indices", "matmul_count"),
    [("mean", [], 3), ("mean", [0], 2), ("sum", [1], 2), ("none", [], 4), ("mean", [0, 1], 1)],
)
def test_matmul_count_depends_on_required_gradients(
    multiplication_counts, reduction, frozen_indices, matmul_count
):
    hidden, weight, labels, _ = create_tensors()
    unfused_loss = ce.softmax_cross_entropy(hidden @ weight.T, labels, reduction=reduction)
    expected = torch.autograd.grad(unfused_loss.sum(), [hidden, weight])
    inputs = [
        x.detach() if index in frozen_indices else x for index, x in enumerate([hidden, weight])
    ]
    loss = ce.linear_cross_entropy(*inputs, labels, reduction=reduction)
    if loss.requires_grad:
        loss.sum().backward()
    assert (
        sum(multiplication_counts)
        == matmul_count * (labels >= 0).sum() * CLASS_COUNT * FEATURE_COUNT
    )
    assert_close(
        [x.grad for x in inputs],
        [None if i in frozen_indices else x for i, x in enumerate(expected)],
    )


def test_repeated_backward_and_inplace_modification_check():
    hidden, weight, labels, _ = create_tensors()
    loss = ce.linear_cross_entropy(mutable_hidden := hidden * 1, weight, labels)
    (first,) = torch.autograd.grad(2 * loss, weight, retain_graph=True)
    assert_close(torch.autograd.grad(-loss, weight)[0], first / -2)
    loss = ce.linear_cross_entropy(mutable_hidden := hidden * 1, weight, labels)
    mutable_hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.fixture
def emulated_cuda(monkeypatch):
    """Use half-precision matmuls with float32 sums and no row skipping, and record each matmul."""
    matmuls = []

    class EmulatedCudaBackend(linear._TorchLinearBackend):
        def __init__(self, call):
            super().__init__(call)
            self.is_host, self.matmul_dtype = False, call.operands["hidden"].dtype

        def write_product(self, a, b, out, add):
            matmuls.append((a, b, out))
            out.copy_(a.float() @ b.float() + (out if add else 0))

    monkeypatch.setattr(linear, "_TorchLinearBackend", EmulatedCudaBackend)
    return matmuls


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("emulate_cuda", [False, True])
def test_float16_loss_scaling_prevents_underflow(request, emulate_cuda, reduction):
    if emulate_cuda:
        request.getfixturevalue("emulated_cuda")
    hidden = torch.tensor([[1], [torch.nan]], dtype=torch.float16)
    weight = torch.tensor([[18], [0]], dtype=torch.float16, requires_grad=True)
    options = {"sample_weight": torch.tensor([1, torch.nan]), "reduction": reduction}
    loss = ce.linear_cross_entropy(hidden, weight, [0, -100], **options)
    loss.backward(torch.tensor([65536, torch.nan] if loss.ndim else 65536.0))
    assert_allclose(weight.grad[:, 0], 65536 * np.exp(-18) * np.array([-1, 1]), rtol=3e-3)


@pytest.mark.parametrize("chunk_rows", [150, 300], ids=["not transposed", "transposed"])
def test_matmuls_large_enough_for_onednn(monkeypatch, chunk_rows):
    monkeypatch.undo()
    monkeypatch.setattr(chunk_loop, "MAX_CHUNK_ROWS", chunk_rows)
    torch.manual_seed(0)
    hidden, weight = torch.randn(599, 288)[:, ::2], torch.randn(144, 2500).T / 12
    labels, results = torch.randint(2500, (599,)), []
    for dtype in (torch.float32, torch.float64):
        inputs = [x.to(dtype).requires_grad_() for x in (hidden, weight)]
        with torch.autocast("cpu", torch.bfloat16):
            loss = ce.linear_cross_entropy(*inputs, labels, reduction="sum")
        results.append([x.float() for x in (loss, *torch.autograd.grad(loss, inputs))])
    assert_close(*results, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("class_count", [17, 128, 145])
def test_half_precision_matmuls_are_aligned_and_logits_are_float32(
    emulated_cuda, dtype, class_count
):
    torch.manual_seed(0)
    hidden, weight = torch.randn(7, 64).to(dtype), torch.randn(class_count, 64).to(dtype)
    # Rounded to half precision, this bias would be a constant.
    bias, target = 3000 + torch.rand(class_count), torch.rand(7, class_count).softmax(-1)
    inputs = [x.requires_grad_() for x in (hidden, weight, bias)]
    loss = compute_loss_with_bias(hidden, weight, target, bias)
    logits = hidden.double() @ weight.double().T + bias
    expected = torch.nn.functional.cross_entropy(logits, target.double())
    assert_close(loss.double(), expected, rtol=2e-5, atol=0)
    gradients = (torch.autograd.grad(x, inputs) for x in (loss, expected))
    for actual, reference in zip(*gradients, strict=True):
        tolerance = 2 * torch.finfo(dtype).eps * reference.abs().max().item()
        assert_close(actual, reference, rtol=0, atol=tolerance)

    assert emulated_cuda
    for a, b, out in emulated_cuda:
        assert (a.dtype, b.dtype, out.dtype) == (dtype, dtype, torch.float32)
        assert all(max(x.stride()) % 64 == x.storage_offset() % 64 == 0 for x in (a, b, out))
        assert all(size < 64 or size % 64 == 0 for size in (*a.shape, *b.shape))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_jax_matmul_precision_applies_to_every_matmul(reduction):
    hidden, weight, labels, bias = create_arrays(np.random.default_rng(0))

    @jax.jit
    def compute_loss(hidden, weight):
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("raise"):
            return compute_loss_with_bias(hidden, weight, labels, bias, reduction=reduction).sum()

    text = jax.jit(jax.grad(compute_loss, (0, 1))).lower(hidden, weight).as_text()
    assert text.count("stablehlo.dot_general") == text.count("[HIGHEST, HIGHEST]") >= 3


@pytest.mark.parametrize("name", FUNCTIONS)
def test_strict_rank_promotion_in_jax(name):
    hidden, weight, labels, bias = map(jax.numpy.asarray, create_arrays(np.random.default_rng(0)))

    def compute_total(bias):
        return sum(x.sum() for x in jax.tree.leaves(FUNCTIONS[name](hidden, weight, labels, bias)))

    inputs = create_tensors()
    total = sum(x.sum() for x in jax.tree.leaves(FUNCTIONS[name](*inputs)))
    with jax.numpy_rank_promotion("raise"):
        actual = jax.grad(compute_total)(bias)
    assert_allclose(actual, torch.autograd.grad(total, inputs[3])[0], atol=1e-5)


@pytest.mark.parametrize("route", ["create_graph", "func.grad", "func.jacfwd"])
def test_cpu_autocast_changes_no_derivative(route):
    hidden, weight, labels, bias = create_tensors(torch.float32)

    def compute_loss(hidden, weight):
        return compute_loss_with_bias(hidden, weight, labels, bias)

    expected = torch.autograd.grad(compute_loss(hidden, weight), (hidden, weight))
    with torch.autocast("cpu", torch.bfloat16):
        if route == "create_graph":
            loss = compute_loss(hidden, weight)
            actual = torch.autograd.grad(loss, (hidden, weight), create_graph=True)
        else:
            transform = torch.func.grad if route == "func.grad" else torch.func.jacfwd
            actual = transform(compute_loss, (0, 1))(hidden, weight)
    assert_close(actual, expected, rtol=0, atol=1e-6)


def test_inside_shard_map():
    hidden, weight, labels, bias = create_arrays(np.random.default_rng(0), (18,))
    labels[:6] = -100  # So that one device skips more chunks than the other.
    row_sharded, replicated = jax.P("data"), jax.P()
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.shard_map(
        mesh=mesh, in_specs=(row_sharded, replicated, row_sharded, replicated), out_specs=replicated
    )
    def loss(*arrays):
        return jax.lax.psum(compute_loss_with_bias(*arrays, reduction="sum"), "data")

    actual = jax.jit(jax.grad(loss, (0, 1, 3)))(f32(hidden), f32(weight), labels, f32(bias))
    loss_and_grad = ce.value_and_grad(ce.linear_cross_entropy)
    expected = loss_and_grad(hidden, weight, labels, bias=bias, reduction="sum")[1]
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(actual_array, expected_array, atol=1e-5)


def test_gradient_of_zero_sample_weight(backend):
    if not backend.has_autodiff:
        pytest.skip("value_and_grad does not differentiate sample_weight")
    hidden, weight, labels, _ = create_arrays(np.random.default_rng(0), (9,))
    labels[:2], hidden[0] = 1, np.nan
    options = {"sample_weight": 1.0 * (np.arange(9) == 8), "reduction": "sum"}
    actual = backend.compute_loss_and_grad(
        ce.linear_cross_entropy, hidden, weight, labels, wrt="sample_weight", **options
    )
    expected = ce.softmax_cross_entropy(hidden @ weight.T, labels, reduction="none")
    assert_allclose(actual[1], np.nan_to_num(expected), rtol=1e-11)


def test_scratch_is_independent_of_the_token_count(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(chunk_loop, "CHUNK_BYTES", 1_000_000)
    hidden, weight = np.ones((8, 501, 16), "f")[:, 1:], np.ones((5000, 16), "f")
    loss_and_grad, labels = ce.value_and_grad(ce.linear_cross_entropy), np.zeros((8, 500), int)
    loss_and_grad(hidden, weight, labels)
    tracemalloc.start()
    loss_and_grad(hidden, weight, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < hidden.nbytes + weight.nbytes + 1_500_000


@pytest.mark.parametrize("out_features", [(), (2,)])
@pytest.mark.parametrize("is_soft", [False, True])
def test_drop_in_module(out_features, is_soft):
    torch.manual_seed(0)
    options = {
        "out_features": out_features,
        "bias": True,
        "weight": torch.rand(5),
        "label_smoothing": 0.1,
    }
    torch_module = torch.nn.LinearCrossEntropyLoss(3, 5, **options)
    crossent_module = crossent.torch.LinearCrossEntropyLoss(3, 5, **options)
    assert isinstance(crossent_module, type(torch_module))
    assert repr(crossent_module) == repr(torch_module)
    crossent_module = pickle.loads(pickle.dumps(crossent_module))
    crossent_module.load_state_dict(torch_module.state_dict())
    x = torch.randn(9, 3)
    target = torch.rand(9, 5, *out_features) if is_soft else torch.randint(5, (9, *out_features))
    results = [
        (loss := m(x, target), torch.autograd.grad(loss, list(m.parameters())))
        for m in (crossent_module, torch_module)
    ]
    assert_close(*results)
