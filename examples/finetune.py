"""Fine-tune a causal language model on a text file without its logits, and report perplexity."""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from crossent.transformers import patch


def parse_positive_int(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("text", type=Path, help="a UTF-8 file, whose end is held out")
    add_argument(
        "--model", default="distilbert/distilgpt2", help="a name on the hub, or a directory"
    )
    add_argument("--steps", type=parse_positive_int, default=40, help="training steps")
    add_argument("--batch", type=parse_positive_int, default=2, help="sequences per step")
    add_argument("--length", type=parse_positive_int, default=128, help="tokens per sequence")
    add_argument(
        "--held-out",
        type=parse_positive_int,
        default=32,
        help="held-out sequences, at most a fifth of all",
    )
    add_argument("--rate", type=float, default=1e-4, help="AdamW's learning rate")
    add_argument("--save", type=Path, help="the output directory for the tuned model")
    return parser


@torch.no_grad()
def compute_perplexity(model, sequences, batch_size):
    model.eval()
    total = sum(
        len(tokens) * model(tokens, labels=tokens, skip_logits=True).loss.item()
        for tokens in sequences.split(batch_size)
    )
    return math.exp(total / len(sequences))


def train_model(model, sequences, options):
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), options.rate, fused=True)
    for step in range(1, options.steps + 1):
        tokens = sequences[torch.randint(len(sequences), (options.batch,))]
        output = model(tokens, labels=tokens)
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            loss, accuracy = output.loss.item(), output.token_accuracy.item()
            print(f"step {step}: loss {loss:.3f}, token accuracy {accuracy:.1%}")


def main(arguments=None):
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(device)
    if options.length < 2 or len(tokens) < 5 * options.length:
        parser.error(f"{len(tokens)} tokens must fill 5 sequences of --length, which is at least 2")
    sequences = tokens.unfold(0, options.length, options.length)
    train_count = len(sequences) - min(options.held_out, len(sequences) // 5)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    if options.length > (max_length := getattr(model.config, "max_position_embeddings", math.inf)):
        parser.error(f"--length must be at most {max_length} for this model")
    patch(model)
    before = compute_perplexity(model, sequences[train_count:], options.batch)
    train_model(model, sequences[:train_count], options)
    after = compute_perplexity(model, sequences[train_count:], options.batch)
    print(f"held-out perplexity: {before:.1f} before, {after:.1f} after")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
    return before, after


if __name__ == "__main__":
    main()
