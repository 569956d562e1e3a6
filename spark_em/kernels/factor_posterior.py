"""The posterior of the factors f, and the density of a row y = mean + Λ f + noise, in O(d q).

For one component, z is the row less the mean and L is Λ, both in units of the noise's standard
deviations. With only the observed columns of both, f has the precision M = I + Lᵀ L and the mean
M⁻¹ Lᵀ z. The squared Mahalanobis distance is |z|² - |W Lᵀ z|², where Wᵀ W = M⁻¹.

Each lane of a strip is one row. With missing values each row has its own M, and the STRIP matrices
are factorized together.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from spark_em.core.arrays import Array, Integers
from spark_em.kernels import elementary, simd
from spark_em.kernels.cholesky import compute_whitening_factors
from spark_em.kernels.distances import MIN_LOG_DENSITY
from spark_em.kernels.jit import (
    BOOLEAN,
    Input,
    Output,
    StridedInput,
    allocate_scratch,
    compile_kernel,
    compile_subroutine,
    compile_without_allocation,
)
from spark_em.kernels.low_rank import find_canonical_axes
from spark_em.kernels.simd import (
    LANES,
    STRIP,
    Vector,
    fill_strip,
    load_register,
    load_strip,
    store_vector,
)

#: A difference below this fraction of its first term has lost two digits, and is computed again as
#: a sum. That happens where the factors explain a column almost exactly.
_MIN_DIFFERENCE_FRACTION = 0.01

#: The two lists of a row's columns in `Workspace.columns`.
MISSING = 0
OBSERVED = 1


class FactorComponents(NamedTuple):
    """k components of d columns and q factors, as the kernels read them.

    Attributes:
        means: (k, d).
        scales: The reciprocals of the noise's standard deviations, (k, d).
        log_peaks: The logarithms of the noise's densities at zero, (k, d).
        log_peak_sums: Their sums, (k,).
        axes: The rotation (k, q, q) of the caller's factors to those of L. It makes M diagonal for
            a complete row, so a large eigenvalue does not spoil the precision of the others.
        loadings: L, (k, d, p), where q is padded with zeros to p, a multiple of LANES.
        precisions: M for a complete row, (k, p, p).
        whitening: W for a complete row, (k, q, q), lower triangular.
        log_normalizers: The log density of a complete row at the mean, (k,).
    """

    means: Array
    scales: Array
    log_peaks: Array
    log_peak_sums: Array
    axes: Array
    loadings: Array
    precisions: Array
    whitening: Array
    log_normalizers: Array


#: The type of `FactorComponents` in a kernel's signature.
COMPONENTS = types.NamedTuple(
    [Output(ndim).to_numba_type() for ndim in (2, 2, 2, 1, 3, 3, 3, 3, 1)], FactorComponents
)


def arrange_components(means: Array, loadings: Array, uniquenesses: Array) -> FactorComponents:
    """Return the components with `loadings` (k, d, q) and noise variances `uniquenesses` (k, d)."""
    k, d, rank = loadings.shape
    padded_rank = -(-rank // LANES) * LANES
    scales = 1 / np.sqrt(uniquenesses)
    log_peaks = np.log(scales) - 0.5 * np.log(2 * np.pi)
    scaled = np.zeros((k, d, padded_rank))
    axes = np.ascontiguousarray(find_canonical_axes(loadings, uniquenesses))
    np.multiply(loadings @ axes, scales[:, :, None], out=scaled[:, :, :rank])
    precisions = scaled.swapaxes(1, 2) @ scaled + np.eye(padded_rank)
    whitening, log_determinants = compute_whitening_factors(precisions[:, :rank, :rank].copy())
    log_peak_sums = log_peaks.sum(axis=1)
    log_normalizers = log_peak_sums - 0.5 * log_determinants
    return FactorComponents(
        means.copy(),
        scales,
        log_peaks,
        log_peak_sums,
        axes,
        scaled,
        precisions,
        whitening,
        log_normalizers,
    )


class Workspace(NamedTuple):
    """Scratch arrays for one strip of rows and one component.

    Attributes:
        columns, column_counts: Each row's MISSING and OBSERVED columns, (2, STRIP, d), and the
            lengths of those lists, (2, STRIP).
        list_indices: For each row, the list from which its M was computed.
        identity: (p, p), which is M for a row without values.
        matrices: Each row's M, (STRIP, p, p).
        whitening: Each row's W, (q, q, STRIP).
        log_normalizers: Each row's log density at the mean, (1, STRIP).
        factors: (p, STRIP): first Lᵀ z, then W Lᵀ z, and finally the factors' means.
    """

    columns: Integers
    column_counts: Integers
    list_indices: Integers
    identity: Array
    matrices: Array
    whitening: Array
    log_normalizers: Array
    factors: Array


@compile_subroutine
def allocate_workspace(components: FactorComponents) -> Workspace:
    _, d, padded_rank = components.loadings.shape
    rank = components.whitening.shape[1]
    return Workspace(
        np.empty((2, STRIP, d), np.uint32),
        np.zeros((2, STRIP), np.int64),
        np.zeros(STRIP, np.int64),
        np.eye(padded_rank),
        allocate_scratch(STRIP * padded_rank, padded_rank).reshape(STRIP, padded_rank, padded_rank),
        allocate_scratch(rank * rank, STRIP).reshape(rank, rank, STRIP),
        allocate_scratch(1, STRIP),
        allocate_scratch(padded_rank, STRIP),
    )


# The precision of each row's factors.


@compile_without_allocation
def _list_columns(x: Array, t: int, lane: int, list_index: int, work: Workspace) -> None:
    columns = work.columns
    count = np.uint64(0)
    for c in range(len(x)):
        columns[list_index, lane, count] = c
        count += np.uint64(np.isnan(x[c, np.uint64(t + lane)]) == (list_index == MISSING))
    work.column_counts[list_index, lane] = count


@compile_without_allocation
def list_missing_columns(x: Array, t: int, work: Workspace) -> bool:
    """Fill the MISSING lists of the strip at x[:, t], and return whether any has a column."""
    has_missing = False
    for lane in range(STRIP):
        _list_columns(x, t, lane, MISSING, work)
        has_missing |= work.column_counts[MISSING, lane] > 0
    return has_missing


@compile_without_allocation
def _add_outer_products(
    components: FactorComponents, j: int, lane: int, sign: float, initial: Array, work: Workspace
) -> float:
    """Set a row's lower triangle in `work.matrices` to `initial` + `sign` Lᵀ L.

    L has the columns of the row's current list. Return the sum of their `log_peaks`.
    """
    loadings = components.loadings
    list_index = work.list_indices[lane]
    columns = work.columns[list_index, lane, : work.column_counts[list_index, lane]]
    for a in range(0, len(work.whitening), 4):
        for b in range(0, a + 4, LANES):
            sum0 = load_register(initial, (a, b))
            sum1 = load_register(initial, (a + 1, b))
            sum2 = load_register(initial, (a + 2, b))
            sum3 = load_register(initial, (a + 3, b))
            for c in columns:
                values = load_register(loadings, (j, c, b)) * sign
                sum0 += values * loadings[j, c, np.uint64(a)]
                sum1 += values * loadings[j, c, np.uint64(a + 1)]
                sum2 += values * loadings[j, c, np.uint64(a + 2)]
                sum3 += values * loadings[j, c, np.uint64(a + 3)]
            store_vector(work.matrices, (lane, a, b), sum0)
            store_vector(work.matrices, (lane, a + 1, b), sum1)
            store_vector(work.matrices, (lane, a + 2, b), sum2)
            store_vector(work.matrices, (lane, a + 3, b), sum3)
    total = 0.0
    for c in columns:
        total += components.log_peaks[j, c]
    return total


@compile_without_allocation
def _compute_row_precision(
    x: Array, t: int, lane: int, components: FactorComponents, j: int, work: Workspace
) -> float:
    """Store a row's M in `work.matrices`, and return the sum of its observed `log_peaks`.

    If most columns are observed, the missing ones are subtracted from a complete row's M.
    """
    if 2 * work.column_counts[MISSING, lane] < len(x):
        work.list_indices[lane] = MISSING
        complete = components.precisions[j]
        missing_sum = _add_outer_products(components, j, lane, -1.0, complete, work)
        is_precise = True
        for a in range(len(work.whitening)):
            is_precise &= work.matrices[lane, a, a] > _MIN_DIFFERENCE_FRACTION * complete[a, a]
        if is_precise:
            return components.log_peak_sums[j] - missing_sum
    work.list_indices[lane] = OBSERVED
    _list_columns(x, t, lane, OBSERVED, work)
    return _add_outer_products(components, j, lane, 1.0, work.identity, work)


@compile_without_allocation
def _invert_cholesky_factors(matrices: Array) -> Vector:
    """Replace each lane's M ⪰ I by W, in the lower triangle, and return log det M."""
    log_determinant = fill_strip(0.0)
    for a in range(len(matrices)):
        # Row a of the Cholesky factor is W m, where m is row a of M and W covers the rows above.
        pivot = load_strip(matrices, (a, a, 0))
        for b in range(a - 1, -1, -1):
            entry = fill_strip(0.0)
            for i in range(b + 1):
                entry += load_strip(matrices, (b, i, 0)) * load_strip(matrices, (a, i, 0))
            store_vector(matrices, (a, b, 0), entry)
            pivot -= entry * entry
        pivot = simd.maximum(pivot, 1.0)
        log_determinant += elementary.log(pivot)
        reciprocal = 1.0 / simd.sqrt(pivot)
        store_vector(matrices, (a, a, 0), reciprocal)
        for b in range(a):
            entry = fill_strip(0.0)
            for i in range(b, a):
                entry -= load_strip(matrices, (a, i, 0)) * load_strip(matrices, (i, b, 0))
            store_vector(matrices, (a, b, 0), entry * reciprocal)
    return log_determinant


