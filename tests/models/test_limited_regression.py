"""Censored and truncated regression, compared with SciPy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

import spark_em as em
from spark_em.kernels.intervals import compute_interval_moments
from tests.models.cases import LIFETIMES

INTERVAL_MODEL = em.CensoredRegression("~ x", "lo", "hi")
LOG_INTERVAL_MODEL = em.CensoredRegression("~ x", "lo", "hi", log=True)
STANDARD_NORMAL = {"coefficients": [0], "sigma": 1}


@given(st.floats(-9, 9) | st.floats(-1e4, 1e4), st.floats(-9, 3))
def test_interval_moments_match_quadrature_for_extreme_intervals(lower, log_width):
    upper = lower + 10**log_width
    mode = np.clip(0, lower, upper)
    radius = 50 / max(abs(mode), 4)
    start = max(lower - mode, -radius)
    end = min(upper - mode, radius)

    def integrate_moment(power, center=0.0):
        return integrate.quad(
            lambda u: (u - center) ** power * np.exp(-mode * u - u * u / 2),
            start,
            end,
            epsabs=1e-13 * (end - start) ** (power + 1),
            epsrel=1e-12,
        )[0]

    moments = compute_interval_moments(np.array([lower]), np.array([upper]), np.zeros(1), 1.0)[:, 0]
    mass = integrate_moment(0)
    mean = integrate_moment(1) / mass
    assert moments[0] == pytest.approx(np.log(mass) + stats.norm.logpdf(mode), rel=1e-13, abs=1e-13)
    assert moments[1] == pytest.approx(mode + mean, rel=1e-13, abs=1e-12)
    assert moments[2] == pytest.approx(integrate_moment(2, mean) / mass, rel=1e-9)
    assert moments[4] == pytest.approx(integrate_moment(4, mean) / mass, rel=1e-8)


def test_log_scale_fit_matches_direct_maximization_for_all_censoring_types():
    fit = em.fit(LOG_INTERVAL_MODEL, LIFETIMES)
    lower = LIFETIMES.lo
    upper = LIFETIMES.hi
    is_exact = lower == upper

    def compute_log_likelihoods(vector):
        intercept, slope, log_sigma = vector
        medians = np.exp(intercept + slope * LIFETIMES.x)
        distribution = stats.lognorm(np.exp(log_sigma), scale=medians)
        masses = distribution.cdf(upper.fillna(np.inf)) - distribution.cdf(lower.fillna(0))
        return np.log(np.where(is_exact, distribution.pdf(lower), masses))

    estimate = [*fit.params.coefficients, np.log(fit.params.sigma)]
    expected_log_densities = compute_log_likelihoods(estimate)
    np.testing.assert_allclose(fit.log_density(LIFETIMES), expected_log_densities, 1e-9, 1e-12)
    optimum = optimize.minimize(lambda vector: -compute_log_likelihoods(vector).sum(), [1, 0, 0])
    np.testing.assert_allclose(estimate, optimum.x, atol=1e-5)

    scored = fit.transform(LIFETIMES)
    row = LIFETIMES[lower < upper].index[0]
    distribution = stats.lognorm(fit.params.sigma, scale=scored.prediction[row])
    conditional_mean = distribution.expect(lb=lower[row], ub=upper[row], conditional=True)
    assert scored.expected[row] == pytest.approx(conditional_mean)
    np.testing.assert_allclose(scored.expected[is_exact], lower[is_exact])


def test_limits_equal_null_and_infinite_bounds():
    y = LIFETIMES.y
    bounds = LIFETIMES.assign(
        lo=np.minimum(y, 6).where(y > 2, -np.inf), hi=np.maximum(y, 2).where(y < 6)
    )
    expected = em.fit(em.CensoredRegression("y ~ x", 2, 6), LIFETIMES).log_likelihood
    assert em.fit(INTERVAL_MODEL, bounds).log_likelihood == pytest.approx(expected, abs=1e-8)


def test_prediction_needs_only_predictors():
    fit = em.fit(em.CensoredRegression("~ x + group", "lo", "hi"), LIFETIMES)
    predictors = pd.DataFrame({"group": ["b"], "x": [2.0]})
    assert fit.predict(predictors)[0] == pytest.approx(fit.params.coefficients @ [1, 2, 1, 0])
    assert list(fit.transform(predictors).columns) == ["group", "x", "prediction"]
    with pytest.raises(em.DataError, match='no column "lo"'):
        fit.log_density(predictors)


def test_fit_converges_when_nearly_all_rows_are_censored():
    y = np.random.default_rng(0).normal(size=200_000)
    fit = em.fit(em.CensoredRegression("y ~ 1", lower=3.3), pd.DataFrame({"y": y}))
    uncensored = y[y > 3.3]
    censored_count = len(y) - len(uncensored)

    def compute_loss(vector):
        distribution = stats.norm(*vector)
        return -distribution.logpdf(uncensored).sum() - censored_count * distribution.logcdf(3.3)

    optimum = optimize.minimize(compute_loss, [0, 1], method="Nelder-Mead")
    assert fit.log_likelihood > -optimum.fun - 0.01


def test_scores_are_accurate_for_bounds_in_far_tail():
    fit = em.Fit.given(em.CensoredRegression("~ 1", "lo", "hi"), STANDARD_NORMAL)
    scored = fit.transform(pd.DataFrame({"lo": [500, None], "hi": [None, -60]}))
    np.testing.assert_allclose(scored.log_density, stats.norm.logsf([500, 60]), 1e-14)
    assert scored.expected[0] == pytest.approx(500 + 1 / 500 - 2 / 500**3, rel=1e-13)


@pytest.mark.parametrize(("lower", "upper"), [(-1, 0.5), (3, None), (None, -40), (None, 2)])
def test_truncated_draws_densities_and_fit_match_truncnorm(lower, upper):
    model = em.TruncatedRegression("y ~ 1", lower, upper)
    true_model = em.Fit.given(model, STANDARD_NORMAL)
    rows = true_model.sample(50_000, seed=2)
    distribution = stats.truncnorm(lower or -np.inf, upper or np.inf)
    expected_log_densities = distribution.logpdf(rows[:, 0])
    assert stats.kstest(rows[:, 0], distribution.cdf).pvalue > 1e-3
    np.testing.assert_allclose(true_model.log_density(rows), expected_log_densities, atol=1e-10)
    fit = em.fit(model, rows, fixed={"sigma": 1} if upper == -40 else None)
    assert 0 <= fit.log_likelihood - expected_log_densities.sum() < 7


def test_truncation_limit_may_vary_by_row():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=40_000), "entry": rng.normal(2, 1, 40_000)})
    table["y"] = 1 + 2 * table.x + rng.normal(size=40_000)
    fit = em.fit(em.TruncatedRegression("y ~ x", lower="entry"), table[table.y > table.entry])
    np.testing.assert_allclose([*fit.params.coefficients, fit.params.sigma], [1, 2, 1], atol=0.05)


@pytest.mark.parametrize(
    ("model", "columns", "message"),
    [
        (INTERVAL_MODEL, {"lo": 99, "hi": 3}, '"lo" holds 99 in 500 rows; it is above the upper'),
        (INTERVAL_MODEL, {"lo": np.inf}, '"lo" holds inf'),
        (LOG_INTERVAL_MODEL, {"lo": -1}, '"lo" holds -1 .* must be above 0'),
        (INTERVAL_MODEL, {"hi": np.nan}, '"hi" has no values'),
        (em.CensoredRegression("y ~ x", upper=0.01), {}, "no response has a finite upper bound"),
        (em.CensoredRegression("y ~ x", -99), {"y": 2 * LIFETIMES.x}, "fit the responses exactly"),
        (em.CensoredRegression("y ~ x", 0), {"y": 1e9 + LIFETIMES.x}, "fit the responses exactly"),
        (em.TruncatedRegression("y ~ x", lower=3), {}, '"y" holds .* lie within its limits'),
        (em.TruncatedRegression("y ~ 1", 0), {"y": LIFETIMES.y**4}, "σ has no finite estimate"),
    ],
)
def test_invalid_data_raises_data_error(model, columns, message):
    with pytest.raises(em.DataError, match=message):
        em.fit(model, LIFETIMES.assign(**columns))
