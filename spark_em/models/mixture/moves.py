"""Split-and-merge moves: merge the two components that lose least by it, and split another.

A split may separate two clusters that share a component, or only a few outlying rows from the rest,
so the same move also gives a rare cluster its own component.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import get_unit_weights
from spark_em.core.probabilities import compute_log
from spark_em.kernels.softmax import LOG_NEGLIGIBLE, apply_softmax, find_best_components
from spark_em.models.mixture.splits import Split, find_splits

#: The best merges, and the best splits for each, that are proposed. Each pair costs a run of EM.
_MERGE_COUNT = 3
_SPLITS_PER_MERGE = 3
#: A new split of a merged pair must move this fraction of the smaller component to be a new start.
_MIN_MOVED_FRACTION = 0.05


class Move(NamedTuple):
    """New `responsibilities` (k, n). New component j is near old component `parent_indices[j]`."""

    parent_indices: Integers
    responsibilities: Array


class _Candidate(NamedTuple):
    """Merges the component `removed` into its partner, and reuses its index for `split`."""

    removed: int
    split: Split


def propose_split_merge_moves(
    points: Array,
    weights: Array,
    log_joint: Array,
    compute_merge_losses: Callable[[Array, Integers], Array],
    spurious_gains: Array,
) -> Iterator[Move]:
    """Yield moves in decreasing order of their estimated gain.

    Args:
        points: The rows, (m, n), without missing values.
        weights: The rows' weights, in typical rows.
        log_joint: The log joint density of each component and row, (k, n).
        compute_merge_losses: Maps the posterior (k, n) and a partner for each component to the log
            density that each pair would lose as one component.
        spurious_gains: The part of each component's log-likelihood that is due to degeneracy.
    """
    posterior = log_joint.copy()
    apply_softmax(posterior, get_unit_weights(len(weights)), LOG_NEGLIGIBLE, np.empty(len(weights)))
    assignments = find_best_components(log_joint)
    partners = _find_partners(weights, log_joint, assignments)
    losses = (
        compute_merge_losses(posterior, partners)
        - _compute_assignment_costs(weights, posterior, partners)
        - spurious_gains
    )

    splits = [
        split
        for component, responsibilities in enumerate(posterior)
        for split in find_splits(component, points, weights, responsibilities)
    ]
    splits.sort(key=lambda split: -split.gain)
    candidates = []
    for removed in _select_merges(losses, partners):
        partner = partners[removed]
        other_splits = [split for split in splits if split.component not in (removed, partner)]
        candidates += [_Candidate(removed, split) for split in other_splits[:_SPLITS_PER_MERGE]]
        # A pair may cover the right rows and have the wrong boundary.
        for split in find_splits(partner, points, weights, posterior[removed] + posterior[partner]):
            is_selected = split.select_points(points)
            if not _is_new_boundary(
                is_selected[assignments == removed], is_selected[assignments == partner]
            ):
                break
            candidates.append(_Candidate(removed, split))

    candidates.sort(key=lambda candidate: losses[candidate.removed] - candidate.split.gain)
    for removed, split in candidates:
        yield _build_move(posterior, removed, partners[removed], split, points)


def _build_move(posterior: Array, removed: int, partner: int, split: Split, points: Array) -> Move:
    is_selected = split.select_points(points)
    responsibilities = posterior.copy()
    responsibilities[partner] += posterior[removed]
    responsibilities[removed] = np.where(is_selected, responsibilities[split.component], 0.0)
    responsibilities[split.component, is_selected] = 0.0
    parent_indices = np.arange(len(posterior))
    parent_indices[removed] = split.component
    return Move(parent_indices, responsibilities)


# Merges.


def _find_partners(weights: Array, log_joint: Array, assignments: Integers) -> Integers:
    """Return for each component the one that is the second best for most of its rows."""
    k = len(log_joint)
    remaining = log_joint.copy()
    remaining[assignments, np.arange(len(assignments))] = -np.inf
    pair_indices = assignments * k + find_best_components(remaining)
    pair_weights = np.bincount(pair_indices, weights, k * k).reshape(k, k)
    np.fill_diagonal(pair_weights, -1)
    return pair_weights.argmax(axis=1)


def _compute_assignment_costs(weights: Array, posterior: Array, partners: Integers) -> Array:
    """Return the mutual information, in nats, between the rows and the members of each pair.

    It is the entropy of the pair's weights less that of its posterior, and a merge recovers it.
    """
    counts = posterior @ weights
    # Only a row that is possible under both members has entropy, and with many components few are.
    is_possible = posterior > 0
    components, rows = np.nonzero(is_possible & is_possible[partners])
    entropies = _compute_pair_entropy(
        posterior[components, rows], posterior[partners[components], rows]
    )
    posterior_entropies = np.bincount(components, entropies * weights[rows], len(counts))
    return _compute_pair_entropy(counts, counts[partners]) - posterior_entropies


def _compute_pair_entropy(first: Array, second: Array) -> Array:
    """Return the entropy of the proportions of `first` and `second`, times their sum."""
    masses = np.stack([first + second, first, second])
    return np.tensordot([1, -1, -1], masses * compute_log(masses), 1)


def _select_merges(losses: Array, partners: Integers) -> list[int]:
    """Return the components that lose least by a merge, with only one of two mutual partners."""
    selected: list[int] = []
    for component in np.argsort(losses).tolist():
        partner = partners[component]
        if not (partner in selected and partners[partner] == component):
            selected.append(component)
        if len(selected) == _MERGE_COUNT:
            break
    return selected


def _is_new_boundary(first_sides: Mask, second_sides: Mask) -> bool:
    """Return whether a split, given as the side of two components' rows, differs from theirs."""
    mismatch_count = first_sides.sum() + (~second_sides).sum()
    moved_count = min(mismatch_count, len(first_sides) + len(second_sides) - mismatch_count)
    return bool(moved_count > _MIN_MOVED_FRACTION * min(len(first_sides), len(second_sides)))
