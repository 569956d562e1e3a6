"""Weighted moments of rows about each component's center."""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.kernels import simd
from spark_em.kernels.jit import (
    CACHE_LINE_VALUES,
    Input,
    Output,
    StridedInput,
    allocate_scratch,
    compile_inline,
    compile_kernel,
)
from spark_em.kernels.simd import (
    LANES,
    STRIP,
    STRIP_REGISTERS,
    Vector,
    fill_strip,
    load_masked,
    load_strip,
    store_vector,
    sum_lanes,
)

#: The number of rows that are centered at a time: up to 32 columns of them stay in the L1 cache.
_CHUNK_ROWS = 128
#: Not a power of two, or all columns would map to a few cache sets.
_CHUNK_STRIDE = _CHUNK_ROWS + CACHE_LINE_VALUES

# Costs, in vectorized multiplications for each row.
#: Loading, centering and weighting one value.
_VALUE_COST = 4
#: Copying or testing one value with scalar instructions.
_SCALAR_COST = 16
#: Below both of these, skipping zero weights saves too little to pay for counting them.
_MIN_GATHER_ROW_COST = 48
_MIN_GATHER_COMPONENTS = 16


@compile_inline
def _is_gather_cheaper(weights: Array, j: int, product_count: int, d: int) -> bool:
    """Return whether gathering the rows of nonzero weight costs less than multiplying by zeros."""
    k, n = weights.shape
    row_cost = product_count + _VALUE_COST * d
    if row_cost < _MIN_GATHER_ROW_COST and k < _MIN_GATHER_COMPONENTS:
        return False
    lane_counts = fill_strip(0.0)
    for t in range(0, n, STRIP):
        lane_counts += simd.select_above(load_masked(weights, (j, t)), 0.0, 1.0)
    row_count = sum_lanes(lane_counts)
    search_cost = _SCALAR_COST * min(n, STRIP * row_count)
    return search_cost + row_count * (_SCALAR_COST * d + row_cost) < n * row_cost


