"""k-means partitions of the sample: arrays (n,) of component indices.

No single metric suits all data, so k-means++ cycles through several. None of them depends on the
columns' units or offsets.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.families.averages import compute_medians
from spark_em.families.base import Features
from spark_em.kernels.kmeans import assign_clusters, select_seeds
from spark_em.kernels.whitening import compute_whitening

#: EM refines the partition, so k-means need not converge.
_KMEANS_ITERATIONS = 10
#: With fewer rows for each column, the whitening transform is mostly noise.
_MIN_WHITENING_ROWS_PER_COLUMN = 10
#: A principal variance below this fraction of the largest is rounding error.
_SINGULAR_VARIANCE = 1e-13


@dataclass(frozen=True, eq=False)
class ScaledPoints:
    """`features`, for rows of the given weights, in several metrics."""

    features: Features
    row_weights: Array

    @functools.cached_property
    def weights(self) -> Array:
        return np.ascontiguousarray(self.row_weights)

    @functools.cached_property
    def complete_scalings(self) -> list[Array]:
        """The points (m, n) by their widths, standardized and, if n is large enough, sphered."""
        return [_fill_with_zeros(points) for points in self._generate_scalings()]

    @functools.cached_property
    def half_sphered(self) -> Array:
        """The principal components, each with the square root of its variance as its variance."""
        width, row_count = self._by_width.shape
        if width >= row_count or not len(self._whitening):
            return self.complete_scalings[1]
        # A row of the whitening has the norm 1 / σ.
        return self._sphered / np.sqrt(np.linalg.norm(self._whitening, axis=1, keepdims=True))

    def generate_kmeans_partitions(
        self, component_count: int, rng: np.random.Generator
    ) -> Iterator[Integers]:
        """Yield partitions without end, or only one if k is 1."""
        if component_count == 1:
            yield np.zeros(len(self.weights), int)
            return
        candidate_count = 2 + int(np.log(component_count))  # As in scikit-learn's greedy k-means++.
        for points in itertools.cycle(self._generate_scalings()):
            uniforms = rng.random((component_count, candidate_count))
            seeds = select_seeds(_fill_with_zeros(points), self.weights, uniforms)
            yield assign_clusters(points, self.weights, seeds, _KMEANS_ITERATIONS)

    def assign_to_centers(self, centers: Array) -> Integers:
        """Return each row's nearest of `centers` (k, m), which are in the units of `features`."""
        seeds = (centers - self._origin) / self.features.widths
        return assign_clusters(self._by_width, self.weights, seeds, 0)

    def _generate_scalings(self) -> Iterator[Array]:
        """Each is computed only when it is needed, since a large problem has one start."""
        yield self._by_width
        yield self._standardized
        width, row_count = self._by_width.shape
        if width > 1 and row_count > _MIN_WHITENING_ROWS_PER_COLUMN * width:
            yield self._sphered

    @functools.cached_property
    def _origin(self) -> Array:
        return compute_medians(self.features.points)

    @functools.cached_property
    def _by_width(self) -> Array:
        points, widths = self.features
        return np.ascontiguousarray((points - self._origin[:, None]) / widths[:, None])

    @functools.cached_property
    def _standardized(self) -> Array:
        proportions = self.weights / self.weights.sum()
        centered = self._by_width - (_fill_with_zeros(self._by_width) @ proportions)[:, None]
        deviations = np.sqrt(_fill_with_zeros(centered) ** 2 @ proportions)
        return centered / np.where(deviations > 0, deviations, 1.0)[:, None]

    @functools.cached_property
    def _whitening(self) -> Array:
        proportions = self.weights / self.weights.sum()
        return estimate_whitening(_fill_with_zeros(self._standardized), proportions)

    @functools.cached_property
    def _sphered(self) -> Array:
        return self._whitening @ _fill_with_zeros(self._standardized)


def generate_kmeans_partitions(
    features: Features,
    weights: Array,
    component_count: int,
    centers: Array | None,
    rng: np.random.Generator,
) -> Iterator[Integers]:
    """Return partitions without end, or only one if `centers` (k, m) are given or k is 1."""
    points = ScaledPoints(features, weights)
    if centers is None:
        return points.generate_kmeans_partitions(component_count, rng)
    return iter([points.assign_to_centers(centers)])


def estimate_whitening(standardized: Array, proportions: Array) -> Array:
    """Return the map (rank, m) that whitens the points. Its last row is the principal axis."""
    return compute_whitening((standardized * proportions) @ standardized.T, _SINGULAR_VARIANCE)


def fill_with_medians(points: Array) -> Array:
    """Return `points` (m, n) with each coordinate's median in place of NaN."""
    return np.where(np.isnan(points), compute_medians(points)[:, None], points)


def _fill_with_zeros(points: Array) -> Array:
    return np.where(np.isnan(points), 0.0, points)
