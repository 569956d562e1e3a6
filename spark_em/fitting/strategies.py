"""The ways in which an E step is evaluated. `select_strategy` is the only code that chooses."""

from collections.abc import Callable, Collection, Sequence
from typing import ClassVar, Protocol

from numpy.typing import NDArray

from spark_em.core.aggregation import Addable, Aggregate
from spark_em.core.blocks import EMPTY_BLOCK, Block
from spark_em.core.model import BoundModel, ReducedModel
from spark_em.core.records import Params
from spark_em.core.segments import LinkedModel, link_segments
from spark_em.core.sequence_model import SequenceModel


class BlockScorer(Protocol):
    """A model that can score one block without reading any other."""

    def score(
        self, params: Params, block: Block, outputs: Collection[str]
    ) -> dict[str, NDArray]: ...


class Strategy:
    """Evaluation row by row: the E step of each block is independent of all other blocks."""

    #: Whether the units of a block may be reweighted, held out or combined with new ones.
    has_independent_rows: ClassVar[bool] = True

    def link_models[Model: BoundModel](
        self, aggregate: Aggregate, cases: Sequence[tuple[Model, Params]]
    ) -> Sequence[Model | LinkedModel]:
        """Return for each model one that evaluates single blocks at the paired parameters."""
        return [model for model, _ in cases]

    def run_e_steps[Result: Addable](
        self, aggregate: Aggregate, task: Callable[[Block], Result], result_bytes: int
    ) -> Result:
        """Return the total of a `task` that runs E steps of linked models."""
        return aggregate(task, result_bytes)


class SegmentStrategy(Strategy):
    """Evaluation of split sequences: a first read computes the messages between the segments."""

    has_independent_rows = False

    def link_models[Model: BoundModel](
        self, aggregate: Aggregate, cases: Sequence[tuple[Model, Params]]
    ) -> Sequence[Model | LinkedModel]:
        sequence_cases = []
        for model, params in cases:
            assert isinstance(model, SequenceModel)
            sequence_cases.append((model, params))
        return link_segments(aggregate, sequence_cases)


class DriverStrategy(Strategy):
    """Evaluation of a model that holds the sufficient statistics of all rows, and reads none."""

    has_independent_rows = False

    def run_e_steps[Result: Addable](
        self, aggregate: Aggregate, task: Callable[[Block], Result], result_bytes: int
    ) -> Result:
        return task(EMPTY_BLOCK)


_ROW_STRATEGY = Strategy()
_SEGMENT_STRATEGY = SegmentStrategy()
_DRIVER_STRATEGY = DriverStrategy()


def select_strategy(model: BoundModel, has_split_sequences: bool = False) -> Strategy:
    if isinstance(model, ReducedModel):
        return _DRIVER_STRATEGY
    return _SEGMENT_STRATEGY if has_split_sequences else _ROW_STRATEGY
