"""Expected moments of the factors f and the noise e = z - L f, in the terms of `factor_posterior`.

Given a row, f has the mean m and the covariance V. In an observed column c, e has the mean
r = z - L m, the covariance -V L[c] with f, and the variance L[c] V L[c]. In a missing column it is
standard normal, and independent of f.
"""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.kernels import simd
from spark_em.kernels.factor_posterior import (
    COMPONENTS,
    MISSING,
    FactorComponents,
    Workspace,
    allocate_workspace,
    compute_factor_means,
    compute_residual,
    list_missing_columns,
)
from spark_em.kernels.jit import (
    BOOLEAN,
    CACHE_LINE_VALUES,
    Input,
    Output,
    StridedInput,
    allocate_scratch,
    compile_kernel,
    compile_without_allocation,
)
from spark_em.kernels.moments import add_panel_product
from spark_em.kernels.simd import (
    LANES,
    STRIP,
    fill_strip,
    load_register,
    load_strip,
    store_vector,
    sum_lanes,
)

#: The rows gathered at a time. More amortize the reduction of the lanes; fewer stay in the cache.
_CHUNK_ROWS = 64
#: Not a power of two, or all columns would map to a few cache sets.
_CHUNK_STRIDE = _CHUNK_ROWS + CACHE_LINE_VALUES


