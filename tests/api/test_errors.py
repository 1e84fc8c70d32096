"""Invalid input raises an error with the argument, index and value, or returns NaN if traced."""

import re
from math import inf

import numpy as np
import pytest
from backend_runners import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from samples import f32

import crossent as ce

softmax, sigmoid = ce.softmax_cross_entropy, ce.sigmoid_cross_entropy
Z, LABELS, HALVES = np.zeros((3, 2), np.float32), np.array([0, 1, 0]), np.full((3, 2), 0.5, "f")


def copy_with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


INVALID_VALUES = {
    "target[1] is -1, but class indices run from 0 to 1": (
        softmax,
        [Z, copy_with_value(LABELS, 1, -1)],
        {},
    ),
    "target[2] is 2": (softmax, [Z, copy_with_value(LABELS, 2, 2).astype(np.uint8)], {}),
    "target[0] is -100": (softmax, [Z, copy_with_value(LABELS, 0, -100)], {"ignore_index": None}),
    "target[1, :] sums to 0.75 along axis 1": (
        softmax,
        [Z, copy_with_value(HALVES, (1, 0), 0.25)],
        {},
    ),
    "target[:, 0] sums to 1.5 along axis 0": (softmax, [Z, HALVES], {"axis": 0}),
    "target[2, 1] is -0.5": (softmax, [Z, copy_with_value(HALVES, 2, [1.5, -0.5])], {}),
    "class_weight[1] is -2.0": (softmax, [Z, LABELS * 0], {"class_weight": f32([1, -2])}),
    "sample_weight[2] is inf": (softmax, [Z, LABELS], {"sample_weight": f32([1, 0, inf])}),
    "divisor is 0.0": (softmax, [Z, LABELS], {"divisor": 0}),
    "divisor is -3": (softmax, [Z, LABELS], {"divisor": np.array(-3)}),
    "target[1, 1] is 2.0, but must lie in [0, 1]": (
        sigmoid,
        [Z, copy_with_value(HALVES, (1, 1), 2)],
        {},
    ),
    "target[0, 1] is -1": (
        ce.sigmoid_quadratic,
        [Z, copy_with_value(Z.astype(int), (0, 1), -1)],
        {},
    ),
    "sample_weight[1, 0] is -1.0": (sigmoid, [Z, Z], {"sample_weight": f32([[1], [-1], [1]])}),
    "pos_weight[0, 1] is -1.0": (sigmoid, [Z, Z], {"pos_weight": f32([[1, -1]])}),
    "rho[1] is 1.5": (ce.sigmoid_sparsity_penalty, [Z], {"rho": f32([0.1, 1.5])}),
    "p[0, :] sums to 2.0": (ce.info.entropy, [copy_with_value(HALVES, 0, 1)], {}),
    "p[1, :] sums to 0.0": (ce.info.entropy, [copy_with_value(HALVES, 1, 0)], {"normalize": True}),
    "q sums to 3.0": (ce.info.kl_divergence, [HALVES, f32([1, 2])], {}),
    "q[1] is -0.25": (ce.info.cross_entropy, [HALVES, f32([1.25, -0.25])], {}),
    "q[1] is 1.25": (ce.info.binary_cross_entropy, [HALVES, f32([0, 1.25])], {}),
}


@pytest.mark.parametrize("message", INVALID_VALUES)
def test_invalid_value(backend, message):
    function, arguments, options = INVALID_VALUES[message]
    if backend.raises_on_invalid_value:
        with pytest.raises(ValueError, match=re.escape(message)):
            backend.compute_loss_and_grad(function, *arguments, **options)
    else:
        loss, gradient = backend.compute_loss_and_grad(function, *arguments, **options)
        assert np.isnan(loss).any()
        assert np.isnan(gradient).any()


