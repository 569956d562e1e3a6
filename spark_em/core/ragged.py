"""A variable number of entries for each row, as in a compressed sparse row matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers


def compute_offsets(lengths: Integers) -> Integers:
    """Return the start of each run of the given `lengths`, followed by the total length."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def split_runs(offsets: Integers, max_length: int) -> tuple[Integers, Integers]:
    """Split runs every `max_length` entries.

    Returns:
        The offsets of the parts, and for each part the index of its run.
    """
    part_counts = -(-np.diff(offsets) // max_length)
    run_indices = np.repeat(np.arange(len(part_counts)), part_counts)
    indices_in_run = np.arange(len(run_indices)) - compute_offsets(part_counts)[run_indices]
    return np.append(offsets[run_indices] + max_length * indices_in_run, offsets[-1]), run_indices


@dataclass(slots=True)
class Ragged:
    """Row t has the entries `values[:, offsets[t] : offsets[t + 1]]`. `offsets[0]` is zero."""

    offsets: Integers
    values: Array

    @property
    def lengths(self) -> Integers:
        """The number of entries in each row."""
        return np.diff(self.offsets)

    @property
    def row_indices(self) -> Integers:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def __getitem__(self, rows: slice | Integers) -> Ragged:
        starts = self.offsets[:-1][rows]
        lengths = self.offsets[1:][rows] - starts
        if not isinstance(rows, slice):
            return self.take_runs(starts, lengths)
        offsets = compute_offsets(lengths)
        first = starts[0] if len(starts) else 0
        return Ragged(offsets, self.values[:, first : first + offsets[-1]])

    def take_runs(self, starts: Integers, lengths: Integers) -> Ragged:
        """Return a copy with one row for each run of `lengths[i]` entries from `starts[i]`."""
        offsets = compute_offsets(lengths)
        indices = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Ragged(offsets, self.values.take(indices, axis=1))


def concatenate_ragged(parts: Sequence[Ragged]) -> Ragged:
    lengths = np.concatenate([part.lengths for part in parts])
    return Ragged(compute_offsets(lengths), np.concatenate([part.values for part in parts], axis=1))
