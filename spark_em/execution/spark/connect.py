"""Passes over Spark Connect, which has neither RDDs nor broadcasts: each is one `mapInArrow`."""

import functools
from collections.abc import Callable

from pyspark.sql import DataFrame

from spark_em.execution.spark import arrow_tasks
from spark_em.execution.spark.backend import SparkBackend
from spark_em.execution.spark.messages import MESSAGE_SCHEMA, collect_messages
from spark_em.execution.spark.partial_sums import PartialSum, sum_by_index
from spark_em.execution.spark.session import create_range_on_all_cores, map_arrow
from spark_em.execution.spark.tasks import PartitionMetadata


class ConnectBackend(SparkBackend):
    def __init__(self, plan_write: Callable[[list[int] | None], DataFrame], load_id: str) -> None:
        """`plan_write(partitions)` is the DataFrame that encodes `partitions`; None means all."""
        super().__init__(load_id)
        self._plan_write = plan_write
        self._metadata = self._plan_commit(None)

    def _plan_commit(self, partitions: list[int] | None) -> DataFrame:
        task = functools.partial(arrow_tasks.commit_block_files, self._load_id)
        return map_arrow(self._plan_write(partitions), task, MESSAGE_SCHEMA)

    def _plan_sums(self, metadata: DataFrame, pickled_request: bytes) -> DataFrame:
        task = functools.partial(arrow_tasks.sum_block_files, self._load_id, pickled_request)
        return map_arrow(metadata, task, MESSAGE_SCHEMA)

    def _cache_metadata(self) -> list[PartitionMetadata]:
        messages = collect_messages(self._metadata.persist(), PartitionMetadata)
        return [metadata for _, metadata in messages]

    def _uncache_metadata(self) -> None:
        self._metadata.unpersist(blocking=True)

    def _sum_partitions(self, pickled_request: bytes, group_count: int | None) -> PartialSum:
        sums = self._plan_sums(self._metadata, pickled_request)
        if group_count is not None:
            groups = sums.repartition(group_count, "partition")
            sums = map_arrow(groups, arrow_tasks.sum_group, MESSAGE_SCHEMA)
        return sum_by_index(collect_messages(sums, PartialSum))

    def _recompute_partitions(
        self, pickled_request: bytes, partitions: list[int]
    ) -> dict[int, PartialSum]:
        # Cached like the first load, since an uncached plan may coalesce its shuffle's partitions.
        metadata = self._plan_commit(partitions).persist()
        try:
            return dict(collect_messages(self._plan_sums(metadata, pickled_request), PartialSum))
        finally:
            metadata.unpersist()

    def _remove_files(self, tasks_per_core: int) -> list[str]:
        one_task_per_core = create_range_on_all_cores(self._metadata.sparkSession)
        frame = one_task_per_core
        for _ in range(tasks_per_core - 1):
            frame = frame.union(one_task_per_core)
        task = functools.partial(arrow_tasks.remove_files, self._load_id)
        messages = collect_messages(map_arrow(frame, task, MESSAGE_SCHEMA), str)
        return [location for _, location in messages]
