"""k clusters of a point set, by rounds of over-seeding, k-means and merging.

k-means differs from Lloyd's in two ways, which matter when a cluster has fewer points than
coordinates: a point is left out of its own center, and the centers are shrunk toward the origin by
the ratio of the variances within and between clusters, as in the James-Stein estimator.
"""

import logging

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.probabilities import TINY
from spark_em.models.mixture.overseeding.embedding import Moments
from spark_em.models.mixture.overseeding.merging import (
    compute_classification_likelihood,
    estimate_pooled_variance,
    merge_clusters,
)
from spark_em.models.mixture.overseeding.point_sets import (
    UNASSIGNED,
    DriverPoints,
    Partition,
    PointSet,
    assign_points,
    build_centers,
    find_nearest_centers,
    sum_points,
)

logger = logging.getLogger("spark_em")

#: The first round has this many seeds for each cluster.
_SEEDS_PER_CLUSTER = 3
#: Seeds are drawn in this many batches, each by the distances from the earlier ones.
_SEED_BATCH_COUNT = 8
#: The most iterations of k-means: from the seeds, and from the splits of a later round.
_SEEDED_ITERATIONS = 12
_SPLIT_ITERATIONS = 4
#: k-means stops when an iteration lowers the distances by less than this many nats for each point.
_ITERATION_TOLERANCE = 0.1
#: The most rounds after the first. They end when one gains fewer nats for each point than this.
_MAX_SPLIT_ROUNDS = 4
_ROUND_TOLERANCE = 0.01
#: With many coordinates a misplaced point loses more, so the tolerance is at least this for each.
_ROUND_TOLERANCE_PER_COORDINATE = 2e-4
#: Bounds the shrinkage while the clusters explain almost none of the variance.
_MAX_PRIOR_COUNT = 30.0
#: The variances within clusters are measured on this many points, to about 3%.
_STRETCH_POINT_COUNT = 2048
#: The search restarts with stretched coordinates if two of their factors have this ratio.
_MIN_STRETCH_RATIO = 1.5
#: Bounds the factor of a coordinate that is constant within clusters, such as an indicator.
_MAX_STRETCH_FACTOR = 8.0
#: An iteration of this many multiplications, about 20 ms, is worth a line in the log.
_MIN_LOGGED_MULTIPLICATIONS = 1e9


def find_clusters(
    point_set: PointSet, sample: DriverPoints, k: int, rng: np.random.Generator
) -> Integers:
    """Return a label for each point, such that all k occur. The seeds are points of `sample`."""
    best = _run_from_seeds(point_set, sample, k, rng)
    factors = _estimate_stretch_factors(sample, best.moments)
    if factors.max() > _MIN_STRETCH_RATIO * factors.min():
        stretched = sample.with_embedding(sample.embedding.stretch_coordinates(factors))
        is_on_driver = point_set is sample
        point_set = stretched if is_on_driver else point_set.with_embedding(stretched.embedding)
        best = _run_from_seeds(point_set, stretched, k, rng)

    best_likelihood = compute_classification_likelihood(best.moments)
    tolerance = max(_ROUND_TOLERANCE, _ROUND_TOLERANCE_PER_COORDINATE * sample.embedding.width)
    for _ in range(_MAX_SPLIT_ROUNDS):
        split = sum_points(point_set, _split_all_clusters(best, rng))
        partition = _merge_surplus(point_set, _run_kmeans(point_set, split, _SPLIT_ITERATIONS), k)
        gain = compute_classification_likelihood(partition.moments) - best_likelihood
        if gain > 0:
            best = partition
            best_likelihood += gain
        if gain < tolerance * point_set.weights.sum():
            break
    return _fill_missing_clusters(point_set, best, k, rng)


# Seeds.


def _run_from_seeds(
    point_set: PointSet, sample: DriverPoints, k: int, rng: np.random.Generator
) -> Partition:
    seed_indices, distances = _draw_seeds(sample, _SEEDS_PER_CLUSTER * k, rng)
    width = sample.embedding.width
    # The squared distance between two points of a cluster is twice its variance.
    prior_count = _compute_prior_count(
        0.5 * float(sample.weights @ distances), float(sample.weights @ sample.points[:, width])
    )
    centers = build_centers(_select_moments(sample, seed_indices), prior_count, sample.embedding)
    partition = assign_points(point_set, np.full(len(point_set.weights), UNASSIGNED), centers)
    return _merge_surplus(point_set, _run_kmeans(point_set, partition, _SEEDED_ITERATIONS), k)


