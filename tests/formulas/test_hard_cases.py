"""Small inputs on which other libraries fail. The expected values are from mpmath."""

from math import inf, log, nan

import numpy as np
import pytest
from backend_runners import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from samples import f32, f64

import crossent as ce

softmax, sigmoid = ce.softmax_cross_entropy, ce.sigmoid_cross_entropy
FIRST_CLASS = np.array([0])
EXP_MINUS_20 = 2.0611536e-9

# function, arguments, options, loss, gradient (None: not compared)
CASES = {
    "confident softmax": (
        softmax,
        [f32([[20, 0]]), FIRST_CLASS],
        {},
        EXP_MINUS_20,
        [[-EXP_MINUS_20, EXP_MINUS_20]],
    ),
    "confident one-hot": (
        softmax,
        [f32([[20, 0]]), f32([[1, 0]])],
        {},
        EXP_MINUS_20,
        [[-EXP_MINUS_20, EXP_MINUS_20]],
    ),
    "confident sigmoid": (sigmoid, [f32([-10]), FIRST_CLASS], {}, 4.5398899e-5, [4.5397869e-5]),
    "float64 sigmoid": (sigmoid, [f64([40]), f64([1])], {}, 4.2483543e-18, [-4.2483543e-18]),
    "saturated quadratic": (
        ce.sigmoid_quadratic,
        [f32([20]), FIRST_CLASS],
        {},
        0.5,
        [EXP_MINUS_20],
    ),
    "common offset": (softmax, [f32([[1e8, 1e8]]), FIRST_CLASS], {}, log(2), [[-0.5, 0.5]]),
    "infinite logits": (
        sigmoid,
        [f32([-inf, inf, -inf, inf]), f32([0, 1, 1, 0])],
        {"reduction": "none"},
        [0, 0, inf, inf],
        [0, 0, -1, 1],
    ),
    "masked class": (softmax, [f32([[-inf, 0]]), f32([[0, 1]])], {}, 0, [[0, 0]]),
    "mass on a masked class": (softmax, [f32([[-inf, 0]]), FIRST_CLASS], {}, inf, [[-1, 1]]),
    "smoothing on a masked class": (
        softmax,
        [f32([[0, -inf]]), FIRST_CLASS],
        {"label_smoothing": 0.1},
        inf,
        [[0.05, -0.05]],
    ),
    "mask with softcap": (
        softmax,
        [f32([[-100, -inf]]), FIRST_CLASS],
        {"softcap": 30},
        0,
        [[0, 0]],
    ),
    "masked on both sides": (
        ce.softmax_kl,
        [f32([[0, 0, -inf]])],
        {"target_logits": f32([[0, 1, -inf]])},
        0.11094407,
        [[0.23105858, -0.23105858, 0]],
    ),
    "underflowed target on a masked class": (
        ce.softmax_kl,
        [f32([[0, -inf]])],
        {"target_logits": f32([[0, -500]])},
        inf,
        [[0, 0]],
    ),
    "masked entropy": (ce.softmax_entropy, [f32([[0, 0, -inf]])], {}, log(2), [[0, 0, 0]]),
    "ignored row": (
        softmax,
        [f32([[0, 0], [-inf, -inf]]), np.array([0, -100])],
        {},
        log(2),
        [[-0.5, 0.5], [0, 0]],
    ),
    "close KL": (
        ce.softmax_kl,
        [f32([[1, 2, 3]])],
        {"target_logits": f32([[1, 2, 3.0001]])},
        1.1111687e-9,
        None,
    ),
    "close KL with an offset": (
        ce.softmax_kl,
        [f32([[100.1, 100.2, 100.3001]])],
        {"target_logits": f32([[0.1, 0.2, 0.3]])},
        1.2701258e-9,
        None,
    ),
    "distant KL": (
        ce.softmax_kl,
        [f32([[0, -200]])],
        {"target_logits": f32([[0, 0]])},
        99.306853,
        [[0.5, -0.5]],
    ),
    "close probabilities": (
        ce.info.kl_divergence,
        [f64([0.3, 0.7]), f64([0.3 + 1e-9, 0.7 - 1e-9])],
        {},
        2.3809524e-18,
        None,
    ),
    "saturated sparsity": (
        ce.sigmoid_sparsity_penalty,
        [f32([[20]])],
        {"rho": 0.05},
        18.801485,
        [[0.95]],
    ),
    "near-certain entropy": (ce.info.entropy, [f64([1, 1e-20])], {}, 4.7051702e-19, None),
    "tiny probability": (ce.info.binary_cross_entropy, [f64(1), f64(1e-60)], {}, 138.15511, None),
    "float16 mean": (
        softmax,
        [np.zeros((70_000, 2), "f2"), np.zeros(70_000, int)],
        {},
        log(2),
        None,
    ),
    "float16 row": (softmax, [np.zeros((1, 70_000), "f2"), FIRST_CLASS], {}, 11.156251, None),
    "bfloat16": (softmax, [np.array([[6, 0]], bfloat16), FIRST_CLASS], {}, 0.0024756851, None),
    "float64 target near 1": (
        sigmoid,
        [f32([50]), f64([1 - 2.0**-40])],
        {},
        50 * 2.0**-40,
        [2.0**-40],
    ),
}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.large] * c.startswith("float16")) for c in CASES]
)
def test_expected_value(backend, case):
    function, arguments, options, loss, gradient = CASES[case]
    actual_loss, actual_gradient = backend.compute_loss_and_grad(function, *arguments, **options)
    assert_allclose(actual_loss, loss, rtol=1e-5)
    assert_allclose(backend.compute_loss(function, *arguments, **options), loss, rtol=1e-5)
    if gradient is not None:
        assert_allclose(actual_gradient, gradient, rtol=1e-5)


