"""The product of several families of different columns, independent given the component.

Log densities add, and the parts' statistics and parameters stand side by side. A parameter whose
name several parts share gets a prefix: `poisson_rates`, `poisson2_rates`, `gamma_rates`.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from spark_em.core.aggregation import Addable
from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block, RaggedBlock, get_entries
from spark_em.core.capabilities import Conditioning
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field, find_value_indices
from spark_em.core.messages import format_names
from spark_em.core.model import FitContext
from spark_em.core.records import Params, Statistics
from spark_em.core.schema import ColumnUsage, KnownSchema, Schema
from spark_em.core.space import ParameterSpace, ProductSpace, RenamedSpace
from spark_em.core.tables import Table
from spark_em.core.validation import ValidationErrors
from spark_em.families import capabilities
from spark_em.families.base import (
    BoundFamily,
    Family,
    FamilyOptions,
    Features,
    GetProportions,
    PreparedFamily,
    Totals,
    count_components,
    list_parameter_names,
)
from spark_em.families.degeneracy import NarrowComponent

#: Each part's tile, and its cache for that tile.
type _Cache = list[tuple[Block, object]]


@dataclass(frozen=True)
class Product(Family):
    """The family that a list of `families` stands for."""

    kind: ClassVar[str] = "product"

    families: tuple[Family, ...]

    def __post_init__(self) -> None:
        if sum(family.describe_columns().includes_others for family in self.families) > 1:
            raise SettingError("of several families, only one may leave out its columns")
        family_counts = Counter(
            name
            for family in self.families
            for name in family.describe_columns().names
            if name not in family.predictors
        )
        if repeated := [name for name, count in family_counts.items() if count > 1]:
            raise SettingError(f"two families model the column {format_names(repeated)}")

    def describe_columns(self) -> ColumnUsage:
        usages = [family.describe_columns() for family in self.families]
        return ColumnUsage(
            names=tuple(dict.fromkeys(name for usage in usages for name in usage.names)),
            includes_others=any(usage.includes_others for usage in usages),
            categorical=tuple(name for usage in usages for name in usage.categorical),
            others_are_categorical=any(usage.others_are_categorical for usage in usages),
        )

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        selections = self._select_fields_by_family(schema)
        return tuple(dict.fromkeys(field for fields in selections for field in fields))

    def bind(self, fields: tuple[Field, ...]) -> BoundProduct:
        selections = zip(
            self.families, self._select_fields_by_family(KnownSchema(fields)), strict=True
        )
        families = [family.bind(family_fields) for family, family_fields in selections]
        parts = [
            _Part(_locate_values(family.fields, fields), outer_names, f"{index}.")
            for index, (family, outer_names) in enumerate(
                zip(families, _choose_outer_names(families), strict=True)
            )
        ]
        return BoundProduct(self, fields, tuple(zip(parts, families, strict=True)))

    def _select_fields_by_family(self, schema: Schema) -> list[tuple[Field, ...]]:
        usage = self.describe_columns()
        named = set(usage.names)
        other_names = [name for name in schema.names if name not in named]
        if usage.includes_others and not other_names:
            raise DataError("no column is left for the family that names none")
        return [family.select_fields(schema.with_names(other_names)) for family in self.families]


@dataclass(frozen=True, eq=False)
class _Part:
    """Where one family's values, parameters and statistics are among those of the product.

    Attributes:
        value_indices: Its values in a row of the product.
        outer_names: Maps each of its parameters to that parameter's name in the product.
        prefix: Precedes the names of its statistics.
    """

    value_indices: slice | list[int]
    outer_names: dict[str, str]
    prefix: str

    @functools.cached_property
    def is_renamed(self) -> bool:
        return any(inner != outer for inner, outer in self.outer_names.items())

    def select_values(self, block: Block) -> Block:
        selected = block.with_values(block.values[self.value_indices])
        selected.has_missing = block.has_missing and bool(np.isnan(selected.values).any())
        return selected

    def select_params(self, params: Params) -> Params:
        """Return `params` under the family's names: if possible itself, with what it has cached."""
        return params.get_cached(self._rename_params) if self.is_renamed else params

    def select_statistics(self, totals: Mapping[str, Array]) -> Totals:
        names = (name for name in totals if name.startswith(self.prefix))
        return {name.removeprefix(self.prefix): totals[name] for name in names}

    def rename_to_inner(self, values: Mapping[str, Array]) -> dict[str, Array]:
        names = self.outer_names.items()
        return {inner: values[outer] for inner, outer in names if outer in values}

    def rename_to_outer(self, values: Mapping[str, Array]) -> dict[str, Array]:
        return {outer: values[inner] for inner, outer in self.outer_names.items()}

    def restrict_context(self, context: FitContext, feature_names: list[str]) -> FitContext:
        """Return the context as the family sees it, with only its columns and parameters."""

        def aggregate[Result: Addable](
            task: Callable[[Block], Result], result_bytes: int = 0
        ) -> Result:
            return context.aggregate(functools.partial(self._run_task, task), result_bytes)

        rows = self.select_values(context.sample.rows)
        sample = replace(context.sample, rows=rows, feature_names=feature_names)
        fixed = self.rename_to_inner(context.fixed)
        return replace(context, sample=sample, aggregate=aggregate, fixed=fixed)

    def _run_task[Result](self, task: Callable[[Block], Result], block: Block) -> Result:
        return task(self.select_values(block))

    def _rename_params(self, params: Params) -> Params:
        return Params(**self.rename_to_inner(params))


