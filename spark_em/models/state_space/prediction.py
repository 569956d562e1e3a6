"""The outputs, forecasts and random draws of a state-space model."""

from collections.abc import Collection, Sequence

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.ragged import Ragged
from spark_em.core.records import Params
from spark_em.kernels import kalman
from spark_em.models.state_space.smoothing import Posterior

#: The outputs for which the smoother must store each step's variances.
VARIANCE_OUTPUTS = frozenset({"state_variance", "filtered_variance", "signal_variance"})


def select_outputs(
    params: Params, posterior: Posterior, outputs: Collection[str]
) -> dict[str, Array]:
    """Return the `outputs` at the steps of the block, without the empty steps of gaps."""
    columns = {
        "state": posterior.smoothed_means,
        "state_variance": posterior.smoothed_variances,
        "filtered": posterior.filtered_means,
        "filtered_variance": posterior.filtered_variances,
        "signal_variance": posterior.signal_variances,
        "log_density": posterior.log_densities,
    }
    if "signal" in outputs:
        signal = np.einsum("ti,ci->tc", posterior.smoothed_means, params.observation)
        columns["signal"] = signal + params.offset
    return {name: columns[name][posterior.grid.step_indices] for name in outputs}


def compute_forecasts(
    params: Params, posteriors: Sequence[Posterior], step_count: int
) -> dict[str, Array]:
    """Return the `mean` and `variance` of future rows, noise included, and those of the `state`."""
    transition = params.transition
    observation = params.observation
    means = np.concatenate([posterior.final_means for posterior in posteriors])
    covariances = np.concatenate(
        [posterior.grid.expand_runs(posterior.final_covariances) for posterior in posteriors]
    )
    forecasts: dict[str, list[Array]] = {
        name: [] for name in ("mean", "variance", "state", "state_variance")
    }
    for _ in range(step_count):
        means = means @ transition.T
        covariances = transition @ covariances @ transition.T + params.process_noise
        signal_variances = (observation @ covariances * observation).sum(axis=2)
        forecasts["mean"].append(means @ observation.T + params.offset)
        forecasts["variance"].append(signal_variances + params.measurement_noise.diagonal())
        forecasts["state"].append(means)
        forecasts["state_variance"].append(covariances.diagonal(axis1=1, axis2=2))
    return {name: np.stack(values, axis=1) for name, values in forecasts.items()}


def draw_steps(params: Params, steps: Ragged, rng: np.random.Generator) -> None:
    """Fill `steps.values` at random. All sequences but the last have the same length."""
    step_count = steps.values.shape[1]
    first_steps = steps.offsets[:-1]
    states = np.ascontiguousarray(_draw_noise(params.process_noise, step_count, rng))
    initial_noise = _draw_noise(params.initial_covariance, len(first_steps), rng)
    states[first_steps] = params.initial_mean + initial_noise
    kalman.propagate_states(params.transition, states, int(steps.lengths.max(initial=1)))
    signal = states @ params.observation.T + params.offset
    steps.values[:] = (signal + _draw_noise(params.measurement_noise, step_count, rng)).T


def _draw_noise(covariance: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` rows from N(0, `covariance`), which may be singular."""
    mean = np.zeros(len(covariance))
    return rng.multivariate_normal(mean, covariance, count, method="eigh", check_valid="ignore")
