"""Gene counting: a multinomial over genotypes, of which only the phenotypes are observed.

Genotype g has the probability coefficients[g] × frequencies[a] × frequencies[b], where a and b are
its two genes. The E step divides each phenotype's count among its genotypes and counts their genes.
The M step turns those counts into frequencies.

Statistics: `gene_counts`, the expected number of each gene.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError
from spark_em.core.fields import Category
from spark_em.core.messages import format_names
from spark_em.core.model import PreparedModel
from spark_em.core.probabilities import compute_log
from spark_em.core.records import Params, Statistics
from spark_em.core.schema import ColumnUsage, Schema, build_column_usage
from spark_em.core.validation import ValidationErrors
from spark_em.core.values import TEXT_TYPE

#: The gene index that stands for a factor of 1.
NO_GENE = -1
#: A floor for a probability that divides a count. Counts up to 10¹⁸ do not overflow.
MIN_DIVISOR = 1e-290


def describe_phenotype_column(column: str | None) -> ColumnUsage:
    """Return the usage of a `column` setting, where None means the table's only column."""
    return build_column_usage(None if column is None else [column], categorical=True)


def select_phenotype_field(
    schema: Schema, column: str | None, phenotypes: Sequence[str]
) -> Category:
    if column is None and len(schema.names) != 1:
        raise DataError(
            f"column= must say which column holds the classes: {format_names(schema.names)}"
        )
    return Category(column or schema.names[0], tuple(phenotypes), value_type=TEXT_TYPE)


@dataclass(frozen=True, eq=False)
class GenotypeTable:
    """For each genotype: its phenotype, its coefficient, and its two `gene_indices` (2, m)."""

    phenotype_indices: Integers
    coefficients: Array
    gene_indices: Integers

    def compute_probabilities(self, frequencies: Array) -> tuple[Array, NDArray]:
        """Return the probabilities of the genotypes, and those of the phenotypes."""
        factors = np.append(frequencies, 1.0)[self.gene_indices]
        genotype_probabilities = self.coefficients * factors.prod(axis=0)
        return genotype_probabilities, np.bincount(self.phenotype_indices, genotype_probabilities)

    def count_genes(self, genotype_counts: Array, gene_count: int) -> NDArray:
        """Return the number of each gene in genotypes with the given counts."""
        bins = self.gene_indices.ravel() - NO_GENE
        return np.bincount(bins, np.tile(genotype_counts, 2), gene_count + 1)[1:]


@dataclass(frozen=True, eq=False)
class GeneCountingModel(PreparedModel):
    """A model of the phenotypes in `column`. A subclass maps its parameters to frequencies."""

    column: str
    genotypes: GenotypeTable

    @abstractmethod
    def get_frequencies(self, params: Params) -> Array:
        """Return the frequency of each gene."""

    def check(self, block: Block, errors: ValidationErrors) -> None:
        is_missing = np.isnan(block.values)
        errors.add_invalid_values([self.column], block.values, is_missing, "filter them out")

    def e_step(self, params: Params, block: Block) -> Statistics:
        table = self.genotypes
        frequencies = self.get_frequencies(params)
        genotype_probabilities, probabilities = table.compute_probabilities(frequencies)
        counts = np.bincount(block.values[0].astype(int), block.weights, len(probabilities))
        ratios = counts / np.maximum(probabilities, MIN_DIVISOR)
        genotype_counts = genotype_probabilities * ratios[table.phenotype_indices]
        is_observed = counts > 0
        return Statistics(
            gene_counts=table.count_genes(genotype_counts, len(frequencies)),
            log_likelihood=counts[is_observed] @ compute_log(probabilities[is_observed], -np.inf),
        )

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        _, probabilities = self.genotypes.compute_probabilities(self.get_frequencies(params))
        return {"log_density": compute_log(probabilities, -np.inf)[block.values[0].astype(int)]}

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        _, probabilities = self.genotypes.compute_probabilities(self.get_frequencies(params))
        rows.values[0] = rng.choice(len(probabilities), len(rows), p=probabilities)