@dataclass(frozen=True, eq=False)
class BoundProduct(BoundFamily[_Cache]):
    parts: tuple[tuple[_Part, BoundFamily], ...]

    @functools.cached_property
    def conditioning(self) -> Conditioning:
        """A predictor that another part models is not a predictor of the product."""
        families = [family for _, family in self.parts]
        conditionings = [family.conditioning for family in families]
        modeled = {
            field.name
            for family, conditioning in zip(families, conditionings, strict=True)
            for field in family.fields
            if field.name not in conditioning.predictors
        }
        predictors = tuple(
            name
            for conditioning in conditionings
            for name in conditioning.predictors
            if name not in modeled
        )
        term_names = next(filter(None, (item.term_names for item in conditionings)), None)
        needs_other_values = any(
            conditioning.needs_template_rows and not conditioning.predictors
            for conditioning in conditionings
        )
        states = {
            name: state for item in conditionings for name, state in item.design_states.items()
        }
        needs_template_rows = bool(predictors) or needs_other_values
        return Conditioning(predictors, term_names, needs_template_rows, design_states=states)

    @functools.cached_property
    def options(self) -> FamilyOptions:
        options = [family.options for _, family in self.parts]
        return FamilyOptions(
            is_smooth=all(option.is_smooth for option in options),
            needs_backtracking=any(option.needs_backtracking for option in options),
            copies_incomplete_tiles=any(option.copies_incomplete_tiles for option in options),
            step_cost=max(option.step_cost for option in options),
            is_imputable=all(capabilities.can_impute(family) for _, family in self.parts),
        )

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        spaces = []
        for part, family in self.parts:
            space = family.build_space(component_count, get_proportions)
            spaces.append(RenamedSpace(space, part.outer_names) if part.is_renamed else space)
        return ProductSpace(*spaces)

    def check(self, block: Block, errors: ValidationErrors) -> None:
        for part, family in self.parts:
            family.check(part.select_values(block), errors)

    def prepare(self, context: FitContext) -> PreparedProduct:
        parts = tuple(
            (part, family.prepare(part.restrict_context(context, family.feature_names)))
            for part, family in self.parts
        )
        return PreparedProduct(self.settings, self.fields, parts)

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> _Cache:
        (part, family), *other_parts = self.parts
        part_tile = part.select_values(tile)
        cache = family.compute_log_densities(part.select_params(params), part_tile, offsets, out)
        caches = [(part_tile, cache)]
        zeros = np.zeros(len(offsets))
        term = np.empty(out.shape)
        for part, family in other_parts:
            part_tile = part.select_values(tile)
            cache = family.compute_log_densities(part.select_params(params), part_tile, zeros, term)
            caches.append((part_tile, cache))
            out += term
        return caches

    def create_statistics(self, params: Params) -> Totals:
        totals = {
            part.prefix + name: value
            for part, family in self.parts
            for name, value in family.create_statistics(part.select_params(params)).items()
        }
        return totals | {"counts": np.zeros(count_components(params))}

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: _Cache, weights: Array, totals: Totals
    ) -> None:
        for (part, family), (part_tile, part_cache) in zip(self.parts, cache, strict=True):
            part_params = part.select_params(params)
            part_totals = part.select_statistics(totals)
            family.accumulate_statistics(part_params, part_tile, part_cache, weights, part_totals)
        first_part, _ = self.parts[0]
        totals["counts"][:] = totals[first_part.prefix + "counts"]

    def describe_params(self, params: Params) -> list[Table]:
        return [
            replace(table, title=f"{table.title} ({family.settings.kind})")
            for part, family in self.parts
            for table in family.describe_params(part.select_params(params))
        ]

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        # Parts with predictors come last, because another part may draw those.
        ordered_parts = sorted(self.parts, key=lambda item: bool(item[1].conditioning.predictors))
        for part, family in ordered_parts:
            part_rows = part.select_values(rows)
            family.draw(part.select_params(params), component_indices, part_rows, rng)
            rows.values[part.value_indices] = part_rows.values
            if isinstance(rows, RaggedBlock):
                rows.entries = get_entries(part_rows)

    def compute_expected_values(self, params: Params, tile: Block, cache: _Cache) -> Array:
        means = np.zeros((count_components(params), *tile.values.shape))
        for (part, family), (part_tile, part_cache) in zip(self.parts, cache, strict=True):
            means[:, part.value_indices] = capabilities.compute_expected_values(
                family, part.select_params(params), part_tile, part_cache
            )
        return means

    def draw_missing_values(
        self, params: Params, component_indices: Integers, tile: Block, rng: np.random.Generator
    ) -> Array:
        draws = np.empty(tile.values.shape)
        for part, family in self.parts:
            draws[part.value_indices] = capabilities.draw_missing_values(
                family, part.select_params(params), component_indices, part.select_values(tile), rng
            )
        return draws


