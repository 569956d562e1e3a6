"""Tables to sequences, in memory and on Spark, and long sequences split into segments."""

import numpy as np
import pandas as pd
import pytest

import spark_em as em
from spark_em.core.model import FitContext
from spark_em.core.sample import Sample
from spark_em.core.sequences import build_whole_sequences
from spark_em.data.spark.sequences import choose_partition_count
from spark_em.execution.memory import MemoryBackend
from spark_em.execution.spark import session
from tests.models.cases import SEQUENCE_CASES, SEQUENCE_OPTIONS, SEQUENCES
from tests.models.test_hidden_markov import generate_random_params as generate_hmm_params
from tests.models.test_state_space import generate_random_params as generate_state_space_params
from tests.support import assert_params_close, run_plain_em, to_spark

RNG = np.random.default_rng(0)
HMM = em.HiddenMarkov(em.Gaussian("x"), 3, **SEQUENCE_OPTIONS)
STATE_SPACE = em.StateSpace(2, ["x", "y"], **SEQUENCE_OPTIONS)
LEFT_TO_RIGHT = {"transition": [[1 - 1e-4, 1e-4, 0], [0, 1 - 1e-5, 1e-5], [0, 0, 1]]}
RANDOM_WALK = {"transition": np.eye(2), "process_noise": 1e-7 * np.eye(2)}
LONG_CASES = {
    "fast-mixing hmm": (HMM, generate_hmm_params(3, RNG)),
    "left-to-right hmm": (HMM, generate_hmm_params(3, RNG) | LEFT_TO_RIGHT),
    "fast-mixing state space": (STATE_SPACE, generate_state_space_params(2, 2, RNG)),
    "slow-mixing state space": (STATE_SPACE, generate_state_space_params(2, 2, RNG) | RANDOM_WALK),
}


def draw_long_table(case, row_count=150_000):
    """Return one sequence of three buckets and two short ones, sorted, with missing steps."""
    table = em.Fit.given(*LONG_CASES[case]).sample(row_count)
    table = table.sample(frac=0.9, random_state=0).sort_index()
    table.loc[::17, "x"] = np.nan
    table["id"] = np.searchsorted([row_count - 20, row_count - 9], table.t)
    return table.reset_index(drop=True)


def build_unsplit_block(table, layout):
    steps = table[layout.feature_names].to_numpy().T
    if layout.sequences.has_elapsed_times:
        steps = np.vstack([steps, table.t.diff().fillna(0)])
    lengths = np.bincount(table.id)
    return build_whole_sequences(np.ascontiguousarray(steps), lengths, np.ones(3), has_missing=True)


def prepare_model(record, block):
    sample = Sample(block, record.layout.feature_names, is_complete=True)
    return record.model.prepare(FitContext(sample, MemoryBackend([block]).aggregate))


@pytest.mark.parametrize("case", LONG_CASES)
def test_split_sequence_equals_unsplit_sequence(case):
    settings, initial_params = LONG_CASES[case]
    table = draw_long_table(case)
    initial_fit = em.Fit.given(settings, initial_params)
    record = initial_fit.record
    params = record.estimate.params
    block = build_unsplit_block(table, record.layout)

    scored = initial_fit.transform(table)
    for output, expected in record.model.score(params, block, settings.outputs).items():
        actual = np.array(scored[output].tolist())
        np.testing.assert_allclose(actual, expected, 1e-9, 1e-9, err_msg=output)

    fit = run_plain_em(settings, table, 1, start=initial_fit)
    model = prepare_model(record, block)
    stats = model.e_step(params, block)
    assert fit.history[0] == pytest.approx(stats.log_likelihood, rel=1e-12)
    if settings is STATE_SPACE:
        assert_params_close(fit.params, model.m_step(stats, params), 1e-9)
    else:
        counts = stats.transition_counts
        expected = counts / counts.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(fit.params.transition, expected, 1e-9, 1e-11)


@pytest.mark.parametrize("case", ["left-to-right hmm", "slow-mixing state space"])
def test_sequence_across_partitions_equals_sequence_in_memory(case, spark):
    model, params = LONG_CASES[case]
    table = draw_long_table(case)
    frame = to_spark(spark, table.assign(id=table.id.astype(str), row=table.index), 3)
    fit = run_plain_em(model, frame, 1, start=params, distributed=True)
    local_fit = run_plain_em(model, table, 1, start=params, distributed=True)
    assert_params_close(fit.params, local_fit.params, 1e-9)
    assert fit.record.data.checksum == local_fit.record.data.checksum

    outputs = [model.outputs[0], "log_density"]
    scored = fit.transform(frame, outputs=outputs).where("row % 97 = 0").select("row", *outputs)
    row_indices, *columns = zip(*scored.collect(), strict=True)
    expected = fit.transform(table).loc[list(row_indices)]
    for output, values in zip(outputs, columns, strict=True):
        np.testing.assert_allclose(values, expected[output].tolist(), 1e-9, 1e-9)

    forecasts = sorted(fit.forecast(frame, 2).select("id", "ahead", "mean").collect())
    expected_means = fit.forecast(table, 2)["mean"].tolist()
    np.testing.assert_allclose([row.mean for row in forecasts], expected_means, 1e-9)


@pytest.mark.parametrize("case", ["markov", "two sensors"])
def test_fit_is_invariant_to_row_order_and_time_type(case):
    model, table = SEQUENCE_CASES[case]
    fit = em.fit(model, table)
    days = pd.Timestamp("2027-01-01") + pd.to_timedelta(table.t, "D")
    for times in (table.t, days, days.dt.date, days.astype(str), days.dt.tz_localize("UTC")):
        shuffled = table.assign(t=times).sample(frac=1, random_state=1)
        shuffled_fit = em.fit(model, shuffled)
        assert shuffled_fit.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-6)
        expected = fit.log_density(table)[shuffled.index]
        np.testing.assert_allclose(shuffled_fit.log_density(shuffled), expected, atol=1e-4)


