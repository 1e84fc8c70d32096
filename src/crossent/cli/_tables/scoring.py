"""Accumulate forecast metrics batch by batch, in constant memory."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax, stdtrit

from crossent import info
from crossent._api.losses import softmax_cross_entropy
from crossent._backends import array_api
from crossent._call import LossCall
from crossent.cli._tables.forecasts import Rows

_MAX_LISTED_ROWS = 10
_BIN_COUNT = 10
# Array operations process about this many elements in the time that loading a kernel takes.
_MAX_ELEMENTS_WITHOUT_KERNEL = 16_000_000


class RunningMean:
    """A streaming weighted mean with a 95 % confidence interval. Weights must be positive."""

    def __init__(self) -> None:
        self.row_count = 0
        self._nonfinite_sum = self._origin = self._weight_scale = 0.0
        # Σw, Σwd, Σw², Σw²d and Σw²d², with d measured from the first batch's mean.
        self._sums = np.zeros(5)

    def add_batch(self, values: NDArray[np.float64], weights: NDArray[np.float64]) -> None:
        if not (finite := np.isfinite(values)).all():
            self._nonfinite_sum += sum(np.unique(values[~finite]).tolist())
            values = np.where(finite, values, 0.0)
        if not self.row_count:
            self._weight_scale = weights.max()
            self._origin = np.average(values, weights=weights / self._weight_scale)
        self.row_count += len(values)
        weights = weights / self._weight_scale
        weighted_deviations = weights * (values - self._origin)
        terms = (
            weights,
            weighted_deviations,
            weights * weights,
            weights * weighted_deviations,
            weighted_deviations * weighted_deviations,
        )
        self._sums += [term.sum() for term in terms]

    @property
    def value(self) -> float:
        return float(self._nonfinite_sum or self._origin + self._sums[1] / self._sums[0])

    def compute_interval(self, lower_bound: float = -math.inf) -> list[float] | None:
        if self.row_count < 2 or not math.isfinite(self.value):
            return None
        weight_sum, deviation_sum, squared_weight_sum, cross_sum, squared_deviation_sum = self._sums
        shift = deviation_sum / weight_sum
        sum_of_squares = max(
            squared_deviation_sum - 2 * shift * cross_sum + shift**2 * squared_weight_sum, 0
        )
        standard_error = (
            math.sqrt(sum_of_squares * self.row_count / (self.row_count - 1)) / weight_sum
        )
        half_width = float(stdtrit(self.row_count - 1, 0.975) * standard_error)
        return [max(self.value - half_width, lower_bound), self.value + half_width]


class Score:
    """Accumulates one model's metrics. With `clip`, probabilities are clamped and renormalized."""

    def __init__(
        self, classes: list[str], *, logits: bool, clip: float | None, reliability: bool = False
    ) -> None:
        self.classes, self.loss = classes, RunningMean()
        self._logits, self._clip, self._correct_weight = logits, clip, 0.0
        self._class_rows, self._class_losses, self._class_weights = np.zeros((3, len(classes)))
        self._highest_losses: list[dict[str, Any]] = []
        self._infinite_rows: list[int] = []
        self._infinite_row_count = self._element_count = 0
        # Per bin: row count, total weight, weighted forecast sum and weighted outcome sum.
        self._bins = np.zeros((4, _BIN_COUNT)) if reliability else None

    def _evaluate_loss(self, call: LossCall) -> Any:
        self._element_count += math.prod(call.shape)
        if self._element_count <= _MAX_ELEMENTS_WITHOUT_KERNEL:
            with np.errstate(all="ignore"):
                result = array_api.evaluate(call, is_differentiated=False)
            if not result.is_invalid.any():
                return result.loss
        return call.adapter.evaluate(call)

    def add_batch(self, rows: Rows, forecast: NDArray[np.float64]) -> NDArray[np.float64]:
        """Accumulate a batch, and return its per-row losses."""
        truth, weights = rows.truth, rows.weights
        if self._logits:
            call = softmax_cross_entropy.build_call(forecast, truth, axis=0, reduction="none")
            probabilities = softmax(forecast, axis=0)
        else:
            probabilities = forecast
            clipped = np.maximum(forecast, self._clip) if self._clip else forecast
            call = info.cross_entropy.build_call(truth, clipped, axis=0, normalize=bool(self._clip))
        losses = self._evaluate_loss(call)
        self.loss.add_batch(losses, weights)

        infinite = losses == np.inf
        self._infinite_row_count += int(infinite.sum())
        remaining = _MAX_LISTED_ROWS - len(self._infinite_rows)
        self._infinite_rows += rows.row_numbers[infinite][:remaining].tolist()
        # einsum, since a BLAS product would wake threads that compete with the reader's.
        self._class_rows += truth.sum(axis=1)
        self._class_weights += np.einsum("kn,n->k", truth, weights)
        self._class_losses += np.einsum("kn,n->k", truth, np.where(infinite, 0, losses) * weights)
        self._class_losses[truth[:, infinite].any(axis=1)] = np.inf

        # Tied classes split the prediction, so that accuracy is independent of column order.
        is_predicted = forecast == forecast.max(axis=0)
        tie_counts = is_predicted.sum(axis=0, dtype=np.int16)
        correct = np.einsum("kn,kn->n", truth, is_predicted) / tie_counts
        self._correct_weight += (correct * weights).sum()
        self._update_highest_losses(rows, probabilities, losses)
        if self._bins is not None:
            is_binary = len(truth) == 2
            confidence = probabilities[1] if is_binary else probabilities.max(axis=0)
            bins = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
            terms = (
                None,
                weights,
                weights * confidence,
                weights * (truth[1] if is_binary else correct),
            )
            self._bins += [np.bincount(bins, term, _BIN_COUNT) for term in terms]
        return np.asarray(losses)

    def _update_highest_losses(
        self, rows: Rows, probabilities: NDArray[np.float64], losses: NDArray[np.float64]
    ) -> None:
        is_full = len(self._highest_losses) == _MAX_LISTED_ROWS
        candidates = np.flatnonzero(losses > (self._highest_losses[-1]["loss"] if is_full else -1))
        for index in candidates[np.argsort(-losses[candidates], kind="stable")[:_MAX_LISTED_ROWS]]:
            # For a fractional truth, report the most underpredicted class.
            true_distribution = rows.truth[:, index]
            truth = np.argmin(
                np.where(true_distribution > 0, probabilities[:, index] - true_distribution, np.inf)
            )
            self._highest_losses.append(
                {
                    "row": int(rows.row_numbers[index]),
                    "truth": self.classes[truth],
                    "truth_share": float(true_distribution[truth]),
                    "probability": float(probabilities[truth, index]),
                    "loss": float(losses[index]),
                }
            )
        self._highest_losses.sort(key=lambda row: -row["loss"])
        del self._highest_losses[_MAX_LISTED_ROWS:]

    def build_summary(self) -> dict[str, Any]:
        mean, interval = self.loss.value, self.loss.compute_interval(lower_bound=0.0)
        base_entropy = float(
            self._evaluate_loss(info.entropy.build_call(self._class_weights, normalize=True))
        )
        with np.errstate(over="ignore", invalid="ignore"):
            perplexity, by_class = float(np.exp(mean)), self._class_losses / self._class_weights
        summary = {
            "cross_entropy": mean,
            "interval": interval,
            "cross_entropy_bits": mean / math.log(2),
            "interval_bits": interval and [end / math.log(2) for end in interval],
            "perplexity": perplexity,
            "base_rate_entropy": base_entropy,
            "gain": base_entropy - mean,
            "relative_gain": 1 - mean / base_entropy if base_entropy else None,
            "accuracy": float(self._correct_weight / self._class_weights.sum()),
            "classes": [
                {"class": name, "rows": float(rows), "loss": float(loss) if rows else None}
                for name, rows, loss in zip(self.classes, self._class_rows, by_class, strict=True)
            ],
            "costliest_rows": self._highest_losses,
            "infinite_row_count": self._infinite_row_count,
            "infinite_rows": self._infinite_rows,
        }
        if self._bins is not None:
            summary["reliability"] = [
                {"rows": int(count), "forecast": confidence / weight, "observed": observed / weight}
                for count, weight, confidence, observed in self._bins.T.tolist()
                if count
            ]
        return summary


