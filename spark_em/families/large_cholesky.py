"""The functions of `kernels.cholesky` by LAPACK, for matrices that do not fit in the cache.

The kernels are not blocked: at order 1,024 they take three times as long, and more beyond.
"""

import numpy as np
lazy from scipy.linalg import lapack

from spark_em.core.arrays import Array, Mask

#: From this order up, LAPACK is faster than the kernels.
MIN_ORDER = 320


def _factor_matrix(matrix: Array) -> Array | None:
    """Return the lower Cholesky factor, or None if `matrix` is not positive definite."""
    lower, status = lapack.dpotrf(matrix, lower=True)
    return lower if status == 0 and np.isfinite(lower.diagonal()).all() else None


def is_above_floor(matrices: Array, floors: Array) -> Mask:
    excesses = (matrix - np.diag(floor) for matrix, floor in zip(matrices, floors, strict=True))
    return np.array([_factor_matrix(excess) is not None for excess in excesses])


def compute_whitening_factors(covariances: Array) -> tuple[Array, Array]:
    factors = np.zeros(covariances.shape)
    log_determinants = np.full(len(covariances), np.nan)
    for j, covariance in enumerate(covariances):
        if (lower := _factor_matrix(covariance)) is not None:
            log_determinants[j] = 2 * np.log(lower.diagonal()).sum()
            factors[j], _ = lapack.dtrtri(lower, lower=True, overwrite_c=True)
    return factors, log_determinants
