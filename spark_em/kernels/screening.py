"""The E step of diagonal normal components, for only the pairs that upper bounds cannot exclude.

A pair is a row and a component. The pairs of row t are those from `offsets[t]` to `offsets[t + 1]`.
Unlike in other kernels, rows are (n, d), since each meets few components. A missing value is NaN.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers
from spark_em.kernels.distances import MIN_LOG_DENSITY
from spark_em.kernels.jit import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    Input,
    Output,
    StridedInput,
    compile_inline,
    compile_kernel,
)
from spark_em.kernels.simd import (
    STRIP,
    fill_strip,
    load_masked,
    maximum,
    select_above,
    store_masked,
    sum_lanes,
)

type Singles = NDArray[np.float32]

#: A larger coordinate could overflow a float32 product. It becomes NaN, which excludes no pair.
_MAX_COORDINATE = 1e9


@compile_kernel(StridedInput(2), Input(1), Input(1), Output(2, types.float32), Output(2))
def expand_rows(x: Array, origin: Array, factors: Array, terms: Singles, rows: Array) -> None:
    """Copy x (d, n) to `rows` (n, d), and fill `terms` with z = (x - origin) factors.

    A row of `terms` is [z, z², 1] or, if it has 3 d + 1 values, [z, z², 1, is_missing].
    """
    d, n = x.shape
    for t in range(n):
        row = rows[t]
        for c in range(d):
            row[c] = x[c, t]
        linear = terms[t, :d]
        quadratic = terms[t, d : 2 * d]
        for c in range(d):
            z = (row[c] - origin[c]) * factors[c]
            z = 0.0 if np.isnan(z) else z
            z = np.nan if abs(z) > _MAX_COORDINATE else z
            linear[c] = z
            quadratic[c] = z * z
        terms[t, 2 * d] = 1.0
        indicators = terms[t, 2 * d + 1 :]
        for c in range(len(indicators)):
            indicators[c] = np.isnan(row[c])


@compile_inline
def _score_pair(rows: Array, t: int, means: Array, factors: Array, j: int) -> float:
    """Return -|factors[j] (rows[t] - means[j])|² / 2, over the observed values."""
    norm = fill_strip(0.0)
    for c in range(0, rows.shape[1], STRIP):
        y = (load_masked(rows, (t, c)) - load_masked(means, (j, c))) * load_masked(factors, (j, c))
        norm += maximum(y * y, 0.0)  # The maximum of NaN and 0 is 0.
    return -0.5 * sum_lanes(norm)


@compile_inline
def _sum_where_missing(terms: Singles, t: int, values: Array, j: int) -> float:
    """Return the sum of values[j] at the missing values of row t."""
    indicators = terms[t, 2 * values.shape[1] + 1 :]
    total = 0.0
    for c in range(len(indicators)):
        total += indicators[c] * values[j, c]
    return total


@compile_kernel(
    Input(2),
    Input(2, types.float32),
    Input(2, types.float32),
    Input(1, INTEGER),
    Input(2),
    Input(2),
    Input(2),
    Input(1),
    FLOAT,
)
def score_pairs(
    rows: Array,
    terms: Singles,
    bounds: Singles,
    guesses: Integers,
    means: Array,
    factors: Array,
    log_scales: Array,
    constants: Array,
    cutoff: float,
) -> tuple[Integers, Integers, Array, Array, Integers]:
    """Return the pairs whose scores are within -`cutoff` of their row's best.

    The results are `offsets`, each pair's component and posterior, and each row's log density and
    best component. They do not depend on `bounds` or `guesses`, which only save work.

    Args:
        bounds: (n, k). Upper bounds on the scores, or NaN.
        guesses: (n,). For each row, a component that is probably the best.
        factors: (k, d). The inverse standard deviations.
        log_scales: (k, d). The log of each value's normalizing constant.
        constants: (k,). The score of a complete row at the mean.
    """
    n, k = bounds.shape
    offsets = np.zeros(n + 1, np.int64)
    components = np.empty(n * k, np.int64)
    values = np.empty(n * k)
    log_densities = np.empty(n)
    best_components = np.empty(n, np.int64)
    for t in range(n):
        guess = guesses[t]
        guess_score = _score_pair(rows, t, means, factors, guess) + constants[guess]
        guess_score += _sum_where_missing(terms, t, log_scales, guess)
        max_score = guess_score = max(guess_score, MIN_LOG_DENSITY)
        start = stop = offsets[t]
        row_bounds = bounds[t]
        for j in range(k):
            if row_bounds[j] < max_score + cutoff and j != guess:
                continue
            score = guess_score
            if j != guess:
                score = _score_pair(rows, t, means, factors, j) + constants[j]
                score = max(score + _sum_where_missing(terms, t, log_scales, j), MIN_LOG_DENSITY)
            max_score = max(max_score, score)
            components[stop] = j
            values[stop] = score
            stop += 1

        total = 0.0
        end = start
        best_components[t] = k
        for pair in range(start, stop):
            shifted = values[pair] - max_score
            if shifted == 0:
                best_components[t] = min(best_components[t], components[pair])
            if shifted > cutoff:
                components[end] = components[pair]
                values[end] = np.exp(shifted)
                total += values[end]
                end += 1
        for pair in range(start, end):
            values[pair] /= total
        offsets[t + 1] = end
        log_densities[t] = max_score + np.log(total)
    return offsets, components, values, log_densities, best_components


@compile_kernel(
    Input(2),
    StridedInput(1),
    BOOLEAN,
    Input(1, INTEGER),
    Input(1, INTEGER),
    Input(1),
    Input(2),
    Input(2),
    Output(1),
    Output(2),
    Output(2),
)
def add_pair_moments(
    rows: Array,
    weights: Array,
    has_missing: bool,
    offsets: Integers,
    components: Integers,
    posteriors: Array,
    means: Array,
    variances: Array,
    counts: Array,
    sums: Array,
    squares: Array,
) -> None:
    """Add each pair's expected moments of z = row - mean: Σw, Σwz and Σwz², the last two (k, d)."""
    n, d = rows.shape
    for t in range(n):
        for pair in range(offsets[t], offsets[t + 1]):
            j = components[pair]
            weight = weights[t] * posteriors[pair]
            counts[j] += weight
            for c in range(0, d, STRIP):
                z = load_masked(rows, (t, c)) - load_masked(means, (j, c))
                square = z * z
                if has_missing:
                    is_observed = select_above(square, -1.0, 1.0)
                    z = select_above(square, -1.0, z)
                    square = z * z + (1.0 - is_observed) * load_masked(variances, (j, c))
                store_masked(sums, (j, c), load_masked(sums, (j, c)) + z * weight)
                store_masked(squares, (j, c), load_masked(squares, (j, c)) + square * weight)
