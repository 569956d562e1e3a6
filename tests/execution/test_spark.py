"""Fitting and scoring on Spark: results, invalid input, recovery and cleanup."""

import datetime
import decimal
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions, types
from pyspark_test import assert_pyspark_df_equal

import spark_em as em
from spark_em.execution.spark import backend
from spark_em.execution.spark.backend import SparkBackend
from spark_em.execution.spark.session import is_classic
from spark_em.fitting.model_fit import ModelFit
from tests.support import (
    assert_params_close,
    draw_mixture_rows,
    is_nondecreasing,
    load_faithful,
    run_plain_em,
    to_spark,
)

ROWS, _, TRUE_PARAMS = draw_mixture_rows(500, distance=1.0)
MODEL = em.GaussianMixture(3)


def list_broadcast_files(spark):
    return set(Path(spark.sparkContext._temp_dir).iterdir()) if is_classic(spark) else set()


@pytest.fixture(autouse=True)
def assert_resources_released(spark, scratch_directory):
    """Check after each test that nothing is cached, broadcast, on disk or reconfigured."""
    initial_broadcast_files = list_broadcast_files(spark)
    initial_configuration = spark.sql("set").collect()
    yield
    assert not list(scratch_directory.rglob("spark-em-*"))
    assert not (is_classic(spark) and spark.sparkContext._jsc.getPersistentRDDs())
    assert spark.sql("set").collect() == initial_configuration
    assert list_broadcast_files(spark) <= initial_broadcast_files


def call_after_each_pass(monkeypatch, callback):
    """Call `callback(model_fit)` after each pass of any fit."""
    finish_pass = ModelFit.finish_pass

    def finish_pass_and_call(model_fit):
        finish_pass(model_fit)
        callback(model_fit)

    monkeypatch.setattr(ModelFit, "finish_pass", finish_pass_and_call)


def find_block_directory(scratch_directory):
    [directory] = scratch_directory.rglob("spark-em-*")
    return directory


def delete_block_files(scratch_directory):
    shutil.rmtree(find_block_directory(scratch_directory))


@pytest.mark.parametrize("partition_count", [1, 2, 7, 64])
def test_each_plain_iteration_equals_iteration_in_memory(spark, partition_count, monkeypatch):
    # Forty keys leave some of the 64 partitions empty, and the others uneven.
    keys = functions.floor(functions.col("x0") * 1000) % 40
    frame = to_spark(spark, ROWS).repartition(partition_count, keys)
    iterates = []
    call_after_each_pass(
        monkeypatch, lambda model_fit: iterates.append(model_fit.group.best_run.state.trial)
    )
    fit = run_plain_em(MODEL, frame, 5, start=TRUE_PARAMS, distributed=True)
    local_fit = run_plain_em(MODEL, ROWS, 5, start=TRUE_PARAMS)
    for actual, expected in zip(iterates[:5], iterates[5:], strict=True):
        assert_params_close(actual, expected, 1e-10)
    np.testing.assert_allclose(
        [*fit.history, fit.log_likelihood],
        [*local_fit.history, local_fit.log_likelihood],
        rtol=1e-10,
    )
    assert is_nondecreasing(fit.history)


@pytest.mark.parametrize("distributed", [False, True])
def test_small_data_is_fitted_on_driver_unless_distributed(spark, distributed, monkeypatch):
    tasks = []
    aggregate = SparkBackend.aggregate

    def record_task(self, task, result_bytes=0):
        tasks.append(task)
        return aggregate(self, task, result_bytes)

    monkeypatch.setattr(SparkBackend, "aggregate", record_task)
    fit = em.fit(em.GaussianMixture(2), to_spark(spark, load_faithful()), distributed=distributed)
    assert round(fit.log_likelihood, 3) == -1130.264
    assert len(tasks) == (2 + fit.passes if distributed else 1)


