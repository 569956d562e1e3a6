"""Means and sample covariances from moments about the previous means."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.probabilities import TINY
from spark_em.kernels.jit import BOOLEAN, Input, compile_kernel


@compile_kernel(Input(2), Input(1), Input(3), Input(1), Input(2), Input(3), BOOLEAN)
def estimate_scatters(
    sums: Array,
    sum_counts: Array,
    squares: Array,
    square_counts: Array,
    centers: Array,
    previous: Array,
    are_means_fixed: bool,
) -> tuple[Array, Array, Array]:
    """Return the means, the scatters about them, and the second moments about `centers`.

    Args:
        sums, squares: Σwz (k, d) and Σwzzᵀ, (k, d, d) or (k, 1, d), where z = y - centers[j].
        sum_counts, square_counts: Their divisors, (k,).
        previous: The scatters of components without weight.
        are_means_fixed: Whether the means remain `centers`.
    """
    k, row_count, d = squares.shape
    means = np.empty((k, d))
    scatters = np.empty(squares.shape)
    second_moments = np.empty(squares.shape)
    shifts = np.empty(d)
    residuals = np.empty(d)
    for j in range(k):
        for c in range(d):
            shifts[c] = sums[j, c] / max(sum_counts[j], TINY)
            means[j, c] = centers[j, c] if are_means_fixed else centers[j, c] + shifts[c]
            # This is not zero if the mean is fixed, or if its rounding error exceeds the scatter.
            residuals[c] = shifts[c] - (means[j, c] - centers[j, c])
        divisor = max(square_counts[j], TINY)
        ratio = sum_counts[j] / divisor
        for row in range(row_count):
            for c in range(d):
                i = c if row_count == 1 else row
                recentering = shifts[i] * shifts[c] - residuals[i] * residuals[c]
                second_moments[j, row, c] = squares[j, row, c] / divisor
                scatter = second_moments[j, row, c] - recentering * ratio
                scatters[j, row, c] = scatter if square_counts[j] else previous[j, row, c]
    return means, scatters, second_moments
