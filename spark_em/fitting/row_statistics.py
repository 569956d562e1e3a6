"""Counts and sketches of the data that add over blocks and stay small.

A unit is a row of a block: a row of the table, or a sequence or segment of such rows. A unit's key
is the hash of its values.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.sequences import SEQUENCE_KEY, SequenceBlock
from spark_em.kernels.hashing import (
    Keys,
    compute_checksum,
    hash_rows,
    sum_weights_by_key,
    to_uniforms,
)

#: The size of the k-minimum-values sketch. Its relative error is 1 / sqrt(1024), about 3%.
_LOWEST_KEY_COUNT = 1024
#: The size of the Misra-Gries sketch. It underestimates by less than 1 / 2048 of the total weight.
_COUNTER_COUNT = 2048
#: An upper bound on the size of one result, most of which is the two sketches.
ROW_STATISTICS_BYTES = 64 << 10


@dataclass(frozen=True)
class FrequentKeys:
    """A Misra-Gries sketch: the heaviest keys, with lower bounds on their total weights."""

    keys: Keys
    weights: Array

    def __add__(self, other: FrequentKeys) -> FrequentKeys:
        keys = np.concatenate([self.keys, other.keys])
        first_indices, weights = sum_weights_by_key(
            keys, np.concatenate([self.weights, other.weights])
        )
        return _sketch_frequent_keys(keys[first_indices], weights)


@dataclass(frozen=True)
class RowStatistics:
    """The result of `compute_row_statistics`.

    Attributes:
        unit_count, unit_weight: The number and total weight of the units.
        row_count, total_weight: The same for the table's rows.
        value_count: The number of float64 values in the blocks.
        segment_count: The number of units that are segments of split sequences.
        present_counts: For each value of a row, the number of rows in which it is not missing.
        label_counts: The number of units with each label.
        lowest_keys: The lowest distinct keys, in ascending order.
    """

    unit_count: int
    unit_weight: float
    row_count: int
    total_weight: float
    value_count: int
    segment_count: int
    checksum: int
    present_counts: Integers
    label_counts: Counter[float]
    lowest_keys: Keys
    frequent_keys: FrequentKeys

    def __add__(self, other: RowStatistics) -> RowStatistics:
        return RowStatistics(
            unit_count=self.unit_count + other.unit_count,
            unit_weight=self.unit_weight + other.unit_weight,
            row_count=self.row_count + other.row_count,
            total_weight=self.total_weight + other.total_weight,
            value_count=self.value_count + other.value_count,
            segment_count=self.segment_count + other.segment_count,
            checksum=(self.checksum + other.checksum) % 2**64,
            present_counts=self.present_counts + other.present_counts,
            label_counts=self.label_counts + other.label_counts,
            lowest_keys=_merge_lowest_keys(self.lowest_keys, other.lowest_keys),
            frequent_keys=self.frequent_keys + other.frequent_keys,
        )

    @property
    def distinct_count(self) -> float:
        """The number of distinct units, to within about 3%."""
        if len(self.lowest_keys) < _LOWEST_KEY_COUNT:
            return len(self.lowest_keys)
        return (_LOWEST_KEY_COUNT - 1) / float(to_uniforms(self.lowest_keys)[-1])

    def find_frequent_keys(self, min_fraction: float) -> Keys:
        """Return a superset of the keys that have at least `min_fraction` of the total weight."""
        min_weight = (min_fraction - 1 / _COUNTER_COUNT) * self.unit_weight
        return self.frequent_keys.keys[self.frequent_keys.weights >= min_weight]

    def count_missing_values(self, width: int) -> list[int]:
        """Return for each of the first `width` values the number of rows that lack it."""
        return (self.row_count - self.present_counts)[:width].tolist()


def compute_row_statistics(block: Block) -> RowStatistics:
    keys = hash_rows(block)
    first_indices, key_weights = sum_weights_by_key(keys, block.weights)
    distinct_keys = keys if len(first_indices) == len(keys) else keys[first_indices]
    rows = block.flatten_steps()
    return RowStatistics(
        unit_count=len(block),
        unit_weight=float(block.weights.sum()),
        row_count=len(rows),
        total_weight=float(rows.weights.sum()),
        value_count=block.value_count,
        segment_count=count_segments(block),
        checksum=compute_checksum(block, keys),
        present_counts=_count_present_values(rows),
        label_counts=_count_labels(block),
        lowest_keys=_select_lowest_keys(distinct_keys),
        frequent_keys=_sketch_frequent_keys(distinct_keys, key_weights),
    )


def count_segments(block: Block) -> int:
    """Return the number of units that are segments of split sequences."""
    if not isinstance(block, SequenceBlock):
        return 0
    return int(np.count_nonzero(block.values[SEQUENCE_KEY]))


def _count_present_values(rows: Block) -> Integers:
    counts = np.full(len(rows.values), len(rows))
    if rows.has_missing:
        counts -= np.isnan(rows.values).sum(axis=1)
    return counts


def _count_labels(block: Block) -> Counter[float]:
    if block.labels is None:
        return Counter()
    labels, counts = np.unique(block.labels[~np.isnan(block.labels)], return_counts=True)
    return Counter(dict(zip(labels.tolist(), counts.tolist(), strict=True)))


def _select_lowest_keys(distinct_keys: Keys) -> Keys:
    if len(distinct_keys) > _LOWEST_KEY_COUNT:
        distinct_keys = np.partition(distinct_keys, _LOWEST_KEY_COUNT)[:_LOWEST_KEY_COUNT]
    return np.sort(distinct_keys)


def _merge_lowest_keys(first: Keys, second: Keys) -> Keys:
    keys = np.sort(np.concatenate([first, second]))
    is_new = np.ones(len(keys), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    return keys[is_new][:_LOWEST_KEY_COUNT]


def _sketch_frequent_keys(distinct_keys: Keys, weights: Array) -> FrequentKeys:
    if len(distinct_keys) > _COUNTER_COUNT:
        weights = weights - np.partition(weights, -_COUNTER_COUNT - 1)[-_COUNTER_COUNT - 1]
    is_retained = weights > 0
    return FrequentKeys(distinct_keys[is_retained], weights[is_retained])
