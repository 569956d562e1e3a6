"""Varied partitions of a sample, from which a mixture starts. Each kind finds some optima."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
lazy from scipy.cluster.hierarchy import fcluster, linkage
lazy from scipy.optimize import linear_sum_assignment

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.probabilities import TINY
from spark_em.families.base import PreparedFamily
from spark_em.families.capabilities import get_initial_centers
from spark_em.kernels.agglomeration import merge_by_likelihood
from spark_em.kernels.kmeans import assign_clusters, select_seeds
from spark_em.models.mixture.initialization import ScaledPoints

#: In a partition, a row that belongs to no component.
UNASSIGNED = -1

#: k-means on a few coordinates converges within about this many iterations.
_PROJECTED_ITERATIONS = 3
#: A projection has up to this many coordinates.
_MAX_PROJECTED_WIDTH = 2
#: A random subset has these rows, and more for each coefficient: just enough for an estimate.
_SUBSET_BASE_ROWS = 4
_SUBSET_ROWS_PER_TERM = 2
#: Hierarchical merging takes quadratic time, so it gets this many rows, or some for each component.
_LINKAGE_ROW_COUNT = 200
_LINKAGE_ROWS_PER_COMPONENT = 4
#: It gets at most this fraction of the rows, so that each partition is another.
_MAX_LINKAGE_FRACTION = 0.8
#: All rows are merged once, by likelihood, if there are at most this many. That takes 0.1 s.
_MAX_AGGLOMERATION_ROW_COUNT = 1500
#: A row that is this many times as frequent as any other may be a point mass.
_MIN_POINT_MASS_RATIO = 3


@dataclass(frozen=True, eq=False)
class PartitionSource:
    """Draws partitions: arrays (n,) of component indices. None depends on units or offsets."""

    family: PreparedFamily
    rows: Block
    component_count: int
    rng: np.random.Generator

    @functools.cached_property
    def points(self) -> ScaledPoints:
        return ScaledPoints(self.family.compute_features(self.rows), self.rows.weights)

    def generate_matching_partitions(
        self, initial_params: Mapping[str, Array], is_supervised: bool
    ) -> Iterator[Integers]:
        """Return partitions that are numbered to agree with the user's values or labels."""
        rows = self.rows
        if (centers := get_initial_centers(self.family, initial_params)) is not None:
            return iter([self.points.assign_to_centers(centers)])
        if is_supervised and rows.labels is not None:
            partitions = self.points.generate_kmeans_partitions(self.component_count, self.rng)
            return (
                _match_labels(partition, rows.labels, rows.weights, self.component_count)
                for partition in partitions
            )
        if (proportions := initial_params.get("weights")) is not None:
            return (
                _match_proportions(partition, proportions, rows.weights)
                for partition in self.generate_partitions()
            )
        return self.generate_partitions()

    def generate_partitions(self) -> Iterator[Integers]:
        """Return partitions without end, or one if k is 1. The first, by k-means, is the safest."""
        kmeans = self.points.generate_kmeans_partitions(self.component_count, self.rng)
        if self.component_count == 1:
            return kmeans
        draw_kmeans: Callable[[], Integers] = functools.partial(next, kmeans)
        if self.family.options.is_location_family:
            first_methods = [draw_kmeans] * 3
        else:
            first_methods = [draw_kmeans, self._draw_subsets] * 2
        if self._has_point_mass:
            first_methods.append(self._isolate_point_mass)
        methods: list[Callable[[], Integers]] = [
            self._draw_random_partition,
            self._cluster_projection,
            self._draw_subsets,
            self._cluster_columns,
            self._draw_voronoi_cells,
            self._merge_hierarchically,
            draw_kmeans,
        ]
        first_methods += methods
        if len(self.rows) <= _MAX_AGGLOMERATION_ROW_COUNT:
            first_methods.append(self._merge_by_likelihood)
        order = itertools.chain(first_methods, itertools.cycle(methods))
        return (draw() for draw in order)

    def draw_metric(self) -> Array:
        """Return the rows as complete points (m, n), in one of the scalings."""
        scalings = self.points.complete_scalings
        return scalings[self.rng.integers(len(scalings))]

    @property
    def _has_point_mass(self) -> bool:
        weights = self.rows.weights
        return np.count_nonzero(_MIN_POINT_MASS_RATIO * weights > weights.max()) == 1

    def _isolate_point_mass(self) -> Integers:
        """Give the most frequent row a component, which EM finds only from a narrow start."""
        kmeans = self.points.generate_kmeans_partitions(self.component_count - 1, self.rng)
        partition = next(kmeans)
        partition[self.rows.weights.argmax()] = self.component_count - 1
        return partition

    def _draw_random_partition(self) -> Integers:
        """EM then follows the likelihood alone, and not the largest distances."""
        return self.rng.integers(self.component_count, size=len(self.rows))

    def _draw_subsets(self) -> Integers:
        """These suit components that are not clusters around a center, such as regression lines."""
        k = self.component_count
        row_count = len(self.rows)
        term_count = len(self.family.conditioning.term_names or ())
        if self.family.options.is_location_family:
            term_count = self.family.width
        subset_size = min(_SUBSET_BASE_ROWS + _SUBSET_ROWS_PER_TERM * term_count, row_count // k)
        selected = self._draw_rows(k * max(subset_size, 1))
        partition = np.full(row_count, UNASSIGNED)
        partition[selected] = np.arange(len(selected)) % k
        return partition

    def _cluster_projection(self) -> Integers:
        """Cluster the sphered rows along random directions, which ignores their largest spread."""
        sphered = self.points.complete_scalings[-1]
        directions = self.rng.normal(size=(self._draw_projected_width(), len(sphered)))
        return self._cluster_coordinates(directions @ sphered)

    def _cluster_columns(self) -> Integers:
        points = self.points.complete_scalings[1]
        columns = self.rng.integers(len(points), size=self._draw_projected_width())
        return self._cluster_coordinates(points[columns])

    def _draw_voronoi_cells(self) -> Integers:
        points = self.draw_metric()
        seeds = np.ascontiguousarray(points[:, self._draw_rows(self.component_count)].T)
        return assign_clusters(points, self.points.weights, seeds, 0)

    def _merge_hierarchically(self) -> Integers:
        """Cut the tree of Ward's method on some of the rows."""
        k = self.component_count
        max_count = max(_LINKAGE_ROW_COUNT, _LINKAGE_ROWS_PER_COMPONENT * k)
        row_count = max(min(int(_MAX_LINKAGE_FRACTION * len(self.rows)), max_count), k)
        selected = self._draw_rows(row_count)
        tree = linkage(self.draw_metric()[:, selected].T, "ward")
        partition = np.full(len(self.rows), UNASSIGNED)
        partition[selected] = fcluster(tree, k, "maxclust") - 1
        return partition

    def _merge_by_likelihood(self) -> Integers:
        """Merge the half-sphered rows, which usually leads to the optimum of mclust's start."""
        points = np.ascontiguousarray(self.points.half_sphered.T)
        weights = self.points.weights / np.median(self.points.weights)
        prior_scatter = max(np.square(points).mean(), TINY)
        clusters = merge_by_likelihood(points, weights, prior_scatter, self.component_count)
        return np.unique(clusters, return_inverse=True)[1]

    def _cluster_coordinates(self, points: Array) -> Integers:
        weights = self.points.weights
        seeds = select_seeds(points, weights, self.rng.random((self.component_count, 1)))
        return assign_clusters(points, weights, seeds, _PROJECTED_ITERATIONS)

    def _draw_projected_width(self) -> int:
        return int(self.rng.integers(1, _MAX_PROJECTED_WIDTH + 1))

    def _draw_rows(self, count: int) -> Integers:
        """Return a weighted sample without replacement: the rows of smallest exponential keys."""
        return np.argsort(self.rng.exponential(size=len(self.rows)) / self.rows.weights)[:count]


def _match_labels(
    partition: Integers, labels: Array, weights: Array, component_count: int
) -> Integers:
    """Renumber the clusters to agree best with `labels`, and give each labelled row its label."""
    is_labelled = ~np.isnan(labels)
    known_labels = labels[is_labelled].astype(int)
    overlaps = np.zeros((component_count, component_count))
    np.add.at(overlaps, (partition[is_labelled], known_labels), weights[is_labelled])
    _, cluster_labels = linear_sum_assignment(overlaps, maximize=True)
    matched = cluster_labels[partition]
    matched[is_labelled] = known_labels
    return matched


def _match_proportions(partition: Integers, proportions: Array, weights: Array) -> Integers:
    """Renumber the clusters so that their total weights are in the order of `proportions`."""
    is_assigned = partition != UNASSIGNED
    sizes = np.bincount(partition[is_assigned], weights[is_assigned], len(proportions))
    indices = proportions.argsort()[sizes.argsort().argsort()]
    return np.where(is_assigned, indices[partition], UNASSIGNED)
