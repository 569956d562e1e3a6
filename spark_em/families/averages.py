"""Means and medians of columns that may have missing values."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.probabilities import MIN_TOTAL_WEIGHT, TINY


def compute_weighted_means(block: Block, weights: Array) -> Array:
    """Return means (k, d) for `weights` (k, n).

    A component that has no value in a column gets that column's overall mean.
    """
    is_observed = ~np.isnan(block.values)
    weights = weights + MIN_TOTAL_WEIGHT * block.weights
    sums = weights @ np.where(is_observed, block.values, 0.0).T
    return sums / np.maximum(weights @ is_observed.T, TINY)


def compute_medians(values: Array) -> Array:
    """Return the lower median of each row of `values` (d, n), or 0 if it is all NaN."""
    observed_counts = (~np.isnan(values)).sum(axis=1)
    medians = np.sort(values, axis=1)[np.arange(len(values)), (observed_counts - 1) // 2]
    return np.nan_to_num(medians)