def test_two_level_sum_equals_sum_in_memory(spark, monkeypatch):
    monkeypatch.setattr(backend, "MAX_DIRECT_BYTES", 1)
    fit = run_plain_em(MODEL, to_spark(spark, ROWS, 9), 2, start=TRUE_PARAMS, distributed=True)
    assert_params_close(fit.params, run_plain_em(MODEL, ROWS, 2, start=TRUE_PARAMS).params, 1e-12)


def test_partition_of_many_blocks_keeps_weights_and_labels(spark):
    rows, labels, _ = draw_mixture_rows(150_000, d=9, missing=0.02)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rows).assign(
        weight=rng.integers(3, size=len(rows)),
        label=np.where(rng.random(len(rows)) < 0.1, labels, np.nan),
    )
    options = {"weights": "weight", "labels": "label"}
    fit = em.fit(MODEL, to_spark(spark, table, 1), distributed=True, **options)
    assert_params_close(fit.params, em.fit(MODEL, table, **options).params, 1e-9)


def test_array_vector_and_mixed_columns_give_equal_fits(spark):
    rows = np.where(np.abs(ROWS) < 0.3, 0, ROWS).round(3)
    expected = run_plain_em(MODEL, rows, 3, start=TRUE_PARAMS)

    def build_vector(row, is_dense):
        if is_dense:
            return Vectors.dense(row)
        return Vectors.sparse(3, {index: value for index, value in enumerate(row) if value})

    records = [
        (row, build_vector(row, is_dense=index % 3 == 0), decimal.Decimal(str(row[0])), row[1:])
        for index, row in enumerate(rows.tolist())
    ]
    schema = (
        types.StructType()
        .add("array", types.ArrayType(types.DoubleType()))
        .add("vector", VectorUDT())
        .add("first", types.DecimalType(9, 3))
        .add("rest", types.ArrayType(types.DoubleType()))
    )
    frame = spark.createDataFrame(records, schema)
    for columns in ("array", "vector", ["first", "rest"]):
        fit = run_plain_em(em.GaussianMixture(3, columns), frame, 3, start=TRUE_PARAMS)
        assert_params_close(fit.params, expected.params, 1e-13)
        predictions = [row.prediction for row in fit.transform(frame).collect()]
        assert predictions == expected.predict(rows).tolist()


def test_transform_is_lazy_and_equals_scoring_in_memory(spark):
    frame = to_spark(spark, pd.DataFrame(ROWS).assign(id=range(500)), 3)
    fit = em.fit(em.GaussianMixture(3, ["x0", "x1", "x2"]), frame)
    failing_frame = frame.withColumn("x0", functions.expr("if(id < 0, x0, raise_error('ran'))"))
    expected_columns = [*frame.columns, "prediction", "probability", "log_density"]
    assert fit.transform(failing_frame).columns == expected_columns

    scored = sorted(fit.transform(frame).collect(), key=lambda row: row.id)
    probabilities = [row.probability for row in scored]
    log_densities = [row.log_density for row in scored]
    np.testing.assert_array_equal([row.prediction for row in scored], fit.predict(ROWS))
    np.testing.assert_allclose(probabilities, fit.predict_proba(ROWS), rtol=1e-13)
    np.testing.assert_allclose(log_densities, fit.log_density(ROWS), rtol=1e-13)

    empty = fit.transform(frame.limit(0), outputs="prediction", prefix="g_")
    assert empty.select("g_prediction").count() == 0


