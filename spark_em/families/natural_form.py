"""Independent columns from an exponential family: log p(x) = h(x) + intercept + slopes · T(x).

Statistics: `observed_counts` Σγ over the rows that have each column, and `sums` Σγ T(x).
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.records import Params
from spark_em.families.base import BoundFamily, Totals
from spark_em.kernels.products import apply_affine, compute_weighted_sums


class NaturalParams(NamedTuple):
    """`intercepts` (k, d), and `slopes` (k, m × d) for the m sufficient statistics of a column."""

    intercepts: Array
    slopes: Array


class _Coefficients(NamedTuple):
    """`total_intercepts` (k,) serve complete rows; `slopes_and_intercepts` serve the others."""

    total_intercepts: Array
    slopes: Array
    slopes_and_intercepts: Array


class NaturalFormFamily(BoundFamily[Array]):
    """Supplies the E step from the natural parameters.

    The cache is T(x), followed for an incomplete tile by an indicator of each observed value.
    """

    @abstractmethod
    def compute_natural_params(self, params: Params) -> NaturalParams: ...

    def compute_sufficient_statistics(self, values: Array) -> Array:
        """Return T(x) as (m × d, n), with NaN where x is missing. Its first d rows are x."""
        return values

    def compute_log_base_measure(self, values: Array) -> Array | None:
        """Return h(x) summed over the columns, (n,), or None if it is zero."""
        return None

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> Array:
        coefficients = params.get_cached(self._compute_coefficients)
        terms = self.compute_sufficient_statistics(tile.values)
        if tile.has_missing:
            # An intercept counts only where its column is observed, so it multiplies an indicator.
            is_observed = ~np.isnan(terms)
            column_count = coefficients.slopes_and_intercepts.shape[1] - len(terms)
            terms = np.vstack([np.where(is_observed, terms, 0.0), is_observed[:column_count]])
            apply_affine(terms, coefficients.slopes_and_intercepts, offsets, out)
        else:
            apply_affine(terms, coefficients.slopes, offsets + coefficients.total_intercepts, out)
        if (log_base_measure := self.compute_log_base_measure(tile.values)) is not None:
            out += log_base_measure
        return terms

    def create_statistics(self, params: Params) -> Totals:
        coefficients = params.get_cached(self._compute_coefficients)
        k, term_count = coefficients.slopes.shape
        column_count = coefficients.slopes_and_intercepts.shape[1] - term_count
        return {
            "counts": np.zeros(k),
            "sums": np.zeros((k, term_count)),
            "observed_counts": np.zeros((k, column_count)),
        }

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: Array, weights: Array, totals: Totals
    ) -> None:
        sums = compute_weighted_sums(weights, cache)  # Its last column is the sum of the weights.
        term_count = totals["sums"].shape[1]
        totals["counts"] += sums[:, -1]
        totals["sums"] += sums[:, :term_count]
        totals["observed_counts"] += sums[:, term_count:-1] if tile.has_missing else sums[:, -1:]

    def _compute_coefficients(self, params: Params) -> _Coefficients:
        intercepts, slopes = self.compute_natural_params(params)
        return _Coefficients(
            intercepts.sum(axis=1), np.ascontiguousarray(slopes), np.hstack([slopes, intercepts])
        )
