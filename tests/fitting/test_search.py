"""The default multistart search finds the best optimum, whatever the units and the row order."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

import spark_em as em
from tests.fitting.difficult_cases import CASES, LARGE_CASES
from tests.support import (
    assert_params_close,
    draw_mixture_rows,
    load_faithful,
    load_reference,
    to_spark,
)

SPARK_CASE_NAMES = [
    "a rare cluster",
    "one distant cluster",
    "only duplicates",
    "a column of totals",
    "missing values",
]


def assert_clusters_recovered(labels, predictions):
    predictions = predictions[labels >= 0]
    labels = labels[labels >= 0]
    assert adjusted_rand_score(labels, predictions) >= 0.95
    # That index is insensitive to a rare cluster, so each cluster must also have its own component.
    components = {np.bincount(predictions[labels == label]).argmax() for label in set(labels)}
    assert len(components) == len(set(labels))


@pytest.mark.parametrize(
    ("draw_case", "seed_count"),
    [(case, 10) for case in CASES.values()] + [(case, 4) for case in LARGE_CASES.values()],
    ids=[*CASES, *(f"large, {name}" for name in LARGE_CASES)],
)
def test_default_fit_recovers_clusters(draw_case, seed_count):
    for seed in range(seed_count):
        rows, k, labels = draw_case(np.random.default_rng(seed))
        fit = em.fit(em.GaussianMixture(k), rows, seed=seed)
        assert_clusters_recovered(labels, fit.predict(rows))


@pytest.mark.parametrize(
    "draw_case",
    [*(CASES[name] for name in SPARK_CASE_NAMES), LARGE_CASES["two rare clusters"]],
    ids=[*SPARK_CASE_NAMES, "large"],
)
def test_default_fit_recovers_clusters_on_spark(spark, draw_case):
    rows, k, labels = draw_case(np.random.default_rng(0))
    fit = em.fit(em.GaussianMixture(k), to_spark(spark, rows, 5), distributed=True)
    assert_clusters_recovered(labels, fit.predict(rows))


@pytest.mark.parametrize("seed", range(5))
def test_slow_progress_is_not_reported_as_convergence(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(np.where(rng.random(200_000) < 0.2, 2.0, 0.0))
    assert em.fit(em.GaussianMixture(2), rows).params.weights.min() == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("seed", range(6))
def test_overlapping_clusters_reach_optimum_near_true_params(seed):
    rows, _, true_params = draw_mixture_rows(100_000, d=4, k=7, distance=1.2, seed=seed)
    expected = em.fit(em.GaussianMixture(7), rows, start=true_params)
    assert em.fit(em.GaussianMixture(7), rows).log_likelihood > expected.log_likelihood - 0.1


@pytest.mark.parametrize("name", ["faithful", "iris"])
@pytest.mark.parametrize("k", range(3, 9))
def test_rounded_values_do_not_collapse_a_component(name, k):
    table, reference = load_reference(name)
    assert not em.fit(em.GaussianMixture(k, reference["columns"]), table).collapsed


def test_point_mass_is_fitted_and_reported():
    rows, k, labels = CASES["a point mass"](np.random.default_rng(0))
    fit = em.fit(em.GaussianMixture(k), rows)
    [component] = fit.collapsed
    assert fit.params.means[component].tolist() == [0, 0]
    assert fit.params.weights[component] == pytest.approx(np.mean(labels == 0))
    assert f"component {component} does not vary" in fit.summary()


@given(
    seed=st.integers(0, 50),
    exponents=st.lists(st.floats(-8, 8), min_size=3, max_size=3),
    offset=st.floats(-1e4, 1e4),
    covariance=st.sampled_from(["full", "diag", "tied"]),
)
def test_fit_is_equivariant_to_scale_and_offset(seed, exponents, offset, covariance):
    rows = draw_mixture_rows(300, distance=2.0, seed=seed)[0]
    scales = 10.0 ** np.array(exponents)
    model = em.GaussianMixture(3, covariance=covariance)
    expected = em.fit(model, rows)
    fit = em.fit(model, (rows + offset) * scales)
    log_jacobian = 300 * np.log(scales).sum()
    assert fit.log_likelihood + log_jacobian == pytest.approx(expected.log_likelihood, abs=1e-5)
    np.testing.assert_allclose(fit.params.means / scales - offset, expected.params.means, atol=1e-3)


@given(seed=st.integers(0, 50), copy_count=st.integers(1, 4))
def test_fit_is_invariant_to_row_order_and_duplication(seed, copy_count):
    rows = draw_mixture_rows(300, distance=1.0, seed=seed)[0]
    shuffled = np.random.default_rng(seed).permutation(np.tile(rows, (copy_count, 1)))
    expected = em.fit(em.GaussianMixture(4), rows)
    fit = em.fit(em.GaussianMixture(4), shuffled)
    assert fit.log_likelihood == pytest.approx(copy_count * expected.log_likelihood, abs=1e-5)
    assert_params_close(fit.params, expected.params, 1e-4 if copy_count > 1 else 0)


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_fit_is_invariant_to_weight_scale(scale):
    expected = em.fit(em.GaussianMixture(4), load_faithful())
    fit = em.fit(em.GaussianMixture(4), load_faithful(), weights=np.full(272, scale))
    assert_params_close(fit.params, expected.params, 1e-4)


def test_large_fit_is_invariant_to_partitioning(spark):
    rows = draw_mixture_rows(120_000, distance=1.2)[0]
    rows[:30_000] = rows[:300].repeat(100, axis=0)
    model = em.GaussianMixture(3)
    expected = em.fit(model, rows)
    assert em.fit(model, rows).params == expected.params
    for partition_count, distributed in [(1, True), (9, True), (9, False)]:
        fit = em.fit(model, to_spark(spark, rows, partition_count), distributed=distributed)
        assert_params_close(fit.params, expected.params, 1e-8)
