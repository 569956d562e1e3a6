"""An edge-preserving prior on an image: smoothed total variation along each axis.

With s the difference between two adjacent pixels, in units of the mean activity, each such pair
adds -strength × (√(s² + ε²) - ε) to the log prior.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.records import Params

#: ε. The penalty is quadratic in a smaller difference (noise) and linear in a larger (an edge).
_EDGE_THRESHOLD = 0.1


class PriorTerms(NamedTuple):
    """The log prior, its gradient, and the curvature of De Pierro's separable lower bound on it."""

    log_prior: float
    gradient: Array
    curvature: Array


@dataclass(frozen=True)
class EdgePreservingPrior:
    strength: float
    mean_activity: float

    def compute_terms(self, params: Params) -> PriorTerms:
        image = params.image
        log_prior = 0.0
        gradient = np.zeros(image.shape)
        weight_sums = np.zeros(image.shape)
        for axis in range(image.ndim):
            differences = np.diff(image, axis=axis) / self.mean_activity
            magnitudes = np.sqrt(_EDGE_THRESHOLD**2 + differences**2)
            log_prior -= self.strength * (magnitudes.sum() - _EDGE_THRESHOLD * magnitudes.size)

            previous_axes = (slice(None),) * axis
            first_pixels = (*previous_axes, slice(None, -1))
            second_pixels = (*previous_axes, slice(1, None))
            pair_weights = self.strength / self.mean_activity / magnitudes
            pair_gradients = pair_weights * differences
            gradient[first_pixels] += pair_gradients
            gradient[second_pixels] -= pair_gradients
            weight_sums[first_pixels] += pair_weights
            weight_sums[second_pixels] += pair_weights
        return PriorTerms(log_prior, gradient, 2 / self.mean_activity * weight_sums)
