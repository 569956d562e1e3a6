"""Lookup of groups, each identified by the level codes of one or more columns."""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, get_unit_weights
from spark_em.kernels.hashing import Keys, hash_rows


def compute_group_keys(codes: Array) -> Keys:
    """Return a hash of each combination of `codes` (columns, n)."""
    return hash_rows(Block(np.ascontiguousarray(codes), get_unit_weights(codes.shape[1])))


class GroupIndex:
    """Maps combinations of codes to their indices in `group_codes` (columns, m)."""

    def __init__(self, group_codes: Array) -> None:
        keys = compute_group_keys(group_codes)
        self._order = np.argsort(keys)
        self._sorted_keys = keys[self._order]

    def find_groups(self, codes: Array) -> Integers:
        """Return the index of each combination of `codes` (columns, n), or -1 if it is unknown."""
        keys = compute_group_keys(codes)
        positions = np.minimum(np.searchsorted(self._sorted_keys, keys), len(self._order) - 1)
        return np.where(self._sorted_keys[positions] == keys, self._order[positions], -1)
