"""Regression estimates that do not exist, and those that exist at extreme scales."""

import numpy as np
import pandas as pd
import pytest

import spark_em as em

RNG = np.random.default_rng(0)
X = RNG.normal(size=300)
Y = 1 + X + RNG.normal(size=300)
RESIDUAL_DEVIATION = (Y - np.polyval(np.polyfit(X, Y, 1), X)).std()
INTERVAL_MODEL = em.CensoredRegression("~ x", "lo", "hi")


def build_one_sided_bounds(thresholds, is_below):
    lower = np.where(is_below, np.nan, thresholds)
    return pd.DataFrame({"x": X, "lo": lower, "hi": np.where(is_below, thresholds, np.nan)})


@pytest.mark.parametrize("model_class", [em.CensoredRegression, em.TruncatedRegression])
@pytest.mark.parametrize("narrow_column", ["y", "cap"])
def test_limits_are_compared_at_the_column_precision(model_class, narrow_column):
    y = np.clip(Y, -1.1, 3.1)
    table = pd.DataFrame({"x": X, "y": y, "cap": 3.1})
    model = model_class("y ~ x", lower=-1.1, upper="cap")
    expected = em.fit(model, table)
    narrow = table.astype({narrow_column: "float32"})
    loaded = em.Fit.from_json(em.fit(model, narrow).to_json())
    np.testing.assert_allclose(loaded.log_density(narrow), expected.log_density(table), atol=1e-4)


@pytest.mark.parametrize("no_bound", [1e30, 1e308])
def test_huge_bound_equals_null(no_bound):
    lower = np.where(Y < 0, np.nan, np.minimum(Y, 2))
    table = pd.DataFrame({"x": X, "lo": lower, "hi": np.where(Y > 2, np.nan, np.maximum(Y, 0))})
    fit = em.fit(INTERVAL_MODEL, table.fillna({"lo": -no_bound, "hi": no_bound}))
    assert fit.log_likelihood == pytest.approx(em.fit(INTERVAL_MODEL, table).log_likelihood)


def test_small_residuals_of_a_steep_line_are_not_an_exact_fit():
    table = pd.DataFrame({"x": X, "y": 1e13 * X + Y})
    fit = em.fit(em.CensoredRegression("y ~ x", lower=-1e15), table)
    assert fit.params.sigma == pytest.approx(RESIDUAL_DEVIATION, rel=0.01)


def test_exact_fit_is_found_when_most_rows_are_censored():
    with pytest.raises(em.DataError, match=r'fit the responses exactly.*"y"'):
        em.fit(em.CensoredRegression("y ~ x", lower=1.5), pd.DataFrame({"x": X, "y": X}))


def test_residuals_of_a_steep_line_are_above_the_variance_floor():
    table = pd.DataFrame({"x": X, "y": 1e11 * X + Y})
    fit = em.fit(em.Mixture(em.LinearRegression("y ~ x"), 1), table)
    assert fit.params.sigmas[0] == pytest.approx(RESIDUAL_DEVIATION, rel=1e-3)


def test_one_sided_bounds_have_an_estimate_only_if_responses_follow_them():
    thresholds = np.random.default_rng(1).uniform(-1, 3, 300)
    fit = em.fit(INTERVAL_MODEL, build_one_sided_bounds(thresholds, thresholds > Y))
    assert fit.params.sigma == pytest.approx(1, abs=0.25)
    with pytest.raises(em.DataError, match=r'σ has no finite estimate.*"lo", "hi"'):
        em.fit(INTERVAL_MODEL, build_one_sided_bounds(thresholds, thresholds < Y))
    with pytest.raises(em.DataError, match=r'σ has no estimate above 0.*"lo", "hi"'):
        em.fit(INTERVAL_MODEL, build_one_sided_bounds(thresholds, thresholds > 1 + X))


@pytest.mark.parametrize("model_class", [em.CensoredRegression, em.TruncatedRegression])
def test_level_at_one_limit_is_named(model_class):
    levels = np.resize(["a", "b", "c"], 300)
    table = pd.DataFrame({"x": X, "g": levels, "y": np.where(levels == "b", -9, Y)})
    with pytest.raises(em.DataError, match=r'coefficients of "g\[b\]" have no finite estimate'):
        em.fit(model_class("y ~ x + g", lower=-9), table)


@pytest.mark.parametrize("group_size", [4, 2000])
def test_variance_ratio_of_1e12_matches_balanced_anova(group_size):
    rng = np.random.default_rng(0)
    y = 1e6 * rng.normal(size=(12, 1)) + rng.normal(size=(12, group_size))
    table = pd.DataFrame({"g": np.repeat(np.arange(12), group_size), "y": y.ravel()})
    fit = em.fit(em.MixedModel("y ~ (1 | g)", reml=True), table)
    means = y.mean(axis=1)
    assert fit.converged
    assert fit.params.residual_variance == pytest.approx(y.var(axis=1, ddof=1).mean(), rel=1e-3)
    assert fit.params.covariance_g.item() == pytest.approx(means.var(ddof=1), rel=1e-3)
    np.testing.assert_allclose(fit.predict(table)[::group_size], means, rtol=0, atol=1e-3)
    errors = fit.standard_errors()
    assert errors.coefficients[0] == pytest.approx(means.std(ddof=1) / 12**0.5, rel=1e-3)
    assert errors.covariance_g.item() == pytest.approx(means.var(ddof=1) * (2 / 11) ** 0.5, 1e-2)


@pytest.mark.parametrize("has_slopes", [False, True])
def test_variance_ratio_of_1e12_matches_regression_within_groups(has_slopes):
    groups = np.arange(300) % 15
    indicators = np.eye(15)[groups]
    slopes = indicators * X[:, None] if has_slopes else X[:, None]
    matrix = np.hstack([indicators, slopes])
    y = matrix @ np.random.default_rng(1).normal(0, 1e6, matrix.shape[1]) + Y
    formula = "y ~ x + (x | g)" if has_slopes else "y ~ x + (1 | g)"
    fit = em.fit(em.MixedModel(formula, reml=True), pd.DataFrame({"g": groups, "x": X, "y": y}))
    expected = np.linalg.lstsq(matrix, y)[1].item() / (300 - matrix.shape[1])
    assert fit.params.residual_variance == pytest.approx(expected, rel=1e-3)


def test_singular_term_is_named_and_has_no_standard_errors():
    y = Y.reshape(10, 30) - Y.reshape(10, 30).mean(axis=1, keepdims=True)
    table = pd.DataFrame({"g": np.repeat(np.arange(10), 30), "y": y.ravel()})
    fit = em.fit(em.MixedModel("y ~ (1 | g)"), table)
    assert 'singular fit: in the term "g"' in " ".join(fit.summary().split())
    errors = fit.standard_errors()
    assert np.isnan(errors.covariance_g).all()
    assert errors.coefficients[0] == pytest.approx(y.std() / 300**0.5, rel=1e-3)
