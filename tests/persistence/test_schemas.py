"""The explicit schemas, and migration between format versions."""

import pytest

import spark_em as em
from spark_em.core.settings import list_settings
from spark_em.families.catalogue import FAMILIES
from spark_em.models.catalogue import MODELS
from spark_em.persistence.documents import DocumentFormat
from spark_em.persistence.settings import FAMILY_KEYS, MODEL_SCHEMAS

VERSION_1 = DocumentFormat("example", 1)
VERSION_3 = DocumentFormat(
    "example",
    3,
    migrations={
        1: lambda content: {"counts": [content["count"]]},
        2: lambda content: {"total": sum(content["counts"])},
    },
)


def list_setting_names(settings_class):
    return tuple(field.name for field in list_settings(settings_class))


def test_schemas_cover_every_setting_of_every_model_and_family():
    assert {kind: schema.keys for kind, schema in MODEL_SCHEMAS.items()} == {
        kind: list_setting_names(model) for kind, model in MODELS.items()
    }
    assert {kind: list_setting_names(family) for kind, family in FAMILIES.items()} == FAMILY_KEYS


def test_older_document_passes_through_each_migration_in_order():
    text = VERSION_1.encode_document({"count": 7})
    assert VERSION_3.decode_document(text, "text", dict) == {"total": 7}


def test_checksum_of_an_older_document_is_verified_before_migration():
    text = VERSION_1.encode_document({"count": 7}).replace('"count": 7', '"count": 8')
    with pytest.raises(em.StorageError, match="checksum does not match"):
        VERSION_3.decode_document(text, "text", dict)


def test_newer_document_asks_for_an_upgrade():
    with pytest.raises(em.StorageError, match="version 3; upgrade"):
        VERSION_1.decode_document(VERSION_3.encode_document({"total": 7}), "text", dict)


def test_format_without_a_migration_cannot_be_defined():
    with pytest.raises(ValueError, match="no migration from version 2"):
        DocumentFormat("example", 3, migrations={1: dict})
