"""Posterior probabilities from joint log densities."""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.kernels import simd
from spark_em.kernels.elementary import exp, log
from spark_em.kernels.jit import FLOAT, Input, Output, StridedInput, compile_kernel
from spark_em.kernels.simd import STRIP, fill_strip, load_masked, maximum, store_masked

#: A probability below exp(LOG_NEGLIGIBLE), 4e-18 of the row's largest, is lost in a float64 sum.
LOG_NEGLIGIBLE = -40.0
#: Near the smallest argument whose `exp` is still a normal number.
LOG_UNDERFLOW = -700.0


def apply_softmax(scores: Array, weights: Array, cutoff: float, log_totals: Array) -> float:
    """Replace `scores` (k, n) with each row's weight times its posterior probabilities.

    Fill `log_totals` (n,) with log Σ exp(scores), and return their weighted sum. A score more than
    -cutoff below the row's largest becomes an exact zero, which later kernels skip.
    """
    return float(apply_stacked_softmax(scores[None], weights, cutoff, log_totals)[0])


@compile_kernel(Output(3), StridedInput(1), FLOAT, Output(1))
def apply_stacked_softmax(stack: Array, weights: Array, cutoff: float, log_totals: Array) -> Array:
    """Do what `apply_softmax` does to each run of `stack` (r, k, n), and return the sums (r,)."""
    run_count, k, n = stack.shape
    weighted_sums = np.empty(run_count)
    for run in range(run_count):
        scores = stack[run]
        weighted_sum = fill_strip(0.0)
        for t in range(0, n, STRIP):
            max_score = load_masked(scores, (0, t))
            for j in range(1, k):
                max_score = maximum(max_score, load_masked(scores, (j, t)))
            total = fill_strip(0.0)
            for j in range(k):
                shifted = load_masked(scores, (j, t)) - max_score
                term = fill_strip(0.0)
                if simd.is_any_above(shifted, cutoff):
                    term = simd.select_above(shifted, cutoff, exp(maximum(shifted, cutoff)))
                store_masked(scores, (j, t), term)
                total += term
            weight = load_masked(weights, (t,))
            scale = weight / total
            for j in range(k):
                store_masked(scores, (j, t), load_masked(scores, (j, t)) * scale)
            log_total = max_score + log(total)
            store_masked(log_totals, (t,), log_total)
            weighted_sum += weight * log_total
        weighted_sums[run] = simd.sum_lanes(weighted_sum)
    return weighted_sums


@compile_kernel(Input(2))
def find_best_components(scores: Array) -> Integers:
    """Return `scores.argmax(axis=0)`, which NumPy computes one column at a time."""
    components = np.zeros(scores.shape[1], np.int64)
    max_scores = scores[0].copy()
    for j in range(1, len(scores)):
        for t in range(len(components)):
            components[t] = j if scores[j, t] > max_scores[t] else components[t]
            max_scores[t] = max(scores[j, t], max_scores[t])
    return components
