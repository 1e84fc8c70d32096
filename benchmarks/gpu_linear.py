"""The linear losses on a GPU in bfloat16, beside their peers and the bare cuBLAS matmuls."""

from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from gpu_harness import (
    check_losses_agree,
    create_labels,
    create_random,
    create_step,
    measure_milliseconds,
    measure_peak_megabytes,
    select_and_compile,
)
from harness import print_header, print_row
from steps import compile_static

import crossent as ce

PEERS = "eager", "compiled", "TRL", "Liger", "CCE"
# What TRL's trainers pass.
TRL_CHUNK_SIZE = 32768
ENTROPY_WEIGHT = 0.01


class Case(NamedTuple):
    shape: tuple[int, int, int]
    softcap: float | None = None
    ignored_fraction: float = 0.0
    is_frozen: bool = False
    has_entropy: bool = False
    label_smoothing: float = 0.0
    max_scratch_bytes: int | None = None
    # Cut Cross-Entropy takes long to tune itself to a shape, so the untuned cases omit it.
    peers: tuple[str, ...] = PEERS


LARGE = 8192, 4096, 131_072
CASES = {
    "8,192 × 4,096 × 131,072": Case(LARGE),
    "the same, frozen weight": Case(LARGE, is_frozen=True),
    "the same, 60 % ignored": Case(LARGE, ignored_fraction=0.6),
    "the same, 512 MB of scratch": Case(
        LARGE, max_scratch_bytes=512_000_000, peers=("Liger", "CCE")
    ),
    "16,384 × 896 × 151,936": Case((16_384, 896, 151_936)),
    "8,192 × 2,304 × 256,000, soft cap": Case((8192, 2304, 256_000), softcap=30.0),
    "16,384 × 768 × 50,257": Case((16_384, 768, 50_257)),
    "1,024 × 2,048 × 128,256": Case((1024, 2048, 128_256)),
    "token statistics 8,192 × 2,048 × 151,936": Case(
        (8192, 2048, 151_936), has_entropy=True, peers=PEERS[:3]
    ),
    "untuned: 5,000 × 2,880 × 201,088": Case((5000, 2880, 201_088), peers=PEERS[:3]),
    "untuned: 40,000 × 576 × 49,152": Case((40_000, 576, 49_152), peers=PEERS[:3]),
    "untuned: 12,000 × 1,024 × 32,128, smoothing": Case(
        (12_000, 1024, 32_128), label_smoothing=0.1, peers=PEERS[:2]
    ),
    "untuned: 300 × 1,536 × 30,522": Case((300, 1536, 30_522), peers=PEERS[:3]),
}


def compute_ours(case, hidden, weight, labels):
    if case.has_entropy:
        stats = ce.linear_token_stats(hidden, weight, labels)
        return -(stats.log_prob + ENTROPY_WEIGHT * stats.entropy).mean()
    names = "softcap", "label_smoothing", "max_scratch_bytes"
    return ce.linear_cross_entropy(hidden, weight, labels, **{n: getattr(case, n) for n in names})


def compute_plain(case, hidden, weight, labels):
    logits = (hidden @ weight.T).float()
    if case.softcap:
        logits = case.softcap * torch.tanh(logits / case.softcap)
    if not case.has_entropy:
        return F.cross_entropy(logits, labels, label_smoothing=case.label_smoothing)
    log_probs = logits.log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return F.nll_loss(log_probs, labels) - ENTROPY_WEIGHT * entropy.mean()


def compute_trl(case, hidden, weight, labels):
    from trl.kernels import ChunkedLogProbFunction

    if case.ignored_fraction:
        hidden, labels = hidden[labels >= 0], labels[labels >= 0]
    outputs = ("entropy",) if case.has_entropy else ()
    log_prob, entropy, *_ = ChunkedLogProbFunction.apply(
        hidden, weight, None, labels, 1.0, TRL_CHUNK_SIZE, case.softcap, 1.0, outputs
    )
    return -(log_prob + ENTROPY_WEIGHT * entropy if case.has_entropy else log_prob).mean()


def compute_liger(case, hidden, weight, labels):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(softcap=case.softcap)(weight, hidden, labels)


def compute_cce(case, hidden, weight, labels):
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, labels, softcap=case.softcap)


OPTIONAL_PEERS = {
    "TRL": ("trl", compute_trl),
    "Liger": ("liger_kernel", compute_liger),
    "CCE": ("cut_cross_entropy", compute_cce),
}


def create_inputs(case):
    row_count, feature_count, class_count = case.shape
    labels = create_labels(class_count, row_count)
    labels[torch.rand(row_count, device="cuda") < case.ignored_fraction] = -100
    weight = create_random(class_count, feature_count) / feature_count**0.5
    return create_random(row_count, feature_count), weight, labels


def build_steps(name, inputs=None):
    case = CASES[name]
    losses = {
        "eager": partial(compute_plain, case),
        "compiled": compile_static(partial(compute_plain, case)),
    }
    for peer, (package, function) in OPTIONAL_PEERS.items():
        if find_spec(package):
            losses[peer] = partial(function, case)
    losses = {"crossent": partial(compute_ours, case)} | {
        n: f for n, f in losses.items() if n in case.peers
    }
    inputs, trainable_count = inputs or create_inputs(case), 1 if case.is_frozen else 2
    return {
        n: create_step(f, inputs[:trainable_count], *inputs[trainable_count:])
        for n, f in losses.items()
    }


def create_bare_matmuls(case, hidden, weight):
    """The matmuls of all rows, with the classes padded so that cuBLAS takes its fast kernels."""
    weight = F.pad(weight, (0, 0, 0, -len(weight) % 64))

    def run_matmuls():
        logits = hidden @ weight.T
        return logits @ weight, None if case.is_frozen else logits.T @ hidden

    return run_matmuls


def main():
    names = select_and_compile(__doc__, CASES, build_steps, worker_count=4)
    columns = "crossent", *PEERS
    title = "Loss and gradients: ms / peak MB above the inputs, gradients included"
    print_header(
        title, "Tokens × features × classes", *columns, "Matmuls", "Speed-up", "Over matmuls"
    )
    for name in names:
        inputs = create_inputs(CASES[name])
        steps = build_steps(name, inputs)
        check_losses_agree(steps)
        times = measure_milliseconds(
            steps | {"matmuls": create_bare_matmuls(CASES[name], *inputs[:2])}
        )
        cells = [
            f"{times[n]:.3g} / {measure_peak_megabytes(steps[n]):,.0f}" if n in steps else ""
            for n in columns
        ]
        speedup = (
            min((times[peer] for peer in PEERS if peer in times), default=float("nan"))
            / times["crossent"]
        )
        ratios = f"{speedup:.2f}", f"{times['crossent'] / times['matmuls']:.2f}"
        print_row(name, *cells, f"{times['matmuls']:.3g}", *ratios)


if __name__ == "__main__":
    main()
