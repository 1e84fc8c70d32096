import copy
import importlib
import inspect
from pathlib import Path

import pytest
import transformers
from accelerate.state import AcceleratorState
from transformers_patch.tiny_models import (
    assert_same_step,
    build_model,
    make_batch,
    make_model_pair,
)

from crossent.transformers import patch, unpatch


@pytest.fixture(autouse=True)
def reset_accelerator_state():
    """Reset Accelerate's global mixed-precision state."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run_trainer(model, output_directory, **options):
    rows = [
        {"input_ids": tokens, "labels": labels, "unused": "dropped by the signature"}
        for seed in range(4)
        for tokens, labels in zip(*make_batch(4, seed).values(), strict=True)
    ]
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda result: {"largest": float(result.predictions.max())},
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_training_with_accumulation_and_evaluation(smoothing, tmp_path):
    def collect_metrics(model):
        skipped = []
        model.register_forward_hook(lambda _, __, output: skipped.append(output.logits is None))
        trainer = run_trainer(model, tmp_path, label_smoothing_factor=smoothing)
        logs, metrics = trainer.state.log_history[:4], trainer.evaluate()
        values = [log[name] for log in logs for name in ("loss", "grad_norm")]
        return [*values, metrics["eval_loss"], metrics["eval_largest"]], sum(skipped)

    (expected, _), (actual, skipped) = map(collect_metrics, make_model_pair(build_model("granite")))
    assert actual == pytest.approx(expected, rel=1e-4)
    # With smoothing, Trainer computes the loss from the logits and passes no labels.
    assert skipped == (0 if smoothing else 8)


def test_mixed_precision_wraps_the_patch(tmp_path):
    original, patched = make_model_pair(build_model())
    expected, actual = (
        run_trainer(x, tmp_path, bf16=True).state.log_history for x in (original, patched)
    )
    assert actual[3]["loss"] == pytest.approx(expected[3]["loss"], rel=5e-3)
    assert "labels" in inspect.signature(patched.forward).parameters
    assert 0 <= patched(**make_batch()).token_accuracy <= 1
    model_copy = copy.deepcopy(patched)
    assert unpatch(patched)(**make_batch()).logits is not None
    model_copy.load_state_dict(original.state_dict())
    assert_same_step(original, model_copy, tolerance=0.04)
    assert patch(patched)(**make_batch()).logits is None


def test_example_lowers_the_perplexity(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = vars(importlib.import_module("finetune"))
    text = tmp_path / "text.txt"
    text.write_text("Entropy counts surprise, and a neuron that is wrong learns fast.\n" * 12)
    before, after = example["main"]([str(text), "--steps=3", "--length=16", "--batch=1"])
    assert 1 < after < 0.5 * before
    text.write_text("Too short.")
    with pytest.raises(SystemExit):
        example["main"]([str(text)])
