"""A Spark DataFrame as a source of blocks."""

import contextlib
import functools
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql.pandas.types import to_arrow_type

from spark_em.core.errors import DataError
from spark_em.core.fields import Numeric
from spark_em.core.layout import Layout
from spark_em.data.key_matching import build_key_converter
from spark_em.data.keyed import (
    MODEL_COLUMN,
    KeyedFunction,
    LevelReader,
    format_level_column,
    list_match_columns,
)
from spark_em.data.sequences import compute_forecasts, get_sequence_spec
from spark_em.data.source import (
    Columns,
    ForecastFunction,
    RowFunction,
    SegmentLinking,
    Source,
    build_no_rows_error,
    build_no_values_error,
    build_not_categorical_error,
    build_not_numeric_error,
)
from spark_em.data.spark import collation, keyed, scoring, sequences, tasks
from spark_em.data.spark.columns import (
    build_aliased_schema,
    create_temporary_name,
    format_alias,
    infer_spark_type,
    list_aliases,
    quote_column,
    quote_name,
)
from spark_em.data.spark.levels import collect_levels
from spark_em.data.spark.snapshot import Snapshot, create_snapshot
from spark_em.data.spark.vectors import is_vector_udt
from spark_em.execution.backend import Backend
from spark_em.execution.spark import session
from spark_em.execution.spark.backend import SparkBackend
from spark_em.execution.spark.classic import ClassicBackend
from spark_em.execution.spark.connect import ConnectBackend
from spark_em.execution.spark.messages import MESSAGE_SCHEMA

_NUMBER_TYPES = types.NumericType | types.BooleanType
#: A cluster with no free core, the usual reason for Ctrl-C, delays the exit by at most this.
_CLEANUP_TIMEOUT_SECONDS = 15


@dataclass
class _PinnedRows:
    """The state of `SparkSource.pin_rows`. A load that needs only one job takes no snapshot."""

    names: Sequence[str]
    keep_partitions: bool
    cleanup: contextlib.ExitStack
    snapshot: Snapshot | None = None


