"""Validation of `em.fit`'s options, and their conversion to a `Plan`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from numpy.typing import ArrayLike

from spark_em.api.result import Fit
from spark_em.core.arrays import Array
from spark_em.core.capabilities import get_conditioning
from spark_em.core.errors import SettingError
from spark_em.core.fields import Coded, Groups
from spark_em.core.layout import Layout
from spark_em.core.level_matching import match_field_levels
from spark_em.core.messages import format_names
from spark_em.core.model import ModelSettings
from spark_em.core.settings import validate_integer, validate_number
from spark_em.core.space import ParameterSpace, to_space
from spark_em.data.binding import bind_settings
from spark_em.data.source import Source
from spark_em.data.table_schema import PlaceholderLevels
from spark_em.data.table_types import ColumnOrValues
from spark_em.fitting.budget import DEFAULT_EFFORT, Effort
from spark_em.fitting.plan import MAX_PASSES, Plan
from spark_em.optimizers.base import Algorithm

#: Hours of search even for the smallest data; a larger number is a mistake.
MAX_START_COUNT = 10_000_000

type Start = Fit | Mapping[str, ArrayLike] | ColumnOrValues
type Fixed = Mapping[str, ArrayLike] | str | Iterable[str]


class PlanOptions(TypedDict):
    """The options of `em.fit` that `build_plan` takes."""

    weights: ColumnOrValues | None
    labels: ColumnOrValues | None
    start: Start | None
    fixed: Fixed | None
    algorithm: Algorithm | None
    tol: float | None
    seed: int
    max_passes: int
    effort: Effort


def validate_options(
    settings: object, algorithm: object, max_passes: object, tol: object, seed: object
) -> None:
    """Validate the options that do not depend on the data."""
    if not isinstance(settings, ModelSettings):
        raise SettingError(
            f"the model comes first, as in em.GaussianMixture(k=3); got {type(settings).__name__}"
        )
    if not isinstance(algorithm, Algorithm | None):
        raise SettingError(f"algorithm must be one such as em.PlainEM(); got {algorithm!r}")
    validate_integer("max_passes", max_passes)
    validate_integer("seed", seed, minimum=0)
    if tol is not None and tol != 0:
        validate_number("tol", tol, 0)


def choose_effort(start_count: object, default: Effort = DEFAULT_EFFORT) -> Effort:
    """Return the effort of the search for the user's `start_count`, which may be None."""
    if start_count is None:
        return default
    return default._replace(
        start_count=validate_integer("start_count", start_count, maximum=MAX_START_COUNT)
    )


def build_plan(
    settings: ModelSettings,
    source: Source,
    *,
    weights: ColumnOrValues | None = None,
    labels: ColumnOrValues | None = None,
    start: Start | None = None,
    fixed: Fixed | None = None,
    excluded_columns: Sequence[str] = (),
    placeholders: PlaceholderLevels | None = None,
    algorithm: Algorithm | None = None,
    tol: float | None = None,
    tol_is_total: bool = False,
    seed: int = 0,
    max_passes: int = MAX_PASSES,
    effort: Effort = DEFAULT_EFFORT,
) -> tuple[Plan, Layout]:
    """Bind `settings` to the columns of `source`, and validate `start` and `fixed` against them."""
    starts_from_moments = _is_same_text(start, "moments") and "moments" not in source.names
    start_values = start if isinstance(start, Fit | Mapping) else {}
    start_labels = None if starts_from_moments or isinstance(start, Fit | Mapping) else start
    if start_labels is not None and labels is not None and not _is_same_text(start, labels):
        raise SettingError("start and labels cannot be two different columns")

    label_column = labels if start_labels is None else start_labels
    binding = bind_settings(settings, source, weights, label_column, excluded_columns, placeholders)
    space = to_space(binding.model.constraints(binding.layout.width))
    initial_params = _validate_start(space, binding.layout, start_values)
    plan = Plan(
        settings,
        binding.model,
        algorithm=algorithm,
        start=initial_params,
        fixed=_validate_fixed(space, fixed, initial_params),
        starts_from_labels=start_labels is not None,
        starts_from_moments=starts_from_moments,
        is_supervised=labels is not None,
        tol=tol,
        tol_is_total=tol_is_total,
        seed=seed,
        max_passes=max_passes,
        effort=effort,
    )
    return plan, binding.layout


def _is_same_text(first: object, second: object) -> bool:
    return isinstance(first, str) and isinstance(second, str) and first == second


def _validate_start(
    space: ParameterSpace, layout: Layout, start: Fit | Mapping[str, ArrayLike]
) -> dict[str, Array]:
    if not isinstance(start, Fit):
        return space.validate_params(start)
    feature_names = layout.feature_names
    if start.columns != feature_names and sorted(start.columns) == sorted(feature_names):
        raise SettingError(
            f"the start was fitted to columns in the order {format_names(start.columns)}; "
            "give the model's columns in that order"
        )
    for old, new in zip(start.record.layout.fields, layout.fields, strict=False):
        if isinstance(new, Groups) or not (isinstance(old, Coded) and isinstance(new, Coded)):
            continue
        if match_field_levels(new, old).tolist() != list(range(len(old.levels))):
            difference = format_names(sorted(set(old.levels) ^ set(new.levels))) or "their order"
            raise SettingError(
                f'the start was fitted to other levels of "{new.name}": it differs in {difference}'
            )
    values = {name: value for name, value in start.params.items() if name in space}
    states = get_conditioning(start.record.model).design_states.values()
    if any(state.aliased_terms for state in states):
        # Its coefficients lack terms that the new rows may identify, so they are not reused.
        shapes = {name: constraint.shape for name, constraint in start.record.space.items()}
        values = {name: values[name] for name in values if shapes.get(name) == space[name].shape}
    return space.validate_params(values)


def _validate_fixed(
    space: ParameterSpace, fixed: Fixed | None, initial_params: Mapping[str, Array]
) -> dict[str, Array]:
    if fixed is None or isinstance(fixed, Mapping):
        return space.validate_params(fixed or {}, exact=True)
    names = [fixed] if isinstance(fixed, str) else list(fixed)
    if missing := [name for name in names if name not in initial_params]:
        raise SettingError(
            f"fixed names {format_names(missing)}, but start gives no value for it; "
            f"the parameters are {format_names(space)}"
        )
    return {name: initial_params[name] for name in names}
