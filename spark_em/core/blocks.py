"""Encoded rows, as models receive them: dense and sparse blocks. See also `sequences`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.ragged import Ragged, concatenate_ragged

#: Large enough to amortize Python's overhead for each block, small enough to bound a worker's heap.
_BLOCK_BYTES = 4 << 20
#: Wider rows exceed _BLOCK_BYTES, since the kernels need this many rows to fill their registers.
_MIN_BLOCK_ROWS = 256
#: The length of the array of unit weights that all blocks share.
_MAX_BLOCK_ROWS = 1 << 17
#: Four cache lines of float64 values.
_STRIDE_UNIT = 32


def compute_block_row_count(width: int) -> int:
    """Return the number of rows in a block whose rows have `width` values."""
    row_count = max(_BLOCK_BYTES // (8 * width), _MIN_BLOCK_ROWS)
    return round_to_cache_stride(min(row_count, _MAX_BLOCK_ROWS - 2 * _STRIDE_UNIT))


def round_to_cache_stride(row_count: int) -> int:
    """Round to an odd multiple of 32, so that columns start on cache lines of different sets."""
    return (row_count // _STRIDE_UNIT | 1) * _STRIDE_UNIT


@functools.cache
def _get_shared_ones() -> Array:
    ones = np.ones(_MAX_BLOCK_ROWS)
    ones.setflags(write=False)
    return ones


def get_unit_weights(row_count: int) -> Array:
    """Return `row_count` weights of one. The array may be shared and read-only."""
    return _get_shared_ones()[:row_count] if row_count <= _MAX_BLOCK_ROWS else np.ones(row_count)


@dataclass(slots=True)
class Block:
    """n encoded rows, stored by column. `len(block)` is n, and indexing selects rows.

    Attributes:
        values: A float64 array of (width, n) whose own rows are contiguous. NaN is a missing value.
        weights: An array of (n,): how many times each row counts.
        labels: An array of (n,) with each row's known component or NaN; None without labels.
        has_missing: Whether any value may be NaN.
        position: Identifies the block within the data. Only random draws may depend on it.
    """

    values: Array
    weights: Array
    labels: Array | None = None
    has_missing: bool = False
    position: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.values.shape[1]

    def __getitem__(self, rows: slice | Integers) -> Self:
        values = self.values[:, rows] if isinstance(rows, slice) else self.values.take(rows, axis=1)
        labels = None if self.labels is None else self.labels[rows]
        return self._copy_with(values, self.weights[rows], labels)

    def _copy_with(self, values: Array, weights: Array, labels: Array | None) -> Self:
        # This runs for every tile, and `dataclasses.replace` takes several times as long.
        return type(self)(values, weights, labels, self.has_missing, self.position)

    @property
    def width(self) -> int:
        """`len(values)`. Unlike that, it does not make a block of float32 columns widen them."""
        return len(self.values)

    @property
    def value_count(self) -> int:
        """The number of float64 values that the rows hold."""
        return self.values.size

    @property
    def hashed_values(self) -> Array:
        """The `values` that identify a row, for the sample and the checksum."""
        return self.values

    @property
    def has_missing_patterns(self) -> bool:
        """Whether sorting by the pattern of missing values can speed up an E step."""
        return self.has_missing

    def with_values(self, values: Array) -> Self:
        return self._copy_with(values, self.weights, self.labels)

    def with_weights(self, weights: Array) -> Self:
        return self._copy_with(self.values, weights, self.labels)

    def split_rows(self, max_row_count: int) -> list[Self]:
        """Return views of at most `max_row_count` rows, each with its own `position`."""
        if len(self) <= max_row_count:
            return [self]
        starts = range(0, len(self), max_row_count)
        parts = [self[start : start + max_row_count] for start in starts]
        for index, part in enumerate(parts):
            part.position = (*self.position, index)
        return parts

    def iterate_tiles(self, max_row_count: int) -> Iterator[Block]:
        """Yield the parts of `split_rows`, each valid only until the next is produced.

        Columns that are stored as float32 are widened into one buffer, a part at a time.
        """
        return iter(self.split_rows(max_row_count))

    def compute_pattern_order(self) -> Integers:
        """Return row indices that group equal patterns of missing values, complete rows first."""
        return np.lexsort(np.packbits(np.isnan(self.values), axis=0))

    def sort_by_missing_pattern(self) -> Self:
        """Return the rows in the order in which each pattern is factorized only once."""
        return self[self.compute_pattern_order()] if self.has_missing_patterns else self

    def flatten_steps(self, width: int | None = None) -> Block:
        """Return a block with one row for each row of the table. Only sequences change."""
        return self


@dataclass(slots=True)
class RaggedBlock(Block):
    """A block whose rows also have a variable number of `entries`."""

    entries: Ragged = field(kw_only=True)

    def __getitem__(self, rows: slice | Integers) -> Self:
        selected = super().__getitem__(rows)
        selected.entries = self.entries[rows]
        return selected

    def _copy_with(self, values: Array, weights: Array, labels: Array | None) -> Self:
        return type(self)(
            values, weights, labels, self.has_missing, self.position, entries=self.entries
        )

    @property
    def value_count(self) -> int:
        return self.values.size + self.entries.values.size


@dataclass(slots=True)
class SparseBlock(RaggedBlock):
    """A block with one `Sparse` or `Words` column.

    `entries.values` holds a sparse vector's indices and values (2, m), or word indices (1, m).
    """


#: The argument of an E step that reads no rows.
EMPTY_BLOCK = Block(np.empty((0, 0)), np.empty(0))


def get_entries(block: Block) -> Ragged:
    """Return the entries of a block that the caller knows to be sparse or of sequences."""
    assert isinstance(block, RaggedBlock)
    return block.entries


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Join blocks of one type, in order."""
    first = blocks[0]
    values = np.concatenate([block.values for block in blocks], axis=1)
    weights = np.concatenate([block.weights for block in blocks])
    label_arrays = [block.labels for block in blocks if block.labels is not None]
    labels = np.concatenate(label_arrays) if label_arrays else None
    has_missing = any(block.has_missing for block in blocks)
    if not isinstance(first, RaggedBlock):
        return Block(values, weights, labels, has_missing)
    entries = concatenate_ragged([get_entries(block) for block in blocks])
    return type(first)(values, weights, labels, has_missing, entries=entries)
