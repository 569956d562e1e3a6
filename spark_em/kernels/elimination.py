"""The factor of a large sparse positive definite matrix, and its inverse on the factor's pattern.

Unknowns with few neighbors, the *head*, are eliminated one by one. The Schur complement on the
others, the *tail*, is dense and goes to LAPACK. One flat array holds the head's columns, each with
its diagonal first, and then the tail as a square of which only the upper triangle is used.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.ragged import compute_offsets
from spark_em.kernels.jit import INTEGER, Input, Output, compile_inline, compile_kernel

#: The largest tail, whose square takes 800 MB.
MAX_DENSE_UNKNOWNS = 10_000
#: The largest head, whose values take 1.6 GB.
MAX_SPARSE_ENTRIES = 200_000_000
#: If an unknown has this fraction of the others as neighbors, dense algebra is faster.
_DENSE_FRACTION = 0.1
#: The edges for each unknown that a graph may have besides those of the largest tail.
_MAX_SPARSE_DEGREE = 20


@dataclass(frozen=True, eq=False)
class FactorPattern:
    """The nonzero pattern of a factor.

    Attributes:
        ranks: The position of each unknown in the elimination order.
        column_offsets: The start of each of the head's columns in `rows`.
        rows: The rank of the row of each of the head's entries.
    """

    ranks: Integers
    column_offsets: Integers
    rows: Integers

    @property
    def _tail_size(self) -> int:
        return len(self.ranks) - (len(self.column_offsets) - 1)

    @property
    def entry_count(self) -> int:
        """The length of the flat array."""
        return len(self.rows) + self._tail_size**2

    def locate_entries(self, first_indices: Integers, second_indices: Integers) -> Integers:
        """Return the position in the flat array of the entry for each pair of unknowns."""
        first, second = np.broadcast_arrays(self.ranks[first_indices], self.ranks[second_indices])
        entry_columns = np.minimum(first, second).ravel()
        entry_rows = np.maximum(first, second).ravel()
        positions = _locate_entries(
            self.column_offsets, self.rows, len(self.ranks), entry_columns, entry_rows
        )
        return positions.reshape(first.shape)

    def get_tail(self, values: Array) -> Array:
        """Return a view of the dense square, which ends with the border."""
        return values[len(self.rows) :].reshape(self._tail_size, -1)

    def factor_head(self, values: Array) -> float:
        """Factor the head in place, leaving the Schur complement in the tail.

        Return the log determinant of the head.
        """
        _factor_head(self.column_offsets, self.rows, len(self.ranks), values)
        return float(np.log(values[self.column_offsets[:-1]]).sum())

    def invert_head(self, values: Array) -> None:
        """Replace the head's factor with entries of the inverse, which the tail must hold."""
        _invert_head(self.column_offsets, self.rows, len(self.ranks), values)


class _Ordering(NamedTuple):
    """An elimination order.

    Attributes:
        unknowns: The head in order, and then the tail without the border.
        degrees: The number of neighbors of each unknown of the head, itself included.
        neighbors: Those neighbors, concatenated.
    """

    unknowns: Integers
    degrees: Integers
    neighbors: Integers


def analyze_pattern(
    unknown_count: int, first_indices: Integers, second_indices: Integers, border_size: int
) -> FactorPattern | None:
    """Return the pattern of a matrix's factor, or None if the factor would be too large.

    Args:
        unknown_count: The number of unknowns, without the border.
        first_indices: The rows of the matrix's nonzero entries, in either triangle.
        second_indices: Their columns.
        border_size: The number of further unknowns that are linked to all the others.
    """
    edges = (np.ones(len(first_indices), bool), (first_indices, second_indices))
    directed = sparse.csr_array(edges, (unknown_count, unknown_count))
    graph = sparse.csr_array(directed + directed.T + sparse.identity(unknown_count, bool, "csr"))
    ordering = _order_by_minimum_degree(graph, border_size)
    if ordering is None:
        return None
    size = unknown_count + border_size
    border = np.arange(unknown_count, size)
    ranks = np.argsort(np.concatenate([ordering.unknowns, border]))
    # An entry's sort key is column × size + row.
    column_keys = np.arange(len(ordering.degrees)) * size
    neighbor_keys = column_keys.repeat(ordering.degrees) + ranks[ordering.neighbors]
    border_keys = (column_keys[:, None] + border).ravel()
    rows = np.sort(np.concatenate([neighbor_keys, border_keys])) % size
    return FactorPattern(ranks, compute_offsets(ordering.degrees + border_size), rows)


