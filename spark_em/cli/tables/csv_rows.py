"""The scan of CSV files that have equal dialects.

It reads every field as text, drops the rows that are not data, and fails on a malformed row. The
error is raised by the task that reaches that row, and quotes it.
"""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from urllib.parse import unquote

from pyspark.sql import Column, DataFrame, DataFrameReader
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from spark_em.cli.tables.csv_dialect import CsvDialect, CsvOptions
from spark_em.cli.tables.values import raise_data_error
from spark_em.core.errors import DataError
from spark_em.core.messages import format_names
from spark_em.data.spark.columns import quote_column
from spark_em.persistence.hadoop import escape_glob

#: Spark puts the text of a row here if it has the wrong number of fields.
_CORRUPT_RECORD_COLUMN = "_malformed_row"
#: The character that Java substitutes for bytes that it cannot decode.
_REPLACEMENT_CHARACTER = "\ufffd"
#: Lowercase first values of a row that may be the sum of the other rows.
_TOTAL_LABELS = ("total", "totals", "total:", "grand total", "subtotal", "sum", "summe", "gesamt")
#: Keeps an error message to a few lines.
_MAX_QUOTED_LENGTH = 200

#: Joins a row's values for comparison with the header. It is ASCII's unit separator.
_JOIN_CHARACTER = "\x1f"
#: The first value of a joined row that is not blank, after any byte-order mark.
_FIRST_VALUE_PATTERN = r"^[\s\x1f\ufeff]*([^\x1f]*)"
#: Removing these from a joined row trims each value and drops the empty ones.
_IGNORED_TEXT_PATTERN = "|".join(
    [
        r"^[\s\x1f\ufeff]+",  # A byte-order mark, whitespace and empty values at the start.
        r"[\s\x1f]+$",  # The same at the end.
        r"\s*(?=\x1f)",  # Whitespace before a separator.
        r"(?<=\x1f)[\s\x1f]+",  # Whitespace and empty values after a separator.
    ]
)


def read_text_rows(
    reader: DataFrameReader,
    files: Sequence[str],
    dialect: CsvDialect,
    options: CsvOptions,
    is_multiline: bool,
) -> DataFrame:
    """Return the data rows: an array of text in the column `_values`, then any partition columns.

    Args:
        is_multiline: Whether quoted values may contain line breaks. One task then reads each file.
    """
    values = F.expr(f"array({', '.join(_list_field_names(dialect))})")
    scan_files = functools.partial(_scan_files, reader, files, dialect, options, is_multiline)
    if dialect.title_rows:
        _verify_title_counts(scan_files(skips_first_line=False), values, dialect, files)
    frame = scan_files(skips_first_line=True)
    partition_columns = list(map(quote_column, frame.columns[len(dialect.header) + 1 :]))
    is_data = _build_row_filter(values, dialect, options)
    # Spark would copy a `where` condition for each later alias of each column that it reads.
    data_values = F.explode(F.when(is_data, F.array(values)))
    return frame.select(data_values.alias("_values"), *partition_columns)


def _list_field_names(dialect: CsvDialect) -> list[str]:
    return [f"_{index}" for index in range(len(dialect.header))]


def _scan_files(
    reader: DataFrameReader,
    files: Sequence[str],
    dialect: CsvDialect,
    options: CsvOptions,
    is_multiline: bool,
    skips_first_line: bool,
) -> DataFrame:
    names = [*_list_field_names(dialect), _CORRUPT_RECORD_COLUMN]
    # Spark finds line breaks by their bytes, which is wrong for these encodings.
    is_wide_encoding = options.encoding.lower().startswith(("utf-16", "utf-32"))
    return reader.csv(
        [escape_glob(file) for file in files],
        StructType([StructField(name, StringType()) for name in names]),
        sep=dialect.delimiter,
        encoding=options.encoding,
        escape=dialect.escape,
        header=skips_first_line,
        multiLine=is_multiline or is_wide_encoding,
        columnNameOfCorruptRecord=_CORRUPT_RECORD_COLUMN,
        ignoreLeadingWhiteSpace=dialect.has_leading_spaces,
    )


def _verify_title_counts(
    frame: DataFrame, values: Column, dialect: CsvDialect, files: Sequence[str]
) -> None:
    """Raise a DataError unless the rows that match a title are exactly those above each header.

    Spark cannot skip lines by number, so titles are skipped by their content, and a data row with
    the same content would be lost. `frame` has all lines of `files`.
    """

    def is_counted(line: Column) -> Column:
        first_value = _extract_first_value(line)
        is_other = _is_blank(first_value, dialect) | _is_header(values, first_value, dialect)
        return _is_title(line, first_value, dialect) & ~is_other

    line = F.concat_ws(_JOIN_CHARACTER, values)
    titles = frame.where(F.exists(F.array(line), is_counted))
    counts = titles.groupBy("_metadata.file_path", _remove_ignored_text(line)).count().collect()

    expected_counts = Counter(map(_JOIN_CHARACTER.join, dialect.title_rows))
    for url, title, count in sorted(counts):
        if count > expected_counts[title]:
            title_values = tuple(title.split(_JOIN_CHARACTER))
            location = "as its header and below it"
            if title_values != dialect.header:
                location = "above and below its header"
            raise DataError(
                f'"{unquote(url).removeprefix("file:")}" has the row {format_names(title_values)} '
                f"both {location}; remove the lines above the header"
            )
    if sum(count for *_, count in counts) != len(files) * len(dialect.title_rows):
        raise DataError(
            f'the title rows of "{files[0].removeprefix("file:")}" cannot be told from its data; '
            "remove the lines above the header"
        )


