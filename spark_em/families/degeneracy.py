"""Which normal components are narrower than their rows can show, and what they gain by it.

A component is credited only with the likelihood that it has at a variance that the data supports.
The rest is its spurious gain. There are two limits:

- Resolution. A heap stands for an interval, whose probability cannot exceed one; see `heaps`.
- Chance. Any data has a few rows near some hyperplane. A narrow component that has too few rows to
  rule that out gets a few pseudo-rows of the pooled covariance.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params
from spark_em.families.conjugate_prior import ResolvedPrior
from spark_em.families.covariance_forms import DENSE, get_form, get_precisions, get_whitening
from spark_em.families.covariance_structures import pool_covariances
from spark_em.families.min_variance import compute_deviances
from spark_em.families.scales import Scales
from spark_em.kernels.cholesky import is_above_floor
from spark_em.kernels.degeneracy import count_background_rows

#: A variance below this multiple of its floor counts as collapsed; the margin allows for rounding.
_COLLAPSE_FLOOR_MULTIPLE = 2
#: A component is narrow if in some direction it has this fraction of the pooled standard deviation.
_MAX_NARROW_RATIO = 1 / 3
#: A variance about a hyperplane through p rows needs p + 1. This multiple of that is enough.
_MIN_ROW_MULTIPLE = 3
#: The log likelihood ratio that a narrow component needs, over the log count of hyperplanes. Of 188
#: narrow optima in normal noise of 1 to 8 columns, all but two were below this.
_MIN_EVIDENCE_MULTIPLE = 2
#: With fewer rows than this for each column, even the pooled correlations are unreliable.
_MIN_POOLED_ROWS_PER_COLUMN = 2
#: A collapse costs this many times log n nats, which settles near ties in favor of a regular fit.
_COLLAPSE_PENALTY = 2
#: A sound component is reported if it is this narrow, since it resembles a point mass.
_MAX_POINT_MASS_RATIO = 1e-4
#: A component is reported as being on a heap below this fraction of the heap's smallest variance,
#: and of the column's own. It then has over nine tenths of its rows there.
_MAX_HEAP_VARIANCE_FRACTION = 0.5


class NarrowComponent(NamedTuple):
    """A component to report.

    Attributes:
        deviation_ratio: The smallest ratio of its standard deviation to the pooled one.
        has_few_rows: Whether it may be narrow by chance.
        is_on_rounded_value: Whether it sits on one rounded value of one of `columns`.
    """

    component: int
    columns: list[str]
    deviation_ratio: float
    is_collapsed: bool
    has_few_rows: bool
    is_on_rounded_value: bool


@dataclass(frozen=True, eq=False)
class NormalDegeneracy:
    """`families.capabilities.Degeneracy` for `means` and `covariances`.

    In its private methods, `counts` (r, k) are the observations of each component of r runs.

    Attributes:
        is_bounded: Whether the user has fixed or bounded the covariances, so none is degenerate.
    """

    scales: Scales
    feature_names: Sequence[str]
    is_bounded: bool
    prior: ResolvedPrior | None

    def count_exact_rows(self, params: Params) -> int:
        """Return the number of rows that a component can fit with no variance in some direction."""
        return params.covariances.shape[1]

    def get_marginal_variances(self, params: Params) -> Array:
        """Return the variances (r k, d) of each component's values."""
        return get_form(params.covariances).get_variances(params.covariances)

    def count_background_rows(self, params: Params, counts: Array, is_selected: Mask) -> Array:
        """Return how many rows of wider components lie within each selected component."""
        means = np.ascontiguousarray(params.means)
        return count_background_rows(means, *get_whitening(params), counts, is_selected)

    def find_collapsed_components(self, params: Params) -> Mask:
        """Return which components are at the floor in a direction in which the data varies."""
        if self.is_bounded:
            return np.zeros(len(params.covariances), bool)
        return self._count_collapsed_directions(params) > 0

    def compute_spurious_gains(self, params: Params, row_counts: Array) -> Array:
        """Return the nats that each component, of `row_counts` typical rows, owes to degeneracy."""
        if self.is_bounded:
            return np.zeros(row_counts.shape)
        counts = np.atleast_2d(row_counts) * self.scales.typical_row_count
        collapsed_counts = self._count_collapsed_directions(params)
        unexplained_counts = collapsed_counts
        is_collapsed = (collapsed_counts > 0).reshape(counts.shape)
        pooled = _pool_within_runs(params.covariances, counts)
        is_regularized = self._find_chance_components(params, counts, pooled)

        row_gains = np.zeros(counts.size)
        variances = self.get_marginal_variances(params)
        heap_indices = self.scales.heaps.find_indices(params.means, variances)
        if heap_indices.max() >= 0:
            row_gains = self._compute_heap_gains(variances, heap_indices, counts.ravel())
            is_explained = (heap_indices >= 0) & self._find_floored_columns(variances)
            unexplained_counts = collapsed_counts - is_explained.sum(axis=1)
        if self.scales.min_conditional_variances is not None:
            deficits = self._compute_conditional_deficits(params, heap_indices)
            row_gains = np.fmax(row_gains, 0.5 * np.log(deficits.max(axis=1, initial=1)))
        # What remains is a collapse along an oblique direction, or onto fewer rows than a heap.
        is_regularized |= (unexplained_counts > 0).reshape(counts.shape)
        if is_regularized.any():
            regularized_gains = self._compute_regularized_gains(params, counts, pooled)
            # A row's squared distance is zero along a collapsed direction, and one along any other.
            regularized_gains += 0.5 * np.maximum(collapsed_counts, 0)
            row_gains = np.fmax(row_gains, np.where(is_regularized.ravel(), regularized_gains, 0))
        if (floors := self.scales.unapplied_min_variances) is not None:
            row_gains = np.fmax(row_gains, self._compute_floor_gains(params, floors))

        gains = counts * row_gains.reshape(counts.shape)
        if is_collapsed.any():
            gains += is_collapsed * _COLLAPSE_PENALTY * np.log1p(counts.sum(axis=1, keepdims=True))
        return gains.reshape(row_counts.shape) / self.scales.typical_row_count

    def find_narrow_components(
        self, params: Params, proportions: Array, sample_size: float
    ) -> list[NarrowComponent]:
        """Return the components that have a spurious gain or resemble a point mass."""
        if self.is_bounded:
            return []
        is_collapsed = self.find_collapsed_components(params)
        has_few_rows = np.zeros(len(proportions), bool)
        if np.isfinite(sample_size):
            counts = sample_size * proportions[None]
            pooled = _pool_within_runs(params.covariances, counts)
            has_few_rows = self._find_chance_components(params, counts, pooled)[0]
        is_on_heap, is_rounded = self._find_heap_columns(params, proportions)

        ratios = _compute_deviation_ratios(params, proportions)
        is_suspect = is_collapsed | has_few_rows
        limits = np.where(is_suspect, _MAX_NARROW_RATIO, _MAX_POINT_MASS_RATIO)
        # The conditional ratios detect an oblique direction. The first test to hold names columns.
        is_named = is_on_heap
        for is_narrow in (*(ratios < limits[:, None]), is_suspect[:, None]):
            is_named = np.where(is_named.any(axis=1, keepdims=True), is_named, is_narrow)
        return [
            NarrowComponent(
                index,
                list(itertools.compress(self.feature_names, is_named[index])),
                float(ratios[:, index].min()),
                bool(is_collapsed[index]),
                bool(has_few_rows[index]),
                bool(is_rounded[index].any()),
            )
            for index in np.flatnonzero(is_named.any(axis=1)).tolist()
        ]

    # Collapse.

    def _count_collapsed_directions(self, params: Params) -> Integers:
        covariances = params.covariances
        thresholds = _COLLAPSE_FLOOR_MULTIPLE * self.scales.compute_floors(covariances)
        floored_counts = get_form(covariances).count_directions_below(covariances, thresholds)
        return floored_counts - self.scales.flat_direction_count

    def _find_floored_columns(self, variances: Array) -> Mask:
        return variances <= _COLLAPSE_FLOOR_MULTIPLE * self.scales.variance_floors

    # Resolution.

    def _compute_heap_gains(self, variances: Array, heap_indices: Integers, counts: Array) -> Array:
        """Return the nats a row that are lost when `variances` are raised to those of the heaps.

        On a rounded value, the rows also count as spread over its interval. That costs up to half
        a nat, so a point mass for each value of a grid loses to a smooth fit.
        """
        heaps = self.scales.heaps
        is_on_heap = heap_indices >= 0
        raised = np.where(is_on_heap, heaps.min_variances[heap_indices], variances)
        scatters = np.where(self._find_floored_columns(variances), 0.0, variances)
        if self.prior is not None:
            prior_squares = get_form(self.prior.scale).get_variances(self.prior.scale)
            scatters = np.maximum(scatters - prior_squares / np.maximum(counts, TINY)[:, None], 0)
        raised_scatters = np.where(is_on_heap & heaps.is_rounded[heap_indices], raised, scatters)
        deviances = np.log(raised / variances) + raised_scatters / raised - scatters / variances
        flat_deviances = self._compute_flat_deviances(variances, raised)
        return 0.5 * np.maximum(deviances.sum(axis=1) - flat_deviances, 0)

    def _compute_flat_deviances(self, variances: Array, raised: Array) -> Array | float:
        """Return the part of Σ log(`raised` / `variances`) along the data's linear dependencies.

        All components are at the floor there, so none gains on another.
        """
        normals = self.scales.dependencies
        if not len(normals):
            return 0.0
        before, after = (
            np.linalg.slogdet((normals * diagonals[:, None]) @ normals.T).logabsdet
            for diagonals in (variances, raised)
        )
        return after - before

    def _compute_conditional_deficits(self, params: Params, heap_indices: Integers) -> Array:
        """Return `min_conditional_variances` over each column's variance given the others.

        Above one, a component predicts the rounded value itself, as if it sat on it. That pairs
        the values of an indicator with unrelated clusters. A column on a heap has been counted.
        """
        assert self.scales.min_conditional_variances is not None
        precisions = (get_whitening(params).factors ** 2).sum(axis=1)
        return np.where(heap_indices < 0, self.scales.min_conditional_variances * precisions, 0)

    def _find_heap_columns(self, params: Params, proportions: Array) -> tuple[Mask, Mask]:
        """Return where (k, d) a component sits on one value, and where that is a rounded one."""
        heaps = self.scales.heaps
        variances = self.get_marginal_variances(params)
        indices = heaps.find_indices(params.means, variances)
        is_on_heap = indices >= 0
        is_rounded = is_on_heap.copy()
        if is_on_heap.any():
            deviations = params.means - proportions @ params.means
            column_variances = proportions @ (variances + deviations**2)
            limits = np.minimum(heaps.min_variances[indices], column_variances)
            is_on_heap &= variances < _MAX_HEAP_VARIANCE_FRACTION * limits
            is_rounded = is_on_heap & heaps.is_rounded[indices]
        if self.scales.min_conditional_variances is not None:
            is_predicted = self._compute_conditional_deficits(params, indices) > 1
            return is_on_heap | is_predicted, is_rounded | is_predicted
        return is_on_heap, is_rounded

    def _compute_floor_gains(self, params: Params, floors: Array) -> Array:
        """Return the nats a row that `floors` (d,) would cost."""
        covariances = params.covariances
        floored = get_form(covariances).apply_floors(
            covariances, np.tile(floors, (len(covariances), 1))
        )
        # Along a dependency the scatter is zero, not the floor that `covariances` have.
        regular_count = len(floors) - len(self.scales.dependencies)
        deviances = get_whitening(params).log_determinants + regular_count
        return 0.5 * (compute_deviances(floored, covariances) - deviances)

    # Chance.

    def _find_chance_components(self, params: Params, counts: Array, pooled: Array) -> Mask:
        """Return which components are narrow, and have too few rows to show it.

        That is so with under 3 (p + 1) rows, or if they do not stand out from the background: their
        Poisson likelihood ratio is small for the number of hyperplanes through p of the rows.
        """
        covariances = params.covariances
        runs = covariances.reshape(*counts.shape, *covariances.shape[1:])
        excess = (runs - _MAX_NARROW_RATIO**2 * pooled[:, None]).reshape(covariances.shape)
        is_narrow = ~_are_positive_definite(excess).reshape(counts.shape)
        if not is_narrow.any():
            return is_narrow
        exact_count = self.count_exact_rows(params)
        backgrounds = self.count_background_rows(params, counts, is_narrow) + TINY**0.5
        signals = np.maximum(counts - exact_count, 0)
        log_ratios = (signals + backgrounds) * np.log1p(signals / backgrounds) - signals
        totals = counts.sum(axis=1, keepdims=True)
        log_hyperplane_counts = exact_count * (1 + np.log1p(totals / exact_count))
        has_few_rows = counts < _MIN_ROW_MULTIPLE * (exact_count + 1)
        return is_narrow & (
            has_few_rows | (log_ratios < _MIN_EVIDENCE_MULTIPLE * log_hyperplane_counts)
        )

    def _compute_regularized_gains(self, params: Params, counts: Array, pooled: Array) -> Array:
        """Return the nats a row that are lost to p + 2 pseudo-rows and to the columns' rounding."""
        covariances = params.covariances
        form = get_form(covariances)
        runs = covariances.reshape(*counts.shape, *covariances.shape[1:])
        fractions = (counts / (counts + self.count_exact_rows(params) + 2))[:, :, None, None]
        regularized = (fractions * runs + (1 - fractions) * pooled[:, None]).reshape(
            covariances.shape
        )
        rounding = self.scales.rounding_variances[None]
        regularized += form.from_variances(rounding)
        floors = self.scales.variance_floors[None]
        log_ratios = (
            form.compute_whitening(regularized).log_determinants
            - get_whitening(params).log_determinants
            - self._compute_flat_deviances(floors, floors + rounding)
        )
        return 0.5 * log_ratios


