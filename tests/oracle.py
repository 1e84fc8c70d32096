"""Reference implementations in mpmath, and the error bound of the accuracy contract.

Each loss takes one row and returns the loss and a list of gradient entries, as `ExactValue`.
"""

from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

# Enough digits for 1 − p to resolve the contract's smallest result, 1e-290, to 12 digits.
mp.dps = 340


class ExactValue(NamedTuple):
    """A value, the magnitude that its error is relative to, and the weight applied to it."""

    value: mpf
    error_scale: mpf
    weight: mpf = mpf(1)

    def scale_by(self, factor):
        factor = factor if isinstance(factor, mpf) else mpf(float(factor))
        if factor == 0:
            return ExactValue(mpf(0), mpf(0), mpf(0))
        return ExactValue(
            self.value * factor, self.error_scale * abs(factor), self.weight * abs(factor)
        )


def make_exact(value):
    return ExactValue(value, abs(value))


def subtract_exact(minuend, subtrahend, factor=1):
    return ExactValue(
        (minuend - subtrahend) * factor, max(abs(minuend), abs(subtrahend)) * abs(factor)
    )


def sum_exact(values):
    return ExactValue(*(mp.fsum(terms) for terms in zip(*values, strict=True)))


def _compute_error_bound(expected, dtype, tolerance_factor):
    tolerance, underflow_threshold = (1e-12, 1e-290) if dtype == np.float64 else (1e-5, 1e-30)
    if expected.error_scale < underflow_threshold * expected.weight:
        return underflow_threshold * expected.weight
    bound = tolerance * tolerance_factor * expected.error_scale
    return 2 * bound if expected.error_scale < 1e-20 * expected.weight else bound


def _is_within_bound(actual, expected, bound, dtype):
    if mp.isinf(expected):
        return actual == expected
    if np.isinf(actual):
        # Infinity is the correctly rounded result if some number within the bound overflows.
        return int(np.sign(actual)) * expected + bound > float(np.finfo(dtype).max)
    return abs(actual - expected) <= bound


def assert_meets_contract(actual, expected, *, tolerance_factor=1.0):
    actual = np.asarray(actual)
    expected = [expected] if isinstance(expected, ExactValue) else expected
    for index, (entry, exact) in enumerate(zip(actual.ravel().tolist(), expected, strict=True)):
        bound = _compute_error_bound(exact, actual.dtype, tolerance_factor)
        assert _is_within_bound(entry, exact.value, bound, actual.dtype), (
            f"entry {index}: got {entry!r}, "
            f"expected {mp.nstr(exact.value, 17)} ± {float(bound):.2g}"
        )


def to_mpf_list(row):
    return [mpf(float(x)) for x in row]


def x_log_y(x, y):
    return x * mp.log(y) if x else mpf(0)


def _compute_clamped_exp(x):
    """Return exp(max(x, −10000)): mpmath is slow on exponents with hundreds of digits."""
    return mp.exp(max(x, -10_000)) if mp.isfinite(x) else mp.exp(x)


class Softmax:
    def __init__(self, logits, softcap=None, temperature=1.0):
        z, self.derivatives = to_mpf_list(logits), [1 / mpf(temperature)] * len(logits)
        if softcap:
            self.derivatives = [
                mp.sech(min(abs(x / softcap), 10_000)) ** 2 / temperature for x in z
            ]
            z = [softcap * mp.tanh(x / softcap) if mp.isfinite(x) else x for x in z]
        z = [x / temperature for x in z]
        self.max_logit = max(z)
        self.log_sum_exp_shifted = mp.log(
            mp.fsum(_compute_clamped_exp(x - self.max_logit) for x in z)
        )
        self.log_p = [x - self.max_logit - self.log_sum_exp_shifted for x in z]
        self.p = [_compute_clamped_exp(x) for x in self.log_p]


def softmax_cross_entropy(
    logits, target, class_weight=None, label_smoothing=0, z_loss=0, **softmax_options
):
    softmax = Softmax(logits, **softmax_options)
    class_count, smoothing = len(logits), mpf(label_smoothing)
    weights = to_mpf_list([1] * class_count if class_weight is None else class_weight)
    smoothed = [y * (1 - smoothing) + smoothing / class_count for y in to_mpf_list(target)]
    weighted_target = [y * w for y, w in zip(smoothed, weights, strict=True)]
    loss = -mp.fsum(m * log for m, log in zip(weighted_target, softmax.log_p, strict=True) if m)
    logsumexp = subtract_exact(softmax.max_logit, -softmax.log_sum_exp_shifted)
    gradient, weighted_target_sum = [], mp.fsum(weighted_target)
    for p, m, derivative in zip(softmax.p, weighted_target, softmax.derivatives, strict=True):
        cross_entropy_gradient = subtract_exact(
            p * (weighted_target_sum - m), m * (1 - p), derivative
        )
        z_loss_factor = 2 * z_loss * p * derivative
        gradient.append(
            ExactValue(
                cross_entropy_gradient.value + z_loss_factor * logsumexp.value,
                max(cross_entropy_gradient.error_scale, z_loss_factor * logsumexp.error_scale),
            )
        )
    error_scale = loss + z_loss * logsumexp.error_scale**2
    return ExactValue(loss + z_loss * logsumexp.value**2, error_scale), gradient


