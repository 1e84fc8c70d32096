"""Derive, with SymPy, the loss whose gradient with respect to the logit z is a − y."""

from typing import NamedTuple

import sympy

z, a, y = sympy.symbols("z a y")

ACTIVATIONS = {
    "sigmoid": 1 / (1 + sympy.exp(-z)),
    "tanh": sympy.tanh(z),
    "identity": z,
    "exp": sympy.exp(z),
}


class Step(NamedTuple):
    """One equation of a derivation.

    Attributes:
        explanation: The operation that produces the equation.
        left: The left-hand side as text.
        left_latex: The left-hand side as LaTeX.
        right: The right-hand side.

    Examples:
        >>> step = derive_loss("identity").steps[0]
        >>> step.left, step.right
        ('a', z)
    """

    explanation: str
    left: str
    left_latex: str
    right: sympy.Expr


class Derivation(NamedTuple):
    """The result of `derive_loss`.

    Attributes:
        steps: The equations, in order.
        loss: The loss, in the symbols a and y.

    Examples:
        >>> len(derive_loss("identity").steps)
        7
    """

    steps: list[Step]
    loss: sympy.Expr


def derive_loss(activation: str = "sigmoid") -> Derivation:
    """Derive the loss L(a, y) that has ∂L/∂z = a − y for the output a = activation(z).

    L = ∫ (a − y)/(∂a/∂z) da, up to a term in y. The result is verified by differentiation.

    Args:
        activation: "sigmoid", "tanh", "identity" or "exp".

    Returns:
        The steps and the loss, as SymPy expressions.

    Raises:
        ValueError: If `activation` is unknown.
        ArithmeticError: If the derived loss does not have the gradient a − y.

    Examples:
        >>> derive_loss("identity").loss
        a**2/2 - a*y
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}.")
    output = ACTIVATIONS[activation]
    derivative = _rewrite_in_output(sympy.diff(output, z), output)
    # By the chain rule, ∂L/∂a · ∂a/∂z = a − y.
    output_gradient = (a - y) / derivative
    fractions = sympy.apart(output_gradient, a)
    integral = sum(sympy.integrate(term, a) for term in fractions.as_ordered_terms())
    loss = _make_logarithms_real(integral, interior_point=output.subs(z, 0))
    # Differentiate in z, so that the check is independent of `derivative`.
    gradient = sympy.diff(loss.subs(a, output), z)
    verified_gradient = sympy.expand(_rewrite_in_output(gradient, output))
    if verified_gradient != a - y:
        raise ArithmeticError(f"The derived loss has the gradient {verified_gradient}, not a - y.")

    da_dz, dl_da, dl_dz = (
        _format_partial_derivative("a", "z"),
        _format_partial_derivative("L", "a"),
        _format_partial_derivative("L", "z"),
    )
    steps = [
        Step("Start from the activation", "a", "a", output),
        Step("Write its slope in terms of a", *da_dz, derivative),
        Step("Ask for a gradient that is the error itself", *dl_dz, a - y),
        Step("Solve the chain rule for the slope in a", *dl_da, output_gradient),
        Step("Split it into partial fractions", *dl_da, fractions),
        Step("Integrate, up to a term in y alone", "L", "L", loss),
        Step("Check by differentiating back in z", *dl_dz, verified_gradient),
    ]
    return Derivation(steps, loss)


def _format_partial_derivative(numerator: str, denominator: str) -> tuple[str, str]:
    return (
        f"∂{numerator}/∂{denominator}",
        rf"\frac{{\partial {numerator}}}{{\partial {denominator}}}",
    )


def _rewrite_in_output(expression: sympy.Expr, output: sympy.Expr) -> sympy.Expr:
    # Two solutions differ by iπ, a period of the activation, so either is valid.
    logit = sympy.solve(sympy.Eq(a, output.rewrite(sympy.exp)), z)[0]
    return sympy.simplify(expression.rewrite(sympy.exp).subs(z, logit))


def _make_logarithms_real(integral: sympy.Expr, interior_point: sympy.Expr) -> sympy.Expr:
    """Replace SymPy's ln u with ln|u|. The sign of u is constant on the activation's range."""

    def take_log_magnitude(u: sympy.Expr) -> sympy.Expr:
        # A constant factor of u only adds a term in y.
        return sympy.log(sympy.sign(u.subs(a, interior_point)) * u.primitive()[1])

    return integral.replace(sympy.log, take_log_magnitude)
