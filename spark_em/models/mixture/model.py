"""The finite mixture of any family: p(y) = Σ_j weights[j] p_j(y).

Parameters: `weights` (k,), and the family's.
Statistics: the family's, which include `counts` (k,), each component's total responsibility.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.capabilities import Conditioning, PlotRequest
from spark_em.core.errors import DataError
from spark_em.core.fields import Field
from spark_em.core.messages import format_count
from spark_em.core.model import (
    BoundModel,
    FitContext,
    ModelSettings,
)
from spark_em.core.probabilities import (
    LOG_IMPOSSIBLE,
    compute_log,
)
from spark_em.core.records import Params
from spark_em.core.schema import ColumnUsage, Schema
from spark_em.core.settings import assign_setting, declare_setting, validate_integer
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.core.validation import ValidationErrors
from spark_em.families import capabilities
from spark_em.families.base import BoundFamily, Family
from spark_em.families.catalogue import FAMILY_HELP, FamilySpec, build_family, parse_families
from spark_em.kernels.softmax import find_best_components
from spark_em.models.mixture.e_step import (
    Tile,
    compute_posterior,
    draw_components,
    score_tiles,
)
from spark_em.models.mixture.findings import (
    measure_data_limits,
)
from spark_em.models.mixture.screening import (
    can_screen,
    score_screened_rows,
)
from spark_em.models.mixture.space import build_mixture_space
lazy from spark_em.models.mixture.plots import plot_mixture
lazy from spark_em.models.mixture.prepared import PointEstimateMixture, PreparedMixture

#: Bounds the k × k matrices of the split-and-merge search, and the scores of a tile.
MAX_COMPONENTS = 4096
#: Fixed values of these leave the components' locations to be estimated from the rows.
_NON_LOCATION_PARAMETERS = frozenset({"weights", "covariances"})


class MixtureSettings(ModelSettings):
    """The settings of any mixture of k components of one family."""

    outputs: ClassVar[tuple[str, ...]] = ("prediction", "probability", "log_density")

    #: Not a dataclass field here, so that each subclass chooses its position among the arguments.
    k: int

    @abstractmethod
    def build_family(self) -> Family:
        """Return the family of the components."""

    def describe_columns(self) -> ColumnUsage:
        return self.build_family().describe_columns()

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        return self.build_family().select_fields(schema)

    def bind(self, fields: tuple[Field, ...]) -> BoundMixture:
        return BoundMixture(self, self.build_family().bind(fields))


@dataclass(frozen=True)
class Mixture(MixtureSettings):
    """A mixture of counts, categories, amounts, heavy-tailed distributions or regressions.

    Args:
        family: Such as `em.Poisson("visits")`, or a list of families of different columns, which
            are independent given the component.
        k: The number of components.
    """

    kind: ClassVar[str] = "mixture"

    family: FamilySpec = declare_setting(FAMILY_HELP, nargs="+")
    k: int = declare_setting("the number of components", type=int)

    def __post_init__(self) -> None:
        assign_setting(self, "family", parse_families(self.family))
        assign_setting(self, "k", validate_integer("k", self.k, maximum=MAX_COMPONENTS))
        self.build_family()  # Raises if two families model the same column.

    def build_family(self) -> Family:
        return build_family(self.family)


@dataclass(frozen=True, eq=False)
class BoundMixture(BoundModel):
    """A mixture that knows its columns."""

    settings: MixtureSettings
    family: BoundFamily

    @property
    def component_count(self) -> int:
        return self.settings.k

    @property
    def conditioning(self) -> Conditioning:
        return self.family.conditioning

    def constraints(self, width: int) -> ParameterSpace:
        return build_mixture_space(self.family, self.component_count)

    def check(self, block: Block, errors: ValidationErrors) -> None:
        self.family.check(block, errors)

    def compute_log_weights(self, params: Params) -> Array:
        """Return the terms (k,) that are added to the components' log densities."""
        return params.get_cached(_compute_log_weights)

    def score_tiles(self, params: Params, block: Block) -> Iterator[Tile]:
        return score_tiles(self.family, params, self.compute_log_weights(params), block)

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        if "probability" not in outputs and can_screen(self.family, params, block):
            return score_screened_rows(params, self.compute_log_weights(params), block)
        results: dict[str, NDArray] = {}
        for name in outputs:
            shape = (len(block), self.component_count) if name == "probability" else (len(block),)
            results[name] = np.empty(shape, np.int32 if name == "prediction" else np.float64)
        start = 0
        for tile in self.score_tiles(params, block):
            rows = slice(start, start + len(tile.rows))
            start = rows.stop
            if "prediction" in outputs:
                results["prediction"][rows] = find_best_components(tile.scores)
            if "probability" in outputs or "log_density" in outputs:
                compute_posterior(tile)
            if "probability" in outputs:
                results["probability"][rows] = tile.scores.T
            if "log_density" in outputs:
                results["log_density"][rows] = tile.log_densities
        return results

    def impute_values(self, params: Params, block: Block, rng: np.random.Generator | None) -> Array:
        family = self.family
        parts = []
        for tile in self.score_tiles(params, block):
            compute_posterior(tile)
            rows = tile.rows
            if rng is None:
                means = capabilities.compute_expected_values(family, params, rows, tile.cache)
                imputed = (means * tile.scores[:, None]).sum(axis=0)
            else:
                components = draw_components(tile.scores, rng.random(len(rows)))
                imputed = capabilities.draw_missing_values(family, params, components, rows, rng)
            parts.append(np.where(np.isnan(rows.values), imputed, rows.values))
        return np.hstack(parts)

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        component_indices = rng.choice(self.component_count, len(rows), p=params.weights)
        self.family.draw(params, component_indices, rows, rng)

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        weights = build_component_table("Components", ["weight"], params.weights)
        return [weights, *self.family.describe_params(params)]

    def plot_fit(self, request: PlotRequest) -> Figure | None:
        return plot_mixture(self, self.family, request)

    def prepare(self, context: FitContext) -> PreparedMixture:
        row_count = len(context.sample.rows)
        if row_count < self.component_count and context.fixed.keys() <= _NON_LOCATION_PARAMETERS:
            raise DataError(
                f"k={self.component_count} is more than the data's "
                f"{format_count(row_count, 'distinct row')}; lower k"
            )
        family = self.family.prepare(replace(context, component_count=self.component_count))
        limits = measure_data_limits(family, self.component_count, context)
        return PointEstimateMixture(
            self.settings, family, context.is_supervised, context.sample.typical_weight, limits
        )


def _compute_log_weights(params: Params) -> Array:
    return compute_log(params.weights, LOG_IMPOSSIBLE)
