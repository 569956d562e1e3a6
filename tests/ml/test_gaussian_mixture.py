"""`spark_em.ml.GaussianMixture` as a replacement for MLlib's."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel, clustering
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

import spark_em as em
from spark_em.execution.spark.backend import SparkBackend
from spark_em.ml import GaussianMixture, GaussianMixtureModel, LogLikelihoodEvaluator
from tests.ml.support import MEAN_LOG_DENSITY, collect_probabilities
from tests.models.cases import draw_low_rank_rows
from tests.support import (
    assert_params_close,
    compute_log_likelihood,
    draw_mixture_rows,
    load_faithful,
    to_spark,
)


def list_public_names(instance):
    return {name for name in dir(instance) if not name.startswith("_")}


def get_param_values(stage):
    return {param.name: value for param, value in stage.extractParamMap().items()}


def test_every_public_name_and_default_of_mllib_exists(model, mllib_model):
    estimator = GaussianMixture()
    mllib_estimator = clustering.GaussianMixture()
    assert list_public_names(mllib_estimator) <= list_public_names(estimator)
    assert list_public_names(mllib_model) <= list_public_names(model)
    assert list_public_names(mllib_model.summary) <= list_public_names(model.summary)
    defaults = get_param_values(estimator)
    expected = get_param_values(mllib_estimator) | {"seed": 0}
    assert {name: defaults[name] for name in expected} == expected


def test_parameters_and_columns_match_converged_mllib(model, mllib_model, frame):
    order = np.argsort([gaussian.mean[0] for gaussian in mllib_model.gaussians])
    np.testing.assert_allclose(model.weights, np.array(mllib_model.weights)[order], atol=1e-6)
    for actual, index in zip(model.gaussiansDF.collect(), order, strict=True):
        expected = mllib_model.gaussians[index]
        np.testing.assert_allclose(actual.mean, expected.mean, rtol=1e-6)
        np.testing.assert_allclose(actual.cov.toArray(), expected.cov.toArray(), rtol=1e-4)
    assert model.transform(frame).dtypes == mllib_model.transform(frame).dtypes
    expected_probabilities = collect_probabilities(mllib_model, frame)[:, order]
    np.testing.assert_allclose(
        collect_probabilities(model, frame), expected_probabilities, atol=1e-4
    )


def test_summary_describes_the_fit(model):
    assert model.hasSummary
    assert model.numFeatures == 2
    summary = model.summary
    assert summary.k == 2
    assert summary.clusterSizes == [97, 175]
    assert round(summary.logLikelihood, 3) == -1130.264
    assert summary.numIter == model.emFit.passes
    assert summary.cluster.columns == ["prediction"]
    assert summary.probability.columns == ["probability"]
    assert summary.predictions.count() == 272


def test_single_vectors_are_predicted(model):
    assert model.predict(Vectors.dense(2, 55)) == 0
    assert model.predict(Vectors.sparse(2, {0: 4, 1: 80})) == 1
    rows = load_faithful().to_numpy()
    expected = Vectors.dense(model.emFit.predict_proba(rows)[0])
    assert model.predictProbability(Vectors.dense(rows[0])) == expected


def test_params_control_the_fit_and_the_columns(spark):
    rows = draw_mixture_rows(300)[0]
    rows[np.abs(rows) < 1] = 0
    weights = np.arange(300) % 3
    vectors = [Vectors.sparse(3, np.flatnonzero(row), row[row != 0]) for row in rows]
    data = list(zip(vectors, weights.tolist(), strict=True))
    frame = spark.createDataFrame(data, ["my.features", "n"])

    estimator = GaussianMixture(k=np.int64(3), featuresCol="my.features", covariance="diag")
    model = estimator.setWeightCol("n").setPrior(True).setSeed(-5).fit(frame)
    # The zeros give close optima, so the seed matters. A negative one is taken as unsigned.
    seed = (2**64) - 5
    expected = em.fit(em.GaussianMixture(3, None, "diag", True), rows, weights=weights, seed=seed)
    assert_params_close(model.emFit.params, expected.params, 1e-5)

    scored = model.setProbabilityCol("").transform(frame, {estimator.predictionCol: "a `b`"})
    assert scored.columns == ["my.features", "n", "a `b`"]
    with pytest.raises(em.DataError, match='"a `b`" already exists'):
        model.setPredictionCol("a `b`").transform(scored)
    with pytest.raises(em.SettingError, match='no Param "kk"'):
        GaussianMixture(kk=3)

    estimator.setParams(maxIter=2, tol=0, algorithm="plain")
    with pytest.warns(em.ConvergenceWarning):
        assert estimator.fit(frame).summary.numIter == 2


def test_fit_multiple_shares_the_load_and_the_passes(frame, monkeypatch):
    calls = []

    def record_calls(name):
        method = getattr(SparkBackend, name)

        def call_method(*arguments, **keywords):
            calls.append(name)
            return method(*arguments, **keywords)

        monkeypatch.setattr(SparkBackend, name, call_method)

    record_calls("load")
    record_calls("aggregate")
    estimator = GaussianMixture(distributed=True)
    models = estimator.fit(frame, [{estimator.k: k} for k in (3, 1, 2)])
    assert [model.getK() for model in models] == [3, 1, 2]
    assert [len(model.weights) for model in models] == [3, 1, 2]
    max_pass_count = max(model.summary.numIter for model in models)
    assert calls == ["load"] + ["aggregate"] * (2 + max_pass_count)


def test_cross_validated_pipeline_selects_k_and_is_saved(spark, tmp_path):
    table = to_spark(spark, load_faithful())
    estimator = GaussianMixture(logDensityCol="logDensity")
    assembler = VectorAssembler(inputCols=table.columns, outputCol="features")
    validator = CrossValidator(
        estimator=Pipeline(stages=[assembler, estimator]),
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.k, [1, 2]).build(),
        evaluator=LogLikelihoodEvaluator(),
        numFolds=2,
        seed=0,
    )
    tuned = validator.fit(table)
    assert tuned.avgMetrics == pytest.approx([-1289.8 / 272, MEAN_LOG_DENSITY], abs=0.1)
    tuned.save(str(tmp_path / "tuned"))
    best_model = CrossValidatorModel.load(str(tmp_path / "tuned")).bestModel
    assert isinstance(best_model, PipelineModel)
    metric = LogLikelihoodEvaluator().evaluate(best_model.transform(table))
    assert metric == pytest.approx(MEAN_LOG_DENSITY)


def test_evaluator_weights_rows_and_reports_a_missing_column(spark):
    frame = to_spark(spark, pd.DataFrame({"logDensity": [-1.0, -4.0], "n": [2, 1]}))
    assert LogLikelihoodEvaluator(weightCol="n").evaluate(frame) == -2
    with pytest.raises(em.DataError, match='give the estimator logDensityCol="logDensity"'):
        LogLikelihoodEvaluator().evaluate(frame.drop("logDensity"))


def test_transform_accepts_empty_and_streaming_frames(model, frame, spark):
    assert model.transform(frame.limit(0)).count() == 0
    stream = spark.readStream.format("rate").load().selectExpr("array(value, 70d) as features")
    assert model.transform(stream).isStreaming


def test_low_rank_stage_is_saved_and_gives_dense_gaussians(spark, tmp_path):
    rows = draw_low_rank_rows()[0]
    frame = spark.createDataFrame([(Vectors.dense(row),) for row in rows], ["features"])
    GaussianMixture(covariance="low-rank", rank=2).fit(frame).save(str(tmp_path / "stage"))
    model = GaussianMixtureModel.load(str(tmp_path / "stage"))
    assert model.getRank() == 2
    dense = {
        "weights": model.weights,
        "means": [gaussian.mean.toArray() for gaussian in model.gaussians],
        "covariances": [gaussian.cov.toArray() for gaussian in model.gaussians],
    }
    expected = em.fit(em.GaussianMixture(2, covariance="low-rank", rank=2), rows).log_likelihood
    assert compute_log_likelihood(dense, rows) == pytest.approx(expected)
