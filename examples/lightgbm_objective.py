"""Train LightGBM on crossent's gradient and Hessian, and compare with its built-in objectives."""

import lightgbm
import numpy as np
from sklearn.datasets import load_breast_cancer, load_wine

import crossent as ce

SETTINGS = {"boost_from_average": False, "deterministic": True, "num_threads": 1, "verbose": -1}


def compute_binary_objective(logits, dataset):
    return ce.grad_and_hessian(ce.sigmoid_cross_entropy)(logits, dataset.get_label())


def compute_multiclass_objective(logits, dataset):
    labels, class_count = dataset.get_label().astype(int), logits.shape[1]
    gradient, hessian = ce.grad_and_hessian(ce.softmax_cross_entropy)(logits, labels)
    # LightGBM's built-in objective applies this factor, because one logit is redundant.
    return gradient, hessian * class_count / (class_count - 1)


def compute_max_difference(features, labels, custom, built_in, **settings):
    """Return the maximum absolute difference between the two models' logits after 30 rounds."""
    custom_logits, built_in_logits = (
        lightgbm.train(
            SETTINGS | settings | {"objective": objective}, lightgbm.Dataset(features, labels), 30
        ).predict(features, raw_score=True)
        for objective in (custom, built_in)
    )
    return np.abs(custom_logits - built_in_logits).max()


def compare_objectives():
    cancer, wine = load_breast_cancer(return_X_y=True), load_wine(return_X_y=True)
    return {
        "binary": compute_max_difference(*cancer, compute_binary_objective, "binary"),
        "multiclass": compute_max_difference(
            *wine, compute_multiclass_objective, "multiclass", num_class=3
        ),
    }


if __name__ == "__main__":
    for name, difference in compare_objectives().items():
        print(f"{name}: logits differ from the built-in objective's by at most {difference:.1e}")
