"""Keys that number the components the same way in every run."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.probabilities import TINY

#: Centers that differ by less than this fraction of their range are tied, so the next key decides.
SORT_RESOLUTION = 1e-6
#: If all centers agree to this relative precision, their range is convergence error.
_RELATIVE_PRECISION = 1e-9


def round_sort_keys(centers: Array) -> Array:
    """Return `centers` (k, m) as whole numbers, such that nearly equal ones are tied."""
    offsets = centers - centers[0]
    min_resolutions = _RELATIVE_PRECISION * np.abs(centers[0]) + TINY
    resolutions = np.maximum(SORT_RESOLUTION * np.abs(offsets).max(axis=0), min_resolutions)
    return np.round(offsets / resolutions)