def test_transform_preserves_other_columns(spark):
    timestamp = datetime.datetime(2020, 3, 29, 2, 30, 0, 7)
    rows = [
        (1, 2.0, 55.0, "é\n", timestamp, {"a": [1]}, Vectors.dense([1, 2]), 2**62 + 1),
        (2, 4.0, None, None, None, None, None, None),
        (3, 4.5, 80.0, "", timestamp, {}, Vectors.sparse(9, {4: 1.5}), -1),
        (4, 1.5, 50.0, "x", timestamp, {}, Vectors.sparse(2, {}), 0),
    ]
    names = ["id", "a.b", "c `d`", "text", "when", "map", "vector", "ID"]
    frame = spark.createDataFrame(rows).toDF(*names)
    fit = em.fit(em.GaussianMixture(2), load_faithful().set_axis(names[1:3], axis=1))
    scored = fit.transform(frame)
    assert scored.schema[: len(names)] == frame.schema

    pairs = zip(frame.collect(), [0, 1, 1, 0], strict=True)
    expected_rows = [(*row, prediction) for row, prediction in pairs]
    assert [row[:-2] for row in scored.collect()] == expected_rows

    aliases = [f"c{index}" for index in range(len(scored.columns))]
    expected = spark.createDataFrame([(1, 0), (2, 1), (3, 1), (4, 0)], "c0 long, c8 int")
    assert_pyspark_df_equal(scored.toDF(*aliases).select("c0", "c8"), expected)


INVALID_INPUTS = {
    "empty": ([], "x double", {}, "the data has no rows"),
    "empty arrays": ([], "x array<double>", {}, "the data has no rows"),
    "text": ([("a",)], "x string", {}, "column \"x\" holds string, such as 'a', not numbers"),
    "unknown column": ([(1.0,)], "x double", {"weights": "w"}, 'no column "w"; it has "x"'),
    "infinite": ([(1.0,), (np.inf,), (2.0,), (np.inf,)], "x double", {}, '"x" holds inf in 2 rows'),
    "ragged": (
        [([1.0, 2.0],), ([1.0],), ([1.0, 2.0, 3.0],)],
        "x array<double>",
        {},
        "length 1 in 2 rows",
    ),
    "negative weight": ([(1.0, -2)], "x double, w int", {"weights": "w"}, '"w" holds -2 in 1 row'),
    "null weight": ([(1.0, None)], "x double, w int", {"weights": "w"}, '"w" holds null'),
    "zero weight": ([(1.0, 0)], "x double, w int", {"weights": "w"}, "no rows of positive weight"),
    "all null": ([(1.0, None), (2.0, None)], "x double, y double", {}, '"y" has no values'),
    "too few rows": (
        [(1.0,), (1.0,)],
        "x double",
        {},
        "k=2 is more than the data's 1 distinct row",
    ),
}


@pytest.mark.parametrize(
    ("rows", "schema", "options", "message"), INVALID_INPUTS.values(), ids=INVALID_INPUTS
)
def test_invalid_input_is_rejected_before_first_iteration(
    spark, rows, schema, options, message, monkeypatch
):
    call_after_each_pass(monkeypatch, lambda _: pytest.fail("an iteration ran"))
    frame = spark.createDataFrame(rows, schema)
    with pytest.raises(em.DataError, match=message):
        em.fit(em.GaussianMixture(2), frame, distributed=True, **options)


def test_vectors_of_different_sizes_are_rejected(spark):
    frame = spark.createDataFrame([(Vectors.dense([1, 2]),), (Vectors.sparse(5, {4: 1}),)], ["v"])
    message = '"v" holds a vector of length 5 in 1 row; every row needs 2'
    with pytest.raises(em.DataError, match=message):
        em.fit(em.GaussianMixture(1), frame)


def test_failed_load_releases_resources(spark):
    expression = "if(id < 900000, id, raise_error('the source failed')) AS x"
    frame = spark.range(0, 1_000_000, 1, 4).selectExpr(expression)
    with pytest.raises(Exception, match="the source failed"):
        em.fit(em.GaussianMixture(1), frame)


