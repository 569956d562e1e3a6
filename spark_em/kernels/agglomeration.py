"""Hierarchical clustering by the likelihood of spherical clusters of unequal variance."""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.kernels.jit import FLOAT, INTEGER, Input, compile_kernel, compile_subroutine


@compile_subroutine
def _compute_merged_scatter(
    centers: Array, counts: Array, scatters: Array, a: int, b: int
) -> float:
    distance = 0.0
    for c in range(centers.shape[1]):
        distance += (centers[a, c] - centers[b, c]) ** 2
    return scatters[a] + scatters[b] + distance * counts[a] * counts[b] / (counts[a] + counts[b])


@compile_subroutine
def _find_partner(costs: Array, cluster: int) -> int:
    partner = 0
    for other in range(len(costs)):
        if costs[cluster, other] < costs[cluster, partner]:
            partner = other
    return partner


@compile_kernel(Input(2), Input(1), FLOAT, INTEGER)
def merge_by_likelihood(points: Array, weights: Array, prior_scatter: float, k: int) -> Integers:
    """Merge the `points` (n, d) into k clusters, and return for each the index of a member.

    A cluster of weight m and sum of squares s costs m log((s + `prior_scatter`) / m). The pair
    whose merge raises the total least is merged first.
    """
    n, d = points.shape
    centers = points.copy()
    counts = weights.copy()
    scatters = np.zeros(n)
    terms = np.empty(n)
    costs = np.full((n, n), np.inf)
    partners = np.zeros(n, np.int64)
    clusters = np.empty(n, np.int64)
    # The first n steps each insert a point, and the others each merge a pair.
    for step in range(2 * n - k):
        first = second = step
        if step < n:
            clusters[step] = step
        else:
            first = clusters[0]
            for a in range(n):
                if costs[a, partners[a]] < costs[first, partners[first]]:
                    first = a
            second = partners[first]
            scatters[first] = _compute_merged_scatter(centers, counts, scatters, first, second)
            counts[first] += counts[second]
            share = counts[second] / counts[first]
            for c in range(d):
                centers[first, c] += share * (centers[second, c] - centers[first, c])
            for a in range(n):
                costs[a, second] = costs[second, a] = np.inf
                clusters[a] = first if clusters[a] == second else clusters[a]

        terms[first] = counts[first] * np.log((scatters[first] + prior_scatter) / counts[first])
        for a in range(min(step + 1, n)):
            if a != first and clusters[a] == a:
                count = counts[a] + counts[first]
                scatter = _compute_merged_scatter(centers, counts, scatters, a, first)
                cost = count * np.log((scatter + prior_scatter) / count) - terms[a] - terms[first]
                costs[a, first] = costs[first, a] = cost
                if partners[a] == first or partners[a] == second:
                    partners[a] = _find_partner(costs, a)
                elif cost < costs[a, partners[a]]:
                    partners[a] = first
        partners[first] = _find_partner(costs, first)
    return clusters
