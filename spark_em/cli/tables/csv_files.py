"""Reading of a set of CSV files, whose dialects and column orders may differ."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pyspark.sql import DataFrame

from spark_em.cli.tables.columns import ColumnRequest, ColumnType
from spark_em.cli.tables.csv_dialect import HEAD_BYTE_COUNT, CsvDialect, CsvOptions, parse_head
from spark_em.cli.tables.csv_rows import read_text_rows
from spark_em.cli.tables.file_set import FileSet
from spark_em.cli.tables.letter_case import match_letter_case
from spark_em.cli.tables.number_formats import (
    NumberFormat,
    Syntax,
    classify_values,
    infer_number_format,
)
from spark_em.cli.tables.values import TextColumn, parse_columns
from spark_em.core.errors import DataError
from spark_em.core.messages import format_names
from spark_em.persistence.hadoop import HadoopFileSystem

#: A CSV file up to this size is read by one task, which loses little parallelism and allows line
#: breaks in quoted values.
_MAX_UNSPLIT_BYTES = 8 << 20


class _FileHead(NamedTuple):
    """The head of one file.

    Attributes:
        columns: The name and the field index of each column, in the order of the first file.
        syntaxes: The syntax of the first values of each parsed column.
    """

    path: str
    dialect: CsvDialect
    columns: list[tuple[str, int]]
    syntaxes: dict[str, Syntax]


def read_csv(files: FileSet, request: ColumnRequest, options: CsvOptions) -> DataFrame:
    """Scan each group of files that have one dialect and number format, and concatenate them."""
    heads = _read_heads(files, request, options)
    if not heads:
        raise DataError(f'"{files.path}" is empty')
    column_types = {
        name: request.choose_type(name, _merge_syntaxes(heads, [name]))
        for name, _ in heads[0].columns
    }
    frames = []
    for (dialect, number_format), group in _group_heads(heads, column_types, options).items():
        paths = [head.path for head in group]
        # In multiline mode Spark recognizes only one type of line ending.
        is_small = max(files.sizes[path] for path in paths) <= _MAX_UNSPLIT_BYTES
        is_multiline = dialect.has_multiline_values or (
            is_small and not dialect.has_mixed_line_endings
        )
        rows = read_text_rows(files.create_reader(), paths, dialect, options, is_multiline)
        columns = [
            TextColumn(name, f"_values[{index}]", column_types[name])
            for name, index in group[0].columns
        ]
        partitions = {f"_{index}": name for index, name in enumerate(rows.columns[1:])}
        columns += [TextColumn(name, alias, ColumnType.TEXT) for alias, name in partitions.items()]
        rows = rows.toDF("_values", *partitions)
        frames.append(parse_columns(rows, columns, number_format, options.na))
    return functools.reduce(DataFrame.union, frames)


def _read_heads(files: FileSet, request: ColumnRequest, options: CsvOptions) -> list[_FileHead]:
    """Return the head of each file that is not blank."""
    filesystem = HadoopFileSystem(files.spark)
    partition_names = {name.casefold() for name in files.partition_values}
    known_names = [name for name in request.usage.names if name.casefold() not in partition_names]
    heads: list[_FileHead] = []
    for path in files.sizes:
        file_name = path.removeprefix("file:")
        data = filesystem.read_bytes(path, HEAD_BYTE_COUNT)
        if (head := parse_head(data, file_name, options, known_names)) is None:
            continue
        dialect, rows = head
        columns = _name_columns(dialect, request, file_name)
        if heads:
            columns = _align_columns(columns, [name for name, _ in heads[0].columns], file_name)
        syntaxes = {
            name: classify_values(row[index] for row in rows if index < len(row))
            for name, index in columns
            if request.is_parsed(name)
        }
        heads.append(_FileHead(path, dialect, columns, syntaxes))
    return heads


def _name_columns(
    dialect: CsvDialect, request: ColumnRequest, file_name: str
) -> list[tuple[str, int]]:
    columns = []
    for index, name in enumerate(match_letter_case(dialect.header, request.usage.names)):
        if index in dialect.blank_indices:
            continue
        if not name and request.usage.includes_others:
            raise DataError(
                f'column {index + 1} of "{file_name}" has no name and may be an index; '
                "name the --columns"
            )
        columns.append((name or f"column {index + 1}", index))
    return columns


def _align_columns(
    columns: Sequence[tuple[str, int]], expected_names: Sequence[str], file_name: str
) -> list[tuple[str, int]]:
    """Return `columns` in the order and the letter case of `expected_names`."""
    names = match_letter_case([name for name, _ in columns], expected_names)
    if sorted(names) != sorted(expected_names):
        raise DataError(
            f'"{file_name}" has the columns {format_names(names)}, '
            f"but other files have {format_names(expected_names)}"
        )
    indices = defaultdict(list)  # A name may occur more than once.
    for name, (_, index) in zip(names, columns, strict=True):
        indices[name].append(index)
    return [(name, indices[name].pop(0)) for name in expected_names]


def _merge_syntaxes(heads: Iterable[_FileHead], names: Sequence[str]) -> Syntax:
    syntaxes = (head.syntaxes.get(name, Syntax(0)) for head in heads for name in names)
    return functools.reduce(operator.or_, syntaxes, Syntax(0))


def _group_heads(
    heads: Sequence[_FileHead], column_types: Mapping[str, ColumnType], options: CsvOptions
) -> dict[tuple[CsvDialect, NumberFormat], list[_FileHead]]:
    """Group the files by dialect and number format. No file takes its format from another."""
    numeric_names = [name for name in column_types if column_types[name] is ColumnType.DOUBLE]
    has_decimal_commas = Syntax.DECIMAL_COMMA in _merge_syntaxes(heads, numeric_names)
    groups = defaultdict(list)
    for head in heads:
        expects_comma = has_decimal_commas or head.dialect.delimiter == ";"
        syntax = _merge_syntaxes([head], numeric_names)
        number_format = infer_number_format(syntax, options.decimal_mark, expects_comma)
        groups[head.dialect, number_format].append(head)
    return groups
