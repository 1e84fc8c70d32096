"""A loss that requires the logits raises an error with the reason, before or after patching."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers_patch.tiny_models import CLASS_COUNT, build_model, make_batch, run_step

from crossent.transformers import UnsupportedModelError, patch


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *inputs):
        return function(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return None, -gradient


class Packed(torch.Tensor):
    """A tensor subclass, as quantisation libraries use for weights."""


def append_to_head(function):
    return lambda model: model.lm_head.register_forward_hook(lambda _, __, z: function(z))


def replace_head(function):
    def modify_model(model):
        weight = model.lm_head.weight
        model.lm_head.forward = lambda hidden: function(hidden, weight)

    return modify_model


def replace_loss(function):
    def modify_model(model):
        model.loss_function = lambda logits, labels, **_: function(logits, labels)

    return modify_model


def compute_loss_with_z_loss(logits, labels):
    return F.cross_entropy(logits[0], labels[0]) + logits.logsumexp(-1).square().mean()


def register_zeroing_hook(logits):
    logits.register_hook(lambda gradient: torch.zeros(gradient.shape))


def add_dora(model):
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"], use_dora=True), model)


CHANGES = {
    "applies clamp": append_to_head(lambda z: z.clamp(-1, 1)),
    "applies mul_": append_to_head(lambda z: z.mul_(2)),
    "adds a value other than": append_to_head(lambda z: z + torch.arange(CLASS_COUNT)),
    "after a softcap": append_to_head(lambda z: z.tanh() + z),
    "neither a positive scalar": append_to_head(lambda z: z * -1),
    "combines them": append_to_head(lambda z: torch.ones(CLASS_COUNT) * z),
    "softcap twice": append_to_head(lambda z: z.tanh().tanh()),
    "converts them to torch.int64": append_to_head(lambda z: z.to(torch.int64).float()),
    "reshapes their 101 classes": append_to_head(lambda z: z.flatten().view(z.shape)),
    "non-slice index": append_to_head(lambda z: z[..., torch.arange(CLASS_COUNT).flip(0)]),
    "no F.linear output": replace_head(lambda hidden, weight: hidden @ weight.T),
    "multiplies a Packed": replace_head(lambda h, weight: F.linear(h, weight.as_subclass(Packed))),
    "applies logsumexp": replace_loss(compute_loss_with_z_loss),
    "class indices": replace_loss(
        lambda z, _: F.cross_entropy(z[0], torch.ones(z.shape[1:]) / CLASS_COUNT)
    ),
    "applies T": add_dora,
}


@pytest.mark.parametrize("reason", CHANGES)
def test_patch_rejects_unsupported_model(reason):
    model = build_model()
    CHANGES[reason](model)
    with pytest.raises(UnsupportedModelError, match=reason):
        patch(model)
    assert model(**make_batch()).logits.shape == (3, 12, CLASS_COUNT)


ONLY_IN_TRAINING = {
    "mul with a different grad mode": append_to_head(
        lambda z: ReverseGradient.apply(lambda x: x * 1, z)
    ),
    "applies view_as": append_to_head(lambda z: ReverseGradient.apply(lambda x: x, z)),
    "head with a different grad mode": replace_head(
        lambda *inputs: ReverseGradient.apply(F.linear, *inputs)
    ),
    "hook changes their gradient": append_to_head(register_zeroing_hook),
    "view": lambda model: model.lm_head.register_full_backward_hook(lambda *_: None),
}


@pytest.mark.parametrize("reason", CHANGES | ONLY_IN_TRAINING)
def test_forward_rejects_model_changed_after_patching(reason):
    model = patch(build_model())
    (CHANGES | ONLY_IN_TRAINING)[reason](model)
    with pytest.raises(UnsupportedModelError, match=reason):
        run_step(model, **make_batch())
    assert model(**make_batch(), skip_logits=False).logits.shape == (3, 12, CLASS_COUNT)


@pytest.mark.parametrize(
    ("reason", "location", "is_head_error"),
    [
        ("applies T", "in peft.tuners.lora.dora.Dora", True),
        ("multiplies a Packed", "its head", True),
        ("no F.linear output", "its head", True),
        ("applies logsumexp", "test_errors.compute_loss_with_z_loss.", False),
    ],
)
def test_error_names_the_location_and_remedy(reason, location, is_head_error):
    model = build_model()
    CHANGES[reason](model)
    with pytest.raises(UnsupportedModelError) as error_info:
        patch(model)
    assert location in str(error_info.value)
    assert ("target_modules" in str(error_info.value)) == is_head_error


def test_verification_detects_type_dependent_behaviour():
    model = build_model()
    append_to_head(lambda z: z * 2 if type(z) is torch.Tensor else z)(model)
    with pytest.raises(UnsupportedModelError, match="on test tokens"):
        patch(model)


def test_models_without_a_linear_head():
    model = build_model()
    with pytest.raises(UnsupportedModelError, match="no head"):
        patch(transformers.LlamaForSequenceClassification(model.config))
    model.lm_head = torch.nn.Identity()
    with pytest.raises(UnsupportedModelError, match="Identity"):
        patch(model)
    with pytest.raises(TypeError, match="got Linear"):
        patch(torch.nn.Linear(2, 2))
