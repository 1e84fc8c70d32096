"""The route of a call, and the operator schemas that saved programs depend on."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import crossent as ce
from crossent._adapters.torch import autocast, dispatch, linear, ops  # noqa: F401 - they register operators
from crossent._call import LossCall

_CALL_SCHEMA = (
    "str formula, str names, Tensor[] tensors, Scalar[] options, SymInt[] shape, int? axis, "
    "str reduction"
)


def select_route(logits):
    return dispatch.select_route(
        LossCall(None, "softmax_entropy", {"logits": logits}, (2, 3), 1, "sum")
    )


def test_routes_outside_a_compiler():
    z = torch.ones(2, 3)
    assert select_route(z) == "eager"
    assert select_route(torch.complex(z, z).conj().imag) == "operator"
    with FlopCounterMode(display=False):
        assert select_route(z) == "operator"
    with forward_ad.dual_level():
        assert select_route(z) == "transform"


def test_routes_inside_a_compiler():
    class HasRoute(torch.nn.Module):
        def __init__(self, expected):
            super().__init__()
            self.expected = expected

        def forward(self, z):
            return z * (select_route(z) == self.expected)

    torch.compiler.reset()
    z, options = torch.ones(2, 3), {"backend": "eager", "fullgraph": True}
    assert torch.compile(HasRoute("compile"), **options)(z).all()
    assert torch.compile(torch.vmap(HasRoute("compiled_transform")), **options)(z).all()
    assert torch.export.export(HasRoute("export"), (z,)).module()(z).all()


def test_autocast_casts_the_matmul_inputs_and_selects_the_route_again(monkeypatch):
    class SubclassParameter(torch.nn.Parameter):
        pass

    monkeypatch.setattr(autocast, "needs_cast", lambda call: True)
    monkeypatch.setattr(linear, "_linear_operator", None)
    hidden, weight = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0))
    labels, dtype = torch.arange(3), torch.get_autocast_dtype("cuda")
    actual = ce.linear_cross_entropy(hidden, SubclassParameter(weight), labels)
    monkeypatch.undo()
    assert actual == ce.linear_cross_entropy(hidden.to(dtype), weight.to(dtype), labels)
    assert actual != ce.linear_cross_entropy(hidden, weight, labels)


@pytest.mark.parametrize(
    ("name", "leading_arguments", "result"),
    [
        ("loss", "", "(Tensor, Tensor)"),
        ("forward", "bool fuses, ", "Tensor[]"),
        ("gradients", "str wanted, Tensor upstream, Tensor saved, ", "Tensor[]"),
        ("linear", "str wanted, Tensor? of_loss, Tensor? of_entropy, ", "Tensor[]"),
    ],
)
def test_released_operator_schemas_are_unchanged(name, leading_arguments, result):
    actual = str(getattr(torch.ops.crossent, name).default._schema)
    assert actual == f"crossent::{name}({leading_arguments}{_CALL_SCHEMA}) -> {result}"
