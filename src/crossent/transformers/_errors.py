"""The error for models whose loss requires the logits, with the cause and the remedy."""

from inspect import currentframe
from traceback import walk_stack
from typing import NoReturn

_HEAD_ADVICE = (
    "The head must be a linear layer, optionally with LoRA. Exclude it from quantisation, "
    "sharding, and DoRA or other adapters (in PEFT, move it from target_modules to "
    "modules_to_save to train all of its weights). "
)


class UnsupportedModelError(ValueError):
    """The model's loss cannot be computed without its logits.

    The message names the unsupported operation and the remedy.

    Examples:
        >>> from transformers import LlamaConfig, LlamaModel
        >>> from crossent.transformers import UnsupportedModelError, patch
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=0)
        >>> try:
        ...     patch(LlamaModel(config))
        ... except UnsupportedModelError as error:
        ...     print(str(error).partition(". ")[0])
        This model's loss needs its logits: get_output_embeddings() returns no head
    """


def raise_unsupported_model(reason: str, advice: str = "") -> NoReturn:
    raise UnsupportedModelError(
        f"This model's loss needs its logits: {reason}. {advice}To use the model as it is, leave "
        "it unpatched, or call it with skip_logits=False."
    )


def raise_unsupported_head(reason: str) -> NoReturn:
    raise_unsupported_model(reason, _HEAD_ADVICE)


def raise_unsupported_operation(reason: str) -> NoReturn:
    """Raise for the current operation on deferred logits, naming the function that called it."""
    frames = [frame for frame, _ in walk_stack(currentframe())]
    names = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" for frame in frames]
    caller = next((name for name in names if not name.startswith(("crossent.", "torch."))), "torch")
    is_in_head = any(name.startswith("crossent.transformers._head.") for name in names)
    raise_unsupported_model(f"{reason}, in {caller}", _HEAD_ADVICE if is_in_head else "")
