"""From the clusters of the sample, or of more rows than it holds, to a mixture's statistics."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.aggregation import Aggregate
from spark_em.core.arrays import Integers
from spark_em.core.blocks import Block
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample, count_rows_per_component
from spark_em.families.base import PreparedFamily, count_components
from spark_em.models.mixture.overseeding.clustering import find_clusters
from spark_em.models.mixture.overseeding.embedding import build_embedding
from spark_em.models.mixture.overseeding.point_sets import (
    DriverPoints,
    ExecutorPoints,
    RowIndex,
    build_row_index,
)

logger = logging.getLogger("spark_em")

#: From this k up, k-means++ nearly always leaves some cluster without a center.
MIN_OVERSEEDED_COMPONENTS = 13
#: From this many columns up, Lloyd's algorithm tends to keep rows with their first seeds, at any k.
MIN_OVERSEEDED_WIDTH = 128

#: The search moves to the executors if the sample has less than this fraction of the rows it needs.
_MIN_SAMPLED_FRACTION = 0.5
#: Initial parameters are estimated for this many components at a time, from this many rows of each.
_GROUP_COMPONENTS = 16
_REFERENCE_ROWS = 32
#: Bounds the weights of a tile, or its copies if each component makes one: 8 MB.
_TILE_VALUES = 1 << 20
_MIN_TILE_ROWS = 32


class ClusterStatistics(NamedTuple):
    """The arguments of an M step: statistics, and the parameters about which they were summed."""

    stats: Statistics
    reference: Params


def cluster_sample(
    family: PreparedFamily, sample: Sample, k: int, rng: np.random.Generator
) -> ClusterStatistics:
    """Return the statistics of k clusters of `sample`."""
    points = _embed_sample(family, sample, has_missing=False)
    labels = find_clusters(points, points, k, rng)
    reference = _estimate_reference(family, sample.rows, labels, k)
    return ClusterStatistics(_sum_statistics(family, reference, sample.rows, labels), reference)


def is_sample_too_small(sample: Sample, k: int) -> bool:
    """Return whether the data has more rows than `sample`, and k clusters need them."""
    required_count = k * count_rows_per_component(len(sample.feature_names))
    return not sample.is_complete and sample.row_count < _MIN_SAMPLED_FRACTION * required_count


def cluster_all_rows(
    family: PreparedFamily, sample: Sample, aggregate: Aggregate, k: int, rng: np.random.Generator
) -> ClusterStatistics:
    """Return the statistics of k clusters of as many rows as they need, which stay in their blocks.

    The family's features of a row must not depend on the other rows.
    """
    required_count = k * count_rows_per_component(len(sample.feature_names))
    fraction = sample.fraction * required_count / sample.row_count
    index, weights, has_missing = build_row_index(aggregate, fraction)
    logger.info("start: clustering %d rows where they are stored", len(weights))
    sample_points = _embed_sample(family, sample, has_missing)
    unit = sample.typical_weight
    points = ExecutorPoints(sample_points.embedding, weights / unit, family, index, unit, aggregate)
    labels = find_clusters(points, sample_points, k, rng)

    indices, rows = index.select_rows(sample.rows)
    reference = _estimate_reference(family, rows, labels[indices], k)
    result_bytes = sum(value.nbytes for value in reference.values())
    stats = aggregate(_StatisticsTask(family, reference, index, labels), result_bytes)
    return ClusterStatistics(stats, reference)


def _embed_sample(family: PreparedFamily, sample: Sample, has_missing: bool) -> DriverPoints:
    features = family.compute_features(sample.rows)
    weights = sample.rows.weights / sample.typical_weight
    return DriverPoints(build_embedding(features, weights, has_missing), weights, features.points)


def _estimate_reference(family: PreparedFamily, rows: Block, labels: Integers, k: int) -> Params:
    """Return parameters near each cluster, about which its statistics lose no precision."""
    order = np.argsort(labels, kind="stable")
    offsets = np.searchsorted(labels[order], np.arange(k + 1))
    groups = []
    for first in range(0, k, _GROUP_COMPONENTS):
        components = np.arange(first, min(first + _GROUP_COMPONENTS, k))
        members = [order[offsets[j] : offsets[j + 1]] for j in components]
        selected = [indices[:: len(indices) // _REFERENCE_ROWS + 1] for indices in members]
        # Row 0 stands in for the rows of a group that has none in the sample.
        indices = np.unique(np.concatenate([[0], *selected]))
        weights = np.where(components[:, None] == labels[indices], rows.weights[indices], 0.0)
        groups.append(family.estimate_initial_params(rows[indices], weights))
    values = {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
    return Params(weights=np.full(k, 1 / k), **values)


def _sum_statistics(
    family: PreparedFamily, reference: Params, rows: Block, labels: Integers
) -> Statistics:
    """Return the statistics of `rows` in the components `labels`, without a matrix of (k, n)."""
    k = count_components(reference)
    is_copied = rows.has_missing and family.options.copies_incomplete_tiles
    values_per_row = k * family.width if is_copied else k
    tile_size = max(_TILE_VALUES // values_per_row, _MIN_TILE_ROWS)
    totals = family.create_statistics(reference)
    for start in range(0, len(rows), tile_size):
        tile = rows[start : start + tile_size]
        weights = np.zeros((k, len(tile)))
        weights[labels[start : start + tile_size], np.arange(len(tile))] = tile.weights
        cache = family.compute_cache(reference, tile)
        family.accumulate_statistics(reference, tile, cache, weights, totals)
    return Statistics(**totals)


@dataclass(frozen=True)
class _StatisticsTask:
    family: PreparedFamily
    reference: Params
    index: RowIndex
    labels: Integers

    def __call__(self, block: Block) -> Statistics:
        indices, rows = self.index.select_rows(block)
        return _sum_statistics(self.family, self.reference, rows, self.labels[indices])
