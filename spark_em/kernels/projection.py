"""Projection and back-projection through the rows of a sparse system matrix.

Images are stored with padding after every 256 pixels. Otherwise, at the usual widths, all the
pixels of a column would map to one cache set.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from spark_em.core.arrays import Array, Integers
from spark_em.kernels.jit import (
    CACHE_LINE_VALUES,
    INTEGER,
    UNSIGNED_1,
    UNSIGNED_2,
    UNSIGNED_3,
    Input,
    Output,
    compile_kernel,
)
from spark_em.kernels.simd import Lowering

#: Common image widths are multiples of this, so the padding moves each row to another cache set.
_RUN_PIXELS = 256
_RUN_STRIDE = _RUN_PIXELS + CACHE_LINE_VALUES

_INT32 = ir.IntType(32)
#: The arguments of llvm.prefetch: for reading, with the highest locality, into the data cache.
_PREFETCH_OPTIONS = (_INT32(0), _INT32(3), _INT32(1))


def pad_image(pixels: Array) -> Array:
    """Return the flat, padded layout of an image."""
    run_count = -(-pixels.size // _RUN_PIXELS)
    runs = np.zeros((run_count, _RUN_STRIDE))
    flat_pixels = np.append(pixels, np.zeros(-pixels.size % _RUN_PIXELS))
    runs[:, :_RUN_PIXELS] = flat_pixels.reshape(-1, _RUN_PIXELS)
    return runs.ravel()


def unpad_sums(sums: Array, pixel_count: int) -> Array:
    """Return the two back-projections that `project_image` interleaves, as (2, pixel_count)."""
    runs = sums.reshape(-1, _RUN_STRIDE, 2)[:, :_RUN_PIXELS]
    return runs.transpose(2, 0, 1).reshape(2, -1)[:, :pixel_count]


def _emit_pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Sequence[ir.Value],
    pointee_type: ir.Type,
) -> ir.Value:
    """Emit the address of `args[0][args[1]]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee_type.as_pointer())


@intrinsic
def _prefetch_element(
    typing_context: Context, array: types.Array, index: types.Integer
) -> tuple[Signature, Lowering]:
    """Start to load array[index] into the cache. An index past the end is harmless."""

    def lower_call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        pointer = _emit_pointer(context, builder, signature, args, ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], function_type)
        builder.call(function, [pointer, *_PREFETCH_OPTIONS])

    return types.void(array, index), lower_call


@intrinsic
def _add_pair(
    typing_context: Context,
    array: types.Array,
    index: types.Integer,
    first: types.Float,
    second: types.Float,
    scale: types.Float,
) -> tuple[Signature, Lowering]:
    """Add (first, second) × scale to array[index : index + 2], with one load and one store."""

    def lower_call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> None:
        pair_type = ir.VectorType(ir.DoubleType(), 2)

        def build_pair(low: ir.Value, high: ir.Value) -> ir.Value:
            pair = builder.insert_element(pair_type(None), low, _INT32(0))
            return builder.insert_element(pair, high, _INT32(1))

        pointer = _emit_pointer(context, builder, signature, args, pair_type)
        terms = builder.fmul(build_pair(args[2], args[3]), build_pair(args[4], args[4]))
        builder.store(builder.fadd(builder.load(pointer, align=8), terms), pointer, align=8)

    return types.void(array, index, first, second, scale), lower_call


@compile_kernel(Input(1, INTEGER), *[Input(1)] * 7, Output(1))
def project_image(
    offsets: Integers,
    pixels: Array,
    probabilities: Array,
    image: Array,
    counts: Array,
    factors: Array,
    background: Array,
    weights: Array,
    sums: Array,
) -> Array:
    """Return each bin's mean, factor × (row · image) + background, or 1 if its weight is zero.

    Args:
        offsets: The start of each bin's row in `pixels` and `probabilities`.
        pixels: The column indices of the system matrix.
        probabilities: The entries of the system matrix.
        image: From `pad_image`.
        counts: One value for each bin, as are `factors`, `background` and `weights`.
        sums: Empty, or two values for each padded pixel, which accumulate the back-projections of
            counts / mean and of ones. A row is back-projected while it is still in the cache, and
            the next row is prefetched meanwhile.
    """
    means = np.ones(len(counts))
    bins = np.flatnonzero(weights)
    indices = np.empty(np.diff(offsets).max() if len(bins) else 0, np.uint32)
    for position, t in enumerate(bins):
        row_pixels = pixels[offsets[t] : offsets[t + 1]]
        row = probabilities[offsets[t] : offsets[t + 1]]
        for entry in range(len(row_pixels)):
            pixel = np.uint32(np.int32(row_pixels[entry]))
            indices[entry] = pixel + pixel // np.uint32(_RUN_PIXELS) * np.uint32(CACHE_LINE_VALUES)
        sum0 = sum1 = sum2 = sum3 = 0.0  # Independent sums, so that the additions overlap.
        group_count = len(row_pixels) // 4
        next_row_start = offsets[bins[min(position + 1, len(bins) - 1)]]
        for group in range(group_count):
            i = np.uint64(4 * group)
            sum0 += row[i] * image[indices[i]]
            sum1 += row[i + UNSIGNED_1] * image[indices[i + UNSIGNED_1]]
            sum2 += row[i + UNSIGNED_2] * image[indices[i + UNSIGNED_2]]
            sum3 += row[i + UNSIGNED_3] * image[indices[i + UNSIGNED_3]]
        for entry in range(4 * group_count, len(row_pixels)):
            sum0 += row[entry] * image[indices[entry]]
        means[t] = factors[t] * (sum0 + sum1 + sum2 + sum3) + background[t]
        if len(sums):
            sensitivity = weights[t] * factors[t]
            ratio = sensitivity * counts[t] / means[t] if means[t] else 0.0
            for group in range(group_count):
                _prefetch_element(pixels, next_row_start + 4 * group)
                _prefetch_element(probabilities, next_row_start + 4 * group)
                for entry in range(4):
                    i = np.uint64(4 * group + entry)
                    _add_pair(sums, 2 * indices[i], ratio, sensitivity, row[i])
            for entry in range(4 * group_count, len(row_pixels)):
                _add_pair(sums, 2 * indices[entry], ratio, sensitivity, row[entry])
    return means
