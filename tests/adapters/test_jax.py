"""JAX's transforms. Accuracy is tested with the other backends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CALLS
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import crossent as ce

parametrize_calls = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64(True):
        yield


@parametrize_calls
def test_first_and_second_derivatives_of_every_argument(name):
    function, arrays = CALLS[name]
    floats = [jnp.asarray(array) for array in arrays if array.dtype.kind == "f"]

    @jax.jit
    def compute_loss(*float_arrays):
        remaining = iter(float_arrays)
        return function(*(next(remaining) if x.dtype.kind == "f" else x for x in arrays))

    check_grads(compute_loss, floats, order=2, modes=["rev"], eps=1e-6, atol=1e-6, rtol=1e-5)
    check_grads(compute_loss, floats, order=1, modes=["fwd"], eps=1e-6, atol=1e-7, rtol=1e-6)


@parametrize_calls
def test_vmap_and_hessian(name):
    function, (first, *others) = CALLS[name]
    batch = [np.stack([x, x[::-1]]) for x in (first, *others)]
    expected = [function(*(x[index] for x in batch)) for index in range(2)]
    losses = jax.vmap(function)(*map(jnp.asarray, batch))
    assert isinstance(losses, jax.Array)
    assert_allclose(losses, expected, rtol=1e-12)

    def sum_losses(x):
        return function(x, *others).sum()

    direction = np.random.default_rng(0).standard_normal(first.shape)
    compute_gradient, step = jax.jit(jax.grad(sum_losses)), 1e-7 * direction
    expected_hvp = (compute_gradient(first + step) - compute_gradient(first - step)) / 2e-7
    hessian = jax.jit(jax.hessian(sum_losses))(first)
    assert_allclose(
        np.tensordot(hessian, direction, first.ndim), expected_hvp, rtol=1e-5, atol=1e-7
    )


@pytest.mark.parametrize(
    ("function", "logits", "target"),
    [(ce.sigmoid_cross_entropy, [40.0], [1]), (ce.softmax_cross_entropy, [40.0, 0.0], 0)],
)
def test_second_derivatives_are_accurate_in_the_tails(function, logits, target):
    for hessian in (jax.hessian(function), jax.jacrev(jax.grad(function))):
        assert_allclose(abs(hessian(jnp.array(logits), target)), 4.2483543e-18, rtol=1e-7)


def test_invalid_values_raise_outside_a_trace_and_return_nan_inside():
    z, labels = jnp.zeros((2, 3)), jnp.array([0, 3])
    with pytest.raises(ValueError, match=r"target\[1\] is 3"):
        ce.softmax_cross_entropy(z, labels)
    assert jnp.isnan(jax.jit(lambda: ce.softmax_cross_entropy(z, labels))())


def test_float32_stays_float32_with_float64_weights():
    z = jnp.zeros((2, 3), jnp.float32)
    loss = ce.softmax_cross_entropy(z, [0, 1], sample_weight=[1.0, 2.0], temperature=2.0)
    assert loss.dtype == jnp.float32
    assert_allclose(loss, np.log(3), rtol=1e-6)


def test_labels_too_large_for_jax_do_not_wrap():
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"target\[0\]"):
        ce.softmax_cross_entropy(jnp.zeros((1, 2)), np.array([2**32 + 1]))


def test_strict_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        gradient = jax.grad(ce.softmax_cross_entropy)(jnp.zeros((1, 2)), [0])
    assert_allclose(gradient, [[-0.5, 0.5]])
