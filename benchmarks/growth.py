"""How time and peak memory grow from 10 million elements to ten times as many. Linux only.

Both sizes exceed the caches. Usage: python benchmarks/growth.py [--seed N] [TEXT ...]
"""

import numpy as np
from harness import (
    format_milliseconds,
    measure_median_times,
    measure_peak_bytes,
    parse_arguments,
    print_header,
    print_row,
    select_cases,
)
from sweep import bind_options, create_numpy_step, create_torch_step
from sweep_cases import CASES

ELEMENT_COUNT = 10_000_000


def repeat_array(array, factor, axis):
    """Repeat `array` `factor` times along `axis`, keeping its layout."""
    result = np.concatenate([array] * factor, axis)
    if array.flags.c_contiguous:
        return result
    return np.asfortranarray(result) if array.flags.f_contiguous else result.repeat(2, 1)[:, ::2]


def enlarge_case(case, factor):
    """Multiply the row count by `factor`, or the class count if there is only one row."""
    first, *others = case.arrays
    if len(first) == 1:
        return case._replace(arrays=[repeat_array(first, factor, 1), *others])
    arrays = [repeat_array(x, factor, 0) if len(x) == len(first) else x for x in case.arrays]
    return case._replace(arrays=arrays)


def measure_case(case):
    """Return each interface's seconds and peak bytes."""
    steps = {
        "NumPy": create_numpy_step(case),
        "PyTorch": create_torch_step(case, bind_options(case, case.crossent_loss)),
    }
    seconds = measure_median_times(steps, rounds=3)
    return {name: (seconds[name], measure_peak_bytes(step)) for name, step in steps.items()}


def main():
    rows = []
    for name, build, rng in select_cases(CASES, parse_arguments(__doc__)):
        case = build(rng)
        factor = -(-ELEMENT_COUNT // case.arrays[0].size)
        small, large = (
            measure_case(enlarge_case(case, factor)),
            measure_case(enlarge_case(case, 10 * factor)),
        )
        for interface, (seconds, peak) in large.items():
            peak_ratio = peak / (10 * factor * case.arrays[0].nbytes)
            rows.append((seconds / small[interface][0], name, interface, seconds, peak_ratio))
    columns = "Case", "Interface", "Milliseconds", "Growth of time", "Peak over the input's size"
    print_header("At ten times the size, worst first", *columns)
    for growth, name, interface, seconds, peak_ratio in sorted(rows, reverse=True):
        print_row(
            name, interface, format_milliseconds(seconds), f"{growth:.1f}×", f"{peak_ratio:.2f}"
        )


if __name__ == "__main__":
    main()
