"""A fit describes one evaluation of a DataFrame, even a nondeterministic one."""

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions

import spark_em as em
from spark_em import ml
from spark_em.data.spark import levels
from spark_em.data.spark.source import SparkSource
from spark_em.execution.spark.session import configure_python_workers, is_classic, override_setting
from tests.support import assert_params_close

ROW_COUNT = 600
TIME_ZONE_KEY = "spark.sql.session.timeZone"
MIXED_MODEL = em.MixedModel("y ~ (1 | g)")
CATEGORICAL_MODEL = em.Mixture(em.Categorical("g"), 1)


@pytest.fixture(autouse=True)
def assert_no_view_or_cache_remains(spark):
    yield
    assert not spark.sql("SHOW VIEWS LIKE 'spark_em*'").collect()
    assert not (is_classic(spark) and spark.sparkContext._jsc.getPersistentRDDs())


def create_changing_frame(spark, log_directory):
    """Return a DataFrame whose ids change with each evaluation, which it logs as a Parquet file."""

    def draw_rows(batches):
        list(batches)
        evaluation_index = len(list(log_directory.iterdir()))
        rng = np.random.default_rng(evaluation_index)
        groups = rng.integers(40, size=ROW_COUNT)
        y = 5 * rng.normal(size=40)[groups] + rng.normal(size=ROW_COUNT)
        rows = pd.DataFrame(
            {
                "g": groups + 100 * evaluation_index,
                "t": np.arange(ROW_COUNT),
                "label": np.where(y > 0, f"high{evaluation_index}", f"low{evaluation_index}"),
                "y": y,
            }
        )
        rows.to_parquet(log_directory / f"{evaluation_index}.parquet")
        yield rows

    with configure_python_workers(spark):
        schema = "g long, t long, label string, y double"
        return spark.range(0, 1, 1, 1).mapInPandas(draw_rows, schema)


FITS = {
    "groups": lambda rows: em.fit(MIXED_MODEL, rows),
    "labels": lambda rows: em.fit(em.GaussianMixture(2, "y"), rows, labels="label"),
    "sequences": lambda rows: em.fit(
        em.HiddenMarkov(em.Gaussian("y"), 1, sequence="g", order="t"), rows
    ),
    "select": lambda rows: em.select([CATEGORICAL_MODEL], rows).best,
}


@pytest.mark.parametrize("fit_rows", FITS.values(), ids=FITS)
def test_fit_evaluates_frame_once(spark, tmp_path, fit_rows):
    fit = fit_rows(create_changing_frame(spark, tmp_path))
    [path] = tmp_path.iterdir()
    expected = fit_rows(pd.read_parquet(path))
    assert fit.levels == expected.levels
    assert_params_close(fit.params, expected.params, 1e-5)


def test_estimator_evaluates_frame_once_for_all_param_maps(spark, tmp_path):
    estimator = ml.MixedModel(formula="y ~ (1 | g)")
    param_maps = [{}, {estimator.formula: "y ~ t + (1 | g)"}]
    models = estimator.fit(create_changing_frame(spark, tmp_path), param_maps)
    [path] = tmp_path.iterdir()
    assert_params_close(
        models[0].emFit.params, em.fit(MIXED_MODEL, pd.read_parquet(path)).params, 1e-5
    )


@pytest.mark.parametrize("family", [em.Gaussian("x"), [em.Gaussian("x"), em.Categorical("c")]])
def test_unseeded_random_columns_are_fitted(spark, family):
    frame = spark.range(0, 2000, 1, 2).selectExpr("randn() AS x", "floor(3 * rand()) AS c")
    fit = em.fit(em.Mixture(family, 1), frame, distributed=True)
    assert fit.n_observations == 2000


