import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.feature import VectorAssembler

import spark_em as em
from spark_em.api import keyed_fitting
from spark_em.data.keyed import split_by_key
from tests.support import assert_params_close, draw_mixture_rows, to_spark

MODEL = em.GaussianMixture(2, ["x", "y"])
SEEDS = {("north", 1): 0, ("north", 2): 1, ("é.`s`", 1): 2, (None, 1): 3}
ROWS = {key: draw_mixture_rows(150, d=2, k=2, seed=seed)[0] for key, seed in SEEDS.items()}
INVALID_ROWS = {
    ("single row", 1): np.ones((1, 2)),
    ("infinite", 1): np.array([[1, 2], [3, 5], [np.inf, 0]]),
}
TABLE = (
    pd.concat(
        pd.DataFrame(rows, columns=["x", "y"]).assign(store=store, **{"till.no": till})
        for (store, till), rows in (ROWS | INVALID_ROWS).items()
    )
    .astype({"store": "string"})
    .sample(frac=1, random_state=0)
    .assign(id=lambda table: range(len(table)))
)
KEYS = ["store", "till.no"]


def check_models(records):
    models = {(row["store"], row["till.no"]): row for row in records}
    assert (len(records), models.keys()) == (6, (ROWS | INVALID_ROWS).keys())
    for key, rows in ROWS.items():
        row = models[key]
        expected = em.fit(MODEL, rows)
        assert (row["error"], row["rows"], row["converged"]) == (None, 150, True)
        assert row["bic"] == pytest.approx(expected.bic)
        assert_params_close(row, expected.params, 1e-12)
        assert_params_close(em.Fit.from_json(row["model"]).params, expected.params, 1e-12)
    assert "k=2 is more than the data's 1 distinct row" in models["single row", 1]["error"]
    assert 'column "x" holds inf in 1 row' in models["infinite", 1]["error"]
    assert models["infinite", 1]["model"] is None


def check_scores(records):
    assert sorted(row["id"] for row in records) == list(range(len(TABLE)))
    fits = {key: em.fit(MODEL, rows) for key, rows in ROWS.items()}
    for row in records:
        fit = fits.get((row["store"], row["till.no"]))
        expected = fit and pytest.approx(fit.log_density([[row["x"], row["y"]]])[0])
        assert row["log_density"] == expected


@pytest.mark.parametrize("table_type", ["arrow", "pandas", "categories"])
def test_each_key_has_a_fit_or_an_error_in_memory(table_type):
    table = TABLE.astype({"store": "category"}) if table_type == "categories" else TABLE
    data = pa.Table.from_pandas(table, preserve_index=False) if table_type == "arrow" else table
    models = em.fit(MODEL, data, by=KEYS)
    scored = em.transform_by(models, data, KEYS)
    assert type(models) is type(scored) is type(data)
    check_models(pa.table(models).to_pylist())
    check_scores(pa.table(scored).to_pylist())
    assert list(pa.table(scored)["id"].to_numpy()) == list(TABLE.id)


def test_saved_keyed_models_score_on_spark(spark, tmp_path):
    limit = "spark.sql.execution.arrow.maxRecordsPerBatch"
    spark.conf.set(limit, 64)  # Keys then span several batches.
    frame = to_spark(spark, TABLE.reset_index(drop=True), 3)
    em.fit(MODEL, frame, by=KEYS).write.parquet(str(tmp_path / "models"))
    models = spark.read.parquet(str(tmp_path / "models"))
    check_models([row.asDict() for row in models.collect()])
    check_scores([row.asDict() for row in em.transform_by(models, frame, KEYS).collect()])
    with pytest.raises(Exception, match="more than one model for"):
        em.transform_by(models.union(models), frame, KEYS).collect()
    spark.conf.unset(limit)


def test_vector_columns_are_fitted_and_preserved_on_spark(spark):
    frame = to_spark(spark, TABLE[TABLE.store == "north"].reset_index(drop=True))
    frame = frame.toDF("x", "y", "store", "till", "id")
    frame = (
        VectorAssembler(inputCols=["x", "y"], outputCol="v").transform(frame).select("till", "v")
    )
    models = em.fit(em.GaussianMixture(2), frame, by="till")
    scored = em.transform_by(models, frame, "till", outputs="log_density").collect()
    assert sorted(tuple(row.v) for row in scored) == sorted(tuple(row.v) for row in frame.collect())
    total = sum(em.fit(MODEL, ROWS["north", till]).log_likelihood for till in (1, 2))
    assert sum(row.log_density for row in scored) == pytest.approx(total)


def test_oversized_key_reports_an_error(monkeypatch):
    monkeypatch.setattr(keyed_fitting, "MAX_KEY_VALUES", 500)
    models = em.fit(MODEL, TABLE, by="store").set_index("store")
    assert models.loc["north", ["error", "rows"]].tolist() == [
        "a key is limited to 250 rows; fit this one separately",
        300,
    ]


def test_errors_common_to_all_keys_are_raised_immediately():
    with pytest.raises(em.DataError, match='no column "shop"'):
        em.fit(MODEL, TABLE, by="shop")
    with pytest.raises(em.DataError, match='its own column "model"'):
        em.fit(MODEL, TABLE.assign(model=1), by="model")
    with pytest.raises(em.DataError, match="no key has a model; the first failed with: k=2"):
        em.transform_by(em.fit(MODEL, TABLE[:3], by="id"), TABLE, "id")


@given(st.lists(st.sampled_from([None, -0.0, 0.0, 1.0, np.nan]), max_size=30), st.integers(1, 7))
def test_key_indices_are_independent_of_batch_boundaries(keys, batch_size):
    table = pa.table({"key": pa.array(keys, pa.float64())})
    names = [str(key if key is None else key + 0.0) for key in keys]
    expected = np.cumsum([a != b for a, b in zip(names[:1] + names, names, strict=False)])
    slices = split_by_key(table.to_batches(batch_size), ["key"])
    assert [key_index for key_index, part in slices for _ in range(len(part))] == list(expected)
