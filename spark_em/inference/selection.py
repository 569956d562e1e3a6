"""Model selection: fit all candidates in shared passes, and rank them by a criterion."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from spark_em.core.errors import DataError
from spark_em.core.fit_record import (
    Estimate,
    FitRecord,
    compute_parameter_penalty,
    compute_sample_size,
)
from spark_em.core.layout import Layout
from spark_em.core.sample import Sample
from spark_em.data.source import Source
from spark_em.execution.views import ReweightedBackend
from spark_em.fitting.budget import DEFAULT_EFFORT
from spark_em.fitting.checkpoints import open_checkpoint_store, open_job_checkpoint, resume_fits
from spark_em.fitting.estimates import build_record
from spark_em.fitting.loading import load_data
from spark_em.fitting.model_fit import ModelFit, start_fit
from spark_em.fitting.plan import Plan, measure_largest_model, require_independent_units
from spark_em.fitting.running import complete_fits
from spark_em.fitting.summary import DataSummary, summarize_data
from spark_em.inference.candidate_search import MAX_THOROUGH_COUNT, start_candidates
from spark_em.inference.criteria import (
    Ranking,
    rank_by_holdout,
    rank_by_information,
)
from spark_em.inference.resampling import HoldoutReweighting, build_holdout
from spark_em.persistence.checkpoints import Checkpoint
from spark_em.persistence.stores import Location

CRITERIA = ("bic", "aic", "icl", "holdout")
#: These depend on the fit only through its likelihood, so a bound on that can rule a candidate out.
_LIKELIHOOD_CRITERIA = ("bic", "aic")
#: In nats per row. Many candidates, or large data under another criterion, are fitted this closely.
_SCREENING_TOLERANCE = 1e-5
#: That tolerance totals at least this, which no criterion's ranking depends on.
_MIN_SCREENING_NATS = 0.02
#: Passes over small data are cheap, so even a candidate that cannot win gets this many.
_SMALL_DATA_MIN_PASSES = 100
_SCREENING_MIN_PASSES = 20


@dataclass(frozen=True)
class Candidate:
    """A candidate's fit and its value of the criterion, or the `error` that prevented the fit.

    Attributes:
        degeneracy_penalty: The amount by which degenerate components have lowered the value.
    """

    record: FitRecord | None = None
    criterion_value: float = math.inf
    degeneracy_penalty: float = 0.0
    error: str = ""

    @property
    def penalized_value(self) -> float:
        return self.criterion_value + self.degeneracy_penalty


@dataclass(frozen=True)
class Comparison:
    """A candidate for each plan, as it was ranked, and the best one's fit to all rows."""

    candidates: list[Candidate]
    best_index: int
    best_record: FitRecord
    sample: Sample


def select_model(
    plans: Sequence[Plan],
    source: Source,
    layout: Layout,
    criterion: str,
    holdout_fraction: float,
    checkpoint: Location | None = None,
    distributed: bool = False,
) -> Comparison:
    """Fit all `plans` to the rows of `source`, and choose the best by `criterion`."""
    store = open_checkpoint_store(checkpoint, plans, layout)
    purpose = f"select among {len(plans)} models"
    model_size = measure_largest_model(plans, layout)
    with load_data(source, layout, purpose, distributed, model_size) as summary:
        # These two keys are part of the checkpoint format.
        job_options = {"by": criterion, "share": holdout_fraction}
        job_checkpoint = open_job_checkpoint(store, plans, layout, summary, job_options)
        selection = _Selection(plans, source, layout, summary, criterion, job_checkpoint)
        if criterion == "holdout":
            return selection.compare_by_holdout(holdout_fraction)
        return selection.compare_by_information()


@dataclass(frozen=True)
class _FittedCandidates:
    """For each plan, by its index: either a record or an error message."""

    records: dict[int, FitRecord]
    errors: dict[int, str]


