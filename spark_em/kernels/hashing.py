"""Hash keys that depend only on a row's content."""

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, RaggedBlock
from spark_em.kernels.jit import (
    INTEGER,
    UNSIGNED,
    UNSIGNED_1,
    Input,
    Output,
    StridedInput,
    compile_inline,
    compile_kernel,
)

Keys = NDArray[np.uint64]

#: The increment of SplitMix64, 2⁶⁴ divided by the golden ratio.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_CANONICAL_NAN_BITS = np.uint64(0x7FF8000000000000)
#: The precision of a float64.
_UNIFORM_BITS = 53


@compile_inline
def _mix_bits(bits: np.uint64) -> np.uint64:
    """Apply the SplitMix64 finalizer, a bijection in which each input bit affects all others."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compile_inline
def _hash_value(key: np.uint64, value: float) -> np.uint64:
    """Return `key` updated with `value`. All NaNs hash alike, and so do both zeros."""
    bits = np.float64(value + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
    if np.isnan(value):
        bits = _CANONICAL_NAN_BITS
    return _mix_bits((key + _INCREMENT) ^ bits)


@compile_kernel(Output(1, UNSIGNED), StridedInput(2))
def _hash_columns(keys: Keys, columns: Array) -> None:
    for c in range(len(columns)):
        column = np.ascontiguousarray(columns[c])  # Not a copy; it lets the loop be vectorized.
        for t in range(len(keys)):
            keys[t] = _hash_value(keys[t], column[t])


@compile_kernel(Output(1, UNSIGNED), Input(1, INTEGER), StridedInput(2))
def _hash_entries(keys: Keys, offsets: Integers, values: Array) -> None:
    for t in range(len(keys)):
        for entry in range(offsets[t], offsets[t + 1]):
            for c in range(len(values)):
                keys[t] = _hash_value(keys[t], values[c, entry])


def hash_rows(block: Block, salt: int = 0) -> Keys:
    """Return a key for each row, from its values and label. Each `salt` gives independent keys."""
    keys = np.full(len(block), salt % 2**64, np.uint64)
    _hash_columns(keys, block.hashed_values)
    if isinstance(block, RaggedBlock):
        _hash_entries(keys, block.entries.offsets, block.entries.values)
    if block.labels is not None:
        _hash_columns(keys, block.labels[None])
    return keys


def to_uniforms(keys: Keys) -> Array:
    """Return a number in [0, 1) for each key."""
    return (keys >> np.uint64(64 - _UNIFORM_BITS)) * 2.0**-_UNIFORM_BITS


def compute_checksum(block: Block, keys: Keys | None = None) -> int:
    """Return a checksum of the rows and their weights, reusing `keys` from `hash_rows` if any.

    The sum over blocks, modulo 2⁶⁴, does not depend on the order or the partitioning of the rows.
    """
    keys = hash_rows(block) if keys is None else keys.copy()
    _hash_columns(keys, block.weights[None])
    return int(keys.sum())


@compile_kernel(Input(1, UNSIGNED), Input(1))
def sum_weights_by_key(keys: Keys, weights: Array) -> tuple[Integers, Array]:
    """Return the index of each distinct key's first occurrence, and the key's total weight."""
    # A hash table with linear probing, at most half full.
    capacity = 2
    while capacity < 2 * len(keys):
        capacity *= 2
    mask = np.uint64(capacity - 1)
    table = np.full(capacity, -1, np.int32)
    first_indices = np.empty(len(keys), np.int64)
    total_weights = np.zeros(len(keys))
    distinct_count = 0
    for t in range(len(keys)):
        slot = keys[t] & mask
        while table[slot] >= 0 and keys[first_indices[table[slot]]] != keys[t]:
            slot = (slot + UNSIGNED_1) & mask
        if table[slot] < 0:
            table[slot] = distinct_count
            first_indices[distinct_count] = t
            distinct_count += 1
        total_weights[table[slot]] += weights[t]
    return first_indices[:distinct_count], total_weights[:distinct_count]
