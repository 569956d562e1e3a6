"""Emission distributions that are fitted to given sets of steps, for starts and moves."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.records import Params
from spark_em.families import capabilities
from spark_em.families.base import PreparedFamily, gather_statistics

#: Log densities are raised to this, so that their cumulative sums keep a precision of 1e-5 nats.
_MIN_LOG_DENSITY = -1e6


def fit_emissions(
    family: PreparedFamily, steps: Block, weights: Array, typical_weight: float
) -> Params:
    """Return the family's smoothed M step for m components, whose steps have `weights` (m, n)."""
    reference = Params(**family.estimate_initial_params(steps, weights))
    stats = gather_statistics(family, reference, steps, weights)
    params = Params(**family.m_step(stats, reference))
    return capabilities.smooth_params(family, params, stats.counts / typical_weight)


def score_fitted_emissions(
    family: PreparedFamily, steps: Block, weights: Array, typical_weight: float
) -> tuple[Array, Array]:
    """Return the log densities (m, n) under `fit_emissions`, and its spurious gains (m,)."""
    params = fit_emissions(family, steps, weights, typical_weight)
    log_densities = np.empty(weights.shape)
    family.compute_log_densities(params, steps, np.zeros(len(weights)), log_densities)
    row_counts = weights.sum(axis=1) / typical_weight
    spurious_gains = typical_weight * capabilities.compute_spurious_gains(
        family, params, row_counts
    )
    return np.fmax(log_densities, _MIN_LOG_DENSITY, out=log_densities), spurious_gains
