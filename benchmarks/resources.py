"""Start-up time and peak memory, each in a new process. Linux only."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from harness import print_header, print_row

FIRST_CALL_SCRIPT = """
import numpy as np, crossent as ce
ce.value_and_grad(ce.softmax_cross_entropy)(np.zeros((256, 1000), "f"), np.zeros(256, int))
"""
MEMORY_SCRIPT = """
import numpy as np, torch, torch.nn.functional as F, crossent as ce
from harness import measure_peak_bytes
def measure_ratio(row_count):
    z, other = (np.ones((row_count, 50_257), "f") for _ in range(2))
    y = np.ones(row_count, int)
    tensor, labels = torch.from_numpy(z).requires_grad_(), torch.from_numpy(y)
    return measure_peak_bytes(lambda: {}) / z.nbytes
measure_ratio(20)
print(measure_ratio(2048))
"""
STEPS = {
    "NumPy, value": "ce.softmax_cross_entropy(z, y)",
    "NumPy, value and gradient": "ce.value_and_grad(ce.softmax_cross_entropy)(z, y)",
    "PyTorch, value under no_grad": "torch.no_grad()(ce.softmax_cross_entropy)(tensor, labels)",
    "PyTorch, value and gradient": "ce.softmax_cross_entropy(tensor, labels).backward()",
    "`softmax_kl`": "ce.softmax_kl(tensor, target_logits=torch.from_numpy(other)).backward()",
    "`softmax_entropy`": "ce.softmax_entropy(tensor).backward()",
    "`F.cross_entropy`, for comparison": "F.cross_entropy(tensor, labels).backward()",
}


def measure_first_call_seconds(cache_directory):
    start = time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    subprocess.run([sys.executable, "-c", FIRST_CALL_SCRIPT], env=environment, check=True)
    return time.perf_counter() - start


def main():
    print_header("A whole process that imports crossent and makes one call", "Kernels", "Seconds")
    with tempfile.TemporaryDirectory() as cache_directory:
        print_row("not yet compiled", f"{measure_first_call_seconds(cache_directory):.2f}")
        times = [measure_first_call_seconds(cache_directory) for _ in range(5)]
        print_row("cached", f"{statistics.median(times):.2f}")
    print_header("Peak memory beyond the inputs at 2,048×50,257", "Call", "Times the logits' size")
    for name, step in STEPS.items():
        output = subprocess.check_output(
            [sys.executable, "-c", MEMORY_SCRIPT.format(step)], cwd=sys.path[0]
        )
        print_row(name, f"{float(output):.3f}")


if __name__ == "__main__":
    main()
