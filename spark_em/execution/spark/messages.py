"""Pickled Python values as the rows of a DataFrame, between Arrow tasks and to the driver."""

import pickle
from collections.abc import Iterable

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

type Batches = Iterable[pa.RecordBatch]

MESSAGE_SCHEMA = "partition int, message binary"


def get_partition_index() -> int:
    """Return the index of the partition that the current task computes."""
    context = TaskContext.get()
    assert context is not None
    return context.partitionId()


def encode_message(value: object, partition: int | None = None) -> pa.RecordBatch:
    """Return one row of `MESSAGE_SCHEMA`. `partition` defaults to that of the current task."""
    if partition is None:
        partition = get_partition_index()
    columns = [pa.array([partition], pa.int32()), pa.array([pickle.dumps(value)])]
    return pa.record_batch(columns, ["partition", "message"])


def read_messages(batches: Batches) -> list[tuple[int, bytes]]:
    """Return the partition and the pickled value of each row of a task's input."""
    return [(row["partition"], row["message"]) for batch in batches for row in batch.to_pylist()]


def decode_messages[Value](
    messages: Iterable[tuple[int, bytes]], value_type: type[Value]
) -> list[tuple[int, Value]]:
    """Return the partition and the value of each message."""
    decoded = [(partition, pickle.loads(message)) for partition, message in messages]
    assert all(isinstance(value, value_type) for _, value in decoded)
    return decoded


def collect_messages[Value](frame: DataFrame, value_type: type[Value]) -> list[tuple[int, Value]]:
    """Compute a DataFrame of `MESSAGE_SCHEMA`, and decode its rows on the driver."""
    return decode_messages(((row[0], row[1]) for row in frame.collect()), value_type)


def drain_batches(batches: Batches) -> None:
    """Consume a task's input. Spark kills the worker of a task that leaves input unread."""
    for _ in batches:
        pass
