"""Passes on a classic session: broadcast, `mapPartitions`, `treeAggregate`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator

from pyspark import StorageLevel
from pyspark.sql import DataFrame

from spark_em.execution.spark import block_files, tasks
from spark_em.execution.spark.backend import SparkBackend
from spark_em.execution.spark.partial_sums import PartialSum
from spark_em.execution.spark.tasks import PartitionMetadata

type _PartitionTask = Callable[[Iterable[PartitionMetadata]], Iterator[PartialSum]]


class ClassicBackend(SparkBackend):
    def __init__(self, uncommitted_files: DataFrame, load_id: str) -> None:
        """Computing a partition of `uncommitted_files` writes a file and yields one message."""
        super().__init__(load_id)
        messages = uncommitted_files.rdd
        commit_files = functools.partial(tasks.commit_block_files, load_id)
        self._context = messages.context
        self._uncached_metadata = messages.mapPartitionsWithIndex(commit_files)
        self._metadata = messages.mapPartitionsWithIndex(commit_files)

    def _cache_metadata(self) -> list[PartitionMetadata]:
        return self._metadata.persist(StorageLevel.MEMORY_AND_DISK).collect()

    def _uncache_metadata(self) -> None:
        self._metadata.unpersist(blocking=True)

    @contextlib.contextmanager
    def _broadcast_request(self, pickled_request: bytes) -> Iterator[_PartitionTask]:
        broadcast = self._context.broadcast(pickled_request)
        try:
            yield functools.partial(
                tasks.run_broadcast_request, self._load_id, broadcast, tasks.TASK_PADDING
            )
        finally:
            broadcast.destroy(blocking=False)

    def _sum_partitions(self, pickled_request: bytes, group_count: int | None) -> PartialSum:
        with self._broadcast_request(pickled_request) as sum_partition:
            sums = self._metadata.mapPartitions(sum_partition)
            if group_count is not None:
                # treeAggregate's own upper levels add in order of arrival, so results would vary.
                sums = (
                    sums.mapPartitionsWithIndex(tasks.attach_index)
                    .partitionBy(group_count, int)
                    .mapPartitions(tasks.sum_group)
                )
            return sums.treeAggregate(PartialSum(), operator.add, operator.add, depth=1)

    def _recompute_partitions(
        self, pickled_request: bytes, partitions: list[int]
    ) -> dict[int, PartialSum]:
        with self._broadcast_request(pickled_request) as sum_partition:
            sums = self._context.runJob(self._uncached_metadata, sum_partition, partitions)
        return dict(zip(partitions, sums, strict=True))

    def _remove_files(self, tasks_per_core: int) -> list[str]:
        task_count = tasks_per_core * self._context.defaultParallelism
        load_ids = self._context.parallelize([self._load_id] * task_count, task_count)
        return load_ids.map(block_files.remove_files).collect()
