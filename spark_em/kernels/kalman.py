"""The Kalman filter and smoother for x' = F x + N(0, Q), y = H x + N(0, R).

There are m states and d observed columns. P is the predicted covariance and K the gain. The
smoother gives the RTS means and covariances by the backward recursion in r, N and u of Durbin and
Koopman (2012, sections 4.4 and 4.5). That form inverts only the innovations' covariance, so Q and P
may be singular, and it yields the moments of the noises without cancellation.

Covariances do not depend on the values of y, only on which are observed. So they are computed once
for each *run* of adjacent sequences with the same pattern, and not again in their steady state.
They are stored in tables (`gains`, `precisions`, `filtered_covariances`, `log_determinants`), of
which step t uses the entry `table_indices[t]`.
"""

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.kernels.jit import (
    BOOLEAN,
    INTEGER,
    Input,
    Output,
    compile_inline,
    compile_kernel,
    compile_subroutine,
)
from spark_em.kernels.small_matrices import (
    A_B,
    A_BT,
    ADD,
    ASSIGN,
    AT_B,
    invert_observed_block,
    multiply_matrices,
    scale_matrix,
    update_symmetric_matrix,
)

#: A smaller sensitivity is flushed to zero, since subnormal products slow the arithmetic.
_MIN_SENSITIVITY = 1e-100


@compile_inline
def _has_same_pattern(y: Array, first_start: int, second_start: int, step_count: int) -> bool:
    for t in range(step_count):
        for c in range(y.shape[1]):
            if np.isnan(y[first_start + t, c]) != np.isnan(y[second_start + t, c]):
                return False
    return True


@compile_kernel(Input(2), Input(1, INTEGER), Input(1, BOOLEAN))
def find_pattern_runs(y: Array, offsets: Integers, is_groupable: Mask) -> Integers:
    """Return the offsets of the runs of groupable sequences with the same missing values."""
    run_offsets = np.empty(len(offsets), np.int64)
    run_count = 0
    for s in range(len(offsets) - 1):
        length = offsets[s + 1] - offsets[s]
        continues_run = (
            s > 0
            and is_groupable[s]
            and is_groupable[s - 1]
            and length == offsets[s] - offsets[s - 1]
            and _has_same_pattern(y, offsets[s - 1], offsets[s], length)
        )
        if not continues_run:
            run_offsets[run_count] = s
            run_count += 1
    run_offsets[run_count] = len(offsets) - 1
    return run_offsets[: run_count + 1]


@compile_subroutine
def _filter_covariances(
    y: Array,
    f: Array,
    h: Array,
    q: Array,
    r: Array,
    p: Array,
    table_indices: Integers,
    gains: Array,
    precisions: Array,
    filtered_covariances: Array,
    log_determinants: Array,
) -> None:
    """Fill the tables and `table_indices`. P is initially the first state's covariance."""
    d, m = h.shape
    work_md = np.empty((m, d))
    i_minus_kh = np.empty((m, m))
    work_mm = np.empty((m, m))
    next_p = np.empty((m, m))
    identity = np.eye(m)
    is_steady = False
    entry = -1
    for t in range(len(y)):
        if not (is_steady and _has_same_pattern(y, t - 1, t, 1)):
            entry += 1
            # K = P Hᵀ (H P Hᵀ + R)⁻¹.
            multiply_matrices(work_md, ASSIGN, 1.0, p, h, A_BT)
            scale_matrix(precisions[entry], ASSIGN, 1.0, r)
            multiply_matrices(precisions[entry], ADD, 1.0, h, work_md, A_B)
            log_determinants[entry] = invert_observed_block(precisions[entry], y[t])
            multiply_matrices(gains[entry], ASSIGN, 1.0, work_md, precisions[entry], A_B)
            # Joseph's form, (I - KH) P (I - KH)ᵀ + K R Kᵀ, is a sum of squares despite rounding.
            scale_matrix(i_minus_kh, ASSIGN, 1.0, identity)
            multiply_matrices(i_minus_kh, ADD, -1.0, gains[entry], h, A_B)
            multiply_matrices(work_mm, ASSIGN, 1.0, i_minus_kh, p, A_B)
            multiply_matrices(filtered_covariances[entry], ASSIGN, 1.0, work_mm, i_minus_kh, A_BT)
            multiply_matrices(work_md, ASSIGN, 1.0, gains[entry], r, A_B)
            multiply_matrices(filtered_covariances[entry], ADD, 1.0, work_md, gains[entry], A_BT)
            # The next P is F (filtered covariance) Fᵀ + Q.
            multiply_matrices(work_mm, ASSIGN, 1.0, f, filtered_covariances[entry], A_B)
            scale_matrix(next_p, ASSIGN, 1.0, q)
            multiply_matrices(next_p, ADD, 1.0, work_mm, f, A_BT)
            is_steady = update_symmetric_matrix(p, next_p)
        table_indices[t] = entry


