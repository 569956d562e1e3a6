"""Optional capabilities of a family. A family opts into one by defining its methods.

Models call the functions below, which supply the default for a family without the capability.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block
from spark_em.core.errors import SettingError
from spark_em.core.protocols import CapabilityMeta
from spark_em.core.records import Params, Statistics
from spark_em.families.base import (
    BoundFamily,
    PreparedFamily,
    count_components,
    gather_statistics,
)
from spark_em.families.degeneracy import NarrowComponent

# Capabilities of a bound family.


@runtime_checkable
class Imputation[Cache](Protocol, metaclass=CapabilityMeta):
    def compute_expected_values(self, params: Params, tile: Block, cache: Cache) -> Array:
        """Return each component's means of the missing values. They broadcast to (k, d, n)."""


@runtime_checkable
class ConditionalDraws(Protocol, metaclass=CapabilityMeta):
    """Needed for imputation if the columns are not independent given the component."""

    def draw_missing_values(
        self, params: Params, component_indices: Integers, tile: Block, rng: np.random.Generator
    ) -> Array:
        """Return (d, n), with draws of the missing values given the observed ones."""


class FiniteVariable(NamedTuple):
    """The counts of `outcome_count` outcomes in up to `draw_count` independent draws."""

    outcome_count: int
    draw_count: int


@runtime_checkable
class FiniteSupport(Protocol, metaclass=CapabilityMeta):
    """The rows form a finite table, which identifies only so many parameters of a mixture."""

    def list_finite_variables(self, rows: Block) -> list[FiniteVariable] | None:
        """Return the variables, independent given the component; None if one is not finite."""


# Capabilities of a prepared family.


@runtime_checkable
class Differentiable(Protocol, metaclass=CapabilityMeta):
    """Required unless `options.is_smooth` is false."""

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        """Return the gradient of the log-likelihood, from statistics computed under `params`."""


@runtime_checkable
class Smoothing(Protocol, metaclass=CapabilityMeta):
    def smooth_params(self, params: Params, row_counts: Array) -> Params:
        """Return `params`, fitted to `row_counts` (k,) typical rows, without exact zeros."""


@runtime_checkable
class Degeneracy(Protocol, metaclass=CapabilityMeta):
    """The density is unbounded, because a component can collapse onto a few rows."""

    def find_collapsed_components(self, params: Params) -> Mask:
        """Return for each component whether its variance is at the floor."""

    def compute_spurious_gains(self, params: Params, row_counts: Array) -> Array:
        """Return the nats that each component, of `row_counts` typical rows, owes to degeneracy.

        `row_counts` and the result are (k,) or, for a stack of r runs in `params`, (r, k).
        """

    def find_narrow_components(
        self, params: Params, proportions: Array, sample_size: float
    ) -> list[NarrowComponent]:
        """Return the components that have collapsed, or nearly so, with the columns concerned."""


@runtime_checkable
class Pooling(Protocol, metaclass=CapabilityMeta):
    """Required if the M step pools components, since stacked runs must not share anything."""

    def stack_runs(self, component_count: int) -> PreparedFamily:
        """Return the family for several consecutive runs, each of `component_count` components."""


@runtime_checkable
class Simplification(Protocol, metaclass=CapabilityMeta):
    def list_simpler_families(self) -> list[PreparedFamily]:
        """Return families of the same columns with fewer parameters, whose fits are starts."""


@runtime_checkable
class InitialCenters(Protocol, metaclass=CapabilityMeta):
    def get_initial_centers(self, initial_params: Mapping[str, Array]) -> Array | None:
        """Return the components' positions among `compute_features`, if the user gave them."""


@runtime_checkable
class ClosedFormMergeLoss(Protocol, metaclass=CapabilityMeta):
    def compute_merge_losses(
        self, params: Params, block: Block, posterior: Array, partners: Integers
    ) -> Array:
        """Return the same as the function `compute_merge_losses`, without refitting."""


@runtime_checkable
class ComponentRestarts(Protocol, metaclass=CapabilityMeta):
    """One component has several optima even for a given set of rows."""

    def propose_restarts(
        self, params: Params, block: Block, compute_weights: Callable[[], Array]
    ) -> Iterator[Params]:
        """Yield moves that refit components to their weighted responsibilities, (k, n)."""


