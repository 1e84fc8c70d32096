"""What each rank checks in gpu/test_sharded_linear.py. New processes import it by name."""

from contextlib import nullcontext

import torch
from mock_gpu import mock_cuda_dispatch
from torch.testing import assert_close

import crossent as ce


def check_rank(rank, rank_count, device):
    with mock_cuda_dispatch() if device == "cpu" else nullcontext():
        _compare_with_unsharded(slice(0, 300) if rank == 0 else slice(300, 337), device)


def _compare_with_unsharded(shard, device):
    torch.manual_seed(0)
    hidden, weight, bias = (
        torch.randn(shape).bfloat16().to(device) for shape in [(6, 16), (337, 16), 337]
    )
    # Rows that are wrong by hundreds, with the label and the maximum on either rank.
    hidden[0], hidden[1] = 30 * weight[5], 30 * weight[330]
    labels = torch.tensor([336, 0, -100, 299, 300, 7], device=device)
    class_weight = torch.rand(337).to(device)
    inputs = [x.requires_grad_() for x in (hidden, weight, bias)]
    for options in [
        {},
        {"label_smoothing": 0.1, "class_weight": class_weight, "reduction": "none"},
    ]:
        expected = ce.linear_cross_entropy(hidden, weight, labels, bias=bias, **options)
        actual = ce.linear_cross_entropy(
            hidden,
            weight[shard],
            labels,
            bias=bias[shard],
            process_group=torch.distributed.group.WORLD,
            **options,
        )
        assert_close(actual, expected)
        gradients = [torch.autograd.grad(loss.sum(), inputs) for loss in (actual, expected)]
        assert_close(*[(h, w[shard], b[shard]) for h, w, b in gradients])