def _build_row_filter(values: Column, dialect: CsvDialect, options: CsvOptions) -> Column:
    """Return an expression that is true for a data row, and raises for a malformed row."""

    def reject_row(problem: str) -> Column:
        row = F.coalesce(F.col(_CORRUPT_RECORD_COLUMN), F.array_join(values, dialect.delimiter, ""))
        quoted_row = F.substring(row, 1, _MAX_QUOTED_LENGTH)
        file_name = F.col("_metadata.file_name")
        return raise_data_error('"', file_name, f'" has a row {problem}: ', quoted_row)

    def check_row(line: Column) -> Column:
        first_value = _extract_first_value(line)
        is_skipped = (
            _is_title(line, first_value, dialect)
            | _is_header(values, first_value, dialect)
            | _is_blank(first_value, dialect)
        )
        has_unclosed_quote = line.contains("\n") & line.rlike(_build_embedded_row_pattern(dialect))
        if options.totals is None:
            keeps_total = reject_row(
                "that may be a sum of other rows; give --totals skip, or --totals keep"
            )
        else:
            keeps_total = F.lit(options.totals == "keep")
        return (
            F.when(is_skipped, False)
            .when(
                _has_wrong_field_count(dialect),
                reject_row(f"without exactly the header's {len(dialect.header)} fields"),
            )
            .when(
                has_unclosed_quote,
                reject_row("with a quote that is not closed, so it includes later rows"),
            )
            .when(
                line.contains(_REPLACEMENT_CHARACTER),
                reject_row(f"that is not {options.encoding} text; give its --encoding"),
            )
            .when(F.lower(first_value).isin(*_TOTAL_LABELS), keeps_total)
            .otherwise(True)
        )

    # As the argument of a lambda, the joined row is computed only once.
    return F.exists(F.array(F.concat_ws(_JOIN_CHARACTER, values)), check_row)


def _extract_first_value(line: Column) -> Column:
    return F.btrim(F.regexp_extract(line, _FIRST_VALUE_PATTERN, 1), F.lit(" \t\r"))


def _remove_ignored_text(line: Column) -> Column:
    return F.regexp_replace(line, _IGNORED_TEXT_PATTERN, "")


def _is_blank(first_value: Column, dialect: CsvDialect) -> Column:
    # A malformed row may have further values, beyond the header's fields.
    extra_text = F.translate(
        F.col(_CORRUPT_RECORD_COLUMN), f'{dialect.delimiter} \t\r\n"\ufeff', ""
    )
    return (first_value == "") & (F.coalesce(extra_text, F.lit("")) == "")


def _is_title(line: Column, first_value: Column, dialect: CsvDialect) -> Column:
    # The test of the first value is cheap, and spares most rows the second regular expression.
    is_candidate = first_value.isin([row[0] if row else "" for row in dialect.title_rows])
    title_lines = [_JOIN_CHARACTER.join(row) for row in dialect.title_rows]
    return is_candidate & _remove_ignored_text(line).isin(title_lines)


def _is_header(values: Column, first_value: Column, dialect: CsvDialect) -> Column:
    """Recognize a row that has each of the header's names in its own field."""
    if not dialect.skips_repeated_header:
        return F.lit(False)
    is_candidate = first_value == next(filter(None, dialect.header))
    trimmed = F.transform(values, lambda value: F.btrim(value, F.lit(" \t\r\n\ufeff")))
    line = F.array_join(trimmed, _JOIN_CHARACTER, null_replacement="")
    return is_candidate & (line == _JOIN_CHARACTER.join(dialect.header))


def _has_wrong_field_count(dialect: CsvDialect) -> Column:
    """Detect missing or extra fields. A value after a trailing delimiter is an extra field."""
    has_extra_values = [F.trim(F.col(f"_{index}")) != "" for index in dialect.blank_indices]
    is_corrupt = F.col(_CORRUPT_RECORD_COLUMN).isNotNull()
    return functools.reduce(operator.or_, has_extra_values, is_corrupt)


def _build_embedded_row_pattern(dialect: CsvDialect) -> str:
    """Return the pattern of a line, inside one value, that looks like a data row.

    Such a line has the header's number of fields, and one of them is a number.
    """
    delimiter = rf"\x{{{ord(dialect.delimiter):x}}}"
    field = rf"[^{delimiter}\r\n]*"
    line_end = r"[\r\n]|$"
    has_header_width = f"(?=({field}{delimiter}){{{len(dialect.header) - 1}}}{field}({line_end}))"
    numeric_field = f" *[+-]?[0-9][0-9.,]* *({delimiter}|{line_end})"
    return rf"\n{has_header_width}({field}{delimiter})*{numeric_field}"
