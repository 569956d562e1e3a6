"""The multivariate Student t: a normal whose covariance is divided by a latent gamma weight u.

With p observed values at squared distance δ, E u = (ν + p) / (ν + δ). Locations and scatters take
the normal M step with weights γ E u, divided by their sum, which is PX-EM (Liu, Rubin and Wu,
1998). ν maximizes the likelihood itself with u integrated out, as in ECME (Liu and Rubin, 1995).
One scoring step replaces ECME's line search, so that an iteration is still a single pass.

Statistics: the normal `sums` and `squares` with weights γu; `counts` Σγ; `scaled_counts` Σγu;
`log_ratio_sums` Σγ log(1 + δ/ν); and `counts_by_size` (k, d + 1), Σγ for each p.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, gammaln, zeta

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import Positive
from spark_em.core.fields import Field, list_feature_names
from spark_em.core.model import FitContext
from spark_em.core.probabilities import divide_by_weights
from spark_em.core.records import Params, Statistics
from spark_em.core.settings import (
    assign_setting,
    declare_setting,
    to_float_array,
    validate_choice,
    validate_number,
)
from spark_em.core.space import ParameterSpace, ProductSpace, RenamedSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.families.base import BoundFamily, ColumnFamily, FamilyOptions, GetProportions, Totals
from spark_em.families.continuous import ContinuousFamily, bind_normal, prepare_normal
from spark_em.families.covariance_forms import get_form, get_whitening
from spark_em.families.gaussian import BoundGaussian, PreparedGaussian, select_completions
from spark_em.kernels.distances import compute_quadratic_scores
from spark_em.kernels.moments import add_moments

#: Far heavier tails than Cauchy's. As ν goes to zero, the likelihood is unbounded at every row.
MIN_DF = 0.2
#: Here the distribution is indistinguishable from the normal.
MAX_DF = 1e4
#: An estimate within this fraction of either bound is treated as fixed there.
_BOUNDARY_FRACTION = 0.01
#: Moderately heavy tails, from which scoring reaches either bound in a few steps.
_INITIAL_DF = 8.0
#: One scoring step multiplies ν by at most 10…
_MIN_DF_DIVISOR = 0.1
#: …and lowers it no further than to 4 or, if that is lower, by a factor of 1.5.
_MIN_DF_AFTER_STEP = 4
_MAX_DF_DIVISOR = 1.5

_NAMES_FROM_NORMAL = {"means": "locations", "covariances": "scatters"}
_ESTIMATED_DF_OPTIONS = FamilyOptions(needs_backtracking=True, copies_incomplete_tiles=True)
_KNOWN_DF_OPTIONS = FamilyOptions(copies_incomplete_tiles=True)


@dataclass(frozen=True)
class StudentT(ColumnFamily):
    """Heavy-tailed columns. Parameters: `locations` (k, d), `scatters` (k, d, d) and `df` (k,).

    Args:
        columns: By default, all that no other family names.
        df: The degrees of freedom. By default, each component's are estimated.
        covariance: "full" or "diag", the form of the scatters.
    """

    kind: ClassVar[str] = "student-t"

    df: float | None = declare_setting("the degrees of freedom (default: estimated)", None)
    covariance: str = declare_setting("the form of the scatters", "full")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("covariance", self.covariance, ("full", "diag"))
        if self.df is not None:
            assign_setting(self, "df", validate_number("df", self.df, 0))

    def bind(self, fields: tuple[Field, ...]) -> BoundStudentT:
        normal = bind_normal(list_feature_names(fields), self.covariance)
        return BoundStudentT(self, fields, normal=normal)


class _Cache(NamedTuple):
    """The result of `complete_rows`; p, as (n,) or (1,); log(1 + δ/ν) and E u, each (k, n)."""

    completed: Array
    observed_sizes: Integers
    log_ratios: Array
    latent_weights: Array


@dataclass(frozen=True, eq=False)
class BoundStudentT(BoundFamily[_Cache]):
    settings: StudentT
    normal: BoundGaussian

    @property
    def options(self) -> FamilyOptions:
        return _ESTIMATED_DF_OPTIONS if self.settings.df is None else _KNOWN_DF_OPTIONS

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        normal_space = self.normal.build_space(component_count, get_proportions)
        return ProductSpace(
            _LocationScatterSpace(normal_space, _NAMES_FROM_NORMAL),
            _DegreesOfFreedomSpace(component_count, self.settings.df),
        )

    def to_normal_params(self, params: Params) -> Params:
        return Params(means=params.locations, covariances=params.scatters)

    def prepare(self, context: FitContext) -> PreparedStudentT:
        names = _NAMES_FROM_NORMAL.items()
        normal_fixed_names = [normal_name for normal_name, name in names if name in context.fixed]
        values = context.sample.rows.values
        return PreparedStudentT(
            settings=self.settings,
            fields=self.fields,
            normal=prepare_normal(self.normal, context, values, normal_fixed_names),
            fixed_names=frozenset(context.fixed),
        )

    # The E step.

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> _Cache:
        normal_params = params.get_cached(self.to_normal_params)
        d = len(tile.values)
        df = params.df[:, None]
        sizes = d - np.isnan(tile.values).sum(axis=0) if tile.has_missing else np.array([d])
        factors, log_determinants = get_whitening(normal_params)
        completed, corrections = self.normal.complete_rows(normal_params, tile)

        # In place, `out` goes from -δ/2 to 1 + δ/ν, and then to the log density.
        compute_quadratic_scores(completed, normal_params.means, factors, np.zeros(len(df)), out)
        out *= -2 / df
        out += 1
        log_ratios = np.log(out)
        latent_weights = (1 + sizes / df) / out
        np.multiply(log_ratios, -0.5 * (df + sizes), out=out)
        offsets = offsets - 0.5 * (log_determinants + d * np.log(2 * np.pi))
        out += offsets[:, None] + params.get_cached(self._compute_log_peak_ratios)[:, sizes]
        if corrections is not None:
            out += corrections
        return _Cache(completed, sizes, log_ratios, latent_weights)

    def _compute_log_peak_ratios(self, params: Params) -> Array:
        """Return (k, d + 1): the log density at the location less a normal's, for each p."""
        half_df = params.df[:, None] / 2
        half_sizes = np.arange(self.width + 1) / 2
        return gammaln(half_df + half_sizes) - gammaln(half_df) - half_sizes * np.log(half_df)

    def create_statistics(self, params: Params) -> Totals:
        k = len(params.df)
        return self.normal.create_statistics(params.get_cached(self.to_normal_params)) | {
            "scaled_counts": np.zeros(k),
            "log_ratio_sums": np.zeros(k),
            "counts_by_size": np.zeros((k, self.width + 1)),
        }

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: _Cache, weights: Array, totals: Totals
    ) -> None:
        counts = weights.sum(axis=1)
        totals["counts"] += counts
        totals["log_ratio_sums"] += np.einsum("jt,jt->j", weights, cache.log_ratios)
        add_moments(
            cache.completed,
            params.locations,
            weights * cache.latent_weights,
            totals["scaled_counts"],
            totals["sums"],
            totals["squares"],
        )
        if not tile.has_missing:
            totals["counts_by_size"][:, -1] += counts
            return
        # The conditional covariance is proportional to 1 / u, so its weight is γ, not γu.
        get_form(params.scatters).add_conditional_covariances(
            params.get_cached(self.to_normal_params), tile, weights, totals["squares"]
        )
        totals["counts_by_size"] += [
            np.bincount(cache.observed_sizes, component_weights, self.width + 1)
            for component_weights in weights
        ]

    # Summaries, draws and imputation.

    def describe_params(self, params: Params) -> list[Table]:
        scales = np.sqrt(get_form(params.scatters).get_variances(params.scatters))
        return [
            build_component_table("Locations", self.feature_names, params.locations),
            build_component_table("Scales", self.feature_names, scales),
            build_component_table("Degrees of freedom", ["df"], params.df),
        ]

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        normal_params = params.get_cached(self.to_normal_params)
        noise = self.normal.draw_noise(normal_params, component_indices, rng)
        df = params.df[component_indices]
        scales = np.sqrt(df / rng.chisquare(df))
        rows.values[:] = params.locations[component_indices].T + noise.T * scales

    def compute_expected_values(self, params: Params, tile: Block, cache: _Cache) -> Array:
        return cache.completed

    def draw_missing_values(
        self, params: Params, component_indices: Integers, tile: Block, rng: np.random.Generator
    ) -> Array:
        """Draw u from its gamma posterior, and then the missing values, which are normal."""
        cache = self.compute_cache(params, tile)
        means = select_completions(cache.completed, component_indices)
        shapes = (params.df[component_indices] + cache.observed_sizes) / 2
        expected_weights = cache.latent_weights[component_indices, np.arange(len(tile))]
        latent_weights = rng.gamma(shapes, expected_weights / shapes)
        normal_params = params.get_cached(self.to_normal_params)
        normal_draws = self.normal.draw_missing_values(normal_params, component_indices, tile, rng)
        return means + (normal_draws - means) / np.sqrt(latent_weights)


