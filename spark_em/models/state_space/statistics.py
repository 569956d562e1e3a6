"""The statistics of a state-space model's E step. The notation is that of `smoothing`.

<name>_gradient: the gradient of the log-likelihood for each parameter. That of `observation`
    has one more column, for `offset`.
transition_moments, transition_count: Σ E[x xᵀ] and the weight, over steps with a successor.
observation_moments: Σ E[(x, 1) (x, 1)ᵀ] over the steps that are not empty.
initial_mean_information: the negative Hessian of the log-likelihood for `initial_mean`.
sequence_count: the weight of the rows that start a sequence.
"""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.records import Statistics
from spark_em.core.sequences import IS_FIRST
from spark_em.families.least_squares import add_gram_matrices
from spark_em.models.state_space.smoothing import Posterior


def compute_statistics(block: Block, posterior: Posterior) -> Statistics:
    """Return the statistics of `block`, from the result of its smoother."""
    grid = posterior.grid
    sums = posterior.covariance_sums
    step_weights = block.weights.repeat(np.diff(grid.offsets))
    state_count = posterior.smoothed_means.shape[1]

    # Each step has the vector (x, r, u, 1). These are the indices of its parts.
    vectors = _stack_step_vectors(posterior)
    x = slice(0, state_count)
    r = slice(state_count, 2 * state_count)
    u = slice(2 * state_count, -1)
    x_and_one = np.append(np.arange(state_count), -1)
    regressors = np.ix_(x_and_one, x_and_one)

    # r is zero at a last step and u at an empty one, so their products are sums over all steps.
    # The moments of x must exclude those steps.
    gram = _compute_gram(vectors, step_weights)
    final_gram = _compute_gram(vectors[:, grid.final_steps], block.weights)
    empty_steps = _find_empty_steps(grid.values)
    empty_gram = _compute_gram(vectors[:, empty_steps], step_weights[empty_steps])
    transition_gram = gram - final_gram
    observation_moments = (gram - empty_gram)[regressors]
    observation_moments[x, x] += sums.observed_covariance
    observation_gradient = gram[u][:, x_and_one]
    observation_gradient[:, x] -= sums.measurement_cross

    return Statistics(
        log_likelihood=(posterior.log_densities * step_weights).sum(),
        transition_gradient=gram[r, x] - sums.process_cross,
        process_noise_gradient=(gram[r, r] - sums.process_information) / 2,
        transition_moments=transition_gram[x, x] + sums.transition_covariance,
        transition_count=transition_gram[-1, -1],
        observation_gradient=observation_gradient,
        measurement_noise_gradient=(gram[u, u] - sums.measurement_information) / 2,
        observation_moments=observation_moments,
        **_compute_initial_statistics(block, posterior),
    )


def _compute_initial_statistics(block: Block, posterior: Posterior) -> dict[str, Array]:
    """Return the statistics of the first states, from the rows that start a sequence."""
    weights = np.where(block.values[IS_FIRST] > 0, block.weights, 0.0)
    run_weights = np.add.reduceat(weights, posterior.grid.run_offsets[:-1])
    information = np.tensordot(run_weights, posterior.initial_informations, 1)
    weighted_gradients = posterior.initial_gradients.T * weights
    gradient_scatter = np.einsum("is,sj->ij", weighted_gradients, posterior.initial_gradients)
    return {
        "initial_mean_gradient": weighted_gradients.sum(axis=1),
        "initial_covariance_gradient": (gradient_scatter - information) / 2,
        "initial_mean_information": information,
        "sequence_count": weights.sum(),
    }


def _stack_step_vectors(posterior: Posterior) -> Array:
    """Return (2m + d + 1, T), with contiguous rows: x, r, u and 1."""
    parts = [posterior.smoothed_means, posterior.process_scores, posterior.measurement_scores]
    vectors = np.empty((sum(part.shape[1] for part in parts) + 1, len(posterior.log_densities)))
    np.concatenate([part.T for part in parts], out=vectors[:-1])
    vectors[-1] = 1
    return vectors


def _find_empty_steps(values: Array) -> Integers:
    """Return the steps at which all `values` (T, d) are missing."""
    candidates = np.flatnonzero(np.isnan(values[:, 0]))
    return candidates[np.isnan(values[candidates]).all(axis=1)]


def _compute_gram(vectors: Array, weights: Array) -> Array:
    gram = np.zeros((1, len(vectors), len(vectors)))
    add_gram_matrices(np.ascontiguousarray(vectors), weights[None], gram)
    return gram[0]
