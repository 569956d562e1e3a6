"""Each column's local scale, and the variance floor that follows from it.

Everything is computed from the spacings between neighboring values. So it is proportional to the
column's unit, independent of its offset, and not inflated by a distant cluster or a sentinel value.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.errors import DataError
from spark_em.core.model import FitContext
from spark_em.families.covariance_forms import DENSE, get_form
from spark_em.families.covariance_structures import CovarianceStructure
from spark_em.families.heaps import Heaps, build_histogram, find_heaps, measure_row_weight
from spark_em.families.min_variance import MinVariance, expand_min_variance
from spark_em.families.sparsity import measure_sparse_floors

#: A floor on every variance floor, so that precisions are finite.
MIN_VARIANCE = 1e-280
#: A normal distribution's width, from -2σ to 2σ, in standard deviations.
DEVIATIONS_PER_WIDTH = 4

#: The smallest standard deviation, as a fraction of the column's narrowest width: far below that
#: of any regular optimum.
_MIN_DEVIATION_FRACTION = 1e-4
#: A smaller eigenvalue of a correlation matrix is rounding error.
_SINGULAR_EIGENVALUE = 2e-13
#: The squares of a narrower column's variances would underflow.
_MIN_WIDTH = 1e-100
#: For each column, the fraction of a sum of squares that may be rounding error: 18 epsilons.
_SUM_ROUNDING_ERROR = 4e-15
#: A window has this many spacings, so that one near tie does not set the narrowest width…
_WINDOW_SPACINGS = 8
#: …and a column has between these numbers of windows, as far as its distinct values allow.
_MIN_WINDOW_COUNT = 8
_MAX_WINDOW_COUNT = 256
#: A column with a smaller fraction of distinct values is taken to be rounded.
_MAX_DISTINCT_FRACTION = 0.75
#: Rounding to a step h adds noise of variance h² / 12, which other columns do not predict. This
#: fraction of it, or of the data's own conditional variance, leaves room for sampling error.
_MIN_CONDITIONAL_FRACTION = 0.5
#: A column with a smaller coefficient, in its standard deviations, is no part of a dependency.
_MIN_DEPENDENCY_COEFFICIENT = 1e-6


@dataclass(frozen=True, eq=False)
class Scales:
    """The scales of d columns.

    Attributes:
        widths: The range that each column's values would fill at their typical density.
        variance_floors: The smallest variance that a component may have in each column.
        rounding_variances: The variance whose peak density is that of a rounded value; zero for a
            column without ties.
        min_conditional_variances: The least that rounding leaves of each column's variance given
            the others; None if no column is rounded, or the components have no correlations.
        flat_direction_count: The number of directions in which the whole data does not vary.
        dependencies: (q, d) coefficients of the data's exact linear dependencies.
        typical_row_count: The number of observations in a row of the sample's typical weight.
        min_variances: A higher floor that is part of the model: the user's, or that of `sparsity`.
        unapplied_min_variances: That of `sparsity` for a single component, which keeps the data's
            exact covariance. It only makes the likelihood comparable with a mixture's.
    """

    widths: Array
    variance_floors: Array
    rounding_variances: Array
    min_conditional_variances: Array | None
    flat_direction_count: int
    dependencies: Array
    heaps: Heaps
    typical_row_count: float
    min_variances: Array | None
    unapplied_min_variances: Array | None

    def compute_floors(self, second_moments: Array) -> Array:
        """Return floors (k, d) that also exceed the rounding error of `second_moments`."""
        variances = get_form(second_moments).get_variances(second_moments)
        rounding_errors = _SUM_ROUNDING_ERROR * second_moments.shape[1] * variances
        return np.maximum(self.variance_floors, rounding_errors)


class _ColumnScale(NamedTuple):
    """`rounding_step` is the spacing to which the values appear to be rounded, or zero."""

    typical_width: float
    narrowest_width: float
    rounding_step: float


def measure_scales(
    context: FitContext, structure: CovarianceStructure, min_variance: MinVariance
) -> Scales:
    """Measure the columns and, if `structure` has correlations, allow for nearly collinear ones."""
    sample = context.sample
    values = sample.rows.values
    histograms = [build_histogram(column, sample.rows.weights) for column in values]
    row_weight = measure_row_weight(sample, histograms)
    observed_counts = len(sample.rows) - np.isnan(values).sum(axis=1)
    widths, narrowest_widths, steps = np.array(
        [
            _measure_column(histogram.values, observed_count)
            for histogram, observed_count in zip(histograms, observed_counts, strict=True)
        ]
    ).T
    for name, width in zip(sample.feature_names, widths, strict=True):
        if 0 < width < _MIN_WIDTH:
            raise DataError(
                f'column "{name}" varies by only {width:.1e}, too little to square; rescale it'
            )

    is_constant = widths == 0
    dependencies = np.empty((0, len(values)))
    min_conditional_variances = None
    if structure.select_form(len(values)) is DENSE:
        residual_fractions, coefficients = _measure_collinearity(values[~is_constant])
        narrowest_widths[~is_constant] *= residual_fractions
        dependencies = np.zeros((len(coefficients), len(values)))
        dependencies[:, ~is_constant] = coefficients
        if steps.any():
            deviations = np.nanstd(values, axis=1)
            is_dependent = np.abs(dependencies) * deviations > _MIN_DEPENDENCY_COEFFICIENT
            deviations[~is_constant] *= residual_fractions
            variances = np.where(is_dependent.any(axis=0), 0, np.fmin(steps**2 / 12, deviations**2))
            min_conditional_variances = _MIN_CONDITIONAL_FRACTION * variances

    # A constant column has no scale; the smallest of the others cannot distort a shared variance.
    default_width = 1.0 if is_constant.all() else narrowest_widths[~is_constant].min()
    narrowest_widths[is_constant] = default_width
    widths[is_constant] = default_width
    floors = np.maximum((_MIN_DEVIATION_FRACTION * narrowest_widths) ** 2, MIN_VARIANCE)

    min_variances = None
    if min_variance is not None:
        min_variances = np.maximum(expand_min_variance(min_variance, len(widths)), MIN_VARIANCE)
        floors = np.minimum(floors, min_variances)
    elif structure.shape != "I":  # A sphere's variance does not vanish with one column's.
        sparse_floors = measure_sparse_floors(sample.rows, histograms)
        if sparse_floors is not None:
            min_variances = np.maximum(sparse_floors, floors)
            widths = np.maximum(widths, DEVIATIONS_PER_WIDTH * np.sqrt(min_variances))
    is_applied = min_variance is not None or context.component_count > 1
    return Scales(
        widths,
        variance_floors=floors,
        rounding_variances=steps**2 / (2 * np.pi),
        min_conditional_variances=min_conditional_variances,
        flat_direction_count=int(is_constant.sum()) + len(dependencies),
        dependencies=dependencies,
        heaps=find_heaps(histograms, row_weight),
        typical_row_count=sample.typical_weight / row_weight,
        min_variances=min_variances if is_applied else None,
        unapplied_min_variances=None if is_applied else min_variances,
    )


def _measure_column(distinct: Array, observed_count: int) -> _ColumnScale:
    if len(distinct) < 2:
        return _ColumnScale(0.0, 0.0, 0.0)
    count = len(distinct)
    window = max(1, min(count // _MIN_WINDOW_COUNT, _WINDOW_SPACINGS), count // _MAX_WINDOW_COUNT)
    widths = np.sort(distinct[window:] - distinct[:-window]) * (count - 1) / window
    step = 0.0
    if count < _MAX_DISTINCT_FRACTION * observed_count:
        step = _get_lower_median(np.sort(np.diff(distinct)))
    return _ColumnScale(_get_lower_median(widths), widths[0], step)


def _get_lower_median(sorted_values: Array) -> float:
    return sorted_values[(len(sorted_values) - 1) // 2]


def _measure_collinearity(values: Array) -> tuple[Array, Array]:
    """Return each column's residual deviation given the others, as a fraction of its own.

    Two nearly equal columns, such as start and end times, need a floor below their difference.
    The second result holds the coefficients of each exact linear dependency.
    """
    d = len(values)
    complete = values[:, ~np.isnan(values).any(axis=0)]
    if d < 2 or complete.shape[1] < 2:
        return np.ones(d), np.empty((0, d))
    centered = complete - complete.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(centered, axis=1, keepdims=True)
    norms[norms == 0] = 1.0
    centered /= norms
    eigenvalues, axes = np.linalg.eigh(centered @ centered.T)
    is_regular = eigenvalues > _SINGULAR_EIGENVALUE
    inflation_factors = (axes[:, is_regular] ** 2 / eigenvalues[is_regular]).sum(axis=1)
    # With no more rows than columns, the dependencies are those of any data.
    is_dependency = ~is_regular & (complete.shape[1] > d)
    coefficients = (axes[:, is_dependency] / norms).T * np.sqrt(complete.shape[1])
    return np.maximum(inflation_factors, 1.0) ** -0.5, coefficients
