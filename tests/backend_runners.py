"""One runner per backend, with a common interface that takes and returns NumPy arrays.

`compute_loss_and_grad` returns the loss and its gradient with respect to the argument `wrt` (an
index or a keyword). If `raises_on_invalid_value` is false, an invalid value produces NaN.
"""

import ml_dtypes
import numpy as np

import crossent as ce

bfloat16 = ml_dtypes.bfloat16


def _convert_arguments(convert_array, arguments, options):
    named_arguments = dict(enumerate(arguments)) | options
    return {
        key: convert_array(x) if isinstance(x, np.ndarray) else x
        for key, x in named_arguments.items()
    }


def _call_with_arguments(function, named_arguments):
    options = {key: x for key, x in named_arguments.items() if isinstance(key, str)}
    return function(*(x for key, x in named_arguments.items() if key not in options), **options)


class NumPyRunner:
    raises_on_invalid_value, has_autodiff = True, False

    def compute_loss(self, function, *arguments, **options):
        return np.asarray(function(*arguments, **options))

    def compute_loss_and_grad(self, function, *arguments, wrt=0, **options):
        loss, gradient = ce.value_and_grad(function)(*arguments, **options)
        return np.asarray(loss), gradient


def to_tensor(array):
    import torch

    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16).copy(order="K")).view(torch.bfloat16)
    return torch.from_numpy(array.copy(order="K"))


def from_tensor(tensor):
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).cpu().numpy().view(bfloat16)
    return tensor.detach().cpu().numpy()


class TorchAutogradRunner:
    raises_on_invalid_value, has_autodiff = True, True
    convert_array = staticmethod(to_tensor)

    def compute_loss(self, function, *arguments, **options):
        return from_tensor(
            _call_with_arguments(
                function, _convert_arguments(self.convert_array, arguments, options)
            )
        )

    def compute_loss_and_grad(self, function, *arguments, wrt=0, grad_output=1.0, **options):
        named_arguments = _convert_arguments(self.convert_array, arguments, options)
        named_arguments[wrt].requires_grad_()
        loss = _call_with_arguments(function, named_arguments)
        loss.backward(loss.new_tensor(grad_output).expand(loss.shape))
        return from_tensor(loss), from_tensor(named_arguments[wrt].grad)


class TorchFuncRunner:
    """Under torch.func the formulas run as array operations."""

    raises_on_invalid_value, has_autodiff = False, True

    def compute_loss(self, function, *arguments, **options):
        return self.compute_loss_and_grad(function, *arguments, **options)[0]

    def compute_loss_and_grad(self, function, *arguments, wrt=0, grad_output=1.0, **options):
        import torch

        named_arguments = _convert_arguments(to_tensor, arguments, options)
        loss, vjp_function = torch.func.vjp(
            lambda x: _call_with_arguments(function, named_arguments | {wrt: x}),
            named_arguments[wrt],
        )
        (gradient,) = vjp_function(
            to_tensor(np.array(grad_output)).to(loss.dtype).expand(loss.shape)
        )
        return from_tensor(loss), from_tensor(gradient)


def select_jax_precision(*arrays):
    """Return a context that enables 64-bit JAX only if one of `arrays` is float64."""
    import jax

    return jax.enable_x64(any(getattr(x, "dtype", None) == np.float64 for x in arrays))


class JaxRunner:
    raises_on_invalid_value, has_autodiff = False, True

    def compute_loss(self, function, *arguments, **options):
        import jax

        with select_jax_precision(*arguments, *options.values()):
            return np.asarray(
                _call_with_arguments(
                    function, _convert_arguments(jax.numpy.asarray, arguments, options)
                )
            )

    def compute_loss_and_grad(self, function, *arguments, wrt=0, grad_output=1.0, **options):
        import jax

        named_arguments = dict(enumerate(arguments)) | options
        array_keys = [key for key, x in named_arguments.items() if isinstance(x, np.ndarray)]

        @jax.jit
        def evaluate_vjp(*arrays):
            traced_arguments = named_arguments | dict(zip(array_keys, arrays, strict=True))
            loss, vjp_function = jax.vjp(
                lambda x: _call_with_arguments(function, traced_arguments | {wrt: x}),
                traced_arguments[wrt],
            )
            return loss, vjp_function(jax.numpy.full(loss.shape, grad_output, loss.dtype))[0]

        with select_jax_precision(*named_arguments.values()):
            return tuple(
                map(np.asarray, evaluate_vjp(*(named_arguments[key] for key in array_keys)))
            )


def mock_cuda_dispatch():
    """Dispatch CPU tensors to the Triton kernels. The import is lazy because it loads Triton."""
    import mock_gpu

    return mock_gpu.mock_cuda_dispatch()


class TritonInterpreterRunner(TorchAutogradRunner):
    raises_on_invalid_value = False

    def compute_loss(self, *arguments, **options):
        with mock_cuda_dispatch(), np.errstate(all="ignore"):
            return super().compute_loss(*arguments, **options)

    def compute_loss_and_grad(self, *arguments, **options):
        with mock_cuda_dispatch(), np.errstate(all="ignore"):
            return super().compute_loss_and_grad(*arguments, **options)


class CudaRunner(TorchAutogradRunner):
    raises_on_invalid_value = False

    def convert_array(self, array):
        return to_tensor(array).cuda()


BACKENDS = {
    "numpy": NumPyRunner(),
    "torch": TorchAutogradRunner(),
    "torch.func": TorchFuncRunner(),
    "jax": JaxRunner(),
    "triton": TritonInterpreterRunner(),
    "cuda": CudaRunner(),
}
