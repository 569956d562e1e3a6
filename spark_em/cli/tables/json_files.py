"""Reading of JSON lines, or of files that each hold one array of objects."""

import functools
from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DecimalType, DoubleType, StringType, StructField, StructType

from spark_em.cli.tables.columns import ColumnRequest
from spark_em.cli.tables.file_set import FileSet
from spark_em.cli.tables.letter_case import load_by_spelling, match_letter_case, union_frames
from spark_em.core.errors import DataError
from spark_em.data.spark.columns import quote_column

_CORRUPT_RECORD_COLUMN = "<corrupt record>"
#: A number as programs print a double: at most 17 significant digits, and no padding with zeros.
_PRINTED_DOUBLE_PATTERN = (
    r"^-?(?![0.]*[1-9](\.?[0-9]){17})"
    r"([0-9]+\.(0|[0-9]*[1-9])([eE][+-]?[0-9]+)?|[1-9]e[+-][0-9]+|NaN|Infinity)$"
)


def read_json(files: FileSet, request: ColumnRequest, is_array: bool) -> DataFrame:
    """Read a number as its text in the file if a double could change an id, a code or a copy."""

    def load_files(urls: Sequence[str], schema: StructType | str | None = None) -> DataFrame:
        return files.create_reader().json(
            files.list_patterns(urls),
            schema,
            columnNameOfCorruptRecord=_CORRUPT_RECORD_COLUMN,
            multiLine=is_array,
        )

    frames = []
    for urls, frame in load_by_spelling(files.spark, load_files, list(files.sizes)):
        load_group = functools.partial(load_files, urls)
        if _CORRUPT_RECORD_COLUMN in frame.columns:  # The inference has read every line.
            # Spark refuses a query that reads only the corrupt-record column.
            records = load_group(f"`<unused>` int, `{_CORRUPT_RECORD_COLUMN}` string")
            [row] = records.where(quote_column(_CORRUPT_RECORD_COLUMN).isNotNull()).take(1)
            raise DataError(f'"{files.path}" has a line that is not JSON: {row[1]:.200}')

        text_names, copied_names = _classify_number_fields(frame.schema, request)
        if copied_names:
            text_frame = load_group(_replace_types(frame.schema, set(copied_names)))
            text_names += _find_inexact_columns(text_frame, copied_names)
        frames.append(load_group(_replace_types(frame.schema, set(text_names))))
    return union_frames(frames)


def _classify_number_fields(
    schema: StructType, request: ColumnRequest
) -> tuple[list[str], list[str]]:
    """Return the numeric fields that must be text, and the doubles that are only copied."""
    text_names = []
    copied_names = []
    for field, name in zip(
        schema, match_letter_case(schema.names, request.usage.names), strict=True
    ):
        if not request.is_used(name):
            if isinstance(field.dataType, DoubleType) and request.fitted_levels is not None:
                copied_names.append(field.name)
        elif isinstance(field.dataType, DoubleType | DecimalType) and (
            not request.is_parsed(name) or request.is_categorical(name)
        ):
            text_names.append(field.name)
    return text_names, copied_names


def _replace_types(schema: StructType, text_names: set[str]) -> StructType:
    """Return `schema` with `text_names` as strings, for which Spark keeps a number's text."""
    return StructType(
        [
            StructField(field.name, StringType()) if field.name in text_names else field
            for field in schema
        ]
    )


def _find_inexact_columns(text_frame: DataFrame, names: Sequence[str]) -> list[str]:
    """Return the columns with a number, such as 1.10, that a double would print differently."""
    values = text_frame.select(F.posexplode(F.array(*map(quote_column, names))))
    indices = values.where(~F.col("col").rlike(_PRINTED_DOUBLE_PATTERN)).select("pos").distinct()
    return [names[row.pos] for row in indices.collect()]
