"""Derive the loss whose gradient is a - y.

For the chosen output activation, SymPy solves the chain rule, splits the result into partial
fractions, integrates it, and checks the loss by differentiating back.
"""

import argparse

from crossent.cli._report import Report

_LOSS_NAMES = {
    "sigmoid": "the cross-entropy",
    "tanh": "the cross-entropy for targets from -1 to 1",
    "identity": "the quadratic cost, less a term in y alone",
    "exp": "the Poisson loss",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "activation",
        nargs="?",
        default="sigmoid",
        choices=_LOSS_NAMES,
        help="the output unit (default: sigmoid)",
    )
    parser.add_argument("--latex", action="store_true", help="print an align* block of LaTeX")


def run_command(arguments: argparse.Namespace) -> Report:
    import sympy

    from crossent.networks.derivation import derive_loss

    derivation = derive_loss(arguments.activation)
    steps = [
        {
            "explanation": step.explanation,
            "text": f"{step.left} = {step.right}",
            "latex": f"{step.left_latex} = {sympy.latex(step.right, ln_notation=True)}",
        }
        for step in derivation.steps
    ]
    if arguments.latex:
        lines = (rf"{s['latex'].replace('=', '&=')} && \text{{{s['explanation']}}}" for s in steps)
        parts = [r"\begin{align*}", " \\\\\n".join(lines), r"\end{align*}"]
    else:
        parts = [f"{n}. {s['explanation']}:\n     {s['text']}" for n, s in enumerate(steps, 1)]
        parts.append(f"\nL is {_LOSS_NAMES[arguments.activation]}.")
    data = {"activation": arguments.activation, "loss": str(derivation.loss), "steps": steps}
    return Report(data, parts)
