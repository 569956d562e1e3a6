"""Stacked runs of a mixture."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params
from spark_em.core.stacking import EMPTY_STACK, Solution, Stack, concatenate_stacks
from spark_em.families import capabilities
from spark_em.families.base import gather_statistics
from spark_em.kernels.softmax import LOG_NEGLIGIBLE, apply_stacked_softmax
from spark_em.models.mixture.mutations import generate_mutations, resize_partitions
from spark_em.models.mixture.partitions import PartitionSource
from spark_em.models.stacked_em import Expectations, StackedEM

#: One start in this many comes from the fit of each simpler family, after this many steps.
_SIMPLER_START_INTERVAL = 8
_SIMPLER_STEP_COUNT = 8


@dataclass(frozen=True, eq=False)
class StackedMixture(StackedEM):
    """A mixture on the rows of `source`.

    Attributes:
        first_starts: They precede the starts from the partitions of `source`.
        compute_log_priors: Returns each component's log prior; None without a prior.
    """

    first_starts: Iterator[Params]
    source: PartitionSource
    compute_log_priors: Callable[[Params], Array] | None = None

    # Starts.

    def create_starts(self, count: int, neighbors: Sequence[Solution]) -> Stack:
        stacks = [Stack(params, 1) for params in itertools.islice(self.first_starts, count)]
        count -= len(stacks)
        partitions = list(resize_partitions(self.source, self._compute_posteriors(neighbors)))
        if simpler_count := count // _SIMPLER_START_INTERVAL:
            for model in self._simpler_models:
                starts = model._fit_partitions(itertools.islice(self._partitions, simpler_count))
                partitions += model._classify_rows(
                    model.run_steps(starts, _SIMPLER_STEP_COUNT).stack
                )
                count -= simpler_count
        partitions += itertools.islice(self._partitions, count)
        return concatenate_stacks([*stacks, self._fit_partitions(partitions)])

    def mutate_solutions(self, parents: Sequence[Solution], count: int) -> Stack:
        partitions = generate_mutations(self.source, self._compute_posteriors(parents))
        return self._fit_partitions(itertools.islice(partitions, count))

    def _compute_posteriors(self, solutions: Sequence[Solution]) -> list[Array]:
        return [
            model.score(params, self.rows, ["probability"])["probability"].T
            for model, params in solutions
        ]

    @functools.cached_property
    def _partitions(self) -> Iterator[Integers]:
        return self.source.generate_partitions()

    @functools.cached_property
    def _simpler_models(self) -> list[StackedMixture]:
        families = capabilities.list_simpler_families(self.family)
        return [replace(self, family=family) for family in families]

    def _fit_partitions(self, partitions: Iterable[Integers]) -> Stack:
        """Return the M step for each of `partitions`."""
        rows = self.rows
        assignments = np.array(list(partitions))
        if not len(assignments):
            return EMPTY_STACK
        is_member = assignments[:, None, :] == np.arange(self.class_count)[:, None]
        weights = (is_member * rows.weights).reshape(-1, len(rows))
        reference = Params(**self.family.estimate_initial_params(rows, weights))
        stats = gather_statistics(self.family, reference, rows, weights)
        estimates = self.family.m_step(stats, reference)
        params = Params(weights=self._normalize_counts(stats.counts), **estimates)
        row_counts = stats.counts / self.typical_weight
        return Stack(capabilities.smooth_params(self.family, params, row_counts), len(assignments))

    def _classify_rows(self, stack: Stack) -> list[Integers]:
        if not stack.run_count:
            return []
        scores = np.empty((len(stack.params.weights), len(self.rows)))
        self._compute_scores(stack.params, scores)
        return list(scores.reshape(stack.run_count, self.class_count, -1).argmax(axis=1))

    # EM.

    def run_e_step(self, params: Params, workspace: Array) -> Expectations:
        rows = self.rows
        cache = self._compute_scores(params, workspace)
        scores = workspace.reshape(-1, self.class_count, len(rows))
        objectives = apply_stacked_softmax(
            scores, rows.weights, LOG_NEGLIGIBLE, np.empty(len(rows))
        )
        if self.compute_log_priors is not None:
            objectives += self.compute_log_priors(params).reshape(len(scores), -1).sum(axis=1)
        return Expectations(objectives, scores, cache)

    def estimate_class_params(self, expectations: Expectations, counts: Array) -> dict[str, Array]:
        return {"weights": self._normalize_counts(counts)}

    def _compute_scores(self, params: Params, out: Array) -> object:
        """Fill `out` (r·k, n) with the log joint densities, and return the family's cache."""
        log_weights = np.log(params.weights + TINY)
        return self.family.compute_log_densities(params, self.rows, log_weights, out)

    def _normalize_counts(self, counts: Array) -> Array:
        runs = counts.reshape(-1, self.class_count)
        return (runs / runs.sum(axis=1, keepdims=True)).ravel()