@compile_subroutine
def _smooth_covariances(
    y: Array,
    f: Array,
    h: Array,
    table_indices: Integers,
    gains: Array,
    precisions: Array,
    filtered_covariances: Array,
    information: Array,
    weight: float,
    sums: Array,
    variances: Array,
    stores_variances: bool,
) -> Array:
    """Add the covariance terms, times `weight`, to `sums`, and return N for the first state.

    `information` is Fᵀ N F, initially at the last step. See `smooth_sequences` for the layouts of
    `sums` and `variances`.
    """
    d, m = h.shape
    n = np.zeros((m, m))
    updated_n = np.empty((m, m))
    i_minus_kh = np.empty((m, m))
    work_mm = np.empty((m, m))
    shrinkage = np.empty((m, m))
    smoothed = np.empty((m, m))
    rx_term = np.empty((m, m))
    rr_term = np.zeros((m, m))
    work_dm = np.empty((d, m))
    uu_term = np.empty((d, d))
    ux_term = np.empty((d, m))
    identity = np.eye(m)
    t = len(y) - 1
    while t >= 0:
        entry = table_indices[t]
        is_last = t == len(y) - 1
        gain = gains[entry]
        filtered = filtered_covariances[entry]
        multiply_matrices(work_mm, ASSIGN, 1.0, n, f, A_B)
        multiply_matrices(rx_term, ASSIGN, 1.0, work_mm, filtered, A_B)
        if not is_last:
            multiply_matrices(information, ASSIGN, 1.0, f, work_mm, AT_B)
        scale_matrix(rr_term, ASSIGN, 1.0, n)
        # The smoothed covariance is filtered (I - Fᵀ N F filtered).
        scale_matrix(shrinkage, ASSIGN, 1.0, identity)
        multiply_matrices(shrinkage, ADD, -1.0, information, filtered, A_B)
        multiply_matrices(smoothed, ASSIGN, 1.0, filtered, shrinkage, A_B)
        multiply_matrices(ux_term, ASSIGN, 1.0, gain, shrinkage, AT_B)
        multiply_matrices(work_dm, ASSIGN, 1.0, gain, information, AT_B)
        scale_matrix(uu_term, ASSIGN, 1.0, precisions[entry])
        multiply_matrices(uu_term, ADD, 1.0, work_dm, gain, A_B)
        # N becomes (I - KH)ᵀ Fᵀ N F (I - KH) + Hᵀ precision H.
        scale_matrix(i_minus_kh, ASSIGN, 1.0, identity)
        multiply_matrices(i_minus_kh, ADD, -1.0, gain, h, A_B)
        multiply_matrices(work_mm, ASSIGN, 1.0, information, i_minus_kh, A_B)
        multiply_matrices(updated_n, ASSIGN, 1.0, i_minus_kh, work_mm, AT_B)
        multiply_matrices(work_dm, ASSIGN, 1.0, precisions[entry], h, A_B)
        multiply_matrices(updated_n, ADD, 1.0, h, work_dm, AT_B)
        # In the steady state, all earlier steps with this entry have the same terms.
        step_count = 1
        if update_symmetric_matrix(n, updated_n) and not is_last:
            while t - step_count >= 0 and table_indices[t - step_count] == entry:
                step_count += 1
        total_weight = weight * step_count
        is_observed = False
        for c in range(d):
            is_observed |= not np.isnan(y[t, c])
        scale_matrix(sums[0, :m, :m], ADD, total_weight, rr_term)
        scale_matrix(sums[1, :m, :m], ADD, total_weight, rx_term)
        scale_matrix(sums[2, :m, :m], ADD, 0.0 if is_last else total_weight, smoothed)
        scale_matrix(sums[3, :d, :d], ADD, total_weight, uu_term)
        scale_matrix(sums[4, :d, :m], ADD, total_weight, ux_term)
        scale_matrix(sums[5, :m, :m], ADD, total_weight if is_observed else 0.0, smoothed)
        if stores_variances:
            signal_covariance = uu_term  # The buffer is free until the next step.
            multiply_matrices(work_dm, ASSIGN, 1.0, h, smoothed, A_B)
            multiply_matrices(signal_covariance, ASSIGN, 1.0, work_dm, h, A_BT)
            for step in range(t - step_count + 1, t + 1):
                for i in range(m):
                    variances[step, i] = max(smoothed[i, i], 0.0)
                    variances[step, m + i] = filtered[i, i]
                for c in range(d):
                    variances[step, 2 * m + c] = max(signal_covariance[c, c], 0.0)
        t -= step_count
    return n


