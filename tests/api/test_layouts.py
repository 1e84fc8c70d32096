"""Any axis, rank, strides and integer type produces the result of the contiguous layout."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from samples import generators

import crossent as ce

softmax_loss_and_grad = ce.value_and_grad(ce.softmax_cross_entropy)


def compute_reference(z, target, axis, weight=1.0):
    """Row losses and gradient of moderate logits, in float64."""
    z = np.moveaxis(z.astype(float), axis, -1)
    p = np.exp(z) / np.exp(z).sum(-1, keepdims=True)
    is_soft = target.ndim == z.ndim
    y = np.moveaxis(target, axis, -1) if is_soft else target[..., None] == np.arange(z.shape[-1])
    gradient = (p * y.sum(-1, keepdims=True, dtype=float) - y) * np.asarray(weight)[..., None]
    return -(y * np.log(p)).sum(-1) * weight, np.moveaxis(gradient, -1, axis)


def randomize_layout(rng, array):
    """Return a read-only copy whose strides are permuted, padded, negative or stepped."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 1, -1, 2], array.ndim)
    sizes = np.array(array.shape, int)[order]
    buffer = np.full(sizes * abs(steps) + rng.integers(2, size=array.ndim), 99, array.dtype)
    view = buffer[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*map(slice, sizes), ...)].transpose(np.argsort(order))
    view[...] = array
    view.flags.writeable = False
    return view


@settings(max_examples=60)
@given(
    rng=generators,
    shape=st.lists(st.sampled_from([1, 2, 5, 16, 19, 67]), min_size=1, max_size=4).filter(
        lambda shape: np.prod(shape) < 200_000
    ),
    is_soft=st.booleans(),
)
def test_any_strides(rng, shape, is_soft):
    axis = int(rng.integers(len(shape)))
    z = rng.standard_normal(shape, np.float32)
    row_shape = tuple(np.delete(shape, axis))
    target = np.asarray(rng.integers(shape[axis], size=row_shape))
    if is_soft:
        target = np.moveaxis(rng.dirichlet(np.ones(shape[axis]), row_shape), -1, axis).astype("f")
    weight = np.asarray(rng.random([rng.choice([1, size]) for size in row_shape]), np.float32)
    views = [randomize_layout(rng, array) for array in (z, target, weight)]
    actual = softmax_loss_and_grad(*views[:2], axis=axis, sample_weight=views[2], reduction="none")
    for actual_array, expected_array in zip(
        actual, compute_reference(z, target, axis, weight), strict=True
    ):
        assert_allclose(actual_array, expected_array, rtol=1e-5, atol=2e-7)


@settings(max_examples=12)
@given(rng=generators)
def test_elementwise_on_any_strides(rng):
    z, y = rng.standard_normal((3, 37, 5)), rng.random((3, 37, 5)) < 0.5
    _, gradient = ce.value_and_grad(ce.sigmoid_cross_entropy)(
        randomize_layout(rng, z), randomize_layout(rng, y)
    )
    assert_allclose(gradient, (1 / (1 + np.exp(-z)) - y) / z.size, rtol=1e-12)


@pytest.mark.parametrize("label_count", [0, 1, 3, 19, 128])
def test_short_rows_with_weights_along_each_axis(label_count):
    """Short rows are packed contiguously, here over several blocks and into a padded `out`."""
    rng = np.random.default_rng(label_count)
    z, y = rng.standard_normal((701, label_count)), rng.random((701, 2 * label_count))[:, ::2] < 0.5
    weights = {"pos_weight": rng.random((1, label_count)), "sample_weight": rng.random((701, 1))}
    buffer = np.full((701, label_count + 1), 7.0)
    loss, gradient = ce.value_and_grad(ce.sigmoid_cross_entropy)(
        z, y, out=buffer[:, :-1], reduction="none", **weights
    )
    signed_logits, weight = np.where(y, -z, z), np.where(y, weights["pos_weight"], 1)
    weight = weight * weights["sample_weight"]
    assert_allclose(loss, weight * np.logaddexp(0, signed_logits), rtol=1e-12)
    assert_allclose(
        gradient, np.where(y, -weight, weight) / (1 + np.exp(-signed_logits)), rtol=1e-12
    )
    assert (buffer[:, -1] == 7).all()


