"""A table with column names is read by name or rejected, and never read by position."""

import collections

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyspark.sql import Row

import spark_em as em

Point = collections.namedtuple("Point", ["y", "x"])


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    return pd.DataFrame({"y": 10 + 3 * x + rng.normal(size=60), "g": ["a", "b", None] * 20, "x": x})


@pytest.fixture(scope="module")
def fit(rows):
    return em.fit(em.Mixture([em.Gaussian(["x", "y"]), em.Categorical("g")], 1), rows)


@pytest.mark.parametrize(
    ("convert", "result_type"),
    [
        (pl.from_pandas, pl.DataFrame),
        (lambda rows: pl.from_pandas(rows).cast({"g": pl.Categorical}), pl.DataFrame),
        (lambda rows: pa.table(pl.from_pandas(rows)), pa.Table),
        (lambda rows: pa.table(rows).to_reader(7), pa.Table),
        (duckdb.from_df, pa.Table),
        (lambda rows: rows.to_dict("list"), dict),
        (lambda rows: rows.to_dict("records"), list),
    ],
)
def test_table_is_fitted_and_scored_by_name(rows, fit, convert, result_type):
    refit = em.fit(fit.record.settings, convert(rows))
    assert refit.log_likelihood == pytest.approx(fit.log_likelihood)
    scored = fit.transform(convert(rows), outputs="log_density")
    assert type(scored) is result_type
    columns = pd.DataFrame(scored) if result_type is list else scored
    np.testing.assert_allclose(columns["log_density"], fit.log_density(rows))


def test_dict_of_single_values_is_one_row(rows, fit):
    row = rows.to_dict("records")[1]
    expected = pytest.approx(fit.log_density(rows)[1])
    assert fit.transform(row, outputs="log_density") == {**row, "log_density": expected}


def test_polars_frame_is_imputed_and_fitted_by_key(rows):
    frame = pl.from_pandas(rows.fillna("c"))
    model = em.GaussianMixture(1, columns=["x", "y"])
    incomplete = frame.with_columns(y=None)
    imputed = em.fit(model, frame).impute(incomplete)
    np.testing.assert_allclose(
        imputed["y"], np.polyval(np.polyfit(rows.x, rows.y, 1), rows.x), 1e-4
    )
    models = em.fit(model, frame, by="g")
    assert models["g"].to_list() == ["a", "b", "c"]
    assert isinstance(em.transform_by(models, frame, by="g"), pl.DataFrame)


@pytest.mark.parametrize(
    "ids", [[10**20, 10**20 + 1], [2**60, 2**60 + 1, None], pl.Series([1, 2**100], dtype=pl.Int128)]
)
def test_large_integers_stay_exact(ids):
    fit = em.fit(em.Mixture(em.Categorical("g"), 1), {"g": ids})
    assert list(fit.levels["g"]) == [str(value) for value in ids[:2]]


@pytest.mark.parametrize(
    "table",
    [
        np.zeros(3, [("y", float), ("x", float)]),
        Point(1.0, 2.0),
        [Point(1.0, 2.0)],
        [Row(y=1.0, x=2.0)],
        [pd.Series({"y": 1.0, "x": 2.0})],
        pl.LazyFrame({"y": [1.0], "x": [2.0]}),
    ],
    ids=lambda table: type(table).__name__,
)
def test_other_objects_with_named_columns_are_rejected(rows, table):
    with pytest.raises(em.DataError, match="has named columns"):
        em.fit(em.GaussianMixture(1), rows[["x", "y"]]).predict(table)


def test_object_array_keeps_its_text_codes():
    fit = em.fit(em.Mixture(em.Categorical(), 1), np.array([["007"], ["7"]], object))
    assert list(fit.levels["0"]) == ["007", "7"]


def test_columns_of_different_lengths_are_rejected(fit):
    with pytest.raises(em.DataError, match="same length"):
        fit.predict({"x": [1.0], "y": [1.0, 2.0], "g": ["a"]})
