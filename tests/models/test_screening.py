"""The screened E step of many diagonal components equals the one that scores every pair."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

import spark_em as em
from spark_em.core.blocks import Block
from spark_em.core.fields import Numeric
from spark_em.core.records import Params
from spark_em.models.mixture import screening

K = 20
D = 67
ROW_COUNT = 300


def draw_problem(seed, offset, log_deviation_range, missing_fraction):
    """Return parameters and rows, in which close pairs of components may lie far apart."""
    rng = np.random.default_rng(seed)
    pair_indices = np.arange(K) // 2
    deviations = 10 ** rng.uniform(-log_deviation_range, log_deviation_range, (K // 2, 1))
    deviations = deviations[pair_indices] * rng.uniform(0.9, 1.1, (K, D))
    means = offset * rng.normal(size=(K // 2, D))[pair_indices]
    means += deviations * rng.normal(size=(K, D)) * 0.5
    weights = rng.dirichlet(np.ones(K))
    labels = rng.integers(K, size=ROW_COUNT)
    rows = rng.normal(means[labels], deviations[labels])
    rows[:3] *= 1e12
    rows[rng.random(rows.shape) < missing_fraction] = np.nan
    units = 10 ** rng.uniform(-20, 20, D)
    variances = (deviations * units)[:, None] ** 2
    return Params(weights=weights, means=means * units, covariances=variances), rows * units


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("log_deviation_range", [0, 1, 8])
@pytest.mark.parametrize("offset", [1, 30, 1e3, 1e6])
def test_screened_e_step_equals_scipy(offset, log_deviation_range, missing_fraction):
    params, rows = draw_problem(int(offset), offset, log_deviation_range, missing_fraction)
    row_weights = np.random.default_rng(0).uniform(0.5, 2, ROW_COUNT)
    block = Block(np.ascontiguousarray(rows.T), row_weights, has_missing=missing_fraction > 0)
    variances = params.covariances[:, 0]
    log_weights = np.log(params.weights)
    log_joint = log_weights + np.nansum(
        norm.logpdf(rows[:, None], params.means, np.sqrt(variances)), axis=2
    )
    log_densities = logsumexp(log_joint, axis=1)

    scores = screening.score_screened_rows(params, log_weights, block)
    np.testing.assert_allclose(scores["log_density"], log_densities, rtol=1e-12, atol=1e-10)
    np.testing.assert_array_equal(scores["prediction"], log_joint.argmax(axis=1))

    # The three outliers would dominate every sum.
    weights = (np.exp(log_joint - log_densities[:, None]) * row_weights[:, None])[3:]
    deviations = rows[3:, None] - params.means
    squares = np.where(np.isnan(deviations), variances, deviations**2)
    family = em.Gaussian(covariance="diag").bind(tuple(Numeric(f"x{c}") for c in range(D)))
    stats = screening.compute_screened_statistics(family, params, log_weights, block[3:])
    assert stats.log_likelihood == pytest.approx(row_weights[3:] @ log_densities[3:], rel=1e-12)
    np.testing.assert_allclose(stats.counts, weights.sum(axis=0), rtol=1e-9)
    expected_sums = np.einsum("tj,tjc->jc", weights, np.nan_to_num(deviations))
    np.testing.assert_allclose((stats.sums - expected_sums) / np.sqrt(variances), 0, atol=1e-8)
    expected_squares = np.einsum("tj,tjc->jc", weights, squares)
    np.testing.assert_allclose(stats.squares[:, 0], expected_squares, rtol=1e-9)


def test_component_of_weight_zero_gets_no_row():
    params, rows = draw_problem(0, 30, 0, 0)
    weights = np.append(0.0, np.full(K - 1, 1 / (K - 1)))
    start = dict(params.replace(weights=weights))
    model = em.GaussianMixture(K, covariance="diag")
    fit = em.fit(model, rows[3:], fixed=start)
    assert 0 not in fit.predict(rows)
    np.testing.assert_array_equal(fit.predict(rows), fit.predict_proba(rows).argmax(axis=1))
