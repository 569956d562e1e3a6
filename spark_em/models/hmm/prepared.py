"""The E and M steps of a hidden Markov model, and the hooks of the search."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.aggregation import Addable
from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.findings import Finding
from spark_em.core.model import FitContext, FitOptions
from spark_em.core.probabilities import (
    MIN_PROBABILITY,
    PSEUDO_COUNT,
    compute_log,
    divide_by_weights,
    floor_probabilities,
    sum_groups,
)
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.sequence_model import (
    Boundaries,
    PreparedSequenceModel,
)
from spark_em.core.sequences import IS_FIRST, SEQUENCE_KEY
from spark_em.families import capabilities
from spark_em.families.base import PreparedFamily
from spark_em.models.hmm import segments
from spark_em.models.hmm.bound import BoundHiddenMarkov
from spark_em.models.hmm.initialization import PathSource
from spark_em.models.hmm.moments import estimate_chain_from_moments
from spark_em.models.hmm.search import ChainSearch
from spark_em.models.hmm.space import (
    estimate_occupancy,
    estimate_state_proportions,
    select_emission_params,
)
from spark_em.models.hmm.stacking import StackedHiddenMarkov
from spark_em.models.hmm.thinning import thin_long_sequences
from spark_em.models.hmm.timeline import Timeline
from spark_em.models.hmm.topology import Topology
from spark_em.models.mixture.findings import report_degenerate_components
from spark_em.models.mixture.model import BoundMixture, Mixture
from spark_em.models.mixture.prepared import (
    SEARCH_ROWS_PER_PARAMETER,
    PreparedMixture,
    build_fit_options,
)
from spark_em.models.mixture.space import select_components

#: Twice the default number of rows, since consecutive steps are correlated.
_MIN_SEARCH_STEP_COUNT = 8192
#: Stacked runs begin with this many of the individual starts.
_RELIABLE_START_COUNT = 3
#: If some transitions are forbidden, each of the others costs exponentials: measured at 21 and 171.
_SECONDS_PER_RESTRICTED_TRANSITION = 20e-9
#: That many sequences share them. It is not the machine's number, which must not affect a fit.
_NOMINAL_LANE_COUNT = 4


@dataclass(frozen=True, eq=False)
class PreparedHiddenMarkov(BoundHiddenMarkov, PreparedSequenceModel):
    """A hidden Markov model that can be fitted.

    Attributes:
        mixture: The same family without the chain, which fits the emissions of starts and moves.
        first_step_fraction: The fraction of the steps that start a sequence.
        extra_step_seconds: What forbidden transitions add to the cost of a step of a sequence.
    """

    family: PreparedFamily
    mixture: PreparedMixture
    first_step_fraction: float
    extra_step_seconds: float

    @property
    def fit_options(self) -> FitOptions:
        parameter_count = self.state_count * (self.family.width + self.state_count)
        step_count = max(_MIN_SEARCH_STEP_COUNT, SEARCH_ROWS_PER_PARAMETER * parameter_count)
        options = build_fit_options(self.family, step_count)
        return replace(
            options, state_count=self.state_count, extra_row_seconds=self.extra_step_seconds
        )

    # The E step.

    def compute_segment_statistics(
        self, params: Params, block: Block, boundaries: Boundaries
    ) -> Statistics:
        family = self.family
        totals = family.create_statistics(params)
        initial_counts = np.zeros(self.state_count)
        transition_counts = np.zeros((self.state_count, self.state_count))
        log_likelihood = 0.0
        for tile in segments.build_linked_tiles(family, params, block, boundaries.marginal):
            trellis = tile.trellis
            weights = tile.rows.weights
            log_likelihood += (trellis.sum_by_row(trellis.run_forward()) * weights).sum()
            transition_counts += trellis.run_backward(weights)

            first_states = trellis.scores[:, trellis.first_slots]
            is_first = tile.rows.values[IS_FIRST] > 0
            initial_counts += np.where(is_first, first_states, 0.0).sum(axis=1)
            if len(tile.segment_indices):
                entry_weights = np.where(is_first, 0.0, first_states)
                transition_counts += segments.count_boundary_transitions(
                    params, tile, entry_weights
                )
            family.accumulate_statistics(
                params, trellis.steps, trellis.cache, trellis.scores, totals
            )
        return Statistics(
            log_likelihood=log_likelihood,
            initial_counts=initial_counts,
            transition_counts=transition_counts,
            **totals,
        )

    # The M step.

    def _compute_prior_counts(self) -> dict[str, Array]:
        """Return the pseudo-counts that the Dirichlet priors add at their modes."""
        initial = np.array(self.settings.initial_prior) - np.ones(self.state_count)
        transition = np.where(self.is_allowed, np.array(self.settings.transition_prior) - 1, 0.0)
        return {"initial": initial, "transition": transition}

    def _add_prior_counts(self, stats: Statistics) -> dict[str, Array]:
        prior_counts = self._compute_prior_counts()
        return {
            "initial": stats.initial_counts + prior_counts["initial"],
            "transition": stats.transition_counts + prior_counts["transition"],
        }

    def m_step(self, stats: Statistics, params: Params) -> Params:
        chain = {}
        for name, counts in self._add_prior_counts(stats).items():
            frequencies = divide_by_weights(counts, sum_groups(counts), params[name])
            chain[name] = _floor_on_support(frequencies, MIN_PROBABILITY, params[name])
        return Params(**chain, **self.family.m_step(stats, params))

    def log_prior(self, params: Params) -> float:
        prior_counts = self._compute_prior_counts().items()
        return sum(
            float((counts * compute_log(params[name])).sum()) for name, counts in prior_counts
        )

    def gradient(self, stats: Statistics, params: Params) -> Params:
        chain = {}
        for name, counts in self._add_prior_counts(stats).items():
            totals = sum_groups(counts)
            chain[name] = divide_by_weights(counts, params[name], totals) - totals
        return Params(**chain, **capabilities.compute_gradient(self.family, stats, params))

    # Starting points and local search.

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        is_possible = self.is_allowed
        if "transition" in initial_params:
            is_possible = is_possible & (initial_params["transition"] > 0)
        search = ChainSearch(self, Timeline(sample), Topology(is_possible))
        return search.generate_starts(rng, initial_params)

    def stack_runs(self, sample: Sample, rng: np.random.Generator) -> StackedHiddenMarkov | None:
        k = self.state_count
        if k == 1 or not self.is_allowed.all():
            return None
        prior_counts = self._compute_prior_counts()
        timeline = Timeline(sample)
        return StackedHiddenMarkov(
            capabilities.stack_runs(self.family, k),
            k,
            timeline.steps,
            sample.typical_weight,
            PathSource(self.family, timeline, k, rng),
            prior_counts["initial"],
            prior_counts["transition"],
            itertools.islice(self.starts(sample, rng, {}), _RELIABLE_START_COUNT),
        )

    def estimate_from_all_rows(
        self, context: FitContext, rng: np.random.Generator
    ) -> Params | None:
        """Return a start for a chain of stages, if the sample lacks the later ones."""
        topology = Topology(self.is_allowed)
        if context.sample.is_complete or self.state_count == 1 or topology.stage_order is None:
            return None
        thinned = thin_long_sequences(context)
        if thinned is None:
            return None
        search = ChainSearch(self, Timeline(thinned.sample), topology)
        return search.estimate_from_thinned_steps(thinned.stride, rng)

    def estimate_from_moments(self, context: FitContext, rng: np.random.Generator) -> Params | None:
        if not self.is_allowed.all():
            return None
        params = estimate_chain_from_moments(self.family, self.state_count, context, rng)
        return None if params is None else self.smooth_params(params, context.sample)

    def smooth_params(self, params: Params, sample: Sample) -> Params:
        step_counts = sample.total_weight / sample.typical_weight * estimate_occupancy(params)
        initial_floor = PSEUDO_COUNT / (len(sample.rows) + self.state_count)
        transition_floors = PSEUDO_COUNT / (step_counts[:, None] + self.state_count)
        return capabilities.smooth_params(self.family, params, step_counts).replace(
            initial=_floor_on_support(params.initial, initial_floor, params.initial),
            transition=_floor_on_support(params.transition, transition_floors, params.transition),
        )

    def propose_moves(self, params: Params, sample: Sample) -> Iterator[Params]:
        if self.state_count > 1:
            search = ChainSearch(self, Timeline(sample), Topology(self.is_allowed))
            yield from search.propose_moves(params)

    # The result.

    def find_collapsed_components(self, params: Params) -> list[int]:
        return self.mixture.find_collapsed_components(params)

    def compute_spurious_gain(self, stats: Statistics, params: Params) -> float:
        return self.mixture.compute_spurious_gain(stats, params)

    def canonicalize_params(self, params: Params) -> Params:
        """Sort the states, unless a prior or a forbidden transition distinguishes them."""
        settings = self.settings
        has_array_prior = np.ndim(settings.initial_prior) or np.ndim(settings.transition_prior)
        if has_array_prior or not self.is_allowed.all():
            return params
        order = self.mixture.compute_canonical_order(params)
        ordered = select_components(params, order)
        return ordered.replace(transition=ordered.transition[:, order])

    def report_findings(self, params: Params) -> list[Finding]:
        step_count = self.mixture.limits.sample_size
        sequence_count = self.first_step_fraction * step_count
        proportions = estimate_state_proportions(params, step_count, sequence_count)
        return report_degenerate_components(self.family, params, proportions, step_count)


def _floor_on_support(probabilities: Array, floor: Array | float, previous: Array) -> Array:
    """Floor and normalize `probabilities`. A zero in `previous` is the user's, and stays zero."""
    return floor_probabilities(probabilities, floor, support=previous > 0)


