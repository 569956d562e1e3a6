"""The design matrix of a regression, built one tile at a time.

With an intercept, the predictors are centered, so that one such as a timestamp loses no precision.
Coefficients are always those of the uncentered predictors, unless their name says otherwise.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block
from spark_em.core.design_state import DesignState
from spark_em.core.errors import DataError
from spark_em.core.messages import format_names
from spark_em.core.model import FitContext
from spark_em.core.probabilities import TINY
from spark_em.core.records import Statistics
from spark_em.core.validation import ValidationErrors
from spark_em.families.formulas.expressions import Expression, Recurrences
from spark_em.families.formulas.polynomials import learn_recurrence
from spark_em.families.least_squares import (
    SINGULAR_EIGENVALUE,
    add_gram_matrices,
    compute_gram_matrix,
    find_aliased_columns,
    scale_to_unit_diagonal,
    solve_normal_equations,
)
from spark_em.kernels.products import apply_affine
from spark_em.kernels.whitening import compute_whitening

#: Each task returns a Gram matrix for each component, of 32 MB at this size.
MAX_TERMS = 2000
#: A larger value counts as infinite, so that sums of squares cannot overflow.
_MAX_MAGNITUDE = 1e100
#: Bounds the memory of a design matrix, which may be much wider than its block.
_GRAM_TILE_ROWS = 2048


class Indicator(NamedTuple):
    """1 if the categorical value at `value_index` of a row has this `code`, and otherwise 0."""

    value_index: int
    code: int


type Factor = Expression | Indicator


@dataclass(frozen=True, eq=False)
class Design:
    """A formula with its levels fixed, as plain values that executors can evaluate.

    Attributes:
        term_names: The name of each of the p coefficients.
        term_factors: The factors whose product is each term. The intercept has none.
        numeric_indices: The index of each numeric column among a row's values.
        predictor_indices: The same for each predictor, numeric or categorical.
        response: The left side of the formula, if it has one.
        offsets: The terms whose coefficient is 1.
        state: What the formula has learned from the training rows; None before a fit.
        center: What is subtracted from each term, (p,); None if the terms are not centered.
    """

    term_names: tuple[str, ...]
    term_factors: tuple[tuple[Factor, ...], ...]
    numeric_indices: Mapping[str, int]
    predictor_indices: Mapping[str, int]
    response: Expression | None
    offsets: tuple[Expression, ...] = ()
    state: DesignState | None = None
    center: Array | None = None

    @property
    def state_column(self) -> str:
        """The column whose field stores `state`: the response or, without one, its first bound."""
        return self.response.columns[0] if self.response else next(iter(self.numeric_indices))

    @property
    def states(self) -> dict[str, DesignState]:
        """See `Conditioning.design_states`. It is empty if the formula has learned nothing."""
        if self.state is None or not (self.state.recurrences or self.state.aliased_terms):
            return {}
        return {self.state_column: self.state}

    @property
    def recurrences(self) -> Recurrences:
        return {} if self.state is None else self.state.recurrences

    @functools.cached_property
    def expressions(self) -> list[Expression]:
        """The distinct numeric factors, offsets and response."""
        factors = itertools.chain(*self.term_factors, self.offsets, [self.response])
        return [factor for factor in dict.fromkeys(factors) if isinstance(factor, Expression)]

    def with_state(self, state: DesignState | None) -> Design:
        """Return this design, which must have all the formula's terms, without the aliased ones."""
        if state is None:
            return self
        self._validate_state(state)
        is_kept = [index not in state.aliased_terms for index in range(len(self.term_names))]
        return replace(
            self,
            term_names=tuple(itertools.compress(self.term_names, is_kept)),
            term_factors=tuple(itertools.compress(self.term_factors, is_kept)),
            state=state,
            center=None if self.center is None else self.center[is_kept],
        )

    def with_recurrences(self, recurrences: Recurrences) -> Design:
        return replace(self, state=DesignState(recurrences, {}))

    def compute_offsets(self, values: Array) -> Array | float:
        return sum((self._evaluate_expression(offset, values) for offset in self.offsets), 0.0)

    def compute_responses(self, values: Array) -> Array:
        assert self.response is not None
        return self._evaluate_expression(self.response, values)

    def set_responses(self, values: Array, responses: Array) -> None:
        """Write `responses` to their column of `values`, inverting the formula's transform."""
        assert self.response is not None
        values[self.numeric_indices[self.response.columns[0]]] = self.response.invert(responses)

    def build_matrix(self, values: Array) -> Array:
        """Return the centered design matrix, (p, n)."""
        matrix = np.empty((len(self.term_names), values.shape[1]))
        for term, factors in zip(matrix, self.term_factors, strict=True):
            term[:] = self._evaluate_factor(factors[0], values) if factors else 1.0
            for factor in factors[1:]:
                term *= self._evaluate_factor(factor, values)
        if self.center is not None:
            matrix -= self.center[:, None]
        return matrix

    def compute_means(self, coefficients: Array, matrix: Array, values: Array) -> Array:
        """Return the means (k, n), for `coefficients` (k, p) and `build_matrix(values)`."""
        means = np.empty((len(coefficients), matrix.shape[1]))
        apply_affine(matrix, self.center_coefficients(coefficients), np.zeros(len(means)), means)
        if self.offsets:
            means += self.compute_offsets(values)
        return means

    def center_coefficients(self, coefficients: Array) -> Array:
        """Return the coefficients (k, p) that give the same means with the centered terms."""
        return self._shift_intercepts(coefficients, 1)

    def uncenter_coefficients(self, centered_coefficients: Array) -> Array:
        """Invert `center_coefficients`. Both are linear, so they also apply to changes."""
        return self._shift_intercepts(centered_coefficients, -1)

    def uncenter_gradients(self, gradients: Array) -> Array:
        """Convert gradients (k, p) in the centered coefficients to those in the uncentered."""
        return gradients if self.center is None else gradients + gradients[:, :1] * self.center

    def compute_directions(self, rows: Block) -> Array:
        """Return p changes (p, p) of the coefficients that each move a typical mean by one."""
        gram, norms = scale_to_unit_diagonal(self._compute_gram(rows).gram / rows.weights.sum())
        whitening = compute_whitening(gram, SINGULAR_EIGENVALUE, singular_variance=1.0)
        return self.uncenter_coefficients(whitening / norms)

    def fit_least_squares(self, rows: Block, responses: Array) -> tuple[Array, float]:
        """Return the coefficients and the residual variance for `responses`, which may be NaN."""
        matrix = self.build_matrix(rows.values)
        weights = np.where(np.isnan(responses), 0.0, rows.weights)
        responses = np.nan_to_num(responses - self.compute_offsets(rows.values))
        gram = compute_gram_matrix(matrix, weights)
        centered = solve_normal_equations(gram[None], (matrix @ (weights * responses))[None])
        residuals = responses - centered[0] @ matrix
        variance = weights @ residuals**2 / max(weights.sum(), TINY)
        return self.uncenter_coefficients(centered)[0], variance

    def check(self, block: Block, errors: ValidationErrors) -> None:
        """Record missing predictors, and rows for which an expression is not finite."""
        if block.has_missing:
            predictors = block.values[list(self.predictor_indices.values())]
            hint = "a predictor cannot be missing; fill these in or filter them out"
            names = list(self.predictor_indices)
            errors.add_invalid_values(names, predictors, np.isnan(predictors), hint)
        for expression in self.expressions:
            calls = [call for call in expression.learned_calls if call.text not in self.recurrences]
            if calls:  # Before the fit, only the arguments of the innermost calls have values.
                arguments = (Expression(call.text, call.argument) for call in calls)
                checked = [argument for argument in arguments if not argument.learned_calls]
            else:
                checked = [expression]
            for part in checked:
                if not isinstance(part.tree, str):
                    self._check_expression(part, block.values, errors)

    def learn_recurrences(self, context: FitContext) -> Recurrences:
        """Return the recurrences of all `poly` and `scale` calls, reading the rows for new ones."""
        recurrences = dict(self.recurrences)
        for expression in self.expressions:
            for call in expression.learned_calls:
                if call.text not in recurrences:
                    compute_argument = functools.partial(
                        self.with_recurrences(recurrences)._evaluate_expression,
                        Expression(call.text, call.argument),
                    )
                    recurrences[call.text] = learn_recurrence(
                        call.text, call.degree, compute_argument, context
                    )
        if recurrences.keys() != self.recurrences.keys():
            context.aggregate(self.with_recurrences(recurrences)._find_errors).raise_if_any()
        return recurrences

    def prepare(
        self,
        context: FitContext,
        recurrences: Recurrences | None = None,
        compute_responses: Callable[[Array], Array] | None = None,
    ) -> Design:
        """Return the design with its state, centered on the sample's medians.

        Args:
            recurrences: By default, the result of `learn_recurrences`.
            compute_responses: Gives NaN for the rows that do not inform the coefficients.
        """
        design = self
        if self.state is None:
            design = self.with_recurrences(recurrences or self.learn_recurrences(context))
        rows = context.sample.rows
        has_intercept = not self.term_factors[0]
        if has_intercept:
            medians = np.sort(design.build_matrix(rows.values), axis=1)[:, len(rows) // 2]
            design = replace(design, center=np.append(0.0, medians[1:]))
        if "coefficients" in context.fixed:
            return design

        compute_gram = functools.partial(design._compute_gram, compute_responses=compute_responses)
        indices = find_aliased_columns(compute_gram(rows).gram)
        if indices and not context.sample.is_complete:
            indices = find_aliased_columns(context.aggregate(compute_gram).gram)
        aliased_terms = {index: self.term_names[index] for index in indices}
        if not aliased_terms:
            return design
        if self.state is not None or len(indices) == len(self.term_names):
            raise DataError(
                f"the terms {format_names(aliased_terms.values())} have no coefficients: in the "
                "rows with a response, each is zero or a linear combination of those before it"
            )
        return design.with_state(DesignState(design.recurrences, aliased_terms))

    def _validate_state(self, state: DesignState) -> None:
        """Raise a ValueError if a saved `state` is not of this formula."""
        if not state.aliased_terms.items() <= dict(enumerate(self.term_names)).items():
            raise ValueError(f'"design.aliased" does not match the terms {self.term_names}')
        for expression in self.expressions:
            for call in expression.learned_calls:
                centers, norms = state.recurrences.get(call.text, ((), ()))
                if (len(centers), len(norms)) != (call.degree, call.degree + 1) or min(norms) <= 0:
                    raise ValueError(f'"design.recurrences" has no valid entry for "{call.text}"')

    def _evaluate_factor(self, factor: Factor, values: Array) -> Array | Mask:
        if isinstance(factor, Indicator):
            return values[factor.value_index] == factor.code
        return self._evaluate_expression(factor, values)

    def _evaluate_expression(self, expression: Expression, values: Array) -> Array:
        if isinstance(expression.tree, str):
            return values[self.numeric_indices[expression.tree]]
        columns = {name: values[self.numeric_indices[name]] for name in expression.columns}
        return expression.evaluate(columns, self.recurrences)

    def _find_errors(self, block: Block) -> ValidationErrors:
        """Repeat `check`, which cannot evaluate a function of `scale` before the fit."""
        errors = ValidationErrors()
        self.check(block, errors)
        return errors

    def _check_expression(
        self, expression: Expression, values: Array, errors: ValidationErrors
    ) -> None:
        arguments = values[[self.numeric_indices[name] for name in expression.columns]]
        is_finite = np.abs(self._evaluate_expression(expression, values)) < _MAX_MAGNITUDE
        is_invalid = ~is_finite & ~np.isnan(arguments).any(axis=0)
        hint = f"there {expression.text} is not finite"
        errors.add_invalid_values(expression.columns, arguments, is_invalid[None], hint)

    def _shift_intercepts(self, coefficients: Array, sign: int) -> Array:
        shifted = coefficients.copy()
        if self.center is not None:
            shifted[:, 0] += sign * (coefficients @ self.center)
        return shifted

    def _compute_gram(
        self, block: Block, compute_responses: Callable[[Array], Array] | None = None
    ) -> Statistics:
        """Return `gram`, the weighted sum of x xᵀ over the rows that have a response."""
        gram = np.zeros((1, len(self.term_names), len(self.term_names)))
        if compute_responses is None and self.response is not None:
            compute_responses = self.compute_responses
        for tile in block.split_rows(_GRAM_TILE_ROWS):
            weights = np.array(tile.weights)
            if compute_responses is not None:
                weights[np.isnan(compute_responses(tile.values))] = 0.0
            add_gram_matrices(self.build_matrix(tile.values), weights[None], gram)
        return Statistics(gram=gram[0])
