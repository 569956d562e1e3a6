"""The stored form of a pipeline stage. Unlike MLlib's writer, this one never deletes first.

A stage's directory holds two files:

- `stage-NNNNNN.json`, a `StageDocument`.
- `metadata`, in which a `Pipeline` finds the `class` to load and the `uid`. A built-in class is
  named `spark_em.ml.<Class>`. Files also exist that name a class in `spark_em.ml.gaussian_mixture`
  or `spark_em.ml.evaluation`, so those two modules must keep their names and classes.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter

from spark_em.core.errors import StorageError
from spark_em.core.fit_record import FitRecord
from spark_em.core.settings import Json
from spark_em.ml.params import DeclaredParams, get_explicit_values
from spark_em.persistence.documents import Content, DocumentFormat
from spark_em.persistence.models import MODEL_FORMAT, decode_record, encode_record
from spark_em.persistence.stores import Store, open_store
from spark_em.persistence.validation import OBJECT, TEXT, attribute_errors, expect_object


def _migrate_stage(version: int, content: Content) -> Content:
    """Migrate the model, in which alone the versions differ."""
    if "model" not in content:
        return content
    return {**content, "model": MODEL_FORMAT.migrations[version](content["model"])}


STAGE_FORMAT = DocumentFormat(
    "stage",
    MODEL_FORMAT.version,
    migrations={old: functools.partial(_migrate_stage, old) for old in MODEL_FORMAT.migrations},
)
_STAGE_SCHEMA = expect_object({"class": TEXT, "uid": TEXT, "params": OBJECT})
_METADATA_FILE_NAME = "metadata"
_PUBLIC_MODULE = "spark_em.ml"


@dataclass(frozen=True)
class StageDocument:
    """Everything that is saved of a stage.

    Attributes:
        class_name: The public name of the stage's class, without a module.
        param_values: The Params that were set, by their public names.
        record: The fit of a model; None for an estimator or an evaluator.
    """

    class_name: str
    uid: str
    param_values: Mapping[str, Json]
    record: FitRecord | None


def encode_stage(document: StageDocument) -> Content:
    content: Content = {
        "class": document.class_name,
        "uid": document.uid,
        "params": dict(document.param_values),
    }
    if document.record is not None:
        content["model"] = encode_record(document.record)
    return content


def decode_stage(content: Content) -> StageDocument:
    _STAGE_SCHEMA(content, "")
    return StageDocument(
        class_name=content["class"],
        uid=content["uid"],
        param_values=content["params"],
        record=decode_record(content["model"], key="model") if "model" in content else None,
    )


class PersistentStage(DeclaredParams, MLReadable, MLWritable):
    """A stage with `save`, `write`, `load` and `read`."""

    def write(self) -> MLWriter:
        return _StageWriter(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        return _StageReader(cls)

    def _get_record(self) -> FitRecord | None:
        """Return the fit that is saved with the Params."""
        return None

    @classmethod
    def _create_from_record(cls, record: FitRecord | None) -> Self:
        """Return a stage with default Params, from the result of `_get_record`."""
        return cls()

    @classmethod
    def _load_mllib_format(cls, path: str) -> Self:
        """Load a directory that has no stage document."""
        raise StorageError(f'"{path}" holds no {cls.__name__} that spark-em saved')


class _StageWriter(MLWriter):
    def __init__(self, stage: PersistentStage) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        stage = self._stage
        store = open_store(path, self.sparkSession)
        self._check_replaceable(store, path)
        document = StageDocument(
            type(stage).__name__, stage.uid, get_explicit_values(stage), stage._get_record()
        )
        text = STAGE_FORMAT.encode_document(encode_stage(document), indent=2)
        STAGE_FORMAT.write_document(store, text)
        metadata = {"class": _format_import_path(type(stage)), "uid": stage.uid}
        with store.translate_errors("save to"):
            store.write_file(_METADATA_FILE_NAME, f"{json.dumps(metadata)}\n".encode())

    def _check_replaceable(self, store: Store, path: str) -> None:
        with store.translate_errors("save to"):
            is_empty = all(name.startswith(".") for name in store.list_names())
        if is_empty:
            return
        if not STAGE_FORMAT.list_files(store):
            raise StorageError(f'"{path}" holds files that spark-em did not save; use another path')
        if not self.shouldOverwrite:
            raise StorageError(f'"{path}" already exists; use write().overwrite().save(path)')


class _StageReader[Stage: PersistentStage](MLReader[Stage]):
    def __init__(self, stage_class: type[Stage]) -> None:
        super().__init__()
        self._stage_class = stage_class

    def load(self, path: str) -> Stage:
        stage = STAGE_FORMAT.read_document(open_store(path, self.sparkSession), self._build_stage)
        return self._stage_class._load_mllib_format(path) if stage is None else stage

    def _build_stage(self, content: Content) -> Stage:
        document = decode_stage(content)
        expected_name = self._stage_class.__name__
        if document.class_name != expected_name:
            raise ValueError(
                f'by key "class", it is a {document.class_name}, not a {expected_name}'
            )
        stage = self._stage_class._create_from_record(document.record)
        stage._resetUid(document.uid)
        for name, value in document.param_values.items():
            with attribute_errors(f"params.{name}"):
                stage.setParams(**{name: value})
        return stage


def _format_import_path(stage_class: type[PersistentStage]) -> str:
    """Return the public path of a built-in class, or the real path of a user's subclass."""
    module = stage_class.__module__
    if module.startswith(f"{_PUBLIC_MODULE}."):
        module = _PUBLIC_MODULE
    return f"{module}.{stage_class.__name__}"
