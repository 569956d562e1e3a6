"""Factor models whose likelihood has several optima."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import spark_em as em
from spark_em.kernels.low_rank import estimate_loadings
from spark_em.models.factor.screening import UniquenessScreen
from tests.support import load_reference


@pytest.mark.parametrize(("factor_count", "seed"), [(6, 1), (6, 2), (7, 0), (8, 0), (9, 0)])
def test_default_fit_reaches_the_best_of_many_factanal_starts(factor_count, seed):
    table, reference = load_reference("factor_harman74")
    units = np.geomspace(1e-3, 1e3, table.shape[1])  # Their product is 1.
    fit = em.fit(em.FactorAnalysis(factor_count), table * units, seed=seed)
    expected = reference["loglik_by_factor_count"][str(factor_count)]
    assert fit.log_likelihood == pytest.approx(expected, abs=0.01)


def test_heywood_moves_lead_from_a_local_optimum_to_the_best():
    table, reference = load_reference("factor_harman74")
    expected = reference["loglik_by_factor_count"]["6"]
    covariance = table.cov(ddof=0).to_numpy()
    fits = (
        em.fit(em.FactorAnalysis(6), table, start={"uniquenesses": uniquenesses})
        for uniquenesses in np.random.default_rng(0).uniform(size=(10, 24))
    )
    local_fit = next(fit for fit in fits if fit.log_likelihood < expected - 1)

    screen = UniquenessScreen(covariance, 6, 1e-7 * covariance.diagonal())
    uniquenesses = screen.screen_heywood_moves(local_fit.params.uniquenesses)[0]
    loadings = estimate_loadings(covariance, 6, uniquenesses)
    marginal = multivariate_normal(table.mean(), loadings @ loadings.T + np.diag(uniquenesses))
    assert marginal.logpdf(table).sum() == pytest.approx(expected, abs=0.01)
