"""Split sequences: the transfer matrix of each segment, and the messages between segments.

A transfer matrix holds log p(the segment's steps, last state j | the state before them is i) at
[i, j]. With `viterbi`, every sum over paths is a maximum.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block
from spark_em.core.records import Params
from spark_em.core.sequence_model import BoundaryMessages
from spark_em.families.base import BoundFamily
from spark_em.kernels import markov
from spark_em.models.hmm.trellis import Trellis, compute_log_probabilities, split_into_tiles

#: A transfer matrix whose logarithms are this close to those of rank one differs by rounding only.
_RANK_ONE_TOLERANCE = 1e-11
#: Below this, the spacing of float64 values exceeds that tolerance, and the test says nothing.
_MIN_TESTABLE_LOG = -1e5


def compute_transfer_matrices(
    family: BoundFamily, params: Params, block: Block, is_first: Mask, viterbi: bool
) -> Array:
    """Return the transfer matrices (n, k, k), by running each row from each of the k states.

    A row that `is_first` in its sequence has no previous state, so its matrix has k equal rows.
    """
    k = len(params.initial)
    log_priors = compute_log_probabilities(np.vstack([params.transition, params.initial]))
    prior_indices = np.where(is_first[:, None], k, np.arange(k)).ravel()
    copies = block[np.arange(len(block)).repeat(k)]
    parts = []
    for rows, tile in split_into_tiles(copies, k):
        trellis = Trellis(family, params, tile, log_priors[prior_indices[rows]].T)
        log_totals = trellis.sum_by_row(trellis.run_viterbi() if viterbi else trellis.run_forward())
        last_scores = trellis.scores[:, trellis.last_slots]
        parts.append((last_scores - _reduce_logs(last_scores, 0, viterbi) + log_totals).T)
    return np.maximum(np.vstack(parts), markov.LOG_ZERO).reshape(-1, k, k)


def has_rank_one(matrices: Array) -> Mask:
    """Return whether each transfer matrix is, in logarithms, a column plus a row."""
    residuals = matrices - matrices[:, :, :1] - (matrices[:, :1] - matrices[:, :1, :1])
    is_testable = matrices.min(axis=(1, 2)) > _MIN_TESTABLE_LOG
    return (np.abs(residuals).max(axis=(1, 2)) < _RANK_ONE_TOLERANCE) & is_testable


def scan_transfer_matrices(
    params: Params, matrices: Array, is_first: Mask, viterbi: bool
) -> dict[str, Array]:
    """Return three messages (n, k) for each of n consecutive segments.

    Returns:
        log_previous: log p(the state before the segment | earlier steps).
        log_priors: log p(its first state | earlier steps).
        log_futures: log p(later steps | its last state), up to a constant.
    """
    is_last = np.append(is_first[1:], True)
    log_filtered = markov.scan_log_products(
        matrices, is_first, np.zeros(len(params.initial)), viterbi
    )
    log_filtered -= _reduce_logs(log_filtered, 1, viterbi)[:, None]
    if viterbi:
        log_filtered = _decode_boundary_states(matrices, log_filtered, is_last)
        log_futures = log_filtered
    else:
        log_futures = _compute_log_futures(matrices, log_filtered, is_last)

    log_previous = np.roll(log_filtered, 1, axis=0)
    log_pairs = log_previous[:, :, None] + compute_log_probabilities(params.transition)
    log_initial = compute_log_probabilities(params.initial)
    log_priors = np.where(is_first[:, None], log_initial, _reduce_logs(log_pairs, 1, viterbi))
    return {"log_previous": log_previous, "log_priors": log_priors, "log_futures": log_futures}


def _decode_boundary_states(matrices: Array, log_filtered: Array, is_last: Mask) -> Array:
    """Return the log indicator (n, k) of each segment's last state on the most probable path.

    Deciding this once keeps two adjacent segments from breaking a tie in different ways.
    """
    log_indicators = np.full(log_filtered.shape, markov.LOG_ZERO)
    state = 0
    for index in reversed(range(len(matrices))):
        scores = log_filtered[index]
        if not is_last[index]:
            scores = scores + matrices[index + 1, :, state]
        state = scores.argmax()
        log_indicators[index, state] = 0
    return log_indicators


def _compute_log_futures(matrices: Array, log_filtered: Array, is_last: Mask) -> Array:
    """Return the backward messages, scaled so that they add nothing to a segment's likelihood."""
    reversed_matrices = np.ascontiguousarray(matrices[::-1].swapaxes(1, 2))
    log_ones = np.zeros(log_filtered.shape[1])
    products = markov.scan_log_products(reversed_matrices, is_last[::-1].copy(), log_ones, False)
    log_futures = np.roll(products[::-1], -1, axis=0)
    log_futures[is_last] = 0
    log_futures -= _reduce_logs(log_filtered + log_futures, 1)[:, None]
    return log_futures


class LinkedTile(NamedTuple):
    """A tile, with the indices of its `rows` that are segments, and the `messages` for those."""

    rows: Block
    trellis: Trellis
    segment_indices: Integers
    messages: Mapping[str, Array]


def build_linked_tiles(
    family: BoundFamily, params: Params, block: Block, boundaries: BoundaryMessages
) -> Iterator[LinkedTile]:
    """Yield the tiles of `block`, with the boundary messages applied to their segments."""
    state_count = len(params.initial)
    log_initial = compute_log_probabilities(params.initial)[:, None]
    for _, rows in split_into_tiles(block, state_count):
        segment_indices, messages = boundaries.select_messages(rows)
        log_priors = log_initial
        log_futures = None
        if len(segment_indices):
            log_priors = log_initial.repeat(len(rows), axis=1)
            log_priors[:, segment_indices] = messages["log_priors"].T
            log_futures = np.zeros((state_count, len(rows)))
            log_futures[:, segment_indices] = messages["log_futures"].T
        trellis = Trellis(family, params, rows, log_priors, log_futures)
        yield LinkedTile(rows, trellis, segment_indices, messages)


def count_boundary_transitions(params: Params, tile: LinkedTile, entry_weights: Array) -> Array:
    """Return the expected counts (k, k) of the transitions into the segments of `tile`.

    `entry_weights` (k, rows) holds the weighted probabilities of each row's first state, with
    zeros for a row that starts its sequence.
    """
    log_previous = tile.messages["log_previous"]
    log_pairs = log_previous[:, :, None] + compute_log_probabilities(params.transition)
    # p(previous state i | first state j), which is independent of the segment's steps.
    conditionals = np.exp(log_pairs - _reduce_logs(log_pairs, 1)[:, None, :])
    conditionals = np.where(params.transition > 0, conditionals, 0.0)
    return np.einsum("nij,jn->ij", conditionals, entry_weights[:, tile.segment_indices])


def _reduce_logs(values: Array, axis: int, viterbi: bool = False) -> Array:
    """Return log Σ exp(values) along `axis` or, with `viterbi`, the maximum."""
    maxima = values.max(axis=axis, keepdims=True)
    if viterbi:
        return maxima.squeeze(axis)
    return (maxima + np.log(np.exp(values - maxima).sum(axis=axis, keepdims=True))).squeeze(axis)
