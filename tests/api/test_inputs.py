"""The tables and options that `em.fit` and scoring accept, and the errors for the others."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import spark_em as em
from tests.support import load_faithful

TABLE = load_faithful()
ARROW_TABLE = pa.table(TABLE)
ROWS = TABLE.to_numpy()
MODEL = em.GaussianMixture(2)


@pytest.fixture(scope="module")
def fit():
    return em.fit(MODEL, TABLE)


TABLE_FORMATS = {
    "array": ROWS,
    "column-major array": np.asfortranarray(ROWS),
    "strided array": np.repeat(ROWS, 2, axis=1)[:, ::2],
    "big-endian array": ROWS.astype(">f8"),
    "object array": ROWS.astype(object),
    "masked array": np.ma.array(ROWS),
    "lists": ROWS.tolist(),
    "arrow": ARROW_TABLE,
    "chunked arrow": pa.concat_tables([ARROW_TABLE[:100], ARROW_TABLE[100:100], ARROW_TABLE[100:]]),
    "record batch": ARROW_TABLE.to_batches()[0],
    "sliced arrow lists": pa.table({"v": [[0.0], *ROWS.tolist()]})[1:],
    "pandas lists": pd.DataFrame({"v": list(ROWS)}),
    "nullable pandas": TABLE.convert_dtypes(),
    "numbered columns": pd.DataFrame(ROWS),
}


@pytest.mark.parametrize("data", TABLE_FORMATS.values(), ids=TABLE_FORMATS)
def test_all_table_formats_give_equal_fits(data, fit):
    actual = em.fit(MODEL, data)
    assert actual.params == fit.params
    np.testing.assert_array_equal(actual.predict(data), fit.predict(TABLE))
    np.testing.assert_array_equal(actual.predict(ROWS), fit.predict(TABLE))


def test_scoring_matches_columns_by_name_and_array_columns_by_position(fit):
    expected = fit.log_density(TABLE)

    reordered = TABLE[["waiting", "eruptions"]].assign(z="a")
    np.testing.assert_array_equal(fit.log_density(reordered), expected)

    renamed_scores = fit.log_density(TABLE.add_prefix("_"), columns=["_eruptions", "_waiting"])
    np.testing.assert_array_equal(renamed_scores, expected)
    np.testing.assert_array_equal(em.fit(MODEL, ROWS).log_density(TABLE), expected)

    wide_rows = np.c_[ROWS[:, 1], np.zeros(272), ROWS[:, 0]]
    indexed_fit = em.fit(em.GaussianMixture(2, [2, 0]), wide_rows)
    np.testing.assert_array_equal(indexed_fit.log_density(wide_rows), expected)
    assert fit.predict_proba(ROWS[:0]).shape == (0, 2)


def test_transform_adds_columns_to_copy_of_local_table(fit):
    scored = fit.transform(TABLE)
    assert list(scored) == ["eruptions", "waiting", "prediction", "probability", "log_density"]
    assert list(TABLE) == ["eruptions", "waiting"]
    arrow_probabilities = fit.transform(ARROW_TABLE)["probability"].to_pylist()
    assert arrow_probabilities == np.stack(scored.probability).tolist()
    with pytest.raises(em.DataError, match='already has "prediction"'):
        fit.transform(scored)


def test_many_blocks_are_scored_in_order(fit):
    rows = fit.sample(300_000, seed=3)
    np.testing.assert_array_equal(fit.log_density(rows)[::1000], fit.log_density(rows[::1000]))
    np.testing.assert_array_equal(fit.sample(300_000, seed=3), rows)


def test_params_are_read_only_and_fixed_values_stay_writable(fit):
    with pytest.raises(ValueError, match="read-only"):
        fit.params.means[0] = 0
    means = fit.params.means.copy()
    em.fit(MODEL, TABLE, fixed={"means": means})
    assert means.flags.writeable


def replace_first_waiting_times(value):
    """Return the table with `value` in the first three rows of `waiting`."""
    table = TABLE.astype(float)
    return table.assign(waiting=table.waiting.mask(table.index < 3, value))


INVALID_DATA = [
    (TABLE[:0], {}, "the data has no rows"),
    (np.empty((0, 2)), {}, "the data has no rows"),
    (np.empty((5, 0)), {}, "between 1 and 20,000 values"),
    (np.zeros((2, 20_001)), {}, "between 1 and 20,000 values"),
    (np.zeros((2, 5000)), {}, "400 MB of statistics, and the limit is 100 MB"),
    (
        TABLE.assign(site="north"),
        {},
        "column \"site\" holds .*string, such as 'north', not numbers",
    ),
    (TABLE.assign(day=pd.Timestamp("2020-01-01")), {}, 'column "day" holds timestamp'),
    (pd.DataFrame({"mixed": [1, "a"]}), {}, 'column "mixed" cannot be read'),
    (ROWS.astype(complex), {}, "complex128"),
    (ROWS.astype(str), {}, "not numbers"),
    (pd.concat([TABLE, TABLE], axis=1), {}, '2 columns called "eruptions"'),
    (replace_first_waiting_times(-np.inf), {}, 'column "waiting" holds -inf in 3 rows'),
    (
        replace_first_waiting_times(1e200),
        {},
        r'column "waiting" holds 1e\+200 in 3 rows; values beyond',
    ),
    (TABLE * [1, 1e-120], {}, 'column "waiting" varies by only'),
    (TABLE.assign(waiting=np.nan), {}, 'column "waiting" has no values'),
    (
        pd.DataFrame({"v": [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]}),
        {},
        "a vector of length 1 in 2 rows",
    ),
    ([[1, 2], [3]], {}, "not all of the same length"),
    (TABLE.assign(w=-1.5), {"weights": "w"}, 'column "w" holds -1.5 in 272 rows'),
    (TABLE, {"weights": [1, 2]}, "one value for each of the 272 rows"),
    (TABLE, {"weights": "count"}, 'no column "count"; it has "eruptions", "waiting"'),
    (ROWS[:1], {}, "k=2 is more than the data's 1 distinct row"),
    (TABLE, {"start": np.arange(272)}, "more than k=2 labels"),
    (TABLE, {"start": np.zeros(272)}, "has 1 label, but a start needs one for each"),
    (np.zeros((2, 2, 2)), {}, r"shape \(2, 2, 2\)"),
    ("data.csv", {}, "must be a DataFrame.*got str"),
]


@pytest.mark.parametrize(
    ("data", "options", "message"), INVALID_DATA, ids=[message for *_, message in INVALID_DATA]
)
def test_invalid_data_is_reported(data, options, message):
    with pytest.raises(em.DataError, match=message):
        em.fit(MODEL, data, **options)


INVALID_OPTIONS = [
    ({"start": {"mean": 0}}, 'no parameter "mean"; it has "weights", "means", "covariances"'),
    ({"start": {"means": [1, 2]}}, r"means must have shape \(2, 2\)"),
    ({"start": {"means": [[1, 2], [3, np.nan]]}}, "means must be finite"),
    ({"fixed": {"weights": [0.5, 0.6]}}, "add up to 1"),
    ({"start": {"covariances": [[1, 2], [2, 1]]}}, "positive definite"),
    ({"fixed": ["means"]}, 'fixed names "means", but start gives no value'),
    ({"algorithm": em.PlainEM}, r"such as em.PlainEM\(\)"),
    ({"max_passes": 0}, "max_passes must be an integer, at least 1"),
    ({"tol": -1}, "tol must be a number above 0"),
    ({"seed": 1.5}, "seed must be an integer"),
]


@pytest.mark.parametrize(
    ("options", "message"), INVALID_OPTIONS, ids=[message for _, message in INVALID_OPTIONS]
)
def test_invalid_options_are_reported(options, message):
    with pytest.raises(em.SettingError, match=message):
        em.fit(MODEL, TABLE, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("k", 0),
        ("k", 2.0),
        ("k", 5000),
        ("covariance", "ful"),
        ("columns", ["a", "a"]),
        ("prior", 3),
    ],
)
def test_constructor_rejects_invalid_settings(name, value):
    with pytest.raises(em.SettingError, match=name):
        em.GaussianMixture(**{"k": 2, name: value})


@pytest.mark.parametrize(
    ("structure", "covariances"),
    [("tied", [np.eye(2), 2 * np.eye(2)]), ("diag", [[[1, 0.5], [0.5, 1]]] * 2)],
)
def test_fixed_covariances_must_match_structure(structure, covariances):
    model = em.GaussianMixture(2, covariance=structure)
    with pytest.raises(em.SettingError, match="structure"):
        em.fit(model, TABLE, fixed={"covariances": covariances})


def test_warm_start_rejects_reordered_columns(fit):
    with pytest.raises(em.SettingError, match='in the order "eruptions", "waiting"'):
        em.fit(MODEL, TABLE[["waiting", "eruptions"]], start=fit)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[0], "needs 2 values a row"),
        (TABLE[["waiting"]], 'no column "eruptions"'),
        (replace_first_waiting_times(np.inf), "inf in 3 rows"),
    ],
)
def test_scoring_rejects_incompatible_rows(fit, rows, message):
    with pytest.raises(em.DataError, match=message):
        fit.predict(rows)


def test_fit_in_memory_imports_neither_spark_nor_matplotlib():
    code = (
        "import sys, spark_em as em; em.fit(em.GaussianMixture(1), [1.0, 2.0]).summary();"
        "[getattr(em, name) for name in em.__all__];"
        "print([name for name in ('pyspark', 'py4j', 'matplotlib') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
