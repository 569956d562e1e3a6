"""Spark expressions that parse text strictly, and fail the job on an invalid value."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_em.cli.tables.columns import ColumnType
from spark_em.cli.tables.number_formats import (
    DATE_PATTERN,
    LOCAL_TIME_PATTERN,
    MISSING_MARKERS,
    NUMBER_CHARACTER_VARIANTS,
    OFFSET_PATTERN,
    NumberFormat,
)

_WHITESPACE = " \t\r\u00a0"
#: Lowercase values that are ambiguous in a column of text: "NA" is what R writes for a missing
#: value, and also North America.
_AMBIGUOUS_MARKERS = ("na", "n/a", "#n/a", "nan", "null")
#: An invalid number that another decimal mark might make valid.
_MARKED_DIGITS_PATTERN = r"^[+-]?[0-9' \u00a0\u202f]*[.,][0-9.,eE+-]*[0-9]\z"
#: Keeps an error message to about one line.
_MAX_QUOTED_LENGTH = 80


class TextColumn(NamedTuple):
    """A column of the result. `source` is the SQL expression of its unparsed value."""

    name: str
    source: str
    column_type: ColumnType


def raise_data_error(*message_parts: str | Column) -> Column:
    """Return an expression that fails the job; `cli.spark_errors` reports it as a DataError."""
    parts = [F.lit(part) if isinstance(part, str) else part for part in message_parts]
    return F.raise_error(F.concat(*parts))


def parse_columns(
    frame: DataFrame, columns: Sequence[TextColumn], number_format: NumberFormat, na: str | None
) -> DataFrame:
    """Return `columns`, each parsed as its type. `na` is the value of `--na`.

    The columns of one type are parsed as one array, by one expression. With an expression for
    each column, Spark's optimizer and code generator take time quadratic in their number.
    """
    groups: dict[ColumnType, list[TextColumn]] = defaultdict(list)
    selections = []
    for column in columns:
        if column.column_type is ColumnType.TEXT:
            selections.append(column.source)
        else:
            group = groups[column.column_type]
            selections.append(f"parsed_{column.column_type.name}[{len(group)}]")
            group.append(column)
    if groups:
        parser = _ValueParser(number_format, na)
        arrays = [
            parser.parse_array(group).alias(f"parsed_{column_type.name}")
            for column_type, group in groups.items()
        ]
        # Unlike a projection, a generator is not copied into each expression that reads it.
        frame = frame.select("*", F.inline(F.array(F.struct(*arrays))))
    return frame.selectExpr(*selections).toDF(*(column.name for column in columns))


class _ValueParser(NamedTuple):
    number_format: NumberFormat
    na: str | None

    def parse_array(self, columns: Sequence[TextColumn]) -> Column:
        """Return the array of the values of `columns`, which have one type."""
        parse_value = {
            ColumnType.CATEGORY: self._parse_category,
            ColumnType.CODE: self._parse_code,
            ColumnType.BOOLEAN: self._parse_boolean,
            ColumnType.DATE: self._parse_date,
            ColumnType.TIMESTAMP: self._parse_timestamp,
            ColumnType.LONG: self._parse_long,
            ColumnType.DOUBLE: self._parse_double,
        }[columns[0].column_type]
        names = F.lit([column.name for column in columns])
        texts = F.expr(f"array({', '.join(column.source for column in columns)})")
        return F.transform(texts, lambda text, index: parse_value(text, names[index]))

    def _parse_category(self, text: Column, name: Column) -> Column:
        text = _trim_text(text)
        problem = "may be a missing value or a category; give --na missing, or --na text"
        marker_values = {
            "missing": F.lit(None),
            "text": text,
            None: _reject_value(text, name, problem),
        }
        is_marker = F.lower(text).isin(*_AMBIGUOUS_MARKERS)
        return F.when(text == "", None).when(is_marker, marker_values[self.na]).otherwise(text)

    def _parse_code(self, text: Column, name: Column) -> Column:
        return self._replace(na="missing")._parse_category(text, name)

    def _parse_boolean(self, text: Column, name: Column) -> Column:
        lowercase_text = F.lower(_trim_text(text))
        return (
            F.when(lowercase_text.isin("true", "1", "1.0"), True)
            .when(lowercase_text.isin("false", "0", "0.0"), False)
            .otherwise(_require_missing(text, name, "is neither TRUE nor FALSE"))
        )

    def _parse_date(self, text: Column, name: Column) -> Column:
        trimmed = F.translate(_trim_text(text), "/", "-")
        date = F.when(trimmed.rlike(f"^{DATE_PATTERN}$"), trimmed).try_cast("date")
        problem = (
            "is not a date such as 2024-01-31; write the dates in that form or, in a new fit, "
            "use C(...) to make them categories"
        )
        return F.coalesce(date, _require_missing(text, name, problem))

    def _parse_timestamp(self, text: Column, name: Column) -> Column:
        """Read a time without an offset as UTC, and not in the session's zone."""
        trimmed = F.translate(F.upper(_trim_text(text)), "/", "-")
        zoned_text = (
            F.when(trimmed.rlike(f"^{LOCAL_TIME_PATTERN}{OFFSET_PATTERN}$"), trimmed)
            .when(trimmed.rlike(f"^{LOCAL_TIME_PATTERN}$"), F.concat(trimmed, F.lit("Z")))
            .when(trimmed.rlike(f"^{DATE_PATTERN}$"), F.concat(trimmed, F.lit("T00:00Z")))
        )
        # Spark accepts an offset only after the seconds.
        full_text = F.regexp_replace(zoned_text, "(?<=^.{16})(?=[Z+-])", ":00")
        missing_value = _require_missing(text, name, "is not an ISO 8601 time")
        return F.coalesce(full_text.try_cast("timestamp"), missing_value)

    def _parse_long(self, text: Column, name: Column) -> Column:
        problem = "is not a 64-bit integer, as the first values are"
        return F.coalesce(_trim_text(text).try_cast("long"), _require_missing(text, name, problem))

    def _parse_double(self, text: Column, name: Column) -> Column:
        number_format = self.number_format
        mark = number_format.decimal_mark

        def matches_pattern(value: Column, pattern: str) -> Column:
            return value.rlike(rf"^(?!{number_format.ambiguous_pattern}\z){pattern}\z")

        def cast_number(value: Column) -> Column:
            return (value if mark == "." else F.translate(value, mark, ".")).cast("double")

        variants = NUMBER_CHARACTER_VARIANTS
        trimmed = F.translate(_trim_text(text), "".join(variants), "".join(variants.values()))
        ungrouped = F.translate(trimmed, number_format.thousands_separators, "")
        ambiguity = "may have a decimal mark or a thousands separator; give the --decimal mark"
        mark_problem = (
            f'is not a number with the decimal mark "{mark}"; correct it, leave the cell empty, '
            "or give the --decimal mark"
        )
        problem = f"is not a number such as -1234{mark}5; correct it, or leave the cell empty"
        return (
            # The first branch spares most values the trimming.
            F.when(matches_pattern(text, number_format.plain_pattern), cast_number(text))
            .when(matches_pattern(trimmed, number_format.plain_pattern), cast_number(trimmed))
            .when(matches_pattern(trimmed, number_format.grouped_pattern), cast_number(ungrouped))
            .when(
                trimmed.rlike(rf"^{number_format.ambiguous_pattern}\z"),
                _reject_value(trimmed, name, ambiguity),
            )
            .when(trimmed.rlike(_MARKED_DIGITS_PATTERN), _reject_value(trimmed, name, mark_problem))
            .otherwise(_require_missing(text, name, problem))
        )


def _trim_text(text: Column) -> Column:
    return F.btrim(text, F.lit(_WHITESPACE))


def _require_missing(text: Column, name: Column, problem: str) -> Column:
    """Return null if `text` is a missing value, and otherwise fail with `problem`."""
    is_present = ~F.lower(_trim_text(text)).isin(*MISSING_MARKERS)
    return F.when(is_present, _reject_value(_trim_text(text), name, problem))


def _reject_value(text: Column, name: Column, problem: str) -> Column:
    quoted_text = F.substring(text, 1, _MAX_QUOTED_LENGTH)
    return raise_data_error('column "', name, '" holds "', quoted_text, f'", which {problem}')
