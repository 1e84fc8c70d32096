import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from signatures import get_parameters
from torch.testing import assert_close

import crossent.torch as drop_ins

FUNCTION_NAMES = ["cross_entropy", "binary_cross_entropy_with_logits", "binary_cross_entropy"]


def compute_loss_and_grads(function, *arguments, **options):
    loss = function(*arguments, **options)
    grad_inputs = [x for x in arguments[:2] if x.requires_grad]
    grad_output = torch.linspace(1, 2, loss.numel(), dtype=loss.dtype).reshape(loss.shape)
    return loss, *torch.autograd.grad(loss, grad_inputs, grad_output)


def assert_matches_pytorch(name, *arguments, **options):
    actual, expected = (
        compute_loss_and_grads(getattr(m, name), *arguments, **options) for m in (drop_ins, F)
    )
    assert_close(actual, expected, equal_nan=True, rtol=1e-9, atol=1e-12)


def draw_uniform(*shape):
    return torch.rand(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))
    )


@pytest.mark.parametrize("name", [*FUNCTION_NAMES, "linear_cross_entropy"])
def test_signature(name):
    assert get_parameters(getattr(drop_ins, name)) == get_parameters(getattr(F, name))


@pytest.mark.parametrize("name", FUNCTION_NAMES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_samples_of_pytorchs_operator_database(name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    def to_float64(x):
        return x.detach().double().requires_grad_(x.requires_grad) if is_float_tensor(x) else x

    def is_float_tensor(x):
        return isinstance(x, torch.Tensor) and x.is_floating_point()

    operator = next(entry for entry in op_db if entry.name == f"nn.functional.{name}")
    samples = list(operator.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 10
    for sample in samples:
        arguments = sample.input, *sample.args
        actual = compute_loss_and_grads(getattr(drop_ins, name), *arguments, **sample.kwargs)
        # In float64, so that the comparison is not with PyTorch's own rounding.
        options = {key: to_float64(x) for key, x in sample.kwargs.items()}
        expected = compute_loss_and_grads(getattr(F, name), *map(to_float64, arguments), **options)
        assert actual[0].dtype == dtype
        for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
            # Negative weights make sums cancel, so the bound is relative to the largest entry.
            bound = {torch.float64: 1e-11, torch.float32: 3e-5, torch.bfloat16: 1e-2}[dtype]
            assert_close(
                actual_tensor.double(),
                expected_tensor,
                rtol=0,
                atol=bound * expected_tensor.abs().max().item(),
            )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(4,), (6, 4), (2, 4, 3, 5), (0, 4)])
def test_smoothing_with_weights(reduction, shape):
    z = draw_uniform(*shape).requires_grad_()
    labels = z.detach().argmin(min(len(shape) - 1, 1))
    options = {"weight": draw_uniform(4), "label_smoothing": 0.2, "reduction": reduction}
    assert_matches_pytorch("cross_entropy", z, labels, ignore_index=2, **options)
    assert_matches_pytorch("cross_entropy", z, (z.detach() > 0.6) * z.detach(), **options)


def test_empty_mean_is_nan():
    z = draw_uniform(2, 3).requires_grad_()
    assert_matches_pytorch("cross_entropy", z, torch.tensor([-100, -100]))
    for name in FUNCTION_NAMES[1:]:
        assert_matches_pytorch(name, z[:0], z[:0].detach())


def test_binary_cross_entropy_keeps_the_clamps():
    q = torch.tensor([0, 1, 0, 1, 1e-60, 1e-13], dtype=torch.float64, requires_grad=True)
    y = torch.tensor([1, 0, 0, 1, 1, 0], dtype=torch.float64)
    actual, expected = (
        compute_loss_and_grads(m.binary_cross_entropy, q, y, reduction="none")
        for m in (drop_ins, F)
    )
    # PyTorch's 1e-12 is a float32 constant.
    assert_close(actual, expected, rtol=1e-8, atol=0)
    with pytest.raises(ValueError, match=r"input\[0\] is 2"):
        drop_ins.binary_cross_entropy(q + 2, y)


def test_accurate_where_pytorch_loses_precision():
    loss = drop_ins.cross_entropy(torch.tensor([[20.0, 0.0]]), torch.tensor([0]))
    assert loss.item() == pytest.approx(2.0611536e-9, rel=1e-6, abs=0)
    loss = drop_ins.binary_cross_entropy_with_logits(torch.tensor([-10.0]), torch.tensor([0.0]))
    assert loss.item() == pytest.approx(4.5398899e-5, rel=1e-6, abs=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_result_dtypes(autocast):
    dtypes = [torch.bfloat16, torch.float32, torch.float64]
    for name, input_dtype, target_dtype in itertools.product(
        FUNCTION_NAMES, dtypes, [*dtypes, torch.int64]
    ):
        if (target_dtype == torch.int64 and name != FUNCTION_NAMES[0]) or (
            name == FUNCTION_NAMES[2] and input_dtype != target_dtype
        ):
            continue
        z = draw_uniform(3, 2).to(input_dtype)
        target = z.argmax(1) if target_dtype == torch.int64 else z.to(target_dtype)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            assert getattr(drop_ins, name)(z, target).dtype == getattr(F, name)(z, target).dtype


def test_legacy_reduction_arguments():
    z = draw_uniform(3, 2).requires_grad_()
    with pytest.warns(UserWarning, match="size_average"):
        assert_matches_pytorch("cross_entropy", z, torch.tensor([0, 1, 1]), size_average=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "CrossEntropyLoss",
            {"weight": draw_uniform(3), "label_smoothing": 0.1, "reduction": "sum"},
        ),
        ("BCEWithLogitsLoss", {"weight": draw_uniform(5, 1), "pos_weight": draw_uniform(3)}),
        ("BCELoss", {"weight": draw_uniform(3), "reduction": "none"}),
    ],
)
def test_modules_match_pytorch_eagerly_and_compiled(name, options):
    torch.compiler.reset()
    module, torch_module = getattr(drop_ins, name)(**options), getattr(torch.nn, name)(**options)
    assert list(module.state_dict()) == list(torch_module.state_dict()) != []
    z, target = draw_uniform(5, 3).requires_grad_(), draw_uniform(3, 5).T.flip(0)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for candidate in (module, compiled):
        assert_close(
            compute_loss_and_grads(candidate, z, target),
            compute_loss_and_grads(torch_module, z, target),
        )


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_integer_inputs_raise(dtype):
    x, labels = torch.ones(2, 3), torch.tensor([0, 2])
    for name, arguments in [
        ("cross_entropy", (x.to(dtype), labels)),
        ("binary_cross_entropy_with_logits", (x.to(dtype), x)),
        ("binary_cross_entropy", (x.to(dtype), x)),
        ("linear_cross_entropy", (x.to(dtype), x.T @ x, labels)),
        ("linear_cross_entropy", (x, (x.T @ x).to(dtype), labels)),
    ]:
        with pytest.raises(TypeError, match=f"floating-point dtype, got {dtype}"):
            getattr(drop_ins, name)(*arguments)


