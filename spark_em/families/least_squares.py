"""Weighted least squares by the normal equations."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.kernels.moments import add_moments

#: With a unit diagonal, a smaller eigenvalue of a Gram matrix is rounding error.
SINGULAR_EIGENVALUE = 1e-13
#: The square of a smaller column norm is near underflow, so the column counts as zero.
_MIN_COLUMN_NORM = 1e-140


def add_gram_matrices(matrix: Array, weights: Array, grams: Array) -> None:
    """Add Σ_t weights[j, t] x_t x_tᵀ to `grams[j]`, where x_t is column t of `matrix` (p, n)."""
    k = len(weights)
    p = len(matrix)
    add_moments(matrix[None], np.zeros((k, p)), weights, np.zeros(k), np.zeros((k, p)), grams)


def compute_gram_matrix(matrix: Array, weights: Array) -> Array:
    """Return Σ weight x xᵀ over the columns x of `matrix` (p, n)."""
    grams = np.zeros((1, len(matrix), len(matrix)))
    add_gram_matrices(matrix, weights[None], grams)
    return grams[0]


def scale_to_unit_diagonal(grams: Array) -> tuple[Array, Array]:
    """Return `grams` (…, p, p) scaled to a unit diagonal, and the column norms (…, p)."""
    norms = np.sqrt(np.diagonal(grams, axis1=-2, axis2=-1))
    norms = np.where(norms > _MIN_COLUMN_NORM, norms, 1.0)
    return grams / norms[..., None] / norms[..., None, :], norms


def find_aliased_columns(gram: Array) -> list[int]:
    """Return the columns that are zero, or a linear combination of the columns before them."""
    scaled_gram, _ = scale_to_unit_diagonal(gram)
    tolerance = SINGULAR_EIGENVALUE * len(gram)
    if np.linalg.eigvalsh(scaled_gram)[0] > tolerance:
        return []
    aliased = []
    # Gram-Schmidt: each row is a combination of the columns, and the nonzero rows are orthonormal.
    basis = np.zeros(gram.shape)
    for index in range(len(gram)):
        previous = basis[:index, :index]
        projections = previous @ scaled_gram[index, :index]
        combination = np.append(-projections @ previous, 1.0)
        squared_norm = scaled_gram[index, index] - projections @ projections
        if squared_norm > tolerance * (combination @ combination):
            basis[index, : index + 1] = combination / np.sqrt(squared_norm)
        else:
            aliased.append(index)
    return aliased


def solve_normal_equations(grams: Array, right_sides: Array) -> Array:
    """Return grams⁻¹ right_sides for stacks (k, p, p) and (k, p).

    A small ridge makes the solution zero in the directions that the rows do not determine.
    """
    scaled_grams, norms = scale_to_unit_diagonal(grams)
    ridge = SINGULAR_EIGENVALUE * np.eye(right_sides.shape[-1])
    return np.linalg.solve(scaled_grams + ridge, (right_sides / norms)[..., None])[..., 0] / norms
