"""Compile the Triton kernels for a card that need not be there, and report on the machine code.

Usage: python compile_for_gpu.py CAPABILITY GROUP   prints one line of JSON for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from mock_gpu import mock_cuda_dispatch
from triton.backends.compiler import GPUTarget

import crossent as ce

EVERY_OPTION = {"softcap": 30.0, "temperature": 0.7, "label_smoothing": 0.1, "z_loss": 1e-4}


def create_floats(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def create_labels(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def compute_softmax_loss(*shape, dtype=torch.bfloat16, **options):
    logits, labels = create_floats(*shape, dtype=dtype), create_labels(shape[0], *shape[2:])
    return ce.softmax_cross_entropy(logits, labels, axis=1, **options)


def generate_common_losses():
    for dtype in (torch.bfloat16, torch.float32):
        yield f"softmax {dtype}", compute_softmax_loss(65, 128_256, dtype=dtype)
    yield "odd class count", compute_softmax_loss(65, 50_257, dtype=torch.float16)
    yield "resident rows", compute_softmax_loss(65, 1001)
    z = create_floats(3, 4099)
    yield "sigmoid", ce.sigmoid_cross_entropy(z, z.detach())


def generate_other_losses():
    z, other = create_floats(65, 32_000), create_floats(65, 32_000).detach()
    yield "kl", ce.softmax_kl(z, target_logits=other)
    yield "entropy", ce.softmax_entropy(z)
    yield "soft cap", compute_softmax_loss(65, 256_000, softcap=30.0)
    weights = {"class_weight": torch.ones(32_000), "sample_weight": torch.ones(65)}
    yield "every option", compute_softmax_loss(65, 32_000, **weights, **EVERY_OPTION)
    yield "probabilities", ce.softmax_cross_entropy(z, other, **weights, **EVERY_OPTION)
    multilabel, pos_weight = create_floats(999, 24), torch.ones(1, 24)
    yield (
        "multilabel",
        ce.sigmoid_cross_entropy(multilabel, multilabel.detach(), pos_weight=pos_weight),
    )
    yield "narrow rows", compute_softmax_loss(4096, 32)
    yield "class axis 1", compute_softmax_loss(2, 21, 32, 32, dtype=torch.float32)
    sliced = create_floats(3, 9, 2048)[:, :-1]
    yield "sliced rows", ce.softmax_cross_entropy(sliced, create_labels(3, 8))
    yield "split row", compute_softmax_loss(1, 2**21)
    yield "float64", compute_softmax_loss(2, 4096, dtype=torch.float64)
    yield (
        "sparsity",
        ce.sigmoid_sparsity_penalty(create_floats(512, 64, dtype=torch.float32), rho=0.1),
    )
    yield "info", ce.info.kl_divergence(other.float(), z.float())


def generate_linear_losses():
    """Each epilogue of the first matmul, with and without stores, and both gradient tiles."""
    hidden, weight, labels = create_floats(16, 256), create_floats(4000, 256), create_labels(16)
    biased = {"bias": create_floats(4000), "softcap": 30.0}
    yield "plain", ce.linear_cross_entropy(hidden, weight, labels)
    yield (
        "narrow tiles",
        ce.linear_cross_entropy(hidden[:, :128], weight[:, :128], labels, **biased),
    )
    yield "soft cap", ce.linear_cross_entropy(hidden, weight[:3840], labels, softcap=30.0)
    yield "smoothing", ce.linear_cross_entropy(hidden, weight, labels, label_smoothing=0.1)
    yield "every option", ce.linear_cross_entropy(hidden, weight, labels, **biased | EVERY_OPTION)
    for options in ({}, biased):
        yield "statistics", sum(ce.linear_token_stats(hidden, weight, labels, **options)[:2])
    with torch.no_grad():
        yield "value", ce.linear_cross_entropy(hidden, weight, labels)
    hidden, labels = create_floats(1, 256).expand(2**18, 256), create_labels(2**18)
    yield "accumulate", ce.linear_cross_entropy(hidden, weight, labels)


GROUPS = {
    "common": generate_common_losses,
    "other": generate_other_losses,
    "linear": generate_linear_losses,
}


def describe_binary(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        sass = subprocess.check_output([command[0], "-sass", file.name], text=True)
    wide, ptx = r"\.(?:v4\.b32|v2\.b64)", binary.asm["ptx"]
    return {
        "kernel": binary.name,
        "parameters": list(binary.src.signature),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared_bytes": binary.metadata.shared,
        "wide_loads": len(re.findall(rf"ld\.global\S*{wide}", ptx)),
        "wide_stores": len(re.findall(rf"st\.global\S*{wide}", ptx)),
        "uses_wgmma": "wgmma" in ptx,
        # The assembler waits after each matrix instruction if it cannot prove that overlap is safe.
        "serializes_wgmma": 1 < sass.count("HGMMA") <= sass.count("WARPGROUP.DEPBAR"),
    }


def main(capability, group):
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    hashes, reports, run = set(), [], triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        binary = run(self, *arguments, **options | {"warmup": True})
        if binary.hash not in hashes:
            hashes.add(binary.hash)
            reports.append(describe_binary(binary))

    triton.JITFunction.run = compile_only
    with mock_cuda_dispatch():
        for name, loss in GROUPS[group]():
            if loss.requires_grad:
                loss.sum().backward()
            for report in reports:
                print(json.dumps({"case": name} | report), flush=True)
            reports.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
