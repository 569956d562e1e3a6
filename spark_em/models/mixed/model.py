"""The linear mixed model: y = Xβ + Zb + N(0, σ²), with each group's effects b ~ N(0, covariance).

The rows are read once, for their cross-products (`cross_products`). Each E step then solves
Henderson's equations on the driver (`equations`), and each M step is that of PX-EM (`prepared`).
"""

import itertools
from dataclasses import dataclass, replace
from typing import ClassVar

from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field, Groups
from spark_em.core.level_matching import match_field_levels
from spark_em.core.messages import format_names
from spark_em.core.model import ModelSettings
from spark_em.core.schema import ColumnUsage, KnownSchema, Schema
from spark_em.core.settings import assign_setting, declare_setting
from spark_em.core.values import TEXT_TYPE
from spark_em.models.mixed.bound import PREDICTOR_OUTPUTS, BoundMixedModel
from spark_em.models.mixed.formula import parse_mixed_formula
from spark_em.models.mixed.kinship import (
    Kinship,
    Pedigree,
    Relationship,
    read_pedigree,
    read_relationship,
)
from spark_em.models.mixed.random_terms import build_random_terms
from spark_em.models.mixed.relatives import select_relatives

#: An error lists this many of the ids that the pedigree or the matrix lacks.
_MAX_REPORTED_IDS = 5


@dataclass(frozen=True)
class MixedModel(ModelSettings):
    """A linear mixed model, with random intercepts and slopes for nested or crossed groups.

    Parameters: `coefficients`, `residual_variance`, and for a grouping g `covariance_g` (q, q)
    with its factor `factor_g`. The fit also keeps `effects_g` (groups, q), the predicted effects.

    Args:
        formula: As for lme4, such as "y ~ x + (x | school/pupil) + (1 | year)".
        reml: Whether to maximize the restricted likelihood.
        pedigree: A table of three columns: individual, sire and dam.
        relationship: Instead of a pedigree, a square DataFrame with the ids as its columns.
        related: The column of those ids. By default, the first grouping.
    """

    kind: ClassVar[str] = "mixed-model"
    outputs: ClassVar[tuple[str, ...]] = (*PREDICTOR_OUTPUTS, "log_density")

    formula: str = declare_setting('such as "y ~ x + (x | group)"')
    reml: bool = declare_setting("maximize the restricted likelihood", False, action="store_true")
    pedigree: object = declare_setting("a table of individual, sire and dam", None, metavar="TABLE")
    relationship: object = declare_setting(
        "a square table with the ids as its header", None, metavar="TABLE"
    )
    related: str | None = declare_setting(
        "the column of those ids (default: the first grouping)", None
    )

    def __post_init__(self) -> None:
        if not isinstance(self.formula, str):
            raise SettingError(
                f'formula must be text such as "y ~ x + (x | group)"; got {self.formula!r:.80}'
            )
        groupings = [part.group_columns for part in parse_mixed_formula(self.formula).random_parts]
        if self.pedigree is not None:
            assign_setting(self, "pedigree", read_pedigree(self.pedigree))
        if self.relationship is not None:
            assign_setting(self, "relationship", read_relationship(self.relationship))
        if self.pedigree is not None and self.relationship is not None:
            raise SettingError("give a pedigree or a relationship matrix, not both")
        if self._kinship is None:
            if self.related is not None:
                raise SettingError("related= needs a pedigree or a relationship matrix")
            return
        assign_setting(self, "related", self.related or groupings[0][0])
        if (self.related,) not in groupings:
            raise SettingError(f'the formula needs a term such as "(1 | {self.related})"')

    @property
    def _kinship(self) -> Kinship | None:
        kinship = self.relationship if self.pedigree is None else self.pedigree
        assert isinstance(kinship, Pedigree | Relationship | None)
        return kinship

    def describe_columns(self) -> ColumnUsage:
        formula = parse_mixed_formula(self.formula)
        usages = [subformula.describe_columns() for subformula in formula.subformulas]
        names = [name for usage in usages for name in usage.names] + formula.group_columns
        predictors = {name for subformula in formula.subformulas for name in subformula.predictors}
        return ColumnUsage(
            names=tuple(dict.fromkeys(names)),
            includes_others=any(usage.includes_others for usage in usages),
            categorical=tuple(name for usage in usages for name in usage.categorical),
            text=tuple(name for name in formula.group_columns if name not in predictors),
        )

    def drop_unrelated_groups(self, schema: Schema) -> MixedModel:
        kinship = self._kinship
        if kinship is None or self.related is None:
            return self
        [groups] = schema.describe_groups([self.related])
        relatives = select_relatives(kinship, groups.levels)
        if isinstance(relatives, Pedigree):
            return replace(self, pedigree=relatives)
        return replace(self, relationship=relatives)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        formula = parse_mixed_formula(self.formula, tuple(schema.names))
        fields = [
            field
            for subformula in formula.subformulas
            for field in subformula.select_fields(schema)
        ]
        group_fields = list(map(self._add_relatives, schema.describe_groups(formula.group_columns)))
        return tuple(dict.fromkeys([*reversed(group_fields), *fields]))

    def _add_relatives(self, field: Groups) -> Groups:
        """Return `field`; if it is the related column, with all ids as its levels."""
        kinship = self._kinship
        if kinship is None or field.name != self.related:
            return field
        relatives = Groups(field.name, kinship.ids, value_type=TEXT_TYPE)
        is_unknown = match_field_levels(field, relatives) < 0
        if unknown_ids := sorted(itertools.compress(field.levels, is_unknown)):
            raise DataError(
                f'column "{field.name}" holds {format_names(unknown_ids, _MAX_REPORTED_IDS)}, '
                f"which the {kinship.description} lacks"
            )
        return relatives

    def bind(self, fields: tuple[Field, ...]) -> BoundMixedModel:
        schema = KnownSchema(fields)
        formula = parse_mixed_formula(self.formula, tuple(schema.names))
        design = formula.fixed_part.build_design(schema, fields)
        terms = build_random_terms(formula.random_parts, fields)
        return BoundMixedModel(
            terms=[term.with_recurrences(design.recurrences) for term in terms],
            design=design,
            reml=self.reml,
            kinship=self._kinship,
            related=self.related,
        )
