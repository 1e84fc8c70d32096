"""Relative accuracy against the mpmath oracle, over combinations of options."""

import numpy as np
import oracle
import pytest
import samples
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_meets_contract
from samples import ROW_COUNT, class_counts, dtypes, generators, softmax_options

import crossent as ce

reductions = st.sampled_from(["none", "none", "mean", "sum"])


def assert_rows_match_oracle(
    actual, rows, reduction="none", sample_weight=None, row_weights=None, softcap=None
):
    """Compare with the oracle's rows, after applying the weights and the reduction."""
    sample_weight = np.ones(len(rows)) if sample_weight is None else sample_weight.astype(float)
    factors = sample_weight
    if reduction == "mean":
        total_weight = np.sum(sample_weight * (1 if row_weights is None else row_weights))
        factors = sample_weight / (total_weight or np.inf)
    losses = [row[0].scale_by(factor) for row, factor in zip(rows, factors, strict=True)]
    gradient = [entry.scale_by(f) for row, f in zip(rows, factors, strict=True) for entry in row[1]]
    tolerance_factor = max(1, (softcap or 0) / 10)
    loss = losses if reduction == "none" else oracle.sum_exact(losses)
    assert_meets_contract(actual[0], loss, tolerance_factor=tolerance_factor)
    assert_meets_contract(actual[1], gradient, tolerance_factor=tolerance_factor)


@pytest.mark.parametrize("is_soft", [False, True], ids=["indices", "probabilities"])
@given(
    rng=generators,
    dtype=dtypes,
    class_count=class_counts,
    cap_options=softmax_options,
    extra_options=st.fixed_dictionaries(
        {}, optional={"label_smoothing": st.sampled_from([1e-9, 0.1, 1.0]), "z_loss": st.just(1e-3)}
    ),
    is_weighted=st.tuples(st.booleans(), st.booleans()),
    reduction=reductions,
)
def test_softmax_cross_entropy(
    backend, is_soft, rng, dtype, class_count, cap_options, extra_options, is_weighted, reduction
):
    z = samples.draw_logits(rng, (ROW_COUNT, class_count), dtype, masks=reduction == "none")
    labels = np.where(
        rng.random(ROW_COUNT) < 0.5, z.argmax(1), rng.integers(class_count, size=ROW_COUNT)
    )
    y = np.eye(class_count, dtype=dtype)[labels]
    if is_soft:
        y[::2] = samples.draw_distributions(rng, y[::2].shape, dtype)
    class_weight = samples.draw_weights(rng, class_count, dtype) if is_weighted[0] else None
    sample_weight = samples.draw_weights(rng, ROW_COUNT, dtype) if is_weighted[1] else None
    options = cap_options | extra_options | {"class_weight": class_weight}

    actual = backend.compute_loss_and_grad(
        ce.softmax_cross_entropy,
        z,
        y if is_soft else labels,
        sample_weight=sample_weight,
        reduction=reduction,
        **options,
    )
    rows = [oracle.softmax_cross_entropy(*row, **options) for row in zip(z, y, strict=True)]
    exact_y = y.astype(float)
    row_weights = None if class_weight is None else exact_y @ class_weight / exact_y.sum(1)
    assert_rows_match_oracle(
        actual, rows, reduction, sample_weight, row_weights, cap_options.get("softcap")
    )


@given(
    rng=generators,
    dtype=dtypes,
    class_count=class_counts,
    cap_options=softmax_options,
    reduction=reductions,
)
def test_softmax_entropy(backend, rng, dtype, class_count, cap_options, reduction):
    z = samples.draw_logits(rng, (ROW_COUNT, class_count), dtype)
    actual = backend.compute_loss_and_grad(
        ce.softmax_entropy, z, reduction=reduction, **cap_options
    )
    rows = [oracle.softmax_entropy(row, **cap_options) for row in z]
    assert_rows_match_oracle(actual, rows, reduction, softcap=cap_options.get("softcap"))


