"""The subsets of the rows on which an online algorithm takes its steps."""

from dataclasses import dataclass

import numpy as np

from spark_em.core.blocks import Block, SparseBlock
from spark_em.fitting.summary import DataSummary
from spark_em.kernels.hashing import Keys, hash_rows

#: An M step on fewer distinct rows is mostly noise, so small data has fewer subsets.
_MIN_ROWS_PER_SUBSET = 32
#: A duplicated row with this fraction of the total weight would unbalance any one subset.
_FREQUENT_FRACTION = 1 / 2048


@dataclass(frozen=True)
class RowSubset:
    """A reweighting that selects subset `index` of `count`, by the content of each row.

    The rows with `frequent_keys` are divided equally among all subsets.
    """

    count: int
    frequent_keys: Keys
    index: int = 0

    def __call__(self, block: Block) -> Block:
        keys = _compute_subset_keys(block)
        fractions = (keys % np.uint64(self.count) == self.index).astype(float)
        if len(self.frequent_keys):
            fractions[np.isin(keys, self.frequent_keys)] = 1 / self.count
        rows = block.with_weights(block.weights * fractions)
        if isinstance(block, SparseBlock):
            return rows  # Copying sparse entries costs more than skipping rows of weight zero.
        return rows[np.flatnonzero(fractions)] if fractions.any() else rows[:1]


def build_row_subset(summary: DataSummary, max_subset_count: int) -> RowSubset:
    """Return the first of at most `max_subset_count` subsets of the summarized data."""
    rows = summary.sample.rows
    is_frequent = (rows.weights > 1) & (rows.weights >= _FREQUENT_FRACTION * rows.weights.sum())
    count = max(min(max_subset_count, int(summary.distinct_count) // _MIN_ROWS_PER_SUBSET), 1)
    return RowSubset(count, _compute_subset_keys(rows)[is_frequent])


def _compute_subset_keys(block: Block) -> Keys:
    """Hash each row. This runs for every subset, so only three entries of a sparse row are read."""
    if not isinstance(block, SparseBlock) or not block.entries.values.size:
        return hash_rows(block)
    starts = block.entries.offsets[:-1]
    lengths = block.entries.lengths
    first_middle_last = starts + np.arange(3)[:, None] * (lengths - 1) // 2
    indices = block.entries.values[0].take(first_middle_last, mode="clip")
    return hash_rows(Block(np.vstack([block.values, np.where(lengths, indices, 0)]), block.weights))
