"""The variance ratios from which a mixed model starts.

Large and small groups can disagree about a variance, and each then has its own optimum, of which
one is often zero. Every model starts from each optimum of a one-way approximation that has several.
A model whose passes are cheap also starts from extreme and from random ratios.

A *ratio* is the variance of a scaled effect divided by σ², and a *relative factor* is the Λ of
`equations`: a square root of a term's matrix of ratios.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from spark_em.core.arrays import Array
from spark_em.models.mixed.equations import Equations
from spark_em.models.mixed.random_terms import RandomTerm

#: The lowest ratio, times the largest group's Σ z². The likelihood is linear from there to zero.
_MIN_RATIO_TIMES_SIZE = 0.01
#: The highest ratio of a start. PX-EM reaches any higher optimum from it in a few steps.
_MAX_RATIO = 100.0
#: The number of ratios at which a one-way likelihood is evaluated, evenly spaced in logarithms.
_GRID_SIZE = 64
#: In that likelihood, groups whose Σ z² differ by less than about a tenth share one size.
_BINS_PER_LOG_SIZE = 10
#: A group with less than this fraction of the largest Σ z² has only rounding error.
_MIN_SIZE_FRACTION = 1e-12
#: An optimum of a one-way likelihood is a start unless it is this many nats below the best one,
#: plus a fraction of the number of groups. The margin allows for the terms that it ignores.
_BASE_MARGIN = 10.0
_MARGIN_PER_GROUP = 0.5
#: The number of further starts for each free value of the covariances, and in all.
_STARTS_PER_PARAMETER = 5
_MAX_START_COUNT = 24
#: Further starts may add this much work to a pass, in entries of the factor: a few ms.
_WORK_BUDGET = 30_000


def generate_relative_factors(
    terms: Sequence[RandomTerm],
    equations: Equations,
    is_varied: Sequence[bool],
    reml: bool,
    rng: np.random.Generator,
) -> Iterator[list[Array]]:
    """Yield each term's relative factor for a finite number of starts.

    In the first, each term has the variance of the residual. A term that is not `is_varied` has
    that factor in all starts.
    """
    defaults = [np.eye(term.effect_count) / np.sqrt(term.effect_count) for term in terms]
    yield defaults

    min_ratios = {}
    for index in np.flatnonzero(is_varied).tolist():
        sizes, response_sums = equations.get_effect_sums(index)
        min_ratios[index] = min(_MIN_RATIO_TIMES_SIZE / sizes.max(), 1 / _MAX_RATIO)
        if equations.centers is not None:
            continue  # The sums are not those of the response.
        grid = np.geomspace(min_ratios[index], _MAX_RATIO, _GRID_SIZE)
        for effect in range(terms[index].effect_count):
            optima = _find_one_way_optima(
                sizes[:, effect], response_sums[:, effect], equations, reml, grid
            )
            if len(optima) == 1:
                continue  # The first start reaches it.
            for ratio in optima:
                factors = [factor.copy() for factor in defaults]
                factors[index][effect, effect] = np.sqrt(ratio)
                yield factors

    parameter_count = sum(int(np.tril(terms[index].covariance_mask).sum()) for index in min_ratios)
    start_count = min(
        _STARTS_PER_PARAMETER * parameter_count,
        _MAX_START_COUNT,
        _WORK_BUDGET // equations.pattern.entry_count,
    )
    changes = itertools.chain(
        _generate_extreme_factors(terms, min_ratios),
        _generate_random_factors(terms, min_ratios, rng),
    )
    for changed in itertools.islice(changes, start_count):
        yield [changed.get(index, default) for index, default in enumerate(defaults)]


def _find_one_way_optima(
    sizes: Array, response_sums: Array, equations: Equations, reml: bool, ratios: Array
) -> Array:
    """Return the local optima among `ratios` for the model with only one effect and its mean.

    `sizes` and `response_sums` are each group's Σ z² and Σ z y.
    """
    has_rows = sizes > _MIN_SIZE_FRACTION * sizes.max()
    sizes = sizes[has_rows]
    estimates = response_sums[has_rows] / sizes
    within_squares = max(equations.border_gram[-1, -1] - sizes @ estimates**2, 0.0)

    bins = (_BINS_PER_LOG_SIZE * np.log(sizes / sizes.min())).astype(int)
    if not bins.any():
        return np.empty(0)  # Balanced groups have one optimum, or a likelihood that is constant.
    counts, size_sums, estimate_sums, square_sums = (
        np.bincount(bins, values) for values in (None, sizes, estimates, estimates**2)
    )
    bin_sizes = size_sums / np.maximum(counts, 1)
    inflations = 1 + np.outer(ratios, bin_sizes)
    precisions = bin_sizes / inflations
    total_precisions = precisions @ counts
    between_squares = (
        precisions @ square_sums - (precisions @ estimate_sums) ** 2 / total_precisions
    )
    squares = np.maximum(within_squares + between_squares, np.finfo(float).tiny)
    deviances = equations.total_weight * np.log(squares) + np.log(inflations) @ counts
    if reml:
        deviances += np.log(total_precisions / squares)

    padded = np.pad(deviances, 1, constant_values=np.inf)
    is_optimum = (deviances < padded[:-2]) & (deviances <= padded[2:])
    margin = _BASE_MARGIN + _MARGIN_PER_GROUP * len(sizes)
    return ratios[is_optimum & (deviances < deviances.min() + 2 * margin)]


def _generate_extreme_factors(
    terms: Sequence[RandomTerm], min_ratios: dict[int, float]
) -> Iterator[dict[int, Array]]:
    """Yield factors by term index: each term near zero, and then each far above the residual."""
    for index, min_ratio in min_ratios.items():
        yield {index: np.sqrt(min_ratio) * np.eye(terms[index].effect_count)}
    for index in min_ratios:
        yield {index: np.sqrt(_MAX_RATIO) * np.eye(terms[index].effect_count)}


def _generate_random_factors(
    terms: Sequence[RandomTerm], min_ratios: dict[int, float], rng: np.random.Generator
) -> Iterator[dict[int, Array]]:
    """Yield factors by term index, with random principal axes and log-uniform ratios along them."""
    while True:
        factors = {}
        for index, min_ratio in min_ratios.items():
            term = terms[index]
            directions = np.where(term.covariance_mask, rng.normal(size=term.scaling.shape), 0.0)
            _, axes = term.compute_principal_axes(term.inverse_scaling @ directions)
            log_ratios = rng.uniform(np.log(min_ratio), np.log(_MAX_RATIO), term.effect_count)
            factors[index] = axes * np.exp(log_ratios / 2)
        yield factors
