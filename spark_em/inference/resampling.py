"""Reweightings of the same blocks: bootstrap replicates, and a held-out part."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.stats import binom

from spark_em.core.blocks import Block
from spark_em.core.sample import Sample
from spark_em.kernels.hashing import Keys, hash_rows, to_uniforms

#: Makes the held-out rows independent of the driver's sample, which is selected by unsalted keys.
_HOLDOUT_SALT = 0x5EED
#: A row is too heavy to go to one side if it has this many times the lowest weight in the sample,
_FREQUENT_WEIGHT_FACTOR = 10
#: and this fraction of the total weight.
_FREQUENT_FRACTION = 1 / 1024


@dataclass(frozen=True)
class BootstrapReweighting:
    """The Bayesian bootstrap (Rubin, 1981): a row of weight w gets a weight drawn from Gamma(w).

    The draws depend on a row's position, because identical rows must vary independently.
    """

    seed: int
    replicate_index: int

    def __call__(self, block: Block) -> Block:
        entropy = [self.seed, self.replicate_index, len(block.position), *block.position]
        return block.with_weights(np.random.default_rng(entropy).standard_gamma(block.weights))


@dataclass(frozen=True)
class HoldoutReweighting:
    """Selects the held-out `fraction` of the rows or, if `is_training`, the other rows.

    A row's content determines its side. An integer weight stands for that many duplicates, each
    with a side of its own. The rows with `frequent_keys` are divided in proportion.
    """

    fraction: float
    seed: int
    frequent_keys: Keys
    is_training: bool = False

    def __call__(self, block: Block) -> Block:
        draws = to_uniforms(hash_rows(block, _HOLDOUT_SALT + self.seed))
        is_frequent = np.isin(hash_rows(block), self.frequent_keys)
        fractions = np.where(is_frequent, self.fraction, (draws < self.fraction).astype(float))
        is_duplicated = (block.weights > 1) & (block.weights % 1 == 0)
        if is_duplicated.any():
            counts = block.weights[is_duplicated]
            held_out_counts = np.maximum(binom.ppf(draws[is_duplicated], counts, self.fraction), 0)
            fractions[is_duplicated] = held_out_counts / counts
        weights = block.weights * (1 - fractions if self.is_training else fractions)
        return block.with_weights(weights)[np.flatnonzero(weights)]


def build_holdout(sample: Sample, fraction: float, seed: int) -> HoldoutReweighting:
    """Return the reweighting that holds out a `fraction` of the data that `sample` is from."""
    weights = sample.rows.weights
    min_weight = max(_FREQUENT_WEIGHT_FACTOR * weights.min(), _FREQUENT_FRACTION * weights.sum())
    return HoldoutReweighting(fraction, seed, hash_rows(sample.rows)[weights >= min_weight])
