"""Strings with a collation, which Spark may group although their bytes differ.

Arrow has no collations, so Spark replaces such strings by their levels before Python sees them.
"""

from collections.abc import Mapping, Sequence

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window, functions, types

from spark_em.core.fields import Category
from spark_em.core.layout import Layout
from spark_em.data.spark.columns import create_temporary_name, quote_column

_BINARY_COLLATION = "UTF8_BINARY"


def is_collated(data_type: types.DataType) -> bool:
    collation = getattr(data_type, "collation", None)  # CHAR and VARCHAR have one too.
    return collation not in (None, _BINARY_COLLATION)


def to_binary(strings: Column) -> Column:
    """Return the same strings, to be compared by their bytes."""
    return functions.collate(strings, _BINARY_COLLATION)


def find_lowest_string(strings: Column, group_aliases: Sequence[str]) -> Column:
    """Return for each row the lowest, by bytes, of the equal strings in its group of rows."""
    return functions.min(to_binary(strings)).over(Window.partitionBy(*group_aliases, strings))


def select_distinct_values(values: DataFrame) -> DataFrame:
    """Return a row for each group of a single aliased column. Of equal strings, the lowest."""
    [field] = values.schema
    if not is_collated(field.dataType):
        return values.distinct()
    lowest = functions.min(to_binary(functions.col(field.name))).alias("lowest")
    return values.groupBy(field.name).agg(lowest).select(functions.col("lowest").alias(field.name))


def match_levels(
    frame: DataFrame, inputs: Mapping[str, types.StructField], layout: Layout
) -> tuple[DataFrame, dict[str, types.StructField]]:
    """Append the levels of each collated categorical column.

    Args:
        inputs: The field of `frame` for each of `layout.columns`.

    Returns:
        The frame, and `inputs` with the new fields in place of the collated ones.
    """
    matched_inputs = dict(inputs)
    for field in dict.fromkeys((*layout.fields, layout.labels)):
        if not isinstance(field, Category) or field.name not in inputs:
            continue
        if is_collated(inputs[field.name].dataType):
            name = create_temporary_name()
            frame = _append_levels(frame, inputs[field.name], field.levels, name)
            matched_inputs[field.name] = types.StructField(name, types.StringType())
    return frame, matched_inputs


def _append_levels(
    frame: DataFrame, field: types.StructField, levels: Sequence[str], name: str
) -> DataFrame:
    """Append the column `name`: the one of `levels` that equals each string of `field`.

    A string that equals no level, or several, is kept as it is.
    """
    strings = quote_column(field.name)
    key_name = f"{name}_key"
    table = pa.table({name: pa.array(levels, pa.string())})
    level_frame = frame.sparkSession.createDataFrame(table)
    unique_levels = (
        level_frame.groupBy(functions.col(name).cast(field.dataType).alias(key_name))
        .agg(functions.min(name).alias(name), functions.count("*").alias("count"))
        .where("count = 1")
        .drop("count")
    )
    joined = frame.join(
        functions.broadcast(unique_levels), strings == functions.col(key_name), "left"
    )
    return joined.withColumn(name, functions.coalesce(name, to_binary(strings))).drop(key_name)
