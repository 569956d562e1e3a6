"""`em.select`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from spark_em.api.fitting import warn_if_unconverged
from spark_em.api.planning import choose_effort, validate_options
from spark_em.api.result import Fit
from spark_em.core.capabilities import RestrictedComparison
from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.core.model import ModelSettings
from spark_em.core.settings import Json, validate_choice, validate_number
from spark_em.core.tables import Table
from spark_em.data.binding import Binding, bind_candidates, create_source, list_input_columns
from spark_em.data.source import TableInput
from spark_em.data.table_types import ColumnOrValues
from spark_em.fitting.plan import MAX_PASSES, Plan
from spark_em.inference.selection import CRITERIA, Candidate, select_model
from spark_em.persistence.settings import encode_settings
from spark_em.persistence.stores import Location
from spark_em.report.page import render_fragment
from spark_em.report.summary import Text, format_table
lazy from spark_em.report import plots

#: A smaller penalty is less than half of AIC's price of a parameter, and is not reported.
_MIN_REPORTED_PENALTY = 1.0


@dataclass(frozen=True)
class _Entry:
    """A candidate, the settings that distinguish it, and remarks on its being chosen."""

    candidate: Candidate
    settings: dict[str, Json]
    choice_notes: Sequence[str]

    @property
    def is_degenerate(self) -> bool:
        return self.candidate.degeneracy_penalty > _MIN_REPORTED_PENALTY

    @property
    def note(self) -> str:
        record = self.candidate.record
        if record is None:
            return self.candidate.error
        notes = list(self.choice_notes)
        if self.is_degenerate:
            cause = (
                "collapsed"
                if record.estimate.collapsed_components
                else "narrower than the data can show"
            )
            notes.append(f"a component is {cause}; ranked as {self.candidate.penalized_value:.1f}")
        else:
            notes += dict.fromkeys(item.code.replace("-", " ") for item in record.estimate.findings)
        return "; ".join(notes)

    def build_row(self, criterion: str) -> dict[str, Json]:
        record = self.candidate.record
        return self.settings | {
            criterion: None if record is None else self.candidate.criterion_value,
            "ranked_value": None if record is None else self.candidate.penalized_value,
            "log_likelihood": None if record is None else record.estimate.log_likelihood,
            "n_params": None if record is None else record.parameter_count,
            "converged": record is not None and record.estimate.converged,
            "note": self.note,
        }


@dataclass(frozen=True, repr=False)
class Selection:
    """The result of `em.select`.

    Attributes:
        best: The chosen `Fit`.
        fits: One for each candidate, in their order; None where it could not be fitted. With
            "holdout", all but `best` are fits to the training rows.
        rows: A dict for each candidate, the best first. `ranked_value` is the criterion with any
            penalty for degeneracy. With "holdout", each `log_likelihood` is of the training rows.
    """

    criterion: str
    best: Fit
    fits: list[Fit | None]
    rows: list[dict[str, Json]]
    _entries: Sequence[_Entry] = field(compare=False)

    @property
    def table(self) -> pd.DataFrame:
        """A pandas DataFrame with a row for each candidate."""
        return pd.DataFrame(self.rows)

    def summary(self) -> Text:
        """Return the table as text."""
        return Text(format_table(self._ranking))

    def report(self) -> str:
        """Return the best fit's HTML page, with the candidates' table and plot."""
        return self.best.report(extra=[self._ranking, self.plot()])

    def plot(self) -> Figure:
        """Return a matplotlib figure of `ranked_value` against the setting that varies most.

        It has a line for each combination of the other settings.
        """
        entries = [entry for entry in self._entries if entry.candidate.record is not None]
        axis_name = _select_axis_setting([entry.settings for entry in entries])
        points = [
            plots.SelectionPoint(
                position=entry.settings.get(axis_name),
                value=entry.candidate.penalized_value,
                label=", ".join(
                    str(value) for name, value in entry.settings.items() if name != axis_name
                ),
                is_degenerate=entry.is_degenerate,
            )
            for entry in entries
        ]
        return plots.build_selection_figure(points, self.criterion, axis_name)

    @property
    def _ranking(self) -> Table:
        title = f"Candidates by {self.criterion}, lower is better"
        return Table(title, list(self.rows[0]), [list(row.values()) for row in self.rows])

    def _repr_html_(self) -> str:
        return render_fragment(self.best.record, [self._ranking])

    def __repr__(self) -> str:
        return str(self.summary())


def select(
    candidates: Iterable[ModelSettings],
    data: TableInput,
    criterion: str = "bic",
    *,
    weights: ColumnOrValues | None = None,
    holdout: float = 0.2,
    max_passes: int = MAX_PASSES,
    seed: int = 0,
    start_count: int | None = None,
    checkpoint: Location | None = None,
    distributed: bool = False,
) -> Selection:
    """Fit several models of the same columns, in shared passes, and choose among them.

    Args:
        candidates: Such as `[em.GaussianMixture(k) for k in range(1, 9)]`.
        criterion: "bic", "aic", "icl", or "holdout" (-2 times the held-out log-likelihood).
            The likelihood that a degenerate component adds is discounted in the ranking.
        holdout: The fraction of rows held out. The simplest candidate within two standard errors
            of the lowest is chosen, and refitted to all rows.

    The other arguments are those of `fit`. A candidate that can no longer be the best may not
    be run to convergence; see the table's column `converged`.
    """
    models = [candidates] if isinstance(candidates, ModelSettings) else list(candidates)
    if not models:
        raise SettingError("there are no candidates")
    for model in models:
        validate_options(model, algorithm=None, max_passes=max_passes, tol=None, seed=seed)
        if criterion == "icl" and "probability" not in model.outputs:
            raise SettingError(f"icl needs components, and {type(model).__name__} has none")
    validate_choice("criterion", criterion, CRITERIA)
    validate_number("holdout", holdout, 0, 1)
    effort = choose_effort(start_count)

    source = create_source(models[0], data)
    with source.pin_rows(list_input_columns(models, source, [weights]), distributed):
        bindings = bind_candidates(models, source, weights)
        _require_comparable(bindings)
        checks = tuple(check for binding in bindings for check in binding.layout.checks)
        layout = replace(bindings[0].layout, checks=checks)
        plans = [
            Plan(binding.settings, binding.model, seed=seed, max_passes=max_passes, effort=effort)
            for binding in bindings
        ]
        comparison = select_model(
            plans, source, layout, criterion, holdout, checkpoint, distributed
        )

    fits = [
        None if candidate.record is None else Fit(candidate.record, source, comparison.sample)
        for candidate in comparison.candidates
    ]
    best = Fit(comparison.best_record, source, comparison.sample)
    fits[comparison.best_index] = best
    entries = _rank_entries(models, comparison.candidates, comparison.best_index)
    rows = [entry.build_row(criterion) for entry in entries]
    return Selection(criterion, warn_if_unconverged(best), fits, rows, entries)


def _require_comparable(bindings: Sequence[Binding]) -> None:
    first = bindings[0].layout
    for binding in bindings:
        if binding.layout != first:
            raise SettingError(
                "likelihoods of different columns cannot be compared: one candidate has "
                f"{format_names(first.feature_names)} and another "
                f"{format_names(binding.layout.feature_names)}"
            )
    keys = {
        model.get_likelihood_key() if isinstance(model, RestrictedComparison) else None
        for model in (binding.model for binding in bindings)
    }
    if len(keys) > 1:
        raise SettingError(
            "these likelihoods are of different evidence: REML fits can be compared only "
            "with REML fits of the same fixed terms, and grammars must parse the same sentences"
        )


def _rank_entries(
    models: Sequence[ModelSettings], candidates: Sequence[Candidate], best_index: int
) -> list[_Entry]:
    """Return the chosen candidate first, and then the others by their penalized values."""
    values = [candidate.penalized_value for candidate in candidates]
    settings = _find_distinguishing_settings(models)
    order = sorted(range(len(models)), key=lambda index: (index != best_index, values[index]))
    notes = _describe_range_edges(settings, best_index)
    if values[best_index] > min(values):
        notes.insert(0, "the simplest within sampling error of the lowest")
    return [
        _Entry(candidates[index], settings[index], notes if index == best_index else ())
        for index in order
    ]


def _find_distinguishing_settings(models: Sequence[ModelSettings]) -> list[dict[str, Json]]:
    """Return each model's `k` and the settings in which the models differ."""
    encoded = [{"model": model.kind, **encode_settings(model)} for model in models]
    names = [
        name
        for name in dict.fromkeys(name for settings in encoded for name in settings)
        if name == "k" or any(settings.get(name) != encoded[0].get(name) for settings in encoded)
    ]
    return [{name: settings.get(name) for name in names} for settings in encoded]


