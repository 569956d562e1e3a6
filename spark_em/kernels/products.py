"""The two matrix products of a model whose log density is linear in some features of a row.

BLAS would start more threads inside each worker thread, and is slow for so few components.
"""

import math

import numpy as np

from spark_em.core.arrays import Array
from spark_em.kernels.jit import (
    CACHE_LINE_VALUES,
    Input,
    Output,
    StridedInput,
    allocate_scratch,
    compile_kernel,
)
from spark_em.kernels.moments import add_panel_product
from spark_em.kernels.simd import STRIP, fill_strip, load_masked, store_masked, store_vector

#: The rows copied at a time. More amortize the reduction of the lanes; fewer stay in the L1 cache.
_CHUNK_ROWS = 256
#: Not a power of two, or all columns would map to a few cache sets.
_CHUNK_STRIDE = _CHUNK_ROWS + CACHE_LINE_VALUES
#: An 8 KB table replaces the call of `lgamma` for small counts.
_LOG_FACTORIALS = np.array([math.lgamma(count + 1) for count in range(1024)])


@compile_kernel(StridedInput(2), Input(2), Input(1), Output(2))
def apply_affine(x: Array, slopes: Array, offsets: Array, out: Array) -> None:
    """Set out (k, n) = slopes (k, m) @ x (m, n) + offsets (k,), four rows of `out` at a time."""
    m, n = x.shape
    last = len(slopes) - 1
    for t in range(0, n, STRIP):
        for j0 in range(0, last + 1, 4):
            j1 = min(j0 + 1, last)
            j2 = min(j0 + 2, last)
            j3 = min(j0 + 3, last)
            y0 = fill_strip(offsets[j0])
            y1 = fill_strip(offsets[j1])
            y2 = fill_strip(offsets[j2])
            y3 = fill_strip(offsets[j3])
            for c in range(m):
                feature = load_masked(x, (c, t))
                y0 += feature * slopes[j0, c]
                y1 += feature * slopes[j1, c]
                y2 += feature * slopes[j2, c]
                y3 += feature * slopes[j3, c]
            store_masked(out, (j0, t), y0)
            store_masked(out, (j1, t), y1)
            store_masked(out, (j2, t), y2)
            store_masked(out, (j3, t), y3)


@compile_kernel(StridedInput(2), StridedInput(2))
def compute_weighted_sums(weights: Array, x: Array) -> Array:
    """Return (k, m + 1): weights (k, n) @ xᵀ (n, m), and a last column of the total weights."""
    k, n = weights.shape
    m = len(x)
    width = (m + 4) // 4 * 4  # m + 1, padded to a multiple of four.
    scratch = allocate_scratch(width + 4, _CHUNK_STRIDE)
    sums = np.zeros((1, (k + 3) // 4 * 4, width))
    features = scratch[:width]
    panel = scratch[width:]
    features[m:] = 1.0
    for start in range(0, n, _CHUNK_ROWS):
        size = min(_CHUNK_ROWS, n - start)
        for c in range(m):
            for t in range(0, size, STRIP):
                store_vector(features, (c, t), load_masked(x, (c, start + t)))
        for j in range(0, k, 4):
            for i in range(4):
                for t in range(0, size, STRIP):
                    weight = load_masked(weights, (min(j + i, k - 1), start + t))
                    store_vector(panel, (i, t), weight)
            add_panel_product(panel, features, size, sums, 0, j, width)
    return sums[0, :k, : m + 1]


@compile_kernel(StridedInput(2))
def sum_log_factorials(counts: Array) -> Array:
    """Return Σ_c log(counts[c, t]!) for each row t of `counts` (d, n), skipping NaN."""
    totals = np.zeros(counts.shape[1])
    for c in range(len(counts)):
        for t in range(len(totals)):
            count = counts[c, t]
            if count < len(_LOG_FACTORIALS):
                totals[t] += _LOG_FACTORIALS[np.uint32(count)]
            elif count > 0:
                totals[t] += math.lgamma(count + 1)
    return totals
