"""A coarse search among the optima of a factor model, which differ in their zero uniquenesses.

The best optimum can attract as few as one start in twenty, so many starts take Fisher scoring steps
together, with one stacked eigendecomposition for each step. The M step then refines the best few.

For a correlation matrix R and uniquenesses ψ, let Ψ^-½ R Ψ^-½ have the eigenvalues γ. With the best
loadings, the factors absorb the leading γ above 1, and the discrepancy log det Σ + trace(Σ⁻¹ R) is
Σ log ψ + Σ_absorbed (1 + log γ) + Σ_others γ (Jöreskog, 1967).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array

#: The limits on the number of starts in a batch.
_MIN_START_COUNT = 3
_MAX_START_COUNT = 96
#: Within those, starts × width² is at most this. The time of a step is about proportional to it.
_WORK_BUDGET = 60_000
#: A random start's unique standard deviation is at least this fraction of the column's total.
_MIN_INITIAL_DEVIATION = 0.02
#: The most scoring steps. A start that needs more is on a ridge, and is ranked where it stops.
_MAX_STEP_COUNT = 40
#: A start has converged when a step lowers its discrepancy by less than this.
_TOLERANCE = 1e-6
#: A start is dropped if it trails the best by this many times the decrease of its last step.
_PRUNING_FACTOR = 100
#: Levenberg-Marquardt damping, relative to the diagonal of the information matrix.
_INITIAL_DAMPING = 0.1
_MIN_DAMPING = 1e-3
_DAMPING_FACTOR = 4
#: A step lowers a uniqueness to no less than this fraction of its value.
_MIN_STEP_RATIO = 0.1
#: Two results are one optimum if no standardized uniqueness differs by this much.
_DISTINCT_UNIQUENESS = 0.05
#: A standardized uniqueness below this is a Heywood case.
_HEYWOOD_UNIQUENESS = 1e-3
#: Added to the diagonal of R, which is singular if there are fewer rows than columns.
_RIDGE = 1e-6


class _Evaluation(NamedTuple):
    """The discrepancies (r,) of r starts, and their derivatives in log ψ: (r, d), (r, d, d)."""

    discrepancies: Array
    gradients: Array
    informations: Array


@dataclass(frozen=True)
class UniquenessScreen:
    """The search for one `covariance` (d, d). Uniquenesses are in its units, above `floors`."""

    covariance: Array
    factor_count: int
    floors: Array

    @property
    def _variances(self) -> Array:
        return np.maximum(self.covariance.diagonal(), self.floors)

    @property
    def _batch_size(self) -> int:
        affordable_count = _WORK_BUDGET // self.covariance.size
        return min(max(affordable_count, _MIN_START_COUNT), _MAX_START_COUNT)

    def screen_random_starts(self, rng: np.random.Generator) -> list[Array]:
        """Return the distinct results, the best first, of one standard and many random starts."""
        shape = (self._batch_size, len(self.floors))
        starts = rng.uniform(_MIN_INITIAL_DEVIATION, 1, shape) ** 2
        starts[0] = self._compute_standard_start()
        return self._screen_starts(starts)

    def screen_heywood_moves(self, uniquenesses: Array) -> list[Array]:
        """Return the distinct results, the best first, of changing which `uniquenesses` are zero.

        A move releases one or all of the zeros, and sets another uniqueness to zero or none.
        """
        fractions = uniquenesses / self._variances
        is_zero = fractions < _HEYWOOD_UNIQUENESS
        indicators = np.eye(len(fractions), dtype=bool)
        releases = np.unique(np.vstack([is_zero, indicators[is_zero]]), axis=0)[::-1]
        released = np.where(releases, self._compute_standard_start(), fractions)
        candidates = [index for index in np.argsort(fractions) if not is_zero[index]]
        exchanged = np.where(indicators[candidates[: self._batch_size]], 0.0, released[:, None])
        starts = np.vstack([released, *exchanged])[: self._batch_size]
        results = self._screen_starts(starts)
        return [result for result in results if self._are_distinct(result, uniquenesses)]

    def _compute_correlation(self) -> Array:
        deviations = np.sqrt(self._variances)
        return self.covariance / deviations / deviations[:, None]

    def _compute_standard_start(self) -> Array:
        """Return Jöreskog's start: part of each column's variance given the other columns."""
        width = len(self.floors)
        precision = np.linalg.inv(self._compute_correlation() + _RIDGE * np.eye(width))
        return (1 - 0.5 * self.factor_count / width) / precision.diagonal()

    def _are_distinct(self, first: Array, second: Array) -> bool:
        return bool((np.abs(first - second) > _DISTINCT_UNIQUENESS * self._variances).any())

    def _screen_starts(self, starts: Array) -> list[Array]:
        fractions, discrepancies = _minimize_discrepancies(
            self._compute_correlation(), self.factor_count, starts, self.floors / self._variances
        )
        results: list[Array] = []
        for uniquenesses in fractions[np.argsort(discrepancies)] * self._variances:
            if all(self._are_distinct(uniquenesses, result) for result in results):
                results.append(uniquenesses)
        return results


def _minimize_discrepancies(
    correlation: Array, factor_count: int, starts: Array, floors: Array
) -> tuple[Array, Array]:
    """Return the uniquenesses (r, d) that damped scoring reaches, and their discrepancies (r,)."""
    uniquenesses = np.maximum(starts, floors)
    accepted = _evaluate_discrepancies(correlation, factor_count, uniquenesses)
    dampings = np.full(len(starts), _INITIAL_DAMPING)
    active = np.arange(len(starts))
    for _ in range(_MAX_STEP_COUNT):
        ratios = _compute_step_ratios(
            accepted.gradients[active], accepted.informations[active], dampings[active]
        )
        trials = np.clip(uniquenesses[active] * ratios, floors, 1.0)
        evaluation = _evaluate_discrepancies(correlation, factor_count, trials)
        decreases = accepted.discrepancies[active] - evaluation.discrepancies
        is_better = decreases > 0
        for stored, new in zip((uniquenesses, *accepted), (trials, *evaluation), strict=True):
            stored[active[is_better]] = new[is_better]
        factors = np.where(is_better, 1 / _DAMPING_FACTOR, _DAMPING_FACTOR**2)
        dampings[active] = np.maximum(dampings[active] * factors, _MIN_DAMPING)

        deficits = accepted.discrepancies[active] - accepted.discrepancies.min()
        active = active[np.abs(decreases) > np.maximum(_TOLERANCE, deficits / _PRUNING_FACTOR)]
        if not len(active):
            break
    return uniquenesses, accepted.discrepancies


def _evaluate_discrepancies(
    correlation: Array, factor_count: int, uniquenesses: Array
) -> _Evaluation:
    deviations = np.sqrt(uniquenesses)
    eigenvalues, axes = np.linalg.eigh(correlation / deviations[:, None] / deviations[:, :, None])
    is_absorbed = eigenvalues > 1
    is_absorbed[:, :-factor_count] = False
    terms = np.where(is_absorbed, 1 + np.log(np.maximum(eigenvalues, 1)), eigenvalues)
    residual_axes = axes * ~is_absorbed[:, None]
    return _Evaluation(
        discrepancies=(np.log(uniquenesses) + terms).sum(axis=1),
        gradients=np.matvec(residual_axes**2, 1 - eigenvalues),
        informations=(residual_axes @ residual_axes.mT) ** 2,
    )


def _compute_step_ratios(gradients: Array, informations: Array, dampings: Array) -> Array:
    """Return the ratios (r, d) of the next uniquenesses to the current ones."""
    diagonals = np.maximum(informations.diagonal(axis1=1, axis2=2), np.finfo(float).tiny)
    # A uniqueness whose own step would pass zero is decoupled, as in a projected Newton method.
    is_free = gradients < diagonals * (1 + dampings[:, None])
    scales = np.where(is_free, 1 / np.sqrt(diagonals), 0.0)
    matrices = informations * scales[:, None] * scales[:, :, None]
    matrices += dampings[:, None, None] * np.eye(gradients.shape[1])
    steps = scales * np.linalg.solve(matrices, (scales * gradients)[..., None])[..., 0]
    return np.maximum(np.where(is_free, 1 - steps, 0.0), _MIN_STEP_RATIO)
