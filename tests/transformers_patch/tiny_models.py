"""Tiny random language models, and assertions that a patched model matches the original."""

import copy

import torch
import transformers

from crossent.transformers import patch

CLASS_COUNT = 101
SIZES = {
    "vocab_size": CLASS_COUNT,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large logits expose a wrong softcap or scale.
    "initializer_range": 0.3,
}
FAMILIES = {
    "llama": {},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 1.5},
    "cohere": {"logit_scale": 0.4},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "phi": {},  # Its head has a bias.
}


def build_model(family="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def make_model_pair(model):
    """Return an unpatched copy of `model`, and `model` patched."""
    return copy.deepcopy(model), patch(model)


def make_batch(row_count=3, seed=0):
    """Return a batch in which each row has more ignored labels than the previous one."""
    tokens = torch.randint(
        3, CLASS_COUNT, (row_count, 12), generator=torch.Generator().manual_seed(seed)
    )
    masked = torch.arange(12) < 2 * torch.arange(row_count)[:, None]
    return {"input_ids": tokens, "labels": tokens.masked_fill(masked, -100)}


def run_step(model, **inputs):
    torch.manual_seed(1)  # For dropout.
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return output, {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same_tensors(actual, expected, tolerance=2e-5):
    """Compare each tensor relative to its maximum, or to 1 % of the overall maximum if larger."""
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(x.abs().max() for x in expected.values())
    for name, x in expected.items():
        assert actual[name].dtype == x.dtype
        assert (actual[name] - x).abs().max() <= tolerance * max(x.abs().max(), floor), name


def assert_same_step(original, patched, tolerance=2e-5, **inputs):
    inputs = inputs or make_batch()
    (expected, expected_gradients), (actual, gradients) = (
        run_step(model, **inputs) for model in (original, patched)
    )
    assert actual.logits is None
    assert expected.logits is not None
    torch.testing.assert_close(actual.loss, expected.loss, rtol=tolerance / 10, atol=0)
    assert_same_tensors(gradients, expected_gradients, tolerance)
    return expected, actual


def compute_loss_curve(model, batches, learning_rate):
    optimizer, losses = torch.optim.AdamW(model.parameters(), learning_rate, fused=True), []
    for inputs in batches:
        losses.append(run_step(model, **inputs)[0].loss.item())
        optimizer.step()
    return torch.tensor(losses)
