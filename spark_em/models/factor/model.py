"""Factor analysis: y ~ N(mean, loadings loadingsᵀ + diag(uniquenesses)).

The E step is that of one multivariate normal, and imputes only the missing values. The factors are
not imputed, since EM on them converges very slowly where a uniqueness is near zero. The M step
integrates them out and finds the best factor model of the completed covariance, as ECME does, so
complete data needs a single pass.

Statistics: the `counts`, `sums` and `squares` of the Gaussian family, about the current mean.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.capabilities import PlotRequest
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field
from spark_em.core.findings import Finding
from spark_em.core.messages import format_count, format_names
from spark_em.core.model import (
    DEFAULT_SEARCH_ROW_COUNT,
    BoundModel,
    FitContext,
    FitOptions,
    ModelSettings,
    PreparedModel,
)
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.settings import (
    assign_setting,
    declare_setting,
    validate_choice,
    validate_integer,
    validate_names,
)
from spark_em.core.tables import Table
from spark_em.families.averages import compute_medians
from spark_em.families.covariance_forms import DENSE, get_precisions, get_whitening
from spark_em.families.gaussian import BoundGaussian, Gaussian
from spark_em.kernels import low_rank
from spark_em.kernels.products import apply_affine
from spark_em.models.factor.screening import UniquenessScreen
from spark_em.models.factor.space import FactorSpace, FlooredFactorSpace, to_gaussian_params
lazy from spark_em.models.factor.plots import plot_loadings

_NOISE_STRUCTURES = ("diagonal", "isotropic")
#: The statistics are a d × d matrix, which then takes 800 MB.
_MAX_WIDTH = 10_000
#: Bounds the memory of a tile's completed copy, and amortizes Python's overhead.
_TILE_ROWS = 2048
#: The best results of a screen that become starts or moves. Missing values may change their order.
_SCREENED_RESULT_COUNT = 3
#: The EM steps that complete the missing values, before the covariance is screened.
_COMPLETION_STEP_COUNT = 2
#: The search's sample grows with the width, so that its covariance matrix is well conditioned.
_SEARCH_ROWS_PER_FEATURE = 32
#: The floor of a uniqueness, relative to its column's variance. A Heywood case converges to it.
_DIAGONAL_FLOOR = 1e-7
#: The same for isotropic noise. It is estimated in closed form, so only rounding limits it.
_ISOTROPIC_FLOOR = 1e-12
#: The likelihood is flat near the floor, so a Heywood case may stop up to this factor above it.
_HEYWOOD_FLOOR_MULTIPLE = 100


@dataclass(frozen=True)
class FactorAnalysis(ModelSettings):
    """Factor analysis or, with isotropic noise, probabilistic PCA.

    Parameters: `mean` (d,), `loadings` (d, factors) and `uniquenesses` (d,), in the data's units.
    The factors are unrotated: loadingsᵀ diag(uniquenesses)⁻¹ loadings is diagonal and descending.

    Args:
        factors: The number of factors.
        columns: Numeric, array or ML vector columns. By default, all columns.
        noise: "diagonal", or "isotropic" for one uniqueness that all columns share.
    """

    kind: ClassVar[str] = "factor-analysis"
    outputs: ClassVar[tuple[str, ...]] = ("scores", "log_density")

    factors: int = declare_setting("the number of factors", type=int)
    columns: Sequence[str] | None = declare_setting(
        "the columns to fit (default: all)", None, nargs="+"
    )
    noise: str = declare_setting(
        "isotropic gives probabilistic PCA", "diagonal", choices=_NOISE_STRUCTURES
    )

    def __post_init__(self) -> None:
        assign_setting(self, "factors", validate_integer("factors", self.factors))
        validate_choice("noise", self.noise, _NOISE_STRUCTURES)
        if self.columns is not None:
            assign_setting(self, "columns", validate_names("columns", self.columns))

    def bind(self, fields: tuple[Field, ...]) -> BoundFactorAnalysis:
        gaussian = BoundGaussian(Gaussian(), fields)
        if gaussian.width > _MAX_WIDTH:
            raise DataError(
                f"FactorAnalysis is limited to {_MAX_WIDTH:,} columns, and the data has "
                f'{gaussian.width:,}; use em.GaussianMixture(1, covariance="low-rank", '
                f"rank={self.factors})"
            )
        return BoundFactorAnalysis(self, gaussian)


@dataclass(frozen=True, eq=False)
class BoundFactorAnalysis(BoundModel):
    settings: FactorAnalysis
    gaussian: BoundGaussian

    @property
    def _is_isotropic(self) -> bool:
        return self.settings.noise == "isotropic"

    def constraints(self, width: int) -> FactorSpace:
        return FactorSpace(width, self.settings.factors, self._is_isotropic)

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        """Return `scores`, the factors' means given the observed values, and `log_density`."""
        marginal = params.get_cached(to_gaussian_params)
        score_matrix = np.ascontiguousarray((get_precisions(marginal)[0] @ params.loadings).T)
        factor_count = self.settings.factors
        tile_results = []
        for tile in block.split_rows(_TILE_ROWS):
            out = np.empty((1 + factor_count, len(tile)))  # The log densities, then the scores.
            if "log_density" in outputs:
                completed = self.gaussian.compute_log_densities(
                    marginal, tile, np.zeros(1), out[:1]
                )
            else:
                completed = self.gaussian.compute_cache(marginal, tile)
            centered = completed[0] - params.mean[:, None]
            apply_affine(centered, score_matrix, np.zeros(factor_count), out[1:])
            tile_results.append(out)
        results = np.hstack(tile_results)
        scores = {}
        if "scores" in outputs:
            scores["scores"] = results[1:].T.copy()
        if "log_density" in outputs:
            scores["log_density"] = results[0]
        return scores

    def impute_values(self, params: Params, block: Block, rng: np.random.Generator | None) -> Array:
        marginal = params.get_cached(to_gaussian_params)
        if rng is None:
            imputed = self.gaussian.compute_cache(marginal, block)[0]
        else:
            component_indices = np.zeros(len(block), int)
            imputed = self.gaussian.draw_missing_values(marginal, component_indices, block, rng)
        return np.where(np.isnan(block.values), imputed, block.values)

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        marginal = params.get_cached(to_gaussian_params)
        self.gaussian.draw(marginal, np.zeros(len(rows), int), rows, rng)

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        def build_table(title: str, header: list[str], columns: list[Array]) -> Table:
            rows = zip(feature_names, np.column_stack(columns), strict=True)
            return Table(title, ["", *header], [(name, *row) for name, row in rows])

        header = [*(f"factor {index}" for index in range(self.settings.factors)), "uniqueness"]
        variances = params.get_cached(to_gaussian_params).covariances[0].diagonal()
        estimates = [params.mean, params.loadings, params.uniquenesses]
        standardized = [
            params.loadings / np.sqrt(variances)[:, None],
            params.uniquenesses / variances,
        ]
        return [
            build_table("Estimates", ["mean", *header], estimates),
            build_table("Standardised", header, standardized),
        ]

    def plot_fit(self, request: PlotRequest) -> Figure:
        return plot_loadings(request)

    def prepare(self, context: FitContext) -> PreparedFactorAnalysis:
        self._require_identifiability(context)
        fixed_uniquenesses = context.fixed.get("uniquenesses")
        if self._is_isotropic and fixed_uniquenesses is not None and np.ptp(fixed_uniquenesses):
            raise SettingError("with isotropic noise the fixed uniquenesses must all be equal")
        variances = _estimate_variances(context)
        if self._is_isotropic:
            variances = np.full(len(variances), variances.mean())
        if not variances.all():
            name = self.gaussian.feature_names[variances.argmin()]
            raise DataError(f'column "{name}" does not vary; leave it out')
        fixed_names = frozenset(context.fixed)
        return PreparedFactorAnalysis(self.settings, self.gaussian, variances, fixed_names)

    def _require_identifiability(self, context: FitContext) -> None:
        width = self.gaussian.width
        factor_count = self.settings.factors
        counts = self.constraints(width).count_free_parameters()
        free_count = sum(counts[name] for name in {"loadings", "uniquenesses"} - set(context.fixed))
        factors = format_count(factor_count, "factor")
        if factor_count >= width or free_count > width * (width + 1) // 2:
            raise DataError(
                f"{format_count(width, 'column')} cannot identify {factors}: the model has more "
                "parameters than their covariance matrix; lower factors"
            )
        row_count = len(context.sample.rows)
        if row_count <= factor_count + 1:
            raise DataError(
                f"{factors} would fit the data's {format_count(row_count, 'distinct row')} exactly"
            )


