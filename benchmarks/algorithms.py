"""Every algorithm on the same problems, from the same start."""

import contextlib
import functools
import warnings

import numpy as np

import spark_em as em
from benchmarks import grammars, model_problems
from benchmarks.tables import print_header, print_row
from benchmarks.timing import Timing, time_call
from spark_em.core.model import ModelSettings
from spark_em.data.table_types import LocalTable
from spark_em.optimizers.catalogue import ALGORITHMS

MAX_PASSES = 1000
#: A fit that ends more nats than this below the best one is marked.
MAX_UNMARKED_GAP = 1


def build_cases() -> dict[str, tuple[ModelSettings, LocalTable]]:
    rng = np.random.default_rng(0)
    mixture = em.Fit.given(
        em.GaussianMixture(4, covariance="spherical"),
        {
            "weights": [0.1, 0.2, 0.3, 0.4],
            "means": 0.6 * rng.normal(size=(4, 8)),
            "covariances": [np.eye(8)] * 4,
        },
    )
    hmm = em.Fit.given(
        em.HiddenMarkov(em.Categorical("x", range(8)), 3, "id", "t"),
        {
            "initial": [1 / 3] * 3,
            "transition": 0.7 * np.eye(3) + 0.1,
            "probabilities": rng.dirichlet(np.ones(8), 3),
        },
    )
    system = em.parallel_beam(96, 90)
    image = np.kron(rng.gamma(2, 1, (8, 8)), np.ones((12, 12)))
    return {
        "Gaussian mixture": (mixture.model, mixture.sample(500_000)),
        "latent classes": (
            em.Mixture(em.Categorical(), 4),
            model_problems.draw_latent_classes(200_000, 12, 4, 4, seed=1),
        ),
        "HMM": (hmm.model, hmm.sample(300_000, length=100)),
        "mixed model": (
            em.MixedModel("y ~ x + (x | a)"),
            model_problems.draw_grouped_rows(60_000, 20_000, 1),
        ),
        "tomography": (
            em.EmissionTomography((96, 96)),
            em.detector_bins(system, rng.poisson(system @ image.ravel())),
        ),
        "grammar": (
            em.Grammar(nonterminals=4),
            grammars.build_known_fit(grammars.ENGLISH_GRAMMAR).sample(2000),
        ),
    }


def compare_algorithms(model: ModelSettings, rows: LocalTable) -> dict[str, str]:
    """Return each algorithm's table entry, which is empty if it does not support `model`."""
    start = em.fit(model, rows, algorithm=em.PlainEM(), max_passes=1)
    options_by_name = {
        name: {"algorithm": algorithm_class(), "start": start}
        for name, algorithm_class in ALGORITHMS.items()
    }
    options_by_name["the default, from moments"] = {"start": "moments"}
    options_by_name["the default, with its search"] = {}
    timings = {}
    for name, options in options_by_name.items():
        run_fit = functools.partial(em.fit, model, rows, max_passes=MAX_PASSES, **options)
        with contextlib.suppress(em.SettingError):
            timings[name] = time_call(run_fit)
    best_objective = max(timing.result.history[-1] for timing in timings.values())
    return {
        name: format_timing(timings[name], best_objective) if name in timings else ""
        for name in options_by_name
    }


def format_timing(timing: Timing[em.Fit], best_objective: float) -> str:
    text = f"{timing.result.passes}; {timing.seconds:.2f}"
    gap = best_objective - timing.result.history[-1]
    return f"{text} (−{gap:,.1f})" if gap > MAX_UNMARKED_GAP else text


def main() -> None:
    warnings.simplefilter("ignore", em.ConvergenceWarning)
    cases = build_cases()
    columns = [compare_algorithms(model, rows) for model, rows in cases.values()]
    print_header("Passes; seconds (nats below the best, if over 1)", ["algorithm", *cases])
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))


if __name__ == "__main__":
    main()
