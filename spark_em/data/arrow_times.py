"""The times in an Arrow column, as a float64 and the remainder that its rounding loses.

Seconds since 1970 in a float64 have a resolution of 238 ns, and integers near 1.7e18 one of 256.
The pair is exact, and sorts as the times do.
"""

from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy import pyarrow.compute as pc

from spark_em.core.arrays import Array
from spark_em.data.arrow_columns import is_number_type
from spark_em.data.times import TimeType, compute_times

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MILLISECONDS_PER_DAY = 86_400_000
#: A 64-bit integer that is a multiple of 2¹¹ is exact in a float64, which has 53 bits.
_EXACT_INTEGER_MULTIPLE = 1 << 11
#: Databases export UTC times with this suffix, which ISO 8601 writes as Z.
_UTC_SUFFIX_PATTERN = r"\s*(UTC|GMT)$"


class ExactTimes(NamedTuple):
    """Each time is the sum of its two elements. NaN stands for null and for invalid text."""

    rounded: Array
    remainders: Array


@dataclass(frozen=True)
class _ArrowTimeColumn:
    """A `TimeColumn` in memory. Null becomes NaN, and a duration counts as a timestamp."""

    column: pa.ChunkedArray

    @property
    def time_type(self) -> TimeType | None:
        data_type = self.column.type
        if pa.types.is_date(data_type):
            return TimeType.DATE
        if _has_ticks(data_type):
            return TimeType.TIMESTAMP
        if data_type in (pa.string(), pa.large_string(), pa.string_view()):
            return TimeType.TEXT
        if is_number_type(data_type) or pa.types.is_null(data_type):
            return TimeType.NUMBER
        return None

    @property
    def type_name(self) -> str:
        return str(self.column.type)

    @property
    def ticks_per_second(self) -> float:
        return _TICKS_PER_SECOND[self.column.type.unit]

    def parse_text(self) -> Array:
        return parse_times(self.column).rounded

    def count_ticks(self) -> Array:
        return self.column.cast(pa.int64()).to_numpy()

    def count_days(self) -> Array:
        milliseconds = self.column.cast(pa.timestamp("ms")).cast(pa.int64())
        return milliseconds.to_numpy() / _MILLISECONDS_PER_DAY

    def to_floats(self) -> Array:
        return self.column.cast(pa.float64(), safe=False).to_numpy()


def round_times(column: pa.ChunkedArray, name: str) -> Array:
    """Return `compute_times` of the order column `name`."""
    return compute_times(_ArrowTimeColumn(column), name)


def compute_remainders(column: pa.ChunkedArray, rounded: Array) -> Array:
    """Return the exact times in `column` minus their `rounded` values."""
    data_type = column.type
    if _ArrowTimeColumn(column).time_type is TimeType.TEXT:
        return parse_times(column).remainders
    if _has_ticks(data_type):
        ticks_per_second = _TICKS_PER_SECOND[data_type.unit]
        ticks = column.cast(pa.int64()).fill_null(0).to_numpy()
        seconds, extra_ticks = np.divmod(ticks, ticks_per_second)
        return ((seconds - rounded) * ticks_per_second + extra_ticks) / ticks_per_second
    if data_type in (pa.int64(), pa.uint64()):
        integers = column.fill_null(0).to_numpy()
        low_bits = integers % _EXACT_INTEGER_MULTIPLE
        return (integers - low_bits) - rounded + low_bits
    if pa.types.is_decimal(data_type):
        pairs = zip(column.fill_null(0).to_pylist(), rounded.tolist(), strict=True)
        return np.array([float(exact - Decimal(value)) for exact, value in pairs])
    return np.zeros(len(column))


def parse_times(text: pa.Array | pa.ChunkedArray) -> ExactTimes:
    """Return ISO 8601 text as seconds since 1970. A time without an offset is in UTC."""
    iso_text = pc.replace_substring_regex(text.cast(pa.large_string()), _UTC_SUFFIX_PATTERN, "Z")
    parsed = pd.to_datetime(iso_text.to_pandas(), errors="coerce", format="ISO8601", utc=True)
    # The unit of `parsed` depends on all its rows, so it must not affect the rounding.
    microseconds = pa.chunked_array([pa.array(parsed.dt.as_unit("us"))])
    rounded = round_times(microseconds, "")
    return ExactTimes(rounded, compute_remainders(pa.chunked_array([pa.array(parsed)]), rounded))


def _has_ticks(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) or pa.types.is_duration(data_type)
