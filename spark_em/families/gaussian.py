"""k multivariate normal components.

Parameters: `means` (k, d) and `covariances`, in one of the forms of `covariance_forms`.
Statistics: `counts` Σγ, `sums` Σγz and `squares` Σγzzᵀ, where z = y - mean, with the mean that the
E step used. That is the textbook's algebra, but a cluster far from the origin loses no precision.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError
from spark_em.core.fields import Field
from spark_em.core.model import FitContext
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params, Statistics
from spark_em.core.settings import assign_setting, declare_setting
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.families.averages import compute_weighted_means
from spark_em.families.base import (
    BoundFamily,
    ColumnFamily,
    FamilyOptions,
    Features,
    GetProportions,
    PreparedFamily,
    Totals,
)
from spark_em.families.conjugate_prior import ResolvedPrior
from spark_em.families.covariance_forms import DENSE, get_form, get_precisions, get_whitening
from spark_em.families.covariance_settings import RANK_HELP, validate_rank
from spark_em.families.covariance_structures import (
    CovarianceStructure,
    get_structure,
)
from spark_em.families.degeneracy import NarrowComponent, NormalDegeneracy
from spark_em.families.gaussian_space import FlooredGaussianSpace, GaussianSpace, require_structure
from spark_em.families.min_variance import (
    MIN_VARIANCE_HELP,
    MinVariance,
    fit_bounded_covariances,
    validate_min_variance,
)
from spark_em.families.scales import DEVIATIONS_PER_WIDTH, Scales, measure_scales
from spark_em.families.sort_keys import SORT_RESOLUTION
from spark_em.kernels.distances import compute_quadratic_scores
from spark_em.kernels.moments import add_moments
from spark_em.kernels.scatters import estimate_scatters
lazy from spark_em.families.low_rank_gaussian import BoundLowRankGaussian

#: Rotation mixes the columns' variances, whose ratio is the square of this: 12 of 16 digits.
_MAX_WIDTH_RATIO = 1e6


@dataclass(frozen=True)
class Gaussian(ColumnFamily):
    """Multivariate normal columns. Parameters: `means` (k, d) and `covariances` (k, d, d).

    Args:
        columns: By default, all that no other family names.
        covariance: "full", "diag", "tied", "spherical", or one of the codes "EII" to "VVV".
            With "low-rank", `loadings` (k, d, rank) and `uniquenesses` (k, d) replace
            `covariances`.
        min_variance: The smallest variance of a component, in the columns' squared units: one
            number, or one for each column. It replaces the default floor, and no component then
            counts as degenerate.
        rank: The number of factors in each low-rank covariance.
    """

    kind: ClassVar[str] = "gaussian"

    covariance: str = declare_setting("the covariance structure", "full")
    _: KW_ONLY
    min_variance: MinVariance = declare_setting(MIN_VARIANCE_HELP, None, type=float, nargs="+")
    rank: int | None = declare_setting(RANK_HELP, None, type=int)

    def __post_init__(self) -> None:
        super().__post_init__()
        assign_setting(self, "rank", validate_rank(self.covariance, self.rank))
        assign_setting(self, "min_variance", validate_min_variance(self.min_variance))

    def bind(self, fields: tuple[Field, ...]) -> BoundFamily:
        if self.rank is not None:
            return BoundLowRankGaussian(self, fields, self.rank)
        return BoundGaussian(self, fields)


@dataclass(frozen=True, eq=False)
class BoundGaussian(BoundFamily[Array]):
    """The cache is the first result of `complete_rows`."""

    settings: Gaussian

    options = FamilyOptions(copies_incomplete_tiles=True, is_location_family=True)

    @property
    def structure(self) -> CovarianceStructure:
        return get_structure(self.settings.covariance)

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        return GaussianSpace(component_count, self.width, self.structure)

    def prepare(self, context: FitContext) -> PreparedGaussian:
        if (fixed := context.fixed.get("covariances")) is not None:
            projected = self.structure.fit_covariances(fixed, np.ones(len(fixed)), fixed)
            require_structure(fixed, projected)
        is_correlated = self.structure.select_form(self.width) is DENSE
        scales = measure_scales(context, self.structure, self.settings.min_variance)
        if is_correlated and self.structure.is_rotating:
            _require_comparable_widths(scales.widths, context.sample.feature_names)
        return PreparedGaussian(self.settings, self.fields, scales, frozenset(context.fixed))

    # The E step.

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> Array:
        factors, log_determinants = get_whitening(params)
        offsets = offsets - 0.5 * (log_determinants + len(tile.values) * np.log(2 * np.pi))
        completed, corrections = self.complete_rows(params, tile)
        compute_quadratic_scores(completed, params.means, factors, offsets, out)
        if corrections is not None:
            out += corrections
        return completed

    def complete_rows(self, params: Params, tile: Block) -> tuple[Array, Array | None]:
        """Return the rows as each component imputes them, and corrections to their log densities.

        The rows are (k, d, n) or, without missing values, (1, d, n) with no corrections.
        """
        if not tile.has_missing:
            return tile.values[None], None
        return get_form(params.covariances).complete_rows(params, tile)

    def compute_cache(self, params: Params, tile: Block) -> Array:
        return self.complete_rows(params, tile)[0]

    def create_statistics(self, params: Params) -> Totals:
        return {
            "counts": np.zeros(len(params.means)),
            "sums": np.zeros(params.means.shape),
            "squares": np.zeros(params.covariances.shape),
        }

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: Array, weights: Array, totals: Totals
    ) -> None:
        squares = totals["squares"]
        add_moments(cache, params.means, weights, totals["counts"], totals["sums"], squares)
        if tile.has_missing:
            get_form(params.covariances).add_conditional_covariances(params, tile, weights, squares)

    # Summaries, draws and imputation.

    def describe_params(self, params: Params) -> list[Table]:
        deviations = np.sqrt(get_form(params.covariances).get_variances(params.covariances))
        return [
            build_component_table("Means", self.feature_names, params.means),
            build_component_table("Standard deviations", self.feature_names, deviations),
        ]

    def select_covariances(self, params: Params, columns: Sequence[int]) -> Array:
        """Return the dense covariances (k, m, m) of m `columns`."""
        selected = params.covariances[:, :, columns]
        form = get_form(params.covariances)
        return selected[:, columns] if form is DENSE else form.to_matrices(selected)

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        noise = self.draw_noise(params, component_indices, rng)
        rows.values[:] = (params.means[component_indices] + noise).T

    def draw_noise(
        self, params: Params, component_indices: Integers, rng: np.random.Generator
    ) -> Array:
        """Return deviations (n, d) from the means of the given components."""
        form = get_form(params.covariances)
        noise = rng.standard_normal((len(component_indices), params.means.shape[1]))
        for component, root in enumerate(form.compute_roots(params.covariances)):
            is_member = component_indices == component
            noise[is_member] = form.multiply_matrices(noise[is_member], root)
        return noise

    def compute_expected_values(self, params: Params, tile: Block, cache: Array) -> Array:
        return cache

    def draw_missing_values(
        self, params: Params, component_indices: Integers, tile: Block, rng: np.random.Generator
    ) -> Array:
        """Return the conditional mean of (row - noise) plus the noise: a conditional draw."""
        noise = self.draw_noise(params, component_indices, rng).T
        shifted_tile = tile.with_values(np.ascontiguousarray(tile.values - noise))
        completed = self.compute_cache(params, shifted_tile)
        return select_completions(completed, component_indices) + noise


class _Moments(NamedTuple):
    """The statistics with the prior's pseudo-rows added, and the divisor of each."""

    sums: Array
    mean_counts: Array
    squares: Array
    covariance_counts: Array