def test_divisor_supports_gradient_accumulation(backend):
    batches = [f32([[0, 2]]), np.zeros((3, 2), np.float32)]
    results = [
        backend.compute_loss_and_grad(softmax, z, np.zeros(len(z), int), divisor=4) for z in batches
    ]
    assert_allclose(results[0][0] + results[1][0], 1.0515924, rtol=1e-6)
    assert_allclose(results[1][1], [[-0.125, 0.125]] * 3, rtol=1e-6)
    array_divisor_result = backend.compute_loss_and_grad(
        softmax, batches[1], np.zeros(3, int), divisor=np.array(4)
    )
    assert_array_equal(array_divisor_result[1], results[1][1])


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1, 50_257), (1, 3_000_000), (50_257, 1), (3_000_000, 1)])
def test_long_sums_of_equal_terms_are_accurate(backend, shape):
    row_count, other_class_count = shape
    z = np.full((row_count, other_class_count + 1), -20.1, np.float32)
    z[:, 0] = 0
    loss = backend.compute_loss(softmax, z, np.zeros(row_count, int))
    assert_allclose(loss, np.log1p(other_class_count * np.exp(float(z[0, 1]))), rtol=1e-5)


ROW_LOSSES = {
    "indices": lambda row_count: (softmax, [np.zeros(row_count, int)], {}),
    "capped": lambda row_count: (
        softmax,
        [np.zeros(row_count, int)],
        {"softcap": 5.0, "z_loss": 0.1},
    ),
    "probabilities": lambda row_count: (softmax, [np.tile(f32([1, 0, 0]), (row_count, 1))], {}),
    "entropy": lambda row_count: (ce.softmax_entropy, [], {}),
    "kl": lambda row_count: (
        ce.softmax_kl,
        [],
        {"target_logits": np.zeros((row_count, 3), np.float32)},
    ),
}
NONFINITE_ROWS = f32([[0, 1, nan], [nan, 0, 1], [0, inf, 1], [-inf] * 3, [nan] * 3, [0, 1, 2]])


