"""Default fits compared with those of other software, in memory and with every pass on Spark."""

import numpy as np
import pytest

import spark_em as em
from tests.support import load_reference, to_spark

REGRESSION_NAMES = {"coefficients": "coefficients", "sigma": "sigma"}


@pytest.fixture(params=["memory", pytest.param("spark", marks=pytest.mark.spark)])
def fit_model(request):
    def fit_on_backend(model, table, **options):
        if request.param == "memory":
            return em.fit(model, table, **options)
        frame = to_spark(request.getfixturevalue("spark"), table)
        return em.fit(model, frame, distributed=True, **options)

    return fit_on_backend


def assert_matches_reference(fit, expected, reference_names, component_order=...):
    """`reference_names` maps the name of each parameter to its name in `expected`."""
    assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=2e-6)
    assert fit.n_params == expected["n_params"]
    sections = {"estimates": fit.params}
    if "standard_errors" in expected:
        sections["standard_errors"] = fit.standard_errors()
    for section, values in sections.items():
        expected_values = expected.get(section, {})
        for name, reference_name in reference_names.items():
            if reference_name in expected_values:
                actual = np.asarray(values[name])[component_order].ravel()
                desired = np.ravel(expected_values[reference_name])
                np.testing.assert_allclose(actual, desired, rtol=1e-3, atol=1e-6)


def test_poisson_mixture_matches_reference(fit_model):
    table, expected = load_reference("poisson_mixture_deaths")
    fit = fit_model(em.Mixture(em.Poisson(), 2), table, weights="freq")
    assert_matches_reference(fit, expected, {"weights": "weights", "rates": "rates"})


def test_poisson_mixture_needs_no_more_passes_than_squarem():
    table, expected = load_reference("poisson_mixture_deaths")
    fit = em.fit(em.Mixture(em.Poisson(), 2), table, weights="freq", start=expected["start"])
    assert fit.passes <= 72
    np.testing.assert_allclose(fit.params.rates[:, 0], expected["estimates"]["rates"], atol=1e-6)


@pytest.mark.parametrize("k", [2, 3])
def test_bernoulli_mixture_matches_reference(fit_model, k):
    table, expected = load_reference("latent_class_verbal_aggression")
    fit = fit_model(em.Mixture(em.Bernoulli(), k), table)
    names = {"weights": "weights", "probabilities": "probabilities"}
    order = np.argsort(-fit.params.weights)
    assert_matches_reference(fit, expected["fits"][f"{k}_classes"], names, order)


def test_categorical_mixture_of_text_columns_matches_reference(fit_model):
    table, expected = load_reference("latent_class_verbal_aggression")
    fit = fit_model(em.Mixture(em.Categorical(), 3), table.map({0: "no", 1: "yes"}.get))
    assert fit.levels["S1DoCurse"] == ("no", "yes")
    order = np.argsort(-fit.params.weights)
    assert_matches_reference(fit, expected["fits"]["3_classes"], {"weights": "weights"}, order)


def test_regression_mixture_matches_reference(fit_model):
    table, expected = load_reference("regression_mixture_tone")
    model = em.Mixture(em.LinearRegression("tuned ~ stretchratio"), 2)
    assert fit_model(model, table).log_likelihood > expected["loglik"] - 1e-6
    fit = fit_model(model, table, start=expected["start"])
    assert_matches_reference(fit, expected, {name: name for name in expected["estimates"]})


@pytest.mark.parametrize(("name", "df"), [("newcomb", 4), ("newcomb", None), ("stackloss", 4)])
def test_student_t_matches_reference(fit_model, name, df):
    table, expected = load_reference(f"student_t_{name}")
    fit = fit_model(em.Mixture(em.StudentT(df=df), 1), table)
    names = {"locations": "location", "scatters": "scatter", "df": "df"}
    assert_matches_reference(fit, expected["fits"]["df_fixed_4" if df else "df_free"], names)


def test_allele_frequencies_match_reference(fit_model):
    table, expected = load_reference("abo_ulcer")
    for section in ("estimates", "standard_errors"):
        expected[section] = {"frequencies": [expected[section][allele] for allele in "ABO"]}
    fit = fit_model(em.AlleleFrequencies.abo("phenotype"), table, weights="count")
    assert_matches_reference(fit, expected, {"frequencies": "frequencies"})


@pytest.mark.parametrize("name", ["affairs", "affairs_two_sided", "tobin"])
def test_censored_regression_matches_reference(fit_model, name):
    table, expected = load_reference(f"censored_{name}")
    fit = fit_model(em.CensoredRegression("~ .", lower="lower", upper="upper"), table)
    assert fit.terms[1:] == expected["terms"][1:]
    assert_matches_reference(fit, expected, REGRESSION_NAMES)


@pytest.mark.parametrize("name", ["tobin", "wages"])
def test_truncated_regression_matches_reference(fit_model, name):
    table, expected = load_reference(f"truncated_{name}")
    fit = fit_model(em.TruncatedRegression("y ~ .", expected["lower"], expected["upper"]), table)
    assert_matches_reference(fit, expected, REGRESSION_NAMES)


def test_factor_analysis_matches_reference(fit_model):
    table, expected = load_reference("factor_mtcars")
    fit = fit_model(em.FactorAnalysis(2), table)
    assert_matches_reference(fit, expected, {"mean": "mean", "uniquenesses": "uniquenesses"})
    expected_loadings = expected["estimates"]["loadings"]
    np.testing.assert_allclose(np.abs(fit.params.loadings), np.abs(expected_loadings), 1e-3)


@pytest.mark.parametrize(
    ("form", "reference_name"), [("Rasch", "rasch_unit_slope"), ("1PL", "1PL"), ("2PL", "2PL")]
)
def test_item_response_matches_reference(fit_model, form, reference_name):
    table, reference = load_reference("irt_lsat6")
    expected = reference["fits"][reference_name]
    fit = fit_model(em.ItemResponse(form), table)
    assert_matches_reference(fit, expected, {name: name for name in expected["estimates"]})
