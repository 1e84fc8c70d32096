import pytest
import sympy

from crossent.networks.derivation import a, derive_loss, y


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("sigmoid", -y * sympy.log(a) - (1 - y) * sympy.log(1 - a)),
        ("tanh", -((1 + y) * sympy.log(1 + a) + (1 - y) * sympy.log(1 - a)) / 2),
        ("identity", ((a - y) ** 2 - y**2) / 2),
        ("exp", a - y * sympy.log(a)),
    ],
)
def test_derived_loss_matches_the_closed_form(activation, expected):
    derivation = derive_loss(activation)
    assert sympy.expand(derivation.loss - expected) == 0
    assert derivation.steps[-1].right == a - y


def test_a_wrong_integral_fails_the_check(monkeypatch):
    monkeypatch.setattr(sympy, "integrate", lambda term, variable: term * variable)
    with pytest.raises(ArithmeticError, match="not a - y"):
        derive_loss("exp")


def test_unknown_activation_is_rejected():
    with pytest.raises(ValueError, match="must be one of"):
        derive_loss("exp(z)")
