"""Estimators pickled by commit f5dc754 still load, predict and continue training."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture
def saved():
    return pickle.loads((Path(__file__).parent / "data/estimators-f5dc754.pickle").read_bytes())


@pytest.mark.parametrize("name", ["classifier", "multilabel", "partial_fit"])
def test_classifier_predicts_the_saved_probabilities(saved, name):
    model, expected = saved["estimators"][name], saved["expected"][name]
    np.testing.assert_allclose(model.predict_proba(saved["X"]), expected, rtol=1e-12)
    decisions = expected > 0.5 if name == "multilabel" else expected.argmax(axis=1)
    np.testing.assert_array_equal(model.predict(saved["X"]), decisions, strict=True)


def test_autoencoder_computes_the_saved_activations(saved):
    actual = saved["estimators"]["autoencoder"].transform(saved["X"])
    np.testing.assert_allclose(actual, saved["expected"]["autoencoder"], rtol=1e-12)


def test_partial_fit_resumes_with_the_saved_adam_and_random_state(saved):
    model = saved["estimators"]["partial_fit"].partial_fit(saved["X"], saved["y"])
    actual = model.predict_proba(saved["X"])
    np.testing.assert_allclose(actual, saved["expected"]["continued"], rtol=1e-10)


@pytest.mark.parametrize("name", ["classifier", "autoencoder"])
def test_attribute_names_are_unchanged(saved, name):
    model = saved["estimators"][name]
    assert vars(clone(model).fit(saved["X"], saved["y"])).keys() == vars(model).keys()
