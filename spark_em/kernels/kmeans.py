"""k-means, for initial parameters."""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.kernels.jit import (
    INTEGER,
    Input,
    allocate_scratch,
    compile_kernel,
    compile_subroutine,
)
from spark_em.kernels.simd import (
    STRIP,
    fill_strip,
    load_masked,
    load_strip,
    maximum,
    store_masked,
    store_vector,
)

#: Few enough rows for their distances to stay in the cache, and enough to amortize a call.
_TILE_ROWS = 8 * STRIP
#: Iteration stops once at most one row in this many changes cluster, since EM refines the result.
_ROWS_PER_CHANGE = 100


@compile_subroutine
def _compute_squared_distances(x: Array, start: int | np.int64, centers: Array, out: Array) -> None:
    """Set out[j, t] to the squared distance from center j to row start + t, skipping NaN."""
    d = len(x)
    x_strip = allocate_scratch(d, STRIP)
    for t in range(0, min(out.shape[1], x.shape[1] - start), STRIP):
        for c in range(d):
            store_vector(x_strip, (c, 0), load_masked(x, (c, start + t)))
        for j in range(len(centers)):
            total = fill_strip(0.0)
            for c in range(d):
                difference = load_strip(x_strip, (c, 0)) - centers[j, c]
                total += maximum(difference * difference, 0.0)
            store_masked(out, (j, t), total)


@compile_kernel(Input(2), Input(1), Input(2))
def select_seeds(x: Array, weights: Array, draws: Array) -> Array:
    """Return k centers (k, d) by greedy k-means++ on the complete rows x (d, n).

    Each center is the best of several candidate rows, drawn in proportion to their squared distance
    from the previous centers. `draws` (k, candidates) are uniform on [0, 1).
    """
    d, n = x.shape
    k, candidate_count = draws.shape
    centers = np.empty((k, d))
    candidates = np.empty((candidate_count, d))
    distances = np.empty((candidate_count, n))
    min_distances = np.full(n, np.inf)
    cumulative_mass = np.empty(n)
    for j in range(k):
        total_mass = 0.0
        for t in range(n):
            total_mass += weights[t] * (min_distances[t] if j else 1.0)
            cumulative_mass[t] = total_mass
        for candidate in range(candidate_count):
            row = 0
            for t in range(n - 1):
                row += 1 if cumulative_mass[t] <= draws[j, candidate] * total_mass else 0
            for c in range(d):
                candidates[candidate, c] = x[c, row]
        # A literal 0 would compile the subroutine a second time.
        _compute_squared_distances(x, np.int64(0), candidates, distances)
        best_candidate = 0
        min_inertia = np.inf
        if j > 0:
            for candidate in range(candidate_count):
                inertia = 0.0
                for t in range(n):
                    inertia += weights[t] * min(distances[candidate, t], min_distances[t])
                if inertia < min_inertia:
                    best_candidate = candidate
                    min_inertia = inertia
        for t in range(n):
            min_distances[t] = min(distances[best_candidate, t], min_distances[t])
        for c in range(d):
            centers[j, c] = candidates[best_candidate, c]
    return centers


@compile_kernel(Input(2), Input(1), Input(2), INTEGER)
def assign_clusters(x: Array, weights: Array, seeds: Array, max_iterations: int) -> Integers:
    """Return each row's nearest center after at most `max_iterations` of Lloyd's algorithm.

    x (d, n) may contain NaN.
    """
    d, n = x.shape
    k = len(seeds)
    centers = seeds.copy()
    clusters = np.zeros(n, np.int64)
    distances = np.empty((k, _TILE_ROWS))
    for remaining_iterations in range(max_iterations, -1, -1):
        nearest = np.zeros(n, np.int64)
        for start in range(0, n, _TILE_ROWS):
            _compute_squared_distances(x, start, centers, distances)
            tile_nearest = nearest[start : start + _TILE_ROWS]
            min_distances = distances[0]
            for j in range(1, k):
                for t in range(len(tile_nearest)):
                    tile_nearest[t] = j if distances[j, t] < min_distances[t] else tile_nearest[t]
                    min_distances[t] = min(distances[j, t], min_distances[t])
        change_count = 0
        for t in range(n):
            change_count += 1 if nearest[t] != clusters[t] else 0
        clusters = nearest
        if remaining_iterations == 0 or change_count <= n // _ROWS_PER_CHANGE:
            break
        sums = np.zeros((k, d))
        counts = np.zeros((k, d))
        for c in range(d):
            for t in range(n):
                if not np.isnan(x[c, t]):
                    sums[clusters[t], c] += weights[t] * x[c, t]
                    counts[clusters[t], c] += weights[t]
        for j in range(k):
            for c in range(d):
                if counts[j, c] > 0:
                    centers[j, c] = sums[j, c] / counts[j, c]
    return clusters