def _order_by_minimum_degree(graph: sparse.csr_array, border_size: int) -> _Ordering | None:
    """Return the multiple minimum degree order, or None if the factor would be too large."""
    size = graph.shape[0]
    tie_breakers = np.random.default_rng(0).permutation(size)
    max_edge_count = _DENSE_FRACTION * 2 * MAX_DENSE_UNKNOWNS**2 + _MAX_SPARSE_DEGREE * size
    remaining = np.arange(size)
    entry_count = 0
    head = [np.empty(0, np.int64)]
    head_degrees = [np.empty(0, np.int64)]
    neighbors = [np.empty(0, np.int64)]
    while _has_sparse_part(graph):
        degrees = np.diff(graph.indptr).astype(np.int64)
        is_pivot = _select_pivots(graph, degrees, degrees * size + tie_breakers[remaining])
        columns = graph[is_pivot]
        head.append(remaining[is_pivot])
        head_degrees.append(degrees[is_pivot])
        neighbors.append(remaining[columns.indices])
        entry_count += columns.nnz + border_size * columns.shape[0]
        is_too_dense = graph.nnz > max_edge_count and len(remaining) > MAX_DENSE_UNKNOWNS
        if entry_count > MAX_SPARSE_ENTRIES or is_too_dense:
            return None
        pivot_edges = columns[:, ~is_pivot]
        remaining = remaining[~is_pivot]
        graph = sparse.csr_array(graph[~is_pivot][:, ~is_pivot] + pivot_edges.T @ pivot_edges)
    if len(remaining) > MAX_DENSE_UNKNOWNS:
        return None
    return _Ordering(
        np.concatenate([*head, remaining]), np.concatenate(head_degrees), np.concatenate(neighbors)
    )


def _has_sparse_part(graph: sparse.csr_array) -> bool:
    """Return whether the graph is sparse, or has many unknowns of low degree beside a dense core.

    Crossed groups give such a core.
    """
    size = graph.shape[0]
    low_degree_count = np.count_nonzero(np.diff(graph.indptr) < _DENSE_FRACTION / 2 * size)
    return graph.nnz < _DENSE_FRACTION * size**2 or low_degree_count > _DENSE_FRACTION * size


def _select_pivots(graph: sparse.csr_array, degrees: Integers, priorities: Integers) -> Mask:
    """Return an independent set: unknowns of low degree whose priority precedes their neighbors'.

    Accepting about twice the minimum degree trades some fill-in for far fewer rounds.
    """
    neighborhood_minima = np.minimum.reduceat(priorities[graph.indices], graph.indptr[:-1])
    return (priorities == neighborhood_minima) & (degrees <= 2 * degrees.min() + 2)


_INDICES = Input(1, INTEGER)


@compile_inline
def _locate_tail_column(offsets: Integers, size: int, column: int) -> int:
    """Return the number to add to a row's rank to locate its entry in a column of the tail."""
    head_size = len(offsets) - 1
    return offsets[head_size] + (column - head_size) * (size - head_size) - head_size


@compile_kernel(_INDICES, _INDICES, INTEGER, _INDICES, _INDICES)
def _locate_entries(
    offsets: Integers, rows: Integers, size: int, entry_columns: Integers, entry_rows: Integers
) -> Integers:
    positions = np.empty(len(entry_columns), np.int64)
    for t, column in enumerate(entry_columns):
        if column < len(offsets) - 1:
            column_rows = rows[offsets[column] : offsets[column + 1]]
            positions[t] = offsets[column] + np.searchsorted(column_rows, entry_rows[t])
        else:
            positions[t] = _locate_tail_column(offsets, size, column) + entry_rows[t]
    return positions


@compile_kernel(_INDICES, _INDICES, INTEGER, Output(1))
def _factor_head(offsets: Integers, rows: Integers, size: int, values: Array) -> None:
    """Compute L D Lᵀ column by column. A column's rows all occur in each column that it updates."""
    for j in range(len(offsets) - 1):
        pivot = values[offsets[j]]
        stop = offsets[j + 1]
        for a in range(offsets[j] + 1, stop):
            multiplier = values[a] / pivot
            is_head = rows[a] < len(offsets) - 1
            base = offsets[rows[a]] if is_head else _locate_tail_column(offsets, size, rows[a])
            position = base
            for b in range(a, stop):
                if is_head:
                    while rows[position] < rows[b]:
                        position += 1
                else:
                    position = base + rows[b]
                values[position] -= multiplier * values[b]
            values[a] = multiplier


@compile_kernel(_INDICES, _INDICES, INTEGER, Output(1))
def _invert_head(offsets: Integers, rows: Integers, size: int, values: Array) -> None:
    """Run Takahashi's backward recursion for S = (L D Lᵀ)⁻¹.

    Below the diagonal, column j is s_j = -S l_j. On the diagonal, s_jj = 1 / d_j - l_j · s_j.
    """
    sums = np.empty(size)
    for j in range(len(offsets) - 2, -1, -1):
        start = offsets[j] + 1
        stop = offsets[j + 1]
        sums[: stop - start] = 0
        for a in range(start, stop):
            is_head = rows[a] < len(offsets) - 1
            base = offsets[rows[a]] if is_head else _locate_tail_column(offsets, size, rows[a])
            position = base
            row_sum = values[position if is_head else base + rows[a]] * values[a]
            for b in range(a + 1, stop):
                if is_head:
                    while rows[position] < rows[b]:
                        position += 1
                else:
                    position = base + rows[b]
                row_sum += values[position] * values[b]
                sums[b - start] += values[position] * values[a]
            sums[a - start] += row_sum
        diagonal = 1 / values[start - 1]
        for a in range(start, stop):
            diagonal += values[a] * sums[a - start]
            values[a] = -sums[a - start]
        values[start - 1] = diagonal
