"""Flat priors, priors that make an estimate finite, and unidentified item response models."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit, log_softmax, logsumexp

import spark_em as em
from tests.models.cases import draw_item_responses

FLAT_PRIORS = {
    "discrimination_prior": (1, math.inf),
    "intercept_prior": (0, math.inf),
    "guessing_prior": (1, 1),
}


def maximize_posterior(answers, deviations, has_guessing=False):
    """Return (3, items) by L-BFGS, under normal priors with means (1, 0) and `deviations`."""
    patterns, counts = np.unique(answers, axis=0, return_counts=True)
    grid = np.linspace(-7, 7, 1401)
    log_weights = log_softmax(-(grid**2) / 2)

    def compute_loss(vector):
        slopes, intercepts, guessing = vector.reshape(3, -1, 1)
        logits = slopes * grid + intercepts
        log_failures = np.log1p(-guessing) + log_expit(-logits)
        log_passes = np.log(guessing + (1 - guessing) * expit(logits))
        log_joint = patterns @ log_passes + (1 - patterns) @ log_failures + log_weights
        penalties = ((slopes - 1) / deviations[0]) ** 2 + (intercepts / deviations[1]) ** 2
        return penalties.sum() / 2 - counts @ logsumexp(log_joint, axis=1)

    item_count = answers.shape[1]
    bounds = np.repeat([(-50, 50), (-50, 50), (0, 0.9 if has_guessing else 0)], item_count, axis=0)
    start = np.repeat([1.0, 0, 0], item_count)
    result = minimize(compute_loss, start, bounds=bounds, tol=1e-14)
    return result.x.reshape(3, -1)


def test_intercept_prior_gives_a_constant_item_its_posterior_mode():
    answers = draw_item_responses()[0][:, :4].copy()
    answers[:, 0] = 1
    fit = em.fit(em.ItemResponse(intercept_prior=(0, 3)), answers)
    _, expected, _ = maximize_posterior(answers, (math.inf, 3))
    np.testing.assert_allclose(fit.params.intercept, expected, atol=2e-3)


def test_discrimination_prior_gives_a_repeated_item_its_posterior_mode():
    answers = draw_item_responses()[0][:, [0, 0, 1, 2]]
    fit = em.fit(em.ItemResponse(discrimination_prior=(1, 10)), answers)
    expected, _, _ = maximize_posterior(answers, (10, math.inf))
    assert expected[0] > 30
    np.testing.assert_allclose(fit.params.discrimination, expected, rtol=2e-3)
    assert np.isfinite(fit.standard_errors().discrimination).all()


def test_flat_3pl_priors_give_the_maximum_likelihood_and_valid_json():
    answers = draw_item_responses()[0][:, :5]
    fit = em.fit(em.ItemResponse("3PL", **FLAT_PRIORS), answers)
    expected = maximize_posterior(answers, (math.inf, math.inf), has_guessing=True)
    assert (expected[2] == 0).any()
    actual = [fit.params.discrimination, fit.params.intercept, fit.params.guessing]
    np.testing.assert_allclose(actual, expected, atol=5e-3)
    json.loads(fit.to_json(), parse_constant=pytest.fail)
    assert em.Fit.from_json(fit.to_json()).model == fit.model


def test_item_that_guessing_explains_raises_without_an_intercept_prior():
    answers = draw_item_responses()[0].copy()
    answers[:, 0] = np.arange(len(answers)) % 20 == 0
    model = em.ItemResponse("3PL", intercept_prior=(0, math.inf))
    with pytest.raises(em.DataError, match='intercept of "0" has no finite estimate'):
        em.fit(model, pd.DataFrame(answers), fixed={"guessing": np.full(7, 0.25)})


@pytest.mark.parametrize(
    "settings",
    [{"intercept_prior": (0, 0)}, {"intercept_prior": (math.inf, 1)}, {"guessing_prior": (0.5, 1)}],
)
def test_invalid_item_prior_raises_setting_error(settings):
    with pytest.raises(em.SettingError, match=next(iter(settings))):
        em.ItemResponse("3PL", **settings)


@pytest.mark.parametrize(("form", "item_count"), [("1PL", 1), ("2PL", 2), ("3PL", 3)])
def test_unidentified_item_model_is_reported(form, item_count):
    answers = draw_item_responses()[0]
    fit = em.fit(em.ItemResponse(form), answers[:, :item_count])
    assert "is not identified" in fit.summary()
    with pytest.raises(em.DataError, match="is not identified"):
        fit.standard_errors()
    assert not em.fit(em.ItemResponse(form), answers[:, : item_count + 1]).findings


def test_zero_shrinkage_leaves_the_mean_unpenalized():
    rows = np.random.default_rng(0).normal(5, 1, (20, 2))
    prior = em.ConjugatePrior(mean=[-100, 100], shrinkage=0, dof=4, scale=np.eye(2))
    fit = em.Fit.from_json(em.fit(em.GaussianMixture(1, prior=prior), rows).to_json())
    expected = (np.eye(2) + 20 * np.cov(rows.T, bias=True)) / (20 + 4 + 2 + 2)
    np.testing.assert_allclose(fit.params.means[0], rows.mean(axis=0))
    np.testing.assert_allclose(fit.params.covariances[0], expected)
    with pytest.raises(em.SettingError, match="shrinkage must be above 0"):
        em.BayesianGaussianMixture(2, prior=prior)
