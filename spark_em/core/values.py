"""The canonical text of a value. Two levels, groups, keys or ids are equal if their texts are.

A number has no exponent and no trailing zeros. A time is the local time in its column's zone, and
midnight is the date alone. Text is its own canonical text.
"""

import datetime
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

#: An integer that is already in its canonical form.
_CANONICAL_INTEGER = r"^(0|-?[1-9]\d*)$"
#: The exponent has the 3 digits of a float64 at most, which bounds the length of the result.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|-?inf", re.IGNORECASE | re.ASCII)
_TIMESTAMP = re.compile(
    r"(?P<seconds>\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?)?)(?P<fraction>\.\d+)?"
    r" ?(?P<offset>Z|[+-]\d\d(:?\d\d)?)?"
)
_TIME_OF_DAY = re.compile(r"\d\d:\d\d:\d\d(\.\d+)?")
#: Java's spellings of a fixed offset, such as GMT+8, which Spark passes on to Arrow.
_FIXED_OFFSET = re.compile(r"(?:UTC?|GMT)?([+-])(\d\d?):?(\d\d)?")
_BOOLEANS = {"true": "true", "1": "true", "false": "false", "0": "false"}
_FRACTION_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}


class ValueKind(StrEnum):
    TEXT = "text"
    NUMBER = "number"
    BOOLEAN = "boolean"
    TIMESTAMP = "timestamp"
    TIME_OF_DAY = "time-of-day"
    DURATION = "duration"


@dataclass(frozen=True)
class ValueType:
    """What a column's values mean, whatever their width, scale or unit. A date is a TIMESTAMP."""

    kind: ValueKind
    time_zone: str | None = None


TEXT_TYPE = ValueType(ValueKind.TEXT)


def get_value_type(data_type: pa.DataType) -> ValueType:
    types = pa.types
    if types.is_dictionary(data_type):
        return get_value_type(data_type.value_type)
    if types.is_timestamp(data_type):
        return ValueType(ValueKind.TIMESTAMP, data_type.tz and _normalize_time_zone(data_type.tz))
    predicates = {
        ValueKind.NUMBER: (types.is_integer, types.is_floating, types.is_decimal),
        ValueKind.BOOLEAN: (types.is_boolean,),
        ValueKind.TIMESTAMP: (types.is_date,),
        ValueKind.TIME_OF_DAY: (types.is_time,),
        ValueKind.DURATION: (types.is_duration,),
    }
    for kind, kind_predicates in predicates.items():
        if any(predicate(data_type) for predicate in kind_predicates):
            return ValueType(kind)
    return TEXT_TYPE


def is_time_zone(name: object) -> bool:
    """Return whether `name` is a time zone that Arrow knows, or a UTC offset."""
    try:
        pc.local_timestamp(pa.scalar(0, pa.timestamp("s", name)))
    except pa.ArrowInvalid, TypeError:
        return False
    return bool(name)


