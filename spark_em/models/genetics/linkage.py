"""Genetic linkage (Rao, 1973), the first example of Dempster, Laird and Rubin (1977).

Offspring fall into four classes with probabilities ½ + θ/4, (1 - θ)/4, (1 - θ)/4 and θ/4. The
latent variable is the number of the first class that belong to its θ/4 part.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.constraints import Probability, Real
from spark_em.core.errors import SettingError
from spark_em.core.fields import Field
from spark_em.core.messages import format_names
from spark_em.core.model import ModelSettings
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import ColumnUsage, Schema
from spark_em.core.settings import assign_setting, declare_setting, validate_levels
from spark_em.models.genetics.gene_counting import (
    NO_GENE,
    GeneCountingModel,
    GenotypeTable,
    describe_phenotype_column,
    select_phenotype_field,
)

#: The five terms ½, θ/4, (1 - θ)/4, (1 - θ)/4 and θ/4. Gene 0 has frequency θ, and gene 1 the rest.
_GENOTYPES = GenotypeTable(
    phenotype_indices=np.array([0, 0, 1, 2, 3]),
    coefficients=np.array([2, 1, 1, 1, 1]) / 4,
    gene_indices=np.array([[NO_GENE, 0, 1, 1, 0], [NO_GENE] * 5]),
)
#: The gradient divides by at least this: about the smallest 1 - θ above 0 that float64 holds.
_MIN_FREQUENCY = 1e-16


@dataclass(frozen=True)
class GeneticLinkage(ModelSettings):
    """The linkage parameter θ, from one row for each offspring or from counts as weights.

    Parameters: `theta`.

    Args:
        column: The column that holds the class. By default, the only column.
        classes: The names of the four classes in that column, in the order of the probabilities
            ½ + θ/4, (1 - θ)/4, (1 - θ)/4 and θ/4.
    """

    kind: ClassVar[str] = "genetic-linkage"

    column: str | None = declare_setting("the column of classes (default: the only one)", None)
    classes: Sequence[str] = declare_setting("the four classes", ("AB", "Ab", "aB", "ab"), nargs=4)

    def __post_init__(self) -> None:
        assign_setting(self, "classes", validate_levels("classes", self.classes))
        if len(self.classes) != 4:
            raise SettingError(f"classes must name four classes; got {format_names(self.classes)}")

    def describe_columns(self) -> ColumnUsage:
        return describe_phenotype_column(self.column)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        return (select_phenotype_field(schema, self.column, self.classes),)

    def bind(self, fields: tuple[Field, ...]) -> BoundGeneticLinkage:
        return BoundGeneticLinkage(fields[0].name, _GENOTYPES)


class BoundGeneticLinkage(GeneCountingModel):
    def constraints(self, width: int) -> dict[str, Real]:
        return {"theta": Probability()}

    def get_frequencies(self, params: Params) -> Array:
        return np.array([params.theta, 1 - params.theta])

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        yield Params(theta=0.5)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        """Return the fraction of the informative offspring that are not recombinant."""
        if not stats.gene_counts.any():
            return params
        coupled_count, recombinant_count = stats.gene_counts
        return Params(theta=coupled_count / (coupled_count + recombinant_count))

    def gradient(self, stats: Statistics, params: Params) -> Params:
        frequencies = np.maximum(self.get_frequencies(params), _MIN_FREQUENCY)
        coupled_gradient, recombinant_gradient = stats.gene_counts / frequencies
        return Params(theta=coupled_gradient - recombinant_gradient)
