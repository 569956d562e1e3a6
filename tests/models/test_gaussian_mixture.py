import numpy as np
import pytest
from scipy.special import softmax
from sklearn.mixture import GaussianMixture as SklearnMixture

import spark_em as em
from spark_em.families.covariance_structures import ALIASES, CODES
from tests.support import (
    assert_params_close,
    compute_log_joint,
    compute_log_likelihood,
    draw_mixture_rows,
    load_faithful,
    load_reference,
    run_plain_em,
)


def test_twenty_plain_iterations_match_the_two_color_example():
    np.random.seed(110)
    points = np.concatenate([np.random.normal(3, 0.8, 20), np.random.normal(7, 2, 20)])
    start = {"means": [1.1, 9], "covariances": [2**2, 1.7**2]}
    fixed = {"weights": [0.5, 0.5]}
    fit = run_plain_em(em.GaussianMixture(2), points, 20, start=start, fixed=fixed)
    assert fit.params.means.ravel().round(3).tolist() == [2.910, 6.838]
    assert np.sqrt(fit.params.covariances.ravel()).round(3).tolist() == [0.854, 2.227]
    assert fit.params.weights.tolist() == [0.5, 0.5]
    assert fit.passes == 20
    assert fit.n_params == 4


def test_default_fit_reaches_the_old_faithful_optimum():
    table = load_faithful()
    fit = em.fit(em.GaussianMixture(2), table)
    assert round(fit.log_likelihood, 3) == -1130.264
    assert np.bincount(fit.predict(table)).tolist() == [97, 175]
    assert fit.aic == pytest.approx(2 * 1130.26396 + 22)


@pytest.mark.parametrize("name", ["faithful", "iris"])
@pytest.mark.parametrize("covariance", [*CODES, *ALIASES])
def test_each_structure_matches_mclust_from_the_same_partition(name, covariance):
    table, results = load_reference(name)
    expected = results["fits"][ALIASES.get(covariance, covariance)]
    fit = em.fit(em.GaussianMixture(results["G"], covariance=covariance), table, start="init")
    assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=1e-6)
    assert fit.n_params == expected["n_params"]
    assert -fit.bic == pytest.approx(expected["bic"], abs=1e-5)
    assert_params_close(fit.params, expected["estimates"], 1e-4)


@pytest.mark.parametrize("name", ["faithful", "iris"])
@pytest.mark.parametrize("covariance", CODES)
def test_default_search_reaches_at_least_the_mclust_likelihood(name, covariance):
    table, results = load_reference(name)
    fit = em.fit(em.GaussianMixture(results["G"], results["columns"], covariance), table)
    assert fit.log_likelihood > results["fits"][covariance]["loglik"] - 1e-6
    assert not fit.collapsed


def test_posterior_mode_under_the_default_prior_matches_mclust():
    table, results = load_reference("faithful")
    expected = results["map"]
    for prior in (True, em.ConjugatePrior(**expected["prior"])):
        fit = em.fit(em.GaussianMixture(2, prior=prior), table, start="init")
        assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=1e-5)
        assert_params_close(fit.params, expected["estimates"], 1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", ALIASES)
@pytest.mark.parametrize("width", [1, 2, 7, 21])
def test_each_plain_iteration_matches_scikit_learn(covariance, width):
    rows, _, truth = draw_mixture_rows(900, width, k=3, distance=2 / np.sqrt(width))
    identity = {
        "full": np.tile(np.eye(width), (3, 1, 1)),
        "tied": np.eye(width),
        "diag": np.ones((3, width)),
        "spherical": np.ones(3),
    }[covariance]
    model = em.GaussianMixture(3, covariance=covariance)
    start = {**truth, "covariances": identity}
    reference = SklearnMixture(
        3,
        covariance_type=covariance,
        reg_covar=0,
        max_iter=1,
        warm_start=True,
        weights_init=truth["weights"],
        means_init=truth["means"],
        precisions_init=identity,
    )
    for iteration_count in range(1, 7):
        reference.fit(rows)
        fit = run_plain_em(model, rows, iteration_count, start=start)
        matrices = reference.covariances_
        if covariance in ("diag", "spherical"):
            matrices = matrices.reshape(3, -1, 1) * np.eye(width)
        expected = {
            "weights": reference.weights_,
            "means": reference.means_,
            "covariances": np.broadcast_to(matrices, (3, width, width)),
        }
        assert_params_close(fit.params, expected, 1e-10)
        assert fit.log_likelihood == pytest.approx(reference.score(rows) * len(rows), rel=1e-10)


@pytest.mark.parametrize("width", [2, 9])
def test_clusters_far_from_the_origin_and_each_other_keep_full_precision(width):
    rng = np.random.default_rng(0)
    centers = np.array([1e9, -3e12, 0.0])
    scales = np.array([1, 1, 1e-9])
    labels = np.repeat([0, 1, 2], 3000)
    rows = centers[labels, None] + rng.normal(size=(9000, width)) * scales[labels, None]
    fit = em.fit(em.GaussianMixture(3), rows, start=labels)
    for component, center in enumerate(centers):
        # The subtraction is exact, since its operands are nearly equal.
        deviations = rows[labels == component] - fit.params.means[component]
        actual = {"covariance": fit.params.covariances[component]}
        assert_params_close(actual, {"covariance": deviations.T @ deviations / 3000}, 1e-12)
        assert np.abs(deviations.mean(axis=0)).max() <= max(np.spacing(abs(center)), 1e-22)


def test_start_far_from_all_rows_converges_to_the_optimum():
    rows = draw_mixture_rows(k=1)[0] + 1e9
    start = {"weights": [1], "means": np.zeros(3), "covariances": np.eye(3)}
    fit = em.fit(em.GaussianMixture(1), rows, start=start)
    np.testing.assert_allclose(fit.params.covariances[0], np.cov(rows.T, bias=True), rtol=1e-9)


def test_scores_match_scipy_far_in_the_tails():
    rows = draw_mixture_rows()[0]
    fit = em.fit(em.GaussianMixture(3), rows)
    rows = np.vstack([rows, 30 * rows[:50]])
    log_joint = compute_log_joint(fit.params, rows)
    np.testing.assert_allclose(fit.predict_proba(rows), softmax(log_joint, axis=1), 1e-8, 1e-300)
    np.testing.assert_array_equal(fit.predict(rows), log_joint.argmax(axis=1))
    expected = compute_log_likelihood(fit.params, rows)
    assert fit.log_density(rows).sum() == pytest.approx(expected, rel=1e-12)
    assert fit.predict_proba(np.full((1, 3), 1e100)).sum() == pytest.approx(1)


def test_covariance_is_computed_about_fixed_means():
    rows = draw_mixture_rows(k=1)[0]
    fit = em.fit(em.GaussianMixture(1), rows, fixed={"means": [[1, 2, 3]]})
    deviations = rows - [1, 2, 3]
    np.testing.assert_allclose(fit.params.covariances[0], deviations.T @ deviations / len(rows))
    assert fit.params.means.tolist() == [[1, 2, 3]]
    assert fit.n_params == 6


@pytest.mark.parametrize("name", ["weights", "means", "covariances"])
def test_fixed_parameter_is_unchanged_and_the_others_are_optimal(name):
    rows, _, truth = draw_mixture_rows(distance=1.5)
    fit = em.fit(em.GaussianMixture(3), rows, start=truth, fixed=[name])
    np.testing.assert_allclose(fit.params[name], truth[name], rtol=1e-15)
    expected = run_plain_em(em.GaussianMixture(3), rows, 600, start=truth, fixed=[name])
    log_likelihood = compute_log_likelihood(fit.params, rows)
    assert log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-7)


