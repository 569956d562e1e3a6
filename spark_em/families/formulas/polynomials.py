"""Orthogonal polynomials of a predictor, by Stieltjes' procedure: R's `poly` and `scale`."""

import functools
import math
from collections.abc import Callable

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.design_state import Recurrence
from spark_em.core.errors import DataError
from spark_em.core.model import FitContext
from spark_em.core.records import Statistics

#: R's rank tolerance: a polynomial whose norm is a smaller fraction of the linear one's is zero.
_MIN_RELATIVE_NORM = 1e-7
#: A standard deviation below this fraction of the mean is the rounding error of that mean.
_MEAN_ROUNDING_ERROR = 1e-14


def evaluate_polynomial(recurrence: Recurrence, degree: int, x: Array) -> Array:
    """Return the orthonormal polynomial of `degree` at `x`."""
    return _evaluate_unnormalized(recurrence, degree, x) / recurrence.norms[degree]


def standardize_values(recurrence: Recurrence, x: Array, centers: bool, scales: bool) -> Array:
    """Return R's scale(x, center, scale), in which a row's weight is its frequency."""
    mean = recurrence.centers[0]
    total_weight = recurrence.norms[0] ** 2
    shifted = x - mean if centers else x
    if not scales:
        return shifted
    root_mean_square = math.hypot(recurrence.norms[1], 0.0 if centers else mean)
    # Weights that sum to 1 or less are proportions, to which Bessel's correction does not apply.
    has_frequencies = total_weight > 1 and not math.isclose(total_weight, 1)
    correction = total_weight / (total_weight - 1) if has_frequencies else 1.0
    return shifted / (root_mean_square * math.sqrt(correction))


def learn_recurrence(
    text: str, degree: int, compute_argument: Callable[[Array], Array], context: FitContext
) -> Recurrence:
    """Return the recurrence of the call `text` on all rows, with one pass for each polynomial."""
    recurrence = Recurrence((), ())
    for _ in range(degree + 1):
        task = functools.partial(_sum_next_squares, recurrence, compute_argument)
        sums = context.aggregate(task)
        norm = math.sqrt(sums.squares)
        if not norm > _compute_min_norm(recurrence):
            raise DataError(f'"{text}" needs at least {degree + 1} distinct values of its argument')
        center = float(sums.moment / sums.squares)
        recurrence = Recurrence((*recurrence.centers, center), (*recurrence.norms, norm))
    return Recurrence(recurrence.centers[:-1], recurrence.norms)


def _compute_min_norm(recurrence: Recurrence) -> float:
    if len(recurrence.norms) > 1:
        return _MIN_RELATIVE_NORM * recurrence.norms[1]
    return _MEAN_ROUNDING_ERROR * abs(recurrence.centers[0]) if recurrence.centers else 0.0


def _evaluate_unnormalized(recurrence: Recurrence, degree: int, x: Array) -> Array:
    """Return norms[degree] times the polynomial, which does not need that norm."""
    previous = np.zeros(x.shape)
    unnormalized = np.ones(x.shape)
    for center, norm in zip(recurrence.centers[:degree], recurrence.norms[:degree], strict=True):
        current = unnormalized / norm
        unnormalized = (x - center) * current - norm * previous
        previous = current
    return unnormalized


def _sum_next_squares(
    recurrence: Recurrence, compute_argument: Callable[[Array], Array], block: Block
) -> Statistics:
    x = compute_argument(block.values)
    is_observed = ~np.isnan(x)
    x = x[is_observed]
    polynomial = _evaluate_unnormalized(recurrence, len(recurrence.norms), x)
    squares = block.weights[is_observed] * polynomial**2
    return Statistics(squares=squares.sum(), moment=(squares * x).sum())
