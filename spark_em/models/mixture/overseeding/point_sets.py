"""The points that are clustered: in the driver's memory, or in blocks on the executors.

Either way the driver holds one label for each point, and the same functions process the tiles.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
lazy from scipy.sparse import csr_array

from spark_em.core.aggregation import Aggregate
from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.families.base import PreparedFamily
from spark_em.kernels.hashing import Keys, hash_rows, sum_weights_by_key, to_uniforms
from spark_em.models.mixture.overseeding.embedding import Embedding, Moments, Points

#: The label of a point that is in no cluster yet.
UNASSIGNED = -1

#: The distances of one matrix product: enough to amortize packing the centers, 4 MB in float32.
_PRODUCT_VALUES = 1 << 20
_MIN_PRODUCT_ROWS = 256
#: The points of a tile on the driver, whose float64 copy should stay in the L3 cache.
_TILE_VALUES = 1 << 20
#: Partial sums are added up once they have this many times the rows of their total.
_MAX_PARTIAL_SUM_FACTOR = 2
#: A point stays in its own center unless the others there weigh this much, in typical rows.
_MIN_REMAINING_COUNT = 0.5


class Centers(NamedTuple):
    """k centers, in the points' dtype.

    Attributes:
        coefficients: See `Moments.compute_coefficients`.
        counts: The weight of each cluster.
        prior_count: The weight of the origin in each center.
    """

    coefficients: Points
    counts: Array
    prior_count: float


def build_centers(moments: Moments, prior_count: float, embedding: Embedding) -> Centers:
    coefficients = moments.compute_coefficients(prior_count).astype(embedding.dtype)
    return Centers(coefficients, moments.counts.copy(), prior_count)


class Partition(NamedTuple):
    """Each point's cluster and squared distance from the center that it chose, and the moments."""

    labels: Integers
    distances: Array
    moments: Moments


