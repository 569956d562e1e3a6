"""Rounded values, point masses, components that are narrow by chance, and sparse tables."""

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

import spark_em as em
from spark_em.core.blocks import Block
from spark_em.core.fields import Numeric
from spark_em.core.model import FitContext
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.families.base import gather_statistics
from tests.support import load_reference


def load_rounded_values(name):
    """Return the rows of a table that holds each value with its count."""
    table, _ = load_reference(name)
    return np.repeat(table.iloc[:, 0].to_numpy(), table["count"])


def get_spurious_gain(fit):
    return fit.record.estimate.spurious_gain


def compute_penalized_likelihood(fit):
    return fit.log_likelihood - get_spurious_gain(fit)


def fit_with_component_on(is_member, model, rows):
    """Start with one component on the rows `is_member`, and another on all others."""
    return em.fit(model, rows.assign(member=is_member.astype(int)), start="member")


@pytest.mark.parametrize(
    ("criterion", "prior"), [("bic", False), ("bic", True), ("icl", False), ("holdout", False)]
)
@pytest.mark.parametrize(
    ("name", "max_k", "min_deviation"),
    [("rounded_heights", 2, 5.0), ("rounded_diamond_tables", 3, 1.0)],
)
def test_heaps_do_not_win_a_selection(name, max_k, min_deviation, criterion, prior):
    candidates = [em.GaussianMixture(k, prior=prior) for k in (1, 2, 3, 4, 7)]
    best = em.select(candidates, load_rounded_values(name), criterion).best
    assert best.model.k <= max_k
    assert best.params.covariances.min() > min_deviation**2
    assert not best.findings


@pytest.mark.parametrize("has_weights", [False, True])
def test_component_as_narrow_as_the_rounding_is_not_demoted(has_weights):
    table, results = load_reference("rounded_magnitudes")
    rows = table if has_weights else table.loc[table.index.repeat(table["count"])]
    candidates = [em.GaussianMixture(k, "mag") for k in range(1, 6)]
    selection = em.select(candidates, rows, weights="count" if has_weights else None)
    assert selection.best.model.k == results["peer_estimates"]["k"]
    assert selection.rows[0]["ranked_value"] == selection.best.bic
    assert selection.best.bic <= results["peer_estimates"]["bic"]


@pytest.mark.parametrize("unit", [1, 1e-3])
@pytest.mark.parametrize(("low", "high"), [(165, 165.1), (180, 180.34), (170, 170.18)])
def test_component_on_heaped_heights_is_flagged_and_loses(low, high, unit):
    heights = load_rounded_values("rounded_heights")
    rows = pd.DataFrame({"height": unit * heights})
    is_member = (heights >= low) & (heights <= high)
    fit = fit_with_component_on(is_member, em.GaussianMixture(2, "height"), rows)
    single = em.fit(em.GaussianMixture(1), rows)
    assert "sits on one rounded value" in fit.findings[0].message
    assert compute_penalized_likelihood(fit) < single.log_likelihood < fit.log_likelihood


def test_no_value_of_a_rating_scale_gets_a_component():
    ratings = np.round(np.random.default_rng(0).normal(3.4, 1.1, 3000)).clip(1, 5)
    best = em.select([em.GaussianMixture(k) for k in range(1, 6)], ratings).best
    assert best.params.covariances.min() > 0.4**2


def test_components_that_predict_an_unrelated_indicator_lose():
    rng = np.random.default_rng(0)
    clusters, flags = rng.integers(2, size=(2, 600))
    rows = pd.DataFrame({"x": rng.normal(12 * clusters), "flag": flags})
    model = em.GaussianMixture(2, ["x", "flag"])
    crossed = fit_with_component_on(clusters == flags, model, rows)
    regular = fit_with_component_on(clusters == 1, model, rows)
    assert 'one rounded value of "flag"' in crossed.summary()
    assert compute_penalized_likelihood(crossed) < regular.log_likelihood - 100
    assert get_spurious_gain(regular) == 0