@dataclass(frozen=True, eq=False)
class PreparedStudentT(BoundStudentT, ContinuousFamily[_Cache]):
    settings: StudentT
    normal: PreparedGaussian

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        normal_stats = stats.replace(counts=stats.scaled_counts)
        estimates = self.normal.m_step(normal_stats, params.get_cached(self.to_normal_params))
        df = self._update_df(stats, params) if self.settings.df is None else params.df
        if "df" not in self.fixed_names:
            df = _constrain_df(df, self.settings.df)
        return _rename_from_normal(estimates) | {"df": df}

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        gradient = self.normal.compute_gradient(stats, params.get_cached(self.to_normal_params))
        return _rename_from_normal(gradient) | {"df": self._compute_df_gradient(stats, params)}

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        estimates = self.normal.estimate_initial_params(block, weights)
        df = np.full(len(weights), self.settings.df or _INITIAL_DF)
        return _rename_from_normal(estimates) | {"df": df}

    def _compute_df_gradient(self, stats: Statistics, params: Params) -> Array:
        half_df = params.df[:, None] / 2
        half_sizes = np.arange(self.width + 1) / 2
        digammas = digamma(half_df + half_sizes) - digamma(half_df)
        digamma_sums = (stats.counts_by_size * digammas).sum(axis=1)
        return 0.5 * (digamma_sums - stats.log_ratio_sums + (stats.counts - stats.scaled_counts))

    def _update_df(self, stats: Statistics, params: Params) -> Array:
        """Take a scoring step in 1/ν, where the likelihood is nearly quadratic.

        See Lange et al. (1989).
        """
        df = params.df[:, None]
        p = np.arange(self.width + 1)
        row_information = (zeta(2, df / 2) - zeta(2, (df + p) / 2)) / 4
        row_information -= p * (df + p + 4) / (2 * df * (df + p) * (df + p + 2))
        information = (stats.counts_by_size * row_information).sum(axis=1)
        gradient = self._compute_df_gradient(stats, params)
        relative_steps = divide_by_weights(gradient, params.df * information, 0.0)
        max_divisors = np.maximum(params.df / _MIN_DF_AFTER_STEP, _MAX_DF_DIVISOR)
        return params.df / np.clip(1 - relative_steps, _MIN_DF_DIVISOR, max_divisors)


