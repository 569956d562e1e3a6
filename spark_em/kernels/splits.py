"""Splitting a group of rows in two along one of several directions.

Both kernels take `projections` (directions, n) and `weights` (n,) that count rows.
"""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.kernels.jit import Input, compile_kernel

#: The approximate gain in nats, the direction's index, and the bounds of the interval to split off.
type Split = tuple[float, int, float, float]

#: The histogram's resolution. More bins find narrower gaps, and each costs four logarithms.
_BIN_COUNT = 64
#: A later candidate must gain this many more nats, so that rounding does not break ties.
_GAIN_TOLERANCE = 1e-9
#: Caps on the squared skewness and the excess kurtosis, so that one outlier does not decide.
_MAX_SQUARED_SKEWNESS = 0.5
_MAX_KURTOSIS = 1.0
#: The tails count as heavy if the kurtosis term exceeds the skewness term by this factor.
_HEAVY_TAIL_RATIO = 2


@compile_kernel(Input(2), Input(1))
def find_gap_split(projections: Array, weights: Array) -> Split:
    """Return the threshold at which a normal on each side gains most over a single normal.

    This suits separated clusters. Each side's variance is shrunk toward the total variance as if
    by one more row, so that splitting off a few close values gains nothing.
    """
    best = (-np.inf, 0, 0.0, np.inf)
    for direction in range(len(projections)):
        low = np.inf
        high = -np.inf
        for y in projections[direction]:
            low = min(low, y)
            high = max(high, y)
        if not high > low:
            continue
        bins = np.zeros((_BIN_COUNT, 3))
        total_count = total_sum = total_square = 0.0
        for t in range(len(weights)):
            y = (projections[direction, t] - low) / (high - low)
            weight = weights[t]
            index = min(int(y * _BIN_COUNT), _BIN_COUNT - 1)
            bins[index, 0] += weight
            bins[index, 1] += weight * y
            bins[index, 2] += weight * y * y
            total_count += weight
            total_sum += weight * y
            total_square += weight * y * y
        variance = total_square / total_count - (total_sum / total_count) ** 2
        left_count = left_sum = left_square = 0.0
        for index in range(_BIN_COUNT - 1):
            left_count += bins[index, 0]
            left_sum += bins[index, 1]
            left_square += bins[index, 2]
            if bins[index, 0] == 0:
                continue
            left = (left_count, left_sum, left_square)
            right = (total_count - left_count, total_sum - left_sum, total_square - left_square)
            gain = 0.0
            for count, side_sum, square in (left, right):
                side_variance = (square - side_sum * side_sum / count + variance) / (count + 1)
                log_proportion = np.log(count / total_count)
                gain += count * (log_proportion - 0.5 * np.log(side_variance / variance))
            if gain > best[0] + _GAIN_TOLERANCE:
                best = (gain, direction, low + (high - low) * (index + 1) / _BIN_COUNT, np.inf)
    return best


@compile_kernel(Input(2), Input(1))
def find_moment_split(projections: Array, weights: Array) -> Split:
    """Return a split at the mean, along the centered direction that is least normal.

    This suits overlapping clusters. The gain is the leading term of the divergence from a normal,
    n (skewness² / 12 + excess kurtosis² / 48). If the tails are heavy, the rows within one standard
    deviation of the mean are split off instead.
    """
    best = (-np.inf, 0, 0.0, np.inf)
    for direction in range(len(projections)):
        n = second_moment = third_moment = fourth_moment = 0.0
        for t in range(len(weights)):
            y = projections[direction, t]
            weight = weights[t]
            n += weight
            second_moment += weight * y * y
            third_moment += weight * y * y * y
            fourth_moment += weight * y * y * y * y
        if not second_moment > 0:
            continue
        deviation = np.sqrt(second_moment / n)
        skewness = third_moment / n / deviation**3
        kurtosis = min(fourth_moment / n / deviation**4 - 3, _MAX_KURTOSIS)
        skewness_term = min(skewness**2, _MAX_SQUARED_SKEWNESS) / 12
        kurtosis_term = kurtosis**2 / 48
        gain = n * (skewness_term + kurtosis_term)
        if gain > best[0] + _GAIN_TOLERANCE:
            if kurtosis > 0 and kurtosis_term > _HEAVY_TAIL_RATIO * skewness_term:
                best = (gain, direction, -deviation, deviation)
            else:
                best = (gain, direction, 0.0, np.inf)
    return best
