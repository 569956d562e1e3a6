"""`em.Fit`, a fitted model, and `em.load`."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import overload

from numpy.typing import ArrayLike, NDArray
lazy import pandas as pd
lazy from matplotlib.figure import Figure
lazy from pyspark.sql import DataFrame, SparkSession

from spark_em.api.known_params import build_known_record
from spark_em.core.arrays import Array
from spark_em.core.capabilities import (
    Imputation,
    collect_findings,
    compute_public_estimates,
    get_conditioning,
)
from spark_em.core.errors import DataError, SettingError
from spark_em.core.findings import Finding
from spark_em.core.fit_record import FitRecord
from spark_em.core.layout import Layout
from spark_em.core.model import ModelSettings
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.core.settings import Json, validate_integer
from spark_em.core.tables import Table
from spark_em.data.binding import create_source, restore_option_columns
from spark_em.data.column_matching import match_columns
from spark_em.data.local_source import LocalSource
from spark_em.data.source import Source, TableInput
from spark_em.data.table_types import ColumnNames, ColumnOrValues, LocalTable, UserTable
from spark_em.fitting.loading import load_data
from spark_em.fitting.plan import Plan, require_independent_units
from spark_em.fitting.running import run_plans
from spark_em.fitting.summary import DataSummary, summarize_data
from spark_em.inference import scoring
from spark_em.inference.bootstrap import Bootstrap, run_bootstrap
from spark_em.inference.simulation import build_simulation
from spark_em.inference.standard_errors import compute_standard_errors
from spark_em.inference.updating import update_record
from spark_em.persistence.models import decode_model, encode_model, read_model, write_model
from spark_em.persistence.settings import encode_settings
from spark_em.persistence.stores import Location, open_store
from spark_em.report.page import render_fragment, render_page
from spark_em.report.summary import Text, build_metrics, format_summary
lazy from spark_em.report import plots

MAX_FORECAST_STEPS = 100_000
MAX_REPLICATES = 100_000


class Fit:
    """The result of `em.fit` and `em.load`.

    The methods that take `rows` accept a pandas DataFrame, an Arrow table or an array, and need no
    Spark. Columns are matched by name, and those of an array by position; `columns=` names others.

    `record` holds everything that is saved.
    """

    def __init__(
        self, record: FitRecord, source: Source | None = None, sample: Sample | None = None
    ) -> None:
        self.record = record
        self._source = source
        self._sample = sample

    @staticmethod
    def given(
        model: ModelSettings, params: Mapping[str, ArrayLike], *, like: UserTable | None = None
    ) -> Fit:
        """Return a model with known parameters, to draw from or to score with.

        `like` is a table with the model's columns. It supplies the levels of categorical columns,
        and the predictors of drawn rows.
        """
        record = build_known_record(model, params, like)
        return Fit(record, sample=None if like is None else _collect_sample(record, like))

    def __reduce__(self) -> tuple[type[Fit], tuple[FitRecord]]:
        return Fit, (self.record,)  # The training data is not pickled.

    @property
    def model(self) -> ModelSettings:
        """The model, including any settings that were inferred from the data."""
        bound = self.record.model
        return bound if isinstance(bound, ModelSettings) else self.record.settings

    @functools.cached_property
    def params(self) -> Params:
        """The estimates, as read-only NumPy arrays in the data's units."""
        record = self.record
        return compute_public_estimates(record.model, record.estimate.params, record.layout.width)

    @property
    def columns(self) -> list[str]:
        """A name for each value of a row, in the parameters' order."""
        return self.record.layout.feature_names

    @property
    def input_columns(self) -> list[str] | None:
        """The columns that scoring reads; None if the data was an array without names."""
        if not self.record.data.has_column_names:
            return None
        return list(dict.fromkeys(field.name for field in self.record.layout.fields))

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """The values of each categorical column, in the parameters' order."""
        return self.record.layout.levels

    @property
    def terms(self) -> list[str] | None:
        """The name of each coefficient, if the model has a formula."""
        names = get_conditioning(self.record.model).term_names
        return None if names is None else list(names)

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The label of each component, if labels were given."""
        labels = self.record.layout.labels
        return None if labels is None else labels.levels

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood at exactly `params`: the sum over all rows, with all constants."""
        return self.record.estimate.log_likelihood

    @property
    def n_params(self) -> int:
        """The number of free parameters."""
        return self.record.parameter_count

    @property
    def n_observations(self) -> float:
        """The total weight of the rows."""
        return self.record.data.total_weight

    @property
    def aic(self) -> float:
        """The Akaike information criterion. Lower is better."""
        return self.record.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion. Lower is better.

        Here and in `aic`, weights that sum to less than the row count are scaled to sum to it.
        """
        return self.record.bic

    @property
    def converged(self) -> bool:
        """Whether the fit met its tolerance within `max_passes`."""
        return self.record.estimate.converged

    @property
    def passes(self) -> int:
        """The iterations over the full data. The search on the driver's sample is not counted."""
        return self.record.estimate.pass_count

    @property
    def history(self) -> Array:
        """The objective after each pass: the log-likelihood, plus the log prior if there is one."""
        return self.record.estimate.history

    @property
    def collapsed(self) -> list[int]:
        """The components whose variance is at its floor, as on one repeated value."""
        return self.record.estimate.collapsed_components

    @property
    def findings(self) -> list[Finding]:
        """Diagnostics such as a Heywood case, each with a `code` and the summary's `message`."""
        return list(self.record.estimate.findings)

    @functools.cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables of the summary, with all their rows, as pandas DataFrames by title."""
        return {table.title: _to_pandas(table) for table in self.record.describe_params()}

    def predict(self, rows: LocalTable, *, columns: ColumnNames | None = None) -> NDArray:
        """Return the model's first output: a component, a response, factor scores or an ability."""
        first = self.model.outputs[0]
        output = "prediction" if first == "log_density" else first
        return self._compute_output(output, rows, columns)

    def predict_proba(self, rows: LocalTable, *, columns: ColumnNames | None = None) -> Array:
        """Return each row's posterior probability of each component, (n, k)."""
        return self._compute_output("probability", rows, columns)

    def log_density(self, rows: LocalTable, *, columns: ColumnNames | None = None) -> Array:
        """Return the log density of each row's observed values, (n,)."""
        return self._compute_output("log_density", rows, columns)

    def transform(
        self,
        data: TableInput,
        *,
        columns: ColumnNames | None = None,
        outputs: str | Sequence[str] | None = None,
        prefix: str = "",
    ) -> UserTable:
        """Return the table with `outputs` added, each named with `prefix`. On Spark this is lazy.

        A mixture's outputs are `prediction`, `probability` (an array) and `log_density`.
        """
        plan = scoring.plan_scoring(self.record, data, columns, outputs, prefix)
        scoring.reject_existing_outputs(plan)
        return plan.source.with_columns(plan.layout, plan.scorer, plan.template)

    def impute(
        self,
        data: TableInput,
        *,
        columns: ColumnNames | None = None,
        draw: bool = False,
        seed: int = 0,
    ) -> UserTable:
        """Return the table with conditional means, or random draws, in place of missing values."""
        record = self.record
        if record.layout.sequences is not None:
            raise SettingError("sequences are not imputed; transform gives the smoothed states")
        if not isinstance(record.model, Imputation):
            raise SettingError(f"{type(record.settings).__name__} does not impute")
        source, layout = match_columns(record, data, columns)
        draw_seed = validate_integer("seed", seed, minimum=0) if draw else None
        imputer = scoring.Imputer(record.model, record.estimate.params, layout, draw_seed)
        return source.with_columns(layout, imputer, imputer(layout.create_empty_block()))

    def forecast(
        self, data: TableInput, steps: int = 1, *, columns: ColumnNames | None = None
    ) -> UserTable:
        """Return a table with a row for each of the next `steps` of each sequence in `data`.

        It has the sequence's id, the number of steps `ahead`, and the model's forecasts.
        """
        step_count = validate_integer("steps", steps, maximum=MAX_FORECAST_STEPS)
        forecaster = scoring.build_forecaster(self.record, step_count)
        source, layout = match_columns(self.record, data, columns)
        template = scoring.compute_forecast_template(self.record, layout)
        return source.forecast(layout, forecaster, template)

    @overload
    def sample(
        self,
        count: int,
        seed: int = 0,
        *,
        length: int | None = None,
        like: TableInput | None = None,
        spark: None = None,
    ) -> LocalTable: ...
    @overload
    def sample(
        self,
        count: int,
        seed: int = 0,
        *,
        length: int | None = None,
        like: TableInput | None = None,
        spark: SparkSession,
    ) -> DataFrame: ...
    def sample(
        self,
        count: int,
        seed: int = 0,
        *,
        length: int | None = None,
        like: TableInput | None = None,
        spark: SparkSession | None = None,
    ) -> UserTable:
        """Draw random rows: an array, or a pandas DataFrame if the columns differ in type.

        Given a `spark` session, it returns the same rows as a lazy DataFrame of any size.
        Predictors, trials and totals are resampled from the table `like`; by default, from the
        fitted rows. Sequences have `length` rows each; by default there is one sequence.
        """
        needs_template = get_conditioning(self.record.model).needs_template_rows
        template = self.typical_rows(like) if needs_template else None
        simulation = build_simulation(self.record, template, count, seed, length)
        return simulation.draw_in_memory() if spark is None else simulation.draw_on_spark(spark)

    def standard_errors(
        self,
        data: TableInput | None = None,
        *,
        weights: ColumnOrValues | None = None,
        labels: ColumnOrValues | None = None,
    ) -> Params:
        """Return standard errors from the observed information, in the shapes of `params`.

        They are NaN for the estimates that one of the `findings` concerns.
        This reads the data again. A loaded fit needs the `data` that it was fitted to, and
        its `weights` and `labels` if those were arrays.
        """
        with self._reload_data(data, weights, labels) as (plan, summary):
            problem = plan.build_problem(summary)
            findings = collect_findings(problem.model, self.record.estimate.params)
            params = self.record.optimized_params
            return compute_standard_errors(summary.evaluator, problem, params, findings)

    def bootstrap(
        self,
        replicates: int = 200,
        *,
        seed: int = 0,
        data: TableInput | None = None,
        weights: ColumnOrValues | None = None,
        labels: ColumnOrValues | None = None,
    ) -> Bootstrap:
        """Refit the model to randomly reweighted rows. All replicates share each pass."""
        validate_integer("replicates", replicates, minimum=2, maximum=MAX_REPLICATES)
        validate_integer("seed", seed, minimum=0)
        with self._reload_data(data, weights, labels) as (plan, summary):
            require_independent_units(plan, summary, "the bootstrap")
            problem = plan.build_problem(summary)
            findings = collect_findings(problem.model, self.record.estimate.params)
            params = self.record.optimized_params
            return run_bootstrap(summary.evaluator, problem, params, findings, replicates, seed)

    def update(self, data: TableInput, *, keep: float = 1.0, like: TableInput | None = None) -> Fit:
        """Approximate the fit to the previous rows and `data` together, without the previous rows.

        `keep` is the fraction of their weight that the previous rows retain. The result's
        `log_likelihood` is that of the new rows. `like` is as for `sample`.
        """
        template = self.typical_rows(like)
        return Fit(update_record(self.record, template, data, keep), sample=template)

    def typical_rows(self, like: TableInput | None = None) -> Sample | None:
        """Return an `em.Sample` of the table `like`; by default of the fitted rows, if held."""
        return self._sample if like is None else _collect_sample(self.record, like)

    def summary(self) -> Text:
        """Return the estimates and the measures of fit as text."""
        return format_summary(self.record)

    def plot(
        self, data: TableInput | None = None, *, columns: Sequence[str] | None = None
    ) -> Figure:
        """Return a matplotlib figure of the objective by pass, and of the fit over sampled rows.

        `columns` selects one or two of `self.columns`. A loaded fit shows rows only with `data`.
        """
        return plots.build_fit_figure(self.record, self.typical_rows(data), columns)

    def report(self, *, extra: Sequence[Figure | Table] = ()) -> str:
        """Return the summary and the plots as one self-contained HTML page.

        `extra` holds further matplotlib figures to show.
        """
        return render_page(self.record, [self.plot(), *extra])

    def metrics(self) -> dict[str, Json]:
        """Return the measures of the fit and of its data, as JSON's types."""
        return build_metrics(self.record, encode_settings(self.record.settings))

    def save(self, path: Location) -> None:
        """Write JSON to a directory or URL. A previous model is kept until this one is complete."""
        write_model(self.record, open_store(path))

    def to_json(self) -> str:
        """Return what `save` writes, as one line."""
        return encode_model(self.record)

    @staticmethod
    def from_json(text: str, model: type[ModelSettings] | None = None) -> Fit:
        """Return the fit that `to_json` wrote."""
        return Fit(decode_model(text, model))

    def _repr_html_(self) -> str:
        return render_fragment(self.record)

    def __repr__(self) -> str:
        state = "converged" if self.converged else "NOT CONVERGED"
        return f"<Fit of {self.model!r}: log-likelihood {self.log_likelihood:.3f}, {state}>"

    def _compute_output(
        self, output: str, rows: LocalTable, columns: ColumnNames | None
    ) -> NDArray:
        plan = scoring.plan_scoring(self.record, rows, columns, [output])
        if not isinstance(plan.source, LocalSource):
            raise DataError("for a Spark DataFrame use transform, which leaves the rows on Spark")
        return plan.source.compute_columns(plan.layout, plan.scorer, plan.template)[output]

    @contextlib.contextmanager
    def _reload_data(
        self, data: TableInput | None, weights: ColumnOrValues | None, labels: ColumnOrValues | None
    ) -> Iterator[tuple[Plan, DataSummary]]:
        """Load the training rows again, and verify their checksum."""
        record = self.record
        if record.data.previous_weight:
            raise SettingError("an updated fit no longer has all its rows; refit them for errors")
        source = self._source if data is None else create_source(record.settings, data)
        if source is None:
            raise SettingError("a loaded fit does not hold its rows; pass them as data=")
        layout = replace(record.layout, checks=(record.model.check,))
        if data is not None:
            layout = restore_option_columns(layout, source, weights, labels)
        elif weights is not None or labels is not None:
            raise SettingError("weights= and labels= belong to the rows in data=, which is missing")
        plan = Plan(
            record.settings,
            record.model,
            fixed=record.space.fixed,
            is_supervised=record.data.is_supervised,
        )
        with load_data(source, layout, f"errors of {self.model!r}") as summary:
            if summary.checksum != record.data.checksum:
                raise DataError("these are not the rows that the model was fitted to")
            yield plan, summary


def fit_plans(
    plans: Sequence[Plan],
    source: Source,
    layout: Layout,
    checkpoint: Location | None = None,
    distributed: bool = False,
) -> list[Fit]:
    """Fit all `plans` with one load of the rows, in shared passes."""
    records, sample = run_plans(plans, source, layout, checkpoint, distributed)
    return [Fit(record, source, sample) for record in records]


def load(path: Location, model: type[ModelSettings] | None = None) -> Fit:
    """Read what `Fit.save` wrote. No code is run and nothing is unpickled.

    For a model of your own, pass its class as `model`.
    """
    return Fit(read_model(open_store(path), model))


def _collect_sample(record: FitRecord, data: TableInput) -> Sample:
    has_predictors = bool(get_conditioning(record.model).predictors)
    source, layout = match_columns(record, data, predictors_only=has_predictors)
    with source.load(layout, keep_partitions=False, purpose="sample") as backend:
        return summarize_data(backend, layout.feature_names, layout.sequences).sample


def _to_pandas(table: Table) -> pd.DataFrame:
    """Short rows are padded with None, and header names may repeat."""
    columns = dict(enumerate(itertools.zip_longest(*table.rows)))
    return pd.DataFrame(columns).rename(columns=dict(enumerate(table.header)))