@pytest.mark.parametrize("case", ["markov", "two sensors"])
def test_weight_equals_copies_of_sequence(case):
    model, table = SEQUENCE_CASES[case]
    weights = table.id % 3
    copies = [table.assign(id=table.id + 100 * index)[weights > index] for index in (0, 1)]
    weighted_fit = em.fit(model, table, weights=weights)
    repeated_fit = em.fit(model, pd.concat(copies))
    assert_params_close(weighted_fit.params, repeated_fit.params, 1e-9)
    assert weighted_fit.bic == pytest.approx(repeated_fit.bic, rel=1e-12)


INVALID_STEPS = {
    "repeated time": (
        {"t": [1, 2, 2]},
        r'"t" holds "2" \(in sequence "a"\) in 1 row; an earlier row',
    ),
    "null time": ({"t": [1, None, 3]}, '"t" holds null .* each row needs a number, a date'),
    "null id": (
        {"id": ["a", None, "a"]},
        '"id" holds null in 1 row; each row needs its sequence',
    ),
    "unparsable time": ({"t": ["2027-01-01", "soon", "2027-01-03"]}, '"t" holds "soon"'),
    "lists of times": ({"t": [[1], [2], [3]]}, '"t" holds (list|array)<.*; each row needs a'),
    "varying weights": ({"w": [1, 1, 2]}, '"w" holds "2" .* the same weight'),
}


def build_short_table(changed_columns):
    return pd.DataFrame({"id": "a", "t": [1, 2, 3], "x": [1.0, 5, 2], "w": 1} | changed_columns)


@pytest.mark.parametrize(("columns", "message"), INVALID_STEPS.values(), ids=INVALID_STEPS)
def test_invalid_steps_are_reported(columns, message):
    with pytest.raises(em.DataError, match=message):
        em.fit(HMM, build_short_table(columns), weights="w")


def test_invalid_steps_are_reported_on_spark(spark):
    for columns, message in INVALID_STEPS.values():
        with pytest.raises(em.DataError, match=message):
            em.fit(HMM, to_spark(spark, build_short_table(columns)), weights="w")


def test_spark_requires_order_column(spark):
    with pytest.raises(em.DataError, match="have no order; name the column of times with order="):
        em.fit(em.HiddenMarkov(em.Gaussian("x"), 2), to_spark(spark, SEQUENCES))


def test_dates_and_timestamps_are_read_as_seconds_on_spark(spark):
    table = SEQUENCES[["a", "t"]]
    model = em.StateSpace.local_level(order="t")
    expected = em.fit(model, table).log_likelihood
    hours = "timestamp_seconds(1800000000 + 3600 * t)"
    steps_by_expression = {
        "date_add(DATE '2027-01-01', int(t))": 86_400,
        hours: 3600,
        f"cast({hours} AS timestamp_ntz)": 3600,
    }
    for expression, step in steps_by_expression.items():
        fit = em.fit(model, to_spark(spark, table).selectExpr("a", f"{expression} AS t"))
        assert fit.model.step == step
        assert fit.log_likelihood == pytest.approx(expected, abs=1e-6)


def test_dates_timestamps_and_text_have_the_same_unit():
    days = pd.Timestamp("2027-01-01") + pd.to_timedelta(SEQUENCES.t, "D")
    table = SEQUENCES[["a"]].assign(t=days)
    fit = em.fit(em.StateSpace.local_level(order="t"), table.assign(t=days.dt.date))
    for times in (days, days.astype(str)):
        assert fit.log_density(table.assign(t=times)).sum() == pytest.approx(fit.log_likelihood)
    with pytest.raises(em.DataError, match=r"86400 apart .* in seconds"):
        em.fit(em.StateSpace.local_level(order="t", step=1), table)


def test_repeated_time_at_segment_boundary_is_reported():
    times = np.arange(5000)
    times[4096] = 4095
    with pytest.raises(em.DataError, match='"t" holds "4095"'):
        em.fit(HMM, pd.DataFrame({"id": 0, "t": times, "x": np.sin(times)}))


def test_resampling_requires_many_sequences():
    table = SEQUENCES[["x", "t"]]
    model = em.HiddenMarkov(em.Gaussian(), 2, order="t")
    with pytest.raises(em.DataError, match="the bootstrap needs 20 sequences"):
        em.fit(model, table).bootstrap()
    with pytest.raises(em.DataError, match="held-out likelihood needs 20 sequences"):
        em.select([model], table, "holdout")


@pytest.mark.parametrize("criterion", ["bic", "icl", "holdout"])
def test_selection_recovers_state_count(criterion):
    candidates = [
        em.HiddenMarkov(em.Gaussian("x"), state_count, **SEQUENCE_OPTIONS)
        for state_count in (1, 2, 3)
    ]
    assert em.select(candidates, SEQUENCES, criterion).best.model.states == 2


def test_few_sequences_get_few_partitions_on_cluster_of_unknown_size(spark, monkeypatch):
    model = SEQUENCE_CASES["markov"][0]
    frame = to_spark(spark, SEQUENCES)
    monkeypatch.setattr(session, "get_local_core_count", lambda spark: None)
    expected_count = None if session.is_classic(spark) else 1
    assert choose_partition_count(frame, is_cached=True) == expected_count
    assert_params_close(em.fit(model, frame).params, em.fit(model, SEQUENCES).params, 1e-6)
