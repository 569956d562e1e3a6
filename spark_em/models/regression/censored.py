"""Censored normal regression: each response is known to lie between two bounds.

The latent variable is the response itself. The E step computes its mean and variance within the
bounds, and the M step is least squares on those.

Statistics, besides those of `base`: `total_weight`, and `gram`, Σ x xᵀ.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field
from spark_em.core.model import FitContext
from spark_em.core.records import Params, Statistics
from spark_em.core.validation import ValidationErrors
from spark_em.families.formulas.parsing import parse_formula
from spark_em.families.least_squares import compute_gram_matrix
from spark_em.kernels.intervals import compute_interval_moments
from spark_em.kernels.products import compute_weighted_sums
from spark_em.models.regression.base import (
    BoundLimitedRegression,
    LimitedRegression,
    PreparedLimitedRegression,
)
from spark_em.models.regression.limits import POSITIVE_HINT

#: The floor of the new σ² over the old. The ratio is 1 minus a sum, so it can round below 0.
_MIN_VARIANCE_RATIO = 1e-12


@dataclass(frozen=True)
class CensoredRegression(LimitedRegression):
    """Regression on a response that is left-, right- or interval-censored.

    Parameters: `coefficients`, which `fit.terms` names, and `sigma`.

    Args:
        formula: "~ a + b", where `lower` and `upper` are columns that bound each response: equal
            if it is known exactly, and null where there is no bound. Or "y ~ a + b", where they
            are limits, and a y at or beyond a limit is censored there. "~ 1" is a censored normal.
        lower, upper: Columns or, if the formula has a response, also numbers.
        log: Whether to model the logarithm of the response. The bounds stay on the data's scale.
    """

    kind: ClassVar[str] = "censored-regression"
    outputs: ClassVar[tuple[str, ...]] = ("prediction", "expected", "log_density")

    def __post_init__(self) -> None:
        super().__post_init__()
        has_bound_columns = isinstance(self.lower, str) and isinstance(self.upper, str)
        if parse_formula(self.formula).response is None and not has_bound_columns:
            raise SettingError(
                'a formula without a response needs the columns of both bounds, as lower="lo", '
                'upper="hi"'
            )

    def bind(self, fields: tuple[Field, ...]) -> BoundCensoredRegression:
        return BoundCensoredRegression(self._bind_design(fields), self._bind_limits(fields))


class BoundCensoredRegression(BoundLimitedRegression):
    def check(self, block: Block, errors: ValidationErrors) -> None:
        super().check(block, errors)
        if self.limits.is_logarithmic and self.design.response is not None:
            responses = self.design.compute_responses(block.values)
            lower, _ = self.limits.read_limits(block.values)
            is_invalid = (responses <= 0) & ~(lower > 0)
            hint = f"{POSITIVE_HINT}, or censored"
            self._add_response_errors(errors, responses, is_invalid, hint)

    def compute_bounds(self, values: Array) -> Array:
        if self.design.response is None:
            return self.limits.to_model_scale(self.limits.read_limits(values))
        return super().compute_bounds(values)

    def _compute_posterior(self, values: Array, means: Array, sigma: float) -> Array:
        """Return (3, n): each row's log-likelihood, and the mean and the variance of its z."""
        lower, upper = self.compute_bounds(values)
        moments = compute_interval_moments(lower, upper, means, sigma)
        log_jacobians = np.log(sigma) + lower if self.limits.is_logarithmic else np.log(sigma)
        moments[0] -= np.where(lower == upper, log_jacobians, 0)
        return moments[:3]

    def _score_responses(self, values: Array, means: Array, sigma: float) -> dict[str, Array]:
        log_likelihoods, z_means, _ = self._compute_posterior(values, means, sigma)
        if self.limits.is_logarithmic:
            expected = self._compute_log_normal_means(values, means, sigma)
        else:
            expected = means + sigma * z_means
        return {"expected": expected, "log_density": log_likelihoods}

    def _compute_log_normal_means(self, values: Array, means: Array, sigma: float) -> Array:
        """Return E exp(y) within the bounds, from their probability with the mean shifted by σ²."""
        lower, upper = self.compute_bounds(values)
        shifted_log_masses = compute_interval_moments(lower, upper, means + sigma**2, sigma)[0]
        log_masses = compute_interval_moments(lower, upper, means, sigma)[0]
        return np.exp(means + sigma**2 / 2 + shifted_log_masses - log_masses)

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        """Draw censored responses or, since bounds do not define the censoring, equal bounds."""
        means = self._compute_means(params, self.design.build_matrix(rows.values), rows.values)
        responses = self.limits.to_data_scale(rng.normal(means, params.sigma))
        if self.design.response is None:
            rows.values[list(self.limits.value_indices.values())] = responses
        else:
            censored = self.limits.clip_responses(responses, rows.values)
            self.design.set_responses(rows.values, censored)

    def prepare(self, context: FitContext) -> PreparedCensoredRegression:
        bound_counts = self._count_finite_bounds(context.sample.rows).counts
        if not bound_counts.all():
            bound_counts = context.aggregate(self._count_finite_bounds).counts
        if not bound_counts.all() and "coefficients" not in context.fixed:
            _, upper_count = bound_counts
            side = "lower" if upper_count else "upper"
            raise DataError(
                f"no response has a finite {side} bound ({self.response_label}), so the mean has "
                "no finite estimate"
            )
        return PreparedCensoredRegression.from_bound_model(self, context)

    def _count_finite_bounds(self, block: Block) -> Statistics:
        return Statistics(counts=(~np.isnan(self.compute_bounds(block.values))).sum(axis=1))


class PreparedCensoredRegression(BoundCensoredRegression, PreparedLimitedRegression):
    def _compute_tile_statistics(
        self, tile: Block, design_matrix: Array, means: Array, sigma: float
    ) -> Statistics:
        log_likelihoods, z_means, z_variances = self._compute_posterior(tile.values, means, sigma)
        weights = tile.weights
        total_weight = weights.sum()
        weighted_sums = compute_weighted_sums((weights * z_means)[None], design_matrix)
        return Statistics(
            log_likelihood=(weights * log_likelihoods).sum(),
            total_weight=total_weight,
            gram=compute_gram_matrix(design_matrix, weights),
            coefficient_score=weighted_sums[0, :-1],
            log_sigma_score=(weights * (z_means * z_means + z_variances)).sum() - total_weight,
        )

    def m_step(self, stats: Statistics, params: Params) -> Params:
        step = self._solve_coefficient_step(stats.gram, stats.coefficient_score)
        explained_squares = step @ stats.coefficient_score
        variance_ratio = 1 + (stats.log_sigma_score - explained_squares) / stats.total_weight
        return self._apply_step(params, step, np.sqrt(max(variance_ratio, _MIN_VARIANCE_RATIO)))
