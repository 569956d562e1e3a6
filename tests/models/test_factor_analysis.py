import numpy as np
import pytest
from sklearn import decomposition

import spark_em as em
from tests.models.cases import draw_factor_rows
from tests.support import compute_log_likelihood


def compute_covariance(params):
    return params.loadings @ params.loadings.T + np.diag(params.uniquenesses)


def test_probabilistic_pca_matches_the_closed_form():
    rows = draw_factor_rows()
    fit = em.fit(em.FactorAnalysis(2, noise="isotropic"), rows)
    expected = decomposition.PCA(2).fit(rows).get_covariance() * (len(rows) - 1) / len(rows)
    np.testing.assert_allclose(compute_covariance(fit.params), expected, 1e-9)
    assert fit.n_params == 7 + 13 + 1


@pytest.mark.parametrize("seed", range(6))
def test_fit_with_too_many_factors_reaches_the_scikit_learn_likelihood(seed):
    rows = draw_factor_rows(80, 9, seed=seed)
    reference = decomposition.FactorAnalysis(4, tol=1e-5, max_iter=5000, svd_method="lapack")
    expected = reference.fit(rows).score(rows) * len(rows)
    assert em.fit(em.FactorAnalysis(4), rows).log_likelihood > expected - 1e-4


def test_likelihood_scores_and_imputation_condition_on_the_observed_values():
    rows = draw_factor_rows(missing=0.2)
    fit = em.fit(em.FactorAnalysis(2), rows)
    params = fit.params
    covariance = compute_covariance(params)
    normal = {"weights": [1], "means": [params.mean], "covariances": [covariance]}
    assert fit.log_likelihood == pytest.approx(compute_log_likelihood(normal, rows), rel=1e-12)
    for row, scores, imputed in zip(rows[:20], fit.predict(rows), fit.impute(rows), strict=False):
        is_observed = ~np.isnan(row)
        observed_covariance = covariance[np.ix_(is_observed, is_observed)]
        coefficients = np.linalg.solve(observed_covariance, (row - params.mean)[is_observed])
        np.testing.assert_allclose(scores, coefficients @ params.loadings[is_observed], atol=1e-10)
        expected = params.mean + coefficients @ covariance[is_observed]
        np.testing.assert_allclose(imputed, expected, atol=1e-10)


def test_loadings_are_equivariant_to_units_and_offsets():
    rows = draw_factor_rows()
    units = 10.0 ** np.arange(-6, 8, 2)
    expected = em.fit(em.FactorAnalysis(2), rows).params.loadings
    rescaled = em.fit(em.FactorAnalysis(2), (rows + 1e6) * units).params.loadings
    np.testing.assert_allclose(rescaled / units[:, None], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("factor_count", "rows", "message"),
    [
        (4, draw_factor_rows(), "7 columns cannot identify 4 factors"),
        (1, draw_factor_rows() * [1, 1, 0, 1, 1, 1, 1], r'"x\[2\]" does not vary'),
        (2, draw_factor_rows(3), "would fit the data's 3 distinct rows exactly"),
    ],
)
def test_unidentified_factors_raise_a_data_error(factor_count, rows, message):
    with pytest.raises(em.DataError, match=message):
        em.fit(em.FactorAnalysis(factor_count), rows)
