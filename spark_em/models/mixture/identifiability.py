"""How many parameters of a mixture of finite distributions their joint table can identify.

A count of the table's cells is not enough: four binary columns have 15 degrees of freedom, and
identify only 13 of the 14 parameters of three classes (Goodman, 1974). The number is the rank of
the Jacobian at a generic point, which is computed without rounding, modulo a prime.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import binom

from spark_em.core.arrays import Integers
from spark_em.families.capabilities import FiniteVariable

#: The product of two residues fits an int64. A random point is generic but for about 1 in 10⁶.
_PRIME = 2**31 - 1
#: The elimination is cubic, and takes about 0.1 s at this size. Beyond it, only cells are counted.
_MAX_JACOBIAN_SIZE = 256


def count_degrees_of_freedom(variables: Sequence[FiniteVariable], limit: int) -> int:
    """Return the number of cells in the joint table of `variables` minus one, at most `limit`."""
    # SciPy's floating-point binomial coefficient takes constant time, and overflows to infinity.
    sizes = (float(binom(draws + outcomes - 1, draws)) for outcomes, draws in variables)
    return round(min(math.prod(sizes) - 1, limit))


@functools.cache
def count_redundant_parameters(variables: tuple[FiniteVariable, ...], k: int) -> int:
    """Return a lower bound on the number of directions in which k components' table is constant."""
    # The k components span at most k dimensions, so further outcomes remove no redundancy.
    reduced = [
        FiniteVariable(min(outcomes, k), draws)
        for outcomes, draws in variables
        if min(outcomes, k) > 1 and draws
    ]
    # Sufficient conditions: Allman, Matias and Rhodes (2009), corollary 5; Teicher (1963).
    has_enough_variables = len(reduced) > 2 * math.ceil(math.log2(k))
    has_enough_draws = any(draws >= 2 * k - 1 for _, draws in reduced)
    size = k * sum(outcomes for outcomes, _ in reduced)
    if has_enough_variables or has_enough_draws or not 0 < size <= _MAX_JACOBIAN_SIZE:
        return 0
    # With unnormalized weights, each component has one parameter besides its probabilities.
    parameter_count = k * (1 + sum(outcomes - 1 for outcomes, _ in reduced))
    return parameter_count - _compute_rank(_build_jacobian(reduced, k, parameter_count))


def _build_jacobian(variables: Sequence[FiniteVariable], k: int, point_count: int) -> Integers:
    """Differentiate the generating function Σ_j Π_v (x_v · p_jv)^draws_v in p, at random x and p.

    Each row is one point x. The constant factor `draws_v` of a column is omitted.
    """
    rng = np.random.default_rng(0)
    all_points = [rng.integers(_PRIME, size=(point_count, 1, size)) for size, _ in variables]
    linear_forms = [
        (points * rng.integers(_PRIME, size=(k, points.shape[2])) % _PRIME).sum(axis=2) % _PRIME
        for points in all_points
    ]
    blocks = []
    for index, derivatives in enumerate(all_points):
        for other_index, (_, draws) in enumerate(variables):
            for _ in range(draws - 1 if other_index == index else draws):
                derivatives = derivatives * linear_forms[other_index][:, :, None] % _PRIME
        blocks.append(derivatives.reshape(point_count, -1))
    return np.hstack(blocks)


def _compute_rank(matrix: Integers) -> int:
    """Return the rank modulo `_PRIME`, by division-free Gaussian elimination."""
    rank = 0
    while matrix.any():
        row, column = np.unravel_index(matrix.argmax(), matrix.shape)
        matrix = (matrix * matrix[row, column] - np.outer(matrix[:, column], matrix[row])) % _PRIME
        rank += 1
    return rank