@given(rng=generators, dtype=dtypes, class_count=class_counts, cap_options=softmax_options)
def test_softmax_kl(backend, rng, dtype, class_count, cap_options):
    target_logits = samples.draw_logits(rng, (ROW_COUNT, class_count), dtype)
    z = samples.draw_logits(rng, target_logits.shape, dtype, masks=False)
    z[::2] = target_logits[::2] + rng.standard_normal(z[::2].shape) * rng.choice([0.3, 1, 3])
    options = {"target_logits": target_logits, "reduction": "none"} | cap_options
    rows = [oracle.softmax_kl(*pair, **cap_options) for pair in zip(z, target_logits, strict=True)]
    loss, gradient = backend.compute_loss_and_grad(ce.softmax_kl, z, **options)
    assert_rows_match_oracle((loss, gradient), rows, softcap=cap_options.get("softcap"))
    if backend.has_autodiff:
        actual = backend.compute_loss_and_grad(ce.softmax_kl, z, wrt="target_logits", **options)
        assert_rows_match_oracle(
            actual, [(row[0], row[2]) for row in rows], softcap=cap_options.get("softcap")
        )


@given(rng=generators, dtype=dtypes, class_count=class_counts, cap_options=softmax_options)
def test_softmax_kl_of_nearly_equal_logits(backend, rng, dtype, class_count, cap_options):
    target_logits = (
        rng.standard_normal((ROW_COUNT, class_count)) * rng.choice([0.1, 1, 4])
    ).astype(dtype)
    min_distance = 1e-5 if dtype == np.float32 else 1e-9
    perturbation = np.zeros(target_logits.shape)
    perturbation[:, 0] = min_distance * 10.0 ** rng.uniform(0, 3, ROW_COUNT)
    perturbation[::2] += min_distance * rng.standard_normal(perturbation[::2].shape)
    offset = 0 if "softcap" in cap_options else rng.choice([0, 0.37, 20], (ROW_COUNT, 1))
    z = (target_logits + perturbation + offset).astype(dtype)
    loss = backend.compute_loss(
        ce.softmax_kl, z, target_logits=target_logits, reduction="none", **cap_options
    )
    expected = [
        oracle.softmax_kl(*pair, **cap_options)[0] for pair in zip(z, target_logits, strict=True)
    ]
    assert_meets_contract(loss, expected, tolerance_factor=1e2 if dtype == np.float32 else 1e9)
    self_divergence = backend.compute_loss(
        ce.softmax_kl, z, target_logits=z, reduction="none", **cap_options
    )
    assert not self_divergence.any()


@given(
    rng=generators,
    dtype=dtypes,
    smoothing=st.sampled_from([0.0, 1e-9, 0.2]),
    pos_weight=st.sampled_from([None, 3.5, "array"]),
    is_weighted=st.booleans(),
    reduction=reductions,
)
def test_sigmoid_cross_entropy(backend, rng, dtype, smoothing, pos_weight, is_weighted, reduction):
    z = samples.draw_logits(rng, (ROW_COUNT, 4), dtype, masks=reduction == "none").ravel()
    z, y = (
        z * rng.choice([-1, 1], z.size).astype(dtype),
        samples.draw_probabilities(rng, z.size, dtype),
    )
    pos_weight = samples.draw_weights(rng, z.size, dtype) if pos_weight == "array" else pos_weight
    sample_weight = samples.draw_weights(rng, z.size, dtype) if is_weighted else None
    actual = backend.compute_loss_and_grad(
        ce.sigmoid_cross_entropy,
        z,
        y,
        pos_weight=pos_weight,
        label_smoothing=smoothing,
        sample_weight=sample_weight,
        reduction=reduction,
    )
    element_pos_weight = np.broadcast_to(1 if pos_weight is None else pos_weight, z.shape)
    rows = [
        oracle.sigmoid_cross_entropy(*row, smoothing)
        for row in zip(z, y, element_pos_weight, strict=True)
    ]
    assert_rows_match_oracle(actual, rows, reduction, sample_weight)


@given(rng=generators, dtype=dtypes, reduction=reductions)
def test_sigmoid_quadratic(backend, rng, dtype, reduction):
    z = samples.draw_logits(rng, (ROW_COUNT, 4), dtype).ravel()
    y = samples.draw_probabilities(rng, z.size, dtype)
    actual = backend.compute_loss_and_grad(ce.sigmoid_quadratic, z, y, reduction=reduction)
    assert_rows_match_oracle(actual, list(map(oracle.sigmoid_quadratic, z, y)), reduction)


