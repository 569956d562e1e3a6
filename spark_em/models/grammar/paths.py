"""Sums and maxima over the paths of a graph, given as the matrix of its edges' probabilities."""

import numpy as np
from scipy.sparse import csgraph

from spark_em.core.arrays import Array, Integers
from spark_em.core.probabilities import TINY, compute_log

#: The closure sums paths of up to 2⁵⁰ rules, so it terminates even on a cycle of probability 1.
_MAX_SQUARINGS = 50
#: Longer paths are ignored once their probability is far below the rounding error of the sum.
_NEGLIGIBLE_PROBABILITY = 1e-20


def sum_paths(matrix: Array) -> Array:
    """Return I + P + P² + …, by squaring. Without subtraction, unreachable pairs stay exactly 0."""
    closure = np.eye(len(matrix))
    power = matrix
    for squaring in range(_MAX_SQUARINGS):
        closure = closure + power @ closure
        power = power @ power
        if 2**squaring >= len(matrix) and power.max(initial=0) < _NEGLIGIBLE_PROBABILITY:
            break
    return closure


def find_best_paths(matrix: Array) -> tuple[Array, Integers]:
    """Return for each pair the probability of the best path, and its last symbol but one."""
    if not len(matrix):
        return matrix, np.empty((0, 0), np.int64)
    # A rule of probability 1 needs a positive cost to remain an edge of the sparse graph.
    edge_costs = np.maximum(-compute_log(matrix, -np.inf), TINY)
    graph = csgraph.csgraph_from_dense(edge_costs, null_value=np.inf)
    path_costs, predecessors = csgraph.dijkstra(graph, return_predecessors=True)
    return np.exp(-path_costs), predecessors
