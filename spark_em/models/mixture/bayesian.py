"""The Gaussian mixture by variational Bayes (Bishop, 2006, section 10.2; Blei and Jordan, 2006).

Parameters: `means`, `covariances` (the inverses of the expected precisions) and `counts` (each
component's total responsibility) determine the posterior. `weights` are its means.

The E step is the Gaussian mixture's, with other terms in place of the log weights. The M step is
that of the posterior mode, with another number of pseudo-rows.
"""

from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import digamma, gammaln
lazy from matplotlib.figure import Figure

from spark_em.core.arrays import Array, Integers
from spark_em.core.capabilities import PlotRequest
from spark_em.core.constraints import NonNegative
from spark_em.core.errors import SettingError
from spark_em.core.fields import Field
from spark_em.core.model import FitContext, PreparedModel
from spark_em.core.records import Params, Statistics
from spark_em.core.settings import assign_setting, declare_setting, validate_choice, validate_number
from spark_em.core.space import ParameterSpace, ProductSpace
from spark_em.families.conjugate_prior import ResolvedPrior, parse_prior
from spark_em.families.covariance_forms import get_whitening
from spark_em.families.gaussian import PreparedGaussian
from spark_em.models.mixture.gaussian import GaussianMixture, PriorSpec, estimate_overall_moments
from spark_em.models.mixture.model import BoundMixture
from spark_em.models.mixture.prepared import PointEstimateMixture, PreparedMixture
from spark_em.models.mixture.weight_priors import WEIGHT_PRIORS, WeightPrior
lazy from spark_em.models.mixture.plots import plot_mixture

_STRUCTURE_NAMES = ("full", "diag")
#: A component with a smaller fraction of the rows is empty, and would show only its prior.
_MIN_PLOTTED_FRACTION = 1e-4


@dataclass(frozen=True)
class BayesianGaussianMixture(GaussianMixture):
    """A Gaussian mixture by variational Bayes, which leaves unnecessary components empty.

    Args:
        k: The maximum number of components.
        columns: Numeric, array or ML vector columns. By default, all of them.
        covariance: "full" or "diag".
        prior: An `em.ConjugatePrior`. The defaults are scikit-learn's: the data's mean and
            covariance, shrinkage 1, and d degrees of freedom (1 for "diag").
        weight_prior: "dirichlet-process" or "dirichlet".
        concentration: The parameter of the weight prior; a smaller one favors fewer components.
            By default, 1 / k.
        min_variance: As for `em.GaussianMixture`.
    """

    kind: ClassVar[str] = "bayesian-gaussian-mixture"

    covariance: str = declare_setting("the covariance structure", "full", choices=_STRUCTURE_NAMES)
    prior: PriorSpec = declare_setting("", True)
    weight_prior: str = declare_setting(
        "the weights' prior", "dirichlet-process", choices=tuple(WEIGHT_PRIORS)
    )
    concentration: float | None = declare_setting(
        "the concentration of the weights' prior (default: 1/k)", None, type=float
    )
    #: Not a setting of this model, whose covariances are never low-rank.
    rank: None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        assign_setting(self, "prior", self.prior or True)
        validate_choice("covariance", self.covariance, _STRUCTURE_NAMES)
        validate_choice("weight_prior", self.weight_prior, WEIGHT_PRIORS)
        if self.concentration is not None:
            validate_number("concentration", self.concentration, 0)
        super().__post_init__()
        if parse_prior(self.prior).shrinkage == 0:
            raise SettingError(
                "the prior's shrinkage must be above 0 in a BayesianGaussianMixture, since a flat "
                "prior has no evidence; GaussianMixture accepts shrinkage=0"
            )

    def bind(self, fields: tuple[Field, ...]) -> BoundMixture:
        return BoundVariationalMixture(self, self.build_family().bind(fields))


class _CountSpace(ParameterSpace):
    """`counts`, which determine `weights` and so add no free parameter."""

    def __init__(self, component_count: int) -> None:
        super().__init__({"counts": NonNegative((component_count,))})

    def count_free_parameters(self) -> dict[str, int]:
        return {"counts": 0}

    def clip_step(self, origin: Params, params: Params) -> Params:
        """Return `params` as they are: a step to a negative count is rejected, not shortened."""
        return params

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        return {}


class _VariationalSpace(ProductSpace):
    """A mixture's space with `counts`, from which a projection recomputes `weights`."""

    def __init__(self, mixture_space: ParameterSpace, weight_prior: WeightPrior) -> None:
        [component_count] = mixture_space["weights"].shape
        super().__init__(mixture_space, _CountSpace(component_count))
        self._weight_prior = weight_prior

    def project_params(self, params: Params) -> Params | None:
        if not params.counts.min() >= 0:
            return None
        weights = self._weight_prior.compute_posterior_means(params.counts)
        return super().project_params(params.replace(weights=weights))


