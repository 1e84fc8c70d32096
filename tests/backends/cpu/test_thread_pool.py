"""Thread counts, concurrent callers and fork."""

import inspect
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import crossent as ce
from crossent._backends.cpu.runtime import thread_count as thread_limits

loss_and_gradient = ce.value_and_grad(ce.softmax_cross_entropy)
SETUP = """
import os, threading
logits = np.random.default_rng(0).standard_normal((2000, 500), np.float32)
labels = logits.argmax(1)
def count_workers():
    return sum(thread.name == "crossent" for thread in threading.enumerate())
"""
requires_two_cores = pytest.mark.skipif(
    thread_limits.get_usable_core_count() < 2, reason="requires two cores"
)
requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")


@contextmanager
def record_kernel_threads(min_thread_count):
    """Yield the IDs of the threads that call a loss kernel.

    Each call blocks until `min_thread_count` threads are inside the kernel, so that one thread
    cannot claim all blocks. The imports are local because a subprocess runs this source too.
    """
    import ctypes
    import threading
    from types import SimpleNamespace
    from unittest.mock import patch

    from crossent._backends.cpu import get_program
    from crossent._backends.cpu.runtime import plan

    thread_ids, can_proceed, compile_kernel = set(), threading.Event(), plan.compile_kernel
    callbacks = []

    def compile_recording_kernel(spec):
        kernel = compile_kernel(spec)

        @ctypes.CFUNCTYPE(None, ctypes.c_int64)
        def record_and_run(args_address):
            thread_ids.add(threading.get_ident())
            if len(thread_ids) < min_thread_count:
                can_proceed.wait(timeout=30)
            can_proceed.set()
            kernel.ctypes(args_address)

        callbacks.append(record_and_run)
        address = ctypes.cast(record_and_run, ctypes.c_void_p).value
        return kernel if spec.weights_only else SimpleNamespace(address=address)

    get_program.cache_clear()
    try:
        with patch.object(plan, "compile_kernel", compile_recording_kernel):
            yield thread_ids
    finally:
        # The cached programs hold the addresses of `callbacks`.
        get_program.cache_clear()


@pytest.mark.parametrize("shape", [(50_000, 10), (999, 1001), (1, 1_000_003)])
def test_results_are_bitwise_equal_for_any_thread_count(monkeypatch, shape):
    rng = np.random.default_rng(0)
    logits, sample_weight = rng.standard_normal(shape), rng.random(shape[0])
    monkeypatch.setattr(thread_limits, "get_usable_core_count", lambda: 64)

    def evaluate(thread_count):
        monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
        with record_kernel_threads(thread_count) as thread_ids:
            result = loss_and_gradient(logits, logits.argmax(1), sample_weight=sample_weight)
        return *result, len(thread_ids)

    expected_loss, expected_gradient, actual_thread_count = evaluate(1)
    assert actual_thread_count == 1
    for thread_count in (2, 3, 5, 7):
        loss, gradient, actual_thread_count = evaluate(thread_count)
        # Different workers may join each stage of a split row.
        assert actual_thread_count >= thread_count
        assert loss == expected_loss
        assert_array_equal(gradient, expected_gradient)


def test_concurrent_callers_get_their_own_results():
    inputs = np.random.default_rng(0).standard_normal((6, 300, 400), np.float32)
    labels = np.arange(300)
    expected = [loss_and_gradient(logits, labels) for logits in inputs]

    def matches_expected(index):
        loss, gradient = loss_and_gradient(inputs[index], labels)
        return loss == expected[index][0] and (gradient == expected[index][1]).all()

    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(matches_expected, list(range(6)) * 150))


@requires_two_cores
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="requires CPU affinity")
def test_worker_count_respects_environment_pytorch_and_affinity_limits(run_script):
    script = """
        import torch
        cores = os.sched_getaffinity(0)
        def print_worker_count(logits):
            ce.softmax_cross_entropy(logits, labels)
            print(count_workers())
        print_worker_count(logits)
        del os.environ["OMP_NUM_THREADS"]
        torch.set_num_threads(1)
        print_worker_count(torch.from_numpy(logits))
        os.sched_setaffinity(0, sorted(cores)[:1])
        print_worker_count(logits)
        os.sched_setaffinity(0, sorted(cores)[:2])
        print_worker_count(logits)
        print(torch.get_num_threads())
    """
    assert run_script(SETUP, script, OMP_NUM_THREADS="1") == ["0", "0", "0", "1", "1"]


@requires_two_cores
@requires_fork
def test_fork_after_pytorch_while_another_thread_uses_the_pool(run_script):
    script = """
        import torch
        tensor, targets = torch.from_numpy(logits), torch.from_numpy(labels)
        (tensor @ tensor.T).exp().sum()
        expected = ce.softmax_cross_entropy(logits, labels)
        ce.softmax_cross_entropy(tensor, targets)
        def evaluate_forever():
            while True:
                ce.softmax_cross_entropy(logits, labels)
        threading.Thread(target=evaluate_forever, daemon=True).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                losses = tuple(ce.softmax_cross_entropy(x, labels).item() for x in (logits, tensor))
                os._exit(losses != (expected, expected) or count_workers() == 0)
            print(os.waitpid(child, 0)[1])
    """
    assert run_script(SETUP, script) == ["0"] * 5


@requires_two_cores
@requires_fork
def test_first_tensor_call_in_a_child_forked_after_pytorch_started_threads(run_script):
    script = """
        import torch
        tensor = torch.from_numpy(logits)
        (tensor @ tensor.T).exp().sum()
        if (child := os.fork()) == 0:
            loss = ce.softmax_cross_entropy(tensor, torch.from_numpy(labels)).item()
            os._exit(int(loss != ce.softmax_cross_entropy(logits, labels)))
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(SETUP, script) == ["0"]


@requires_two_cores
@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's threads are used only on Linux")
def test_tensors_run_on_pytorch_threads_without_changing_their_count(run_script):
    recorder = "from contextlib import contextmanager\n" + inspect.getsource(record_kernel_threads)
    script = """
        import torch
        torch.set_num_threads(3)
        with record_kernel_threads(3) as thread_ids:
            loss = ce.softmax_cross_entropy(torch.from_numpy(logits), labels).item()
        print(len(thread_ids), count_workers(), torch.get_num_threads())
        print(loss == ce.softmax_cross_entropy(logits, labels))
    """
    assert run_script(SETUP, recorder, script) == ["3", "0", "3", "True"]