def test_regular_optima_of_rounded_data_have_no_penalty():
    oils, results = load_reference("rounded_olive_oils")
    fit = em.fit(em.GaussianMixture(6), oils, start=results["estimates"])
    assert fit.log_likelihood == pytest.approx(results["log_likelihood"], abs=0.01)
    assert (get_spurious_gain(fit), len(fit.findings)) == (0, 0)
    # Of the 50 setosa flowers, 29 have a petal width of 0.2.
    iris, results = load_reference("iris")
    fit = em.fit(em.GaussianMixture(3, results["columns"]), iris)
    assert (get_spurious_gain(fit), len(fit.findings)) == (0, 0)


@pytest.mark.parametrize("decimals", [2, 0])
@pytest.mark.parametrize(("zero_count", "criterion"), [(60, "bic"), (300, "bic"), (300, "holdout")])
def test_zero_spend_is_fitted_and_wins(zero_count, decimals, criterion):
    rng = np.random.default_rng(0)
    spend = np.append(np.zeros(zero_count), np.round(rng.gamma(3, 30, 700), decimals))
    best = em.select([em.GaussianMixture(k) for k in range(1, 5)], spend, criterion).best
    assert best.collapsed == [0]
    assert best.params.weights[0] * len(spend) == pytest.approx(zero_count, abs=1)
    assert "rounded" not in best.summary()


@pytest.mark.parametrize("seed", range(3))
def test_default_fit_finds_a_small_point_mass_beside_skewed_amounts(seed):
    amounts = np.round(np.random.default_rng(seed).lognormal(3.5, 0.8, 700), 2)
    fit = em.fit(em.GaussianMixture(2), np.append(np.zeros(60), amounts))
    np.testing.assert_allclose(fit.params.means.ravel(), [0, amounts.mean()], rtol=1e-4, atol=1e-9)


def test_point_mass_within_a_continuous_cluster_wins():
    changes = np.append(np.zeros(50), np.random.default_rng(0).normal(size=950))
    rows = pd.DataFrame({"change": changes})
    fit = fit_with_component_on(changes == 0, em.GaussianMixture(2, "change"), rows)
    single = em.fit(em.GaussianMixture(1), rows)
    assert compute_penalized_likelihood(fit) > single.log_likelihood + 50


@pytest.mark.parametrize(("row_count", "d"), [(100, 1), (150, 2), (600, 4)])
def test_rows_near_a_hyperplane_gain_nothing_and_are_flagged(row_count, d):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(row_count, d))).rename(columns=str)
    model = em.GaussianMixture(2, list(rows))
    narrow_count = 0
    for _ in range(30):
        distances = np.abs(rows.to_numpy() @ rng.normal(size=d) - rng.normal())
        fit = fit_with_component_on(distances < np.sort(distances)[5 * d + 2], model, rows)
        if np.linalg.eigvalsh(fit.params.covariances).min() < 0.15**2:
            narrow_count += 1
            assert [finding.code for finding in fit.findings] == ["degenerate-component"]
            single = em.fit(em.GaussianMixture(1), rows)
            assert compute_penalized_likelihood(fit) < single.log_likelihood + 2 * d + 1
    assert narrow_count


@pytest.mark.parametrize(("center", "row_count"), [(0, 150), (8, 15)], ids=["within", "apart"])
def test_real_narrow_cluster_has_no_penalty(center, row_count):
    rng = np.random.default_rng(0)
    values = np.vstack([rng.normal(size=(800, 2)), rng.normal(center, 0.05, (row_count, 2))])
    rows = pd.DataFrame(values, columns=["a", "b"])
    fit = fit_with_component_on(rows.index >= 800, em.GaussianMixture(2, ["a", "b"]), rows)
    assert fit.params.covariances[1].max() < 0.1**2
    assert (get_spurious_gain(fit), len(fit.findings)) == (0, 0)


