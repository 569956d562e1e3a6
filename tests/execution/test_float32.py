"""float32 columns are stored as float32, and give the bits of the same values as float64."""

import itertools
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pyspark.sql import functions

import spark_em as em
from spark_em.core.blocks import Block
from spark_em.execution.packed_blocks import pack_block, unpack_block
from spark_em.execution.spark.backend import SparkBackend
from tests.models.cases import CUSTOMERS, FAMILIES, LIFETIMES, SEQUENCE_CASES, SPECIAL_CASES
from tests.support import draw_mixture_rows, load_faithful, run_plain_em, to_spark

#: Enough rows for two blocks of several tiles, and for an incomplete sample.
ROWS, _, START = draw_mixture_rows(70_000, d=8)
ROWS = ROWS.astype(np.float32)
INCOMPLETE_ROWS = np.where(np.random.default_rng(0).random(ROWS.shape) < 0.02, np.nan, ROWS)
NAMES = list("abcdefgh")
MODEL = em.GaussianMixture(3)


def convert_floats(frame, dtype):
    return frame.astype(dict.fromkeys(frame.select_dtypes("floating"), dtype))


def assert_fits_identical(actual, expected):
    assert actual.log_likelihood == expected.log_likelihood
    for name, values in expected.params.items():
        assert np.asarray(actual.params[name]).dtype == np.asarray(values).dtype
        np.testing.assert_array_equal(actual.params[name], values, err_msg=name)


def build_arrow_table(rows):
    """Return columns with null for NaN."""
    return pa.table([pa.array(column, from_pandas=True) for column in rows.T], NAMES)


TABLE_FORMS = {
    "array": lambda rows: rows,
    "masked array": np.ma.masked_invalid,
    "pandas": lambda rows: pd.DataFrame(rows, columns=NAMES),
    "Arrow": build_arrow_table,
    "Polars": lambda rows: pl.from_arrow(build_arrow_table(rows)),
    "lists": lambda rows: pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), 8)}),
}


@given(st.data(), arrays(np.float32, st.tuples(st.integers(1, 5), st.integers(1, 40))))
def test_packed_block_has_the_same_values_and_tiles(data, values):
    is_float32 = data.draw(arrays(bool, len(values)))
    with np.errstate(invalid="ignore"):  # Widening a signaling NaN raises this flag.
        values = values.astype(float)
    values[~is_float32] += 0.1
    counts = np.arange(float(values.shape[1]))
    block = Block(values, counts, labels=-counts, has_missing=True, position=(3,))
    stored = pack_block(block, np.flatnonzero(is_float32))
    tile_size = data.draw(st.integers(1, 50))

    actual_parts = itertools.chain(
        [unpack_block(stored)], unpack_block(stored).iterate_tiles(tile_size)
    )
    for actual, expected in zip(actual_parts, [block, *block.split_rows(tile_size)], strict=True):
        assert (len(actual), actual.width) == (len(expected), len(values))
        assert (actual.position, actual.has_missing) == (expected.position, True)
        assert actual.values.flags.c_contiguous == expected.values.flags.c_contiguous
        for name in ("values", "weights", "labels"):
            np.testing.assert_array_equal(
                getattr(actual, name), getattr(expected, name), strict=True
            )


@pytest.mark.parametrize("build_table", TABLE_FORMS.values(), ids=TABLE_FORMS)
def test_incomplete_table_gives_the_float64_fit_and_scores(build_table):
    table = build_table(INCOMPLETE_ROWS)
    expected_table = build_table(INCOMPLETE_ROWS.astype(float))
    fit = run_plain_em(MODEL, table, 2, start=START)
    assert_fits_identical(fit, run_plain_em(MODEL, expected_table, 2, start=START))
    expected = fit.predict_proba(expected_table)
    np.testing.assert_array_equal(fit.predict_proba(table), expected, strict=True)


def test_default_fit_of_real_data_is_identical():
    table = convert_floats(load_faithful(), np.float32)
    expected = em.fit(em.GaussianMixture(2), convert_floats(table, float), distributed=True)
    assert_fits_identical(em.fit(em.GaussianMixture(2), table, distributed=True), expected)


@pytest.mark.parametrize("float64_names", ["a", "bdfh", "abcdefg"])
def test_float64_columns_and_weights_keep_their_precision(float64_names):
    rng = np.random.default_rng(1)
    table = pd.DataFrame(ROWS, columns=NAMES)
    for name in float64_names:
        table[name] = table[name].astype(float) + 1e-9 * rng.random(len(table))
    options = {"start": START, "weights": rng.random(len(table)) * rng.integers(0, 2, len(table))}
    expected = run_plain_em(MODEL, table.astype(float), 2, **options)
    assert_fits_identical(run_plain_em(MODEL, table, 2, **options), expected)