def prepare_hidden_markov(model: BoundHiddenMarkov, context: FitContext) -> PreparedHiddenMarkov:
    """Prepare the family as that of a mixture of the steps."""
    mixture = BoundMixture(Mixture(model.settings.family, model.state_count), model.family)
    prepared = mixture.prepare(_flatten_context(context))
    rows = context.sample.rows
    first_step_fraction = rows.weights @ rows.values[IS_FIRST] / context.sample.total_weight
    return PreparedHiddenMarkov(
        model.settings,
        prepared.family,
        prepared,
        first_step_fraction,
        _estimate_extra_step_seconds(model, rows),
    )


def _estimate_extra_step_seconds(model: BoundHiddenMarkov, rows: Block) -> float:
    if model.is_allowed.all():
        return 0.0
    # Such a chain may never mix, so each segment also runs forward from each of the k states.
    run_count = 1 + model.state_count / 2 if rows.values[SEQUENCE_KEY].any() else 1
    lane_count = min(len(rows), _NOMINAL_LANE_COUNT)
    return _SECONDS_PER_RESTRICTED_TRANSITION * int(model.is_allowed.sum()) * run_count / lane_count


def _flatten_context(context: FitContext) -> FitContext:
    """Return the context of a mixture whose independent rows are the steps."""

    def aggregate_steps[Result: Addable](
        task: Callable[[Block], Result], result_bytes: int = 0
    ) -> Result:
        return context.aggregate(functools.partial(_run_on_steps, task), result_bytes)

    return replace(
        context,
        sample=context.sample.flatten_steps(),
        aggregate=aggregate_steps,
        fixed=select_emission_params(context.fixed),
    )


def _run_on_steps[Result](task: Callable[[Block], Result], block: Block) -> Result:
    return task(block.flatten_steps())