class SparkSource(Source):
    """A DataFrame, classic or Connect."""

    is_local = False

    def __init__(self, frame: DataFrame, vector_type: types.DataType | None = None) -> None:
        """`vector_type` is the type of the result columns that would otherwise be arrays."""
        self.frame = frame
        self._schema = frame.schema
        self._vector_type = vector_type
        self._pinned_rows: _PinnedRows | None = None
        self._aliased_frame = frame.toDF(*list_aliases(len(self._schema)))

    @functools.cached_property
    def names(self) -> Sequence[str]:
        return self.frame.columns

    def _find_index(self, name: str) -> int:
        self.require_column(name)
        return self.names.index(name)

    def _get_alias(self, name: str) -> str:
        return format_alias(self._find_index(name))

    def _get_type(self, name: str) -> types.DataType:
        return self._schema[self._find_index(name)].dataType

    def _get_aliased_field(self, name: str) -> types.StructField:
        field = self._schema[self._find_index(name)]
        return types.StructField(self._get_alias(name), field.dataType, metadata=field.metadata)

    def _select_columns(self, names: Sequence[str]) -> DataFrame:
        snapshot = self._get_snapshot()
        frame = self._aliased_frame if snapshot is None else snapshot.frame
        # This is faster than creating a Column for each name.
        return frame.selectExpr(*map(self._get_alias, names))

    @contextlib.contextmanager
    def pin_rows(self, names: Sequence[str], keep_partitions: bool) -> Iterator[None]:
        if self._pinned_rows is not None:
            yield
            return
        with contextlib.ExitStack() as cleanup:
            self._pinned_rows = _PinnedRows(names, keep_partitions, cleanup)
            try:
                yield
            finally:
                self._pinned_rows = None

    def _get_snapshot(self) -> Snapshot | None:
        return None if self._pinned_rows is None else self._pinned_rows.snapshot

    def _take_snapshot(self) -> None:
        """Evaluate the pinned columns, if there are any and this has not been done."""
        self._require_batch()
        pinned = self._pinned_rows
        if pinned is None or pinned.snapshot is not None:
            return
        frame = self._select_columns(pinned.names)
        if not pinned.keep_partitions:
            frame = _coalesce_local_partitions(frame)
        pinned.snapshot = pinned.cleanup.enter_context(create_snapshot(frame))

    def _select_non_null(self, name: str) -> DataFrame:
        values = self._select_columns([name])
        return values.where(values[0].isNotNull())

    def _require_batch(self) -> None:
        if self.frame.isStreaming:
            raise DataError("a streaming DataFrame cannot be fitted; fit a batch of it")

    def is_empty(self) -> bool:
        return self.frame.isEmpty()

    def has_scalars(self, name: str) -> bool:
        return isinstance(self._get_type(name), _NUMBER_TYPES | types.NullType)

    def has_times(self, name: str) -> bool:
        timestamp_types = types.TimestampType | types.TimestampNTZType
        time_types = types.DateType | timestamp_types | types.DayTimeIntervalType
        return isinstance(self._get_type(name), time_types)

    def has_vectors(self, name: str) -> bool:
        data_type = self._get_type(name)
        if isinstance(data_type, types.ArrayType):
            return isinstance(data_type.elementType, _NUMBER_TYPES)
        return is_vector_udt(data_type)

    def get_arrow_type(self, name: str) -> pa.DataType:
        data_type = self._get_type(name)
        if isinstance(data_type, types.TimestampType):
            return self._get_timestamp_type()
        return to_arrow_type(data_type)

    def describe_numeric(self, name: str) -> Numeric:
        field = self._schema[self._find_index(name)]
        if isinstance(field.dataType, _NUMBER_TYPES | types.NullType):
            return Numeric(name)
        if length := field.metadata.get("ml_attr", {}).get("num_attrs"):
            return Numeric(name, length)
        first = self.get_first_value(name)
        if not self.has_vectors(name):
            raise build_not_numeric_error(name, field.dataType.simpleString(), first)
        if first is None:
            raise build_no_rows_error() if self.is_empty() else build_no_values_error(name)
        assert isinstance(first, Sized)
        return Numeric(name, len(first))

    def get_first_value(self, name: str) -> object:
        row = self._select_non_null(name).first()
        return None if row is None else row[0]

    def read_distinct_values(self, name: str, max_count: int) -> pa.Array:
        self._take_snapshot()
        values = collation.select_distinct_values(self._select_non_null(name))
        array = values.limit(max_count).toArrow().column(0).combine_chunks()
        if isinstance(self._get_type(name), types.TimestampType):
            return array.cast(self._get_timestamp_type())  # `toArrow` always gives UTC.
        return array

    def _get_timestamp_type(self) -> pa.DataType:
        """Return the type in which tasks receive a TIMESTAMP."""
        return pa.timestamp("us", self.frame.sparkSession.conf.get("spark.sql.session.timeZone"))

    def read_levels(
        self, names: Sequence[str], max_count: int, split_words: bool = False
    ) -> list[set[str]]:
        for name in names:
            is_atomic = isinstance(self._get_type(name), types.AtomicType | types.NullType)
            if not (is_atomic or split_words):
                raise build_not_categorical_error(name)
        self._take_snapshot()

        levels = {}
        for name in names:
            if collation.is_collated(self._get_type(name)) and not split_words:
                values = collation.select_distinct_values(self._select_columns([name]))
                [levels[name]] = collect_levels(values, [name], max_count, split_words)
        if other_names := [name for name in names if name not in levels]:
            frame = self._select_columns(other_names)
            level_sets = collect_levels(frame, other_names, max_count, split_words)
            levels |= zip(other_names, level_sets, strict=True)
        return [levels[name] for name in names]

    @contextlib.contextmanager
    def load(self, layout: Layout, keep_partitions: bool, purpose: str) -> Iterator[Backend]:
        self._require_batch()
        spark = self.frame.sparkSession
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.pin_rows(layout.columns, keep_partitions))
            frame = self._select_training_rows(layout, keep_partitions)
            frame = stack.enter_context(session.freeze_plan(frame))
            # The stack exits last, so that the cleanup is not among the jobs that are cancelled.
            with session.tag_jobs(spark, f"spark-em {purpose}"):
                with session.disable_batch_byte_limit(spark, layout.values_per_row):
                    backend = _create_backend(frame, layout)
                    stack.callback(_close_backend, spark, backend)
                    backend.load()
                if snapshot := self._get_snapshot():
                    snapshot.verify_rows()
                backend.errors.raise_if_any()
                if not backend.row_count:
                    raise build_no_rows_error(is_weighted=layout.weights is not None)
                yield backend

    def _select_inputs(self, layout: Layout) -> DataFrame:
        """Return the aliased `layout.columns`, with levels in place of collated strings."""
        inputs = {name: self._get_aliased_field(name) for name in layout.columns}
        frame = self._select_columns(layout.columns)
        frame, matched_inputs = collation.match_levels(frame, inputs, layout)
        if matched_inputs == inputs:
            return frame
        return frame.selectExpr(
            *(f"{matched_inputs[name].name} AS {field.name}" for name, field in inputs.items())
        )

    def _select_training_rows(self, layout: Layout, keep_partitions: bool) -> DataFrame:
        if layout.sequences is not None:
            self._take_snapshot()
            return self._sort_steps(self._select_inputs(layout), layout, is_cached=True)
        frame = self._select_inputs(layout)
        if keep_partitions or self._get_snapshot() is not None:
            return frame
        return _coalesce_local_partitions(frame)

    def with_columns(self, layout: Layout, function: RowFunction, template: Columns) -> DataFrame:
        name_counts = Counter(name.lower() for name in self.names)
        if all(name_counts[name.lower()] == 1 for name in layout.columns):
            inputs = {name: self._schema[self._find_index(name)] for name in layout.columns}
            return self._append_results(self.frame, inputs, layout, function, template)
        # Spark cannot refer to one of two columns whose names differ only in case.
        inputs = {name: self._get_aliased_field(name) for name in layout.columns}
        scored = self._append_results(self._aliased_frame, inputs, layout, function, template)
        return scored.toDF(*self.names, *(name for name in template if name not in inputs))

    def _append_results(
        self,
        frame: DataFrame,
        inputs: Mapping[str, types.StructField],
        layout: Layout,
        function: RowFunction,
        template: Columns,
    ) -> DataFrame:
        """`inputs` holds the field of `frame` for each of `layout.columns`."""
        frame, matched_inputs = collation.match_levels(frame, inputs, layout)
        if layout.sequences is not None:
            for name in _list_id_columns(layout):
                if collation.is_collated(
                    matched_inputs[name].dataType
                ):  # Sorting overwrites these ids.
                    id_field = types.StructField(create_temporary_name(), inputs[name].dataType)
                    frame = frame.withColumn(id_field.name, quote_column(inputs[name].name))
                    matched_inputs[name] = id_field
            frame = self._sort_steps(frame, layout, is_cached=False, inputs=matched_inputs)
            function = self._link_segments(function, layout)
        scored = scoring.append_results(
            frame, matched_inputs, layout, function, template, self._vector_type
        )
        level_names = [
            field.name for name, field in matched_inputs.items() if field != inputs[name]
        ]
        return scored.drop(*level_names) if level_names else scored

    def forecast(self, layout: Layout, function: ForecastFunction, template: Columns) -> DataFrame:
        steps = self._sort_steps(self._select_inputs(layout), layout, is_cached=False)
        id_column = get_sequence_spec(layout).id_column
        linked_function = self._link_segments(function, layout)
        forecast = functools.partial(compute_forecasts, id_column, linked_function)
        task = functools.partial(tasks.map_segments, layout.columns, layout, forecast)
        id_columns = _list_id_columns(layout)
        schema = _build_output_schema([self._get_type(name) for name in id_columns], template)
        return session.map_arrow(steps, task, schema).toDF(*id_columns, *template)

    def _sort_steps(
        self,
        frame: DataFrame,
        layout: Layout,
        is_cached: bool,
        inputs: Mapping[str, types.StructField] | None = None,
    ) -> DataFrame:
        """Sort `frame` by sequence and time. By default, its `inputs` are the aliased columns."""
        inputs = inputs or {name: self._get_aliased_field(name) for name in layout.columns}
        order_column = get_sequence_spec(layout).order_column
        if order_column is None:
            raise DataError(
                "the rows of a Spark DataFrame have no order; name the column of times with order="
            )
        if frame.isStreaming:
            raise DataError("the sequences of a streaming DataFrame have no end; use a batch of it")
        with session.tag_jobs(frame.sparkSession, "spark-em sequences"):
            partition_count = sequences.choose_partition_count(frame, is_cached)
        id_aliases = [quote_name(inputs[name].name) for name in _list_id_columns(layout)]
        order_field = inputs[order_column]
        order_field = types.StructField(quote_name(order_field.name), order_field.dataType)
        times = sequences.build_time_expression(frame.sparkSession, order_field, order_column)
        lowest_id_alias = None
        for name in _list_id_columns(layout):
            if collation.is_collated(inputs[name].dataType):
                lowest_id_alias = inputs[name].name
        return sequences.sort_steps(frame, id_aliases, times, partition_count, lowest_id_alias)

    def _link_segments[Function: SegmentLinking](
        self, function: Function, layout: Layout
    ) -> Function:
        """Compute the boundary messages of any split sequences now, though scoring is lazy."""
        id_aliases = [self._get_alias(name) for name in _list_id_columns(layout)]
        with session.tag_jobs(self.frame.sparkSession, "spark-em long sequences"):
            if not sequences.has_split_sequences(self._aliased_frame, id_aliases):
                return function
        with self.load(layout, keep_partitions=False, purpose="long sequences") as backend:
            return function.link_segments(backend)

    def aggregate_by_key(
        self,
        keys: Sequence[str],
        columns: Sequence[str],
        function: KeyedFunction,
        schema: pa.Schema,
    ) -> DataFrame:
        names = list(dict.fromkeys([*keys, *columns]))
        key_aliases = [self._get_alias(key) for key in keys]
        grouped = keyed.group_rows(self._select_columns(names), key_aliases)
        return keyed.apply_by_key(grouped, names, keys, function, len(keys), schema)

    def transform_by_key(
        self,
        models: Source,
        keys: Sequence[str],
        columns: Sequence[str],
        function: KeyedFunction,
        schema: pa.Schema,
        level_readers: Mapping[str, LevelReader],
    ) -> DataFrame:
        self.require_same_location(models)
        assert isinstance(models, SparkSource)
        model_frame = models._select_columns([*keys, "model"])
        key_aliases = [self._get_alias(key) for key in keys]
        converters = [build_key_converter(key, models, self) for key in keys]
        collated = [name for name in level_readers if collation.is_collated(self._get_type(name))]
        readers = {self._get_alias(name): level_readers[name] for name in collated}
        grouped = keyed.group_rows_with_models(
            self._aliased_frame, model_frame, key_aliases, converters, readers
        )
        match_columns = list_match_columns(len(keys))
        names = [*self.names, *match_columns, *map(format_level_column, collated), MODEL_COLUMN]
        return keyed.apply_by_key(grouped, names, match_columns, function, len(self.names), schema)


