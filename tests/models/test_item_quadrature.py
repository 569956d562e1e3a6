"""Steep items and long tests, compared with integration on a fine grid."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_expit, logsumexp

import spark_em as em

FINE_GRID = np.linspace(-14, 14, 14_001)


def integrate_answers(params, answers, grid=FINE_GRID):
    """Return the outputs for rows of grades, with all probabilities as logarithms."""
    intercepts = np.reshape(params["intercept"], (answers.shape[1], -1))
    bounds = np.pad(intercepts, [(0, 0), (1, 1)], constant_values=(np.inf, -np.inf))
    products = np.outer(params["discrimination"], grid)
    log_joint = np.tile(-(grid**2) / 2 - logsumexp(-(grid**2) / 2), (len(answers), 1))
    for grade in range(intercepts.shape[1] + 1):
        upper = bounds[:, [grade]]
        lower = bounds[:, [grade + 1]]
        log_tails = log_expit(products + upper) + log_expit(-products - lower)
        log_joint += (answers == grade) @ (log_tails + np.log(-np.expm1(lower - upper)))
    log_densities = logsumexp(log_joint, axis=1)
    posterior = np.exp(log_joint - log_densities[:, None])
    means = posterior @ grid
    return {
        "ability": means,
        "ability_error": np.sqrt(posterior @ grid**2 - means**2),
        "log_density": log_densities,
    }


def draw_answers(slope, item_count, row_count, grade_count=2):
    rng = np.random.default_rng(0)
    difficulties = np.sort(rng.normal(0, 0.7, (item_count, grade_count - 1)), axis=1)
    probabilities = expit(slope * (rng.normal(size=(row_count, 1, 1)) - difficulties))
    answers = (rng.random((row_count, item_count, 1)) < probabilities).sum(axis=2)
    params = {
        "discrimination": np.full(item_count, slope),
        "intercept": -slope * difficulties.ravel(),
    }
    return params, answers.astype(float)


@pytest.mark.parametrize(
    ("slope", "item_count"), [(15, 1), (15, 4), (15, 200), (4, 30), (-6, 30), (0.5, 400)]
)
def test_scores_match_integration_for_typical_aberrant_and_extreme_rows(slope, item_count):
    params, answers = draw_answers(slope, item_count, 60)
    answers[:5] = 1 - answers[:5]
    answers[5] = 0
    answers[6] = 1
    answers[7, 1:] = np.nan
    table = pd.DataFrame(answers).add_prefix("q")
    scored = em.Fit.given(em.ItemResponse(columns=list(table)), params).transform(table)
    for name, expected in integrate_answers(params, answers).items():
        np.testing.assert_allclose(scored[name], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("form", "grade_count"), [("2PL", 2), ("graded", 4)])
def test_fit_of_steep_items_has_the_exact_likelihood(form, grade_count):
    _, answers = draw_answers(6, 12, 600, grade_count)
    fit = em.fit(em.ItemResponse(form), answers)
    expected = integrate_answers(fit.params, answers, np.linspace(-8, 8, 1601))
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(expected["log_density"].sum(), abs=1e-3)
    actual_errors = fit.transform(pd.DataFrame(answers)).ability_error
    np.testing.assert_allclose(actual_errors, expected["ability_error"], rtol=1e-3)
    reference = em.fit(em.ItemResponse(form, nodes=301), answers)
    np.testing.assert_allclose(fit.params.discrimination, reference.params.discrimination, 1e-3)


def test_nodes_setting_fixes_the_grid():
    _, answers = draw_answers(3, 10, 300)
    fit = em.fit(em.ItemResponse(nodes=21), answers)
    expected = integrate_answers(fit.params, answers, np.linspace(-6, 6, 21))["log_density"]
    np.testing.assert_allclose(fit.log_density(answers), expected, rtol=1e-10)
    assert fit.log_likelihood == pytest.approx(expected.sum(), rel=1e-10)
