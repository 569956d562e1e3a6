"""Central differences along a basis of m directions: the stencils, the gradient and the Hessian.

The caller evaluates its function at a stencil's offsets, in order, and passes the values back.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from spark_em.core.arrays import Array

#: Relative to a direction of natural scale. The truncation error is of the order of its square,
#: and the rounding error of a second difference is 2e-16 divided by that square.
STEP_SIZE = 1e-3


def build_central_stencil(directions: Iterable[Array], step_size: float = STEP_SIZE) -> list[Array]:
    """Return a forward and then a backward offset along each of the `directions`."""
    return [sign * step_size * direction for direction in directions for sign in (1, -1)]


def list_pair_sums(basis: Array) -> list[Array]:
    """Return basis[a] + basis[b] for all a ≤ b, in the order of `np.triu_indices`."""
    return [first + second for first, second in itertools.combinations_with_replacement(basis, 2)]


def build_hessian_stencil(basis: Array) -> list[Array]:
    """Return the m² + m offsets that `estimate_gradient` and `estimate_hessian` need."""
    return build_central_stencil(list_pair_sums(basis))


def estimate_gradient(stencil_values: Array, dimension: int) -> Array:
    """Return the gradient (m,) from a function's values on `build_hessian_stencil`."""
    rows, columns = np.triu_indices(dimension)
    differences = stencil_values[0::2] - stencil_values[1::2]
    # The offsets of the pair (a, a) are two steps long, so they are four steps apart.
    return differences[rows == columns] / (4 * STEP_SIZE)


def estimate_hessian(stencil_values: Array, center_value: float, dimension: int) -> Array:
    """Return the Hessian (m, m) from a function's values on `build_hessian_stencil`."""
    second_differences = stencil_values[0::2] + stencil_values[1::2] - 2 * center_value
    return assemble_quadratic_form(second_differences / STEP_SIZE**2, dimension)


def assemble_quadratic_form(pair_values: Array | Sequence[float], dimension: int) -> Array:
    """Return the matrix of a quadratic form from its values at `list_pair_sums`.

    This is the polarization identity: 2 aᵀQb = q(a + b) - q(a) - q(b), with q(a) = q(2a) / 4.
    """
    values = np.zeros((dimension, dimension))
    values[np.triu_indices(dimension)] = pair_values
    values += np.triu(values, 1).T
    diagonal = values.diagonal() / 4
    return (values - diagonal[:, None] - diagonal) / 2
