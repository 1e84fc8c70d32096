"""The sweep's cases: seeded random shapes and unusual inputs, each with its peers' formulas."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import torch
import torch.nn.functional as F

import crossent as ce


class Case(NamedTuple):
    """`crossent_loss` serves every framework. `wrt` indexes the differentiated array, if any."""

    crossent_loss: Callable
    arrays: list
    torch_loss: Callable
    jax_loss: Callable
    keywords: tuple[str, ...] = ()
    options: dict | None = None
    wrt: int | None = 0


def draw_logits(rng, class_count, row_count=None, dtype=np.float32, scale=3):
    """Draw 100,000 to 4,000,000 logits, unless `row_count` is given."""
    row_count = row_count or int(np.ceil(10 ** rng.uniform(5, 6.6) / class_count))
    return (scale * rng.standard_normal((row_count, class_count), np.float32)).astype(dtype)


def draw_probabilities(rng, reference_array):
    return rng.dirichlet(np.ones(reference_array.shape[1]), len(reference_array)).astype(
        reference_array.dtype
    )


def build_indices_case(rng, class_count, layout=lambda z: z, wrt=0, **logit_options):
    z = layout(draw_logits(rng, class_count, **logit_options))

    def jax_loss(z, y):
        return optax.softmax_cross_entropy_with_integer_labels(z, y).mean()

    arrays = [z, rng.integers(z.shape[1], size=len(z))]
    return Case(ce.softmax_cross_entropy, arrays, F.cross_entropy, jax_loss, wrt=wrt)


def build_soft_target_case(rng, class_count):
    z = draw_logits(rng, class_count)
    arrays = [z, draw_probabilities(rng, z)]
    return Case(
        ce.softmax_cross_entropy,
        arrays,
        F.cross_entropy,
        lambda z, y: optax.softmax_cross_entropy(z, y).mean(),
    )


def build_smoothing_case(rng, class_count):
    def jax_loss(z, y, weight):
        weighted_target = optax.smooth_labels(jax.nn.one_hot(y, class_count), 0.1) * weight
        return optax.softmax_cross_entropy(z, weighted_target).sum() / weight[y].sum()

    arrays = [*build_indices_case(rng, class_count).arrays, rng.random(class_count, np.float32)]
    options = {"label_smoothing": 0.1}
    torch_loss = partial(F.cross_entropy, **options)
    return Case(ce.softmax_cross_entropy, arrays, torch_loss, jax_loss, ("class_weight",), options)


def build_softcap_case(rng, class_count):
    case = build_indices_case(rng, class_count)
    return case._replace(
        options={"softcap": 30.0},
        torch_loss=lambda z, y: F.cross_entropy(30 * (z / 30).tanh(), y),
        jax_loss=lambda z, y: case.jax_loss(30 * jnp.tanh(z / 30), y),
    )


def build_sigmoid_case(rng, wrt=0, layout=lambda z: z, label_count=37, **logit_options):
    z = layout(draw_logits(rng, label_count, **logit_options))
    arrays = [z, rng.integers(2, size=z.shape).astype(z.dtype)]

    def jax_loss(z, y):
        return optax.sigmoid_binary_cross_entropy(z, y).mean()

    return Case(
        ce.sigmoid_cross_entropy, arrays, F.binary_cross_entropy_with_logits, jax_loss, wrt=wrt
    )


def build_pos_weight_case(rng, label_count):
    def jax_loss(z, y, weight):
        return (optax.sigmoid_binary_cross_entropy(z, y) * (1 + (weight - 1) * y)).mean()

    return Case(
        ce.sigmoid_cross_entropy,
        [
            *build_sigmoid_case(rng, label_count=label_count).arrays,
            rng.random((1, label_count), np.float32),
        ],
        lambda z, y, weight: F.binary_cross_entropy_with_logits(z, y, pos_weight=weight),
        jax_loss,
        ("pos_weight",),
    )


def build_quadratic_case(rng):
    return Case(
        ce.sigmoid_quadratic,
        build_sigmoid_case(rng).arrays,
        lambda z, y: F.mse_loss(z.sigmoid(), y) / 2,
        lambda z, y: optax.l2_loss(jax.nn.sigmoid(z), y).mean(),
    )


def build_softmax_kl_case(rng, class_count):
    z = draw_logits(rng, class_count)

    def torch_loss(z, t):
        return F.kl_div(z.log_softmax(1), t.log_softmax(1), reduction="batchmean", log_target=True)

    def jax_loss(z, t):
        return optax.kl_divergence(jax.nn.log_softmax(z), jax.nn.softmax(t)).mean()

    arrays = [z, draw_logits(rng, class_count, len(z))]
    return Case(ce.softmax_kl, arrays, torch_loss, jax_loss, ("target_logits",))


def build_softmax_entropy_case(rng, class_count):
    return Case(
        ce.softmax_entropy,
        [draw_logits(rng, class_count)],
        lambda z: -((log_probs := z.log_softmax(1)).exp() * log_probs).sum(1).mean(),
        lambda z: -(jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(1).mean(),
    )


def build_sparsity_case(rng):
    def compute_penalty(log, mean):
        return (0.1 * log(0.1 / mean) + 0.9 * log(0.9 / (1 - mean))).sum()

    return Case(
        ce.sigmoid_sparsity_penalty,
        [draw_logits(rng, 203)],
        lambda z: compute_penalty(torch.log, z.sigmoid().mean(0)),
        lambda z: compute_penalty(jnp.log, jax.nn.sigmoid(z).mean(0)),
        options={"rho": 0.1},
    )


# The peers do not normalize the rows.
_INFO_PEERS = {
    "entropy": lambda xlogy, p: -xlogy(p, p).sum(1),
    "cross_entropy": lambda xlogy, p, q: -xlogy(p, q).sum(1),
    "kl_divergence": lambda xlogy, p, q: xlogy(p, p / q).sum(1),
    "binary_cross_entropy": lambda xlogy, p, q: -xlogy(p, q) - xlogy(1 - p, 1 - q),
}


def build_info_case(rng, name):
    reference_array = draw_logits(rng, 23)
    arrays = [
        draw_probabilities(rng, reference_array) for _ in range(1 if name == "entropy" else 2)
    ]
    peers = (partial(_INFO_PEERS[name], xlogy) for xlogy in (torch.xlogy, jax.scipy.special.xlogy))
    return Case(getattr(ce.info, name), arrays, *peers, wrt=None)


DTYPES = {"float64": np.float64, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
LAYOUTS = {"every other column": lambda z: z[:, ::2], "transposed": np.asfortranarray}
CASES = {
    **{
        f"softmax, {n:,} classes": partial(build_indices_case, class_count=n)
        for n in (2, 3, 17, 33, 257, 262_144)
    },
    "softmax, one row": partial(build_indices_case, class_count=1_234_567, row_count=1),
    **{
        f"softmax, value only, {n}": partial(build_indices_case, class_count=n, wrt=None)
        for n in (3, 771)
    },
    **{
        f"softmax, {name}": partial(build_indices_case, class_count=129, dtype=t)
        for name, t in DTYPES.items()
    },
    "softmax, bfloat16, narrow": partial(
        build_indices_case, class_count=7, dtype=ml_dtypes.bfloat16
    ),
    **{
        f"softmax, {name}": partial(build_indices_case, class_count=602, layout=f)
        for name, f in LAYOUTS.items()
    },
    "softmax, subnormal exponentials": partial(build_indices_case, class_count=513, scale=25),
    **{
        f"softmax, soft targets, {n}": partial(build_soft_target_case, class_count=n)
        for n in (5, 1001)
    },
    **{
        f"softmax, smoothing and weights, {n}": partial(build_smoothing_case, class_count=n)
        for n in (11, 2049)
    },
    "softmax, soft cap": partial(build_softcap_case, class_count=32_003),
    "sigmoid": build_sigmoid_case,
    "sigmoid, value only": partial(build_sigmoid_case, wrt=None),
    **{f"sigmoid, {name}": partial(build_sigmoid_case, dtype=t) for name, t in DTYPES.items()},
    **{f"sigmoid, {name}": partial(build_sigmoid_case, layout=f) for name, f in LAYOUTS.items()},
    "sigmoid, pos_weight, 14": partial(build_pos_weight_case, label_count=14),
    "quadratic": build_quadratic_case,
    **{f"KL, {n}": partial(build_softmax_kl_case, class_count=n) for n in (3, 1531)},
    **{f"entropy, {n}": partial(build_softmax_entropy_case, class_count=n) for n in (6, 4099)},
    "sparsity": build_sparsity_case,
    **{f"info.{name}, value": partial(build_info_case, name=name) for name in _INFO_PEERS},
}
