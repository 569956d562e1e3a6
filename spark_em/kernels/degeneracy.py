"""Loops behind `families.heaps` and `families.degeneracy`."""

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.kernels.jit import BOOLEAN, INTEGER, Input, compile_kernel, compile_subroutine

#: Two values are comparable if the rarer has this fraction of the other's weight.
_COMPARABLE_FRACTION = 1 / 3
#: A local spacing is the median of the spacings to this many values on each side.
_NEIGHBOR_COUNT = 4
#: Fewer spacings are no evidence of a grid, unless their ends stand out from finer values between.
_MIN_GRID_SPACINGS = 3
#: A component covers the values within this many standard deviations of its mean.
_COVERED_DEVIATIONS = 2
#: Beyond this squared Mahalanobis distance, a density is below 1e-17 of its peak.
_MAX_SQUARED_DISTANCE = 80


@compile_subroutine
def _measure_local_spacing(values: Array, index: int) -> float:
    """Return the lower median of the spacings nearest to `values[index]`."""
    stop = min(max(index, _NEIGHBOR_COUNT) + _NEIGHBOR_COUNT + 1, len(values))
    start = max(stop - 2 * _NEIGHBOR_COUNT - 1, 0)
    spacings = np.empty(stop - start - 1)
    for i in range(start, stop - 1):
        spacings[i - start] = values[i + 1] - values[i]
    return _select_by_rank(spacings, (len(spacings) - 1) // 2)


@compile_subroutine
def _select_by_rank(values: Array, rank: int) -> float:
    """Return `sorted(values)[rank]`, for a few values. Numba's sort is slow to compile."""
    result = np.inf
    for candidate in values:
        count = 0
        for value in values:
            count += value <= candidate
        if count > rank:
            result = min(result, candidate)
    return result


@compile_subroutine
def _measure_comparable_spacing(values: Array, weights: Array, index: int) -> float:
    """Return the upper median of the spacings between the comparable values near `index`, or 0.

    The extreme values are left out, since they may be limits. So is a spacing whose other values
    all lie near its ends, since it separates two clusters.
    """
    last = len(values) - 1
    spacings = np.empty(2 * _NEIGHBOR_COUNT)
    count = 0
    is_heaped = False
    for direction in (-1, 1):
        stop_count = count + _NEIGHBOR_COUNT
        previous = index
        current = index + direction
        while 0 < current < last and count < stop_count:
            if weights[current] >= _COMPARABLE_FRACTION * weights[index]:
                spacing = abs(values[current] - values[previous])
                middle = (values[current] + values[previous]) / 2
                is_populated = False
                max_inner_weight = 0.0
                for i in range(min(previous, current) + 1, max(previous, current)):
                    is_populated |= abs(values[i] - middle) <= spacing / 4
                    max_inner_weight = max(max_inner_weight, weights[i])
                if 0 < previous < last and (is_populated or current - previous == direction):
                    spacings[count] = spacing
                    count += 1
                    end_weight = min(weights[current], weights[previous])
                    is_heaped |= 0 < max_inner_weight < _COMPARABLE_FRACTION * end_weight
                previous = current
            current += direction
    if count < _MIN_GRID_SPACINGS and not is_heaped:
        return 0.0
    return _select_by_rank(spacings[:count], count // 2)


@compile_subroutine
def _measure_dominated_radius(values: Array, weights: Array, index: int) -> float:
    """Return the distance within which the other values together are comparable, or infinity."""
    left = index - 1
    right = index + 1
    total = 0.0
    while left >= 0 or right < len(values):
        left_distance = values[index] - values[left] if left >= 0 else np.inf
        right_distance = values[right] - values[index] if right < len(values) else np.inf
        if left_distance <= right_distance:
            total += weights[left]
            left -= 1
        else:
            total += weights[right]
            right += 1
        if total >= _COMPARABLE_FRACTION * weights[index]:
            return min(left_distance, right_distance)
    return np.inf


@compile_kernel(Input(1), Input(1), Input(1, INTEGER))
def measure_heaps(values: Array, weights: Array, indices: Integers) -> tuple[Array, Array, Mask]:
    """Describe `values[indices]`, of distinct ascending `values` with their total `weights`.

    Returns:
        The width of the interval that each stands for; the radius within which it has most of the
        weight; and whether it is rounded, being one of several comparable values.
    """
    last = len(values) - 1
    max_weight = weights.max()
    widths = np.empty(len(indices))
    radii = np.empty(len(indices))
    is_rounded = np.empty(len(indices), np.bool_)
    for position, index in enumerate(indices):
        left_weight = weights[index - 1] if index > 0 else 0.0
        right_weight = weights[index + 1] if index < last else 0.0
        is_on_grid = max(left_weight, right_weight) >= _COMPARABLE_FRACTION * weights[index]
        is_limit = (index == 0 or index == last) and weights[index] == max_weight
        spacing = 0.0 if is_limit else _measure_comparable_spacing(values, weights, index)
        widths[position] = max(spacing, _measure_local_spacing(values, index))
        if is_limit and not is_on_grid:
            # The values near a limit may be sparse, but it is as exact as any other value.
            for i in range(last):
                widths[position] = min(widths[position], values[i + 1] - values[i])
        radii[position] = _measure_dominated_radius(values, weights, index)
        is_rounded[position] = is_on_grid or spacing > 0
    return widths, radii, is_rounded


@compile_kernel(Input(2), Input(2), Input(1, INTEGER), Input(1), Input(1))
def find_covered_values(
    means: Array, variances: Array, offsets: Integers, values: Array, thresholds: Array
) -> Integers:
    """Return (k, d) indices of the values on which components are too narrow, or -1.

    Column c has the ascending `values[offsets[c]:offsets[c + 1]]`. Of the two next to a mean, the
    result is the covered one whose `thresholds` exceeds the component's variance the most.
    """
    k, d = means.shape
    indices = np.full((k, d), -1)
    for j in range(k):
        for c in range(d):
            low, high = offsets[c], offsets[c + 1]
            while low < high:
                middle = (low + high) // 2
                if values[middle] < means[j, c]:
                    low = middle + 1
                else:
                    high = middle
            largest = variances[j, c]
            for i in range(max(low - 1, offsets[c]), min(low + 1, offsets[c + 1])):
                squared_distance = (values[i] - means[j, c]) ** 2
                is_covered = squared_distance <= _COVERED_DEVIATIONS**2 * variances[j, c]
                if is_covered and thresholds[i] > largest:
                    largest = thresholds[i]
                    indices[j, c] = i
    return indices


@compile_kernel(Input(2), Input(3), Input(1), Input(2), Input(2, BOOLEAN))
def count_background_rows(
    means: Array, factors: Array, log_determinants: Array, counts: Array, is_selected: Mask
) -> Array:
    """Return how many rows the wider components of its run have in each selected one's volume.

    That is Σ_i counts[i] N_i(μ_j) / N_j(μ_j). `counts`, `is_selected` and the result are (r, k).
    The other arguments are of all r k components, with dense or diagonal whitening `factors`.
    """
    run_count, k = counts.shape
    d = means.shape[1]
    is_diagonal = factors.shape[1] == 1
    backgrounds = np.zeros((run_count, k))
    for j in range(run_count * k):
        run = j // k
        if not is_selected[run, j % k]:
            continue
        for i in range(run * k, (run + 1) * k):
            if not log_determinants[i] > log_determinants[j]:
                continue
            distance = 0.0
            for a in range(d):
                whitened = 0.0
                for b in range(a if is_diagonal else 0, a + 1):
                    whitened += factors[i, 0 if is_diagonal else a, b] * (means[j, b] - means[i, b])
                distance += whitened * whitened
                if distance > _MAX_SQUARED_DISTANCE:
                    break
            log_ratio = 0.5 * (log_determinants[j] - log_determinants[i] - distance)
            backgrounds[run, j % k] += counts[run, i % k] * np.exp(log_ratio)
    return backgrounds
