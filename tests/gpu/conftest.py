import numpy as np
import pytest
import torch
import triton


@pytest.fixture
def device():
    """The GPU, or the CPU with its tensors sent to Triton's interpreter."""
    if triton.knobs.runtime.interpret:
        from mock_gpu import mock_cuda_dispatch

        with mock_cuda_dispatch(), np.errstate(all="ignore"):
            yield "cpu"
    elif torch.cuda.is_available():
        yield "cuda"
    else:
        pytest.skip("needs a GPU or TRITON_INTERPRET=1")
