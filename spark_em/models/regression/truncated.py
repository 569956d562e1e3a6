"""Truncated normal regression: a row is in the data only if its response lies within limits.

The latent variables are the rows that were not observed. Plain EM imputes 1/P - 1 of them for each
row of probability P, and converges very slowly where P is small. So the M step is the one Newton
step of Lange's (1995) EM gradient algorithm, with the unobserved rows' information subtracted. It
is taken in the natural parameters, coefficients / σ² and 1 / σ², where the likelihood is concave.

Statistics, besides those of `base`: the information matrix in those parameters, which is the
covariance of x z and z² / 2 within the limits. Its blocks are `coefficient_information`,
`cross_information` and `precision_information`.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
lazy from scipy.special import log_ndtr, ndtri_exp

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field
from spark_em.core.model import FitContext, FitOptions
from spark_em.core.records import Params, Statistics
from spark_em.core.validation import ValidationErrors
from spark_em.families.formulas.parsing import parse_formula
from spark_em.families.least_squares import compute_gram_matrix
from spark_em.families.quantiles import draw_open_uniforms
from spark_em.kernels.intervals import compute_interval_moments
from spark_em.kernels.products import compute_weighted_sums
from spark_em.models.regression.base import (
    BoundLimitedRegression,
    LimitedRegression,
    PreparedLimitedRegression,
)
from spark_em.models.regression.limits import POSITIVE_HINT
from spark_em.models.regression.space import RegressionSpace

# Thresholds on σ, relative to the standard deviation of the responses.
#: An estimate above this has diverged: within the limits, such a normal is an exponential.
_MAX_ESTIMATED_SIGMA = 300
#: The cap of an M step. It is higher, so that divergence is detected.
_MAX_SIGMA = 1.01 * _MAX_ESTIMATED_SIGMA
#: The cap of an extrapolation. It is higher still, so that no result of an M step is rejected.
_MAX_EXTRAPOLATED_SIGMA = 1.02 * _MAX_ESTIMATED_SIGMA

#: One step removes at most this fraction of the precision, so that σ at most doubles.
_MAX_PRECISION_DECREASE = 0.75
#: The relative floor of a Schur complement. It is a difference, so it can round below 0.
_MIN_INFORMATION_FRACTION = 1e-14


@dataclass(frozen=True)
class TruncatedRegression(LimitedRegression):
    """Regression on data from which the rows beyond some limits are absent.

    Parameters: `coefficients`, which `fit.terms` names, and `sigma`, both before truncation.

    Args:
        formula: Such as "y ~ a + b". "y ~ 1" is a truncated normal.
        lower, upper: Numbers, or columns that hold each row's limit, with null for no limit.
        log: Whether to model the logarithm of the response. The limits stay on the data's scale.
    """

    kind: ClassVar[str] = "truncated-regression"
    outputs: ClassVar[tuple[str, ...]] = ("prediction", "log_density")

    def __post_init__(self) -> None:
        super().__post_init__()
        if parse_formula(self.formula).response is None:
            raise SettingError(f'the formula "{self.formula}" needs a response, as in "y ~ x"')

    def bind(self, fields: tuple[Field, ...]) -> BoundTruncatedRegression:
        return BoundTruncatedRegression(self._bind_design(fields), self._bind_limits(fields))


class BoundTruncatedRegression(BoundLimitedRegression):
    def check(self, block: Block, errors: ValidationErrors) -> None:
        super().check(block, errors)
        responses = self.design.compute_responses(block.values)
        if not errors.occurrences:  # An invalid limit would be reported twice.
            lower, upper = self.limits.read_limits(block.values)
            is_invalid = (responses < lower) | (responses > upper) | (lower == upper)
            hint = "a truncated response must lie within its limits, and they must differ"
            self._add_response_errors(errors, responses, is_invalid, hint)
        if self.limits.is_logarithmic:
            self._add_response_errors(errors, responses, responses <= 0, POSITIVE_HINT)

    def _evaluate_rows(
        self, values: Array, means: Array, sigma: float
    ) -> tuple[Array, Array, Array]:
        """Return each row's z, its log-likelihood, and the moments of z within its limits.

        The first two are NaN without a response. The moments (4, n) are the mean, and the central
        moments 2 to 4.
        """
        responses = self.limits.to_model_scale(self.design.compute_responses(values))
        lower, upper = self.limits.to_model_scale(self.limits.read_limits(values))
        moments = compute_interval_moments(lower, upper, means, sigma)
        z = (responses - means) / sigma
        log_likelihoods = -0.5 * z * z - moments[0] - np.log(np.sqrt(2 * np.pi) * sigma)
        if self.limits.is_logarithmic:
            log_likelihoods -= responses
        return z, log_likelihoods, moments[1:]

    def _score_responses(self, values: Array, means: Array, sigma: float) -> dict[str, Array]:
        _, log_likelihoods, _ = self._evaluate_rows(values, means, sigma)
        return {"log_density": np.nan_to_num(log_likelihoods)}

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        """Draw by inverse transform, reflected into the lower tail, where log Φ is accurate."""
        means = self._compute_means(params, self.design.build_matrix(rows.values), rows.values)
        limits = self.limits.to_model_scale(self.limits.read_limits(rows.values))
        z_limits = (limits - means) / params.sigma
        lower = np.fmax(z_limits[0], -np.inf)
        upper = np.fmin(z_limits[1], np.inf)
        signs = np.where(lower > -upper, -1.0, 1.0)
        log_cdf_lower, log_cdf_upper = log_ndtr(np.sort([signs * lower, signs * upper], axis=0))
        uniforms = draw_open_uniforms(rng, (len(rows),))
        cdf_fractions = uniforms + (1 - uniforms) * np.exp(log_cdf_lower - log_cdf_upper)
        z = ndtri_exp(log_cdf_upper + np.log(cdf_fractions))
        responses = self.limits.to_data_scale(means + params.sigma * signs * z)
        self.design.set_responses(rows.values, self.limits.clip_responses(responses, rows.values))

    def prepare(self, context: FitContext) -> PreparedTruncatedRegression:
        return PreparedTruncatedRegression.from_bound_model(self, context)


class PreparedTruncatedRegression(BoundTruncatedRegression, PreparedLimitedRegression):
    @property
    def fit_options(self) -> FitOptions:
        return FitOptions(needs_backtracking=True)

    def constraints(self, width: int) -> RegressionSpace:
        if self.has_fixed_sigma:
            return RegressionSpace(self.directions)
        return RegressionSpace(self.directions, _MAX_EXTRAPOLATED_SIGMA * self.response_scale)

    def _compute_tile_statistics(
        self, tile: Block, design_matrix: Array, means: Array, sigma: float
    ) -> Statistics:
        z, log_likelihoods, moments = self._evaluate_rows(tile.values, means, sigma)
        z_mean, z_variance, third_moment, fourth_moment = moments
        weights = tile.weights
        if tile.has_missing:
            weights = np.where(np.isnan(z), 0.0, weights)
            z = np.nan_to_num(z)
            log_likelihoods = np.nan_to_num(log_likelihoods)

        # The covariance of z with z² / 2, and the variance of z² / 2.
        cross_covariance = z_mean * z_variance + third_moment / 2
        square_variance = (
            z_mean * (z_mean * z_variance + third_moment)
            + (fourth_moment - z_variance * z_variance) / 4
        )
        sums = compute_weighted_sums(weights * [z - z_mean, cross_covariance], design_matrix)
        return Statistics(
            log_likelihood=(weights * log_likelihoods).sum(),
            coefficient_score=sums[0, :-1],
            log_sigma_score=(weights * ((z - z_mean) * (z + z_mean) - z_variance)).sum(),
            coefficient_information=compute_gram_matrix(design_matrix, weights * z_variance),
            cross_information=sums[1, :-1],
            precision_information=(weights * square_variance).sum(),
        )

    def m_step(self, stats: Statistics, params: Params) -> Params:
        """Multiply the density by exp(step·x z + decrease z² / 2), with Newton's step and decrease.

        The equations are solved by eliminating the coefficients.
        """
        information = stats.coefficient_information
        uncoupled_step = self._solve_coefficient_step(information, stats.coefficient_score)
        coupling = self._solve_coefficient_step(information, stats.cross_information)
        decrease = 0.0
        if not self.has_fixed_sigma:
            decrease = self._solve_precision_decrease(stats, params, uncoupled_step, coupling)
        step = uncoupled_step - decrease * coupling
        return self._apply_step(params, step / (1 - decrease), (1 - decrease) ** -0.5)

    def _solve_precision_decrease(
        self, stats: Statistics, params: Params, uncoupled_step: Array, coupling: Array
    ) -> float:
        """Return the fraction by which 1 / σ² decreases, within its caps."""
        schur_complement = max(
            stats.precision_information - coupling @ stats.cross_information,
            _MIN_INFORMATION_FRACTION * stats.precision_information,
        )
        score = stats.log_sigma_score / 2 - uncoupled_step @ stats.cross_information
        decrease_at_max_sigma = 1 - (params.sigma / (_MAX_SIGMA * self.response_scale)) ** 2
        return min(score / schur_complement, _MAX_PRECISION_DECREASE, max(decrease_at_max_sigma, 0))

    def verify_estimate(self, params: Params) -> None:
        super().verify_estimate(params)
        if not self.has_fixed_sigma and params.sigma > _MAX_ESTIMATED_SIGMA * self.response_scale:
            raise DataError(
                f"σ has no finite estimate: within its limits {self.response_label} decays more "
                "slowly than any normal distribution. Try log=True, or set sigma with fixed="
            )
