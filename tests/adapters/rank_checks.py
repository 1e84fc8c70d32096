"""The per-rank assertions of test_torch_distributed.py. Spawned processes import it by name."""

import weakref

import pytest
import torch
import torch.distributed as distributed
from torch.testing import assert_close

import crossent as ce
from crossent._backends import linear as chunk_loop


def compute_loss_and_gradients(loss, inputs):
    grad_output = torch.linspace(1, 2, loss.numel(), dtype=loss.dtype).reshape(loss.shape)
    return [loss, *torch.autograd.grad(loss, inputs, grad_output)]


def check_rank(rank, world_size):
    torch.manual_seed(0)
    chunk_loop.MAX_CHUNK_ROWS = 5
    boundaries = {2: [0, 70, 73], 3: [0, 1, 60, 73]}[world_size]
    local_classes = slice(boundaries[rank], boundaries[rank + 1])
    group_option = {"process_group": distributed.group.WORLD}
    hidden, weight, bias = (
        torch.randn(s).double().requires_grad_() for s in [(3, 4, 5), (73, 5), 73]
    )
    labels = torch.tensor([[0, 72, -100, 1], [69, 70, 59, 60], [5, 5, -100, 71]])
    all_options = {
        "softcap": 5.0,
        "temperature": 0.7,
        "label_smoothing": 0.1,
        "z_loss": 0.01,
        "class_weight": torch.rand(73).double(),
        "sample_weight": torch.rand(3, 1).double(),
    }
    reduced_sizes, all_reduce = [], distributed.all_reduce

    def record_all_reduce(tensor, *arguments, **options):
        reduced_sizes.append(tensor.numel())
        all_reduce(tensor, *arguments, **options)

    distributed.all_reduce = record_all_reduce
    for options in [{"divisor": 7}, {"reduction": "none"}, all_options]:
        logits = hidden @ weight.T + bias
        loss, grad_logits, *expected_gradients = compute_loss_and_gradients(
            ce.softmax_cross_entropy(logits, labels, **options), [logits, hidden, weight, bias]
        )
        shard = logits.detach()[..., local_classes].requires_grad_()
        sharded_loss = ce.softmax_cross_entropy(shard, labels, **options, **group_option)
        reduced_sizes.clear()
        assert_close(
            compute_loss_and_gradients(sharded_loss, shard),
            [loss, grad_logits[..., local_classes]],
            rtol=1e-11,
            atol=1e-15,
        )
        assert not reduced_sizes

        sharded_loss = ce.linear_cross_entropy(
            hidden,
            weight[local_classes],
            labels,
            bias=bias[local_classes],
            **options,
            **group_option,
        )
        assert sum(reduced_sizes) <= 2 * world_size + 7 * labels.numel()
        grad_hidden, grad_weight, grad_bias = compute_loss_and_gradients(
            sharded_loss, [hidden, weight, bias]
        )[1:]
        assert_close(
            [sharded_loss, grad_hidden, grad_weight[local_classes], grad_bias[local_classes]],
            [
                loss,
                expected_gradients[0],
                expected_gradients[1][local_classes],
                expected_gradients[2][local_classes],
            ],
        )

    # The maximum and the only other finite logit are on different ranks. Any third has only -inf.
    z = torch.full((1, 73), -torch.inf)
    z[0, 71], z[0, 0] = 20, 0
    shard = z[:, local_classes].requires_grad_()
    loss, gradient = compute_loss_and_gradients(
        ce.softmax_cross_entropy(shard, [71], **group_option), shard
    )
    expected = torch.zeros(1, 73)
    expected[0, 71], expected[0, 0] = -2.0611536e-9, 2.0611536e-9
    assert_close([loss, gradient], [expected[0, 0], expected[:, local_classes]], rtol=1e-5, atol=0)

    # The compiler keeps a reference to its group, so it gets one that is idle long before exit.
    compiled_group = torch.distributed.new_group()
    compiled = torch.compile(
        lambda z: ce.softmax_cross_entropy(z, [71], process_group=compiled_group),
        backend="aot_eager",
    )
    assert_close(
        compute_loss_and_gradients(compiled(shard), shard), [loss, gradient], rtol=0, atol=0
    )

    def compute_linear_loss(hidden, weight):
        return ce.linear_cross_entropy(hidden, weight, labels, process_group=compiled_group)

    inputs = [hidden, weight.detach()[local_classes].requires_grad_()]
    compiled = torch.compile(compute_linear_loss, backend="aot_eager")
    assert_close(
        compute_loss_and_gradients(compiled(*inputs), inputs),
        compute_loss_and_gradients(compute_linear_loss(*inputs), inputs),
        rtol=0,
        atol=0,
    )

    temporary_group = torch.distributed.new_group()
    ce.softmax_cross_entropy(shard, [71], process_group=temporary_group)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group(temporary_group)
    reference = weakref.ref(temporary_group)
    del temporary_group
    assert reference() is None

    with pytest.raises(ValueError, match=r"target\[0\] is 73, but class indices run from 0 to 72"):
        ce.softmax_cross_entropy(shard, [73], **group_option)
    with pytest.raises(ValueError, match=r"class_weight\[72\] is -1"):
        ce.linear_cross_entropy(
            hidden,
            weight[local_classes],
            labels,
            class_weight=71.0 - torch.arange(73),
            **group_option,
        )
    with pytest.raises(ValueError, match="axis" if rank == 1 else "Rank 1 of process_group"):
        ce.softmax_cross_entropy(shard[:, :0] if rank == 1 else shard, [0], **group_option)
    with pytest.raises(ValueError, match="axis" if rank == 0 else "Rank 0 of process_group"):
        ce.linear_cross_entropy(
            hidden, weight[local_classes] if rank else weight[:0], labels, **group_option
        )
    with pytest.raises(ValueError, match="the same rows, got row counts"):
        ce.softmax_cross_entropy(shard.expand(rank + 1, -1), [0] * (rank + 1), **group_option)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(
            ce.softmax_cross_entropy(shard, [0], **group_option), shard, create_graph=True
        )