@dataclass(frozen=True)
class _Selection:
    """The steps of one selection. `summary` describes all rows."""

    plans: Sequence[Plan]
    source: Source
    layout: Layout
    summary: DataSummary
    criterion: str
    checkpoint: Checkpoint | None

    @property
    def _is_screening(self) -> bool:
        """Whether the candidates are fitted only to `_SCREENING_TOLERANCE`."""
        if len(self.plans) > MAX_THOROUGH_COUNT:
            return True
        return self.criterion not in _LIKELIHOOD_CRITERIA and not self.summary.sample.is_complete

    def compare_by_information(self) -> Comparison:
        fitted = self._fit_candidates(self.summary)
        records = list(fitted.records.values())
        ranking = rank_by_information(self.summary.evaluator, records, self.criterion)
        comparison = self._build_comparison(fitted, ranking, refits_best=self._is_screening)
        return _replace_best_candidate(comparison)

    def compare_by_holdout(self, fraction: float) -> Comparison:
        for plan in self.plans:
            require_independent_units(plan, self.summary, "held-out likelihood")
        holdout = build_holdout(self.summary.sample, fraction, self.plans[0].seed)
        training = self._summarize_training_rows(holdout)
        fitted = self._fit_candidates(training)
        ranking = rank_by_holdout(
            ReweightedBackend(self.summary.backend, holdout),
            list(fitted.records.values()),
            self.summary.sample.typical_weight,
        )
        return self._build_comparison(fitted, ranking, refits_best=True)

    def _summarize_training_rows(self, holdout: HoldoutReweighting) -> DataSummary:
        backend = ReweightedBackend(self.summary.backend, replace(holdout, is_training=True))
        model_size = measure_largest_model(self.plans, self.layout)
        return summarize_data(backend, self.layout.feature_names, self.layout.sequences, model_size)

    def _fit_candidates(self, training: DataSummary) -> _FittedCandidates:
        fits, errors = self._start_fits(training)
        pruning_callback = None
        if self.criterion in _LIKELIHOOD_CRITERIA:
            penalties = {fit: self._compute_penalty(fit, training) for fit in fits.values()}
            min_passes = 0
            if training.sample.is_complete:
                min_passes = _SCREENING_MIN_PASSES if self._is_screening else _SMALL_DATA_MIN_PASSES
            pruning_callback = functools.partial(_prune_dominated_runs, penalties, min_passes)
        estimates = complete_fits(training.evaluator, fits, self.checkpoint, pruning_callback)
        records = {
            index: self._build_record(index, training, estimate)
            for index, estimate in estimates.items()
        }
        return _FittedCandidates(records, errors)

    def _start_fits(self, training: DataSummary) -> tuple[dict[int, ModelFit], dict[int, str]]:
        """Return the fits that could start or resume, and the errors of the others."""
        plans = self.plans
        if self._is_screening:
            tol = max(_SCREENING_TOLERANCE, _MIN_SCREENING_NATS / training.row_count)
            plans = [replace(plan, tol=tol) for plan in plans]
        resumed_fits = resume_fits(self.checkpoint, plans, training)
        new_fits = {}
        errors = {}
        for index, plan in enumerate(plans):
            if index not in resumed_fits:
                try:
                    new_fits[index] = ModelFit(plan, training, plan.build_problem(training))
                except DataError as error:
                    errors[index] = str(error)
        penalties = {index: self._compute_penalty(fit, training) for index, fit in new_fits.items()}
        errors |= start_candidates(new_fits, penalties)
        fits = resumed_fits | {index: fit for index, fit in new_fits.items() if index not in errors}
        if not fits:
            raise DataError(errors[0])
        return dict(sorted(fits.items())), errors

    def _compute_penalty(self, fit: ModelFit, training: DataSummary) -> float:
        """Return the term of the criterion, or else of BIC, for the number of parameters."""
        size = compute_sample_size(training.row_count, training.total_weight)
        # The runs' likelihoods have the unscaled weights, so the penalties are scaled instead.
        scale = training.total_weight / size
        return scale * compute_parameter_penalty(self.criterion, fit.problem.parameter_count, size)

    def _build_comparison(
        self, fitted: _FittedCandidates, ranking: Ranking, refits_best: bool
    ) -> Comparison:
        records = fitted.records
        best_index = list(records)[ranking.best_index]
        best_record = records[best_index]
        if refits_best:
            best_record = self._refit_to_all_rows(best_index, best_record.estimate)
        candidates = {index: Candidate(error=error) for index, error in fitted.errors.items()}
        rows = zip(records.items(), ranking.values, ranking.degeneracy_penalties, strict=True)
        for (index, record), value, penalty in rows:
            candidates[index] = Candidate(record, float(value), float(penalty))
        ordered = [candidates[index] for index in range(len(self.plans))]
        return Comparison(ordered, best_index, best_record, self.summary.sample)

    def _refit_to_all_rows(self, index: int, previous: Estimate) -> FitRecord:
        """Continue one candidate from its `previous` estimate, to the default tolerance."""
        # A term that is aliased in the training rows may have a coefficient in all rows.
        has_aliased_terms = any(state.aliased_terms for state in previous.design_states.values())
        start = {} if has_aliased_terms else previous.params
        fit = start_fit(
            replace(self.plans[index], start=start, effort=DEFAULT_EFFORT), self.summary
        )
        estimate = complete_fits(self.summary.evaluator, {index: fit})[index]
        pass_count = previous.pass_count + estimate.pass_count
        estimate = replace(estimate, pass_count=pass_count, start_counts=previous.start_counts)
        return self._build_record(index, self.summary, estimate)

    def _build_record(self, index: int, summary: DataSummary, estimate: Estimate) -> FitRecord:
        return build_record(self.plans[index], self.source, self.layout, summary, estimate)


def _replace_best_candidate(comparison: Comparison) -> Comparison:
    """Return `comparison` with the refit of its best candidate, to the same rows, in its place."""
    candidates = list(comparison.candidates)
    best = candidates[comparison.best_index]
    assert best.record is not None
    refit = comparison.best_record
    gain = refit.estimate.log_likelihood - best.record.estimate.log_likelihood
    value = best.criterion_value - 2 * refit.data.weight_scale * gain
    candidates[comparison.best_index] = replace(best, record=refit, criterion_value=value)
    return replace(comparison, candidates=candidates)


def _prune_dominated_runs(parameter_penalties: Mapping[ModelFit, float], min_passes: int) -> None:
    """Stop each run that would lose on the criterion even with the most that it could gain."""
    if all(fit.iteration_count < min_passes for fit in parameter_penalties):
        return
    values = {}
    for fit, penalty in parameter_penalties.items():
        for run in fit.group.rank_runs():
            log_likelihood = run.point.stats.log_likelihood - run.point.spurious_gain
            values[run] = penalty - 2 * log_likelihood
    best_value = min(values.values())
    for run, value in values.items():
        if len(run.history) >= min_passes and value - 2 * run.gain_upper_bound > best_value:
            run.is_pruned = True
