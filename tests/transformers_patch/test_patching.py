"""The patch changes nothing except training calls with labels."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch._dynamo.testing import CompileCounter
from transformers_patch.tiny_models import (
    assert_same_step,
    assert_same_tensors,
    build_model,
    make_batch,
    make_model_pair,
)

from crossent.transformers import patch, unpatch


def test_non_training_calls_are_unchanged():
    original, patched = make_model_pair(build_model("gemma2"))
    tokens = make_batch()["input_ids"]
    assert torch.equal(patched(tokens).logits, original(tokens).logits)
    assert torch.equal(
        patched(**make_batch(), skip_logits=False).logits, original(**make_batch()).logits
    )
    expected, actual = (model.eval()(**make_batch()) for model in (original, patched))
    assert type(actual) is type(expected)
    assert torch.equal(actual.logits, expected.logits)
    assert torch.equal(actual.loss, expected.loss)
    assert torch.equal(*(model.generate(tokens, max_new_tokens=5) for model in (original, patched)))


def test_skip_logits_in_evaluation():
    original, patched = make_model_pair(build_model().eval())
    with torch.inference_mode():
        output = patched(**make_batch(), skip_logits=True)
        torch.testing.assert_close(output.loss, original(**make_batch()).loss)
    assert output.logits is None
    with pytest.raises(ValueError, match="requires labels"):
        patched(make_batch()["input_ids"], skip_logits=True)


def test_positional_labels_and_tuples():
    model, inputs = patch(build_model()), make_batch()
    expected = model(**inputs)
    names = list(inspect.signature(model.forward).parameters)
    loss, logits, *_, accuracy = model(
        *map(inputs.get, names[: names.index("labels") + 1]), return_dict=False
    )
    assert (loss, logits, accuracy) == (expected.loss, None, expected.token_accuracy)


def test_signature_only_gains_skip_logits():
    original, patched = (
        list(inspect.signature(x.forward).parameters) for x in make_model_pair(build_model())
    )
    assert patched == [*original[:-1], "skip_logits", original[-1]]


def test_one_instance_is_patched_once_and_unpatched():
    model = build_model()
    attributes = [set(vars(module)) for module in model.modules()]
    assert patch(patch(model))(**make_batch()).logits is None
    assert build_model()(**make_batch()).logits is not None
    assert unpatch(model)(**make_batch()).logits is not None
    assert [set(vars(module)) for module in unpatch(model).modules()] == attributes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("big_bird", {"is_decoder": True}),  # Drops its sparse attention for a short input.
        ("rwkv", {"rescale_every": 1}),  # Rescales its weights in place for evaluation.
    ],
)
def test_patching_preserves_modules_weights_and_rng_state(family, options):
    model = build_model(family, **options)
    layout, state, rng_state = repr(model), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    patch(model)
    assert repr(model) == layout
    assert all(module.training for module in model.modules())
    assert_same_tensors(model.state_dict(), state, tolerance=0)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_has_an_independent_patch(clone):
    original, patched = make_model_pair(build_model())
    model_copy = clone(patched)
    torch.nn.init.zeros_(patched.lm_head.weight)
    assert_same_step(original, model_copy)
    unpatch(model_copy)
    with torch.no_grad():
        output = patched(**make_batch(), use_cache=False)
    assert dict(clone(output)) == {"loss": output.loss, "token_accuracy": output.token_accuracy}


def test_saving_and_loading(tmp_path):
    original, patched = make_model_pair(build_model("gemma2"))
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert type(loaded) is type(original)
    assert_same_step(loaded, patched)


def test_accelerate_device_hooks_are_preserved():
    original, model = build_model(), build_model()
    for module in (model, model.lm_head):
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=True))
    forwards = model.forward, model.lm_head.forward
    assert_same_step(original, patch(model))
    assert (unpatch(model).forward, model.lm_head.forward) == forwards


def test_another_thread_gets_logits_during_a_step():
    model, actual = patch(build_model()), []

    def call_head_in_thread(*_):
        with ThreadPoolExecutor(1) as thread:
            actual.append(thread.submit(model.lm_head, torch.ones(32)).result())

    model.model.register_forward_hook(call_head_in_thread)
    assert model(**make_batch()).logits is None
    torch.testing.assert_close(actual[0], model.lm_head.weight.sum(1))


def test_compiled_model_matches_and_does_not_recompile():
    original, patched = make_model_pair(build_model("gemma2", num_hidden_layers=1, use_cache=False))
    counter = CompileCounter()
    patched.compile(backend=counter)
    assert_same_step(original, patched)
    frame_count, op_count = counter.frame_count, counter.op_count
    for seed in (1, 2):
        assert_same_step(original, patched, **make_batch(seed=seed))
    assert counter.frame_count == frame_count
    assert op_count > 50
