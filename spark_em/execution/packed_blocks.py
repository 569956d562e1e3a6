"""Blocks whose float32 columns are stored as float32, and are widened when a task reads them.

Widening is exact, and a task receives the same rows in the same blocks as it would from float64
columns, so its results have the same bits.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers, allocate_aligned_matrix
from spark_em.core.blocks import Block, RaggedBlock
from spark_em.core.ragged import Ragged
from spark_em.core.sequences import SequenceBlock
lazy from spark_em.kernels.widening import widen_values

#: Values added to the stride of a widened tile. Like a view of a float64 block, the tile is then
#: not contiguous, so NumPy sums both in the same order. 64 preserves `round_to_cache_stride`.
_TILE_PADDING = 64

type StoredBlock = Block | PackedBlock


@dataclass(frozen=True)
class PackedBlock:
    """A block in storage. Its columns are its `values` or, for sequences, its steps.

    Attributes:
        remainder: The block without its float32 columns.
        float32_indices: The ascending indices of those columns in the whole block.
        float32_values: Those columns, C-contiguous.
    """

    remainder: Block
    float32_indices: Integers
    float32_values: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.remainder)

    @property
    def value_count(self) -> int:
        return self.remainder.value_count + self.float32_values.size

    @property
    def column_count(self) -> int:
        return len(_get_columns(self.remainder)) + len(self.float32_values)

    @functools.cached_property
    def _float64_indices(self) -> Integers:
        return np.delete(np.arange(self.column_count), self.float32_indices)

    def widen_columns(self) -> Array:
        """Return all columns as a new float64 array."""
        row_count = self.float32_values.shape[1]
        return self.widen_rows(0, row_count, allocate_aligned_matrix(self.column_count, row_count))

    def widen_rows(self, start: int, stop: int, buffer: Array) -> Array:
        """Return the rows from `start` to `stop` of all columns, as a view of `buffer`."""
        widen_values(self.float32_values, start, stop, self.float32_indices, buffer)
        columns = buffer[:, : stop - start]
        if len(self._float64_indices):
            columns[self._float64_indices] = _get_columns(self.remainder)[:, start:stop]
        return columns


class _LazyBlock(Block):
    """A dense block that widens a tile at a time, or all rows when `values` is first read."""

    __slots__ = ("_values",)
    _values: Array | PackedBlock

    @property
    def values(self) -> Array:
        if isinstance(self._values, PackedBlock):
            self._values = self._values.widen_columns()
        return self._values

    @values.setter
    def values(self, values: Array | PackedBlock) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self.weights)

    def __reduce__(self) -> tuple[type[Block], tuple[object, ...]]:
        return Block, (self.values, self.weights, self.labels, self.has_missing, self.position)

    @property
    def width(self) -> int:
        values = self._values
        return values.column_count if isinstance(values, PackedBlock) else len(values)

    def iterate_tiles(self, max_row_count: int) -> Iterator[Block]:
        packed = self._values
        if not isinstance(packed, PackedBlock) or len(self) <= max_row_count:
            yield from super().iterate_tiles(max_row_count)
            return
        # One buffer stays in the L2 cache; a new one for each tile slows a narrow pass by 3%.
        buffer = allocate_aligned_matrix(self.width, max_row_count + _TILE_PADDING)
        for index, start in enumerate(range(0, len(self), max_row_count)):
            rows = slice(start, min(start + max_row_count, len(self)))
            values = packed.widen_rows(rows.start, rows.stop, buffer)
            labels = None if self.labels is None else self.labels[rows]
            position = (*self.position, index)
            yield Block(values, self.weights[rows], labels, self.has_missing, position)


def pack_block(block: Block, float32_indices: Integers) -> StoredBlock:
    """Return `block` for storage. float32 must hold the columns at `float32_indices` exactly."""
    columns = _get_columns(block)
    # Every read also copies the float64 columns, so packing must save a quarter of the memory.
    if 2 * len(float32_indices) < len(columns):
        return block
    remainder = _replace_columns(block, np.delete(columns, float32_indices, axis=0))
    selected = columns if len(float32_indices) == len(columns) else columns[float32_indices]
    return PackedBlock(remainder, float32_indices, selected.astype(np.float32, order="C"))


def unpack_block(stored: StoredBlock) -> Block:
    """Return a block of float64 values. `stored` keeps no reference to them."""
    if isinstance(stored, Block):
        return stored
    remainder = stored.remainder
    if isinstance(remainder, RaggedBlock):
        return _replace_columns(remainder, stored.widen_columns())
    block = _LazyBlock(
        remainder.values,
        remainder.weights,
        remainder.labels,
        remainder.has_missing,
        remainder.position,
    )
    block.values = stored
    return block


def _get_columns(block: Block) -> Array:
    return block.entries.values if isinstance(block, SequenceBlock) else block.values


def _replace_columns(block: Block, columns: Array) -> Block:
    if isinstance(block, SequenceBlock):
        return replace(block, entries=Ragged(block.entries.offsets, columns))
    return block.with_values(columns)
