"""Properties of an estimate that limit how it can be interpreted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from spark_em.core.records import Params


@dataclass(frozen=True)
class Finding:
    """One diagnostic of a fit, such as a Heywood case.

    A saved model holds `code` and `message`. Standard errors recompute the findings from the rows.

    Attributes:
        code: A stable identifier, such as "heywood-case".
        message: A sentence that names the column or component.
        undefined_errors: For each public parameter, the indices along its first axis whose
            standard errors are NaN; None stands for all of them.
        has_information: False if the information matrix is singular, so no standard error exists.
        component_proportions: By index, the shares of the rows of any degenerate components that
            new rows would join too, as on a point mass.
    """

    code: str
    message: str
    undefined_errors: Mapping[str, Sequence[int] | None] = field(
        default_factory=dict, compare=False, repr=False
    )
    has_information: bool = field(default=True, compare=False, repr=False)
    component_proportions: Mapping[int, float] = field(
        default_factory=dict, compare=False, repr=False
    )


def mask_undefined_errors(errors: Params, findings: Sequence[Finding]) -> Params:
    """Return `errors` with NaN where one of `findings` leaves them undefined."""
    for finding in findings:
        for name, indices in finding.undefined_errors.items():
            masked = np.array(errors[name], float)
            masked[... if indices is None else list(indices)] = np.nan
            errors = errors.replace(**{name: masked})
    return errors