@dataclass(frozen=True, eq=False)
class PreparedProduct(BoundProduct, PreparedFamily[_Cache]):
    parts: tuple[tuple[_Part, PreparedFamily], ...]

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        estimates: dict[str, Array] = {}
        for part, family in self.parts:
            part_stats = Statistics(**part.select_statistics(stats))
            estimates |= part.rename_to_outer(family.m_step(part_stats, part.select_params(params)))
        return estimates

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        gradient: dict[str, Array] = {}
        for part, family in self.parts:
            part_stats = Statistics(**part.select_statistics(stats))
            gradient |= part.rename_to_outer(
                capabilities.compute_gradient(family, part_stats, part.select_params(params))
            )
        return gradient

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        estimates: dict[str, Array] = {}
        for part, family in self.parts:
            part_block = part.select_values(block)
            estimates |= part.rename_to_outer(family.estimate_initial_params(part_block, weights))
        return estimates

    def smooth_params(self, params: Params, row_counts: Array) -> Params:
        smoothed: dict[str, Array] = {}
        for part, family in self.parts:
            smoothed |= part.rename_to_outer(
                capabilities.smooth_params(family, part.select_params(params), row_counts)
            )
        return params.replace(**smoothed)

    def stack_runs(self, component_count: int) -> PreparedProduct:
        parts = tuple(
            (part, capabilities.stack_runs(family, component_count)) for part, family in self.parts
        )
        return replace(self, parts=parts)

    def compute_features(self, block: Block) -> Features:
        features = [
            family.compute_features(part.select_values(block)) for part, family in self.parts
        ]
        points, widths = zip(*features, strict=True)
        return Features(np.vstack(points), np.hstack(widths))

    def compute_sort_keys(self, params: Params) -> Array:
        keys = [family.compute_sort_keys(part.select_params(params)) for part, family in self.parts]
        return np.hstack(keys)

    def find_collapsed_components(self, params: Params) -> Mask:
        masks = [
            capabilities.find_collapsed_components(family, part.select_params(params))
            for part, family in self.parts
        ]
        return np.any(masks, axis=0)

    def compute_spurious_gains(self, params: Params, row_counts: Array) -> Array:
        gains = [
            capabilities.compute_spurious_gains(family, part.select_params(params), row_counts)
            for part, family in self.parts
        ]
        return np.sum(gains, axis=0)

    def find_narrow_components(
        self, params: Params, proportions: Array, sample_size: float
    ) -> list[NarrowComponent]:
        return [
            component
            for part, family in self.parts
            for component in capabilities.find_narrow_components(
                family, part.select_params(params), proportions, sample_size
            )
        ]

    def list_finite_variables(self, rows: Block) -> list[capabilities.FiniteVariable] | None:
        variables = []
        for part, family in self.parts:
            part_variables = capabilities.list_finite_variables(family, part.select_values(rows))
            if part_variables is None:
                return None
            variables += part_variables
        return variables


def _locate_values(selected: Sequence[Field], fields: Sequence[Field]) -> slice | list[int]:
    """Return the indices of the `selected` values; if consecutive, as a slice, which is a view."""
    indices = find_value_indices(selected, fields)
    start = indices[0]
    stop = indices[-1] + 1
    return slice(start, stop) if indices == list(range(start, stop)) else indices


def _choose_outer_names(families: Sequence[BoundFamily]) -> list[dict[str, str]]:
    """Return for each family a mapping of its parameters' names to distinct ones."""
    inner_names = [list_parameter_names(family) for family in families]
    name_counts = Counter(name for names in inner_names for name in names)
    kind_counts = Counter[str]()
    mappings = []
    for family, names in zip(families, inner_names, strict=True):
        kind = family.settings.kind.replace("-", "_")
        kind_counts[kind] += 1
        prefix = kind if kind_counts[kind] == 1 else f"{kind}{kind_counts[kind]}"
        mappings.append(
            {name: name if name_counts[name] == 1 else f"{prefix}_{name}" for name in names}
        )
    return mappings
