"""Blocks in this process, processed by one thread for each core."""

import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numba

from spark_em.core.aggregation import Addable
from spark_em.core.blocks import Block, round_to_cache_stride
from spark_em.core.sequences import SequenceBlock
from spark_em.execution.packed_blocks import StoredBlock, unpack_block

#: A task on this many values amortizes its dispatch to a thread.
_VALUES_PER_TASK = 1 << 16
#: For sequences, tasks are larger: fewer threads are used, but less time goes to Python.
_SEQUENCE_TASK_FACTOR = 4
#: However wide the rows, a task has this many, to amortize allocating and adding its statistics.
_MIN_ROWS_PER_TASK = 2048


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "spark-em")


if hasattr(os, "register_at_fork"):
    # A child process inherits the pool, but not its threads.
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def map_in_parallel[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item]
) -> Iterator[Output]:
    """Return the results in order. Kernels release the GIL; `NUMBA_NUM_THREADS` limits threads."""
    if len(items) < 2 or numba.config.NUMBA_NUM_THREADS == 1:
        return map(function, items)
    return _get_thread_pool().map(function, items)


class MemoryBackend:
    """A `Backend` over a list of blocks."""

    def __init__(self, blocks: Sequence[StoredBlock]) -> None:
        self._stored_blocks = blocks
        self.row_count = sum(len(block) for block in blocks)
        self.value_count = sum(block.value_count for block in blocks)

    @property
    def blocks(self) -> list[Block]:
        """All blocks as float64 at once. `aggregate` widens only those that are being read."""
        return list(map(unpack_block, self._stored_blocks))

    @classmethod
    def from_block(cls, rows: Block) -> Self:
        """Split `rows` into the smallest blocks that are worth a thread each."""
        row_count = _VALUES_PER_TASK * len(rows) // max(rows.value_count, 1)
        if isinstance(rows, SequenceBlock):
            row_count *= _SEQUENCE_TASK_FACTOR
        else:
            row_count = max(row_count, _MIN_ROWS_PER_TASK)
        return cls(rows.split_rows(round_to_cache_stride(row_count)))

    def aggregate[Result: Addable](
        self, task: Callable[[Block], Result], result_bytes: int = 0
    ) -> Result:
        results = map_in_parallel(lambda stored: task(unpack_block(stored)), self._stored_blocks)
        return functools.reduce(operator.add, results)
