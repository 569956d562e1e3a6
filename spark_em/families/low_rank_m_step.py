"""The M step of k factor analyzers. Each of its stages raises a lower bound on the likelihood.

Textbook EM regresses each column on the factors. It barely moves where the noise is small, which
is usual in wide rows, so two further stages follow that need no further statistics:

1. The factors' own mean and covariance are estimated, and folded into the means and the loadings
   (parameter expansion: Liu, Rubin and Wu, 1998).
2. The uniquenesses maximize a tighter bound, with the exact log det Σ linearized in them (Zhou, Hu,
   Zhou and Lange, 2019). A uniqueness then nears zero, or leaves it, at a geometric rate.
"""

from collections.abc import Collection

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.probabilities import MIN_TOTAL_WEIGHT
from spark_em.core.records import Params, Statistics
from spark_em.families.low_rank_space import compute_uniqueness_floors
from spark_em.families.scales import Scales
from spark_em.kernels import low_rank
from spark_em.kernels.factor_posterior import FactorComponents

#: A factor variance below this fraction of the factors' mean square is rounding error.
_MIN_FACTOR_VARIANCE_FRACTION = 4e-15


def estimate_low_rank_params(
    stats: Statistics,
    params: Params,
    components: FactorComponents,
    scales: Scales,
    fixed_names: Collection[str],
) -> dict[str, Array]:
    """Return the next parameters, from `stats` that were computed under `params`."""
    rank = params.loadings.shape[2]
    has_weight = stats.counts > MIN_TOTAL_WEIGHT
    divisors = np.where(has_weight, stats.counts, np.inf)[:, None, None]
    moments = stats.factor_moments / divisors
    moments[~has_weight] = np.eye(rank + 1)
    cross_moments = stats.cross_moments / divisors
    squares = np.where(has_weight[:, None], stats.noise_squares / divisors[:, 0], 1.0)

    # The regression of the noise on the factors, in units of its standard deviations.
    is_mean_free = "means" not in fixed_names
    factor_means = is_mean_free * moments[:, 1:, :1]
    noise_means = is_mean_free * cross_moments[:, :1]
    residual_variances = squares - noise_means[:, 0] ** 2
    regression_loadings = components.loadings[:, :, :rank]
    shifts = noise_means[:, 0] + (regression_loadings @ factor_means)[:, :, 0]
    deviations = np.sqrt(params.uniquenesses)
    loadings = params.loadings
    if "loadings" not in fixed_names:
        roots, inverse_roots = _factorize_covariances(moments[:, 1:, 1:], factor_means)
        products = (cross_moments[:, 1:] - factor_means * noise_means).swapaxes(1, 2)
        slopes = products @ inverse_roots
        residual_variances -= low_rank.sum_squares(slopes)
        regression_loadings = regression_loadings + slopes @ inverse_roots
        loadings = deviations[:, :, None] * (regression_loadings @ (roots @ components.axes.mT))

    uniquenesses = params.uniquenesses
    if "uniquenesses" not in fixed_names:
        variances = low_rank.compute_variances(loadings, squares * uniquenesses)
        floors = compute_uniqueness_floors(scales, variances)
        # Subtract the part that is due to the factors' posterior covariance, Wᵀ W.
        posterior_parts = regression_loadings @ components.whitening.swapaxes(1, 2)
        mean_squares = uniquenesses * (residual_variances - low_rank.sum_squares(posterior_parts))
        em_uniquenesses = np.maximum(uniquenesses * residual_variances, floors)
        conditional_variances = low_rank.compute_conditional_variances(loadings, em_uniquenesses)
        optimal = np.sqrt(np.maximum(mean_squares, 0)) * np.sqrt(conditional_variances)
        uniquenesses = np.maximum(optimal, floors)
    means = params.means + deviations * shifts
    return {"means": means, "loadings": loadings, "uniquenesses": uniquenesses}


def _factorize_covariances(second_moments: Array, means: Array) -> tuple[Array, Array]:
    """Return C^½ and C^-½, for the covariance C of `second_moments` about `means` (k, q, 1).

    The root is symmetric, so it does not rotate the factors.
    """
    variances, axes = np.linalg.eigh(second_moments - means * means.swapaxes(1, 2))
    floors = _MIN_FACTOR_VARIANCE_FRACTION * np.linalg.trace(second_moments)[:, None]
    deviations = np.sqrt(np.maximum(variances, floors))[:, None, :]
    return (axes * deviations) @ axes.mT, (axes / deviations) @ axes.mT
