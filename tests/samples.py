"""Random inputs for the property tests, including saturated and extreme values."""

import numpy as np
from hypothesis import strategies as st

dtypes = st.sampled_from([np.float32, np.float64])
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
# On both sides of the class counts at which the kernels switch tiling strategy.
class_counts = st.sampled_from([2, 3, 17, 70])
softmax_options = st.fixed_dictionaries(
    {},
    optional={
        "softcap": st.sampled_from([0.5, 5.0, 30.0]),
        "temperature": st.sampled_from([0.07, 0.7, 3.0]),
    },
)
ROW_COUNT = 19


def draw_logits(rng, shape, dtype, *, masks=True):
    """Rows from uniform to saturated, some with a common offset, tied maxima or −inf entries."""
    scales = [1e-3, 1, 4, 12, 30] + ([200] if dtype == np.float64 else [])
    z = rng.standard_normal(shape) * rng.choice(scales, (shape[0], 1))
    z += rng.choice([0, 0, 0, 100, -1e4], (shape[0], 1))
    z[::5, 0] += rng.uniform(5, 60, len(z[::5]))
    z[1::6, -1] = z[1::6].max(1)
    if masks:
        z[2::4, 1:][rng.random(z[2::4, 1:].shape) < 0.3] = -np.inf
    return z.astype(dtype)


def draw_distributions(rng, shape, dtype):
    """Rows from uniform to nearly one-hot, some with zeros, summing to 1 within 1 %."""
    z = draw_logits(rng, shape, np.float64)
    p = np.exp(z - z.max(1, keepdims=True))
    p *= rng.choice([1, 1, 0.991, 1.009], (shape[0], 1)) / p.sum(1, keepdims=True)
    # JAX may read subnormal numbers as 0.
    return np.where(p < np.finfo(dtype).tiny * 4, 0, p).astype(dtype)


def draw_probabilities(rng, size, dtype):
    tails = 10.0 ** -rng.uniform(0, 25, size)
    choices = [np.zeros(size), np.ones(size), rng.random(size), tails, 1 - tails]
    return np.choose(rng.integers(5, size=size), choices).astype(dtype)


def draw_weights(rng, size, dtype):
    return (rng.choice([0, 1, 1, 1], size) * rng.uniform(0.1, 5, size)).astype(dtype)


def draw_magnitudes(rng, shape, dtype, *, subnormal=False):
    """Positive numbers from both ends of the dtype's range, near 1, and anywhere in between."""
    finfo = np.finfo(dtype)
    min_exponent = np.log2(float(finfo.smallest_subnormal if subnormal else finfo.tiny))
    offsets = rng.uniform(0, 20, shape)
    choices = [min_exponent + offsets, finfo.maxexp - offsets, offsets / 2 - 5]
    choices.append(rng.uniform(min_exponent, finfo.maxexp, shape))
    return np.exp2(np.choose(rng.integers(4, size=shape), choices)).astype(dtype)


def draw_extreme_logits(rng, shape, dtype, scale=1.0):
    """Finite rows of any magnitude, and ordinary ones times `scale` with finfo.min masks."""
    finfo = np.finfo(dtype)
    extreme = draw_magnitudes(rng, shape, dtype) * rng.choice([-1, 1], shape)
    with np.errstate(over="ignore"):
        ordinary = rng.standard_normal(shape) * rng.choice([1, 10, 40], (shape[0], 1)) * scale
    z = np.choose(
        rng.choice(4, shape, p=[0.5, 0.3, 0.15, 0.05]), [ordinary, extreme, finfo.min, finfo.max]
    )
    z[::2] = np.where(rng.random(shape) < 0.3, finfo.min, ordinary)[::2]
    # JAX may read subnormal numbers as 0.
    return np.where(abs(z) < finfo.tiny, 0, z).clip(finfo.min, finfo.max).astype(dtype)


def draw_extreme_distributions(rng, shape, dtype):
    """Rows that sum to 1, with zeros and with entries down to the smallest normal number."""
    p = draw_magnitudes(rng, shape, dtype).astype(float) * (rng.random(shape) < 0.8)
    p = np.where(p < 1, p, rng.random(shape))
    p[np.arange(shape[0]), rng.integers(shape[1], size=shape[0])] = 1
    p /= p.sum(1, keepdims=True)
    return np.where(p < np.finfo(dtype).tiny, 0, p).astype(dtype)


def f32(values):
    return np.array(values, np.float32)


def f64(values):
    return np.array(values, np.float64)
