"""Accuracy at both ends of the float range, against the mpmath oracle."""

import os
from itertools import product
from math import log

import numpy as np
import oracle
import pytest
import samples
from backend_runners import BACKENDS, JaxRunner
from mpmath import mp, mpf
from numpy.testing import assert_allclose
from oracle import assert_meets_contract
from samples import draw_extreme_distributions, draw_extreme_logits, draw_magnitudes, f32, f64

import crossent as ce
import crossent.scipy

SHAPE = ROW_COUNT, CLASS_COUNT = 24, 3
FLOAT32_MIN, FLOAT32_MAX = np.finfo(np.float32).min, np.finfo(np.float32).max
# Each case compiles a kernel, so by default each backend runs a different subset. With
# CROSSENT_EXAMPLES >= 32, each backend runs every case, with one random seed per 32 examples.
ROUND_COUNT = int(os.environ.get("CROSSENT_EXAMPLES", 16)) // 32
CASE_STRIDE = 11


def parametrize_cases(*parameter_lists):
    """Run check_case(backend, rng, dtype, *case) over the product of `parameter_lists`."""

    def decorate(check_case):
        def test(backend):
            cases = list(product(*parameter_lists, [np.float32, np.float64]))
            seeds = np.random.default_rng().integers(2**32, size=ROUND_COUNT).tolist()
            if not seeds:
                offset = list(BACKENDS.values()).index(backend) % len(cases)
                seeds, cases = [offset], cases[offset::CASE_STRIDE]
            for seed, (*case, dtype) in product(seeds, cases):
                print(f"{seed=}, {dtype=}, {case=}")  # Pytest shows this on failure.
                check_case(backend, np.random.default_rng(seed), dtype, *case)

        return test

    return decorate


def draw_softmax_options(rng, dtype, kind, *, is_kl=False):
    """Return a temperature and softcap of `kind`, and the logit that they map to about 1."""
    min_exponent, max_exponent = (-30, 60) if dtype == np.float32 else (-280, 308)
    if is_kl:
        min_exponent = -4 if dtype == np.float32 else -8
    exponents = {
        "default": {},
        "low temperature": {"temperature": (-3, 0)},
        "min temperature": {"temperature": (min_exponent, min_exponent / 2)},
        "max temperature": {"temperature": (max_exponent / 2, max_exponent)},
        "max softcap": {"softcap": (max_exponent / 2, max_exponent), "temperature": (-1, 1)},
        "min softcap": {
            "softcap": (-max_exponent, min_exponent / 2),
            "temperature": (min_exponent, min_exponent / 2),
        },
    }[kind]
    options = {name: 10 ** rng.uniform(*bounds) for name, bounds in exponents.items()}
    return options, min(options.get("temperature", 1.0), options.get("softcap", np.inf))


def assert_rows_match_oracle(
    actual, rows, factors=None, *, is_reduced=False, inner_weight=1, softcap=0
):
    """`inner_weight` is the weight already in `rows`. It scales the underflow threshold."""
    factors = [1] * len(rows) if factors is None else factors

    def apply_weight(entry, factor):
        return entry._replace(weight=entry.weight * inner_weight).scale_by(factor)

    losses = [apply_weight(row[0], factor) for row, factor in zip(rows, factors, strict=True)]
    gradient = [apply_weight(x, f) for row, f in zip(rows, factors, strict=True) for x in row[1]]
    # Stricter than the contract, whose factor for a huge softcap would accept any number.
    tolerance_factor = min(max(1, softcap / 10), 4)
    assert_meets_contract(
        actual[0],
        oracle.sum_exact(losses) if is_reduced else losses,
        tolerance_factor=tolerance_factor,
    )
    assert_meets_contract(actual[1], gradient, tolerance_factor=tolerance_factor)


OPTION_KINDS = [
    "default",
    "low temperature",
    "min temperature",
    "max temperature",
    "max softcap",
    "min softcap",
]