@dataclass(frozen=True, eq=False)
class ResidualDegeneracy(NormalDegeneracy):
    """For components whose diagonal `covariances` are those of residuals, from terms or factors.

    The parameters also hold the `marginal_variances` (k, d) of the values themselves.

    Attributes:
        term_count: The number of coefficients of one column, including its mean.
    """

    term_count: int

    def count_exact_rows(self, params: Params) -> int:
        return self.term_count

    def get_marginal_variances(self, params: Params) -> Array:
        return params.marginal_variances


def _pool_within_runs(covariances: Array, counts: Array) -> Array:
    """Return the pooled covariance of each of r runs, for `counts` (r, k)."""
    form = get_form(covariances)
    totals = counts.sum(axis=1, keepdims=True)
    pooled = (counts / totals)[:, None] @ covariances.reshape(*counts.shape, -1)
    pooled = pooled.reshape(-1, *covariances.shape[1:])
    has_few_rows = totals[:, :, None] < _MIN_POOLED_ROWS_PER_COLUMN * covariances.shape[1]
    if form is DENSE and has_few_rows.any():
        return np.where(has_few_rows, form.from_variances(form.get_variances(pooled)), pooled)
    return pooled


def _are_positive_definite(matrices: Array) -> Mask:
    if get_form(matrices) is DENSE:
        return is_above_floor(matrices, np.zeros(matrices.shape[:2]))
    return matrices[:, 0].min(axis=1) > 0


def _compute_deviation_ratios(params: Params, proportions: Array) -> Array:
    """Return (2, k, d) standard deviations over the pooled ones: alone, and given the others."""
    covariances = params.covariances
    form = get_form(covariances)
    pooled = Params(covariances=pool_covariances(covariances, proportions))
    marginal = form.get_variances(covariances) / form.get_variances(pooled.covariances)
    pooled_precisions = form.get_variances(get_precisions(pooled))
    conditional = pooled_precisions / form.get_variances(get_precisions(params))
    return np.sqrt([marginal, conditional])
