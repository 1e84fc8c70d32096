"""Training steps of a randomly initialised Llama with 1.2B parameters, original and patched."""

import time

import torch
from harness import print_header, print_row
from transformers import AutoModelForCausalLM, LlamaConfig

from crossent.transformers import patch

STEP_COUNT, WARM_UP_STEP_COUNT = 50, 5
BATCH_SHAPE = 4, 2048
# The sizes of Llama 3.2 1B.
CONFIG = LlamaConfig(
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    use_cache=False,
)


def train_model(is_patched):
    """Return each step's loss, the tokens per second and the peak memory in MB."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).train()
    if is_patched:
        patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    # Tokens follow Zipf's law, so that the loss falls.
    torch.manual_seed(1)
    frequencies = 1 / torch.arange(1, CONFIG.vocab_size + 1, device="cuda")
    token_count = STEP_COUNT * BATCH_SHAPE[0] * BATCH_SHAPE[1]
    batches = torch.multinomial(frequencies, token_count, replacement=True).view(-1, *BATCH_SHAPE)
    losses = []
    torch.cuda.reset_peak_memory_stats()
    for index, tokens in enumerate(batches):
        if index == WARM_UP_STEP_COUNT:
            torch.cuda.synchronize()
            start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    torch.cuda.synchronize()
    speed = batches[WARM_UP_STEP_COUNT:].numel() / (time.perf_counter() - start)
    return torch.stack(losses).cpu(), speed, torch.cuda.max_memory_allocated() / 1e6


def main():
    results = {"original": train_model(is_patched=False), "patched": train_model(is_patched=True)}
    steps = 1, 10, 25, STEP_COUNT
    columns = "Model", "Tokens a second", "Peak MB", *(f"Loss {step}" for step in steps)
    print_header(f"{STEP_COUNT} AdamW steps on {BATCH_SHAPE} tokens in bfloat16", *columns)
    for name, (losses, speed, megabytes) in results.items():
        print_row(
            name, f"{speed:,.0f}", f"{megabytes:,.0f}", *(f"{losses[i - 1]:.4f}" for i in steps)
        )
    differences = (results["patched"][0] / results["original"][0] - 1).abs()
    median, maximum = differences.median(), differences.max()
    print(f"\nRelative difference of the losses: median {median:.1e}, maximum {maximum:.1e}")


if __name__ == "__main__":
    main()
