"""New columns for a lazy DataFrame, with as little data as possible sent to Python."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import Column, DataFrame, functions, types

from spark_em.core.fields import Numeric
from spark_em.core.layout import Layout
from spark_em.data.source import Columns, RowFunction
from spark_em.data.spark.columns import (
    build_aliased_schema,
    create_temporary_name,
    format_alias,
    infer_spark_type,
    quote_column,
    quote_name,
)
from spark_em.data.spark.sequences import BUCKET_ALIAS, TIME_ALIAS
from spark_em.data.spark.tasks import ScoringTask
from spark_em.data.spark.vectors import is_vector_udt, pack_vectors
from spark_em.execution.spark.session import configure_python_workers

#: For fewer columns, building and transposing an array costs more than measuring them.
_MIN_BUNDLED_COLUMNS = 5
#: The opaque filter hashes at most this many columns, which bounds its cost for each row.
_MAX_HASHED_COLUMNS = 4
#: A 53-bit integer for each row. Spark seeds it by the row's own partition, even under `coalesce`,
#: where the partitions of one task share the index in `TaskContext`.
_ROW_SEED_EXPRESSION = f"bigint(rand(0) * {2**53})"


def append_results(
    frame: DataFrame,
    inputs: Mapping[str, types.StructField],
    layout: Layout,
    function: RowFunction,
    template: Columns,
    vector_type: types.DataType | None,
) -> DataFrame:
    """Return `frame` with the results of `function`. Its other columns keep their identities.

    Args:
        frame: For a model of sequences, the result of `sequences.sort_steps`.
        inputs: The field of `frame` for each of `layout.columns`. A result of the same name
            replaces that field.
        vector_type: The type of the results of shape (n, m), or None for arrays.
    """
    result_types = _choose_result_types(inputs, template, vector_type)
    task = ScoringTask(
        layout,
        function,
        packed_names=[name for name, field in inputs.items() if is_vector_udt(field.dataType)],
        bundled_names=_select_bundled_columns(inputs, layout),
        vector_outputs=[name for name in template if is_vector_udt(result_types[name])],
    )
    struct_type = build_aliased_schema(list(result_types.values()))
    result_name = create_temporary_name()
    append_struct = _append_row_results if layout.sequences is None else _append_step_results
    with configure_python_workers(frame.sparkSession):
        scored = append_struct(frame, inputs, task, types.StructField(result_name, struct_type))

    class_counts = function.count_classes(layout)
    new_columns = []
    replacements = {}
    for index, (name, values) in enumerate(template.items()):
        result = functions.col(result_name)[format_alias(index)]
        if name in inputs:
            replacements[inputs[name].name] = result
        else:
            metadata = _build_ml_metadata(values, class_counts.get(name))
            new_columns.append(result.alias(name, metadata=metadata))
    if replacements:
        scored = _restore_metadata(scored.withColumns(replacements), inputs.values())
    return scored.select("*", *new_columns).drop(result_name)


def _restore_metadata(frame: DataFrame, fields: Iterable[types.StructField]) -> DataFrame:
    """Give the columns the metadata of `fields`. Over Connect, `withColumns` cannot set any."""
    temporary_name = create_temporary_name()  # `withMetadata` fails on a name with a dot.
    for field in fields:
        if field.metadata:
            frame = (
                frame.withColumnRenamed(field.name, temporary_name)
                .withMetadata(temporary_name, field.metadata)
                .withColumnRenamed(temporary_name, field.name)
            )
    return frame


def _append_row_results(
    frame: DataFrame,
    inputs: Mapping[str, types.StructField],
    task: ScoringTask,
    result: types.StructField,
) -> DataFrame:
    # Spark has a special path from a columnar scan to Python. For Parquet it is slower by half, and
    # it fails if the table has ML vectors. The user's own filters still reach the scan.
    rows = _add_opaque_filter(frame, [field.name for field in inputs.values()])
    udf = functions.arrow_udf(lambda *columns: task.score_batch(columns), result.dataType)  # type: ignore[call-overload]
    arguments = _build_arguments(inputs, task)
    if not task.function.is_random:
        return rows.withColumn(result.name, udf(*arguments))
    seed_name = create_temporary_name()
    rows = rows.withColumn(seed_name, functions.expr(_ROW_SEED_EXPRESSION))
    results = udf.asNondeterministic()(*arguments, seed_name)
    return rows.withColumn(result.name, results).drop(seed_name)


def _append_step_results(
    steps: DataFrame,
    inputs: Mapping[str, types.StructField],
    task: ScoringTask,
    result: types.StructField,
) -> DataFrame:
    """Score whole partitions with an iterator UDF, since `mapInArrow` would replace each column.

    A step's results depend on the other steps. Spark moves no later filter or sort across a
    nondeterministic UDF, and no later limit across a filter.
    """

    def score_steps(batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
        return task.score_steps(batches)

    udf = functions.arrow_udf(score_steps, result.dataType).asNondeterministic()  # type: ignore[call-overload]
    results = udf(*_build_arguments(inputs, task), TIME_ALIAS, BUCKET_ALIAS)
    scored = steps.withColumn(result.name, results).drop(TIME_ALIAS, BUCKET_ALIAS)
    return _add_opaque_filter(scored, [result.name])


def _build_ml_metadata(values: NDArray, class_count: int | None) -> dict[str, object]:
    """Return MLlib's description of a result: the size of a vector, or the number of classes."""
    if values.ndim == 2:
        return {"ml_attr": {"num_attrs": values.shape[1]}}
    if class_count is not None and values.dtype.kind == "i":
        return {"ml_attr": {"type": "nominal", "num_vals": class_count}}
    return {}


def _choose_result_types(
    inputs: Mapping[str, types.StructField], template: Columns, vector_type: types.DataType | None
) -> dict[str, types.DataType]:
    """Return each result's type. A result that replaces a column of vectors keeps its type."""
    result_types = {}
    for name, values in template.items():
        if vector_type is not None and values.ndim == 2:
            result_types[name] = vector_type
        elif name in inputs and is_vector_udt(inputs[name].dataType):
            result_types[name] = inputs[name].dataType
        else:
            result_types[name] = infer_spark_type(values)
    return result_types


def _select_bundled_columns(inputs: Mapping[str, types.StructField], layout: Layout) -> list[str]:
    """Return the columns to send as one array, since Spark measures each column after each row."""
    non_numeric = {field.name for field in layout.fields if not isinstance(field, Numeric)}
    non_numeric.update(layout.sequences.columns if layout.sequences else ())
    primitive_types = types.DoubleType | types.FloatType | types.IntegralType
    names = [
        name
        for name, field in inputs.items()
        if isinstance(field.dataType, primitive_types) and name not in non_numeric
    ]
    return names if len(names) >= _MIN_BUNDLED_COLUMNS else []


def _build_arguments(inputs: Mapping[str, types.StructField], task: ScoringTask) -> list[Column]:
    arguments = [
        pack_vectors(quote_name(field.name))
        if name in task.packed_names
        else quote_column(field.name)
        for name, field in inputs.items()
        if name not in task.bundled_names
    ]
    if task.bundled_names:
        elements = ", ".join(
            f"double({quote_name(inputs[name].name)})" for name in task.bundled_names
        )
        arguments.append(functions.expr(f"array({elements})"))
    return arguments


def _add_opaque_filter(frame: DataFrame, columns: Sequence[str]) -> DataFrame:
    """Return the same rows, behind a filter that is always true but that Spark cannot remove."""
    return frame.where(functions.hash(*map(quote_name, columns[:_MAX_HASHED_COLUMNS])) % 2 < 2)
