"""Finding values among the levels of a field, whatever types the two have."""

import functools
import threading
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from spark_em.core.arrays import Array, Mask
from spark_em.core.fields import Category, Coded
from spark_em.core.values import (
    TEXT_TYPE,
    ValueKind,
    ValueType,
    convert_values,
    format_level,
    format_values,
    get_value_type,
)

#: The code of a value that could be a level, and is not.
UNKNOWN_LEVEL = -1.0
#: The code of a value that no level of the field's type can equal.
INCOMPARABLE = -2.0
#: The code of a value that equals several levels, as 7 equals "7" and "007".
AMBIGUOUS = -3.0

#: The spellings by which text can match other text, in order of precedence. Those of "007" and
#: "1.10" are excluded, because codes may differ only in such zeros.
_UNAMBIGUOUS_SPELLINGS = {
    ValueType(ValueKind.NUMBER): r"^-?(0|[1-9]\d*)(\.0+)?$|^0E-\d\d?$",
    ValueType(ValueKind.BOOLEAN): r"(?i)^(true|false)$",
    ValueType(ValueKind.TIMESTAMP, "UTC"): r"^\d{4}-\d\d-\d\d.+(Z|[+-][\d:]+)$",
    ValueType(ValueKind.TIMESTAMP): r"^\d{4}-\d\d-\d\d",
}


class _LevelMatcher:
    """Matches values with the levels of one field, in a time that does not depend on their number.

    It must not refer to the field, whose deletion frees it.
    """

    def __init__(self, field: Coded) -> None:
        self._levels = field.levels
        self._field_type = field.value_type
        self._is_version_1_category = field.value_type is None and type(field) is Category
        self._tables: dict[ValueType, dict[str, float]] = {}
        self._lock = threading.Lock()

    def match_values(self, values: pa.Array) -> Array:
        value_type = get_value_type(values.type)
        field_type = self._field_type or TEXT_TYPE
        if field_type == value_type == TEXT_TYPE:
            return self._match_text(format_values(values))
        if self._field_type is None and value_type.kind == ValueKind.DURATION:
            # Format version 1 stored a duration as its number of ticks.
            return self.match_values(values.cast(pa.int64()))

        common_type = value_type if field_type == TEXT_TYPE else field_type
        codes = self._find_codes(convert_values(values, common_type), common_type, INCOMPARABLE)
        if not self._get_table(common_type):
            codes[:] = INCOMPARABLE
        codes[values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)] = np.nan
        if pa.types.is_floating(values.type):
            # A float this large may be a level that was rounded, as pandas does to hold a null.
            numbers = values.to_numpy(zero_copy_only=False)
            is_inexact = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
            codes[is_inexact & (codes == UNKNOWN_LEVEL)] = INCOMPARABLE
        return codes

    def match_formatted(self, levels: Sequence[str], value_type: ValueType) -> Array:
        """Match the canonical text of values of `value_type`."""
        text = pa.array(levels, pa.string())
        if value_type == TEXT_TYPE:
            return self._match_text(text)
        return self._find_codes(text, value_type, np.nan)

    def _match_text(self, text: pa.Array) -> Array:
        """Match text exactly or, if all levels spell values of one type, by the value it spells."""
        codes = self._find_codes(text, TEXT_TYPE, np.nan)
        indices = np.flatnonzero(codes == UNKNOWN_LEVEL)
        for value_type in self._spelled_types if len(indices) else []:
            is_spelled = _match_spelling(text.take(indices), value_type)
            is_spelled |= self._accepts_any_spelling(value_type)
            converted = convert_values(text.take(indices[is_spelled]), value_type)
            codes[indices[is_spelled]] = self._find_codes(converted, value_type, UNKNOWN_LEVEL)
            indices = indices[~is_spelled]
        return codes

    @functools.cached_property
    def _spelled_types(self) -> list[ValueType]:
        """The types of which the levels spell distinct values."""
        levels = pa.array(self._levels, pa.string())
        return [
            value_type
            for value_type in _UNAMBIGUOUS_SPELLINGS
            if self._accepts_any_spelling(value_type) or _match_spelling(levels, value_type).all()
            if len(self._get_table(value_type)) == len(levels)
        ]

    def _accepts_any_spelling(self, value_type: ValueType) -> bool:
        """In format version 1, the command read categories as numbers: "01234" became "1234"."""
        return self._is_version_1_category and value_type.kind == ValueKind.NUMBER

    def _find_codes(self, text: pa.Array, value_type: ValueType, null_code: float) -> Array:
        table = self._get_table(value_type)
        codes = [
            null_code if key is None else table.get(key, UNKNOWN_LEVEL) for key in text.to_pylist()
        ]
        return np.array(codes, float)

    def _get_table(self, value_type: ValueType) -> dict[str, float]:
        with self._lock:
            if value_type not in self._tables:
                self._tables[value_type] = self._build_table(value_type)
            return self._tables[value_type]

    def _build_table(self, value_type: ValueType) -> dict[str, float]:
        """Return the code for the canonical text of each level that is a value of `value_type`."""
        if value_type in (self._field_type, TEXT_TYPE):
            return dict(zip(self._levels, range(len(self._levels)), strict=True))
        keys = convert_values(pa.array(self._levels, pa.string()), value_type).to_pylist()
        table: dict[str, float] = {}
        for index, key in enumerate(keys):
            if key is not None:
                table[key] = AMBIGUOUS if key in table else index
        if self._field_type is None:  # Format version 1 matched the level of the same text.
            table |= {key: index for index, key in enumerate(keys) if key == self._levels[index]}
        return table


#: The matcher of each live field, by its `id`: to compare two fields reads all their levels.
_MATCHERS: dict[int, _LevelMatcher] = {}


def _get_matcher(field: Coded) -> _LevelMatcher:
    if id(field) not in _MATCHERS:
        _MATCHERS.setdefault(id(field), _LevelMatcher(field))
        weakref.finalize(field, _MATCHERS.pop, id(field), None)
    return _MATCHERS[id(field)]


def match_levels(values: pa.Array, field: Coded) -> Array:
    """Return each value's index in `field.levels`, NaN for null, or one of the negative codes."""
    if isinstance(values.type, pa.BaseExtensionType):  # Arrow cannot hash these.
        values = format_values(values)
    encoded = values.dictionary_encode()
    codes = np.append(_get_matcher(field).match_values(encoded.dictionary), np.nan)
    return codes[encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()]


def find_level_index(value: object, field: Coded) -> int | None:
    """Return the index of the level that a Python value equals, or None."""
    [code] = match_levels(pa.array([format_level(value)]), field)
    return int(code) if code >= 0 else None


def match_field_levels(field: Coded, other: Coded) -> Array:
    """Return the index of each level of `field` in `other.levels`, or a negative code."""
    return _get_matcher(other).match_formatted(field.levels, field.value_type or TEXT_TYPE)


def sort_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """Return the levels in numerical order if all are numbers, and otherwise in text order."""
    in_text_order = sorted(levels)
    try:
        return tuple(sorted(in_text_order, key=float))
    except ValueError:
        return tuple(in_text_order)


def _match_spelling(text: pa.Array, value_type: ValueType) -> Mask:
    is_match = pc.match_substring_regex(text, _UNAMBIGUOUS_SPELLINGS[value_type])
    return is_match.to_numpy(zero_copy_only=False)
