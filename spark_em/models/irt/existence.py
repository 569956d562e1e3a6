"""Whether an item response model has a finite estimate, and whether its table identifies it."""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np

from spark_em.core.errors import DataError
from spark_em.core.findings import Finding
from spark_em.core.messages import format_count, format_names
from spark_em.core.model import FitContext
from spark_em.core.records import Params
from spark_em.models.irt.curves import ItemCurves, compute_logistic_tails
from spark_em.models.irt.initialization import count_grades
from spark_em.models.irt.quadrature import build_grid, count_base_nodes
from spark_em.models.irt.space import MAX_DISCRIMINATION, ItemSpace

#: Two items show one association, which determines only the product of their discriminations.
_MIN_ITEMS_FOR_DISCRIMINATIONS = 3
#: The passes by ability, relative to those by guessing, below which no table could detect them.
_MIN_PASS_RATIO = 1e-5


def reject_constant_items(curves: ItemCurves, context: FitContext, names: Sequence[str]) -> None:
    """Raise a DataError if an intercept diverges because all answers to its item are equal."""
    count_block = functools.partial(count_grades, curves)
    has_grade = count_block(context.sample.rows).grade_weights > 0
    if not context.sample.is_complete and (has_grade.sum(axis=1) < 2).any():
        has_grade = context.aggregate(count_block).grade_weights > 0
    for name, grade_count, item_has_grade in zip(
        names, curves.grade_counts, has_grade, strict=True
    ):
        has_threshold = grade_count >= 2
        if item_has_grade.sum() >= 2 or (has_threshold and curves.priors.intercept is not None):
            continue
        if curves.form == "graded":
            verb = "gives the same answer to"
        else:
            verb = "passes" if item_has_grade[1] else "fails"
        hint = "leave it out, or give an intercept_prior" if has_threshold else "leave it out"
        raise DataError(f'everyone {verb} item "{name}", so it has no finite difficulty; {hint}')


def reject_diverged_discriminations(params: Params, names: Sequence[str]) -> None:
    diverged_indices = np.flatnonzero(np.abs(params.discrimination) > MAX_DISCRIMINATION)
    if len(diverged_indices):
        diverged_names = format_names(names[index] for index in diverged_indices.tolist())
        raise DataError(
            f"the discrimination of {diverged_names} has no finite estimate below "
            f"{MAX_DISCRIMINATION:g}, as when an item repeats another or there are few people; "
            "leave it out, or give a discrimination_prior"
        )


def reject_diverged_intercepts(curves: ItemCurves, params: Params, names: Sequence[str]) -> None:
    """Raise a DataError if guessing alone explains an item, whose intercept then tends to -inf."""
    abilities = build_grid(count_base_nodes(curves.item_count))
    upper_tails, _ = compute_logistic_tails(curves.to_item_matrix(params), abilities)
    pass_rates = np.average(upper_tails[:, :, 0], axis=0, weights=np.exp(-0.5 * abilities**2))
    diverged_indices = np.flatnonzero(pass_rates < _MIN_PASS_RATIO * params.guessing)
    if len(diverged_indices):
        diverged_names = format_names(names[index] for index in diverged_indices.tolist())
        raise DataError(
            f"the intercept of {diverged_names} has no finite estimate, since guessing explains "
            "all correct answers; leave it out, or give an intercept_prior"
        )


def report_identification(
    curves: ItemCurves, fixed_names: Collection[str], names: Sequence[str]
) -> list[Finding]:
    """Return a finding if the table of answer patterns cannot determine the free parameters."""
    all_counts = ItemSpace(curves).count_free_parameters()
    free_counts = {name: count for name, count in all_counts.items() if name not in fixed_names}
    parameter_count = sum(free_counts.values())
    degrees_of_freedom = math.prod(curves.grade_counts.tolist()) - 1
    has_free_slopes = free_counts.get("discrimination", 0) == curves.item_count
    if parameter_count > degrees_of_freedom:
        cause = (
            f"it has {format_count(parameter_count, 'parameter')}, but their table of answers has "
            f"{format_count(degrees_of_freedom, 'degree')} of freedom"
        )
    elif has_free_slopes and curves.item_count < _MIN_ITEMS_FOR_DISCRIMINATIONS:
        cause = f"a discrimination for each item needs {_MIN_ITEMS_FOR_DISCRIMINATIONS} items"
    else:
        return []
    message = f"the {curves.form} model of {format_names(names)} is not identified: {cause}"
    return [Finding("unidentified-model", message, has_information=False)]