@compile_subroutine
def _compute_sensitivity(
    f: Array, h: Array, table_indices: Integers, gains: Array, out: Array
) -> None:
    """Set `out` to the product of (I - KH) F over all steps, without F at the first.

    The power for a range of steady steps is computed by repeated squaring.
    """
    m = len(f)
    factor = np.empty((m, m))
    work = np.empty((m, m))
    identity = np.eye(m)
    scale_matrix(out, ASSIGN, 1.0, identity)
    t = 0
    while t < len(table_indices):
        entry = table_indices[t]
        power = 1
        while t > 0 and t + power < len(table_indices) and table_indices[t + power] == entry:
            power += 1
        scale_matrix(work, ASSIGN, 1.0, identity)
        multiply_matrices(work, ADD, -1.0, gains[entry], h, A_B)
        multiply_matrices(factor, ASSIGN, 1.0, work, f if t else identity, A_B)
        t += power
        while power:
            if power % 2:
                multiply_matrices(work, ASSIGN, 1.0, factor, out, A_B)
                for i in range(m):
                    for j in range(m):
                        out[i, j] = work[i, j] if abs(work[i, j]) > _MIN_SENSITIVITY else 0.0
            power //= 2
            if power:
                multiply_matrices(work, ASSIGN, 1.0, factor, factor, A_B)
                scale_matrix(factor, ASSIGN, 1.0, work)


@compile_inline
def _smooth_means(
    y: Array,
    f: Array,
    h: Array,
    table_indices: Integers,
    gains: Array,
    precisions: Array,
    filtered_covariances: Array,
    log_determinants: Array,
    mean: Array,
    r: Array,
    out: Array,
    filtered_means: Array,
    work: Array,
) -> None:
    """Filter and smooth the means of one sequence, filling `out` and `filtered_means`.

    `mean` is initially the first state's mean, and is overwritten. `r` is initially Fᵀ r at the
    last step, and finally r for the first state.
    """
    d, m = h.shape
    residual = work[0]  # The innovation in the forward pass, and u in the backward pass.
    gradient = work[1]  # Fᵀ r.
    for t in range(len(y)):
        entry = table_indices[t]
        squared_distance = 0.0
        for c in range(d):
            total = y[t, c]
            for i in range(m):
                total -= h[c, i] * mean[i]
            residual[c] = 0.0 if np.isnan(y[t, c]) else total
        for c in range(d):
            total = 0.0
            for b in range(d):
                total += precisions[entry, c, b] * residual[b]
            out[t, 2 * m + c] = total
            squared_distance += total * residual[c]
        out[t, 2 * m + d] = -0.5 * (log_determinants[entry] + squared_distance)
        for i in range(m):
            total = mean[i]
            for c in range(d):
                total += gains[entry, i, c] * residual[c]
            filtered_means[t, i] = total
        for i in range(m):
            total = 0.0
            for j in range(m):
                total += f[i, j] * filtered_means[t, j]
            mean[i] = total
    for t in range(len(y) - 1, -1, -1):
        entry = table_indices[t]
        is_last = t == len(y) - 1
        for i in range(m):
            total = 0.0
            for j in range(m):
                total += f[j, i] * r[j]
            gradient[i] = r[i] if is_last else total
            out[t, m + i] = 0.0 if is_last else r[i]
        for c in range(d):
            total = out[t, 2 * m + c]
            for i in range(m):
                total -= gains[entry, i, c] * gradient[i]
            out[t, 2 * m + c] = residual[c] = total
        for i in range(m):
            smoothed_mean = filtered_means[t, i]
            updated_r = gradient[i]
            for j in range(m):
                smoothed_mean += filtered_covariances[entry, i, j] * gradient[j]
            for c in range(d):
                updated_r += h[c, i] * residual[c]
            out[t, i] = smoothed_mean
            r[i] = updated_r