@pytest.mark.parametrize(
    ("class_count", "dtype", "order", "is_soft"),
    [
        (2, "f4", "C", False),
        (3, "f8", "C", True),
        (7, "f2", "C", False),
        (10, "f4", "C", False),
        (13, "f8", "C", False),
        (16, "f4", "C", True),
        (23, "f4", "C", False),
        (70, "f4", "F", True),
    ],
)
def test_result_is_bitwise_independent_of_the_row_count(class_count, dtype, order, is_soft):
    """Large row counts select a specialized kernel, which the accuracy tests do not reach."""
    rng = np.random.default_rng(class_count)
    z = np.asarray(9 * rng.standard_normal((2048 + 37, class_count)), dtype, order=order)
    target = rng.choice([-100, *range(class_count)], len(z))
    if is_soft:
        target = np.asarray(rng.dirichlet(np.ones(class_count), len(z)), dtype, order=order)
    partial_results = [
        softmax_loss_and_grad(z[i : i + 700], target[i : i + 700], reduction="none")
        for i in (0, 700, 1400)
    ]
    buffer = np.full((len(z) + 1, class_count), 7, dtype, order=order)
    full_result = softmax_loss_and_grad(z, target, reduction="none", out=buffer[:-1])
    for actual_array, expected_array in zip(
        full_result, zip(*partial_results, strict=True), strict=True
    ):
        assert_array_equal(actual_array, np.concatenate(expected_array))
    assert (buffer[-1] == 7).all()
    target[-1] = -1
    with pytest.raises(ValueError, match=r"target\[2084"):
        softmax_loss_and_grad(z, target, reduction="none", out=buffer[:-1])


@pytest.mark.parametrize("index", [0, 17, 63, 999])
def test_invalid_value_is_detected_at_any_index_of_a_wide_row(index):
    p = np.full((2, 1000), 1e-3, np.float32)
    p[1, index] = -1e-3
    with pytest.raises(ValueError, match=rf"p\[1, {index}\]"):
        ce.info.entropy(p)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((4, 21, 9, 11), 1),
        ((7,), 0),
        ((5, 1), 1),
        ((3, 9000), 1),
        ((700, 40), 0),
        pytest.param((2, 300_001), 1, marks=pytest.mark.large),
        pytest.param((140_001, 9), 0, marks=pytest.mark.large),
    ],
)
def test_axes_and_long_rows(backend, shape, axis):
    rng = np.random.default_rng(0)
    z = rng.standard_normal(shape, np.float32)
    labels = np.asarray(rng.integers(shape[axis], size=np.delete(shape, axis)))
    loss, gradient = backend.compute_loss_and_grad(ce.softmax_cross_entropy, z, labels, axis=axis)
    losses, expected = compute_reference(z, labels, axis)
    assert_allclose(loss, losses.mean(), rtol=1e-6)
    assert_allclose(gradient, expected / labels.size, rtol=1e-5)


def test_every_formula_on_a_split_row():
    """A single row is split among threads; the same row among many is not."""
    rng = np.random.default_rng(0)
    z, target_logits = rng.standard_normal((2, 1, 140_001))
    p, q = rng.dirichlet(np.ones(z.size), (2, 1))
    unreduced = {"reduction": "none"}
    for function, arrays, keyword_arrays, options in [
        (
            ce.softmax_cross_entropy,
            [z, p],
            {},
            unreduced | {"class_weight": q[0], "label_smoothing": 0.1},
        ),
        (ce.softmax_kl, [z], {"target_logits": target_logits}, unreduced),
        (ce.info.kl_divergence, [p, q], {}, {}),
    ]:
        split_result = ce.value_and_grad(function)(*arrays, **keyword_arrays, **options)
        repeated_arrays = [
            np.broadcast_to(x, (17, z.size)) for x in (*arrays, *keyword_arrays.values())
        ]
        full_result = ce.value_and_grad(function)(
            *repeated_arrays[: len(arrays)],
            **dict(zip(keyword_arrays, repeated_arrays[1:], strict=False)),
            **options,
        )
        for actual_array, expected_array in zip(split_result, full_result, strict=True):
            assert_allclose(actual_array, expected_array[:1], rtol=1e-9)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "u8"])
