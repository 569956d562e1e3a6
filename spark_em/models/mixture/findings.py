"""The findings of a mixture: an unidentified model, and degenerate components."""

import math
from dataclasses import dataclass

from spark_em.core.arrays import Array
from spark_em.core.findings import Finding
from spark_em.core.messages import format_count, format_names
from spark_em.core.model import FitContext
from spark_em.core.records import Params
from spark_em.core.space import FixedValueSpace
from spark_em.families import capabilities
from spark_em.families.base import PreparedFamily, list_parameter_names
from spark_em.models.mixture.identifiability import (
    count_degrees_of_freedom,
    count_redundant_parameters,
)
from spark_em.models.mixture.space import build_mixture_space


@dataclass(frozen=True)
class DataLimits:
    """What the data can support. The default sets no limit, as for a model with a prior.

    Attributes:
        sample_size: See `FitContext`.
        parameter_count: The number of the model's free parameters.
        identified_count: An upper bound on the number of them that the data identifies.
    """

    sample_size: float = math.inf
    parameter_count: int = 0
    identified_count: int = 0


def measure_data_limits(family: PreparedFamily, k: int, context: FitContext) -> DataLimits:
    variables = capabilities.list_finite_variables(family, context.sample.rows)
    if variables is None or context.is_supervised or k == 1:
        return DataLimits(context.sample_size)
    space = FixedValueSpace(build_mixture_space(family, k), context.fixed)
    parameter_count = sum(space.count_free_parameters().values())
    redundant_count = 0 if context.fixed else count_redundant_parameters(tuple(variables), k)
    identified_count = count_degrees_of_freedom(variables, parameter_count - redundant_count)
    return DataLimits(context.sample_size, parameter_count, identified_count)


def report_unidentified_model(family: PreparedFamily, limits: DataLimits) -> list[Finding]:
    if limits.identified_count >= limits.parameter_count:
        return []
    names = [field.name for field in family.fields if field.name not in family.settings.predictors]
    message = (
        f"the model is not identified: it has {format_count(limits.parameter_count, 'parameter')}, "
        f"and the table of {format_names(names)} determines at most {limits.identified_count:,}, "
        "so other estimates fit equally well; lower k or add columns"
    )
    return [Finding("unidentified-model", message, has_information=False)]


def report_degenerate_components(
    family: PreparedFamily, params: Params, proportions: Array, sample_size: float
) -> list[Finding]:
    """Return a finding for each component, of given `proportions` (k,), that is too narrow."""
    findings = []
    for narrow in capabilities.find_narrow_components(family, params, proportions, sample_size):
        columns = format_names(narrow.columns)
        subject = f"component {narrow.component}"
        if narrow.is_collapsed:
            message = (
                f"{subject} does not vary in some direction of {columns}; its variance there is a "
                "floor, on which the log-likelihood depends"
            )
            if narrow.is_on_rounded_value:
                message += ", as it sits on one rounded value; try a lower k"
        elif narrow.is_on_rounded_value:
            message = (
                f"{subject} sits on one rounded value of {columns}: it is narrower than the "
                "rounding, which inflates the log-likelihood; try a lower k"
            )
        else:
            message = (
                f"{subject} is nearly degenerate in {columns}: its standard deviation there is "
                f"{narrow.deviation_ratio:.2g} times the pooled one"
            )
            if narrow.has_few_rows:
                row_count = round(proportions[narrow.component] * sample_size)
                message += f", and it has only about {format_count(row_count, 'row')}"
        is_irregular = narrow.is_collapsed or narrow.has_few_rows or narrow.is_on_rounded_value
        names = list_parameter_names(family) if is_irregular else []
        undefined_errors = {name: [narrow.component] for name in names}
        proportion = (
            {} if narrow.has_few_rows else {narrow.component: float(proportions[narrow.component])}
        )
        findings.append(
            Finding(
                "degenerate-component", message, undefined_errors, component_proportions=proportion
            )
        )
    return findings
