import numpy as np
import pytest
from scipy.optimize import OptimizeResult, approx_fprime
from scipy.special import expit, rel_entr, xlogy
from sklearn.datasets import load_digits

from crossent.networks import DivergenceError, SparseAutoencoder, autoencoder

DIGITS = load_digits().data[:300] / 16


@pytest.mark.parametrize("loss", ["cross-entropy", "quadratic"])
def test_objective_is_the_documented_cost_with_its_gradient(loss, monkeypatch):
    objectives = []

    def minimize(objective, start, **options):
        objectives.append(objective)
        return OptimizeResult(x=np.random.default_rng(1).standard_normal(len(start)))

    monkeypatch.setattr(autoencoder, "minimize", minimize)
    X = np.random.default_rng(0).random((11, 5))
    model = SparseAutoencoder(3, rho=0.2, beta=1.5, l2=0.3, loss=loss).fit(X)
    flat = np.concatenate([x.ravel() for x in model.coefs_ + model.intercepts_])
    value, gradient = objectives[0](flat)

    code = expit(X @ model.coefs_[0] + model.intercepts_[0])
    a, means = expit(code @ model.coefs_[1] + model.intercepts_[1]), code.mean(axis=0)
    terms = (a - X) ** 2 / 2 if loss == "quadratic" else -xlogy(X, a) - xlogy(1 - X, 1 - a)
    sparsity = (rel_entr(0.2, means) + rel_entr(0.8, 1 - means)).sum()
    decay = sum((matrix**2).sum() for matrix in model.coefs_) / 2
    assert value == pytest.approx(terms.sum() / 11 + 1.5 * sparsity + 0.3 * decay, rel=1e-12)
    differences = [
        approx_fprime(flat, lambda x: objectives[0](x)[0], step) for step in (1e-5, -1e-5)
    ]
    np.testing.assert_allclose(gradient, np.mean(differences, axis=0), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("loss", ["cross-entropy", "quadratic"])
def test_the_code_is_sparse_and_reconstructs(loss):
    records = []
    model = SparseAutoencoder(32, loss=loss, max_iter=100, random_state=0)
    code = model.fit(np.float32(DIGITS), monitor=records.append).transform(DIGITS)
    np.testing.assert_allclose(code.mean(axis=0), model.mean_activation_, rtol=1e-5)
    np.testing.assert_allclose(model.mean_activation_, 0.1, atol=0.03)
    assert ((model.inverse_transform(code) - DIGITS) ** 2).mean() < DIGITS.var(axis=0).mean() / 3
    assert [record["iteration"] for record in records] == list(range(1, model.n_iter_ + 1))
    assert (np.diff([record["loss"] for record in records]) <= 0).all()


def test_reconstruction_has_the_units_of_the_input():
    def reconstruct(X):
        model = SparseAutoencoder(8, max_iter=10, random_state=0)
        return model.inverse_transform(model.fit_transform(X))

    np.testing.assert_allclose(
        reconstruct(16 * DIGITS - 4), 16 * reconstruct(DIGITS) - 4, atol=1e-9
    )


def test_invalid_input_is_rejected():
    with pytest.raises(ValueError, match="'rho' parameter"):
        SparseAutoencoder(rho=1).fit(DIGITS)
    with pytest.raises(DivergenceError, match="beta or l2"):
        SparseAutoencoder(8, beta=1e308).fit(DIGITS)
    with pytest.raises(ValueError, match="n_components=8"):
        SparseAutoencoder(8, max_iter=1).fit(DIGITS).inverse_transform(DIGITS)
