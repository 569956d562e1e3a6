"""Agglomeration of clusters, from their moments alone.

Ward's cost, the growth of the scatter, is converted to nats by the pair's own variance, less the
entropy of the pair's weights. Otherwise, halving a large or wide cluster would count for more than
keeping a small or narrow one.
"""

import numpy as np
from scipy.special import xlogy

from spark_em.core.arrays import Array, Integers
from spark_em.core.probabilities import TINY
from spark_em.models.mixture.overseeding.embedding import Moments
from spark_em.models.mixture.overseeding.point_sets import sum_by_label

#: A cluster's variance is shrunk toward the pooled one as if by this many rows.
_PRIOR_ROW_COUNT = 2.0
#: Overlapping clusters gain nothing over the entropy. They are ranked by this fraction of Ward's
#: cost, which is small enough for a cluster of ten rows to outlast the halves of 20,000.
_MIN_COST_FRACTION = 0.02
#: Partners are found for this many clusters at a time, which bounds the matrix of distances.
_TILE_CLUSTERS = 512
#: The pooled variance is at least this fraction of the total, below which it is rounding error.
_MIN_VARIANCE_FRACTION = 1e-12


def merge_clusters(moments: Moments, k: int, prior_count: float) -> tuple[Integers, Moments]:
    """Return the new index of each cluster, and the moments of the at most k merged clusters."""
    pooled_variance = estimate_pooled_variance(moments)
    new_indices: Integers = np.arange(len(moments))
    while len(moments) > k:
        partners = _find_partners(moments, prior_count)
        costs = _compute_merge_costs(moments, partners, pooled_variance)
        # Half of the surplus at a time, so that the last and costliest merges are chosen singly.
        cheapest = np.argsort(costs, kind="stable")[: (len(moments) - k + 1) // 2]
        targets = _select_targets(cheapest, partners)
        totals = sum_by_label(moments.totals, np.ones(len(targets)), targets, targets.max() + 1)
        moments = Moments(totals, moments.width)
        new_indices = targets[new_indices]
    return new_indices, moments


def estimate_pooled_variance(moments: Moments) -> float:
    """Return the mean squared distance of a point from the true center of its cluster."""
    degrees_of_freedom = max(np.maximum(moments.counts - 1, 0).sum(), 1.0)
    scatter = max(moments.compute_scatters().sum(), _MIN_VARIANCE_FRACTION * moments.squares.sum())
    return float(max(scatter / degrees_of_freedom, TINY))


def compute_classification_likelihood(moments: Moments) -> float:
    """Return the log-likelihood of the points and labels as spherical normals, up to a constant."""
    counts = moments.counts
    prior_scatter = _PRIOR_ROW_COUNT * estimate_pooled_variance(moments)
    degrees_of_freedom = np.maximum(counts - 1, 0) + _PRIOR_ROW_COUNT
    variances = (moments.compute_scatters() + prior_scatter) / degrees_of_freedom
    return float(xlogy(counts, counts).sum() - 0.5 * moments.width * counts @ np.log(variances))


def _find_partners(moments: Moments, prior_count: float) -> Integers:
    """Return for each cluster the other center that is nearest to its points."""
    coefficients = moments.compute_coefficients(prior_count)
    partners = []
    for start in range(0, len(moments), _TILE_CLUSTERS):
        distances = moments.totals[start : start + _TILE_CLUSTERS] @ coefficients.T
        np.fill_diagonal(distances[:, start:], np.inf)
        partners.append(distances.argmin(axis=1))
    return np.concatenate(partners)


def _compute_merge_costs(moments: Moments, partners: Integers, pooled_variance: float) -> Array:
    """Return the nats that each cluster and its partner would lose as one."""
    merged = Moments(moments.totals + moments.totals[partners], moments.width)
    scatters = moments.compute_scatters()
    separate_scatters = scatters + scatters[partners]
    ward_costs = np.maximum(merged.compute_scatters() - separate_scatters, 0.0)
    growth = ward_costs / (separate_scatters + _PRIOR_ROW_COUNT * pooled_variance)
    degrees_of_freedom = np.maximum(merged.counts - 2, 0) + _PRIOR_ROW_COUNT
    mean_width = moments.width * merged.observed_counts.mean(axis=1) / merged.counts
    losses = 0.5 * mean_width * degrees_of_freedom * np.log1p(growth)

    own_terms = xlogy(moments.counts, moments.counts)
    entropies = xlogy(merged.counts, merged.counts) - own_terms - own_terms[partners]
    # A second mean gains half a nat for each coordinate by chance.
    return np.maximum(losses - entropies - 0.5 * mean_width, _MIN_COST_FRACTION * losses)


def _select_targets(sources: Integers, partners: Integers) -> Integers:
    """Return each cluster's new index after merging `sources`, in order, into their partners.

    A merge is skipped if it would form a chain, whose cost is not known.
    """
    targets = np.arange(len(partners))
    is_target = np.zeros(len(partners), bool)
    for source in sources.tolist():
        partner = partners[source]
        if not is_target[source] and targets[partner] == partner:
            targets[source] = partner
            is_target[partner] = True
    return np.unique(targets, return_inverse=True)[1]
