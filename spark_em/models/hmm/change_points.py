"""The change points of a series, for any family, by dynamic programming.

Fitting the family to every interval would take quadratic time. Instead it is fitted to windows of
many lengths, and the program finds the best division into stages that each use the emission of one
window. Those stages are then fitted as further windows, and the program runs again.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.families.base import PreparedFamily
from spark_em.models.hmm.emissions import score_fitted_emissions

#: A longer series is divided into this many bins, and changes only between them. EM refines that.
_MAX_BIN_COUNT = 2048
#: The shortest initial windows divide the series into this many parts, or some for each stage.
_MIN_WINDOW_COUNT = 16
_WINDOWS_PER_STAGE = 4
#: The most rounds in which the stages become windows. They end sooner if no stage is new.
_REFINEMENT_COUNT = 3
#: Windows are scored in batches of this many log densities: 16 MB.
_BATCH_VALUES = 1 << 21


class Division(NamedTuple):
    """Stage j is the steps from `offsets[j]` to `offsets[j + 1]`, under its own emission."""

    offsets: Integers
    log_likelihood: float

    @property
    def stage_indices(self) -> Integers:
        """The stage of each step."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


def find_change_points(
    family: PreparedFamily,
    series: Block,
    stage_counts: Sequence[int],
    min_length: int,
    typical_weight: float,
) -> list[Division]:
    """Return the best division of `series` for each of `stage_counts`, none above its length.

    A stage has at least `min_length` steps, as far as the series is long enough.
    """
    bin_count = min(len(series), _MAX_BIN_COUNT)
    bin_offsets = np.arange(bin_count + 1) * len(series) // bin_count
    stage_count = max(stage_counts)
    min_bin_count = min(-(-min_length * bin_count // len(series)), bin_count // stage_count)
    # A finer division than the requested one reveals stages that no window matches yet.
    fine_count = min(2 * stage_count, bin_count // min_bin_count)

    table = _WindowTable(family, series, bin_offsets, typical_weight)
    table.add_windows(_list_initial_windows(bin_count, stage_count, min_bin_count))
    for remaining_count in range(_REFINEMENT_COUNT, -1, -1):
        best_scores = table.compute_best_scores(fine_count, min_bin_count)
        offsets = table.trace_offsets(best_scores, stage_count, min_bin_count)
        fine_offsets = table.trace_offsets(best_scores, fine_count, min_bin_count)
        windows = {
            *itertools.pairwise(offsets),
            *zip(offsets, offsets[2:], strict=False),
            *itertools.pairwise(fine_offsets),
        }
        if not remaining_count or not table.add_windows(windows):
            break
    return [
        Division(
            bin_offsets[table.trace_offsets(best_scores, count, min_bin_count)],
            float(best_scores[count, -1]),
        )
        for count in stage_counts
    ]


def _list_initial_windows(
    bin_count: int, stage_count: int, min_bin_count: int
) -> set[tuple[int, int]]:
    """Return the (start, stop) of the whole series, its halves, its quarters and so on."""
    max_count = min(
        max(_MIN_WINDOW_COUNT, _WINDOWS_PER_STAGE * stage_count), bin_count // min_bin_count
    )
    return {
        (index * bin_count // count, (index + 1) * bin_count // count)
        for count in (max_count >> level for level in range(max_count.bit_length()))
        for index in range(count)
    }


class _WindowTable:
    """For the emission of each window, the cumulative log-likelihood over the bins of a series."""

    def __init__(
        self, family: PreparedFamily, series: Block, bin_offsets: Integers, typical_weight: float
    ) -> None:
        self._family = family
        self._series = series
        self._bin_offsets = bin_offsets
        self._typical_weight = typical_weight
        self._windows: set[tuple[int, int]] = set()
        self._cumulative = np.empty((0, len(bin_offsets)))
        self._spurious_gains = np.empty((0, 1))

    def add_windows(self, windows: set[tuple[int, int]]) -> bool:
        """Fit and score `windows`, each a (start, stop) in bins. Return whether any is new."""
        series = self._series
        new_windows = sorted(windows - self._windows)
        self._windows |= windows
        step_indices = np.arange(len(series))
        batch_size = max(_BATCH_VALUES // len(series), 1)
        for batch in itertools.batched(new_windows, batch_size, strict=False):
            starts, stops = self._bin_offsets[np.array(batch).T[..., None]]
            weights = ((step_indices >= starts) & (step_indices < stops)) * series.weights
            scores, spurious_gains = score_fitted_emissions(
                self._family, series, weights, self._typical_weight
            )
            scores *= series.weights
            cumulative = np.zeros((len(batch), len(self._bin_offsets)))
            cumulative[:, 1:] = np.add.reduceat(scores, self._bin_offsets[:-1], 1).cumsum(axis=1)
            self._cumulative = np.vstack([self._cumulative, cumulative])
            self._spurious_gains = np.vstack([self._spurious_gains, spurious_gains[:, None]])
        return bool(new_windows)

    def compute_best_scores(self, stage_count: int, min_bin_count: int) -> Array:
        """Return at [j, b] the best log-likelihood of the first b bins in j stages."""
        best_scores = np.full((stage_count + 1, len(self._bin_offsets)), -np.inf)
        best_scores[0, 0] = 0.0
        exit_scores = self._cumulative[:, min_bin_count:] - self._spurious_gains
        for previous, current in itertools.pairwise(best_scores):
            scores = np.maximum.accumulate(self._score_entries(previous, min_bin_count), axis=1)
            current[min_bin_count:] = (scores + exit_scores).max(axis=0)
        return best_scores

    def trace_offsets(self, best_scores: Array, stage_count: int, min_bin_count: int) -> list[int]:
        """Return the offsets, in bins, of the best division into `stage_count` stages."""
        offsets = [len(self._bin_offsets) - 1]
        for previous in best_scores[stage_count - 1 :: -1]:
            stop = offsets[-1]
            scores = self._score_entries(previous[: stop + 1], min_bin_count)
            scores += self._cumulative[:, [stop]] - self._spurious_gains
            offsets.append(int(scores.max(axis=0).argmax()))
        return offsets[::-1]

    def _score_entries(self, previous_scores: Array, min_bin_count: int) -> Array:
        """Return (windows, bins): the terms of a stage's score that depend on its first bin."""
        start_count = len(previous_scores) - min_bin_count
        return previous_scores[:start_count] - self._cumulative[:, :start_count]
