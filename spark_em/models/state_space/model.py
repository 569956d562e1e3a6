"""The linear Gaussian state-space model, fitted by EM (Shumway and Stoffer, 1982).

    state' = transition state + N(0, process_noise)
    row = observation state + offset + N(0, measurement_noise)

The state at a sequence's first row is N(initial_mean, initial_covariance). The E step runs the
Kalman smoother (`smoothing`) and sums the moments of the states (`statistics`). The M step is a
regression on the smoothed states for each equation (`maximization`).
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib.figure import Figure

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block, get_entries
from spark_em.core.capabilities import PlotRequest
from spark_em.core.errors import DataError
from spark_em.core.fields import Field
from spark_em.core.model import FitContext, FitOptions, ModelSettings
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import ColumnUsage, Schema, build_column_usage
from spark_em.core.sequence_model import (
    Boundaries,
    PreparedSequenceModel,
    SequenceModel,
    validate_sequence_columns,
)
from spark_em.core.sequences import SequenceSpec
from spark_em.core.settings import (
    assign_setting,
    declare_setting,
    parse_number_or_name,
    validate_integer,
    validate_names,
    validate_number,
)
from spark_em.core.tables import Table
from spark_em.models.state_space import initialization, maximization, prediction, segments
from spark_em.models.state_space.smoothing import smooth_tiles
from spark_em.models.state_space.space import (
    STRUCTURES,
    MatrixSetting,
    MatrixSpace,
    validate_matrix_setting,
)
from spark_em.models.state_space.statistics import compute_statistics
from spark_em.models.state_space.summary import build_matrix_tables
from spark_em.models.state_space.time_steps import measure_time_spacing
lazy from spark_em.models.state_space.plots import build_signal_figure

#: Each step of the covariance recursion takes time cubic in the number of states.
MAX_STATES = 100
#: If even the closest rows are more steps apart than this, `step` is in the wrong unit.
_MAX_MIN_INTERVAL_STEPS = 1000
#: The floor of a measurement variance, as a fraction of that of its column's differences.
_MIN_NOISE_FRACTION = 1e-12
#: Consecutive steps are dependent, so the search needs twice the default number of rows.
_MIN_SEARCH_ROWS = 8192
#: The search has this many rows for each entry of the joint covariance of a state and a row.
_SEARCH_ROWS_PER_ENTRY = 32
#: The tolerance on a ridge, in nats per parameter: 0.1% of the half nat that each gains by chance.
_RIDGE_TOLERANCE = 5e-4

#: "free", "diagonal" or another structure, or fixed values.
type MatrixSpec = str | ArrayLike


@dataclass(frozen=True)
class StateSpace(ModelSettings):
    """A linear Gaussian state-space model of one or many sequences.

    Each matrix is "free", "diagonal", or fixed at an array; a number stands for that multiple of
    the identity. A gap in time is a run of steps without an observation.

    Args:
        states: The dimension of the hidden state.
        columns: The observed columns. By default, all others.
        sequence: The column of sequence ids. By default there is one sequence.
        order: The column of times. In memory, by default each row is the next step.
        step: The time between steps, in seconds for dates and times. By default, the shortest
            time between two rows.
        initial_covariance: May also be "process": the covariance that `states` steps of process
            noise accumulate. That is the default, unless there are more sequences than states;
            then it is "free".
    """

    kind: ClassVar[str] = "state-space"
    outputs: ClassVar[tuple[str, ...]] = (
        "state",
        "state_variance",
        "filtered",
        "filtered_variance",
        "signal",
        "signal_variance",
        "log_density",
    )

    states: int = declare_setting("the dimension of the hidden state", type=int)
    columns: Sequence[str] | None = declare_setting(
        "the observed columns (default: all others)", None, nargs="+"
    )
    sequence: str | None = declare_setting(
        "the column of sequence ids (default: one sequence)", None
    )
    order: str | None = declare_setting("the column of times", None)
    step: float | None = declare_setting(
        "the time between steps, in seconds for dates (default: the shortest)", None, type=float
    )
    transition: MatrixSpec = declare_setting(
        "the transition matrix: free, diagonal or a number", "free", type=parse_number_or_name
    )
    observation: MatrixSpec = declare_setting(
        "the observation matrix: free, diagonal or a number", "free", type=parse_number_or_name
    )
    offset: MatrixSpec = declare_setting(
        "the constant added to each row: free or a number (default: 0)",
        0.0,
        type=parse_number_or_name,
    )
    process_noise: MatrixSpec = declare_setting(
        "its covariance: free, diagonal or a number", "free", type=parse_number_or_name
    )
    measurement_noise: MatrixSpec = declare_setting(
        "its covariance: free, diagonal or a number", "free", type=parse_number_or_name
    )
    initial_mean: MatrixSpec = declare_setting(
        "the mean of the first state: free or a number", "free", type=parse_number_or_name
    )
    initial_covariance: MatrixSpec | None = declare_setting(
        "the covariance of the first state: free, diagonal, process or a number",
        None,
        type=parse_number_or_name,
    )

    # The `options` of these constructors are the remaining fields, whose types differ.

    @classmethod
    def local_level(
        cls,
        column: str | None = None,
        *,
        initial_mean: MatrixSpec = "free",
        initial_variance: MatrixSpec | None = None,
        **options: Any,
    ) -> Self:
        """Return a random walk observed with noise. `options`: `sequence`, `order` and `step`."""
        return cls(
            1,
            column,
            transition=1.0,
            observation=1.0,
            initial_mean=initial_mean,
            initial_covariance=initial_variance,
            **options,
        )

    @classmethod
    def noisy_ar1(cls, column: str | None = None, **options: Any) -> Self:
        """Return x' = F x + w, observed as x + v. For a nonzero mean, pass `offset="free"`."""
        return cls(1, column, observation=1.0, **options)

    @classmethod
    def structure(cls, modes: int, columns: Sequence[str] | None = None, **options: Any) -> Self:
        """Return a vibrating structure under unknown random forces, for `em.Modes`."""
        options.setdefault("offset", "free")
        return cls(2 * validate_integer("modes", modes), columns, **options)

    def __post_init__(self) -> None:
        assign_setting(self, "states", validate_integer("states", self.states, maximum=MAX_STATES))
        validate_sequence_columns(self.sequence, self.order)
        if self.columns is not None:
            assign_setting(self, "columns", validate_names("columns", self.columns))
        if self.step is not None:
            assign_setting(self, "step", validate_number("step", self.step, 0))
        for name in STRUCTURES:
            assign_setting(self, name, validate_matrix_setting(name, getattr(self, name)))

    def describe_columns(self) -> ColumnUsage:
        sequences = SequenceSpec(
            self.sequence,
            self.order,
            has_elapsed_times=True,
            is_stationary=False,
            time_step=self.step,
        )
        return build_column_usage(self.columns).with_sequences(sequences)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        return tuple(map(schema.describe_numeric, self.columns or schema.names))

    def bind(self, fields: tuple[Field, ...]) -> BoundStateSpace:
        width = sum(field.width for field in fields)
        return BoundStateSpace(self, MatrixSpace(_get_matrix_settings(self), self.states, width))


