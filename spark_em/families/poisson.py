"""Poisson columns: p(x) = λˣ exp(-λ) / x!. The M step is the weighted mean."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import NonNegative
from spark_em.core.fields import Field
from spark_em.core.probabilities import (
    MIN_PROBABILITY,
    PSEUDO_COUNT,
    compute_log,
    divide_by_weights,
)
from spark_em.core.records import Params, Statistics
from spark_em.core.space import ParameterSpace
from spark_em.core.validation import ValidationErrors
from spark_em.families.base import ColumnFamily, Features, GetProportions, PreparedFamily
from spark_em.families.natural_form import NaturalFormFamily, NaturalParams
from spark_em.families.sort_keys import round_sort_keys
from spark_em.families.supports import find_invalid_counts
from spark_em.kernels.products import sum_log_factorials

#: Four standard deviations: that of the square root of a count is ½ at any large rate.
_FEATURE_WIDTH = 2.0


@dataclass(frozen=True)
class Poisson(ColumnFamily):
    """Counts, independent given the component. Parameters: `rates` (k, d)."""

    kind: ClassVar[str] = "poisson"

    def bind(self, fields: tuple[Field, ...]) -> PreparedPoisson:
        return PreparedPoisson(self, fields)


class PreparedPoisson(NaturalFormFamily, PreparedFamily[Array]):
    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        return ParameterSpace({"rates": NonNegative((component_count, self.width))})

    def check(self, block: Block, errors: ValidationErrors) -> None:
        hint = "a Poisson count is a whole number, 0 or more"
        is_invalid = find_invalid_counts(block.values)
        errors.add_invalid_values(self.feature_names, block.values, is_invalid, hint)

    def compute_natural_params(self, params: Params) -> NaturalParams:
        return NaturalParams(-params.rates, compute_log(params.rates))

    def compute_log_base_measure(self, values: Array) -> Array:
        return -sum_log_factorials(values)

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        rates = divide_by_weights(stats.sums, stats.observed_counts, params.rates)
        return {"rates": np.maximum(rates, MIN_PROBABILITY)}

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        rates = np.maximum(params.rates, MIN_PROBABILITY)
        return {"rates": stats.sums / rates - stats.observed_counts}

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        return {"rates": np.ones((len(weights), self.width))}

    def compute_features(self, block: Block) -> Features:
        return Features(np.sqrt(block.values), np.full(self.width, _FEATURE_WIDTH))

    def smooth_params(self, params: Params, row_counts: Array) -> Params:
        floors = PSEUDO_COUNT / (row_counts[:, None] + 1)
        return params.replace(rates=np.maximum(params.rates, floors))

    def compute_sort_keys(self, params: Params) -> Array:
        return round_sort_keys(params.rates)

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        rows.values[:] = rng.poisson(params.rates[component_indices]).T

    def compute_expected_values(self, params: Params, tile: Block, cache: Array) -> Array:
        return params.rates[:, :, None]
