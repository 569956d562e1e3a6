"""Starting points for a state-space model: subspace estimates, then principal components."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import get_entries
from spark_em.core.errors import DataError
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.families.averages import compute_medians
from spark_em.kernels.whitening import compute_whitening
from spark_em.models.state_space.space import MatrixSpace
from spark_em.models.state_space.time_steps import count_steps

#: The fraction of the noise that each start attributes to measurement: half, then either extreme.
_MEASUREMENT_FRACTIONS = (0.5, 0.05, 0.95)
#: The states of a start decay at distinct rates in this range, so that EM can separate them.
_DECAY_RANGE = (0.9, 0.2)
#: A state that is not observed directly, such as a slope, starts with this much less noise.
_UNOBSERVED_NOISE_RATIO = 100

#: The subspace estimate is tried with the base number of lags times each of these.
_LAG_MULTIPLIERS = (1, 2)
#: The base is twice the fewest lags that can determine the state, plus these to average out noise.
_EXTRA_LAGS = 3
#: Canonical correlations are spurious with fewer windows than this for each stacked value.
_MIN_WINDOWS_PER_VALUE = 4
#: The eigenvalue floor in whitening, relative to the largest: well above the rounding error.
_WHITENING_FLOOR = 1e-12
#: Innovations have rank d at most. This fraction of the diagonal makes their covariance regular.
_PROCESS_NOISE_RIDGE = 0.05


class _System(NamedTuple):
    """The matrices that do not concern the offset or the first state."""

    transition: Array
    observation: Array
    process_noise: Array
    measurement_noise: Array


def compute_difference_variances(sample: Sample) -> Array:
    """Return each column's mean squared difference between consecutive values that are present."""
    steps = get_entries(sample.rows)
    variances = []
    for name, values in zip(sample.feature_names, steps.values[:-1], strict=True):
        is_present = ~np.isnan(values)
        differences = np.diff(values[is_present])
        is_within_sequence = np.diff(steps.row_indices[is_present]) == 0
        if differences[is_within_sequence].any():
            differences = differences[is_within_sequence]
        if not differences.any():
            raise DataError(f'column "{name}" does not vary; leave it out')
        variances.append(np.mean(differences**2))
    return np.array(variances)


def generate_starts(
    sample: Sample,
    space: MatrixSpace,
    time_step: float,
    difference_variances: Array,
    initial_params: Mapping[str, Array],
) -> Iterator[Params]:
    """Yield the subspace estimates, if the matrices are free, and then several splits of the noise.

    The results are not yet projected onto `space`.
    """
    known = space.fixed_values | dict(initial_params)
    steps = get_entries(sample.rows)
    offset = known["offset"] if "offset" in known else np.nanmean(steps.values[:-1], axis=1)
    centered = steps.values[:-1] - offset[:, None]
    values = np.where(np.isnan(centered), compute_medians(centered)[:, None], centered)

    systems = []
    has_known_basis = "observation" in known or "transition" in known
    if space.free_masks["observation"].all() and not has_known_basis:
        is_discontinuous = count_steps(steps.values[-1], time_step) != 1
        systems += _estimate_subspace_systems(values, is_discontinuous, space)
    observation = known.get("observation")
    if observation is None:
        observation = _estimate_observation(values, difference_variances, space)
    systems += [
        _build_decaying_system(observation, difference_variances, fraction)
        for fraction in _MEASUREMENT_FRACTIONS
    ]

    first_rows = values[:, steps.offsets[:-1]]
    for system in systems:
        first_states = np.linalg.lstsq(system.observation, first_rows, rcond=None)[0]
        mean = known.get("initial_mean", first_states.mean(axis=1))
        variances = ((first_states - mean[:, None]) ** 2).mean(axis=1)
        yield Params(
            **system._asdict(),
            offset=offset,
            initial_mean=mean,
            initial_covariance=np.diag(variances) + system.process_noise,
        )


def _estimate_observation(values: Array, difference_variances: Array, space: MatrixSpace) -> Array:
    """Return a matrix that maps the states to the principal axes or, if diagonal, to columns."""
    width = len(values)
    scales = np.sqrt(difference_variances)[:, None]
    if not space.free_masks["observation"].all():
        return scales * np.eye(width, space.state_count)
    scatter = (values / scales) @ (values / scales).T
    axes = np.linalg.eigh(scatter).eigenvectors[:, ::-1]
    return scales * axes[:, np.arange(space.state_count) % width]


