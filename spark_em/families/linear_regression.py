"""Linear regression with normal errors. The M step is weighted least squares.

Statistics, over the rows that have a response, with residuals r from the coefficients that the E
step used: `observed_counts` Σγ, `grams` Σγxxᵀ, `cross_products` Σγxr and `squares` Σγr².
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block
from spark_em.core.capabilities import Conditioning
from spark_em.core.constraints import Positive, Real
from spark_em.core.errors import SettingError
from spark_em.core.fields import Field
from spark_em.core.model import FitContext
from spark_em.core.probabilities import divide_by_weights
from spark_em.core.records import Params, Statistics
from spark_em.core.schema import ColumnUsage, KnownSchema, Schema
from spark_em.core.settings import declare_setting
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.core.validation import ValidationErrors
from spark_em.families.base import (
    BoundFamily,
    Family,
    Features,
    GetProportions,
    Totals,
    gather_statistics,
)
from spark_em.families.continuous import (
    ContinuousFamily,
    LocationScaleSpace,
    bind_normal,
    prepare_normal,
    with_variance_floors,
)
from spark_em.families.formulas.design import Design
from spark_em.families.formulas.parsing import parse_formula
from spark_em.families.least_squares import add_gram_matrices, solve_normal_equations
from spark_em.families.regression_degeneracy import RegressionDegeneracy
from spark_em.families.scales import DEVIATIONS_PER_WIDTH
from spark_em.families.sort_keys import round_sort_keys
from spark_em.kernels.products import compute_weighted_sums

#: Residuals may vary far less than the responses, so their floor is this fraction of the usual,
#: or the fraction of the variance that least squares leaves if that is smaller…
_RESIDUAL_FLOOR_FRACTION = 1e-8
#: …but not below the rounding error of a residual, relative to the largest response.
_RESIDUAL_ROUNDING_ERROR = 1e-13
#: A smaller fraction of the previous sum of squares is lost to cancellation.
_MIN_SQUARES_FRACTION = 1e-12
#: Clustering gives the predictors half the scale of the residuals, which separate the components.
_PREDICTOR_VARIANCE_FACTOR = 4


@dataclass(frozen=True)
class LinearRegression(Family):
    """A response given predictors. Parameters: `coefficients` (k, p) and `sigmas` (k,).

    Args:
        formula: Such as "y ~ x + group". `fit.terms` names the coefficients.
    """

    kind: ClassVar[str] = "linear-regression"

    formula: str = declare_setting("such as y ~ x + group", "")

    def __post_init__(self) -> None:
        if parse_formula(self.formula).response is None:
            raise SettingError(f'the formula "{self.formula}" needs a response, as in "y ~ x"')

    @property
    def predictors(self) -> Sequence[str]:
        return parse_formula(self.formula).predictors

    def describe_columns(self) -> ColumnUsage:
        return parse_formula(self.formula).describe_columns()

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        return parse_formula(self.formula, schema.names).select_fields(schema)

    def bind(self, fields: tuple[Field, ...]) -> BoundLinearRegression:
        schema = KnownSchema(fields)
        design = parse_formula(self.formula, schema.names).build_design(schema, fields)
        return BoundLinearRegression(self, fields, design)


class _Cache(NamedTuple):
    """The design `matrix` (p, n), and `residuals` (k, n) that are zero without a response."""

    matrix: Array
    residuals: Array
    has_response: Mask


@dataclass(frozen=True, eq=False)
class BoundLinearRegression(BoundFamily[_Cache]):
    design: Design

    @property
    def conditioning(self) -> Conditioning:
        predictors = tuple(self.design.predictor_indices)
        return Conditioning(
            predictors, self.design.term_names, bool(predictors), design_states=self.design.states
        )

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        coefficients = Real((component_count, len(self.design.term_names)))
        sigmas = Positive((component_count,))
        return ParameterSpace({"coefficients": coefficients, "sigmas": sigmas})

    def check(self, block: Block, errors: ValidationErrors) -> None:
        self.design.check(block, errors)

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> _Cache:
        matrix = self.design.build_matrix(tile.values)
        responses = self.design.compute_responses(tile.values)
        has_response = ~np.isnan(responses)
        means = self.design.compute_means(params.coefficients, matrix, tile.values)
        residuals = np.subtract(responses, means, out=means)
        log_normalizers = np.log(np.sqrt(2 * np.pi) * params.sigmas)[:, None]
        if tile.has_missing:
            residuals[:, ~has_response] = 0
            log_normalizers = np.where(has_response, log_normalizers, 0.0)
        np.square(residuals, out=out)
        out *= -0.5 / params.sigmas[:, None] ** 2
        out += offsets[:, None] - log_normalizers
        return _Cache(matrix, residuals, has_response)

    def create_statistics(self, params: Params) -> Totals:
        k, p = params.coefficients.shape
        return {
            "counts": np.zeros(k),
            "observed_counts": np.zeros(k),
            "squares": np.zeros(k),
            "grams": np.zeros((k, p, p)),
            "cross_products": np.zeros((k, p)),
        }

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: _Cache, weights: Array, totals: Totals
    ) -> None:
        totals["counts"] += weights.sum(axis=1)
        if tile.has_missing:
            weights = np.where(cache.has_response, weights, 0.0)
        weighted_residuals = weights * cache.residuals
        totals["observed_counts"] += weights.sum(axis=1)
        totals["squares"] += np.einsum("jt,jt->j", weighted_residuals, cache.residuals)
        totals["cross_products"] += compute_weighted_sums(weighted_residuals, cache.matrix)[:, :-1]
        add_gram_matrices(cache.matrix, weights, totals["grams"])

    def describe_params(self, params: Params) -> list[Table]:
        values = np.column_stack([params.coefficients, params.sigmas])
        return [build_component_table("Coefficients", [*self.design.term_names, "sigma"], values)]

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        matrix = self.design.build_matrix(rows.values)
        means = self.design.compute_means(params.coefficients, matrix, rows.values)
        row_means = means[component_indices, np.arange(len(rows))]
        responses = rng.normal(row_means, params.sigmas[component_indices])
        self.design.set_responses(rows.values, responses)

    def prepare(self, context: FitContext) -> PreparedLinearRegression:
        design = self.design.prepare(context)
        assert design.response is not None
        responses = design.compute_responses(context.sample.rows.values)[None]
        normal = prepare_normal(bind_normal([design.response.text]), context, responses)
        rounding_variance = (_RESIDUAL_ROUNDING_ERROR * np.nanmax(np.abs(responses))) ** 2
        _, residual_variance = design.fit_least_squares(context.sample.rows, responses[0])
        response_variance = np.nanvar(responses)
        residual_fraction = residual_variance / response_variance if response_variance else 1.0
        floors = min(_RESIDUAL_FLOOR_FRACTION, residual_fraction) * normal.scales.variance_floors
        return PreparedLinearRegression(
            self.settings,
            self.fields,
            design,
            coefficient_directions=design.compute_directions(context.sample.rows),
            term_moments=_measure_terms(design, context.sample.rows),
            normal=with_variance_floors(normal, np.maximum(floors, rounding_variance)),
            fixed_names=frozenset(context.fixed),
        )


@dataclass(frozen=True, eq=False)
class PreparedLinearRegression(BoundLinearRegression, ContinuousFamily[_Cache]):
    """`normal` describes the residuals. `coefficient_directions` is `Design.compute_directions`.

    `term_moments` is the result of `_measure_terms`.
    """

    coefficient_directions: Array
    term_moments: Array

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        space = super().build_space(component_count, get_proportions)
        return _RegressionSpace(space, self.min_deviations, self.coefficient_directions)

    @functools.cached_property
    def degeneracy(self) -> RegressionDegeneracy:
        return RegressionDegeneracy(
            self.normal.scales,
            self.normal.feature_names,
            is_bounded="sigmas" in self.fixed_names,
            prior=None,
            term_count=len(self.design.term_names),
        )

    def to_normal_params(self, params: Params) -> Params:
        """Return the parameters that `RegressionDegeneracy` describes."""
        coefficients = self.design.center_coefficients(params.coefficients)
        moments = coefficients @ self.term_moments[:-1] + self.term_moments[-1]
        covariances = params.sigmas[:, None, None] ** 2
        slopes = moments[:, 1:]
        return Params(
            means=moments[:, :1],
            covariances=covariances,
            marginal_variances=covariances[:, 0] + (slopes**2).sum(axis=1, keepdims=True),
            slopes=slopes,
        )

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        if "coefficients" in self.fixed_names:
            steps = np.zeros(params.coefficients.shape)
        else:
            steps = solve_normal_equations(stats.grams, stats.cross_products)
        squares = stats.squares - (steps * stats.cross_products).sum(axis=1)
        squares = np.maximum(squares, _MIN_SQUARES_FRACTION * stats.squares)
        variances = divide_by_weights(squares, stats.observed_counts, params.sigmas**2)
        return {
            "coefficients": params.coefficients + self.design.uncenter_coefficients(steps),
            "sigmas": np.sqrt(np.maximum(variances, self.normal.scales.variance_floors)),
        }

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        variances = params.sigmas**2
        centered_gradients = stats.cross_products / variances[:, None]
        return {
            "coefficients": self.design.uncenter_gradients(centered_gradients),
            "sigmas": (stats.squares / variances - stats.observed_counts) / params.sigmas,
        }

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        """Return the pooled fit, which a component keeps where its rows do not determine it."""
        pooled = self._fit_pooled_regression(block)
        return {name: value.repeat(len(weights), axis=0) for name, value in pooled.items()}

    def compute_features(self, block: Block) -> Features:
        """Return the residuals from the pooled fit, and the terms."""
        cache = self.compute_cache(self._fit_pooled_regression(block), block)
        points = np.vstack([np.where(cache.has_response, cache.residuals, np.nan), cache.matrix])
        predictor_variances = _PREDICTOR_VARIANCE_FACTOR * cache.matrix.var(axis=1)
        deviations = np.sqrt(np.append(cache.residuals.var(), predictor_variances))
        return Features(points, DEVIATIONS_PER_WIDTH * np.where(deviations > 0, deviations, 1.0))

    def compute_sort_keys(self, params: Params) -> Array:
        return round_sort_keys(params.coefficients)

    def _fit_pooled_regression(self, block: Block) -> Params:
        """Return the least-squares fit to all rows, as one component."""
        origin = Params(coefficients=np.zeros((1, len(self.design.term_names))), sigmas=np.ones(1))
        stats = gather_statistics(self, origin, block, block.weights[None])
        return Params(**replace(self, fixed_names=frozenset()).m_step(stats, origin))


def _measure_terms(design: Design, rows: Block) -> Array:
    """Return a row for each term and for the offset: its mean, then a root of their covariance."""
    offsets = np.broadcast_to(design.compute_offsets(rows.values), len(rows))
    terms = np.vstack([design.build_matrix(rows.values), offsets])
    proportions = rows.weights / rows.weights.sum()
    means = terms @ proportions
    root = np.linalg.qr(((terms - means[:, None]) * np.sqrt(proportions)).T, mode="r")
    return np.column_stack([means, root.T])


class _RegressionSpace(LocationScaleSpace):
    """Each direction of the coefficients moves a typical mean by the component's sigma."""

    def __init__(
        self, constraints: Mapping[str, Real], min_sigmas: Array, coefficient_directions: Array
    ) -> None:
        super().__init__(constraints, min_sigmas)
        self._coefficient_directions = coefficient_directions

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        sigma_basis = np.diag(params.sigmas)
        basis = np.einsum("ij,ab->iajb", sigma_basis, self._coefficient_directions)
        return {
            "coefficients": basis.reshape(-1, *params.coefficients.shape),
            "sigmas": sigma_basis,
        }
