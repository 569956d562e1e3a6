"""`em.fit`."""

import warnings
from collections.abc import Sequence
from typing import TypedDict, Unpack, overload

from spark_em.api.keyed_fitting import fit_by_key
from spark_em.api.planning import (
    Fixed,
    PlanOptions,
    Start,
    build_plan,
    choose_effort,
    validate_options,
)
from spark_em.api.result import Fit, fit_plans
from spark_em.core.errors import ConvergenceWarning, SettingError
from spark_em.core.model import ModelSettings
from spark_em.core.settings import validate_names
from spark_em.data.binding import create_source, list_input_columns
from spark_em.data.source import TableInput
from spark_em.data.table_types import ColumnOrValues, UserTable
from spark_em.fitting.budget import DEFAULT_EFFORT, KEYED_EFFORT
from spark_em.fitting.plan import MAX_PASSES
from spark_em.optimizers.base import Algorithm
from spark_em.persistence.stores import Location


class FitArguments(TypedDict, total=False):
    """The keyword arguments of `fit` that do not affect its return type."""

    weights: ColumnOrValues | None
    labels: ColumnOrValues | None
    start: Start | None
    fixed: Fixed | None
    algorithm: Algorithm | None
    max_passes: int
    tol: float | None
    seed: int
    start_count: int | None
    checkpoint: Location | None
    distributed: bool


@overload
def fit(
    model: ModelSettings, data: TableInput, *, by: None = None, **arguments: Unpack[FitArguments]
) -> Fit: ...
@overload
def fit(
    model: ModelSettings,
    data: TableInput,
    *,
    by: str | Sequence[str],
    **arguments: Unpack[FitArguments],
) -> UserTable: ...
def fit(
    model: ModelSettings,
    data: TableInput,
    *,
    weights: ColumnOrValues | None = None,
    labels: ColumnOrValues | None = None,
    start: Start | None = None,
    fixed: Fixed | None = None,
    algorithm: Algorithm | None = None,
    max_passes: int = MAX_PASSES,
    tol: float | None = None,
    seed: int = 0,
    start_count: int | None = None,
    checkpoint: Location | None = None,
    by: str | Sequence[str] | None = None,
    distributed: bool = False,
) -> Fit | UserTable:
    """Fit a model by EM.

    Args:
        model: Such as `em.GaussianMixture(k=3)`.
        data: A Spark or pandas DataFrame, an Arrow table, or an array of shape (rows, columns).
        weights: The column of frequency weights. In memory, also an array.
        labels: A column of known components, null where unknown. In memory, also an array.
        start: A `Fit`, a dict of some or all parameters, or a column of labels; components keep
            its order. Or "moments". By default, several starts are compared on a sample.
        fixed: A dict of parameters to hold at given values, or the names of some in `start`.
        algorithm: By default `em.QuasiNewton()` if the model has a gradient, else `em.Squarem()`.
        max_passes: The maximum number of passes. If it is reached, the last update is kept, one
            more read computes its likelihood, and a `ConvergenceWarning` is issued.
        tol: Stop when the estimated remaining gain is below this, in nats per row; 0 never stops
            early. The default is 1e-7 from 250,000 rows up, and stricter for fewer.
        seed: The seed of the random starts. The same seed gives the same fit.
        start_count: The number of starts in the search. By default there are up to thousands for
            small data, and as few as one where a pass is expensive.
        checkpoint: A directory or URL in which to save progress. A rerun resumes from it.
        by: One or more key columns. Each key gets its own model.
        distributed: Run the passes on Spark, one task per partition, however small the data is.

    Returns:
        A `Fit` or, with `by`, a table of the same type as `data` with a row for each key.

    Raises:
        DataError: The data is invalid, or does not determine an estimate.
        SettingError: An option is invalid.
    """
    validate_options(model, algorithm, max_passes, tol, seed)
    keys = () if by is None else validate_names("by", by)
    if keys and checkpoint is not None:
        raise SettingError("by= takes no checkpoint: Spark itself reruns a task that is lost")
    source = create_source(model, data)
    options = PlanOptions(
        weights=weights,
        labels=labels,
        start=start,
        fixed=fixed,
        algorithm=algorithm,
        tol=tol,
        seed=seed,
        max_passes=max_passes,
        effort=choose_effort(start_count, KEYED_EFFORT if keys else DEFAULT_EFFORT),
    )
    if keys:
        return fit_by_key(model, source, keys, options)
    columns = list_input_columns([model], source, [weights, labels, start])
    with source.pin_rows(columns, keep_partitions=distributed):
        plan, layout = build_plan(model, source, **options)
        [result] = fit_plans([plan], source, layout, checkpoint, distributed)
    return warn_if_unconverged(result)


def warn_if_unconverged(result: Fit) -> Fit:
    if not result.converged:
        warnings.warn(
            f"the fit did not converge in {result.passes:,} passes, so it may be far from the "
            "optimum; raise max_passes, or continue from it with start=",
            ConvergenceWarning,
            stacklevel=3,
        )
    return result
