"""Names and types for the columns of internal DataFrames.

Internal columns have positional aliases, c0, c1, …, because Spark parses the user's names and
matches them without regard to case.
"""

import uuid
from collections.abc import Sequence

from numpy.typing import NDArray
from pyspark.sql import Column, functions, types


def quote_column(name: str) -> Column:
    """Return the column of exactly this name, even if it contains dots or backticks."""
    return functions.col(quote_name(name))


def quote_name(name: str) -> str:
    """Return the SQL identifier of a column."""
    escaped_name = name.replace("`", "``")
    return f"`{escaped_name}`"


def create_temporary_name() -> str:
    """Return a name for an internal column beside the user's own."""
    return f"spark_em_{uuid.uuid4().hex[:12]}"


def format_alias(index: int) -> str:
    return f"c{index}"


def list_aliases(column_count: int) -> list[str]:
    return [format_alias(index) for index in range(column_count)]


def build_aliased_schema(data_types: Sequence[types.DataType]) -> types.StructType:
    aliases = list_aliases(len(data_types))
    return types.StructType(list(map(types.StructField, aliases, data_types, strict=True)))


def infer_spark_type(values: NDArray) -> types.DataType:
    """Return the type of a result column of shape (n,) or (n, m)."""
    element_types = {"i": types.IntegerType(), "O": types.StringType()}
    element_type = element_types.get(values.dtype.kind, types.DoubleType())
    return types.ArrayType(element_type) if values.ndim == 2 else element_type
