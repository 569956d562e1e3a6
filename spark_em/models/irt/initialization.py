"""Initial parameters of an item response model, from the observed frequencies of the grades."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.models.irt.curves import ItemCurves
from spark_em.models.irt.space import MAX_DISCRIMINATION

#: The rows added to each grade (Jeffreys' prior), so that every logit is finite.
_GRADE_PSEUDO_COUNT = 0.5
#: Averaging over abilities shrinks a logit by about sqrt(1 + π/8) at discrimination 1.
_MARGINAL_LOGIT_SCALE = 1.2
#: The mode of the default Beta(5, 17) prior.
_INITIAL_GUESSING = 0.2
#: An intercept may imply answers this many times rarer than one row of the sample.
_MAX_RARITY = 10
#: That limit applies at abilities this many standard deviations from the mean.
_EXTREME_ABILITY = 3
#: Intercepts that are clipped to one limit stay this far apart, and so in strict order.
_INTERCEPT_SPACING = 1e-3


def count_grades(curves: ItemCurves, block: Block) -> Statistics:
    """Return `grade_weights` (items, grades): the total weight of the rows with each answer."""
    grades = range(curves.threshold_mask.shape[1] + 1)
    weights = [(block.values == grade) @ block.weights for grade in grades]
    return Statistics(grade_weights=np.transpose(weights))


def estimate_initial_params(curves: ItemCurves, sample: Sample) -> Params:
    """Return intercepts that match the frequencies of the grades, and discriminations of ±1."""
    has_grade = np.pad(curves.threshold_mask, [(0, 0), (1, 0)], constant_values=True)
    pseudo_counts = np.where(has_grade, _GRADE_PSEUDO_COUNT * sample.typical_weight, 0.0)
    grade_weights = count_grades(curves, sample.rows).grade_weights + pseudo_counts

    cumulative = grade_weights.cumsum(axis=1) / grade_weights.sum(axis=1, keepdims=True)
    fail_rates = cumulative[:, :-1][curves.threshold_mask]
    if curves.form in ("Rasch", "1PL"):
        discrimination = np.ones(curves.item_count)
    else:
        discrimination = _estimate_signs(sample.rows, grade_weights)
    params = Params(
        discrimination=discrimination,
        intercept=_MARGINAL_LOGIT_SCALE * np.log((1 - fail_rates) / fail_rates),
    )
    if curves.has_guessing:
        return params.replace(guessing=np.full(curves.item_count, _INITIAL_GUESSING))
    return params


def _estimate_signs(rows: Block, grade_weights: Array) -> Array:
    """Return the sign of each item in the first principal component of the answers."""
    mean_grades = grade_weights @ np.arange(grade_weights.shape[1]) / grade_weights.sum(axis=1)
    centered = np.nan_to_num(rows.values - mean_grades[:, None])
    loadings = np.linalg.eigh((centered * rows.weights) @ centered.T).eigenvectors[:, -1]
    if loadings.sum() < 0:
        loadings = -loadings
    return np.where(loadings < 0, -1.0, 1.0)


def clip_to_sample_range(curves: ItemCurves, params: Params, sample: Sample) -> Params:
    """Return `params`, clipped to the values that a sample of this size can support.

    An item that everyone in the sample passes diverges to where the likelihood is flat, and EM on
    the full data could not bring it back.
    """
    discrimination = np.clip(params.discrimination, -MAX_DISCRIMINATION / 2, MAX_DISCRIMINATION / 2)
    max_logit = np.log(_MAX_RARITY * sample.total_weight / sample.typical_weight)
    limits = max_logit + _EXTREME_ABILITY * np.abs(discrimination)[:, None]
    mask = curves.threshold_mask
    spacing = _INTERCEPT_SPACING * np.arange(mask.shape[1])
    intercept = np.clip(params.intercept, (-limits - spacing)[mask], (limits - spacing)[mask])
    return params.replace(discrimination=discrimination, intercept=intercept)