@dataclass(frozen=True, eq=False)
class PreparedGaussian(BoundGaussian, PreparedFamily[Array]):
    """A Gaussian family with variance floors.

    Attributes:
        fixed_names: The parameters that the M step must not change.
        prior: With one, the M step finds the posterior mode.
        prior_row_count: What the prior adds to the divisor of a covariance.
        run_size: See `CovarianceStructure`.
    """

    scales: Scales
    fixed_names: frozenset[str]
    prior: ResolvedPrior | None = None
    prior_row_count: float = 0.0
    run_size: int | None = None

    @functools.cached_property
    def structure(self) -> CovarianceStructure:
        return replace(super().structure, run_size=self.run_size)

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        is_fixed = "covariances" in self.fixed_names
        return FlooredGaussianSpace(
            component_count, self.structure, self.scales, get_proportions, is_fixed
        )

    # The M step.

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        """Return the weighted means, and the scatters about them, floored and structured."""
        form = get_form(params.covariances)
        moments = self._add_prior(stats, params)
        means, scatters, second_moments = estimate_scatters(
            *moments, params.means, params.covariances, "means" in self.fixed_names
        )
        if "covariances" in self.fixed_names:
            return {"means": means, "covariances": params.covariances}
        counts = moments.covariance_counts
        scatters = form.apply_floors(scatters, self.scales.compute_floors(second_moments))
        covariances = fit_bounded_covariances(
            self.structure, scatters, counts, params.covariances, self.scales.min_variances
        )
        return {"means": means, "covariances": covariances}

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        multiply = get_form(params.covariances).multiply_matrices
        precisions = get_precisions(params)
        sums, _, squares, counts = self._add_prior(stats, params)
        excess = 0.5 * (squares - counts[:, None, None] * params.covariances)
        return {
            "means": multiply(sums[:, None, :], precisions)[:, 0],
            "covariances": multiply(precisions, multiply(excess, precisions)),
        }

    def _add_prior(self, stats: Statistics, params: Params) -> _Moments:
        if self.prior is None:
            return _Moments(stats.sums, stats.counts, stats.squares, stats.counts)
        prior_sums, prior_squares = self.prior.compute_moments(params)
        return _Moments(
            stats.sums + prior_sums,
            stats.counts + self.prior.shrinkage,
            stats.squares + prior_squares,
            stats.counts + self.prior_row_count,
        )

    # Initialization and local search.

    def stack_runs(self, component_count: int) -> PreparedGaussian:
        return replace(self, run_size=component_count)

    def list_simpler_families(self) -> list[PreparedFamily]:
        if self.width == 1 or self.prior is not None or self.structure.orientation == "I":
            return []
        names = ["diag"] if self.structure.shape == "E" else ["diag", "tied"]
        return [replace(self, settings=replace(self.settings, covariance=name)) for name in names]

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        variances = np.tile((self.scales.widths / DEVIATIONS_PER_WIDTH) ** 2, (len(weights), 1))
        covariances = self.structure.select_form(self.width).from_variances(variances)
        return {"means": compute_weighted_means(block, weights), "covariances": covariances}

    def compute_features(self, block: Block) -> Features:
        return Features(block.values, self.scales.widths)

    def get_initial_centers(self, initial_params: Mapping[str, Array]) -> Array | None:
        return initial_params.get("means")

    def compute_sort_keys(self, params: Params) -> Array:
        return np.round((params.means - params.means[0]) / (self.scales.widths * SORT_RESOLUTION))

    def compute_merge_losses(
        self, params: Params, block: Block, posterior: Array, partners: Integers
    ) -> Array:
        covariances = params.covariances
        form = get_form(covariances)
        counts = posterior @ block.weights
        fractions = (counts / np.maximum(counts + counts[partners], TINY))[:, None, None]
        between = form.compute_outer_products(params.means - params.means[partners])
        merged = fractions * covariances + (1 - fractions) * (
            covariances[partners] + fractions * between
        )
        merged = form.apply_floors(merged, self.scales.compute_floors(merged))
        merged_log_determinants = form.compute_whitening(merged).log_determinants
        log_determinants = get_whitening(params).log_determinants
        losses = counts * (merged_log_determinants - log_determinants)
        partner_losses = counts[partners] * (merged_log_determinants - log_determinants[partners])
        return 0.5 * (losses + partner_losses)

    # Degeneracy.

    @functools.cached_property
    def degeneracy(self) -> NormalDegeneracy:
        is_bounded = "covariances" in self.fixed_names or self.settings.min_variance is not None
        return NormalDegeneracy(self.scales, self.feature_names, is_bounded, self.prior)

    def find_collapsed_components(self, params: Params) -> Mask:
        return self.degeneracy.find_collapsed_components(params)

    def compute_spurious_gains(self, params: Params, row_counts: Array) -> Array:
        return self.degeneracy.compute_spurious_gains(params, row_counts)

    def find_narrow_components(
        self, params: Params, proportions: Array, sample_size: float
    ) -> list[NarrowComponent]:
        return self.degeneracy.find_narrow_components(params, proportions, sample_size)


def select_completions(completed: Array, component_indices: Integers) -> Array:
    """Return (d, n): row t of `complete_rows`, as component `component_indices[t]` imputes it."""
    return completed[component_indices % len(completed), :, np.arange(len(component_indices))].T


def _require_comparable_widths(widths: Array, feature_names: list[str]) -> None:
    if widths.max() > _MAX_WIDTH_RATIO * widths.min():
        order = widths.argsort()
        raise DataError(
            f'this covariance structure rotates the columns, and "{feature_names[order[-1]]}" is '
            f'over a million times as wide as "{feature_names[order[0]]}"; convert them to '
            'comparable units, or use covariance="full"'
        )
