"""Gaussian mixtures with missing values: estimation, scoring and imputation."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
lazy from pyspark.ml.feature import VectorAssembler

import spark_em as em
from tests.support import (
    assert_params_close,
    compute_log_joint,
    compute_log_likelihood,
    draw_mixture_rows,
    load_reference,
    run_plain_em,
    to_spark,
)


def condition_on_row(mean, covariance, row):
    """Return the row completed with its conditional mean, and the conditional covariance."""
    missing = np.isnan(row)
    observed = ~missing
    cross_covariance = covariance[np.ix_(observed, missing)]
    slopes = np.linalg.solve(covariance[np.ix_(observed, observed)], cross_covariance).T
    completed = row.copy()
    completed[missing] = mean[missing] + slopes @ (row[observed] - mean[observed])
    conditional = np.zeros_like(covariance)
    missing_block = np.ix_(missing, missing)
    conditional[missing_block] = covariance[missing_block] - slopes @ cross_covariance
    return completed, conditional


def condition_components(params, row):
    """Return `condition_on_row` for each component, as arrays (k, d) and (k, d, d)."""
    results = [
        condition_on_row(mean, covariance, row)
        for mean, covariance in zip(params["means"], params["covariances"], strict=True)
    ]
    completed, conditionals = zip(*results, strict=True)
    return np.array(completed), np.array(conditionals)


def compute_mixture_moments(means, covariances, weights):
    between = np.cov(means.T, aweights=weights, bias=True)
    return np.average(means, 0, weights), between + np.average(covariances, 0, weights)


@pytest.fixture(scope="module")
def rows():
    return draw_mixture_rows(missing=0.25)[0]


@pytest.fixture(scope="module")
def fit(rows):
    return em.fit(em.GaussianMixture(3), rows)


@given(st.integers(2, 9), st.integers(1, 11), st.sampled_from([0.05, 0.4]), st.booleans())
def test_one_iteration_matches_row_by_row_computation(d, k, missing, is_diagonal):
    rows, _, start = draw_mixture_rows(120, d, k, distance=0.5, seed=d * k, missing=missing)
    pattern = np.eye(d) if is_diagonal else np.ones((d, d))
    start["covariances"] *= pattern
    posterior = softmax(compute_log_joint(start, rows), axis=1)
    results = [condition_components(start, row) for row in rows]
    completed, conditionals = map(np.array, zip(*results, strict=True))
    moments = [
        compute_mixture_moments(completed[:, j], conditionals[:, j], posterior[:, j])
        for j in range(k)
    ]
    means, covariances = map(np.array, zip(*moments, strict=True))
    expected = {
        "weights": posterior.mean(axis=0),
        "means": means,
        "covariances": covariances * pattern,
    }
    model = em.GaussianMixture(k, covariance="diag" if is_diagonal else "full")
    fit = run_plain_em(model, rows, 1, start=start)
    assert_params_close(fit.params, expected, 1e-10)
    assert fit.history[0] == pytest.approx(compute_log_likelihood(start, rows), rel=1e-11)


def test_airquality_estimates_and_standard_errors_match_the_reference():
    table, reference = load_reference("airquality")
    fit = em.fit(em.GaussianMixture(1), table)
    assert fit.log_likelihood == pytest.approx(reference["loglik"], abs=1e-6)
    for actual, expected in [
        (fit.params, reference["estimates"]),
        (fit.standard_errors(), reference["standard_errors"]),
    ]:
        np.testing.assert_allclose(actual.means[0], expected["mean"], rtol=1e-4)
        np.testing.assert_allclose(actual.covariances[0], expected["covariance"], rtol=1e-4)
    assert "missing cells: Ozone 37, Solar.R 7" in fit.summary()


def test_incomplete_rows_are_scored_by_their_marginals_in_order(rows, fit):
    expected = softmax(compute_log_joint(fit.params, rows), axis=1)
    np.testing.assert_allclose(fit.predict_proba(rows), expected, atol=1e-11)
    empty_row = np.full((1, 3), np.nan)
    np.testing.assert_allclose(fit.predict_proba(empty_row)[0], fit.params.weights)
    assert fit.log_density(empty_row)[0] == pytest.approx(0, abs=1e-12)


def test_impute_returns_conditional_means_and_preserves_observed_values(rows, fit):
    completed = [condition_components(fit.params, row)[0] for row in rows]
    expected = np.einsum("nk,nkd->nd", fit.predict_proba(rows), completed)
    imputed = fit.impute(rows)
    np.testing.assert_allclose(imputed, expected, atol=1e-10)
    np.testing.assert_array_equal(imputed[~np.isnan(rows)], rows[~np.isnan(rows)])


def test_imputed_draws_have_the_conditional_moments():
    fit = em.fit(em.GaussianMixture(2), draw_mixture_rows(k=2, distance=1.0)[0])
    row = np.array([fit.params.means[:, 0].mean(), np.nan, np.nan])
    draws = fit.impute(np.tile(row, (200_000, 1)), draw=True)
    means, covariances = condition_components(fit.params, row)
    mean, covariance = compute_mixture_moments(means, covariances, fit.predict_proba([row])[0])
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.02)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.04)


def test_impute_preserves_the_table_type_and_the_other_columns():
    table, _ = load_reference("airquality")
    table = table.assign(day=table.index.astype(str)).set_axis(range(500, 653))
    fit = em.fit(em.GaussianMixture(1, ["Temp", "Ozone"]), table)
    imputed = fit.impute(table)
    assert imputed.Ozone.isna().sum() == 0
    assert imputed["Solar.R"].isna().sum() == 7
    assert table.Ozone.isna().sum() == 37
    pd.testing.assert_series_equal(imputed.day, table.day)
    assert fit.impute(pa.table(table))["Ozone"].to_pylist() == imputed.Ozone.tolist()


def test_nulls_on_spark_are_fitted_and_imputed_as_in_memory(spark, rows, fit):
    frame = to_spark(spark, pd.DataFrame(rows).assign(id=range(len(rows))), 3)
    columns = ["x0", "x1", "x2"]
    expected = fit.impute(rows)
    spark_fit = em.fit(em.GaussianMixture(3, columns), frame, distributed=True)
    assert_params_close(spark_fit.params, fit.params, 1e-8)
    imputed = sorted(spark_fit.impute(frame).collect(), key=lambda row: row.id)
    np.testing.assert_allclose([row[:3] for row in imputed], expected, atol=1e-6)

    assembler = VectorAssembler(inputCols=columns, outputCol="v", handleInvalid="keep")
    vectors = assembler.transform(frame)
    imputed = sorted(fit.impute(vectors, columns="v").collect(), key=lambda row: row.id)
    np.testing.assert_allclose([row.v.toArray() for row in imputed], expected, atol=1e-12)