@compile_without_allocation
def _gather_rows(
    x: Array, weights: Array, row_indices: Integers, chunk: Array, panel: Array
) -> int:
    """Copy rows to `chunk` and their weights to panel[0]. Return their count in full strips.

    The last strip is filled with copies of a row, at zero weight.
    """
    row_count = len(row_indices)
    padded_count = -(-row_count // STRIP) * STRIP
    for c in range(len(x)):
        for t in range(row_count):
            chunk[c, t] = x[c, row_indices[t]]
        for t in range(row_count, padded_count):
            chunk[c, np.uint64(t)] = chunk[c, 0]
    for t in range(padded_count):
        panel[0, t] = weights[row_indices[t]] if t < row_count else 0.0
    return padded_count


@compile_without_allocation
def _add_factor_moments(
    t: int, work: Workspace, panel: Array, covariances: Array, moments: Array
) -> None:
    """Add a strip's w E[g gᵀ], for g = (1, f). Store w m in panel[1:] and w V in `covariances`."""
    rank = len(work.whitening)
    weight = load_strip(panel, (0, t))
    moments[0, 0] += sum_lanes(weight)
    for a in range(rank):
        weighted = weight * load_strip(work.factors, (a, 0))
        store_vector(panel, (a + 1, t), weighted)
        moments[0, a + 1] = moments[a + 1, 0] = moments[a + 1, 0] + sum_lanes(weighted)
        for b in range(a + 1):
            entry = fill_strip(0.0)
            for i in range(a, rank):
                entry += load_strip(work.whitening, (i, a, 0)) * load_strip(
                    work.whitening, (i, b, 0)
                )
            entry *= weight
            store_vector(covariances, (a, b, 0), entry)
            total = sum_lanes(entry + weighted * load_strip(work.factors, (b, 0)))
            moments[a + 1, b + 1] = moments[b + 1, a + 1] = moments[a + 1, b + 1] + total


@compile_without_allocation
def _add_matrix_product(
    matrix: Array, rank: int, loadings: Array, j: int, c: int, out: Array
) -> None:
    """Add the symmetric `matrix` times L[c] to out[c]."""
    for b in range(0, rank, LANES):
        total = load_register(out, (c, b))
        for a in range(rank):
            total += load_register(matrix, (a, b)) * loadings[j, c, a]
        store_vector(out, (c, b), total)


@compile_without_allocation
def _add_row_covariances(
    covariances: Array,
    weights: Array,
    loadings: Array,
    j: int,
    work: Workspace,
    shared: Array,
    by_column: Array,
    squares: Array,
) -> None:
    """Add each row's w V L[c] for its observed columns c, and its weight to `squares` if missing.

    The sum for column c is shared @ L[c] + by_column[c], so a row visits only its shorter list.
    """
    rank = len(covariances)
    matrix = work.matrices[0]
    matrix.fill(0.0)
    for lane in range(STRIP):
        list_index = work.list_indices[lane]
        sign = -1.0 if list_index == MISSING else 1.0
        for a in range(rank):
            for b in range(a + 1):
                matrix[a, b] = matrix[b, a] = sign * covariances[a, b, lane]
                if list_index == MISSING:
                    shared[a, b] += covariances[a, b, lane]
        for position in range(work.column_counts[list_index, lane]):
            c = work.columns[list_index, lane, position]
            _add_matrix_product(matrix, rank, loadings, j, c, by_column)
        for position in range(work.column_counts[MISSING, lane]):
            squares[j, work.columns[MISSING, lane, position]] += weights[lane]


@compile_kernel(StridedInput(2), BOOLEAN, COMPONENTS, Input(2), Output(3), Output(3), Output(2))
def add_factor_moments(
    x: Array,
    has_missing: bool,
    components: FactorComponents,
    weights: Array,
    factor_moments: Array,
    cross_moments: Array,
    noise_squares: Array,
) -> None:
    """Add weighted expectations given the rows, with g = (1, f). Rows of zero weight are skipped.

    Args:
        x: (d, n).
        has_missing: Whether any value of `x` may be NaN.
        weights: (k, n).
        factor_moments: Σ w E[g gᵀ], (k, q + 1, q + 1).
        cross_moments: Σ w E[g eᵀ], (k, q + 1, d).
        noise_squares: Σ w E[e²], (k, d).
    """
    loadings = components.loadings
    k, d, padded_rank = loadings.shape
    rank = components.whitening.shape[1]
    panel_size = (rank + 4) // 4 * 4  # q + 1, padded to a multiple of four.
    work = allocate_workspace(components)
    chunk = allocate_scratch(d, _CHUNK_STRIDE)
    panel = allocate_scratch(panel_size, _CHUNK_STRIDE)
    panel[:] = 0.0
    covariances = np.empty((rank, rank, STRIP))
    products = np.empty((1, panel_size, d))
    shared = np.empty((padded_rank, padded_rank))
    by_column = allocate_scratch(d, padded_rank)
    row_indices = np.empty(x.shape[1], np.uint64)

    for j in range(k):
        row_count = 0
        for t in range(x.shape[1]):
            row_indices[row_count] = t
            row_count += weights[j, t] != 0
        if row_count == 0:
            continue
        products.fill(0.0)
        shared.fill(0.0)
        by_column.fill(0.0)

        for start in range(0, row_count, _CHUNK_ROWS):
            chunk_indices = row_indices[start : min(start + _CHUNK_ROWS, row_count)]
            size = _gather_rows(x, weights[j], chunk_indices, chunk, panel)
            for t in range(0, size, STRIP):
                is_incomplete = has_missing and list_missing_columns(chunk, t, work)
                compute_factor_means(chunk, t, is_incomplete, components, j, work)
                _add_factor_moments(t, work, panel, covariances, factor_moments[j])
                if is_incomplete:
                    _add_row_covariances(
                        covariances,
                        panel[0, t:],
                        loadings,
                        j,
                        work,
                        shared,
                        by_column,
                        noise_squares,
                    )
                else:
                    for a in range(rank):
                        for b in range(a + 1):
                            shared[a, b] += sum_lanes(load_strip(covariances, (a, b, 0)))
                weight = load_strip(panel, (0, t))
                for c in range(d):
                    residual = compute_residual(chunk, t, components, j, c, work)
                    store_vector(chunk, (c, t), residual)
                    noise_squares[j, c] += simd.sum_lanes(weight * residual * residual)
            for a in range(0, panel_size, 4):
                add_panel_product(panel[a : a + 4], chunk, size, products, 0, a, d)

        for a in range(rank):
            for b in range(a):
                shared[b, a] = shared[a, b]
        for c in range(d):
            _add_matrix_product(shared, rank, loadings, j, c, by_column)
            cross_moments[j, 0, c] += products[0, 0, c]
            for a in range(rank):
                cross_moments[j, a + 1, c] += products[0, a + 1, c] - by_column[c, a]
                noise_squares[j, c] += loadings[j, c, a] * by_column[c, a]
