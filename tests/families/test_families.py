"""Each family against SciPy's densities, maximum-likelihood fits and distribution functions."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse, stats
from scipy.special import logsumexp

import spark_em as em
from spark_em.families.poisson import PreparedPoisson
from spark_em.kernels import medians
from tests.models.cases import (
    CUSTOMERS,
    FAMILIES,
    INCOMPLETE_CUSTOMERS,
    draw_customers,
    draw_documents,
)
from tests.support import assert_params_close

#: Each returns SciPy's distribution for parameters p, component j, column c and table t.
DISTRIBUTIONS = {
    "poisson": lambda p, j, c, t: stats.poisson(p.rates[j, c]),
    "bernoulli": lambda p, j, c, t: stats.bernoulli(p.probabilities[j, c]),
    "binomial": lambda p, j, c, t: stats.binom(10, p.probabilities[j, c]),
    "binomial with a trials column": lambda p, j, c, t: stats.binom(
        t.offers, p.probabilities[j, c]
    ),
    "exponential": lambda p, j, c, t: stats.expon(scale=1 / p.rates[j, c]),
    "gamma": lambda p, j, c, t: stats.gamma(p.shapes[j, c], scale=1 / p.rates[j, c]),
    "log-normal": lambda p, j, c, t: stats.lognorm(p.sdlog[j, c], scale=np.exp(p.meanlog[j, c])),
    "laplace": lambda p, j, c, t: stats.laplace(p.locations[j, c], p.scales[j, c]),
    "regression": lambda p, j, c, t: stats.norm(
        np.polyval(p.coefficients[j, ::-1], t.x), p.sigmas[j]
    ),
}


def get_modeled_columns(name):
    return getattr(FAMILIES[name], "columns", ["y"])


def is_discrete(distribution):
    return hasattr(distribution, "pmf")


def compute_log_density(distribution, values):
    """Return zero for a missing value."""
    evaluate = distribution.logpmf if is_discrete(distribution) else distribution.logpdf
    return np.nan_to_num(evaluate(values))


def count_matching_labels(expected, predicted):
    return pd.crosstab(expected, predicted).max().sum()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_density_of_observed_values_matches_scipy(name):
    table = INCOMPLETE_CUSTOMERS
    fit = em.fit(em.Mixture(FAMILIES[name], 2), table)
    log_joint = np.tile(np.log(fit.params.weights), (len(table), 1))
    for component in range(2):
        for index, column in enumerate(get_modeled_columns(name)):
            distribution = DISTRIBUTIONS[name](fit.params, component, index, table)
            log_joint[:, component] += compute_log_density(distribution, table[column])
    np.testing.assert_allclose(fit.log_density(table), logsumexp(log_joint, axis=1), 1e-11, 1e-12)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_pass_kolmogorov_smirnov(name):
    fit = em.fit(em.Mixture(FAMILIES[name], 2), CUSTOMERS)
    draws = fit.sample(20_000, seed=1)
    if not isinstance(draws, pd.DataFrame):
        draws = pd.DataFrame(draws, columns=fit.columns)
    for index, column in enumerate(get_modeled_columns(name)):
        components = [DISTRIBUTIONS[name](fit.params, j, index, draws) for j in range(2)]
        # A discrete value's probability integral transform is uniform over its jump in the CDF.
        previous = draws[column] - 1 if is_discrete(components[0]) else draws[column]
        lower = fit.params.weights @ [component.cdf(previous) for component in components]
        upper = fit.params.weights @ [component.cdf(draws[column]) for component in components]
        uniforms = np.random.default_rng(0).uniform(lower, upper)
        assert stats.kstest(uniforms, "uniform").pvalue > 1e-3


def test_student_marginal_densities_and_draws_match_scipy():
    fit = em.fit(em.Mixture(FAMILIES["student"], 2), INCOMPLETE_CUSTOMERS)
    params = fit.params
    rows = INCOMPLETE_CUSTOMERS[["u", "v"]].dropna(how="all").to_numpy()[:60]
    for row, actual in zip(rows, fit.log_density(rows), strict=True):
        observed = ~np.isnan(row)
        densities = [
            stats.multivariate_t.pdf(
                row[observed], location[observed], scatter[np.ix_(observed, observed)], df
            )
            for location, scatter, df in zip(
                params.locations, params.scatters, params.df, strict=True
            )
        ]
        assert actual == pytest.approx(np.log(params.weights @ densities), rel=1e-11)

    scales = np.sqrt(params.scatters.sum(axis=(1, 2)))
    sum_distribution = stats.t(params.df, params.locations.sum(axis=1), scales)
    sums = fit.sample(20_000).sum(axis=1)
    uniforms = sum_distribution.cdf(sums[:, None]) @ params.weights
    assert stats.kstest(uniforms, "uniform").pvalue > 1e-3


def test_student_imputes_from_the_conditional_t():
    params = {"weights": [1], "locations": [[0, 0]], "scatters": [[1, 0.6], [0.6, 1]], "df": 3}
    fit = em.Fit.given(em.Mixture(em.StudentT(), 1), params)
    draws = fit.impute(np.tile([4, np.nan], (20_000, 1)), draw=True)[:, 1]
    assert stats.kstest(draws, stats.t(4, 2.4, np.sqrt(0.64 * 19 / 4)).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("df", "lower", "upper"), [(0.7, 0.6, 0.8), (3, 2.7, 3.4), (1e9, 50, 1e4)])
def test_student_recovers_degrees_of_freedom_from_cauchy_to_normal(df, lower, upper):
    values = np.random.default_rng(0).standard_t(df, 5000)
    fit = em.fit(em.Mixture(em.StudentT(), 1), values)
    assert lower < fit.params.df[0] <= upper
    assert fit.log_likelihood > stats.t.logpdf(values, *stats.t.fit(values)).sum() - 0.01


@pytest.mark.parametrize("shape", [0.05, 1, 400, 1e6])
def test_gamma_shape_is_the_maximum_likelihood_estimate(shape):
    values = np.random.default_rng(0).gamma(shape, 1e-3, 500)
    fit = em.fit(em.Mixture(em.Gamma(), 1), values)
    assert fit.params.shapes[0, 0] == pytest.approx(stats.gamma.fit(values, floc=0)[0], rel=1e-5)


@given(st.lists(st.integers(-50, 50), min_size=3, max_size=40, unique=True), st.integers(0, 99))
def test_laplace_location_is_the_weighted_median(integers, seed):
    values = np.array(integers) * 0.1 + 1e3
    weights = np.random.default_rng(seed).integers(1, 9, len(values))
    fit = em.fit(em.Mixture(em.Laplace(), 1), values, weights=weights)
    min_deviation = (np.abs(values - values[:, None]) @ weights).min() / weights.sum()
    assert fit.params.scales[0, 0] == pytest.approx(min_deviation, rel=1e-6)


def test_binned_deviation_bounds_the_true_deviation_and_does_not_increase():
    rng = np.random.default_rng(0)
    for center in rng.normal(size=20) * 10.0 ** rng.integers(-3, 4, 20):
        values = rng.normal(size=(1, 99))
        weights = rng.random((1, 99))
        bins = np.zeros((1, 1, medians.BIN_COUNT, 3))
        medians.add_to_bins(values, np.array([[center]]), np.ones((1, 1)), weights, bins)
        shifts, bounds = medians.estimate_median(bins)
        old_deviation = (weights * np.abs(values - center)).sum()
        new_deviation = (weights * np.abs(values - (center + shifts.item()))).sum()
        assert new_deviation - 1e-9 <= bounds.item() <= old_deviation + 1e-9


def test_laplace_standard_errors_match_the_asymptotic_formula():
    fit = em.fit(em.Mixture(em.Laplace(), 1), np.random.default_rng(0).laplace(3, 2, 40_000))
    assert fit.standard_errors().locations[0, 0] == pytest.approx(2 / 200, rel=0.03)


def test_sparse_and_dense_counts_give_the_same_fit():
    counts, topics = draw_documents()
    dense = counts.toarray()
    model = em.Mixture(em.Multinomial(), 3)
    fit = em.fit(model, counts)
    log_densities = [
        stats.multinomial.logpmf(dense, counts.sum(axis=1), probabilities)
        for probabilities in fit.params.probabilities
    ]
    expected = logsumexp(np.transpose(log_densities) + np.log(fit.params.weights), axis=1)
    np.testing.assert_allclose(fit.log_density(counts), expected, 1e-10)
    assert count_matching_labels(topics, fit.predict(counts)) > 0.97 * len(topics)
    for table in (dense, pd.DataFrame(dense), pa.table({"c": list(dense)})):
        dense_fit = em.fit(model, table, start=dict(fit.params))
        assert dense_fit.log_likelihood == pytest.approx(fit.log_likelihood, rel=1e-10)
    draws = fit.sample(50)
    assert sparse.issparse(draws)
    assert set(draws.sum(axis=1)) <= set(counts.sum(axis=1))


def test_sparse_vocabulary_may_exceed_the_maximum_dense_width():
    counts, topics = draw_documents()
    wide = sparse.csr_array((counts.data, counts.indices * 1000, counts.indptr), (300, 120_000))
    fit = em.fit(em.Mixture(em.Multinomial(), 3), wide)
    assert count_matching_labels(topics, fit.predict(wide)) > 290


def test_product_of_families_recovers_components_with_missing_values():
    table, labels = draw_customers(3000, missing=0.2)
    families = [em.Gamma("spend"), em.Exponential("wait"), em.Poisson("visits"), em.Categorical()]
    table = table[["spend", "wait", "visits", "plan", "region"]]
    fit = em.select([em.Mixture(families, k) for k in (1, 2, 3)], table).best
    assert fit.model.k == 2
    assert (fit.predict(table) == labels).mean() > 0.97
    assert {"gamma_rates", "exponential_rates", "poisson_rates", "shapes"} < set(fit.params)
    assert list(fit.sample(3).columns) == list(table.columns)
    assert "plan = pro" in fit.summary()


def test_mixture_of_the_gaussian_family_equals_gaussian_mixture():
    actual = em.fit(em.Mixture(em.Gaussian(["u", "v"], "tied"), 2), INCOMPLETE_CUSTOMERS)
    expected = em.fit(em.GaussianMixture(2, ["u", "v"], "tied"), INCOMPLETE_CUSTOMERS)
    assert actual.params == expected.params


def test_outcome_absent_from_the_sample_gets_its_probability():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 200_000)
    table = pd.DataFrame({"x": rng.normal(9 * labels), "event": 0, "site": "common"})
    table.loc[np.flatnonzero(labels)[:2], ["event", "site"]] = 1, "rare"
    families = [em.Gaussian("x"), em.Bernoulli("event"), em.Categorical("site")]
    params = em.fit(em.Mixture(families, 2), table).params
    expected = pytest.approx(2 / labels.sum(), rel=0.1)
    assert params.bernoulli_probabilities[1, 0] == expected
    assert params.categorical_probabilities[1, 0, 1] == expected


def test_probability_on_the_boundary_has_zero_standard_error():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, (500, 1))
    probabilities = np.where(labels, [1, 0.9, 0.9, 0.9, 0.8], [0, 0.1, 0.1, 0.2, 0.1])
    fit = em.fit(em.Mixture(em.Bernoulli(), 2), rng.random((500, 5)) < probabilities)
    is_on_boundary = np.abs(fit.params.probabilities - 0.5) > 0.5 - 1e-6
    assert is_on_boundary.any()
    np.testing.assert_array_equal(fit.standard_errors().probabilities == 0, is_on_boundary)


def test_poisson_mixture_fits_zero_inflation_with_a_zero_rate():
    rng = np.random.default_rng(0)
    counts = rng.poisson(3, 2000)
    counts[rng.random(2000) >= 0.6] = 0
    fit = em.fit(em.Mixture(em.Poisson(), 2), counts)

    def compute_loss(params):
        weight, rate = params
        point_mass = np.where(counts == 0, 1 - weight, 0.0)
        return -np.log(weight * stats.poisson.pmf(counts, rate) + point_mass).sum()

    min_loss = optimize.minimize(compute_loss, [0.6, 3], method="Nelder-Mead").fun
    assert fit.log_likelihood > -min_loss - 1e-6


@pytest.mark.parametrize(
    "name", ["gamma", "log-normal", "exponential", "laplace", "student", "regression"]
)
def test_fit_is_invariant_to_units(name):
    model = em.Mixture(FAMILIES[name], 2)
    columns = list(get_modeled_columns(name))
    scaled = CUSTOMERS.copy()
    scaled[columns] *= 1e7
    log_jacobian = len(CUSTOMERS) * len(columns) * np.log(1e7)
    expected = em.fit(model, CUSTOMERS).log_likelihood
    assert em.fit(model, scaled).log_likelihood + log_jacobian == pytest.approx(expected, abs=1e-3)


def test_each_pass_evaluates_only_distinct_rows(monkeypatch):
    rows = np.tile(np.random.default_rng(0).poisson(3.0, (40_000, 8)), (8, 1))
    row_counts = []
    accumulate_statistics = PreparedPoisson.accumulate_statistics

    def record_row_count(family, params, tile, *arguments):
        row_counts.append(len(tile))
        accumulate_statistics(family, params, tile, *arguments)

    monkeypatch.setattr(PreparedPoisson, "accumulate_statistics", record_row_count)
    fit = em.fit(em.Mixture(em.Poisson(), 1), rows, start={"weights": [1], "rates": np.ones(8)})
    assert sum(row_counts) == fit.passes * len(np.unique(rows, axis=0))
    assert_params_close(fit.params, {"rates": rows.mean(axis=0)[None]}, 1e-12)


def test_holdout_selection_recovers_k_despite_duplicate_rows():
    rng = np.random.default_rng(0)
    rows = rng.random((3000, 5)) < np.where(rng.integers(0, 2, (3000, 1)), 0.8, 0.2)
    candidates = [em.Mixture(em.Bernoulli(), k) for k in (1, 2, 3, 4)]
    assert em.select(candidates, rows, "holdout").best.model.k == 2


@pytest.mark.parametrize(
    ("family", "value", "message"),
    [
        (em.Poisson(), 2.5, "2.5 in 1 row; a Poisson count"),
        (em.Poisson(), -1, "-1 in 1 row; a Poisson count"),
        (em.Bernoulli(), 2, "2 in 1 row; a Bernoulli value is 0 or 1"),
        (em.Binomial(trials=3), 4, "4 in 1 row; a binomial count is a whole number from 0 to 3"),
        (em.Binomial("a", "b"), 2, "2 in 1 row; a binomial count .* its trials"),
        (em.Multinomial(), 0.5, "0.5 in 1 row; multinomial counts"),
        (em.Multinomial(), None, "null in 1 row; a row needs all its counts"),
        (em.Exponential(), -1e-9, "-1e-09 in 1 row; an exponential value"),
        (em.Gamma(), 0, "0 in 1 row; a gamma value is above 0"),
        (em.LogNormal(), 0, "0 in 1 row; a log-normal value is above 0"),
        (em.LinearRegression("b ~ a"), None, "null in 1 row; a predictor cannot be missing"),
        (em.LinearRegression("b ~ 0 + sqrt(a)"), -4, r"-4 in 1 row; there sqrt\(a\) is not finite"),
    ],
)
def test_value_outside_the_support_is_reported_by_fit_and_predict(family, value, message):
    model = em.Mixture(family, 1)
    valid = pd.DataFrame({"a": [1, 1, 1], "b": 1})
    if isinstance(family, em.LinearRegression):
        valid = pd.DataFrame({"a": [1, 2, 3, 4], "b": [1, 0, 2, 2]})
    invalid = pd.DataFrame({"a": [1, 1, value], "b": 1})
    fit = em.fit(model, valid)
    with pytest.raises(em.DataError, match=f'column "a" holds {message}'):
        em.fit(model, invalid)
    with pytest.raises(em.DataError, match=f'column "a" holds {message}'):
        fit.predict(invalid)


def test_unknown_level_is_reported():
    fit = em.fit(em.Mixture(em.Categorical("plan"), 1), CUSTOMERS)
    message = '"plan" holds "gold" in 1 row; the values allowed are "basic"'
    with pytest.raises(em.DataError, match=message):
        fit.predict(pd.DataFrame({"plan": ["pro", "gold"]}))


def test_integer_and_float_codes_are_the_same_levels():
    codes = np.array([[2, 10**10], [10, 7], [2, 7]])
    fit = em.fit(em.Mixture(em.Categorical(), 1), codes)
    assert fit.levels == {"0": ("2", "10"), "1": ("7", "10000000000")}
    np.testing.assert_array_equal(fit.log_density(codes.astype(float)), fit.log_density(codes))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ([em.Poisson(), em.Gamma()], "only one may leave out"),
        ([em.Poisson("a"), em.Gamma("a")], 'two families model the column "a"'),
        ("poison:a", "must be one of"),
        ("student-t,dof=3", 'no setting "dof"'),
        (em.Poisson, "family must be one such as"),
    ],
)
def test_invalid_family_is_rejected(family, message):
    with pytest.raises(em.SettingError, match=message):
        em.Mixture(family, 2)


def test_families_are_parsed_from_text():
    families = {
        "student-t,df=4:u, v": em.StudentT(["u", "v"], 4),
        "binomial,trials=n:hits": em.Binomial("hits", "n"),
        "linear-regression:y ~ a:b": em.LinearRegression("y ~ a:b"),
        "poisson": em.Poisson(),
    }
    assert em.Mixture(list(families), 2) == em.Mixture(list(families.values()), 2)
