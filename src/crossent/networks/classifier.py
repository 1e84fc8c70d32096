"""A feed-forward classifier with scikit-learn's interface.

Users' pickles name this module and the estimator's attributes, including the private ones.
"""

from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, log_expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import _check_sample_weight, validate_data

from crossent.networks._divergence import check_divergence
from crossent.networks._estimators import FLOAT_DTYPES, restore_on_failure, validate_inputs
from crossent.networks._targets import encode_targets, get_classes, validate_targets
from crossent.networks.compiled.trainer import AdamState, OptimizerSettings, Trainer
from crossent.networks.model import (
    ACTIVATIONS,
    LOSSES,
    Examples,
    Network,
    Parameters,
    initialize_parameters,
)

_AUTO_LEARNING_RATES = {"adam": 1e-3, "sgd": 0.1}
_POSITIVE_INTEGER = Interval(Integral, 1, None, closed="left")


class NetworkClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A fully connected network with one output unit per class or label.

    It minimises the mean of L(logits, y) over the samples, plus λ/(2n)·Σw². L is summed over the
    outputs, and n is the total sample weight. float32 data trains in float32, and other dtypes in
    float64.

    Args:
        hidden_layer_sizes: Units in each hidden layer. `()` is softmax or logistic regression.
        activation: The hidden activation: "sigmoid", "tanh" or "relu".
        loss: "softmax" or "sigmoid" cross-entropy, or the "quadratic" cost of sigmoid outputs.
            For a multi-label target, "softmax" means "sigmoid".
        solver: "adam", or "sgd" without momentum.
        learning_rate: η. "auto" is 0.001 for Adam and 0.1 for SGD.
        batch_size: Samples per step.
        max_epochs: The maximum number of epochs.
        l2: λ, the weight decay.
        init: "scaled" draws weights with variance 1/fan_in (2/fan_in after a ReLU) and sets the
            biases to 0. "normal" draws both from N(0, 1).
        random_state: The seed of the initial weights, the shuffling and the validation split.
        early_stopping: Stop when the validation cost stops decreasing, and keep the best epoch.
        validation_fraction: The fraction of samples held out for early stopping.
        n_iter_no_change: Stop after this many consecutive epochs without improvement.
        tol: The minimum decrease of the validation cost that counts as an improvement.

    Attributes:
        classes_: The classes, in the order of `predict_proba`'s columns.
        coefs_, intercepts_: Each layer's weights (fan_in, units) and biases (units,).
        history_: One dict per epoch, with "epoch" and "loss", the mean cost of its batches
            without the L2 term. Early stopping adds "validation_loss" and "validation_accuracy".
        activation_, loss_, learning_rate_: The values used in training.
        n_iter_: The number of epochs run.
        best_epoch_: The epoch that early stopping kept, or None.

    Raises:
        ValueError: From `fit`, if a parameter or an argument is invalid. The constructor
            validates nothing.
        DivergenceError: From `fit`, if training diverges.

    Examples:
        >>> X, y = [[-1.0], [1.0]], ["cold", "hot"]
        >>> model = NetworkClassifier((), learning_rate=0.1, random_state=0).fit(X, y)
        >>> model.predict([[2.0]]).tolist()
        ['hot']
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", _POSITIVE_INTEGER],
        "activation": [StrOptions(set(ACTIVATIONS))],
        "loss": [StrOptions(set(LOSSES))],
        "solver": [StrOptions(set(_AUTO_LEARNING_RATES))],
        "learning_rate": [Interval(Real, 0, None, closed="neither"), StrOptions({"auto"})],
        "batch_size": [_POSITIVE_INTEGER],
        "max_epochs": [_POSITIVE_INTEGER],
        "l2": [Interval(Real, 0, None, closed="left")],
        "init": [StrOptions({"scaled", "normal"})],
        "random_state": ["random_state"],
        "early_stopping": ["boolean"],
        "validation_fraction": [Interval(Real, 0, 1, closed="neither")],
        "n_iter_no_change": [_POSITIVE_INTEGER],
        "tol": [Interval(Real, 0, None, closed="left")],
    }

    def __init__(
        self,
        hidden_layer_sizes: ArrayLike = (100,),
        activation: str = "relu",
        loss: str = "softmax",
        solver: str = "adam",
        learning_rate: float | str = "auto",
        batch_size: int = 64,
        max_epochs: int = 100,
        l2: float = 0.0,
        init: str = "scaled",
        random_state: int | np.random.RandomState | None = None,
        *,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.loss = loss
        self.solver = solver
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.l2 = l2
        self.init = init
        self.random_state = random_state
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train from new initial weights.

        If it raises before the first epoch ends, the estimator is unchanged. After that, the
        estimator has the parameters of the last completed epoch.

        Args:
            X: Training data of shape (n_samples, n_features).
            y: Classes of shape (n_samples,), or 0/1 indicators of shape (n_samples, n_labels).
            sample_weight: Non-negative weights of shape (n_samples,).

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter or an argument is invalid, or `y` has only one class.
            DivergenceError: If training diverges.

        Examples:
            >>> NetworkClassifier(max_epochs=3).fit(np.eye(2), [0, 1]).n_iter_
            3
        """
        for _ in self.iter_fit(X, y, sample_weight):
            pass
        return self

    def iter_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Iterator[dict[str, float]]:
        """Run `fit` as a generator. The estimator can predict between epochs.

        Args:
            X: Training data of shape (n_samples, n_features).
            y: Classes of shape (n_samples,), or 0/1 indicators of shape (n_samples, n_labels).
            sample_weight: Non-negative weights of shape (n_samples,).

        Yields:
            Each epoch's `history_` record.

        Raises:
            ValueError: In the same cases as `fit`, including `DivergenceError`.

        Examples:
            >>> model = NetworkClassifier(max_epochs=2)
            >>> [record["epoch"] for record in model.iter_fit(np.eye(2), [0, 1])]
            [1, 2]
        """
        with restore_on_failure(self):
            examples = self._prepare_examples(X, y, sample_weight, reset=True)
            if self.early_stopping:
                epochs = self._fit_with_early_stopping(examples)
            else:
                epochs = self._run_epochs(examples, self.max_epochs)
            first_record = next(epochs)
        yield first_record
        yield from epochs

    def _check_partial_fit_available(self) -> bool:
        if self.early_stopping:
            raise AttributeError("partial_fit requires early_stopping=False.")
        return True

    @available_if(_check_partial_fit_available)  # type: ignore[untyped-decorator]
    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train for one more epoch, continuing from the current optimiser state.

        The n in λ/(2n)·Σw² is the total weight of this call's samples. The method is unavailable if
        `early_stopping=True`.

        Args:
            X: Training data of shape (n_samples, n_features).
            y: Classes of shape (n_samples,), or 0/1 indicators of shape (n_samples, n_labels).
            classes: All classes, of shape (n_classes,). Required in the first call, unless `y`
                is multi-label or contains every class.
            sample_weight: Non-negative weights of shape (n_samples,).

        Returns:
            The updated estimator.

        Raises:
            ValueError: If an argument is invalid or inconsistent with the first call.
            DivergenceError: If the epoch diverges. The parameters are unchanged.

        Examples:
            >>> model = NetworkClassifier().partial_fit([[0.0]], [0], classes=[0, 1])
            >>> model.partial_fit([[1.0]], [1]).n_iter_
            2
        """
        reset = not self.__sklearn_is_fitted__()
        with restore_on_failure(self):
            next(
                self._run_epochs(
                    self._prepare_examples(X, y, sample_weight, reset=reset, classes=classes), 1
                )
            )
        return self

    def decision_function(self, X: ArrayLike) -> NDArray[Any]:
        """Compute the output logits, or for two classes the log-odds ln(p₁/p₀).

        Args:
            X: Data of shape (n_samples, n_features).

        Returns:
            Shape (n_samples,) for two classes, otherwise (n_samples, len(classes_)).

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.

        Examples:
            >>> model = NetworkClassifier(max_epochs=1).fit(np.eye(2), [0, 1])
            >>> model.decision_function(np.eye(2)).shape
            (2,)
        """
        logits = self._compute_logits(X)
        if self._multilabel or len(self.classes_) != 2:
            return logits
        negative_log_prob, positive_log_prob = self._compute_log_probabilities(logits).T
        return np.asarray(positive_log_prob - negative_log_prob)

    def predict_log_proba(self, X: ArrayLike) -> NDArray[Any]:
        """Compute ln `predict_proba(X)`, which stays finite where the probability underflows.

        Args:
            X: Data of shape (n_samples, n_features).

        Returns:
            Log-probabilities of shape (n_samples, len(classes_)).

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.

        Examples:
            >>> model = NetworkClassifier(max_epochs=1, random_state=0).fit(np.eye(2), [0, 1])
            >>> bool(np.isfinite(model.predict_log_proba([[1e6, 0.0]])).all())
            True
        """
        return self._compute_log_probabilities(self._compute_logits(X))

    def predict_proba(self, X: ArrayLike) -> NDArray[Any]:
        """Compute the probability of each class or label.

        For logits z it is softmax(z) under the softmax loss, σ(z)/Σσ(z) under the other losses, and
        σ(z) for multi-label targets.

        Args:
            X: Data of shape (n_samples, n_features).

        Returns:
            Probabilities of shape (n_samples, len(classes_)).

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.

        Examples:
            >>> model = NetworkClassifier(max_epochs=1).fit(np.eye(2), [0, 1])
            >>> model.predict_proba(np.eye(2)).sum(axis=1).round(6)
            array([1., 1.])
        """
        logits = self._compute_logits(X)
        return np.asarray(
            expit(logits) if self._multilabel else np.exp(self._compute_log_probabilities(logits))
        )

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the most probable class, or 1 for each label with probability above 0.5.

        Args:
            X: Data of shape (n_samples, n_features).

        Returns:
            Classes of shape (n_samples,), or 0/1 indicators of shape (n_samples, n_labels).

        Raises:
            ValueError: If the estimator is not fitted, or `X` is invalid.

        Examples:
            >>> model = NetworkClassifier(random_state=0).fit(np.eye(2), ["a", "b"])
            >>> model.predict(np.eye(2)).tolist()
            ['a', 'b']
        """
        logits = self._compute_logits(X)
        if self._multilabel:
            return (logits > 0).astype(self._label_dtype)
        return np.asarray(self.classes_[logits.argmax(axis=1)])

    def __sklearn_is_fitted__(self) -> bool:
        return bool(getattr(self, "n_iter_", 0))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _get_network(self) -> Network:
        """Return the fitted layers, which are sufficient for prediction."""
        return Network(Parameters(self.coefs_, self.intercepts_), self.activation_, self.loss_)

    def _compute_logits(self, X: ArrayLike) -> NDArray[Any]:
        inputs = validate_inputs(self, X)
        return self._get_network().compute_logits(inputs)

    def _compute_log_probabilities(self, logits: NDArray[Any]) -> NDArray[Any]:
        if self._multilabel:
            return np.asarray(log_expit(logits))
        return self._get_network().compute_log_probabilities(logits)

    def _prepare_examples(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        *,
        reset: bool,
        classes: ArrayLike | None = None,
    ) -> Examples:
        self._validate_params()
        dtype = FLOAT_DTYPES if reset else self.coefs_[0].dtype
        inputs, labels = validate_data(
            self, X, y, reset=reset, dtype=dtype, order="C", multi_output=True
        )
        labels = validate_targets(labels)
        weights = _check_sample_weight(
            sample_weight, inputs, dtype=np.float64, ensure_non_negative=True
        )
        if reset:
            self._initialize_model(inputs, labels, classes)
        elif (labels.ndim == 2) != self._multilabel:
            raise ValueError("y must be multi-label in every partial_fit call or in none.")
        elif classes is not None and not np.array_equal(
            get_classes(labels, classes), self.classes_
        ):
            raise ValueError(f"classes differs from the first call's, {self.classes_.tolist()}.")
        targets = encode_targets(labels, self.classes_, as_indices=self.loss_ == "softmax")
        return Examples(inputs, np.arange(len(inputs)), targets, weights).select_rows(weights > 0)

    def _initialize_model(
        self, X: NDArray[Any], y: NDArray[Any], classes: ArrayLike | None
    ) -> None:
        hidden_sizes = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if not all(isinstance(size, int) and size > 0 for size in hidden_sizes):
            raise ValueError(f"hidden_layer_sizes must be positive integers, got {hidden_sizes}.")
        self.classes_ = get_classes(y, classes)
        self._multilabel, self._label_dtype = y.ndim == 2, y.dtype
        self.activation_ = self.activation
        self.loss_ = "sigmoid" if self._multilabel and self.loss == "softmax" else self.loss
        self._random = check_random_state(self.random_state)
        sizes = [X.shape[1], *hidden_sizes, len(self.classes_)]
        self.coefs_, self.intercepts_ = initialize_parameters(
            sizes, self.init, self.activation, self._random, X.dtype
        )
        self._adam: AdamState | None = None
        self.history_: list[dict[str, float]] = []
        self.best_epoch_: int | None = None
        self.n_iter_ = 0

    def _run_epochs(self, examples: Examples, epoch_count: int) -> Iterator[dict[str, float]]:
        """Train for `epoch_count` epochs.

        The estimator is updated only after a successful epoch.
        """
        rate = self.learning_rate
        self.learning_rate_ = _AUTO_LEARNING_RATES[self.solver] if isinstance(rate, str) else rate
        decay = self.l2 / examples.weights.sum()
        settings = OptimizerSettings(self.solver, self.learning_rate_, int(self.batch_size), decay)
        trainer = Trainer(self._get_network(), examples, settings, self._adam)
        initial_cost = trainer.estimate_cost()
        for _ in range(epoch_count):
            cost = trainer.run_epoch(self._random.permutation(len(examples.rows)))
            network, epoch = trainer.get_network(), self.n_iter_ + 1
            check_divergence(network, cost, initial_cost, epoch, examples, settings)
            self._adam, (self.coefs_, self.intercepts_) = (
                trainer.get_adam_state(),
                network.parameters,
            )
            self.history_.append({"epoch": epoch, "loss": cost})
            self.n_iter_ = epoch
            yield self.history_[-1]

    def _fit_with_early_stopping(self, examples: Examples) -> Iterator[dict[str, float]]:
        def decide_classes(scores: NDArray[Any]) -> NDArray[Any]:
            if self._multilabel:
                return scores > 0
            return scores if scores.ndim == 1 else scores.argmax(axis=1)

        classes = decide_classes(examples.targets)
        class_counts = np.unique(classes, return_counts=True)[1]
        can_stratify = class_counts.min() > 1 and len(
            class_counts
        ) <= self.validation_fraction * len(classes)
        train_indices, validation_indices = train_test_split(
            np.arange(len(examples.rows)),
            test_size=self.validation_fraction,
            stratify=classes if can_stratify and not self._multilabel else None,
            random_state=self._random,
        )
        validation = examples.select_rows(validation_indices)
        inputs, true_classes = examples.inputs[validation.rows], decide_classes(validation.targets)
        best_network, best_cost, epochs_without_improvement = self._get_network(), np.inf, 0
        for record in self._run_epochs(examples.select_rows(train_indices), self.max_epochs):
            network = self._get_network()
            logits = network.compute_logits(inputs)
            record["validation_loss"] = cost = network.compute_cost(logits, validation)
            record["validation_accuracy"] = accuracy_score(
                true_classes, decide_classes(logits), sample_weight=validation.weights
            )
            epochs_without_improvement = (
                0 if cost < best_cost - self.tol else epochs_without_improvement + 1
            )
            if cost < best_cost:
                best_network, best_cost, self.best_epoch_ = network, cost, self.n_iter_
            yield record
            if epochs_without_improvement >= self.n_iter_no_change:
                break
        self.coefs_, self.intercepts_ = best_network.parameters
