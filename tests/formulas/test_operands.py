"""The operand table must describe every operand that the public functions pass to a backend."""

import numpy as np
import pytest
from cases import CALLS

import crossent as ce
from crossent import _adapters
from crossent._formulas import FORMULAS
from crossent._formulas.operands import FLAGS, OPERANDS, OperandKind

_LOGITS, _LABELS = np.zeros((2, 3)), np.array([0, 1])
_CALLS = CALLS | {
    "extreme options": (
        lambda z, y: ce.softmax_cross_entropy(z, y, softcap=1e-30, temperature=1e-20, divisor=2.0),
        [_LOGITS, _LABELS],
    ),
    "counts": (lambda p: ce.info.entropy(p, normalize=True), [_LOGITS + 1]),
    "linear": (
        lambda *x: ce.linear_cross_entropy(*x, bias=np.zeros(4), max_scratch_bytes=2**30),
        [_LOGITS, np.zeros((4, 3)), _LABELS],
    ),
}


@pytest.mark.parametrize("case", _CALLS)
def test_operands_of_public_calls_match_the_table(case, monkeypatch):
    monkeypatch.setattr(_adapters, "evaluate", lambda build, args, kwargs: build(*args, **kwargs))
    function, arrays = _CALLS[case]
    call = function(*arrays)
    assert call.operands.keys() <= OPERANDS.keys() | FLAGS
    for name in call.operands.keys() - FLAGS:
        operand, value = OPERANDS[name], call.operands[name]
        if not isinstance(value, np.ndarray):
            assert operand.kind is OperandKind.SCALAR or operand.accepts_float, name
        elif operand.kind is OperandKind.PER_CLASS:
            assert value.shape == (call.shape[call.axis],), name
        elif operand.kind is not OperandKind.MATRIX:
            shape = call.row_shape if operand.kind is OperandKind.PER_ROW else call.shape
            assert operand.kind is not OperandKind.SCALAR, name
            assert np.broadcast_shapes(value.shape, shape) == shape, name
        if any(value is x for x in arrays):
            assert operand.is_differentiable == (value.dtype.kind == "f"), name


def test_inputs_of_every_formula_are_differentiable():
    names = {name for formula in FORMULAS.values() for name in formula.inputs}
    assert {name for name in names if not OPERANDS[name].is_differentiable} == set()


def test_names_stored_by_torch_export_are_still_declared():
    stored_names = {"lenient", "unit", "most_surprise", "least_variance", "unweighted_mean"}
    assert stored_names <= OPERANDS.keys() | FLAGS
