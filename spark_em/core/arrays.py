"""Type aliases for arrays, and their allocation."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Integers = NDArray[np.integer]
Mask = NDArray[np.bool_]

_CACHE_LINE_BYTES = 64
_CACHE_LINE_VALUES = _CACHE_LINE_BYTES // 8
#: A smaller matrix fits in a 32 KB L1 cache, where alignment gains less than it costs.
_MIN_ALIGNED_VALUES = 4096


def allocate_aligned_matrix(row_count: int, column_count: int) -> Array:
    """Return an uninitialized matrix that starts on a cache line, unless it is small."""
    size = row_count * column_count
    if size < _MIN_ALIGNED_VALUES:
        return np.empty((row_count, column_count))
    buffer = np.empty(size + _CACHE_LINE_VALUES)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // 8
    return buffer[start : start + size].reshape(row_count, column_count)
