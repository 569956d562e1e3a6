"""Logistic item curves on a grid of abilities: probabilities, priors and derivatives.

Each item is one row of an item matrix: its discrimination, its intercepts and its guessing
probability. A threshold is the boundary between two consecutive grades, and has one intercept.
Items with fewer grades are padded with intercepts of thresholds that no ability passes.

`grid` (nodes,) holds the abilities at which the curves are evaluated, and `answer_counts` (nodes,
items, grades) the expected number of people at each node who give each answer.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.records import Params

#: The columns of an item matrix.
DISCRIMINATION = 0
INTERCEPTS = slice(1, -1)
GUESSING = -1

#: The logistic function of this intercept is negligible at every ability.
_PADDING_INTERCEPT = -1e4
#: Logits are clipped to this magnitude, so that a count divided by a probability stays finite.
_MAX_LOGIT = 500.0
_MIN_GRADE_PROBABILITY = math.exp(-_MAX_LOGIT)
#: The Beta prior's information divides by a squared probability, which must not underflow.
_MIN_BETA_ARGUMENT = 1e-100

type PriorSetting = tuple[float, float] | None


@dataclass(frozen=True)
class ItemPriors:
    """The priors of the item parameters; None where there is none, or a flat normal one.

    Attributes:
        discrimination, intercept: The mean and the standard deviation of a normal prior.
        guessing: The two shapes of a Beta prior.
    """

    discrimination: PriorSetting
    intercept: PriorSetting
    guessing: PriorSetting

    @property
    def allows_zero_guessing(self) -> bool:
        """Whether the Beta density is positive at zero, so that a mode can lie there."""
        return self.guessing is not None and self.guessing[0] == 1


class _PriorTerms(NamedTuple):
    """The log prior, up to a constant, and its derivatives. Each is shaped as an item matrix."""

    log_density: Array
    gradient: Array
    information: Array


@dataclass(frozen=True, eq=False)
class ItemCurves:
    """The curves of all items of a test.

    Attributes:
        grade_counts: The number of grades of each item.
        form: See `ItemResponse`.
        discrimination_bound: The magnitude at which a diverging discrimination stops.
    """

    grade_counts: Integers
    priors: ItemPriors
    form: str
    discrimination_bound: float = math.inf

    @property
    def item_count(self) -> int:
        return len(self.grade_counts)

    @property
    def has_guessing(self) -> bool:
        return self.form == "3PL"

    @property
    def has_shared_discrimination(self) -> bool:
        """Whether one discrimination is estimated for all items."""
        return self.form == "1PL"

    @functools.cached_property
    def threshold_mask(self) -> Mask:
        """Which thresholds exist, as (items, largest grade count - 1)."""
        return np.arange(1, max(int(self.grade_counts.max()), 2)) < self.grade_counts[:, None]

    def pad_intercepts(self, intercepts: Array, fill_value: float) -> Array:
        """Return the concatenated `intercepts` in the shape of `threshold_mask`."""
        padded = np.full(self.threshold_mask.shape, fill_value)
        padded[self.threshold_mask] = intercepts
        return padded

    def is_decreasing(self, intercepts: Array) -> bool:
        """Return whether each item's intercepts strictly decrease."""
        return not (np.diff(self.pad_intercepts(intercepts, np.nan), axis=1) >= 0).any()

    def to_item_matrix(self, params: Params) -> Array:
        intercepts = self.pad_intercepts(params.intercept, _PADDING_INTERCEPT)
        guessing = params.guessing if self.has_guessing else np.zeros(self.item_count)
        return np.column_stack([params.discrimination, intercepts, guessing])

    def to_params(self, items: Array) -> Params:
        params = Params(
            discrimination=items[:, DISCRIMINATION],
            intercept=items[:, INTERCEPTS][self.threshold_mask],
        )
        return params.replace(guessing=items[:, GUESSING]) if self.has_guessing else params

    def compute_log_prior(self, items: Array) -> float:
        return float(self._compute_prior_terms(items).log_density.sum())

    def compute_objectives(self, grid: Array, answer_counts: Array, items: Array) -> Array:
        """Return each item's term of the expected log-likelihood plus the log prior."""
        log_probabilities = np.log(compute_grade_probabilities(items, grid))
        log_likelihoods = (answer_counts * log_probabilities).sum(axis=(0, 2))
        return log_likelihoods + self._compute_prior_terms(items).log_density.sum(axis=1)

    def compute_derivatives(
        self, grid: Array, answer_counts: Array, items: Array
    ) -> tuple[Array, Array]:
        """Return the objectives' gradients (items, p) and expected information (items, p, p)."""
        jacobian = _compute_jacobian(items, grid)
        probabilities = compute_grade_probabilities(items, grid)
        prior = self._compute_prior_terms(items)
        gradient = prior.gradient + np.einsum(
            "njpg,njg->jp", jacobian, answer_counts / probabilities
        )

        person_counts = answer_counts.sum(axis=2, keepdims=True).clip(0)
        scaled = jacobian * np.sqrt(person_counts / probabilities)[:, :, None, :]
        factors = scaled.transpose(1, 2, 0, 3).reshape(*items.shape, -1)
        prior_information = prior.information[:, :, None] * np.eye(items.shape[1])
        return gradient, factors @ factors.swapaxes(1, 2) + prior_information

    def _compute_prior_terms(self, items: Array) -> _PriorTerms:
        terms = np.zeros((3, *items.shape))
        if (prior := self.priors.discrimination) is not None:
            terms[:, :, DISCRIMINATION] = _compute_normal_terms(items[:, DISCRIMINATION], *prior)
            if self.has_shared_discrimination:
                terms[:, :, DISCRIMINATION] /= len(items)
        if (prior := self.priors.intercept) is not None:
            padded_terms = _compute_normal_terms(items[:, INTERCEPTS], *prior)
            terms[:, :, INTERCEPTS] = np.where(self.threshold_mask, padded_terms, 0.0)
        if (prior := self.priors.guessing) is not None:
            terms[:, :, GUESSING] = _compute_beta_terms(items[:, GUESSING], prior)
        return _PriorTerms(*terms)


