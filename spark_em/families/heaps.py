"""Heaps: the values that many rows share, by rounding or as a point mass.

A heap stands for an interval of some width h. A normal density whose variance is below h² / 2π
gives that interval a probability above one, so the excess likelihood is spurious.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.sample import Sample
from spark_em.kernels.degeneracy import find_covered_values, measure_heaps

#: Pairs of equal values occur by chance in any data of limited precision.
_MIN_HEAP_ROW_COUNT = 2.5
#: The model is sent to every task, so only this many heaps are kept: the heaviest of each column.
_MAX_HEAP_COUNT = 16_384
#: A component can sit on a heap only if its standard deviation is below this fraction of the radius
#: that the heap dominates. One on two adjacent heaps has 0.5; one that resolves a grid has over 1.
_MAX_RADIUS_FRACTION = 0.75
#: Distinct rows that fill this fraction of their grid must have duplicates.
_MIN_GRID_FILL = 0.5
#: The relative rounding error of a sum of equal weights.
_WEIGHT_TOLERANCE = 1e-9


class Histogram(NamedTuple):
    """A column's distinct observed `values`, ascending, and their total `weights`."""

    values: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Heaps:
    """The heaps of all columns. Those of column c are `offsets[c]:offsets[c + 1]`.

    Attributes:
        min_variances: h² / 2π.
        thresholds: A component sits on the heap if its variance is below this. It is lower than
            `min_variances` if such a component would draw many rows from other values.
        is_rounded: True if other values nearby are about as frequent; false for a point mass.
    """

    offsets: Integers
    values: Array
    min_variances: Array
    thresholds: Array
    is_rounded: Mask

    def find_indices(self, means: Array, variances: Array) -> Integers:
        """Return for each component and column the heap on which it is too narrow, or -1."""
        return find_covered_values(
            np.ascontiguousarray(means),
            np.ascontiguousarray(variances),
            self.offsets,
            self.values,
            self.thresholds,
        )


def build_histogram(column: Array, weights: Array) -> Histogram:
    if weights.min() == weights.max():
        values = np.sort(column)  # Several times faster than argsort.
    else:
        order = np.argsort(column)
        values = column[order]
        weights = weights[order]
    observed_count = np.searchsorted(values, np.inf)
    values = values[:observed_count]
    is_first = np.ones(observed_count, bool)
    is_first[1:] = values[1:] > values[:-1]
    if is_first.all():
        return Histogram(values, weights[:observed_count])
    starts = np.flatnonzero(is_first)
    return Histogram(values[starts], np.add.reduceat(weights[:observed_count], starts))


def measure_row_weight(sample: Sample, histograms: Sequence[Histogram]) -> float:
    """Return the weight of one observation.

    The sample merges duplicates, so its `typical_weight` is that of many rows if the values are
    coarse: 45 for 1,000 magnitudes of earthquakes.
    """
    weights = sample.rows.weights
    if _are_integers(weights / weights.min()):
        return float(weights.min())
    if _are_integers(weights):
        grids = [values for values, _ in histograms if len(values) > 1]
        log_grid_size = sum(np.log1p(np.ptp(grid) / np.diff(grid).min()) for grid in grids)
        if np.log(len(weights) / _MIN_GRID_FILL) >= log_grid_size:
            return 1.0
    return sample.typical_weight


def find_heaps(histograms: Sequence[Histogram], row_weight: float) -> Heaps:
    max_count = max(_MAX_HEAP_COUNT // len(histograms), 1)
    columns = []
    for values, weights in histograms:
        indices = np.flatnonzero((weights > _MIN_HEAP_ROW_COUNT * row_weight) & (len(values) > 1))
        if len(indices):
            indices = np.sort(indices[np.argsort(-weights[indices], kind="stable")[:max_count]])
            columns.append((values[indices], *measure_heaps(values, weights, indices)))
        else:
            columns.append((np.empty(0), np.empty(0), np.empty(0), np.empty(0, bool)))
    offsets = np.cumsum([0, *(len(column[0]) for column in columns)])
    heap_values, widths, radii, is_rounded = map(np.concatenate, zip(*columns, strict=True))
    min_variances = widths**2 / (2 * np.pi)
    thresholds = np.minimum(min_variances, (_MAX_RADIUS_FRACTION * radii) ** 2)
    return Heaps(offsets, heap_values, min_variances, thresholds, is_rounded)


def _are_integers(values: Array) -> bool:
    """Return whether all are integers, and small enough for that to be no coincidence."""
    errors = _WEIGHT_TOLERANCE * values
    return bool(errors.max() < 1 and (np.abs(values - np.round(values)) <= errors).all())
