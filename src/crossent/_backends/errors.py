"""Locating an invalid value and formatting its error, after a backend has flagged the call."""

from typing import NoReturn, Self

import numpy as np

from crossent._backends.array_api import ArrayContext, get_storage_dtype
from crossent._call import LossCall
from crossent._formulas import FORMULAS
from crossent._formulas.context import Value
from crossent._formulas.operands import PER_CLASS_NAMES, PER_ROW_NAMES
from crossent._formulas.weighting import evaluate_weighted


class InvalidValueError(ValueError):
    """A value out of its domain. `args` are the operand's name and the rest of the message."""

    def __str__(self) -> str:
        return "".join(self.args)

    def rename_operand(self, **names: str) -> Self:
        """Return a copy that uses a drop-in's parameter name, given as operand="parameter"."""
        return type(self)(names.get(self.args[0], self.args[0]), *self.args[1:])


class _RaisingContext(ArrayContext):
    def __init__(self, call: LossCall) -> None:
        operands = {
            name: operand if isinstance(operand, int | float) else call.adapter.to_numpy(operand)
            for name, operand in call.operands.items()
        }
        super().__init__(call.with_operands(operands))
        self.original_call = call

    def get_storage_dtype(self, name: str) -> str:
        # `to_numpy` may have widened the dtype, which would tighten the rounding tolerance.
        return get_storage_dtype(self.original_call.operands[name])

    def flag_invalid(self, condition: Value, name: str, value: Value, message: str) -> None:
        if self.is_ignored is not None:
            condition = condition & ~self.is_ignored
        if not np.any(condition):
            return
        axis, shape = self.call.axis, np.shape(condition)
        position = np.unravel_index(np.argmax(condition), shape)
        # A per-row condition on an operand that has a class axis is a check of the row's sum.
        is_sum = axis is not None and name not in PER_ROW_NAMES and shape[axis] < self.class_count
        index = self._to_operand_index(name, [int(i) for i in position], is_sum)
        if is_sum:
            value = np.broadcast_to(value, shape)[position]
        else:
            value = np.asarray(self.call.operands[name])[tuple(map(int, index))]
        subscript = f"[{', '.join(map(str, index))}]" if index and index != [":"] else ""
        message = message.format(str(value), axis=axis, last_class=self.class_count - 1)
        raise InvalidValueError("target" if name == "labels" else name, f"{subscript} {message}.")

    def _to_operand_index(
        self, name: str, position: list[int | str], is_sum: bool
    ) -> list[int | str]:
        """Convert a position in the call's shape to an index of one operand."""
        shape, axis = np.shape(self.call.operands[name]), self.call.axis
        if not shape:
            return []
        if axis is not None and name in PER_CLASS_NAMES:
            return [position[axis]]
        if axis is not None and name in PER_ROW_NAMES:
            del position[axis]
        elif axis is not None and is_sum:
            position[axis] = ":"
        pairs = zip(position[-len(shape) :], shape, strict=True)
        return [0 if size == 1 and index != ":" else index for index, size in pairs]


def raise_invalid_value(call: LossCall) -> NoReturn:
    """Run the formula's checks again with NumPy, and raise for the first that fails."""
    with np.errstate(all="ignore"):
        evaluate_weighted(FORMULAS[call.formula].evaluate, _RaisingContext(call), None)
    # NumPy sums in another order than the kernel, so a sum at the tolerance may pass here.
    raise ValueError("A distribution's sum is 2 % from 1. Check that `axis` is the class axis.")