def _list_id_columns(layout: Layout) -> list[str]:
    """Return the column of sequence ids in a list, which is empty for a single sequence."""
    id_column = get_sequence_spec(layout).id_column
    return [] if id_column is None else [id_column]


def _build_output_schema(kept_types: list[types.DataType], template: Columns) -> types.StructType:
    return build_aliased_schema([*kept_types, *map(infer_spark_type, template.values())])


def _coalesce_local_partitions(frame: DataFrame) -> DataFrame:
    partition_count = session.choose_local_partition_count(frame.sparkSession)
    return frame if partition_count is None else frame.coalesce(partition_count)


def _create_backend(frame: DataFrame, layout: Layout) -> SparkBackend:
    load_id = uuid.uuid4().hex

    def plan_write(partitions: list[int] | None) -> DataFrame:
        task = functools.partial(tasks.write_block_file, layout, load_id, partitions)
        return session.map_arrow(frame, task, MESSAGE_SCHEMA)

    if session.is_classic(frame.sparkSession):
        return ClassicBackend(plan_write(None), load_id)
    return ConnectBackend(plan_write, load_id)


def _close_backend(spark: SparkSession, backend: SparkBackend) -> None:
    # An error here means that Spark itself has failed, and the earlier error is the one to report.
    with (
        contextlib.suppress(Exception),
        session.tag_jobs(spark, "spark-em clean-up", _CLEANUP_TIMEOUT_SECONDS),
    ):
        backend.close()
