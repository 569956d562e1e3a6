"""Formulas and design matrices, through a regression with one component."""

import formulaic
import numpy as np
import pandas as pd
import pytest

import spark_em as em
from tests.support import to_spark

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "y": RNG.lognormal(size=200),
        "a": RNG.normal(size=200),
        "my b": RNG.uniform(1, 2, 200),
        "g": RNG.choice(["p", "q", "r"], 200),
        "h": RNG.integers(8, 12, 200),
    }
)


def fit_regression(formula, table=TABLE, **options):
    return em.fit(em.Mixture(em.LinearRegression(formula), 1), table, **options)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1",
        "y ~ .",
        "y ~ 0 + g + a",
        "log(y) ~ a * g + np.sqrt(`my b`)",
        "y ~ g:C(h) + a:g",
        "y ~ C(g, Treatment('q')) + I(a**2 / (1 + h)) + h",
        "y ~ (a + `my b` + g)**2",
    ],
)
def test_coefficients_match_least_squares_on_the_formulaic_matrix(formula):
    responses, matrix = formulaic.model_matrix(formula, TABLE)
    expected = np.linalg.lstsq(matrix, responses, rcond=None)[0][:, 0]
    actual = fit_regression(formula).params.coefficients[0]
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=1e-9)


def test_terms_name_the_coefficients():
    expected = ["Intercept", "a", "g[q]", "g[r]", "a:g[q]", "a:g[r]"]
    assert fit_regression("y ~ a * g").terms == expected


def assert_fit_equals_least_squares(fit, columns, responses=TABLE.y):
    matrix = np.column_stack([np.ones(len(responses)), *columns])
    expected = np.linalg.lstsq(matrix, responses)[0]
    np.testing.assert_allclose(fit.params.coefficients[0], expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "text"),
    [("1", "`1`"), ("class", "class"), ("yield", "yield"), (".", "`.`"), ("a~b)", "`a~b)`")],
)
def test_any_column_name_is_accepted_in_terms_and_calls(name, text):
    table = TABLE.rename(columns={"a": name})
    fit = fit_regression(f"y ~ {text} + I({text}^2 + 1)", table)
    assert_fit_equals_least_squares(fit, [TABLE.a, TABLE.a**2 + 1])
    assert fit_regression("y ~ .", table[["y", name]]).terms == ["Intercept", name]


def test_factor_and_offset_have_their_meaning_in_r():
    fit = fit_regression("y ~ factor(h) + offset(2 * a)")
    indicators = [TABLE.h == level for level in (9, 10, 11)]
    assert_fit_equals_least_squares(fit, indicators, TABLE.y - 2 * TABLE.a)


def test_poly_and_scale_are_learned_from_all_rows_and_saved():
    table = pd.DataFrame(np.random.default_rng(1).lognormal(size=(40_000, 3)), columns=list("yab"))
    fit = fit_regression("y ~ poly(a, 3) + scale(b)", table, tol=1e-15)
    q, r = np.linalg.qr(np.vander(table.a - table.a.mean(), 4, increasing=True))
    polynomials = (q * np.sign(r.diagonal())).T[1:]
    standardized = (table.b - table.b.mean()) / table.b.std()
    assert_fit_equals_least_squares(fit, [*polynomials, standardized], table.y)
    loaded = em.Fit.from_json(fit.to_json())
    np.testing.assert_allclose(loaded.log_density(table[:3]), fit.log_density(table)[:3])


def test_dates_and_timestamps_are_days_since_1970():
    days = 19_000 + np.arange(200)
    timestamps = pd.to_datetime(days, unit="D")
    fit = fit_regression("y ~ day", TABLE.assign(day=timestamps.date))
    assert_fit_equals_least_squares(fit, [days])
    log_densities = em.Fit.from_json(fit.to_json()).log_density(TABLE.assign(day=timestamps))
    assert log_densities.sum() == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize(
    "create_model",
    [
        lambda formula: em.Mixture([em.LinearRegression(formula), em.Gaussian("my b")], 1),
        lambda formula: em.CensoredRegression(formula, lower=0.5),
        lambda formula: em.TruncatedRegression(f"log(y) {formula[1:]}", lower=-9),
        lambda formula: em.MixedModel(f"{formula} + (1 | h)", reml=True),
    ],
)
def test_later_aliased_terms_are_dropped_and_reported(create_model):
    table = TABLE.assign(constant=0.1, double=2 * TABLE.a + 1, copy=TABLE.g)
    expected = em.fit(create_model("y ~ a + g"), table)
    fit = em.fit(create_model("y ~ a + constant + double + g + copy"), table)
    loaded = em.Fit.from_json(fit.to_json())
    assert (loaded.terms, loaded.n_params) == (expected.terms, expected.n_params)
    assert loaded.findings[0].code == "aliased-terms"
    assert '"constant", "double", "copy[q]", "copy[r]"' in loaded.findings[0].message
    np.testing.assert_allclose(loaded.log_density(table), expected.log_density(table), atol=1e-6)
    errors = loaded.standard_errors(table).coefficients
    np.testing.assert_allclose(errors, expected.standard_errors().coefficients, rtol=1e-4)


def test_predictor_with_a_large_offset_loses_no_precision():
    fit = fit_regression("y ~ a")
    offset_fit = fit_regression("y ~ a", TABLE.assign(a=TABLE.a + 1.7e9))
    slope = fit.params.coefficients[0, 1]
    error = fit.standard_errors().coefficients[0, 1]
    assert offset_fit.params.coefficients[0, 1] == pytest.approx(slope, rel=1e-5)
    assert offset_fit.standard_errors().coefficients[0, 1] == pytest.approx(error, rel=1e-3)


def test_level_in_a_single_row_is_estimated_on_spark(spark):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": rng.normal(size=100_000), "g": "usual"})
    table.loc[77] = 50.0, "very rare"
    fit = fit_regression("y ~ g", to_spark(spark, table, 5), distributed=True)
    assert fit.params.coefficients.sum() == pytest.approx(50)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ 0 + I(0 * a)", "have no coefficients"),
        ("y ~ poly(h, 4)", "at least 5 distinct values"),
        ("y ~ scale(constant)", "at least 2 distinct values"),
        ("y ~ absent", 'no column "absent"'),
        ("g ~ a", 'column "g" holds'),
        ("y ~ C(g, Treatment('z'))", 'no level "z"'),
    ],
)
def test_invalid_predictors_are_named_in_the_error(formula, message):
    with pytest.raises(em.DataError, match=message):
        fit_regression(formula, TABLE.assign(constant=0.1, copy=TABLE.g))


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ I(open('ran', 'w'))",
        "y ~ {a.__class__()}",
        "y ~ scale(a, 2)",
        "y ~ g:offset(a)",
        "y ~ a |b",
        "y ~ (a",
        "y + a ~ h",
        "a + h",
        "y ~ y + a",
    ],
)
def test_invalid_formula_is_rejected_without_being_evaluated(formula, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(em.SettingError, match="formula"):
        fit_regression(formula)
    assert not list(tmp_path.iterdir())
