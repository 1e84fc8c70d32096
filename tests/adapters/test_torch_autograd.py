"""Eager PyTorch: forward and reverse mode of any order, transforms, and the plan cache."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch
from adapters.torch_calls import compute_loss_and_gradients, get_tensor_call, parametrize_calls
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import crossent as ce
from crossent._adapters.torch import cpu
from crossent._backends import array_api


@parametrize_calls
def test_gradients_of_every_argument_in_every_mode(name):
    modes = {
        "check_forward_ad": True,
        "check_batched_grad": True,
        "check_batched_forward_grad": True,
    }
    assert gradcheck(*get_tensor_call(name), atol=1e-7, rtol=1e-6, **modes)


@parametrize_calls
def test_double_backward(name):
    assert gradgradcheck(
        *get_tensor_call(name), atol=1e-6, rtol=1e-5, check_fwd_over_rev=True, fast_mode=True
    )


@parametrize_calls
def test_hessian_matches_for_every_composition_of_modes(name):
    function, (first, *others) = get_tensor_call(name)

    def sum_squares(x):
        return function(x, *others).square().sum()

    expected = torch.autograd.functional.hessian(sum_squares, first)
    assert expected.abs().max() > 1e-3
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            assert_close(outer(inner(sum_squares))(first.detach()), expected)


@pytest.mark.parametrize(
    ("function", "logits", "target"),
    [(ce.sigmoid_cross_entropy, [40.0], [1]), (ce.softmax_cross_entropy, [40.0, 0.0], 0)],
)
def test_second_derivatives_and_tangents_are_accurate_in_the_tails(function, logits, target):
    z = torch.tensor(logits, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(lambda x: function(x, target), z)
    np.testing.assert_allclose(hessian.abs(), 4.2483543e-18, rtol=1e-7)
    with forward_ad.dual_level():
        loss = function(forward_ad.make_dual(z, torch.eye(len(z), dtype=z.dtype)[0]), target)
        np.testing.assert_allclose(forward_ad.unpack_dual(loss).tangent, -4.2483543e-18, rtol=1e-7)


def test_second_derivatives_are_zero_for_masked_classes_and_ignored_rows():
    z = torch.tensor([[0, 0, -torch.inf], [torch.nan] * 3], dtype=torch.float64)
    expected = torch.zeros(2, 3, 2, 3, dtype=torch.float64)
    expected[0, :2, 0, :2] = torch.tensor([[0.25, -0.25], [-0.25, 0.25]])
    for options in [{}, {"softcap": 9.0}]:
        hessian = torch.autograd.functional.hessian(
            lambda x, options=options: ce.softmax_cross_entropy(x, [0, -100], **options), z
        )
        assert_close(hessian, expected)


@parametrize_calls
def test_vmap_of_grad(name):
    function, tensors = get_tensor_call(name)
    batch = [torch.stack([x.detach(), x.detach().flip(0)]) for x in tensors]
    gradients, losses = torch.func.vmap(torch.func.grad_and_value(lambda *x: function(*x).sum()))(
        *batch
    )
    for index in range(2):
        first, *others = (x[index] for x in batch)
        loss = function(first.requires_grad_(), *others).sum()
        assert_close((losses[index], gradients[index]), (loss, *torch.autograd.grad(loss, first)))


def test_forward_mode_of_vmap():
    _, (z, labels) = get_tensor_call("indices")
    z = z.detach()
    mapped = partial(torch.func.vmap(ce.softmax_cross_entropy), reduction="sum")
    expected = torch.autograd.functional.hessian(
        lambda x: ce.softmax_cross_entropy(x, labels, reduction="sum"), z
    )
    compute_hessian = torch.func.jacfwd(torch.func.jacfwd(lambda x: mapped(x, labels).sum()))
    assert_close(compute_hessian(z), expected)


@parametrize_calls
def test_meta_tensors(name):
    function, tensors = get_tensor_call(name, torch.float16)
    meta_tensors = [x.detach().to("meta").requires_grad_(x.requires_grad) for x in tensors]
    loss = function(*meta_tensors)
    loss.sum().backward()
    assert (loss.is_meta, loss.dtype, loss.shape) == (True, torch.float32, function(*tensors).shape)
    assert (meta_tensors[0].grad.shape, meta_tensors[0].grad.dtype) == (
        tensors[0].shape,
        torch.float16,
    )


@parametrize_calls
def test_route_for_devices_without_kernels(name, monkeypatch):
    function, tensors = get_tensor_call(name)
    expected = compute_loss_and_gradients(function, tensors)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(cpu, "get_program", None)
    assert_close(compute_loss_and_gradients(function, tensors), expected)


@parametrize_calls
def test_autocast_no_grad_and_inference_mode(name):
    function, tensors = get_tensor_call(name, torch.float32)
    expected = compute_loss_and_gradients(function, tensors)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compute_loss_and_gradients(function, tensors), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = function(*(x.clone() for x in tensors))
        assert not loss.requires_grad
        assert_close(loss, expected[0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_eager_calls_use_kernels_and_support_retain_graph(reduction, monkeypatch):
    monkeypatch.setattr(array_api, "evaluate", None)
    _, (z, labels) = get_tensor_call("indices")
    loss = ce.softmax_cross_entropy(z, labels, reduction=reduction)
    ones = torch.ones(()).expand(loss.shape)
    (first,) = torch.autograd.grad(loss, z, ones, retain_graph=True)
    expected = first.clone()
    first.zero_()
    assert torch.equal(torch.autograd.grad(loss, z, ones, retain_graph=True)[0], expected)
    assert_close(torch.autograd.grad(loss, z, -3 * ones)[0], -3 * expected)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(loss, z, ones)


@pytest.mark.parametrize("grad_output", [-3.0, torch.inf])
def test_loss_scale_keeps_the_gradient_of_ignored_rows_zero(grad_output):
    z = torch.zeros(2, 2, requires_grad=True)
    (grad_output * ce.softmax_cross_entropy(z, [0, -100])).backward()
    assert z.grad.tolist() == [[-grad_output / 2, grad_output / 2], [0, 0]]


def test_unreduced_loss_applies_grad_output_per_row():
    z = torch.zeros(2, 2, requires_grad=True)
    ce.softmax_cross_entropy(z, [0, 0], reduction="none").backward(torch.tensor([0.0, 1.0]))
    assert z.grad.tolist() == [[0, 0], [-0.5, 0.5]]


@pytest.mark.parametrize("modified_index", [0, 1])
@pytest.mark.parametrize("grad_output", [1.0, 2.0])
def test_modified_input_raises_only_if_backward_reads_it(modified_index, grad_output):
    _, (z, labels) = get_tensor_call("indices")
    (expected,) = torch.autograd.grad(ce.softmax_cross_entropy(z, labels) * grad_output, z)
    inputs = z * 1, labels
    reduced, unreduced = (ce.softmax_cross_entropy(*inputs, reduction=r) for r in ("mean", "none"))
    inputs[modified_index].zero_()
    assert_close(torch.autograd.grad(reduced * grad_output, z)[0], expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (unreduced.sum() * grad_output).backward()


def test_plan_cache_distinguishes_layouts_aliases_and_options():
    """Each call has the shapes of the previous one, whose plan is cached."""
    z, other = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
    for logits, target_logits, options in [
        (z, z, {}),
        (z, other, {}),
        (other, z, {}),
        (z.T, other, {}),
        (z.double(), other, {}),
        (torch.complex(z, z).imag, other, {}),
        (torch.complex(z, z).conj().imag, other, {}),
        (z, other, {"temperature": 2}),
        (z, other, {"softcap": 2}),
        (z, other, {"softcap": 3}),
        (z, other, {"sample_weight": [1, 0, 2, 1]}),
        (z, other, {"sample_weight": [0, 0, 2, 1]}),
    ]:
        arrays = [x.numpy(force=True) for x in (logits, target_logits)]
        expected = ce.value_and_grad(ce.softmax_kl)(arrays[0], target_logits=arrays[1], **options)
        assert not ce.softmax_kl(logits, target_logits=target_logits, **options).requires_grad
        leaf = logits.detach().requires_grad_()
        for _ in range(2):
            loss = ce.softmax_kl(
                leaf, target_logits=leaf if target_logits is logits else target_logits, **options
            )
            actual = loss, *torch.autograd.grad(loss, leaf)
            assert_close(actual, tuple(map(torch.tensor, expected)))


@pytest.mark.parametrize("name", ["ignore_index", "axis"])
def test_plan_cache_rereads_a_tensor_valued_option(name):
    z, labels = torch.tensor([[0.0, 1], [3, 7]]), torch.tensor([0, 1])
    for value in range(2):
        actual = ce.softmax_cross_entropy(z, labels, **{name: torch.tensor(value)})
        assert actual == ce.softmax_cross_entropy(z, labels, **{name: value})


def test_inputs_are_neither_copied_nor_retained_after_backward():
    z = torch.randn(1100, 1000, requires_grad=True)
    logits = z.T
    loss = ce.softmax_cross_entropy(logits, torch.zeros(1000, dtype=torch.int32))
    assert loss.grad_fn.saved_tensors[0].data_ptr() == z.data_ptr()
    reference = weakref.ref(logits)
    del logits
    loss.backward()
    assert reference() is None
    expected = torch.autograd.grad(
        torch.nn.functional.cross_entropy(z.T, torch.zeros(1000).long()), z
    )
    assert_close(z.grad, expected[0], rtol=1e-5, atol=0)


def test_checkpointing_disables_the_precomputed_gradient():
    function, tensors = get_tensor_call("indices")
    loss = checkpoint(function, *tensors, use_reentrant=False)
    assert hasattr(function(*tensors).grad_fn, "fused_state")
    assert not hasattr(loss.grad_fn, "fused_state")
    assert_close(
        torch.autograd.grad(loss, tensors[0]), torch.autograd.grad(function(*tensors), tensors[0])
    )


def test_selective_checkpointing():
    function, tensors = get_tensor_call("indices")
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    selective = partial(checkpoint, function, use_reentrant=False, context_fn=contexts)
    assert_close(
        compute_loss_and_gradients(selective, tensors),
        compute_loss_and_gradients(function, tensors),
    )


def test_lazily_negated_views_and_subclasses_match_plain_tensors():
    class Tagged(torch.Tensor):
        pass

    function, (z, labels) = get_tensor_call("indices")
    negated = torch.complex(z, z).conj().imag
    assert negated.is_neg()
    assert_close(function(negated, labels), function(-z, labels))
    assert function(z.as_subclass(Tagged), labels).item() == function(z, labels).item()


def test_mixed_devices_and_sparse_tensors_raise():
    z = torch.zeros(2, 3)
    with pytest.raises(ValueError, match="target is on meta"):
        ce.sigmoid_cross_entropy(z, z.to("meta"))
    with pytest.raises(TypeError, match="dense tensor"):
        ce.sigmoid_cross_entropy(z, z.to_sparse())
    with pytest.raises(TypeError, match="require NumPy arrays"):
        ce.value_and_grad(ce.sigmoid_cross_entropy)(z, z)


def test_backward_propagates_the_tangent_of_grad_output():
    function, (z, labels) = get_tensor_call("indices")
    (expected,), loss = torch.autograd.grad(2 * function(z, labels), z), function(z, labels)
    with forward_ad.dual_level():
        grad_output = forward_ad.make_dual(loss.new_tensor(1), loss.new_tensor(2))
        (gradient,) = torch.autograd.grad(loss, z, grad_output)
        assert_close(forward_ad.unpack_dual(gradient).tangent, expected)


def test_targets_and_gradient_penalties_under_saved_tensor_hooks():
    function, tensors = get_tensor_call("probabilities")

    def compute_gradient_penalty(*inputs):
        (gradient,) = torch.autograd.grad(function(*inputs), inputs[0], create_graph=True)
        return gradient.square().sum()

    for loss in (function, compute_gradient_penalty):
        expected = compute_loss_and_gradients(loss, tensors)
        with torch.autograd.graph.save_on_cpu():
            assert_close(compute_loss_and_gradients(loss, tensors), expected)
