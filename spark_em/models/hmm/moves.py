"""Moves that are particular to a chain: of its initial state, and of its change points."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.probabilities import MIN_PROBABILITY, compute_log, floor_probabilities
from spark_em.core.records import Params
from spark_em.families.base import PreparedFamily
from spark_em.models.hmm.change_points import find_change_points
from spark_em.models.hmm.emissions import score_fitted_emissions
from spark_em.models.hmm.initialization import count_required_steps
from spark_em.models.hmm.timeline import Timeline
from spark_em.models.mixture.e_step import expand_assignments

#: At most this many other initial states are tried, if they lose at most this many nats at first.
#: Adapting the other parameters to one step seldom recovers more.
_INITIAL_STATE_COUNT = 2
_MAX_INITIAL_STATE_LOSS = 6.0
#: A state is divided in two, or in three if its visits are interrupted by a missing stage.
_STAGE_COUNTS = (1, 2, 3)
#: The number of change-point moves that are proposed. Each costs a run of EM.
_CHANGE_POINT_MOVE_COUNT = 3


def propose_initial_states(params: Params, first_likelihoods: Array) -> Iterator[Params]:
    """Yield `params` with each of the best other states as the initial state of all sequences.

    The likelihood of one sequence is linear in `initial`, so each state can have its own optimum.
    `first_likelihoods` (k, sequences) is proportional to p(sequence | its first state).
    """
    current = compute_log(params.initial @ first_likelihoods).sum()
    losses = current - compute_log(first_likelihoods).sum(axis=1)
    losses[(params.initial > 0.5) | (params.initial == 0)] = np.inf
    for state in losses.argsort()[:_INITIAL_STATE_COUNT]:
        if losses[state] < _MAX_INITIAL_STATE_LOSS:
            indicator = np.eye(len(losses))[state]
            initial = floor_probabilities(indicator, MIN_PROBABILITY, support=params.initial > 0)
            yield params.replace(initial=initial)


class _Merge(NamedTuple):
    """Gives the steps of the state `removed` to `partner`, and loses `loss` nats."""

    loss: float
    removed: int
    partner: int


class _Split(NamedTuple):
    """Puts the steps `step_indices` of `state` in the stages `stage_indices`, and gains `gain`."""

    gain: float
    state: int
    step_indices: Integers
    stage_indices: Integers


def propose_change_point_moves(
    family: PreparedFamily, timeline: Timeline, path: Integers, state_count: int
) -> Iterator[Integers]:
    """Yield paths that remove the weakest change points of `path`, and add as many others.

    Their states are clusters, which `Topology.assign_states` has yet to number.
    """
    merges = _list_merges(family, timeline, path, state_count)
    candidates = []
    for split in _generate_splits(family, timeline, path):
        merge_count = split.stage_indices[-1]
        selected = _select_disjoint_merges(merges, split.state)[:merge_count]
        if len(selected) == merge_count:
            candidates.append((sum(merge.loss for merge in selected) - split.gain, split, selected))
    candidates.sort(key=lambda candidate: candidate[0])
    for _, split, selected in candidates[:_CHANGE_POINT_MOVE_COUNT]:
        moved = path.copy()
        for merge in selected:
            moved[path == merge.removed] = merge.partner
        states = np.array([split.state, *(merge.removed for merge in selected)])
        moved[split.step_indices] = states[split.stage_indices]
        yield moved


def _list_merges(
    family: PreparedFamily, timeline: Timeline, path: Integers, state_count: int
) -> list[_Merge]:
    """Return the merges of each state with its usual successor and predecessor, the best first."""
    indicators = expand_assignments(path, state_count, 1.0)
    is_visited = indicators.any(axis=1)
    counts = timeline.count_transitions(indicators)
    np.fill_diagonal(counts, 0.0)
    pairs = sorted(
        {
            (min(state, int(neighbor)), max(state, int(neighbor)))
            for matrix in (counts, counts.T)
            for state, neighbor in enumerate(matrix.argmax(axis=1))
            if matrix[state, neighbor] > 0
        }
    )
    merges = [_Merge(0.0, state, state) for state in np.flatnonzero(~is_visited).tolist()]
    for first, second in pairs:
        indices = np.flatnonzero((path == first) | (path == second))
        steps = timeline.steps[indices]
        members = indicators[np.ix_([first, second], indices)]
        weights = np.vstack([members, members.sum(axis=0)]) * steps.weights
        scores, spurious_gains = score_fitted_emissions(
            family, steps, weights, timeline.sample.typical_weight
        )
        *separate, merged = (scores * weights).sum(axis=1) - spurious_gains
        merges.append(_Merge(sum(separate) - merged, first, second))
    return sorted(merges)


def _select_disjoint_merges(merges: list[_Merge], split_state: int) -> list[_Merge]:
    selected = []
    used_states = {split_state}
    for merge in merges:
        if used_states.isdisjoint((merge.removed, merge.partner)):
            selected.append(merge)
            used_states |= {merge.removed, merge.partner}
    return selected


def _generate_splits(
    family: PreparedFamily, timeline: Timeline, path: Integers
) -> Iterator[_Split]:
    """Yield the best divisions of each state, at the same fractions of all its visits."""
    min_length = count_required_steps(family)
    order = np.lexsort([timeline.compute_visit_progress(path), path])
    offsets = np.append(0, np.bincount(path).cumsum())
    for state, (start, stop) in enumerate(itertools.pairwise(offsets)):
        indices = order[start:stop]
        stage_counts = _STAGE_COUNTS[: len(indices) // min_length]
        if len(stage_counts) > 1:
            typical_weight = timeline.sample.typical_weight
            whole, *divisions = find_change_points(
                family, timeline.steps[indices], stage_counts, min_length, typical_weight
            )
            for division in divisions:
                gain = division.log_likelihood - whole.log_likelihood
                yield _Split(gain, state, indices, division.stage_indices)