@dataclass(frozen=True, eq=False)
class BoundVariationalMixture(BoundMixture):
    """A variational mixture that knows its columns. It scores rows by the point estimates."""

    settings: BayesianGaussianMixture

    @property
    def weight_prior(self) -> WeightPrior:
        concentration = self.settings.concentration or 1 / self.component_count
        return WEIGHT_PRIORS[self.settings.weight_prior](concentration)

    def constraints(self, width: int) -> ParameterSpace:
        return _VariationalSpace(super().constraints(width), self.weight_prior)

    def plot_fit(self, request: PlotRequest) -> Figure | None:
        counts = request.params.counts
        components = np.flatnonzero(counts > _MIN_PLOTTED_FRACTION * counts.sum()).tolist()
        return plot_mixture(self, self.family, request, components)

    def prepare(self, context: FitContext) -> PreparedMixture:
        if context.fixed:
            raise SettingError(
                "a variational fit cannot fix parameters; give them a concentrated prior"
            )
        mixture = super().prepare(context)
        family = mixture.family
        assert isinstance(family, PreparedGaussian)
        mean, covariance = estimate_overall_moments(family, context.sample)
        defaults = ResolvedPrior(mean, shrinkage=1.0, dof=covariance.shape[1], scale=covariance)
        prior = parse_prior(self.settings.prior).resolve_defaults(defaults)
        family = replace(family, prior=prior, prior_row_count=prior.dof)
        return VariationalMixture(
            self.settings, family, mixture.is_supervised, mixture.typical_weight
        )


class _Posterior(NamedTuple):
    """The normal-Wishart posteriors of the k components, in Bishop's notation.

    Attributes:
        shrinkages: β, (k,).
        dofs: ν, (k,).
        half_dofs: (ν - i) / 2 for each row i of a Wishart matrix, (k, order).
    """

    shrinkages: Array
    dofs: Array
    half_dofs: Array


@dataclass(frozen=True, eq=False)
class VariationalMixture(BoundVariationalMixture, PreparedMixture):
    """A variational mixture whose prior is known. Its objective is the evidence lower bound."""

    family: PreparedGaussian

    @property
    def _prior(self) -> ResolvedPrior:
        assert self.family.prior is not None
        return self.family.prior

    def _compute_posterior(self, params: Params) -> _Posterior:
        prior = self._prior
        dofs = prior.dof + params.counts
        half_dofs = (dofs[:, None] - np.arange(prior.order)) / 2
        return _Posterior(prior.shrinkage + params.counts, dofs, half_dofs)

    def compute_log_weights(self, params: Params) -> Array:
        """Return E[log weight] + E[log density] - (log density at the point estimates)."""
        shrinkages, dofs, half_dofs = self._compute_posterior(params)
        width = params.means.shape[1]
        corrections = digamma(half_dofs).mean(axis=1) + np.log(2 / dofs) - 1 / shrinkages
        return self.weight_prior.compute_expected_logs(params.counts) + 0.5 * width * corrections

    def m_step(self, stats: Statistics, params: Params) -> Params:
        weights = self.weight_prior.compute_posterior_means(stats.counts)
        return Params(weights=weights, counts=stats.counts, **self.family.m_step(stats, params))

    def log_prior(self, params: Params) -> float:
        """Return -KL(posterior ‖ prior), which completes the E step's term to the lower bound."""
        counts = params.counts
        weight_prior = self.weight_prior
        expected_log_likelihood = counts @ weight_prior.compute_expected_logs(counts)
        weight_divergence = expected_log_likelihood - weight_prior.compute_log_evidence(counts)
        return -float(self._compute_component_divergences(params).sum() + weight_divergence)

    def _compute_component_divergences(self, params: Params) -> Array:
        """Return KL(posterior ‖ prior) for each component's mean and covariance."""
        prior = self._prior
        shrinkages, dofs, half_dofs = self._compute_posterior(params)
        width = params.means.shape[1]
        shrinkage_ratios = prior.shrinkage / shrinkages
        normal_terms = 0.5 * width * (shrinkage_ratios - 1 - np.log(shrinkage_ratios))

        log_determinants = get_whitening(params).log_determinants + width * np.log(dofs)
        half_counts = params.counts[:, None] / 2
        log_gamma_ratios = gammaln(half_dofs - half_counts) - gammaln(half_dofs)
        wishart_terms = 0.5 * (
            prior.dof * (log_determinants - prior.log_determinant) - width * dofs
        )
        wishart_terms += width * (log_gamma_ratios + half_counts * digamma(half_dofs)).mean(axis=1)
        return normal_terms + wishart_terms + prior.compute_half_distances(params)

    def build_point_model(self) -> PreparedModel:
        family = replace(self.family, prior=None)
        return PointEstimateMixture(self.settings, family, self.is_supervised, self.typical_weight)

    def compute_canonical_order(self, params: Params) -> Integers:
        """Return the components by decreasing count, so that the empty ones come last."""
        return np.argsort(-params.counts, kind="stable")
