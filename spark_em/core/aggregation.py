"""The one distributed operation: the sum of a function over all blocks."""

from collections.abc import Callable
from typing import Protocol, Self

from spark_em.core.blocks import Block


class Addable(Protocol):
    """The result of a task on one block. Addition must be associative."""

    def __add__(self, other: Self, /) -> Self: ...


class Aggregate(Protocol):
    """The signature of `Backend.aggregate`."""

    def __call__[Result: Addable](
        self, task: Callable[[Block], Result], result_bytes: int = 0
    ) -> Result:
        """Return the sum of `task(block)` over all blocks.

        `result_bytes` is the approximate size of one result; it sets the depth of the tree.
        """
