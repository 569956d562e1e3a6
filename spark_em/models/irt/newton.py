"""The M step: one Fisher scoring step for each item, with backtracking."""

from collections.abc import Collection

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params
from spark_em.models.irt.curves import DISCRIMINATION, GUESSING, INTERCEPTS, ItemCurves
from spark_em.models.irt.quadrature import build_grid

#: The largest change of a parameter, in logits. The quadratic model is poor beyond it.
_MAX_STEP = 1.5
#: After this many halvings a step is 1e-9 of its length, and the item keeps its parameters.
_MAX_HALVINGS = 30
#: A loss of this fraction of an item's objective is rounding error.
_OBJECTIVE_ROUNDING = 1e-14
#: A ridge for each answer to an item, so that a flat curve leaves the information invertible.
_RIDGE_PER_ANSWER = 1e-12


def improve_items(
    curves: ItemCurves, answer_counts: Array, params: Params, fixed_names: Collection[str]
) -> Params:
    """Return `params` after one step for each item, halved until its objective does not fall."""
    items = curves.to_item_matrix(params)
    steps = _compute_steps(curves, answer_counts, items, fixed_names)
    objectives = _compute_objectives(curves, answer_counts, items)

    step_norms = np.abs(steps).max(axis=1)
    if curves.has_shared_discrimination:
        step_norms[:] = step_norms.max()
    step_sizes = _MAX_STEP / np.maximum(step_norms, _MAX_STEP)

    for _ in range(_MAX_HALVINGS):
        trial = items + step_sizes[:, None] * steps
        is_rejected = _find_rejected_items(curves, answer_counts, items, objectives, trial)
        if not is_rejected.any():
            break
        step_sizes = np.where(is_rejected, step_sizes / 2, step_sizes)
    return curves.to_params(np.where(is_rejected[:, None], items, trial))


def _compute_objectives(curves: ItemCurves, answer_counts: Array, items: Array) -> Array:
    return curves.compute_objectives(build_grid(len(answer_counts)), answer_counts, items)


def _compute_steps(
    curves: ItemCurves, answer_counts: Array, items: Array, fixed_names: Collection[str]
) -> Array:
    """Return the steps as an item matrix."""
    grid = build_grid(len(answer_counts))
    gradient, information = curves.compute_derivatives(grid, answer_counts, items)
    ridge = _RIDGE_PER_ANSWER * answer_counts.sum() / len(items)
    is_free = _find_free_values(curves, fixed_names)
    steps = _solve_newton_equations(curves, gradient, information, ridge, is_free)
    targets = _clip_to_bounds(curves, items + steps)
    crosses_bound = targets != items + steps
    if not crosses_bound.any():
        return steps

    # At an optimum on a bound, halving the step would stop the item's other parameters too.
    steps = _solve_newton_equations(curves, gradient, information, ridge, is_free & ~crosses_bound)
    is_ascent = (targets - items) * _pool_items(curves, gradient) > 0
    return np.where(crosses_bound & is_ascent, targets - items, steps)


def _clip_to_bounds(curves: ItemCurves, items: Array) -> Array:
    """Return `items`, clipped to the bounds on which an optimum can lie."""
    clipped = items.copy()
    bound = curves.discrimination_bound
    clipped[:, DISCRIMINATION] = items[:, DISCRIMINATION].clip(-bound, bound)
    if curves.priors.allows_zero_guessing:
        clipped[:, GUESSING] = np.maximum(items[:, GUESSING], 0)
    return clipped


def _solve_newton_equations(
    curves: ItemCurves, gradient: Array, information: Array, ridge: float, is_free: Mask
) -> Array:
    """Return the Newton steps of the values that are free, as an item matrix.

    The intercepts and the guessing probability are eliminated first. The discrimination is solved
    for last, from the Schur complement, so that the 1PL can pool it over the items.
    """
    is_slope_free = is_free[:, DISCRIMINATION]
    is_free = is_free[:, 1:]
    inner = np.where(is_free[:, :, None] & is_free[:, None, :], information[:, 1:, 1:], 0.0)
    diagonal = np.where(is_free, 0.0, 1.0) + ridge + TINY
    inner += np.eye(is_free.shape[1]) * diagonal[:, None, :]

    # Two right-hand sides: the gradient, and the coupling with the discrimination.
    right_sides = np.stack([gradient[:, 1:], information[:, 1:, DISCRIMINATION]], axis=2)
    right_sides[~is_free] = 0.0
    solutions = np.linalg.solve(inner, right_sides)

    slope_steps = np.zeros(len(gradient))
    if is_slope_free.any():
        leading = [gradient[:, DISCRIMINATION], information[:, DISCRIMINATION, DISCRIMINATION]]
        reduced = np.array(leading) - np.einsum("jp,jps->sj", right_sides[:, :, 1], solutions)
        slope_gradient, slope_information = _pool_items(curves, reduced.T).T
        slope_steps = np.where(is_slope_free, slope_gradient, 0) / np.maximum(
            slope_information, TINY
        )
    inner_steps = solutions[:, :, 0] - solutions[:, :, 1] * slope_steps[:, None]
    return np.column_stack([slope_steps, inner_steps])


def _find_free_values(curves: ItemCurves, fixed_names: Collection[str]) -> Mask:
    """Return which values of the item matrix are estimated."""
    is_free = np.empty((curves.item_count, curves.threshold_mask.shape[1] + 2), bool)
    is_free[:, DISCRIMINATION] = curves.form != "Rasch" and "discrimination" not in fixed_names
    is_free[:, INTERCEPTS] = curves.threshold_mask & ("intercept" not in fixed_names)
    is_free[:, GUESSING] = curves.has_guessing and "guessing" not in fixed_names
    return is_free


def _find_rejected_items(
    curves: ItemCurves, answer_counts: Array, items: Array, objectives: Array, trial: Array
) -> Mask:
    """Return for each item whether `trial` is infeasible or lowers its `objectives`."""
    is_unordered = (np.diff(trial[:, INTERCEPTS], axis=1) >= 0) & curves.threshold_mask[:, 1:]
    is_infeasible = is_unordered.any(axis=1) | (trial[:, GUESSING] < 0) | (trial[:, GUESSING] >= 1)
    feasible_trial = np.where(is_infeasible[:, None], items, trial)
    gains = _compute_objectives(curves, answer_counts, feasible_trial) - objectives
    if curves.has_shared_discrimination:
        is_infeasible[:] = is_infeasible.any()
    return is_infeasible | (_pool_items(curves, gains - _OBJECTIVE_ROUNDING * objectives) < 0)


def _pool_items(curves: ItemCurves, values: Array) -> Array:
    """Return `values` (items, …) or, if the items share a discrimination, their sum for each."""
    if curves.has_shared_discrimination:
        return np.full(values.shape, values.sum(axis=0))
    return values