@compile_inline
def _gather_rows(
    x: Array, center: Array, weights: Array, row_indices: Integers, z: Array, w: Array
) -> None:
    """Copy the centered rows to z and their weights to w, padded with zeros to a full strip."""
    row_count = len(row_indices)
    padded_count = -(-row_count // STRIP) * STRIP
    for c in range(x.shape[0]):
        for t in range(row_count):
            z[c, t] = x[c, row_indices[t]] - center[c]
        for t in range(row_count, padded_count):
            z[c, t] = 0.0
    for t in range(padded_count):
        w[0, t] = weights[row_indices[t]] if t < row_count else 0.0


@compile_inline
def add_panel_product(
    panel: Array, z: Array, n: int, squares: Array, j: int, i: int, width: int
) -> None:
    """Add panel (4, n) times zᵀ (n, width) to squares[j, i : i + 4, :width].

    A block of 4 × STRIP_REGISTERS sums stays in registers.
    """
    for c in range(width % STRIP_REGISTERS):
        sum0 = sum1 = sum2 = sum3 = fill_strip(0.0)
        for t in range(0, n, STRIP):
            column = load_strip(z, (c, t))
            sum0 += column * load_strip(panel, (0, t))
            sum1 += column * load_strip(panel, (1, t))
            sum2 += column * load_strip(panel, (2, t))
            sum3 += column * load_strip(panel, (3, t))
        squares[j, i, c] += sum_lanes(sum0)
        squares[j, i + 1, c] += sum_lanes(sum1)
        squares[j, i + 2, c] += sum_lanes(sum2)
        squares[j, i + 3, c] += sum_lanes(sum3)
    for c in range(width % STRIP_REGISTERS, width, STRIP_REGISTERS):
        sum0 = sum1 = sum2 = sum3 = fill_strip(0.0)
        for t in range(0, n, LANES):
            columns = simd.load_stacked(z, (c, t))
            sum0 += columns * simd.load_repeated(panel, (0, t))
            sum1 += columns * simd.load_repeated(panel, (1, t))
            sum2 += columns * simd.load_repeated(panel, (2, t))
            sum3 += columns * simd.load_repeated(panel, (3, t))
        simd.add_register_sums(squares, (j, i, c), sum0)
        simd.add_register_sums(squares, (j, i + 1, c), sum1)
        simd.add_register_sums(squares, (j, i + 2, c), sum2)
        simd.add_register_sums(squares, (j, i + 3, c), sum3)


@compile_inline
def _weight_strip(z: Array, w: Array, i: int, t: int, panel: Array, panel_row: int) -> Vector:
    """Store the strip at z[i, t], times its weights, at panel[panel_row, t], and return it."""
    weighted = load_strip(z, (i, t)) * load_strip(w, (0, t))
    store_vector(panel, (panel_row, t), weighted)
    return weighted


@compile_inline
def _add_chunk(
    z: Array, w: Array, n: int, panel: Array, sums: Array, squares: Array, j: int
) -> None:
    """Add the moments of centered rows z (d, n). Their weights w (1, n) are padded with zeros."""
    d = z.shape[0]
    is_diagonal = squares.shape[1] == 1
    # The rows of the triangle that do not fill a panel come first, where they are shortest.
    panel_start = d if is_diagonal else d % 4
    for i in range(panel_start):
        first_moment = second_moment = fill_strip(0.0)
        for t in range(0, n, STRIP):
            weighted = _weight_strip(z, w, i, t, panel, 0)
            first_moment += weighted
            second_moment += weighted * load_strip(z, (i, t))
        sums[j, i] += sum_lanes(first_moment)
        row = 0 if is_diagonal else i
        squares[j, row, i] += sum_lanes(second_moment)
        for c in range(row):
            product = fill_strip(0.0)
            for t in range(0, n, STRIP):
                product += load_strip(panel, (0, t)) * load_strip(z, (c, t))
            squares[j, i, c] += sum_lanes(product)
    for i in range(panel_start, d, 4):
        sum0 = sum1 = sum2 = sum3 = fill_strip(0.0)
        for t in range(0, n, STRIP):
            sum0 += _weight_strip(z, w, i, t, panel, 0)
            sum1 += _weight_strip(z, w, i + 1, t, panel, 1)
            sum2 += _weight_strip(z, w, i + 2, t, panel, 2)
            sum3 += _weight_strip(z, w, i + 3, t, panel, 3)
        sums[j, i] += sum_lanes(sum0)
        sums[j, i + 1] += sum_lanes(sum1)
        sums[j, i + 2] += sum_lanes(sum2)
        sums[j, i + 3] += sum_lanes(sum3)
        add_panel_product(panel, z, n, squares, j, i, i + 4)


@compile_kernel(StridedInput(3), Input(2), Input(2), Output(1), Output(2), Output(3))
def add_moments(
    x: Array, centers: Array, weights: Array, counts: Array, sums: Array, squares: Array
) -> None:
    """Add each component's moments of z = x - centers[j], with the weights w = weights[j].

    Args:
        x: (1, d, n), or (k, d, n) if each center has a separate copy of the rows.
        centers: (k, d).
        weights: (k, n).
        counts: (k,). Accumulates Σw.
        sums: (k, d). Accumulates Σwz.
        squares: (k, d, d) and symmetric, or (k, 1, d) for the diagonals. Accumulates Σwzzᵀ.
    """
    copy_count, d, n = x.shape
    is_diagonal = squares.shape[1] == 1
    scratch = allocate_scratch(d + 5, _CHUNK_STRIDE)
    z = scratch[:d]
    w = scratch[d : d + 1]
    panel = scratch[d + 1 :]
    row_indices = np.empty(n + 1, np.uint32)
    for j in range(len(centers)):
        copy = min(j, copy_count - 1)
        uses_gather = _is_gather_cheaper(weights, j, d if is_diagonal else d * d // 2, d)
        row_count = n
        if uses_gather:
            row_count = 0
            for start in range(0, n, STRIP):
                if simd.is_any_above(load_masked(weights, (j, start)), 0.0):
                    for t in range(start, min(start + STRIP, n)):
                        # Without a branch: the next row overwrites one of zero weight.
                        row_indices[np.uint64(row_count)] = t
                        row_count += 1 if weights[j, np.uint64(t)] > 0 else 0
        total_weight = fill_strip(0.0)
        for start in range(0, row_count, _CHUNK_ROWS):
            size = min(_CHUNK_ROWS, row_count - start)
            if uses_gather:
                chunk_indices = row_indices[start : start + size]
                _gather_rows(x[copy], centers[j], weights[j], chunk_indices, z, w)
            else:
                for t in range(0, size, STRIP):
                    store_vector(w, (0, t), load_masked(weights, (j, start + t)))
                for c in range(d):
                    center = centers[j, c]
                    for t in range(0, size, STRIP):
                        store_vector(z, (c, t), load_masked(x, (copy, c, start + t)) - center)
            for t in range(0, size, STRIP):
                total_weight += load_strip(w, (0, t))
            _add_chunk(z, w, size, panel, sums, squares, j)
        counts[j] += sum_lanes(total_weight)
        for i in range(squares.shape[1]):
            for c in range(i):
                squares[j, c, i] = squares[j, i, c]
