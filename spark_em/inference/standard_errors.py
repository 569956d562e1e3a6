"""Standard errors from the observed information, for any model.

The parameter space supplies a well-scaled basis of feasible directions. The objective's Hessian in
that basis comes from central differences, all evaluated in one shared pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block
from spark_em.core.capabilities import DerivedEstimates, ExactErrors
from spark_em.core.errors import DataError, SettingError
from spark_em.core.findings import Finding, mask_undefined_errors
from spark_em.core.records import Params, Statistics
from spark_em.fitting.passes import Evaluator
from spark_em.fitting.strategies import BlockScorer
from spark_em.kernels.finite_differences import (
    STEP_SIZE,
    assemble_quadratic_form,
    build_central_stencil,
    build_hessian_stencil,
    estimate_hessian,
    list_pair_sums,
)
from spark_em.optimizers.problem import Point, Problem

#: Each parameter costs two E steps, and the information matrix is dense.
MAX_PARAMETERS = 2000
#: A bounded value is taken to lie on its bound if doubling it would cost fewer nats than this.
_MIN_INFORMATION = 1e-3
#: Projection preserves a feasible direction (1) and halves one that crosses a boundary (0.5).
_MIN_PRESERVED_FRACTION = 0.75
#: In nats per row. A smaller curvature term of the constraints is rounding error.
_MIN_CONSTRAINT_CURVATURE = 1e-9
#: The step for each row's score. It is short, so that few rows have a kink within it.
_SCORE_STEP_SIZE = 1e-6
#: Bounds the matrix of scores, which has this many values for each parameter.
_SCORE_BATCH_ROW_COUNT = 4096

_BOUNDARY_MESSAGE = (
    "standard errors are not defined here: the fit lies on the boundary of the parameter space, as "
    "when a component has collapsed or a column is a linear combination of the others"
)


@dataclass(frozen=True)
class _TangentBasis:
    """The directions in which the free parameters can move.

    Attributes:
        directions: An array of (m, p), for m free parameters and p flattened values.
        is_constrained: Whether a direction's parameter is restricted to a submanifold.
        is_bounded: Whether its parameter can lie on a bound.
    """

    directions: Array
    is_constrained: Mask
    is_bounded: Mask


def compute_standard_errors(
    evaluator: Evaluator, problem: Problem, params: Params, findings: Sequence[Finding]
) -> Params:
    """Return standard errors in the public shapes.

    They are NaN where one of `findings` says so, and otherwise zero if fixed or on a bound.
    """
    require_information(findings)
    if problem.is_variational:
        raise SettingError("a variational fit has no observed information; use bootstrap()")
    if problem.parameter_count > MAX_PARAMETERS:
        raise DataError(
            f"standard errors are limited to {MAX_PARAMETERS:,} parameters and this fit has "
            f"{problem.parameter_count:,}; use bootstrap()"
        )
    model = problem.model
    try:
        factor = _compute_covariance_factor(evaluator, problem, params)
    except DataError as error:
        causes = [finding.message for finding in findings if finding.undefined_errors]
        raise DataError("; ".join([str(error), *causes])) from None
    errors = problem.space.to_public(params.unflatten(np.linalg.norm(factor, axis=0)))
    if isinstance(model, DerivedEstimates):
        errors = errors.replace(**_compute_derived_errors(model, params, factor))
    if isinstance(model, ExactErrors):
        errors = errors.replace(**model.compute_exact_errors(params))
    return mask_undefined_errors(errors, findings)


def require_information(findings: Sequence[Finding]) -> None:
    """Raise a DataError if one of `findings` implies that no standard error exists."""
    for finding in findings:
        if not finding.has_information:
            raise DataError(f"standard errors are not defined here: {finding.message}")


def _compute_covariance_factor(evaluator: Evaluator, problem: Problem, params: Params) -> Array:
    """Return R such that RᵀR is the covariance of the flattened estimates."""
    basis = _build_tangent_basis(problem, params)
    if not len(basis.directions):
        return np.zeros((0, len(params.flatten())))
    if not problem.options.is_smooth:
        hessian = _estimate_hessian_from_scores(evaluator, problem, params, basis.directions)
    elif problem.has_gradient:
        hessian = _estimate_hessian_from_gradients(evaluator, problem, params, basis)
    else:
        hessian = _estimate_hessian_from_objectives(evaluator, problem, params, basis.directions)

    information = -(hessian + hessian.T) / 2
    is_interior = ~(basis.is_bounded & (np.abs(information.diagonal()) < _MIN_INFORMATION))
    try:
        cholesky_factor = np.linalg.cholesky(information[np.ix_(is_interior, is_interior)])
    except np.linalg.LinAlgError:
        raise DataError(
            "standard errors are not defined here: the likelihood is flat, or not at a maximum, in "
            "some direction. Check that the fit converged and that the model is identified; one "
            "with redundant components or states is not"
        ) from None
    return np.linalg.solve(cholesky_factor, basis.directions[is_interior])


def _compute_derived_errors(
    model: DerivedEstimates, params: Params, covariance_factor: Array
) -> dict[str, Array]:
    """Return the standard errors of the derived estimates, by the delta method."""
    estimates = model.compute_derived_estimates(params)
    if not estimates:
        return {}
    variances = {name: np.zeros(np.shape(value)) for name, value in estimates.items()}
    center = params.flatten()
    for direction in covariance_factor:
        forward, backward = (
            model.compute_derived_estimates(params.unflatten(center + offset))
            for offset in build_central_stencil([direction])
        )
        for name in variances:
            variances[name] += ((forward[name] - backward[name]) / (2 * STEP_SIZE)) ** 2
    return {name: np.sqrt(variance) for name, variance in variances.items()}


def _build_tangent_basis(problem: Problem, params: Params) -> _TangentBasis:
    zero = params.unflatten(np.zeros(len(params.flatten())))
    free_counts = problem.space.count_free_parameters()
    directions: list[Array] = []
    is_constrained: list[bool] = []
    is_bounded: list[bool] = []
    for name, basis in problem.space.compute_tangent_basis(params).items():
        count = min(free_counts[name], len(basis))
        if count == 0:
            continue
        ambient = np.array([zero.replace(**{name: direction}).flatten() for direction in basis])
        directions.extend(_select_feasible_directions(problem, params, ambient, count))
        is_constrained += [count < len(basis)] * count
        is_bounded += [problem.space[name].is_bounded] * count
    return _TangentBasis(
        np.array(directions), np.array(is_constrained, bool), np.array(is_bounded, bool)
    )


def _select_feasible_directions(
    problem: Problem, params: Params, ambient: Array, count: int
) -> Array:
    """Return `count` combinations of the `ambient` directions that projection preserves."""
    ends = _move_to_offsets(problem, params, build_central_stencil(ambient))
    vectors = np.array([end.flatten() for end in ends])
    chords = vectors[0::2] - vectors[1::2]
    scales = np.abs(ambient).max(axis=0)
    scales[scales == 0] = 1.0
    # Express each projected direction as a combination of all ambient directions.
    coefficients = np.linalg.lstsq((ambient / scales).T, (chords / scales).T, rcond=None)[0]
    combinations, singular_values, _ = np.linalg.svd(coefficients / (2 * STEP_SIZE))
    if singular_values[count - 1] < _MIN_PRESERVED_FRACTION:
        raise DataError(_BOUNDARY_MESSAGE)
    return ambient if count == len(ambient) else combinations[:, :count].T @ ambient


def _move_to_offsets(problem: Problem, params: Params, offsets: Sequence[Array]) -> list[Params]:
    """Return the projection of `params` plus each offset, or raise if any is infeasible."""
    all_params = []
    for offset in offsets:
        if (moved := problem.move_params(params, offset)) is None:
            raise DataError(_BOUNDARY_MESSAGE)
        all_params.append(moved)
    return all_params


def _estimate_hessian_from_gradients(
    evaluator: Evaluator, problem: Problem, params: Params, basis: _TangentBasis
) -> Array:
    stencil = _move_to_offsets(problem, params, build_central_stencil(basis.directions))
    center, *points = evaluator.evaluate_points(problem, [params, *stencil])
    gradients = np.array([point.gradient for point in points])
    hessian = (gradients[0::2] - gradients[1::2]) @ basis.directions.T / (2 * STEP_SIZE)

    indices = np.flatnonzero(basis.is_constrained)
    if len(indices):
        constrained = basis.directions[indices]
        # One generic direction shows whether the constraints are curved at all.
        probe = np.cos(indices) @ constrained / len(indices)
        if abs(_compute_constraint_curvature(center, probe)) > _MIN_CONSTRAINT_CURVATURE:
            curvatures = [
                _compute_constraint_curvature(center, direction)
                for direction in list_pair_sums(constrained)
            ]
            hessian[np.ix_(indices, indices)] += assemble_quadratic_form(curvatures, len(indices))
    return hessian * problem.weight


def _compute_constraint_curvature(center: Point, direction: Array) -> float:
    """Return the gradient times the second derivative of the projected path along `direction`.

    At an optimum on a curved submanifold the gradient is not zero, so this is part of the Hessian.
    """
    offsets = build_central_stencil([direction])
    forward, backward = _move_to_offsets(center.problem, center.params, offsets)
    second_difference = forward.flatten() + backward.flatten() - 2 * center.vector
    return float(center.gradient @ second_difference) / STEP_SIZE**2


def _estimate_hessian_from_objectives(
    evaluator: Evaluator, problem: Problem, params: Params, directions: Array
) -> Array:
    stencil = _move_to_offsets(problem, params, build_hessian_stencil(directions))
    center, *points = evaluator.evaluate_points(problem, [params, *stencil])
    objectives = np.array([point.objective for point in points])
    return estimate_hessian(objectives, center.objective, len(directions))


def _estimate_hessian_from_scores(
    evaluator: Evaluator, problem: Problem, params: Params, directions: Array
) -> Array:
    """Return minus the sum of the rows' outer products of scores, which exists despite kinks."""
    offsets = build_central_stencil(directions, _SCORE_STEP_SIZE)
    stencil = _move_to_offsets(problem, params, offsets)
    scorers = evaluator.link_scorers([(problem.model, end) for end in stencil])
    products = evaluator.backend.aggregate(_ScoreProductTask(scorers, stencil)).products
    return -products / (2 * _SCORE_STEP_SIZE) ** 2


@dataclass(frozen=True)
class _ScoreProductTask:
    """Sums the outer products of each row's differences in log density across a central stencil."""

    scorers: Sequence[BlockScorer]
    stencil: Sequence[Params]

    def __call__(self, block: Block) -> Statistics:
        forward_indices = range(0, len(self.stencil), 2)
        products = np.zeros((len(forward_indices), len(forward_indices)))
        for rows in block.split_rows(_SCORE_BATCH_ROW_COUNT):
            differences = np.array(
                [
                    self._score_rows(index, rows) - self._score_rows(index + 1, rows)
                    for index in forward_indices
                ]
            )
            products += (differences * rows.flatten_steps().weights) @ differences.T
        return Statistics(products=products)

    def _score_rows(self, index: int, rows: Block) -> Array:
        return self.scorers[index].score(self.stencil[index], rows, ["log_density"])["log_density"]
