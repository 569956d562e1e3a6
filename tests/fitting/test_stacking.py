"""Stacked runs of a mixture behave like separate runs of EM."""

import itertools

import numpy as np
import pytest

import spark_em as em
from spark_em.api.planning import build_plan
from spark_em.core.stacking import Solution, Stack, concatenate_stacks
from spark_em.data.binding import create_source
from spark_em.families.covariance_structures import CODES
from spark_em.fitting.loading import load_data
from spark_em.kernels.agglomeration import merge_by_likelihood
from spark_em.optimizers.problem import Point
from tests.models.cases import CUSTOMERS, FAMILIES, INCOMPLETE_CUSTOMERS, INCOMPLETE_ROWS, ROWS
from tests.support import assert_params_close

CASES = {
    **{code: (em.GaussianMixture(3, covariance=code), ROWS) for code in CODES},
    "missing values": (em.GaussianMixture(3), INCOMPLETE_ROWS),
    "prior": (em.GaussianMixture(3, prior=True), ROWS),
    "tied beside counts": (
        em.Mixture([em.Gaussian(["u", "v"], "tied"), em.Poisson("visits")], 2),
        INCOMPLETE_CUSTOMERS,
    ),
    **{name: (em.Mixture(family, 2), CUSTOMERS) for name, family in FAMILIES.items()},
}


def prepare_stacked_model(settings, table):
    source = create_source(settings, table)
    plan, layout = build_plan(settings, source)
    with load_data(source, layout, "test", distributed=False) as summary:
        problem = plan.build_problem(summary)
    sample = summary.sample
    return problem, sample, problem.model.stack_runs(sample, np.random.default_rng(0))


@pytest.mark.parametrize(("settings", "table"), CASES.values(), ids=CASES)
def test_stacked_runs_are_independent_and_report_their_objectives(settings, table):
    problem, sample, model = prepare_stacked_model(settings, table)
    starts = model.create_starts(5, [])
    progress = model.run_steps(starts, 3)
    assert progress.stack.run_count == 5
    for index in range(5):
        params = progress.stack.select_runs([index]).params
        separate = model.run_steps(starts.select_runs([index]), 3)
        assert_params_close(params, separate.stack.params, 1e-7)
        point = Point(problem, params, problem.model.e_step(params, sample.rows))
        assert progress.objectives[index] == pytest.approx(point.objective, rel=1e-10)
        assert progress.spurious_gains[index] == pytest.approx(point.spurious_gain, abs=1e-6)


def test_momentum_reaches_the_optimum_of_plain_em_in_fewer_steps():
    rng = np.random.default_rng(0)
    rows = rng.normal(np.where(rng.random(2000) < 0.3, 2.0, 0.0))
    settings = em.GaussianMixture(2)
    _, _, model = prepare_stacked_model(settings, rows)
    start = model.create_starts(1, [])
    plain = em.fit(settings, rows, start=start.params, algorithm=em.PlainEM(), max_passes=20_000)
    assert plain.history[50] < plain.log_likelihood - 0.01
    assert model.run_steps(start, 50).objectives[0] > plain.log_likelihood - 0.01


def test_run_without_a_finite_objective_is_removed():
    _, _, model = prepare_stacked_model(em.GaussianMixture(3), ROWS)
    valid = model.create_starts(1, [])
    invalid = Stack(valid.params.replace(covariances=-valid.params.covariances), 1)
    progress = model.run_steps(concatenate_stacks([invalid, valid]), 2)
    assert progress.objectives.tolist() == model.run_steps(valid, 2).objectives.tolist()
    assert model.run_steps(invalid, 2).stack.run_count == 0


@pytest.mark.parametrize("neighbor_k", [1, 2, 3, 4, 6])
def test_neighbors_and_mutations_give_valid_starts(neighbor_k):
    problem, _, model = prepare_stacked_model(em.GaussianMixture(3), ROWS)
    fit = em.fit(em.GaussianMixture(neighbor_k), ROWS, start_count=1)
    start = model.create_starts(0, [Solution(fit.record.model, fit.record.estimate.params)])
    assert start.params.weights.shape == (3,)
    assert start.params.weights.min() > 0
    mutations = model.mutate_solutions([Solution(problem.model, start.params)], 40)
    objectives = model.run_steps(mutations, 1).objectives
    assert len(np.unique(objectives)) > 20


@pytest.mark.parametrize("seed", range(5))
def test_hierarchical_merges_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(25, 3))
    weights = rng.integers(1, 4, 25).astype(float)

    def compute_cost(members):
        deviations = points[members] - np.average(points[members], 0, weights[members])
        total = weights[members].sum()
        return total * np.log((weights[members] @ np.square(deviations).sum(1) + 0.5) / total)

    def compute_increase(pair):
        return compute_cost(pair[0] + pair[1]) - compute_cost(pair[0]) - compute_cost(pair[1])

    expected = [[index] for index in range(25)]
    while len(expected) > 4:
        first, second = min(itertools.combinations(expected, 2), key=compute_increase)
        expected.remove(second)
        first += second
    clusters = merge_by_likelihood(points, weights, 0.5, 4)
    actual = [np.flatnonzero(clusters == cluster).tolist() for cluster in np.unique(clusters)]
    assert sorted(actual) == sorted(map(sorted, expected))
