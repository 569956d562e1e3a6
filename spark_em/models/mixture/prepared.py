"""A mixture during a fit: its E and M steps, its starts and moves, and its result."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.findings import Finding
from spark_em.core.model import (
    DEFAULT_SEARCH_ROW_COUNT,
    INCOMPLETE_ROW_COST,
    FitContext,
    FitOptions,
    PreparedModel,
)
from spark_em.core.probabilities import (
    MIN_PROBABILITY,
    TINY,
    floor_probabilities,
)
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.families import capabilities
from spark_em.families.base import BoundFamily, PreparedFamily, gather_statistics
from spark_em.models.mixture.batch_moves import BatchSearch, find_memberships
from spark_em.models.mixture.e_step import (
    apply_labels,
    compute_responsibilities,
    compute_statistics,
    expand_assignments,
)
from spark_em.models.mixture.findings import (
    DataLimits,
    report_degenerate_components,
    report_unidentified_model,
)
from spark_em.models.mixture.initialization import fill_with_medians
from spark_em.models.mixture.model import BoundMixture
from spark_em.models.mixture.moments import estimate_mixture_from_moments
from spark_em.models.mixture.moves import propose_split_merge_moves
from spark_em.models.mixture.overseeding import start as overseeding
from spark_em.models.mixture.partitions import PartitionSource
from spark_em.models.mixture.screening import (
    can_screen,
    compute_screened_statistics,
)
from spark_em.models.mixture.space import select_components
from spark_em.models.mixture.stacking import StackedMixture
lazy from spark_em.models.mixture.annealing import AnnealedMixture

#: Starts are compared on this many rows for each value of the components' means.
SEARCH_ROWS_PER_PARAMETER = 32
#: Single moves are tried, promising or not, if an E step reads at most this many values in all.
_MAX_SINGLE_MOVE_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class PreparedMixture(BoundMixture, PreparedModel):
    """The E step and the search, which point estimation and variational Bayes have in common.

    Attributes:
        is_supervised: Whether a labelled row must belong to the component that its label names.
        typical_weight: The weight of a typical row, which converts total weights to row counts.
    """

    family: PreparedFamily
    is_supervised: bool
    typical_weight: float
    limits: DataLimits = field(default_factory=DataLimits)

    @property
    def fit_options(self) -> FitOptions:
        mean_count = self.component_count * self.family.width
        row_count = max(DEFAULT_SEARCH_ROW_COUNT, SEARCH_ROWS_PER_PARAMETER * mean_count)
        return build_fit_options(self.family, row_count)

    def e_step(self, params: Params, block: Block) -> Statistics:
        log_weights = self.compute_log_weights(params)
        if not self.is_supervised and can_screen(self.family, params, block):
            return compute_screened_statistics(self.family, params, log_weights, block)
        return compute_statistics(self.family, params, log_weights, block, self.is_supervised)

    def with_temperature(self, temperature: float, seed: int | None) -> PreparedModel:
        return AnnealedMixture(self, temperature, seed)

    # Starting points.

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        if not initial_params:
            yield from self._generate_overseeded_start(sample, rng)
        source = PartitionSource(self.family, sample.rows, self.component_count, rng)
        for assignments in source.generate_matching_partitions(initial_params, self.is_supervised):
            yield self._fit_assignments(sample, assignments)

    def _generate_overseeded_start(
        self, sample: Sample, rng: np.random.Generator
    ) -> Iterator[Params]:
        is_wide = self.family.options.is_location_family and not self.is_supervised
        is_wide &= self.family.width >= overseeding.MIN_OVERSEEDED_WIDTH
        if self._has_many_components or (is_wide and self.component_count > 1):
            clusters = overseeding.cluster_sample(self.family, sample, self.component_count, rng)
            yield self._fit_clusters(clusters)

    @property
    def _has_many_components(self) -> bool:
        """Whether the first start is by over-seeding, whose clusters have no particular order."""
        is_many = self.component_count >= overseeding.MIN_OVERSEEDED_COMPONENTS
        return is_many and not self.is_supervised

    def estimate_from_all_rows(
        self, context: FitContext, rng: np.random.Generator
    ) -> Params | None:
        k = self.component_count
        is_supported = self._has_many_components and self.family.options.is_location_family
        if not (is_supported and overseeding.is_sample_too_small(context.sample, k)):
            return None
        return self._fit_clusters(
            overseeding.cluster_all_rows(self.family, context.sample, context.aggregate, k, rng)
        )

    def _fit_clusters(self, clusters: overseeding.ClusterStatistics) -> Params:
        params = self.m_step(clusters.stats, clusters.reference)
        row_counts = clusters.stats.counts / self.typical_weight
        return capabilities.smooth_params(self.family, params, row_counts)

    def estimate_from_labels(self, sample: Sample) -> Params:
        assert sample.rows.labels is not None
        params = self._fit_assignments(sample, sample.rows.labels)
        # A label that is too rare for the sample must stay possible in the full data.
        return params.replace(weights=floor_probabilities(params.weights, MIN_PROBABILITY))

    def estimate_from_moments(self, context: FitContext, rng: np.random.Generator) -> Params | None:
        estimates = estimate_mixture_from_moments(self.family, self.component_count, context, rng)
        if estimates is None:
            return None
        params = Params(**self.constraints(self.family.width).validate_params(estimates))
        return self.smooth_params(params, context.sample)

    def _fit_assignments(self, sample: Sample, assignments: Array | Integers) -> Params:
        weights = expand_assignments(assignments, self.component_count, sample.rows.weights)
        params = self.fit_weighted_rows(sample.rows, weights)
        row_counts = weights.sum(axis=1) / sample.typical_weight
        return capabilities.smooth_params(self.family, params, row_counts)

    def fit_weighted_rows(
        self, block: Block, weights: Array, reference: Params | None = None
    ) -> Params:
        """Return the M step for given `weights` (k, n) in place of the responsibilities.

        The statistics are accumulated about `reference`, or else about a first estimate.
        """
        if reference is None:
            reference = Params(
                weights=np.full(self.component_count, 1 / self.component_count),
                **self.family.estimate_initial_params(block, weights),
            )
        return self.m_step(gather_statistics(self.family, reference, block, weights), reference)

    def smooth_params(self, params: Params, sample: Sample) -> Params:
        row_counts = params.weights * sample.total_weight / sample.typical_weight
        return capabilities.smooth_params(self.family, params, row_counts)

    # Local search.

    def propose_moves(self, params: Params, sample: Sample) -> Iterator[Params]:
        if isinstance(self.family, capabilities.ComponentRestarts):
            compute_weights = functools.partial(self._compute_row_weights, params, sample.rows)
            yield from self.family.propose_restarts(params, sample.rows, compute_weights)
        if self.component_count == 1:
            return
        smoothed = self.smooth_params(params, sample)
        if smoothed != params:
            yield smoothed  # A probability may have reached zero too early.

        rows = sample.rows
        is_large = self.component_count * rows.value_count > _MAX_SINGLE_MOVE_VALUES
        if (is_large or self._has_many_components) and not self.is_supervised:
            if (moved := self._propose_batch_move(params, rows)) is not None:
                yield self.smooth_params(moved, sample)
            if is_large:
                return

        log_joint = np.hstack([tile.scores.copy() for tile in self.score_tiles(params, rows)])
        if self.is_supervised:
            apply_labels(log_joint, rows)
        for reference, responsibilities in self.propose_reassignments(params, sample, log_joint):
            proposal = self.fit_weighted_rows(rows, responsibilities * rows.weights, reference)
            yield self.smooth_params(proposal, sample)

    def _propose_batch_move(self, params: Params, rows: Block) -> Params | None:
        space = self.constraints(self.family.width)
        search = BatchSearch(
            self,
            params,
            rows,
            self._compute_complete_points(params, rows),
            find_memberships(tile.scores for tile in self.score_tiles(params, rows)),
            sum(space.count_free_parameters().values()) / self.component_count,
        )
        moved = search.propose_params()
        # The projection restores what the components share, such as a covariance.
        return None if moved is None else space.project_params(moved)

    def propose_reassignments(
        self, params: Params, sample: Sample, log_joint: Array
    ) -> Iterator[tuple[Params, Array]]:
        """Yield split-and-merge moves, as arguments for `fit_weighted_rows`.

        Each is a pair: reference parameters, and the sample's new responsibilities (k, n).
        """
        family = self.family
        rows = sample.rows.with_weights(sample.rows.weights / self.typical_weight)
        row_counts = params.weights * sample.total_weight / self.typical_weight
        moves = propose_split_merge_moves(
            self._compute_complete_points(params, rows),
            rows.weights,
            log_joint,
            functools.partial(capabilities.compute_merge_losses, family, params, rows),
            capabilities.compute_spurious_gains(family, params, row_counts),
        )
        for move in moves:
            yield select_components(params, move.parent_indices), move.responsibilities

    def _compute_row_weights(self, params: Params, rows: Block) -> Array:
        """Return each row's weight times its responsibilities, (k, n)."""
        parts = []
        for tile in self.score_tiles(params, rows):
            if self.is_supervised:
                apply_labels(tile.scores, tile.rows)
            compute_responsibilities(tile)
            parts.append(tile.scores.copy())
        return np.hstack(parts)

    def _compute_complete_points(self, params: Params, rows: Block) -> Array:
        if not self.family.options.is_location_family:
            return fill_with_medians(self.family.compute_features(rows).points)
        return self.impute_values(params, rows, None) if rows.has_missing else rows.values

    # The result.

    def find_collapsed_components(self, params: Params) -> list[int]:
        return np.flatnonzero(capabilities.find_collapsed_components(self.family, params)).tolist()

    def compute_spurious_gain(self, stats: Statistics, params: Params) -> float:
        row_counts = stats.counts / self.typical_weight
        gains = capabilities.compute_spurious_gains(self.family, params, row_counts)
        return self.typical_weight * float(gains.sum())

    def compute_canonical_order(self, params: Params) -> Integers:
        """Return the indices of the components in their standard order."""
        return np.lexsort(self.family.compute_sort_keys(params).T[::-1])

    def canonicalize_params(self, params: Params) -> Params:
        return select_components(params, self.compute_canonical_order(params))

    def report_findings(self, params: Params) -> list[Finding]:
        sample_size = self.limits.sample_size
        return [
            *report_unidentified_model(self.family, self.limits),
            *report_degenerate_components(self.family, params, params.weights, sample_size),
        ]


