"""Unidentified models, Heywood cases and degenerate components."""

import itertools

import numpy as np
import pandas as pd
import pytest

import spark_em as em
from spark_em.families.capabilities import FiniteVariable
from spark_em.models.mixture.identifiability import count_redundant_parameters
from tests.models.cases import CASES, CUSTOMERS, FLAGS, SEQUENCE_CASES

COUNTS = CUSTOMERS.assign(
    of_two=CUSTOMERS.flag0 + CUSTOMERS.flag1, rest=2 - CUSTOMERS.flag0 - CUSTOMERS.flag1, trials=2
)


def compute_table_rank(level_counts, k):
    """Return the rank of the Jacobian of the explicit table, at a random point."""
    rng = np.random.default_rng(0)
    columns = []
    for _ in range(k):
        factors = [rng.normal(size=count) for count in level_counts]
        for index, count in enumerate(level_counts):
            for unit in np.eye(count):
                vectors = [*factors[:index], unit, *factors[index + 1 :]]
                columns.append([np.prod(cell) for cell in itertools.product(*vectors)])
    return np.linalg.matrix_rank(columns)


@pytest.mark.parametrize("k", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "level_counts", [(2, 2), (5, 6), (2, 2, 2), (2, 2, 9), (3, 3, 3), (3, 4, 4), (2,) * 4, (2,) * 5]
)
def test_redundancy_matches_rank_of_explicit_table(level_counts, k):
    parameter_count = k * (1 + sum(count - 1 for count in level_counts))
    expected = parameter_count - compute_table_rank(level_counts, k)
    variables = tuple(FiniteVariable(count, 1) for count in level_counts)
    actual = count_redundant_parameters(variables, k)
    assert actual <= expected
    assert bool(actual) == bool(expected)


@pytest.mark.parametrize(
    ("family", "k", "parameter_count", "identified_count"),
    [
        (em.Categorical(FLAGS[:3]), 4, 15, 7),
        (em.Bernoulli(FLAGS), 3, 14, 13),  # Goodman (1974)
        (em.Binomial("of_two", 2), 2, 3, 2),  # Teicher (1963): two components need three trials.
        (em.Binomial("of_two", "trials"), 2, 3, 2),
        (em.Multinomial(["of_two", "rest"]), 2, 3, 2),
        ([em.Bernoulli("flag0"), em.Categorical("plan")], 2, 7, 5),
    ],
)
def test_unidentified_mixture_is_named_and_has_no_errors(
    family, k, parameter_count, identified_count
):
    fit = em.fit(em.Mixture(family, k), COUNTS)
    [finding] = fit.findings
    assert f"it has {parameter_count} parameters" in finding.message
    assert f'"{fit.columns[0]}"' in finding.message
    assert f"at most {identified_count}," in finding.message
    loaded = em.Fit.from_json(fit.to_json())
    assert finding.message in loaded.summary()
    assert loaded.metrics()["findings"][0]["code"] == "unidentified-model"
    for compute_errors in (fit.standard_errors, fit.bootstrap):
        with pytest.raises(em.DataError, match="not identified"):
            compute_errors()


def test_labels_fixed_values_or_a_continuous_column_identify_a_mixture():
    model = em.Mixture(em.Bernoulli(FLAGS[:2]), 2)
    assert not em.fit(model, CUSTOMERS, labels="region").findings
    assert not em.fit(model, CUSTOMERS, fixed={"probabilities": [[0.2] * 2, [0.8] * 2]}).findings
    assert not em.fit(em.Mixture([em.Bernoulli("flag0"), em.Gaussian("u")], 2), CUSTOMERS).findings


@pytest.mark.parametrize("name", ["VVV", "product", "categorical", "binomial", "factors", "markov"])
def test_regular_fit_has_no_findings(name):
    assert not em.fit(*(CASES | SEQUENCE_CASES)[name]).findings


def test_heywood_case_names_its_column_and_has_nan_errors():
    # One factor would need a squared loading of 0.8 × 0.8 / 0.5 > 1 for "b".
    correlations = [[1, 0.8, 0.5], [0.8, 1, 0.8], [0.5, 0.8, 1]]
    rows = np.random.default_rng(0).multivariate_normal(np.zeros(3), correlations, 500)
    fit = em.fit(em.FactorAnalysis(1), pd.DataFrame(rows, columns=list("abc")))
    assert 'Heywood case: the uniqueness of "b" is' in fit.summary()
    for errors in (fit.standard_errors(), fit.bootstrap(5).standard_errors()):
        assert np.isnan(errors.uniquenesses).tolist() == [False, True, False]
        assert np.isnan(errors.loadings[:, 0]).tolist() == [False, True, False]


def draw_narrow_cluster(row_count, deviation):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300 + row_count, 2)), columns=["a", "b"])
    indices = range(150, 150 + row_count)
    table.loc[indices, "a"] += 12
    table.loc[indices, "b"] = 5 + deviation * rng.normal(size=row_count)
    return table


@pytest.mark.parametrize(
    "model",
    [
        em.GaussianMixture(2),
        em.Mixture([em.Gaussian("a"), em.Laplace("b")], 2),
        em.HiddenMarkov(em.Gaussian(covariance="diag"), 2),
    ],
    ids=["gaussian", "product", "markov"],
)
@pytest.mark.parametrize(
    ("row_count", "deviation", "message"),
    [
        (60, 0, 'component 1 does not vary in some direction of "b";'),
        (5, 0.01, 'component 1 is nearly degenerate in "b":'),
        (60, 1e-6, 'component 1 is nearly degenerate in "b":'),
    ],
)
def test_degenerate_component_is_named_with_its_column(model, row_count, deviation, message):
    assert message in em.fit(model, draw_narrow_cluster(row_count, deviation)).summary()


def test_narrow_component_on_few_rows_has_nan_errors():
    errors = em.fit(em.GaussianMixture(2), draw_narrow_cluster(5, 0.01)).standard_errors()
    assert np.isnan(errors.means[1]).all()
    np.testing.assert_allclose(errors.means[0], 300**-0.5, rtol=0.1)
