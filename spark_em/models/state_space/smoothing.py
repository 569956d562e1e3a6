"""The Kalman smoother on a block of sequences, with gaps in time and segments of long sequences.

The notation is that of Durbin and Koopman (2012), for m states and d columns. F, H, Q and R are
`transition`, `observation`, `process_noise` and `measurement_noise`. For a predicted state, r is
the gradient of the log-likelihood with respect to its mean, and N the information about that mean.
u is to the measurement noise what r is to the process noise: Q r and R u are the smoothed noises.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block, get_entries
from spark_em.core.errors import DataError
from spark_em.core.ragged import compute_offsets
from spark_em.core.records import Params
from spark_em.core.sequence_model import BoundaryMessages
from spark_em.kernels import kalman
from spark_em.models.state_space.time_steps import MAX_SMOOTHER_VALUES, count_steps

#: The steps in one call of the kernel: enough to amortize Python, few enough to stay in cache.
_TILE_STEPS = 1 << 14
#: The smoother and its statistics store about this many copies of each step's m + d values.
_COPIES_PER_STEP = 4


@dataclass(frozen=True)
class BoundaryConditions:
    """What each of a block's n rows (a sequence or a segment) receives from outside.

    Attributes:
        initial_means, initial_covariances: (n, m) and (n, m, m): the prior of its first state.
        final_gradients, final_informations: (n, m) and (n, m, m): Fᵀ r and Fᵀ N F from the steps
            after its last; zero at the end of a sequence.
        leading_step_counts: The empty steps to insert before it, which reach back to the last step
            of the previous segment.
        is_groupable: Whether it has the same initial covariance as all other rows for which this
            is true, and no later steps. Such rows can share the covariance recursions.
    """

    initial_means: Array
    initial_covariances: Array
    final_gradients: Array
    final_informations: Array
    leading_step_counts: Integers
    is_groupable: Mask

    def with_messages(self, rows: Integers, messages: Mapping[str, NDArray]) -> BoundaryConditions:
        """Return a copy in which `rows` have the attribute values in `messages`."""
        changes = {name: getattr(self, name).copy() for name in messages}
        for name, values in changes.items():
            values[rows] = messages[name]
        return replace(self, **changes)


def build_default_conditions(params: Params, row_count: int) -> BoundaryConditions:
    """Return the conditions of whole sequences."""
    vector_shape = (row_count, *params.initial_mean.shape)
    matrix_shape = (row_count, *params.initial_covariance.shape)
    return BoundaryConditions(
        initial_means=np.broadcast_to(params.initial_mean, vector_shape),
        initial_covariances=np.broadcast_to(params.initial_covariance, matrix_shape),
        final_gradients=np.zeros(vector_shape),
        final_informations=np.broadcast_to(0.0, matrix_shape),
        leading_step_counts=np.zeros(row_count, np.int64),
        is_groupable=np.ones(row_count, bool),
    )


@dataclass(frozen=True)
class StepGrid:
    """A block's steps on a regular grid of T steps, in which gaps in time are empty steps.

    Attributes:
        values: (T, d): the observations minus the offset; NaN if missing or in a gap.
        offsets: (n + 1,): where each row of the block starts on the grid.
        step_indices: Where each step of the block is on the grid.
        run_offsets: Where each run starts among the rows of the block. A run is a range of
            groupable rows with the same missing values, which have the same covariances.
    """

    values: Array
    offsets: Integers
    step_indices: Integers
    run_offsets: Integers

    @property
    def final_steps(self) -> Integers:
        """The index of each row's last step."""
        return self.offsets[1:] - 1

    def expand_runs(self, run_values: Array) -> Array:
        """Return one value for each row, given one for each run."""
        return run_values.repeat(np.diff(self.run_offsets), axis=0)


class CovarianceSums(NamedTuple):
    """What the posterior covariances contribute to the statistics, as weighted sums over steps.

    Attributes:
        process_information: Σ N, (m, m). It is subtracted from Σ r rᵀ.
        process_cross: (m, m). It is subtracted from Σ r xᵀ.
        transition_covariance: Σ Cov(x) over the steps that have a successor, (m, m).
        measurement_information: (d, d). It is subtracted from Σ u uᵀ.
        measurement_cross: (d, m). It is subtracted from Σ u xᵀ.
        observed_covariance: Σ Cov(x) over the steps that are not empty, (m, m).
    """

    process_information: Array
    process_cross: Array
    transition_covariance: Array
    measurement_information: Array
    measurement_cross: Array
    observed_covariance: Array


@dataclass(frozen=True)
class Posterior:
    """The result of the smoother for n rows on a grid of T steps.

    Attributes:
        smoothed_means, filtered_means: (T, m): the state x given all steps, and those so far.
        process_scores: (T, m): r for the next state; zero at a row's last step.
        measurement_scores: (T, d): u; zero where a value is missing.
        log_densities: (T,): of each step, given the earlier ones.
        smoothed_variances, filtered_variances, signal_variances: (T, m), (T, m) and, for H x,
            (T, d). They have no rows unless they were requested.
        initial_gradients: (n, m): r for each row's first state.
        initial_informations: (runs, m, m): N for the first state.
        final_covariances: (runs, m, m): the filtered covariance of the last state.
        sensitivities: (runs, m, m): the derivative of the last filtered mean with respect to the
            initial mean. It is empty unless it was requested.
    """

    grid: StepGrid
    smoothed_means: Array
    filtered_means: Array
    process_scores: Array
    measurement_scores: Array
    log_densities: Array
    smoothed_variances: Array
    filtered_variances: Array
    signal_variances: Array
    covariance_sums: CovarianceSums
    initial_gradients: Array
    initial_informations: Array
    final_covariances: Array
    sensitivities: Array

    @property
    def final_means(self) -> Array:
        """(n, m): the filtered mean of each row's last state."""
        return self.filtered_means[self.grid.final_steps]


