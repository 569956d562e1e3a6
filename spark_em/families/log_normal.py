"""Log-normal columns: a diagonal Gaussian family of the logarithms, with its statistics."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import Positive, Real
from spark_em.core.fields import Field, list_feature_names
from spark_em.core.model import FitContext
from spark_em.core.records import Params, Statistics
from spark_em.core.space import ParameterSpace
from spark_em.core.validation import ValidationErrors
from spark_em.families.base import (
    BoundFamily,
    ColumnFamily,
    FamilyOptions,
    Features,
    GetProportions,
    Totals,
)
from spark_em.families.continuous import (
    ContinuousFamily,
    LocationScaleSpace,
    bind_normal,
    prepare_normal,
)
from spark_em.families.gaussian import BoundGaussian, PreparedGaussian
from spark_em.families.supports import check_positive_values


@dataclass(frozen=True)
class LogNormal(ColumnFamily):
    """Positive amounts, independent given the component.

    Parameters: `meanlog` and `sdlog` (k, d), the mean and standard deviation of the logarithm.
    """

    kind: ClassVar[str] = "log-normal"

    def bind(self, fields: tuple[Field, ...]) -> BoundLogNormal:
        return BoundLogNormal(self, fields, normal=bind_normal(list_feature_names(fields)))


@dataclass(frozen=True, eq=False, kw_only=True)
class BoundLogNormal(BoundFamily[Array]):
    normal: BoundGaussian

    options = FamilyOptions(copies_incomplete_tiles=True)

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        shape = (component_count, self.width)
        return ParameterSpace({"meanlog": Real(shape), "sdlog": Positive(shape)})

    def check(self, block: Block, errors: ValidationErrors) -> None:
        check_positive_values(self, block, errors)

    def to_normal_params(self, params: Params) -> Params:
        return Params(means=params.meanlog, covariances=params.sdlog[:, None] ** 2)

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> Array:
        normal_params = params.get_cached(self.to_normal_params)
        logs = np.log(tile.values)
        log_tile = tile.with_values(logs)
        cache = self.normal.compute_log_densities(normal_params, log_tile, offsets, out)
        out -= np.nansum(logs, axis=0) if tile.has_missing else logs.sum(axis=0)  # The Jacobian.
        return cache

    def create_statistics(self, params: Params) -> Totals:
        return self.normal.create_statistics(params.get_cached(self.to_normal_params))

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: Array, weights: Array, totals: Totals
    ) -> None:
        normal_params = params.get_cached(self.to_normal_params)
        self.normal.accumulate_statistics(normal_params, tile, cache, weights, totals)

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        draws = rng.lognormal(params.meanlog[component_indices], params.sdlog[component_indices])
        rows.values[:] = draws.T

    def compute_expected_values(self, params: Params, tile: Block, cache: Array) -> Array:
        return np.exp(params.meanlog + params.sdlog**2 / 2)[:, :, None]

    def prepare(self, context: FitContext) -> PreparedLogNormal:
        logs = np.log(context.sample.rows.values)
        normal_fixed_names = ["means"] if "meanlog" in context.fixed else []
        normal = prepare_normal(self.normal, context, logs, normal_fixed_names)
        return PreparedLogNormal(
            self.settings, self.fields, normal=normal, fixed_names=frozenset(context.fixed)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedLogNormal(BoundLogNormal, ContinuousFamily[Array]):
    normal: PreparedGaussian

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        space = super().build_space(component_count, get_proportions)
        return LocationScaleSpace(space, self.min_deviations)

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        normal_params = params.get_cached(self.to_normal_params)
        return _from_normal_params(self.normal.m_step(stats, normal_params))

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        gradient = self.normal.compute_gradient(stats, params.get_cached(self.to_normal_params))
        return {
            "meanlog": gradient["means"],
            "sdlog": 2 * params.sdlog * gradient["covariances"][:, 0],
        }

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        log_block = block.with_values(np.log(block.values))
        return _from_normal_params(self.normal.estimate_initial_params(log_block, weights))

    def compute_features(self, block: Block) -> Features:
        return Features(np.log(block.values), self.normal.scales.widths)


def _from_normal_params(params: dict[str, Array]) -> dict[str, Array]:
    return {"meanlog": params["means"], "sdlog": np.sqrt(params["covariances"][:, 0])}
