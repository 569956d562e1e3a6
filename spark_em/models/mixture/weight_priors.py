"""Conjugate priors of a mixture's weights. `counts` (k,) are the total responsibilities."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, digamma, gammaln

from spark_em.core.arrays import Array


@dataclass(frozen=True)
class DirichletPrior:
    """The symmetric Dirichlet distribution."""

    concentration: float

    def compute_posterior_means(self, counts: Array) -> Array:
        concentrations = counts + self.concentration
        return concentrations / concentrations.sum()

    def compute_expected_logs(self, counts: Array) -> Array:
        """Return E[log weights] under the posterior."""
        concentrations = counts + self.concentration
        return digamma(concentrations) - digamma(concentrations.sum())

    def compute_log_evidence(self, counts: Array) -> float:
        """Return the log ratio of the posterior's normalizing constant to the prior's."""
        prior = np.full(len(counts), self.concentration)
        log_ratios = gammaln(prior + counts) - gammaln(prior)
        return log_ratios.sum() - gammaln((prior + counts).sum()) + gammaln(prior.sum())


@dataclass(frozen=True)
class StickBreakingPrior:
    """The Dirichlet process, truncated at k components, with the methods of `DirichletPrior`.

    Component j has a Beta(1, concentration) fraction of the weight that those before it leave.
    """

    concentration: float

    def _compute_posterior_shapes(self, counts: Array) -> tuple[Array, Array]:
        """Return the shapes (α, β) of each fraction's Beta posterior."""
        later_counts = np.append(counts[:0:-1].cumsum()[::-1], 0)
        return 1 + counts, self.concentration + later_counts

    def compute_posterior_means(self, counts: Array) -> Array:
        alpha, beta = self._compute_posterior_shapes(counts)
        remainders = np.append(1, (beta / (alpha + beta))[:-1].cumprod())
        weights = alpha / (alpha + beta) * remainders
        return weights / weights.sum()

    def compute_expected_logs(self, counts: Array) -> Array:
        alpha, beta = self._compute_posterior_shapes(counts)
        total_digammas = digamma(alpha + beta)
        log_remainders = np.append(0, (digamma(beta) - total_digammas)[:-1].cumsum())
        return digamma(alpha) - total_digammas + log_remainders

    def compute_log_evidence(self, counts: Array) -> float:
        alpha, beta = self._compute_posterior_shapes(counts)
        return (betaln(alpha, beta) - betaln(1, self.concentration)).sum()


type WeightPrior = DirichletPrior | StickBreakingPrior

WEIGHT_PRIORS: dict[str, type[WeightPrior]] = {
    "dirichlet-process": StickBreakingPrior,
    "dirichlet": DirichletPrior,
}
