"""Train a causal language model of `transformers` without materializing its logits.

The model's own forward still runs, but its head returns a `DeferredLogits` tensor with no storage.
That tensor records the operations applied to it, and evaluates the linear loss when the model calls
the cross-entropy. An operation that the linear loss cannot express raises `UnsupportedModelError`.
"""

from crossent._extras import require_extra

with require_extra("transformers"):
    from crossent.transformers._errors import UnsupportedModelError
    from crossent.transformers.patching import patch, unpatch

__all__ = ["UnsupportedModelError", "patch", "unpatch"]
