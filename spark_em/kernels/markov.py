"""The forward, backward and Viterbi recursions of a hidden Markov model.

Each step depends on the previous one, so the lanes of a register hold different sequences. Entry
t × LANES + lane is step t of that lane, in which sequences are concatenated. `links` is 1 at a step
that continues the previous step, and 0 at a first step, whose scores include its log prior.
`transitions[j, i]` is the probability of moving from state i to state j.

α is stored as a logarithm, so no state is lost however improbable it becomes. An *open* state,
which every state can reach, is predicted by a plain product with exp(α): whatever underflows there
is negligible. A *closed* state has forbidden incoming transitions, and is predicted by a
log-sum-exp over the allowed ones.
"""

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.kernels import simd
from spark_em.kernels.distances import MIN_LOG_DENSITY
from spark_em.kernels.elementary import exp, log
from spark_em.kernels.jit import (
    BOOLEAN,
    INTEGER,
    Input,
    Output,
    allocate_scratch,
    compile_inline,
    compile_kernel,
)
from spark_em.kernels.simd import (
    LANES,
    Vector,
    fill_register,
    load_register,
    maximum,
    select_above,
    store_vector,
)

#: log(0), and the floor of every joint score. It equals the floor of an emission's log density,
#: so a step whose distances all overflow gives every state the same score.
LOG_ZERO = MIN_LOG_DENSITY
#: A smaller transition probability makes its destination closed. This far exceeds exp(_MIN_LOG).
MIN_OPEN_TRANSITION = 1e-100
#: The exponential of a smaller value is flushed to zero, well before it is subnormal.
_MIN_LOG = -600.0
#: A smaller state weight is flushed to zero, since subnormal products slow later kernels.
_MIN_STATE_WEIGHT = 1e-200
#: Paths whose log probabilities are this close are tied, and the higher state is selected.
_TIE_TOLERANCE = 1e-12


@compile_kernel(Input(1, INTEGER))
def assign_lanes(offsets: Integers) -> tuple[Integers, Integers, Array]:
    """Append each sequence to the shortest lane.

    Return each step's entry; each entry's step, which is 0 for padding; and the links.
    """
    lane_lengths = np.zeros(LANES, np.int64)
    entry_indices = np.empty(offsets[-1], np.int64)
    for sequence in range(len(offsets) - 1):
        lane = lane_lengths.argmin()
        for step in range(offsets[sequence], offsets[sequence + 1]):
            entry_indices[step] = (lane_lengths[lane] + step - offsets[sequence]) * LANES + lane
        lane_lengths[lane] += offsets[sequence + 1] - offsets[sequence]
    entry_count = lane_lengths.max() * LANES
    step_indices = np.zeros(entry_count, np.int64)
    links = np.zeros(entry_count)
    for step in range(len(entry_indices)):
        step_indices[entry_indices[step]] = step
        links[entry_indices[step]] = 1.0
    for sequence in range(len(offsets) - 1):
        links[entry_indices[offsets[sequence]]] = 0.0
    return entry_indices, step_indices, links


@compile_inline
def _to_probability(log_probability: Vector) -> Vector:
    return select_above(log_probability, _MIN_LOG, exp(maximum(log_probability, _MIN_LOG)))