@pytest.mark.parametrize("name", ROW_LOSSES)
def test_nonfinite_rows_return_nan_without_affecting_other_rows(backend, name):
    function, arguments, options = ROW_LOSSES[name](6)
    loss, gradient = backend.compute_loss_and_grad(
        function, NONFINITE_ROWS, *arguments, reduction="none", **options
    )
    assert np.isnan(loss[:5]).all()
    assert np.isnan(gradient[:5]).all()
    assert np.isfinite([loss[5], *gradient[5]]).all()


@pytest.mark.parametrize("name", ROW_LOSSES)
def test_zero_weight_rows_contribute_zero_for_any_values(backend, name):
    function, arguments, options = ROW_LOSSES[name](6)
    for target in [*arguments, *(x for x in options.values() if isinstance(x, np.ndarray))]:
        target[:2], target[2] = -7, (nan if target.ndim == 2 else 3)
    mask = np.arange(6) == 5
    loss, gradient = backend.compute_loss_and_grad(
        function, NONFINITE_ROWS, *arguments, sample_weight=mask, **options
    )
    function, arguments, options = ROW_LOSSES[name](1)
    single_row_result = backend.compute_loss_and_grad(
        function, NONFINITE_ROWS[5:], *arguments, **options
    )
    assert_allclose(loss, single_row_result[0], rtol=1e-6)
    assert_allclose(gradient, np.vstack([np.zeros((5, 3)), single_row_result[1]]), rtol=1e-6)


@pytest.mark.parametrize("function", [sigmoid, ce.sigmoid_quadratic])
def test_elementwise_nan_propagates_unless_its_weight_is_zero(backend, function):
    z, y, weight = f32([nan, 0, nan, inf, 0]), f32([0, nan, 7, 0, 0]), f32([1, 1, 0, 0, 1])
    for result in backend.compute_loss_and_grad(
        function, z, y, sample_weight=weight, reduction="none"
    ):
        assert_array_equal(np.sign(result), [nan, nan, 0, 0, 1])


@pytest.mark.parametrize("name", ["cross_entropy", "kl_divergence"])
def test_nan_probabilities_return_nan(backend, name):
    p, q = f32([[1, 0], [nan, 1], [0, 1]]), f32([[1, nan], [0.5, 0.5], [nan, 1]])
    assert np.isnan(backend.compute_loss(getattr(ce.info, name), p, q)).all()


def test_sparsity_penalty_propagates_nan(backend):
    loss, gradient = backend.compute_loss_and_grad(
        ce.sigmoid_sparsity_penalty, f32([[nan, 0], [1, 0]]), rho=0.1
    )
    assert np.isnan([loss, *gradient[:, 0]]).all()


ZERO_WEIGHT_CASES = {
    "ignored": (np.array([-100, -100]), {}),
    "ignored, divisor 0": (np.array([-100, -100]), {"divisor": 0}),
    "empty probabilities": (np.zeros((2, 2), np.float32), {"label_smoothing": 0.1, "z_loss": 1}),
    "sample weights": (np.array([0, 1]), {"sample_weight": f32([0, 0])}),
    "class weights": (np.array([0, 0]), {"class_weight": f32([0, 1])}),
}


@pytest.mark.parametrize("case", ZERO_WEIGHT_CASES)
def test_zero_weight_batch_returns_zero(backend, case):
    target, options = ZERO_WEIGHT_CASES[case]
    loss, gradient = backend.compute_loss_and_grad(
        softmax, f32([[0, 1], [2, 5]]), target, **options
    )
    assert loss == 0
    assert not gradient.any()


def test_empty_batch_returns_zero(backend):
    loss, gradient = backend.compute_loss_and_grad(
        softmax, np.zeros((0, 3), np.float32), np.zeros(0, int)
    )
    assert (loss, gradient.shape) == (0, (0, 3))
    loss, gradient = backend.compute_loss_and_grad(
        sigmoid, np.zeros((2, 0), np.float32), np.zeros((2, 0), bool)
    )
    assert (loss, gradient.shape) == (0, (2, 0))


