"""Item response theory by marginal maximum likelihood (Bock and Aitkin, 1981).

A person's ability θ is N(0, 1), and P(answer ≥ c) = logistic(discrimination θ + intercept[c]); the
3PL adds a probability of guessing. On a grid of abilities this is a latent class model with known
weights, so the E step is that of a mixture. The M step is a Newton step for each item.

Statistics: `answer_counts` (nodes, items, grades), the expected number of people at each node of
the grid who give each answer. The number of nodes depends on the parameters.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError
from spark_em.core.fields import Category, Field
from spark_em.core.findings import Finding
from spark_em.core.level_matching import sort_levels
from spark_em.core.model import BoundModel, FitContext, ModelSettings, PreparedModel
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import ColumnUsage, Schema, build_column_usage
from spark_em.core.settings import (
    assign_setting,
    declare_setting,
    to_float_array,
    validate_choice,
    validate_integer,
    validate_names,
)
from spark_em.core.tables import Table
from spark_em.core.validation import ValidationErrors
from spark_em.families.base import BoundFamily
from spark_em.families.binomial import Bernoulli
from spark_em.families.categorical import Categorical, PreparedCategorical
from spark_em.kernels.products import apply_affine
from spark_em.models.irt.binary_answers import BinaryAnswers
from spark_em.models.irt.curves import (
    ItemCurves,
    ItemPriors,
    PriorSetting,
    compute_grade_probabilities,
    compute_pass_probabilities,
)
from spark_em.models.irt.existence import (
    reject_constant_items,
    reject_diverged_discriminations,
    reject_diverged_intercepts,
    report_identification,
)
from spark_em.models.irt.initialization import clip_to_sample_range, estimate_initial_params
from spark_em.models.irt.newton import improve_items
from spark_em.models.irt.priors import drop_flat_prior, validate_beta_prior, validate_normal_prior
from spark_em.models.irt.quadrature import GRID_RADIUS, build_grid, count_base_nodes, select_grid
from spark_em.models.irt.space import MAX_DISCRIMINATION, ItemSpace
from spark_em.models.irt.summary import build_item_table, compute_difficulties
from spark_em.models.mixture.e_step import compute_posterior, compute_statistics, score_tiles

_FORMS = ("Rasch", "1PL", "2PL", "3PL", "graded")
#: The Jacobian grows with the square of the grade count; a column with more is a measurement.
_MAX_GRADES = 50
#: A row is scored on a grid of twice the radius if its posterior density at the ends exceeds this.
_MAX_END_DENSITY = 1e-4
#: Above MAX_DISCRIMINATION, so that an estimate that diverges passes that limit before it stops.
_DISCRIMINATION_BOUND = 1.5 * MAX_DISCRIMINATION
#: The bounds on the setting `nodes`.
_MIN_NODES = 5
_MAX_NODES = 1001
#: Weak default priors for the 3PL, whose likelihood alone often has no finite maximum.
_3PL_DISCRIMINATION_PRIOR = (1.0, 1.0)
_3PL_INTERCEPT_PRIOR = (0.0, 4.0)


@dataclass(frozen=True)
class ItemResponse(ModelSettings):
    """Item response theory: Rasch, 1PL, 2PL, 3PL and graded responses.

    Parameters: `discrimination` (items,), `intercept` (items,) and, for the 3PL, `guessing`;
    `difficulty` is -intercept / discrimination. A graded item has an intercept for each threshold
    between its `fit.levels`, padded with NaN. Unanswered items are null.

    Args:
        form: "Rasch" (discriminations of 1), "1PL" (one shared), "2PL", "3PL" or "graded".
        columns: The items, as 0 and 1 or, if graded, as numbers or ordered categories. By default,
            all columns.
        nodes: The size of the grid of abilities. By default it adapts to the number of items and
            to their discriminations.
        discrimination_prior, intercept_prior: The mean and standard deviation of a normal prior.
            By default there is none, except (1, 1) and (0, 4) for the 3PL. An infinite standard
            deviation is a flat prior.
        guessing_prior: The two shapes of the 3PL's Beta prior; (1, 1) is flat.
    """

    kind: ClassVar[str] = "item-response"
    outputs: ClassVar[tuple[str, ...]] = ("ability", "ability_error", "log_density")

    form: str = declare_setting("the item curve", "2PL", choices=_FORMS)
    columns: Sequence[str] | None = declare_setting(
        "the items (default: all columns)", None, nargs="+"
    )
    nodes: int | None = declare_setting("the size of the grid of abilities", None, type=int)
    discrimination_prior: PriorSetting = declare_setting(
        "a mean and a standard deviation", None, nargs=2, type=float
    )
    intercept_prior: PriorSetting = declare_setting(
        "a mean and a standard deviation", None, nargs=2, type=float
    )
    guessing_prior: tuple[float, float] = declare_setting(
        "the 3PL's Beta prior", (5.0, 17.0), nargs=2, type=float
    )

    def __post_init__(self) -> None:
        validate_choice("form", self.form, _FORMS)
        if self.columns is not None:
            assign_setting(self, "columns", validate_names("columns", self.columns))
        if self.nodes is not None:
            node_count = validate_integer("nodes", self.nodes, _MIN_NODES, _MAX_NODES)
            assign_setting(self, "nodes", node_count)
        for name in ("discrimination_prior", "intercept_prior"):
            if getattr(self, name) is not None:
                assign_setting(self, name, validate_normal_prior(name, getattr(self, name)))
        shapes = validate_beta_prior("guessing_prior", self.guessing_prior)
        assign_setting(self, "guessing_prior", shapes)

    def describe_columns(self) -> ColumnUsage:
        usage = build_column_usage(self.columns, categorical=self.form == "graded")
        return replace(usage, has_numeric_levels=True)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        if self.form != "graded":
            return super().select_fields(schema)
        return tuple(map(_order_grades, schema.describe_categories(self.columns or schema.names)))

    def bind(self, fields: tuple[Field, ...]) -> BoundItemResponse:
        grade_counts = np.array([count for field in fields for count in _list_grade_counts(field)])
        curves = ItemCurves(grade_counts, self._resolve_priors(), self.form)
        if self.form == "graded":
            return BoundItemResponse(self, Categorical().bind(fields), curves)
        return BoundItemResponse(self, BinaryAnswers(Bernoulli(), fields, trials=1), curves)

    def _resolve_priors(self) -> ItemPriors:
        discrimination = self.discrimination_prior
        intercept = self.intercept_prior
        guessing = None
        if self.form == "3PL":
            discrimination = discrimination or _3PL_DISCRIMINATION_PRIOR
            intercept = intercept or _3PL_INTERCEPT_PRIOR
            guessing = self.guessing_prior
        return ItemPriors(drop_flat_prior(discrimination), drop_flat_prior(intercept), guessing)


def _order_grades(field: Category) -> Category:
    """Return `field` with its levels in their declared order, or else in numerical order."""
    if field.is_ordered:
        return field
    name = f'the grades of item "{field.name}", unless it is an ordered categorical,'
    to_float_array(name, field.levels)
    return replace(field, levels=sort_levels(field.levels))


def _list_grade_counts(field: Field) -> list[int]:
    """Return the number of grades of each item in `field`."""
    if not isinstance(field, Category):
        return [2] * field.width
    if len(field.levels) > _MAX_GRADES:
        raise DataError(
            f'item "{field.name}" has {len(field.levels):,} grades; the limit is {_MAX_GRADES}'
        )
    return [len(field.levels)]


@dataclass(frozen=True, eq=False)
class BoundItemResponse(BoundModel):
    """An item response model that knows its items.

    Attributes:
        family: The distribution of the answers, with a component for each node of the grid.
    """

    settings: ItemResponse
    family: BoundFamily
    curves: ItemCurves

    def constraints(self, width: int) -> ItemSpace:
        return ItemSpace(self.curves)

    def check(self, block: Block, errors: ValidationErrors) -> None:
        if self.settings.form != "graded":
            values = block.values
            is_invalid = (values != 0) & (values != 1) & ~np.isnan(values)
            hint = 'an answer is 0 or 1; for more use "graded"'
            errors.add_invalid_values(self.family.feature_names, values, is_invalid, hint)

    def _compute_class_params(self, params: Params, radius: float = GRID_RADIUS) -> Params:
        """Return the `grid`, `log_weights` and `probabilities` of the latent class model."""
        items = self.curves.to_item_matrix(params)
        if self.settings.nodes is None:
            base_node_count = count_base_nodes(len(params.intercept))
            grid = select_grid(items, base_node_count, radius)
        else:
            grid = build_grid(self.settings.nodes)
        probabilities = compute_grade_probabilities(items, grid)
        if isinstance(self.family, PreparedCategorical):
            probabilities = probabilities[:, self.family.level_mask]
        log_densities = -0.5 * grid**2
        log_weights = log_densities - np.log(np.exp(log_densities).sum())
        return Params(grid=grid, log_weights=log_weights, probabilities=probabilities)

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        """`ability` is the posterior mean, and `ability_error` the posterior standard deviation."""
        scores = self._score_on_grid(params, params.get_cached(self._compute_class_params), block)
        results = dict(zip(ItemResponse.outputs, scores, strict=True))
        return {name: results[name] for name in outputs}

    def _score_on_grid(self, params: Params, class_params: Params, block: Block) -> Array:
        """Return the outputs (3, n). Rows whose posterior the grid truncates get a wider grid."""
        grid = class_params.grid
        end_weights = (np.abs(grid) == grid[-1]) / (grid[1] - grid[0])
        integrands = np.array([end_weights, grid, grid**2])
        parts = []
        for tile in score_tiles(self.family, class_params, class_params.log_weights, block):
            compute_posterior(tile)
            part = np.empty((4, len(tile.rows)))
            apply_affine(tile.scores, integrands, np.zeros(3), part[:3])
            _, means, second_moments, _ = part
            part[2] = np.sqrt(np.maximum(second_moments - means**2, 0))
            part[3] = tile.log_densities
            parts.append(part)
        [end_densities], scores = np.vsplit(np.hstack(parts), [1])
        truncated_rows = np.flatnonzero(end_densities > _MAX_END_DENSITY)
        if len(truncated_rows) and self.settings.nodes is None:
            wider_params = self._compute_class_params(params, 2 * grid[-1])
            scores[:, truncated_rows] = self._score_on_grid(
                params, wider_params, block[truncated_rows]
            )
        return scores

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        abilities = rng.standard_normal(len(rows))
        probabilities = compute_pass_probabilities(self.curves.to_item_matrix(params), abilities)
        uniforms = rng.random((len(rows), self.curves.item_count, 1))
        rows.values[:] = (uniforms < probabilities).sum(axis=2).T

    def compute_derived_estimates(self, params: Params) -> dict[str, Array]:
        return {"difficulty": compute_difficulties(self.curves, params)}

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        return [build_item_table(self.curves, params, feature_names)]

    def prepare(self, context: FitContext) -> PreparedItemResponse:
        if "intercept" not in context.fixed:
            reject_constant_items(self.curves, context, self.family.feature_names)
        curves = self.curves
        if curves.priors.discrimination is None and "discrimination" not in context.fixed:
            curves = replace(curves, discrimination_bound=_DISCRIMINATION_BOUND)
        return PreparedItemResponse(self.settings, self.family, curves, frozenset(context.fixed))


@dataclass(frozen=True, eq=False)
class PreparedItemResponse(BoundItemResponse, PreparedModel):
    """An item response model that can be fitted. The M step leaves `fixed_names` unchanged."""

    fixed_names: frozenset[str]

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        yield estimate_initial_params(self.curves, sample)

    def e_step(self, params: Params, block: Block) -> Statistics:
        family = self.family
        class_params = params.get_cached(self._compute_class_params)
        stats = compute_statistics(family, class_params, class_params.log_weights, block)
        if isinstance(family, PreparedCategorical):
            answer_counts = np.zeros((len(class_params.grid), *family.level_mask.shape))
            answer_counts[:, family.level_mask] = family.get_outcome_counts(stats)
        else:
            failure_counts = stats.observed_counts - stats.sums
            answer_counts = np.stack([failure_counts, stats.sums], axis=2)
        return Statistics(log_likelihood=stats.log_likelihood, answer_counts=answer_counts)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        return improve_items(self.curves, stats.answer_counts, params, self.fixed_names)

    def log_prior(self, params: Params) -> float:
        return self.curves.compute_log_prior(self.curves.to_item_matrix(params))

    def gradient(self, stats: Statistics, params: Params) -> Params:
        items = self.curves.to_item_matrix(params)
        grid = build_grid(len(stats.answer_counts))
        gradient, _ = self.curves.compute_derivatives(grid, stats.answer_counts, items)
        return self.curves.to_params(gradient)

    def smooth_params(self, params: Params, sample: Sample) -> Params:
        return clip_to_sample_range(self.curves, params, sample)

    def verify_estimate(self, params: Params) -> None:
        curves = self.curves
        if math.isfinite(curves.discrimination_bound):
            reject_diverged_discriminations(params, self.family.feature_names)
        has_free_intercepts = (
            curves.priors.intercept is None and "intercept" not in self.fixed_names
        )
        if curves.has_guessing and has_free_intercepts:
            reject_diverged_intercepts(curves, params, self.family.feature_names)

    def report_findings(self, params: Params) -> list[Finding]:
        return report_identification(self.curves, self.fixed_names, self.family.feature_names)

    def canonicalize_params(self, params: Params) -> Params:
        """Orient ability so that the discriminations have a positive sum, unless a prior has."""
        if self.curves.priors.discrimination is None and params.discrimination.sum() < 0:
            return params.replace(discrimination=-params.discrimination)
        return params
