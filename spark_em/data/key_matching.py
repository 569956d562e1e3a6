"""Matching the keys of a table of models with those of the data, whatever types the two have."""

from dataclasses import dataclass

import pyarrow as pa
lazy import pyarrow.compute as pc

from spark_em.core.errors import DataError
from spark_em.core.values import TEXT_TYPE, ValueKind, ValueType, convert_values
from spark_em.data.source import Source


@dataclass(frozen=True)
class KeyConverter:
    """Converts the key column `name` of either table to its canonical text in `common_type`."""

    name: str
    common_type: ValueType

    def convert_keys(self, values: pa.Array) -> pa.Array:
        if pa.types.is_null(values.type):
            return values.cast(pa.string())
        text = convert_values(values, self.common_type)
        is_incomparable = pc.and_not(text.is_null(), values.is_null(nan_is_null=True))
        if len(incomparable := values.filter(is_incomparable)):
            raise DataError(
                f'the key "{self.name}" is "{incomparable[0]}" in one table and a '
                f"{self.common_type.kind} in the other; cast both columns to one type"
            )
        return text


def build_key_converter(name: str, models: Source, data: Source) -> KeyConverter | None:
    """Return the converter of a key column, or None if it has the same type in both tables."""
    model_type = models.get_arrow_type(name)
    data_type = data.get_arrow_type(name)
    if model_type == data_type:
        return None
    value_types = [models.get_value_type(name), data.get_value_type(name)]
    typed = [value_type for value_type in value_types if value_type != TEXT_TYPE]
    kinds = {value_type.kind for value_type in typed}
    if kinds == {ValueKind.BOOLEAN, ValueKind.NUMBER}:
        return KeyConverter(name, ValueType(ValueKind.NUMBER))
    if len(kinds) > 1 or pa.types.is_nested(model_type) or pa.types.is_nested(data_type):
        raise DataError(
            f'the key "{name}" holds {model_type} in the models and {data_type} in the data, '
            "which cannot be compared; cast both columns to one type"
        )
    converter = KeyConverter(name, typed[0] if typed else TEXT_TYPE)
    if len(typed) == 1:  # Spark is lazy, so one value of the text is validated now.
        text_source = models if value_types[0] == TEXT_TYPE else data
        converter.convert_keys(pa.array([text_source.get_first_value(name)]))
    return converter
