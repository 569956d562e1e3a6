"""Gamma columns: p(x) = βᵅ xᵅ⁻¹ exp(-βx) / Γ(α), with T(x) = (x, log x).

The M step solves for the shape α by a few Newton steps, and sets the rate β to α / mean.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import digamma, gammaln, zeta

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import Positive, Real
from spark_em.core.fields import Field
from spark_em.core.model import FitContext
from spark_em.core.probabilities import TINY, divide_by_weights
from spark_em.core.records import Params, Statistics
from spark_em.core.space import ParameterSpace
from spark_em.core.validation import ValidationErrors
from spark_em.families.base import ColumnFamily, Features, GetProportions
from spark_em.families.continuous import (
    ContinuousFamily,
    bind_normal,
    prepare_normal,
    with_variance_floors,
)
from spark_em.families.natural_form import NaturalFormFamily, NaturalParams
from spark_em.families.supports import check_positive_values

#: With a larger shape, the log density is mostly rounding error.
_MAX_SHAPE = 1e8
#: The M step keeps shape × variance floor below about 1. Projection allows this, for its error.
_MAX_SHAPE_TIMES_FLOOR = 1.5
#: Stands for the largest value of a column that has none, so that the initial rate is finite.
_MIN_COLUMN_MAXIMUM = 1e-100
#: Minka (2000) starts from exp(y) + ½ above this y, and from -1 / (y + Euler's constant) below.
_INVERSE_DIGAMMA_SWITCH = -2.22
_EULER_CONSTANT = 0.577
#: The Newton steps that converge from Minka's starting values.
_INVERSE_DIGAMMA_STEPS = 5
_SHAPE_STEPS = 4


@dataclass(frozen=True)
class Gamma(ColumnFamily):
    """Positive amounts, independent given the component.

    Parameters: `shapes` and `rates` (k, d). The means are `shapes / rates`.
    """

    kind: ClassVar[str] = "gamma"

    def bind(self, fields: tuple[Field, ...]) -> BoundGamma:
        return BoundGamma(self, fields)


class BoundGamma(NaturalFormFamily):
    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        constraint = Positive((component_count, self.width))
        return ParameterSpace({"shapes": constraint, "rates": constraint})

    def check(self, block: Block, errors: ValidationErrors) -> None:
        check_positive_values(self, block, errors)

    def compute_sufficient_statistics(self, values: Array) -> Array:
        return np.vstack([values, np.log(values)])

    def compute_natural_params(self, params: Params) -> NaturalParams:
        intercepts = params.shapes * np.log(params.rates) - gammaln(params.shapes)
        return NaturalParams(intercepts, np.hstack([-params.rates, params.shapes - 1]))

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        draws = rng.standard_gamma(params.shapes[component_indices])
        rows.values[:] = np.maximum(draws / params.rates[component_indices], TINY).T

    def compute_expected_values(self, params: Params, tile: Block, cache: Array) -> Array:
        return (params.shapes / params.rates)[:, :, None]

    def prepare(self, context: FitContext) -> PreparedGamma:
        logs = np.log(context.sample.rows.values)
        normal = prepare_normal(bind_normal(self.feature_names), context, logs)
        floors = np.maximum(normal.scales.variance_floors, 1 / _MAX_SHAPE)
        return PreparedGamma(
            self.settings,
            self.fields,
            normal=with_variance_floors(normal, floors),
            fixed_names=frozenset(context.fixed),
        )


class PreparedGamma(BoundGamma, ContinuousFamily[Array]):
    """`normal` describes the logarithms, whose variance is ψ'(shape), or about 1 / shape."""

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        space = super().build_space(component_count, get_proportions)
        if "shapes" in self.fixed_names:
            return space
        return _BoundedShapeSpace(space, self.normal.scales.variance_floors)

    def to_normal_params(self, params: Params) -> Params:
        means = np.log(params.shapes / params.rates)
        return Params(means=means, covariances=_compute_trigamma(params.shapes)[:, None])

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        sums, log_sums = np.hsplit(stats.sums, 2)
        shapes = params.shapes
        log_rates = np.log(params.rates)
        means = divide_by_weights(sums, stats.observed_counts, shapes / params.rates)
        mean_logs = divide_by_weights(log_sums, stats.observed_counts, digamma(shapes) - log_rates)
        if "rates" in self.fixed_names:
            shapes = _invert_digamma(mean_logs + log_rates)
        elif "shapes" not in self.fixed_names:
            min_log_ratios = 0.5 * self.normal.scales.variance_floors
            shapes = _estimate_shapes(np.maximum(np.log(means) - mean_logs, min_log_ratios))
        return {"shapes": shapes, "rates": shapes / means}

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        sums, log_sums = np.hsplit(stats.sums, 2)
        counts = stats.observed_counts
        return {
            "shapes": counts * (np.log(params.rates) - digamma(params.shapes)) + log_sums,
            "rates": counts * params.shapes / params.rates - sums,
        }

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        shapes = np.ones((len(weights), self.width))
        maxima = np.nanmax(block.values, axis=1, initial=_MIN_COLUMN_MAXIMUM)
        return {"shapes": shapes, "rates": shapes / maxima}

    def compute_features(self, block: Block) -> Features:
        return Features(np.log(block.values), self.normal.scales.widths)


class _BoundedShapeSpace(ParameterSpace):
    """Rejects shapes for which the variance of the logarithm is below its floor."""

    def __init__(self, constraints: Mapping[str, Real], variance_floors: Array) -> None:
        super().__init__(constraints)
        self._variance_floors = variance_floors

    def project_params(self, params: Params) -> Params | None:
        if (params.shapes * self._variance_floors > _MAX_SHAPE_TIMES_FLOOR).any():
            return None
        return super().project_params(params)


def _compute_trigamma(values: Array) -> Array:
    return zeta(2, values)


def _invert_digamma(targets: Array) -> Array:
    """Solve ψ(α) = `targets` by Newton's method, from the start of Minka (2000)."""
    shapes = np.where(
        targets > _INVERSE_DIGAMMA_SWITCH,
        np.exp(targets) + 0.5,
        -1 / np.minimum(targets + _EULER_CONSTANT, -1),
    )
    for _ in range(_INVERSE_DIGAMMA_STEPS):
        shapes = shapes - (digamma(shapes) - targets) / _compute_trigamma(shapes)
    return shapes


def _estimate_shapes(log_ratios: Array) -> Array:
    """Solve log α - ψ(α) = `log_ratios`, of arithmetic to geometric means (Minka, 2002)."""
    shapes = (3 - log_ratios + np.sqrt((log_ratios - 3) ** 2 + 24 * log_ratios)) / (12 * log_ratios)
    for _ in range(_SHAPE_STEPS):
        slopes = shapes - shapes**2 * _compute_trigamma(shapes)
        shapes = 1 / (1 / shapes + (np.log(shapes) - digamma(shapes) - log_ratios) / slopes)
    return shapes