@parametrize_cases(["indices", "smoothed", "probabilities"], OPTION_KINDS)
def test_softmax_cross_entropy(backend, rng, dtype, target, kind):
    options, logit_magnitude = draw_softmax_options(rng, dtype, kind)
    z, labels = (
        draw_extreme_logits(rng, SHAPE, dtype, logit_magnitude),
        rng.integers(3, size=ROW_COUNT),
    )
    y = np.eye(CLASS_COUNT)[labels]
    if target == "probabilities":
        y = labels = draw_extreme_distributions(rng, SHAPE, dtype)
    if target == "smoothed":
        options |= {"label_smoothing": rng.choice([1e-9, 0.1]), "z_loss": 1e-4}
    actual = backend.compute_loss_and_grad(
        ce.softmax_cross_entropy, z, labels, reduction="none", **options
    )
    rows = [oracle.softmax_cross_entropy(*row, **options) for row in zip(z, y, strict=True)]
    assert_rows_match_oracle(actual, rows, softcap=options.get("softcap", 0))


@parametrize_cases(OPTION_KINDS)
def test_softmax_entropy(backend, rng, dtype, kind):
    options, logit_magnitude = draw_softmax_options(rng, dtype, kind)
    z = draw_extreme_logits(rng, SHAPE, dtype, logit_magnitude)
    actual = backend.compute_loss_and_grad(ce.softmax_entropy, z, reduction="none", **options)
    rows = [oracle.softmax_entropy(row, **options) for row in z]
    assert_rows_match_oracle(actual, rows, softcap=options.get("softcap", 0))


@parametrize_cases(OPTION_KINDS)
def test_softmax_kl(backend, rng, dtype, kind):
    options, logit_magnitude = draw_softmax_options(rng, dtype, kind, is_kl=True)
    z, target_logits = (draw_extreme_logits(rng, SHAPE, dtype, logit_magnitude) for _ in range(2))
    rows = [oracle.softmax_kl(*pair, **options) for pair in zip(z, target_logits, strict=True)]
    options |= {"target_logits": target_logits, "reduction": "none"}
    assert_rows_match_oracle(
        backend.compute_loss_and_grad(ce.softmax_kl, z, **options),
        rows,
        softcap=options.get("softcap", 0),
    )
    if backend.has_autodiff:
        actual = backend.compute_loss_and_grad(ce.softmax_kl, z, wrt="target_logits", **options)
        assert_rows_match_oracle(
            actual, [(row[0], row[2]) for row in rows], softcap=options.get("softcap", 0)
        )


def test_softmax_kl_of_a_masked_class_whose_target_probability_underflows(backend):
    rng = np.random.default_rng(0)
    target_logits = f32(rng.standard_normal((200, 3)))
    z = np.where([False, False, True], FLOAT32_MIN, target_logits)
    target_logits[:, 2] = rng.uniform(-130, -90, 200) * 0.7
    target_logits[:, :2] = z[:, :2] = target_logits[
        :, :1
    ]  # Only the masked class contributes to the loss.
    loss = backend.compute_loss(
        ce.softmax_kl, z, target_logits=target_logits, temperature=0.7, reduction="none"
    )
    expected = [
        oracle.softmax_kl(*x, temperature=0.7)[0] for x in zip(z, target_logits, strict=True)
    ]
    assert_meets_contract(loss, expected)


def draw_weights(rng, size, dtype, range_end):
    """Weights of similar magnitude at one end of the range, and some zeros."""
    finfo = np.finfo(dtype)
    scale = float(finfo.tiny) * 16 if range_end == "low" else float(finfo.max) / 8
    return (samples.draw_weights(rng, size, float) * scale).astype(dtype)


