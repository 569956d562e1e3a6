"""What a formula learns from the training rows. A fit saves it, and scoring reuses it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from spark_em.core.findings import Finding
from spark_em.core.messages import format_names


class Recurrence(NamedTuple):
    """The polynomials q that are orthonormal on the training rows, up to a degree d.

    q₀ = 1 / norms[0], and norms[j + 1] qⱼ₊₁ = (x - centers[j]) qⱼ - norms[j] qⱼ₋₁.
    """

    centers: tuple[float, ...]
    norms: tuple[float, ...]


@dataclass(frozen=True)
class DesignState:
    """The data-dependent part of a design matrix, besides the levels.

    Attributes:
        recurrences: For each call of `poly` or `scale`, by its text.
        aliased_terms: The name of each dropped term, by its index among all the formula's terms.
    """

    recurrences: Mapping[str, Recurrence]
    aliased_terms: Mapping[int, str]

    def report_findings(self) -> list[Finding]:
        if not self.aliased_terms:
            return []
        message = (
            f"dropped the aliased terms {format_names(self.aliased_terms.values())}: each is "
            "zero, or a linear combination of the terms before it"
        )
        return [Finding("aliased-terms", message)]
