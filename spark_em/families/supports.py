"""Checks of the supports that several families share. A missing value passes them."""

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block
from spark_em.core.validation import ValidationErrors
from spark_em.families.base import BoundFamily


def find_invalid_counts(values: Array) -> Mask:
    """Return where `values` are negative or fractional."""
    return (values < 0) | (np.floor(values) < values)


def check_positive_values(family: BoundFamily, block: Block, errors: ValidationErrors) -> None:
    hint = f"a {family.settings.kind} value is above 0"
    errors.add_invalid_values(family.feature_names, block.values, block.values <= 0, hint)
