"""Degeneracy of regression components: lines through a few rows, or flat on one rounded value."""

from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.records import Params
from spark_em.families.degeneracy import ResidualDegeneracy


@dataclass(frozen=True, eq=False)
class RegressionDegeneracy(ResidualDegeneracy):
    """The parameters describe each component's response over the rows of the sample.

    `means` (k, 1) is its average, `covariances` (k, 1, 1) the residual variance, and `slopes` are
    the coefficients of uncorrelated terms of unit variance.
    """

    def count_background_rows(self, params: Params, counts: Array, is_selected: Mask) -> Array:
        """Take the distance between two lines to be normally distributed over the rows."""
        runs, components = np.nonzero(is_selected)
        means = params.means.reshape(counts.shape)
        variances = params.covariances.reshape(counts.shape)
        slopes = params.slopes.reshape(*counts.shape, -1)
        own_variances = variances[runs, components, None]
        slope_differences = slopes[runs] - slopes[runs, components, None]
        distance_variances = variances[runs] + (slope_differences**2).sum(axis=2)
        squared_distances = (means[runs] - means[runs, components, None]) ** 2 / distance_variances
        overlaps = np.sqrt(own_variances / distance_variances) * np.exp(-0.5 * squared_distances)
        backgrounds = np.zeros(counts.shape)
        is_wider = variances[runs] > own_variances
        backgrounds[is_selected] = (counts[runs] * overlaps).sum(axis=1, where=is_wider)
        return backgrounds
