"""A sparse autoencoder with scikit-learn's interface. Users' pickles name this module."""

from collections.abc import Callable
from functools import cache
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import OptimizeResult, minimize
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import ThreadpoolController

from crossent._api.gradients import value_and_grad
from crossent._api.losses import sigmoid_sparsity_penalty
from crossent.networks._estimators import FLOAT_DTYPES, restore_on_failure, validate_inputs
from crossent.networks.compiled._activations import apply_activation
from crossent.networks.model import (
    SIGMOID_COSTS,
    DivergenceError,
    Parameters,
    compute_layer_logits,
    initialize_parameters,
)

# The UFLDL tutorial's β and λ, for the quadratic cost on 784 pixels.
_BETA, _L2_PER_FEATURE = 3.0, 3e-3 / 784
# The quadratic cost's gradient has a factor σ′ ≤ ¼, so cross-entropy needs 4 times the penalties.
_PENALTY_SCALES = {"quadratic": 1, "cross-entropy": 4}

_Monitor = Callable[[dict[str, float]], object]


class SparseAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """An autoencoder with one sigmoid hidden layer and a sparsity penalty.

    L-BFGS minimises reconstruction + β·Σⱼ D(ρ‖ρ̂ⱼ) + (λ/2)·Σw². The reconstruction cost is summed
    over features and averaged over samples, and ρ̂ⱼ is unit j's mean activation. Data outside [0,
    1] is mapped into it by one affine transform for all features.

    Args:
        n_components: The number of hidden units.
        rho: ρ, the target mean activation of each unit.
        beta: β, the weight of the sparsity penalty. "auto" is 3 for the quadratic cost and 12 for
            cross-entropy.
        l2: λ, the weight decay. Unlike the classifier's, it is not divided by the sample count.
            "auto" is 0.003 or 0.012 for 784 features, and proportional to the feature count.
        loss: The reconstruction cost: "cross-entropy" or "quadratic".
        max_iter: The maximum number of L-BFGS iterations.
        random_state: The seed of the initial weights.

    Attributes:
        components_: The encoder's weights, of shape (n_components, n_features).
        coefs_, intercepts_: The weights and biases of the encoder and the decoder.
        beta_, l2_: The values of `beta` and `l2`, with "auto" resolved.
        data_range_: The input values that are mapped to 0 and 1.
        mean_activation_: ρ̂ on the training data, of shape (n_components,).
        history_: One dict per iteration, with "iteration" and "loss" (including the penalties).
        n_iter_: The number of iterations run.

    Raises:
        ValueError: From `fit`, if a parameter or `X` is invalid. The constructor validates
            nothing.
        DivergenceError: From `fit`, if training diverges.

    Examples:
        >>> X = np.eye(4)
        >>> model = SparseAutoencoder(2, max_iter=5, random_state=0).fit(X)
        >>> model.components_.shape
        (2, 4)
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "rho": [Interval(Real, 0, 1, closed="neither")],
        "beta": [Interval(Real, 0, None, closed="left"), StrOptions({"auto"})],
        "l2": [Interval(Real, 0, None, closed="left"), StrOptions({"auto"})],
        "loss": [StrOptions(set(SIGMOID_COSTS))],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        n_components: int = 196,
        rho: float = 0.1,
        beta: float | str = "auto",
        l2: float | str = "auto",
        loss: str = "cross-entropy",
        max_iter: int = 400,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.rho = rho
        self.beta = beta
        self.l2 = l2
        self.loss = loss
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: object = None,
        *,
        monitor: _Monitor | None = None,
    ) -> Self:
        """Train from new initial weights. If it raises, the estimator is unchanged.

        Args:
            X: Training data of shape (n_samples, n_features).
            y: Ignored.
            monitor: A callback that receives each iteration's `history_` record.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter or `X` is invalid.
            DivergenceError: If the objective overflows.

        Examples:
            >>> records = []
            >>> model = SparseAutoencoder(2, max_iter=1).fit(np.eye(4), monitor=records.append)
            >>> records[0]["iteration"]
            1
        """
        self._validate_params()
        with restore_on_failure(self):
            data = validate_data(self, X, dtype=FLOAT_DTYPES, order="C")
            self.data_range_ = min(float(data.min()), 0.0), max(float(data.max()), 1.0)
            inputs = self._scale_to_unit_range(data)
            # Rounding can move the extreme values outside [0, 1].
            inputs = inputs if inputs is data else inputs.clip(0, 1, out=inputs)
            feature_count, scale = data.shape[1], _PENALTY_SCALES[self.loss]
            self.beta_ = float(scale * _BETA if self.beta == "auto" else self.beta)
            self.l2_ = float(
                scale * _L2_PER_FEATURE * feature_count if self.l2 == "auto" else self.l2
            )
            sizes = feature_count, self.n_components, feature_count
            random_state = check_random_state(self.random_state)
            initial = initialize_parameters(sizes, "scaled", "sigmoid", random_state, data.dtype)
            (self.coefs_, self.intercepts_), self.history_ = self._minimize_objective(
                initial, inputs, monitor
            )
            self.n_iter_ = len(self.history_)
            self.mean_activation_ = self._apply_layer(0, inputs).mean(axis=0, dtype=np.float64)
        return self

    def transform(self, X: ArrayLike) -> NDArray[Any]:
        """Compute the hidden activations σ(x·W + b), where x is `X` scaled by `data_range_`.

        Args:
            X: Data of shape (n_samples, n_features).

        Returns:
            Activations in [0, 1], of shape (n_samples, n_components).

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.

        Examples:
            >>> SparseAutoencoder(2, max_iter=1).fit(np.eye(4)).transform(np.eye(4)).shape
            (4, 2)
        """
        return self._apply_layer(0, self._scale_to_unit_range(validate_inputs(self, X)))

    def inverse_transform(self, X: ArrayLike) -> NDArray[Any]:
        """Reconstruct data from hidden activations, in the units of the training data.

        Args:
            X: Activations of shape (n_samples, n_components).

        Returns:
            The reconstruction, of shape (n_samples, n_features).

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.

        Examples:
            >>> model = SparseAutoencoder(2, max_iter=1).fit(np.eye(4))
            >>> model.inverse_transform([[0.1, 0.9]]).shape
            (1, 4)
        """
        check_is_fitted(self)
        code, (low, high) = check_array(X, dtype=FLOAT_DTYPES), self.data_range_
        if code.shape[1] != (unit_count := self._n_features_out):
            raise ValueError(f"X has {code.shape[1]} columns, but n_components={unit_count}.")
        return np.asarray(self._apply_layer(1, code) * (high - low) + low)

    @property
    def components_(self) -> NDArray[Any]:
        """The encoder's weights, of shape (n_components, n_features)."""
        return np.transpose(self.coefs_[0])

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _scale_to_unit_range(self, data: NDArray[Any]) -> NDArray[Any]:
        low, high = self.data_range_
        return data if (low, high) == (0, 1) else np.asarray((data - low) / (high - low))

    def _apply_layer(self, index: int, inputs: NDArray[Any]) -> NDArray[Any]:
        logits = compute_layer_logits(inputs, self.coefs_[index], self.intercepts_[index])
        return apply_activation("sigmoid", logits)

    def _minimize_objective(
        self, initial: Parameters, inputs: NDArray[Any], monitor: _Monitor | None
    ) -> tuple[Parameters, list[dict[str, float]]]:
        history: list[dict[str, float]] = []
        blas = _get_blas_libraries()
        original_thread_limits = blas.info()

        def evaluate_objective(flat: NDArray[Any]) -> tuple[float, NDArray[Any]]:
            with (
                blas.limit(limits=original_thread_limits),
                np.errstate(over="ignore", invalid="ignore"),
            ):
                cost, gradient = self._compute_cost_and_gradient(
                    _unflatten_parameters(flat, initial), inputs
                )
            if not np.isfinite(cost):
                raise DivergenceError(
                    "Training diverged: the cost overflowed. Most likely beta or l2 is too large."
                )
            return cost, _flatten_parameters(gradient)

        def record_iteration(intermediate_result: OptimizeResult) -> None:
            history.append({"iteration": len(history) + 1, "loss": float(intermediate_result.fun)})
            if monitor:
                monitor(history[-1])

        options = {"maxiter": self.max_iter, "maxfun": np.inf}
        # SciPy bundles a second BLAS, whose idle threads would spin on the cores that NumPy uses.
        with blas.limit(limits=1):
            result = minimize(
                evaluate_objective,
                _flatten_parameters(initial),
                jac=True,
                method="L-BFGS-B",
                callback=record_iteration,
                options=options,
            )
        return _unflatten_parameters(result.x, initial), history

    def _compute_cost_and_gradient(
        self, parameters: Parameters, inputs: NDArray[Any]
    ) -> tuple[float, Parameters]:
        (encoder, decoder), (code_bias, output_bias) = parameters
        code_logits = compute_layer_logits(inputs, encoder, code_bias)
        sparsity, sparsity_gradient = value_and_grad(sigmoid_sparsity_penalty)(
            code_logits, rho=self.rho
        )
        code = apply_activation("sigmoid", code_logits)
        reconstruction, output_deltas = value_and_grad(SIGMOID_COSTS[self.loss])(
            compute_layer_logits(code, decoder, output_bias), inputs, divisor=len(inputs)
        )
        beta, l2 = self.beta_, self.l2_
        # In place, because allocating arrays of this size takes longer than the arithmetic.
        code_deltas = output_deltas @ decoder.T
        code_deltas *= code
        code_deltas *= 1 - code
        code_deltas += np.multiply(sparsity_gradient, beta, out=sparsity_gradient)
        weight_square_sum = sum(
            np.square(matrix, dtype=np.float64).sum() for matrix in parameters.weights
        )
        # A vector-matrix product is faster than `sum(axis=0)`.
        ones = np.ones(len(inputs), inputs.dtype)
        return float(reconstruction) + beta * float(
            sparsity
        ) + l2 / 2 * weight_square_sum, Parameters(
            [inputs.T @ code_deltas + l2 * encoder, code.T @ output_deltas + l2 * decoder],
            [ones @ code_deltas, ones @ output_deltas],
        )


@cache
def _get_blas_libraries() -> ThreadpoolController:
    """Return the loaded BLAS libraries. Cached, because the search is slower than a small fit."""
    return ThreadpoolController().select(user_api="blas")


def _flatten_parameters(parameters: Parameters) -> NDArray[Any]:
    return np.concatenate([array.ravel() for array in parameters.list_arrays()], dtype=np.float64)


def _unflatten_parameters(flat: NDArray[Any], template: Parameters) -> Parameters:
    segments = np.split(flat, np.cumsum([array.size for array in template.list_arrays()])[:-1])
    arrays = [
        x.reshape(a.shape).astype(a.dtype)
        for x, a in zip(segments, template.list_arrays(), strict=True)
    ]
    return Parameters(arrays[: len(template.weights)], arrays[len(template.weights) :])