def softmax_entropy(logits, **softmax_options):
    s = Softmax(logits, **softmax_options)
    entropy = -mp.fsum(x_log_y(p, p) for p in s.p)
    entries = zip(s.p, s.derivatives, strict=True)
    return make_exact(entropy), [subtract_exact(-x_log_y(p, p), p * entropy, d) for p, d in entries]


def softmax_kl(logits, target_logits, **softmax_options):
    """Also return the gradient with respect to the target logits."""
    q, p = Softmax(logits, **softmax_options), Softmax(target_logits, **softmax_options)
    terms = [a * (x - y) if a else mpf(0) for a, x, y in zip(p.p, p.log_p, q.log_p, strict=True)]
    kl = mp.fsum(terms)
    grad_logits = [
        subtract_exact(b * (1 - a), a * (1 - b), d)
        for a, b, d in zip(p.p, q.p, q.derivatives, strict=True)
    ]
    grad_target_logits = []
    for a, log_a, log_b, term, derivative in zip(
        p.p, p.log_p, q.log_p, terms, p.derivatives, strict=True
    ):
        # p·(ln p − ln q − KL)
        error_scale = a * max(-log_a, -log_b, kl) if a else mpf(0)
        grad_target_logits.append(
            ExactValue((term - a * kl) * derivative, error_scale * derivative)
        )
    return make_exact(kl), grad_logits, grad_target_logits


def sigmoid(z):
    exp_neg_abs = _compute_clamped_exp(-abs(z))
    return (exp_neg_abs if z < 0 else 1) / (1 + exp_neg_abs)


def _compute_weighted_log_sigmoid(weighted_target, z):
    return (
        weighted_target * (min(z, 0) - mp.log1p(_compute_clamped_exp(-abs(z))))
        if weighted_target
        else mpf(0)
    )


def sigmoid_cross_entropy(logit, target, pos_weight=1, label_smoothing=0):
    z, y, pos_weight, smoothing = to_mpf_list([logit, target, pos_weight, label_smoothing])
    y = y * (1 - smoothing) + smoothing / 2
    sigmoid_z, sigmoid_neg_z = sigmoid(z), sigmoid(-z)
    loss = -_compute_weighted_log_sigmoid(y * pos_weight, z) - _compute_weighted_log_sigmoid(
        1 - y, -z
    )
    return make_exact(loss), [subtract_exact((1 - y) * sigmoid_z, y * pos_weight * sigmoid_neg_z)]


def sigmoid_quadratic(logit, target):
    z, y = to_mpf_list([logit, target])
    sigmoid_z, sigmoid_neg_z = sigmoid(z), sigmoid(-z)
    error = subtract_exact((1 - y) * sigmoid_z, y * sigmoid_neg_z)
    loss = ExactValue(error.value**2 / 2, error.error_scale**2 / 2)
    return loss, [
        ExactValue(
            error.value * sigmoid_z * sigmoid_neg_z, error.error_scale * sigmoid_z * sigmoid_neg_z
        )
    ]


def sigmoid_sparsity_penalty(logits, rho):
    z, rho = to_mpf_list(logits), mpf(float(rho))
    activations = [[1 / (1 + mp.exp(-sign * x)) for x in z] for sign in (1, -1)]
    mean, complement = (mp.fsum(column) / len(z) for column in activations)
    loss = subtract_exact(x_log_y(rho, rho / mean), -x_log_y(1 - rho, (1 - rho) / complement))
    derivatives = [a * b / len(z) for a, b in zip(*activations, strict=True)]
    # Near its zero the penalty is a difference of the logarithms of ρ and ρ̂.
    error_scale = max(loss.error_scale, abs(x_log_y(rho, mean)), abs(x_log_y(1 - rho, complement)))
    is_near_zero = abs(mean - rho) < min(rho, 1 - rho) / 2
    gradient = [
        subtract_exact((1 - rho) / complement, rho / mean, derivative) for derivative in derivatives
    ]
    return ExactValue(loss.value, error_scale if is_near_zero else loss.value), gradient


def _normalize_row(row):
    row = to_mpf_list(row)
    row_sum = mp.fsum(row)
    return [x / row_sum for x in row], row_sum


def entropy(p):
    p, row_sum = _normalize_row(p)
    value = -mp.fsum(x_log_y(a, a) for a in p)
    return make_exact(value), [subtract_exact(-mp.log(a), value, 1 / row_sum) for a in p]


def cross_entropy(p, q):
    (p, _), (q, row_sum) = _normalize_row(p), _normalize_row(q)
    gradient = []
    for a, b in zip(p, q, strict=True):
        if b:
            gradient.append(subtract_exact(b * (1 - a), a * (1 - b), 1 / (b * row_sum)))
        else:
            gradient.append(make_exact(-mp.inf if a else 1 / row_sum))
    return make_exact(-mp.fsum(map(x_log_y, p, q))), gradient


def kl_divergence(p, q):
    loss, gradient = cross_entropy(p, q)
    return make_exact(loss.value - entropy(p)[0].value), gradient


def binary_cross_entropy(p, q):
    p, q = to_mpf_list([p, q])

    def divide_zero_safe(a, b):
        return (a / b if b else mp.inf) if a else mpf(0)

    loss = -x_log_y(p, q) - x_log_y(1 - p, 1 - q)
    return make_exact(loss), [
        subtract_exact(divide_zero_safe(1 - p, 1 - q), divide_zero_safe(p, q))
    ]
