"""Rows as points whose squared distances from many centers are one matrix product.

A point is the row vector [x, |x|², 1] or, if values may be missing, [x, |x|², 1, is_observed], with
x = 0 where it is missing. The weighted sum of a cluster's points is then its `Moments`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers
from spark_em.core.probabilities import TINY
from spark_em.families.base import Features

#: An array of (n, m + 2) or (n, 2 m + 2), of float32 unless that is too imprecise.
type Points = NDArray[np.floating]

#: A wider gap between consecutive values is narrowed to this many widths. It still separates
#: clusters, and a placeholder such as -9999999 no longer takes all the digits of a product.
_MAX_GAP_WIDTHS = 8
#: The distance between neighbors is measured among this many points.
_PROBE_POINT_COUNT = 512
#: Up to this ratio of a squared norm to a squared distance, float32 gives the latter three digits.
_MAX_FLOAT32_RATIO = 1e4
#: The values that are converted at a time, so that the transposition stays in the L2 cache.
_TILE_VALUES = 1 << 16


class _Knots(NamedTuple):
    """An increasing, piecewise linear function."""

    inputs: Array
    outputs: Array


@dataclass(frozen=True)
class Moments:
    """The weighted sums of the points of k clusters, each of `width` coordinates."""

    totals: Array
    width: int

    def __len__(self) -> int:
        return len(self.totals)

    def __getitem__(self, clusters: Integers) -> Moments:
        return Moments(self.totals[clusters], self.width)

    @property
    def sums(self) -> Array:
        return self.totals[:, : self.width]

    @property
    def squares(self) -> Array:
        return self.totals[:, self.width]

    @property
    def counts(self) -> Array:
        return self.totals[:, self.width + 1]

    @property
    def has_missing(self) -> bool:
        return self.totals.shape[1] > self.width + 2

    @property
    def observed_counts(self) -> Array:
        """The weight of each coordinate's observed values. It broadcasts to (k, width)."""
        return self.totals[:, self.width + 2 :] if self.has_missing else self.counts[:, None]

    def compute_centers(self, prior_count: float = 0.0) -> Array:
        """Return the means (k, width), shrunk as if by `prior_count` more points at the origin."""
        return self.sums / np.maximum(self.observed_counts + prior_count, TINY)

    def compute_scatters(self) -> Array:
        """Return each cluster's sum of squared distances from its mean."""
        return np.maximum(self.squares - np.vecdot(self.sums, self.compute_centers()), 0.0)

    def compute_coefficients(self, prior_count: float) -> Array:
        """Return a row for each center, whose product with a point is their squared distance."""
        centers = self.compute_centers(prior_count)
        coefficients = np.zeros_like(self.totals)
        coefficients[:, : self.width] = -2 * centers
        coefficients[:, self.width] = 1.0
        if self.has_missing:
            coefficients[:, self.width + 2 :] = centers * centers
        else:
            coefficients[:, self.width + 1] = np.vecdot(centers, centers)
        return coefficients


@dataclass(frozen=True)
class Embedding:
    """Maps features (m, n) to `Points`: narrows the gaps, subtracts `origin`, divides by `scales`.

    Attributes:
        knots: For each coordinate that has wide gaps, the function that narrows them.
        max_magnitude: Bounds the coordinates of rows that are far outside the sample's range.
    """

    knots: Mapping[int, _Knots]
    origin: Array
    scales: Array
    has_missing: bool
    max_magnitude: float = np.inf
    dtype: type[np.floating] = np.float64

    @property
    def width(self) -> int:
        return len(self.origin)

    def stretch_coordinates(self, factors: Array) -> Embedding:
        """Return the embedding whose coordinates are `factors` times these."""
        max_magnitude = self.max_magnitude * factors.max()
        return replace(self, scales=self.scales / factors, max_magnitude=max_magnitude)

    def embed_features(self, features: Array) -> Points:
        width, row_count = features.shape
        points = np.empty((row_count, width * (1 + self.has_missing) + 2), self.dtype)
        tile_size = max(_TILE_VALUES // width, 1)
        for start in range(0, row_count, tile_size):
            rows = slice(start, start + tile_size)
            self._embed_tile(features[:, rows], points[rows])
        return points

    def _embed_tile(self, features: Array, out: Points) -> None:
        width = self.width
        centered = features - self.origin[:, None]
        for index, knots in self.knots.items():
            centered[index] = np.interp(features[index], *knots) - self.origin[index]
        centered /= self.scales[:, None]
        coordinates = out[:, :width]
        coordinates[:] = centered.clip(-self.max_magnitude, self.max_magnitude, out=centered).T
        if self.has_missing:
            is_missing = np.isnan(coordinates)
            coordinates[is_missing] = 0.0
            out[:, width + 2 :] = ~is_missing
        out[:, width] = np.vecdot(coordinates, coordinates)
        out[:, width + 1] = 1.0


def build_embedding(features: Features, weights: Array, has_missing: bool) -> Embedding:
    """Return the embedding that centers `features` and measures them in their widths."""
    values, widths = features
    minima = np.fmin.reduce(values, axis=1)
    maxima = np.fmax.reduce(values, axis=1)
    origin = _compute_means(values, weights)
    extents = np.fmax(maxima - origin, origin - minima) / widths
    knots = {}
    for index in np.flatnonzero(maxima - minima > _MAX_GAP_WIDTHS * widths).tolist():
        knots[index] = _find_knots(values[index], _MAX_GAP_WIDTHS * widths[index])
        [origin[index]] = _compute_means(np.interp(values[index], *knots[index])[None], weights)
        extents[index] = np.ptp(knots[index].outputs) / widths[index]
    max_magnitude = np.fmax.reduce(extents, initial=0.0) + _MAX_GAP_WIDTHS
    has_missing = has_missing or bool(np.isnan(values.sum()))
    embedding = Embedding(knots, origin, widths, has_missing, max_magnitude)
    probe = embedding.embed_features(values[:, :: -(-len(weights) // _PROBE_POINT_COUNT)])
    return replace(embedding, dtype=_select_dtype(probe, len(widths)))


def _compute_means(values: Array, weights: Array) -> Array:
    means = values @ weights / weights.sum()
    for index in np.flatnonzero(np.isnan(means)):
        is_observed = ~np.isnan(values[index])
        observed_weights = weights[is_observed]
        total_weight = max(observed_weights.sum(), TINY)
        means[index] = values[index, is_observed] @ observed_weights / total_weight
    return means


def _find_knots(values: Array, max_gap: float) -> _Knots:
    """Return the function of slope 1 that narrows every gap among `values` to `max_gap`."""
    ordered = np.sort(values[~np.isnan(values)])
    gap_indices = np.flatnonzero(np.diff(ordered) > max_gap)
    inputs = np.unique([*ordered[[0, -1]], *ordered[gap_indices], *ordered[gap_indices + 1]])
    is_gap = np.isin(inputs[:-1], ordered[gap_indices])
    steps = np.where(is_gap, max_gap, np.diff(inputs))
    return _Knots(inputs, np.append(0.0, steps.cumsum()))


def _select_dtype(probe: Points, width: int) -> type[np.floating]:
    """Return float32 if its rounding is far below the distance between neighbors in `probe`."""
    moments = Moments(np.asarray(probe, np.float64), width)
    distances = probe @ moments.compute_coefficients(0.0).T
    np.fill_diagonal(distances, np.inf)
    is_precise = moments.squares.max() <= _MAX_FLOAT32_RATIO * np.median(distances.min(axis=1))
    return np.float32 if is_precise else np.float64
