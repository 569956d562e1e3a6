"""Conversions between versions of the model format. They read and write only stored keys."""

import json
from collections.abc import Callable

from spark_em.core.settings import Json
from spark_em.persistence.documents import Content

#: For each kind of model or family, the settings that version 3 added, with the values that
#: describe a model of version 2.
V3_SETTING_DEFAULTS: dict[str, Content] = {
    "gaussian-mixture": {"min_variance": None, "rank": None},
    "bayesian-gaussian-mixture": {"min_variance": None},
    "gaussian": {"min_variance": None, "rank": None},
}


def migrate_v1_to_v2(content: Content) -> Content:
    """Keep the meaning of formulas. The keys that version 2 adds are omitted at their defaults.

    Version 1 took the quoted column name `1` for the intercept, and did not read that column.
    """
    match content:
        case {"settings": settings, "data": {"fields": [*fields]}} if not any(
            isinstance(field, dict) and field.get("name") == "1" for field in fields
        ):
            text = json.dumps(settings)
            return {**content, "settings": json.loads(text, object_hook=_unquote_intercept)}
    return content


def _unquote_intercept(settings: Content) -> Content:
    if isinstance(formula := settings.get("formula"), str):
        return {**settings, "formula": formula.replace("`1`", "1")}
    return settings


def migrate_v2_to_v3(content: Content) -> Content:
    """Add the settings of `V3_SETTING_DEFAULTS`, to the model and to each of its families."""
    match content:
        case {"model": str(kind), "settings": dict(settings)}:
            return {**content, "settings": _convert_settings(kind, settings, _add_defaults)}
    return content


def remove_v3_defaults(kind: str, settings: Content) -> Content:
    """Return stored `settings` as version 2 wrote them, unless they use a newer setting.

    A checkpoint holds only their digest, which no migration can convert.
    """
    return _convert_settings(kind, settings, _remove_defaults)


def _add_defaults(settings: Content, defaults: Content) -> Content:
    return settings | {key: value for key, value in defaults.items() if key not in settings}


def _remove_defaults(settings: Content, defaults: Content) -> Content:
    return {key: value for key, value in settings.items() if (key, value) not in defaults.items()}


def _convert_settings(
    kind: str, settings: Content, convert: Callable[[Content, Content], Content]
) -> Content:
    """Call `convert` on the settings of a model and of its nested families, with their defaults."""

    def convert_families(value: Json) -> Json:
        match value:
            case {"family": str(family_kind)}:
                return _convert_settings(family_kind, value, convert)
            case [*items]:
                return [convert_families(item) for item in items]
        return value

    nested = {key: convert_families(value) for key, value in settings.items()}
    return convert(nested, V3_SETTING_DEFAULTS.get(kind, {}))
