"""Params with their getters and setters, generated from declarations and dataclass fields."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Self

from pyspark.ml.param import Param, Params, TypeConverters

from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.core.model import ModelSettings
from spark_em.core.settings import Json, list_settings
from spark_em.persistence.settings import encode_settings

type Converter = Callable[[Json], object]

_CONVERTERS: dict[object, Converter] = {int: TypeConverters.toInt, float: TypeConverters.toFloat}


class ParamDeclaration(NamedTuple):
    """The definition of a Param. A `default` of None means that it has none."""

    description: str
    default: Json
    converter: Converter


class DeclaredParams(Params):
    """A subclass gets a Param, `getX` and `setX` for each of its `param_declarations`.

    Values are held as JSON's types, so that every stage can be saved.
    """

    param_declarations: ClassVar[Mapping[str, ParamDeclaration]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, declaration in vars(cls).get("param_declarations", {}).items():
            cls._define_param(name, declaration)

    def __init__(self, **values: object) -> None:
        super().__init__()
        for base in reversed(type(self).__mro__):
            for name, declaration in vars(base).get("param_declarations", {}).items():
                if declaration.default is not None:
                    self._setDefault(**{name: declaration.default})
        self.setParams(**values)

    def setParams(self, **values: object) -> Self:
        """Set Params by name. The value None clears a Param."""
        if unknown := [name for name in values if not self.hasParam(name)]:
            known = [param.name for param in self.params]
            raise SettingError(
                f"{type(self).__name__} has no Param {format_names(unknown)}, "
                f"only {format_names(known, len(known))}"
            )
        for name, value in values.items():
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: encode_settings(value)})
        return self

    def _get_value(self, name: str) -> Json:
        """Return the value or default of a Param, or None if it has neither."""
        return self.getOrDefault(name) if self.isDefined(name) else None

    @classmethod
    def _define_param(cls, name: str, declaration: ParamDeclaration) -> None:
        def get_param(self: DeclaredParams) -> Json:
            return self.getOrDefault(name)

        def set_param(self: DeclaredParams, value: object) -> DeclaredParams:
            return self.setParams(**{name: value})

        suffix = name[0].upper() + name[1:]
        param = Param(Params._dummy(), name, declaration.description, declaration.converter)
        setattr(cls, name, param)
        setattr(cls, f"get{suffix}", get_param)
        setattr(cls, f"set{suffix}", set_param)


def get_explicit_values(stage: Params) -> dict[str, Json]:
    """Return the values of the Params that were set, without the defaults."""
    return {param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)}


def to_camel_case(name: str) -> str:
    first_word, *other_words = name.split("_")
    return first_word + "".join(word.capitalize() for word in other_words)


def format_output_param(output: str) -> str:
    """Return the name of the Param that names an output's column, such as `logDensityCol`."""
    return f"{to_camel_case(output)}Col"


def declare_model_params(
    settings_class: type[ModelSettings], defaults: Mapping[str, object]
) -> dict[str, ParamDeclaration]:
    """Return a Param for each setting and each output. `defaults` override those of the fields."""
    declarations = {}
    for setting in list_settings(settings_class):
        default = defaults.get(setting.name, setting.default)
        scalar_type = None if "nargs" in setting.metadata else setting.metadata.get("type")
        declarations[to_camel_case(setting.name)] = ParamDeclaration(
            description=setting.metadata.get("help") or setting.name,
            default=None if default is dataclasses.MISSING else encode_settings(default),
            converter=_CONVERTERS.get(scalar_type, TypeConverters.identity),
        )
    for output in settings_class.outputs:
        # MLlib has no such column, so it is added only on request or if there is no other output.
        is_optional = output == "log_density" and len(settings_class.outputs) > 1
        declarations[format_output_param(output)] = ParamDeclaration(
            description=f"the output column of {output.replace('_', ' ')}; empty for none",
            default="" if is_optional else to_camel_case(output),
            converter=TypeConverters.toString,
        )
    return declarations
