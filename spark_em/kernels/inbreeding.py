"""The variance that each individual of a pedigree adds to the mean of its parents."""

import heapq

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.kernels.jit import INTEGER, Input, compile_kernel


@compile_kernel(Input(2, INTEGER))
def compute_mendelian_variances(parents: Integers) -> Array:
    """Return the diagonal D of the relationship matrix A = L D Lᵀ (Meuwissen and Luo, 1992).

    `parents` (n, 2) precede their offspring, and are -1 where unknown. An individual's
    relationship with itself is Σ L² D over its ancestors, which are traced youngest first.
    """
    n = len(parents)
    variances = np.ones(n)
    self_relationships = np.ones(n)
    contributions = np.zeros(n)  # Row i of L.
    for i in range(n):
        for parent in parents[i]:
            if parent >= 0:
                variances[i] -= self_relationships[parent] / 4
        if parents[i, 0] < 0 or parents[i, 1] < 0:
            continue
        ancestor_heap = [-i]  # Negated, so that the youngest is popped first.
        contributions[i] = 1.0
        self_relationships[i] = 0.0
        while ancestor_heap:
            ancestor = -heapq.heappop(ancestor_heap)
            for parent in parents[ancestor]:
                if parent >= 0:
                    if not contributions[parent]:
                        heapq.heappush(ancestor_heap, -parent)
                    contributions[parent] += contributions[ancestor] / 2
            self_relationships[i] += contributions[ancestor] ** 2 * variances[ancestor]
            contributions[ancestor] = 0
    return variances
