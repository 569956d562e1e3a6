"""What the categorical and multinomial families share: distributions over finite sets of outcomes.

Parameters: `probabilities` (k, m), the distributions side by side.
Statistics: `outcome_counts`, the expected number of each outcome, as a table of `kernels.lookups`.
"""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
lazy from scipy.sparse import csr_array

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import Simplex
from spark_em.core.probabilities import (
    MIN_PROBABILITY,
    PSEUDO_COUNT,
    compute_log,
    divide_by_weights,
    floor_probabilities,
    sum_groups,
)
from spark_em.core.records import Params, Statistics
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.families.base import BoundFamily, GetProportions, PreparedFamily, Totals
from spark_em.families.sort_keys import round_sort_keys
from spark_em.kernels import lookups
from spark_em.kernels.whitening import compute_whitening

#: Rows with more outcomes are clustered on this many principal axes, to bound the cost of k-means.
_MAX_FEATURE_COUNT = 24
#: A start needs the principal subspace only roughly.
_SUBSPACE_ITERATIONS = 3
#: An axis with a smaller fraction of the largest eigenvalue is rounding error.
_RANK_TOLERANCE = 1e-12
#: About one screen of a summary.
_MAX_DISPLAYED_OUTCOMES = 60
#: Enough outcomes to break ties between components; sorting by a whole vocabulary is slow.
_MAX_SORT_KEYS = 64
#: Keeps count / probability, and its square, finite.
_MIN_GRADIENT_PROBABILITY = 1e-100


class BoundOutcomeFamily[Cache](BoundFamily[Cache]):
    @property
    @abstractmethod
    def outcome_sizes(self) -> tuple[int, ...]:
        """The number of outcomes in each of its distributions."""

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        sizes = self.outcome_sizes
        return ParameterSpace({"probabilities": Simplex((component_count, sum(sizes)), sizes)})

    def create_statistics(self, params: Params) -> Totals:
        k, m = params.probabilities.shape
        return {"counts": np.zeros(k), "outcome_counts": lookups.create_zero_table(k, m)}

    def get_outcome_counts(self, stats: Statistics) -> Array:
        """Return the expected number of each outcome in each component, (k, m)."""
        return stats.outcome_counts[:, : len(stats.counts)].T


class PreparedOutcomeFamily[Cache](BoundOutcomeFamily[Cache], PreparedFamily[Cache]):
    """The M step is each outcome's weighted proportion."""

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        sizes = self.outcome_sizes
        counts = self.get_outcome_counts(stats)
        proportions = divide_by_weights(counts, sum_groups(counts, sizes), params.probabilities)
        floor = MIN_PROBABILITY / max(sizes)
        return {"probabilities": floor_probabilities(proportions, floor, sizes)}

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        counts = self.get_outcome_counts(stats)
        probabilities = np.maximum(params.probabilities, _MIN_GRADIENT_PROBABILITY)
        return {"probabilities": counts / probabilities - sum_groups(counts, self.outcome_sizes)}

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        ones = np.ones((len(weights), sum(self.outcome_sizes)))
        return {"probabilities": ones / sum_groups(ones, self.outcome_sizes)}

    def smooth_params(self, params: Params, row_counts: Array) -> Params:
        """Smooth as if each row held one outcome of each distribution."""
        sizes = self.outcome_sizes
        floors = PSEUDO_COUNT / (row_counts[:, None] + max(sizes))
        if (params.probabilities >= floors).all():
            return params
        smoothed = floor_probabilities(params.probabilities, floors, sizes)
        return params.replace(probabilities=smoothed)

    def compute_sort_keys(self, params: Params) -> Array:
        return -round_sort_keys(params.probabilities[:, :_MAX_SORT_KEYS])


def get_log_table(params: Params) -> Array:
    """Return the log probabilities as a table of `kernels.lookups`, which is computed once."""
    return params.get_cached(_build_log_table)


def build_probability_table(probabilities: Array, get_outcome_name: Callable[[int], str]) -> Table:
    """Return a summary table; of many outcomes, only those that best distinguish the components."""
    log_ratios = compute_log(probabilities) - compute_log(probabilities.mean(axis=0))
    divergences = (probabilities * log_ratios).max(axis=0)
    order = np.lexsort([-probabilities.max(axis=0), -divergences])
    displayed = np.sort(order[:_MAX_DISPLAYED_OUTCOMES])
    title = "Probabilities"
    if len(order) > _MAX_DISPLAYED_OUTCOMES:
        title += f", the {_MAX_DISPLAYED_OUTCOMES} most telling"
    names = [get_outcome_name(index) for index in displayed]
    return build_component_table(title, names, probabilities[:, displayed])


def draw_outcomes(
    probabilities: Array, component_indices: Integers, rng: np.random.Generator
) -> Integers:
    """Return an outcome for each of `component_indices`, from one distribution (k, m)."""
    outcomes = np.empty(len(component_indices), np.int64)
    uniforms = rng.random(len(component_indices))
    for component, cumulative in enumerate(probabilities.cumsum(axis=1)):
        is_member = component_indices == component
        targets = uniforms[is_member] * cumulative[-1]
        outcomes[is_member] = np.searchsorted(cumulative[:-1], targets, "right")
    return outcomes


def embed_sparse_rows(matrix: csr_array, weights: Array) -> Array:
    """Return the rows of `matrix` (n, m) as dense points; if it is wide, on its principal axes."""
    row_count, outcome_count = matrix.shape
    if outcome_count <= _MAX_FEATURE_COUNT:
        return np.ascontiguousarray(matrix.toarray().T)
    proportions = weights[:, None] / weights.sum()
    points = matrix @ np.random.default_rng(0).normal(size=(outcome_count, _MAX_FEATURE_COUNT))
    for _ in range(_SUBSPACE_ITERATIONS):  # On the covariance matrix, which is never formed.
        points -= (proportions * points).sum(axis=0)
        axes = matrix.T @ (proportions * points)
        orthonormal_axes = axes @ compute_whitening(axes.T @ axes, _RANK_TOLERANCE).T
        if orthonormal_axes.size == 0:
            return np.zeros((1, row_count))
        points = matrix @ orthonormal_axes
    return np.ascontiguousarray(points.T)


def _build_log_table(params: Params) -> Array:
    return lookups.build_table(compute_log(params.probabilities))