def _draw_seeds(
    sample: DriverPoints, seed_count: int, rng: np.random.Generator
) -> tuple[Integers, Array]:
    """Return the indices of seeds by batched k-means++, and each point's distance from them."""
    point_count = len(sample.weights)
    unassigned = np.full(point_count, UNASSIGNED)
    min_distances = np.full(point_count, np.inf)
    masses = sample.weights
    batches = []
    for _ in range(_SEED_BATCH_COUNT):
        # The smallest exponential keys are a weighted sample without replacement.
        keys = np.log(rng.exponential(size=point_count)) - np.log(np.maximum(masses, TINY))
        batch = np.argsort(keys)[: -(-seed_count // _SEED_BATCH_COUNT)]
        batches.append(batch)
        centers = build_centers(_select_moments(sample, batch), 0.0, sample.embedding)
        _, distances = find_nearest_centers(sample.points, sample.weights, unassigned, centers)
        min_distances = np.minimum(min_distances, distances)
        min_distances[batch] = 0.0
        masses = sample.weights * min_distances
    return np.unique(np.concatenate(batches)), min_distances


def _select_moments(sample: DriverPoints, indices: Integers) -> Moments:
    return Moments(sample.points[indices].astype(np.float64), sample.embedding.width)


def _estimate_stretch_factors(sample: DriverPoints, moments: Moments) -> Array:
    """Return each coordinate's total standard deviation over that within the clusters.

    Scaled by their widths, coordinates that separate the clusters count no more than noise does.
    """
    stride = -(-len(sample.weights) // _STRETCH_POINT_COUNT)
    points = sample.points[::stride]
    weights = sample.weights[::stride]
    centers = build_centers(moments, 0.0, sample.embedding)
    labels, _ = find_nearest_centers(points, weights, np.full(len(points), UNASSIGNED), centers)
    coordinates = points[:, : moments.width]
    residuals = coordinates - moments.compute_centers()[labels]
    if moments.has_missing:
        residuals *= points[:, moments.width + 2 :]
    total_squares = weights @ coordinates**2
    within_squares = np.maximum(weights @ residuals**2, total_squares / _MAX_STRETCH_FACTOR**2)
    return np.sqrt(np.maximum(total_squares / np.maximum(within_squares, TINY), 1.0))


# k-means.


def _compute_prior_count(within_scatter: float, total_scatter: float) -> float:
    between_scatter = max(total_scatter - within_scatter, within_scatter / _MAX_PRIOR_COUNT, TINY)
    return float(within_scatter / between_scatter)


def _estimate_prior_count(moments: Moments) -> float:
    within_scatter = estimate_pooled_variance(moments) * moments.counts.sum()
    return _compute_prior_count(within_scatter, moments.squares.sum())


def _run_kmeans(point_set: PointSet, partition: Partition, max_iterations: int) -> Partition:
    point_count = len(point_set.weights)
    width = point_set.embedding.width
    previous_scatter = np.inf
    for _ in range(max_iterations):
        moments = partition.moments
        if point_count * moments.totals.size >= _MIN_LOGGED_MULTIPLICATIONS:
            logger.info("start: assigning %d rows to %d clusters", point_count, len(moments))
        centers = build_centers(moments, _estimate_prior_count(moments), point_set.embedding)
        partition = assign_points(point_set, partition.labels, centers)
        scatter = float(point_set.weights @ partition.distances)
        if 0.5 * width * (previous_scatter - scatter) <= _ITERATION_TOLERANCE * scatter:
            break
        previous_scatter = scatter
    return partition


def _merge_surplus(point_set: PointSet, partition: Partition, k: int) -> Partition:
    prior_count = _estimate_prior_count(partition.moments)
    new_indices, moments = merge_clusters(partition.moments, k, prior_count)
    merged = Partition(new_indices[partition.labels], partition.distances, moments)
    return _run_kmeans(point_set, merged, 1)


# Splits.


def _split_all_clusters(partition: Partition, rng: np.random.Generator) -> Integers:
    """Return labels that divide each cluster into two random halves and its farthest point.

    Under k-means the halves drift to two clusters that shared a center, and the farthest point
    attracts a small cluster that had none.
    """
    labels = partition.labels
    parts = rng.integers(2, size=len(labels))
    order = np.lexsort([partition.distances, labels])
    parts[order[np.bincount(labels).cumsum() - 1]] = 2
    return 3 * labels + parts


def _fill_missing_clusters(
    point_set: PointSet, partition: Partition, k: int, rng: np.random.Generator
) -> Integers:
    """Return labels of k clusters. If `partition` has fewer, its largest ones are split."""
    if len(partition.moments) == k:
        return partition.labels
    partition = sum_points(point_set, _halve_largest_clusters(partition.labels, k, rng))
    unassigned = np.full(len(partition.labels), UNASSIGNED)
    for _ in range(_SPLIT_ITERATIONS):  # Lloyd's algorithm keeps the halves that would merge again.
        centers = build_centers(partition.moments, 0.0, point_set.embedding)
        partition = assign_points(point_set, unassigned, centers)
    return _halve_largest_clusters(partition.labels, k, rng)


def _halve_largest_clusters(labels: Integers, k: int, rng: np.random.Generator) -> Integers:
    labels = labels.copy()
    sizes = np.bincount(labels, minlength=k)
    for new_cluster in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        moved = rng.permutation(np.flatnonzero(labels == largest))[: sizes[largest] // 2]
        labels[moved] = new_cluster
        sizes[largest] -= len(moved)
        sizes[new_cluster] = len(moved)
    return labels
