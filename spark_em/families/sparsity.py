"""The default variance floor of sparse tables: images, counts and indicator columns.

Any component of such a table is constant in some columns, and each such column adds about ten nats
a row at the numerical floor. Those columns would decide the clustering. A point mass differs in
that its rows are constant together, so that the table has few patterns of constant columns.
"""

from collections.abc import Sequence

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.families.heaps import Histogram

#: A column is sparse if its mode has this fraction of the weight.
_MIN_SPARSE_FRACTION = 0.5
#: A table is sparse if its rows have more patterns of modes than this, by their perplexity. Four
#: columns that are zero independently have up to 16, which a mixture can fit as point masses.
_MAX_POINT_MASS_PATTERNS = 16
#: In a sparse table, a column gets a floor if its mode could hold a component of this weight.
_MIN_MODE_FRACTION = 0.1
#: A column's range is this quantile of the other values' distances from the mode.
_RANGE_QUANTILE = 0.99
#: The smallest standard deviation is this fraction of the range…
_MIN_DEVIATION_FRACTION = 0.25
#: …or this times the mode's fraction, since a rarely used column is more often constant by chance.
#: Both were tuned on the labels of two sets of handwritten digits.
_MODE_DEVIATION_FRACTION = 0.5


def measure_sparse_floors(rows: Block, histograms: Sequence[Histogram]) -> Array | None:
    """Return each column's floor, which is zero if it needs none; None unless `rows` are sparse."""
    mode_fractions = np.array(
        [weights.max() / weights.sum() if len(weights) > 1 else 0 for _, weights in histograms]
    )
    sparse_indices = np.flatnonzero(mode_fractions >= _MIN_SPARSE_FRACTION)
    if 2 ** min(len(sparse_indices), _MAX_POINT_MASS_PATTERNS) <= _MAX_POINT_MASS_PATTERNS:
        return None
    modes = np.array([_get_mode(histograms[index]) for index in sparse_indices.tolist()])
    if (
        _count_patterns(rows.values[sparse_indices], modes, rows.weights)
        <= _MAX_POINT_MASS_PATTERNS
    ):
        return None
    floors = np.zeros(len(histograms))
    for index in np.flatnonzero(mode_fractions >= _MIN_MODE_FRACTION).tolist():
        floors[index] = _measure_floor(histograms[index], mode_fractions[index])
    return floors


def _get_mode(histogram: Histogram) -> float:
    return float(histogram.values[histogram.weights.argmax()])


def _count_patterns(values: Array, modes: Array, weights: Array) -> float:
    """Return the perplexity of the sets of columns in which the complete rows have the modes."""
    is_missing = np.isnan(values)
    is_mode = values == modes[:, None]
    # A missing value follows the row's majority, so that gaps in a point mass add no patterns.
    is_mostly_mode = 2 * is_mode.sum(axis=0) >= (~is_missing).sum(axis=0)
    packed = np.packbits(is_mode | (is_missing & is_mostly_mode), axis=0)
    keys = np.ascontiguousarray(packed.T).view(f"V{len(packed)}")[:, 0]
    proportions = np.bincount(np.unique(keys, return_inverse=True)[1], weights) / weights.sum()
    return float(np.exp(-proportions @ np.log(proportions)))


def _measure_floor(histogram: Histogram, mode_fraction: float) -> float:
    """Return a floor that also keeps the probability of the mode's interval below one."""
    distances = np.abs(histogram.values - _get_mode(histogram))
    order = np.argsort(distances)[1:]
    cumulative = np.cumsum(histogram.weights[order])
    value_range = distances[order[np.searchsorted(cumulative, _RANGE_QUANTILE * cumulative[-1])]]
    step = distances[order[0]]
    fraction = max(_MIN_DEVIATION_FRACTION, _MODE_DEVIATION_FRACTION * mode_fraction)
    return float(max((fraction * value_range) ** 2, step**2 / (2 * np.pi)))
