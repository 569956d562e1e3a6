"""Nesterov's momentum for stacked runs of EM, applied to their responsibilities.

Statistics are linear in the responsibilities, and an M step turns any responsibilities into valid
parameters. So this accelerates every family, with no projection and no rejected step.
"""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.probabilities import TINY
from spark_em.kernels.jit import Input, Output, StridedInput, compile_kernel
from spark_em.kernels.simd import STRIP, fill_strip, load_masked, maximum, store_masked

#: Step t after a restart has the momentum t / (t + this), as in Nesterov's method.
_MOMENTUM_DELAY = 2.0

#: The rows of `history`: the objective, its last two changes, and the steps since a restart.
OBJECTIVE, LAST_GAIN, PREVIOUS_GAIN, STEP_COUNT = range(4)


def create_history(run_count: int) -> Array:
    history = np.zeros((4, run_count))
    history[OBJECTIVE] = -np.inf
    return history


@compile_kernel(Output(3), Output(3), StridedInput(1), Input(1), Output(2))
def apply_momentum(
    current: Array, previous: Array, weights: Array, objectives: Array, history: Array
) -> None:
    """Extrapolate `current` from `previous`, and store its old values there.

    A run whose objective has fallen restarts, without momentum.

    Args:
        current, previous: Responsibilities (r, k, n), which sum to `weights` (n,).
        objectives: Those of the parameters that gave `current`, (r,).
        history: (4, r), updated in place.
    """
    run_count, k, n = current.shape
    for run in range(run_count):
        gain = objectives[run] - history[OBJECTIVE, run]
        step_count = history[STEP_COUNT, run] if gain > 0 else 0.0
        momentum = step_count / (step_count + _MOMENTUM_DELAY)
        history[OBJECTIVE, run] = objectives[run]
        history[PREVIOUS_GAIN, run] = history[LAST_GAIN, run]
        history[LAST_GAIN, run] = abs(gain)
        history[STEP_COUNT, run] = step_count + 1
        for t in range(0, n, STRIP):
            total = fill_strip(TINY)
            for j in range(k):
                value = load_masked(current, (run, j, t))
                change = value - load_masked(previous, (run, j, t))
                extrapolated = maximum(value + momentum * change, 0.0)
                store_masked(previous, (run, j, t), value)
                store_masked(current, (run, j, t), extrapolated)
                total += extrapolated
            scale = load_masked(weights, (t,)) / total
            for j in range(k):
                store_masked(current, (run, j, t), load_masked(current, (run, j, t)) * scale)
