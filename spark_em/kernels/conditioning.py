"""The Gaussian distribution of a row's missing values, given its observed values.

Let Λ be the precision, M the m missing columns, and z = x - μ with zeros on M. The missing values
have covariance C = (Λ_MM)⁻¹ and mean μ_M - C (Λ z)_M. A row completed with that mean has the
Mahalanobis distance of its observed part, so the kernels for complete rows apply. Only an m × m
matrix is inverted, once for each run of rows with the same pattern. The lanes of a register hold
*components*, which keeps them full even when every row has a different pattern.
"""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.kernels import simd
from spark_em.kernels.elementary import log
from spark_em.kernels.jit import (
    Input,
    Output,
    StridedInput,
    allocate_scratch,
    compile_inline,
    compile_kernel,
)
from spark_em.kernels.simd import LANES, fill_register, load_register, store_vector


def arrange_in_lanes(stack: Array) -> Array:
    """Return `stack` (k, ...) as (groups, ..., LANES), padded by repeating the last component."""
    group_count = -(-len(stack) // LANES)
    components = np.minimum(np.arange(group_count * LANES), len(stack) - 1)
    grouped = stack[components].reshape(-1, LANES, *stack.shape[1:])
    return np.ascontiguousarray(np.moveaxis(grouped, 1, -1))


@compile_inline
def _find_pattern_run(x: Array, start: int, missing: Integers) -> tuple[int, int]:
    """Write the missing columns of row `start` to `missing`.

    Return their number, and the end of the run of rows that have the same pattern.
    """
    d, n = x.shape
    m = 0
    for c in range(d):
        # Without a branch: the next column overwrites this one unless it is missing.
        missing[m] = c
        m += 1 if np.isnan(x[c, start]) else 0
    for stop in range(start + 1, n):
        is_different = False
        for c in range(d):
            is_different |= np.isnan(x[c, stop]) != np.isnan(x[c, start])
        if is_different:
            return m, stop
    return m, n


@compile_inline
def _invert_submatrix(
    precisions: Array, group: int, missing: Integers, m: int, work: Array
) -> None:
    """Apply the sweep operator to Λ_MM for one group of components.

    Afterward work[a * m + b] is -C[a, b] for a ≥ b, and the last m rows of `work` are the pivots.
    """
    column_start = m * m
    pivot_start = len(work) - m
    for a in range(m):
        for b in range(a + 1):
            entry = load_register(precisions, (group, missing[a], missing[b], 0))
            store_vector(work, (a * m + b, 0), entry)
    for p in range(m):
        for a in range(m):
            entry = load_register(work, (max(a, p) * m + min(a, p), 0))
            store_vector(work, (column_start + a, 0), entry)
        pivot = load_register(work, (column_start + p, 0))
        store_vector(work, (pivot_start + p, 0), pivot)
        reciprocal = 1.0 / pivot
        for a in range(m):
            ratio = load_register(work, (column_start + a, 0)) * reciprocal
            for b in range(a + 1):
                update = ratio * load_register(work, (column_start + b, 0))
                store_vector(work, (a * m + b, 0), load_register(work, (a * m + b, 0)) - update)
        for a in range(m):
            ratio = load_register(work, (column_start + a, 0)) * reciprocal
            store_vector(work, (max(a, p) * m + min(a, p), 0), ratio)
        store_vector(work, (p * m + p, 0), 0.0 - reciprocal)


@compile_kernel(StridedInput(2), Input(3), Input(4), Output(3), Output(2))
def impute_conditional_means(
    x: Array, means: Array, precisions: Array, imputed: Array, corrections: Array
) -> None:
    """Complete the rows x (d, n) with each component's conditional means.

    Args:
        x: The rows, with NaN for missing values.
        means: From `arrange_in_lanes`.
        precisions: From `arrange_in_lanes`.
        imputed: (k, d, n). Receives the completed rows.
        corrections: (k, n). Receives (m log 2π + log det C) / 2, which turns the log density of a
            completed row into that of its observed values.
    """
    k, d, n = imputed.shape
    for j in range(k):
        for c in range(d):
            for t in range(0, n, simd.STRIP):
                simd.store_masked(imputed, (j, c, t), simd.load_masked(x, (c, t)))
    corrections[:] = 0.0
    missing = np.empty(d + 1, np.int64)
    work = allocate_scratch(d * d + 2 * d, LANES)
    lanes = allocate_scratch(2, LANES)  # A conditional mean, and the correction.
    z = allocate_scratch(d, LANES)
    gradient = allocate_scratch(d, LANES)  # (Λ z)_M.
    start = 0
    while start < n:
        m, stop = _find_pattern_run(x, start, missing)
        group_count = len(means) if m else 0  # Complete rows need no work.
        for group in range(group_count):
            first_component = group * LANES
            lane_count = min(LANES, k - group * LANES)
            _invert_submatrix(precisions, group, missing, m, work)
            correction = fill_register(0.5 * m * np.log(2 * np.pi))
            for p in range(len(work) - m, len(work)):
                correction -= 0.5 * log(load_register(work, (p, 0)))
            store_vector(lanes, (1, 0), correction)
            for t in range(start, stop):
                for c in range(d):
                    store_vector(z, (c, 0), x[c, t] - load_register(means, (group, c, 0)))
                for a in range(m):
                    store_vector(z, (missing[a], 0), fill_register(0.0))
                for a in range(m):
                    total = fill_register(0.0)
                    for c in range(d):
                        entry = load_register(precisions, (group, missing[a], c, 0))
                        total += entry * load_register(z, (c, 0))
                    store_vector(gradient, (a, 0), total)
                for a in range(m):
                    shift = fill_register(0.0)
                    for b in range(m):
                        entry = load_register(work, (max(a, b) * m + min(a, b), 0))
                        shift += entry * load_register(gradient, (b, 0))
                    mean = load_register(means, (group, missing[a], 0))
                    store_vector(lanes, (0, 0), shift + mean)
                    for lane in range(lane_count):
                        imputed[first_component + lane, missing[a], t] = lanes[0, lane]
                for lane in range(lane_count):
                    corrections[first_component + lane, t] = lanes[1, lane]
        start = stop


@compile_kernel(StridedInput(2), Input(4), Input(2), Output(3))
def add_conditional_covariances(
    x: Array, precisions: Array, weights: Array, squares: Array
) -> None:
    """Add Σ_t weights[j, t] C to `squares` (k, d, d): the scatter that imputed means omit."""
    k, n = weights.shape
    d = len(x)
    missing = np.empty(d + 1, np.int64)
    work = allocate_scratch(d * d + 2 * d, LANES)
    run_weights = allocate_scratch(1, LANES)
    totals = np.zeros(precisions.shape)
    start = 0
    while start < n:
        m, stop = _find_pattern_run(x, start, missing)
        group_count = len(precisions) if m else 0  # Complete rows need no work.
        for group in range(group_count):
            run_weights[:] = 0.0
            for t in range(start, stop):
                for lane in range(min(LANES, k - group * LANES)):
                    run_weights[0, lane] += weights[group * LANES + lane, t]
            weight = load_register(run_weights, (0, 0))
            if simd.sum_lanes(weight) == 0:
                continue
            _invert_submatrix(precisions, group, missing, m, work)
            for a in range(m):
                for b in range(a + 1):
                    index = (group, missing[a], missing[b], 0)
                    update = weight * load_register(work, (a * m + b, 0))
                    store_vector(totals, index, load_register(totals, index) - update)
        start = stop
    for j in range(k):
        for a in range(d):
            for b in range(d):
                squares[j, a, b] += totals[j // LANES, max(a, b), min(a, b), j % LANES]
