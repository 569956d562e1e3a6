"""The summary tables of a mixed model."""

from collections.abc import Sequence

import numpy as np

from spark_em.core.probabilities import TINY
from spark_em.core.records import Params
from spark_em.core.tables import Table
from spark_em.models.mixed.random_terms import RandomTerm

#: A grouping may have millions of groups; a printed summary shows only this many.
_MAX_DISPLAYED_GROUPS = 20


def build_summary_tables(
    coefficient_names: Sequence[str], terms: Sequence[RandomTerm], estimates: Params
) -> list[Table]:
    """Return the tables for `estimates`, which include the derived estimates."""
    coefficient_rows = list(zip(coefficient_names, estimates.coefficients, strict=True))
    fitted_terms = [term for term in terms if term.effects_name in estimates]
    return [
        Table("Coefficients", ["", "estimate"], coefficient_rows),
        _build_variance_table(terms, estimates),
        *(_build_effects_table(term, estimates) for term in fitted_terms),
    ]


def _build_variance_table(terms: Sequence[RandomTerm], estimates: Params) -> Table:
    rows: list[tuple[object, ...]] = []
    for term in terms:
        covariance = estimates[term.covariance_name]
        variances = covariance.diagonal()
        deviations = np.sqrt(variances)
        correlations = covariance / np.maximum(np.outer(deviations, deviations), TINY)
        rows += [
            (term.name, name, variances[index], deviations[index], *correlations[index, :index])
            for index, name in enumerate(term.design.term_names)
        ]
    rows.append(("residual", "", estimates.residual_variance, estimates.residual_variance**0.5))
    if "heritability" in estimates:
        rows.append(("heritability", "", estimates.heritability))
    correlation_count = max(term.effect_count for term in terms) - 1
    correlation_names = [f"correlation {index}" for index in range(correlation_count)]
    return Table("Variances", ["", "effect", "variance", "deviation", *correlation_names], rows)


def _build_effects_table(term: RandomTerm, estimates: Params) -> Table:
    labels = term.format_group_labels(estimates[term.groups_name].T)
    rows = list(zip(labels, *estimates[term.effects_name].T, strict=True))
    header = [term.name, *term.design.term_names]
    return Table(f"Effects of {term.name}", header, rows, _MAX_DISPLAYED_GROUPS)