class PointEstimateMixture(PreparedMixture):
    """A mixture fitted by maximum likelihood or, if its family has a prior, the posterior mode."""

    def stack_runs(self, sample: Sample, rng: np.random.Generator) -> StackedMixture | None:
        k = self.component_count
        if k == 1 or self.is_supervised:
            return None
        source = PartitionSource(self.family, sample.rows, k, rng)
        family = capabilities.stack_runs(self.family, k)
        first_starts = self._generate_overseeded_start(sample, rng)
        return StackedMixture(family, k, sample.rows, sample.typical_weight, first_starts, source)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        weights = stats.counts / stats.counts.sum()
        return Params(weights=weights, **self.family.m_step(stats, params))

    def gradient(self, stats: Statistics, params: Params) -> Params:
        weights = stats.counts / np.maximum(params.weights, TINY) - stats.counts.sum()
        return Params(weights=weights, **capabilities.compute_gradient(self.family, stats, params))


def build_fit_options(family: BoundFamily, search_row_count: int) -> FitOptions:
    """Return the options of a model whose components or states are of `family`."""
    options = family.options
    return FitOptions(
        is_smooth=options.is_smooth,
        needs_backtracking=options.needs_backtracking,
        is_multimodal=not options.is_location_family,
        search_row_count=search_row_count,
        step_cost=options.step_cost,
        incomplete_row_cost=INCOMPLETE_ROW_COST if options.copies_incomplete_tiles else 1.0,
    )