@pytest.mark.parametrize("family", [em.Gaussian(), em.LinearRegression("b ~ a")], ids=repr)
def test_stack_of_degenerate_runs_has_the_gains_of_each_run(family):
    rng = np.random.default_rng(0)
    values = np.round(rng.normal(size=(2, 300)) * [[30], [2]])
    block = Block(values, np.ones(300))
    context = FitContext(Sample(block, ["a", "b"], is_complete=True), lambda task: task(block))
    prepared = family.bind((Numeric("a"), Numeric("b"))).prepare(context)
    indices = np.arange(300)
    memberships = [values[1] == 0, indices < 2, values[0] > 0, np.abs(values[1] - 1.5) < 1]
    weights = np.array([[is_member, ~is_member] for is_member in memberships], float)

    def compute_gains(weights):
        stacked = weights.reshape(-1, 300)
        initial = Params(**prepared.estimate_initial_params(block, stacked))
        stats = gather_statistics(prepared, initial, block, stacked)
        params = Params(**prepared.m_step(stats, initial))
        return prepared.compute_spurious_gains(params, weights.sum(axis=-1))

    gains = compute_gains(weights)
    np.testing.assert_allclose(gains, [compute_gains(run) for run in weights], strict=True)
    assert (gains[:3, 0] > 0).tolist() == [True, True, False]


def test_regression_through_few_rows_is_flagged_and_loses():
    table, results = load_reference("regression_mixture_two_curves")
    model = em.Mixture(em.LinearRegression("yn ~ x + I(x**2)"), 3)
    thin = em.fit(model, table, start=results["peer_estimates"])
    assert "it has only about 12 rows" in thin.summary()
    fit = em.fit(model, table)
    assert fit.params.sigmas.min() > 1.5
    assert not fit.findings


def test_flat_regression_on_one_rounded_response_is_flagged_and_loses():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    rows = pd.DataFrame({"x": x, "y": np.round(x + rng.normal(0, 1.5, 500))})
    family = em.LinearRegression("y ~ x")
    fit = fit_with_component_on(rows.y == 1, em.Mixture(family, 2), rows)
    assert "sits on one rounded value" in fit.summary()
    assert compute_penalized_likelihood(fit) < em.fit(em.Mixture(family, 1), rows).log_likelihood


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_digits_are_clustered_as_well_as_by_k_means(covariance):
    pixels, digits = load_digits(n_class=5, return_X_y=True)
    fit = em.fit(em.GaussianMixture(5, covariance=covariance), pixels)
    k_means_labels = KMeans(5, n_init=10, random_state=0).fit_predict(pixels)
    expected = normalized_mutual_info_score(digits, k_means_labels)
    assert normalized_mutual_info_score(digits, fit.predict(pixels)) >= expected
    assert not fit.collapsed


def draw_sparse_table(kind):
    """Return three clusters of counts, or of two measurements beside unrelated indicators."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=600)
    if kind == "counts":
        rates = 0.02 + 2.0 * (np.arange(60) // 10 == np.arange(3)[:, None])
        return rng.poisson(rates[labels]).astype(float), labels
    indicators = [np.eye(count)[rng.integers(count, size=600)] for count in (5, 12)]
    return np.hstack([rng.normal(6 * labels[:, None], size=(600, 2)), *indicators]), labels


@pytest.mark.parametrize("covariance", ["diag", "full"])
@pytest.mark.parametrize("kind", ["counts", "indicators"])
def test_constant_columns_do_not_decide_the_clusters_in_any_units(kind, covariance):
    rows, labels = draw_sparse_table(kind)
    units = 2.0 ** np.random.default_rng(1).integers(-9, 9, rows.shape[1])
    model = em.GaussianMixture(3, covariance=covariance)
    fit = em.fit(model, rows)
    assert adjusted_rand_score(labels, fit.predict(rows)) > 0.95
    rescaled = em.fit(model, rows * units)
    expected = fit.log_likelihood - len(rows) * np.log(units).sum()
    assert rescaled.log_likelihood == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("kind", ["counts", "indicators"])
def test_one_component_of_a_sparse_table_is_exact_and_does_not_win(kind):
    rows, _ = draw_sparse_table(kind)
    selection = em.select([em.GaussianMixture(k, covariance="diag") for k in (1, 2, 3)], rows)
    assert selection.best.model.k == 3
    np.testing.assert_allclose(selection.fits[0].params.covariances[0].diagonal(), rows.var(axis=0))


def test_wide_point_mass_is_not_taken_for_a_sparse_table():
    rows = np.random.default_rng(0).normal(5, 1, (500, 30))
    rows[:300] = 0
    fit = em.fit(em.GaussianMixture(2, covariance="diag"), rows)
    assert fit.collapsed == [0]
    np.testing.assert_allclose(fit.params.covariances[1].diagonal(), rows[300:].var(axis=0))
