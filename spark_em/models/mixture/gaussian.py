"""The Gaussian mixture: p(y) = Σ_j weights[j] N(y | means[j], covariances[j]).

Without a prior it is the mixture of the family `Gaussian`. A conjugate prior adds pseudo-rows to
the family's M step, and its log density to the objective.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.errors import SettingError
from spark_em.core.fields import Field
from spark_em.core.model import FitContext
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.core.settings import (
    assign_setting,
    declare_setting,
    validate_integer,
    validate_names,
)
from spark_em.families.conjugate_prior import ConjugatePrior, ResolvedPrior, parse_prior
from spark_em.families.covariance_forms import get_whitening
from spark_em.families.covariance_settings import (
    COVARIANCE_NAMES,
    LOW_RANK,
    RANK_HELP,
    validate_rank,
)
from spark_em.families.gaussian import Gaussian, PreparedGaussian
from spark_em.families.min_variance import MIN_VARIANCE_HELP, MinVariance, validate_min_variance
from spark_em.models.mixture.model import MAX_COMPONENTS, BoundMixture, MixtureSettings
from spark_em.models.mixture.prepared import PointEstimateMixture, PreparedMixture
from spark_em.models.mixture.stacking import StackedMixture

#: The weight of the prior mean, in rows (Fraley and Raftery, 2007).
_DEFAULT_SHRINKAGE = 0.01
#: EM iterations for the moments of incomplete data. They only set a prior, and need not converge.
_INCOMPLETE_MOMENT_ITERATIONS = 20

type PriorSpec = ConjugatePrior | Mapping[str, object] | bool | None


@dataclass(frozen=True)
class GaussianMixture(MixtureSettings):
    """A mixture of normal distributions, by maximum likelihood or, with a prior, by MAP.

    Args:
        k: The number of components.
        columns: Numeric, array or ML vector columns. By default, all of them.
        covariance: "full", "diag", "tied", "spherical", or one of the codes "EII" to "VVV".
            "low-rank" is a mixture of factor analysers, in which `loadings` (k, d, rank) and
            `uniquenesses` (k, d) replace `covariances`.
        prior: An `em.ConjugatePrior`, or True for its defaults (Fraley and Raftery, 2007): the
            data's mean, shrinkage 0.01, d + 2 degrees of freedom, and the data's covariance divided
            by k^(2/d).
        min_variance: The smallest variance of a component, in the columns' squared units: one
            number, or one for each column. It replaces the default floor, and no component then
            counts as degenerate.
        rank: The number of factors in each low-rank covariance.
    """

    kind: ClassVar[str] = "gaussian-mixture"

    k: int = declare_setting("the number of components", type=int)
    columns: Sequence[str] | None = declare_setting(
        "the columns to fit (default: all)", None, nargs="+"
    )
    covariance: str = declare_setting("the covariance structure", "full", choices=COVARIANCE_NAMES)
    prior: PriorSpec = declare_setting(
        "find the mode under a weak conjugate prior", None, action="store_true"
    )
    _: KW_ONLY
    min_variance: MinVariance = declare_setting(MIN_VARIANCE_HELP, None, type=float, nargs="+")
    rank: int | None = declare_setting(RANK_HELP, None, type=int)

    def __post_init__(self) -> None:
        assign_setting(self, "k", validate_integer("k", self.k, maximum=MAX_COMPONENTS))
        assign_setting(self, "rank", validate_rank(self.covariance, self.rank))
        if self.columns is not None:
            assign_setting(self, "columns", validate_names("columns", self.columns))
        assign_setting(self, "min_variance", validate_min_variance(self.min_variance))
        has_prior = self.prior is not None and self.prior is not False
        if has_prior and self.covariance == LOW_RANK:
            raise SettingError(
                f'covariance="{LOW_RANK}" has no conjugate prior; omit prior, and set min_variance '
                "to bound the variances"
            )
        assign_setting(self, "prior", parse_prior(self.prior) if has_prior else None)

    def build_family(self) -> Gaussian:
        return Gaussian(
            self.columns, self.covariance, min_variance=self.min_variance, rank=self.rank
        )

    def bind(self, fields: tuple[Field, ...]) -> BoundMixture:
        if self.prior is None:
            return super().bind(fields)
        return BoundMapMixture(self, self.build_family().bind(fields))


@dataclass(frozen=True, eq=False)
class BoundMapMixture(BoundMixture):
    """A Gaussian mixture with a conjugate prior, whose defaults are not known yet."""

    settings: GaussianMixture

    def prepare(self, context: FitContext) -> PreparedMixture:
        mixture = super().prepare(context)
        family = mixture.family
        assert isinstance(family, PreparedGaussian)
        mean, covariance = estimate_overall_moments(family, context.sample)
        defaults = ResolvedPrior(
            mean,
            shrinkage=_DEFAULT_SHRINKAGE,
            dof=covariance.shape[1] + 2,
            scale=covariance / self.component_count ** (2 / len(mean)),
        )
        prior = parse_prior(self.settings.prior).resolve_defaults(defaults)
        # The normal-inverse-Wishart density has the factor |Σ|^(-prior_row_count / 2).
        family = replace(family, prior=prior, prior_row_count=prior.dof + prior.order + 2)
        return MapMixture(self.settings, family, mixture.is_supervised, mixture.typical_weight)


@dataclass(frozen=True, eq=False)
class MapMixture(PointEstimateMixture):
    """A Gaussian mixture fitted by maximum a posteriori estimation."""

    family: PreparedGaussian

    def log_prior(self, params: Params) -> float:
        """Return the log prior plus a constant that makes it independent of the data's units."""
        return float(self._compute_log_priors(params).sum())

    def stack_runs(self, sample: Sample, rng: np.random.Generator) -> StackedMixture | None:
        stacked = super().stack_runs(sample, rng)
        return stacked and replace(stacked, compute_log_priors=self._compute_log_priors)

    def _compute_log_priors(self, params: Params) -> Array:
        prior = self.family.prior
        assert prior is not None
        log_ratios = get_whitening(params).log_determinants - prior.log_determinant
        half_distances = prior.compute_half_distances(params)
        return -(0.5 * self.family.prior_row_count * log_ratios + half_distances)


def estimate_overall_moments(family: PreparedGaussian, sample: Sample) -> tuple[Array, Array]:
    """Return the sample's mean (d,), and its unbiased covariance as a stack of one.

    The covariance is diagonal if `family`'s are, and otherwise unconstrained.
    """
    settings = GaussianMixture(
        1, covariance="diag" if family.structure.orientation == "I" else "full"
    )
    unconstrained = replace(family, settings=settings.build_family(), fixed_names=frozenset())
    model = PointEstimateMixture(settings, unconstrained, is_supervised=False, typical_weight=1.0)

    rows = sample.rows
    params = model.fit_weighted_rows(rows, rows.weights[None])
    if rows.has_missing:
        for _ in range(_INCOMPLETE_MOMENT_ITERATIONS):
            params = model.m_step(model.e_step(params, rows), params)
    row_count = max(sample.total_weight, len(rows), 2)
    return params.means[0], params.covariances * row_count / (row_count - 1)
