"""The other losses and the drop-ins, against their peers.

Usage: python benchmarks/family.py [TEXT]   runs the cases whose names contain TEXT.
"""

import sys
from functools import partial

import numpy as np
import scipy.stats
import sklearn.metrics
import torch.nn.functional as F
from harness import (
    check_agreement,
    format_milliseconds,
    format_shape,
    measure_median_times,
    print_header,
    print_row,
)
from steps import compile_static, create_autograd_step

import crossent as ce
import crossent.scipy
import crossent.sklearn
import crossent.torch

SMALL, TALL, WIDE, IMAGES = (100, 10), (10**6, 10), (1024, 50_257), (16, 21, 256, 256)


def create_logits(shape, seed=0):
    return 3 * np.random.default_rng(seed).standard_normal(shape, np.float32)


def create_probabilities(shape, seed=0):
    return np.random.default_rng(seed).dirichlet(np.ones(shape[1]), shape[0])


def create_labels(shape):
    return np.random.default_rng(2).integers(shape[1], size=shape[:1] + shape[2:])


def create_value_step(function, *arrays, **options):
    return lambda: (function(*arrays, **options),)


def build_log_loss_case(shape, as_strings=False):
    y_true = (
        np.array([f"class {k}" for k in range(10)])[create_labels(shape)]
        if as_strings
        else create_labels(shape)
    )
    arrays = y_true, create_probabilities(shape)
    return create_value_step(crossent.sklearn.log_loss, *arrays), {
        "scikit-learn": create_value_step(sklearn.metrics.log_loss, *arrays)
    }


def build_entropy_case(shape, array_count=1):
    arrays = [create_probabilities(shape, seed) for seed in range(array_count)]
    crossent_function, peer_function = (
        create_value_step(module.entropy, *arrays, axis=1)
        for module in (crossent.scipy, scipy.stats)
    )
    return crossent_function, {"SciPy": peer_function}


def build_torch_comparison(crossent_function, peer_function, *arrays):
    peers = {"eager": peer_function, "compiled": compile_static(peer_function)}
    return create_autograd_step(crossent_function, *arrays), {
        name: create_autograd_step(f, *arrays) for name, f in peers.items()
    }


def build_softmax_kl_case(shape):
    def peer_function(z, target_logits):
        return F.kl_div(
            z.log_softmax(1), target_logits.log_softmax(1), reduction="batchmean", log_target=True
        )

    def crossent_function(z, target_logits):
        return ce.softmax_kl(z, target_logits=target_logits)

    return build_torch_comparison(
        crossent_function, peer_function, create_logits(shape), create_logits(shape, 1)
    )


def build_softmax_entropy_case(shape):
    def peer_function(z):
        log_probs = z.log_softmax(1)
        return -(log_probs.exp() * log_probs).sum(1).mean()

    return build_torch_comparison(ce.softmax_entropy, peer_function, create_logits(shape))


def build_segmentation_case(shape):
    return build_torch_comparison(
        crossent.torch.cross_entropy, F.cross_entropy, create_logits(shape), create_labels(shape)
    )


def build_native_comparison(drop_in, native, *arrays, create_step=create_autograd_step):
    return create_step(drop_in, *arrays), {"crossent's own": create_step(native, *arrays)}


def build_cross_entropy_drop_in_case(shape):
    return build_native_comparison(
        crossent.torch.cross_entropy,
        ce.softmax_cross_entropy,
        create_logits(shape),
        create_labels(shape),
    )


def build_sigmoid_drop_in_case(shape):
    drop_in, target = (
        crossent.torch.binary_cross_entropy_with_logits,
        create_probabilities(shape).astype("f"),
    )
    return build_native_comparison(drop_in, ce.sigmoid_cross_entropy, create_logits(shape), target)


def build_entropy_drop_in_case(shape):
    drop_in = partial(crossent.scipy.entropy, axis=1)
    return build_native_comparison(
        drop_in, ce.info.entropy, create_probabilities(shape), create_step=create_value_step
    )


CASES = [
    ("`log_loss`", build_log_loss_case, [SMALL, TALL]),
    ("`log_loss`, text labels", partial(build_log_loss_case, as_strings=True), [SMALL, TALL]),
    ("`entropy`", build_entropy_case, [SMALL, TALL]),
    ("`entropy` as KL", partial(build_entropy_case, array_count=2), [SMALL, TALL]),
    ("`softmax_kl`", build_softmax_kl_case, [SMALL, TALL, WIDE]),
    ("`softmax_entropy`", build_softmax_entropy_case, [SMALL, TALL, WIDE]),
    ("`cross_entropy`, class axis 1", build_segmentation_case, [IMAGES]),
    ("drop-in `cross_entropy`", build_cross_entropy_drop_in_case, [TALL, WIDE]),
    ("drop-in `binary_cross_entropy_with_logits`", build_sigmoid_drop_in_case, [TALL]),
    ("drop-in `entropy`", build_entropy_drop_in_case, [TALL]),
]


def main(name_filter=""):
    print_header(
        "Milliseconds", "Case", "Shape", "crossent", "Fastest peer", "Peer's time", "Speed-up"
    )
    for name, build, shapes in CASES:
        for shape in shapes:
            if name_filter not in f"{name} {format_shape(shape)}":
                continue
            crossent_function, peers = build(shape)
            check_agreement({"crossent": crossent_function} | peers)
            times = measure_median_times({"crossent": crossent_function} | peers)
            peer = min(peers, key=times.get)
            seconds, peer_seconds = times["crossent"], times[peer]
            speedup = f"{peer_seconds / seconds:.2f}×"
            cells = format_milliseconds(seconds), peer, format_milliseconds(peer_seconds), speedup
            print_row(name, format_shape(shape), *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
