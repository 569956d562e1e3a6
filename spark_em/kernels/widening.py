"""Conversion of stored float32 values to the float64 that all other kernels read."""

import numpy as np
from numba import types
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers
from spark_em.kernels.jit import INTEGER, Input, Output, compile_kernel


@compile_kernel(Input(2, types.float32), INTEGER, INTEGER, Input(1, INTEGER), Output(2))
def widen_values(
    values: NDArray[np.float32], start: int, stop: int, indices: Integers, out: Array
) -> None:
    """Copy `values[c, start:stop]` to the beginning of `out[indices[c]]`, for each c."""
    for c in range(len(values)):
        source = values[c, start:stop]
        destination = out[indices[c]]
        for t in range(len(source)):
            destination[t] = source[t]
