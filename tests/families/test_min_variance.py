"""A user's own variance floor."""

import numpy as np
import pytest

import spark_em as em
from spark_em.families.covariance_structures import CODES
from tests.support import load_faithful


def test_point_mass_rests_on_the_floor_without_a_finding():
    rng = np.random.default_rng(0)
    spend = np.append(np.zeros(100), rng.normal(50, 5, 200))
    fit = em.fit(em.GaussianMixture(2, min_variance=0.01), spend)
    np.testing.assert_allclose(fit.params.covariances.ravel(), [0.01, spend[100:].var()])
    assert not fit.collapsed
    assert not fit.findings
    assert fit.record.estimate.spurious_gain == 0


@pytest.mark.parametrize("covariance", CODES)
def test_every_structure_respects_the_floor_of_each_column(covariance):
    floors = np.array([0.3, 40.0])
    fit = em.fit(em.GaussianMixture(2, covariance=covariance, min_variance=floors), load_faithful())
    relative = fit.params.covariances / np.sqrt(np.outer(floors, floors))
    assert np.linalg.eigvalsh(relative).min() == pytest.approx(1)
    assert fit.converged


def test_floor_below_the_tied_variance_is_inactive():
    rng = np.random.default_rng(0)
    values = np.append(rng.normal(0, 0.1, 100), rng.normal(50, 3, 100))
    fit = em.fit(em.GaussianMixture(2, covariance="tied", min_variance=1), values)
    expected = (values[:100].var() + values[100:].var()) / 2
    np.testing.assert_allclose(fit.params.covariances, expected)


@pytest.mark.parametrize(
    "model",
    [
        em.GaussianMixture(2, min_variance=[0.5, 0.5]),
        em.GaussianMixture(2, prior=True, min_variance=0.5),
        em.BayesianGaussianMixture(2, min_variance=0.5),
        em.Mixture("gaussian,covariance=diag,min_variance=5e-1", 2),
    ],
)
def test_floor_is_applied_and_saved(model):
    fit = em.Fit.from_json(em.fit(model, load_faithful()).to_json())
    assert fit.model == model
    np.testing.assert_allclose(np.linalg.eigvalsh(fit.params.covariances)[:, 0], 0.5)


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, "1", True, [], [1, 0], [[1, 2]]])
def test_invalid_floor_is_rejected(value):
    with pytest.raises(em.SettingError, match="min_variance must be a number above 0"):
        em.GaussianMixture(2, min_variance=value)


def test_wrong_number_of_floors_is_rejected():
    with pytest.raises(em.SettingError, match="each of the 2 columns; got 3"):
        em.fit(em.GaussianMixture(2, min_variance=[1, 2, 3]), load_faithful())
