"""Each key is bound to its own levels, and keys are matched by their meaning."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import spark_em as em
from spark_em.data.local_source import LocalSource
from tests.support import to_spark

RNG = np.random.default_rng(0)
PATIENTS = np.tile(np.arange(12), 20)
VISITS = pd.DataFrame(
    {
        "clinic": np.where(PATIENTS < 5, "A", "B"),
        "patient": [f"patient-{index}-" for index in PATIENTS],
        "y": 3 * RNG.normal(size=12)[PATIENTS] + RNG.normal(size=240),
        "label": np.where(RNG.random(240) < 0.5, None, (PATIENTS % 2 + PATIENTS // 11).astype(str)),
    }
)
VISITS["label"] = VISITS.label.replace("2", "1") + VISITS.clinic
MEAN = em.GaussianMixture(1, ["y"])
CASES = {
    "groups": (em.MixedModel("y ~ (1 | patient)"), {}),
    "categories": (em.Mixture(em.Categorical("patient"), 1), {}),
    "formula": (em.Mixture(em.LinearRegression("y ~ patient"), 1), {}),
    "labels": (em.GaussianMixture(2, ["y"]), {"labels": "label"}),
    "start labels": (em.GaussianMixture(2, ["y"]), {"start": "label"}),
    "fixed": (
        em.Mixture([em.Gaussian("y"), em.Categorical("patient")], 2),
        {"fixed": {"weights": [0.3, 0.7]}},
    ),
}


@pytest.mark.parametrize(("model", "options"), CASES.values(), ids=CASES)
def test_each_key_has_the_fit_of_its_own_rows(model, options):
    models = em.fit(model, VISITS, by="clinic", **options)
    scored = em.transform_by(models, VISITS, "clinic", outputs="log_density")
    for clinic, saved_model in zip(models.clinic, models.model, strict=True):
        rows = VISITS[VISITS.clinic == clinic]
        expected = em.fit(model, rows, **options)
        actual = em.Fit.from_json(saved_model)
        assert (actual.params, actual.levels) == (expected.params, expected.levels)
        assert not any(
            patient in saved_model for patient in set(VISITS.patient) - set(rows.patient)
        )
        np.testing.assert_array_equal(scored.log_density[rows.index], expected.log_density(rows))


def test_array_options_are_split_by_key():
    model = em.GaussianMixture(2, ["y"])
    weights = 1.0 + PATIENTS % 3
    models = em.fit(model, VISITS, by="clinic", weights=weights, start=PATIENTS % 2)
    is_first = PATIENTS < 5
    expected = em.fit(
        model, VISITS[is_first], weights=weights[is_first], start=PATIENTS[is_first] % 2
    )
    assert models.log_likelihood[0] == expected.log_likelihood


def test_levels_are_read_only_within_keys(monkeypatch):
    row_counts = []
    read_levels = LocalSource.read_levels

    def record_row_count(source, *arguments):
        row_counts.append(source.row_count)
        return read_levels(source, *arguments)

    monkeypatch.setattr(LocalSource, "read_levels", record_row_count)
    em.fit(CASES["groups"][0], VISITS, by="clinic")
    assert row_counts == [100, 140]


def check_start_of_one_key(data):
    model = CASES["categories"][0]
    start = em.fit(model, VISITS[VISITS.clinic == "B"])
    models = em.fit(model, data, by="clinic", start=start)
    rows = models.to_dict("records") if isinstance(models, pd.DataFrame) else models.collect()
    by_clinic = {row["clinic"]: row for row in rows}
    assert "other levels" in by_clinic["A"]["error"]
    assert by_clinic["B"]["bic"] == pytest.approx(start.bic)
    with pytest.raises(em.SettingError, match="wieghts"):
        em.fit(model, data, by="clinic", start={"wieghts": [1.0]})
    with pytest.raises(em.DataError, match='no column "doctor"'):
        em.fit(em.MixedModel("y ~ (1 | doctor)"), data, by="clinic")


def test_start_applies_to_the_keys_that_have_its_levels():
    check_start_of_one_key(VISITS)


def test_start_applies_to_the_keys_that_have_its_levels_on_spark(spark):
    check_start_of_one_key(to_spark(spark, VISITS.drop(columns="label")))


def test_shared_pedigree_keeps_only_each_keys_relatives():
    pedigree = VISITS[["patient", "clinic"]].drop_duplicates()
    pedigree.loc[999] = ["unmeasured", "A"]
    pedigree = {"id": pedigree.patient, "sire": "sire-" + pedigree.clinic, "dam": ""}
    model = em.MixedModel("y ~ (1 | patient)", pedigree=pedigree)
    saved_model = em.fit(model, VISITS, by="clinic").model[0]
    assert "sire-B" not in saved_model
    assert "patient-7-" not in saved_model
    actual = em.Fit.from_json(saved_model)
    expected = em.fit(model, VISITS[VISITS.clinic == "A"])
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-6)
    relative = pd.DataFrame({"patient": ["unmeasured"]})
    np.testing.assert_allclose(actual.predict(relative), expected.predict(relative), 1e-5)


DAY = datetime.date(2024, 3, 10)
MIDNIGHT = datetime.datetime(2024, 3, 10)
#: The key of a model; and keys of the data, of which only the first equals it.
KEY_PAIRS = [
    (1, [1.0, 1.5]),
    (1.5, [Decimal("1.50"), Decimal("1.00")]),
    (Decimal("7.00"), [7, 8]),
    (float(2**53), [2**53, 2**53 + 1]),
    (2**53 + 1, [2**53 + 1, None]),
    (DAY, [MIDNIGHT, MIDNIGHT.replace(hour=1)]),
    ("007", [7, 70]),
    ("2024-03-10T00:00:00", [DAY, DAY.replace(day=11)]),
    (7, ["7.0", "7.5"]),
]


def build_keyed_rows(keys):
    return pa.table({"key": keys, "y": np.arange(float(len(keys)))})


@pytest.mark.parametrize(("model_key", "data_keys"), KEY_PAIRS, ids=str)
def test_keys_match_by_meaning(model_key, data_keys):
    models = em.fit(MEAN, build_keyed_rows([model_key] * 5), by="key")
    scored = em.transform_by(models, build_keyed_rows(data_keys), "key")
    assert scored["log_density"].is_valid().to_pylist() == [True, False]


def test_large_nullable_integer_keys_stay_exact_in_pandas():
    keys = pd.array([2**53, 2**53 + 1, None] * 5, "Int64")
    table = pd.DataFrame({"key": keys, "y": np.arange(15.0)})
    models = em.fit(MEAN, table, by="key")
    totals = em.transform_by(models, table, "key").groupby("key", dropna=False).log_density.sum()
    np.testing.assert_allclose(totals, models.log_likelihood)


@pytest.mark.parametrize("model_key", [DAY, "north"])
def test_incomparable_keys_are_refused(model_key):
    models = em.fit(MEAN, build_keyed_rows([model_key] * 5), by="key")
    with pytest.raises(em.DataError, match=r'the key "key" .* cast both columns'):
        em.transform_by(models, build_keyed_rows([1, 2]), "key")


def test_keys_match_by_meaning_on_spark(spark):
    model = em.fit(MEAN, VISITS).to_json()
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        for model_key, matching_key, other_key in [
            (f"double({2**53})", f"{2**53}L", f"{2**53 + 1}L"),
            ("DATE '2024-03-10'", "TIMESTAMP '2024-03-10'", "TIMESTAMP '2024-03-10 09:00'"),
            ("'007'", "7.0", "7.5"),
            ("'OSLO'", "'Oslo' COLLATE UTF8_LCASE", "'Bergen' COLLATE UTF8_LCASE"),
        ]:
            models = spark.createDataFrame([(model,)], "model string")
            models = models.selectExpr(f"{model_key} AS key", "model")
            key = f"if(id = 0, {matching_key}, {other_key}) AS key"
            frame = spark.range(0, 2, 1, 1).selectExpr("id", key, "0D AS y")
            scored = sorted(em.transform_by(models, frame, "key").collect())
            assert [row.log_density is not None for row in scored] == [True, False]
            assert [row.key for row in scored] == [row.key for row in frame.collect()]
    finally:
        spark.conf.unset("spark.sql.session.timeZone")


def test_collated_keys_and_groups_are_merged_on_spark(spark):
    model = CASES["groups"][0]
    table = VISITS.drop(columns="label")
    spelled = table.copy()
    spelled.loc[::7, "clinic"] = spelled.clinic.str.lower()
    spelled.loc[::5, "patient"] = spelled.patient.str.upper()

    def collate_columns(rows):
        expressions = [f"{name} COLLATE UTF8_LCASE AS {name}" for name in ("clinic", "patient")]
        return to_spark(spark, rows).selectExpr(*expressions, "y")

    models = em.fit(model, collate_columns(spelled), by="clinic")
    expected = em.fit(model, table, by="clinic")
    rows = sorted(models.select("clinic", "log_likelihood").collect())
    assert [row.clinic for row in rows] == ["A", "B"]
    np.testing.assert_allclose([row.log_likelihood for row in rows], expected.log_likelihood)

    scored = em.transform_by(models, collate_columns(table), "clinic", outputs="prediction")
    rows = sorted(scored.select("y", "patient", "prediction").collect())
    expected_rows = em.transform_by(expected, table, "clinic").sort_values("y")
    assert [row.patient for row in rows] == expected_rows.patient.tolist()
    np.testing.assert_allclose([row.prediction for row in rows], expected_rows.prediction, 1e-5)