def compute_pass_probabilities(items: Array, abilities: Array) -> Array:
    """Return P(answer ≥ grade) for grades from 1, as (abilities, items, thresholds)."""
    upper_tails, lower_tails = compute_logistic_tails(items, abilities)
    return upper_tails + items[:, GUESSING, None] * lower_tails


def compute_logistic_tails(items: Array, abilities: Array) -> tuple[Array, Array]:
    """Return the pass and fail probabilities without guessing, each to full relative precision."""
    logits = abilities[:, None, None] * items[:, DISCRIMINATION, None] + items[:, INTERCEPTS]
    odds = np.exp(logits.clip(-_MAX_LOGIT, _MAX_LOGIT))
    lower_tails = 1 / (1 + odds)
    return odds * lower_tails, lower_tails


def compute_grade_probabilities(items: Array, grid: Array) -> Array:
    """Return the probability of each answer, as (nodes, items, grades).

    σ(x) - σ(y) is computed as σ(x) σ(-y) (1 - exp(y - x)), which has no cancellation.
    """
    upper_tails, lower_tails = compute_logistic_tails(items, grid)
    guessing = items[:, GUESSING, None]
    intercepts = items[:, INTERCEPTS]
    probabilities = np.empty((len(grid), len(items), intercepts.shape[1] + 1))
    probabilities[:, :, 0] = (1 - guessing[:, 0]) * lower_tails[:, :, 0]
    probabilities[:, :, 1:] = upper_tails + guessing * lower_tails
    intercept_steps = intercepts[:, 1:] - intercepts[:, :-1]
    probabilities[:, :, 1:-1] *= lower_tails[:, :, 1:] * -np.expm1(intercept_steps)
    return np.maximum(probabilities, _MIN_GRADE_PROBABILITY)


def _compute_jacobian(items: Array, grid: Array) -> Array:
    """Return the derivatives of the grade probabilities, as (nodes, items, p, grades)."""
    upper_tails, lower_tails = compute_logistic_tails(items, grid)
    slopes = ((1 - items[:, GUESSING, None]) * upper_tails * lower_tails)[:, :, None, :]
    by_discrimination = grid[:, None, None, None] * slopes
    by_intercept = np.eye(slopes.shape[3]) * slopes
    by_guessing = lower_tails[:, :, None, :]
    cumulative = np.concatenate([by_discrimination, by_intercept, by_guessing], axis=2)
    # From "this grade or higher", which starts at grade 1, to "this grade".
    jacobian = np.zeros((*cumulative.shape[:-1], cumulative.shape[-1] + 1))
    jacobian[..., 1:] = cumulative
    jacobian[..., :-1] -= cumulative
    return jacobian


def _compute_normal_terms(values: Array, mean: float, deviation: float) -> _PriorTerms:
    z = (values - mean) / deviation
    return _PriorTerms(-0.5 * z * z, -z / deviation, np.full(z.shape, deviation**-2.0))


def _compute_beta_terms(values: Array, shapes: tuple[float, float]) -> _PriorTerms:
    pseudo_counts = np.array(shapes)[:, None] - 1
    probabilities = np.maximum([values, 1 - values], _MIN_BETA_ARGUMENT)
    ratios = pseudo_counts / probabilities
    return _PriorTerms(
        log_density=(pseudo_counts * np.log(probabilities)).sum(axis=0),
        gradient=ratios[0] - ratios[1],
        information=(pseudo_counts / probabilities**2).sum(axis=0),
    )