@given(
    rng=generators,
    dtype=dtypes,
    example_count=st.sampled_from([1, 5, 70]),
    rho=st.sampled_from([0.0, 1e-6, 0.05, 0.5, 0.999, 1.0]),
    mean_logit=st.sampled_from([-300, -20, -3, 0, 20, 300]),
    is_per_unit=st.booleans(),
)
def test_sigmoid_sparsity_penalty(backend, rng, dtype, example_count, rho, mean_logit, is_per_unit):
    z = (mean_logit + rng.standard_normal((example_count, 3)) * [0.1, 2, 10]).astype(dtype)
    rhos = np.array(
        [rho, rho / 2, rho / 3] if is_per_unit else [rho] * 3, dtype if is_per_unit else float
    )
    loss, gradient = backend.compute_loss_and_grad(
        ce.sigmoid_sparsity_penalty, z, rho=rhos if is_per_unit else rho
    )
    assert_rows_match_oracle(
        (loss, gradient.T), list(map(oracle.sigmoid_sparsity_penalty, z.T, rhos)), "sum"
    )


@pytest.mark.parametrize("name", ["entropy", "cross_entropy", "kl_divergence"])
@given(rng=generators, dtype=dtypes, class_count=class_counts, normalize=st.booleans())
def test_info_functions_match_the_oracle(backend, name, rng, dtype, class_count, normalize):
    operand_count = 1 if name == "entropy" else 2
    arrays = [
        samples.draw_distributions(rng, (ROW_COUNT, class_count), dtype)
        for _ in range(operand_count)
    ]
    if normalize:
        arrays = [(p * 10 ** rng.uniform(0, 9, (ROW_COUNT, 1))).astype(dtype) for p in arrays]
    actual = backend.compute_loss_and_grad(
        getattr(ce.info, name), *arrays, wrt=operand_count - 1, normalize=normalize
    )
    assert_rows_match_oracle(actual, list(map(getattr(oracle, name), *arrays)))


@given(rng=generators, dtype=dtypes, class_count=class_counts, normalize=st.booleans())
def test_kl_divergence_of_nearly_equal_probabilities(backend, rng, dtype, class_count, normalize):
    p = samples.draw_distributions(rng, (ROW_COUNT, class_count), dtype)
    min_distance = 1e-5 if dtype == np.float32 else 1e-9
    perturbation = (
        rng.standard_normal(p.shape) * min_distance * 10.0 ** rng.uniform(0, 4, (ROW_COUNT, 1))
    )
    q = (p * np.exp(perturbation) * (1234.567 if normalize else 1)).astype(dtype)
    loss = backend.compute_loss(ce.info.kl_divergence, p, q, normalize=True)
    expected = [oracle.kl_divergence(*pair)[0] for pair in zip(p, q, strict=True)]
    assert_meets_contract(loss, expected, tolerance_factor=1e2 if dtype == np.float32 else 1e9)
    assert not backend.compute_loss(ce.info.kl_divergence, q, q, normalize=True).any()


@pytest.mark.parametrize("row_sums", [(1e-8, 3e-9), (1e-25, 1e-22), (1e20, 3e24), (1e-20, 1e25)])
def test_kl_divergence_of_nearly_proportional_counts_of_any_magnitude(backend, row_sums):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(17), ROW_COUNT)
    perturbed = probabilities * (1 + 1e-5 * rng.standard_normal(probabilities.shape))
    p, q = samples.f32(probabilities * row_sums[0]), samples.f32(perturbed * row_sums[1])
    loss = backend.compute_loss(ce.info.kl_divergence, p, q, normalize=True)
    expected = [oracle.kl_divergence(*pair)[0] for pair in zip(p, q, strict=True)]
    assert_meets_contract(loss, expected, tolerance_factor=1e2)


@given(rng=generators, dtype=dtypes)
def test_binary_cross_entropy(backend, rng, dtype):
    p, q = (samples.draw_probabilities(rng, 80, dtype) for _ in range(2))
    actual = backend.compute_loss_and_grad(ce.info.binary_cross_entropy, p, q, wrt=1)
    assert_rows_match_oracle(actual, list(map(oracle.binary_cross_entropy, p, q)))


@given(
    rows=st.lists(
        st.lists(
            st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False),
            min_size=3,
            max_size=3,
        ),
        min_size=4,
        max_size=4,
    )
)
def test_logits_of_any_magnitude(backend, rows):
    z, labels = samples.f32(rows), np.array([0, 1, 2, 0])
    actual = backend.compute_loss_and_grad(ce.softmax_cross_entropy, z, labels, reduction="none")
    assert_rows_match_oracle(actual, list(map(oracle.softmax_cross_entropy, z, np.eye(3)[labels])))
