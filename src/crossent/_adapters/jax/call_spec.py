"""A call without its operands. It is hashable, so JAX's transforms take it as a static argument."""

from typing import Any, NamedTuple

from crossent._call import Array, LossCall

type Operands = dict[str, Array]


class CallSpec(NamedTuple):
    call_type: type[LossCall]
    formula: str
    shape: tuple[int, ...]
    axis: int | None
    reduction: str

    def bind_operands(self, operands: Operands) -> Any:
        """Return an instance of `call_type`."""
        return self.call_type(None, self.formula, operands, self.shape, self.axis, self.reduction)


def strip_operands(call: LossCall) -> CallSpec:
    return CallSpec(type(call), call.formula, call.shape, call.axis, call.reduction)
