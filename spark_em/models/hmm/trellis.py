"""The forward, backward and Viterbi recursions over a tile of sequences.

The kernels run one sequence in each SIMD lane, so a tile's steps are rearranged into slots: slot
t × LANES + lane is step t of that lane. Unused slots are padding.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask, allocate_aligned_matrix
from spark_em.core.blocks import Block, get_entries, get_unit_weights
from spark_em.core.probabilities import compute_log
from spark_em.core.records import Params
from spark_em.families.base import BoundFamily
from spark_em.kernels import markov
from spark_em.kernels.simd import LANES

#: A tile's scores, links and totals, 512 KB together, fill about half of the L2 cache.
_TILE_VALUES = 1 << 16
#: With fewer steps, Python's overhead for each tile would cost more than cache misses do.
_MIN_TILE_STEPS = 4096


def compute_log_probabilities(probabilities: Array) -> Array:
    """Return the logarithms, with the kernels' finite value for log(0)."""
    return compute_log(probabilities, markov.LOG_ZERO)


def split_into_tiles(block: Block, state_count: int) -> Iterator[tuple[slice, Block]]:
    """Yield row ranges that fit the cache, rounded up to fill the lanes, with their rows."""
    offsets = get_entries(block).offsets
    step_count = max(_TILE_VALUES // (state_count + 2), _MIN_TILE_STEPS)
    start = 0
    while start < len(block):
        row_count = int(np.searchsorted(offsets, offsets[start] + step_count)) - start
        rows_per_lane = -(-row_count // LANES)
        rows = slice(start, min(start + rows_per_lane * LANES, len(block)))
        yield rows, block[rows]
        start = rows.stop


class _Transitions(NamedTuple):
    """The transition matrix in the kernels' form.

    Attributes:
        incoming: `incoming[j, i]` is the probability of a transition from i to j.
        is_restricted: For each state, whether some transition into it is forbidden or negligible.
    """

    incoming: Array
    log_incoming: Array
    is_restricted: Mask


def _arrange_transitions(params: Params) -> _Transitions:
    incoming = np.ascontiguousarray(params.transition.T)
    is_restricted = incoming.min(axis=1) < markov.MIN_OPEN_TRANSITION
    return _Transitions(incoming, compute_log_probabilities(incoming), is_restricted)


class Trellis:
    """The states × slots of one tile. The recursions overwrite `scores`, so only one can be run.

    Args:
        log_priors: log p(first state) for each row of `tile`; it broadcasts to (k, rows).
        log_futures: log p(later segments | last state), (k, rows); None if there are none.

    Attributes:
        scores: (k, slots): the log emission densities, and then the result of the last recursion.
        steps: The tile's steps, in the order of the slots.
        cache: The result of the family's `compute_log_densities` for `steps`.
        step_slots: The slot of each step.
        first_slots, last_slots: The slots of each row's first and last step.
    """

    def __init__(
        self,
        family: BoundFamily,
        params: Params,
        tile: Block,
        log_priors: Array,
        log_futures: Array | None = None,
    ) -> None:
        entries = get_entries(tile)
        self._transitions = params.get_cached(_arrange_transitions)
        self._row_starts = entries.offsets[:-1]
        self.step_slots, slot_steps, self._links = markov.assign_lanes(entries.offsets)
        self.first_slots = self.step_slots[self._row_starts]
        self.last_slots = self.step_slots[entries.offsets[1:] - 1]

        state_count = len(params.initial)
        slot_count = len(slot_steps)
        values = entries.values.take(slot_steps, axis=1)
        self.steps = Block(values, get_unit_weights(slot_count), has_missing=tile.has_missing)
        self.scores = allocate_aligned_matrix(state_count, slot_count)
        self.cache = family.compute_log_densities(
            params, self.steps, np.zeros(state_count), self.scores
        )
        self.scores[:, self.first_slots] += log_priors
        if log_futures is not None:
            self.scores[:, self.last_slots] += log_futures

    def run_forward(self) -> Array:
        """Return each step's log density, given the earlier steps."""
        incoming, log_incoming, is_restricted = self._transitions
        self._predicted = allocate_aligned_matrix(*self.scores.shape)
        totals = np.empty(len(self._links))
        markov.run_forward(
            self.scores, self._links, incoming, log_incoming, is_restricted, self._predicted, totals
        )
        return totals[self.step_slots]

    def run_backward(self, row_weights: Array) -> Array:
        """After `run_forward`, return the expected transition counts (k, k), from row to column.

        This leaves the state probabilities, times `row_weights`, in `scores`.
        """
        incoming, log_incoming, is_restricted = self._transitions
        end_weights = np.zeros(len(self._links))
        end_weights[self.last_slots] = row_weights
        return markov.run_backward(
            self.scores,
            self._links,
            end_weights,
            incoming,
            log_incoming,
            is_restricted,
            self._predicted,
        )

    def run_viterbi(self) -> Array:
        """Return each step's increment of the log density of the most probable path."""
        totals = np.empty(len(self._links))
        markov.run_viterbi(self.scores, self._links, self._transitions.log_incoming, totals)
        return totals[self.step_slots]

    def decode_path(self) -> Integers:
        """Return the state of each step on the most probable path."""
        self.run_viterbi()
        path = markov.trace_best_path(self.scores, self._links, self._transitions.log_incoming)
        return path[self.step_slots]

    def sum_by_row(self, step_values: Array) -> Array:
        """Return the sum of `step_values` over each row of the tile."""
        return np.add.reduceat(step_values, self._row_starts)
