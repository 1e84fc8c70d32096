"""Every loss with its derivatives, written once for all backends against `FormulaContext`."""

from collections.abc import Callable
from typing import NamedTuple

from crossent._formulas import cross_entropy, divergence, probabilities, sharding, sigmoid
from crossent._formulas.context import FormulaContext, FormulaResult


class Formula(NamedTuple):
    evaluate: Callable[[FormulaContext], FormulaResult]
    # The operands with analytic gradients, the prediction first. They set the compute dtype.
    inputs: tuple[str, ...]
    # Whether a row's weight in the mean depends on its target.
    has_target_weights: bool = False


# Programs saved with torch.export store these keys.
FORMULAS = {
    "softmax_cross_entropy": Formula(cross_entropy.softmax_cross_entropy, ("logits",), True),
    "sharded_cross_entropy": Formula(sharding.sharded_cross_entropy, ("logits",), True),
    "counted_rows": Formula(cross_entropy.count_rows, ("logits",), True),
    "token_statistics": Formula(cross_entropy.token_statistics, ("logits",)),
    "softmax_entropy": Formula(divergence.softmax_entropy, ("logits",)),
    "softmax_kl": Formula(divergence.softmax_kl, ("logits", "target_logits")),
    "sigmoid_cross_entropy": Formula(sigmoid.sigmoid_cross_entropy, ("logits",)),
    "sigmoid_quadratic": Formula(sigmoid.sigmoid_quadratic, ("logits",)),
    "sigmoid_sparsity_penalty": Formula(sigmoid.sigmoid_sparsity_penalty, ("logits",)),
    "entropy": Formula(probabilities.entropy, ("p",)),
    "cross_entropy": Formula(probabilities.cross_entropy, ("q", "p")),
    "kl_divergence": Formula(probabilities.kl_divergence, ("q", "p")),
    "log_loss": Formula(probabilities.log_loss, ("q",)),
    "binary_cross_entropy": Formula(probabilities.binary_cross_entropy, ("q", "p")),
}
