"""Many split-and-merge moves at once, each judged on the rows of its own components.

A split or a merge is a mixture of one or two components, fitted to those rows. Its gain there is a
lower bound on its gain in the whole mixture, and the gains of disjoint moves add. So a round costs
one scoring of the sample, and work that does not grow with k.
"""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import expit
lazy from scipy.sparse import csr_array

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.messages import format_count
from spark_em.core.records import Params, Statistics
from spark_em.families import capabilities
from spark_em.families.base import PreparedFamily
from spark_em.kernels.softmax import find_best_components
from spark_em.models.mixture.space import select_components
from spark_em.models.mixture.splits import MIN_RESPONSIBILITY, Split, find_splits

logger = logging.getLogger("spark_em")

#: The splits that look best are fitted, and as many merges: this fraction of k, or this many.
_FITTED_FRACTION = 0.25
_MIN_FITTED_COUNT = 4
#: The best of m splits of a normal sample rarely gains more than this plus log m nats.
_BASE_CHANCE_GAIN = 8.0
#: The boundary within this many pairs, those that lose least by a merge, is also redrawn.
_RESPLIT_PAIR_COUNT = 2
#: The EM iterations of a split. The engine's own iterations finish it.
_SPLIT_ITERATIONS = 2
#: A move must gain these nats, and more for each parameter of a component: chance gains as much.
_MIN_GAIN = 2.0
_MIN_GAIN_PER_PARAMETER = 0.25
#: A component is degenerate if its spurious gain is this fraction of what it adds to the fit.
_MAX_SPURIOUS_FRACTION = 0.5
#: One of at most this many rows may be a real, tiny cluster. It makes way only for a clear split,
#: since the halves of a normal cluster gain nothing but chance, and take many passes to converge.
_MAX_TINY_ROW_COUNT = 8
#: Whitening costs m² for each point. It is allowed up to the first width or, if the components have
#: that many parameters too, up to the second.
_MAX_WHITENING_WIDTH = 32
_MAX_DENSE_WHITENING_WIDTH = 256
_MIN_DENSE_PARAMETER_FRACTION = 0.25
#: Values times parameters of a component, from which a round takes long enough to be logged.
_MIN_LOGGED_WORK = 1e9


class LocalModel(Protocol):
    """A mixture whose steps accept any number of components."""

    @property
    def family(self) -> PreparedFamily: ...

    @property
    def typical_weight(self) -> float: ...

    def e_step(self, params: Params, block: Block) -> Statistics: ...

    def m_step(self, stats: Statistics, params: Params) -> Params: ...

    def fit_weighted_rows(
        self, block: Block, weights: Array, reference: Params | None = None
    ) -> Params: ...


class Memberships(NamedTuple):
    """Each row's two best components, and the log ratio of their joint densities."""

    first: Integers
    second: Integers
    margins: Array


class _LocalFit(NamedTuple):
    """Components fitted to some rows, and their penalized log-likelihood in typical rows."""

    params: Params
    objective: float


class _Change(NamedTuple):
    """Replaces `components` by those of `params`, which gains `gain` nats."""

    components: list[int]
    params: Params
    gain: float


