"""Times and sequence ids mean the same in every type, in memory and on Spark."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import spark_em as em
from spark_em.data.arrow_times import parse_times
from tests.support import to_spark

EPOCH_TICKS = 1_700_000_000_000_000_000
LEVEL_PARAMS = {"process_noise": [[0.5]], "measurement_noise": [[1.0]]}
#: For nanosecond ticks: a column of times, and the length of one tick in its unit.
TIME_FORMS = {
    "integer": (lambda ticks: pa.array(ticks), 1),
    "timestamp": (lambda ticks: pa.array(ticks, pa.timestamp("ns")), 1e-9),
    "text": (lambda ticks: pa.array(ticks.astype("M8[ns]").astype(str)), 1e-9),
    "decimal": (lambda ticks: pa.array([Decimal(int(tick)).scaleb(-9) for tick in ticks]), 1e-9),
}


def draw_steps(row_count):
    """Return a random walk in random row order, with gaps in its step numbers `t`."""
    rng = np.random.default_rng(0)
    times = rng.choice([1, 2, 5], row_count, p=[0.8, 0.1, 0.1]).cumsum()
    values = rng.normal(size=row_count).cumsum() + rng.normal(size=row_count)
    return pd.DataFrame({"t": times, "y": values}).sample(frac=1, random_state=0)


def build_level(**settings):
    return em.StateSpace.local_level("y", order="t", initial_mean=0, initial_variance=9, **settings)


def compute_log_likelihood(data, **settings):
    return em.fit(build_level(**settings), data, fixed=LEVEL_PARAMS).log_likelihood


@pytest.mark.parametrize("row_count", [200, 70_000])
@pytest.mark.parametrize("form", TIME_FORMS)
def test_nanosecond_steps_equal_step_numbers(form, row_count):
    convert_ticks, tick_length = TIME_FORMS[form]
    steps = draw_steps(row_count)
    table = pa.table({"t": convert_ticks(EPOCH_TICKS + 3 * steps.t.to_numpy()), "y": steps.y})
    fit = em.fit(build_level(), table, fixed=LEVEL_PARAMS)
    assert fit.model.step == pytest.approx(3 * tick_length, rel=1e-9)
    assert fit.log_likelihood == pytest.approx(compute_log_likelihood(steps), rel=1e-12)


@pytest.mark.parametrize("form", TIME_FORMS)
def test_repeated_nanosecond_time_is_reported(form):
    times = TIME_FORMS[form][0](EPOCH_TICKS + np.array([2, 1, 3, 2]))
    with pytest.raises(em.DataError, match="in 1 row; an earlier row"):
        em.fit(build_level(), pa.table({"t": times, "y": [1.0, 3, 2, 5]}))


def test_text_without_an_offset_is_in_utc():
    spellings = ["1970-01-01T02:00+01:00", "1970-01-01 01:00", "1970-01-01 01:00:00 UTC", "soon"]
    np.testing.assert_array_equal(parse_times(pa.array(spellings)).rounded, [3600] * 3 + [np.nan])


def test_nanosecond_steps_equal_step_numbers_on_spark(spark):
    steps = draw_steps(5000)
    expected = compute_log_likelihood(steps)
    for form in ("integer", "text", "decimal"):
        times = TIME_FORMS[form][0](EPOCH_TICKS + 3 * steps.t.to_numpy())
        frame = spark.createDataFrame(pa.table({"t": times, "y": steps.y}))
        assert compute_log_likelihood(frame) == pytest.approx(expected, rel=1e-12)


def test_times_ignore_the_clock_changes_of_the_session_zone(spark):
    steps = draw_steps(100).assign(t=np.arange(100))
    expected = compute_log_likelihood(steps)
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    try:
        for first_day in ("2024-03-09", "2024-11-02"):
            text = (pd.Timestamp(first_day) + pd.to_timedelta(steps.t, "h")).astype(str)
            frame = to_spark(spark, steps.assign(t=text).reset_index(drop=True))
            for times in ("t", "cast(t AS TIMESTAMP_NTZ)", "timestamp(t || 'Z')"):
                actual = compute_log_likelihood(frame.selectExpr(f"{times} AS t", "y"))
                assert actual == pytest.approx(expected, rel=1e-12)
    finally:
        spark.conf.unset("spark.sql.session.timeZone")


def test_collated_sequence_ids_are_merged_on_spark(spark):
    table = pd.concat([draw_steps(70_000).assign(id="long"), draw_steps(50).assign(id="short")])
    spelled = table.assign(id=table.id.where(table.t % 3 > 0, table.id.str.upper()))
    frame = spark.createDataFrame(pa.Table.from_pandas(spelled, preserve_index=False))
    frame = frame.selectExpr("id COLLATE UTF8_LCASE AS id", "t", "y")
    fit = em.fit(build_level(sequence="id"), frame, fixed=LEVEL_PARAMS)
    expected = compute_log_likelihood(table, sequence="id")
    assert fit.log_likelihood == pytest.approx(expected, rel=1e-12)

    scored = fit.transform(frame, outputs="log_density").toArrow()
    assert scored.schema.names == ["id", "t", "y", "log_density"]
    assert sorted(scored["id"].to_pylist()) == sorted(spelled.id)
    assert scored["log_density"].to_numpy().sum() == pytest.approx(expected, rel=1e-9)
    assert fit.forecast(frame, 1).count() == 2
