"""The summaries of a long sequence's segments, and the scan that yields their boundary messages.

A summary is an element of `kernels.gaussian_scan`. It relates a segment's last state and its
likelihood to the prior mean of its first state, which is F times the state one step earlier.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block
from spark_em.core.records import Params
from spark_em.core.sequences import FIRST_REMAINDER, FIRST_TIME, IS_FIRST, LAST_REMAINDER, LAST_TIME
from spark_em.kernels.gaussian_scan import (
    apply_matrices,
    combine_elements,
    pack_elements,
    scan_elements,
    unpack_elements,
)
from spark_em.models.state_space.smoothing import build_default_conditions, smooth_block
from spark_em.models.state_space.time_steps import count_steps

#: A sensitivity below this is lost in rounding, even if the states' scales differ by 10⁴.
_NEGLIGIBLE_SENSITIVITY = 1e-20


def summarize_segments(params: Params, block: Block, time_step: float, is_first: Mask) -> Array:
    """Return an element for each row. One that starts a sequence ignores the previous state."""
    vector_is_first = is_first[:, None]
    matrix_is_first = is_first[:, None, None]
    conditions = replace(
        build_default_conditions(params, len(block)),
        initial_means=np.where(vector_is_first, params.initial_mean, 0.0),
        initial_covariances=np.where(
            matrix_is_first, params.initial_covariance, params.process_noise
        ),
        is_groupable=~is_first,
    )
    posterior = smooth_block(params, block, time_step, conditions, needs_sensitivities=True)
    grid = posterior.grid
    return pack_elements(
        np.where(matrix_is_first, 0.0, grid.expand_runs(posterior.sensitivities)),
        grid.expand_runs(posterior.final_covariances),
        np.where(matrix_is_first, 0.0, grid.expand_runs(posterior.initial_informations)),
        posterior.final_means,
        np.where(vector_is_first, 0.0, posterior.initial_gradients),
    )


def has_mixed(summaries: Array) -> Mask:
    sensitivities = unpack_elements(summaries).transition
    return np.abs(sensitivities).max(axis=(1, 2)) < _NEGLIGIBLE_SENSITIVITY


def join_summaries(heads: Array, tails: Array) -> Array:
    """Return elements with the likelihood terms of `heads` and the last state of `tails`."""
    head = unpack_elements(heads)
    tail = unpack_elements(tails)
    return pack_elements(
        np.zeros_like(head.transition),
        tail.covariance,
        head.information_matrix,
        tail.mean,
        head.information_vector,
    )


def compute_messages(
    params: Params, descriptors: Array, summaries: Array, time_step: float
) -> dict[str, NDArray]:
    """Return the attributes of `BoundaryConditions` for segments sorted by sequence and time."""
    is_first = descriptors[IS_FIRST] > 0
    previous = np.roll(descriptors, 1, axis=1)
    rounded_gaps = descriptors[FIRST_TIME] - previous[LAST_TIME]
    corrections = descriptors[FIRST_REMAINDER] - previous[LAST_REMAINDER]
    elapsed_times = np.where(is_first, 0, rounded_gaps + corrections)
    step_counts = count_steps(elapsed_times, time_step)
    gaps = _build_gap_elements(params, np.maximum(step_counts - 1, 0))
    elements = combine_elements(gaps, summaries)

    # The first segment of a sequence ignores the previous state, so one scan serves all sequences.
    filtered = unpack_elements(scan_elements(elements))
    suffixes = scan_elements(elements[::-1], _combine_reversed)[::-1]
    future = unpack_elements(np.roll(suffixes, -1, axis=0))

    # Convert the future's information form to Fᵀ r and Fᵀ N F at the filtered last state.
    identity = np.eye(len(params.transition))
    shrinkage = np.linalg.inv(identity + future.information_matrix @ filtered.covariance)
    residuals = future.information_vector - apply_matrices(future.information_matrix, filtered.mean)
    previous_means = np.roll(filtered.mean, 1, axis=0)
    previous_covariances = np.roll(filtered.covariance, 1, axis=0)
    return {
        "initial_means": np.where(is_first[:, None], params.initial_mean, previous_means),
        "initial_covariances": np.where(
            is_first[:, None, None], params.initial_covariance, previous_covariances
        ),
        "final_gradients": apply_matrices(np.asarray(shrinkage, float), residuals),
        "final_informations": shrinkage @ future.information_matrix,
        "leading_step_counts": step_counts,
        "is_groupable": np.zeros(len(is_first), bool),
    }


def _combine_reversed(later: Array, earlier: Array) -> Array:
    return combine_elements(earlier, later)


def _build_gap_elements(params: Params, empty_step_counts: Integers) -> Array:
    """Return elements that apply each number of empty steps, by repeated squaring, and then F."""
    transition = params.transition[None]
    zero_matrix = np.zeros_like(transition)
    zero_vector = np.zeros((1, len(params.transition)))
    noiseless_step = pack_elements(transition, zero_matrix, zero_matrix, zero_vector, zero_vector)
    empty_steps = pack_elements(
        transition, params.process_noise[None], zero_matrix, zero_vector, zero_vector
    )
    gaps = noiseless_step.repeat(len(empty_step_counts), axis=0)
    remaining_counts = empty_step_counts
    while remaining_counts.any():
        is_odd = remaining_counts % 2 == 1
        gaps[is_odd] = combine_elements(empty_steps.repeat(is_odd.sum(), axis=0), gaps[is_odd])
        empty_steps = combine_elements(empty_steps, empty_steps)
        remaining_counts = remaining_counts // 2
    return gaps