def test_fit_fails_if_rows_change_after_levels_are_read(spark, tmp_path, monkeypatch):
    read_levels = SparkSource.read_levels

    def read_levels_and_clear_cache(*arguments):
        result = read_levels(*arguments)
        spark.catalog.clearCache()
        return result

    monkeypatch.setattr(SparkSource, "read_levels", read_levels_and_clear_cache)
    with pytest.raises(em.DataError, match="the rows changed during the fit"):
        em.fit(MIXED_MODEL, create_changing_frame(spark, tmp_path))


def test_cache_of_caller_is_kept(spark):
    frame = spark.range(30).selectExpr("id % 3 AS g").cache()
    em.fit(CATEGORICAL_MODEL, frame)
    assert frame.storageLevel.useMemory
    frame.unpersist(blocking=True)


def test_levels_of_all_partitions_reach_root_of_tree(spark, monkeypatch):
    monkeypatch.setattr(levels, "_LOCAL_MERGE_TASK_COUNTS", (3, 1))
    frame = spark.range(0, 14, 1, 7).selectExpr("id AS g")
    fit = em.fit(CATEGORICAL_MODEL, frame, distributed=True, max_passes=2)
    assert fit.levels["g"] == tuple(map(str, range(14)))


def test_collated_strings_are_grouped_as_in_group_by(spark):
    rng = np.random.default_rng(0)
    groups = rng.integers(12, size=ROW_COUNT)
    y = 5 * rng.normal(size=12)[groups] + rng.normal(size=ROW_COUNT)
    rows = pd.DataFrame({"g": [f"ID{group}" for group in groups], "y": y, "t": range(ROW_COUNT)})
    spelled_rows = rows.assign(g=rows.g.where(rng.random(ROW_COUNT) < 0.5, rows.g.str.lower()))
    frame = spark.createDataFrame(spelled_rows)
    frame = frame.withColumn("g", functions.collate("g", "UTF8_LCASE"))

    fit = em.fit(MIXED_MODEL, frame)
    expected = em.fit(MIXED_MODEL, rows)
    assert len(fit.levels["g"]) == frame.groupBy("g").count().count()
    assert_params_close(fit.params, expected.params, 1e-6)
    scored = fit.transform(frame).orderBy(frame.t).toPandas()
    assert list(scored.g) == list(spelled_rows.g)
    np.testing.assert_allclose(scored.prediction, expected.predict(rows), atol=1e-5)

    # Levels that the collation cannot distinguish are matched exactly, and duplicate no rows.
    binary_fit = em.fit(MIXED_MODEL, spelled_rows)
    scored = binary_fit.transform(frame).orderBy("t").toPandas()
    np.testing.assert_allclose(scored.prediction, binary_fit.predict(spelled_rows))


def test_timestamps_are_the_same_levels_in_any_session_zone(spark):
    frame = spark.range(0, 60, 1, 2).selectExpr(
        "timestamp_seconds(1700000000 + 86400 * (id % 2)) AS g", "10 * (id % 2) + sin(id) AS y"
    )
    with override_setting(spark, TIME_ZONE_KEY, "America/New_York"):
        mixed_fit = em.fit(MIXED_MODEL, frame)
        labelled_fit = em.fit(em.GaussianMixture(2, "y"), frame, labels="g")
    np.testing.assert_allclose(labelled_fit.params.means[:, 0], [0, 10], atol=0.1)
    with override_setting(spark, TIME_ZONE_KEY, "Asia/Tokyo"):
        rows = mixed_fit.transform(frame).select("y", "prediction").collect()
    assert max(abs(row.y - row.prediction) for row in rows) < 1.2


def test_collated_labels_name_one_component_each(spark):
    rows = [(float(index % 2 * 10 + index % 5), "aBAb"[index % 4]) for index in range(40)]
    frame = spark.createDataFrame(rows, "y double, label string collate UNICODE_CI")
    fit = em.fit(em.GaussianMixture(2, "y"), frame, labels="label")
    assert fit.labels == ("A", "B")
    np.testing.assert_allclose(fit.params.means[:, 0], [2, 12])