def format_values(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the canonical text of each value, with null for null and NaN."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    return convert_values(values, get_value_type(values.type))


def convert_values(values: pa.Array, target: ValueType) -> pa.Array:
    """Return the canonical text that `values` would have in a column of the type `target`.

    The result is null where no value of that type is equal. Times with zones are compared as
    instants, and a time without a zone is compared with the other's local time.
    """
    if pa.types.is_dictionary(values.type):
        return convert_values(values.dictionary, target).take(values.indices)
    kind = get_value_type(values.type).kind
    if kind == target.kind:
        return _format_array(values, target.time_zone)
    if (kind, target.kind) == (ValueKind.BOOLEAN, ValueKind.NUMBER):
        return format_values(values.cast(pa.int8()))
    if kind == ValueKind.TEXT or target.kind in (ValueKind.TEXT, ValueKind.BOOLEAN):
        return _parse_text(format_values(values), target)
    return pa.nulls(len(values), pa.string())


def format_level(value: object) -> str:
    """Return the canonical text of a Python value. A time with a zone keeps its UTC offset."""
    if isinstance(value, np.ndarray):
        value = value[()]
    match value:
        case bool() | np.bool_():
            return str(value).lower()
        case str() | int():
            return str(value)
        case float() | np.floating():
            return _format_float(value) or str(value)
        case Decimal():
            return _parse_number(str(value)) or str(value)
        case datetime.datetime() if value.tzinfo is not None:
            return value.isoformat(" ")
        case datetime.datetime() | np.datetime64():
            text = pa.array([str(value)])
            return _parse_text(text, ValueType(ValueKind.TIMESTAMP))[0].as_py() or str(value)
        case datetime.time() | datetime.timedelta() | np.timedelta64():
            return str(format_values(pa.array([value]))[0])
        case pa.Scalar():
            return str(format_values(pa.repeat(value, 1))[0])
    return str(value)


def _format_array(values: pa.Array, time_zone: str | None) -> pa.Array:
    data_type = values.type
    if isinstance(data_type, pa.UuidType):
        return _map_distinct(values.storage, _format_uuid)
    if isinstance(data_type, pa.BaseExtensionType):
        return format_values(values.storage)
    if pa.types.is_floating(data_type):
        return _format_floats(values.to_numpy(zero_copy_only=False))
    if pa.types.is_decimal(data_type):
        return _format_numbers(values.cast(pa.string()))
    if pa.types.is_timestamp(data_type):
        return _format_timestamps(values, time_zone)
    if pa.types.is_time(data_type):
        return _trim_fractions(values.cast(pa.string()))
    if pa.types.is_duration(data_type):
        digits = _FRACTION_DIGITS[data_type.unit]
        ticks = values.cast(pa.int64())
        return _map_distinct(ticks, lambda count: f"{_parse_number(f'{count}e-{digits}')} s")
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:  # Binary values that are not UTF-8.
        return _map_distinct(values, _decode_bytes)


def _format_uuid(content: bytes) -> str:
    return str(uuid.UUID(bytes=content))


def _decode_bytes(content: bytes) -> str:
    return content.decode(errors="backslashreplace")


def _format_floats(numbers: np.ndarray) -> pa.Array:
    is_int64 = (np.abs(numbers) < np.float64(2**63)) & (np.rint(numbers) == numbers)
    text = pa.array(np.where(is_int64, numbers, 0).astype(np.int64)).cast(pa.string())
    others = pa.array(map(_format_float, numbers[~is_int64]), pa.string())
    return pc.replace_with_mask(text, pa.array(~is_int64), others)


def _format_float(number: float | np.floating) -> str | None:
    """Return an integer exactly, and any other number with the fewest digits of its own type."""
    return str(int(number)) if number.is_integer() else _parse_number(str(number))


def _format_numbers(text: pa.Array) -> pa.Array:
    """Return the canonical text of the numbers that `text` spells, and null for other text."""
    trimmed = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")
    is_canonical = pc.match_substring_regex(trimmed, _CANONICAL_INTEGER)
    others = _map_distinct(pc.if_else(is_canonical, None, text), _parse_number)
    return pc.if_else(is_canonical, trimmed, others)


def _parse_number(text: str) -> str | None:
    if not _NUMBER.fullmatch(text.strip()):
        return None
    number = Decimal(text)
    if number.is_infinite():
        return str(float(number))
    digits = f"{number:f}" if number else "0"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _format_timestamps(values: pa.Array, time_zone: str | None) -> pa.Array:
    """Return the local times in `time_zone` or, if that is None, in the zone of `values`."""
    if values.type.tz is None:
        return _trim_timestamps(values.cast(pa.string()))
    zone = time_zone or _normalize_time_zone(values.type.tz)
    instants = values.cast(pa.timestamp(values.type.unit, zone))
    local_times = pc.local_timestamp(instants)
    text = _trim_timestamps(local_times.cast(pa.string()))
    if time_zone is None:
        return text
    # When clocks are set back, local times repeat. The later instant keeps its UTC offset.
    is_first = pc.equal(pc.assume_timezone(local_times, zone, ambiguous="earliest"), instants)
    offsets = pc.strftime(pc.if_else(is_first, None, instants), "%z")
    repeated = pc.binary_join_element_wise(_trim_fractions(local_times.cast("string")), offsets, "")
    return pc.coalesce(repeated, text)


def _trim_fractions(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0*$", r"\1")


def _trim_timestamps(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(_trim_fractions(text), " 00:00:00$", "")


def _parse_text(text: pa.Array, target: ValueType) -> pa.Array:
    match target.kind:
        case ValueKind.NUMBER:
            return _format_numbers(text)
        case ValueKind.BOOLEAN:
            return _map_distinct(text, _parse_boolean)
        case ValueKind.TIMESTAMP:
            return _parse_timestamps(text, target.time_zone)
        case ValueKind.TIME_OF_DAY:
            is_valid = pc.match_substring_regex(text, f"^{_TIME_OF_DAY.pattern}$")
            return pc.if_else(is_valid, _trim_fractions(text), None)
        case ValueKind.DURATION:
            return pc.if_else(pc.ends_with(text, " s"), text, None)
        case ValueKind.TEXT:
            return text


def _parse_boolean(text: str) -> str | None:
    return _BOOLEANS.get(text.strip().lower())


def _parse_timestamps(text: pa.Array, time_zone: str | None) -> pa.Array:
    """Return the canonical text of ISO 8601 dates and times, and null for other text."""
    encoded = text.dictionary_encode()
    parsed = [_split_timestamp(element) for element in encoded.dictionary.to_pylist()]
    times = [time for time, _ in parsed]
    local_times = [time and time.replace(tzinfo=None) for time in times]
    seconds = format_values(pa.array(local_times, pa.timestamp("s")))
    if time_zone is not None:
        instants = [time if time and time.tzinfo else None for time in times]
        converted = _format_timestamps(pa.array(instants, pa.timestamp("s", "UTC")), time_zone)
        seconds = pc.coalesce(converted, seconds)
    # No unit of Arrow has both nanoseconds and all years, so the fractions stay text.
    results = [
        f"{whole[:10]}{whole[10:19] or ' 00:00:00'}{fraction}{whole[19:]}" if fraction else whole
        for whole, (_, fraction) in zip(seconds.to_pylist(), parsed, strict=True)
    ]
    return pa.array(results, pa.string()).take(encoded.indices)


def _split_timestamp(text: str) -> tuple[datetime.datetime | None, str]:
    """Return the time in whole seconds, or None if `text` is no time, and the trimmed fraction."""
    if not (parts := _TIMESTAMP.fullmatch(text.strip())):
        return None, ""
    has_time = len(parts["seconds"]) > len("YYYY-MM-DD")
    if not has_time and (parts["offset"] or parts["fraction"]):
        return None, ""
    try:
        time = datetime.datetime.fromisoformat(parts["seconds"] + (parts["offset"] or ""))
    except ValueError:
        return None, ""
    return time, (parts["fraction"] or "").rstrip("0").removesuffix(".")


def _normalize_time_zone(name: str) -> str:
    if parts := _FIXED_OFFSET.fullmatch(name):
        sign, hours, minutes = parts.groups("00")
        return f"{sign}{hours:0>2}:{minutes}"
    return "UTC" if name == "Z" else name


def _map_distinct[Value](values: pa.Array, function: Callable[[Value], str | None]) -> pa.Array:
    """Apply `function` once to each distinct value that is not null."""
    encoded = values.dictionary_encode()
    results = pa.array(map(function, encoded.dictionary.to_pylist()), pa.string())
    return results.take(encoded.indices)
