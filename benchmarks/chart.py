"""Draw the README's speed chart from the output of core.py.

Usage: python benchmarks/core.py | python benchmarks/chart.py docs/images/speed.png
"""

import sys

from matplotlib.figure import Figure

SERIES = {
    "NumPy over the fastest peer": "NumPy, against the fastest of PyTorch, torch.compile and optax",
    "autograd over eager or compiled": "PyTorch autograd, against the faster of eager and compiled",
    "JAX over optax": "JAX, against optax",
}


def main(output_path):
    lines = sys.stdin.read().partition("Speed-ups")[2].splitlines()
    header, _, *rows, _ = (line.strip("| ").split(" | ") for line in lines if line.startswith("|"))
    figure = Figure(figsize=(7.5, 5), dpi=110, layout="constrained")
    axes = figure.subplots()
    for offset, (column, label) in zip((-0.28, 0, 0.28), SERIES.items(), strict=True):
        ratios = [float(row[header.index(column)].rstrip("×")) for row in rows]
        bars = axes.barh([i + offset for i in range(len(rows))], ratios, 0.26, label=label)
        axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.axvline(1, color="lightgrey", linewidth=0.8, zorder=0)
    axes.margins(x=0.08)
    axes.set_xlabel("Times as fast: loss and gradient, float32, two cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", frameon=False, fontsize=9)
    figure.savefig(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
