"""Uniform grids of abilities, on which the trapezoid rule integrates each person's posterior."""

import functools
import math

import numpy as np

from spark_em.core.arrays import Array
from spark_em.models.irt.curves import DISCRIMINATION, compute_logistic_tails

#: The ends of the grid, in standard deviations. The mass beyond them is 2e-9.
GRID_RADIUS = 6.0
#: The posterior's standard deviation falls as 1 / sqrt(thresholds), so items of ordinary slopes
#: need this × sqrt(thresholds) nodes.
_NODES_PER_ROOT_THRESHOLD = 9
#: The bounds on that base count. A pass takes time in proportion to the number of nodes.
_MIN_BASE_NODES = 41
_MAX_BASE_NODES = 401
#: The relative error for a normal posterior is 2 exp(-2π² (deviation / spacing)²): 2e-6 here.
_MAX_SPACING_PER_DEVIATION = 1.2
#: That for a logistic curve is about exp(-2π² / (discrimination × spacing)): 2e-6 here.
_MAX_LOGITS_PER_SPACING = 1.5
#: The grid is refined in steps of this factor, so that it seldom changes during a fit.
_REFINEMENT_FACTOR = 1.5
#: No finer spacing is requested. It resolves 20,000 items of discrimination 15, and one of 1,500.
_MIN_SPACING = 1e-3
#: The number of grids that are kept; a fit uses a few.
_CACHED_GRID_COUNT = 32


@functools.lru_cache(_CACHED_GRID_COUNT)
def build_grid(node_count: int, radius: float = GRID_RADIUS) -> Array:
    grid = np.linspace(-radius, radius, node_count)
    grid.setflags(write=False)
    return grid


def count_base_nodes(threshold_count: int) -> int:
    node_count = 1 + math.ceil(_NODES_PER_ROOT_THRESHOLD * math.sqrt(threshold_count))
    return min(max(node_count, _MIN_BASE_NODES), _MAX_BASE_NODES)


def select_grid(items: Array, base_node_count: int, radius: float) -> Array:
    """Return a grid that resolves the steepest curve of `items` and the narrowest posterior."""
    slopes = np.abs(items[:, DISCRIMINATION])
    grid = _refine_grid(base_node_count, radius, _MAX_LOGITS_PER_SPACING / max(slopes.max(), 1))
    # The curvature of an answer's log probability is at most slope² × Σ p (1 - p), over the one or
    # two thresholds that bound its grade.
    upper_tails, lower_tails = compute_logistic_tails(items, grid)
    variances = upper_tails * lower_tails
    variances[:, :, 1:] += variances[:, :, :-1]
    max_precision = 1 + (variances.max(axis=2) @ slopes**2).max()
    return _refine_grid(len(grid), radius, _MAX_SPACING_PER_DEVIATION / math.sqrt(max_precision))


def _refine_grid(node_count: int, radius: float, max_spacing: float) -> Array:
    interval_count = node_count - 1
    while 2 * radius / interval_count > max(max_spacing, _MIN_SPACING):
        interval_count = math.ceil(_REFINEMENT_FACTOR * interval_count)
    return build_grid(interval_count + 1, radius)