@parametrize_cases([False, True], ["low low", "high high", "low high"])
def test_weighted_softmax_mean(backend, rng, dtype, is_soft, range_ends):
    z = samples.draw_logits(rng, SHAPE, dtype, masks=False)
    z[0, 1] = np.finfo(dtype).min
    labels = rng.integers(CLASS_COUNT, size=ROW_COUNT)
    y = samples.draw_distributions(rng, SHAPE, dtype) if is_soft else np.eye(CLASS_COUNT)[labels]
    class_weight, sample_weight = (
        draw_weights(rng, size, dtype, range_end)
        for size, range_end in zip((CLASS_COUNT, ROW_COUNT), range_ends.split(), strict=True)
    )
    class_weight[0] = class_weight.max() or 1
    options = {"class_weight": class_weight, "temperature": 0.1}
    actual = backend.compute_loss_and_grad(
        ce.softmax_cross_entropy,
        z,
        y if is_soft else labels,
        sample_weight=sample_weight,
        **options,
    )
    exact_weights = oracle.to_mpf_list(sample_weight)
    total_weight = mp.fsum(
        weight * mp.fdot(row, oracle.to_mpf_list(class_weight)) / mp.fsum(row)
        for weight, row in zip(exact_weights, map(oracle.to_mpf_list, y), strict=True)
    )
    rows = [oracle.softmax_cross_entropy(*row, **options) for row in zip(z, y, strict=True)]
    factors = [weight / total_weight for weight in exact_weights]
    assert_rows_match_oracle(
        actual, rows, factors, is_reduced=True, inner_weight=mpf(float(class_weight.max()))
    )


@parametrize_cases(["low", "high"])
def test_weighted_sigmoid_mean(backend, rng, dtype, range_end):
    z = draw_extreme_logits(rng, SHAPE, dtype).ravel()
    y = draw_extreme_distributions(rng, SHAPE, dtype).ravel()
    sample_weight = draw_weights(rng, z.size, dtype, range_end)
    actual = backend.compute_loss_and_grad(
        ce.sigmoid_cross_entropy, z, y, pos_weight=3.0, sample_weight=sample_weight
    )
    exact_weights = oracle.to_mpf_list(sample_weight)
    factors = [weight / mp.fsum(exact_weights) for weight in exact_weights]
    rows = [oracle.sigmoid_cross_entropy(*row, 3) for row in zip(z, y, strict=True)]
    assert_rows_match_oracle(actual, rows, factors, is_reduced=True)


@parametrize_cases(["sigmoid_cross_entropy", "sigmoid_quadratic"])
def test_sigmoid_losses(backend, rng, dtype, name):
    z = draw_extreme_logits(rng, SHAPE, dtype).ravel()
    y = draw_extreme_distributions(rng, SHAPE, dtype).ravel()
    actual = backend.compute_loss_and_grad(getattr(ce, name), z, y, reduction="none")
    assert_rows_match_oracle(actual, list(map(getattr(oracle, name), z, y)))


@parametrize_cases()
def test_sigmoid_sparsity_penalty(backend, rng, dtype):
    z = draw_extreme_logits(rng, (6, 3), dtype)
    rho = draw_extreme_distributions(rng, z.shape, dtype)[:, 0]
    loss, gradient = backend.compute_loss_and_grad(ce.sigmoid_sparsity_penalty, z.T, rho=rho)
    rows = list(map(oracle.sigmoid_sparsity_penalty, z, rho))
    assert_rows_match_oracle((loss, gradient.T), rows, is_reduced=True)


@parametrize_cases(["entropy", "cross_entropy", "kl_divergence"], [True, False])
def test_info_functions_match_the_oracle_on_extreme_inputs(backend, rng, dtype, name, normalize):
    def draw_operand():
        if not normalize:
            return draw_extreme_distributions(rng, SHAPE, dtype)
        subnormal = not isinstance(backend, JaxRunner)
        counts = draw_magnitudes(rng, SHAPE, dtype, subnormal=subnormal)
        counts[::2] = counts[::2, :1] * rng.uniform(0.6, 1, counts[::2].shape)
        return counts

    arrays = [draw_operand() for _ in range(1 if name == "entropy" else 2)]
    actual = backend.compute_loss_and_grad(
        getattr(ce.info, name), *arrays, wrt=len(arrays) - 1, normalize=normalize
    )
    assert_rows_match_oracle(actual, list(map(getattr(oracle, name), *arrays)))


