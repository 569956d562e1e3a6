"""Paths through the steps of a sample, from which a hidden Markov model starts."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.ndimage import uniform_filter1d

from spark_em.core.arrays import Array, Integers
from spark_em.families.base import Features, PreparedFamily
from spark_em.models.hmm.change_points import find_change_points
from spark_em.models.hmm.timeline import Timeline
from spark_em.models.mixture import mutations
from spark_em.models.mixture.initialization import (
    ScaledPoints,
    fill_with_medians,
    generate_kmeans_partitions,
)
from spark_em.models.mixture.overseeding.clustering import find_clusters
from spark_em.models.mixture.overseeding.embedding import build_embedding
from spark_em.models.mixture.overseeding.point_sets import DriverPoints
from spark_em.models.mixture.overseeding.start import MIN_OVERSEEDED_COMPONENTS
from spark_em.models.mixture.partitions import UNASSIGNED, PartitionSource

#: Successive starts cluster moving averages of these lengths. Longer ones suit persistent states.
_WINDOW_LENGTHS = (1, 7, 1, 3, 25)
#: The Dirichlet concentration of random stage lengths. Above 1, it makes very short stages rare.
_STAGE_CONCENTRATION = 2.0
#: Successive divisions have stages of at least these multiples of the steps that an estimate needs.
_MIN_LENGTH_FACTORS = (2, 1, 5)
#: Of several sequences, this many of the longest are also divided alone.
_DIVIDED_SEQUENCE_COUNT = 6
#: A step's context includes a moving average of this length.
_CONTEXT_WINDOW_LENGTH = 9
#: A random path of intervals has up to this many of them for each state.
_MAX_INTERVALS_PER_STATE = 4


class _ContextPartitionSource(PartitionSource):
    """Partitions the steps by their neighbors too, since states can differ in those alone."""

    @functools.cached_property
    def points(self) -> ScaledPoints:
        features = self.family.compute_features(self.rows)
        points = fill_with_medians(features.points)
        previous, following = (np.roll(points, shift, axis=1) for shift in (1, -1))
        parts = [points, previous, following, uniform_filter1d(points, _CONTEXT_WINDOW_LENGTH)]
        context = Features(np.vstack(parts), np.tile(features.widths, len(parts)))
        return ScaledPoints(context, self.rows.weights)


@dataclass(frozen=True, eq=False)
class PathSource:
    """Generates paths of `state_count` states. None depends on the columns' units or offsets."""

    family: PreparedFamily
    timeline: Timeline
    state_count: int
    rng: np.random.Generator

    @functools.cached_property
    def features(self) -> Features:
        return self.family.compute_features(self.timeline.steps)

    def generate_clusters(self, centers: Array | None) -> Iterator[Integers]:
        """Yield k-means clusters of the steps or of their moving averages, from any `centers`."""
        sources = [self._cluster_averages(length, centers) for length in _WINDOW_LENGTHS]
        if centers is None and self.state_count >= MIN_OVERSEEDED_COMPONENTS:
            weights = self.timeline.steps.weights / self.timeline.sample.typical_weight
            embedding = build_embedding(self.features, weights, has_missing=False)
            points = DriverPoints(embedding, weights, self.features.points)
            yield find_clusters(points, points, self.state_count, self.rng)
        yield from interleave_iterators(*sources)

    def _cluster_averages(self, length: int, centers: Array | None) -> Iterator[Integers]:
        features = self.features
        if length > 1:
            averages = uniform_filter1d(fill_with_medians(features.points), length)
            features = Features(averages, features.widths)
        weights = self.timeline.steps.weights
        yield from generate_kmeans_partitions(
            features, weights, self.state_count, centers, self.rng
        )

    @functools.cached_property
    def _partition_sources(self) -> list[PartitionSource]:
        arguments = (self.family, self.timeline.steps, self.state_count, self.rng)
        return [PartitionSource(*arguments), _ContextPartitionSource(*arguments)]

    def generate_random_paths(self) -> Iterator[Integers]:
        """Yield paths without end: partitions of the steps, of their contexts, and of time."""
        partitions = [source.generate_partitions() for source in self._partition_sources]
        # An iterator that is listed twice gets twice the share.
        return interleave_iterators(*partitions, self._generate_random_intervals(), *partitions)

    def _generate_random_intervals(self) -> Iterator[Integers]:
        k = self.state_count
        step_indices = np.arange(len(self.timeline))
        while True:
            count = self.rng.integers(k, _MAX_INTERVALS_PER_STATE * k + 1)
            change_points = np.sort(self.rng.integers(len(step_indices), size=count - 1))
            yield self.rng.permutation(count)[change_points.searchsorted(step_indices)] % k

    def generate_mutations(self, posteriors: Sequence[Array]) -> Iterator[Integers]:
        """Yield random changes of the most probable states of `posteriors` (k, n), without end."""
        return interleave_iterators(
            *(
                mutations.generate_mutations(source, posteriors)
                for source in self._partition_sources
            )
        )

    def generate_resized_paths(self, posteriors: Sequence[Array]) -> Iterator[Integers]:
        """Yield a path from each of `posteriors`, which may have another number of states."""
        return mutations.resize_partitions(self._partition_sources[0], posteriors)

    def generate_divisions(self) -> Iterator[Integers]:
        """Yield a few paths of consecutive stages, whose change points maximize the likelihood.

        The sequences are divided together, at the same fractions of their lengths, and then alone.
        """
        timeline = self.timeline
        pooled_indices = timeline.progress.argsort(kind="stable")
        if timeline.sequence_count == 1:
            cases = [(pooled_indices, factor) for factor in _MIN_LENGTH_FACTORS]
        else:
            longest = np.argsort(-np.diff(timeline.offsets), kind="stable")
            sequences = [
                np.arange(*timeline.offsets[index : index + 2])
                for index in longest[:_DIVIDED_SEQUENCE_COUNT]
            ]
            cases = [(indices, _MIN_LENGTH_FACTORS[0]) for indices in (pooled_indices, *sequences)]
        for indices, factor in cases:
            if len(indices) >= self.state_count:
                [division] = find_change_points(
                    self.family,
                    timeline.steps[indices],
                    [self.state_count],
                    factor * count_required_steps(self.family),
                    timeline.sample.typical_weight,
                )
                path = np.full(len(timeline), UNASSIGNED)
                path[indices] = division.stage_indices
                yield path

    def generate_random_stages(self) -> Iterator[Integers]:
        """Yield paths of consecutive stages: of equal lengths, and then of random ones."""
        k = self.state_count
        stage_ends = np.arange(1, k) / k
        while True:
            yield np.searchsorted(stage_ends, self.timeline.progress)
            stage_ends = self.rng.dirichlet(np.full(k, _STAGE_CONCENTRATION)).cumsum()[:-1]


def count_required_steps(family: PreparedFamily) -> int:
    """Return about the fewest steps that determine an emission: its terms or columns, plus one."""
    return 1 + max(len(family.conditioning.term_names or ()), family.width)


def interleave_iterators[Item](*sources: Iterator[Item]) -> Iterator[Item]:
    """Yield from each of `sources` in turn, computing no item before it is requested."""
    remaining = list(sources)
    while remaining:
        source = remaining.pop(0)
        for item in itertools.islice(source, 1):
            yield item
            remaining.append(source)
