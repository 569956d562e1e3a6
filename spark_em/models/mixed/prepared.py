"""The E and M steps of the linear mixed model, on the cross-products of its rows.

β maximizes the likelihood itself, by generalized least squares, as in ECME; under REML it is
integrated out. The variances take the PX-EM step of Liu, Rubin and Wu (1998): b = Λu, where y is
regressed on Zu for Λ, and u has a free covariance. Unlike the EM step, that one approaches a
variance of zero at a linear rate.

The statistics, with Λ of all terms flattened in one vector:

    coefficients: the best β for the current variances.
    quadratic, linear, constant: the fields of `equations.ResidualForm`.
    latent_covariances: each term's estimate of the covariance of u, divided by σ².
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import EMPTY_BLOCK, Block
from spark_em.core.errors import DataError, SettingError
from spark_em.core.findings import Finding
from spark_em.core.messages import format_count, format_names
from spark_em.core.model import FitContext, FitOptions, PreparedModel
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.families.least_squares import solve_normal_equations
from spark_em.models.mixed.bound import BoundMixedModel
from spark_em.models.mixed.centering import find_centering
from spark_em.models.mixed.cross_products import CrossProductTask
from spark_em.models.mixed.equations import Equations, Factorization, TermGroups, build_equations
from spark_em.models.mixed.initialization import generate_relative_factors
from spark_em.models.mixed.random_terms import RandomTerm
from spark_em.models.mixed.space import PreparedMixedSpace

#: Steps read no rows, so they are cheap enough to converge to this many nats on data of any size.
_MAX_TOLERANCE = 1e-5
#: The floor of σ² as a fraction of the mean square in the cross-products, which resolve no less.
_MIN_RESIDUAL_FRACTION = 1e-11
#: Its floor as a fraction of the response's mean square: rounding errors of about 10 epsilons.
_MIN_RESPONSE_FRACTION = 1e-29
#: An estimate of σ² within this factor of its floor is taken to be zero.
_VANISHED_RESIDUAL_FACTOR = 10
#: Residuals below this fraction of the response's mean square are rounding errors: (1e-13)².
_EXACT_FIT_FRACTION = 1e-26
#: Scaled effects are collinear if the eigenvalue of their mean square is below this.
_COLLINEARITY_TOLERANCE = 1e-12
#: The rounding error of the log-likelihood, in nats per unit of weight.
_LIKELIHOOD_ROUNDING = 1e-13


class _GlsSolution(NamedTuple):
    """The generalized least squares estimate for given variances.

    Attributes:
        border_vector: (-β, 1), with β for centered predictors and relative to the reference.
        border_covariance: The covariance of that vector, divided by σ².
    """

    factorization: Factorization
    border_vector: Array
    border_covariance: Array


@dataclass(frozen=True, eq=False)
class PreparedMixedModel(BoundMixedModel, PreparedModel):
    """A mixed model with the cross-products of its data.

    Attributes:
        reference_coefficients: A least squares estimate. The cross-products are of its residuals.
        reference_variance: The mean square of those residuals.
        min_variance: The floor of σ².
        fixed_names: The parameters that are not estimated.
    """

    equations: Equations
    space: PreparedMixedSpace
    reference_coefficients: Array
    reference_variance: float
    min_variance: float
    fixed_names: frozenset[str]

    @property
    def fit_options(self) -> FitOptions:
        return FitOptions(max_tolerance=_MAX_TOLERANCE)

    @property
    def _centered_term(self) -> RandomTerm | None:
        """The term of `centering`. Its effects are nearly observed, so it takes plain EM steps."""
        centers = self.equations.centers
        return None if centers is None else self.terms[centers.term_index]

    def constraints(self, width: int) -> PreparedMixedSpace:
        return self.space

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        """Yield an equal division of the variance among the terms and the residual, then others."""
        is_varied = [
            term.factor_name not in initial_params and term is not self._centered_term
            for term in self.terms
        ]
        for relative_factors in generate_relative_factors(
            self.terms, self.equations, is_varied, self.reml, rng
        ):
            total_ratio = 1 + sum((factor**2).sum() for factor in relative_factors)
            variance = self.reference_variance / total_ratio
            factors = {
                term.factor_name: term.inverse_scaling @ factor * math.sqrt(variance)
                for term, factor in zip(self.terms, relative_factors, strict=True)
            }
            yield Params(
                coefficients=self.reference_coefficients, **factors, residual_variance=variance
            )

    def e_step(self, params: Params, block: Block) -> Statistics:
        """Return the statistics and the likelihood at the best β for the variances in `params`."""
        solution = self._solve_gls(params)
        log_likelihood = self._compute_log_likelihood(solution, params.residual_variance)
        vector = solution.border_vector
        changes = self.design.uncenter_coefficients(-vector[None, :-1])[0]
        border_moments = np.outer(vector, vector) / params.residual_variance
        if self.reml:
            border_moments += solution.border_covariance
        moments = self.equations.compute_moments(solution.factorization, border_moments)
        residual_form = self.equations.compute_residual_form(moments, border_moments)
        factors = self._compute_relative_factors(params)
        self.equations.uncenter_moments(moments, factors, border_moments)
        latent_covariances = self.equations.compute_latent_covariances(moments)
        return Statistics(
            log_likelihood=log_likelihood,
            coefficients=self.reference_coefficients + changes,
            **residual_form._asdict(),
            latent_covariances=np.concatenate(latent_covariances, axis=None),
        )

    def m_step(self, stats: Statistics, params: Params) -> Params:
        expansion = np.concatenate(self._compute_relative_factors(params), axis=None)
        masks = [
            term.covariance_mask
            & (term.factor_name not in self.fixed_names and term is not self._centered_term)
            for term in self.terms
        ]
        is_free = np.concatenate(masks, axis=None)
        if is_free.any():
            half_gradient = (stats.quadratic @ expansion + stats.linear)[is_free]
            gram = stats.quadratic[np.ix_(is_free, is_free)]
            expansion[is_free] -= solve_normal_equations(gram[None], half_gradient[None])[0]

        factors = {}
        for term, matrix, latent_covariance in zip(
            self.terms,
            self._split_by_term(expansion),
            self._split_by_term(stats.latent_covariances),
            strict=True,
        ):
            latent_factor = term.compute_square_root(params.residual_variance * latent_covariance)
            factors[term.factor_name] = term.inverse_scaling @ matrix @ latent_factor

        variance_ratio = _evaluate_residual_form(stats, expansion) / self.equations.total_weight
        variance = max(params.residual_variance * variance_ratio, self.min_variance)
        return Params(coefficients=stats.coefficients, **factors, residual_variance=variance)

    def gradient(self, stats: Statistics, params: Params) -> Params:
        """Return the gradient of the likelihood profiled over β, so that for β it is zero."""
        variance = params.residual_variance
        expansion = np.concatenate(self._compute_relative_factors(params), axis=None)
        scaled_gradient = -(stats.quadratic @ expansion + stats.linear) / math.sqrt(variance)
        matrices = self._split_by_term(scaled_gradient)
        if (centers := self.equations.centers) is not None:
            index = centers.term_index
            term = self.terms[index]
            covariance = self._split_by_term(stats.latent_covariances)[index]
            scatter = len(centers.coefficients) * (covariance - np.eye(term.effect_count))
            matrices[index] = np.linalg.solve((term.scaling @ params[term.factor_name]).T, scatter)
        factor_gradients = {
            term.factor_name: np.where(term.covariance_mask, term.scaling.T @ matrix, 0.0)
            for term, matrix in zip(self.terms, matrices, strict=True)
        }
        excess = _evaluate_residual_form(stats, expansion) - self.equations.total_weight
        return Params(
            coefficients=np.zeros_like(self.reference_coefficients),
            **factor_gradients,
            residual_variance=excess / (2 * variance),
        )

    def verify_estimate(self, params: Params) -> None:
        """Reject σ² = 0, unless the groups are related: a heritability of 1 is a valid estimate."""
        if self.kinship is not None or "residual_variance" in self.fixed_names:
            return
        if params.residual_variance < _VANISHED_RESIDUAL_FACTOR * self.min_variance:
            raise self._build_zero_residual_error()

    def _build_zero_residual_error(self) -> DataError:
        return DataError(
            f'the fixed and random effects fit "{self.design.state_column}" almost exactly, so '
            "residual_variance has no estimate above 0"
        )

    def report_findings(self, params: Params) -> list[Finding]:
        """Name each term whose covariance is on the boundary, where Wald errors do not apply."""
        findings = []
        derived_names = self.compute_derived_estimates(params).keys()
        for spectrum in self.space.compute_spectra(params):
            if not spectrum.has_negligible_deviation:
                continue
            term = spectrum.term
            effects = format_names(term.design.term_names)
            subject = effects if term.effect_count == 1 else f"a combination of {effects}"
            message = (
                f'singular fit: in the term "{term.name}", the variance of {subject} is zero or '
                "negligible, so its covariance has no standard errors"
            )
            names = [term.factor_name, term.covariance_name]
            names += derived_names & {"heritability"}
            findings.append(Finding("singular-fit", message, dict.fromkeys(names)))
        return findings

    def finalize_params(self, stats: Statistics, params: Params) -> tuple[Params, float]:
        """Round negligible variances to zero if that is no worse, and add the predicted effects."""
        tolerance = _LIKELIHOOD_ROUNDING * self.equations.total_weight
        for spectrum in self.space.compute_spectra(params):
            if spectrum.has_negligible_deviation and spectrum.term is not self._centered_term:
                trial_params = spectrum.replace_negligible_deviations(params, 0.0)
                trial_stats = self.e_step(trial_params, EMPTY_BLOCK)
                if trial_stats.log_likelihood > stats.log_likelihood - tolerance:
                    params = trial_params
                    stats = trial_stats
        params = params.replace(coefficients=stats.coefficients, **self._predict_effects(params))
        return params, float(self.e_step(params, EMPTY_BLOCK).log_likelihood)

    def compute_exact_errors(self, params: Params) -> dict[str, Array]:
        """Return errors given the variances. Those of the effects include the uncertainty of β."""
        factorization, _, border_covariance = self._solve_gls(params)
        if "coefficients" in self.fixed_names:
            border_covariance = np.zeros_like(border_covariance)
        moments = self.equations.compute_moments(factorization, border_covariance)
        factors = self._compute_relative_factors(params)
        self.equations.uncenter_moments(moments, factors, border_covariance)
        covariance = self.design.uncenter_coefficients(
            self.design.uncenter_coefficients(border_covariance[:-1, :-1]).T
        )
        variances = {"coefficients": covariance.diagonal()}
        for term, groups, factor in self._iterate_effect_maps(params):
            group_moments = self.equations.get_group_moments(moments, groups)
            variances[term.effects_name] = np.einsum("ac,mcd,ad->ma", factor, group_moments, factor)
            variances[term.groups_name] = np.zeros(groups.codes.T.shape)
        return {
            name: np.sqrt(params.residual_variance * variance)
            for name, variance in variances.items()
        }

    def _predict_effects(self, params: Params) -> dict[str, Array]:
        """Return each term's predicted effects (BLUPs) and the codes of its groups."""
        factorization, vector, _ = self._solve_gls(params)
        border_moments = np.outer(vector, vector)
        moments = self.equations.compute_moments(factorization, border_moments)
        factors = self._compute_relative_factors(params)
        self.equations.uncenter_moments(moments, factors, border_moments)
        predictions = {}
        for term, groups, factor in self._iterate_effect_maps(params):
            negated_effects = self.equations.get_response_moments(moments, groups) @ factor.T
            predictions[term.effects_name] = 0.0 - negated_effects  # Negation would give -0.0.
            predictions[term.groups_name] = groups.codes.T
        return predictions

    def _solve_gls(self, params: Params) -> _GlsSolution:
        try:
            factorization = self.equations.factorize_matrix(self._compute_relative_factors(params))
            inverse_cholesky = np.linalg.inv(np.linalg.cholesky(factorization.gls_gram[:-1, :-1]))
        except np.linalg.LinAlgError:
            raise self._build_zero_residual_error() from None
        covariance = np.pad(inverse_cholesky.T @ inverse_cholesky, (0, 1))
        vector = -covariance @ factorization.gls_gram[-1]
        if "coefficients" in self.fixed_names:
            difference = self.reference_coefficients - params.coefficients
            vector[:-1] = self.design.center_coefficients(difference[None])[0]
        vector[-1] = 1
        return _GlsSolution(factorization, vector, covariance)

    def _compute_log_likelihood(self, solution: _GlsSolution, variance: float) -> float:
        gls_gram = solution.factorization.gls_gram
        degrees_of_freedom = self.equations.total_weight
        if self.reml:
            degrees_of_freedom -= len(self.reference_coefficients)
        deviance = degrees_of_freedom * math.log(2 * math.pi * variance)
        deviance += solution.factorization.log_determinant
        deviance += float(solution.border_vector @ gls_gram @ solution.border_vector) / variance
        if self.reml:
            deviance += np.linalg.slogdet(gls_gram[:-1, :-1]).logabsdet
        return -deviance / 2

    def _compute_relative_factors(self, params: Params) -> list[Array]:
        """Return each term's Λ: its factor in scaled coordinates, divided by σ."""
        deviation = math.sqrt(params.residual_variance)
        return [term.scaling @ params[term.factor_name] / deviation for term in self.terms]

    def _iterate_effect_maps(
        self, params: Params
    ) -> Iterator[tuple[RandomTerm, TermGroups, Array]]:
        """Yield each term with its groups and the matrix that maps u to the user's effects."""
        factors = self._compute_relative_factors(params)
        term_groups = self.equations.term_groups
        for term, groups, factor in zip(self.terms, term_groups, factors, strict=True):
            yield term, groups, term.inverse_scaling @ factor

    def _split_by_term(self, vector: Array) -> list[Array]:
        """Return the (q, q) matrix of each term from their concatenated values."""
        matrices = []
        start = 0
        for term in self.terms:
            stop = start + term.covariance_mask.size
            matrices.append(vector[start:stop].reshape(term.covariance_mask.shape))
            start = stop
        return matrices


