"""The contract of a model of sequences, some of which may be split into segments.

A segment's statistics depend on the segments before and after it, so split sequences take two
stages. First each segment is summarized, and the driver scans the summaries for the messages that
reach each segment's two boundaries (`core.segments`). Given those, the segments are independent.
"""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block
from spark_em.core.errors import SettingError
from spark_em.core.model import BoundModel, PreparedModel
from spark_em.core.records import Params, Statistics
from spark_em.core.sequences import FIRST_REMAINDER, FIRST_TIME, SEQUENCE_KEY


def compute_segment_keys(descriptors: Array) -> NDArray[np.void]:
    """Return records that sort segments by sequence and then by time."""
    return np.rec.fromarrays(list(descriptors[[SEQUENCE_KEY, FIRST_TIME, FIRST_REMAINDER]]))


@dataclass(frozen=True)
class BoundaryMessages:
    """What each segment needs to know about the rest of its sequence.

    Attributes:
        keys: The sorted keys of all segments.
        messages: The result of `SequenceModel.compute_messages`, in the order of `keys`.
        is_last: Whether each segment ends its sequence.
    """

    keys: NDArray[np.void]
    messages: dict[str, NDArray]
    is_last: Mask

    def select_messages(self, block: Block) -> tuple[Integers, dict[str, NDArray]]:
        """Return the indices of the block's rows that are segments, and their messages."""
        rows, indices = self._locate_segments(block)
        if not len(rows):
            return rows, {}
        return rows, {name: values[indices] for name, values in self.messages.items()}

    def find_last_rows(self, block: Block) -> Integers:
        """Return the indices of the block's rows that end a sequence."""
        rows, indices = self._locate_segments(block)
        is_last = np.ones(len(block), bool)
        is_last[rows] = self.is_last[indices]
        return np.flatnonzero(is_last)

    def _locate_segments(self, block: Block) -> tuple[Integers, Integers]:
        rows = np.flatnonzero(block.values[SEQUENCE_KEY])
        if not len(rows):
            return rows, rows
        assert len(self.keys), "a block with segments needs a model from `link_segments`"
        return rows, np.searchsorted(self.keys, compute_segment_keys(block.values[:, rows]))


NO_MESSAGES = BoundaryMessages(np.empty(0, np.void), {}, np.empty(0, bool))


@dataclass(frozen=True)
class Boundaries:
    """The messages for posterior marginals, and those for the most probable path."""

    marginal: BoundaryMessages = NO_MESSAGES
    viterbi: BoundaryMessages = NO_MESSAGES


#: For blocks of whole sequences.
NO_BOUNDARIES = Boundaries()


class SequenceModel(BoundModel):
    """A bound model whose blocks are `SequenceBlock`s."""

    #: The outputs that need `Boundaries.viterbi`.
    viterbi_outputs: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def mixing_lengths(self) -> tuple[int, ...]:
        """Window lengths to try, in ascending order.

        If the chain mixes within that many steps, only the first and last window of each segment
        are read in the first stage.
        """

    @abstractmethod
    def summarize_segments(
        self, params: Params, block: Block, is_first: Mask, viterbi: bool
    ) -> Array:
        """Return (n, …): how each row couples the states at its two ends, given its steps."""

    @abstractmethod
    def has_mixed(self, summaries: Array) -> Mask:
        """Return whether each row's last state is independent of its first, to rounding."""

    @abstractmethod
    def join_summaries(self, heads: Array, tails: Array) -> Array:
        """Return the summaries of segments from those of their first and last mixed windows."""

    @abstractmethod
    def compute_messages(
        self, params: Params, descriptors: Array, summaries: Array, viterbi: bool
    ) -> dict[str, NDArray]:
        """Scan the summaries of all segments, which are sorted by sequence and time.

        `descriptors` (6, n) holds their `SequenceBlock.values`.
        """

    @abstractmethod
    def score_segments(
        self, params: Params, block: Block, outputs: Collection[str], boundaries: Boundaries
    ) -> dict[str, NDArray]:
        """Return the requested `outputs` for each step."""

    @abstractmethod
    def forecast_steps(
        self, params: Params, block: Block, step_count: int, boundaries: Boundaries
    ) -> dict[str, Array]:
        """Return forecasts (n, step_count, m) from the end of each row."""

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        return self.score_segments(params, block, outputs, NO_BOUNDARIES)


class PreparedSequenceModel(SequenceModel, PreparedModel):
    @abstractmethod
    def compute_segment_statistics(
        self, params: Params, block: Block, boundaries: Boundaries
    ) -> Statistics:
        """Run the E step on a block that may hold segments."""

    def e_step(self, params: Params, block: Block) -> Statistics:
        return self.compute_segment_statistics(params, block, NO_BOUNDARIES)


def validate_sequence_columns(sequence: object, order: object) -> None:
    """Validate the settings `sequence` and `order`."""
    for name, value in (("sequence", sequence), ("order", order)):
        if not isinstance(value, str | None):
            raise SettingError(f"{name} must be the name of one column; got {value!r:.80}")
    if sequence is not None and sequence == order:
        raise SettingError(f'sequence and order must be different columns; both are "{order}"')