def find_nearest_centers(
    points: Points, weights: Array, labels: Integers, centers: Centers
) -> tuple[Integers, Array]:
    """Return each point's nearest center, and its squared distance.

    A point is left out of the center of its current cluster, in `labels`. With many coordinates it
    would otherwise be nearest to that center merely by being part of it, and never move.
    """
    own_weights = np.minimum(weights, 1.0)
    remaining_counts = centers.counts[labels] - own_weights
    is_left_out = (labels != UNASSIGNED) & (remaining_counts >= _MIN_REMAINING_COUNT)
    factors = np.ones(len(points))
    factors[is_left_out] += own_weights[is_left_out] / (
        remaining_counts[is_left_out] + centers.prior_count
    )

    nearest = np.empty(len(points), np.int64)
    min_distances = np.empty(len(points))
    row_count = max(_PRODUCT_VALUES // len(centers.counts), _MIN_PRODUCT_ROWS)
    for start in range(0, len(points), row_count):
        rows = slice(start, start + row_count)
        distances = points[rows] @ centers.coefficients.T
        row_indices = np.arange(len(distances))
        distances[row_indices, labels[rows]] *= factors[rows] ** 2
        nearest[rows] = distances.argmin(axis=1)
        min_distances[rows] = distances[row_indices, nearest[rows]]
    return nearest, np.maximum(min_distances, 0.0)


def sum_by_label(values: Points, weights: Array, labels: Integers, label_count: int) -> Array:
    """Return the weighted sum of the rows of `values` with each label, in float64."""
    shape = (label_count, len(labels))
    return csr_array((weights, (labels, np.arange(len(labels)))), shape) @ values


class _Tile(NamedTuple):
    """Some points, with their `indices` in the point set."""

    indices: Integers
    points: Points
    weights: Array


class _ClusterSums(NamedTuple):
    clusters: Integers
    totals: Array


@dataclass(frozen=True)
class _PartialPartition:
    """The result of some tiles. It lists only the clusters that occur, since a tile has few."""

    cluster_count: int
    assignments: list[tuple[Integers, Integers, Array]]
    sums: list[_ClusterSums]

    def __add__(self, other: _PartialPartition) -> _PartialPartition:
        sums = self.sums + other.sums
        if sum(len(part.clusters) for part in sums) > _MAX_PARTIAL_SUM_FACTOR * self.cluster_count:
            sums = [_ClusterSums(np.arange(self.cluster_count), self.add_sums(sums))]
        return _PartialPartition(self.cluster_count, self.assignments + other.assignments, sums)

    def add_sums(self, sums: list[_ClusterSums]) -> Array:
        result = np.zeros((self.cluster_count, sums[0].totals.shape[1]))
        for clusters, totals in sums:
            result[clusters] += totals
        return result


@dataclass(frozen=True)
class _PartitionTask:
    """Moves a tile's points to their nearest `centers`, if any, and sums them by cluster."""

    labels: Integers
    cluster_count: int
    centers: Centers | None

    def __call__(self, tile: _Tile) -> _PartialPartition:
        labels = self.labels[tile.indices]
        distances = np.zeros(len(labels))
        if self.centers is not None:
            labels, distances = find_nearest_centers(
                tile.points, tile.weights, labels, self.centers
            )
        clusters, local_labels = np.unique(labels, return_inverse=True)
        totals = sum_by_label(tile.points, tile.weights, local_labels, len(clusters))
        assignment = (tile.indices, labels, distances)
        return _PartialPartition(self.cluster_count, [assignment], [_ClusterSums(clusters, totals)])


class PointSet(Protocol):
    """Points in a fixed order, with `weights` in typical rows."""

    @property
    def embedding(self) -> Embedding: ...

    @property
    def weights(self) -> Array: ...

    def run_task(self, task: _PartitionTask) -> _PartialPartition:
        """Return the sum of `task` over all tiles."""

    def with_embedding(self, embedding: Embedding) -> PointSet:
        """Return the same rows under another `embedding`."""


def assign_points(point_set: PointSet, labels: Integers, centers: Centers) -> Partition:
    """Move each point from its cluster in `labels` to the nearest of `centers`."""
    return _run_partition_task(point_set, _PartitionTask(labels, len(centers.counts), centers))


def sum_points(point_set: PointSet, labels: Integers) -> Partition:
    """Return the partition that has these `labels`. Its distances are zero."""
    return _run_partition_task(point_set, _PartitionTask(labels, int(labels.max()) + 1, None))


def _run_partition_task(point_set: PointSet, task: _PartitionTask) -> Partition:
    """Return the result of `task`, renumbered without the empty clusters."""
    result = point_set.run_task(task)
    labels = np.empty(len(task.labels), np.int64)
    distances = np.empty(len(task.labels))
    for indices, tile_labels, tile_distances in result.assignments:
        labels[indices] = tile_labels
        distances[indices] = tile_distances
    clusters, labels = np.unique(labels, return_inverse=True)
    moments = Moments(result.add_sums(result.sums), point_set.embedding.width)
    return Partition(labels, distances, moments[clusters])


@dataclass(frozen=True)
class DriverPoints:
    """A `PointSet` of the `features` (m, n) of the driver's sample, which are embedded once."""

    embedding: Embedding
    weights: Array
    features: Array

    @functools.cached_property
    def points(self) -> Points:
        return self.embedding.embed_features(self.features)

    def with_embedding(self, embedding: Embedding) -> DriverPoints:
        return replace(self, embedding=embedding)

    def run_task(self, task: _PartitionTask) -> _PartialPartition:
        return functools.reduce(operator.add, map(task, self._generate_tiles()))

    def _generate_tiles(self) -> Iterator[_Tile]:
        indices = np.arange(len(self.points))
        row_count = max(_TILE_VALUES // self.points.shape[1], _MIN_PRODUCT_ROWS)
        for start in range(0, len(indices), row_count):
            rows = slice(start, start + row_count)
            yield _Tile(indices[rows], self.points[rows], self.weights[rows])


@dataclass(frozen=True)
class RowIndex:
    """Numbers a subset of the distinct rows by their `keys`, which are in ascending order."""

    keys: Keys

    def select_rows(self, block: Block) -> tuple[Integers, Block]:
        """Return the numbers of the block's rows that are in the subset, and those rows."""
        keys = hash_rows(block)
        is_selected = keys <= self.keys[-1]
        if not is_selected.all():
            block = block[np.flatnonzero(is_selected)]
        return np.searchsorted(self.keys, keys[is_selected]), block


@dataclass(frozen=True)
class _SelectedKeys:
    """Distinct keys with their total weights, and whether a value of their rows may be missing."""

    keys: Keys
    weights: Array
    has_missing: bool

    def __add__(self, other: _SelectedKeys) -> _SelectedKeys:
        keys = np.concatenate([self.keys, other.keys])
        weights = np.concatenate([self.weights, other.weights])
        first_indices, total_weights = sum_weights_by_key(keys, weights)
        has_missing = self.has_missing or other.has_missing
        return _SelectedKeys(keys[first_indices], total_weights, has_missing)


def _select_keys(fraction: float, block: Block) -> _SelectedKeys:
    keys = hash_rows(block)
    is_selected = to_uniforms(keys) < fraction
    return _SelectedKeys(keys[is_selected], block.weights[is_selected], block.has_missing)


def build_row_index(aggregate: Aggregate, fraction: float) -> tuple[RowIndex, Array, bool]:
    """Return the index of a `fraction` of the distinct rows, their weights, and `has_missing`."""
    selected = aggregate(functools.partial(_select_keys, fraction))
    keys, indices = np.unique(selected.keys, return_inverse=True)
    return RowIndex(keys), np.bincount(indices, selected.weights), selected.has_missing


@dataclass(frozen=True)
class _BlockTask:
    """Embeds the indexed rows of a block, and passes them to `task` as one tile."""

    family: PreparedFamily
    embedding: Embedding
    index: RowIndex
    typical_weight: float
    task: Callable[[_Tile], _PartialPartition]

    def __call__(self, block: Block) -> _PartialPartition:
        indices, rows = self.index.select_rows(block)
        points = self.embedding.embed_features(self.family.compute_features(rows).points)
        return self.task(_Tile(indices, points, rows.weights / self.typical_weight))


@dataclass(frozen=True)
class ExecutorPoints:
    """A `PointSet` of the rows in `index`, which stay in their blocks. Each task is a pass."""

    embedding: Embedding
    weights: Array
    family: PreparedFamily
    index: RowIndex
    typical_weight: float
    aggregate: Aggregate

    def with_embedding(self, embedding: Embedding) -> ExecutorPoints:
        return replace(self, embedding=embedding)

    def run_task(self, task: _PartitionTask) -> _PartialPartition:
        block_task = _BlockTask(self.family, self.embedding, self.index, self.typical_weight, task)
        return self.aggregate(block_task, 8 * task.cluster_count * self.embedding.width)