def prepare_mixed_model(model: BoundMixedModel, context: FitContext) -> PreparedMixedModel:
    """Reduce the data to its cross-products, in one pass or, with `centering`, two."""
    if model.reml and "coefficients" in context.fixed:
        raise SettingError("REML integrates the coefficients out, so they cannot be fixed")
    sample = context.sample
    recurrences = model.build_joint_design().learn_recurrences(context)
    design = model.design.prepare(context, recurrences)
    terms = [term.with_recurrences(recurrences).with_scaling(sample.rows) for term in model.terms]
    coefficient_count = len(design.term_names)

    gram = CrossProductTask(design, np.zeros(coefficient_count), [])(sample.rows).border_gram
    reference_coefficients = design.uncenter_coefficients(
        solve_normal_equations(gram[None, :-1, :-1], gram[None, -1, :-1])
    )[0]
    task = CrossProductTask(design, reference_coefficients, terms)
    result_bytes = _estimate_result_bytes(terms, len(gram))
    products = context.aggregate(task, result_bytes)
    reference_variance = products.border_gram[-1, -1] / products.total_weight
    mean_square = gram[-1, -1] / sample.total_weight
    if not reference_variance > _EXACT_FIT_FRACTION * mean_square:
        raise DataError(f'the fixed terms fit "{design.state_column}" exactly; no variance is left')

    independent_terms = [
        index
        for index, term in enumerate(terms)
        if term.name != model.related and term.factor_name not in context.fixed
    ]
    centers = None
    if (centering := find_centering(products, independent_terms)) is not None:
        centers, step = centering
        reference_coefficients += design.uncenter_coefficients(step[None])[0]
        task = CrossProductTask(design, reference_coefficients, terms, centers)
        products = context.aggregate(task, result_bytes)
    precisions = {}
    if model.kinship is not None and model.related is not None:
        precisions[model.related] = model.kinship.compute_precision()
    equations = build_equations(terms, products, precisions, centers)
    _require_identified(terms, equations, model.related, context.fixed)

    groups_per_row = {
        term.name: min(groups.group_count / equations.total_weight, 1)
        for term, groups in zip(terms, equations.term_groups, strict=True)
        if term.factor_name not in context.fixed
    }
    min_variance = max(
        _MIN_RESIDUAL_FRACTION * equations.border_gram[-1, -1] / equations.total_weight,
        _MIN_RESPONSE_FRACTION * mean_square,
    )
    if "residual_variance" in context.fixed:
        min_variance = 0.0
    return PreparedMixedModel(
        design=design,
        terms=terms,
        reml=model.reml,
        kinship=model.kinship,
        related=model.related,
        equations=equations,
        space=PreparedMixedSpace(coefficient_count, terms, groups_per_row, min_variance),
        reference_coefficients=reference_coefficients,
        reference_variance=reference_variance,
        min_variance=min_variance,
        fixed_names=frozenset(context.fixed),
    )


