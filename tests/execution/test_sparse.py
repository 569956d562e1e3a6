"""Sparse vectors on Spark."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

import spark_em as em
from spark_em import ml
from tests.models.cases import draw_documents
from tests.support import assert_params_close, run_plain_em

COUNTS = draw_documents()[0]
MODEL = em.Mixture(em.Multinomial(), 3)


def to_sparse_vector(row):
    indices = np.flatnonzero(row)
    return Vectors.sparse(len(row), indices.tolist(), row[indices].tolist())


@pytest.fixture(scope="module")
def frame(spark):
    """Mostly sparse vectors, some dense ones, and a null."""
    vectors = [
        to_sparse_vector(row) if index % 7 else Vectors.dense(row)
        for index, row in enumerate(COUNTS.toarray().astype(float))
    ]
    rows = [(vector,) for vector in [*vectors, None]]
    return spark.createDataFrame(rows, ["features"]).repartition(3)


def test_sparse_vectors_are_fitted_scored_and_drawn_on_executors(frame, spark):
    start = dict(run_plain_em(MODEL, COUNTS, 1).params)
    fit = run_plain_em(MODEL, frame.dropna(), 3, start=start, distributed=True)
    assert_params_close(fit.params, run_plain_em(MODEL, COUNTS, 3, start=start).params, 1e-11)

    total = sum(row.log_density for row in fit.transform(frame).collect())
    assert total == pytest.approx(fit.log_likelihood, rel=1e-12)

    drawn = [row.features.toArray() for row in fit.sample(9, spark=spark).collect()]
    np.testing.assert_array_equal(drawn, fit.sample(9).toarray())


def test_estimator_accepts_sparse_features(frame):
    model = ml.Mixture(family=em.Multinomial(), k=3).fit(frame)
    expected = em.fit(MODEL, COUNTS).log_likelihood
    assert model.numFeatures == COUNTS.shape[1]
    assert model.summary.logLikelihood == pytest.approx(expected, abs=0.01)
    assert sum(model.summary.clusterSizes) == COUNTS.shape[0] + 1
