"""PyTorch's tracers, torch.compile and torch.export, and the operators that they record."""

import weakref
from unittest.mock import Mock

import pytest
import torch
from adapters.torch_calls import compute_loss_and_gradients, get_tensor_call, parametrize_calls
from torch.testing import assert_close

import crossent as ce
from crossent._adapters.torch import launch, schema


@parametrize_calls
def test_compiles_without_graph_breaks_with_dynamic_shapes(name):
    torch.compiler.reset()
    function, tensors = get_tensor_call(name)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(
        compute_loss_and_gradients(compiled, tensors), compute_loss_and_gradients(function, tensors)
    )
    longer_tensors = [torch.cat([x, x[:2]]) if len(x) == 5 else x for x in tensors]
    longer_tensors = [x.detach().requires_grad_(x.requires_grad) for x in longer_tensors]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(
            compute_loss_and_gradients(compiled, longer_tensors),
            compute_loss_and_gradients(function, longer_tensors),
        )


def test_inductor_in_a_model():
    torch.compiler.reset()
    torch.manual_seed(0)
    layer, x, labels = torch.nn.Linear(6, 4), torch.randn(3, 5, 6), torch.randint(4, (3, 5))

    def compute_loss(weight, labels):
        logits = torch.nn.functional.linear(x, weight, layer.bias).transpose(1, 2)
        return 3 * ce.softmax_cross_entropy(logits, labels, axis=1, label_smoothing=0.1)

    compiled, tensors = (
        torch.compile(compute_loss, fullgraph=True, dynamic=True),
        [layer.weight, labels],
    )
    assert_close(
        compute_loss_and_gradients(compiled, tensors),
        compute_loss_and_gradients(compute_loss, tensors),
    )
    with pytest.raises(ValueError, match=r"target\[0, 0\] is"):
        compiled(layer.weight, labels + 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compiled_gradient_matches_eager_for_any_grad_output(dtype):
    torch.compiler.reset()
    z, labels = torch.tensor([[0.3, 1.1], [2, 0], [999, 0]]).to(dtype), torch.tensor([0, -100, 0])
    compiled = torch.compile(ce.softmax_cross_entropy, fullgraph=True, backend="aot_eager")
    for grad_output in torch.tensor([1, -3.3, torch.inf, torch.nan]):
        gradients = [
            torch.autograd.grad(loss(z.requires_grad_(), labels), z, grad_output)[0]
            for loss in (compiled, ce.softmax_cross_entropy)
        ]
        assert_close(*gradients, rtol=0, atol=0, equal_nan=True)
        assert gradients[0][:2].isnan().any() == grad_output.isnan()


def test_changing_option_values_do_not_recompile():
    torch.compiler.reset()
    _, tensors = get_tensor_call("indices")

    def compute_loss(z, labels, token_count, temperature):
        return ce.softmax_cross_entropy(z, labels, divisor=token_count, temperature=temperature)

    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    for token_count in range(2, 6):
        with torch.compiler.set_stance("fail_on_recompile" if token_count > 3 else "default"):
            results = [
                compute_loss_and_gradients(lambda *x, f=f, n=token_count: f(*x, n, n / 7), tensors)
                for f in (compiled, compute_loss)
            ]
        assert_close(*results)


def test_transforms_inside_compile():
    torch.compiler.reset()
    function, (z, labels) = get_tensor_call("indices")
    compute_row_gradients = torch.func.vmap(torch.func.grad(function))
    compiled = torch.compile(compute_row_gradients, fullgraph=True, backend="aot_eager")
    assert_close(compiled(z.detach(), labels), compute_row_gradients(z.detach(), labels))


def test_export_records_the_loss():
    class Loss(torch.nn.Module):
        def forward(self, z, labels):
            return ce.softmax_cross_entropy(z, labels)

    _, (z, labels) = get_tensor_call("indices")
    exported = torch.export.export(Loss(), (z, labels)).module()
    assert_close(exported(2 * z, labels), Loss()(2 * z, labels))


@parametrize_calls
def test_operators_pass_opcheck(name, monkeypatch):
    function, tensors = get_tensor_call(name, torch.float32)
    calls = []
    monkeypatch.setattr(
        ce._adapters, "evaluate", lambda build, args, kwargs: calls.append(build(*args, **kwargs))
    )
    function(*tensors)
    monkeypatch.undo()
    packed = schema.pack_call(calls[0])
    assert set(torch.library.opcheck(torch.ops.crossent.loss, packed).values()) == {"SUCCESS"}
    with torch.no_grad():
        loss, saved = torch.ops.crossent.loss(*packed)
    detached = (*packed[:2], [x.detach() for x in packed[2]], *packed[3:])
    arguments = packed[1].split()[0], torch.ones_like(loss), saved, *detached
    fuse_gradient = calls[0].reduction != "none"
    for operator, operator_arguments in [
        ("gradients", arguments),
        ("forward", (fuse_gradient, *detached)),
    ]:
        results = torch.library.opcheck(getattr(torch.ops.crossent, operator), operator_arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compiled_backward_uses_the_precomputed_gradient_once(backend, monkeypatch):
    torch.compiler.reset()
    function, (z, labels) = get_tensor_call("indices")
    (expected,) = torch.autograd.grad(function(z, labels), z)
    compute_gradients = Mock(wraps=launch.compute_gradients)
    monkeypatch.setattr(launch, "compute_gradients", compute_gradients)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    loss = compiled(z, labels)
    compiled((2 * z).detach().requires_grad_(), labels)
    for recompute_count in range(2):
        (gradient,) = torch.autograd.grad(loss, z, retain_graph=True)
        assert compute_gradients.call_count == recompute_count
        assert_close(gradient, expected)
        reference = weakref.ref(gradient.zero_())
        del gradient
        assert reference() is None
