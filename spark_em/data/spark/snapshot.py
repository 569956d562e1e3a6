"""One evaluation of a DataFrame, for a load that takes several jobs.

Levels and the extents of sequences must be known before a row can be encoded. The rows wait in
Spark's disk cache, which any executor can read, so each job sees the same rows.
"""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from pyspark import StorageLevel
from pyspark.sql import DataFrame, functions, types

from spark_em.execution.spark import session
from spark_em.execution.spark.backend import build_changed_rows_error

#: Without this, a cached plan keeps all of its shuffle's partitions, which are 200 by default.
_COALESCE_CACHED_PLAN_KEY = "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning"
#: The types that can be levels, ids or times, all of which Spark can hash.
_SCALAR_TYPES = (
    types.NumericType | types.BooleanType | types.StringType | types.BinaryType | types.DatetimeType
)


@dataclass(frozen=True)
class Snapshot:
    """A cached DataFrame, and its row count and checksum when it was first computed."""

    frame: DataFrame
    checksum: tuple[int, int | None]

    def verify_rows(self) -> None:
        """Raise a DataError if Spark has replaced lost partitions with different rows."""
        if _compute_checksum(self.frame) != self.checksum:
            raise build_changed_rows_error()


@contextlib.contextmanager
def create_snapshot(frame: DataFrame) -> Iterator[Snapshot]:
    """Compute `frame`, whose columns are aliased. Exiting the context removes the cache."""
    spark = frame.sparkSession
    # Spark shares one cache among equal plans. This true filter makes the plan unique.
    unique_frame = frame.where(functions.lit(uuid.uuid4().hex).isNotNull())
    with session.freeze_plan(unique_frame) as cached_frame:
        try:
            with session.override_setting(spark, _COALESCE_CACHED_PLAN_KEY, "true"):
                cached_frame.persist(StorageLevel.DISK_ONLY)
            with session.tag_jobs(spark, "spark-em read"):
                checksum = _compute_checksum(cached_frame)
            yield Snapshot(cached_frame, checksum)
        finally:
            session.call_ignoring_errors(cached_frame.unpersist, True)


def _compute_checksum(frame: DataFrame) -> tuple[int, int | None]:
    aliases = [field.name for field in frame.schema if _is_hashed(field.dataType)]
    row_hash = f"hash({', '.join(['0', *aliases])})"
    [(row_count, hash_sum)] = frame.selectExpr("count(*)", f"sum({row_hash})").collect()
    return row_count, hash_sum


def _is_hashed(data_type: types.DataType) -> bool:
    if isinstance(data_type, types.ArrayType):
        return isinstance(data_type.elementType, _SCALAR_TYPES)
    return isinstance(data_type, _SCALAR_TYPES)
