"""The types and ranges of a saved model's keys, and the relations between them."""

import re
import sys

from spark_em.core.capabilities import get_component_count
from spark_em.core.fit_record import FitRecord
from spark_em.core.settings import Json
from spark_em.core.values import ValueKind, is_time_zone
from spark_em.persistence.settings import FAMILY_KEYS, MODEL_SCHEMAS
from spark_em.persistence.validation import (
    ANYTHING,
    BOOLEAN,
    OBJECT,
    TEXT,
    Validator,
    allow_null,
    expect_integer,
    expect_list,
    expect_number,
    expect_object,
    expect_value,
    join_keys,
)

_COUNT = expect_integer(0)
_LEVELS = expect_value(
    "a list of distinct strings",
    lambda value: (
        isinstance(value, list) and set(map(type, value)) <= {str} and len(set(value)) == len(value)
    ),
)

_NUMBERS = expect_list(expect_number())

_RECURRENCE = expect_object({"call": TEXT, "centers": _NUMBERS, "norms": _NUMBERS})
_DESIGN = expect_object(
    {
        "recurrences": expect_list(_RECURRENCE),
        "aliased": expect_list(expect_object({"index": _COUNT, "term": TEXT})),
    }
)
_FIELD = expect_object(
    required={"name": TEXT},
    optional={
        "length": allow_null(expect_integer(1)),
        "levels": _LEVELS,
        "open_end": expect_integer(-1, 1),
        "sparse": BOOLEAN,
        "groups": BOOLEAN,
        "value_type": expect_value("a kind of value", lambda value: value in list(ValueKind)),
        "time_zone": expect_value("a time zone", is_time_zone),
        "ordered": BOOLEAN,
        "words": BOOLEAN,
        "allows_empty": BOOLEAN,
        "time": BOOLEAN,
        "limits": _NUMBERS,
        "design": _DESIGN,
    },
)
_DATA = expect_object(
    required={
        "fields": expect_list(_FIELD),
        "weights": allow_null(TEXT),
        "labels": allow_null(expect_object({"name": TEXT, "levels": _LEVELS})),
        "named": BOOLEAN,
        "supervised": BOOLEAN,
        "rows": _COUNT,
        "weight": expect_number(sys.float_info.min),
        "missing": expect_list(_COUNT),
        "checksum": expect_value(
            "16 hexadecimal digits",
            lambda value: isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{16}", value)),
        ),
    },
    optional={
        "earlier": expect_number(0),
        "earlier_gaps": expect_list(expect_number(0, 1)),
        "batch": _COUNT,
    },
)
_FIT = expect_object(
    required={
        "log_likelihood": allow_null(expect_number()),
        "converged": BOOLEAN,
        "passes": _COUNT,
        "history": _NUMBERS,
        "collapsed": expect_list(_COUNT),
        "spurious_gain": expect_number(),
    },
    optional={
        "findings": expect_list(expect_object({"code": TEXT, "message": TEXT})),
        "starts": expect_object({"total": _COUNT, "successful": _COUNT}),
    },
)
_MODEL = expect_object(
    {
        "model": TEXT,
        "settings": OBJECT,
        "params": OBJECT,
        "fixed": expect_list(TEXT),
        "data": _DATA,
        "fit": _FIT,
    }
)


def _validate_families(value: Json, key: str) -> None:
    validate = expect_list(_validate_family) if isinstance(value, list) else _validate_family
    validate(value, key)


def _validate_family(value: Json, key: str) -> None:
    expect_object({"family": TEXT})(value, key)
    kind = value["family"]
    _expect_settings(FAMILY_KEYS.get(kind, ()))(value, key)


#: The settings whose constructors would coerce, or would not inspect, a value of another type.
_SETTING_TYPES: dict[str, Validator] = {
    "family": _validate_families,
    "formula": TEXT,
    "log": BOOLEAN,
    "reml": BOOLEAN,
    "columns": allow_null(expect_list(TEXT)),
    **dict.fromkeys(
        ("column", "counts", "system", "background", "attenuation", "sequence", "order", "related"),
        allow_null(TEXT),
    ),
}


def _expect_settings(names: tuple[str, ...]) -> Validator:
    """A missing setting is an error, because its default would describe another model."""
    return expect_object({name: _SETTING_TYPES.get(name, ANYTHING) for name in names})


def validate_model_content(content: Json, key: str) -> None:
    """Validate each value by itself. `key` is that of `content` in an enclosing document."""
    _MODEL(content, key)
    kind = content["model"]
    if kind in MODEL_SCHEMAS:
        validate_settings = _expect_settings(MODEL_SCHEMAS[kind].keys)
        validate_settings(content["settings"], join_keys(key, "settings"))
    if content["data"]["rows"]:
        expect_number()(content["fit"]["log_likelihood"], join_keys(key, "fit.log_likelihood"))


def validate_record(record: FitRecord, key: str) -> None:
    """Validate the values whose lengths or ranges depend on the columns or on the model."""
    width = record.layout.width
    data = record.data
    has_width = expect_value(f"a list of length {width:,}", lambda value: len(value) == width)
    has_width(data.missing_counts, join_keys(key, "data.missing"))
    if data.previous_missing_fractions:
        has_width(data.previous_missing_fractions, join_keys(key, "data.earlier_gaps"))

    names = list(record.model.constraints(width))
    is_parameter = expect_value(f"one of {names}", names.__contains__)
    expect_list(is_parameter)(list(record.fixed_names), join_keys(key, "fixed"))

    if (component_count := get_component_count(record.model)) is not None:
        are_components = expect_list(expect_integer(0, component_count - 1))
        are_components(record.estimate.collapsed_components, join_keys(key, "fit.collapsed"))
