"""A call without its tensors, which autograd contexts and the plan cache must not keep alive."""

from collections.abc import Sequence

from torch import Tensor

from crossent._call import LossCall


class CallSpec:
    """`call` has None in place of each tensor. `tensor_names` names them, in order."""

    __slots__ = ("call", "is_float64", "tensor_names")

    def __init__(self, call: LossCall) -> None:
        self.tensor_names = [name for name, x in call.operands.items() if isinstance(x, Tensor)]
        self.call = call.with_operands(call.operands | dict.fromkeys(self.tensor_names))
        self.is_float64 = call.is_float64

    def bind_tensors(self, tensors: Sequence[Tensor]) -> LossCall:
        call = self.call
        named_tensors = dict(zip(self.tensor_names, tensors, strict=True))
        return call.with_operands(call.operands | named_tensors)

    def get_options(self) -> dict[str, int | float]:
        """Return the operands that are not tensors."""
        return {name: x for name, x in self.call.operands.items() if x is not None}


def get_tensors(call: LossCall) -> list[Tensor]:
    return [x for x in call.operands.values() if isinstance(x, Tensor)]


def get_requires_grad_names(call: LossCall) -> list[str]:
    return [name for name, x in call.operands.items() if getattr(x, "requires_grad", False)]