@compile_without_allocation
def _compute_row_whitening(
    x: Array, t: int, components: FactorComponents, j: int, work: Workspace
) -> None:
    for lane in range(STRIP):
        work.log_normalizers[0, lane] = _compute_row_precision(x, t, lane, components, j, work)
    for a in range(len(work.whitening)):
        for b in range(a + 1):
            for lane in range(STRIP):
                work.whitening[a, b, lane] = work.matrices[lane, a, b]
    log_determinant = _invert_cholesky_factors(work.whitening)
    log_peak_sum = load_strip(work.log_normalizers, (0, 0))
    store_vector(work.log_normalizers, (0, 0), log_peak_sum - 0.5 * log_determinant)


@compile_without_allocation
def _copy_complete_whitening(components: FactorComponents, j: int, work: Workspace) -> None:
    for a in range(len(work.whitening)):
        for b in range(a + 1):
            store_vector(work.whitening, (a, b, 0), fill_strip(components.whitening[j, a, b]))
    store_vector(work.log_normalizers, (0, 0), fill_strip(components.log_normalizers[j]))


# The factors' means.


@compile_without_allocation
def _project_panel(
    x: Array, t: int, components: FactorComponents, j: int, a: int, out: Array
) -> Vector:
    """Store rows a to a + 3 of Lᵀ z in `out`, and return |z|²."""
    means = components.means
    scales = components.scales
    loadings = components.loadings
    norm = sum0 = sum1 = sum2 = sum3 = fill_strip(0.0)
    for c in range(len(x)):
        values = load_strip(x, (c, t))
        z = simd.select_above(values, -np.inf, (values - means[j, c]) * scales[j, c])
        norm += z * z
        sum0 += z * loadings[j, c, np.uint64(a)]
        sum1 += z * loadings[j, c, np.uint64(a + 1)]
        sum2 += z * loadings[j, c, np.uint64(a + 2)]
        sum3 += z * loadings[j, c, np.uint64(a + 3)]
    store_vector(out, (a, 0), sum0)
    store_vector(out, (a + 1, 0), sum1)
    store_vector(out, (a + 2, 0), sum2)
    store_vector(out, (a + 3, 0), sum3)
    return norm


