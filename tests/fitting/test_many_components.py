"""The start, the moves and the sample of a mixture of many components."""

import logging
import pickle
import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import spark_em as em
from spark_em.core.blocks import Block
from spark_em.core.fields import Numeric
from spark_em.core.model import FitContext
from spark_em.execution.memory import MemoryBackend
from spark_em.families.base import Features
from spark_em.fitting import sampling
from spark_em.fitting.summary import summarize_data
from spark_em.models.mixture.overseeding.embedding import build_embedding
from spark_em.models.mixture.overseeding.point_sets import (
    DriverPoints,
    assign_points,
    build_centers,
    sum_points,
)
from tests.support import assert_params_close, to_spark


def draw_clusters(row_count, d, k, distance=12.0, proportions=None, seed=0):
    """Return rows, labels and means of unit spherical clusters, about `distance` apart."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(k, d)) * distance / np.sqrt(2 * d)
    if proportions is None:
        proportions = rng.dirichlet(np.full(k, 3.0))
    labels = rng.choice(k, row_count, p=proportions / proportions.sum())
    return rng.normal(means[labels]), labels, means


def prepare_mixture(rows, k, weights=None, covariance="diag"):
    names = [f"x{index}" for index in range(rows.shape[1])]
    weights = np.ones(len(rows)) if weights is None else weights
    block = Block(np.ascontiguousarray(rows.T), weights, has_missing=bool(np.isnan(rows).any()))
    backend = MemoryBackend.from_block(block)
    sample = summarize_data(backend, names, model_size=sampling.ModelSize(k, 0)).sample
    model = em.GaussianMixture(k, covariance=covariance).bind(tuple(map(Numeric, names)))
    return model.prepare(FitContext(sample, backend.aggregate)), sample, block


def predict_from_first_start(rows, k, weights=None):
    model, sample, block = prepare_mixture(rows, k, weights)
    params = next(model.starts(sample, np.random.default_rng(0), {}))
    return model.score(params, block, ["prediction"])["prediction"]


def assert_clusters_recovered(labels, predictions):
    assert adjusted_rand_score(labels, predictions) >= 0.98
    components = {np.bincount(predictions[labels == label]).argmax() for label in set(labels)}
    assert len(components) == len(set(labels))


TRANSFORMS = {
    "unchanged": lambda rows, labels, rng: rows,
    "mixed units": lambda rows, labels, rng: (rows + 1e6) * 10 ** rng.uniform(-9, 9, rows.shape[1]),
    "distant groups": lambda rows, labels, rng: rows + 1e9 * (labels % 3)[:, None],
    "missing values": lambda rows, labels, rng: np.where(
        rng.random(rows.shape) < 0.2, np.nan, rows
    ),
    "noise columns": lambda rows, labels, rng: np.c_[rows, rng.normal(size=(len(rows), 200))],
    "a constant column": lambda rows, labels, rng: np.c_[rows, np.full(len(rows), 7.0)],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_first_start_recovers_clusters(name):
    rows, labels, _ = draw_clusters(4000, d=24, k=30, distance=16)
    rows = TRANSFORMS[name](rows, labels, np.random.default_rng(1))
    assert_clusters_recovered(labels, predict_from_first_start(rows, 30))


def test_first_start_recovers_clusters_with_fewer_rows_than_columns():
    rows, labels, _ = draw_clusters(2400, d=400, k=24, proportions=np.ones(24))
    assert_clusters_recovered(labels, predict_from_first_start(rows, 24))


def test_first_start_recovers_clusters_of_unequal_sizes_and_variances():
    rows, labels, means = draw_clusters(8000, 32, 30, 20, proportions=np.arange(1, 31) ** -1.4)
    rows = means[labels] + (rows - means[labels]) * np.geomspace(2, 0.3, 30)[labels, None]
    assert_clusters_recovered(labels, predict_from_first_start(rows, 30))


def test_first_start_ignores_rows_of_negligible_weight():
    rows, labels, _ = draw_clusters(3000, d=16, k=20, distance=20)
    decoys = draw_clusters(1000, d=16, k=10, distance=20, seed=1)[0]
    weights = np.append(np.full(3000, 1e6), np.full(1000, 1e-3))
    predictions = predict_from_first_start(np.vstack([rows, decoys]), 20, weights)
    assert_clusters_recovered(labels, predictions[:3000])


@pytest.mark.parametrize(("row_count", "k"), [(13, 13), (30, 25), (2000, 20)])
def test_first_start_uses_every_component_if_the_data_has_fewer_clusters(row_count, k):
    model, sample, _ = prepare_mixture(draw_clusters(row_count, d=100, k=3)[0], k)
    params = next(model.starts(sample, np.random.default_rng(0), {}))
    assert params.weights.min() * row_count > 0.99


def test_first_start_is_invariant_to_units_and_row_order():
    rng = np.random.default_rng(0)
    rows = draw_clusters(2000, d=10, k=16, distance=4)[0]
    order = rng.permutation(2000)
    converted = (rows[order] + 100) * 10 ** rng.uniform(-6, 6, 10)
    expected = predict_from_first_start(rows, 16)[order]
    np.testing.assert_array_equal(predict_from_first_start(converted, 16), expected)


@pytest.mark.parametrize("seed", range(3))
def test_assignment_equals_brute_force_with_each_point_left_out(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(6, 60))
    weights = rng.uniform(0.5, 1, 60)
    labels = np.arange(60) % 5
    prior_count = 1.5
    embedding = build_embedding(Features(values, np.ones(6)), weights, has_missing=False)
    points = DriverPoints(embedding, weights, values)
    centers = build_centers(sum_points(points, labels).moments, prior_count, embedding)

    centered = values.T - np.average(values, axis=1, weights=weights)
    expected = np.empty((60, 5))
    for row, cluster in np.ndindex(60, 5):
        is_member = (labels == cluster) & (np.arange(60) != row)
        center = weights[is_member] @ centered[is_member] / (weights[is_member].sum() + prior_count)
        expected[row, cluster] = ((centered[row] - center) ** 2).sum()
    partition = assign_points(points, labels, centers)
    np.testing.assert_array_equal(partition.labels, expected.argmin(axis=1))
    np.testing.assert_allclose(partition.distances, expected.min(axis=1), rtol=1e-4)


def test_fit_of_digits_is_more_likely_than_scikit_learn():
    rows = load_digits().data
    rows = rows + np.random.default_rng(0).normal(size=rows.shape)
    expected = GaussianMixture(30, covariance_type="diag", random_state=0).fit(rows).score(rows)
    fit = em.fit(em.GaussianMixture(30, covariance="diag"), rows)
    assert fit.log_likelihood / len(rows) > expected


def test_large_diagonal_covariances_become_matrices_only_when_read():
    rows = draw_clusters(300, d=1500, k=8)[0]
    variances = np.random.default_rng(0).uniform(1, 2, (8, 1500))
    fixed = {"weights": np.full(8, 1 / 8), "means": rows[:8], "covariances": variances}
    fit = em.fit(em.GaussianMixture(8, covariance="diag"), rows, fixed=fixed)
    tracemalloc.start()
    means = fit.params.means
    assert fit.params["weights"].shape == (8,)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1e7
    np.testing.assert_array_equal(means, rows[:8])
    np.testing.assert_array_equal(fit.params.covariances[3], np.diag(variances[3]))
    assert sorted(fit.params) == ["covariances", "means", "weights"]
    assert pickle.loads(pickle.dumps(fit.params)) == fit.params.replace(means=means)


# Moves.


def fit_labels(model, block, labels):
    return model.fit_weighted_rows(block, np.eye(model.component_count)[labels].T.copy())


@pytest.mark.parametrize("covariance", ["diag", "full", "tied"])
def test_first_move_repairs_many_faults_at_once(covariance):
    rows, labels, _ = draw_clusters(6000, d=24, k=30, distance=24, proportions=np.ones(30))
    faulty_labels = labels.copy()
    for first in range(0, 18, 3):  # Two clusters share a component, and a third has two.
        faulty_labels[labels == first] = first + 1
        is_halved = labels == first + 2
        faulty_labels[is_halved & (rows[:, 0] > rows[is_halved, 0].mean())] = first
    model, sample, block = prepare_mixture(rows, 30, covariance=covariance)
    moved = next(model.propose_moves(fit_labels(model, block, faulty_labels), sample))
    assert_clusters_recovered(labels, model.score(moved, block, ["prediction"])["prediction"])


@pytest.mark.parametrize(
    ("d", "k", "covariance"), [(40, 30, "diag"), (400, 4, "diag"), (300, 4, "full")]
)
def test_large_problem_has_no_move_from_the_true_clusters(d, k, covariance):
    rows, labels, _ = draw_clusters(4000, d, k)
    model, sample, block = prepare_mixture(rows, k, covariance=covariance)
    assert list(model.propose_moves(fit_labels(model, block, labels), sample)) == []


def test_large_problem_redraws_the_boundary_of_two_components(monkeypatch):
    monkeypatch.setattr("spark_em.models.mixture.prepared._MAX_SINGLE_MOVE_VALUES", 0)
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=2000)
    rows = np.c_[rng.normal(0, 30, 2000), rng.normal(6 * labels, 0.5)] @ [[0.8, 0.6], [-0.6, 0.8]]
    model, sample, block = prepare_mixture(rows, 2, covariance="full")
    [moved] = model.propose_moves(fit_labels(model, block, (rows[:, 0] > 0).astype(int)), sample)
    assert_clusters_recovered(labels, model.score(moved, block, ["prediction"])["prediction"])


# The sample, and the search on the executors.


def test_sample_grows_with_k_up_to_its_bound(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_GROWN_SAMPLE_VALUES", 200_000)
    values = np.random.default_rng(0).normal(size=(2, 150_000))
    backend = MemoryBackend.from_block(Block(values, np.ones(150_000)))
    row_counts = [
        summarize_data(backend, ["x", "y"], model_size=sampling.ModelSize(*size)).sample.row_count
        for size in [(3, 21), (256, 0), (1, 40_000), (4096, 0)]
    ]
    np.testing.assert_allclose(row_counts, [32_768, 256 * 256, 60_000, 100_000], rtol=0.1)


@pytest.fixture
def small_sample(monkeypatch):
    """Limit the driver to 400 rows, so that a small fit searches on the executors."""
    monkeypatch.setattr(sampling, "SAMPLE_ROW_COUNT", 400)
    monkeypatch.setattr(sampling, "MAX_GROWN_SAMPLE_VALUES", 0)


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("name", ["unchanged", "distant groups", "missing values"])
def test_search_of_all_rows_finds_clusters_that_the_sample_lacks(name, caplog):
    proportions = np.append(np.ones(30), np.full(10, 0.08))
    rows, labels, _ = draw_clusters(12_000, d=24, k=40, distance=20, proportions=proportions)
    rows = TRANSFORMS[name](rows, labels, np.random.default_rng(1))
    with caplog.at_level(logging.INFO, "spark_em"):
        fit = em.fit(em.GaussianMixture(40, covariance="diag"), rows)
    assert "where they are stored" in caplog.text
    assert_clusters_recovered(labels, fit.predict(rows))


@pytest.mark.usefixtures("small_sample")
def test_search_of_all_rows_is_the_same_on_spark(spark):
    rows, labels, _ = draw_clusters(5000, d=12, k=16, distance=20)
    rows[:500] = rows[500:1000]
    labels[:500] = labels[500:1000]
    model = em.GaussianMixture(16, covariance="diag")
    fit = em.fit(model, to_spark(spark, rows, 3), distributed=True)
    assert_clusters_recovered(labels, fit.predict(rows))
    assert_params_close(fit.params, em.fit(model, rows).params, 1e-8)
