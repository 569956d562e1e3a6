"""Sequences as the rows of a block.

A row of a `SequenceBlock` is a whole sequence, or a segment of a long one, so sampling, weights and
checksums treat sequences as they treat independent rows.
"""

from dataclasses import dataclass, field

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, RaggedBlock, get_entries
from spark_em.core.ragged import Ragged, compute_offsets

#: Indices into `SequenceBlock.values`. SEQUENCE_KEY is 0 for a whole sequence, and otherwise a
#: number that its segments share. FIRST_TIME and LAST_TIME are the times of a segment's end steps.
#: IS_FIRST is 1 if the row starts its sequence. The remainders are what rounding those times loses.
DESCRIPTOR_COUNT = 6
SEQUENCE_KEY, FIRST_TIME, LAST_TIME, IS_FIRST, FIRST_REMAINDER, LAST_REMAINDER = range(
    DESCRIPTOR_COUNT
)
#: Longer sequences are split into segments, so that one sequence can use many threads or tasks.
MAX_SEGMENT_STEPS = 4096


@dataclass(frozen=True)
class SequenceSpec:
    """How a table's rows form sequences.

    Attributes:
        id_column: The column of sequence ids; None for a single sequence.
        order_column: The column of times; None for the order of the rows.
        has_elapsed_times: Whether each step has one more value: the time since the previous step,
            or 0 at the start of a segment.
        is_stationary: Whether the sample may use a window from the middle of a sequence.
        time_step: The time between simulated steps; None for 1.
    """

    id_column: str | None
    order_column: str | None
    has_elapsed_times: bool = False
    is_stationary: bool = field(default=True, compare=False)
    time_step: float | None = field(default=None, compare=False)

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.id_column, self.order_column) if name is not None]


@dataclass(slots=True)
class SequenceBlock(RaggedBlock):
    """`entries` holds the steps, and `values` (6, n) describes each sequence or segment."""

    @property
    def has_missing_patterns(self) -> bool:
        return False  # Steps cannot be reordered.

    @property
    def hashed_values(self) -> Array:
        return self.values[:FIRST_REMAINDER]  # Stored checksums do not cover the remainders.

    @property
    def value_count(self) -> int:
        return self.hashed_values.size + self.entries.values.size

    def flatten_steps(self, width: int | None = None) -> Block:
        """Return the steps as independent rows of their first `width` values."""
        weights = self.weights.repeat(self.entries.lengths)
        return Block(self.entries.values[:width], weights, None, self.has_missing)


def build_whole_sequences(
    steps: Array, lengths: Integers, weights: Array, has_missing: bool
) -> SequenceBlock:
    """Return a block of unsplit sequences from their concatenated `steps` (width, Σ lengths)."""
    descriptors = np.zeros((DESCRIPTOR_COUNT, len(lengths)))
    descriptors[IS_FIRST] = 1
    entries = Ragged(compute_offsets(lengths), steps)
    return SequenceBlock(descriptors, weights, None, has_missing, entries=entries)


def extract_windows(block: Block, starts: Integers, lengths: Integers) -> SequenceBlock:
    """Return runs of the block's steps, each as a whole sequence of weight one."""
    steps = get_entries(block).take_runs(starts, lengths).values
    return build_whole_sequences(steps, lengths, np.ones(len(lengths)), block.has_missing)