@compile_without_allocation
def compute_factor_means(
    x: Array, t: int, has_missing: bool, components: FactorComponents, j: int, work: Workspace
) -> tuple[Vector, Vector]:
    """Fill `work` for the strip at x[:, t] and component j. Return |z|² and |W Lᵀ z|².

    `has_missing` is the result of `list_missing_columns`.
    """
    if has_missing:
        _compute_row_whitening(x, t, components, j, work)
    else:
        _copy_complete_whitening(components, j, work)
    whitening = work.whitening
    factors = work.factors
    rank = len(whitening)
    norm = _project_panel(x, t, components, j, 0, factors)
    for a in range(4, rank, 4):
        _project_panel(x, t, components, j, a, factors)

    explained = fill_strip(0.0)
    for a in range(rank - 1, -1, -1):
        entry = fill_strip(0.0)
        for b in range(a + 1):
            entry += load_strip(whitening, (a, b, 0)) * load_strip(factors, (b, 0))
        store_vector(factors, (a, 0), entry)
        explained += entry * entry
    for b in range(rank):
        entry = fill_strip(0.0)
        for a in range(b, rank):
            entry += load_strip(whitening, (a, b, 0)) * load_strip(factors, (a, 0))
        store_vector(factors, (b, 0), entry)
    return norm, explained


