"""The peers, each fitted in its fastest way. They are installed in `.venv-peers` and `.venv-r`.

`target` is our mean log-likelihood. An iterative peer is stopped once it is within TOLERANCE of it,
so it pays for no convergence test, and for further starts only if one stalls.

The imports are lazy, since not every environment has every peer. Each function therefore looks up
its peer's names before the clock starts, so that the import is not timed.
"""

import functools
import itertools
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy import girth
lazy import torch
lazy from hmmlearn.hmm import GaussianHMM
lazy from pomegranate import distributions
lazy from pomegranate.gmm import GeneralMixtureModel
lazy from sklearn.cluster import KMeans
lazy from sklearn.decomposition import FactorAnalysis
lazy from sklearn.mixture import BayesianGaussianMixture, GaussianMixture
lazy from statsmodels.tsa.statespace.structural import UnobservedComponents
lazy from stepmix.stepmix import StepMix

import spark_em as em
from benchmarks.timing import time_call

#: In nats a row.
TOLERANCE = 1e-6
TIMEOUT_SECONDS = 40
#: A start has stalled if, at its current rate, it needs more iterations than this.
MAX_REMAINING_ITERATIONS = 1000
#: A peer is initialized on this many rows, which costs less than on all of them.
INITIAL_ROW_COUNT = 20_000
#: A mixture of hundreds of Gaussians needs more.
GAUSSIAN_INITIAL_ROW_COUNT = 50_000

_SURVREG_SCRIPT = """
library(survival)
path <- commandArgs(TRUE)[1]
column_count <- as.integer(commandArgs(TRUE)[2])
values <- readBin(path, "double", file.size(path) / 8)
rows <- as.data.frame(matrix(values, ncol = column_count, byrow = TRUE))
y <- Surv(rows$V1, !is.na(rows$V2))
seconds <- system.time(fit <- survreg(y ~ ., rows[-(1:2)], dist = "gaussian"))[["elapsed"]]
cat(seconds, format(fit$loglik[2] / nrow(rows), digits = 15))
"""
_LMER_SCRIPT = """
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
rows <- as.data.frame(matrix(readBin(arguments[1], "double", 1e8), ncol = 4, byrow = TRUE))
names(rows) <- c("y", "x", "a", "b")
rows$a <- factor(rows$a)
rows$b <- factor(rows$b)
control <- lmerControl(calc.derivs = FALSE)
seconds <- system.time(fit <- lmer(as.formula(arguments[2]), rows, REML = FALSE, control = control))
cat(seconds[["elapsed"]], sprintf("%.6f", logLik(fit)))
"""

#: Yields, at each iteration, the mean log-likelihood and a function that scores the rows.
type Iterations = Iterator[tuple[float, Callable[[], object]]]


class PeerResult(NamedTuple):
    """The outcome of a peer's fit.

    Attributes:
        score_rows: Scores the same rows with the peer's fit.
        score_seconds: The duration of scoring, for a peer without `score_rows`.
    """

    fit_seconds: float
    mean_log_likelihood: float
    score_rows: Callable[[], object] | None = None
    score_seconds: float = np.nan


def _iterate_until(target: float, run_start: Callable[[int], Iterations]) -> PeerResult:
    """Run starts with successive seeds until one reaches `target`, or until the timeout."""
    start_time = time.perf_counter()
    best_value = -np.inf
    seeds = itertools.count()
    while True:
        previous_value = -np.inf
        for value, score_rows in run_start(next(seeds)):
            best_value = max(best_value, value)
            elapsed_seconds = time.perf_counter() - start_time
            if best_value >= target - TOLERANCE or elapsed_seconds > TIMEOUT_SECONDS:
                return PeerResult(elapsed_seconds, best_value, score_rows)
            if MAX_REMAINING_ITERATIONS * (value - previous_value) < target - value:
                break
            previous_value = value


def _run_r_script(script: str, rows: pd.DataFrame, argument: str) -> tuple[float, float]:
    """Run `script` on a binary file of the rows, and return the two numbers that it prints."""
    with tempfile.NamedTemporaryFile() as file:
        np.ascontiguousarray(rows, float).tofile(file.name)
        command = [".venv-r/bin/Rscript", "-e", script, file.name, argument]
        seconds, log_likelihood = subprocess.check_output(command, text=True).split()
    return float(seconds), float(log_likelihood)


def run_survreg(rows: pd.DataFrame, target: float) -> PeerResult:
    return PeerResult(*_run_r_script(_SURVREG_SCRIPT, rows, str(rows.shape[1])))


def run_lme4(formula: str, rows: pd.DataFrame) -> tuple[float, float]:
    """Return lme4's seconds and total log-likelihood, for the columns y, x, a and b."""
    return _run_r_script(_LMER_SCRIPT, rows, formula)


