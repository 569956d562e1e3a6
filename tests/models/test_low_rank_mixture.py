"""`covariance="low-rank"`, against dense computations, factor analysis and known clusters."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

import spark_em as em
from spark_em.core.blocks import Block
from spark_em.core.fields import Numeric
from spark_em.families.base import gather_statistics
from tests.models.cases import draw_factor_rows, draw_low_rank_rows
from tests.support import (
    assert_params_close,
    compute_log_joint,
    compute_log_likelihood,
    is_nondecreasing,
    load_reference,
    run_plain_em,
)

ROWS, LABELS, _ = draw_low_rank_rows()
INCOMPLETE_ROWS = draw_low_rank_rows(missing=0.2)[0]
CANCER_ROWS = datasets.load_breast_cancer().data


def build_model(k=2, rank=2, **settings):
    return em.GaussianMixture(k, covariance="low-rank", rank=rank, **settings)


def to_dense(params):
    """Return the parameters of the same mixture with full covariances."""
    diagonals = np.array([np.diag(values) for values in params["uniquenesses"]])
    covariances = params["loadings"] @ params["loadings"].mT + diagonals
    return {"weights": params["weights"], "means": params["means"], "covariances": covariances}


def bind_family(rows, rank):
    """Return the family of the columns of `rows`, and the rows as a block."""
    fields = tuple(Numeric(f"x{index}") for index in range(rows.shape[1]))
    block = Block(rows.T.copy(), np.ones(len(rows)), has_missing=bool(np.isnan(rows).any()))
    return em.Gaussian(covariance="low-rank", rank=rank).bind(fields), block


@pytest.fixture(scope="module")
def incomplete_fit():
    return em.fit(build_model(), INCOMPLETE_ROWS)


@pytest.mark.parametrize("seed", range(24))
def test_e_step_matches_dense_algebra_for_random_shapes(seed):
    rng = np.random.default_rng(seed)
    k, rank, row_count = rng.integers(1, [4, 12, 100])
    width = rank + rng.integers(1, 12)
    missing = [0.0, 0.02, 0.4, 0.9][seed % 4]
    rows, _, truth = draw_low_rank_rows(row_count, width, k, rank, seed=seed, missing=missing)
    family, block = bind_family(rows, rank)
    params = em.Params(**truth)
    dense = to_dense(truth)

    log_joint = np.empty((k, row_count))
    family.compute_log_densities(params, block, np.log(params.weights), log_joint)
    np.testing.assert_allclose(log_joint.T, compute_log_joint(dense, rows), 1e-11, 1e-11)

    weights = rng.random((k, row_count)) * (rng.random((k, row_count)) < 0.8)
    stats = gather_statistics(family, params, block, weights)
    for component, covariance in enumerate(dense["covariances"]):
        # The expected square of the noise in units of its standard deviation, by conditioning.
        expected = np.zeros(width)
        for row, weight in zip(rows - params.means[component], weights[component], strict=True):
            is_observed = ~np.isnan(row)
            precision = np.linalg.inv(covariance[np.ix_(is_observed, is_observed)])
            excess = (precision @ row[is_observed]) ** 2 - precision.diagonal()
            expected += weight
            expected[is_observed] += weight * params.uniquenesses[component, is_observed] * excess
        np.testing.assert_allclose(stats.noise_squares[component], expected, 1e-9, 1e-9)


@pytest.mark.parametrize("missing", [0.0, 0.3])
def test_density_is_exact_when_a_uniqueness_is_nearly_zero(missing):
    rows, _, truth = draw_low_rank_rows(60, k=1, rank=3, missing=missing)
    truth["uniquenesses"][0, 4] = 1e-12
    family, block = bind_family(rows, 3)
    log_densities = np.empty((1, len(rows)))
    family.compute_log_densities(em.Params(**truth), block, np.zeros(1), log_densities)
    np.testing.assert_allclose(log_densities.T, compute_log_joint(to_dense(truth), rows), 1e-9)


def test_fit_is_a_stationary_point_of_the_dense_likelihood(incomplete_fit):
    params = incomplete_fit.params
    rows = INCOMPLETE_ROWS
    expected = compute_log_likelihood(to_dense(params), rows)
    assert incomplete_fit.log_likelihood == pytest.approx(expected, rel=1e-12)
    rng = np.random.default_rng(0)
    step = 1e-4
    for name in ("means", "loadings", "uniquenesses"):
        direction = step * rng.normal(size=params[name].shape)
        forward, backward = (
            compute_log_likelihood(to_dense({**params, name: params[name] + change}), rows)
            for change in (direction, -direction)
        )
        assert max(forward, backward) < expected
        assert abs(forward - backward) / (2 * step) < 1e-2


@pytest.mark.parametrize(
    ("rows", "rank"),
    [
        (draw_factor_rows(), 2),
        (draw_factor_rows(missing=0.3), 2),
        (load_reference("factor_mtcars")[0].select_dtypes("number"), 3),
    ],
)
def test_one_component_is_factor_analysis(rows, rank):
    actual = em.fit(build_model(1, rank), rows)
    expected = em.fit(em.FactorAnalysis(rank), rows)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-6)
    assert actual.n_params == expected.n_params
    names = {"means": "mean", "loadings": "loadings", "uniquenesses": "uniquenesses"}
    expected_params = {name: expected.params[other][None] for name, other in names.items()}
    assert_params_close(actual.params, expected_params, 1e-4)
    expected_errors = expected.standard_errors()
    np.testing.assert_allclose(actual.standard_errors().means[0], expected_errors.mean, 1e-3)
    np.testing.assert_allclose(
        actual.standard_errors().uniquenesses[0], expected_errors.uniquenesses, 1e-3
    )


@pytest.mark.parametrize("rank", [1, 3, 9])
def test_restarts_reach_the_optimum_of_factor_analysis_on_real_data(rank):
    """The first start alone ends 43, 516 and 197 nats lower."""
    fit = em.fit(build_model(1, rank), CANCER_ROWS)
    assert fit.log_likelihood > em.fit(em.FactorAnalysis(rank), CANCER_ROWS).log_likelihood - 0.01


def test_zero_uniquenesses_converge_and_are_not_a_collapse():
    fit = em.fit(build_model(1, 5), datasets.load_wine().data)
    variances = to_dense(fit.params)["covariances"][0].diagonal()
    assert (fit.params.uniquenesses[0] < 1e-6 * variances).any()
    assert fit.converged
    assert fit.passes < 100
    assert not fit.collapsed


def test_accelerated_steps_toward_several_zero_uniquenesses_converge():
    """If only the uniquenesses are clipped, every such step is rejected for 1,000 passes."""
    rows = np.delete(datasets.load_diabetes().data, 1, axis=1)
    fit = em.fit(build_model(2, 3), rows)
    assert fit.converged
    assert fit.passes < 200


@pytest.mark.parametrize("fixed", [None, "means", "loadings", "uniquenesses"])
@pytest.mark.parametrize("missing", [0.0, 0.6])
def test_plain_em_never_lowers_the_likelihood(fixed, missing):
    rows = draw_low_rank_rows(150, missing=missing)[0]
    unrelated = draw_low_rank_rows(rank=4, seed=1)[2]
    fit = run_plain_em(build_model(rank=4), rows, 60, start=unrelated, fixed=fixed)
    assert is_nondecreasing(fit.history)
    assert fit.history[-1] > fit.history[1]


def test_clusters_with_one_mean_are_recovered_from_their_subspaces():
    rows, labels, truth = draw_low_rank_rows(3000, 30, 3, 3, distance=0.0, missing=0.1)
    fit = em.fit(build_model(3, 3), rows)
    predictions = fit.predict(rows)
    bayes_predictions = compute_log_joint(to_dense(truth), rows[:1000]).argmax(axis=1)
    bayes_score = adjusted_rand_score(labels[:1000], bayes_predictions)
    assert adjusted_rand_score(labels[:1000], predictions[:1000]) > bayes_score - 0.01
    order = [np.bincount(predictions[labels == component]).argmax() for component in range(3)]
    covariances = to_dense(fit.params)["covariances"][order]
    expected = to_dense(truth)["covariances"]
    # With 1,000 rows the relative sampling error of a covariance is about 0.07.
    assert np.linalg.norm(covariances - expected) < 0.12 * np.linalg.norm(expected)


def test_digits_are_clustered_better_than_by_k_means():
    rows, labels = datasets.load_digits(return_X_y=True)
    fit = em.fit(build_model(10, 4), rows)
    baseline = KMeans(10, n_init=3, random_state=0).fit_predict(rows)
    score = normalized_mutual_info_score(labels, fit.predict(rows))
    assert score > normalized_mutual_info_score(labels, baseline)
    assert not fit.collapsed


def test_min_variance_bounds_the_uniquenesses():
    fit = em.fit(build_model(min_variance=0.6), ROWS, start=LABELS)
    assert fit.params.uniquenesses.min() == 0.6
    assert fit.params.uniquenesses.max() > 0.6
    assert not fit.collapsed


def test_fit_is_independent_of_units_origin_and_row_order(incomplete_fit):
    units = np.logspace(-30, 30, ROWS.shape[1])
    fit = em.fit(build_model(), (INCOMPLETE_ROWS[::-1] + 1e9) * units)
    restored = {
        "weights": fit.params.weights,
        "means": fit.params.means / units - 1e9,
        "loadings": fit.params.loadings / units[:, None],
        "uniquenesses": fit.params.uniquenesses / units**2,
    }
    assert_params_close(restored, incomplete_fit.params, 1e-5)


def test_loadings_are_canonical_and_a_warm_start_keeps_their_signs(incomplete_fit):
    params = incomplete_fit.params
    products = params.loadings.mT @ (params.loadings / params.uniquenesses[:, :, None])
    np.testing.assert_allclose(products[:, 0, 1], 0, atol=1e-10)
    assert (products[:, 0, 0] > products[:, 1, 1]).all()
    rotation = np.array([[0.8, 0.6], [-0.6, 0.8]])
    start = {**params, "loadings": -params.loadings @ rotation}
    refit = em.fit(build_model(), INCOMPLETE_ROWS, start=start)
    assert_params_close(refit.params, {"loadings": -params.loadings}, 1e-5)


@pytest.mark.parametrize("is_complete", [True, False])
def test_start_with_zero_loadings_reaches_the_optimum(is_complete, incomplete_fit):
    params = incomplete_fit.params
    other_params = params if is_complete else {"means": params.means}
    start = {**other_params, "loadings": np.zeros(params.loadings.shape)}
    fit = em.fit(build_model(), INCOMPLETE_ROWS, start=start)
    assert fit.log_likelihood == pytest.approx(incomplete_fit.log_likelihood, abs=1e-6)


def test_imputation_matches_dense_conditioning(incomplete_fit):
    dense = to_dense(incomplete_fit.params)
    row = np.where(np.arange(ROWS.shape[1]) < 3, ROWS.mean(axis=0), np.nan)
    posterior = softmax(compute_log_joint(dense, row[None])[0])
    covariances = dense["covariances"]
    slopes = covariances[:, 3:, :3] @ np.linalg.inv(covariances[:, :3, :3])
    means = dense["means"][:, 3:] + np.matvec(slopes, row[:3] - dense["means"][:, :3])
    mean = posterior @ means
    np.testing.assert_allclose(incomplete_fit.impute(row[None])[0, 3:], mean, 1e-10)

    second_moments = covariances[:, 3:, 3:] - slopes @ covariances[:, :3, 3:]
    second_moments += (means - mean)[:, :, None] * (means - mean)[:, None, :]
    covariance = np.tensordot(posterior, second_moments, 1)
    draws = incomplete_fit.impute(np.tile(row, (40_000, 1)), draw=True, seed=0)[:, 3:]
    deviations = np.sqrt(covariance.diagonal())
    assert np.abs((draws.mean(axis=0) - mean) / deviations).max() < 0.03
    assert np.abs((np.cov(draws.T) - covariance) / np.outer(deviations, deviations)).max() < 0.04


def test_component_without_variance_in_some_direction_is_reported():
    rows = ROWS.copy()
    rows[LABELS == 0, 5] = rows[LABELS == 0, 3] + rows[LABELS == 0, 4]
    fit = em.fit(build_model(rank=4), rows, start=LABELS)
    assert fit.collapsed == [0]
    assert [finding.code for finding in fit.findings] == ["degenerate-component"]


def test_selection_finds_the_rank():
    candidates = [build_model(rank=rank) for rank in (1, 2, 3)]
    candidates += [em.GaussianMixture(2, covariance=name) for name in ("diag", "full")]
    assert em.select(candidates, ROWS, start_count=3).best.model == build_model(rank=2)


def test_plot_shows_the_marginal_ellipses(incomplete_fit):
    ellipse = incomplete_fit.plot(columns=["x[4]", "x[1]"]).axes[0].patches[0]
    dense = to_dense(incomplete_fit.params)
    deviations = ellipse.get_xy() - dense["means"][0, [4, 1]]
    precision = np.linalg.inv(dense["covariances"][0][np.ix_([4, 1], [4, 1])])
    np.testing.assert_allclose(np.vecdot(deviations @ precision, deviations), 2 * np.log(2))


def test_wide_rows_need_no_square_matrix(incomplete_fit, tmp_path):
    width = 4000
    rows, labels, _ = draw_low_rank_rows(60, width, missing=0.05)
    incomplete_fit.report()  # Imports and compilation must not count.
    tracemalloc.start()
    fit = em.fit(build_model(), rows, start=labels)
    fit.report()
    fit.save(tmp_path)
    restored = em.load(tmp_path)
    imputed = restored.impute(rows)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * width**2 / 2
    np.testing.assert_array_equal(restored.predict(imputed), labels)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 2}, 'rank=2 needs covariance="low-rank"; got covariance="full"'),
        ({"covariance": "low-rank"}, "needs rank"),
        ({"covariance": "low-rank", "rank": 0}, "rank must be an integer, at least 1; got 0"),
        ({"covariance": "low-rank", "rank": 1.5}, "rank must be an integer"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(em.SettingError, match=message):
        em.GaussianMixture(2, **settings)
    with pytest.raises(em.SettingError, match=message):
        em.Gaussian(**settings)


def test_priors_are_rejected():
    with pytest.raises(em.SettingError, match="has no conjugate prior"):
        build_model(prior=True)
    with pytest.raises(em.SettingError, match="covariance must be one of"):
        em.BayesianGaussianMixture(2, covariance="low-rank")


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (build_model(rank=7), ROWS, "rank=7 is too large for 10 columns.* lower rank to 6"),
        (build_model(rank=10**9), ROWS, "statistics"),
        (build_model(rank=1), ROWS[:, :2], 'too large for 2 columns.*; use covariance="full"'),
        (build_model(), ROWS[:3], "rank=2 would fit the data's 3 distinct rows exactly"),
        (em.FactorAnalysis(2), np.eye(5, 10_001), 'limited to 10,000 columns.*"low-rank", rank=2'),
    ],
)
def test_unsuitable_data_is_rejected(model, rows, message):
    with pytest.raises(em.DataError, match=message):
        em.fit(model, rows)
