"""The graph of a chain's possible transitions, and the assignment of clusters to its states."""

import functools
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask

#: The assignment of clusters to states is greedy, and is tried from at most this many states.
_MAX_ATTEMPT_COUNT = 16


@dataclass(frozen=True, eq=False)
class Topology:
    """`is_possible[i, j]` is whether the chain can move from state i to state j."""

    is_possible: Mask

    @property
    def state_count(self) -> int:
        return len(self.is_possible)

    @property
    def is_free(self) -> bool:
        return bool(self.is_possible.all())

    @functools.cached_property
    def stage_order(self) -> Integers | None:
        """The states in an order that every path follows; None if a path can return to a state."""
        is_edge = self.is_possible & ~np.eye(self.state_count, dtype=bool)
        is_remaining = np.ones(self.state_count, bool)
        order = np.empty(self.state_count, int)
        for stage in range(self.state_count):
            is_source = is_remaining & ~is_edge[is_remaining].any(axis=0)
            if not is_source.any():
                return None
            order[stage] = is_source.argmax()
            is_remaining[order[stage]] = False
        return order

    def assign_states(self, transition_counts: Array, mean_progress: Array) -> Integers:
        """Return a distinct state for each of k clusters, so that most transitions are possible.

        Args:
            transition_counts: Between the clusters, (k, k).
            mean_progress: The mean fraction of the sequence that precedes each cluster's steps.
        """
        if self.stage_order is not None:
            return self.stage_order[mean_progress.argsort(kind="stable").argsort()]
        states = np.arange(self.state_count)
        if self.is_free:
            return states
        seed_states = states[:: -(-self.state_count // _MAX_ATTEMPT_COUNT)]
        return max(
            [states, *(self._grow_assignment(transition_counts, state) for state in seed_states)],
            key=lambda order: transition_counts[self.is_possible[np.ix_(order, order)]].sum(),
        )

    def _grow_assignment(self, counts: Array, seed_state: int) -> Integers:
        """Give the largest cluster `seed_state`, then add the pair that allows most transitions."""
        is_possible = self.is_possible
        gains = np.zeros(counts.shape)
        states = np.empty(self.state_count, int)
        cluster = int(counts.sum(axis=1).argmax())
        state = seed_state
        for _ in range(self.state_count):
            states[cluster] = state
            gains += np.outer(counts[cluster], is_possible[state])
            gains += np.outer(counts[:, cluster], is_possible[:, state])
            gains[cluster] = -np.inf
            gains[:, state] = -np.inf
            cluster, state = divmod(int(gains.argmax()), self.state_count)
        return states
