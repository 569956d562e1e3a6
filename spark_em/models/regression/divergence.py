"""Tests of whether bounds on the responses determine a finite estimate.

In γ = coefficients / σ and τ = 1 / σ the censored likelihood is concave (Olsen 1978). It has no
maximum if it never decreases along some direction (Silvapulle and Burridge 1986), which a linear
program finds, or if its maximum over all real τ is at τ ≤ 0, which a probit regression finds.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import linprog

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError
from spark_em.core.messages import format_names
from spark_em.core.model import FitContext
from spark_em.core.records import Statistics
from spark_em.families.formulas.design import Design
from spark_em.families.least_squares import (
    compute_gram_matrix,
    find_aliased_columns,
    solve_normal_equations,
)
from spark_em.kernels.intervals import compute_interval_moments

#: HiGHS's feasibility tolerance. Constraints have unit norm, and directions lie in the unit cube.
_FEASIBILITY_TOLERANCE = 1e-9
#: A smaller violation, total slack or component of a direction is the solver's error.
_MIN_SIGNIFICANT_VALUE = 1e-7
#: Each round adds this many violated constraints for each unknown, so that few rounds are needed.
_CUTS_PER_UNKNOWN = 16
#: Noise shows in the residuals of this many more exact responses than there are coefficients.
_SURPLUS_ROW_COUNT = 256
#: The largest residual of an exact fit by SVD, relative to the terms of its sum.
_ROUNDING_ERROR = 32 * np.finfo(float).eps
#: Bounds the memory of a design matrix, which may be much wider than its block.
_TILE_ROWS = 4096
#: Newton's method needs about 8 steps for a probit regression, and more only if τ tends to -∞.
_MAX_NEWTON_STEPS = 30
#: The probit regression has converged when a step gains fewer nats than this for each unit weight.
_NEWTON_TOLERANCE = 1e-12
#: If the sample's τ is this many standard errors above 0, so is that of all rows.
_SAFE_Z_SCORE = 6

type _AggregateStatistics = Callable[[Callable[[Block], Statistics]], Statistics]


@dataclass(frozen=True)
class _Cuts:
    """The most violated `constraints` (m, p + 1), with their negative `slacks`."""

    constraints: Array
    slacks: Array

    def __add__(self, other: _Cuts) -> _Cuts:
        constraints = np.vstack([self.constraints, other.constraints])
        return _select_cuts(constraints, np.append(self.slacks, other.slacks))


def _select_cuts(constraints: Array, slacks: Array) -> _Cuts:
    violated = np.flatnonzero(slacks < -_MIN_SIGNIFICANT_VALUE)
    # Rows that share their predictors give equal constraints, of which one is enough.
    _, distinct = np.unique(slacks[violated], return_index=True)
    selected = violated[distinct[: _CUTS_PER_UNKNOWN * constraints.shape[1]]]
    return _Cuts(constraints[selected], slacks[selected])


@dataclass(frozen=True, eq=False)
class DivergenceTest:
    """The rows of a regression, with whitened terms and standardized bounds.

    Attributes:
        compute_bounds: Gives the bounds (2, n) of a block's values, with NaN for no bound.
        whitening: (p, p). It maps the centered terms to ones that are orthonormal on the sample.
        coefficients, sigma: A rough estimate, by which the bounds are standardized.
        subject: The quoted columns of the response or of its bounds, for error messages.
    """

    design: Design
    compute_bounds: Callable[[Array], Array]
    whitening: Array
    coefficients: Array
    sigma: float
    subject: str

    def require_finite_estimate(self, context: FitContext) -> None:
        """Raise a DataError if the likelihood has no maximum. Ordinary data needs no pass."""
        coverage = self._measure_coverage(context.sample.rows)
        if not context.sample.is_complete and find_aliased_columns(coverage.two_sided_gram):
            coverage = context.aggregate(self._measure_coverage)
        if find_aliased_columns(coverage.two_sided_gram):
            direction = self._find_recession_direction(context, varies_sigma=False)
            if direction is not None:
                raise self._build_separation_error(direction[:-1], context.sample.rows)
        if "sigma" in context.fixed or self._has_residuals(context.sample.rows):
            return
        if self._find_recession_direction(context, varies_sigma=True) is not None:
            raise DataError(
                "σ has no estimate above 0: the predictors fit the responses exactly, or put each "
                f"mean within its bounds ({self.subject}); set sigma with fixed="
            )
        if not coverage.two_sided_count and self._has_infinite_sigma(context):
            raise DataError(
                f"σ has no finite estimate: each row has one bound from {self.subject}, and a "
                "response is no more often below a higher bound; set sigma with fixed="
            )

    def _has_residuals(self, rows: Block) -> bool:
        """Return whether no coefficients fit some exact responses up to their rounding error."""
        lower, upper = self.compute_bounds(rows.values)
        indices = np.flatnonzero(lower == upper)[: len(self.whitening) + _SURPLUS_ROW_COUNT]
        if not len(indices):
            return False
        values = rows.values[:, indices]
        matrix = self.design.build_matrix(values)
        responses = lower[indices] - self.design.compute_offsets(values)
        solution = np.linalg.lstsq((self.whitening @ matrix).T, responses)[0] @ self.whitening
        magnitudes = np.abs(lower[indices]) + np.abs(solution) @ np.abs(matrix)
        residuals = responses - solution @ matrix
        return bool(np.abs(residuals).max() > _ROUNDING_ERROR * magnitudes.max())

    def _standardize_rows(self, tile: Block) -> tuple[Array, Array]:
        """Return the whitened terms (p, n), and the bounds (2, n) as z-scores."""
        matrix = self.design.build_matrix(tile.values)
        means = self.design.compute_means(self.coefficients[None], matrix, tile.values)
        return self.whitening @ matrix, (self.compute_bounds(tile.values) - means) / self.sigma

    def _measure_coverage(self, block: Block) -> Statistics:
        def measure_tile(tile: Block) -> Statistics:
            lower, upper = self.compute_bounds(tile.values)
            is_two_sided = ~np.isnan(lower + upper)
            matrix = self.design.build_matrix(tile.values)
            return Statistics(
                two_sided_gram=compute_gram_matrix(matrix, is_two_sided.astype(float)),
                two_sided_count=is_two_sided.sum(),
            )

        first, *rest = map(measure_tile, block.split_rows(_TILE_ROWS))
        return sum(rest, first)

    def _build_constraints(self, varies_sigma: bool, tile: Block) -> Array:
        """Return a unit row a per bound, whose probability does not fall along v if a·v ≥ 0."""
        matrix, (lower, upper) = self._standardize_rows(tile)
        constraints = np.hstack([np.vstack([matrix, -lower]), np.vstack([-matrix, upper])]).T
        constraints = constraints[~np.isnan(constraints[:, -1])]
        if not varies_sigma:
            constraints[:, -1] = 0
        norms = np.linalg.norm(constraints, axis=1, keepdims=True)
        return constraints / np.where(norms > 0, norms, 1.0)

    def _sum_constraints(self, varies_sigma: bool, block: Block) -> Statistics:
        tiles = block.split_rows(_TILE_ROWS)
        sums = [self._build_constraints(varies_sigma, tile).sum(axis=0) for tile in tiles]
        return Statistics(total=np.sum(sums, axis=0))

    def _find_cuts(self, varies_sigma: bool, direction: Array, block: Block) -> _Cuts:
        cuts = _Cuts(np.empty((0, len(direction))), np.empty(0))
        for tile in block.split_rows(_TILE_ROWS):
            constraints = self._build_constraints(varies_sigma, tile)
            cuts += _select_cuts(constraints, constraints @ direction)
        return cuts

    def _find_recession_direction(self, context: FitContext, varies_sigma: bool) -> Array | None:
        """Maximize the total slack over (γ, τ) by cutting planes, first from the sample's rows."""
        sample = context.sample
        sum_constraints = functools.partial(self._sum_constraints, varies_sigma)
        # The directions with τ = 0 are excluded by then, so τ alone is a sufficient objective.
        objective = np.eye(len(self.whitening) + 1)[-1]
        if not varies_sigma:
            objective = context.aggregate(sum_constraints).total
        ranges = [(-1, 1)] * len(self.whitening) + [(0, 1 if varies_sigma else 0)]
        constraints = np.zeros((1, len(ranges)))
        options = {"primal_feasibility_tolerance": _FEASIBILITY_TOLERANCE}
        while True:
            zeros = np.zeros(len(constraints))
            result = linprog(-objective, -constraints, zeros, bounds=ranges, options=options)
            if not result.success or -result.fun < _MIN_SIGNIFICANT_VALUE:
                return None
            direction = result.x / np.abs(result.x).max()
            find_cuts = functools.partial(self._find_cuts, varies_sigma, direction)
            cuts = find_cuts(sample.rows)
            if not len(cuts.slacks) and not sample.is_complete:
                cuts = context.aggregate(find_cuts)
            if not len(cuts.slacks):
                return direction
            constraints = np.vstack([constraints, cuts.constraints])

    def _build_separation_error(self, direction: Array, rows: Block) -> DataError:
        magnitudes = np.abs(self.design.build_matrix(rows.values)).max(axis=1)
        effects = np.abs(direction @ self.whitening) * np.where(magnitudes > 0, magnitudes, 1.0)
        is_involved = effects > _MIN_SIGNIFICANT_VALUE * effects.max()
        names = format_names(itertools.compress(self.design.term_names, is_involved))
        return DataError(
            f"the coefficients of {names} have no finite estimate (separation): the rows that "
            f"they affect have {self.subject} at a limit or bounded on one side only, as when a "
            "whole level is censored; merge or remove that level or term"
        )

    def _has_infinite_sigma(self, context: FitContext) -> bool:
        """Return whether the probit estimate of τ is not positive. The sample may decide that."""

        def evaluate_sample(task: Callable[[Block], Statistics]) -> Statistics:
            return task(context.sample.rows)

        precision, error = self._estimate_precision(evaluate_sample)
        if not context.sample.is_complete and precision < _SAFE_Z_SCORE * error:
            precision, _ = self._estimate_precision(context.aggregate)
        return precision < _MIN_SIGNIFICANT_VALUE

    def _estimate_precision(self, aggregate: _AggregateStatistics) -> tuple[float, float]:
        """Return the unconstrained estimate of τ, and its standard error with unit weights."""
        estimate = np.zeros(len(self.whitening) + 1)
        for _ in range(_MAX_NEWTON_STEPS):
            stats = aggregate(functools.partial(self._compute_probit_statistics, estimate))
            [step] = solve_normal_equations(stats.information[None], stats.score[None])
            estimate = estimate + step
            if step @ stats.score < _NEWTON_TOLERANCE * stats.total_weight:
                break
        last_axis = np.eye(len(estimate))[-1:]
        variance = solve_normal_equations(stats.information[None], last_axis)[0, -1]
        return estimate[-1], np.sqrt(variance * stats.total_weight / stats.row_count)

    def _compute_probit_statistics(self, estimate: Array, block: Block) -> Statistics:
        tile_statistics = []
        for tile in block.split_rows(_TILE_ROWS):
            matrix, (lower, upper) = self._standardize_rows(tile)
            features = np.vstack([matrix, -np.nan_to_num(np.fmin(lower, upper))])
            moments = compute_interval_moments(0 * lower, 0 * upper, estimate @ features, 1.0)
            curvatures = tile.weights * np.maximum(1 - moments[2], 0)
            tile_statistics.append(
                Statistics(
                    score=features @ (tile.weights * moments[1]),
                    information=compute_gram_matrix(features, curvatures),
                    total_weight=tile.weights.sum(),
                    row_count=len(tile),
                )
            )
        return sum(tile_statistics[1:], tile_statistics[0])
