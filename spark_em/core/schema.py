"""What a model may ask about a table before any row is encoded, and what it declares in turn."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from spark_em.core.fields import Category, Coded, Field, Groups, Numeric, Sparse, Words
from spark_em.core.sequences import SequenceSpec


@dataclass(frozen=True)
class ColumnUsage:
    """How settings refer to columns. File readers need this before a schema exists.

    Attributes:
        names: The columns that the settings name, including those of `sequences`.
        includes_others: Whether the model also reads every column that is not named.
        categorical: Named columns that are categories even if they look numeric.
        others_are_categorical: The same, for the columns that are not named.
        has_numeric_levels: Whether the categories are numbers, such as grades, and not codes.
        text: Ids and text, which a file reader must not convert.
        line_column: The column that receives the lines of a plain text file, if one can be read.
        sequences: How the rows form sequences, if they do.
    """

    names: tuple[str, ...] = ()
    includes_others: bool = False
    categorical: tuple[str, ...] = ()
    others_are_categorical: bool = False
    text: tuple[str, ...] = ()
    line_column: str | None = None
    sequences: SequenceSpec | None = None
    has_numeric_levels: bool = False

    @property
    def exact_names(self) -> tuple[str, ...] | None:
        """All columns that are read, or None if that depends on the table."""
        return None if self.includes_others else self.names

    def find_categorical(self, table_columns: Sequence[str]) -> list[str]:
        """Return the columns that are read as categories from a table of `table_columns`."""
        if not self.others_are_categorical:
            return list(self.categorical)
        named = set(self.names)
        return [*self.categorical, *(name for name in table_columns if name not in named)]

    def with_sequences(self, sequences: SequenceSpec) -> ColumnUsage:
        """Return this usage with the id and order columns of `sequences` added."""
        id_columns = () if sequences.id_column is None else (sequences.id_column,)
        return copy.replace(
            self,
            names=tuple(dict.fromkeys([*sequences.columns, *self.names])),
            text=(*id_columns, *self.text),
            sequences=sequences,
        )


def build_column_usage(columns: Sequence[str] | None, categorical: bool = False) -> ColumnUsage:
    """Return the usage of a `columns` setting, where None means all columns."""
    if not columns:
        return ColumnUsage(includes_others=True, others_are_categorical=categorical)
    return ColumnUsage(tuple(columns), categorical=tuple(columns) if categorical else ())


class Schema(ABC):
    """Describes a table's columns as fields.

    Attributes:
        names: The columns available to a model that names none; not weights, labels or keys.
    """

    names: Sequence[str]

    @abstractmethod
    def is_numeric(self, name: str) -> bool:
        """Return whether a column holds numbers, or arrays or vectors of them."""

    def is_time(self, name: str) -> bool:
        """Return whether a column holds dates, timestamps or durations."""
        return False

    @abstractmethod
    def describe_numeric(self, name: str) -> Numeric:
        """Describe a column of numbers, arrays or vectors, or raise a DataError."""

    @abstractmethod
    def describe_counts(self, name: str) -> Numeric | Sparse:
        """Like `describe_numeric`, but long vectors stay sparse if the block can hold them."""

    @abstractmethod
    def describe_categories(self, names: Sequence[str]) -> list[Category]:
        """Describe columns by their distinct values. This reads the data."""

    @abstractmethod
    def describe_groups(self, names: Sequence[str]) -> list[Groups]:
        """Like `describe_categories`, for columns that may have millions of distinct values."""

    @abstractmethod
    def describe_words(self, name: str) -> Words:
        """Describe a column of sentences by its vocabulary. This reads the data."""

    def with_names(self, names: Sequence[str]) -> Self:
        """Return a shallow copy that offers only `names` to a model that names no columns."""
        restricted = copy.copy(self)
        restricted.names = names
        return restricted


class KnownSchema(Schema):
    """The schema of the table from which `fields` were selected."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.names = list(dict.fromkeys(field.name for field in fields))
        self._coded = {field.name: field for field in fields if isinstance(field, Coded)}
        self._numeric = {field.name: field for field in fields if not isinstance(field, Coded)}

    def is_numeric(self, name: str) -> bool:
        return name in self._numeric

    def describe_numeric(self, name: str) -> Numeric:
        field = self._numeric[name]
        if isinstance(field, Sparse):
            return Numeric(name, field.length)
        return copy.replace(field, null_infinity_sign=0)

    def describe_counts(self, name: str) -> Numeric | Sparse:
        return self._numeric[name]

    def describe_categories(self, names: Sequence[str]) -> list[Category]:
        return [self._convert_field(name, Category) for name in names]

    def describe_groups(self, names: Sequence[str]) -> list[Groups]:
        return [self._convert_field(name, Groups) for name in names]

    def describe_words(self, name: str) -> Words:
        return self._convert_field(name, Words)

    def _convert_field[Kind: Coded](self, name: str, kind: type[Kind]) -> Kind:
        field = self._coded[name]
        return kind(name, field.levels, value_type=field.value_type, is_ordered=field.is_ordered)