def test_any_integer_labels(backend, dtype):
    z = np.random.default_rng(0).standard_normal((20, 200), np.float32)
    labels = np.linspace(0, min(np.iinfo(dtype).max, 199), 20).astype(dtype)
    labels[1] = np.array(-100).astype(dtype) if dtype == "u1" else 1
    loss = backend.compute_loss(ce.softmax_cross_entropy, z, labels, reduction="none")
    assert_allclose(loss, compute_reference(z, labels, 1)[0], rtol=1e-6)


def test_info_broadcasts(backend):
    rng = np.random.default_rng(0)
    p, q = rng.dirichlet(np.ones(4), (3, 5)), rng.dirichlet(np.ones(4), 5)
    loss, gradient = backend.compute_loss_and_grad(ce.info.cross_entropy, p, q, wrt=1, base=10)
    assert_allclose(loss, -(p * np.log10(q)).sum(-1), rtol=1e-12)
    assert_allclose(gradient, (1 - p / q).sum(0) / np.log(10), rtol=1e-11)


def test_lists_pandas_and_other_byte_orders():
    pandas = pytest.importorskip("pandas")
    z, labels = [[0, 1], [3, 1]], [1, 1]
    expected = compute_reference(np.array(z), np.array(labels), 1)[0].mean()
    for logits in [
        z,
        pandas.DataFrame(z),
        pandas.DataFrame(z, dtype="Float64"),
        np.array(z, ">f8"),
    ]:
        loss = ce.softmax_cross_entropy(logits, pandas.Series(labels, dtype="Int64"))
        assert type(loss) is np.float64
        assert_allclose(loss, expected, rtol=1e-14)
    assert_allclose(ce.info.entropy(pandas.Series([2, 2]), normalize=True, base=2), 1, rtol=1e-14)


@pytest.mark.parametrize("shape", [(100, 10), (40, 300), (1, 200_000)])
def test_out_may_be_a_memory_map_or_the_logits(tmp_path, shape):
    z = np.random.default_rng(0).standard_normal(shape, np.float32)
    labels, expected = z.argmin(1), softmax_loss_and_grad(z, z.argmin(1))
    np.save(tmp_path / "logits.npy", z)
    out = np.memmap(tmp_path / "gradient", np.float32, "w+", shape=shape)
    for logits, target in [(np.load(tmp_path / "logits.npy", mmap_mode="r"), out), (z, z)]:
        loss, gradient = softmax_loss_and_grad(logits, labels, out=target)
        assert gradient is target
        assert loss == expected[0]
        assert_array_equal(gradient, expected[1])


@pytest.mark.parametrize("shape", [(2000, 3), (50, 2000)])
def test_nothing_outside_out_is_written(shape):
    z, buffer = np.ones(shape, np.float32), np.full((shape[0] + 2, shape[1] + 2), 7, np.float32)
    softmax_loss_and_grad(z[1:], np.zeros(shape[0] - 1, int), out=buffer[2:-1, 1:-1])
    buffer[2:-1, 1:-1] = 7
    assert (buffer == 7).all()


def test_peak_memory_equals_the_gradient_size():
    z = np.zeros((8, 301, 1000), np.float32)[:, :-1]
    labels, target_logits = np.zeros((8, 300), int), z + 1
    for call, expected_bytes in [
        (lambda: ce.softmax_cross_entropy(z, labels), 0),
        (lambda: softmax_loss_and_grad(z, labels), z.nbytes),
        (lambda: ce.value_and_grad(ce.softmax_kl)(z, target_logits=target_logits), z.nbytes),
    ]:
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert expected_bytes <= peak < expected_bytes + z.nbytes / 100


