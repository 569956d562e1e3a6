"""The time and the bucket of each step of a sequence, in memory and on Spark.

A sequence of more than BUCKET_STEPS steps is divided by time into buckets, so that many tasks can
share it. Times and buckets depend only on the content of the rows. Both rules are written here,
over the primitives of `TimeColumn` and `Arithmetic`, which compute on arrays in memory and build
expressions on Spark. The times here are rounded to float64; `arrow_times` has their remainders.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol, Self

from spark_em.core.errors import DataError

#: The mean number of steps in a bucket. Fewer gives more parallelism, but more short segments.
BUCKET_STEPS = 1 << 16
#: The bucket of every step of a sequence that has at most BUCKET_STEPS steps.
NO_BUCKET = -1
#: The columns that are appended to sorted rows: seconds or plain numbers, and bucket indices.
TIME_COLUMN = "<time>"
BUCKET_COLUMN = "<bucket>"
TIME_HINT = "each row needs a number, a date or an ISO 8601 time"

_SECONDS_PER_DAY = 86_400
#: Just below 1, so that a sequence's last step falls into its last bucket and not after it.
_MAX_FRACTION = 1 - 1e-9


class Numbers(Protocol):
    """A NumPy array or a Spark column of numbers."""

    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...
    def __truediv__(self, other: float, /) -> Self: ...


class TimeType(Enum):
    NUMBER = auto()
    DATE = auto()
    TIMESTAMP = auto()
    TEXT = auto()


class TimeColumn[Values: Numbers](Protocol):
    """The order column of a table."""

    @property
    def time_type(self) -> TimeType | None:
        """None if the column's type cannot order a sequence."""

    @property
    def type_name(self) -> str: ...

    @property
    def ticks_per_second(self) -> float:
        """The resolution of a TIMESTAMP column."""

    def parse_text(self) -> Values:
        """Return a TEXT column as seconds since 1970, by `arrow_times.parse_times`."""

    def count_ticks(self) -> Values:
        """Return a TIMESTAMP column as ticks since 1970."""

    def count_days(self) -> Values:
        """Return a DATE column as days since 1970."""

    def to_floats(self) -> Values:
        """Return a NUMBER column as float64."""


@dataclass(frozen=True)
class Arithmetic[Values: Numbers]:
    """The elementwise functions that have no operator. `divide` does not fail on zero or NaN."""

    divide: Callable[[Values, Values], Values]
    minimum: Callable[[Values, float], Values]
    floor: Callable[[Values], Values]
    ceil: Callable[[Values], Values]


def compute_times[Values: Numbers](column: TimeColumn[Values], name: str) -> Values:
    """Return numbers as they are, and dates, timestamps and their text as seconds since 1970."""
    match column.time_type:
        case TimeType.NUMBER:
            return column.to_floats()
        case TimeType.DATE:
            return column.count_days() * _SECONDS_PER_DAY
        case TimeType.TIMESTAMP:
            return column.count_ticks() / column.ticks_per_second
        case TimeType.TEXT:
            return column.parse_text()
        case None:
            raise DataError(f'column "{name}" holds {column.type_name}; {TIME_HINT}')


def compute_buckets[Values: Numbers](
    times: Values,
    first_time: Values,
    last_time: Values,
    step_count: Values,
    arithmetic: Arithmetic[Values],
) -> Values:
    """Return each step's bucket: one of equal intervals between its sequence's end times."""
    fractions = arithmetic.divide(times - first_time, last_time - first_time)
    bucket_count = arithmetic.ceil(step_count / BUCKET_STEPS)
    return arithmetic.floor(arithmetic.minimum(fractions, _MAX_FRACTION) * bucket_count)
