"""Timing, memory measurement and table output for the CPU benchmarks."""

import argparse
import math
import statistics
import time
import zlib
from pathlib import Path

import numpy as np

ROUNDS = 7
ROUND_SECONDS = 0.04
# Long enough for the previous implementation's threads to stop spinning.
PAUSE_SECONDS = 0.02


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("filters", nargs="*", default=[""], help="substrings of the case names")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def select_cases(cases, arguments):
    """Yield each selected case's name, builder and independently seeded random generator."""
    for name, build in cases.items():
        if any(substring in name for substring in arguments.filters):
            yield name, build, np.random.default_rng([arguments.seed, zlib.crc32(name.encode())])


def measure_seconds_per_call(function):
    """Time calls for ROUND_SECONDS after a warm-up call, or only that call if it takes longer."""
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    function()
    if (elapsed := time.perf_counter() - start) > ROUND_SECONDS:
        return elapsed
    call_count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        function()
        call_count += 1
    return elapsed / call_count


def measure_median_times(implementations, rounds=ROUNDS):
    """Return each implementation's median seconds per call, over alternating rounds.

    An implementation in another process times itself, through its `measure_round` method.
    """
    times = {name: [] for name in implementations}
    for _ in range(rounds):
        for name, implementation in implementations.items():
            is_remote = hasattr(implementation, "measure_round")
            times[name].append(
                implementation.measure_round()
                if is_remote
                else measure_seconds_per_call(implementation)
            )
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def check_agreement(implementations, tolerance=2e-3):
    """Compare the implementations' result tuples. `tolerance` allows for the peers' rounding."""
    expected = None
    for name, implementation in implementations.items():
        results = [np.asarray(result) for result in implementation()]
        expected = expected or results
        for result, expected_result in zip(results, expected, strict=True):
            if (
                not np.abs(result - expected_result).max()
                <= tolerance * np.abs(expected_result).max()
            ):
                raise AssertionError(f"{name} disagrees with {next(iter(implementations))}")


def geometric_mean(ratios):
    return math.exp(statistics.fmean(map(math.log, ratios)))


def format_milliseconds(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:,.0f}"


def format_shape(shape):
    return "×".join(f"{size:,}" for size in shape)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def measure_peak_bytes(function):
    """Return the peak increase of resident memory during a call. Linux only."""

    def read_status_kilobytes(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return int(next(line for line in lines if line.startswith(field)).split()[1])

    Path("/proc/self/clear_refs").write_text("5")
    initial_kilobytes = read_status_kilobytes("VmRSS")
    function()
    return 1024 * (read_status_kilobytes("VmHWM") - initial_kilobytes)