@pytest.mark.parametrize(
    ("input_shape", "target_shape", "bias_shape", "message"),
    [
        ((1, 2, 1), (1, 2, 2), (2, 2), r"input of shape \(batch, 1\)"),
        ((1,), (2,), (2, 2), r"input of shape \(batch, 1\)"),
        ((3, 4), (3, 2), (2, 2), r"input of shape \(batch, 1\)"),
        ((3, 1), (3, 2), (2,), r"linear_bias must have shape \(2, 2\)"),
    ],
)
def test_three_dimensional_weight_rejects_shapes(input_shape, target_shape, bias_shape, message):
    arguments = torch.ones(input_shape), torch.ones(2, 2, 1), torch.zeros(target_shape).long()
    with pytest.raises(RuntimeError):
        F.linear_cross_entropy(*arguments, linear_bias=torch.ones(bias_shape))
    with pytest.raises(ValueError, match=message):
        drop_ins.linear_cross_entropy(*arguments, linear_bias=torch.ones(bias_shape))


@pytest.mark.parametrize("autocast", [False, True])
def test_three_dimensional_weight_does_not_round_logits(autocast):
    # The logits are 257 and 256, which are equal in bfloat16.
    weight = torch.tensor([[[256, 1]], [[256, 0]]], dtype=torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast):
        loss = drop_ins.linear_cross_entropy(weight.new_ones(1, 2), weight, torch.tensor([[1]]))
    assert_close(loss, torch.tensor(1.3132617).to(torch.float32 if autocast else torch.bfloat16))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_unbatched_linear_input(reduction):
    arguments = (
        draw_uniform(3).requires_grad_(),
        draw_uniform(4, 3).requires_grad_(),
        torch.tensor([2]),
    )
    # PyTorch's own backward and smoothing fail for a target of shape (1,).
    assert_close(*(m.linear_cross_entropy(*arguments, reduction=reduction) for m in (drop_ins, F)))
    options = {"reduction": reduction, "label_smoothing": torch.tensor(0.25)}
    assert_matches_pytorch("linear_cross_entropy", *arguments[:2], torch.tensor(2), **options)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("CrossEntropyLoss", [draw_uniform(3)]),
        ("BCEWithLogitsLoss", [draw_uniform(3)]),
        ("BCELoss", []),
        ("LinearCrossEntropyLoss", [3, 3]),
    ],
)
def test_symbolic_trace(name, arguments):
    module = getattr(drop_ins, name)(*arguments).double()
    traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module)))
    z, target = draw_uniform(5, 3).requires_grad_(), draw_uniform(3, 5).T.flip(0)
    assert_close(
        compute_loss_and_grads(traced, z, target),
        compute_loss_and_grads(module, z, target),
        rtol=0,
        atol=0,
    )
