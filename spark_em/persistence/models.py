"""The schema of a saved model. docs/saved-models.md describes the format."""

import functools
import math

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.capabilities import FinalizedParams
from spark_em.core.design_state import DesignState, Recurrence
from spark_em.core.errors import StorageError
from spark_em.core.fields import Category, Coded, Field, Groups, Numeric, Sparse, Words
from spark_em.core.findings import Finding
from spark_em.core.fit_record import Estimate, FitRecord, StartCounts, TrainingData
from spark_em.core.layout import Layout
from spark_em.core.model import ModelSettings
from spark_em.core.records import Params
from spark_em.core.schema import KnownSchema
from spark_em.core.settings import Json, to_float_array
from spark_em.core.space import to_space
from spark_em.core.values import ValueKind, ValueType
from spark_em.models.catalogue import MODELS
from spark_em.persistence.documents import Content, DocumentFormat
from spark_em.persistence.model_migrations import migrate_v1_to_v2, migrate_v2_to_v3
from spark_em.persistence.model_schema import validate_model_content, validate_record
from spark_em.persistence.settings import encode_settings
from spark_em.persistence.stores import Store
from spark_em.persistence.validation import attribute_errors, join_keys, reject_non_finite_numbers

MODEL_FORMAT = DocumentFormat(
    "model", version=3, migrations={1: migrate_v1_to_v2, 2: migrate_v2_to_v3}
)


def write_model(record: FitRecord, store: Store) -> None:
    MODEL_FORMAT.write_document(store, encode_model(record, indent=2))


def read_model(store: Store, model_class: type[ModelSettings] | None = None) -> FitRecord:
    build = functools.partial(decode_record, model_class=model_class)
    if (record := MODEL_FORMAT.read_document(store, build)) is None:
        raise StorageError(f'"{store.path}" holds no model; a saved one is model-NNNNNN.json')
    return record


def encode_model(record: FitRecord, indent: int | None = None) -> str:
    return MODEL_FORMAT.encode_document(encode_record(record), indent)


def decode_model(text: str, model_class: type[ModelSettings] | None = None) -> FitRecord:
    build = functools.partial(decode_record, model_class=model_class)
    return MODEL_FORMAT.decode_document(text, "this text", build)


def encode_record(record: FitRecord) -> Content:
    estimate = record.estimate
    findings = [{"code": item.code, "message": item.message} for item in estimate.findings]
    start_counts = estimate.start_counts
    return {
        "model": record.settings.kind,
        "settings": encode_settings(record.settings),
        "params": {name: value.tolist() for name, value in estimate.params.items()},
        "fixed": list(record.fixed_names),
        "data": _encode_layout(record.layout) | _encode_training_data(record.data),
        "fit": {
            "log_likelihood": estimate.log_likelihood if record.data.row_count else None,
            "converged": bool(estimate.converged),
            "passes": estimate.pass_count,
            "history": estimate.history.tolist(),
            "collapsed": estimate.collapsed_components,
            "spurious_gain": estimate.spurious_gain,
            **({"findings": findings} if findings else {}),
            **({"starts": _encode_start_counts(start_counts)} if start_counts else {}),
        },
    }


def decode_record(
    content: Content, model_class: type[ModelSettings] | None = None, key: str = ""
) -> FitRecord:
    """Return the record in `content`, or raise a ValueError that names the invalid key.

    Args:
        model_class: Needed for a user's own model.
        key: The key of `content` in an enclosing document.
    """
    validate_model_content(content, key)
    classes = MODELS if model_class is None else {model_class.kind: model_class}
    if content["model"] not in classes:
        raise ValueError(
            f"this version of spark-em has no model {content['model']!r}, which key "
            f'"{join_keys(key, "model")}" names; if it is your own, pass its class to em.load'
        )
    settings_key = join_keys(key, "settings")
    fields_key = join_keys(key, "data.fields")
    with attribute_errors(settings_key):
        settings = classes[content["model"]](**content["settings"])
    reject_non_finite_numbers(encode_settings(settings), settings_key)  # NumPy reads null as NaN.
    with attribute_errors(settings_key, fields_key):
        layout = _decode_layout(content["data"], settings)
        _require_matching_fields(settings, layout.fields)
        model = settings.bind(layout.fields)
        space = to_space(model.constraints(layout.width))

    params_key = join_keys(key, "params")
    stored = content["params"]
    # A name or a shape that does not match may be due to any of the three.
    with attribute_errors(params_key, settings_key, fields_key):
        if missing := [name for name in space if name not in stored]:
            raise ValueError(f"{missing[0]} is missing")
        arrays = {name: _decode_array(name, value) for name, value in stored.items()}
        params = Params(**arrays | space.validate_params({name: arrays[name] for name in space}))
        if isinstance(model, FinalizedParams):
            model.validate_finalized_params(params)
    fit = content["fit"]
    estimate = Estimate(
        params,
        log_likelihood=math.nan if fit["log_likelihood"] is None else fit["log_likelihood"],
        converged=fit["converged"],
        pass_count=fit["passes"],
        history=np.array(fit["history"], float),
        collapsed_components=fit["collapsed"],
        spurious_gain=fit["spurious_gain"],
        findings=tuple(Finding(item["code"], item["message"]) for item in fit.get("findings", ())),
        start_counts=_decode_start_counts(fit["starts"]) if "starts" in fit else None,
    )
    data = _decode_training_data(content["data"])
    record = FitRecord(settings, model, layout, estimate, data, tuple(content["fixed"]))
    validate_record(record, key)
    return record


