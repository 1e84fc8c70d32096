"""One test for each private PyTorch name that crossent uses, to detect a change in PyTorch."""

import ast
import ctypes
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import crossent
from crossent._adapters.torch import internals


class Subclass(torch.Tensor):
    pass


def evaluate_under_vmap(predicate):
    """Return the predicate's result for a batched tensor."""
    return torch.vmap(lambda x: torch.tensor(predicate(x)))(torch.ones(1)).item()


def test_is_transformed():
    assert not internals.is_transformed()
    assert evaluate_under_vmap(lambda x: internals.is_transformed())
    with forward_ad.dual_level():
        assert internals.is_transformed()


def test_is_traced_and_dispatch_mode():
    class RecordingMode(internals.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **kwargs or {})

    x, operators = torch.ones(1), []
    assert not internals.is_traced()
    with RecordingMode():
        assert internals.is_traced()
        x.neg()
    assert operators == [torch.ops.aten.neg.default]


def test_is_plain_tensor():
    x = torch.ones(2)
    assert internals.is_plain_tensor(x)
    assert internals.is_plain_tensor(torch.nn.Parameter(x))
    negated_view, zero_tensor = torch.complex(x, x).conj().imag, torch._efficientzerotensor(2)
    assert not any(
        map(internals.is_plain_tensor, [negated_view, zero_tensor, x.as_subclass(Subclass)])
    )


def test_is_plain_backward():
    grad_output = torch.ones(())
    assert not internals.is_plain_backward(grad_output)
    with torch.no_grad():
        assert internals.is_plain_backward(grad_output)
        assert not evaluate_under_vmap(internals.is_plain_backward)
        with forward_ad.dual_level():
            assert not internals.is_plain_backward(grad_output)


def test_has_saved_tensor_hooks():
    assert not internals.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saved_tensor_hooks()


def test_has_python_dispatch():
    x = torch.ones(2)
    assert internals.has_python_dispatch(TwoTensor(x, x))
    assert not any(map(internals.has_python_dispatch, [x, x.as_subclass(Subclass), 1.0]))


def test_has_freed_storage():
    x = torch.ones(2)
    valid_tensors = [x, torch.ones(0), torch._efficientzerotensor(2), TwoTensor(x, x)]
    assert not any(map(internals.has_freed_storage, valid_tensors))
    assert not evaluate_under_vmap(internals.has_freed_storage)
    x.untyped_storage().resize_(0)
    # The failure message must not print `x`, which would read the freed memory.
    is_freed = internals.has_freed_storage(x)
    assert is_freed


def test_direct_apply_records_the_backward_without_the_python_layer(monkeypatch):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad_output):
            return 3 * grad_output

    monkeypatch.setattr(torch.autograd.Function, "apply", None)
    x = torch.ones((), requires_grad=True)
    internals.get_direct_apply(Identity)(x).backward()
    assert x.grad == 3


def test_enable_forward_mode_inside_a_jvp_rule():
    tangents = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def jvp(ctx, tangent):
            tangents.append(forward_ad.unpack_dual(2 * dual).tangent)
            with internals.enable_forward_mode():
                tangents.append(forward_ad.unpack_dual(2 * dual).tangent)
            return tangent

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(()), torch.ones(()))
        Probe.apply(dual)
    assert tangents == [None, 2]


def test_get_primal_removes_the_tangent_inside_vmap():
    x = torch.arange(6.0).view(2, 3)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        primal, tangent = forward_ad.unpack_dual(torch.vmap(internals.get_primal, 1)(dual))
    assert torch.equal(primal, x.T)
    assert tangent is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
def test_onednn_flag_and_matmul(monkeypatch):
    a, b = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4)
    assert internals.is_onednn_enabled()
    assert_close(internals.matmul_onednn(a, b), a @ b)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not internals.is_onednn_enabled()


def test_get_active_flop_counters():
    assert internals.get_active_flop_counters() == []
    with FlopCounterMode(display=False) as counter:
        assert internals.get_active_flop_counters() == [counter]


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="requires libgomp"
)
def test_extension_resolves_the_openmp_runtime():
    library = ctypes.CDLL(internals.EXTENSION_PATH)
    assert hasattr(library, "GOMP_parallel")
    thread_count = torch.get_num_threads()
    assert library.omp_get_max_threads() == thread_count


@pytest.mark.parametrize(
    ("size_average", "reduce", "expected"),
    [(True, True, "mean"), (False, None, "sum"), (None, False, "none")],
)
def test_get_legacy_reduction(size_average, reduce, expected):
    with pytest.warns((UserWarning, FutureWarning), match="size_average"):
        assert internals.get_legacy_reduction(size_average, reduce) == expected


def test_tree_leaves():
    assert internals.tree_leaves(((1, [2]), {"key": 3})) == [1, 2, 3]


def test_disable_subclass_torch_function():
    x = torch.ones(2).as_subclass(Subclass)
    assert type(x + 1) is Subclass
    with internals.disable_subclass_torch_function():
        assert type(x + 1) is torch.Tensor


def test_make_wrapper_subclass_sets_the_type_and_metadata():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError

    tensor = internals.make_wrapper_subclass(Wrapper, (2, 3), torch.float64, torch.device("cpu"))
    assert type(tensor) is Wrapper
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 3), torch.float64, "cpu")


def test_has_forward_hooks_only_while_a_hook_is_registered():
    module = torch.nn.Identity()
    with module.register_forward_hook(lambda *arguments: None):
        assert internals.has_forward_hooks(module)
    assert not internals.has_forward_hooks(module)


def test_is_mutating_operator_detects_in_place_operators():
    assert internals.is_mutating_operator(torch.ops.aten.add_.Tensor)
    assert not internals.is_mutating_operator(torch.ops.aten.add.Tensor)


def iterate_dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def is_private_torch_name(dotted_name):
    root, *parts = dotted_name.split(".")
    return root == "torch" and any(x.startswith("_") and not x.endswith("__") for x in parts)


def test_no_other_module_uses_a_private_name_of_the_torch_package():
    sources = Path(crossent.__file__).parent.rglob("*.py")
    paths = [path for path in sources if "torch" in path.read_text("utf-8")]
    actual = {path for path in paths if any(map(is_private_torch_name, iterate_dotted_names(path)))}
    assert actual == {Path(internals.__file__)}
