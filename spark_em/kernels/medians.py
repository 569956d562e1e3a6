"""Weighted medians from additive statistics.

The deviations z from the current center are summed in bins that get narrower toward it. The sums
give Σw|z - m| exactly for m at any edge, and an upper bound for m at a bin's mean. So each pass
narrows the median down at least fourfold, and finds it once its bin holds a single value.
"""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.probabilities import TINY
from spark_em.kernels.jit import Input, Output, StridedInput, compile_kernel
from spark_em.kernels.simd import EXPONENT_BIAS, MANTISSA_BITS

#: The finite edges span these powers of two. A wider range costs more bins for each column.
_MIN_EXPONENT = -32
_MAX_EXPONENT = 8
#: A value's bin is read from its exponent and this many leading bits of its mantissa.
_SUBDIVISION_BITS = 2
_BINS_PER_OCTAVE = 2**_SUBDIVISION_BITS
_BIN_SHIFT = MANTISSA_BITS - _SUBDIVISION_BITS
#: Those bits for the bin next to zero, which also holds all smaller values.
_FIRST_BIN_BITS = _BINS_PER_OCTAVE * (EXPONENT_BIAS + _MIN_EXPONENT) - 1
_BINS_PER_SIDE = _BINS_PER_OCTAVE * (_MAX_EXPONENT - _MIN_EXPONENT) + 1
BIN_COUNT = 2 * _BINS_PER_SIDE
#: The outermost edge, a substitute for infinity whose products with weights stay finite.
_MAX_EDGE = 1e150

_POSITIVE_EDGES = np.outer(
    2.0 ** np.arange(_MIN_EXPONENT, _MAX_EXPONENT),
    1 + np.arange(_BINS_PER_OCTAVE) / _BINS_PER_OCTAVE,
).ravel()
_EDGES = np.concatenate([[-_MAX_EDGE], -_POSITIVE_EDGES[::-1], [0], _POSITIVE_EDGES, [_MAX_EDGE]])


@compile_kernel(StridedInput(2), Input(2), Input(2), Input(1), Output(2))
def compute_absolute_scores(
    x: Array, centers: Array, scales: Array, offsets: Array, out: Array
) -> None:
    """Set out[j, t] = offsets[j] - Σ_c (|x[c, t] - centers[j, c]| / s + log 2s), skipping NaN.

    Here s is scales[j, c].
    """
    for j in range(len(out)):
        scores = out[j]
        scores[:] = offsets[j]
        for c in range(len(x)):
            column = np.ascontiguousarray(x[c])
            center = centers[j, c]
            rate = 1 / scales[j, c]
            log_normalizer = np.log(2 * scales[j, c])
            for t in range(len(scores)):
                term = abs(column[t] - center) * rate + log_normalizer
                scores[t] -= 0.0 if np.isnan(term) else term


@compile_kernel(StridedInput(2), Input(2), Input(2), Input(2), Output(4))
def add_to_bins(x: Array, centers: Array, scales: Array, weights: Array, bins: Array) -> None:
    """Add Σw, Σwz and Σwz² to `bins` (k, d, BIN_COUNT, 3), where z = (x - centers) / scales."""
    for j in range(len(weights)):
        for c in range(len(x)):
            center = centers[j, c]
            rate = 1 / scales[j, c]
            histogram = bins[j, c]
            for t in range(x.shape[1]):
                z = (x[c, t] - center) * rate
                w = weights[j, t]
                if w > 0 and not np.isnan(z):
                    bits = np.int64(np.float64(abs(z)).view(np.int64))
                    rank = int(bits >> _BIN_SHIFT) - _FIRST_BIN_BITS
                    rank = min(max(rank, 0), _BINS_PER_SIDE - 1)
                    index = np.uint32(_BINS_PER_SIDE + (rank if z >= 0 else -1 - rank))
                    histogram[index, 0] += w
                    histogram[index, 1] += w * z
                    histogram[index, 2] += w * z * z


def estimate_median(bins: Array) -> tuple[Array, Array]:
    """Return the center m with the least upper bound on Σw|z - m|, and that bound.

    The candidates are the mean and the two edges of the bin that holds the median.
    """
    cumulative = np.cumsum(bins, axis=-2)
    median_bin = (cumulative[..., 0] < cumulative[..., -1:, 0] / 2).sum(axis=-1)

    def take_median_bin(moments: Array) -> Array:
        selected = np.take_along_axis(moments, median_bin[..., None, None], -2)[..., 0, :]
        return np.moveaxis(selected, -1, 0)

    bin_moments = take_median_bin(bins)
    weight, weighted_sum, weighted_square = bin_moments
    total_moments = np.moveaxis(cumulative[..., -1, :], -1, 0)
    # The moments of the lower bins minus those of the higher bins.
    excess_weight, excess_sum, _ = 2 * take_median_bin(cumulative) - bin_moments - total_moments
    mean = weighted_sum / np.maximum(weight, TINY)
    candidates = np.array([mean, _EDGES[median_bin], _EDGES[median_bin + 1]])
    bin_deviations = np.abs(weighted_sum - weight * candidates)
    # At the mean, this bound is the Cauchy-Schwarz inequality.
    bin_deviations[0] = np.sqrt(weight * np.maximum(weighted_square - weighted_sum * mean, 0))
    bounds = candidates * excess_weight - excess_sum + bin_deviations
    best = bounds.argmin(axis=0)[None]
    return np.take_along_axis(candidates, best, 0)[0], np.take_along_axis(bounds, best, 0)[0]
