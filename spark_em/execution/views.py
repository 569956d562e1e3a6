"""Backends that read the blocks of other backends, without copying them."""

from collections.abc import Callable
from dataclasses import dataclass

from spark_em.core.aggregation import Addable
from spark_em.core.blocks import Block
from spark_em.execution.backend import Backend

type Reweighting = Callable[[Block], Block]


@dataclass(frozen=True)
class _ReweightedTask[Result]:
    task: Callable[[Block], Result]
    reweight: Reweighting

    def __call__(self, block: Block) -> Result:
        return self.task(self.reweight(block))


@dataclass(frozen=True)
class ReweightedBackend:
    """Applies `reweight` to each block as it is read. That may drop rows, so counts are bounds."""

    backend: Backend
    reweight: Reweighting

    @property
    def row_count(self) -> int:
        return self.backend.row_count

    @property
    def value_count(self) -> int:
        return self.backend.value_count

    def aggregate[Result: Addable](
        self, task: Callable[[Block], Result], result_bytes: int = 0
    ) -> Result:
        return self.backend.aggregate(_ReweightedTask(task, self.reweight), result_bytes)


@dataclass(frozen=True)
class ConcatenatedBackend:
    """The blocks of `first`, followed by those of `second`."""

    first: Backend
    second: Backend

    @property
    def row_count(self) -> int:
        return self.first.row_count + self.second.row_count

    @property
    def value_count(self) -> int:
        return self.first.value_count + self.second.value_count

    def aggregate[Result: Addable](
        self, task: Callable[[Block], Result], result_bytes: int = 0
    ) -> Result:
        return self.first.aggregate(task, result_bytes) + self.second.aggregate(task, result_bytes)