# What models call.


def can_impute(family: BoundFamily) -> bool:
    """Return whether `compute_expected_values` and `draw_missing_values` are available."""
    return isinstance(family, Imputation) and family.options.is_imputable


def compute_expected_values[Cache](
    family: BoundFamily[Cache], params: Params, tile: Block, cache: Cache
) -> Array:
    """Return the means of the missing values; raise a SettingError unless `can_impute`."""
    return _require_imputation(family).compute_expected_values(params, tile, cache)


def draw_missing_values(
    family: BoundFamily,
    params: Params,
    component_indices: Integers,
    tile: Block,
    rng: np.random.Generator,
) -> Array:
    """Return draws (d, n) of the missing values. By default the columns are independent."""
    _require_imputation(family)
    if isinstance(family, ConditionalDraws):
        return family.draw_missing_values(params, component_indices, tile, rng)
    rows = tile.with_values(tile.values.copy())
    family.draw(params, component_indices, rows, rng)
    return rows.values


def compute_gradient(family: PreparedFamily, stats: Statistics, params: Params) -> dict[str, Array]:
    """Return the gradient for a family whose `options.is_smooth` is true."""
    if not isinstance(family, Differentiable):
        raise SettingError(f"{type(family.settings).__name__} has no gradient")
    return family.compute_gradient(stats, params)


def smooth_params(family: PreparedFamily, params: Params, row_counts: Array) -> Params:
    return family.smooth_params(params, row_counts) if isinstance(family, Smoothing) else params


def find_collapsed_components(family: PreparedFamily, params: Params) -> Mask:
    if isinstance(family, Degeneracy):
        return family.find_collapsed_components(params)
    return np.zeros(count_components(params), bool)


def compute_spurious_gains(family: PreparedFamily, params: Params, row_counts: Array) -> Array:
    if isinstance(family, Degeneracy):
        return family.compute_spurious_gains(params, row_counts)
    return np.zeros(row_counts.shape)


def find_narrow_components(
    family: PreparedFamily, params: Params, proportions: Array, sample_size: float
) -> list[NarrowComponent]:
    if isinstance(family, Degeneracy):
        return family.find_narrow_components(params, proportions, sample_size)
    return []


def list_finite_variables(family: BoundFamily, rows: Block) -> list[FiniteVariable] | None:
    return family.list_finite_variables(rows) if isinstance(family, FiniteSupport) else None


def stack_runs(family: PreparedFamily, component_count: int) -> PreparedFamily:
    return family.stack_runs(component_count) if isinstance(family, Pooling) else family


def list_simpler_families(family: PreparedFamily) -> list[PreparedFamily]:
    return family.list_simpler_families() if isinstance(family, Simplification) else []


def get_initial_centers(
    family: PreparedFamily, initial_params: Mapping[str, Array]
) -> Array | None:
    if isinstance(family, InitialCenters):
        return family.get_initial_centers(initial_params)
    return None


def compute_merge_losses(
    family: PreparedFamily, params: Params, block: Block, posterior: Array, partners: Integers
) -> Array:
    """Return for each component j the log density lost by merging it with `partners[j]`.

    By default, one component is refitted to the rows of each pair, by their `posterior` (k, n).
    """
    if isinstance(family, ClosedFormMergeLoss):
        return family.compute_merge_losses(params, block, posterior, partners)
    weights = posterior * block.weights
    pair_weights = weights + weights[partners]
    pair_stats = gather_statistics(family, params, block, pair_weights)
    merged_params = params.replace(**family.m_step(pair_stats, params))
    separate = sum_log_densities(family, params, block, weights)
    merged = sum_log_densities(family, merged_params, block, pair_weights)
    return separate + separate[partners] - merged


def sum_log_densities(family: BoundFamily, params: Params, block: Block, weights: Array) -> Array:
    """Return each component's sum of log densities, weighted by `weights` (k, n)."""
    log_densities = np.empty(weights.shape)
    family.compute_log_densities(params, block, np.zeros(len(weights)), log_densities)
    return (weights * log_densities).sum(axis=1)


def _require_imputation[Cache](family: BoundFamily[Cache]) -> Imputation[Cache]:
    if not isinstance(family, Imputation):
        raise SettingError(f"{type(family.settings).__name__} does not impute")
    return family