# All the matrices are declared writable, so that each subroutine is compiled for only one type.
@compile_kernel(
    Input(2),  # y
    Input(1, INTEGER),  # offsets
    Input(1, INTEGER),  # run_offsets
    Input(1),  # weights
    Output(2),  # f
    Output(2),  # h
    Output(2),  # q
    Output(2),  # r
    Output(2),  # initial_means
    Output(3),  # initial_covariances
    Output(2),  # gradients
    Output(3),  # informations
    Output(2),  # out
    Output(2),  # filtered_means
    Output(3),  # covariance_sums
    Output(2),  # variances
    Output(3),  # final_covariances
    Output(3),  # sensitivities
)
def smooth_sequences(
    y: Array,
    offsets: Integers,
    run_offsets: Integers,
    weights: Array,
    f: Array,
    h: Array,
    q: Array,
    r: Array,
    initial_means: Array,
    initial_covariances: Array,
    gradients: Array,
    informations: Array,
    out: Array,
    filtered_means: Array,
    covariance_sums: Array,
    variances: Array,
    final_covariances: Array,
    sensitivities: Array,
) -> None:
    """Filter and smooth the sequences `y[offsets[s] : offsets[s + 1]]`, given F, H, Q and R.

    Args:
        y: (steps, d), with NaN for missing values.
        run_offsets: From `find_pattern_runs`.
        weights: The weight of each sequence.
        initial_means: For each sequence, the first state's mean. It is overwritten.
        initial_covariances: For each run, the first state's covariance.
        gradients: For each sequence, Fᵀ r at the last step. Receives r for the first state.
        informations: For each run, Fᵀ N F at the last step. Receives N for the first state.
        out: (steps, 2m + d + 1). Receives the smoothed state, r for the next state, u, and the log
            density.
        filtered_means: (steps, m). Receives the filtered states.
        covariance_sums: Six matrices that accumulate the covariance terms of r rᵀ, r xᵀ, x xᵀ
            before a transition, u uᵀ, u xᵀ, and x xᵀ at an observation.
        variances: Empty, or (steps, 2m + d). Receives the variances of the smoothed state, of the
            filtered state, and of H x.
        final_covariances: For each run, receives the last filtered covariance.
        sensitivities: Empty, or for each run, receives the derivative of the last filtered mean
            with respect to the initial mean.
    """
    d, m = h.shape
    max_length = 1
    for s in range(len(weights)):
        max_length = max(max_length, offsets[s + 1] - offsets[s])
    table_indices = np.empty(max_length, np.int64)
    log_determinants = np.empty(max_length)
    gains = np.empty((max_length, m, d))
    precisions = np.empty((max_length, d, d))
    filtered_covariances = np.empty((max_length, m, m))
    p = np.empty((m, m))
    work = np.empty((2, max(m, d)))
    stores_variances = len(variances) > 0
    for run in range(len(run_offsets) - 1):
        # The first sequence of the run provides the pattern.
        start = offsets[run_offsets[run]]
        stop = offsets[run_offsets[run] + 1]
        scale_matrix(p, ASSIGN, 1.0, initial_covariances[run])
        _filter_covariances(
            y[start:stop],
            f,
            h,
            q,
            r,
            p,
            table_indices,
            gains,
            precisions,
            filtered_covariances,
            log_determinants,
        )
        last_entry = table_indices[stop - start - 1]
        scale_matrix(final_covariances[run], ASSIGN, 1.0, filtered_covariances[last_entry])
        run_weight = 0.0
        for s in range(run_offsets[run], run_offsets[run + 1]):
            steps = slice(offsets[s], offsets[s + 1])
            _smooth_means(
                y[steps],
                f,
                h,
                table_indices,
                gains,
                precisions,
                filtered_covariances,
                log_determinants,
                initial_means[s],
                gradients[s],
                out[steps],
                filtered_means[steps],
                work,
            )
            run_weight += weights[s]
        n = _smooth_covariances(
            y[start:stop],
            f,
            h,
            table_indices,
            gains,
            precisions,
            filtered_covariances,
            informations[run],
            run_weight,
            covariance_sums,
            variances[start:stop],
            stores_variances,
        )
        scale_matrix(informations[run], ASSIGN, 1.0, n)
        if stores_variances:
            for s in range(run_offsets[run] + 1, run_offsets[run + 1]):
                steps = slice(offsets[s], offsets[s + 1])
                scale_matrix(variances[steps], ASSIGN, 1.0, variances[start:stop])
        if len(sensitivities):
            _compute_sensitivity(f, h, table_indices[: stop - start], gains, sensitivities[run])


@compile_kernel(Input(2), Output(2), INTEGER)
def propagate_states(f: Array, states: Array, length: int) -> None:
    """Replace the noises in `states` (steps, m) with states, in sequences of `length` steps.

    The first state of each sequence equals its noise.
    """
    for t in range(len(states)):
        update_count = len(f) if t % length else 0
        for i in range(update_count):
            for j in range(len(f)):
                states[t, i] += f[i, j] * states[t - 1, j]
