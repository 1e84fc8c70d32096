"""The patched model's loss and gradients match the original model's."""

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers_patch.tiny_models import (
    CLASS_COUNT,
    FAMILIES,
    assert_same_step,
    build_model,
    compute_loss_curve,
    make_batch,
    make_model_pair,
    run_step,
)

from crossent.transformers import patch


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_all_gradients(family, tied):
    original, patched = make_model_pair(build_model(family, tie_word_embeddings=tied))
    assert (patched.lm_head.weight is patched.get_input_embeddings().weight) == tied
    assert_same_step(original, patched)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_curves_match_for_twenty_steps(family):
    batches = [make_batch(seed=index % 2) for index in range(20)]
    expected, actual = (
        compute_loss_curve(model, batches, 2e-3) for model in make_model_pair(build_model(family))
    )
    assert expected[-2] < 0.95 * expected[0]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 57},
        {"num_items_in_batch": torch.tensor(57)},
        {"shift_labels": make_batch(seed=5)["labels"]},
        {"shift_labels": make_batch(seed=5)["labels"][:, -4:].contiguous(), "logits_to_keep": 4},
        {"labels": make_batch()["input_ids"] % 4, "ignore_index": 2},
        {"attention_mask": (make_batch()["labels"] != -100).long()},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_arguments_of_the_loss(family, options):
    assert_same_step(*make_model_pair(build_model(family)), **make_batch() | options)


def test_auxiliary_loss_is_kept():
    expected, actual = assert_same_step(*make_model_pair(build_model("mixtral")))
    assert actual.aux_loss == expected.aux_loss > 0
    assert isinstance(actual, type(expected))


def test_token_accuracy():
    original, patched = make_model_pair(build_model())
    inputs = make_batch()
    targets = original(inputs["input_ids"]).logits.argmax(-1)
    targets[0] = -100
    targets[1, :6] = (targets[1, :6] + 1) % CLASS_COUNT
    assert patched(**inputs, shift_labels=targets).token_accuracy == 18 / 24


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0), 7])
def test_fully_masked_batch_has_zero_loss_and_gradients(count):
    model, inputs = patch(build_model()), make_batch()
    inputs["labels"][:] = -100
    output, gradients = run_step(model, **inputs, num_items_in_batch=count)
    assert output.loss == output.token_accuracy == 0
    assert len(gradients) == len(list(model.parameters()))
    assert not any(x.any() for x in gradients.values())


@pytest.mark.parametrize("count", [0, torch.tensor(0)])
def test_a_count_of_zero_with_tokens_is_an_error(count):
    with pytest.raises(ValueError, match="divisor"):
        patch(build_model())(**make_batch(), num_items_in_batch=count)


def test_label_out_of_range_is_an_error():
    inputs = make_batch()
    inputs["labels"][0, 3] = CLASS_COUNT
    with pytest.raises(ValueError, match=str(CLASS_COUNT)):
        patch(build_model())(**inputs)


def test_no_operation_builds_the_logits():
    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                sizes.add(result.numel())
            return result

    for model, has_logits in zip(
        make_model_pair(build_model("gemma2")), [True, False], strict=True
    ):
        sizes = set()
        with RecordSizes():
            run_step(model, **make_batch())
        assert (3 * 12 * CLASS_COUNT in sizes) == has_logits


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    original, patched = make_model_pair(build_model())
    patched.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(original, patched)


def test_half_precision_and_autocast():
    assert_same_step(*make_model_pair(build_model("cohere").bfloat16()), tolerance=0.04)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_step(*make_model_pair(build_model("cohere")), tolerance=0.04)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2},
        {"target_modules": ["lm_head"], "lora_bias": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["body", "head", "head with bias", "saved head"],
)
def test_lora_model_matches_the_original_before_and_after_merging(options, patch_first):
    def add_adapter(model):
        torch.manual_seed(2)
        settings = {"r": 4, "lora_alpha": 12, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(**settings, **options))

    patched = (
        add_adapter(patch(build_model("phi")))
        if patch_first
        else patch(add_adapter(build_model("phi")))
    )
    original = add_adapter(build_model("phi"))
    assert_same_step(original, patched)
    assert patched(**make_batch(), skip_logits=False).logits is not None
    assert_same_step(*(model.merge_and_unload().requires_grad_() for model in (original, patched)))


def test_model_changes_after_patching_take_effect():
    models = make_model_pair(build_model("gemma2", tie_word_embeddings=False))
    for model in models:
        torch.manual_seed(2)
        model.resize_token_embeddings(CLASS_COUNT + 9, mean_resizing=False)
        model.config.final_logit_softcapping = 0.7
        model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] + 0.5)
        model.lm_head.register_forward_hook(
            lambda _, __, logits: 2 * logits[..., : CLASS_COUNT + 9]
        )
        torch.nn.utils.parametrize.register_parametrization(
            model.lm_head, "weight", torch.nn.Tanh()
        )
    assert_same_step(*models)


@pytest.mark.parametrize("shape", [(), (CLASS_COUNT,)])
@pytest.mark.parametrize("operation", [torch.mul, torch.div])
def test_learned_scale(operation, shape):
    model = build_model("phi")
    model.lm_head.scale = torch.nn.Parameter(torch.rand(shape) + 0.5)
    model.lm_head.register_forward_hook(lambda head, _, logits: operation(logits, head.scale))
    assert_same_step(*make_model_pair(model))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "select_tokens",
    [
        lambda logits, labels: (logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
        lambda logits, labels: (
            logits[..., 3:, :].reshape(-1, CLASS_COUNT),
            labels[:, 3:].flatten(),
        ),
        lambda logits, labels: (logits[labels > 20], labels[labels > 20]),
        lambda logits, labels: (logits[0, :, :50], labels[0] % 50),
    ],
    ids=["shift", "ellipsis", "mask", "classes"],
)
def test_custom_loss_function(select_tokens, reduction):
    def loss_function(logits, labels, **_):
        logits, labels = select_tokens(logits, labels)
        weight = torch.linspace(0.5, 2, logits.size(-1))
        loss = torch.nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=0.1)
        return loss(logits, labels).square().sum()

    model = build_model("phi")
    model.loss_function = loss_function
    assert_same_step(*make_model_pair(model))


def test_distilgpt2():
    name = "distilbert/distilgpt2"
    original, patched = make_model_pair(
        transformers.AutoModelForCausalLM.from_pretrained(name).train()
    )
    text = "A confidently wrong neuron hardly learns under the quadratic cost, but it does here."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    inputs = {"input_ids": tokens, "labels": tokens}
    # Against float64, the original model's gradients are off by 2e-4.
    assert_same_step(original, patched, tolerance=1e-3, **inputs)
    expected, actual = (
        compute_loss_curve(model, [inputs] * 20, 1e-5) for model in (original, patched)
    )
    assert expected[-1] < 0.5 * expected[0]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