INVALID_ARGUMENTS = {
    "indices of shape (3,)": (softmax, [Z, LABELS[:2]], {}),
    "Convert it to integers": (softmax, [Z, LABELS.astype(np.float32)], {}),
    "Convert it to floats": (softmax, [Z, Z.astype(int)], {}),
    "axis=2 is out of range": (softmax, [Z, LABELS], {"axis": 2}),
    "size >= 1 along axis=-1": (softmax, [Z[:, :0], LABELS], {}),
    "shape (2,)": (softmax, [Z, LABELS], {"class_weight": f32([1, 1, 1])}),
    "sample_weight.reshape((3,))": (softmax, [Z, LABELS], {"sample_weight": f32([[1], [1], [1]])}),
    "sample_weight.reshape((3, 1))": (sigmoid, [Z, Z], {"sample_weight": f32([1, 1, 1])}),
    "pos_weight.reshape((1, 2))": (sigmoid, [Z, Z], {"pos_weight": f32([1, 1])}),
    "the logits' shape (3, 2)": (sigmoid, [Z, Z[:, :1]], {}),
    "target_logits has shape (2,)": (ce.softmax_kl, [Z], {"target_logits": Z[0]}),
    "got 'average'": (sigmoid, [Z, Z], {"reduction": "average"}),
    "divisor requires": (sigmoid, [Z, Z], {"reduction": "sum", "divisor": 2}),
    "divisor must be a number or 0-d": (sigmoid, [Z, Z], {"divisor": f32([2])}),
    "label_smoothing is 1.5": (sigmoid, [Z, Z], {"label_smoothing": 1.5}),
    "temperature is 0": (ce.softmax_entropy, [Z], {"temperature": 0}),
    "softcap is nan": (ce.softmax_entropy, [Z], {"softcap": np.nan}),
    "z_loss is -1": (softmax, [Z, LABELS], {"z_loss": -1}),
    "pos_weight is -1": (sigmoid, [Z, Z], {"pos_weight": -1}),
    "(examples, units)": (ce.sigmoid_sparsity_penalty, [Z[0]], {"rho": 0.1}),
    "rho is 2": (ce.sigmoid_sparsity_penalty, [Z], {"rho": 2}),
    "do not broadcast": (ce.info.cross_entropy, [HALVES, HALVES.T], {}),
    "base is 1": (ce.info.entropy, [HALVES], {"base": 1}),
}


@pytest.mark.parametrize("message", INVALID_ARGUMENTS)
def test_invalid_shape_or_option(backend, message):
    function, arguments, options = INVALID_ARGUMENTS[message]
    with pytest.raises(ValueError, match=re.escape(message)):
        backend.compute_loss_and_grad(function, *arguments, **options)


def test_complex_logits_raise(backend):
    with pytest.raises(TypeError, match=r"logits must .* real numbers"):
        backend.compute_loss(softmax, Z.astype(np.complex64), LABELS)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_target_outside_the_domain_by_rounding_is_accepted(backend, dtype):
    above_one = np.nextafter(dtype(1), dtype(2))
    z, y = f32([inf, -inf]), np.array([above_one, 1 - above_one], dtype)
    assert backend.compute_loss(sigmoid, z, y) == 0
    assert_allclose(backend.compute_loss(softmax, f32([0, -inf]), y), 0)


def test_uint64_label_does_not_wrap_to_ignore_index():
    with pytest.raises(ValueError, match=f"target\\[0\\] is {2**64 - 100}"):
        softmax(Z[:1], np.array([2**64 - 100], np.uint64))


@pytest.mark.parametrize(
    ("logits", "error", "message"),
    [
        ([[0, 1], [2]], ValueError, "logits is not a rectangular array"),
        ([["a", "b"]], TypeError, "logits must hold real numbers"),
        (None, TypeError, "logits must hold real numbers"),
        (np.ma.masked_equal([[0.0, 1.0]], 1), TypeError, "its mask would be lost"),
    ],
)
def test_non_numeric_logits_raise(logits, error, message):
    with pytest.raises(error, match=message):
        softmax(logits, [0])


def test_invalid_out_raises():
    loss_and_grad, z, y = ce.value_and_grad(sigmoid), np.zeros(5), np.zeros(4)
    for out, message in [
        (np.zeros(4, np.float32), "out must be a float64 array"),
        (np.broadcast_to(0.0, 4), "read-only"),
        (y, "out overlaps target"),
        (z[1:], "out overlaps logits"),
    ]:
        with pytest.raises(ValueError, match=message):
            loss_and_grad(z[:4], y, out=out)


def test_error_leaves_logits_passed_as_out_unchanged():
    z = np.ones((3, 2))
    with pytest.raises(ValueError, match="target"):
        ce.value_and_grad(softmax)(z, [0, 1, 5], out=z)
    assert_array_equal(z, 1)


def test_gradient_functions_reject_unsupported_losses():
    with pytest.raises(TypeError, match="requires a crossent loss function"):
        ce.value_and_grad(np.sum)
    with pytest.raises(TypeError, match="softmax_cross_entropy or sigmoid_cross_entropy"):
        ce.grad_and_hessian(ce.sigmoid_quadratic)
