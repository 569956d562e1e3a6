"""The contract of a family: k distributions of one type, for mixtures and hidden Markov models.

Like a model, a family passes through three types:

    Family --bind(fields)--> BoundFamily --prepare(context)--> PreparedFamily
    settings                 densities, statistics, draws      M step and initialization

A family that needs nothing from the data has one class after binding, a `PreparedFamily`; see
`poisson`. The optional protocols are in `capabilities`.

Every parameter has the k components along its first axis. A family's blocks hold only its own
columns, but its `Params` and `Statistics` may also hold the fields of the enclosing model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.capabilities import Conditioning
from spark_em.core.fields import Field, list_feature_names
from spark_em.core.model import FitContext
from spark_em.core.records import Params, Statistics
from spark_em.core.schema import ColumnUsage, Schema, build_column_usage
from spark_em.core.settings import assign_setting, declare_setting, validate_names
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.core.validation import ValidationErrors

#: Statistics that are being accumulated in place.
type Totals = dict[str, Array]
#: Maps the enclosing model's parameters to the components' proportions, (k,).
type GetProportions = Callable[[Params], Array]

#: Bounds the memory of the k copies that some families make of an incomplete tile.
_INCOMPLETE_TILE_ROWS = 1024


@dataclass(frozen=True)
class FamilyOptions:
    """The properties of a family that affect how it is fitted.

    Attributes:
        is_smooth: False if the density is not differentiable in the parameters everywhere.
        needs_backtracking: Whether the M step is a Newton step, which may lower the likelihood.
        copies_incomplete_tiles: Whether each component fills in its own copy of a tile that has
            missing values, so that such tiles must be smaller.
        is_location_family: Whether k-means on `compute_features` is a sufficient initialization.
        is_imputable: False if `compute_expected_values` is defined but fails for some columns.
        step_cost: The time of an EM step, relative to a Gaussian's with as many parameters.
    """

    is_smooth: bool = True
    needs_backtracking: bool = False
    copies_incomplete_tiles: bool = False
    is_location_family: bool = False
    is_imputable: bool = True
    step_cost: float = 1.0


_DEFAULT_OPTIONS = FamilyOptions()


class Features(NamedTuple):
    """Rows as `points` (m, n) for clustering, and the typical range of each coordinate, (m,)."""

    points: Array
    widths: Array


class Family(ABC):
    """The base class of the distributions that `em.Mixture` and `em.HiddenMarkov` accept."""

    #: The name on the command line and in saved models.
    kind: ClassVar[str]

    @property
    def predictors(self) -> Sequence[str]:
        """The named columns that it conditions on, which another family may model."""
        return ()

    @abstractmethod
    def describe_columns(self) -> ColumnUsage:
        """Return the columns that the settings name."""

    @abstractmethod
    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        """Return the columns to read, with their types."""

    @abstractmethod
    def bind(self, fields: tuple[Field, ...]) -> BoundFamily:
        """Return the family for the `fields` that `select_fields` returned."""


@dataclass(frozen=True)
class ColumnFamily(Family):
    """A family of numeric `columns` or, by default, of all that no other family names."""

    columns: Sequence[str] | None = declare_setting("the columns (default: all others)", None)

    def __post_init__(self) -> None:
        if self.columns is not None:
            assign_setting(self, "columns", validate_names("columns", self.columns))

    def describe_columns(self) -> ColumnUsage:
        return build_column_usage(self.columns)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        return tuple(map(schema.describe_numeric, self.columns or schema.names))


@dataclass(frozen=True, eq=False)
class BoundFamily[Cache = Any](ABC):
    """A family that knows its columns.

    `Cache` is the type of what `compute_log_densities` hands to `accumulate_statistics`.
    """

    settings: Family
    fields: tuple[Field, ...]

    @property
    def feature_names(self) -> list[str]:
        return list_feature_names(self.fields)

    @property
    def width(self) -> int:
        """The number of values in a row, d."""
        return sum(field.width for field in self.fields)

    @property
    def conditioning(self) -> Conditioning:
        predictors = tuple(self.settings.predictors)
        return Conditioning(predictors, needs_template_rows=bool(predictors))

    @property
    def options(self) -> FamilyOptions:
        return _DEFAULT_OPTIONS

    @abstractmethod
    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        """Return the space of the parameters. Pooled covariances need `get_proportions`.

        Only a prepared family's space is asked to project, clip or give a tangent basis.
        """

    def check(self, block: Block, errors: ValidationErrors) -> None:  # noqa: B027
        """Record the values that are outside the support in `errors`."""

    @abstractmethod
    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> Cache:
        """Fill `out` (k, n) with the log densities plus `offsets` (k,), and return the cache."""

    def compute_cache(self, params: Params, tile: Block) -> Cache:
        """Return the cache of `compute_log_densities`. Override this if there is a faster way."""
        component_count = count_components(params)
        out = np.empty((component_count, len(tile)))
        return self.compute_log_densities(params, tile, np.zeros(component_count), out)

    @abstractmethod
    def create_statistics(self, params: Params) -> Totals:
        """Return statistics of zero. They include `counts` (k,), each component's total weight."""

    @abstractmethod
    def accumulate_statistics(
        self, params: Params, tile: Block, cache: Cache, weights: Array, totals: Totals
    ) -> None:
        """Add the statistics of `tile`, whose rows have `weights` (k, n), to `totals`."""

    @abstractmethod
    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        """Fill `rows` at random, row t from component `component_indices[t]`."""

    def describe_params(self, params: Params) -> list[Table]:
        """Return the tables of the summary. By default, one for each parameter of shape (k, d)."""
        return [
            build_component_table(name.capitalize(), self.feature_names, params[name])
            for name in list_parameter_names(self)
        ]

    @abstractmethod
    def prepare(self, context: FitContext) -> PreparedFamily[Cache]:
        """Return the family for one fit, or raise a DataError if the data has no estimate."""


class PreparedFamily[Cache = Any](BoundFamily[Cache]):
    """A family that knows what it needs of the data being fitted, such as variance floors."""

    @abstractmethod
    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        """Return the family's next parameters, from statistics computed under `params`."""

    @abstractmethod
    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        """Return parameters under which the first statistics for `weights` (k, n) are computed."""

    @abstractmethod
    def compute_features(self, block: Block) -> Features:
        """Return the rows as points for clustering, with NaN for missing values."""

    @abstractmethod
    def compute_sort_keys(self, params: Params) -> Array:
        """Return keys (k, m). Components are sorted by the first column, then by the next."""

    def prepare(self, context: FitContext) -> PreparedFamily[Cache]:
        """Return itself, so that a bound family that needs nothing of the data can be this type."""
        return self


def count_components(params: Params) -> int:
    return len(next(iter(params.values())))


def list_parameter_names(family: BoundFamily) -> list[str]:
    return list(family.build_space(1, lambda params: np.ones(1)))


def gather_statistics(
    family: BoundFamily, params: Params, block: Block, weights: Array
) -> Statistics:
    """Return the statistics of `block` for given `weights` (k, n) in place of the posterior."""
    totals = family.create_statistics(params)
    is_copied = block.has_missing and family.options.copies_incomplete_tiles
    tile_size = _INCOMPLETE_TILE_ROWS if is_copied else len(block)
    for index, tile in enumerate(block.split_rows(tile_size)):
        tile_weights = np.ascontiguousarray(weights[:, index * tile_size : (index + 1) * tile_size])
        cache = family.compute_cache(params, tile)
        family.accumulate_statistics(params, tile, cache, tile_weights, totals)
    return Statistics(**totals)