class _LocationScatterSpace(RenamedSpace):
    """A Gaussian space under other names, except that steps in diagonal scatters are clipped."""

    clip_step = ParameterSpace.clip_step


class _DegreesOfFreedomSpace(ParameterSpace):
    """`df` (k,), which equals `known_df` if the settings give it."""

    def __init__(self, k: int, known_df: float | None) -> None:
        super().__init__({"df": Positive((k,))})
        self._k = k
        self._known_df = known_df

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        if "df" in values and (df := to_float_array("df", values["df"])).ndim == 0:
            values = {**values, "df": np.full(self._k, df)}
        return super().validate_params(values, exact)

    def count_free_parameters(self) -> dict[str, int]:
        return {"df": self._k if self._known_df is None else 0}

    def project_params(self, params: Params) -> Params | None:
        return params.replace(df=_constrain_df(params.df, self._known_df))

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        lower = (1 + _BOUNDARY_FRACTION) * MIN_DF
        upper = (1 - _BOUNDARY_FRACTION) * MAX_DF
        return {"df": np.diag(params.df)[(params.df > lower) & (params.df < upper)]}


def _constrain_df(df: Array, known_df: float | None) -> Array:
    return np.clip(df, MIN_DF, MAX_DF) if known_df is None else np.full(len(df), known_df)


def _rename_from_normal(values: Mapping[str, Array]) -> dict[str, Array]:
    return {name: values[normal_name] for normal_name, name in _NAMES_FROM_NORMAL.items()}