def _build_decaying_system(
    observation: Array, difference_variances: Array, measurement_fraction: float
) -> _System:
    """Return independent states, with `measurement_fraction` of the variance in the measurement."""
    width, state_count = observation.shape
    squared_loadings = ((observation / np.sqrt(difference_variances)[:, None]) ** 2).sum(axis=0)
    is_observed = squared_loadings > 0
    default = _UNOBSERVED_NOISE_RATIO * squared_loadings.max() if is_observed.any() else 1.0
    squared_loadings = np.where(is_observed, squared_loadings, default)
    process_fraction = (1 - measurement_fraction) * min(width / state_count, 1)
    return _System(
        transition=np.diag(np.linspace(*_DECAY_RANGE, state_count)),
        observation=observation,
        process_noise=np.diag(process_fraction / squared_loadings),
        # A difference of two rows holds the measurement noise twice.
        measurement_noise=np.diag(measurement_fraction * difference_variances / 2),
    )


def _estimate_subspace_systems(
    values: Array, is_discontinuous: Mask, space: MatrixSpace
) -> list[_System]:
    """Return an estimate for each number of lags for which `values` (d, n) has enough windows.

    `is_discontinuous` marks the steps that start a sequence or follow a gap.
    """
    width, step_count = values.shape
    run_indices = np.cumsum(is_discontinuous)
    base_lag_count = 2 * math.ceil(space.state_count / width) + _EXTRA_LAGS
    systems = []
    for multiplier in _LAG_MULTIPLIERS:
        lag_count = multiplier * base_lag_count
        window_count = max(step_count - 2 * lag_count, 0)
        is_contiguous = run_indices[2 * lag_count :] == run_indices[:window_count]
        centers = lag_count + np.flatnonzero(is_contiguous)
        if len(centers) >= _MIN_WINDOWS_PER_VALUE * lag_count * width:
            systems.append(_estimate_by_cva(values, centers, lag_count, space.state_count))
    if space.free_masks["transition"].all():
        return systems
    return [_diagonalize_transition(system) for system in systems]


def _estimate_by_cva(values: Array, centers: Integers, lag_count: int, state_count: int) -> _System:
    """Apply canonical variate analysis (Larimore, 1990) to the windows around `centers`.

    The states are the linear functions of the past that best predict the future.
    """

    def stack_lags(first_shift: int) -> Array:
        shifts = range(first_shift, first_shift + lag_count)
        return np.vstack([values[:, centers + shift] for shift in shifts])

    past = stack_lags(-lag_count)
    future = stack_lags(0)
    past_whitening = _compute_scaled_whitening(past)
    correlations = _compute_scaled_whitening(future) @ (future @ past.T) @ past_whitening.T
    state_projection = np.linalg.svd(correlations).Vh[:state_count] @ past_whitening

    states = state_projection @ past
    next_states = state_projection @ stack_lags(1 - lag_count)
    targets = np.vstack([next_states, values[:, centers]])
    coefficients = np.linalg.lstsq(states.T, targets.T, rcond=None)[0].T
    # As in the innovations form, each residual holds both noises. EM then separates them.
    residual_covariance = np.cov(targets - coefficients @ states)
    state_covariance = residual_covariance[:state_count, :state_count]
    ridge = _PROCESS_NOISE_RIDGE * np.diag(state_covariance.diagonal())
    return _System(
        transition=coefficients[:state_count],
        observation=coefficients[state_count:],
        process_noise=state_covariance + ridge,
        measurement_noise=residual_covariance[state_count:, state_count:] / 2,
    )


def _compute_scaled_whitening(values: Array) -> Array:
    """Return a matrix that whitens the second moments of `values` (d, n), whatever their units."""
    scales = np.sqrt((values**2).mean(axis=1)) + TINY
    standardized = values / scales[:, None]
    moments = standardized @ standardized.T / values.shape[1]
    return compute_whitening(moments, _WHITENING_FLOOR, _WHITENING_FLOOR) / scales


def _diagonalize_transition(system: _System) -> _System:
    """Return the system in the real basis in which its transition is closest to diagonal."""
    eigenvalues, eigenvectors = np.linalg.eig(system.transition)
    basis = np.where(eigenvalues.imag < 0, eigenvectors.imag, eigenvectors.real)
    inverse = np.linalg.pinv(basis)
    return system._replace(
        transition=inverse @ system.transition @ basis,
        observation=system.observation @ basis,
        process_noise=inverse @ system.process_noise @ inverse.T,
    )