def _list_ordered_settings(all_settings: Sequence[dict[str, Json]]) -> dict[str, set[float]]:
    """Return the distinct values of each setting that is a number in all candidates."""
    return {
        name: {settings[name] for settings in all_settings}
        for name in all_settings[0]
        if all(type(settings[name]) in (int, float) for settings in all_settings)
    }


def _select_axis_setting(all_settings: Sequence[dict[str, Json]]) -> str:
    """Return the setting with the most values, preferring a numeric one that varies."""
    counts = {
        name: len({str(settings[name]) for settings in all_settings}) for name in all_settings[0]
    }
    numeric_names = [name for name in _list_ordered_settings(all_settings) if counts[name] > 1]
    return max(numeric_names or counts, key=counts.__getitem__, default="model")


def _describe_range_edges(all_settings: Sequence[dict[str, Json]], best_index: int) -> list[str]:
    """Return a note for each numeric setting whose best value may lie beyond those tried."""
    notes = []
    for name, values in _list_ordered_settings(all_settings).items():
        value = all_settings[best_index][name]
        # A count cannot be below 1, and a strength cannot be below 0.
        has_smaller_value = value > (1 if isinstance(value, int) else 0)
        if len(values) > 1 and value == max(values):
            notes.append(f"{name}={value} is at the edge of the range; try larger values")
        elif len(values) > 1 and value == min(values) and has_smaller_value:
            notes.append(f"{name}={value} is at the edge of the range; try smaller values")
    return notes
