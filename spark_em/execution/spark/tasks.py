"""The functions that run in the executors' RDD workers, which must not import pyarrow."""

import functools
import gc
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

lazy from pyspark import Broadcast

from spark_em.core.aggregation import Addable
from spark_em.core.blocks import Block
from spark_em.core.validation import ValidationErrors
from spark_em.execution.spark import block_files
from spark_em.execution.spark.partial_sums import CHECKSUM_MODULUS, PartialSum, sum_by_index
lazy from spark_em.kernels.hashing import compute_checksum

#: Pickled into a task's command. The task's few bytes of input wait 40 ms for TCP to acknowledge
#: the command, unless that is longer than two loopback segments and so is acknowledged at once.
TASK_PADDING = bytes(140_000)


@dataclass(frozen=True)
class UncommittedFile:
    """A newly written block file, and the invalid values that were found while encoding it."""

    temporary_path: Path
    errors: ValidationErrors


@dataclass(frozen=True)
class PartitionMetadata:
    """Describes a partition's block file. This is all that Spark itself caches."""

    partition: int
    row_count: int
    value_count: int
    checksum: int
    file_bytes: int
    location: str
    errors: ValidationErrors

    def get_path(self, load_id: str) -> Path:
        """Return the file's path. It includes the checksum, so other rows cannot match it."""
        name = f"{self.partition}-{self.checksum:016x}-{self.file_bytes}"
        return block_files.get_directory(load_id, self.partition) / name


@dataclass(frozen=True)
class PassRequest[Result: Addable]:
    """What the driver sends to every partition for one pass.

    Attributes:
        preserves_order: Whether the sums that follow a lost partition go to the driver unadded.
    """

    task: Callable[[Block], Result]
    preserves_order: bool


def commit_block_files(
    load_id: str, partition: int, messages: Iterable[tuple[int, bytes]]
) -> Iterator[PartitionMetadata]:
    """Rename the `UncommittedFile` in each message after its content, and yield its metadata."""
    for _, message in messages:
        uncommitted: UncommittedFile = pickle.loads(message)
        path = uncommitted.temporary_path
        row_count = 0
        checksum = 0
        with path.open("rb") as file:
            value_count = block_files.count_values(file)
            for block in block_files.read_blocks(file, partition):
                row_count += len(block)
                checksum = (checksum + compute_checksum(block)) % CHECKSUM_MODULUS
        metadata = PartitionMetadata(
            partition,
            row_count,
            value_count,
            checksum,
            file_bytes=path.stat().st_size,
            location=block_files.get_location(),
            errors=uncommitted.errors,
        )
        path.replace(metadata.get_path(load_id))
        yield metadata


def sum_block_files(
    load_id: str, pickled_request: bytes, files: Iterable[PartitionMetadata]
) -> PartialSum:
    """Sum the task of a `PassRequest` over the blocks in `files`."""
    request: PassRequest = pickle.loads(pickled_request)
    total: PartialSum = PartialSum()
    for metadata in files:
        try:
            file = metadata.get_path(load_id).open("rb")
        except FileNotFoundError:
            total += PartialSum.from_lost_partition(metadata.partition, request.preserves_order)
            continue
        with file:
            for block in block_files.read_blocks(file, metadata.partition):
                total += PartialSum(request.task(block))
        locations = frozenset([block_files.get_location()])
        total += PartialSum(checksum=metadata.checksum, locations=locations)
    freeze_imported_objects()
    return total


def run_broadcast_request(
    load_id: str, request: Broadcast[bytes], padding: bytes, files: Iterable[PartitionMetadata]
) -> Iterator[PartialSum]:
    """Yield a partition's sum. `padding` is `TASK_PADDING`, and is not read."""
    yield sum_block_files(load_id, request.value, files)


def attach_index(partition: int, sums: Iterable[PartialSum]) -> list[tuple[int, PartialSum]]:
    return [(partition, partial) for partial in sums]


def sum_group(indexed_sums: Iterable[tuple[int, PartialSum]]) -> list[PartialSum]:
    return [sum_by_index(indexed_sums)]


@functools.cache
def freeze_imported_objects() -> None:
    """Exclude all existing objects from garbage collection, once in each worker.

    Spark collects garbage after every task, and traversing Numba's objects takes 30 ms.
    """
    gc.collect()
    gc.freeze()
