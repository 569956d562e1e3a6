"""Promising ways to divide the rows of one component in two."""

from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.probabilities import TINY
from spark_em.kernels.splits import find_gap_split, find_moment_split
from spark_em.models.mixture.initialization import estimate_whitening

#: Rows with less responsibility barely affect a component's split, and are left out of the search.
MIN_RESPONSIBILITY = 0.01
#: With fewer rows for each column, whitening is mostly noise, and only the principal axis is tried.
_MIN_WHITENING_ROWS_PER_COLUMN = 3
#: A split needs only the approximate principal axis.
_POWER_ITERATIONS = 12


@dataclass(frozen=True)
class Split:
    """Separates from `component` the points with lower < direction · (point - center) < upper.

    `gain` is an estimate of the gain in log-likelihood.
    """

    component: int
    gain: float
    center: Array
    direction: Array
    lower: float
    upper: float

    def select_points(self, points: Array) -> Mask:
        projections = self.direction @ (points - self.center[:, None])
        return (projections > self.lower) & (projections < self.upper)


def find_splits(
    component: int, points: Array, weights: Array, responsibilities: Array, can_whiten: bool = True
) -> list[Split]:
    """Return the best splits along a column, or along a direction in which it is least normal.

    The latter cost m² for each of the `points` (m, n). Unless `can_whiten`, the principal axis is
    the only direction besides the columns.
    """
    member_indices = np.flatnonzero(responsibilities > MIN_RESPONSIBILITY)
    if len(member_indices) < 2:
        return []
    members = points.take(member_indices, axis=1)
    member_weights = weights[member_indices] * responsibilities[member_indices]
    proportions = member_weights / member_weights.sum()
    # Averaging about the first member makes the deviation of a constant column exactly zero.
    center = members[:, 0] + (members - members[:, :1]) @ proportions
    centered = members - center[:, None]
    deviations = np.sqrt(centered**2 @ proportions)
    if not deviations.any():
        return []
    deviations[deviations == 0] = np.inf
    standardized = centered / deviations[:, None]

    width = len(members)
    oblique = _find_oblique_directions(standardized, proportions, can_whiten)
    projections = np.vstack([standardized, oblique @ standardized])
    splits = []
    for find_split in (find_gap_split, find_moment_split):
        gain, index, lower, upper = find_split(projections, member_weights)
        direction = np.eye(1, width, index)[0] if index < width else oblique[index - width]
        # Splitting off the end of a normal tail always gains about zero.
        if gain > 0:
            splits.append(Split(component, gain, center, direction / deviations, lower, upper))
    return splits


def _find_oblique_directions(standardized: Array, proportions: Array, can_whiten: bool) -> Array:
    """Return directions other than the columns, as rows.

    They are the principal axis, those of the least and the most kurtosis, that of the skewness, and
    that of the farthest point.
    """
    width, row_count = standardized.shape
    if width == 1:
        return np.empty((0, width))
    if not can_whiten or row_count < _MIN_WHITENING_ROWS_PER_COLUMN * width:
        return _estimate_principal_axis(standardized, proportions)[None]
    whitening = estimate_whitening(standardized, proportions)
    whitened = whitening @ standardized
    squared_radii = (whitened * whitened).sum(axis=0)
    weighted = whitened * (proportions * squared_radii)
    kurtosis_axes = np.linalg.eigh(weighted @ whitened.T).eigenvectors
    directions = [
        kurtosis_axes[:, 0],
        kurtosis_axes[:, -1],
        weighted.sum(axis=1),
        whitened[:, squared_radii.argmax()],
    ]
    return np.vstack([whitening[-1], np.array(directions) @ whitening])


def _estimate_principal_axis(standardized: Array, proportions: Array) -> Array:
    """Use power iteration: with many columns, an eigendecomposition takes longer than the fit."""
    # From a single point, the iteration would end at an axis on which that point is an outlier.
    axis = standardized @ (proportions * np.cos(np.arange(len(proportions))))
    for _ in range(_POWER_ITERATIONS):
        axis = standardized @ (proportions * (axis @ standardized))
        axis /= max(float(np.linalg.norm(axis)), TINY)
    return axis
