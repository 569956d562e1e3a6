import json
import os

import numpy as np
import pyarrow.parquet as pq
import pytest

import spark_em as em
from spark_em.models.catalogue import MODELS
from spark_em.persistence.model_migrations import migrate_v2_to_v3, remove_v3_defaults
from tests.support import DATA, load_faithful, load_reference


@pytest.fixture(scope="module")
def fit():
    return em.fit(em.GaussianMixture(2), load_faithful())


def test_saved_model_is_plain_json(fit, tmp_path):
    fit.save(tmp_path / "new" / "model")
    document = json.loads((tmp_path / "new" / "model" / "model-000001.json").read_text())
    assert (document["version"], document["model"]) == (3, "gaussian-mixture")
    assert document["params"]["means"] == fit.params.means.tolist()


def test_second_save_replaces_only_the_model(fit, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    em.fit(em.GaussianMixture(1), load_faithful()).save(tmp_path)
    fit.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model-000002.json", "notes.txt"]
    assert em.load(tmp_path).params == fit.params


def test_failed_save_keeps_the_previous_model(fit, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    fit.save(tmp_path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(em.StorageError, match="No space left"):
        em.fit(em.GaussianMixture(1), load_faithful()).save(tmp_path)
    assert em.load(tmp_path).params == fit.params
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not a usable model"),
        (lambda text: text.replace('"k": 2', '"k": 3'), "checksum does not match"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "version 4; upgrade"),
        (lambda text: text.replace('"version": 3', '"version": "3"'), "positive integer"),
        (lambda text: "[1, 2]", "not a usable model"),
        (lambda text: "{}", "not written by spark-em"),
    ],
)
def test_corrupt_or_foreign_file_is_rejected(fit, tmp_path, damage, message):
    fit.save(tmp_path)
    [file] = tmp_path.iterdir()
    file.write_text(damage(file.read_text()))
    with pytest.raises(em.StorageError, match=message):
        em.load(tmp_path)


def test_invalid_locations_are_rejected(fit, tmp_path):
    (tmp_path / "file").write_text("mine")
    for location, message in [
        (tmp_path / "file", "Not a directory"),
        ("none://bucket/model", "none://"),
    ]:
        with pytest.raises(em.StorageError, match=message):
            fit.save(location)
    with pytest.raises(em.StorageError, match="holds no model"):
        em.load(tmp_path)


def test_special_characters_in_column_names_round_trip(tmp_path):
    names = ['a[\n  1,   2]"', "größe.`x`"]
    em.fit(em.GaussianMixture(2), load_faithful().set_axis(names, axis=1)).save(tmp_path)
    assert em.load(tmp_path).columns == names


@pytest.mark.parametrize("name", ["full", "diagonal-prior-labels", "bayesian", "linkage"])
def test_version_1_models_load(name):
    fit = em.load(DATA / "saved" / "1" / name)
    rows = (
        np.repeat(["AB", "Ab", "aB", "ab"], [125, 18, 20, 34])
        if name == "linkage"
        else load_faithful()
    )
    assert fit.log_density(rows).sum() == pytest.approx(fit.log_likelihood, rel=1e-12)
    assert fit.bootstrap(
        2, data=rows if name != "diagonal-prior-labels" else load_reference("faithful")[0]
    ).replicates


def test_partial_files_are_skipped_and_then_deleted(fit, tmp_path):
    fit.save(tmp_path)
    (tmp_path / "model-000002.json").write_text('{"format": "spark-em mo')
    (tmp_path / ".model-000003.json.0123456789ab").write_text("{")
    assert em.load(tmp_path).params == fit.params
    fit.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model-000004.json"]


def test_file_url_and_json_text_round_trip(fit, tmp_path):
    fit.save(f"file://{tmp_path}")
    assert em.load(tmp_path).params == em.Fit.from_json(fit.to_json()).params == fit.params


def test_models_and_checkpoints_round_trip_through_hadoop(spark, fit, tmp_path):
    """Hadoop's viewfs substitutes for a remote filesystem."""
    link = "fs.viewfs.mounttable.ours.link./bucket"
    remote = "viewfs://ours/bucket"
    spark.conf.set(link, tmp_path.as_uri())
    model = em.GaussianMixture(3)
    with pytest.warns(em.ConvergenceWarning):
        em.fit(model, load_faithful(), max_passes=1, checkpoint=f"{remote}/progress").save(
            f"{remote}/m"
        )
    em.fit(model, load_faithful(), checkpoint=f"{remote}/progress").save(f"{remote}/m")
    expected = em.fit(model, load_faithful()).params
    assert em.load(f"{remote}/m").params == em.load(tmp_path / "m").params == expected
    spark.conf.unset(link)


def test_foreign_files_with_matching_names_are_not_deleted(fit, tmp_path):
    (tmp_path / "model-20240131.json").write_text("{}")
    fit.save(tmp_path)
    (tmp_path / "model-202401.json").write_text('{"mine": 1}')
    with pytest.raises(em.StorageError, match="which spark-em did not write"):
        fit.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


SAVED_EXAMPLES = sorted((DATA / "saved").glob("*/kinds/*"))


def test_every_model_has_a_saved_example():
    assert {em.load(directory).model.kind for directory in SAVED_EXAMPLES} == set(MODELS)


@pytest.mark.parametrize("directory", SAVED_EXAMPLES, ids=lambda directory: directory.name)
def test_saved_examples_round_trip_and_reproduce_their_scores(directory):
    fit = em.load(directory)
    document = json.loads((directory / "model-000001.json").read_text())
    rewritten = json.loads(fit.to_json())
    if document["version"] < 3:
        rewritten["settings"] = remove_v3_defaults(fit.model.kind, rewritten["settings"])
    assert all(rewritten[key] == document[key] for key in ("settings", "params", "data", "fit"))
    scored = fit.transform(pq.read_table(directory / "scored.parquet")).to_pydict()
    for name in fit.model.outputs:
        actual = np.array(scored[name])
        expected = np.array(scored[f"expected {name}"])
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, 1e-9, 1e-12)
        else:
            np.testing.assert_array_equal(actual, expected)


def test_version_1_formula_keeps_reading_the_quoted_name_1_as_the_intercept():
    fit = em.Fit.from_json((DATA / "saved" / "1" / "column-named-1.json").read_text())
    assert list(fit.terms) == ["Intercept", "2"]
    intercept, slope = fit.params.coefficients
    np.testing.assert_allclose(
        fit.predict({"1": [5.0, 7.0], "2": [0.0, 1.0]}), [intercept, intercept + slope]
    )


def test_version_2_settings_get_the_defaults_of_version_3():
    families = [{"family": "gaussian", "columns": ["x"]}, {"family": "laplace", "columns": ["y"]}]
    settings = {"family": families, "k": 2}
    migrated = migrate_v2_to_v3({"model": "mixture", "settings": settings})["settings"]
    assert migrated["family"][0]["min_variance"] is None
    assert migrated["family"][1] == families[1]
    assert remove_v3_defaults("mixture", migrated) == settings
    assert remove_v3_defaults("gaussian-mixture", {"min_variance": 0.5}) == {"min_variance": 0.5}
