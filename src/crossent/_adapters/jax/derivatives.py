"""The formulas with their analytic gradients as a `custom_jvp`. Autodiff would lose the tails."""

from functools import partial

import jax
from jax.custom_derivatives import SymbolicZero

from crossent._adapters.jax import kernels
from crossent._adapters.jax.call_spec import CallSpec, Operands, strip_operands
from crossent._backends import array_api
from crossent._call import Array, LossCall
from crossent._formulas import FORMULAS
from crossent._formulas.context import get_gradient_name


def evaluate_rows(call: LossCall) -> tuple[Array, Array, Array]:
    """Return each row's loss, its weight, and whether it has an invalid value."""
    return _evaluate(strip_operands(call), (), call.operands)[:3]


def get_nonzero_tangents(tangents: Operands) -> Operands:
    return {name: x for name, x in tangents.items() if not isinstance(x, SymbolicZero)}


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _evaluate(
    spec: CallSpec, derivative_names: tuple[str, ...], operands: Operands
) -> array_api.Evaluation:
    return kernels.evaluate(spec, derivative_names, operands)


def _evaluate_jvp(
    spec: CallSpec,
    derivative_names: tuple[str, ...],
    primals: tuple[Operands],
    tangents: tuple[Operands],
) -> tuple[array_api.Evaluation, array_api.Evaluation]:
    """The loss has analytic gradients in the formula's inputs. Autodiff computes the rest."""
    (operands,), nonzero_tangents = primals, get_nonzero_tangents(tangents[0])
    analytic_names = [name for name in FORMULAS[spec.formula].inputs if name in nonzero_tangents]
    output_names = tuple(
        dict.fromkeys([*derivative_names, *map(get_gradient_name, analytic_names)])
    )
    result = _evaluate(spec, output_names, operands)
    other_tangents = {name: x for name, x in nonzero_tangents.items() if name not in analytic_names}
    tangent = _compute_autodiff_tangent(spec, (), operands, other_tangents)
    for name in analytic_names:
        product = (
            result.outputs[output_names.index(get_gradient_name(name))] * nonzero_tangents[name]
        )
        product = product if spec.axis is None else product.sum(spec.axis)
        tangent = tangent._replace(loss=tangent.loss + array_api.mask_ignored_rows(result, product))
    if derivative_names:
        second_order = _compute_autodiff_tangent(spec, derivative_names, operands, nonzero_tangents)
        tangent = tangent._replace(outputs=second_order.outputs)
    return result._replace(outputs=result.outputs[: len(derivative_names)]), tangent


def _compute_autodiff_tangent(
    spec: CallSpec, derivative_names: tuple[str, ...], operands: Operands, tangents: Operands
) -> array_api.Evaluation:
    """Only this evaluation has the masks that autodiff needs, because they take extra passes."""

    def run_formula(primals: Operands) -> array_api.Evaluation:
        call = spec.bind_operands(operands | primals)
        return array_api.evaluate(call, derivative_names, is_differentiated=True)

    primals = {name: operands[name] for name in tangents}
    return jax.jvp(run_formula, (primals,), (tangents,))[1]  # type: ignore[no-any-return]


_evaluate.defjvp(_evaluate_jvp, symbolic_zeros=True)
