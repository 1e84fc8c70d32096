"""Write the pickle fixtures. They record commit f5dc754: run this with that commit only."""

import pickle
from pathlib import Path

import numpy as np

from crossent.networks import NetworkClassifier, SparseAutoencoder


def main():
    X = np.random.default_rng(0).random((40, 3))
    y, multilabel_y = X.argmax(axis=1), X > 0.5
    options = {"hidden_layer_sizes": (4,), "batch_size": 8, "max_epochs": 3, "random_state": 0}
    partial = NetworkClassifier(**options).partial_fit(X, y)
    continued = pickle.loads(pickle.dumps(partial)).partial_fit(X, y)
    estimators = {
        "classifier": NetworkClassifier(early_stopping=True, **options).fit(X, y),
        "multilabel": NetworkClassifier(solver="sgd", **options).fit(X, multilabel_y),
        "partial_fit": partial,
        "autoencoder": SparseAutoencoder(2, max_iter=3, random_state=0).fit(4 * X),
    }
    expected = {
        name: model.transform(X) if name == "autoencoder" else model.predict_proba(X)
        for name, model in (estimators | {"continued": continued}).items()
    }
    fixture = {"X": X, "y": y, "estimators": estimators, "expected": expected}
    Path(__file__).with_name("estimators-f5dc754.pickle").write_bytes(pickle.dumps(fixture))


if __name__ == "__main__":
    main()
