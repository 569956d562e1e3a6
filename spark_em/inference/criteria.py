"""The criteria by which fitted candidates are ranked. All are on the scale of -2 log-likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError
from spark_em.core.fit_record import FitRecord
from spark_em.core.records import Params, Statistics
from spark_em.execution.backend import Backend
from spark_em.fitting.passes import Evaluator
from spark_em.fitting.strategies import BlockScorer

#: Held-out values within this many standard errors of the lowest are a tie, at about the 5% level.
_TIE_STANDARD_ERRORS = 2
#: Bounds the matrix of terms, which has this many values for each candidate.
_BATCH_ROW_COUNT = 8192


@dataclass(frozen=True)
class Ranking:
    """For n records: the criterion (n,), what degeneracy took off it (n,), and the best index."""

    values: Array
    degeneracy_penalties: Array
    best_index: int


def rank_by_information(
    evaluator: Evaluator, records: Sequence[FitRecord], criterion: str
) -> Ranking:
    """Rank by "aic", "bic" or "icl". The last reads the data once."""
    values = np.array([record.aic if criterion == "aic" else record.bic for record in records])
    scale = records[0].data.weight_scale
    if criterion == "icl":
        terms = [_ClassificationTerms()] * len(records)
        values -= 2 * scale * _sum_terms(evaluator, records, terms).totals
    penalties = 2 * scale * np.array([record.estimate.spurious_gain for record in records])
    return Ranking(values, penalties, int(np.argmin(values + penalties)))


def rank_by_holdout(
    held_out: Backend, records: Sequence[FitRecord], typical_weight: float
) -> Ranking:
    """Rank by held-out likelihood. The best is the simplest candidate that ties with the lowest."""
    sums = _sum_terms(Evaluator(held_out), records, list(map(_build_held_out_terms, records)))
    if not sums.weight:
        raise DataError('no rows were held out; the data has too few for criterion="holdout"')
    training = records[0].data
    penalized_values = -2 * sums.totals
    penalties = 2 * sums.spurious_gains
    values = penalized_values - penalties
    tied_indices = np.flatnonzero(_find_ties(penalized_values, sums, typical_weight)).tolist()
    best_index = min(
        tied_indices,
        key=lambda index: (records[index].parameter_count, penalized_values[index]),
    )
    return Ranking(training.weight_scale * values, training.weight_scale * penalties, best_index)


def _find_ties(values: Array, sums: Statistics, typical_weight: float) -> Mask:
    """Return which `values` a paired comparison of the rows cannot distinguish from the lowest."""
    lowest = values.argmin()
    differences = sums.totals - sums.totals[lowest]
    scatters = np.maximum(sums.squared_differences[lowest] - differences**2 / sums.weight, 0)
    # A weight above 1 counts duplicates, but one below 1 only scales its row.
    standard_errors = 2 * np.sqrt(scatters * min(typical_weight, 1))
    is_tied = values - values[lowest] <= _TIE_STANDARD_ERRORS * standard_errors
    is_tied[lowest] = True  # Even if its value is not finite.
    return is_tied


class _Terms(Protocol):
    def compute_terms(
        self, scorer: BlockScorer, params: Params, rows: Block
    ) -> tuple[Array, Array]:
        """Return each row's term, and the spurious gain that has been subtracted from it."""


class _ClassificationTerms:
    """The log of each row's highest probability."""

    def compute_terms(
        self, scorer: BlockScorer, params: Params, rows: Block
    ) -> tuple[Array, Array]:
        probabilities = scorer.score(params, rows, ["probability"])["probability"]
        return np.log(probabilities.max(axis=1)), np.zeros(len(probabilities))


@dataclass(frozen=True)
class _HeldOutTerms:
    """Log densities, less `row_gain` for each row of `component_indices` or, if none, for all.

    Held-out rows repeat the values on which a component has collapsed. A gain that was spread over
    all rows would leave the count of such rows as noise, which outweighs any regular difference.
    """

    component_indices: list[int]
    row_gain: float

    def compute_terms(
        self, scorer: BlockScorer, params: Params, rows: Block
    ) -> tuple[Array, Array]:
        outputs = ["log_density", "probability"] if self.component_indices else ["log_density"]
        scores = scorer.score(params, rows, outputs)
        gains = np.full(len(scores["log_density"]), self.row_gain)
        if self.component_indices:
            gains *= scores["probability"][:, self.component_indices].sum(axis=1)
        return scores["log_density"] - gains, gains


def _build_held_out_terms(record: FitRecord) -> _HeldOutTerms:
    proportions: dict[int, float] = {}
    for finding in record.estimate.findings:
        proportions |= finding.component_proportions
    weight = record.data.total_weight * (sum(proportions.values()) or 1.0)
    return _HeldOutTerms(list(proportions), record.estimate.spurious_gain / weight)


def _sum_terms(
    evaluator: Evaluator, records: Sequence[FitRecord], all_terms: Sequence[_Terms]
) -> Statistics:
    all_params = [record.estimate.params for record in records]
    scorers = evaluator.link_scorers([(record.model, record.estimate.params) for record in records])
    return evaluator.backend.aggregate(_TermSumTask(scorers, all_params, all_terms))


@dataclass(frozen=True)
class _TermSumTask:
    """Sums one term for each row under each of n candidates.

    The result has the rows' `weight`, the `totals` (n,), the `spurious_gains` (n,), and the
    `squared_differences` (n, n) between the terms of each two candidates.
    """

    scorers: Sequence[BlockScorer]
    all_params: Sequence[Params]
    all_terms: Sequence[_Terms]

    def __call__(self, block: Block) -> Statistics:
        count = len(self.scorers)
        totals = np.zeros(count)
        spurious_gains = np.zeros(count)
        squared_differences = np.zeros((count, count))
        for rows in block.split_rows(_BATCH_ROW_COUNT):
            candidates = zip(self.all_terms, self.scorers, self.all_params, strict=True)
            results = [
                item.compute_terms(scorer, params, rows) for item, scorer, params in candidates
            ]
            terms, gains = np.array(results).swapaxes(0, 1)
            weights = rows.flatten_steps().weights
            totals += terms @ weights
            spurious_gains += gains @ weights
            squared_differences += [(terms - reference) ** 2 @ weights for reference in terms]
        weight = block.flatten_steps().weights.sum()
        return Statistics(
            weight=weight,
            totals=totals,
            spurious_gains=spurious_gains,
            squared_differences=squared_differences,
        )