def score_rows(batches: Iterable[Rows], name: str, scores: list[Score]) -> dict[str, Any]:
    """Return the first score's summary, with a paired comparison if there is a second score."""
    row_count, difference = 0, RunningMean()
    for rows in batches:
        row_count += len(rows.weights)
        if not (has_weight := rows.weights > 0).any():
            continue
        if not has_weight.all():
            forecasts = [forecast[:, has_weight] for forecast in rows.forecasts]
            rows = Rows(
                rows.row_numbers[has_weight],
                rows.truth[:, has_weight],
                forecasts,
                rows.weights[has_weight],
            )
        losses = [
            score.add_batch(rows, forecast)
            for score, forecast in zip(scores, rows.forecasts, strict=True)
        ]
        if len(losses) == 2:
            with np.errstate(invalid="ignore"):
                difference.add_batch(losses[0] - losses[1], rows.weights)
    if not scores[0].loss.row_count:
        raise ValueError(f"{name} has no row with a weight above 0.")
    counts = {"rows": row_count, "zero_weight_rows": row_count - scores[0].loss.row_count}
    summary = counts | scores[0].build_summary()
    if len(scores) == 2:
        comparison = {
            "difference": difference.value,
            "difference_interval": difference.compute_interval(),
        }
        summary["against"] = scores[1].build_summary() | comparison
    return summary
