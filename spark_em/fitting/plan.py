"""A model together with the user's options for fitting it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from spark_em.core.arrays import Array
from spark_em.core.capabilities import get_component_count, get_conditioning
from spark_em.core.errors import DataError, SettingError, ShapeError
from spark_em.core.fit_record import compute_sample_size
from spark_em.core.layout import Layout
from spark_em.core.messages import format_names
from spark_em.core.model import BoundModel, FitContext, FitOptions, ModelSettings
from spark_em.core.sequences import MAX_SEGMENT_STEPS, SequenceBlock
from spark_em.core.space import to_space
from spark_em.data.binding import estimate_statistics_bytes
from spark_em.fitting.budget import DEFAULT_EFFORT, Effort
from spark_em.fitting.sampling import SMALL_MODEL, ModelSize
from spark_em.fitting.strategies import select_strategy
from spark_em.fitting.summary import DataSummary
from spark_em.optimizers.base import Algorithm
from spark_em.optimizers.problem import Problem, build_problem

#: The default `max_passes`. Accelerated fits need tens of passes, and plain EM often hundreds.
MAX_PASSES = 1000
#: The default tolerance in nats per row, from this many rows up. There it totals 0.025 nats, far
#: below the half nat by which each parameter overfits.
_LARGE_DATA_TOLERANCE = 1e-7
_LARGE_DATA_ROW_COUNT = 250_000
#: Passes over fewer rows are cheap, so the tolerance falls with this power of the row count. At a
#: few hundred rows it is about 1e-12 nats per row, which gives nearly every digit.
_TOLERANCE_EXPONENT = 1.75
#: With fewer sequences, a subset or a resample of them is not representative.
_MIN_SEQUENCE_COUNT = 20


@dataclass(frozen=True)
class Plan:
    """What to fit, and how.

    Attributes:
        model: `settings`, bound to the columns.
        algorithm: None for the default.
        start, fixed: Validated values of some or all parameters.
        starts_from_labels: Whether the first parameters are estimated from the blocks' labels.
        is_supervised: Whether a labelled row must belong to the component that its label names.
        tol: The stopping tolerance in nats per row or, if `tol_is_total`, in nats.
    """

    settings: ModelSettings
    model: BoundModel
    _: KW_ONLY
    algorithm: Algorithm | None = None
    start: Mapping[str, Array] = field(default_factory=dict)
    fixed: Mapping[str, Array] = field(default_factory=dict)
    starts_from_labels: bool = False
    starts_from_moments: bool = False
    is_supervised: bool = False
    tol: float | None = None
    tol_is_total: bool = False
    seed: int = 0
    max_passes: int = MAX_PASSES
    effort: Effort = DEFAULT_EFFORT

    @property
    def model_name(self) -> str:
        """The name of the user's class, for error messages."""
        return type(self.settings).__name__

    @property
    def initial_params(self) -> dict[str, Array]:
        return {**self.start, **self.fixed}

    @property
    def determines_component_order(self) -> bool:
        return bool(self.start or self.fixed or self.starts_from_labels or self.is_supervised)

    def build_context(self, summary: DataSummary) -> FitContext:
        size = compute_sample_size(summary.row_count, summary.total_weight)
        aggregate = summary.backend.aggregate
        return FitContext(summary.sample, aggregate, self.fixed, self.is_supervised, size)

    def build_problem(self, summary: DataSummary) -> Problem:
        """Prepare the model for the summarized data. This may read the data."""
        model = self.model.prepare(self.build_context(summary))
        states = get_conditioning(model).design_states.values()
        aliased_names = [name for state in states for name in state.aliased_terms.values()]
        width = len(summary.sample.feature_names)
        if aliased_names and self.start:
            try:
                to_space(model.constraints(width)).validate_params(self.start)
            except ShapeError:
                raise DataError(
                    f"start has coefficients for the aliased terms {format_names(aliased_names)}; "
                    "remove them from the formula, or omit the coefficients from start"
                ) from None
        return build_problem(model, self.model_name, width, summary.total_weight, self.fixed)

    def compute_tolerance(self, summary: DataSummary, options: FitOptions) -> float:
        """Return the stopping tolerance in nats."""
        if self.tol is None:
            return compute_default_tolerance(summary, options)
        return self.tol if self.tol_is_total else self.tol * summary.total_weight


def measure_largest_model(plans: Sequence[Plan], layout: Layout) -> ModelSize:
    """Return the most components, and the most parameter values, of any latent class model."""
    sizes = [
        ModelSize(component_count, estimate_statistics_bytes(plan.model, layout) // 8)
        for plan in plans
        if (component_count := get_component_count(plan.model))
    ]
    return ModelSize(*map(max, zip(SMALL_MODEL, *sizes, strict=True)))


def compute_default_tolerance(summary: DataSummary, options: FitOptions) -> float:
    """Return the stopping tolerance in nats for a plan that sets none."""
    sample = summary.sample
    row_count = sample.row_count if sample.is_complete else summary.row_count
    size_factor = min(row_count / _LARGE_DATA_ROW_COUNT, 1) ** _TOLERANCE_EXPONENT
    tolerance = _LARGE_DATA_TOLERANCE * size_factor * summary.total_weight
    tolerance = max(tolerance, options.min_tolerance * sample.typical_weight)
    return min(tolerance, options.max_tolerance * sample.typical_weight)


def require_independent_units(plan: Plan, summary: DataSummary, purpose: str) -> None:
    """Raise an error that names `purpose` unless the rows, or whole sequences, can be resampled."""
    is_independent = select_strategy(plan.model, summary.has_split_sequences).has_independent_rows
    units = summary.sample.rows
    if isinstance(units, SequenceBlock):
        sequence_count = max(units.weights.sum(), summary.unit_count)
        if not is_independent or sequence_count < _MIN_SEQUENCE_COUNT:
            raise DataError(
                f"{purpose} needs {_MIN_SEQUENCE_COUNT} sequences or more, none longer than "
                f"{MAX_SEGMENT_STEPS:,} rows"
            )
    elif not is_independent:
        raise SettingError(
            f"{purpose} needs independent rows, and those of a {plan.model_name} are dependent"
        )
