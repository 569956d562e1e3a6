"""The M step of a state-space model, and the gradient of its log-likelihood.

Each of the three equations (transition, observation and initial state) is a regression on the
smoothed states, with their covariances. The M step is written as a change from the current
parameters, computed from the gradient, which keeps small noise variances accurate. The fields of
the statistics are defined in `statistics`.
"""

from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params, Statistics
from spark_em.families.least_squares import solve_normal_equations
from spark_em.models.state_space.space import MatrixSpace, accumulate_process_noise


def maximize_params(space: MatrixSpace, stats: Statistics, params: Params) -> Params:
    """Return the result of the M step, or `params` if that is not finite."""
    stats = _backpropagate_tied_covariance(space, stats, params)
    updated = Params(
        **_update_transition(space, stats, params),
        **_update_observation(space, stats, params),
        **_update_initial_state(space, stats, params),
    )
    projected = space.project_params(updated)
    return params if projected is None else projected


def compute_gradient(space: MatrixSpace, stats: Statistics, params: Params) -> Params:
    """Return the gradient of the log-likelihood, with zeros for the entries that are not free."""
    stats = _backpropagate_tied_covariance(space, stats, params)
    gradients = {
        "transition": stats.transition_gradient,
        "observation": stats.observation_gradient[:, :-1],
        "offset": stats.observation_gradient[:, -1],
        "process_noise": stats.process_noise_gradient,
        "measurement_noise": stats.measurement_noise_gradient,
        "initial_mean": stats.initial_mean_gradient,
        "initial_covariance": stats.initial_covariance_gradient,
    }
    masks = space.free_masks
    return Params(**{name: np.where(masks[name], gradients[name], 0.0) for name in masks})


def _backpropagate_tied_covariance(
    space: MatrixSpace, stats: Statistics, params: Params
) -> Statistics:
    """Add the steps that accumulate a tied `initial_covariance` to the transition's statistics."""
    if not space.is_tied:
        return stats
    transition = params.transition
    covariances = accumulate_process_noise(params)
    covariance_gradient = stats.initial_covariance_gradient
    transition_gradient = stats.transition_gradient
    noise_gradient = stats.process_noise_gradient + covariance_gradient
    for previous in reversed(covariances[:-1]):
        transition_gradient = transition_gradient + 2 * covariance_gradient @ transition @ previous
        covariance_gradient = transition.T @ covariance_gradient @ transition
        noise_gradient = noise_gradient + covariance_gradient
    return stats.replace(
        transition_gradient=transition_gradient,
        process_noise_gradient=noise_gradient,
        transition_count=stats.transition_count + len(covariances) * stats.sequence_count,
        transition_moments=stats.transition_moments + stats.sequence_count * sum(covariances[:-1]),
    )


def _update_transition(space: MatrixSpace, stats: Statistics, params: Params) -> dict[str, Array]:
    change = _solve_regression(
        matrix_gradient=stats.transition_gradient,
        noise_gradient=stats.process_noise_gradient,
        moments=stats.transition_moments,
        noise=params.process_noise,
        is_free=space.free_masks["transition"],
    )
    return {
        "transition": params.transition + change.matrix,
        "process_noise": params.process_noise + change.scatter / max(stats.transition_count, TINY),
    }


def _update_observation(space: MatrixSpace, stats: Statistics, params: Params) -> dict[str, Array]:
    """Regress the rows on the state and a constant, whose coefficient is the offset."""
    change = _solve_regression(
        matrix_gradient=stats.observation_gradient,
        noise_gradient=stats.measurement_noise_gradient,
        moments=stats.observation_moments,
        noise=params.measurement_noise,
        is_free=np.column_stack([space.free_masks["observation"], space.free_masks["offset"]]),
    )
    observation_count = max(stats.observation_moments[-1, -1], TINY)
    return {
        "observation": params.observation + change.matrix[:, :-1],
        "offset": params.offset + change.matrix[:, -1],
        "measurement_noise": params.measurement_noise + change.scatter / observation_count,
    }


def _update_initial_state(
    space: MatrixSpace, stats: Statistics, params: Params
) -> dict[str, Array]:
    """Regress the first states on a constant."""
    if space.has_degenerate_start:
        # The covariance is not free. The log-likelihood is quadratic in the mean, so one Newton
        # step maximizes it.
        newton_step = solve_normal_equations(
            stats.initial_mean_information, stats.initial_mean_gradient
        )
        return {
            "initial_mean": params.initial_mean + newton_step,
            "initial_covariance": params.initial_covariance,
        }
    sequence_count = max(stats.sequence_count, TINY)
    change = _solve_regression(
        matrix_gradient=stats.initial_mean_gradient[:, None],
        noise_gradient=stats.initial_covariance_gradient,
        moments=np.array([[sequence_count]]),
        noise=params.initial_covariance,
        is_free=space.free_masks["initial_mean"][:, None],
    )
    return {
        "initial_mean": params.initial_mean + change.matrix[:, 0],
        "initial_covariance": params.initial_covariance + change.scatter / sequence_count,
    }


class _RegressionChange(NamedTuple):
    """The changes to a matrix, and to its noise covariance times the number of observations."""

    matrix: Array
    scatter: Array


def _solve_regression(
    matrix_gradient: Array, noise_gradient: Array, moments: Array, noise: Array, is_free: Mask
) -> _RegressionChange:
    """Return the M step of y = M x + N(0, `noise`), where `moments` is Σ E[x xᵀ].

    Only the entries of M at which `is_free` is true change.
    """
    cross_moments = noise @ matrix_gradient  # Σ E[(y - M x) xᵀ]
    change = np.zeros(matrix_gradient.shape)
    is_free_column = is_free.any(axis=0)
    if is_free_column.any():
        if (is_free == is_free_column).all():
            # All rows have the same regressors, so ordinary least squares is optimal.
            gram = moments[np.ix_(is_free_column, is_free_column)]
            change[:, is_free_column] = solve_normal_equations(
                gram, cross_moments[:, is_free_column]
            )
        else:
            rows, columns = np.nonzero(is_free)
            precision = np.linalg.inv(noise)
            information = precision[np.ix_(rows, rows)] * moments[np.ix_(columns, columns)]
            change[is_free] = solve_normal_equations(information, matrix_gradient[is_free])
    scatter = (
        2 * noise @ noise_gradient @ noise
        - change @ cross_moments.T
        - cross_moments @ change.T
        + change @ moments @ change.T
    )
    return _RegressionChange(change, scatter)