def smooth_tiles(
    params: Params,
    block: Block,
    time_step: float,
    boundary_messages: BoundaryMessages,
    needs_variances: bool = False,
) -> Iterator[tuple[Block, Posterior]]:
    """Split `block` into tiles of rows, and yield each tile with its posterior."""
    step_count = max(get_entries(block).offsets[-1], 1)
    for tile in block.split_rows(max(_TILE_STEPS * len(block) // step_count, 1)):
        conditions = build_default_conditions(params, len(tile))
        segment_rows, messages = boundary_messages.select_messages(tile)
        if messages:
            conditions = conditions.with_messages(segment_rows, messages)
        yield tile, smooth_block(params, tile, time_step, conditions, needs_variances)


def smooth_block(
    params: Params,
    block: Block,
    time_step: float,
    conditions: BoundaryConditions,
    needs_variances: bool = False,
    needs_sensitivities: bool = False,
) -> Posterior:
    """Run the filter and the smoother on each row of `block`."""
    d, m = params.observation.shape
    grid = _build_grid(params, block, time_step, conditions)
    step_count = len(grid.values)
    run_starts = grid.run_offsets[:-1]

    # The kernel carries these two from the end of each row to its start, in place.
    gradients = conditions.final_gradients.copy()
    informations = conditions.final_informations[run_starts]
    step_results = np.empty((step_count, 2 * m + d + 1))
    filtered_means = np.empty((step_count, m))
    padded_sums = np.zeros((len(CovarianceSums._fields), max(m, d), max(m, d)))
    variances = np.empty((step_count if needs_variances else 0, 2 * m + d))
    final_covariances = np.empty((len(run_starts), m, m))
    sensitivities = np.zeros((len(run_starts) if needs_sensitivities else 0, m, m))
    # The kernel is compiled for writable matrices, so the read-only parameters are copied.
    kalman.smooth_sequences(
        grid.values,
        grid.offsets,
        grid.run_offsets,
        np.ascontiguousarray(block.weights),
        params.transition.copy(),
        params.observation.copy(),
        params.process_noise.copy(),
        params.measurement_noise.copy(),
        conditions.initial_means.copy(),
        conditions.initial_covariances[run_starts],
        gradients,
        informations,
        step_results,
        filtered_means,
        padded_sums,
        variances,
        final_covariances,
        sensitivities,
    )
    return Posterior(
        grid=grid,
        smoothed_means=step_results[:, :m],
        filtered_means=filtered_means,
        process_scores=step_results[:, m : 2 * m],
        measurement_scores=step_results[:, 2 * m : -1],
        log_densities=step_results[:, -1],
        smoothed_variances=variances[:, :m],
        filtered_variances=variances[:, m : 2 * m],
        signal_variances=variances[:, 2 * m :],
        covariance_sums=_unpad_sums(CovarianceSums(*padded_sums), m, d),
        initial_gradients=gradients,
        initial_informations=informations,
        final_covariances=final_covariances,
        sensitivities=sensitivities,
    )


def _unpad_sums(padded: CovarianceSums, m: int, d: int) -> CovarianceSums:
    return CovarianceSums(
        process_information=padded.process_information[:m, :m],
        process_cross=padded.process_cross[:m, :m],
        transition_covariance=padded.transition_covariance[:m, :m],
        measurement_information=padded.measurement_information[:d, :d],
        measurement_cross=padded.measurement_cross[:d, :m],
        observed_covariance=padded.observed_covariance[:m, :m],
    )


def _build_grid(
    params: Params, block: Block, time_step: float, conditions: BoundaryConditions
) -> StepGrid:
    d, m = params.observation.shape
    steps = get_entries(block)
    # Each step of the block takes one step of the grid, after the empty steps that precede it.
    step_counts = count_steps(steps.values[-1], time_step)
    step_counts[steps.offsets[:-1]] = 1 + conditions.leading_step_counts
    cumulative_counts = compute_offsets(step_counts)
    grid_size = cumulative_counts[-1]
    offsets = cumulative_counts[steps.offsets]

    covariance_value_count = np.diff(offsets).max(initial=0) * (m * m + m * d + d * d)
    step_value_count = _COPIES_PER_STEP * grid_size * (m + d)
    if max(covariance_value_count, step_value_count) > MAX_SMOOTHER_VALUES:
        raise DataError(
            f"the gaps in time, of up to {step_counts.max() - 1:,} steps of {time_step:.9g}, have "
            "too many steps to store; start a new sequence after a long gap, or set a larger step="
        )

    step_indices = cumulative_counts[1:] - 1
    has_gaps = grid_size > len(step_counts)
    values = np.full((grid_size, d), np.nan)
    values[step_indices if has_gaps else slice(None)] = steps.values[:-1].T - params.offset
    run_offsets = kalman.find_pattern_runs(values, offsets, conditions.is_groupable)
    return StepGrid(values, offsets, step_indices, run_offsets)
