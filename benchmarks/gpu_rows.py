"""The row losses on a GPU, beside eager PyTorch, torch.compile, Liger Kernel and a copy."""

from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from gpu_harness import (
    check_losses_agree,
    create_labels,
    create_random,
    create_step,
    measure_milliseconds,
    select_and_compile,
)
from harness import print_header, print_row
from steps import compile_static

import crossent as ce
import crossent.torch

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
PEERS = "eager", "compiled", "Liger"


def build_softmax(shape, dtype=BF16, *, softcap=None, smoothing=0.0, loss_scale=1.0):
    logits, labels = (
        create_random(*shape, dtype=dtype),
        create_labels(shape[1], shape[0], *shape[2:]),
    )

    def compute_plain(logits, labels):
        logits = softcap * torch.tanh(logits.float() / softcap) if softcap else logits.float()
        return F.cross_entropy(logits, labels, label_smoothing=smoothing)

    options = {"softcap": softcap, "label_smoothing": smoothing}
    losses = {
        "crossent": partial(ce.softmax_cross_entropy, axis=1, **options),
        "eager": compute_plain,
    }
    if len(shape) == 2 and find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        losses["Liger"] = LigerCrossEntropyLoss(**options)
    if loss_scale != 1:
        losses = {n: lambda *x, loss=loss: loss(*x) * loss_scale for n, loss in losses.items()}
    return losses, logits, labels


def build_drop_in(shape, dtype, *, has_weights=False, is_soft=False, ignored_fraction=0.0):
    logits, target = (
        create_random(*shape, dtype=dtype),
        create_labels(shape[1], shape[0], *shape[2:]),
    )
    target[torch.rand(target.shape, device="cuda") < ignored_fraction] = -100
    if is_soft:
        target = create_random(*shape, dtype=F32).softmax(1)
    weight = torch.rand(shape[1], device="cuda") if has_weights else None
    losses = {
        "crossent": partial(crossent.torch.cross_entropy, weight=weight),
        "eager": lambda logits, target: F.cross_entropy(logits.float(), target, weight),
    }
    return losses, logits, target


def build_kl(shape):
    def compute_plain(logits, teacher):
        log_q, log_p = (x.float().log_softmax(-1) for x in (logits, teacher))
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    losses = {
        "crossent": lambda z, teacher: ce.softmax_kl(z, target_logits=teacher),
        "eager": compute_plain,
    }
    return losses, create_random(*shape), create_random(*shape)


def build_entropy(shape):
    def compute_plain(logits):
        log_p = logits.float().log_softmax(-1)
        return -(log_p.exp() * log_p).sum(-1).mean()

    return {"crossent": ce.softmax_entropy, "eager": compute_plain}, create_random(*shape)


def build_sigmoid(shape, dtype, function=ce.sigmoid_cross_entropy):
    losses = {
        "crossent": function,
        "eager": lambda z, y: F.binary_cross_entropy_with_logits(z.float(), y.float()),
    }
    return losses, create_random(*shape, dtype=dtype), torch.rand(shape, device="cuda").to(dtype)


CASES = {
    "softmax 8,192 × 128,256": partial(build_softmax, (8192, 128_256)),
    "softmax 8,192 × 128,256, smoothing": partial(build_softmax, (8192, 128_256), smoothing=0.1),
    "softmax 8,192 × 50,257": partial(build_softmax, (8192, 50_257)),
    "softmax 16,384 × 32,000": partial(build_softmax, (16_384, 32_000)),
    "softmax 4,096 × 151,936": partial(build_softmax, (4096, 151_936)),
    "softmax 2,048 × 262,144": partial(build_softmax, (2048, 262_144)),
    "softmax 4,096 × 128,256, float32": partial(build_softmax, (4096, 128_256), F32),
    "softmax 4,096 × 256,000, soft cap": partial(build_softmax, (4096, 256_000), softcap=30.0),
    "softmax 65,536 × 1,000": partial(build_softmax, (65_536, 1000)),
    "softmax 4,000,000 × 10, float32": partial(build_softmax, (4_000_000, 10), F32),
    "softmax 256 × 1,000, float32": partial(build_softmax, (256, 1000), F32),
    "softmax 16 × 21 × 512 × 512, float32": partial(build_softmax, (16, 21, 512, 512), F32),
    "KL 4,096 × 151,936": partial(build_kl, (4096, 151_936)),
    "entropy 4,096 × 151,936": partial(build_entropy, (4096, 151_936)),
    "sigmoid 10⁸": partial(build_sigmoid, (10**8,), BF16),
    "sigmoid 10⁸, float32": partial(build_sigmoid, (10**8,), F32),
    # The tile shapes were chosen on the cases above.
    "untuned: 6,000 × 100,277, float16, loss × 1,024": partial(
        build_softmax, (6000, 100_277), F16, loss_scale=1024.0
    ),
    "untuned: 8 × 4,000,037": partial(build_softmax, (8, 4_000_037)),
    "untuned: drop-in 50,000 × 8,191": partial(build_drop_in, (50_000, 8191), BF16),
    "untuned: drop-in 12,000 × 30,522, 85 % ignored": partial(
        build_drop_in, (12_000, 30_522), F32, ignored_fraction=0.85
    ),
    "untuned: drop-in 16,384 × 21,843, soft targets": partial(
        build_drop_in, (16_384, 21_843), BF16, is_soft=True
    ),
    "untuned: drop-in 8 × 150 × 473 × 473, weights": partial(
        build_drop_in, (8, 150, 473, 473), BF16, has_weights=True
    ),
    "untuned: drop-in 1,000,000 × 100, weights": partial(
        build_drop_in, (1_000_000, 100), F32, has_weights=True
    ),
    "untuned: drop-in sigmoid 999,999 × 81, float16": partial(
        build_sigmoid, (999_999, 81), F16, crossent.torch.binary_cross_entropy_with_logits
    ),
}


def build_steps(name):
    losses, logits, *others = CASES[name]()
    losses["compiled"] = compile_static(losses["eager"])
    # Liger overwrites its logits, so it gets its own.
    steps = {
        contender: create_step(loss, [logits.clone() if contender == "Liger" else logits], *others)
        for contender, loss in losses.items()
    }
    output = torch.empty_like(logits)
    return steps | {"copy": lambda: output.copy_(logits)}


def main():
    names = select_and_compile(__doc__, CASES, build_steps, worker_count=6)
    columns = "crossent", *PEERS, "copy"
    print_header("Loss and gradient, in ms", "Case", *columns, "Speed-up", "Over a copy")
    for name in names:
        steps = build_steps(name)
        check_losses_agree({n: step for n, step in steps.items() if n != "copy"})
        times = measure_milliseconds(steps)
        speedup = min(times[peer] for peer in PEERS if peer in times) / times["crossent"]
        cells = (f"{times[column]:.3g}" if column in times else "" for column in columns)
        print_row(name, *cells, f"{speedup:.2f}", f"{times['crossent'] / times['copy']:.2f}")


if __name__ == "__main__":
    main()
