import os

import pytest
from backend_runners import BACKENDS
from hypothesis import HealthCheck, Phase, settings

# For the tests of sharding. JAX reads it when it is imported.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"

# Deterministic by default. CROSSENT_EXAMPLES > 16 runs more examples with random seeds.
EXAMPLE_COUNT = int(os.environ.get("CROSSENT_EXAMPLES", 16))
settings.register_profile(
    "crossent",
    max_examples=EXAMPLE_COUNT,
    derandomize=EXAMPLE_COUNT <= 16,
    # No shrinking: each new shape may compile a kernel, and the examples are already small.
    phases=[Phase.explicit, Phase.generate],
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("crossent")


# "triton" requires TRITON_INTERPRET=1 and a separate process, and "cuda" requires a GPU.
SELECTED_BACKENDS = os.environ.get("CROSSENT_BACKENDS", "numpy torch torch.func jax").split()


@pytest.fixture(params=SELECTED_BACKENDS, scope="session")
def backend(request):
    """Parametrize a test over the runners that CROSSENT_BACKENDS selects."""
    return BACKENDS[request.param]
