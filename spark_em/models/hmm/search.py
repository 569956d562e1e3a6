"""The starts and moves of a hidden Markov model on one sample."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.probabilities import (
    PSEUDO_COUNT,
    compute_log,
    divide_by_weights,
    floor_probabilities,
)
from spark_em.core.records import Params
from spark_em.families.capabilities import get_initial_centers
from spark_em.models.hmm.emissions import fit_emissions
from spark_em.models.hmm.initialization import PathSource, interleave_iterators
from spark_em.models.hmm.moves import propose_change_point_moves, propose_initial_states
from spark_em.models.hmm.space import select_emission_params
from spark_em.models.hmm.timeline import Timeline
from spark_em.models.hmm.topology import Topology
from spark_em.models.mixture.e_step import expand_assignments
lazy from spark_em.models.hmm.prepared import PreparedHiddenMarkov

#: Successive clusterings randomize these fractions of each step's state probabilities.
_NOISE_FRACTIONS = (0.2, 0.4, 0.6)
#: This fraction of a recurrent chain's transitions is added uniformly, so none starts near zero.
_UNIFORM_TRANSITION_FRACTION = 0.05
#: The steps of EM after which the starts on thinned sequences are compared.
_THINNED_STEP_COUNT = 5


@dataclass(frozen=True, eq=False)
class ChainSearch:
    """`topology` may forbid more than `model` does, since zeros in the user's values stay zero."""

    model: PreparedHiddenMarkov
    timeline: Timeline
    topology: Topology

    def generate_starts(
        self, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        """Yield starts from clusters and, if no state can be revisited, from change points."""
        family = self.model.family
        source = PathSource(family, self.timeline, self.topology.state_count, rng)
        centers = get_initial_centers(family, initial_params)
        clusters = self._fit_clusters(source.generate_clusters(centers), centers is None, rng)
        if self.topology.state_count == 1:
            return itertools.islice(clusters, 1)
        if self.topology.stage_order is None:
            return clusters
        divisions = map(self._fit_path, source.generate_divisions())
        stages = map(self._fit_path, source.generate_random_stages())
        if centers is not None:
            return itertools.chain(divisions, clusters)
        return itertools.chain(divisions, interleave_iterators(stages, clusters))

    def estimate_from_thinned_steps(self, stride: int, rng: np.random.Generator) -> Params:
        """Return the best start from change points, for sequences of `stride` times the steps."""
        model = self.model
        sample = self.timeline.sample
        source = PathSource(model.family, self.timeline, self.topology.state_count, rng)
        results = []
        for params in map(self._fit_path, source.generate_divisions()):
            for _ in range(_THINNED_STEP_COUNT):
                stats = model.e_step(params, sample.rows)
                params = model.m_step(stats, params)
            results.append(
                (stats.log_likelihood - model.compute_spurious_gain(stats, params), params)
            )
        _, best = max(results, key=lambda result: result[0])
        best = model.smooth_params(best, sample)
        self_loops = np.diag(self.topology.is_possible.diagonal()) * (stride - 1)
        return best.replace(transition=floor_probabilities(best.transition + self_loops, 0.0))

    def propose_moves(self, params: Params) -> Iterator[Params]:
        """Yield moves of each kind in turn, since only the first few are tried."""
        posterior = self.timeline.compute_posterior(self.model, params)
        # Probabilities, above all the initial ones, often reach zero too early.
        smoothed = iter([self.model.smooth_params(params, self.timeline.sample)])
        sources = [self._move_initial_state(params), smoothed]
        if self.topology.stage_order is None:
            sources.append(self._split_and_merge_states(params, posterior))
        if not self.topology.is_free:
            paths = propose_change_point_moves(
                self.model.family, self.timeline, posterior.argmax(axis=0), len(posterior)
            )
            sources.insert(0, map(self._fit_path, paths))
        return interleave_iterators(*sources)

    def _move_initial_state(self, params: Params) -> Iterator[Params]:
        posterior = self.timeline.compute_posterior(
            self.model, params.replace(initial=self._uniform_probabilities)
        )
        yield from propose_initial_states(params, posterior[:, self.timeline.is_first])

    def _split_and_merge_states(self, params: Params, posterior: Array) -> Iterator[Params]:
        mixture_params = Params(**select_emission_params(params), weights=posterior.mean(axis=1))
        for _, probabilities in self.model.mixture.propose_reassignments(
            mixture_params, self.timeline.sample.flatten_steps(), compute_log(posterior)
        ):
            yield self._fit_probabilities(self._assign_states(probabilities))

    def _fit_clusters(
        self, paths: Iterator[Integers], can_renumber: bool, rng: np.random.Generator
    ) -> Iterator[Params]:
        k = self.topology.state_count
        for path, fraction in zip(paths, itertools.cycle(_NOISE_FRACTIONS)):
            probabilities = expand_assignments(path, k, 1.0)
            if can_renumber:
                probabilities = self._assign_states(probabilities)
            if not self.model.family.options.is_location_family:
                # A state could never acquire an outcome to which its start gives probability zero.
                noise = rng.dirichlet(np.ones(k), len(path)).T
                probabilities = (1 - fraction) * probabilities + fraction * noise
            yield self._fit_probabilities(probabilities)

    def _fit_path(self, path: Integers) -> Params:
        probabilities = expand_assignments(path, self.topology.state_count, 1.0)
        return self._fit_probabilities(self._assign_states(probabilities))

    def _assign_states(self, probabilities: Array) -> Array:
        """Return the `probabilities` (k, n) of clusters, in the order of the states they suit."""
        if self.topology.is_free:
            return probabilities
        timeline = self.timeline
        progress_sums = probabilities @ timeline.progress
        mean_progress = divide_by_weights(progress_sums, probabilities.sum(axis=1), 1.0)
        counts = timeline.count_transitions(probabilities)
        return probabilities[self.topology.assign_states(counts, mean_progress).argsort()]

    def _fit_probabilities(self, probabilities: Array) -> Params:
        """Return the smoothed estimate for given state `probabilities` (k, n)."""
        steps = self.timeline.steps
        typical_weight = self.timeline.sample.typical_weight
        weights = probabilities * steps.weights
        counts = self.timeline.count_transitions(probabilities)
        if self.topology.stage_order is None:  # Otherwise it would cut the long stages short.
            counts += _UNIFORM_TRANSITION_FRACTION * counts.mean(axis=1, keepdims=True)
        counts = np.where(self.topology.is_possible, counts + PSEUDO_COUNT * typical_weight, 0.0)
        return Params(
            initial=self._uniform_probabilities,
            transition=counts / counts.sum(axis=1, keepdims=True),
            **fit_emissions(self.model.family, steps, weights, typical_weight),
        )

    @functools.cached_property
    def _uniform_probabilities(self) -> Array:
        return np.full(self.topology.state_count, 1 / self.topology.state_count)