@compile_kernel(Output(2), Input(1), Input(2), Input(2), Input(1, BOOLEAN), Output(2), Output(1))
def run_forward(
    scores: Array,
    links: Array,
    transitions: Array,
    log_transitions: Array,
    is_closed: Mask,
    predicted: Array,
    log_likelihoods: Array,
) -> None:
    """Replace the log densities `scores` (k, n) with log α, less its maximum at each step.

    `predicted` (k, n) receives Σ_i α_i transitions[j, i], as a logarithm if j is closed.
    `log_likelihoods` (n,) receives log p(step | earlier steps).
    """
    k, n = scores.shape
    log_alphas = allocate_scratch(k, LANES)
    alphas = allocate_scratch(k, LANES)
    log_alphas[:] = 0.0
    alphas[:] = 1.0
    log_mass = fill_register(0.0)
    for t in range(0, n, LANES):
        link = load_register(links, (t,))
        max_joint = fill_register(LOG_ZERO)
        for j in range(k):
            total = fill_register(0.0)
            if is_closed[j]:
                max_term = fill_register(2 * LOG_ZERO)
                for i in range(k):
                    term = load_register(log_alphas, (i, 0)) + log_transitions[j, i]
                    max_term = maximum(max_term, term)
                for i in range(k):
                    if transitions[j, i] > 0:
                        term = load_register(log_alphas, (i, 0)) + log_transitions[j, i]
                        total += _to_probability(term - max_term)
                log_prior = max_term + log(maximum(total, 1.0))
                prediction = log_prior
            else:
                for i in range(k):
                    total += load_register(alphas, (i, 0)) * transitions[j, i]
                log_prior = log(total)
                prediction = total
            store_vector(predicted, (j, t), prediction)
            joint = maximum(load_register(scores, (j, t)) + log_prior * link, LOG_ZERO)
            store_vector(scores, (j, t), joint)
            max_joint = maximum(max_joint, joint)
        mass = fill_register(0.0)
        for j in range(k):
            log_alpha = load_register(scores, (j, t)) - max_joint
            alpha = _to_probability(log_alpha)
            store_vector(scores, (j, t), log_alpha)
            store_vector(log_alphas, (j, 0), log_alpha)
            store_vector(alphas, (j, 0), alpha)
            mass += alpha
        previous_log_mass = log_mass
        log_mass = log(mass)
        store_vector(log_likelihoods, (t,), max_joint + log_mass - previous_log_mass * link)