def find_memberships(score_tiles: Iterable[Array]) -> Memberships:
    """Return the memberships from tiles (k, n) of log joint densities, which it overwrites."""
    parts = []
    for scores in score_tiles:
        rows = np.arange(scores.shape[1])
        first = find_best_components(scores)
        first_scores = scores[first, rows]
        scores[first, rows] = -np.inf
        second = find_best_components(scores)
        parts.append((first, second, first_scores - scores[second, rows]))
    return Memberships(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class BatchSearch:
    """One round of moves from `params`.

    Attributes:
        points: The `rows` as (m, n), without missing values.
        parameter_count: The number of free parameters of a component.
    """

    model: LocalModel
    params: Params
    rows: Block
    points: Array
    memberships: Memberships
    parameter_count: float

    def propose_params(self) -> Params | None:
        """Return `params` after every disjoint move that promises a gain, or None if none does."""
        row_counts = self._responsibilities @ self.rows.weights / self.model.typical_weight
        spurious_gains = capabilities.compute_spurious_gains(
            self.model.family, self.params, row_counts
        )
        is_degenerate = spurious_gains > _MAX_SPURIOUS_FRACTION * self._removal_losses
        is_degenerate &= row_counts > _MAX_TINY_ROW_COUNT
        # Any split may do in exchange for a degenerate component, and otherwise it must stand out.
        can_exchange = len(row_counts) > 2  # It takes a pair to merge, and a third to split.
        candidates = self._list_splits(min_count=int(is_degenerate.sum()) if can_exchange else 0)
        if not candidates:
            return None
        if self.rows.value_count * self.parameter_count >= _MIN_LOGGED_WORK:
            logger.info("fitting the splits of %s", format_count(len(candidates), "component"))
        if not can_exchange:
            candidates = []
        splits = [self._fit_best_split([group[0].component], group) for group in candidates]
        splits.sort(key=lambda change: -change.gain)
        merges = sorted(self._fit_merges(spurious_gains), key=lambda change: -change.gain)
        resplits = [self._fit_resplit(merge) for merge in merges[:_RESPLIT_PAIR_COUNT]]
        min_gain = _MIN_GAIN + _MIN_GAIN_PER_PARAMETER * self.parameter_count
        moves = _select_moves(merges, splits, [change for change in resplits if change], min_gain)
        return _apply_moves(self.params, moves) if moves else None

    @property
    def _fitted_count(self) -> int:
        return max(int(_FITTED_FRACTION * len(self.params.weights)), _MIN_FITTED_COUNT)

    @property
    def _can_whiten(self) -> bool:
        width = len(self.points)
        is_dense = self.parameter_count >= _MIN_DENSE_PARAMETER_FRACTION * width**2
        return width <= (_MAX_DENSE_WHITENING_WIDTH if is_dense else _MAX_WHITENING_WIDTH)

    @functools.cached_property
    def _removal_losses(self) -> Array:
        """The nats that each component's rows would lose under their second best components."""
        first, _, margins = self.memberships
        weights = self.rows.weights / self.model.typical_weight
        return np.bincount(first, weights * margins, len(self.params.weights))

    @functools.cached_property
    def _responsibilities(self) -> csr_array:
        """The posterior (k, n), without its negligible entries."""
        first, second, margins = self.memberships
        probabilities = expit(-margins)
        shared_rows = np.flatnonzero(probabilities > MIN_RESPONSIBILITY)
        first_values = np.ones(len(first))
        first_values[shared_rows] -= probabilities[shared_rows]
        values = np.append(first_values, probabilities[shared_rows])
        components = np.append(first, second[shared_rows])
        rows = np.append(np.arange(len(first)), shared_rows)
        return csr_array((values, (components, rows)), (len(self.params.weights), len(first)))

    def _find_members(self, components: list[int]) -> tuple[Integers, Array]:
        """Return the indices of the rows of `components`, and their total responsibilities."""
        matrix = self._responsibilities
        spans = [slice(matrix.indptr[j], matrix.indptr[j + 1]) for j in components]
        all_indices = np.concatenate([matrix.indices[span] for span in spans])
        indices, positions = np.unique(all_indices, return_inverse=True)
        values = np.concatenate([matrix.data[span] for span in spans])
        return indices, np.bincount(positions, values, len(indices))

    def _select_rows(self, indices: Integers, responsibilities: Array) -> Block:
        rows = self.rows[indices]
        return rows.with_weights(rows.weights * responsibilities)

    # Fits of one or two components.

    def _evaluate_params(self, params: Params, rows: Block) -> _LocalFit:
        stats = self.model.e_step(params, rows)
        unit = self.model.typical_weight
        gains = capabilities.compute_spurious_gains(self.model.family, params, stats.counts / unit)
        return _LocalFit(params, float(stats.log_likelihood / unit - gains.sum()))

    def _fit_single(self, component: int, rows: Block) -> _LocalFit:
        reference = select_components(self.params, np.array([component]))
        params = self.model.fit_weighted_rows(rows, rows.weights[None], reference)
        return self._evaluate_params(params, rows)

    def _fit_halves(self, split: Split, indices: Integers, rows: Block) -> _LocalFit:
        is_selected = split.select_points(self.points.take(indices, axis=1))
        weights = np.stack([~is_selected, is_selected]) * rows.weights
        reference = select_components(self.params, np.full(2, split.component))
        params = self.model.fit_weighted_rows(rows, weights, reference)
        for _ in range(_SPLIT_ITERATIONS):
            params = self.model.m_step(self.model.e_step(params, rows), params)
        return self._evaluate_params(params, rows)

    # Merges.

    def _find_pairs(self, spurious_gains: Array) -> list[list[int]]:
        """Return the pairs that are likely to lose least by a merge, the heavier member first.

        A component is paired with the second best for most of its rows, and is ranked by what
        those rows would lose without it.
        """
        first, second, _ = self.memberships
        weights = self.params.weights
        k = len(weights)
        partners = csr_array((self.rows.weights, (first, second)), (k, k)).argmax(axis=1)
        partners[np.bincount(first, minlength=k) == 0] = first[0]
        ranked = np.argsort(self._removal_losses - spurious_gains, kind="stable").tolist()
        all_pairs = dict.fromkeys(frozenset([j, int(partners[j])]) for j in ranked)
        pairs = list(all_pairs)[: self._fitted_count]
        return [sorted(pair, key=lambda j: (-weights[j], j)) for pair in pairs]

    def _fit_merges(self, spurious_gains: Array) -> list[_Change]:
        unit = self.model.typical_weight
        merges = []
        for pair in self._find_pairs(spurious_gains):
            rows = self._select_rows(*self._find_members(pair))
            separate = select_components(self.params, np.array(pair))
            separate = separate.replace(weights=separate.weights / separate.weights.sum())
            # Refitted like the merged component, the pair shares nothing with the other components.
            separate = self.model.m_step(self.model.e_step(separate, rows), separate)
            log_likelihood = self.model.e_step(separate, rows).log_likelihood / unit
            merged = self._fit_single(pair[0], rows)
            gain = merged.objective - log_likelihood + spurious_gains[pair].sum()
            merges.append(_Change(pair, merged.params, gain))
        return merges

    # Splits.

    def _find_splits(self, components: list[int]) -> list[Split]:
        indices, responsibilities = self._find_members(components)
        weights = self.rows.weights[indices] / self.model.typical_weight
        points = self.points.take(indices, axis=1)
        return find_splits(components[0], points, weights, responsibilities, self._can_whiten)

    def _fit_best_split(self, components: list[int], splits: list[Split]) -> _Change:
        """Return the best of `splits`, with its gain over one component on the same rows."""
        indices, responsibilities = self._find_members(components)
        rows = self._select_rows(indices, responsibilities)
        fits = [self._fit_halves(split, indices, rows) for split in splits]
        best = max(fits, key=lambda fit: fit.objective)
        gain = best.objective - self._fit_single(components[0], rows).objective
        return _Change(components, best.params, gain)

    def _list_splits(self, min_count: int) -> list[list[Split]]:
        """Return the splits of the least normal components: `min_count`, and any beyond chance."""
        groups = [
            splits for j in range(len(self.params.weights)) if (splits := self._find_splits([j]))
        ]
        gains = np.array([max(split.gain for split in splits) for splits in groups])
        chance_gain = _BASE_CHANCE_GAIN + np.log(len(self.points) * len(self.params.weights))
        if self._can_whiten:
            # Once whitened, the farthest of normal points alone gains about half the width.
            chance_gain += 0.5 * len(self.points)
        count = min(max(np.count_nonzero(gains > chance_gain), min_count), self._fitted_count)
        return [groups[index] for index in np.argsort(-gains, kind="stable")[:count]]

    def _fit_resplit(self, merge: _Change) -> _Change | None:
        """Return a new boundary for the pair of `merge`, which may cover the right rows."""
        if not (splits := self._find_splits(merge.components)):
            return None
        change = self._fit_best_split(merge.components, splits)
        return change._replace(gain=change.gain + merge.gain)


def _select_moves(
    merges: list[_Change], splits: list[_Change], resplits: list[_Change], min_gain: float
) -> list[list[_Change]]:
    """Return disjoint moves that keep k. `merges` and `splits` are in descending order of gain."""
    moves = []
    used: set[int] = set()
    for split in splits:
        excluded = used.union(split.components)
        merge = next((merge for merge in merges if excluded.isdisjoint(merge.components)), None)
        if merge and used.isdisjoint(split.components) and split.gain + merge.gain > min_gain:
            moves.append([merge, split])
            used.update(merge.components, split.components)
    for resplit in resplits:
        if resplit.gain > min_gain and used.isdisjoint(resplit.components):
            moves.append([resplit])
            used.update(resplit.components)
    return moves


def _apply_moves(params: Params, moves: list[list[_Change]]) -> Params:
    values = {name: value.copy() for name, value in params.items()}
    for changes in moves:
        indices = [component for change in changes for component in change.components]
        replacements = [
            change.params.replace(
                weights=change.params.weights * params.weights[change.components].sum()
            )
            for change in changes
        ]
        for name, value in values.items():
            value[indices] = np.concatenate([replacement[name] for replacement in replacements])
    return Params(**values)
