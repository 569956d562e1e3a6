"""Exponential columns: p(x) = λ exp(-λx). The M step is the reciprocal of the weighted mean."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import Positive
from spark_em.core.fields import Field
from spark_em.core.model import FitContext
from spark_em.core.probabilities import divide_by_weights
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
from spark_em.families.quantiles import draw_open_uniforms, exponential_from_uniform
from spark_em.families.scales import MIN_VARIANCE

#: Only exact zeros can collapse a component, so the floor on a mean is at most this fraction of
#: the smallest positive value.
_MAX_FLOOR_FRACTION = 0.1
#: About four standard deviations of the logarithm of a value, which has π/√6 at any rate.
_FEATURE_WIDTH = 5.0


@dataclass(frozen=True)
class Exponential(ColumnFamily):
    """Waiting times, independent given the component. Parameters: `rates` (k, d), or 1 / mean."""

    kind: ClassVar[str] = "exponential"

    def bind(self, fields: tuple[Field, ...]) -> BoundExponential:
        return BoundExponential(self, fields)


class BoundExponential(NaturalFormFamily):
    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        return ParameterSpace({"rates": Positive((component_count, self.width))})

    def check(self, block: Block, errors: ValidationErrors) -> None:
        hint = "an exponential value is 0 or more"
        errors.add_invalid_values(self.feature_names, block.values, block.values < 0, hint)

    def compute_natural_params(self, params: Params) -> NaturalParams:
        return NaturalParams(np.log(params.rates), -params.rates)

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        uniforms = draw_open_uniforms(rng, rows.values.shape)
        rows.values[:] = exponential_from_uniform(uniforms, params.rates[component_indices].T)

    def compute_expected_values(self, params: Params, tile: Block, cache: Array) -> Array:
        return 1 / params.rates[:, :, None]

    def prepare(self, context: FitContext) -> PreparedExponential:
        values = context.sample.rows.values
        normal = prepare_normal(bind_normal(self.feature_names), context, values)
        smallest = np.where(values > 0, values, np.inf).min(axis=1)
        floors = np.minimum(normal.scales.variance_floors, (_MAX_FLOOR_FRACTION * smallest) ** 2)
        normal = with_variance_floors(normal, np.maximum(floors, MIN_VARIANCE))
        return PreparedExponential(
            self.settings, self.fields, normal=normal, fixed_names=frozenset(context.fixed)
        )


class PreparedExponential(BoundExponential, ContinuousFamily[Array]):
    def to_normal_params(self, params: Params) -> Params:
        return Params(means=1 / params.rates, covariances=params.rates[:, None] ** -2)

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        means = divide_by_weights(stats.sums, stats.observed_counts, 1 / params.rates)
        return {"rates": 1 / np.maximum(means, self.min_deviations)}

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        return {"rates": stats.observed_counts / params.rates - stats.sums}

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        return {"rates": np.tile(1 / self.normal.scales.widths, (len(weights), 1))}

    def compute_features(self, block: Block) -> Features:
        points = np.log(block.values + self.min_deviations[:, None])
        return Features(points, np.full(self.width, _FEATURE_WIDTH))
