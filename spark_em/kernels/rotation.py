"""Rotation of the common axes of several scatter matrices."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.kernels.jit import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    Input,
    Output,
    compile_inline,
    compile_kernel,
)

#: The error of a rotation, relative to the largest variance. It must not make a variance negative.
ROTATION_ERROR = 1e-14
#: If the angle changes the objective by less than this fraction, rounding would decide it.
_MIN_RELATIVE_AMPLITUDE = 1e-13


@compile_inline
def _rotate_rows(matrix: Array, a: int, b: int, cosine: float, sine: float) -> None:
    for c in range(np.uint64(matrix.shape[1])):
        first = matrix[a, c]
        second = matrix[b, c]
        matrix[a, c] = cosine * first + sine * second
        matrix[b, c] = cosine * second - sine * first


@compile_inline
def _rotate_symmetric(matrix: Array, a: int, b: int, cosine: float, sine: float) -> None:
    """Rotate two rows, and then the same two columns, which symmetry determines."""
    _rotate_rows(matrix, a, b, cosine, sine)
    variance_a = cosine * matrix[a, a] + sine * matrix[a, b]
    variance_b = cosine * matrix[b, b] - sine * matrix[b, a]
    covariance = cosine * matrix[a, b] - sine * matrix[a, a]
    for c in range(np.uint64(len(matrix))):
        matrix[c, a] = matrix[a, c]
        matrix[c, b] = matrix[b, c]
    matrix[a, a] = variance_a
    matrix[b, b] = variance_b
    matrix[a, b] = covariance
    matrix[b, a] = covariance


@compile_inline
def _rotate_axes(axes: Array, scatters: Array, precisions: Array) -> float:
    """Run one Jacobi sweep that lowers Σ_j Σ_a precisions[j, a] scatters[j, a, a].

    `scatters` (k, d, d) are expressed in the rows of `axes` (d, d); both are rotated in place. Each
    pair of axes is rotated by its exact optimal angle. Return the largest sine of an angle.
    """
    k, d, _ = scatters.shape
    max_sine = 0.0
    for a in range(np.uint64(d)):
        for b in range(a):
            # For the angle t, the objective is a constant - cosine_term cos 2t - sine_term sin 2t.
            cosine_term = sine_term = magnitude = 0.0
            for j in range(k):
                contrast = precisions[j, b] - precisions[j, a]
                cosine_term += contrast * (scatters[j, a, a] - scatters[j, b, b]) / 2
                sine_term += contrast * scatters[j, a, b]
                magnitude += precisions[j, a] * scatters[j, a, a]
            if abs(cosine_term) + abs(sine_term) <= _MIN_RELATIVE_AMPLITUDE * magnitude:
                continue
            # These are the half-angle formulas, in the form that does not cancel.
            amplitude = np.sqrt(cosine_term**2 + sine_term**2)
            larger = np.sqrt((1 + abs(cosine_term) / amplitude) / 2)
            smaller = sine_term / (2 * amplitude * larger)
            cosine = larger if cosine_term >= 0 else smaller
            sine = smaller if cosine_term >= 0 else larger
            max_sine = max(max_sine, abs(sine))
            _rotate_rows(axes, a, b, cosine, sine)
            for j in range(k):
                _rotate_symmetric(scatters[j], a, b, cosine, sine)
    return max_sine


@compile_inline
def _weight_precisions(
    scatters: Array, proportions: Array, has_equal_volumes: bool, out: Array
) -> None:
    """Fill `out` (k, d) with the best precisions along the current axes, times `proportions`."""
    k, d = out.shape
    for j in range(k):
        floor = 0.0
        for a in range(d):
            floor = max(floor, ROTATION_ERROR * scatters[j, a, a])
        log_volume = 0.0
        for a in range(d):
            out[j, a] = max(scatters[j, a, a], floor)
            if has_equal_volumes:
                log_volume += np.log(out[j, a]) / d
        weight = proportions[j] * np.exp(log_volume)
        for a in range(d):
            out[j, a] = weight / out[j, a]


@compile_kernel(Output(3), Output(4), Input(2), BOOLEAN, INTEGER, FLOAT)
def fit_common_axes(
    axes: Array,
    scatters: Array,
    proportions: Array,
    has_equal_volumes: bool,
    max_sweeps: int,
    tolerance: float,
) -> None:
    """Rotate each run's `axes` (r, d, d) and `scatters` (r, k, d, d) to the most likely axes.

    The variances and the axes are fitted in turn, until no angle exceeds `tolerance`.
    """
    precisions = np.empty(scatters.shape[1:3])
    for run in range(len(axes)):
        for _ in range(max_sweeps):
            _weight_precisions(scatters[run], proportions[run], has_equal_volumes, precisions)
            if _rotate_axes(axes[run], scatters[run], precisions) < tolerance:
                break