@compile_kernel(Output(2), Input(1), Input(1), Input(2), Input(2), Input(1, BOOLEAN), Input(2))
def run_backward(
    scores: Array,
    links: Array,
    final_weights: Array,
    transitions: Array,
    log_transitions: Array,
    is_closed: Mask,
    predicted: Array,
) -> Array:
    """Replace the `scores` from `run_forward` with the weighted state probabilities γ.

    Return the expected transition counts [i, j]. `final_weights` holds each sequence's weight at
    its last step. Given the next state j, the state i depends only on earlier steps, so the pair
    has the probability ξ_ij = α_i transitions[j, i] γ_j / predicted_j.
    """
    k, n = scores.shape
    alphas = allocate_scratch(k, LANES)
    ratios = allocate_scratch(k, LANES)  # The next γ, divided by `predicted` for an open state.
    gammas = allocate_scratch(k, LANES)
    lane_counts = allocate_scratch(k * k, LANES)
    lane_counts[:] = 0.0
    # The inner loop is over j, and with many states a strided access would miss the cache.
    outgoing = transitions.T.copy()
    log_outgoing = log_transitions.T.copy()
    for t in range(n - LANES, -1, -LANES):
        next_t = min(t + LANES, n - LANES)
        link = load_register(links, (next_t,)) * (1.0 if next_t > t else 0.0)
        mass = fill_register(0.0)
        for i in range(k):
            alpha = _to_probability(load_register(scores, (i, t)))
            store_vector(alphas, (i, 0), alpha)
            mass += alpha
            ratio = select_above(link, 0.0, load_register(scores, (i, next_t)))
            if not is_closed[i]:
                ratio /= load_register(predicted, (i, next_t))
            store_vector(ratios, (i, 0), ratio)
        final_scale = load_register(final_weights, (t,)) / mass
        for i in range(k):
            alpha = load_register(alphas, (i, 0))
            gamma = alpha * final_scale
            for j in range(k):
                ratio = load_register(ratios, (j, 0))
                if not is_closed[j]:
                    xi = alpha * outgoing[i, j] * ratio
                elif outgoing[i, j] > 0:
                    log_fraction = (
                        load_register(scores, (i, t))
                        + log_outgoing[i, j]
                        - load_register(predicted, (j, next_t))
                    )
                    xi = select_above(link, 0.0, _to_probability(log_fraction) * ratio)
                else:
                    continue
                gamma += xi
                index = (i * k + j, 0)
                store_vector(lane_counts, index, load_register(lane_counts, index) + xi)
            store_vector(gammas, (i, 0), gamma)
        for i in range(k):
            gamma = load_register(gammas, (i, 0))
            store_vector(scores, (i, t), select_above(gamma, _MIN_STATE_WEIGHT, gamma))
    counts = np.empty((k, k))
    for pair in range(k * k):
        counts[pair // k, pair % k] = simd.sum_lanes(load_register(lane_counts, (pair, 0)))
    return counts


@compile_kernel(Output(2), Input(1), Input(2), Output(1))
def run_viterbi(
    scores: Array, links: Array, log_transitions: Array, log_likelihoods: Array
) -> None:
    """Do as `run_forward`, with the best path to each state in place of the sum over all paths."""
    k, n = scores.shape
    for t in range(0, n, LANES):
        link = load_register(links, (t,))
        max_joint = fill_register(LOG_ZERO)
        previous_t = max(t - LANES, 0)
        for j in range(k):
            max_term = fill_register(LOG_ZERO)
            for i in range(k):
                term = load_register(scores, (i, previous_t)) + log_transitions[j, i]
                max_term = maximum(max_term, term)
            joint = load_register(scores, (j, t)) + select_above(link, 0.0, max_term)
            joint = maximum(joint, LOG_ZERO)
            store_vector(scores, (j, t), joint)
            max_joint = maximum(max_joint, joint)
        for j in range(k):
            store_vector(scores, (j, t), load_register(scores, (j, t)) - max_joint)
        store_vector(log_likelihoods, (t,), max_joint)


@compile_kernel(Input(2), Input(1), Input(2))
def trace_best_path(scores: Array, links: Array, log_transitions: Array) -> Integers:
    """Return each entry's state on the best path, given the `scores` from `run_viterbi`."""
    k, n = scores.shape
    path = np.zeros(n, np.int32)
    for t in range(n - 1, -1, -1):
        has_next = t + LANES < n and links[t + LANES] > 0
        max_value = -np.inf
        for i in range(k):
            value = scores[i, t] + (log_transitions[path[t + LANES], i] if has_next else 0.0)
            if value > max_value - _TIE_TOLERANCE:
                max_value = max(value, max_value)
                path[t] = i
    return path


@compile_kernel(Input(3), Input(1, BOOLEAN), Input(1), BOOLEAN)
def scan_log_products(matrices: Array, is_restart: Mask, initial: Array, maximize: bool) -> Array:
    """Return the running products of a row vector with `matrices` (n, k, k), all as logarithms.

    The vector is reset to `initial` at each restart. With `maximize`, maxima replace sums. Each
    product is shifted so that its largest entry is zero.
    """
    n, k, _ = matrices.shape
    products = np.empty((n, k))
    for t in range(n):
        previous = initial if is_restart[t] else products[t - 1]
        for j in range(k):
            max_term = LOG_ZERO
            total = 0.0
            for i in range(k):
                max_term = max(max_term, previous[i] + matrices[t, i, j])
            if not maximize:
                for i in range(k):
                    total += np.exp(previous[i] + matrices[t, i, j] - max_term)
            products[t, j] = max_term + np.log(max(total, 1.0))
        max_product = products[t].max()
        for j in range(k):
            products[t, j] -= max_product
    return products


@compile_kernel(Input(2), Input(1), INTEGER)
def draw_states(cumulative_probabilities: Array, draws: Array, length: int) -> Integers:
    """Return one state for each uniform draw, in sequences of `length` steps.

    `cumulative_probabilities` has a row for each previous state, and a last row for a first step.
    """
    states = np.empty(len(draws), np.int64)
    for t in range(len(draws)):
        previous = states[t - 1] if t % length else len(cumulative_probabilities) - 1
        row = cumulative_probabilities[previous]
        state = 0
        while state < len(row) - 1 and row[state] <= draws[t] * row[-1]:
            state += 1
        states[t] = state
    return states
