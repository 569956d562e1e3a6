"""Levels, groups and labels match by meaning, in every type that can hold them."""

import datetime
import itertools
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import spark_em as em
from spark_em.core.fields import Category, Groups
from spark_em.core.level_matching import UNKNOWN_LEVEL, match_levels
from spark_em.core.values import TEXT_TYPE, format_level, format_values, get_value_type

DATES = pa.array([datetime.date(2024, 11, day) for day in (2, 3, 4)])
TIMES = ["2024-11-02 10:00:00.000000001", "2024-11-02 10:00:00.000000002", "2024-11-02 10:00:00"]
#: 01:30 occurs twice in New York on this day.
INSTANTS = pa.array(pd.date_range("2024-11-03 04:30", periods=3, freq="h", tz="UTC"))
DECIMALS = [Decimal(0), Decimal(3), Decimal(-100)]
EQUAL_COLUMNS = {
    "integers": [
        pa.array([0, 3, -100], pa.int8()),
        pa.array([-0.0, 3, -100]),
        pa.array(np.array([0, 3, -100], np.float16)),
        pa.array(DECIMALS, pa.decimal128(38, 10)),
        pa.array(["0", "3", "-100"], pa.large_string()),
        pa.array(["0.0", "3.0", "-100.0"]),
    ],
    "fractions": [
        pa.array([0.1, 1e-7, 2.5]),
        pa.array([0.1, 1e-7, 2.5], pa.float32()),
        pa.array(map(Decimal, ["0.1", "1e-7", "2.5"]), pa.decimal256(50, 20)),
        pa.array(["0.10", "1e-07", "2.5"]),
    ],
    "large integers": [
        pa.array([2**63, 2**63 + 2048, 1], pa.uint64()),
        pa.array([2.0**63, 2.0**63 + 2048, 1]),
        pa.array([2**63, 2**63 + 2048, 1], pa.decimal128(25, 2)),
    ],
    "booleans": [pa.array([False, True]), pa.array(["FALSE", "TRUE"])],
    "indicators": [pa.array([False, True]), pa.array([0, 1])],
    "dates": [
        DATES,
        DATES.cast(pa.date64()),
        DATES.cast(pa.timestamp("ns")),
        pa.array(pd.date_range("2024-11-02", periods=3, tz="America/New_York")),
        DATES.cast(pa.string()),
        pa.array([f"2024-11-0{day}T00:00:00.000" for day in (2, 3, 4)]),
        pa.array(["2024-11-02T00:00-04:00", "2024-11-03T00:00-04:00", "2024-11-04T00:00-05:00"]),
    ],
    "nanoseconds": [pa.array(TIMES).cast(pa.timestamp("ns")), pa.array(TIMES)],
    "instants": [
        INSTANTS,
        INSTANTS.cast(pa.timestamp("ms", "America/New_York")),
        INSTANTS.cast(pa.timestamp("s", "GMT+8")),
        pa.array([f"2024-11-03T0{hour}:30:00Z" for hour in (4, 5, 6)]),
    ],
    "durations": [pa.array([0, 2], pa.duration("s")), pa.array([0, 2000], pa.duration("ms"))],
    "times of day": [pa.array([0, 10], pa.time32("s")), pa.array([0, 10**7], pa.time64("us"))],
    "uuids": [pa.array([uuid.UUID(int=2**127)]), pa.array([str(uuid.UUID(int=2**127))])],
}


def describe_groups(column):
    levels = tuple(format_values(column).to_pylist())
    return Groups("g", levels, value_type=get_value_type(column.type))


def build_grouped_rows(ids):
    indices = np.tile(np.arange(len(ids)), 20)
    noise = np.random.default_rng(0).normal(size=len(indices))
    return pa.table({"g": ids.take(indices), "y": 10.0 * indices + noise})


def fit_groups(rows, **settings):
    return em.Fit.from_json(em.fit(em.MixedModel("y ~ (1 | g)", **settings), rows).to_json())


@pytest.mark.parametrize("name", EQUAL_COLUMNS)
def test_equal_values_match_in_every_pair_of_types(name):
    for fitted, scored in itertools.product(EQUAL_COLUMNS[name], repeat=2):
        with_null = pa.concat_arrays([scored, pa.nulls(1, scored.type)])
        codes = match_levels(with_null, describe_groups(fitted))
        expected = [*range(len(fitted)), np.nan]
        np.testing.assert_array_equal(codes, expected, f"{fitted.type} and {scored.type}")


@pytest.mark.parametrize("name", ["integers", "fractions", "dates", "instants", "durations"])
def test_levels_of_format_version_1_match_their_column(name):
    for column in EQUAL_COLUMNS[name]:
        if getattr(column.type, "tz", None) != "GMT+8":
            field = Groups("g", tuple(column.cast(pa.string()).to_pylist()))
            assert match_levels(column, field).tolist() == list(range(len(column)))


def test_version_1_category_accepts_codes_that_the_command_read_as_numbers():
    assert match_levels(pa.array(["01234"]), Category("zip", ("7", "1234"))).tolist() == [1]


@pytest.mark.parametrize("value_type", [TEXT_TYPE, None])
@pytest.mark.parametrize(("level", "other"), [("7", "007"), ("1.1", "1.10"), ("2000", "2e3")])
def test_text_ids_stay_distinct(level, other, value_type):
    for levels, expected in [((level,), [0, UNKNOWN_LEVEL]), ((level, other), [0, 1])]:
        field = Groups("g", levels, value_type=value_type)
        assert match_levels(pa.array([level, other]), field).tolist() == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.1), "0.1"),
        (Decimal("1.2E+2"), "120"),
        (np.True_, "true"),
        (10**30, "1" + "0" * 30),
        (datetime.datetime(2024, 1, 2), "2024-01-02"),
        (np.datetime64("2024-01-02T00:00:00.000000000"), "2024-01-02"),
        (pd.Timestamp(TIMES[0]), TIMES[0]),
        (datetime.timedelta(milliseconds=1500), "1.5 s"),
    ],
)
def test_python_values_have_canonical_text(value, expected):
    assert format_level(value) == expected


