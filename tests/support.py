"""Test data, assertions, and slow but simple reference computations."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import spark_em as em

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
UV = shutil.which("uv") or ROOT / ".tools" / "bin" / "uv"
_PARQUET_DIRECTORY = tempfile.TemporaryDirectory()


def load_reference(name):
    """Return a data set and its reference results."""
    return pd.read_csv(DATA / f"{name}.csv"), json.loads((DATA / f"{name}.json").read_text())


def load_faithful():
    table, _ = load_reference("faithful")
    return table[["eruptions", "waiting"]]


def draw_mixture_rows(n=600, d=3, k=3, distance=3.0, seed=0, missing=0.0):
    """Return the rows (n, d) of a random Gaussian mixture, their components, and its parameters.

    Each value is NaN with probability `missing`.
    """
    rng = np.random.default_rng(seed)
    roots = np.eye(d) + rng.normal(size=(k, d, d)) * 0.5 / np.sqrt(d)
    params = {
        "weights": rng.dirichlet(np.full(k, 20.0)),
        "means": rng.normal(size=(k, d)) * distance,
        "covariances": roots @ roots.swapaxes(1, 2) + 0.1 * np.eye(d),
    }
    labels = rng.choice(k, n, p=params["weights"])
    factors = np.linalg.cholesky(params["covariances"])[labels]
    rows = params["means"][labels] + np.einsum("nab,nb->na", factors, rng.normal(size=(n, d)))
    rows[rng.random(rows.shape) < missing] = np.nan
    return rows, labels, params


def compute_log_joint(params, rows):
    """Return a Gaussian mixture's log joint densities (n, k) of the observed values, by SciPy."""
    means = np.asarray(params["means"])
    covariances = np.asarray(params["covariances"])
    log_joint = np.tile(np.log(params["weights"]), (len(rows), 1))
    patterns, pattern_indices = np.unique(~np.isnan(rows), axis=0, return_inverse=True)
    for index, is_observed in enumerate(patterns):
        if not is_observed.any():
            continue
        has_pattern = pattern_indices.ravel() == index
        for component, covariance in enumerate(covariances):
            marginal = multivariate_normal(
                means[component, is_observed], covariance[np.ix_(is_observed, is_observed)]
            )
            log_joint[has_pattern, component] += marginal.logpdf(rows[has_pattern][:, is_observed])
    return log_joint


def compute_log_likelihood(params, rows):
    return logsumexp(compute_log_joint(params, rows), axis=1).sum()


def run_plain_em(model, data, steps, **options):
    """Return the fit after `steps` iterations without acceleration."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", em.ConvergenceWarning)
        return em.fit(model, data, algorithm=em.PlainEM(), max_passes=steps, tol=0, **options)


def assert_params_close(actual, expected, tolerance):
    """`tolerance` is relative to each field's largest value, since elements can be near zero."""
    for name, value in expected.items():
        scale = np.nanmax(np.abs(value))
        np.testing.assert_allclose(
            actual[name], value, rtol=0, atol=tolerance * scale, err_msg=name
        )


def is_nondecreasing(history):
    """Return whether the objective decreases by no more than rounding error."""
    return (np.diff(history) >= -1e-12 * np.abs(history[1:])).all()


def to_spark(spark, rows, partitions=2):
    """Convert through Parquet, which does not depend on pyspark's support for pandas."""
    table = pd.DataFrame(rows).rename(
        columns=lambda name: name if isinstance(name, str) else f"x{name}"
    )
    path = Path(tempfile.mkdtemp(dir=_PARQUET_DIRECTORY.name), "rows.parquet")
    table.to_parquet(path)
    return spark.read.parquet(str(path)).repartition(partitions)