@compile_without_allocation
def compute_residual(
    x: Array, t: int, components: FactorComponents, j: int, c: int, work: Workspace
) -> Vector:
    """Return column c of z - L f at the factors' means, or zero where it is missing."""
    values = load_strip(x, (c, t))
    residual = (values - components.means[j, c]) * components.scales[j, c]
    for a in range(len(work.whitening)):
        residual -= load_strip(work.factors, (a, 0)) * components.loadings[j, c, a]
    return simd.select_above(values, -np.inf, residual)


@compile_without_allocation
def _sum_squared_residuals(
    x: Array, t: int, components: FactorComponents, j: int, work: Workspace
) -> Vector:
    """Return |f|² + |z - L f|², the squared Mahalanobis distance without a subtraction."""
    total = fill_strip(0.0)
    for a in range(len(work.whitening)):
        factor = load_strip(work.factors, (a, 0))
        total += factor * factor
    for c in range(len(x)):
        residual = compute_residual(x, t, components, j, c, work)
        total += residual * residual
    return total


@compile_kernel(StridedInput(2), BOOLEAN, COMPONENTS, Input(1), Output(2), Output(3))
def compute_factor_scores(
    x: Array,
    has_missing: bool,
    components: FactorComponents,
    offsets: Array,
    out: Array,
    factor_means: Array,
) -> None:
    """Set out[j, t] to offsets[j] plus the log density of the observed values of x[:, t].

    Args:
        x: (d, n).
        has_missing: Whether any value of `x` may be NaN.
        offsets: (k,).
        out: (k, n).
        factor_means: (k, q, n), for the factors' means on `components.axes`, or (k, 0, n).
    """
    work = allocate_workspace(components)
    d, n = x.shape
    x_strip = allocate_scratch(d, STRIP)
    for t in range(0, n, STRIP):
        for c in range(d):
            store_vector(x_strip, (c, 0), simd.load_masked(x, (c, t)))
        is_incomplete = has_missing and list_missing_columns(x_strip, 0, work)
        for j in range(len(offsets)):
            norm, explained = compute_factor_means(x_strip, 0, is_incomplete, components, j, work)
            distance = norm - explained
            # A log density's other terms are of the order of d, so a smaller error is harmless.
            if simd.is_any_above(_MIN_DIFFERENCE_FRACTION * norm - distance, float(d)):
                distance = _sum_squared_residuals(x_strip, 0, components, j, work)
            score = load_strip(work.log_normalizers, (0, 0)) - 0.5 * distance + offsets[j]
            simd.store_masked(out, (j, t), simd.maximum(score, MIN_LOG_DENSITY))
            for a in range(factor_means.shape[1]):
                simd.store_masked(factor_means, (j, a, t), load_strip(work.factors, (a, 0)))
