"""k factor analyzers: y = means[j] + loadings[j] f + e, f ~ N(0, I), e ~ N(0, uniquenesses[j]).

That is a normal distribution with the covariance Λ Λᵀ + Ψ, which is never formed: time and memory
are linear in d (Ghahramani and Hinton, 1996).

Parameters: `means` (k, d), `loadings` Λ (k, d, q) and `uniquenesses` (k, d), the diagonal of Ψ.
Statistics: `counts`, and the moments of f and e that `kernels.factor_moments` defines. The noise e
is a residual under the parameters of the E step, so a cluster far from the origin stays exact.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError
from spark_em.core.messages import format_count
from spark_em.core.model import FitContext
from spark_em.core.records import Params, Statistics
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.families.base import (
    BoundFamily,
    FamilyOptions,
    GetProportions,
    Totals,
    gather_statistics,
)
from spark_em.families.capabilities import sum_log_densities
from spark_em.families.continuous import ContinuousFamily
from spark_em.families.degeneracy import ResidualDegeneracy
from spark_em.families.gaussian import BoundGaussian, Gaussian
from spark_em.families.low_rank_m_step import estimate_low_rank_params
from spark_em.families.low_rank_space import FlooredLowRankSpace, LowRankSpace, generate_subspace
from spark_em.kernels import low_rank
from spark_em.kernels.factor_moments import add_factor_moments
from spark_em.kernels.factor_posterior import (
    FactorComponents,
    arrange_components,
    compute_factor_scores,
)

#: A summary of thousands of columns could not be read.
_MAX_DISPLAYED_COLUMNS = 100
#: For 4 to 10,000 columns, the measured factors are 1 to 3 in the E step and 2 to 6 in the M step.
_STEP_COST = 4.0
#: The power iterations that find a start's loadings.
_POWER_ITERATIONS = 4
#: A restart takes this many EM steps before it is compared with its component.
_RESTART_STEP_COUNT = 12
_MAX_RESTART_COUNT = 16
#: Bounds values × rank × (steps + k) over all restarts, each unit of which takes about 1 ns.
_RESTART_WORK_BUDGET = 1 << 26
#: In nats. A restart that gains less has probably only converged further at the same optimum.
_MIN_RESTART_GAIN = 0.5
#: The restarts are the same in every fit.
_RESTART_SEED = 0


@dataclass(frozen=True, eq=False)
class BoundLowRankGaussian(BoundFamily[None]):
    """There is no cache: the factors are computed again for the rows of nonzero weight."""

    settings: Gaussian
    rank: int

    options = FamilyOptions(
        copies_incomplete_tiles=True, is_location_family=True, step_cost=_STEP_COST
    )

    @property
    def _diagonal(self) -> BoundGaussian:
        return BoundGaussian(replace(self.settings, covariance="diag", rank=None), self.fields)

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        return LowRankSpace(component_count, self.width, self.rank)

    def prepare(self, context: FitContext) -> PreparedLowRankGaussian:
        self._require_identifiability(context)
        fixed_names = frozenset(context.fixed)
        normal = self._diagonal.prepare(replace(context, fixed={}))
        if "uniquenesses" in fixed_names:
            normal = replace(normal, fixed_names=frozenset({"covariances"}))
        return PreparedLowRankGaussian(
            self.settings, self.fields, self.rank, normal=normal, fixed_names=fixed_names
        )

    def _require_identifiability(self, context: FitContext) -> None:
        if context.fixed.keys() & {"loadings", "uniquenesses"}:
            return
        max_rank = low_rank.compute_max_rank(self.width)
        if self.rank > max_rank:
            hint = f"lower rank to {max_rank:,} or less, or use" if max_rank else "use"
            raise DataError(
                f"rank={self.rank} is too large for {format_count(self.width, 'column')}: the "
                f'covariance would have more parameters than a full one; {hint} covariance="full"'
            )
        row_count = len(context.sample.rows)
        if row_count <= self.rank + 1:
            raise DataError(
                f"rank={self.rank} would fit the data's {format_count(row_count, 'distinct row')} "
                "exactly; lower rank"
            )

    # The E step.

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> None:
        no_factors = np.empty((len(out), 0, len(tile)))
        components = _get_components(params)
        compute_factor_scores(tile.values, tile.has_missing, components, offsets, out, no_factors)

    def compute_cache(self, params: Params, tile: Block) -> None:
        return None

    def create_statistics(self, params: Params) -> Totals:
        k, d, rank = params.loadings.shape
        return {
            "counts": np.zeros(k),
            "factor_moments": np.zeros((k, rank + 1, rank + 1)),
            "cross_moments": np.zeros((k, rank + 1, d)),
            "noise_squares": np.zeros((k, d)),
        }

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: None, weights: Array, totals: Totals
    ) -> None:
        add_factor_moments(
            tile.values,
            tile.has_missing,
            _get_components(params),
            weights,
            totals["factor_moments"],
            totals["cross_moments"],
            totals["noise_squares"],
        )
        totals["counts"][:] = totals["factor_moments"][:, 0, 0]

    # Summaries, draws and imputation.

    def describe_params(self, params: Params) -> list[Table]:
        variances = low_rank.compute_variances(params.loadings, params.uniquenesses)
        marginal = Params(means=params.means, covariances=variances[:, None])
        tables = self._diagonal.describe_params(marginal)
        fractions = (params.loadings**2 / variances[:, :, None]).mean(axis=1)
        factor_names = [f"factor {index}" for index in range(self.rank)]
        return [
            *(replace(table, max_displayed_rows=_MAX_DISPLAYED_COLUMNS) for table in tables),
            build_component_table("Mean fraction of variance explained", factor_names, fractions),
        ]

    def select_covariances(self, params: Params, columns: Sequence[int]) -> Array:
        """Return the dense covariances (k, m, m) of m `columns`."""
        return low_rank.compute_covariances(
            params.loadings[:, columns], params.uniquenesses[:, columns]
        )

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        deviations = _draw_deviations(params, component_indices, rng)
        rows.values[:] = (params.means[component_indices] + deviations).T

    def compute_expected_values(self, params: Params, tile: Block, cache: None) -> Array:
        expected = params.loadings @ _compute_factor_means(params, tile)
        expected += params.means[:, :, None]
        return expected

    def draw_missing_values(
        self, params: Params, component_indices: Integers, tile: Block, rng: np.random.Generator
    ) -> Array:
        """Return a random deviation plus the conditional mean of the row less that deviation."""
        deviations = _draw_deviations(params, component_indices, rng)
        shifted_tile = tile.with_values(np.ascontiguousarray(tile.values - deviations.T))
        factor_means = _compute_factor_means(params, shifted_tile)
        factors = factor_means[component_indices, :, np.arange(len(tile))]
        deviations += _apply_loadings(params, component_indices, factors)
        return (params.means[component_indices] + deviations).T


@dataclass(frozen=True, eq=False, kw_only=True)
class PreparedLowRankGaussian(BoundLowRankGaussian, ContinuousFamily[None]):
    """The uniquenesses have the floors of `normal`, a diagonal Gaussian family."""

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        is_fixed = "uniquenesses" in self.fixed_names
        return FlooredLowRankSpace(component_count, self.rank, self.normal.scales, is_fixed)

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        components = _get_components(params)
        return estimate_low_rank_params(
            stats, params, components, self.normal.scales, self.fixed_names
        )

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        components = _get_components(params)
        slopes = stats.cross_moments * components.scales[:, None]
        excess = stats.noise_squares - stats.counts[:, None]
        return {
            "means": slopes[:, 0],
            "loadings": (components.axes @ slopes[:, 1:]).mT,
            "uniquenesses": 0.5 * excess / params.uniquenesses,
        }

    # Initialization and local search.

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        diagonal = self.normal.estimate_initial_params(block, weights)
        start = _build_start(diagonal["means"], diagonal["covariances"][:, 0], self.rank)
        params = self._run_em_steps(start, block, weights, _POWER_ITERATIONS)
        canonical = low_rank.to_canonical_rotation(params.loadings, params.uniquenesses)
        return dict(params.replace(loadings=canonical))

    def propose_restarts(
        self, params: Params, block: Block, compute_weights: Callable[[], Array]
    ) -> Iterator[Params]:
        """Yield `params` with better factors, if any of several restarts of a component finds some.

        Local optima differ in which columns have small uniquenesses. A fit of a higher rank reveals
        more such columns, and each restart perturbs its uniquenesses at random.
        """
        k, d = params.means.shape
        work = block.values.size * self.rank * (_RESTART_STEP_COUNT + k)
        restart_count = min(_RESTART_WORK_BUDGET // work, _MAX_RESTART_COUNT)
        if restart_count == 0:
            return
        weights = compute_weights()
        variances = low_rank.compute_variances(params.loadings, params.uniquenesses)
        high_rank = min(2 * (self.rank + 1), d - 1)
        high_rank_start = _build_start(params.means, variances, high_rank)
        high_rank_fit = self._run_em_steps(high_rank_start, block, weights, _POWER_ITERATIONS)

        # The restarts are one stack of components, with those of each restart consecutive.
        rng = np.random.default_rng(_RESTART_SEED)
        starts = Params(
            means=np.tile(params.means, (restart_count, 1)),
            loadings=np.tile(np.sqrt(variances / self.rank)[:, :, None], (restart_count, 1, 1))
            * rng.standard_normal((restart_count * k, d, self.rank)),
            uniquenesses=np.tile(high_rank_fit.uniquenesses, (restart_count, 1))
            * rng.lognormal(size=(restart_count * k, d)),
        )
        stacked_weights = np.tile(weights, (restart_count, 1))
        restarts = self._run_em_steps(starts, block, stacked_weights, _RESTART_STEP_COUNT)
        gains = sum_log_densities(self, restarts, block, stacked_weights).reshape(-1, k)
        gains -= sum_log_densities(self, params, block, weights)
        is_collapsed = self.find_collapsed_components(restarts).reshape(-1, k)
        gains[is_collapsed & ~self.find_collapsed_components(params)] = 0.0

        row_weight = np.median(block.weights)
        improved = np.flatnonzero(gains.max(axis=0) > _MIN_RESTART_GAIN * row_weight)
        if len(improved):
            best_indices = gains.argmax(axis=0)[improved] * k + improved
            values = {name: params[name].copy() for name in restarts}
            for name, value in values.items():
                value[improved] = restarts[name][best_indices]
            yield params.replace(**values)

    def _run_em_steps(self, params: Params, block: Block, weights: Array, count: int) -> Params:
        """Run EM for fixed `weights` (k, n). A step is a power iteration on each scatter matrix."""
        unconstrained = replace(self, fixed_names=frozenset())
        for _ in range(count):
            stats = gather_statistics(self, params, block, weights)
            params = Params(**unconstrained.m_step(stats, params))
        return params

    def get_initial_centers(self, initial_params: Mapping[str, Array]) -> Array | None:
        return self.normal.get_initial_centers(initial_params)

    # Degeneracy.

    @functools.cached_property
    def degeneracy(self) -> ResidualDegeneracy:
        is_bounded = self.normal.degeneracy.is_bounded
        return ResidualDegeneracy(
            self.normal.scales, self.feature_names, is_bounded, prior=None, term_count=self.rank + 1
        )

    def to_normal_params(self, params: Params) -> Params:
        """Return diagonal variances that are at their floors only where Σ is nearly singular.

        A uniqueness may be zero in a regular Σ, and its column then varies given the others. In a
        singular Σ, some column's conditional variance is at most q + 1 times its uniqueness.
        """
        conditional = low_rank.compute_conditional_variances(params.loadings, params.uniquenesses)
        variances = np.maximum(params.uniquenesses, conditional / (self.rank + 1))
        return Params(
            means=params.means,
            covariances=variances[:, None],
            marginal_variances=params.uniquenesses + (params.loadings**2).sum(axis=2),
        )


def _build_start(means: Array, variances: Array, rank: int) -> Params:
    """Return components with generic loadings, on the scale of the `variances` (k, d)."""
    loadings = np.sqrt(variances)[:, :, None] * generate_subspace(means.shape[1], rank)
    return Params(means=means, loadings=loadings, uniquenesses=variances)


def _get_components(params: Params) -> FactorComponents:
    return params.get_cached(_arrange_components)


def _arrange_components(params: Params) -> FactorComponents:
    return arrange_components(params.means, params.loadings, params.uniquenesses)


def _compute_factor_means(params: Params, tile: Block) -> Array:
    """Return each component's means of the factors given the observed values, (k, q, n)."""
    k, _, rank = params.loadings.shape
    factor_means = np.empty((k, rank, len(tile)))
    scores = np.empty((k, len(tile)))
    components = _get_components(params)
    compute_factor_scores(
        tile.values, tile.has_missing, components, np.zeros(k), scores, factor_means
    )
    return components.axes @ factor_means


def _apply_loadings(params: Params, component_indices: Integers, factors: Array) -> Array:
    """Return (n, d): each row of `factors` (n, q) times the loadings of its component."""
    products = np.zeros((len(factors), params.means.shape[1]))
    for index, values in enumerate(factors.T):
        products += params.loadings[component_indices, :, index] * values[:, None]
    return products


def _draw_deviations(
    params: Params, component_indices: Integers, rng: np.random.Generator
) -> Array:
    """Return deviations (n, d) from the means of the given components."""
    _, d, rank = params.loadings.shape
    factors = rng.standard_normal((len(component_indices), rank))
    noise = rng.standard_normal((len(component_indices), d))
    noise *= np.sqrt(params.uniquenesses)[component_indices]
    return noise + _apply_loadings(params, component_indices, factors)
