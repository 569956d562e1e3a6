"""How much work a search may do.

Work is counted in nominal seconds, from a model of one core's speed and never from a clock, so that
the same data gives the same fit on any machine.
"""

import math
from typing import NamedTuple

from spark_em.core.blocks import SparseBlock
from spark_em.core.sample import Sample
from spark_em.core.sequences import SequenceBlock
from spark_em.optimizers.problem import Problem

# These were fitted to Gaussian mixtures of 1 to 30 columns, to within a factor of 2.

#: The exponential and the softmax, for each row and component.
_SECONDS_PER_SCORE = 6e-9
#: The distances and the moments, for each row and parameter value.
_SECONDS_PER_PRODUCT = 0.12e-9
#: Reading each value of a row beyond this many, when a tile no longer stays in the L2 cache.
_CACHED_WIDTH = 64
_SECONDS_PER_UNCACHED_VALUE = 5e-9
#: The M step, for each parameter value.
_SECONDS_PER_VALUE = 15e-9
#: The M step, for each component.
_SECONDS_PER_COMPONENT = 1e-6
#: With at most this many values in the rows for each parameter, most covariances are singular,
_MAX_SINGULAR_DATA_RATIO = 2
#: and their floors need an eigendecomposition, which multiplies the cost of the M step by this.
_SINGULAR_FACTOR = 8
#: A forward-backward recursion multiplies the cost of a row by about this.
_SEQUENCE_FACTOR = 3

#: Above this many rows, the maximum grows with their square root,
_SMALL_ROW_COUNT = 400
#: up to this factor.
_MAX_GROWTH_FACTOR = 4
#: The share of the effort for a sample of larger data, which can rank close optima only roughly.
_SAMPLE_EFFORT = 0.25
#: However large the data, the search takes no longer than this, since it runs on the driver.
_MAX_SECONDS = 30.0
#: Up to that limit, it may cost as much as this many passes over all rows.
_FULL_PASS_COUNT = 10


class Effort(NamedTuple):
    """What a search of small data may cost.

    Attributes:
        min_seconds: It continues for this long even if no optimum is close to the best.
        max_seconds: It stops after this long even if some are.
        is_screening: Whether it needs only a rough optimum, from one start and any neighbors.
        start_count: The user's number of starts, which replaces all three.
    """

    min_seconds: float
    max_seconds: float
    is_screening: bool = False
    start_count: int | None = None

    def scale_by(self, factor: float) -> Effort:
        return self._replace(
            min_seconds=factor * self.min_seconds, max_seconds=factor * self.max_seconds
        )


#: A fit that someone waits for takes well under a second.
DEFAULT_EFFORT = Effort(min_seconds=0.03, max_seconds=0.5)
#: Each of thousands of keys gets one round of starts, and the model's moves.
KEYED_EFFORT = Effort(min_seconds=0.0, max_seconds=0.0)


def estimate_step_seconds(problem: Problem, sample: Sample) -> float:
    """Return the cost of one run's E step on `sample` and its M step, without Python's share."""
    rows = sample.rows
    component_count = problem.class_count or 1
    value_count = sum(math.prod(constraint.shape) for constraint in problem.space.values())
    product_count: float = value_count
    if isinstance(rows, SparseBlock):
        product_count = component_count * rows.value_count / len(rows)
    row_seconds = component_count * _SECONDS_PER_SCORE + product_count * _SECONDS_PER_PRODUCT
    row_seconds += max(rows.width - _CACHED_WIDTH, 0) * _SECONDS_PER_UNCACHED_VALUE
    if rows.has_missing:
        row_seconds *= problem.options.incomplete_row_cost
    if isinstance(rows, SequenceBlock):
        row_seconds *= _SEQUENCE_FACTOR
    row_seconds += problem.options.extra_row_seconds
    m_step_seconds = component_count * _SECONDS_PER_COMPONENT + value_count * _SECONDS_PER_VALUE
    if rows.value_count <= _MAX_SINGULAR_DATA_RATIO * value_count:
        m_step_seconds *= _SINGULAR_FACTOR
    return (sample.row_count * row_seconds + m_step_seconds) * problem.options.step_cost


def adapt_effort(effort: Effort, sample: Sample, full_pass_seconds: float) -> Effort:
    """Return `effort`, which is for a few hundred rows, in proportion to the problem."""
    share = effort.max_seconds / DEFAULT_EFFORT.max_seconds
    if sample.is_complete:
        factor = min(max(math.sqrt(sample.row_count / _SMALL_ROW_COUNT), 1), _MAX_GROWTH_FACTOR)
        effort = effort._replace(max_seconds=factor * effort.max_seconds)
    else:
        effort = effort.scale_by(_SAMPLE_EFFORT)
    proportional_seconds = share * min(_FULL_PASS_COUNT * full_pass_seconds, _MAX_SECONDS)
    return effort._replace(max_seconds=max(effort.max_seconds, proportional_seconds))