@pytest.mark.parametrize(
    ("fitted", "scored", "message"),
    [
        (DATES, pa.array([1, 2, 3]), "int64, cannot be compared"),
        (pa.array([1, 2, 3]), DATES, "cannot be compared"),
        (pa.array([1, 2, 3]), pa.array(["a", "b", "c"]), "cannot be compared"),
        (pa.array(["a", "b", "c"]), pa.array([1, 2, 3]), "cannot be compared"),
        (pa.array([1, 2, 2**60 + 1]), pa.array([1, 2, 2.0**60]), "double, cannot be compared"),
        (pa.array(["007", "7", "8"]), pa.array([7]), "equals several"),
    ],
)
def test_incomparable_ids_are_rejected(fitted, scored, message):
    with pytest.raises(em.DataError, match=message):
        fit_groups(build_grouped_rows(fitted)).predict(build_grouped_rows(scored))


def test_start_may_have_levels_of_another_type():
    model = em.Mixture(em.Categorical("g"), 1)
    integers, *_, text = EQUAL_COLUMNS["integers"]
    start = em.fit(model, pa.table({"g": text}))
    fit = em.fit(model, pa.table({"g": integers}), start=start)
    assert fit.log_likelihood == pytest.approx(3 * np.log(1 / 3))


def test_declared_levels_match_timestamps_in_another_zone():
    family = em.Categorical("g", levels=INSTANTS.to_pylist())
    ids = INSTANTS.cast(pa.timestamp("us", "Asia/Tokyo")).take([0, 1, 1, 2])
    fit = em.fit(em.Mixture(family, 1), pa.table({"g": ids}))
    np.testing.assert_allclose(fit.params.probabilities[0, 0], [0.25, 0.5, 0.25])


def test_pedigree_matches_ids_of_another_type_by_column_name():
    parents = {"dam": [None, None, 3], "id": [0, 3, -100], "sire": [None, None, 0]}
    integers, *_, text = EQUAL_COLUMNS["integers"]
    expected = fit_groups(build_grouped_rows(integers), pedigree=parents, related="g")
    pedigree = pl.DataFrame(parents).cast(pl.Decimal(10, 2))
    actual = fit_groups(build_grouped_rows(text), pedigree=pedigree, related="g")
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)


def test_spark_timestamps_match_pandas_and_other_session_zones(spark):
    rows = build_grouped_rows(DATES.cast(pa.timestamp("us", "UTC")))
    expected = fit_groups(rows).predict(rows)
    frame = spark.createDataFrame(rows)
    original_zone = spark.conf.get("spark.sql.session.timeZone")
    try:
        spark.conf.set("spark.sql.session.timeZone", "America/New_York")
        fit = fit_groups(frame)
        local = frame.toPandas()
        np.testing.assert_allclose(fit.predict(local), expected, atol=1e-6)
        scored = fit_groups(local).transform(frame).toPandas()
        np.testing.assert_allclose(scored.prediction, expected, atol=1e-6)
        spark.conf.set("spark.sql.session.timeZone", "GMT+8")
        scored = fit.transform(spark.createDataFrame(rows)).toArrow()
        np.testing.assert_allclose(scored["prediction"], expected, atol=1e-6)
    finally:
        spark.conf.set("spark.sql.session.timeZone", original_zone)


GRADES = ["low", "medium", "high"]


def build_ordered_table(codes):
    categories = [*GRADES, "unused"]
    columns = {name: pd.Categorical.from_codes(codes[name], categories, True) for name in codes}
    return pd.DataFrame(columns)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.DataFrame])
def test_graded_items_follow_the_declared_order(convert):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(200, 1)) + rng.logistic(size=(200, 4))
    codes = pd.DataFrame(np.digitize(scores, [-1, 1]), columns=list("abcd"))
    table = build_ordered_table(codes)
    if convert is pl.DataFrame:
        table = pl.DataFrame(table.to_dict("list")).cast(pl.Enum(GRADES))
    fit = em.Fit.from_json(em.fit(em.ItemResponse("graded"), convert(table)).to_json())
    assert list(fit.levels["a"]) == GRADES
    expected = em.fit(em.ItemResponse("graded"), codes).log_likelihood
    assert fit.log_likelihood == pytest.approx(expected)


@pytest.mark.parametrize("is_ordered", [True, False])
def test_reference_level_and_labels_follow_the_declared_order(is_ordered):
    rows = build_grouped_rows(pa.array(GRADES)).to_pandas().assign(key=0)
    rows["g"] = pd.Categorical(rows.g, GRADES, is_ordered)
    model = em.CensoredRegression("y ~ g", lower=-99)
    assert list(em.fit(model, rows).terms)[1:] == ["g[medium]", "g[high]"]
    keyed_fit = em.Fit.from_json(em.fit(model, rows, by="key").model[0])
    assert list(keyed_fit.levels["g"]) == GRADES
    for labels in ("g", rows.g):
        fit = em.fit(em.GaussianMixture(3, columns=["y"]), rows, labels=labels)
        np.testing.assert_allclose(fit.params.means[:, 0], rows.groupby("g").y.mean())
