"""Per-rank checks that training on shards of a batch matches single-process training."""

import os

import torch
import torch.distributed as distributed
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers_patch.tiny_models import assert_same_tensors, build_model, make_batch, run_step

from crossent.transformers import patch


def wrap_in_ddp(model):
    return DistributedDataParallel(patch(model))


def wrap_in_ddp_with_find_unused(model):
    return patch(DistributedDataParallel(model, find_unused_parameters=True))


def shard_model(model, *groups):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for modules in (*model.model.layers, *groups, model):
        fully_shard(modules, mesh=mesh)
    return model


def shard_head_with_root(model):
    return shard_model(patch(model))


def shard_head_alone(model):
    return patch(shard_model(model, model.lm_head))


def shard_head_with_norm(model):
    return shard_model(patch(model), [model.model.norm, model.lm_head])


def shard_head_with_embedding(model):
    return shard_model(patch(model), [model.model.norm, model.model.embed_tokens, model.lm_head])


LAYOUTS = [
    (wrap_in_ddp, "gemma2"),
    (wrap_in_ddp_with_find_unused, "phi"),
    (shard_head_with_root, "gemma2"),
    (shard_head_alone, "phi"),
    (shard_head_with_norm, "llama"),
    (shard_head_with_embedding, "gemma2"),
]


def gather_gradients(model):
    return {
        name.removeprefix("module."): x.grad.full_tensor() if hasattr(x, "full_tensor") else x.grad
        for name, x in model.named_parameters()
    }


def check_rank(rank, world_size, output_directory):
    check_layouts(rank, world_size)
    check_trainer(rank, world_size, output_directory)


def check_trainer(rank, world_size, output_directory):
    """Check `Trainer`, which sums the token counts of all ranks itself."""
    environment = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
    }
    os.environ.update(
        {name: str(value) for name, value in environment.items()}, OMP_NUM_THREADS="1"
    )
    original, model, full_batch = build_model(), patch(build_model()), make_batch(2 * world_size)
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=1,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{name: x[row] for name, x in full_batch.items()} for row in range(2 * world_size)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    updates = {name: x - model.get_parameter(name) for name, x in original.named_parameters()}
    assert_same_tensors(updates, run_step(original, **full_batch)[1], 1e-4)


def check_layouts(rank, world_size):
    for layout, family in LAYOUTS:
        original, model = build_model(family), layout(build_model(family))
        optimizers = [torch.optim.SGD(x.parameters(), 0.05) for x in (original, model)]
        for index in range(3):
            full_batch = make_batch(2 * world_size, seed=index)
            if index == 1:
                full_batch["labels"][-2:] = -100  # All labels of the last rank are ignored.
            expected = original(**full_batch).loss
            expected.backward()

            local_batch = {name: x[2 * rank : 2 * rank + 2] for name, x in full_batch.items()}
            token_count = (local_batch["labels"][:, 1:] != -100).sum()
            distributed.all_reduce(token_count)
            output = model(**local_batch, num_items_in_batch=token_count / world_size)
            output.loss.backward()

            assert output.logits is None
            assert 0 <= output.token_accuracy <= 1
            mean = output.loss.detach() / world_size
            distributed.all_reduce(mean)
            torch.testing.assert_close(mean, expected, rtol=1e-5, atol=0)
            assert_same_tensors(gather_gradients(model), gather_gradients(original), 1e-4)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
