"""The system matrix of a parallel-beam scanner."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from spark_em.core.settings import to_float_array, validate_integer

#: Keeps the pixel indices, and each angle's entry count, well within int32.
_MAX_IMAGE_SIZE = 4096
#: A shorter intersection, in pixels, is rounding error from a ray through a pixel's center.
_MIN_INTERSECTION_LENGTH = 1e-9


def parallel_beam(size: int, angles: int | ArrayLike, bins: int | None = None) -> sparse.csr_array:
    """Return the system matrix of a square image: a SciPy sparse array of (angles × bins, size²).

    Each entry is the length of a ray in a pixel, by Joseph's (1982) interpolation. The geometry is
    that of scikit-image's `radon`, whose sinogram is the transpose of this one.

    Args:
        size: The side of the image, in pixels.
        angles: The angles in degrees, or the number of angles to space evenly over 180°.
        bins: The number of bins at each angle, one pixel apart. By default `size`, which covers
            the inscribed circle.
    """
    size = validate_integer("size", size, maximum=_MAX_IMAGE_SIZE)
    bin_count = size if bins is None else validate_integer("bins", bins)
    if np.ndim(angles) == 0:
        angles = np.linspace(0, 180, validate_integer("angles", angles), endpoint=False)
    radians = np.radians(to_float_array("angles", angles))
    projections = [_build_projection(size, bin_count, angle) for angle in radians]
    matrix = sparse.csr_array(sparse.vstack(projections, "csr"))
    matrix.sort_indices()
    return matrix


def _build_projection(size: int, bin_count: int, angle: float) -> sparse.csr_array:
    """Return the rows of the system matrix for one `angle`, in radians.

    A ray is the line x cos(angle) - y sin(angle) = offset. It is sampled at each pixel along the
    axis that it follows more closely, and interpolated between two pixels across that axis.
    """
    x_coefficient = np.cos(angle)
    y_coefficient = -np.sin(angle)
    if abs(x_coefficient) >= abs(y_coefficient):
        across_coefficient = x_coefficient
        along_coefficient = y_coefficient
        along_stride = size
        across_stride = 1
    else:
        across_coefficient = y_coefficient
        along_coefficient = x_coefficient
        along_stride = 1
        across_stride = size

    center = size // 2
    along = np.arange(size)[:, None]
    offsets = np.arange(bin_count)[:, None, None] - bin_count // 2
    across = (offsets - along_coefficient * (along - center)) / across_coefficient + center
    neighbors = np.floor(across) + np.arange(2)  # (bins, size, 2)
    lengths = (1 - np.abs(neighbors - across)) / abs(across_coefficient)
    is_entry = (neighbors >= 0) & (neighbors < size) & (lengths > _MIN_INTERSECTION_LENGTH)
    pixel_indices = (along * along_stride + neighbors * across_stride)[is_entry].astype(np.int32)
    row_offsets = np.append(0, is_entry.sum(axis=(1, 2)).cumsum()).astype(np.int32)
    return sparse.csr_array((lengths[is_entry], pixel_indices, row_offsets), (bin_count, size**2))
