"""Allele frequencies from phenotypes under Hardy-Weinberg equilibrium (Ceppellini et al., 1955).

A genotype a/b has the probability 2 p_a p_b, or p_a² if a = b. The latent variable is each
individual's genotype, among those of its phenotype.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.constraints import Real, Simplex
from spark_em.core.errors import SettingError
from spark_em.core.fields import Field
from spark_em.core.model import ModelSettings
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import ColumnUsage, Schema
from spark_em.core.settings import assign_setting, declare_setting, validate_levels, validate_names
from spark_em.core.tables import Table
from spark_em.models.genetics.gene_counting import (
    MIN_DIVISOR,
    GeneCountingModel,
    GenotypeTable,
    describe_phenotype_column,
    select_phenotype_field,
)

#: Two alleles, in alphabetical order.
type Genotype = tuple[str, ...]

_ABO_PHENOTYPES = ("A=A/A,A/O", "B=B/B,B/O", "AB=A/B", "O=O/O")


@dataclass(frozen=True)
class AlleleFrequencies(ModelSettings):
    """Allele frequencies by gene counting, for any alleles and any pattern of dominance.

    Parameters: `frequencies`, in the order of `alleles`, which is alphabetical.

    Args:
        phenotypes: Each phenotype's genotypes, as in {"tall": ["T/T", "T/t"], "short": ["t/t"]}.
        column: The column that holds the phenotype. By default, the only column.
    """

    kind: ClassVar[str] = "allele-frequencies"

    phenotypes: Mapping[str, Sequence[str]] | Sequence[str] = declare_setting(
        "each phenotype with its genotypes", _ABO_PHENOTYPES, nargs="+"
    )
    column: str | None = declare_setting("the column of phenotypes (default: the only one)", None)

    @classmethod
    def abo(cls, column: str | None = None) -> Self:
        """Return the model of the blood groups "A", "B", "AB" and "O"."""
        return cls(_ABO_PHENOTYPES, column)

    def __post_init__(self) -> None:
        definitions = self.phenotypes
        if isinstance(definitions, Mapping):
            definitions = _format_definitions(definitions)
        assign_setting(self, "phenotypes", validate_names("phenotypes", definitions))
        self._validate_dominance_pattern()

    def _validate_dominance_pattern(self) -> None:
        counts = Counter(itertools.chain(*self._genotypes_by_phenotype.values()))
        for genotype in itertools.combinations_with_replacement(self.alleles, 2):
            if counts[genotype] != 1:
                raise SettingError(
                    f'the genotype "{"/".join(genotype)}" is listed {counts[genotype]} times; '
                    "each must belong to exactly one phenotype"
                )
        phenotype_count = len(self._genotypes_by_phenotype)
        if len(self.alleles) > phenotype_count:
            raise SettingError(
                f"{phenotype_count} phenotypes cannot identify the frequencies of "
                f"{len(self.alleles)} alleles"
            )

    @functools.cached_property
    def _genotypes_by_phenotype(self) -> dict[str, list[Genotype]]:
        genotypes_by_phenotype: dict[str, list[Genotype]] = {}
        for phenotype, genotypes in map(_parse_definition, self.phenotypes):
            genotypes_by_phenotype.setdefault(phenotype, []).extend(genotypes)
        return genotypes_by_phenotype

    @functools.cached_property
    def alleles(self) -> list[str]:
        """The alleles in alphabetical order."""
        genotypes = itertools.chain(*self._genotypes_by_phenotype.values())
        return sorted({allele for genotype in genotypes for allele in genotype})

    def describe_columns(self) -> ColumnUsage:
        return describe_phenotype_column(self.column)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        return (select_phenotype_field(schema, self.column, list(self._genotypes_by_phenotype)),)

    def bind(self, fields: tuple[Field, ...]) -> BoundAlleleFrequencies:
        genotype_lists = self._genotypes_by_phenotype.values()
        genotype_counts = list(map(len, genotype_lists))
        gene_indices = np.searchsorted(self.alleles, list(itertools.chain(*genotype_lists))).T
        table = GenotypeTable(
            phenotype_indices=np.repeat(np.arange(len(genotype_counts)), genotype_counts),
            coefficients=np.where(gene_indices[0] == gene_indices[1], 1.0, 2.0),
            gene_indices=gene_indices,
        )
        return BoundAlleleFrequencies(fields[0].name, table, self.alleles)


def _format_definitions(phenotypes: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a dict of phenotypes in the stored form, such as `A=A/A,A/O`."""
    names = validate_levels("phenotypes", phenotypes)
    definitions = []
    for name, genotypes in zip(names, phenotypes.values(), strict=True):
        validated = validate_names(f'the genotypes of "{name}"', genotypes)
        definitions.append(f"{name}={','.join(validated)}")
    return definitions


def _parse_definition(definition: str) -> tuple[str, list[Genotype]]:
    """Return the phenotype and the genotypes of text such as `A=A/A,A/O`."""
    phenotype, _, text = definition.rpartition("=")
    genotypes = [tuple(sorted(map(str.strip, pair.split("/")))) for pair in text.split(",")]
    if not phenotype or any(len(genotype) != 2 or not all(genotype) for genotype in genotypes):
        raise SettingError(
            f'a phenotype and its genotypes must have the form A=A/A,A/O; got "{definition}"'
        )
    return phenotype, genotypes


@dataclass(frozen=True, eq=False)
class BoundAlleleFrequencies(GeneCountingModel):
    alleles: Sequence[str]

    def constraints(self, width: int) -> dict[str, Real]:
        return {"frequencies": Simplex((len(self.alleles),))}

    def get_frequencies(self, params: Params) -> Array:
        return params.frequencies

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        allele_count = len(self.alleles)
        yield Params(frequencies=np.full(allele_count, 1 / allele_count))
        while True:  # An unusual pattern of dominance can have several optima.
            yield Params(frequencies=rng.dirichlet(np.ones(allele_count)))

    def m_step(self, stats: Statistics, params: Params) -> Params:
        return Params(frequencies=stats.gene_counts / stats.gene_counts.sum())

    def gradient(self, stats: Statistics, params: Params) -> Params:
        ratios = stats.gene_counts / np.maximum(params.frequencies, MIN_DIVISOR)
        return Params(frequencies=ratios - stats.gene_counts.sum())

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        rows = list(zip(self.alleles, params.frequencies, strict=True))
        return [Table("Alleles", ["", "frequency"], rows)]
