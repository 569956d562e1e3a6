"""Laplace columns: p(x) = exp(-|x - μ| / b) / 2b.

The M step is a weighted median. Statistics: `bins`, the histogram of the standardized deviations
with which `kernels.medians` makes that additive.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import Positive, Real
from spark_em.core.fields import Field
from spark_em.core.model import FitContext
from spark_em.core.probabilities import MIN_TOTAL_WEIGHT, divide_by_weights
from spark_em.core.records import Params, Statistics
from spark_em.core.space import ParameterSpace
from spark_em.families.averages import compute_weighted_means
from spark_em.families.base import BoundFamily, ColumnFamily, FamilyOptions, GetProportions, Totals
from spark_em.families.continuous import (
    ContinuousFamily,
    LocationScaleSpace,
    bind_normal,
    prepare_normal,
)
from spark_em.families.quantiles import draw_open_uniforms, laplace_from_uniform
from spark_em.families.scales import DEVIATIONS_PER_WIDTH
from spark_em.kernels import medians


@dataclass(frozen=True)
class Laplace(ColumnFamily):
    """Laplace columns, independent given the component.

    Parameters: `locations` and `scales` (k, d).
    """

    kind: ClassVar[str] = "laplace"

    def bind(self, fields: tuple[Field, ...]) -> BoundLaplace:
        return BoundLaplace(self, fields)


class BoundLaplace(BoundFamily[None]):
    options = FamilyOptions(is_smooth=False)

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        shape = (component_count, self.width)
        return ParameterSpace({"locations": Real(shape), "scales": Positive(shape)})

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> None:
        medians.compute_absolute_scores(tile.values, params.locations, params.scales, offsets, out)

    def create_statistics(self, params: Params) -> Totals:
        k, d = params.locations.shape
        return {"counts": np.zeros(k), "bins": np.zeros((k, d, medians.BIN_COUNT, 3))}

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: None, weights: Array, totals: Totals
    ) -> None:
        totals["counts"] += weights.sum(axis=1)
        medians.add_to_bins(tile.values, params.locations, params.scales, weights, totals["bins"])

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        noise = laplace_from_uniform(draw_open_uniforms(rng, rows.values.shape))
        locations = params.locations[component_indices].T
        rows.values[:] = locations + params.scales[component_indices].T * noise

    def compute_expected_values(self, params: Params, tile: Block, cache: None) -> Array:
        return params.locations[:, :, None]

    def prepare(self, context: FitContext) -> PreparedLaplace:
        values = context.sample.rows.values
        normal = prepare_normal(bind_normal(self.feature_names), context, values)
        return PreparedLaplace(
            self.settings, self.fields, normal=normal, fixed_names=frozenset(context.fixed)
        )


class PreparedLaplace(BoundLaplace, ContinuousFamily[None]):
    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        space = super().build_space(component_count, get_proportions)
        return LocationScaleSpace(space, self.min_deviations)

    def to_normal_params(self, params: Params) -> Params:
        return Params(means=params.locations, covariances=params.scales[:, None] ** 2)

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        observed_counts = stats.bins[..., 0].sum(axis=2)
        if "locations" in self.fixed_names:
            locations = params.locations
            deviation_sums = np.abs(stats.bins[..., 1]).sum(axis=2)
        else:
            shifts, deviation_sums = medians.estimate_median(stats.bins)
            shifts = np.where(observed_counts > MIN_TOTAL_WEIGHT, shifts, 0.0)
            locations = params.locations + params.scales * shifts
        scales = params.scales * divide_by_weights(deviation_sums, observed_counts, 1.0)
        return {"locations": locations, "scales": np.maximum(scales, self.min_deviations)}

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        scales = np.tile(self.normal.scales.widths / DEVIATIONS_PER_WIDTH, (len(weights), 1))
        return {"locations": compute_weighted_means(block, weights), "scales": scales}
