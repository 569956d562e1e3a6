import numpy as np
import pytest

import spark_em as em
from spark_em.execution.spark.backend import SparkBackend
from spark_em.families.covariance_structures import CODES
from tests.support import draw_mixture_rows, load_faithful, load_reference, to_spark

CANDIDATES = [em.GaussianMixture(k) for k in range(1, 7)]


@pytest.mark.parametrize("name", ["faithful", "iris"])
def test_best_bic_matches_mclust_without_collapsed_components(name):
    table, results = load_reference(name)
    candidates = [
        em.GaussianMixture(k, results["columns"], code) for k in range(1, 10) for code in CODES
    ]
    selection = em.select(candidates, table)
    best = selection.best
    assert best.bic <= -results["best_bic"] + 1e-6
    assert not best.collapsed
    assert best.params.weights.min() * len(table) > 10
    assert len(selection.table) == 126
    assert selection.table.loc[0, ["k", "covariance", "bic"]].tolist() == [
        best.model.k,
        best.model.covariance,
        pytest.approx(best.bic),
    ]


@pytest.mark.parametrize("criterion", ["bic", "icl", "holdout"])
@pytest.mark.parametrize("row_count", [3000, 100_000])
def test_criterion_selects_true_k_and_refits_all_rows(criterion, row_count):
    rows = draw_mixture_rows(row_count, distance=4.0)[0]
    best = em.select(CANDIDATES, rows, criterion).best
    expected = em.fit(em.GaussianMixture(3), rows)
    assert (best.model.k, best.converged) == (3, True)
    assert best.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.01)


def test_criteria_match_their_definitions():
    for criterion in ("aic", "bic", "icl"):
        selection = em.select(CANDIDATES[:3], load_faithful(), criterion)
        for row in selection.rows:
            fit = selection.fits[row["k"] - 1]
            entropy_penalty = -2 * np.log(fit.predict_proba(load_faithful()).max(axis=1)).sum()
            assert row[criterion] == pytest.approx(
                {"aic": fit.aic, "bic": fit.bic, "icl": fit.bic + entropy_penalty}[criterion]
            )


def test_holdout_splits_a_point_mass():
    rng = np.random.default_rng(0)
    rows = np.concatenate([np.zeros(500), rng.normal(10, 1, 500)])
    for seed in range(4):
        selection = em.select(CANDIDATES[:2], rows, "holdout", seed=seed)
        assert selection.best.model.k == 2
        zero_log_density = selection.best.log_density([0.0])[0]
        normal_log_densities = selection.best.log_density(rows[500:])
        zero_count = (
            -selection.rows[0]["holdout"] / 2 - 0.2 * normal_log_densities.sum()
        ) / zero_log_density
        assert abs(zero_count - 100) < 4 * np.sqrt(
            500 * 0.2 * 0.8
        )  # Duplicates are split independently.


def test_failed_candidate_reports_its_error():
    selection = em.select(CANDIDATES[:4], np.repeat([1.0, 2.0, 4.0], 50))
    assert (selection.best.model.k, selection.fits[3]) == (3, None)
    assert "k=4 is more than the data's 3 distinct rows" in selection.summary()


def test_candidates_must_describe_the_same_columns():
    with pytest.raises(em.SettingError, match="different columns cannot be compared"):
        em.select([em.GaussianMixture(2, "waiting"), em.GaussianMixture(2)], load_faithful())


@pytest.mark.parametrize("criterion", ["bic", "holdout"])
def test_candidates_share_passes_on_spark(spark, criterion, monkeypatch):
    jobs = []
    aggregate = SparkBackend.aggregate

    def record_job(backend, task, *args, **kwargs):
        jobs.append(task)
        return aggregate(backend, task, *args, **kwargs)

    monkeypatch.setattr(SparkBackend, "aggregate", record_job)
    frame = to_spark(spark, draw_mixture_rows(60_000, distance=4.0)[0])
    selection = em.select(CANDIDATES, frame, criterion, distributed=True)
    assert selection.best.model.k == 3
    other_job_count = 2 if criterion == "bic" else 5 + selection.best.passes
    assert len(jobs) <= max(fit.passes for fit in selection.fits) + other_job_count


@pytest.mark.parametrize("criterion", ["bic", "aic", "icl", "holdout"])
@pytest.mark.parametrize("total_weight", [1, 1e-9])
def test_normalized_weights_give_the_unweighted_ranking(criterion, total_weight):
    rows = draw_mixture_rows(600, distance=4.0)[0]
    weights = np.full(len(rows), total_weight / len(rows))
    selection = em.select(CANDIDATES[:3], rows, criterion, weights=weights)
    assert selection.best.model.k == 3
    expected = em.select(CANDIDATES[:3], rows, criterion)
    assert selection.best.bic == pytest.approx(expected.best.bic, abs=0.01)
    if criterion != "holdout":
        np.testing.assert_allclose(selection.table[criterion], expected.table[criterion], atol=0.1)


def test_normalized_weights_do_not_prune_the_best_candidate():
    rows = draw_mixture_rows(50_000, distance=4.0)[0]
    best = em.select(CANDIDATES[:4], rows, weights=np.full(len(rows), 1e-12)).best
    assert (best.model.k, best.converged) == (3, True)


def test_holdout_table_describes_the_training_rows_in_every_row():
    rows = np.random.default_rng(0).normal(size=(1000, 1))
    # In one dimension these are the same model.
    candidates = [em.GaussianMixture(1, covariance=name) for name in ("full", "diag")]
    selection = em.select(candidates, rows, "holdout")
    first, second = selection.table.log_likelihood
    assert first == pytest.approx(second)
    [other] = [fit for fit in selection.fits if fit is not selection.best]
    assert selection.best.n_observations == 1000
    assert other.n_observations == pytest.approx(800, abs=50)
    variance = other.params.covariances.item()
    assert first == pytest.approx(-other.n_observations / 2 * np.log(2 * np.pi * np.e * variance))


def test_table_and_plot_hold_the_ranked_value():
    rows = np.append(np.random.default_rng(0).normal(size=200), [9.0, 9.0])
    selection = em.select(CANDIDATES[:3], rows)
    table = selection.table
    assert table.ranked_value.is_monotonic_increasing
    assert (table.ranked_value > table.bic + 1).any()
    line = selection.plot().axes[0].lines[0]
    np.testing.assert_array_equal(line.get_xydata(), table.sort_values("k")[["k", "ranked_value"]])


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((1, 2), "k=2 is at the edge of the range; try larger values"),
        ((2, 3), "k=2 is at the edge of the range; try smaller values"),
        ((1, 2, 3), ""),
        ((2,), ""),
    ],
)
def test_choice_at_the_edge_of_the_range_is_noted(sizes, expected):
    selection = em.select([em.GaussianMixture(k) for k in sizes], load_faithful())
    assert selection.rows[0]["note"] == expected
