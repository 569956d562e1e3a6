"""Invalid values, counted over all the data and reported in one error."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import SupportsInt

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.errors import DataError
from spark_em.core.messages import format_count

_MAX_REPORTED_ERRORS = 5


@dataclass
class ValidationErrors:
    """Tasks return these as values, so that Spark does not retry and the user sees one message.

    Attributes:
        occurrences: For each column and hint, the number of rows and the first invalid value.
    """

    occurrences: dict[tuple[str, str], tuple[int, str]] = field(default_factory=dict)

    def add_error(self, column: str, hint: str, row_count: SupportsInt, example: str) -> None:
        """Record `row_count` invalid rows. `hint` states the requirement or the correction."""
        previous_count, first_example = self.occurrences.get((column, hint), (0, example))
        self.occurrences[column, hint] = previous_count + int(row_count), first_example

    def add_invalid_values(
        self, feature_names: Sequence[str], values: Array, is_invalid: Mask, hint: str
    ) -> None:
        """Record the elements of `values` (d, n) at which `is_invalid` is true."""
        for index in np.flatnonzero(is_invalid.any(axis=1)).tolist():
            invalid = values[index, is_invalid[index]]
            example = "null" if np.isnan(invalid[0]) else f"{invalid[0]:.12g}"
            self.add_error(feature_names[index], hint, len(invalid), example)

    def merge_errors(self, other: ValidationErrors) -> None:
        for (column, hint), (row_count, example) in other.occurrences.items():
            self.add_error(column, hint, row_count, example)

    def __add__(self, other: ValidationErrors) -> ValidationErrors:
        merged = ValidationErrors(dict(self.occurrences))
        merged.merge_errors(other)
        return merged

    def raise_if_any(self) -> None:
        lines = [
            f'column "{column}" holds {example} in {format_count(row_count, "row")}; {hint}'
            for (column, hint), (row_count, example) in self.occurrences.items()
        ]
        if (omitted_count := len(lines) - _MAX_REPORTED_ERRORS) > 0:
            lines[_MAX_REPORTED_ERRORS:] = [f"and {omitted_count} more problems"]
        if lines:
            raise DataError("\n".join(lines))
