"""The common part of censored and truncated regression: y = x·coefficients + N(0, σ²), with limits.

Statistics are in units of σ, with z = (y - x·coefficients) / σ. `coefficient_score` is σ times the
gradient of the log-likelihood in the centered coefficients, and `log_sigma_score` is its derivative
in log σ.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block
from spark_em.core.capabilities import Conditioning
from spark_em.core.constraints import Real
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field, Numeric, find_value_indices
from spark_em.core.messages import format_names
from spark_em.core.model import BoundModel, FitContext, ModelSettings, PreparedModel
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import ColumnUsage, KnownSchema, Schema
from spark_em.core.settings import assign_setting, declare_setting, parse_number_or_name
from spark_em.core.tables import Table
from spark_em.core.validation import ValidationErrors
from spark_em.families.formulas.design import Design
from spark_em.families.formulas.parsing import Formula, describe_scalar, parse_formula
from spark_em.families.least_squares import solve_normal_equations
from spark_em.models.regression.divergence import DivergenceTest
from spark_em.models.regression.limits import (
    Limit,
    ResponseLimits,
    find_informative_range,
    validate_limit,
)
from spark_em.models.regression.space import RegressionSpace, build_constraints

#: A tile's design matrix takes 512 KB, so that it stays in the L2 cache.
_TILE_VALUES = 1 << 16
#: With many terms, a tile still has enough rows to amortize Python's overhead.
_MIN_TILE_ROWS = 4096

#: The floor of the start over the responses' deviation. It keeps z finite after an exact fit.
_MIN_INITIAL_SIGMA = 1e-9
# Thresholds on σ, relative to the magnitude of the numbers from which a residual is computed.
#: An estimate below this is rounding error: the predictors determine the responses.
_MIN_ESTIMATED_SIGMA = 4 * np.finfo(float).eps
#: The floor of an M step. It is lower still, so that an exact fit is detected.
_MIN_SIGMA = _MIN_ESTIMATED_SIGMA / 4


@dataclass(frozen=True)
class LimitedRegression(ModelSettings):
    """The settings of both regressions."""

    formula: str = declare_setting('such as "y ~ x + group"')
    lower: Limit = declare_setting(
        "the lower limit: a number or a column", None, type=parse_number_or_name
    )
    upper: Limit = declare_setting(
        "the upper limit: a number or a column", None, type=parse_number_or_name
    )
    log: bool = declare_setting("model the logarithm of the response", False, action="store_true")

    def __post_init__(self) -> None:
        lower = validate_limit("lower", self.lower, -math.inf)
        upper = validate_limit("upper", self.upper, math.inf)
        assign_setting(self, "lower", lower)
        assign_setting(self, "upper", upper)
        response = parse_formula(self.formula).response
        if response is not None and response.learned_calls:
            raise SettingError(
                f'the response "{response.text}" has no scale that a limit could refer to; '
                "remove scale() from it"
            )
        if lower is None and upper is None:
            raise SettingError(f"{type(self).__name__} needs lower=, upper= or both")
        if isinstance(lower, float) and isinstance(upper, float) and lower >= upper:
            raise SettingError(f"lower must be below upper; got {lower:g} and {upper:g}")
        is_lower_negative = isinstance(lower, float) and lower < 0
        is_upper_nonpositive = isinstance(upper, float) and upper <= 0
        if self.log and (is_lower_negative or is_upper_nonpositive):
            raise SettingError(
                f"with log=True the limits must be above 0; got lower={lower!r}, upper={upper!r}"
            )

    @property
    def _limit_columns(self) -> list[str]:
        limits = dict.fromkeys([self.lower, self.upper])
        return [limit for limit in limits if isinstance(limit, str)]

    def describe_columns(self) -> ColumnUsage:
        usage = parse_formula(self.formula).describe_columns()
        return replace(usage, names=tuple(dict.fromkeys([*self._limit_columns, *usage.names])))

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        formula = self._expand_formula(schema)
        limit_fields = [self._describe_limit(schema, name) for name in self._limit_columns]
        fields = list(dict.fromkeys([*limit_fields, *formula.select_fields(schema)]))
        if formula.response is None or formula.response.is_column:
            # Without a response, the lower bound is compared with the upper.
            names = [field.name for field in fields]
            index = names.index(formula.response_columns[0]) if formula.response else 0
            response = fields[index]
            assert isinstance(response, Numeric)
            numbers = (limit for limit in (self.lower, self.upper) if isinstance(limit, float))
            fields[index] = replace(response, limits=tuple(numbers))
        return tuple(fields)

    def _expand_formula(self, schema: Schema) -> Formula:
        """Return the formula, in which a dot stands for the columns that hold no limit."""
        names = [name for name in schema.names if name not in self._limit_columns]
        return parse_formula(self.formula, names)

    def _describe_limit(self, schema: Schema, name: str) -> Field:
        field = describe_scalar(schema, name)
        if self.lower == self.upper:  # One column holds both limits, so no infinity is valid.
            return field
        return replace(field, null_infinity_sign=-1 if name == self.lower else 1)

    def _bind_design(self, fields: tuple[Field, ...]) -> Design:
        schema = KnownSchema(fields)
        return self._expand_formula(schema).build_design(schema, fields)

    def _bind_limits(self, fields: tuple[Field, ...]) -> ResponseLimits:
        schema = KnownSchema(fields)
        limit_fields = [self._describe_limit(schema, name) for name in self._limit_columns]
        indices = zip(self._limit_columns, find_value_indices(limit_fields, fields), strict=True)
        return ResponseLimits(self.lower, self.upper, dict(indices), self.log)


@dataclass(frozen=True, eq=False)
class BoundLimitedRegression(BoundModel):
    design: Design
    limits: ResponseLimits

    def compute_bounds(self, values: Array) -> Array:
        """Return each response's bounds (2, n) on the model's scale, with NaN for no bound.

        A response at or beyond a limit has only that bound. A truncated response at its limit is
        exact, but like a censored one it becomes more likely as the mean moves beyond the limit.
        """
        lower, upper = self.limits.read_limits(values)
        responses = self.design.compute_responses(values)
        is_left_censored = responses <= lower
        is_right_censored = responses >= upper
        lower_bounds = np.where(is_right_censored, upper, responses)
        upper_bounds = np.where(is_left_censored, lower, responses)
        bounds = np.array(
            [
                np.where(is_left_censored, np.nan, lower_bounds),
                np.where(is_right_censored, np.nan, upper_bounds),
            ]
        )
        return self.limits.to_model_scale(bounds)

    @abstractmethod
    def _score_responses(self, values: Array, means: Array, sigma: float) -> dict[str, Array]:
        """Return all outputs but `prediction` for the rows `values`."""

    @property
    def conditioning(self) -> Conditioning:
        predictors = tuple(self.design.predictor_indices)
        has_row_limits = self.design.response is not None and bool(self.limits.value_indices)
        return Conditioning(
            predictors,
            self.design.term_names,
            needs_template_rows=bool(predictors) or has_row_limits,
            predictor_outputs=("prediction",),
            design_states=self.design.states,
        )

    @property
    def response_label(self) -> str:
        """The quoted name of the response, or those of its bounds, for error messages."""
        response = self.design.response
        return format_names(response.columns if response else self.limits.value_indices)

    def compute_informative_bounds(self, bound_range: tuple[float, float], values: Array) -> Array:
        """Like `compute_bounds`, without those outside the result of `find_informative_range`."""
        bounds = self.compute_bounds(values)
        is_remote = np.array([bounds[0] < bound_range[0], bounds[1] > bound_range[1]])
        return np.where(is_remote & (bounds[0] != bounds[1]), np.nan, bounds)

    def approximate_responses(self, bound_range: tuple[float, float], values: Array) -> Array:
        """Return the midpoint of each row's informative bounds, or the only one, or NaN."""
        lower, upper = self.compute_informative_bounds(bound_range, values)
        return (np.fmin(lower, upper) + np.fmax(lower, upper)) / 2

    def constraints(self, width: int) -> Mapping[str, Real]:
        return build_constraints(len(self.design.term_names))

    def check(self, block: Block, errors: ValidationErrors) -> None:
        self.design.check(block, errors)
        self.limits.check(block, errors)

    def _add_response_errors(
        self, errors: ValidationErrors, responses: Array, is_invalid: Mask, hint: str
    ) -> None:
        assert self.design.response is not None
        names = [self.design.response.text]
        errors.add_invalid_values(names, responses[None], is_invalid[None], hint)

    def _split_tiles(self, block: Block) -> list[Block]:
        return block.split_rows(max(_TILE_VALUES // len(self.design.term_names), _MIN_TILE_ROWS))

    def _compute_means(self, params: Params, design_matrix: Array, values: Array) -> Array:
        return self.design.compute_means(params.coefficients[None], design_matrix, values)[0]

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        needs_responses = set(outputs) != {"prediction"}
        tile_scores = []
        for tile in self._split_tiles(block):
            means = self._compute_means(params, self.design.build_matrix(tile.values), tile.values)
            scores = {"prediction": self.limits.to_data_scale(means)}
            if needs_responses:
                scores |= self._score_responses(tile.values, means, params.sigma)
            tile_scores.append(scores)
        return {name: np.concatenate([scores[name] for scores in tile_scores]) for name in outputs}

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        title = "Coefficients (log scale)" if self.limits.is_logarithmic else "Coefficients"
        coefficients = zip(self.design.term_names, params.coefficients, strict=True)
        return [Table(title, ["", "estimate"], [*coefficients, ("sigma", params.sigma)])]


@dataclass(frozen=True, eq=False)
class PreparedLimitedRegression(BoundLimitedRegression, PreparedModel):
    """A regression for one fit, whose `design` is centered.

    Attributes:
        response_scale: The standard deviation of the sample's approximate responses.
        response_magnitude, term_magnitudes: The root mean squares of those, and of each term.
        least_squares: The fit to those responses.
        directions: See `RegressionSpace`.
    """

    response_scale: float
    response_magnitude: float
    term_magnitudes: Array
    least_squares: Params
    directions: Array
    has_fixed_coefficients: bool
    has_fixed_sigma: bool

    @classmethod
    def from_bound_model(cls, model: BoundLimitedRegression, context: FitContext) -> Self:
        rows = context.sample.rows
        bound_range = find_informative_range(model.compute_bounds(rows.values))
        approximate_responses = functools.partial(model.approximate_responses, bound_range)
        design = model.design.prepare(context, compute_responses=approximate_responses)

        responses = approximate_responses(rows.values)
        observed = responses[~np.isnan(responses)]
        response_scale = float(observed.std()) if len(observed) else 0.0
        has_fixed_sigma = "sigma" in context.fixed
        if not response_scale > 0 and not has_fixed_sigma:
            raise DataError(
                f"the responses and their limits do not vary ({model.response_label}), so there "
                "is no σ to estimate"
            )
        response_scale = response_scale or 1.0
        coefficients, variance = design.fit_least_squares(rows, responses)
        sigma = max(math.sqrt(variance), _MIN_INITIAL_SIGMA * response_scale)
        terms = replace(design, center=None).build_matrix(rows.values)
        prepared = cls(
            design,
            model.limits,
            response_scale=response_scale,
            response_magnitude=math.hypot(response_scale, observed.mean() if len(observed) else 0),
            term_magnitudes=np.sqrt(np.mean(terms**2, axis=1)),
            least_squares=Params(coefficients=coefficients, sigma=sigma),
            directions=design.compute_directions(rows),
            has_fixed_coefficients="coefficients" in context.fixed,
            has_fixed_sigma=has_fixed_sigma,
        )
        if not prepared.has_fixed_coefficients:
            prepared._build_divergence_test(bound_range).require_finite_estimate(context)
        return prepared

    def _build_divergence_test(self, bound_range: tuple[float, float]) -> DivergenceTest:
        return DivergenceTest(
            self.design,
            functools.partial(self.compute_informative_bounds, bound_range),
            whitening=self.design.center_coefficients(self.directions),
            coefficients=self.least_squares.coefficients,
            sigma=self.least_squares.sigma,
            subject=self.response_label,
        )

    @abstractmethod
    def _compute_tile_statistics(
        self, tile: Block, design_matrix: Array, means: Array, sigma: float
    ) -> Statistics:
        """Return the statistics of the module's docstring, and those that the M step needs."""

    def constraints(self, width: int) -> RegressionSpace:
        return RegressionSpace(self.directions)

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        """Yield least squares on the approximate responses. The likelihood has one optimum."""
        yield self.least_squares

    def e_step(self, params: Params, block: Block) -> Statistics:
        tile_statistics = []
        for tile in self._split_tiles(block):
            design_matrix = self.design.build_matrix(tile.values)
            means = self._compute_means(params, design_matrix, tile.values)
            stats = self._compute_tile_statistics(tile, design_matrix, means, params.sigma)
            tile_statistics.append(stats)
        return sum(tile_statistics[1:], tile_statistics[0])

    def gradient(self, stats: Statistics, params: Params) -> Params:
        centered_gradient = stats.coefficient_score[None] / params.sigma
        return Params(
            coefficients=self.design.uncenter_gradients(centered_gradient)[0],
            sigma=stats.log_sigma_score / params.sigma,
        )

    def _solve_coefficient_step(self, gram: Array, right_side: Array) -> Array:
        """Return gram⁻¹ right_side, or zeros if the coefficients are fixed."""
        if self.has_fixed_coefficients:
            return np.zeros(len(right_side))
        return solve_normal_equations(gram, right_side)

    def _apply_step(self, params: Params, coefficient_step: Array, sigma_factor: float) -> Params:
        """Add `coefficient_step`, in units of σ, to the centered coefficients, and scale σ."""
        step = self.design.uncenter_coefficients(coefficient_step[None])[0]
        return Params(
            coefficients=params.coefficients + params.sigma * step,
            sigma=max(params.sigma * sigma_factor, _MIN_SIGMA * self.response_magnitude),
        )

    def verify_estimate(self, params: Params) -> None:
        magnitude = self.response_magnitude + np.abs(params.coefficients) @ self.term_magnitudes
        if not self.has_fixed_sigma and params.sigma < _MIN_ESTIMATED_SIGMA * magnitude:
            raise DataError(
                f"the predictors fit the responses exactly ({self.response_label}), so σ has no "
                "estimate above 0"
            )
