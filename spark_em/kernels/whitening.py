"""Whitening by eigendecomposition, for covariance matrices that may be singular."""

import numpy as np

from spark_em.core.arrays import Array


def compute_whitening(
    covariance: Array, tolerance: float, singular_variance: float | None = None
) -> Array:
    """Return W (rank, d) with W Σ Wᵀ = I. Its rows are the principal axes, the largest last.

    Args:
        covariance: Σ, (d, d).
        tolerance: An axis is singular if its variance is at most this fraction of the largest.
        singular_variance: The variance to assume on singular axes, as a fraction of the largest.
            By default they are dropped.
    """
    variances, axes = np.linalg.eigh(covariance)
    is_regular = variances > tolerance * variances[-1]
    if singular_variance is None:
        axes = axes[:, is_regular]
        variances = variances[is_regular]
    else:
        variances = np.where(is_regular, variances, singular_variance * variances[-1])
    return np.ascontiguousarray((axes / np.sqrt(variances)).T)
