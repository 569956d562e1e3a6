"""Cholesky factors of stacks of covariance matrices.

These kernels run once an iteration on small matrices, where LAPACK's cost is call overhead. They
report a failure for each matrix instead of raising an exception for the stack.
"""

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.kernels import simd
from spark_em.kernels.jit import Input, compile_inline, compile_kernel
from spark_em.kernels.simd import STRIP, load_masked


@compile_inline
def _factor_matrix(matrix: Array, shifts: Array, lower: Array) -> bool:
    """Fill `lower`, initially zero, with L, where L Lᵀ = matrix - diag(shifts).

    Return whether L exists.
    """
    for i in range(len(matrix)):
        for c in range(i + 1):
            # lower[i, c:] is still zero, so a strip may extend past column c.
            products = simd.fill_strip(0.0)
            for start in range(0, c, STRIP):
                products += load_masked(lower, (i, start)) * load_masked(lower, (c, start))
            remainder = matrix[i, c] - simd.sum_lanes(products)
            if c < i:
                lower[i, c] = remainder / lower[c, c]
            elif remainder - shifts[i] > 0:
                lower[i, i] = np.sqrt(remainder - shifts[i])
            else:
                return False
    return True


@compile_kernel(Input(3), Input(2))
def is_above_floor(matrices: Array, floors: Array) -> Mask:
    """Return, for each j, whether matrices[j] - diag(floors[j]) is positive definite."""
    is_definite = np.empty(len(matrices), np.bool_)
    for j in range(len(matrices)):
        is_definite[j] = _factor_matrix(matrices[j], floors[j], np.zeros(matrices.shape[1:]))
    return is_definite


@compile_kernel(Input(3))
def compute_whitening_factors(covariances: Array) -> tuple[Array, Array]:
    """Return, for each covariance Σ, the lower triangle W with W Σ Wᵀ = I, and log det Σ.

    The log determinant is NaN where Σ is not positive definite.
    """
    k, d, _ = covariances.shape
    factors = np.zeros((k, d, d))
    log_determinants = np.zeros(k)
    for j in range(k):
        lower = np.zeros((d, d))
        if not _factor_matrix(covariances[j], np.zeros(d), lower):
            log_determinants[j] = np.nan
            continue
        for i in range(d):
            for start in range(0, i, STRIP):
                row = simd.fill_strip(0.0)
                for c in range(start, i):
                    row += load_masked(factors, (j, c, start)) * lower[i, c]
                simd.store_masked(factors, (j, i, start), row / -lower[i, i])
            factors[j, i, i] = 1 / lower[i, i]
            log_determinants[j] += 2 * np.log(lower[i, i])
    return factors, log_determinants