OTHER_CASES = {
    **{
        name: (em.Mixture(FAMILIES[name], 2), pd.concat([CUSTOMERS] * (40_000 // len(CUSTOMERS))))
        for name in ("gamma", "student", "regression")
    },
    **{name: SEQUENCE_CASES[name] for name in ("markov with a prior", "two sensors")},
    "censored": (em.CensoredRegression("~ x", "lo", "hi"), LIFETIMES),
    "mixed": SPECIAL_CASES["mixed"],
}


@pytest.mark.parametrize(("model", "table"), OTHER_CASES.values(), ids=OTHER_CASES)
def test_other_models_give_the_float64_fit_and_scores(model, table):
    table = convert_floats(table, np.float32)
    expected_table = convert_floats(table, float)
    fit = run_plain_em(model, table, 2, distributed=True)
    assert_fits_identical(fit, run_plain_em(model, expected_table, 2, distributed=True))
    np.testing.assert_array_equal(
        fit.transform(table, outputs="log_density").log_density,
        fit.transform(expected_table, outputs="log_density").log_density,
    )


def test_checkpoint_of_float64_rows_resumes_on_float32_rows(tmp_path, caplog):
    expected = run_plain_em(MODEL, ROWS.astype(float), 4, start=START)
    run_plain_em(MODEL, ROWS.astype(float), 2, start=START, checkpoint=tmp_path)
    with caplog.at_level("INFO", "spark_em"):
        resumed = run_plain_em(MODEL, ROWS, 4, start=START, checkpoint=tmp_path)
    assert "resum" in caplog.text
    assert_fits_identical(resumed, expected)


@dataclass(frozen=True)
class UnitVarianceNormal(em.Model):
    def constraints(self, width):
        return {"mean": em.Real((width,))}

    def starts(self, sample, rng, initial_params):
        yield em.Params(mean=sample.rows.values[:, 0])

    def e_step(self, params, block):
        assert block.values.dtype == replace(block, labels=None).values.dtype == np.float64
        log_likelihood = block.weights @ self.score(params, block, [])["log_density"]
        sums = block.values @ block.weights
        return em.Statistics(log_likelihood=log_likelihood, sums=sums, count=block.weights.sum())

    def m_step(self, stats, params):
        return em.Params(mean=stats.sums / stats.count)

    def score(self, params, block, outputs):
        return {"log_density": -0.5 * ((block.values.T - params.mean) ** 2).sum(axis=1)}


def test_custom_model_reads_float64_values():
    fit = em.fit(UnitVarianceNormal(), ROWS)
    np.testing.assert_allclose(fit.params.mean, ROWS.mean(axis=0, dtype=float), rtol=1e-12)


@pytest.mark.parametrize("build_table", [np.asarray, pd.DataFrame], ids=["array", "pandas"])
def test_float32_input_needs_less_memory_than_a_float64_copy(build_table, monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 1)  # Each thread holds a widened block.
    rows = np.random.default_rng(0).standard_normal((2_000_000, 8), np.float32)
    table = build_table(rows)
    run_plain_em(MODEL, ROWS, 1, start=START)  # Loads the kernels.
    tracemalloc.start()
    try:
        run_plain_em(MODEL, table, 1, start=START)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * rows.nbytes


@pytest.mark.parametrize("is_array", [False, True], ids=["columns", "array"])
def test_spark_stores_float32_and_gives_the_float64_fit(
    spark, scratch_directory, monkeypatch, is_array
):
    weights = np.random.default_rng(2).random(len(ROWS))
    frame = to_spark(spark, pd.DataFrame(INCOMPLETE_ROWS, columns=NAMES).assign(w=weights))
    fits = []
    file_sizes = []
    close_backend = SparkBackend.close

    def measure_files_and_close(backend):
        paths = scratch_directory.rglob("spark-em-*/*")
        file_sizes.append(sum(path.stat().st_size for path in paths))
        close_backend(backend)

    monkeypatch.setattr(SparkBackend, "close", measure_files_and_close)
    for type_name in ("float", "double"):
        columns = [functions.col(name).cast(type_name).alias(name) for name in NAMES]
        table = frame.select("w", *([functions.array(columns).alias("x")] if is_array else columns))
        fits.append(run_plain_em(MODEL, table, 1, start=START, weights="w", distributed=True))
    assert_fits_identical(*fits)
    assert file_sizes[0] / file_sizes[1] == pytest.approx((8 * 4 + 8) / (8 * 8 + 8), rel=0.02)


def test_spark_sequences_give_the_float64_fit(spark):
    model, table = SEQUENCE_CASES["two sensors"]
    table = convert_floats(table, np.float32)
    fits = [
        run_plain_em(model, to_spark(spark, rows), 1, distributed=True)
        for rows in (table, convert_floats(table, float))
    ]
    assert_fits_identical(*fits)
