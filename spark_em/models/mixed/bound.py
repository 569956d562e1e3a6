"""A mixed model that knows its columns: predictions, draws and derived estimates."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block
from spark_em.core.capabilities import Conditioning
from spark_em.core.errors import SettingError
from spark_em.core.model import FitContext, PreparedModel, ReducedModel
from spark_em.core.records import Params
from spark_em.core.tables import Table
from spark_em.core.validation import ValidationErrors
from spark_em.families.formulas.design import Design
from spark_em.models.mixed.group_index import GroupIndex
from spark_em.models.mixed.kinship import Kinship
from spark_em.models.mixed.random_terms import RandomTerm, concatenate_designs
from spark_em.models.mixed.space import MixedSpace
from spark_em.models.mixed.summary import build_summary_tables
lazy from spark_em.models.mixed.prepared import prepare_mixed_model

#: The outputs that need no response.
PREDICTOR_OUTPUTS = ("prediction", "population", "effects", "new_groups")


@dataclass(frozen=True, eq=False)
class BoundMixedModel(ReducedModel):
    """A mixed model with its design matrices.

    Attributes:
        design: The fixed terms and the response.
        kinship, related: The relationships of one term's groups, and its name; or both None.
    """

    design: Design
    terms: Sequence[RandomTerm]
    reml: bool
    kinship: Kinship | None
    related: str | None

    @property
    def conditioning(self) -> Conditioning:
        return Conditioning(
            predictors=tuple(self.build_joint_design().predictor_indices),
            term_names=self.design.term_names,
            needs_template_rows=True,
            predictor_outputs=PREDICTOR_OUTPUTS,
            design_states=self.design.states,
        )

    def build_joint_design(self) -> Design:
        """Return the fixed and random columns as one design, with the groups as predictors too."""
        design = concatenate_designs([self.design, *(term.design for term in self.terms)])
        code_indices = {
            field.name: index
            for term in self.terms
            for field, index in zip(term.group_fields, term.code_indices, strict=True)
        }
        return replace(design, predictor_indices={**code_indices, **design.predictor_indices})

    def constraints(self, width: int) -> MixedSpace:
        return MixedSpace(len(self.design.term_names), self.terms)

    def check(self, block: Block, errors: ValidationErrors) -> None:
        self.build_joint_design().check(block, errors)

    def prepare(self, context: FitContext) -> PreparedModel:
        return prepare_mixed_model(self, context)

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        """A group that was not fitted has effects of zero, and is counted in `new_groups`."""
        fixed_matrix = self.design.build_matrix(block.values)
        [population] = self.design.compute_means(
            params.coefficients[None], fixed_matrix, block.values
        )
        prediction = population.copy()
        new_group_counts = np.zeros(len(block), np.int32)
        all_effects = []
        for term in self.terms:
            effects, is_new = _look_up_effects(term, params, block)
            prediction += np.einsum("ta,at->t", effects, term.design.build_matrix(block.values))
            new_group_counts[is_new] += 1
            all_effects.append(effects)
        scores = {
            "prediction": prediction,
            "population": population,
            "effects": np.hstack(all_effects),
            "new_groups": new_group_counts,
        }
        if "log_density" in outputs:
            variance = params.residual_variance
            residuals = self.design.compute_responses(block.values) - prediction
            log_densities = -0.5 * (residuals**2 / variance + math.log(2 * math.pi * variance))
            scores["log_density"] = np.nan_to_num(log_densities)  # 0 for a missing response.
        return scores

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        if self.terms[0].effects_name not in params:
            raise SettingError(
                "a mixed model draws rows for the groups that it was fitted to, and these "
                f'parameters have no "{self.terms[0].effects_name}"'
            )
        means = self.score(params, rows, ["prediction"])["prediction"]
        responses = rng.normal(means, math.sqrt(params.residual_variance))
        self.design.set_responses(rows.values, responses)

    def compute_derived_estimates(self, params: Params) -> dict[str, Array]:
        """Return each covariance and, for related groups with intercepts only, the heritability."""
        estimates = {
            term.covariance_name: params[term.factor_name] @ params[term.factor_name].T
            for term in self.terms
        }
        if self.kinship is not None and all(term.is_intercept_only for term in self.terms):
            [related_term] = [term for term in self.terms if term.name == self.related]
            total_variance = sum(estimates.values()) + params.residual_variance
            heritability = estimates[related_term.covariance_name] / total_variance
            estimates["heritability"] = heritability.squeeze()
        return estimates

    def validate_finalized_params(self, params: Params) -> None:
        """Known parameters have no effects at all; a fit has those of every term."""
        names = [name for term in self.terms for name in (term.effects_name, term.groups_name)]
        if not any(name in params for name in names):
            return
        if missing := [name for name in names if name not in params]:
            raise SettingError(f"{missing[0]} is missing")
        for term in self.terms:
            term.validate_effects(params[term.effects_name], params[term.groups_name])

    def get_likelihood_key(self) -> Hashable:
        """Restricted likelihoods are comparable only if their fixed terms are the same."""
        return ("REML", frozenset(self.design.term_names)) if self.reml else "ML"

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        estimates = params.replace(**self.compute_derived_estimates(params))
        return build_summary_tables(self.design.term_names, self.terms, estimates)


def _look_up_effects(term: RandomTerm, params: Params, block: Block) -> tuple[Array, Mask]:
    """Return each row's effects (n, q), and whether its group is new."""
    if term.effects_name not in params:
        return np.zeros((len(block), term.effect_count)), np.ones(len(block), bool)
    group_index = params.get_cached(_get_index_builder(term.groups_name))
    indices = group_index.find_groups(block.values[term.code_indices])
    is_new = indices < 0
    effects = params[term.effects_name][indices]
    effects[is_new] = 0.0
    return effects, is_new


@functools.cache
def _get_index_builder(groups_name: str) -> Callable[[Params], GroupIndex]:
    """Return the same function for the same name, since it is a key of `Params.get_cached`."""
    return lambda params: GroupIndex(params[groups_name].T)
