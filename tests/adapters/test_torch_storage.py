"""Freed and resized storages, tensor subclasses and dispatch modes."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import crossent as ce
import crossent.torch

LOSSES = {
    "mean": lambda x, weight, labels: ce.softmax_cross_entropy(x, labels),
    "none": lambda x, weight, labels: ce.softmax_cross_entropy(x, labels, reduction="none").sum(),
    "linear": ce.linear_cross_entropy,
    "token stats": lambda *tensors: ce.linear_token_stats(*tensors).entropy.sum(),
}


def run_under_mode(function, *tensors):
    with FlopCounterMode(display=False):
        return function(*tensors)


ROUTES = {
    "eager": lambda function: function,
    "no_grad": torch.no_grad(),
    "func": torch.func.grad,
    "mode": lambda function: partial(run_under_mode, function),
    "compiled": partial(torch.compile, backend="aot_eager", fullgraph=True),
}


def create_inputs():
    # The offset keeps a freed tensor's data pointer from being null.
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))[1:]
    return x.requires_grad_(), torch.eye(4, requires_grad=True), torch.tensor([0, 1, 2])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("loss", "freed_index"), [("mean", 0), ("mean", 2), ("linear", 1)])
def test_a_freed_input_raises(route, loss, freed_index):
    torch.compiler.reset()
    function, tensors = ROUTES[route](LOSSES[loss]), create_inputs()
    function(*tensors)  # The next call takes the cached plan or graph.
    tensors[freed_index].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        function(*tensors)


@pytest.mark.parametrize("loss", ["none", "linear", "token stats"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_input_freed_before_backward_raises(loss, create_graph):
    tensors = create_inputs()
    result = LOSSES[loss](*tensors)
    tensors[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        torch.autograd.grad(result, tensors[0], create_graph=create_graph)


@pytest.mark.parametrize(("loss", "freed_index"), [("none", 0), ("linear", 1)])
def test_an_input_freed_before_a_vjp_raises(loss, freed_index):
    x, weight, labels = tensors = [x.detach() for x in create_inputs()]
    result, compute_vjp = torch.func.vjp(lambda x: LOSSES[loss](x, weight, labels), x)
    tensors[freed_index].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"storage has been freed|storage of size 0"):
        compute_vjp(torch.ones_like(result))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_storages_of_results_are_resizable(reduction):
    z = torch.zeros(1100, 1000, requires_grad=True)
    loss = ce.sigmoid_cross_entropy(z, z.detach(), reduction=reduction)
    for result in loss, *torch.autograd.grad(loss.sum(), z):
        assert result.untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_sum_above_the_float32_range_is_infinite():
    z = torch.full((4,), 3e38)
    assert ce.sigmoid_cross_entropy(z, torch.zeros(4), reduction="sum") == torch.inf


class QuantizedTensor(torch.Tensor):
    """Reports a floating-point dtype and implements few operators, as torchao's tensors do."""

    def __new__(cls, shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten.detach.default:
            return cls(arguments[0].shape)
        raise NotImplementedError(f"{operator} is not implemented")


class Int8Parameter(torch.nn.Parameter):
    """Holds integers whose scales are an attribute, as bitsandbytes' parameters do."""


def test_error_names_a_quantized_weight():
    x, weight, labels = create_inputs()
    module = crossent.torch.LinearCrossEntropyLoss(4, 4)
    module.linear.weight = torch.nn.Parameter(QuantizedTensor((4, 4)), requires_grad=False)
    with pytest.raises(TypeError, match="weight is a QuantizedTensor"):
        module(x, labels)
    with pytest.raises(TypeError, match="weight is a Int8Parameter"):
        ce.linear_cross_entropy(x, Int8Parameter(weight.to(torch.int8), False), labels)


def test_a_subclass_that_forwards_operators_works():
    x, weight, labels = (x.detach() for x in create_inputs())
    loss = ce.linear_cross_entropy(x, TwoTensor(weight, 2 * weight), labels)
    assert_close(loss.b, ce.linear_cross_entropy(x, 2 * weight, labels))


@pytest.mark.parametrize(
    ("loss", "is_frozen", "matmul_count"),
    [("linear", False, 3), ("linear", True, 2), ("token stats", False, 4)],
)
def test_flop_count(loss, is_frozen, matmul_count):
    x, weight, labels = create_inputs()
    with FlopCounterMode(display=False) as counter:
        LOSSES[loss](x, weight.requires_grad_(not is_frozen), labels).backward()
    assert counter.get_total_flops() == matmul_count * 2 * 3 * 4 * 4


def test_flop_count_of_the_first_call_in_a_process():
    script = """
import torch, crossent as ce
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    ce.linear_cross_entropy(torch.ones(3, 5), torch.ones(7, 5), torch.tensor([0, 1, 2]))
print(counter.get_total_flops())
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], timeout=120)) == 210