def _estimate_result_bytes(terms: Sequence[RandomTerm], border_size: int) -> int:
    """Return the size of the cross-products if every term had the most levels of any column."""
    level_count = max(len(field.levels) for term in terms for field in term.group_fields)
    # Two more values for each effect allow for the codes and for the products between terms.
    values_per_level = sum(
        term.effect_count * (term.effect_count + border_size + 2) for term in terms
    )
    return 8 * level_count * values_per_level


def _require_identified(
    terms: Sequence[RandomTerm],
    equations: Equations,
    related: str | None,
    fixed_names: Collection[str],
) -> None:
    """Raise a DataError if the data does not determine a free covariance."""
    total_weight = equations.total_weight
    for term, groups in zip(terms, equations.term_groups, strict=True):
        if term.factor_name in fixed_names:
            continue
        if groups.group_count < 2:
            raise DataError(f'"{term.name}" has a single group, so its variance has no estimate')
        is_independent_intercept = term.is_intercept_only and term.name != related
        has_group_per_row = groups.group_count >= total_weight > 1
        is_residual_free = "residual_variance" not in fixed_names
        if is_independent_intercept and has_group_per_row and is_residual_free:
            raise DataError(
                f'"{term.name}" has {format_count(groups.group_count, "group")} for rows of total '
                f"weight {total_weight:,.10g}, so its variance and the residual's are confounded"
            )
        gram = np.where(term.covariance_mask, groups.gram, 0.0)
        if np.linalg.eigvalsh(gram)[0] < _COLLINEARITY_TOLERANCE * total_weight:
            raise DataError(
                f'the effects {format_names(term.design.term_names)} of "{term.name}" are '
                "collinear: one is constant, or a linear combination of the others"
            )


def _evaluate_residual_form(stats: Statistics, expansion: Array) -> float:
    """Return the expected residual sum of squares over σ², for the flattened Λ `expansion`."""
    quadratic_part = expansion @ stats.quadratic @ expansion
    return float(quadratic_part + 2 * stats.linear @ expansion + stats.constant)
