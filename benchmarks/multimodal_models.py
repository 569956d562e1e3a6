"""How often a default fit finds the best optimum, for the models that are not plain mixtures."""

import functools
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_wine

import spark_em as em
from benchmarks.tables import print_header, print_row
from benchmarks.timing import time_call
from spark_em.core.model import ModelSettings
from tests.models.change_point_series import SERIES_KINDS
from tests.models.real_series import load_real_series
from tests.models.unbalanced_groups import compute_one_way_profile, draw_unbalanced_groups
from tests.support import load_reference

SEED_COUNT = 5
#: The draws of each kind of change-point series, where they differ from the number of seeds.
SERIES_DRAW_COUNTS = {"levels": 40, "50,000 steps": 2}
GROUP_DRAW_COUNT = 200
REFERENCE_START_COUNT = 600
#: By the number of factors: R's `factanal` with lower=1e-4, the best of 40 uniform random starts.
MTCARS_LOG_LIKELIHOODS = {3: -592.3128, 4: -580.1114, 5: -574.4565, 6: -572.9238}
WINE_LOG_LIKELIHOODS = {4: -3371.4812, 5: -3351.4921, 6: -3340.0814, 7: -3333.8167, 8: -3331.3187}
COLUMN_NAMES = ["problem", "fits that pass", "largest deficit", "median seconds", "most seconds"]


class Trial(NamedTuple):
    """A default fit, whose objective is `deficit` nats below the reference."""

    deficit: float
    seconds: float


def compute_penalized_objective(fit: em.Fit) -> float:
    """Return the value by which the search ranks optima, which a degenerate state cannot raise."""
    return fit.log_likelihood - fit.record.estimate.spurious_gain


def run_trial(model: ModelSettings, table: pd.DataFrame, expected: float, seed: int = 0) -> Trial:
    seconds, fit = time_call(functools.partial(em.fit, model, table, seed=seed))
    return Trial(expected - compute_penalized_objective(fit), seconds)


def print_trials(name: str, trials: Iterable[Trial], tolerance: float) -> None:
    deficits, seconds = np.array(list(trials)).T
    pass_text = f"{(deficits < tolerance).sum()} of {len(deficits)}"
    deficit_text = f"{max(deficits.max(), 0):.2f}"
    print_row(name, pass_text, deficit_text, float(np.median(seconds)), float(seconds.max()))


def report_change_points() -> None:
    print_header("Restricted chains: within 0.1 of EM from the true stages", COLUMN_NAMES)
    for name, kind in SERIES_KINDS.items():
        trials = []
        for table in map(kind.draw_table, range(SERIES_DRAW_COUNTS.get(name, SEED_COUNT))):
            expected = compute_penalized_objective(kind.fit_from_true_path(table))
            trials.append(run_trial(kind.build_model(), table, expected))
        print_trials(name, trials, 0.1)


def report_free_chains() -> None:
    title = f"2 to 5 states: within 0.1 of the best of all seeds and {REFERENCE_START_COUNT} starts"
    print_header(title, COLUMN_NAMES)
    for name, series in load_real_series().items():
        all_trials = []
        for model in map(series.build_model, range(2, 6)):
            fit = em.fit(model, series.table, start_count=REFERENCE_START_COUNT, seed=SEED_COUNT)
            expected = compute_penalized_objective(fit)
            trials = [run_trial(model, series.table, expected, seed) for seed in range(SEED_COUNT)]
            excess = max(0.0, *(-trial.deficit for trial in trials))
            all_trials += [Trial(trial.deficit + excess, trial.seconds) for trial in trials]
        print_trials(name, all_trials, 0.1)


def report_unbalanced_groups() -> None:
    print_header("Unbalanced groups: within 0.01 of the profile likelihood's maximum", COLUMN_NAMES)
    tables = list(map(draw_unbalanced_groups, range(GROUP_DRAW_COUNT)))
    for name, reml in (("ML", False), ("REML", True)):
        model = em.MixedModel("y ~ (1 | g)", reml=reml)
        trials = (
            run_trial(model, table, compute_one_way_profile(table, reml).max()) for table in tables
        )
        print_trials(name, trials, 0.01)


def report_factor_models() -> None:
    print_header("Factor analysis: within 0.1 of the best of 40 starts of factanal", COLUMN_NAMES)
    harman, reference = load_reference("factor_harman74")
    for name, table, log_likelihoods in (
        ("Harman74, 4 to 10 factors", harman, reference["loglik_by_factor_count"]),
        ("mtcars, 3 to 6 factors", load_reference("factor_mtcars")[0], MTCARS_LOG_LIKELIHOODS),
        ("wine, 4 to 8 factors", load_wine(as_frame=True).data, WINE_LOG_LIKELIHOODS),
    ):
        trials = (
            run_trial(em.FactorAnalysis(int(factor_count)), table, expected, seed)
            for factor_count, expected in log_likelihoods.items()
            for seed in range(SEED_COUNT)
        )
        print_trials(name, trials, 0.1)


def load_kernels() -> None:
    for series in load_real_series().values():
        em.fit(series.build_model(2), series.table)
    for kind in SERIES_KINDS.values():
        em.fit(kind.build_model(), kind.draw_table(0), start_count=1)
    em.fit(em.MixedModel("y ~ (1 | g)"), draw_unbalanced_groups(0))
    em.fit(em.FactorAnalysis(1), load_reference("factor_mtcars")[0])


def main() -> None:
    warnings.simplefilter("ignore")  # Some of these fits are singular or degenerate, and say so.
    load_kernels()
    report_change_points()
    report_free_chains()
    report_unbalanced_groups()
    report_factor_models()


if __name__ == "__main__":
    main()
