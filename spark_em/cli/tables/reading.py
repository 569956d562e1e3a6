"""Strict reading of CSV, Parquet, JSON lines and catalog tables as Spark DataFrames."""

import functools
import json
import operator
import re
from collections.abc import Mapping, Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from spark_em.cli.session import override_properties
from spark_em.cli.tables.columns import ColumnRequest, ColumnType
from spark_em.cli.tables.csv_dialect import HEAD_ROW_COUNT, CsvOptions
from spark_em.cli.tables.csv_files import read_csv
from spark_em.cli.tables.file_set import FileSet, find_files, resolve_pattern
from spark_em.cli.tables.json_files import read_json
from spark_em.cli.tables.letter_case import (
    distinguish_case_variants,
    load_by_spelling,
    match_letter_case,
    rename_columns,
    union_frames,
)
from spark_em.cli.tables.number_formats import Syntax, classify_values, infer_number_format
from spark_em.cli.tables.values import TextColumn, parse_columns
from spark_em.core.errors import StorageError
from spark_em.data.spark.columns import list_aliases, quote_column
from spark_em.persistence.hadoop import HadoopFileSystem

TABLE_PREFIX = "table:"
#: Enough of a file to recognize its format, after a byte-order mark and whitespace.
_SIGNATURE_BYTE_COUNT = 256
_PARQUET_SIGNATURE = b"PAR1"
_JSON_SIGNATURE = re.compile(rb'(\xef\xbb\xbf)?\s*(?P<array_start>\[\s*)?\{\s*"')
#: For each type of nanosecond timestamp, the offset that its text ends with.
_NANOSECOND_SUFFIXES = {"timestamp_ntz(9)": "", "timestamp_ltz(9)": "Z"}
#: With inference, the directories `store=007` and `store=7` would have the same value.
_LISTING_PROPERTIES = {"spark.sql.sources.partitionColumnTypeInference.enabled": "false"}


def read_table(
    spark: SparkSession, path: str, request: ColumnRequest, options: CsvOptions
) -> DataFrame:
    """Read a file, a directory, a glob pattern or `table:NAME`.

    A column whose name differs from one in `request` only by letter case is renamed. Text in files
    and in the names of partition directories is parsed as `request` decides.
    """
    if path.startswith(TABLE_PREFIX):
        name = path.removeprefix(TABLE_PREFIX)
        if not spark.catalog.tableExists(name):
            raise StorageError(f'the catalog has no table "{name}"')
        return rename_columns(spark.table(name), request.usage.names)
    with override_properties(spark, _LISTING_PROPERTIES):
        return distinguish_case_variants(_read_files(find_files(spark, path), request, options))


def read_lines(spark: SparkSession, path: str) -> DataFrame:
    """Return the lines of UTF-8 text files in the column `value`, without the blank lines."""
    pattern = resolve_pattern(HadoopFileSystem(spark), path)
    return spark.read.text(pattern).where(r"value rlike '\\S'")


def read_text(spark: SparkSession, path: str) -> str:
    """Return the content of a UTF-8 text file, without the blank lines."""
    return "\n".join(row.value for row in read_lines(spark, path).coalesce(1).collect())


def _read_files(files: FileSet, request: ColumnRequest, options: CsvOptions) -> DataFrame:
    known_names = request.usage.names
    partition_names = match_letter_case(list(files.partition_values), known_names)
    partition_syntaxes = map(classify_values, files.partition_values.values())
    syntaxes = dict(zip(partition_names, partition_syntaxes, strict=True))

    first_url = next(iter(files.sizes))
    signature = HadoopFileSystem(files.spark).read_bytes(first_url, _SIGNATURE_BYTE_COUNT)
    if signature.startswith(_PARQUET_SIGNATURE):
        frame, time_names = _read_parquet(files)
        frame = rename_columns(frame, known_names)
        time_columns = map(quote_column, match_letter_case(time_names, frame.columns))
        syntaxes = _classify_strings(frame.select(*time_columns), request) | syntaxes
    elif match := _JSON_SIGNATURE.match(signature):
        is_array = match["array_start"] is not None
        frame = rename_columns(read_json(files, request, is_array), known_names)
        syntaxes = _classify_strings(frame, request) | syntaxes
    else:
        frame = rename_columns(read_csv(files, request, options), known_names)
    return _parse_strings(frame, syntaxes, request, options)


def _read_parquet(files: FileSet) -> tuple[DataFrame, list[str]]:
    """Return the rows, and the columns of nanosecond timestamps, which have become text."""
    time_names: set[str] = set()

    def load_files(urls: Sequence[str]) -> DataFrame:
        reader = files.create_reader().option("mergeSchema", True)
        frame, names = _format_nanosecond_columns(reader.parquet(*files.list_patterns(urls)))
        time_names.update(names)
        return frame

    groups = load_by_spelling(files.spark, load_files, list(files.sizes))
    return union_frames([frame for _, frame in groups]), sorted(time_names)


def _format_nanosecond_columns(frame: DataFrame) -> tuple[DataFrame, list[str]]:
    """Replace nanosecond timestamps, which pyspark has no type for, by ISO 8601 text."""
    schema = json.loads(frame._jdf.schema().json())
    columns = {}
    for field in schema["fields"]:
        for type_name, suffix in _NANOSECOND_SUFFIXES.items():
            if field["type"] == type_name:
                text = quote_column(field["name"]).cast("string")
                columns[field["name"]] = F.concat(text, F.lit(suffix))
    if not columns:
        return frame, []
    # A cast takes the time zone that the session has when it is analyzed.
    with override_properties(frame.sparkSession, {"spark.sql.session.timeZone": "UTC"}):
        return frame.withColumns(columns), list(columns)


def _classify_strings(frame: DataFrame, request: ColumnRequest) -> dict[str, Syntax]:
    """Return the syntax of the first values of each parsed column of strings."""
    names = [
        field.name
        for field in frame.schema
        if request.is_parsed(field.name) and field.dataType == StringType()
    ]
    rows = frame.select(*map(quote_column, names)).take(HEAD_ROW_COUNT) if names else []
    return {
        name: classify_values(row[index] or "" for row in rows) for index, name in enumerate(names)
    }


def _parse_strings(
    frame: DataFrame, syntaxes: Mapping[str, Syntax], request: ColumnRequest, options: CsvOptions
) -> DataFrame:
    """Parse the columns in `syntaxes`: JSON strings and partition columns."""
    column_types = {name: request.choose_type(name, syntax) for name, syntax in syntaxes.items()}
    # These formats have a null of their own, so a category that is text stays as it is.
    column_types = {
        name: column_type
        for name, column_type in column_types.items()
        if column_type not in (ColumnType.TEXT, ColumnType.CATEGORY)
    }
    if not column_types:
        return frame
    aliases = list_aliases(len(frame.columns))
    columns = [
        TextColumn(name, alias, column_types.get(name, ColumnType.TEXT))
        for name, alias in zip(frame.columns, aliases, strict=True)
    ]
    # Their decimal mark is a period, unless `--decimal` is given.
    syntax = functools.reduce(operator.or_, map(syntaxes.__getitem__, column_types))
    number_format = infer_number_format(syntax & ~Syntax.DECIMAL_COMMA, options.decimal_mark)
    return parse_columns(frame.toDF(*aliases), columns, number_format, options.na)
