"""The rows that the sample represents poorly. The first full pass returns them to the driver."""

from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, concatenate_blocks
from spark_em.core.probabilities import compute_log
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.fitting.strategies import BlockScorer
from spark_em.kernels.hashing import hash_rows, sum_weights_by_key

#: Enough rows to place a few components, and few enough for every task to return.
_MAX_OUTLIER_COUNT = 512
#: A component with fewer rows in the sample may cover several clusters of the full data.
SMALL_COMPONENT_ROW_COUNT = 64
#: It must also be this far below the average size, or some of many components would always be.
_MAX_SMALL_COMPONENT_FRACTION = 1 / 16
#: Bounds the matrix of probabilities, which has this many values for each component.
_BATCH_ROW_COUNT = 1024
#: Two quantiles of the log density, a factor of ten apart, that give the slope of its lower tail.
_TAIL_QUANTILES = (0.002, 0.02)
#: In nats: a smaller total shortfall of the outliers' log densities does not repay another search.
_MIN_TOTAL_SHORTFALL = 30


@dataclass(frozen=True)
class OutlierRows:
    """Distinct rows, in ascending order of their log densities."""

    rows: Block
    log_densities: Array

    def __add__(self, other: OutlierRows) -> OutlierRows:
        if not len(other.rows):
            return self
        log_densities = np.concatenate([self.log_densities, other.log_densities])
        return _select_least_likely(concatenate_blocks([self.rows, other.rows]), log_densities)


@dataclass(frozen=True)
class OutlierFilter:
    """Selects the rows that are below `min_log_density` without the `small_components`."""

    min_log_density: float
    small_components: Integers

    def find_outliers(self, model: BlockScorer, params: Params, block: Block) -> OutlierRows:
        has_small_components = len(self.small_components) > 0
        outputs = ["log_density", "prediction"] if has_small_components else ["log_density"]
        scores = model.score(params, block, outputs)
        is_outlier = scores["log_density"] < self.min_log_density
        if has_small_components:
            members = np.flatnonzero(np.isin(scores["prediction"], self.small_components))
            for batch in np.array_split(members, len(members) // _BATCH_ROW_COUNT + 1):
                # A small component may only overfit part of a large one, which explains its rows.
                log_shares = self._compute_log_large_shares(model, params, block[batch])
                is_outlier[batch] |= (
                    scores["log_density"][batch] + log_shares < self.min_log_density
                )
        rows = block[np.flatnonzero(is_outlier)]
        return _select_least_likely(rows, scores["log_density"][is_outlier])

    def _compute_log_large_shares(self, model: BlockScorer, params: Params, rows: Block) -> Array:
        """Return the log of the fraction of each row's density that large components supply."""
        if not len(rows):
            return np.empty(0)
        probabilities = model.score(params, rows, ["probability"])["probability"]
        probabilities[:, self.small_components] = 0
        return compute_log(probabilities.sum(axis=1))

    def is_significant(self, outliers: OutlierRows, typical_weight: float) -> bool:
        """Return whether the `outliers` could change where the components should be."""
        if len(self.small_components) and len(outliers.rows):
            return True
        shortfalls = np.maximum(self.min_log_density - outliers.log_densities, 0)
        return bool(outliers.rows.weights @ shortfalls > _MIN_TOTAL_SHORTFALL * typical_weight)


def build_outlier_filter(
    model: BlockScorer, params: Params, sample: Sample, component_count: int, row_count: int
) -> OutlierFilter:
    """Return a filter at the sample's tail, extrapolated to the lowest of `row_count` rows."""
    scores = model.score(params, sample.rows, ["log_density", "prediction"])
    lower, upper = np.quantile(scores["log_density"], _TAIL_QUANTILES)
    min_log_density = lower - (upper - lower) * np.log10(_TAIL_QUANTILES[0] * row_count)
    component_weights = np.bincount(scores["prediction"], sample.rows.weights, component_count)
    is_small = component_weights < SMALL_COMPONENT_ROW_COUNT * sample.typical_weight
    is_small &= component_weights < _MAX_SMALL_COMPONENT_FRACTION * component_weights.mean()
    return OutlierFilter(float(min_log_density), np.flatnonzero(is_small))


def _select_least_likely(rows: Block, log_densities: Array) -> OutlierRows:
    keys = hash_rows(rows)
    first_indices, weights = sum_weights_by_key(keys, rows.weights)
    order = np.lexsort([keys[first_indices], log_densities[first_indices]])[:_MAX_OUTLIER_COUNT]
    selected = first_indices[order]
    return OutlierRows(rows[selected].with_weights(weights[order]), log_densities[selected])
