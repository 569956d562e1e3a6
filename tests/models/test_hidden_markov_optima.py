"""The starts and moves of hidden Markov models."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import spark_em as em
from spark_em.data.binding import bind_settings, create_source
from spark_em.fitting.loading import load_data
from spark_em.fitting.plan import Plan
from spark_em.models.hmm.topology import Topology
from tests.models.change_point_series import SERIES_KINDS
from tests.models.real_series import load_real_series
from tests.support import assert_params_close


@pytest.mark.parametrize("name", [name for name in SERIES_KINDS if name != "50,000 steps"])
def test_default_fit_reaches_the_optimum_of_the_true_stages(name):
    kind = SERIES_KINDS[name]
    table = kind.draw_table(seed=1)
    fit = em.fit(kind.build_model(), table)
    assert fit.log_likelihood > kind.fit_from_true_path(table).log_likelihood - 0.1


def test_change_points_match_the_best_of_all_divisions():
    rng = np.random.default_rng(0)
    x = np.repeat([0, 8, 0, 8], [12, 9, 20, 14]) + rng.normal(size=55)
    best_division = max(
        itertools.combinations(range(4, 52), 3),
        key=lambda cuts: (
            -sum(
                len(part) * np.log(part.std()) if len(part) > 3 else np.inf
                for part in np.split(x, cuts)
            )
        ),
    )
    table = pd.DataFrame({"x": x})
    model = em.HiddenMarkov(em.Gaussian("x"), 4, allowed="left-to-right")
    fit = em.fit(model, table, algorithm=em.PlainEM())  # It has only the first start.
    assert tuple(1 + np.flatnonzero(np.diff(fit.predict(table)))) == best_division


def test_stages_follow_a_permuted_matrix_of_allowed_transitions():
    kind = SERIES_KINDS["levels"]
    table = kind.draw_table(seed=2)
    stages = np.array([3, 0, 5, 1, 4, 2])  # The stage of each state.
    allowed = np.isin(stages - stages[:, None], (0, 1))
    fit = em.fit(em.HiddenMarkov(em.Gaussian("x"), 6, allowed=allowed), table)
    assert np.mean(stages[fit.predict(table)] == table.state) > 0.98


def test_clusters_are_assigned_to_the_states_of_a_cycle():
    identity = np.eye(7)
    is_possible = identity + np.roll(identity, 1, axis=1) > 0
    order = np.random.default_rng(0).permutation(7)
    counts = (20 * identity + np.roll(identity, 1, axis=1))[np.ix_(order, order)]
    states = Topology(is_possible).assign_states(counts, np.zeros(7))
    assert not counts[~is_possible[np.ix_(states, states)]].any()


@pytest.mark.parametrize("sequence_count", [1, 2])
def test_stages_beyond_the_sample_are_found(sequence_count):
    lengths = (9000, 14_000, 20_000, 27_000)
    kind = replace(SERIES_KINDS["levels"], lengths=lengths, sequence_count=sequence_count)
    table = kind.draw_table(seed=0)
    fit = em.fit(kind.build_model(), table)
    assert np.mean(fit.predict(table) == table.state) > 0.999


def test_first_start_separates_many_states():
    rng = np.random.default_rng(0)
    states = rng.integers(40, size=1000).repeat(4)
    values = 4 * rng.normal(size=(40, 8))[states] + rng.normal(size=(4000, 8))
    table = pd.DataFrame(values).add_prefix("x")
    fit = em.fit(em.HiddenMarkov(em.Gaussian(covariance="diag"), 40), table, algorithm=em.PlainEM())
    assert adjusted_rand_score(states, fit.predict(table)) > 0.99


def prepare_model(model, table):
    """Return the prepared model, and its sample."""
    source = create_source(model, table)
    binding = bind_settings(model, source)
    with load_data(source, binding.layout, "test") as summary:
        return Plan(model, binding.model).build_problem(summary).model, summary.sample


def test_change_point_move_leaves_a_local_optimum():
    kind = SERIES_KINDS["levels"]
    table = kind.draw_table(seed=0)
    model = kind.build_model()
    expected = kind.fit_from_true_path(table).log_likelihood
    # The first two stages share a state, and the last one has two.
    wrong_states = np.maximum(table.state - 1, 0) + (table.index >= len(table) - 10)
    local_fit = kind.fit_from_true_path(table.assign(state=wrong_states))
    assert local_fit.log_likelihood < expected - 10

    prepared, sample = prepare_model(model, table)
    move = next(prepared.propose_moves(local_fit.params, sample))
    assert em.fit(model, table, start=move).log_likelihood == pytest.approx(expected, abs=0.01)


def test_initial_state_move_leaves_a_local_optimum():
    rng = np.random.default_rng(0)
    x = 3.0 * np.repeat([0, 1, 0, 1], 10) + rng.normal(size=40)
    table = pd.DataFrame({"x": np.append(1.5, x[1:])})
    model = em.HiddenMarkov(em.Gaussian("x"), 2)
    params = em.fit(model, table).params
    local_fit, best_fit = sorted(
        (em.fit(model, table, start=params.replace(initial=initial)) for initial in np.eye(2)),
        key=lambda fit: fit.log_likelihood,
    )
    assert local_fit.log_likelihood < best_fit.log_likelihood - 0.5

    prepared, sample = prepare_model(model, table)
    local_params = local_fit.params.replace(initial=np.clip(local_fit.params.initial, 1e-12, 1))
    move = next(prepared.propose_moves(local_params, sample))
    actual = em.fit(model, table, start=move).log_likelihood
    assert actual == pytest.approx(best_fit.log_likelihood, abs=0.01)


@pytest.mark.parametrize(
    ("name", "state_count", "expected"),  # The best of 25 random starts of hmmlearn.
    [("geyser", 5, -1027.45), ("earthquakes", 4, -326.41), ("geyser in six bins", 4, -413.08)],
)
def test_free_chain_reaches_the_best_of_many_peer_starts(name, state_count, expected):
    series = load_real_series()[name]
    assert em.fit(series.build_model(state_count), series.table).log_likelihood > expected - 0.05


def test_stacked_step_equals_the_step_of_each_run():
    table = load_real_series()["speed"].table
    table.loc[::7, "rt"] = np.nan
    table = pd.concat([table, table[table.series == 1].assign(series=4)])  # It gets weight 2.
    family = [em.Gaussian("rt", covariance="tied"), em.Categorical("corr")]
    model = em.HiddenMarkov(family, 3, "series", "t", initial_prior=[1, 2, 3], transition_prior=2)
    prepared, sample = prepare_model(model, table)
    stacked = prepared.stack_runs(sample, np.random.default_rng(0))
    starts = stacked.create_starts(8, [])
    progress = stacked.run_steps(starts, 1)
    for run in range(8):
        start = starts.select_runs([run]).params
        expected = prepared.m_step(prepared.e_step(start, sample.rows), start)
        assert_params_close(progress.stack.select_runs([run]).params, expected, 1e-9)
        log_likelihood = prepared.e_step(expected, sample.rows).log_likelihood
        objective = log_likelihood + prepared.log_prior(expected)
        assert progress.objectives[run] == pytest.approx(objective, abs=1e-6)


def test_stages_beyond_the_sample_are_found_on_spark(spark):
    kind = replace(SERIES_KINDS["levels"], lengths=(15_000, 25_000, 30_000))
    table = kind.draw_table(seed=0).reset_index()
    model = replace(kind.build_model(), order="index")
    fit = em.fit(model, spark.createDataFrame(table).repartition(3), distributed=True)
    assert np.mean(fit.predict(table) == table.state) > 0.999
