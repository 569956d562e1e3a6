"""A thinned copy of long sequences, with all their stages. The sample has only their beginnings."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block, concatenate_blocks, get_entries
from spark_em.core.model import FitContext
from spark_em.core.ragged import Ragged, compute_offsets, split_runs
from spark_em.core.sample import Sample
from spark_em.core.sequence_model import compute_segment_keys
from spark_em.core.sequences import IS_FIRST, SEQUENCE_KEY, SequenceBlock, build_whole_sequences

#: The copy has about this many steps, as the sample does, from at most this many sequences.
_STEP_COUNT = 1 << 16
_MAX_SEQUENCE_COUNT = 8


class ThinnedSample(NamedTuple):
    """Every `stride`-th step of some sequences."""

    sample: Sample
    stride: int


@dataclass(frozen=True)
class _Parts[Part]:
    items: list[Part]

    def __add__(self, other: _Parts[Part]) -> _Parts[Part]:
        return _Parts(self.items + other.items)


def thin_long_sequences(context: FitContext) -> ThinnedSample | None:
    """Thin the longest sequences, in two passes. Return None if most steps are in unsplit ones."""
    all_keys, all_lengths = np.hstack(context.aggregate(_count_steps_by_key).items)
    keys, key_indices = np.unique(all_keys, return_inverse=True)
    lengths = np.bincount(key_indices, all_lengths)
    lengths[keys == 0] = 0
    if 2 * lengths.sum() < all_lengths.sum():
        return None
    longest = np.argsort(-lengths, kind="stable")[: min(_MAX_SEQUENCE_COUNT, (keys != 0).sum())]
    stride = int(np.ceil(lengths[longest].sum() / _STEP_COUNT))

    parts = context.aggregate(functools.partial(_thin_segments, keys[longest], stride))
    segments = concatenate_blocks(parts.items)
    segments = segments[np.argsort(compute_segment_keys(segments.values))]
    entries = get_entries(segments)
    first_rows = np.flatnonzero(segments.values[IS_FIRST])
    rows = build_whole_sequences(
        entries.values,
        np.add.reduceat(entries.lengths, first_rows),
        segments.weights[first_rows],
        segments.has_missing,
    )
    return ThinnedSample(Sample(rows, context.sample.feature_names, is_complete=False), stride)


def _count_steps_by_key(block: Block) -> _Parts[Array]:
    """Return the block's sequence keys above their numbers of steps. Unsplit ones share key 0."""
    keys, key_indices = np.unique(block.values[SEQUENCE_KEY], return_inverse=True)
    return _Parts([np.array([keys, np.bincount(key_indices, get_entries(block).lengths)])])


def _thin_segments(keys: Array, stride: int, block: Block) -> _Parts[Block]:
    """Return the segments that have one of `keys`, each with every `stride`-th of its steps."""
    is_selected = np.isin(block.values[SEQUENCE_KEY], keys)
    if not is_selected.any():
        return _Parts([])
    segments = block[np.flatnonzero(is_selected)]
    assert isinstance(segments, SequenceBlock)
    entries = segments.entries
    step_offsets, row_indices = split_runs(entries.offsets, stride)
    offsets = compute_offsets(np.bincount(row_indices))
    return _Parts(
        [replace(segments, entries=Ragged(offsets, entries.values[:, step_offsets[:-1]]))]
    )
