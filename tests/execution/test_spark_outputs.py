"""What `transform` and `impute` keep of a DataFrame, and what they add to it."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import clustering
from pyspark.ml.feature import VectorAssembler

import spark_em as em
from spark_em import ml

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
TABLE = ROWS.assign(time=range(200), bucket=np.arange(200) % 2)
METADATA = {"comment": "kept"}


def fit_sequences():
    model = em.HiddenMarkov(em.Gaussian("a"), 2, sequence="bucket", order="time")
    params = {
        "initial": [0.5, 0.5],
        "transition": [[0.9, 0.1], [0.1, 0.9]],
        "means": [[-1], [1]],
        "covariances": [[[1]], [[1]]],
    }
    return em.Fit.given(model, params, like=TABLE)


def create_frame(spark):
    frame = spark.createDataFrame(TABLE)
    return frame.withMetadata("time", METADATA).withMetadata("a", METADATA)


TRANSFORMS = {
    "sequences": lambda frame: fit_sequences().transform(frame),
    "transform": lambda frame: em.fit(em.GaussianMixture(2), ROWS).transform(frame),
    "impute": lambda frame: em.fit(em.GaussianMixture(2), ROWS).impute(frame, draw=True),
    "estimator": lambda frame: ml.GaussianMixture(columns=["a", "b"]).fit(frame).transform(frame),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_references_aliases_and_metadata_are_kept(spark, transform):
    frame = create_frame(spark).alias("t")
    result = transform(frame)
    assert result.columns[:4] == frame.columns
    assert all("ml_attr" in field.metadata for field in result.schema.fields[4:6])
    assert result.schema["a"].metadata == result.schema["time"].metadata == METADATA
    rows = result.where(frame.time < 3).select(frame.time, "t.bucket").collect()
    assert sorted(rows) == [(0, 0), (1, 1), (2, 0)]


QUERIES = {
    "limit": lambda scored: scored.limit(3),
    "filter": lambda scored: scored.where("time % 7 = 0"),
    "sort": lambda scored: scored.orderBy("b"),
    "repartition": lambda scored: scored.repartition(3, "b"),
}


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_later_operators_do_not_change_scores_of_sequences(spark, query):
    fit = fit_sequences()
    scored = fit.transform(create_frame(spark))
    assert scored.schema["prediction"].metadata == {"ml_attr": {"type": "nominal", "num_vals": 2}}
    times, probabilities = zip(*query(scored).select("time", "probability").collect(), strict=True)
    np.testing.assert_allclose(probabilities, fit.predict_proba(TABLE)[list(times)])


def test_duplicate_names_of_a_join_stay_distinguishable(spark):
    left = create_frame(spark).alias("l")
    right = spark.range(200).selectExpr("id AS time", "-id AS bucket").alias("r")
    joined = left.join(right, left.time == right.time)
    scored = em.fit(em.GaussianMixture(2), ROWS).transform(joined)
    assert scored.where(left.time == 3).select("l.bucket", right.bucket).collect() == [(1, -3)]


@pytest.mark.parametrize("names", [["x", "X"], ["x.y", "`z` w"]])
def test_columns_of_any_name_are_scored_and_imputed(spark, names):
    rows = ROWS.set_axis(names, axis=1)
    fit = em.fit(em.GaussianMixture(2), rows)
    frame = spark.createDataFrame([(1.0, None)], "a double, b double").toDF(*names)
    local_rows = pd.DataFrame([[1.0, np.nan]], columns=names)
    assert fit.impute(frame).columns == names
    np.testing.assert_allclose(fit.impute(frame).collect(), fit.impute(local_rows))
    [row] = fit.transform(frame).collect()
    assert row.log_density == pytest.approx(fit.log_density(local_rows)[0])


@pytest.mark.classic
def test_outputs_have_metadata_of_mllib(spark):
    frame = VectorAssembler(inputCols=["a", "b"], outputCol="features").transform(
        create_frame(spark)
    )
    expected = clustering.GaussianMixture(k=3, maxIter=1).fit(frame).transform(frame).schema
    model = ml.GaussianMixture(k=3).fit(frame)
    for schema in model.transform(frame).schema, model.emFit.transform(frame).schema:
        for name in "prediction", "probability":
            assert schema[name].metadata == expected[name].metadata


@pytest.mark.parametrize(
    "reshape",
    [
        lambda impute, frame: impute(frame).coalesce(1),
        lambda impute, frame: impute(frame.coalesce(1)),
    ],
)
def test_identical_rows_get_independent_draws_under_coalesce(spark, reshape):
    fit = em.fit(em.GaussianMixture(1), ROWS)
    frame = spark.range(0, 2000, 1, 8).selectExpr("0D AS a", "double(null) AS b")
    drawn = reshape(lambda rows: fit.impute(rows, draw=True, seed=1), frame)
    values = pd.Series([row.b for row in drawn.collect()])
    assert values.nunique() == 2000
    assert values.std() == pytest.approx(ROWS.b.std(), rel=0.1)
    assert [row.b for row in drawn.collect()] == list(values)
