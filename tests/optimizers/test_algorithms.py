"""The default algorithms and annealing: convergence, monotonicity and pass counts."""

import numpy as np
import pytest

import spark_em as em
from tests.support import (
    assert_params_close,
    draw_mixture_rows,
    is_nondecreasing,
    load_faithful,
    run_plain_em,
    to_spark,
)

MONOTONE_ALGORITHMS = [em.PlainEM(), em.QuasiNewton(), em.Squarem()]
ANNEALING_ALGORITHMS = [em.DeterministicAnnealing(), em.SimulatedAnnealing()]


@pytest.mark.parametrize("algorithm", MONOTONE_ALGORITHMS + ANNEALING_ALGORITHMS, ids=repr)
def test_algorithm_reaches_optimum_of_faithful_data(algorithm):
    fit = em.fit(em.GaussianMixture(2), load_faithful(), algorithm=algorithm)
    assert fit.log_likelihood == pytest.approx(-1130.26396018, abs=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_acceleration_is_monotone_and_needs_fewer_passes(seed):
    rows, _, start = draw_mixture_rows(3000, d=2, distance=1.0, seed=seed)
    plain_fit, *accelerated_fits = (
        em.fit(em.GaussianMixture(3), rows, start=start, algorithm=algorithm, max_passes=50_000)
        for algorithm in MONOTONE_ALGORITHMS
    )
    for fit in accelerated_fits:
        assert is_nondecreasing(fit.history)
        assert fit.log_likelihood > plain_fit.log_likelihood - 1e-4
        assert fit.passes < plain_fit.passes / 1.5


@pytest.mark.parametrize("row_count", [2000, 300_000])
@pytest.mark.parametrize("seed", range(5))
def test_converged_fit_has_negligible_remaining_gain(row_count, seed):
    rows = draw_mixture_rows(row_count, d=2, k=4, distance=1.5, seed=seed)[0]
    fit = em.fit(em.GaussianMixture(4), rows)
    refined = em.fit(em.GaussianMixture(4), rows, start=fit, tol=1e-13, max_passes=3000)
    assert refined.log_likelihood - fit.log_likelihood < max(0.01, 1e-6 * row_count)


def test_large_fit_needs_at_most_ten_passes():
    rows = draw_mixture_rows(500_000, d=5, k=5, distance=1.5)[0]
    assert em.fit(em.GaussianMixture(5), rows).passes <= 10


def test_reaching_max_passes_is_reported():
    rows, _, start = draw_mixture_rows(distance=0.5)
    with pytest.warns(em.ConvergenceWarning, match="did not converge in 3 passes"):
        fit = em.fit(em.GaussianMixture(3), rows, start=start, max_passes=3)
    assert not fit.converged
    assert fit.passes == len(fit.history) == 3
    assert "NOT CONVERGED" in fit.summary()
    assert "NOT CONVERGED" in repr(fit)


@pytest.mark.parametrize("algorithm", MONOTONE_ALGORITHMS, ids=repr)
def test_zero_tolerance_never_stops_early(algorithm):
    fit = em.fit(em.GaussianMixture(2), load_faithful(), algorithm=algorithm, tol=0, max_passes=80)
    assert fit.passes == 80
    assert fit.converged
    assert is_nondecreasing(fit.history)


@pytest.mark.parametrize("algorithm_class", [em.DeterministicAnnealing, em.SimulatedAnnealing])
def test_annealing_escapes_local_optimum_of_plain_em(algorithm_class):
    rows = np.random.default_rng(0).normal(np.repeat([0.0, 5.0, 10.0], 300))
    model = em.GaussianMixture(3)
    start = {"weights": [0.02, 0.31, 0.67], "means": [-2.2, 0.1, 7.5], "covariances": [0.1, 1, 7]}
    expected = em.fit(model, rows).log_likelihood
    assert run_plain_em(model, rows, 500, start=start).log_likelihood < expected - 50
    fit = em.fit(model, rows, start=start, algorithm=algorithm_class(temperature=3, steps=200))
    assert fit.log_likelihood == pytest.approx(expected)


def test_annealing_is_rejected_for_model_without_temperature():
    rows = draw_mixture_rows(d=5)[0]
    with pytest.raises(em.SettingError, match=r"^FactorAnalysis does not support annealing"):
        em.fit(em.FactorAnalysis(1), rows, algorithm=em.DeterministicAnnealing())


@pytest.mark.filterwarnings("ignore::spark_em.ConvergenceWarning")
def test_stochastic_steps_do_not_depend_on_partitioning(spark):
    rows, _, start = draw_mixture_rows(distance=1.0)
    model = em.GaussianMixture(3)
    options = {"start": start, "algorithm": em.SimulatedAnnealing(), "max_passes": 4}
    expected = em.fit(model, rows, **options)
    fit = em.fit(model, to_spark(spark, rows, 5), distributed=True, **options)
    assert_params_close(fit.params, expected.params, 1e-10)
    counts = expected.params.weights * len(rows)
    np.testing.assert_allclose(counts, counts.round(), atol=1e-9)
