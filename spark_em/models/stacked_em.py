"""EM for stacked runs of a model whose classes are of one family: a mixture or a Markov chain.

To the family, r runs of k classes are r·k components.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, allocate_aligned_matrix
from spark_em.core.blocks import Block
from spark_em.core.probabilities import MIN_POSSIBLE_OBJECTIVE
from spark_em.core.records import Params, Statistics
from spark_em.core.stacking import Stack, StackedModel, StackProgress
from spark_em.families import capabilities
from spark_em.families.base import PreparedFamily
from spark_em.kernels import momentum

#: A stack's responsibilities take 512 KB, and those of the previous step as much again.
_STACK_VALUES = 1 << 16


class Expectations(NamedTuple):
    """The result of an E step of r runs.

    Attributes:
        objectives: (r,).
        responsibilities: (r, k, n). Those of a row sum to its weight.
        cache: The result of the family's `compute_log_densities`.
        extra_counts: Any further expected counts, (r, ...), with the same total in each run.
    """

    objectives: Array
    responsibilities: Array
    cache: object
    extra_counts: Array | None = None


@dataclass(frozen=True, eq=False)
class StackedEM(StackedModel):
    """The steps that such models share.

    Attributes:
        family: A result of `families.capabilities.stack_runs`.
        rows: The rows of the sample, or the steps of its sequences.
        typical_weight: That of the sample.
    """

    family: PreparedFamily
    class_count: int
    rows: Block
    typical_weight: float

    @abstractmethod
    def run_e_step(self, params: Params, workspace: Array) -> Expectations:
        """Return the expectations, whose responsibilities are stored in `workspace` (r·k, n)."""

    @abstractmethod
    def estimate_class_params(self, expectations: Expectations, counts: Array) -> dict[str, Array]:
        """Return the M step of all but the family's parameters. `counts` (r·k,) are its totals."""

    @property
    def max_run_count(self) -> int:
        is_copied = self.rows.has_missing and self.family.options.copies_incomplete_tiles
        copy_count = self.rows.width if is_copied else 1
        return max(_STACK_VALUES // (self.class_count * len(self.rows) * copy_count), 1)

    def run_steps(self, stack: Stack, step_count: int) -> StackProgress:
        params = stack.params
        run_count = stack.run_count
        if not run_count:
            return StackProgress(stack, np.empty(0), np.empty(0), np.empty(0))
        workspace = allocate_aligned_matrix(run_count * self.class_count, len(self.rows))
        extrapolator = _Extrapolator(run_count, self.class_count, self.rows.weights)
        for remaining_count in range(step_count, -1, -1):
            expectations = self.run_e_step(params, workspace)
            objectives = expectations.objectives
            if not objectives.min() > MIN_POSSIBLE_OBJECTIVE:
                valid_indices = np.flatnonzero(objectives > MIN_POSSIBLE_OBJECTIVE)
                valid_stack = Stack(params, run_count).select_runs(valid_indices)
                return self.run_steps(valid_stack, remaining_count)
            extrapolator.extrapolate_expectations(expectations)
            if remaining_count:
                params = self._run_m_step(params, expectations, workspace)

        row_counts = extrapolator.responsibilities.sum(axis=2) / self.typical_weight
        spurious_gains = capabilities.compute_spurious_gains(self.family, params, row_counts)
        return StackProgress(
            Stack(params, run_count),
            objectives,
            self.typical_weight * spurious_gains.sum(axis=1),
            extrapolator.recent_gains,
        )

    def _run_m_step(self, params: Params, expectations: Expectations, weights: Array) -> Params:
        family = self.family
        totals = family.create_statistics(params)
        family.accumulate_statistics(params, self.rows, expectations.cache, weights, totals)
        estimates = family.m_step(Statistics(**totals), params)
        return Params(**self.estimate_class_params(expectations, totals["counts"]), **estimates)


class _Extrapolator:
    """Applies `kernels.momentum`. `responsibilities` are the last ones, before extrapolation."""

    def __init__(self, run_count: int, class_count: int, weights: Array) -> None:
        self.responsibilities = np.zeros((run_count, class_count, len(weights)))
        self._weights = weights
        self._history = momentum.create_history(run_count)
        self._extra_counts: Array | None = None

    @property
    def recent_gains(self) -> Array:
        return self._history[momentum.LAST_GAIN] + self._history[momentum.PREVIOUS_GAIN]

    def extrapolate_expectations(self, expectations: Expectations) -> None:
        objectives, responsibilities, _, extra_counts = expectations
        if extra_counts is not None:
            # They are extrapolated as the responsibilities of one more row.
            counts = extra_counts.reshape(len(objectives), -1, 1)
            if self._extra_counts is None:
                self._extra_counts = np.zeros(counts.shape)
            total = counts[0].sum(axis=0)
            history = self._history.copy()
            momentum.apply_momentum(counts, self._extra_counts, total, objectives, history)
        momentum.apply_momentum(
            responsibilities, self.responsibilities, self._weights, objectives, self._history
        )
