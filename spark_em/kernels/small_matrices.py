"""In-place operations on small matrices, for kernels. They neither allocate nor call BLAS."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.kernels.jit import compile_subroutine

# These options are floats, since Numba compiles a function again for each literal integer.
#: `form`: the product a b, aᵀ b or a bᵀ.
A_B = 0.0
AT_B = 1.0
A_BT = 2.0
#: `mode`: whether the result replaces `out` or is added to it.
ASSIGN = 0.0
ADD = 1.0

#: About 18 ulps: a smaller relative change in a covariance is rounding.
_STEADY_TOLERANCE = 4e-15


@compile_subroutine
def multiply_matrices(
    out: Array, mode: float, scale: float, a: Array, b: Array, form: float
) -> None:
    """Assign or add to `out` the product of `scale`, a and b, transposed as `form` says."""
    inner_size = len(a) if form == AT_B else a.shape[1]
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0.0
            if form == A_B:
                for c in range(inner_size):
                    total += a[i, c] * b[c, j]
            elif form == AT_B:
                for c in range(inner_size):
                    total += a[c, i] * b[c, j]
            else:
                for c in range(inner_size):
                    total += a[i, c] * b[j, c]
            out[i, j] = scale * total + (0.0 if mode == ASSIGN else out[i, j])


@compile_subroutine
def scale_matrix(out: Array, mode: float, scale: float, a: Array) -> None:
    """Assign or add `scale` × a to `out`."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = (0.0 if mode == ASSIGN else out[i, j]) + scale * a[i, j]


@compile_subroutine
def update_symmetric_matrix(matrix: Array, update: Array) -> bool:
    """Set `matrix` to the symmetric part of `update`, and return whether only rounding changed."""
    is_steady = True
    for i in range(len(update)):
        for j in range(i + 1):
            value = 0.5 * (update[i, j] + update[j, i])
            scale = np.sqrt(abs(update[i, i] * update[j, j]))
            is_steady &= abs(value - matrix[i, j]) <= _STEADY_TOLERANCE * scale
            matrix[i, j] = matrix[j, i] = value
    return is_steady


@compile_subroutine
def invert_observed_block(covariance: Array, y: Array) -> float:
    """Invert the block S of `covariance` on which y is not NaN, and zero the other entries.

    Return log det(2π S).
    """
    d = len(covariance)
    log_determinant = 0.0
    for p in range(d):
        if np.isnan(y[p]):
            for i in range(d):
                covariance[i, p] = covariance[p, i] = 0.0
    for p in range(d):
        if not np.isnan(y[p]):
            log_determinant += np.log(2 * np.pi * covariance[p, p])
            reciprocal = 1 / covariance[p, p]
            covariance[p, p] = 1.0
            for j in range(d):
                covariance[p, j] *= reciprocal
            for i in range(d):
                if i != p:
                    multiplier = covariance[i, p]
                    covariance[i, p] = 0.0
                    for j in range(d):
                        covariance[i, j] -= multiplier * covariance[p, j]
    return log_determinant
