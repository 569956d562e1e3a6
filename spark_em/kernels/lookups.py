"""Products with one-hot or sparse rows, as lookups in a table that has a row for each outcome.

The lanes of a register hold components, so the cost does not grow with the number of outcomes.
"""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.kernels.jit import (
    INTEGER,
    Input,
    Output,
    StridedInput,
    allocate_scratch,
    compile_inline,
    compile_kernel,
)
from spark_em.kernels.simd import LANES, fill_register, load_register, store_vector

#: The rows transposed at a time. Their buffer, at most 4 KB, leaves the L1 cache to the table.
_CHUNK_ROWS = 64


def create_zero_table(k: int, outcome_count: int) -> Array:
    """Return zeros of (outcome_count, k), with k padded to a multiple of LANES."""
    return np.zeros((outcome_count, -(-k // LANES) * LANES))


def build_table(values: Array) -> Array:
    """Return `values` (k, outcomes) in the layout of `create_zero_table`."""
    table = create_zero_table(*values.shape)
    table[:, : len(values)] = values.T
    return table


@compile_inline
def _scatter_lanes(
    lanes: Array, size: int, first_component: int, start: int, offsets: Array, out: Array
) -> None:
    """Transpose `size` rows of `lanes` into `out`, adding each component's offset."""
    for j in range(first_component, min(first_component + LANES, len(out))):
        for t in range(size):
            out[j, start + t] = offsets[j] + lanes[t, j - first_component]


@compile_inline
def _gather_lanes(
    weights: Array, size: int, first_component: int, start: int, lanes: Array
) -> None:
    """Transpose `size` columns of `weights` into `lanes`, padded with the last component."""
    for lane in range(LANES):
        for t in range(size):
            lanes[t, lane] = weights[min(first_component + lane, len(weights) - 1), start + t]


@compile_kernel(StridedInput(2), Input(1, INTEGER), Input(2), Input(1), Output(2))
def look_up_codes(
    codes: Array, column_starts: Integers, table: Array, offsets: Array, out: Array
) -> None:
    """Set out[j, t] = offsets[j] + Σ_c table[column_starts[c] + codes[c, t], j], skipping NaN."""
    d, n = codes.shape
    lanes = allocate_scratch(_CHUNK_ROWS, LANES)
    for start in range(0, n, _CHUNK_ROWS):
        size = min(_CHUNK_ROWS, n - start)
        for first_component in range(0, len(out), LANES):
            for t in range(size):
                total = fill_register(0.0)
                for c in range(d):
                    code = codes[c, start + t]
                    if code >= 0:
                        index = (column_starts[c] + int(code), first_component)
                        total += load_register(table, index)
                store_vector(lanes, (t, 0), total)
            _scatter_lanes(lanes, size, first_component, start, offsets, out)


@compile_kernel(StridedInput(2), Input(1, INTEGER), Input(2), Output(2))
def count_codes(codes: Array, column_starts: Integers, weights: Array, table: Array) -> None:
    """Add weights[j, t] to table[column_starts[c] + codes[c, t], j], skipping NaN."""
    d, n = codes.shape
    lanes = allocate_scratch(_CHUNK_ROWS, LANES)
    for start in range(0, n, _CHUNK_ROWS):
        size = min(_CHUNK_ROWS, n - start)
        for first_component in range(0, len(weights), LANES):
            _gather_lanes(weights, size, first_component, start, lanes)
            for t in range(size):
                weight = load_register(lanes, (t, 0))
                for c in range(d):
                    code = codes[c, start + t]
                    if code >= 0:
                        index = (column_starts[c] + int(code), first_component)
                        store_vector(table, index, load_register(table, index) + weight)


@compile_kernel(Input(1, INTEGER), StridedInput(2), Input(2), Input(1), Output(2))
def look_up_entries(
    row_offsets: Integers, entries: Array, table: Array, offsets: Array, out: Array
) -> None:
    """Set out[j, t] = offsets[j] + Σ count × table[outcome, j] over row t's (outcome, count)."""
    n = len(row_offsets) - 1
    lanes = allocate_scratch(_CHUNK_ROWS, LANES)
    for start in range(0, n, _CHUNK_ROWS):
        size = min(_CHUNK_ROWS, n - start)
        for first_component in range(0, len(out), LANES):
            for t in range(size):
                total = fill_register(0.0)
                for entry in range(row_offsets[start + t], row_offsets[start + t + 1]):
                    index = (int(entries[0, entry]), first_component)
                    total += load_register(table, index) * entries[1, entry]
                store_vector(lanes, (t, 0), total)
            _scatter_lanes(lanes, size, first_component, start, offsets, out)


@compile_kernel(Input(1, INTEGER), StridedInput(2), Input(2), Output(2))
def count_entries(row_offsets: Integers, entries: Array, weights: Array, table: Array) -> None:
    """Add count × weights[j, t] to table[outcome, j] for each of row t's (outcome, count)."""
    n = len(row_offsets) - 1
    lanes = allocate_scratch(_CHUNK_ROWS, LANES)
    for start in range(0, n, _CHUNK_ROWS):
        size = min(_CHUNK_ROWS, n - start)
        for first_component in range(0, len(weights), LANES):
            _gather_lanes(weights, size, first_component, start, lanes)
            for t in range(size):
                weight = load_register(lanes, (t, 0))
                for entry in range(row_offsets[start + t], row_offsets[start + t + 1]):
                    index = (int(entries[0, entry]), first_component)
                    total = load_register(table, index) + weight * entries[1, entry]
                    store_vector(table, index, total)
