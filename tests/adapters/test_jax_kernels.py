"""Large JAX calls on the CPU run the kernels, and must match the array operations."""

import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CALLS
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import crossent as ce

_rng = np.random.default_rng(0)
Z, LABELS = _rng.standard_normal((1000, 20), np.float32), _rng.integers(20, size=1000)
EXPECTED = ce.value_and_grad(ce.softmax_cross_entropy)(Z, LABELS)
compute_loss_and_gradient = jax.value_and_grad(ce.softmax_cross_entropy)


def uses_kernels(function, *arguments):
    return "custom_call @crossent" in jax.jit(function).lower(*arguments).as_text()


def run_without_kernels(function, *arguments):
    """Under vmap, the primitive falls back to array operations."""
    results = jax.jit(jax.vmap(function))(*(x[None] for x in arguments))
    return jax.tree.map(lambda x: x[0], results)


def assert_trees_close(actual, expected, rtol=1e-5, atol=0):
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(*pair, rtol=rtol, atol=atol)


@pytest.mark.parametrize("name", CALLS)
def test_kernel_losses_and_gradients_match_array_operations(name):
    function, arrays = CALLS[name]
    arrays = [np.concatenate([x] * 900) if len(x) == 5 else x for x in arrays]
    float_indices = [index for index, x in enumerate(arrays) if x.dtype.kind == "f"]
    value_and_grad = jax.value_and_grad(lambda *x: 3 * function(*x).sum(), float_indices)
    with jax.enable_x64(True):
        assert uses_kernels(value_and_grad, *arrays)
        assert_trees_close(
            jax.jit(value_and_grad)(*arrays),
            run_without_kernels(value_and_grad, *arrays),
            1e-10,
            1e-14,
        )


def test_options_of_a_higher_precision_and_a_divisor():
    options = {"temperature": 0.7, "softcap": 5.0, "divisor": 7, "ignore_index": 3}
    with jax.enable_x64(True):
        actual = jax.jit(partial(compute_loss_and_gradient, **options))(Z, LABELS)
    assert actual[0].dtype == actual[1].dtype == np.float32
    assert_trees_close(actual, ce.value_and_grad(ce.softmax_cross_entropy)(Z, LABELS, **options))


@pytest.mark.parametrize("shape", [(1000, 20), (3, 140_001)])
def test_invalid_row_is_nan_and_ignored_row_is_zero_for_any_cotangent(shape):
    z, labels = jnp.zeros(shape), np.ones(shape[0], int)
    labels[:2] = -1, -100
    unreduced = partial(ce.softmax_cross_entropy, target=labels, reduction="none")
    loss, compute_vjp = jax.vjp(unreduced, z)
    (gradient,) = compute_vjp(jnp.ones_like(loss).at[1].set(jnp.nan))
    assert_allclose(loss[:3], [np.nan, 0, np.log(shape[1])], rtol=1e-6)
    assert_allclose(gradient[:3, -1], [np.nan, 0, 1 / shape[1]], rtol=1e-6)
    with pytest.raises(ValueError, match=r"target\[0\] is -1"):
        unreduced(z)


@pytest.mark.parametrize("wrap", [lambda loss: loss, jax.checkpoint], ids=["plain", "checkpoint"])
def test_second_derivatives_through_a_scan(wrap):
    def sum_losses(z, labels):
        loss = wrap(lambda scale: ce.softmax_cross_entropy(scale * z, labels))
        return jax.lax.scan(lambda sum_, x: (sum_ + loss(x), None), 0.0, jnp.arange(3.0))[0]

    compute_hvp = jax.grad(lambda z, labels: (jax.grad(sum_losses)(z, labels) * Z).sum())
    assert uses_kernels(jax.grad(sum_losses), Z, LABELS)
    assert_trees_close(
        jax.jit(compute_hvp)(Z, LABELS), run_without_kernels(compute_hvp, Z, LABELS), atol=1e-8
    )


def test_exported_and_sharded_programs_use_array_operations():
    exported = jax.export.export(jax.jit(compute_loss_and_gradient))(Z, LABELS)
    assert "custom_call @crossent" not in exported.mlir_module()
    assert_trees_close(exported.call(Z, LABELS), EXPECTED)
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    row_sharding = NamedSharding(mesh, PartitionSpec("rows"))
    sharded = jax.jit(compute_loss_and_gradient, in_shardings=row_sharding)
    assert "custom_call @crossent" not in sharded.lower(Z, LABELS).as_text()
    assert_trees_close(sharded(Z, LABELS), EXPECTED)
    assert_trees_close(
        compute_loss_and_gradient(*jax.device_put((Z, LABELS), row_sharding)), EXPECTED
    )


def test_new_shapes_share_one_registered_target():
    targets = set()
    for row_count in (900, 910, 920):
        arguments = Z[:row_count], LABELS[:row_count]
        lowered = jax.jit(ce.softmax_cross_entropy).lower(*arguments)
        targets |= set(re.findall(r"custom_call @(crossent\w+)", lowered.as_text()))
        assert_trees_close(lowered.compile()(*arguments), ce.softmax_cross_entropy(*arguments))
    assert len(targets) == 1


def test_concurrent_calls_on_two_devices_are_bit_identical():
    z, labels = np.tile(Z, (10, 1)), np.tile(LABELS, 10)
    inputs = [jax.device_put((z, labels), device) for device in jax.devices("cpu")]
    first, *others = [jax.jit(compute_loss_and_gradient)(*pair)[1] for pair in inputs * 20]
    for gradient in others:
        assert_array_equal(gradient, first)


def test_cached_program_runs_in_a_process_that_exits_with_pending_calls(tmp_path):
    program = f"""
import jax, crossent as ce
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
loss, z = jax.jit(ce.softmax_entropy), jax.numpy.zeros((2000, 1000))
print(loss(z))
pending = [loss(z) for _ in range(20)]
"""
    listings = []
    for _ in range(2):
        output = subprocess.check_output([sys.executable, "-c", program], timeout=120)
        assert_allclose(float(output), np.log(1000), rtol=1e-5)
        listings.append(sorted(tmp_path.iterdir()))
    assert listings[0] == listings[1] != []