def test_fixed_weights_are_matched_to_clusters_by_size():
    rng = np.random.default_rng(0)
    rows = np.repeat([0.0, 10, 20], [100, 600, 300]) + rng.normal(size=1000)
    fit = em.fit(em.GaussianMixture(3), rows, fixed={"weights": [0.6, 0.3, 0.1]})
    assert fit.params.means.ravel().round().tolist() == [10, 20, 0]


def test_more_components_than_distinct_rows_need_fixed_means():
    rows = np.array([0.0, 0.0, 4.0])
    fixed = {"covariances": [1, 1, 1]}
    with pytest.raises(em.DataError, match="k=3 is more than the data's 2 distinct rows"):
        em.fit(em.GaussianMixture(3), rows, fixed=fixed)
    fit = em.fit(em.GaussianMixture(3), rows, fixed={**fixed, "means": [0, 4, 50]})
    np.testing.assert_allclose(fit.params.weights, [2 / 3, 1 / 3, 0], atol=1e-3)


def test_components_are_sorted_by_mean_unless_a_start_orders_them():
    table = load_faithful()
    fit = em.fit(em.GaussianMixture(2), table)
    assert fit.params.means[0, 0] < fit.params.means[1, 0]
    reversed_fit = em.fit(em.GaussianMixture(2), table, start={"means": [[4, 80], [2, 55]]})
    np.testing.assert_allclose(reversed_fit.params.means, fit.params.means[::-1], rtol=1e-5)
    warm_fit = em.fit(em.GaussianMixture(2, covariance="tied"), table[:200], start=reversed_fit)
    assert warm_fit.params.means[0, 0] > warm_fit.params.means[1, 0]


def test_partial_labels_name_the_components_and_enter_the_likelihood():
    rows, clusters, _ = draw_mixture_rows(distance=1.5, seed=3)
    is_labelled = np.arange(len(rows)) < 30
    labels = np.where(is_labelled, np.array(["c", "a", "b"], object)[clusters], None)
    fit = em.fit(em.GaussianMixture(3), rows, labels=labels)
    assert fit.labels == ("a", "b", "c")
    components = np.array([2, 0, 1])[clusters]
    assert np.mean(fit.predict(rows) == components) > 0.85
    log_joint = compute_log_joint(fit.params, rows[is_labelled])
    labelled_term = log_joint[np.arange(30), components[is_labelled]].sum()
    unlabelled_term = compute_log_likelihood(fit.params, rows[~is_labelled])
    assert fit.log_likelihood == pytest.approx(labelled_term + unlabelled_term)


def test_one_label_per_component_numbers_the_components_of_a_large_table():
    rows, clusters, _ = draw_mixture_rows(150_000, distance=8.0)
    labels = np.full(len(rows), np.nan)
    for cluster in range(3):
        labels[np.argmax(clusters == cluster)] = cluster
    fit = em.fit(em.GaussianMixture(3), rows, labels=labels)
    assert np.mean(fit.predict(rows) == clusters) > 0.99


def test_start_from_labels_uses_all_rows_and_not_only_the_sample():
    rows, labels, _ = draw_mixture_rows(80_000, distance=0.5)
    fit = run_plain_em(em.GaussianMixture(3), rows, 1, start=labels)
    groups = [rows[labels == label] for label in range(3)]
    expected_start = {
        "weights": np.bincount(labels) / len(rows),
        "means": np.array([group.mean(axis=0) for group in groups]),
        "covariances": np.array([np.cov(group.T, bias=True) for group in groups]),
    }
    assert fit.history[0] == pytest.approx(compute_log_likelihood(expected_start, rows), rel=1e-12)
