"""The functions of `tasks` for Spark Connect, where they run in `mapInArrow` and pass messages."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from spark_em.execution.spark import block_files, tasks
from spark_em.execution.spark.messages import (
    Batches,
    decode_messages,
    drain_batches,
    encode_message,
    get_partition_index,
    read_messages,
)
from spark_em.execution.spark.partial_sums import PartialSum, sum_by_index

type ArrowTask = Callable[[Batches], Batches]


def run_padded_task(padding: bytes, task: ArrowTask, batches: Batches) -> Iterator[pa.RecordBatch]:
    """Run any Arrow task. `padding` is `tasks.TASK_PADDING`, and is not read."""
    yield from task(batches)
    tasks.freeze_imported_objects()


def commit_block_files(load_id: str, batches: Batches) -> Batches:
    messages = read_messages(batches)
    for metadata in tasks.commit_block_files(load_id, get_partition_index(), messages):
        yield encode_message(metadata)


def sum_block_files(load_id: str, pickled_request: bytes, batches: Batches) -> Batches:
    for partition, metadata in decode_messages(read_messages(batches), tasks.PartitionMetadata):
        yield encode_message(tasks.sum_block_files(load_id, pickled_request, [metadata]), partition)


def sum_group(batches: Batches) -> Batches:
    """Add a group of partial sums. The result has the group's lowest partition index."""
    indexed_sums = decode_messages(read_messages(batches), PartialSum)
    if indexed_sums:
        first_partition = min(partition for partition, _ in indexed_sums)
        yield encode_message(sum_by_index(indexed_sums), first_partition)


def remove_files(load_id: str, batches: Batches) -> Batches:
    drain_batches(batches)
    yield encode_message(block_files.remove_files(load_id))