def _encode_start_counts(counts: StartCounts) -> Content:
    return {"total": counts.total, "successful": counts.successful}


def _decode_start_counts(stored: Content) -> StartCounts:
    return StartCounts(stored["total"], stored["successful"])


def _decode_array(name: str, value: Json) -> Array:
    """Unlike `to_float_array`, reject null, booleans and numbers in strings."""
    array = to_float_array(name, value)
    if np.asarray(value).dtype.kind not in "if":
        raise ValueError(f"{name} must be an array of numbers; got {value!r:.80}")
    return array


def _require_matching_fields(settings: ModelSettings, fields: tuple[Field, ...]) -> None:
    """Require the columns that `settings` select, with as many levels as they declare."""
    stored = set(map(_describe_field, fields))
    for expected in map(_describe_field, settings.select_fields(KnownSchema(fields))):
        if expected not in stored:
            raise ValueError(f"the settings need {expected}")


def _describe_field(field: Field) -> str:
    levels = f" with {len(field.levels):,} levels" if isinstance(field, Coded) else ""
    return f'a {type(field).__name__} field "{field.name}"{levels}'


def _encode_layout(layout: Layout) -> Content:
    return {
        "fields": [_encode_field(field) for field in layout.fields],
        "weights": layout.weights,
        "labels": None if layout.labels is None else _encode_field(layout.labels),
    }


def _decode_layout(content: Content, settings: ModelSettings) -> Layout:
    labels = content["labels"]
    return Layout(
        tuple(map(_decode_field, content["fields"])),
        weights=content["weights"],
        labels=None if labels is None else Category(labels["name"], tuple(labels["levels"])),
        sequences=settings.describe_columns().sequences,
    )


def _encode_field(field: Field) -> Content:
    match field:
        case Numeric():
            return _encode_numeric_field(field)
        case Sparse(name, length):
            return {"name": name, "length": length, "sparse": True}
        case Groups():
            return _encode_coded_field(field) | {"groups": True}
        case Words(allows_empty=True):
            return _encode_coded_field(field) | {"words": True, "allows_empty": True}
        case Words():
            return _encode_coded_field(field) | {"words": True}
        case Category():
            return _encode_coded_field(field)


def _encode_coded_field(field: Coded) -> Content:
    content: Content = {"name": field.name, "levels": field.levels}
    if field.value_type is not None:
        content["value_type"] = field.value_type.kind.value
        if field.value_type.time_zone is not None:
            content["time_zone"] = field.value_type.time_zone
    if field.is_ordered:
        content["ordered"] = True
    return content


def _decode_field(content: Content) -> Field:
    name = content["name"]
    if content.get("sparse"):
        return Sparse(name, content["length"])
    if "levels" not in content:
        return _decode_numeric_field(content)
    levels = tuple(content["levels"])
    if content.get("words"):
        return Words(name, levels, allows_empty=content.get("allows_empty", False))
    value_type = None
    if "value_type" in content:
        value_type = ValueType(ValueKind(content["value_type"]), content.get("time_zone"))
    field_class = Groups if content.get("groups") else Category
    return field_class(
        name, levels, value_type=value_type, is_ordered=content.get("ordered", False)
    )


def _encode_numeric_field(field: Numeric) -> Content:
    content: Content = {"name": field.name, "length": field.length}
    if field.null_infinity_sign:
        content["open_end"] = field.null_infinity_sign
    if field.is_time:
        content["time"] = True
    if field.limits is not None:
        content["limits"] = field.limits
    if (state := field.design_state) is not None:
        content["design"] = {
            "recurrences": [
                {"call": text, "centers": centers, "norms": norms}
                for text, (centers, norms) in state.recurrences.items()
            ],
            "aliased": [{"index": i, "term": name} for i, name in state.aliased_terms.items()],
        }
    return content


def _decode_numeric_field(content: Content) -> Numeric:
    return Numeric(
        content["name"],
        content.get("length"),
        content.get("open_end", 0),
        is_time=content.get("time", False),
        limits=tuple(map(float, content["limits"])) if "limits" in content else None,
        design_state=_decode_design_state(content["design"]) if "design" in content else None,
    )


def _decode_design_state(content: Content) -> DesignState:
    recurrences = {}
    for item in content["recurrences"]:
        centers = tuple(map(float, item["centers"]))
        norms = tuple(map(float, item["norms"]))
        recurrences[item["call"]] = Recurrence(centers, norms)
    return DesignState(recurrences, {item["index"]: item["term"] for item in content["aliased"]})


def _encode_training_data(data: TrainingData) -> Content:
    content: Content = {
        "named": data.has_column_names,
        "supervised": data.is_supervised,
        "rows": data.row_count,
        "weight": data.total_weight,
        "missing": data.missing_counts,
        "checksum": f"{data.checksum:016x}",
    }
    if data.previous_weight:
        content["earlier"] = data.previous_weight
    if data.previous_missing_fractions:
        content["earlier_gaps"] = data.previous_missing_fractions
    if data.batch_id is not None:
        content["batch"] = data.batch_id
    return content


def _decode_training_data(content: Content) -> TrainingData:
    return TrainingData(
        row_count=content["rows"],
        total_weight=content["weight"],
        checksum=int(content["checksum"], 16),
        missing_counts=content["missing"],
        has_column_names=content["named"],
        is_supervised=content["supervised"],
        previous_weight=content.get("earlier", 0.0),
        previous_missing_fractions=tuple(content.get("earlier_gaps", ())),
        batch_id=content.get("batch"),
    )
