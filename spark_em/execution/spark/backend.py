"""Passes over block files on the executors: the part that classic Spark and Connect share."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from pyspark import cloudpickle

from spark_em.core.aggregation import Addable
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError
from spark_em.core.validation import ValidationErrors
from spark_em.execution.spark.partial_sums import CHECKSUM_MODULUS, PartialSum
from spark_em.execution.spark.tasks import PartitionMetadata, PassRequest

logger = logging.getLogger("spark_em")

#: Up to this many bytes of partial sums go directly to the driver, which saves a stage each pass.
MAX_DIRECT_BYTES = 64 << 20
#: So do the sums of this many partitions, since a second level would at most halve their number.
_MAX_DIRECT_PARTITIONS = 4
#: Half of Spark's default `spark.driver.maxResultSize`.
_MAX_DRIVER_BYTES = 512 << 20
#: Each attempt doubles the tasks; more attempts reach busier executors, but delay the return.
_REMOVAL_ATTEMPTS = 4
#: Time for cancelled tasks to stop writing, and for busy cores to become free.
_REMOVAL_INTERVAL_SECONDS = 0.1


def build_changed_rows_error() -> DataError:
    return DataError(
        "the rows changed during the fit: Spark recomputed some partitions and got "
        "different rows. Write the DataFrame to storage, or checkpoint it, and fit that"
    )


class SparkBackend(ABC):
    """A `Backend` in which computing a partition writes its block file and yields its metadata.

    The metadata is cached, so Spark schedules each pass's task on the executor that has the file,
    and writes the file again elsewhere if that executor is lost.
    """

    def __init__(self, load_id: str) -> None:
        """`load_id` is unique to this load, and names its directory on each executor."""
        self.row_count = 0
        self.value_count = 0
        self.errors = ValidationErrors()
        self._load_id = load_id
        self._locations: set[str] = set()
        self._checksum = 0
        self._partition_count = 0

    @abstractmethod
    def _cache_metadata(self) -> list[PartitionMetadata]:
        """Compute every partition, and cache and return its metadata."""

    @abstractmethod
    def _uncache_metadata(self) -> None: ...

    @abstractmethod
    def _sum_partitions(self, pickled_request: bytes, group_count: int | None) -> PartialSum:
        """Sum over all partitions in order; given `group_count`, first within that many groups."""

    @abstractmethod
    def _recompute_partitions(
        self, pickled_request: bytes, partitions: list[int]
    ) -> dict[int, PartialSum]:
        """Encode `partitions` again, and return the sum over each."""

    @abstractmethod
    def _remove_files(self, tasks_per_core: int) -> list[str]:
        """Run tasks that remove this load's files, and return the locations where they ran."""

    def load(self) -> None:
        """Write the block files. They are invalid if this adds to `errors`."""
        for metadata in self._cache_metadata():
            self.errors.merge_errors(metadata.errors)
            self._locations.add(metadata.location)
            self._checksum = (self._checksum + metadata.checksum) % CHECKSUM_MODULUS
            self.row_count += metadata.row_count
            self.value_count += metadata.value_count
            self._partition_count += 1

    def aggregate[Result: Addable](
        self, task: Callable[[Block], Result], result_bytes: int = 0
    ) -> Result:
        fits_on_driver = self._partition_count * result_bytes <= _MAX_DRIVER_BYTES
        # Spark's own pickling of a broadcast would reject a model defined in the user's script.
        pickled_request = cloudpickle.dumps(PassRequest(task, preserves_order=fits_on_driver))
        total = self._sum_partitions(pickled_request, self._choose_group_count(result_bytes))
        if total.lost_partitions:
            logger.info("encoding %d partitions again", len(total.lost_partitions))
            recomputed = self._recompute_partitions(pickled_request, total.lost_partitions)
            total = total.with_recomputed(recomputed)
        if total.checksum != self._checksum:
            raise build_changed_rows_error()
        self._locations |= total.locations
        return total.get_result()

    def _choose_group_count(self, result_bytes: int) -> int | None:
        """Return the number of groups in a two-level sum, or None to sum on the driver."""
        total_bytes = self._partition_count * result_bytes
        if total_bytes <= MAX_DIRECT_BYTES or self._partition_count <= _MAX_DIRECT_PARTITIONS:
            return None
        return max(min(int(self._partition_count**0.5), _MAX_DRIVER_BYTES // result_bytes), 1)

    def close(self) -> None:
        """Uncache the metadata and remove the files.

        Spark cannot address an executor, so tasks are submitted until one has run on each.
        """
        self._uncache_metadata()
        # After a failed load the locations are unknown, and cancelled tasks may still be writing.
        min_attempts = 1 if self._locations else 2
        for attempt in range(_REMOVAL_ATTEMPTS):
            self._locations -= set(self._remove_files(tasks_per_core=2**attempt))
            if not self._locations and attempt + 1 >= min_attempts:
                return
            time.sleep(_REMOVAL_INTERVAL_SECONDS)
        logger.info(
            "%d executors are lost or busy; Spark removes their files", len(self._locations)
        )
