"""One small float64 call of every function, with all its options, for the adapter tests."""

from functools import partial

import numpy as np

import crossent as ce

_rng = np.random.default_rng(0)
Z, TARGET_LOGITS = _rng.standard_normal((2, 5, 4))
Z[0] = 0  # Tied maxima, and the point where |z| is not differentiable.
P, Q = _rng.dirichlet(np.ones(4), (2, 5))
P[1], Q[1] = [0.7, 0.1, 0.1, 0.1], [0.8, 0.05, 0.05, 0.1]
LABELS = np.array([0, 3, -100, 1, 1])
ROW_WEIGHTS, CLASS_WEIGHTS = _rng.uniform(0.5, 2, 5), _rng.uniform(0.5, 2, 4)


def _compute_weighted_softmax_loss(z, target, class_weight, sample_weight, **options):
    weights = {"class_weight": class_weight, "sample_weight": sample_weight}
    return ce.softmax_cross_entropy(z, target, **weights, **options)


def _compute_smoothed_sigmoid_loss(z, y, pos_weight):
    return ce.sigmoid_cross_entropy(z, y, pos_weight=pos_weight, label_smoothing=0.1)


def _compute_kl(z, target_logits, **options):
    return ce.softmax_kl(z, target_logits=target_logits, **options)


def _compute_sparsity_penalty(z, rho):
    return ce.sigmoid_sparsity_penalty(z, rho=rho)


_SOFTCAP_OPTIONS = {"softcap": 3.0, "temperature": 0.8}
# Name -> (function, array arguments). Every float argument is differentiable.
CALLS = {
    "indices": (ce.softmax_cross_entropy, [Z, LABELS]),
    "every option": (
        partial(
            _compute_weighted_softmax_loss, label_smoothing=0.1, z_loss=0.2, **_SOFTCAP_OPTIONS
        ),
        [Z, LABELS, CLASS_WEIGHTS, ROW_WEIGHTS],
    ),
    "probabilities": (_compute_weighted_softmax_loss, [Z, P, CLASS_WEIGHTS, ROW_WEIGHTS]),
    "sigmoid": (_compute_smoothed_sigmoid_loss, [Z, P, CLASS_WEIGHTS[None]]),
    "quadratic": (partial(ce.sigmoid_quadratic, reduction="none"), [Z, P]),
    "kl": (partial(_compute_kl, reduction="none"), [Z, TARGET_LOGITS]),
    "capped kl": (partial(_compute_kl, **_SOFTCAP_OPTIONS), [Z, TARGET_LOGITS]),
    "entropy": (partial(ce.softmax_entropy, axis=0, reduction="sum"), [Z]),
    "sparsity": (_compute_sparsity_penalty, [Z, P[0]]),
    "info.entropy": (partial(ce.info.entropy, base=2), [P]),
    "info.cross_entropy": (ce.info.cross_entropy, [P, Q[1]]),
    "info.kl_divergence": (ce.info.kl_divergence, [P, Q]),
    "info.binary_cross_entropy": (ce.info.binary_cross_entropy, [P, Q]),
}