def run_stepmix(measurement: str, k: int, rows: np.ndarray, target: float) -> PeerResult:
    create_peer = functools.partial(StepMix, k, measurement=measurement, progress_bar=0)

    def run_start(seed: int) -> Iterations:
        peer = create_peer(random_state=seed)
        peer.fit(rows[:INITIAL_ROW_COUNT])  # On all rows, its random start lies on a plateau.
        while True:
            log_likelihood, log_posteriors = peer._e_step(rows)
            yield log_likelihood, lambda: peer.predict_proba(rows)
            peer._m_step(rows, np.exp(log_posteriors))

    return _iterate_until(target, run_start)


def run_pomegranate(family: str, k: int, rows: np.ndarray, target: float) -> PeerResult:
    create_kmeans = functools.partial(KMeans, k)
    create_component = functools.partial(getattr(distributions, family), check_data=False)
    create_peer = functools.partial(GeneralMixtureModel, check_data=False)
    torch.set_default_dtype(torch.float64)
    values = torch.as_tensor(rows, dtype=torch.int64 if family == "Categorical" else torch.float64)

    def run_start(seed: int) -> Iterations:
        # Pomegranate's k-means fails in float64, and on all rows would cost more than it saves.
        clusters = create_kmeans(random_state=seed).fit_predict(rows[:INITIAL_ROW_COUNT])
        components = [create_component() for _ in range(k)]
        for j, component in enumerate(components):
            weights = np.where(clusters == j, 1.01, 0.01)
            component.fit(values[:INITIAL_ROW_COUNT], torch.as_tensor(weights))
        peer = create_peer(components).double()
        while True:
            yield float(peer.summarize(values)) / len(rows), lambda: peer.predict_proba(values)
            peer.from_summaries()

    return _iterate_until(target, run_start)


def run_factor_analysis(factor_count: int, rows: np.ndarray, target: float) -> PeerResult:
    peer = FactorAnalysis(factor_count, tol=TOLERANCE * len(rows))
    seconds = time_call(lambda: peer.fit(rows)).seconds
    return PeerResult(
        seconds, peer.score(rows), lambda: (peer.transform(rows), peer.score_samples(rows))
    )


def run_girth(form: str, rows: np.ndarray, target: float) -> PeerResult:
    is_graded = form == "graded"
    fit_peer = girth.grm_mml if is_graded else girth.twopl_mml
    lowest_grade = 1 if is_graded else 0
    seconds, estimates = time_call(lambda: fit_peer(rows.T + lowest_grade))
    params = {"discrimination": estimates["Discrimination"], "difficulty": estimates["Difficulty"]}
    fit = em.Fit.given(em.ItemResponse(form), params, like=rows[:9999])
    return PeerResult(seconds, fit.log_density(rows).mean())


def run_gaussian_mixture(k: int, covariance: str, rows: np.ndarray, target: float) -> PeerResult:
    create_peer = functools.partial(
        GaussianMixture, k, covariance_type=covariance, max_iter=1, warm_start=True
    )

    def run_start(seed: int) -> Iterations:
        peer = create_peer(random_state=seed).fit(rows[:GAUSSIAN_INITIAL_ROW_COUNT])
        while True:
            log_likelihood, log_posteriors = peer._e_step(rows)
            yield log_likelihood, lambda: peer.predict_proba(rows)
            peer._m_step(rows, log_posteriors)

    return _iterate_until(target, run_start)


def run_bayesian_mixture(k: int, rows: np.ndarray, target: float) -> PeerResult:
    """Fit with the peer's defaults, since its lower bound is not comparable with ours."""
    peer = BayesianGaussianMixture(n_components=k, random_state=0)
    seconds = time_call(lambda: peer.fit(rows)).seconds
    return PeerResult(seconds, target, lambda: peer.predict_proba(rows))


def run_hmmlearn(state_count: int, length: int, rows: np.ndarray, target: float) -> PeerResult:
    create_peer = functools.partial(GaussianHMM, state_count, n_iter=1, implementation="scaling")
    lengths = [length] * (len(rows) // length)

    def run_start(seed: int) -> Iterations:
        peer = create_peer(random_state=seed)
        peer.fit(rows[:INITIAL_ROW_COUNT], lengths[: INITIAL_ROW_COUNT // length])
        while True:
            stats, log_likelihood = peer._do_estep(rows, lengths)
            yield log_likelihood / len(rows), lambda: peer.score_samples(rows, lengths)
            peer._do_mstep(stats)

    return _iterate_until(target, run_start)


def run_local_level(rows: np.ndarray, target: float) -> PeerResult:
    peer = UnobservedComponents(rows, "local level")
    seconds, params = time_call(lambda: peer.fit(disp=False, return_params=True))
    return PeerResult(seconds, target, lambda: peer.smooth(params, return_ssm=True))
