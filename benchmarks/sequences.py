"""One iteration of the sequence models beside their peers. Run it with `make bench-models`."""

import warnings

import numpy as np
from hmmlearn.hmm import GaussianHMM
from pykalman import KalmanFilter
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import spark_em as em
from benchmarks.model_problems import generate_hmm_params, generate_state_space_params
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call, time_iterations

STEP_COUNT = 400_000
PASS_COUNT = 12
# The peers are slower, so they are timed on less work.
HMMLEARN_ITERATION_COUNT = 2
MAX_PYKALMAN_STEPS = 2000
MAX_STATSMODELS_STEPS = 50_000

#: States, and the length of a sequence.
HMM_CASES = [
    (3, 20),
    (3, 1000),
    (16, 1000),
    (5, 7),
    (8, 130),
    (40, 300),
    (3, STEP_COUNT),
    (16, STEP_COUNT),
]
#: States, outputs, the length of a sequence, and the fraction of missing values.
STATE_SPACE_CASES = [
    (4, 2, STEP_COUNT, 0),
    (4, 2, 2000, 0),
    (4, 2, 20, 0),
    (4, 2, STEP_COUNT, 0.01),
    (4, 2, STEP_COUNT, 0.2),
    (1, 1, STEP_COUNT, 0),
    (12, 6, STEP_COUNT, 0),
]


def compare_hmm(state_count: int, length: int) -> None:
    model = em.HiddenMarkov(em.Gaussian("y"), state_count, "id", "t")
    params = generate_hmm_params(state_count)
    lengths = [length] * (STEP_COUNT // length)
    rows = em.Fit.given(model, params).sample(sum(lengths), length=length)
    timing = time_iterations(model, rows, params, PASS_COUNT)

    peer = GaussianHMM(
        state_count,
        covariance_type="diag",
        min_covar=0,
        covars_prior=0,
        n_iter=HMMLEARN_ITERATION_COUNT,
        tol=-np.inf,
        init_params="",
        implementation="scaling",
    )
    peer.startprob_ = params["initial"]
    peer.transmat_ = params["transition"]
    peer.means_ = params["means"]
    peer.covars_ = params["covariances"]
    y = rows[["y"]].to_numpy()
    peer_seconds = time_call(lambda: peer.fit(y, lengths)).seconds / HMMLEARN_ITERATION_COUNT
    history = timing.fit.history[:HMMLEARN_ITERATION_COUNT]
    np.testing.assert_allclose(history, peer.monitor_.history, rtol=1e-9)
    print_row(
        state_count,
        f"{length:,}",
        1e9 * peer_seconds / len(rows),
        1e9 * timing.iteration_seconds / len(rows),
        format_ratio(peer_seconds, timing.iteration_seconds),
    )


def time_pykalman_step(params: dict[str, np.ndarray], y: np.ndarray) -> float:
    """Return the seconds for each step of one EM iteration."""
    peer = KalmanFilter(
        transition_matrices=params["transition"],
        observation_matrices=params["observation"],
        transition_covariance=params["process_noise"],
        observation_covariance=params["measurement_noise"],
        em_vars=[
            "transition_matrices",
            "observation_matrices",
            "transition_covariance",
            "observation_covariance",
        ],
    )
    masked = np.ma.masked_invalid(y[:MAX_PYKALMAN_STEPS])
    return time_call(lambda: peer.em(masked, n_iter=1)).seconds / len(masked)


def time_statsmodels_step(params: dict[str, np.ndarray], y: np.ndarray) -> float:
    """Return the seconds for each step of one smoothing pass."""
    output_count, state_count = params["observation"].shape
    y = np.ascontiguousarray(y[:MAX_STATSMODELS_STEPS])
    smoother = KalmanSmoother(output_count, state_count)
    smoother.bind(y)
    smoother["transition"] = params["transition"]
    smoother["design"] = params["observation"]
    smoother["state_cov"] = params["process_noise"]
    smoother["obs_cov"] = params["measurement_noise"]
    smoother["selection"] = np.eye(state_count)
    smoother.initialize_known(params["initial_mean"], params["initial_covariance"])
    return time_call(smoother.smooth, 3).seconds / len(y)


def compare_state_space(
    state_count: int, output_count: int, length: int, missing_fraction: float
) -> None:
    columns = list("abcdef"[:output_count])
    model = em.StateSpace(state_count, columns, "id", initial_covariance="free")
    params = generate_state_space_params(state_count, output_count)
    rows = em.Fit.given(model, params).sample(STEP_COUNT, length=length)
    is_missing = np.random.default_rng(0).random((STEP_COUNT, output_count)) < missing_fraction
    rows[columns] = rows[columns].mask(is_missing)

    seconds = time_iterations(model, rows, params, PASS_COUNT).iteration_seconds / STEP_COUNT
    first_sequence = rows[columns].to_numpy()[:length]
    pykalman_seconds = time_pykalman_step(params, first_sequence)
    statsmodels_seconds = time_statsmodels_step(params, first_sequence)
    description = f"sequences of {length:,}"
    if missing_fraction:
        description += f", {missing_fraction:.0%} missing"
    print_row(
        f"{state_count}, {output_count}",
        description,
        1e9 * pykalman_seconds,
        1e9 * statsmodels_seconds,
        1e9 * seconds,
        f"{format_ratio(pykalman_seconds, seconds)}, {format_ratio(statsmodels_seconds, seconds)}",
    )


def main() -> None:
    warnings.simplefilter("ignore")
    print_header(
        "A Gaussian HMM's iteration, one thread, nanoseconds a step",
        ["states", "length", "hmmlearn", "spark-em", "speed-up"],
    )
    for hmm_case in HMM_CASES:
        compare_hmm(*hmm_case)
    print_header(
        "A state-space iteration, one thread, nanoseconds a step",
        ["states, outputs", "data", "pykalman", "statsmodels' smoother", "spark-em", "speed-ups"],
    )
    for state_space_case in STATE_SPACE_CASES:
        compare_state_space(*state_space_case)


if __name__ == "__main__":
    main()
