"""Which columns of a text table are parsed, and as what."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from spark_em.cli.tables.number_formats import BOOLEAN_LITERALS, Syntax, classify_values
from spark_em.core.schema import ColumnUsage

_FORMAT_SYNTAX = Syntax.DECIMAL_POINT | Syntax.DECIMAL_COMMA | Syntax.GROUPED
_TIME_SYNTAX = Syntax.DATE | Syntax.TIMESTAMP


class ColumnType(Enum):
    #: Unchanged text: ids, keys and the columns that the model does not read.
    TEXT = auto()
    #: Trimmed text, in which `--na` decides what "NA" is.
    CATEGORY = auto()
    #: Trimmed text whose levels look like numbers, so that "NA" is a missing value.
    CODE = auto()
    BOOLEAN = auto()
    DATE = auto()
    TIMESTAMP = auto()
    LONG = auto()
    DOUBLE = auto()


@dataclass(frozen=True)
class ColumnRequest:
    """What a command needs of a table's columns.

    Attributes:
        label_columns: The columns that name components.
        fitted_levels: For a saved model, the levels of its categorical columns. The model then
            decides which columns are categories, whatever their rows hold. None for a new fit.
    """

    usage: ColumnUsage = field(default_factory=ColumnUsage)
    label_columns: Sequence[str] = ()
    fitted_levels: Mapping[str, Sequence[str]] | None = None

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(self.usage.names)

    @functools.cached_property
    def _categorical_names(self) -> frozenset[str]:
        return frozenset(self.usage.categorical)

    def is_used(self, name: str) -> bool:
        return self.usage.includes_others or name in self._names

    def is_parsed(self, name: str) -> bool:
        """Return whether a column is parsed. All others keep their text exactly."""
        return self.is_used(name) and name not in self.usage.text

    def is_categorical(self, name: str) -> bool:
        """Return whether a parsed column is categorical even if it holds numbers."""
        if self.usage.has_numeric_levels:
            return False
        if self.fitted_levels is not None:
            return name in self.fitted_levels
        is_other = self.usage.others_are_categorical and name not in self._names
        return is_other or name in self._categorical_names

    def choose_type(self, name: str, syntax: Syntax) -> ColumnType:
        """Return the type of a column of text, given the `syntax` of its first values."""
        syntax &= ~_FORMAT_SYNTAX
        if not self.is_parsed(name):
            return ColumnType.TEXT
        if self.usage.sequences is not None and name == self.usage.sequences.order_column:
            return _choose_time_type(syntax)
        if name in self.label_columns and syntax == Syntax.INTEGER:
            return ColumnType.DOUBLE  # The label 1.0 is component 1.
        if name in self.label_columns or self.is_categorical(name):
            if self.fitted_levels is None:
                return _choose_category_type(syntax)
            return _choose_fitted_category_type(self.fitted_levels[name])

        if Syntax.BOOLEAN in syntax and syntax in Syntax.BOOLEAN | Syntax.INTEGER | Syntax.NONE:
            return ColumnType.BOOLEAN
        if syntax & _TIME_SYNTAX and not syntax & Syntax.NUMBER:
            return ColumnType.TIMESTAMP if Syntax.TIMESTAMP in syntax else ColumnType.DATE
        if Syntax.OTHER_DATE in syntax and not syntax & (Syntax.NUMBER | Syntax.TEXT):
            return ColumnType.DATE  # This fails with the value; as categories, it would be misread.
        # One number is enough, so that an error names the invalid value and not the whole column.
        is_text = Syntax.TEXT in syntax and not syntax & Syntax.NUMBER
        return ColumnType.CATEGORY if is_text and self.fitted_levels is None else ColumnType.DOUBLE


def _choose_time_type(syntax: Syntax) -> ColumnType:
    if Syntax.LONG_INTEGER in syntax and syntax in Syntax.INTEGER | Syntax.LONG_INTEGER:
        return ColumnType.LONG  # A double would round a count of nanoseconds.
    return ColumnType.DOUBLE if syntax and syntax in Syntax.NUMBER else ColumnType.CATEGORY


def _choose_category_type(syntax: Syntax) -> ColumnType:
    if syntax == Syntax.BOOLEAN:
        return ColumnType.BOOLEAN
    return ColumnType.CODE if syntax and syntax in Syntax.NUMBER else ColumnType.CATEGORY


def _choose_fitted_category_type(levels: Sequence[str]) -> ColumnType:
    if set(levels) <= set(BOOLEAN_LITERALS):
        return ColumnType.BOOLEAN
    # A level such as "TRUE" or "NA" is text, which must reach the model unchanged.
    are_numbers = all(classify_values([level]) & Syntax.NUMBER for level in levels)
    return ColumnType.CODE if are_numbers else ColumnType.CATEGORY