def test_subnormal_probabilities_are_not_flushed_to_zero():
    subnormal = np.float32(1e-44)
    assert_allclose(
        ce.info.cross_entropy(f32([1, 0]), f32([subnormal, 0.99])),
        log(0.99 / float(subnormal)),
        1e-6,
    )
    assert_allclose(ce.info.kl_divergence([1, 0], [5e-324, 1]), -log(5e-324), 1e-13)
    assert_allclose(ce.info.binary_cross_entropy(1, 5e-324), -log(5e-324), 1e-13)


@pytest.mark.large
@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 33), (np.float64, 303)])
@pytest.mark.parametrize("signs", [(1, -1), (-1, 1), (1, 1), (-1, -1)])
def test_counts_of_any_magnitude(backend, dtype, exponent, signs):
    p, q = (
        np.array(row * 5000, dtype) * dtype(10.0 ** (sign * exponent))
        for row, sign in zip(([1, 2], [1, 1]), signs, strict=True)
    )
    assert_allclose(
        backend.compute_loss(ce.info.kl_divergence, p, q, normalize=True), 0.05663301, 1e-5
    )
    assert_allclose(
        backend.compute_loss(ce.info.entropy, p, normalize=True), 0.636514 + log(5000), 1e-5
    )


def test_subnormal_counts():
    subnormal = [1e-310, 2e-310]
    assert_allclose(ce.info.entropy(subnormal, normalize=True), 0.636514168, rtol=1e-9)
    assert_allclose(
        ce.info.kl_divergence([1, 1], subnormal, normalize=True), 0.0588915178, rtol=1e-9
    )


def test_mean_of_huge_losses_does_not_overflow(backend):
    z = np.tile(f32([0, np.finfo("f").min]), (32, 1))
    loss = backend.compute_loss(softmax, z, np.zeros(32, int), label_smoothing=0.1)
    assert_allclose(loss, 0.05 * np.finfo("f").max, rtol=1e-5)


def test_zero_total_weight_returns_zero_despite_an_infinite_loss(backend):
    options = {"class_weight": f32([0, 1, 1]), "label_smoothing": 0.1}
    assert backend.compute_loss(softmax, f32([[0, 1, -inf]]), FIRST_CLASS, **options) == 0


def test_rho_near_one(backend):
    loss = backend.compute_loss(ce.sigmoid_sparsity_penalty, f32([[20]]), rho=0.9999)
    assert_allclose(loss, 9.78973e-4, rtol=1e-5)


def test_gradients_of_weights_targets_and_infinite_grad_output(backend):
    if not backend.has_autodiff:
        pytest.skip("value_and_grad returns only the logits' gradient")
    z, labels = f32([[0, 0], [0, 0], [nan, 0]]), np.array([0, 1, 0])
    options = {"sample_weight": f32([0, 1, 0]), "reduction": "sum"}
    _, grad_sample_weight = backend.compute_loss_and_grad(
        softmax, z, labels, wrt="sample_weight", **options
    )
    assert_allclose(grad_sample_weight, [log(2), log(2), 0], rtol=1e-6)
    assert_allclose(
        backend.compute_loss_and_grad(sigmoid, f32([1e-8]), f32([0.3]), wrt=1)[1],
        [-1e-8],
        rtol=1e-6,
    )
    _, gradient = backend.compute_loss_and_grad(
        softmax, z[:2], np.array([0, -100]), reduction="none", grad_output=inf
    )
    assert_array_equal(gradient, [[-inf, inf], [0, 0]])


@pytest.mark.parametrize("counts", [f32([1e30, 1e-10]), f64([1e300, 1e-20])])
def test_counts_whose_ratio_underflows(backend, counts):
    uniform, log_ratio = np.ones_like(counts), np.diff(np.log(counts.astype(float)))[0]
    loss = backend.compute_loss(ce.info.cross_entropy, uniform, counts, normalize=True)
    assert_allclose(loss, -log_ratio / 2, rtol=1e-6)
    loss = backend.compute_loss(ce.info.kl_divergence, uniform, counts, normalize=True)
    assert_allclose(loss, -log_ratio / 2 - np.log(2), rtol=1e-6)