@parametrize_cases()
def test_binary_cross_entropy(backend, rng, dtype):
    p, q = (draw_extreme_distributions(rng, SHAPE, dtype).ravel() for _ in range(2))
    actual = backend.compute_loss_and_grad(ce.info.binary_cross_entropy, p, q, wrt=1)
    assert_rows_match_oracle(actual, list(map(oracle.binary_cross_entropy, p, q)))


softmax, sigmoid = ce.softmax_cross_entropy, ce.sigmoid_cross_entropy
Z, LABELS = f32([[0, 0], [0, log(3)]]), np.array([0, 1])
MEAN, MEAN_GRADIENT = (log(2) + log(4 / 3)) / 2, [[-0.25, 0.25], [0.125, -0.125]]
# function, arguments, options, loss, gradient. The expected values are from mpmath.
CASES = {
    "KL of a masked class": (
        ce.softmax_kl,
        [f32([[1, 2, FLOAT32_MIN]])],
        {"target_logits": f32([[1, 2, -86]])},
        1.5061850,
        None,
    ),
    "smoothing on a masked class": (
        softmax,
        [f32([[1, 2, FLOAT32_MIN]]), LABELS[:1]],
        {"temperature": 0.7, "label_smoothing": 0.1},
        float(FLOAT32_MAX) / 21,
        [[-1.0571568, 1.1047759, -1 / 21]],
    ),
    "one row's loss overflows": (
        softmax,
        [f32([[FLOAT32_MAX, FLOAT32_MIN], [0, 0], [0, 0]]), np.array([1, 0, 0])],
        {},
        float(FLOAT32_MAX) / 1.5,
        [[1 / 3, -1 / 3], [-1 / 6, 1 / 6], [-1 / 6, 1 / 6]],
    ),
    "tiny weights of the only counted class": (
        softmax,
        [f32([[0, 0], [0, 0]]), np.array([0, -100])],
        {"class_weight": f32([1e-20, 1e30]), "sample_weight": f32([1e-19, 1e30])},
        log(2),
        [[-0.5, 0.5], [0, 0]],
    ),
    "lists of tiny weights": (
        softmax,
        [Z, LABELS],
        {"class_weight": [1e-60, 1e-60], "sample_weight": [1e-60, 1e-60]},
        MEAN,
        MEAN_GRADIENT,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_expected_value(backend, case):
    function, arguments, options, loss, gradient = CASES[case]
    actual_loss, actual_gradient = backend.compute_loss_and_grad(function, *arguments, **options)
    assert_allclose(actual_loss, loss, rtol=1e-5)
    if gradient is not None:
        assert_allclose(actual_gradient, gradient, rtol=1e-5)


@pytest.mark.parametrize(
    "weights",
    [
        {"class_weight": f64([1e-60, 1e-60])},
        {"class_weight": f64([1e60, 1e60])},
        {"sample_weight": [1e-60, 1e-60]},
        {"sample_weight": f32([5e-40, 5e-40])},
        {"sample_weight": f32([2.0**-140] * 2), "divisor": 2.0**-139},
    ],
)
def test_mean_with_equal_weights_of_any_magnitude(backend, weights):
    if isinstance(backend, JaxRunner) and getattr(weights.get("sample_weight"), "itemsize", 8) == 4:
        pytest.skip("JAX reads subnormal numbers as 0")
    loss, gradient = backend.compute_loss_and_grad(softmax, Z, LABELS, **weights)
    assert_allclose(loss, MEAN, rtol=1e-6)
    assert_allclose(gradient, MEAN_GRADIENT, rtol=1e-6)


def test_linear_mean_with_tiny_weights(backend):
    weights = {"class_weight": [1e-60, 1e-60], "sample_weight": f32([1e-30, 1e-30])}
    loss, gradient = backend.compute_loss_and_grad(
        ce.linear_cross_entropy, Z, np.eye(2, dtype="f"), LABELS, **weights
    )
    assert_allclose(loss, MEAN, rtol=1e-6)
    assert_allclose(gradient if backend.has_autodiff else gradient[0], MEAN_GRADIENT, rtol=1e-6)


def test_z_loss_is_not_rescaled_with_the_class_weights():
    options = {"class_weight": f32([1e-20, 1e-20]), "z_loss": 1e-20}
    expected = MEAN + (log(2) ** 2 + log(4) ** 2) / 2
    assert_allclose(softmax(Z, LABELS, **options), expected, rtol=1e-6)


def test_softcap_beyond_float32():
    loss, gradient = ce.value_and_grad(softmax)(Z, LABELS, softcap=1e39)
    assert_allclose(loss, MEAN, rtol=1e-6)
    assert_allclose(gradient, MEAN_GRADIENT, rtol=1e-6)


def test_entropy_of_counts_whose_sum_overflows():
    assert_allclose(crossent.scipy.entropy([1e308, 1e308]), log(2), rtol=1e-12)
    assert_allclose(crossent.scipy.entropy(np.full(64, 1e37, np.float32)), log(64), rtol=1e-6)


def test_kl_divergence_from_counts_whose_sum_overflows():
    assert crossent.scipy.entropy([1, 1], [1e308, 1e308]) == 0


@pytest.mark.parametrize(("dtype", "temperature"), [(np.float32, 1e19), (np.float64, 1.0)])
def test_linear_logit_scale_beyond_float32(backend, dtype, temperature):
    """The weight is chosen so that the logits equal `Z` after `logit_scale` and `temperature`."""
    options, factor = {"logit_scale": 1e39, "temperature": temperature}, 1e39 / temperature
    hidden, weight = np.eye(2, dtype=dtype), (f64(Z.T) / factor).astype(dtype)
    loss, gradient = backend.compute_loss_and_grad(
        ce.linear_cross_entropy, hidden, weight, LABELS, wrt=1, **options
    )
    grad_weight = gradient if backend.has_autodiff else gradient[1]
    assert_allclose(loss, MEAN, rtol=1e-5)
    assert_allclose(grad_weight.T, factor * f64(MEAN_GRADIENT), rtol=1e-5)


def test_linear_logit_scale_whose_gradient_overflows_float32_raises():
    with pytest.raises(ValueError, match=r"temperature/logit_scale is 1.*e-39, but must be >="):
        ce.linear_cross_entropy(Z, Z, LABELS, logit_scale=1e39)


def test_lists_use_the_compute_dtype_under_a_narrower_default_dtype():
    import torch

    torch.set_default_dtype(torch.bfloat16)
    try:
        list_target_loss = sigmoid(torch.tensor([9], dtype=torch.float32), [0.999])
        list_logits_loss = sigmoid([9.01], torch.tensor([1]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_allclose(list_target_loss, 0.0091234, rtol=2e-5)
    assert_allclose(list_logits_loss, np.log1p(np.exp(-9.01)), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (softmax, {"target": LABELS, "temperature": 1e-31}, "temperature is 1e-31, but must be >="),
        (ce.softmax_kl, {"target_logits": Z, "temperature": 1e-5}, "must be >= 0.0001 in float32"),
        (softmax, {"target": LABELS, "z_loss": 1e39}, "z_loss is 1e.39, but must be finite"),
        (sigmoid, {"target": Z * 0, "pos_weight": 1e39}, "pos_weight is 1e.39"),
        (
            sigmoid,
            {"target": Z * 0, "pos_weight": f64([[1, 1e39]])},
            r"pos_weight\[0, 1\] is 1e.39",
        ),
    ],
)
def test_option_beyond_the_compute_dtype_raises(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(Z, **options)
