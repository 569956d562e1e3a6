"""Random changes to the partition of a local optimum, from which EM may reach a better one."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.kernels.softmax import find_best_components
from spark_em.models.mixture.partitions import UNASSIGNED, PartitionSource

# The fraction of the rows that a mutation changes is log-uniform in its range.
_SHUFFLED_FRACTIONS = (0.02, 0.6)
_RETAINED_FRACTIONS = (0.1, 0.8)
_BOUNDARY_FRACTIONS = (0.01, 0.3)
_SHRINKING_FRACTIONS = (0.1, 0.7)
_SPLIT_FRACTIONS = (0.15, 0.6)
#: This one is a fraction of the mean size of a component.
_NEIGHBORHOOD_FRACTIONS = (0.05, 1.0)


class _Parent(NamedTuple):
    """For each row, its most probable component and its second most probable one."""

    partition: Integers
    alternatives: Integers
    component_count: int

    def remove_component(self, component: int) -> Integers:
        return np.where(self.partition == component, self.alternatives, self.partition)


def generate_mutations(source: PartitionSource, posteriors: Sequence[Array]) -> Iterator[Integers]:
    """Yield partitions without end, from each of the parents' `posteriors` (k', n) in turn."""
    mutator = _Mutator(source, [_describe_parent(posterior) for posterior in posteriors])
    return map(mutator.mutate_parent, itertools.cycle(mutator.parents))


def resize_partitions(source: PartitionSource, posteriors: Sequence[Array]) -> Iterator[Integers]:
    """Yield the partition of each of `posteriors` (k', n), split or merged into k components."""
    mutator = _Mutator(source, [_describe_parent(posterior) for posterior in posteriors])
    return map(mutator.resize_parent, mutator.parents)


def _describe_parent(posterior: Array) -> _Parent:
    """Number the components by their first rows, so that equal optima have equal mutations."""
    k, n = posterior.shape
    first_rows = np.full(k, n)
    first_rows[find_best_components(np.ascontiguousarray(posterior))[::-1]] = np.arange(n)[::-1]
    ordered = posterior.take(first_rows.argsort(kind="stable"), axis=0)
    partition = find_best_components(ordered)
    ordered[partition, np.arange(n)] = -1
    return _Parent(partition, find_best_components(ordered), k)


@dataclass(frozen=True, eq=False)
class _Mutator:
    source: PartitionSource
    parents: Sequence[_Parent]

    def mutate_parent(self, parent: _Parent) -> Integers:
        mutations = (
            self._shuffle_rows,
            self._drop_rows,
            self._move_boundaries,
            self._shrink_component,
            self._move_to_split,
            self._move_to_neighborhood,
            self._split_pair,
            self._copy_component,
        )
        return mutations[self.source.rng.integers(len(mutations))](parent)

    def resize_parent(self, parent: _Parent) -> Integers:
        """Split random components, or remove the smallest."""
        k = self.source.component_count
        partition = parent.partition.copy()
        for component in range(parent.component_count, k):
            self._split_component(partition, partition[self._draw_row()], component)
        if parent.component_count <= k:
            return partition
        sizes = np.bincount(partition, minlength=parent.component_count)
        indices = np.full(parent.component_count, UNASSIGNED)
        indices[np.argsort(-sizes, kind="stable")[:k]] = np.arange(k)
        return np.where(
            indices[partition] == UNASSIGNED, indices[parent.alternatives], indices[partition]
        )

    # Small changes. A row holds on to its component through its own part in the estimate.

    def _shuffle_rows(self, parent: _Parent) -> Integers:
        components = self.source.rng.integers(parent.component_count, size=len(parent.partition))
        return np.where(self._select_rows(_SHUFFLED_FRACTIONS), components, parent.partition)

    def _drop_rows(self, parent: _Parent) -> Integers:
        is_retained = self._select_rows(_RETAINED_FRACTIONS)
        is_retained[self._draw_row()] = True
        return np.where(is_retained, parent.partition, UNASSIGNED)

    def _move_boundaries(self, parent: _Parent) -> Integers:
        is_moved = self._select_rows(_BOUNDARY_FRACTIONS)
        return np.where(is_moved, parent.alternatives, parent.partition)

    def _shrink_component(self, parent: _Parent) -> Integers:
        shrunk = parent.remove_component(self._draw_component())
        return np.where(self._select_rows(_SHRINKING_FRACTIONS), shrunk, parent.partition)

    # Changes that put one component elsewhere.

    def _move_to_split(self, parent: _Parent) -> Integers:
        component = self._draw_component()
        partition = parent.remove_component(component)
        return self._split_component(partition, partition[self._draw_row()], component)

    def _move_to_neighborhood(self, parent: _Parent) -> Integers:
        component = self._draw_component()
        partition = parent.remove_component(component)
        points = self.source.draw_metric()
        distances = np.square(points - points[:, [self._draw_row()]]).sum(axis=0)
        mean_size = len(partition) / parent.component_count
        size = 1 + int(mean_size * self._draw_fraction(_NEIGHBORHOOD_FRACTIONS))
        partition[distances.argsort(kind="stable")[:size]] = component
        return partition

    def _split_pair(self, parent: _Parent) -> Integers:
        row = self._draw_row()
        first = parent.partition[row]
        second = parent.alternatives[row]
        merged = np.where(parent.partition == second, first, parent.partition)
        return self._split_component(merged, first, second)

    def _copy_component(self, parent: _Parent) -> Integers:
        """Replace a component, half the time the most similar one, by one of any parent."""
        rng = self.source.rng
        donor = self.parents[int(rng.integers(len(self.parents)))]
        is_member = donor.partition == donor.partition[self._draw_row()]
        component = self._draw_component()
        if rng.integers(2):
            component = int(np.bincount(parent.partition[is_member]).argmax())
        return np.where(is_member, component, parent.remove_component(component))

    def _split_component(self, partition: Integers, component: int, new_component: int) -> Integers:
        """Cut `component` of `partition` in place, across the line through two of its rows."""
        members = np.flatnonzero(partition == component)
        points = self.source.draw_metric()[:, members]
        first, second = self.source.rng.integers(len(members), size=2)
        order = ((points[:, first] - points[:, second]) @ points).argsort(kind="stable")
        size = 1 + int(len(members) * self._draw_fraction(_SPLIT_FRACTIONS))
        partition[members[order[:size]]] = new_component
        return partition

    def _draw_component(self) -> int:
        return int(self.source.rng.integers(self.source.component_count))

    def _draw_row(self) -> int:
        return int(self.source.rng.integers(len(self.source.rows)))

    def _draw_fraction(self, bounds: tuple[float, float]) -> float:
        lower, upper = bounds
        return float(lower * (upper / lower) ** self.source.rng.random())

    def _select_rows(self, fraction_bounds: tuple[float, float]) -> Mask:
        return self.source.rng.random(len(self.source.rows)) < self._draw_fraction(fraction_bounds)
