"""Saving and loading pipeline stages."""

import json
import shutil

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.linalg import VectorUDT
from pyspark.ml.tuning import CrossValidator

import spark_em as em
from spark_em.ml import GaussianMixture, GaussianMixtureModel, LogLikelihoodEvaluator, Mixture
from spark_em.persistence import stores
from spark_em.persistence.stores import LocalStore
from tests.ml.support import MEAN_LOG_DENSITY, collect_probabilities
from tests.support import DATA

VERSION_1_STAGE = DATA / "saved" / "1" / "stage"


class CustomMixture(GaussianMixture):
    """A user's subclass."""


def read_metadata(directory):
    return json.loads(LocalStore(str(directory)).read_file("metadata"))


def replace_class_path(directory, class_path):
    metadata = read_metadata(directory) | {"class": class_path}
    store = LocalStore(str(directory))
    store.delete_file("metadata")
    store.write_file("metadata", json.dumps(metadata).encode())


def test_save_keeps_params_and_overwrites_only_on_request(model, frame, tmp_path):
    path = str(tmp_path / "stage")
    GaussianMixture(k=np.int32(4), prior=em.ConjugatePrior(dof=7)).save(path)
    estimator = GaussianMixture.load(path)
    assert estimator.getK() == 4
    assert estimator.getPrior()["dof"] == 7
    assert not estimator.isSet("tol")

    with pytest.raises(em.StorageError, match="already exists"):
        model.save(path)
    model.write().overwrite().save(path)
    loaded = GaussianMixtureModel.load(path)
    assert loaded.uid == model.uid
    assert not loaded.hasSummary
    np.testing.assert_array_equal(
        collect_probabilities(loaded, frame), collect_probabilities(model, frame)
    )
    assert isinstance(loaded.transform(frame).schema["probability"].dataType, VectorUDT)
    with pytest.raises(em.StorageError, match="is a GaussianMixtureModel, not a GaussianMixture"):
        GaussianMixture.load(path)


def test_overwrite_rejects_a_directory_of_unrelated_files(model, tmp_path):
    (tmp_path / "thesis.txt").write_text("unrelated")
    with pytest.raises(em.StorageError, match="spark-em did not save"):
        model.write().overwrite().save(str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_overwrite_rejects_the_directory_of_a_pipeline(model, tmp_path):
    path = str(tmp_path / "pipeline")
    PipelineModel([model]).save(path)
    with pytest.raises(em.StorageError, match="spark-em did not save"):
        model.write().overwrite().save(path)


@pytest.mark.classic
def test_failed_overwrite_keeps_the_previous_model(model, frame, tmp_path, monkeypatch):
    def raise_disk_full(file, data):
        raise OSError("No space left on device")

    model.save(str(tmp_path))
    monkeypatch.setattr(stores, "_write_and_sync", raise_disk_full)
    with pytest.raises(em.StorageError, match="No space left"):
        GaussianMixture(k=1).fit(frame).write().overwrite().save(str(tmp_path))
    assert GaussianMixtureModel.load(str(tmp_path)).weights == model.weights


def test_mllib_model_is_converted_or_loaded(mllib_model, frame, tmp_path):
    mllib_model.save(str(tmp_path / "mllib"))
    GaussianMixtureModel.fromMLlib(mllib_model).save(str(tmp_path / "converted"))
    expected = collect_probabilities(mllib_model, frame)
    for name in ("mllib", "converted"):
        loaded = GaussianMixtureModel.load(str(tmp_path / name))
        assert loaded.weights == pytest.approx(mllib_model.weights)
        assert loaded.getMaxIter() == 40
        # MLlib adds an epsilon to each density.
        np.testing.assert_allclose(collect_probabilities(loaded, frame), expected, atol=1e-9)
        assert "not fitted here" in loaded.emFit.summary()


def test_metadata_names_the_public_class_path(model, tmp_path):
    for stage in (model, GaussianMixture(), Mixture(), LogLikelihoodEvaluator()):
        name = type(stage).__name__
        stage.save(str(tmp_path / name))
        assert read_metadata(tmp_path / name) == {"class": f"spark_em.ml.{name}", "uid": stage.uid}


def test_metadata_names_the_module_of_a_subclass(spark, tmp_path):
    CustomMixture().save(str(tmp_path))
    assert read_metadata(tmp_path)["class"] == f"{__name__}.CustomMixture"


def test_version_1_stage_loads(frame):
    model = GaussianMixtureModel.load(str(VERSION_1_STAGE))
    metric = LogLikelihoodEvaluator().evaluate(model.transform(frame))
    assert metric == pytest.approx(MEAN_LOG_DENSITY)


def test_version_1_stage_loads_through_a_pipeline(frame, tmp_path):
    metadata = read_metadata(VERSION_1_STAGE)
    assert metadata["class"] == "spark_em.ml.gaussian_mixture.GaussianMixtureModel"
    path = tmp_path / "pipeline"
    PipelineModel([GaussianMixtureModel.load(str(VERSION_1_STAGE))]).save(str(path))
    [stage_directory] = (path / "stages").iterdir()
    shutil.rmtree(stage_directory)
    shutil.copytree(VERSION_1_STAGE, stage_directory)
    metric = LogLikelihoodEvaluator().evaluate(PipelineModel.load(str(path)).transform(frame))
    assert metric == pytest.approx(MEAN_LOG_DENSITY)


def test_metadata_that_names_a_submodule_loads_through_a_pipeline(spark, tmp_path):
    path = tmp_path / "validator"
    estimator = GaussianMixture(k=5)
    CrossValidator(
        estimator=Pipeline(stages=[estimator, Mixture(k=3)]),
        estimatorParamMaps=[{estimator.seed: 1}],
        evaluator=LogLikelihoodEvaluator(weightCol="n"),
    ).save(str(path))
    [stage_directory] = (path / "estimator" / "stages").glob("0_*")
    replace_class_path(stage_directory, "spark_em.ml.gaussian_mixture.GaussianMixture")
    replace_class_path(path / "evaluator", "spark_em.ml.evaluation.LogLikelihoodEvaluator")

    loaded = CrossValidator.load(str(path))
    stages = loaded.getEstimator().getStages()
    assert [(type(stage), stage.getK()) for stage in stages] == [(GaussianMixture, 5), (Mixture, 3)]
    assert loaded.getEvaluator().getWeightCol() == "n"