def test_interrupted_fit_releases_resources(spark, scratch_directory, monkeypatch):
    def raise_interrupt(_):
        assert find_block_directory(scratch_directory).stat().st_mode & 0o077 == 0
        raise KeyboardInterrupt

    call_after_each_pass(monkeypatch, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        em.fit(MODEL, to_spark(spark, ROWS), distributed=True)


def test_lost_block_files_are_rebuilt(spark, scratch_directory, monkeypatch):
    expected = run_plain_em(MODEL, ROWS, 3, start=TRUE_PARAMS)
    call_after_each_pass(monkeypatch, lambda _: delete_block_files(scratch_directory))
    frame = to_spark(spark, ROWS, 3).distinct()
    fit = run_plain_em(MODEL, frame, 3, start=TRUE_PARAMS, distributed=True)
    assert_params_close(fit.params, expected.params, 1e-12)


@pytest.mark.parametrize("max_direct_bytes", [1 << 26, 0])
def test_fit_is_bit_identical_after_losing_some_block_files(
    spark, scratch_directory, monkeypatch, max_direct_bytes
):
    deleted_paths = []

    def delete_two_partitions(_):
        for path in list(scratch_directory.glob("**/spark-em-*/[13]-*")):
            path.unlink()
            deleted_paths.append(path)

    monkeypatch.setattr(backend, "MAX_DIRECT_BYTES", max_direct_bytes)
    frame = to_spark(spark, ROWS, 6)
    expected = run_plain_em(MODEL, frame, 3, start=TRUE_PARAMS, distributed=True)
    call_after_each_pass(monkeypatch, delete_two_partitions)
    fit = run_plain_em(MODEL, frame, 3, start=TRUE_PARAMS, distributed=True)
    assert deleted_paths
    assert fit.params == expected.params


def test_fit_fails_if_recomputed_rows_differ(spark, scratch_directory, monkeypatch):
    frame = spark.range(100).selectExpr("double(java_method('java.lang.Math', 'random')) AS x")
    call_after_each_pass(monkeypatch, lambda _: delete_block_files(scratch_directory))
    with pytest.raises(em.DataError, match="the rows changed during the fit"):
        run_plain_em(MODEL, frame, 3, distributed=True)


def define_normal_mean_model():
    """Return a local class, which executors cannot import, like one in a user's script."""

    @dataclass(frozen=True)
    class NormalMean(em.Model):
        def constraints(self, width):
            return {"mean": em.Real()}

        def starts(self, sample, rng, initial_params):
            yield em.Params(mean=0)

        def score(self, params, block, outputs):
            return {"log_density": -0.5 * (block.values[0] - params.mean) ** 2}

        def e_step(self, params, block):
            log_densities = self.score(params, block, ["log_density"])["log_density"]
            return em.Statistics(
                log_likelihood=block.weights @ log_densities,
                weight=block.weights.sum(),
                total=block.weights @ block.values[0],
            )

        def m_step(self, stats, params):
            return em.Params(mean=stats.total / stats.weight)

    return NormalMean


def test_user_defined_model_runs_on_executors(spark):
    model_class = define_normal_mean_model()
    fit = em.fit(model_class(), to_spark(spark, {"x": [1.0, 2.0, 4.0, 5.0]}), distributed=True)
    assert fit.params.mean == pytest.approx(3)
    assert fit.log_likelihood == pytest.approx(-5)


def test_concurrent_fits_share_one_session(spark):
    tables = [draw_mixture_rows(3000, distance=1.0, seed=seed)[0] for seed in (1, 2)]
    frames = [to_spark(spark, rows, 3) for rows in tables]
    with ThreadPoolExecutor(2) as pool:
        fits = list(pool.map(lambda frame: em.fit(MODEL, frame, distributed=True), frames))
    for fit, rows in zip(fits, tables, strict=True):
        assert_params_close(fit.params, em.fit(MODEL, rows).params, 1e-8)


def test_imputation_keeps_vector_type_and_draws_independently(spark):
    fit = em.fit(em.GaussianMixture(2), load_faithful().to_numpy())
    rows = [(index, Vectors.dense([2.0, np.nan])) for index in range(40)]
    frame = spark.createDataFrame(rows, ["index", "vector"])
    first_row = fit.impute(frame, columns="vector").collect()[0]
    assert first_row.vector == Vectors.dense(fit.impute(np.array([[2.0, np.nan]]))[0])
    drawn = fit.impute(frame, columns="vector", draw=True)
    assert len({row.vector[1] for row in drawn.collect()}) == 40


def test_samples_on_spark_equal_samples_in_memory(spark):
    fit = em.fit(em.GaussianMixture(2), load_faithful())
    frame = fit.sample(150_000, seed=2, spark=spark)
    assert frame.columns == ["eruptions", "waiting"]
    np.testing.assert_array_equal(frame.collect(), fit.sample(150_000, seed=2))
    assert fit.sample(0, spark=spark).count() == 0
    for array_fit in em.fit(MODEL, ROWS), em.fit(em.GeneticLinkage(), ["AB", "Ab", "ab"]):
        drawn = [row[0] for row in array_fit.sample(5, spark=spark).collect()]
        assert drawn == array_fit.sample(5).tolist()


@pytest.mark.classic
def test_job_description_is_extended_and_then_restored(spark, monkeypatch):
    context = spark.sparkContext
    descriptions = []
    call_after_each_pass(
        monkeypatch,
        lambda _: descriptions.append(context.getLocalProperty("spark.job.description")),
    )
    context.setJobDescription("nightly")
    run_plain_em(MODEL, to_spark(spark, ROWS), 1, distributed=True)
    assert descriptions == [f"nightly: spark-em fit {MODEL!r}"]
    assert context.getLocalProperty("spark.job.description") == "nightly"
    assert not list(context.getJobTags())
    context.setJobDescription(None)


def test_interrupt_cancels_running_job(spark, tmp_path):
    marker_path = tmp_path / "started"

    class BlockingModel(define_normal_mean_model()):
        def e_step(self, params, block):
            marker_path.touch()
            time.sleep(600)

    def interrupt_when_started():
        while not marker_path.exists():
            time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # As in a shell's background job.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_when_started, daemon=True).start()
    frame = to_spark(spark, {"x": [1.0, 2.0, 4.0, 5.0]})
    with pytest.raises(KeyboardInterrupt):
        em.fit(BlockingModel(), frame, start={"mean": 0.5}, distributed=True)
    assert type(spark).getActiveSession() is not None
    assert frame.count() == 4  # The blocked tasks occupied both cores.


@pytest.mark.parametrize("columns", [["features"], ["a", "b"]])
def test_parquet_table_with_vectors_is_scored_with_filter_pushdown(
    spark, tmp_path, columns, capsys
):
    rows = load_faithful().to_numpy()
    records = [(index, *map(float, row), Vectors.dense(row)) for index, row in enumerate(rows)]
    path = str(tmp_path / "rows")
    spark.createDataFrame(records, ["id", "a", "b", "features"]).write.parquet(path)
    frame = spark.read.parquet(path)
    fit = em.fit(em.GaussianMixture(2, columns), frame)

    scored = fit.transform(frame)
    scored_rows = sorted(scored.collect())
    np.testing.assert_allclose([row.log_density for row in scored_rows], fit.log_density(rows))
    assert [row.features for row in scored_rows] == [record[-1] for record in records]
    scored.where("id > 5").explain("formatted")
    assert "GreaterThan(id,5)" in capsys.readouterr().out


def test_bundled_columns_of_mixed_types_are_scored_as_in_memory(spark):
    sql_types = ["double", "int", "float", "long", "decimal(9, 2)", "tinyint", "double", "boolean"]
    expressions = [
        f"cast(if(rand({index}) < 0.1, null, randn({index}) * 9) AS {sql_type}) AS x{index}"
        for index, sql_type in enumerate(sql_types)
    ]
    frame = spark.range(0, 300, 1, 2).selectExpr(*expressions)
    rows = [[np.nan if value is None else float(value) for value in row] for row in frame.collect()]
    fit = em.fit(em.GaussianMixture(1), frame)
    scores = [row.log_density for row in fit.transform(frame).collect()]
    np.testing.assert_allclose(scores, fit.log_density(np.array(rows)), 1e-12)
