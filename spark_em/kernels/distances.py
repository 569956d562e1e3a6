"""Squared Mahalanobis distances from every row to every center."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.kernels.jit import (
    UNSIGNED_1,
    UNSIGNED_2,
    UNSIGNED_3,
    Input,
    Output,
    StridedInput,
    allocate_scratch,
    compile_inline,
    compile_kernel,
)
from spark_em.kernels.simd import (
    STRIP,
    Vector,
    fill_strip,
    load_masked,
    load_strip,
    maximum,
    store_masked,
    store_vector,
)

#: The floor of a score, which keeps it finite when a squared distance overflows.
MIN_LOG_DENSITY = -1e290


@compile_inline
def _center_column(x: Array, centers: Array, j: int, c: int | np.uint64, z: Array) -> Vector:
    """Store x[c] - centers[j, c] in z[c], and return it."""
    column = load_strip(x, (c, 0)) - centers[j, c]
    store_vector(z, (c, 0), column)
    return column


@compile_inline
def _compute_squared_norm(x: Array, centers: Array, w: Array, j: int, z: Array) -> Vector:
    """Return |y|², where y = w[j] z, z = x - centers[j], x is (d, STRIP) and w[j] is triangular.

    A panel of four rows of w[j] is multiplied at a time, so that each load of z feeds four
    multiplications. The d % 4 remaining rows come first, where the rows are shortest.
    """
    d = x.shape[0]
    norm = fill_strip(0.0)
    if d % 4:
        z0 = _center_column(x, centers, j, 0, z)
        y0 = z0 * w[j, 0, 0]
        norm = y0 * y0
        if d % 4 > 1:
            z1 = _center_column(x, centers, j, 1, z)
            y1 = z0 * w[j, 1, 0] + z1 * w[j, 1, 1]
            norm += y1 * y1
            if d % 4 > 2:
                y2 = z0 * w[j, 2, 0] + z1 * w[j, 2, 1]
                y2 += _center_column(x, centers, j, 2, z) * w[j, 2, 2]
                norm += y2 * y2
    for panel in range(d // 4):
        i0 = np.uint64(d % 4 + 4 * panel)
        i1 = i0 + UNSIGNED_1
        i2 = i0 + UNSIGNED_2
        i3 = i0 + UNSIGNED_3
        # The triangle on the diagonal.
        column = _center_column(x, centers, j, i0, z)
        y0 = column * w[j, i0, i0]
        y1 = column * w[j, i1, i0]
        y2 = column * w[j, i2, i0]
        y3 = column * w[j, i3, i0]
        column = _center_column(x, centers, j, i1, z)
        y1 += column * w[j, i1, i1]
        y2 += column * w[j, i2, i1]
        y3 += column * w[j, i3, i1]
        column = _center_column(x, centers, j, i2, z)
        y2 += column * w[j, i2, i2]
        y3 += column * w[j, i3, i2]
        y3 += _center_column(x, centers, j, i3, z) * w[j, i3, i3]
        # The rectangle to its left.
        for c in range(i0):
            column = load_strip(z, (c, 0))
            y0 += column * w[j, i0, c]
            y1 += column * w[j, i1, c]
            y2 += column * w[j, i2, c]
            y3 += column * w[j, i3, c]
        norm += (y0 * y0 + y1 * y1) + (y2 * y2 + y3 * y3)
    return norm


@compile_kernel(StridedInput(3), Input(2), Input(3), Input(1), Output(2))
def compute_quadratic_scores(
    x: Array, centers: Array, factors: Array, offsets: Array, out: Array
) -> None:
    """Set out[j, t] = offsets[j] - |factors[j] (x[:, t] - centers[j])|² / 2.

    The center is subtracted before any multiplication, so no digits are lost however far the rows
    lie from the origin.

    Args:
        x: (1, d, n), or (k, d, n) if each center has a separate copy of the rows.
        centers: (k, d).
        factors: (k, d, d), lower triangular, or (k, 1, d) for diagonal matrices.
        offsets: (k,).
        out: (k, n).
    """
    copy_count, d, n = x.shape
    x_strip = allocate_scratch(d, STRIP)
    centered = allocate_scratch(d, STRIP)
    for t in range(0, n, STRIP):
        for j in range(len(centers)):
            if j < copy_count:
                for c in range(d):
                    store_vector(x_strip, (c, 0), load_masked(x, (j, c, t)))
            if factors.shape[1] == 1:
                norm = fill_strip(0.0)
                for c in range(d):
                    y = (load_strip(x_strip, (c, 0)) - centers[j, c]) * factors[j, 0, c]
                    norm += y * y
            else:
                norm = _compute_squared_norm(x_strip, centers, factors, j, centered)
            store_masked(out, (j, t), maximum(offsets[j] - 0.5 * norm, MIN_LOG_DENSITY))