def _estimate_variances(context: FitContext) -> Array:
    """Return each column's mean square about its median; from all data if the sample gives 0."""
    task = functools.partial(_sum_squared_deviations, compute_medians(context.sample.rows.values))
    totals = task(context.sample.rows)
    if not totals.squares.all():
        totals = context.aggregate(task)
    return totals.squares / totals.observed_weights


def _sum_squared_deviations(centers: Array, block: Block) -> Statistics:
    deviations = block.values - centers[:, None]
    return Statistics(
        squares=np.nan_to_num(deviations) ** 2 @ block.weights,
        observed_weights=(~np.isnan(deviations)).astype(float) @ block.weights,
    )


@dataclass(frozen=True, eq=False)
class PreparedFactorAnalysis(BoundFactorAnalysis, PreparedModel):
    """The model for one fit. The columns' `variances` scale the starts and the floors."""

    variances: Array
    fixed_names: frozenset[str]

    @property
    def _floors(self) -> Array:
        return (_ISOTROPIC_FLOOR if self._is_isotropic else _DIAGONAL_FLOOR) * self.variances

    @property
    def fit_options(self) -> FitOptions:
        row_count = _SEARCH_ROWS_PER_FEATURE * len(self.variances)
        return FitOptions(search_row_count=max(row_count, DEFAULT_SEARCH_ROW_COUNT))

    def constraints(self, width: int) -> FlooredFactorSpace:
        is_fixed = "uniquenesses" in self.fixed_names
        return FlooredFactorSpace(self._floors, self.settings.factors, self._is_isotropic, is_fixed)

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        """Yield the best optima of a screen, or one start if only one optimum is of interest."""
        params = Params(
            mean=compute_medians(sample.rows.values),
            loadings=np.zeros((len(self.variances), self.settings.factors)),
            uniquenesses=self.variances / 2,
        )
        if not self._is_screened or "uniquenesses" in initial_params:
            yield self.m_step(self.e_step(params, sample.rows), params.replace(**initial_params))
            return
        if "mean" in self.fixed_names:
            params = params.replace(mean=initial_params["mean"])
        for _ in range(_COMPLETION_STEP_COUNT if sample.rows.has_missing else 0):
            params = self.m_step(self.e_step(params, sample.rows), params)
        yield from self._run_screen(params, sample, lambda screen: screen.screen_random_starts(rng))

    def propose_moves(self, params: Params, sample: Sample) -> Iterator[Params]:
        """Yield optima in which other uniquenesses are zero."""
        if self._is_screened:
            yield from self._run_screen(
                params, sample, lambda screen: screen.screen_heywood_moves(params.uniquenesses)
            )

    @property
    def _is_screened(self) -> bool:
        return not self._is_isotropic and self.fixed_names <= {"mean"}

    def _run_screen(
        self, params: Params, sample: Sample, search: Callable[[UniquenessScreen], list[Array]]
    ) -> Iterator[Params]:
        """Yield the best results of `search`, on the sample as completed under `params`."""
        factor_count = self.settings.factors
        mean, covariance = self._estimate_moments(self.e_step(params, sample.rows), params)
        results = search(UniquenessScreen(covariance, factor_count, self._floors))
        for uniquenesses in results[:_SCREENED_RESULT_COUNT]:
            loadings = low_rank.estimate_loadings(covariance, factor_count, uniquenesses)
            yield Params(mean=mean, loadings=loadings, uniquenesses=uniquenesses)

    def e_step(self, params: Params, block: Block) -> Statistics:
        marginal = params.get_cached(to_gaussian_params)
        totals = self.gaussian.create_statistics(marginal)
        conditional_covariances = np.zeros(marginal.covariances.shape)
        log_correction = 0.0
        for tile in block.split_rows(_TILE_ROWS):
            completed, corrections = self.gaussian.complete_rows(marginal, tile)
            weights = np.ascontiguousarray(tile.weights[None])
            # The conditional covariances are kept apart, since the trace below must exclude them.
            complete_tile = replace(tile, has_missing=False)
            self.gaussian.accumulate_statistics(marginal, complete_tile, completed, weights, totals)
            if corrections is not None:
                log_correction += (corrections * weights).sum()
                DENSE.add_conditional_covariances(marginal, tile, weights, conditional_covariances)

        # The rows' squared Mahalanobis distances sum to a trace, so none is computed separately.
        distance_sum = (get_precisions(marginal) * totals["squares"]).sum()
        log_determinant = get_whitening(marginal).log_determinants[0]
        log_normalizer = log_determinant + len(params.mean) * np.log(2 * np.pi)
        deviance = totals["counts"][0] * log_normalizer + distance_sum
        totals["squares"] += conditional_covariances
        return Statistics(log_likelihood=log_correction - 0.5 * deviance, **totals)

    def _estimate_moments(self, stats: Statistics, params: Params) -> tuple[Array, Array]:
        """Return the next mean, and the covariance of the completed rows about it."""
        is_mean_fixed = "mean" in self.fixed_names
        shift = np.zeros(len(params.mean)) if is_mean_fixed else stats.sums[0] / stats.counts[0]
        return params.mean + shift, stats.squares[0] / stats.counts[0] - np.outer(shift, shift)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        factor_count = self.settings.factors
        mean, covariance = self._estimate_moments(stats, params)
        uniquenesses = params.uniquenesses
        if "uniquenesses" not in self.fixed_names:
            uniquenesses = low_rank.estimate_uniquenesses(
                covariance,
                factor_count,
                uniquenesses,
                self._floors,
                self._is_isotropic,
                params.loadings if "loadings" in self.fixed_names else None,
            )
        loadings = low_rank.estimate_loadings(covariance, factor_count, uniquenesses)
        return Params(mean=mean, loadings=loadings, uniquenesses=uniquenesses)

    def gradient(self, stats: Statistics, params: Params) -> Params:
        """Return the gradient by the chain rule, from that in the marginal covariance matrix."""
        marginal = params.get_cached(to_gaussian_params)
        precision = get_precisions(marginal)[0]
        residual = 0.5 * (stats.squares[0] - stats.counts[0] * marginal.covariances[0])
        covariance_gradient = precision @ (residual @ precision)
        return Params(
            mean=stats.sums[0] @ precision,
            loadings=2 * covariance_gradient @ params.loadings,
            uniquenesses=covariance_gradient.diagonal(),
        )

    def report_findings(self, params: Params) -> list[Finding]:
        is_at_floor = params.uniquenesses <= _HEYWOOD_FLOOR_MULTIPLE * self._floors
        if "uniquenesses" in self.fixed_names or not is_at_floor.any():
            return []
        indices = np.flatnonzero(is_at_floor).tolist()
        feature_names = self.gaussian.feature_names
        message = (
            f"Heywood case: the uniqueness of {format_names(feature_names[i] for i in indices)} is "
            "at its lower bound, so the factors reproduce it exactly; lower factors, or omit a "
            "column that nearly duplicates another"
        )
        return [Finding("heywood-case", message, {"uniquenesses": indices, "loadings": indices})]