def _get_matrix_settings(settings: StateSpace) -> dict[str, MatrixSetting]:
    return {name: getattr(settings, name) for name in STRUCTURES}


@dataclass(frozen=True, eq=False)
class BoundStateSpace(SequenceModel):
    """A state-space model that knows the width of its rows."""

    mixing_lengths: ClassVar[tuple[int, ...]] = (256,)

    settings: StateSpace
    space: MatrixSpace

    @property
    def time_step(self) -> float:
        """The step in the unit of the elapsed times, which count rows if there is no `order`."""
        if not self.settings.order or self.settings.step is None:
            return 1.0
        return self.settings.step

    def constraints(self, width: int) -> MatrixSpace:
        return self.space

    def prepare(self, context: FitContext) -> PreparedStateSpace:
        settings = self._infer_settings(context)
        variances = initialization.compute_difference_variances(context.sample)
        space = MatrixSpace(
            _get_matrix_settings(settings),
            settings.states,
            len(variances),
            context.fixed,
            measurement_floors=_MIN_NOISE_FRACTION * variances,
        )
        space.require_estimable()
        search_row_count = _SEARCH_ROWS_PER_ENTRY * (settings.states + len(variances)) ** 2
        options = FitOptions(
            needs_backtracking=space.has_degenerate_start,
            search_row_count=max(search_row_count, _MIN_SEARCH_ROWS),
            min_tolerance=self._compute_min_tolerance(),
        )
        return PreparedStateSpace(settings, space, variances, options)

    def _infer_settings(self, context: FitContext) -> StateSpace:
        """Return the settings with `step` and `initial_covariance` chosen from the data."""
        spacing = context.aggregate(measure_time_spacing)
        if not spacing.interval_count:
            raise DataError(
                "every sequence has a single row, so the transition between states has no estimate"
            )
        settings = self.settings
        if settings.order and settings.step is None:
            settings = replace(settings, step=spacing.time_step)
        elif spacing.min_interval > _MAX_MIN_INTERVAL_STEPS * self.time_step:
            raise DataError(
                f"the closest rows are {spacing.time_step:.9g} apart in time, far more than the "
                f"step of {self.time_step:.9g}; for dates and times, step is in seconds"
            )
        if settings.initial_covariance is None:
            is_estimable = spacing.sequence_weight > settings.states
            settings = replace(settings, initial_covariance="free" if is_estimable else "process")
        return settings

    def _compute_min_tolerance(self) -> float:
        """With a free basis, the two noises trade off along a long, nearly flat ridge."""
        if self.settings.states == 1 or not self.space.free_masks["observation"].all():
            return 0.0
        return _RIDGE_TOLERANCE * sum(self.space.count_free_parameters().values())

    def summarize_segments(
        self, params: Params, block: Block, is_first: Mask, viterbi: bool
    ) -> Array:
        return segments.summarize_segments(params, block, self.time_step, is_first)

    def has_mixed(self, summaries: Array) -> Mask:
        return segments.has_mixed(summaries)

    def join_summaries(self, heads: Array, tails: Array) -> Array:
        return segments.join_summaries(heads, tails)

    def compute_messages(
        self, params: Params, descriptors: Array, summaries: Array, viterbi: bool
    ) -> dict[str, NDArray]:
        return segments.compute_messages(params, descriptors, summaries, self.time_step)

    def score_segments(
        self, params: Params, block: Block, outputs: Collection[str], boundaries: Boundaries
    ) -> dict[str, NDArray]:
        """`state` and `signal` depend on all steps; `filtered` and `log_density` are causal."""
        needs_variances = not prediction.VARIANCE_OUTPUTS.isdisjoint(outputs)
        tiles = smooth_tiles(params, block, self.time_step, boundaries.marginal, needs_variances)
        parts = [prediction.select_outputs(params, posterior, outputs) for _, posterior in tiles]
        return {name: np.concatenate([part[name] for part in parts]) for name in outputs}

    def forecast_steps(
        self, params: Params, block: Block, step_count: int, boundaries: Boundaries
    ) -> dict[str, Array]:
        tiles = smooth_tiles(params, block, self.time_step, boundaries.marginal)
        posteriors = [posterior for _, posterior in tiles]
        return prediction.compute_forecasts(params, posteriors, step_count)

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        prediction.draw_steps(params, get_entries(rows), rng)

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        return build_matrix_tables(self.space, params, feature_names)

    def plot_fit(self, request: PlotRequest) -> Figure | None:
        return build_signal_figure(self, request)


@dataclass(frozen=True, eq=False)
class PreparedStateSpace(BoundStateSpace, PreparedSequenceModel):
    """A state-space model for one fit. Its `settings` include those inferred from the data.

    Attributes:
        difference_variances: The scale of each column: its mean squared change between rows.
    """

    difference_variances: Array
    options: FitOptions

    @property
    def fit_options(self) -> FitOptions:
        return self.options

    def get_inferred_settings(self) -> dict[str, object]:
        return {"step": self.settings.step, "initial_covariance": self.settings.initial_covariance}

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        for start in initialization.generate_starts(
            sample, self.space, self.time_step, self.difference_variances, initial_params
        ):
            projected = self.space.project_params(start.replace(**initial_params))
            if projected is not None:
                yield projected

    def compute_segment_statistics(
        self, params: Params, block: Block, boundaries: Boundaries
    ) -> Statistics:
        tiles = smooth_tiles(params, block, self.time_step, boundaries.marginal)
        first, *rest = (compute_statistics(tile, posterior) for tile, posterior in tiles)
        return sum(rest, first)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        return maximization.maximize_params(self.space, stats, params)

    def gradient(self, stats: Statistics, params: Params) -> Params:
        return maximization.compute_gradient(self.space, stats, params)
