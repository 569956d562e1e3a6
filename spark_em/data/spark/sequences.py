"""Shuffling and sorting a DataFrame by sequence and time, so that `sequences` can encode it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, functions, types

from spark_em.core.sequences import MAX_SEGMENT_STEPS
from spark_em.data.arrow_times import ExactTimes, parse_times
from spark_em.data.spark.collation import find_lowest_string, to_binary
from spark_em.data.times import (
    BUCKET_STEPS,
    NO_BUCKET,
    Arithmetic,
    TimeType,
    compute_buckets,
    compute_times,
)
from spark_em.execution.spark import session

#: A smaller partition would not amortize its task's overhead in each pass.
_MIN_ROWS_PER_PARTITION = 50_000
#: Larger input partitions are split, which bounds each task's sort and adds parallelism.
_MAX_ROWS_PER_PARTITION = 2_000_000
#: The columns that `sort_steps` appends. They may stand beside the user's own.
TIME_ALIAS = "spark_em_time"
BUCKET_ALIAS = "spark_em_bucket"
_EXTENT_ALIAS = "spark_em_extent"
_TIE_BREAKER_ALIAS = "spark_em_tie_breaker"


class StepTimes(NamedTuple):
    """The times as doubles, and a column that orders the steps whose doubles are equal."""

    rounded: Column
    tie_breaker: Column


def _parse_batch(text: pa.Array) -> pa.Array:
    arrays = [pa.array(values, from_pandas=True) for values in parse_times(text)]
    return pa.StructArray.from_arrays(arrays, ExactTimes._fields)


@dataclass(frozen=True)
class _SparkTimeColumn:
    """A `TimeColumn` on Spark: an SQL expression and its type."""

    expression: str
    data_type: types.DataType
    spark: SparkSession

    @property
    def time_type(self) -> TimeType | None:
        match self.data_type:
            case types.DateType():
                return TimeType.DATE
            case types.TimestampType() | types.TimestampNTZType():
                return TimeType.TIMESTAMP
            case types.StringType():
                return TimeType.TEXT
            case types.NumericType() | types.NullType():
                return TimeType.NUMBER
        return None

    @property
    def type_name(self) -> str:
        return self.data_type.simpleString()

    @property
    def ticks_per_second(self) -> float:
        return 1e6

    @functools.cached_property
    def parsed_text(self) -> Column:
        """The `ExactTimes` of a TEXT column. A cast has another syntax, and no nanoseconds."""
        fields = [types.StructField(name, types.DoubleType()) for name in ExactTimes._fields]
        with session.configure_python_workers(self.spark):
            parse = functions.arrow_udf(_parse_batch, types.StructType(fields))  # type: ignore[call-overload]
            parsed: Column = parse(functions.expr(self.expression))
        return parsed

    def parse_text(self) -> Column:
        return self.parsed_text["rounded"]

    def count_ticks(self) -> Column:
        if isinstance(self.data_type, types.TimestampNTZType):
            # `timestampdiff` would cast to TIMESTAMP, which shifts the hour that a zone skips.
            interval = f"{self.expression} - TIMESTAMP_NTZ '1970-01-01'"
            return functions.expr(f"bigint(cast({interval} AS DECIMAL(19, 6)) * 1000000)")
        return functions.expr(f"unix_micros({self.expression})")

    def count_days(self) -> Column:
        return functions.expr(f"double(unix_date({self.expression}))")

    def to_floats(self) -> Column:
        return functions.expr(f"double({self.expression})")


_ARITHMETIC = Arithmetic[Column](
    divide=lambda numerator, denominator: functions.nanvl(
        functions.try_divide(numerator, denominator), functions.lit(0.0)
    ),
    minimum=lambda values, bound: functions.least(values, functions.lit(bound)),
    floor=functions.floor,
    ceil=functions.ceil,
)


def build_time_expression(spark: SparkSession, field: types.StructField, name: str) -> StepTimes:
    """Return the times in an aliased `field`, which the user calls `name`."""
    column = _SparkTimeColumn(field.name, field.dataType, spark)
    is_text = column.time_type is TimeType.TEXT
    tie_breaker = column.parsed_text["remainders"] if is_text else functions.expr(field.name)
    return StepTimes(compute_times(column, name), tie_breaker)


def sort_steps(
    frame: DataFrame,
    id_aliases: list[str],
    times: StepTimes,
    partition_count: int | None,
    lowest_id_alias: str | None,
) -> DataFrame:
    """Append the time and the bucket, partition by sequence and bucket, and sort by time.

    Args:
        id_aliases: The column of sequence ids, or none for a single sequence.
        lowest_id_alias: For collated ids, the column to receive each sequence's lowest spelling.
            The other columns of `frame` keep their identities.
    """
    timed = frame.withColumns({TIME_ALIAS: times.rounded, _TIE_BREAKER_ALIAS: times.tie_breaker})
    collated_ids = [] if lowest_id_alias is None else list(map(functions.col, id_aliases))
    extent = functions.struct(
        functions.count("*").alias("step_count"),
        functions.min(TIME_ALIAS).alias("first_time"),
        functions.max(TIME_ALIAS).alias("last_time"),
        *(functions.col(alias).alias("id") for alias in id_aliases),
        *(functions.min(to_binary(ids)).alias("lowest_id") for ids in collated_ids),
    )
    extents = timed.groupBy(*id_aliases).agg(extent.alias(_EXTENT_ALIAS)).select(_EXTENT_ALIAS)
    extent = functions.col(_EXTENT_ALIAS)
    long_extents = functions.broadcast(extents.where(extent["step_count"] > BUCKET_STEPS))
    is_same_sequence = [functions.col(alias) == extent["id"] for alias in id_aliases]
    joined = timed.join(long_extents, is_same_sequence or functions.lit(True), "left")

    # The extent of a short sequence is null, and therefore so are its computed buckets.
    buckets = compute_buckets(
        functions.col(TIME_ALIAS),
        extent["first_time"],
        extent["last_time"],
        extent["step_count"],
        _ARITHMETIC,
    )
    buckets = functions.coalesce(buckets, functions.lit(NO_BUCKET))
    bucketed = joined.withColumn(BUCKET_ALIAS, buckets)

    if partition_count is None:
        shuffled = bucketed.repartition(*id_aliases, BUCKET_ALIAS)
    else:
        shuffled = bucketed.repartition(partition_count, *id_aliases, BUCKET_ALIAS)
    if lowest_id_alias is not None:
        lowest_in_bucket = find_lowest_string(collated_ids[0], [BUCKET_ALIAS])
        lowest_ids = functions.coalesce(extent["lowest_id"], lowest_in_bucket)
        shuffled = shuffled.withColumn(lowest_id_alias, lowest_ids)
    steps = shuffled.drop(_EXTENT_ALIAS)
    steps = steps.sortWithinPartitions(*id_aliases, TIME_ALIAS, _TIE_BREAKER_ALIAS)
    return steps.drop(_TIE_BREAKER_ALIAS)


def choose_partition_count(frame: DataFrame, is_cached: bool) -> int | None:
    """Return the number of shuffle partitions, or None if Spark will coalesce its default 200.

    Spark does not coalesce those of a cached plan, and over Connect a load is one.
    """
    if local_count := session.choose_local_partition_count(frame.sparkSession):
        return local_count
    if session.is_classic(frame.sparkSession) or not is_cached:
        return None
    partitions = frame.select(functions.spark_partition_id().alias("partition"))
    summary = partitions.agg(functions.count("*"), functions.max("partition"))
    [(row_count, last_partition)] = summary.collect()
    extra_count = max(last_partition or 0, row_count // _MAX_ROWS_PER_PARTITION)
    return 1 + min(extra_count, row_count // _MIN_ROWS_PER_PARTITION)


def has_split_sequences(frame: DataFrame, id_aliases: list[str]) -> bool:
    """Return whether any sequence is longer than one segment. This runs a job."""
    lengths = frame.groupBy(*id_aliases).count()
    return not lengths.where(functions.col("count") > MAX_SEGMENT_STEPS).isEmpty()
