"""Mathematical identities between the losses, independent of the oracle."""

import numpy as np
import pytest
import samples
from backend_runners import bfloat16
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from samples import ROW_COUNT, class_counts, generators

import crossent as ce

with_fewer_examples = settings(max_examples=max(settings.default.max_examples // 4, 1))


def assert_all_close(first, second, rtol=2e-5):
    for a, b in zip(first, second, strict=True):
        assert_allclose(a, b, rtol=rtol, atol=1e-30)


@with_fewer_examples
@given(rng=generators)
def test_two_class_softmax_equals_sigmoid(backend, rng):
    z = (20 * rng.standard_normal(ROW_COUNT)).astype(np.float32)
    labels = rng.integers(2, size=ROW_COUNT)
    two_class_logits = np.stack([np.zeros_like(z), z], axis=1)
    loss, gradient = backend.compute_loss_and_grad(
        ce.softmax_cross_entropy, two_class_logits, labels, reduction="none"
    )
    assert_all_close(
        (loss, gradient[:, 1]),
        backend.compute_loss_and_grad(ce.sigmoid_cross_entropy, z, labels, reduction="none"),
    )


@with_fewer_examples
@given(rng=generators, class_count=class_counts)
def test_one_hot_equals_index(backend, rng, class_count):
    z = samples.draw_logits(rng, (ROW_COUNT, class_count), np.float32, masks=False)
    labels = rng.integers(class_count, size=ROW_COUNT)
    labels[::2], labels[3] = z.argmax(1)[::2], -100
    one_hot = (labels[:, None] == np.arange(class_count)).astype(np.float32)
    options = {
        "class_weight": samples.draw_weights(rng, class_count, np.float32),
        "sample_weight": samples.draw_weights(rng, ROW_COUNT, np.float32),
    }
    assert_all_close(
        *(
            backend.compute_loss_and_grad(ce.softmax_cross_entropy, z, y, **options)
            for y in (labels, one_hot)
        )
    )


@with_fewer_examples
@given(rng=generators, class_count=class_counts)
def test_cross_entropy_is_entropy_plus_divergence(backend, rng, class_count):
    p, q = (samples.draw_distributions(rng, (ROW_COUNT, class_count), np.float64) for _ in range(2))
    cross_entropy = backend.compute_loss(ce.info.cross_entropy, p, q, base=2)
    divergence = backend.compute_loss(ce.info.kl_divergence, p, q, base=2)
    assert_all_close(
        [cross_entropy], [backend.compute_loss(ce.info.entropy, p, base=2) + divergence], rtol=2e-12
    )
    assert (divergence >= 0).all()


@with_fewer_examples
@given(rng=generators, class_count=class_counts)
def test_logits_agree_with_probabilities(backend, rng, class_count):
    z, target_logits = 2 * rng.standard_normal((2, ROW_COUNT, class_count))
    q, p = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (z, target_logits))
    from_logits = [
        backend.compute_loss(ce.softmax_cross_entropy, z, p, reduction="none"),
        backend.compute_loss(ce.softmax_kl, z, target_logits=target_logits, reduction="none"),
        backend.compute_loss(ce.softmax_entropy, z, reduction="none"),
    ]
    from_probabilities = [
        ce.info.cross_entropy(p, q),
        ce.info.kl_divergence(p, q),
        ce.info.entropy(q),
    ]
    assert_all_close(from_logits, from_probabilities, rtol=1e-10)


def test_smoothing_and_class_weights_combine_as_in_pytorch():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    z, weight = rng.standard_normal((9, 4)), rng.random(4)
    labels = np.array([0, 1, 2, 3, -100, 1, 1, 0, 3])
    expected = torch.nn.functional.cross_entropy(
        *map(torch.from_numpy, (z, labels, weight)), label_smoothing=0.3
    )
    actual = ce.softmax_cross_entropy(z, labels, class_weight=weight, label_smoothing=0.3)
    assert_allclose(actual, expected, rtol=1e-13)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("class_count", [None, 5, 70])
def test_half_precision_is_float32_rounded_once(backend, dtype, class_count):
    rng = np.random.default_rng(1)
    z = (4 * rng.standard_normal((300, class_count or 2))).astype(dtype)
    function = ce.softmax_cross_entropy if class_count else ce.sigmoid_cross_entropy
    target = rng.integers(class_count, size=300) if class_count else rng.random(z.shape) < 0.5
    # Loss scaling: without it these gradients underflow in float16.
    options = {"divisor": 1e7, "grad_output": 65536.0} if backend.has_autodiff else {}
    loss, gradient = backend.compute_loss_and_grad(function, z, target, **options)
    float32_loss, float32_gradient = backend.compute_loss_and_grad(
        function, z.astype(np.float32), target, **options
    )
    assert (loss.dtype, gradient.dtype) == (np.float32, dtype)
    assert_allclose(loss, float32_loss, rtol=1e-6)
    assert_array_equal(gradient.astype(float), float32_gradient.astype(dtype).astype(float))


@pytest.mark.parametrize("function", [ce.softmax_cross_entropy, ce.sigmoid_cross_entropy])
def test_hessian_matches_finite_differences(function):
    rng = np.random.default_rng(2)
    z, step = rng.standard_normal((6, 3)), 1e-6
    if function is ce.softmax_cross_entropy:
        target = rng.integers(3, size=6)
        options = {"softcap": 2.0, "temperature": 0.7, "z_loss": 0.3, "label_smoothing": 0.1}
        options |= {"class_weight": rng.random(3), "sample_weight": rng.random(6)}
    else:
        target, options = rng.random(z.shape), {"pos_weight": 3, "label_smoothing": 0.1}
    compute_derivatives = ce.grad_and_hessian(function)
    gradient, hessian = compute_derivatives(z, target, **options)
    assert_array_equal(
        gradient, ce.value_and_grad(function)(z, target, reduction="sum", **options)[1]
    )
    for column, perturbation in enumerate(step * np.eye(3)):
        above, below = (
            compute_derivatives(z + sign * perturbation, target, **options)[0] for sign in (1, -1)
        )
        assert_allclose(hessian[:, column], (above - below)[:, column] / (2 * step), rtol=1e-6)


def test_hessian_is_accurate_for_saturated_logits():
    _, hessian = ce.grad_and_hessian(ce.sigmoid_cross_entropy)([40.0], [1])
    assert_allclose(hessian, [4.2483543e-18], rtol=1e-7)
    _, hessian = ce.grad_and_hessian(ce.softmax_cross_entropy)([[40.0, 0.0]], [0])
    assert_allclose(hessian, [[4.2483543e-18] * 2], rtol=1e-7)
