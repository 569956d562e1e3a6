"""The contract of a set of encoded blocks."""

from collections.abc import Callable
from typing import Protocol

from spark_em.core.aggregation import Addable
from spark_em.core.blocks import Block


class Backend(Protocol):
    """Stores blocks, and sums a function over them."""

    @property
    def row_count(self) -> int:
        """The number of rows in all blocks. A sequence or a segment is one row."""

    @property
    def value_count(self) -> int:
        """The approximate number of float64 values in all blocks."""

    def aggregate[Result: Addable](
        self, task: Callable[[Block], Result], result_bytes: int = 0
    ) -> Result:
        """Return the sum of `task(block)` over all blocks, in the same order on every run.

        `result_bytes` is the approximate size of one result; it sets the depth of the tree.
        """
