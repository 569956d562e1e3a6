"""Stacked runs of a chain whose transitions are all allowed.

For r runs of k states, `initial` is (r·k,) and `transition` (r·k, k).
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.probabilities import (
    MIN_PROBABILITY,
    compute_log,
    divide_by_weights,
    floor_probabilities,
    sum_groups,
)
from spark_em.core.records import Params
from spark_em.core.stacking import Solution, Stack, concatenate_stacks
from spark_em.kernels.softmax import apply_stacked_softmax
from spark_em.kernels.stacked_markov import smooth_stacked_states
from spark_em.models.hmm.emissions import fit_emissions
from spark_em.models.hmm.initialization import PathSource
from spark_em.models.hmm.timeline import Timeline
from spark_em.models.stacked_em import Expectations, StackedEM

#: An emission this far below a step's best is zero: two transitions at their floor cost less.
_MIN_LOG_EMISSION = -100.0
#: For a family without a location, up to this fraction of each step is spread over all states.
_MAX_UNIFORM_FRACTION = 0.4
#: This fraction of the starts have a random transition matrix, instead of that of their path.
_RANDOM_TRANSITION_FRACTION = 0.3
#: Its diagonal is raised by an exponential variable of this mean for each state, half of the time.
_PERSISTENCE = 2.0
#: Up to this many sequences may well share their first state, and each choice has its own optimum.
_FEW_SEQUENCE_COUNT = 4


@dataclass(frozen=True, eq=False)
class StackedHiddenMarkov(StackedEM):
    """A free chain on the sample of `source`.

    Attributes:
        initial_prior_counts, transition_prior_counts: The Dirichlet priors' pseudo-counts.
        first_starts: They precede the starts from the random paths of `source`.
    """

    source: PathSource
    initial_prior_counts: Array
    transition_prior_counts: Array
    first_starts: Iterator[Params]

    @property
    def _timeline(self) -> Timeline:
        return self.source.timeline

    # Starts.

    def create_starts(self, count: int, neighbors: Sequence[Solution]) -> Stack:
        stacks = [Stack(params, 1) for params in itertools.islice(self.first_starts, count)]
        if count > len(stacks):
            stacks.append(self._fit_paths(self._paths, count - len(stacks), are_random=True))
        if neighbors:
            posteriors = [self._timeline.compute_posterior(*neighbor) for neighbor in neighbors]
            stacks.append(
                self._fit_paths(self.source.generate_resized_paths(posteriors), len(neighbors))
            )
        return concatenate_stacks(stacks)

    def mutate_solutions(self, parents: Sequence[Solution], count: int) -> Stack:
        posteriors = [self._timeline.compute_posterior(*parent) for parent in parents]
        return self._fit_paths(self.source.generate_mutations(posteriors), count)

    @functools.cached_property
    def _paths(self) -> Iterator[Integers]:
        return self.source.generate_random_paths()

    def _fit_paths(self, paths: Iterator[Integers], count: int, are_random: bool = False) -> Stack:
        """Return the smoothed estimate for each of the next `count` paths."""
        timeline = self._timeline
        typical_weight = timeline.sample.typical_weight
        k = self.source.state_count
        rng = self.source.rng
        states = np.array(list(itertools.islice(paths, count)))
        probabilities = (states[:, None] == np.arange(k)[:, None]).astype(float)
        counts = timeline.count_transitions(probabilities) + typical_weight
        if not self.family.options.is_location_family:
            # A state could never acquire an outcome to which its start gives probability zero.
            fractions = rng.uniform(0, _MAX_UNIFORM_FRACTION, (count, 1, 1))
            probabilities += fractions * (probabilities.mean(1, keepdims=True) - probabilities)
        if are_random:
            is_replaced = rng.random(count) < _RANDOM_TRANSITION_FRACTION
            counts[is_replaced] = self._draw_transition_counts(count)[is_replaced]
        weights = (probabilities * timeline.steps.weights).reshape(count * k, -1)
        params = Params(
            initial=_normalize_counts(self._draw_initial_counts(count)).ravel(),
            transition=_normalize_counts(counts).reshape(-1, k),
            **fit_emissions(self.family, timeline.steps, weights, typical_weight),
        )
        return Stack(params, count)

    def _draw_transition_counts(self, count: int) -> Array:
        k = self.source.state_count
        rng = self.source.rng
        is_persistent = rng.integers(2, size=count)
        persistences = is_persistent * rng.exponential(_PERSISTENCE * k, count)
        return rng.exponential(size=(count, k, k)) + persistences[:, None, None] * np.eye(k)

    def _draw_initial_counts(self, count: int) -> Array:
        """Return (count, k): equal counts or, half the time for a few sequences, a single state."""
        k = self.source.state_count
        if self._timeline.sequence_count > _FEW_SEQUENCE_COUNT:
            return np.ones((count, k))
        choices = np.vstack([np.eye(k), np.ones((k, k))])
        return choices[self.source.rng.integers(len(choices), size=count)]

    # EM.

    def run_e_step(self, params: Params, workspace: Array) -> Expectations:
        k = self.class_count
        offsets = np.zeros(len(workspace))
        cache = self.family.compute_log_densities(params, self.rows, offsets, workspace)
        probabilities = workspace.reshape(-1, k, len(self.rows))
        transition_counts = np.empty((len(probabilities), k, k))
        objectives = self._smooth_states(params, probabilities, transition_counts)
        return Expectations(objectives, probabilities, cache, transition_counts)

    def estimate_class_params(self, expectations: Expectations, counts: Array) -> dict[str, Array]:
        assert expectations.extra_counts is not None
        first_indices = self._timeline.offsets[:-1]
        initial_counts = expectations.responsibilities[:, :, first_indices].sum(axis=2)
        transition = _normalize_counts(expectations.extra_counts + self.transition_prior_counts)
        return {
            "initial": _normalize_counts(initial_counts + self.initial_prior_counts).ravel(),
            "transition": transition.reshape(-1, self.class_count),
        }

    def _smooth_states(self, params: Params, scores: Array, transition_counts: Array) -> Array:
        """Replace the log densities `scores` (r, k, n) with probabilities. Return objectives."""
        steps = self._timeline.steps
        initial = params.initial.reshape(len(scores), -1)
        transition = params.transition.reshape(transition_counts.shape)
        objectives = apply_stacked_softmax(
            scores, steps.weights, _MIN_LOG_EMISSION, np.empty(len(steps))
        )
        objectives += smooth_stacked_states(
            scores, self._timeline.is_first, steps.weights, initial, transition, transition_counts
        )
        objectives += compute_log(initial) @ self.initial_prior_counts
        return objectives + (compute_log(transition) * self.transition_prior_counts).sum(
            axis=(1, 2)
        )


def _normalize_counts(counts: Array) -> Array:
    frequencies = divide_by_weights(counts, sum_groups(counts), 1.0)
    return floor_probabilities(frequencies, MIN_PROBABILITY)
