"""The forward and backward recursions for stacked runs, each with its own transition matrix.

The recursions of `markov` put different sequences in the lanes of a register, under one matrix, and
keep logarithms. These serve many runs on little data. Every transition must be possible, so that
scaled probabilities cannot all underflow.
"""

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.kernels.jit import (
    BOOLEAN,
    Input,
    Output,
    StridedInput,
    compile_inline,
    compile_kernel,
)

#: A product of scale factors is added to the log-likelihood below this, well before it underflows.
_MIN_SCALE_PRODUCT = 1e-100


@compile_inline
def _run_forward(
    emissions: Array,
    is_first: Mask,
    weights: Array,
    initial: Array,
    incoming: Array,
    alphas: Array,
    inverse_scales: Array,
) -> float:
    """Fill `alphas` (n, k) with the filtered probabilities, and return the log-likelihood."""
    k, n = emissions.shape
    log_likelihood = 0.0
    product = 1.0
    for t in range(n):
        scale = 0.0
        for j in range(k):
            predicted = 0.0
            if is_first[t]:
                predicted = initial[j]
            else:
                for i in range(k):
                    predicted += alphas[t - 1, i] * incoming[j, i]
            alphas[t, j] = predicted * emissions[j, t]
            scale += alphas[t, j]
        inverse_scales[t] = 1 / scale
        for j in range(k):
            alphas[t, j] *= inverse_scales[t]
        product *= scale / weights[t]
        if product < _MIN_SCALE_PRODUCT or t == n - 1 or is_first[t + 1]:
            log_likelihood += weights[t] * np.log(product)
            product = 1.0
    return log_likelihood


@compile_kernel(Output(3), Input(1, BOOLEAN), StridedInput(1), Input(2), Input(3), Output(3))
def smooth_stacked_states(
    scores: Array,
    is_first: Mask,
    weights: Array,
    initial: Array,
    transition: Array,
    transition_counts: Array,
) -> Array:
    """Replace `scores` with the weighted state probabilities, and return the log-likelihoods (r,).

    Args:
        scores: (r, k, n): the emission densities, scaled so that each step's sum to its weight.
        is_first, weights: (n,): whether a step starts a sequence, and that sequence's weight.
        initial, transition: (r, k), and (r, k, k) from row to column.
        transition_counts: Receives their expected numbers, (r, k, k).
    """
    run_count, k, n = scores.shape
    log_likelihoods = np.empty(run_count)
    alphas = np.empty((n, k))
    inverse_scales = np.empty(n)
    ratios = np.empty(k)  # The next step's emission times its β, divided by its scale.
    betas = np.empty(k)
    for run in range(run_count):
        emissions = scores[run]
        matrix = transition[run]
        counts = transition_counts[run]
        log_likelihoods[run] = _run_forward(
            emissions, is_first, weights, initial[run], matrix.T.copy(), alphas, inverse_scales
        )
        counts[:] = 0.0
        for t in range(n - 1, -1, -1):
            if t == n - 1 or is_first[t + 1]:
                betas[:] = weights[t]
            else:
                for i in range(k):
                    beta = 0.0
                    for j in range(k):
                        term = matrix[i, j] * ratios[j]
                        counts[i, j] += alphas[t, i] * term
                        beta += term
                    betas[i] = beta
            for j in range(k):
                ratios[j] = emissions[j, t] * betas[j] * inverse_scales[t]
                emissions[j, t] = alphas[t, j] * betas[j]
    return log_likelihoods