def test_offsets_beyond_32_bits(tmp_path):
    """The file is sparse: only the pages that are written use disk space."""
    row_count, class_count = 2**15 + 8, 2**16
    z = np.memmap(tmp_path / "logits", np.float16, "w+", shape=(row_count, class_count))
    z[-2:, -1] = [3, 5]
    labels = np.full(row_count, class_count - 1)
    loss = ce.softmax_cross_entropy(z, labels, reduction="none")
    assert_array_equal(loss[-3:], ce.softmax_cross_entropy(z[-3:], labels[-3:], reduction="none"))
    assert len(set(loss[-3:])) == 3


def test_one_row_of_more_than_2_to_the_31_classes():
    class_count = 2**31 + 5
    z = np.broadcast_to(np.float32(0), class_count)
    assert_allclose(ce.softmax_cross_entropy(z, class_count - 1), np.log(class_count), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_wide_strided_rows_with_fully_masked_tiles(backend, dtype):
    """On a GPU these take several tiles a row, and backward reads what forward saved."""
    rng = np.random.default_rng(0)
    z = rng.standard_normal((2, 2, 5000)).astype(dtype)
    z[0, :, :2500], z[1, :, 2000:] = -np.inf, -np.inf
    labels, weight = np.array([[4999], [7]]), rng.uniform(0.5, 2, 5000).astype("f")

    def loss(z, labels, **options):
        return ce.softmax_cross_entropy(z[:, 1:], labels, **options)

    function = loss if backend.has_autodiff else ce.softmax_cross_entropy
    logits = z if backend.has_autodiff else z[:, 1:]
    value, gradient = backend.compute_loss_and_grad(
        function, logits, labels, class_weight=weight, reduction="sum"
    )
    losses, expected = compute_reference(np.maximum(z[:, 1:], -600), labels, 2, weight[labels])
    assert_allclose(value, losses.sum(), rtol=1e-6)
    rtol, atol = (1e-5, 1e-30) if dtype == np.float32 else (5e-4, 3e-8)
    assert_allclose(gradient[:, -1:], expected, rtol=rtol, atol=atol)


def test_wide_rows_with_broadcast_grad_output(backend):
    if not backend.has_autodiff:
        pytest.skip("value_and_grad has no grad_output")
    rng = np.random.default_rng(0)
    z, labels = 3 * rng.standard_normal((3, 2, 1040)), rng.integers(1040, size=(3, 2))
    weight = rng.random(3)

    def compute_sequence_weighted_loss(z, labels, weight):
        return ce.softmax_cross_entropy(z, labels, reduction="none").sum(1) @ weight

    _, gradient = backend.compute_loss_and_grad(compute_sequence_weighted_loss, z, labels, weight)
    assert_allclose(gradient, compute_reference(z, labels, 2, weight[:, None])[1], rtol=1e-11)


def test_token_stats_of_wide_rows(backend):
    if not backend.has_autodiff:
        pytest.skip("token statistics have no value_and_grad")
    rng = np.random.default_rng(0)
    hidden, weight = rng.standard_normal((2, 3)), rng.standard_normal((1500, 3))
    labels, logits = np.array([1499, 3]), hidden @ weight.T

    def combine_stats(*arrays):
        stats = ce.linear_token_stats(*arrays)
        return 2 * stats.entropy - stats.log_prob + stats.prediction

    value, gradient = backend.compute_loss_and_grad(combine_stats, hidden, weight, labels)
    entropy = ce.value_and_grad(ce.softmax_entropy)(logits, reduction="none")
    loss = softmax_loss_and_grad(logits, labels, reduction="none")
    assert_allclose(value, 2 * entropy[0] + loss[0] + logits.argmax(1), rtol=1e-12)
    assert_allclose(gradient, (2 * entropy[1] + loss[1]) @ weight, rtol=1e-10)
