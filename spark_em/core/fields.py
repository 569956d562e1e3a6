"""The types of column that a model can read."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from spark_em.core.design_state import DesignState
from spark_em.core.values import ValueType


@dataclass(frozen=True)
class Numeric:
    """A column of numbers or, with a `length`, of arrays or vectors of numbers.

    Attributes:
        null_infinity_sign: -1 for a lower bound, where -inf means null; 1 for an upper bound,
            where +inf does; 0 if no infinity is valid.
        is_time: Whether it holds dates, timestamps or durations, which are read as days.
        limits: For a censored or truncated response, those of its limits that are numbers. It
            is compared with them, and with the columns of bounds, at its own precision.
        design_state: For the response of a fitted regression, what its formula has learned.
    """

    name: str
    length: int | None = None
    null_infinity_sign: int = 0
    is_time: bool = field(default=False, compare=False, kw_only=True)
    limits: tuple[float, ...] | None = field(default=None, compare=False, kw_only=True)
    design_state: DesignState | None = field(default=None, compare=False, kw_only=True)

    @property
    def width(self) -> int:
        """The number of values that the column adds to a row of a block."""
        return 1 if self.length is None else self.length

    @property
    def feature_names(self) -> list[str]:
        if self.length is None:
            return [self.name]
        return [f"{self.name}[{index}]" for index in range(self.length)]


@dataclass(frozen=True)
class _SingleValue:
    name: str

    width: ClassVar[int] = 1

    @property
    def feature_names(self) -> list[str]:
        return [self.name]


@dataclass(frozen=True)
class Coded(_SingleValue):
    """A column whose values are encoded as their indices in `levels`.

    Attributes:
        levels: The canonical text of the values; see `core.values`.
        value_type: The type of the fitted column. Format version 1 did not store it.
        is_ordered: Whether the column declares that the order of `levels` is a ranking.
    """

    levels: tuple[str, ...] = field(hash=False)
    value_type: ValueType | None = field(default=None, compare=False, kw_only=True)
    is_ordered: bool = field(default=False, compare=False, kw_only=True)


class Category(Coded):
    """A categorical column. A value that is not among the levels is an error."""


class Groups(Category):
    """A column of group ids. An id that is not among the levels is encoded as -1."""


@dataclass(frozen=True)
class Words(Coded):
    """A column of sentences. The value is the length; the entries are word indices, or -1.

    Attributes:
        allows_empty: Whether a sentence without words is an observation, and not a missing value.
    """

    allows_empty: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Sparse(_SingleValue):
    """A column of long vectors. The value is the total; the entries are indices and values."""

    length: int


Field = Numeric | Category | Sparse | Words


def list_feature_names(fields: Sequence[Field]) -> list[str]:
    """Return a name for each value of a row."""
    return [name for column in fields for name in column.feature_names]


def attach_design_states(
    fields: Sequence[Field], states: Mapping[str, DesignState]
) -> tuple[Field, ...]:
    """Return `fields` with each of `states` on the numeric field that its key names."""
    return tuple(
        replace(column, design_state=states.get(column.name))
        if isinstance(column, Numeric)
        else column
        for column in fields
    )


def find_value_indices(selected: Sequence[Field], fields: Sequence[Field]) -> list[int]:
    """Return the indices of the `selected` fields' values in a row of all `fields`."""
    ends = dict(zip(fields, itertools.accumulate(column.width for column in fields), strict=True))
    return [
        index for column in selected for index in range(ends[column] - column.width, ends[column])
    ]
