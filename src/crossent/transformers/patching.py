"""Apply the patch to one model instance, and remove it.

Users' pickles name `_PatchedForward` in this module, its fields and `_STATE_ATTRIBUTE`'s value.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from crossent.transformers._errors import raise_unsupported_model
from crossent.transformers._forward import run_without_logits
from crossent.transformers._head import get_class_count, get_head, restore_forward
from crossent.transformers._verification import verify_patched_loss

_STATE_ATTRIBUTE = "_crossent_patch"


def patch[Model: nn.Module](model: Model) -> Model:
    """Make `model` compute its training loss without materializing the logits.

    A call in training mode with `labels` then evaluates `linear_cross_entropy(hidden, head.weight,
    labels)` and returns `logits=None` and a scalar `token_accuracy`. Other calls are unchanged. The
    added keyword `skip_logits` overrides that choice.

    Args:
        model: A language model of `transformers`, optionally wrapped by PEFT, DDP or
            `torch.compile`.

    Returns:
        `model`, modified in place.

    Raises:
        UnsupportedModelError: If the loss requires the logits. The model is not modified.
        TypeError: If `model` contains no `PreTrainedModel`.

    Examples:
        >>> import torch
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=0)
        >>> model = patch(LlamaForCausalLM(config))
        >>> tokens = torch.tensor([[1, 2, 3]])
        >>> output = model(tokens, labels=tokens)
        >>> output.logits is None, output.loss.requires_grad
        (True, True)
    """
    language_model = _find_language_model(model)
    class_count = get_class_count(get_head(language_model))
    parameters = list(inspect.signature(language_model.forward).parameters)
    if "labels" not in parameters:
        raise_unsupported_model("its forward takes no labels")
    verify_patched_loss(language_model, class_count)
    if _STATE_ATTRIBUTE not in vars(language_model):
        state = _PatchedForward(language_model, vars(language_model).get("forward"), parameters)
        vars(language_model).update({_STATE_ATTRIBUTE: state, "forward": state})
    getattr(language_model, _STATE_ATTRIBUTE).is_active = True
    return model


def unpatch[Model: nn.Module](model: Model) -> Model:
    """Remove the patch from `model`. An unpatched model is not modified.

    Args:
        model: A model that `patch` accepts.

    Returns:
        `model`, modified in place.

    Raises:
        TypeError: If `model` contains no `PreTrainedModel`.

    Examples:
        >>> import torch
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=0)
        >>> model = unpatch(patch(LlamaForCausalLM(config)))
        >>> tokens = torch.tensor([[1, 2, 3]])
        >>> model(tokens, labels=tokens).logits.shape
        torch.Size([1, 3, 16])
    """
    language_model = _find_language_model(model)
    state: _PatchedForward | None = vars(language_model).get(_STATE_ATTRIBUTE)
    if state is None:
        return model
    own_forward = state.own_forward
    if language_model.forward is state:
        restore_forward(language_model, own_forward)
        delattr(language_model, _STATE_ATTRIBUTE)
    else:
        # Another library has wrapped the patch since, as Accelerate does for mixed precision.
        state.is_active = False
    return model


def _find_language_model(model: nn.Module) -> PreTrainedModel:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    language_model = next(
        (module for module in modules if isinstance(module, PreTrainedModel)), None
    )
    if language_model is None:
        raise TypeError(f"model must be or contain a PreTrainedModel, got {type(model).__name__}.")
    return language_model


@dataclass(eq=False, repr=False)
class _PatchedForward:
    """Emulates a bound method. A real one is pickled by name, and would load unpatched."""

    __self__: PreTrainedModel
    own_forward: Callable[..., Any] | None
    parameters: list[str]
    is_active: bool = True

    @property
    def original_forward(self) -> Callable[..., Any]:
        return self.own_forward or partial(type(self.__self__).forward, self.__self__)

    def __call__(self, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        labels = (dict(zip(self.parameters, args, strict=False)) | kwargs).get("labels")
        if skip_logits is None:
            skip_logits = self.is_active and self.__self__.training and labels is not None
        elif skip_logits and labels is None:
            raise ValueError("skip_logits=True requires labels, got labels=None.")
        if skip_logits:
            return run_without_logits(self.__self__, self.original_forward, args, kwargs)
        return self.original_forward(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """The original signature plus `skip_logits`. Trainer and `generate` select inputs by it."""
        signature = inspect.signature(self.original_forward)
        skip_parameter = inspect.Parameter(
            "skip_logits", inspect.Parameter.KEYWORD_ONLY, default=None
        )
        parameters = {**signature.parameters, skip_parameter.name: skip_parameter}.values()
        return signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))

    @property
    def __func__(self) -> Callable[..., Any]:
        """The unbound function, which Accelerate wraps and rebinds.

        It looks up the patch on `model`, so that a deep copy uses its own.
        """

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(model, _STATE_ATTRIBUTE)(*args, **kwargs)

        model = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [model, *self.__signature__.parameters.values()]
        vars(forward)["__signature__"] = self.__signature__.replace(parameters=parameters)
        return forward
