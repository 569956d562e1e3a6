"""Rows grouped by key on Spark: one shuffle, then one stream of batches for each partition.

`applyInPandas` would cost a call and a conversion for each key, and hold all its rows at once.
"""

import functools
from collections.abc import Mapping, Sequence

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window, functions, types
from pyspark.sql.pandas.types import from_arrow_schema

from spark_em.data.key_matching import KeyConverter
from spark_em.data.keyed import KeyedFunction, LevelReader
from spark_em.data.spark import tasks
from spark_em.data.spark.collation import find_lowest_string, is_collated
from spark_em.data.spark.columns import format_alias
from spark_em.data.spark.vectors import is_vector_udt, pack_vectors
from spark_em.execution.spark.session import configure_python_workers, map_arrow

#: The alias of `keyed.MODEL_COLUMN`.
MODEL_ALIAS = "model"


def group_rows(frame: DataFrame, key_aliases: Sequence[str]) -> DataFrame:
    """Return the rows of each key consecutively, in one partition."""
    rows = _unify_spellings(frame.repartition(*key_aliases), key_aliases, frame.columns)
    return rows.sortWithinPartitions(*key_aliases)


def group_rows_with_models(
    frame: DataFrame,
    models: DataFrame,
    key_aliases: Sequence[str],
    converters: Sequence[KeyConverter | None],
    level_readers: Mapping[str, LevelReader],
) -> DataFrame:
    """Like `group_rows`, with each key's model in a preceding row.

    The matched form of each key is appended, then the levels of the collated columns in
    `level_readers`, and last the model. A join would copy the model into every row. `models` has
    the keys, then the model.
    """
    *model_fields, model_field = models.schema.fields
    row_keys = {}
    model_keys = {}
    for index, converter in enumerate(converters):
        alias = f"key{index}"
        fields = (frame.schema[key_aliases[index]], model_fields[index])
        with configure_python_workers(frame.sparkSession):
            row_keys[alias], model_keys[alias] = _build_matched_keys(fields, converter)
    model_rows = models.where(functions.isnotnull(model_field.name)).select(
        *(column.alias(alias) for alias, column in model_keys.items()),
        functions.col(model_field.name).alias(MODEL_ALIAS),
    )
    aliases = list(row_keys)
    rows = frame.withColumns(row_keys)
    for alias, read_levels in level_readers.items():
        rows = _append_levels(rows, model_rows, aliases, frame.schema[alias], read_levels)
    combined = rows.unionByName(model_rows, allowMissingColumns=True)
    combined = _unify_spellings(combined.repartition(*aliases), aliases, aliases)
    return combined.sortWithinPartitions(*aliases, functions.isnull(MODEL_ALIAS))


def _build_matched_keys(
    fields: Sequence[types.StructField], converter: KeyConverter | None
) -> list[Column]:
    """Return each of `fields` in one common type. Strings get the first collation among them."""
    columns = [functions.col(field.name) for field in fields]
    data_types = [field.dataType for field in fields]
    if converter is not None:
        convert = functions.arrow_udf(lambda keys: converter.convert_keys(keys), "string")  # type: ignore[call-overload]
        return list(map(convert, columns))
    collated_type = next(filter(is_collated, data_types), None)
    return [column if collated_type is None else column.cast(collated_type) for column in columns]


def _append_levels(
    rows: DataFrame,
    model_rows: DataFrame,
    key_aliases: Sequence[str],
    field: types.StructField,
    read_levels: LevelReader,
) -> DataFrame:
    """Append the level of the key's model that equals each string of the collated `field`.

    Strings that equal no level get their lowest spelling.
    """

    def read_batch(models: pa.Array) -> pa.Array:
        return pa.array(map(read_levels, models.to_pylist()), pa.list_(pa.string()))

    with configure_python_workers(rows.sparkSession):
        levels = functions.arrow_udf(read_batch, "array<string>")(MODEL_ALIAS)  # type: ignore[call-overload]
    level_rows = model_rows.select(*key_aliases, functions.explode(levels).alias("level"))
    level_rows = level_rows.withColumn(field.name, functions.col("level").cast(field.dataType))
    combined = rows.unionByName(level_rows, allowMissingColumns=True)
    window = Window.partitionBy(*key_aliases, field.name)
    spellings = functions.coalesce(
        functions.min("level").over(window),
        find_lowest_string(functions.col(field.name), key_aliases),
    )
    matched = combined.withColumn(f"{field.name}_level", spellings)
    return matched.where(functions.isnull("level")).drop("level")


def _unify_spellings(
    frame: DataFrame, key_aliases: Sequence[str], aliases: Sequence[str]
) -> DataFrame:
    """Give the collated strings in `aliases` that are equal within a key the same bytes."""
    spellings = {
        field.name: find_lowest_string(functions.col(field.name), key_aliases).cast(field.dataType)
        for field in frame.schema
        if field.name in aliases and is_collated(field.dataType)
    }
    return frame.withColumns(spellings) if spellings else frame


def apply_by_key(
    grouped: DataFrame,
    names: Sequence[str],
    keys: Sequence[str],
    function: KeyedFunction,
    kept_column_count: int,
    new_schema: pa.Schema,
) -> DataFrame:
    """Apply `function` to `grouped` rows, whose columns it knows by `names`.

    Its output has the first `kept_column_count` of those columns, then those of `new_schema`.
    """
    input_fields = grouped.schema.fields
    is_packed = [is_vector_udt(field.dataType) for field in input_fields]
    inputs = [
        pack_vectors(field.name).alias(field.name) if needs_packing else field.name
        for field, needs_packing in zip(input_fields, is_packed, strict=True)
    ]
    output_fields = [*input_fields[:kept_column_count], *from_arrow_schema(new_schema)]
    output_schema = types.StructType(
        [
            types.StructField(format_alias(index), field.dataType, metadata=field.metadata)
            for index, field in enumerate(output_fields)
        ]
    )
    task = functools.partial(tasks.map_keys, names, is_packed, keys, function)
    results = map_arrow(grouped.select(*inputs), task, output_schema)
    return results.toDF(*names[:kept_column_count], *new_schema.names)
