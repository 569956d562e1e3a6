"""Every key of every saved example is damaged, with the checksum recomputed."""

import contextlib
import hashlib
import json
import math

import numpy as np
import pyarrow.parquet as pq
import pytest

import spark_em as em
from spark_em import ml
from tests.support import DATA

SAVED = DATA / "saved"
MODEL_FILES = sorted(SAVED.rglob("model-*.json"))
DELETED = object()
REPLACEMENTS = [DELETED, None, "text", True, -1, 0, 0.5, 10**6, math.nan, [], [[1]], {}]


def list_paths(value, path=()):
    """Yield the path of each key, and of each list's first element or, of objects, all elements."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = [index for index, item in enumerate(value) if not index or isinstance(item, dict)]
    else:
        return
    for key in keys:
        yield (*path, key)
        yield from list_paths(value[key], (*path, key))


def get_value(document, path):
    for key in path:
        document = document[key]
    return document


def replace_value(document, path, replacement):
    """Return the text of `document` with one value replaced, and a valid checksum."""
    damaged = json.loads(json.dumps(document))
    parent = get_value(damaged, path[:-1])
    if replacement is DELETED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = replacement
    if path != ("sha256",):
        content = {key: damaged[key] for key in damaged.keys() - {"format", "version", "sha256"}}
        damaged["sha256"] = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return json.dumps(damaged)


def generate_mutations(document):
    for path in list_paths(document):
        value = get_value(document, path)
        resized = [value[:-1], value + value[-1:]] if isinstance(value, list) else []
        for replacement in REPLACEMENTS + resized:
            yield path, replacement, replace_value(document, path, replacement)


def names_key(message, path):
    """Return whether `message` has the key at `path`, or the object that holds it."""
    keys = [key for key in path if isinstance(key, str)]
    return any(key in message for key in keys[-2:]) or f'"{keys[0]}' in message


def use_fit(fit, table):
    fit.summary()
    fit.metrics()
    em.Fit.from_json(fit.to_json())
    with contextlib.suppress(em.DataError):  # It may be a valid model of other columns or levels.
        fit.transform(fit.sample(3) if table is None else table)


@pytest.mark.parametrize("file", MODEL_FILES, ids=lambda file: str(file.parent.relative_to(SAVED)))
def test_damaged_model_is_refused_with_its_key_or_is_usable(file):
    rows_file = file.with_name("scored.parquet")
    table = pq.read_table(rows_file).slice(0, 5) if rows_file.exists() else None
    failures = []
    for path, replacement, text in generate_mutations(json.loads(file.read_text())):
        try:
            with np.errstate(all="ignore"):  # A huge parameter is valid, and may overflow.
                use_fit(em.Fit.from_json(text), table)
        except em.StorageError as error:
            if path[0] not in ("sha256", "version") and not names_key(str(error), path):
                failures.append(f"{path} = {replacement!r:.30} is not named in: {error}")
        except Exception as error:
            failures.append(f"{path} = {replacement!r:.30} raises {error!r}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("example", "path", "replacement", "message"),
    [
        ("truncated-logs", ("settings", "log"), DELETED, 'key "settings.log" is missing'),
        ("truncated-logs", ("settings", "log"), "no", '"settings.log" must be true or false'),
        ("mixed", ("params", "effects_year"), DELETED, "effects_year is missing"),
        ("mixed", ("params", "effects_year", 0), DELETED, "effects_year must have shape"),
        ("mixed", ("params", "groups_year", 0, 0), 99, "groups_year must hold distinct rows"),
        ("mixed", ("params", "effects_year", 0, 0), None, "effects_year must be an array"),
        ("mixed", ("params", "effects_year", 0, 0), math.nan, r"effects_year\[0\]\[0\]. must be"),
        ("graded", ("data", "weight"), -1, '"data.weight" must be a number'),
        ("graded", ("data", "missing"), [], '"data.missing" must be a list of length'),
        ("graded", ("fixed",), ["slope"], r'"fixed\[0\]" must be one of'),
    ],
)
def test_damage_that_would_change_results_is_refused(example, path, replacement, message):
    document = json.loads((SAVED / "1" / "kinds" / example / "model-000001.json").read_text())
    with pytest.raises(em.StorageError, match=message):
        em.Fit.from_json(replace_value(document, path, replacement))


@pytest.mark.parametrize(
    "file", sorted(SAVED.rglob("stage-*.json")), ids=lambda file: file.parts[-3]
)
def test_damaged_stage_is_refused_with_its_key_or_is_usable(spark, file, tmp_path):
    failures = []
    for path, replacement, text in generate_mutations(json.loads(file.read_text())):
        if len(path) > 2:
            continue  # The nested model is decoded as a saved model is.
        (tmp_path / file.name).write_text(text)
        try:
            stage = ml.GaussianMixtureModel.load(tmp_path.as_uri())
        except em.StorageError as error:
            if path[0] not in ("sha256", "version") and not names_key(str(error), path):
                failures.append(f"{path} = {replacement!r:.30} is not named in: {error}")
        else:
            stage.explainParams()
            stage.predict([2.0, 55.0])
            use_fit(stage.emFit, None)
    assert not failures, "\n".join(failures)
