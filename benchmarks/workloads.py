"""A workload for every model, and some of extreme shapes, each with its fastest peer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession

import spark_em as em
from benchmarks import grammars, model_problems, peers
from benchmarks.problems import MODERATE, SEPARATED, generate_mixture
from spark_em.core.model import ModelSettings
from spark_em.data.table_types import UserTable

SEED = 7
#: NLTK would take minutes for a large corpus, so it is timed on this many sentences and scaled up.
MAX_NLTK_SENTENCES = 1000


@dataclass(frozen=True)
class Workload:
    """A model and its rows.

    Attributes:
        settings: The arguments of the model, of its estimator and of its command.
        rows: A table, or a function that builds it in a Spark session or, given None, in memory.
        run_peer: Fits the peer, given our mean log-likelihood.
        file_count: The number of Parquet files, and so of partitions.
    """

    name: str
    model_class: type[ModelSettings]
    settings: Mapping[str, object]
    rows: pd.DataFrame | Callable[[SparkSession | None], UserTable]
    peer_name: str = ""
    run_peer: Callable[[float], peers.PeerResult] | None = None
    file_count: int = 2

    def build_model(self) -> ModelSettings:
        return self.model_class(**self.settings)

    def build_local_rows(self) -> pd.DataFrame:
        return self.rows if isinstance(self.rows, pd.DataFrame) else self.rows(None)

    def write_rows(self, spark: SparkSession, directory: Path) -> None:
        if not isinstance(self.rows, pd.DataFrame):  # Only Spark can write its vector type.
            self.rows(spark).write.parquet(str(directory))
            return
        directory.mkdir()
        partitions = np.array_split(np.arange(len(self.rows)), self.file_count)
        for index, row_indices in enumerate(partitions):
            self.rows.iloc[row_indices].to_parquet(directory / f"{index:04}.parquet", index=False)

    def read_rows(self, spark: SparkSession, directory: Path) -> DataFrame:
        spark.conf.set("spark.sql.files.minPartitionNum", self.file_count)
        return spark.read.parquet(str(directory))


def _build_array_workload(
    name: str,
    model_class: type[ModelSettings],
    settings: Mapping[str, object],
    rows: np.ndarray,
    peer_name: str,
    run_peer: Callable[[np.ndarray, float], peers.PeerResult],
    file_count: int = 2,
) -> Workload:
    """Return a workload on the columns x0, x1, ... of `rows`."""
    table = pd.DataFrame(rows).add_prefix("x")
    if "family" not in settings:
        settings = {**settings, "columns": list(table.columns)}
    return Workload(
        name, model_class, settings, table, peer_name, partial(run_peer, rows), file_count
    )


def _build_gaussian_workload(
    name: str, k: int, covariance: str, rows: np.ndarray, file_count: int = 2
) -> Workload:
    settings = {"k": k, "covariance": covariance}
    run_peer = partial(peers.run_gaussian_mixture, k, covariance)
    return _build_array_workload(
        name, em.GaussianMixture, settings, rows, "scikit-learn", run_peer, file_count
    )


def _generate_array_workloads(row_count: int) -> Iterator[Workload]:
    mixture_rows = generate_mixture(6, 5, MODERATE, SEED).draw_rows(row_count)
    yield _build_gaussian_workload("Gaussian mixture", 5, "full", mixture_rows)
    yield _build_array_workload(
        "Bayesian mixture",
        em.BayesianGaussianMixture,
        {"k": 5},
        mixture_rows,
        "scikit-learn",
        partial(peers.run_bayesian_mixture, 5),
    )
    yield _build_array_workload(
        "latent classes",
        em.Mixture,
        {"family": "categorical:" + ",".join(f"x{c}" for c in range(10)), "k": 3},
        model_problems.draw_latent_classes(row_count, 10, 3, 5, SEED),
        "StepMix",
        partial(peers.run_stepmix, "categorical", 3),
    )
    yield _build_array_workload(
        "factors",
        em.FactorAnalysis,
        {"factors": 2},
        model_problems.draw_factor_rows(row_count, 10, 2, SEED),
        "scikit-learn",
        partial(peers.run_factor_analysis, 2),
    )
    yield _build_array_workload(
        "item responses",
        em.ItemResponse,
        {"form": "2PL"},
        model_problems.draw_item_responses(row_count, 8, 2, SEED),
        "girth",
        partial(peers.run_girth, "2PL"),
    )


def _generate_table_workloads(row_count: int) -> Iterator[Workload]:
    censored = pd.DataFrame(
        model_problems.draw_censored_rows(row_count, 3, 0.5, SEED),
        columns=["low", "high", "a", "b", "c"],
    )
    yield Workload(
        "censored",
        em.CensoredRegression,
        {"formula": "~ a + b + c", "lower": "low", "upper": "high"},
        censored,
        "survreg",
        partial(peers.run_survreg, censored),
    )

    rng = np.random.default_rng(SEED)
    x = rng.normal(size=2 * row_count)
    population = pd.DataFrame({"x": x, "y": x + rng.normal(size=2 * row_count)})
    truncated = population[population.y > 0]
    yield Workload("truncated", em.TruncatedRegression, {"formula": "y ~ x", "lower": 0}, truncated)

    for name, model_class, phenotypes, probabilities in [
        ("linkage", em.GeneticLinkage, ["AB", "Ab", "aB", "ab"], [0.65, 0.1, 0.1, 0.15]),
        ("alleles", em.AlleleFrequencies, ["A", "B", "AB", "O"], [0.36, 0.07, 0.02, 0.55]),
    ]:
        table = pd.DataFrame({"type": rng.choice(phenotypes, row_count, p=probabilities)})
        yield Workload(name, model_class, {"column": "type"}, table)


def _build_hmm_workload(step_count: int) -> Workload:
    model = em.HiddenMarkov(em.Gaussian("y"), 4, sequence="id", order="t")
    true_model = em.Fit.given(model, model_problems.generate_hmm_params(4))
    table = true_model.sample(step_count, length=100)
    settings = {"family": "gaussian:y", "states": 4, "sequence": "id", "order": "t"}
    run_peer = partial(peers.run_hmmlearn, 4, 100, table[["y"]].to_numpy())
    return Workload("hidden Markov", em.HiddenMarkov, settings, table, "hmmlearn", run_peer)


def _build_local_level_workload(step_count: int) -> Workload:
    rng = np.random.default_rng(SEED)
    y = 0.3 * rng.normal(size=step_count).cumsum() + rng.normal(size=step_count)
    table = pd.DataFrame({"t": range(step_count), "y": y})
    settings = {"states": 1, "columns": ["y"], "order": "t", "transition": 1, "observation": 1}
    run_peer = partial(peers.run_local_level, y)
    return Workload("local level", em.StateSpace, settings, table, "statsmodels", run_peer)


def _build_mixed_workload(name: str, table: pd.DataFrame) -> Workload:
    formula = "y ~ x + (x | a)"

    def run_peer(target: float) -> peers.PeerResult:
        seconds, log_likelihood = peers.run_lme4(formula, table)
        return peers.PeerResult(seconds, log_likelihood / len(table))

    return Workload(name, em.MixedModel, {"formula": formula}, table, "lme4", run_peer)


def _build_tomography_workload(row_count: int) -> Workload:
    size = round((row_count / 2) ** (1 / 3) * 1.5)  # The matrix has about 10 × row_count entries.
    system = em.parallel_beam(size, 2 * size)
    rng = np.random.default_rng(SEED)
    counts = rng.poisson(system @ rng.gamma(9, 0.1, size**2))
    return Workload(
        "tomography",
        em.EmissionTomography,
        {"shape": [size, size]},
        lambda spark: em.detector_bins(system, counts, spark=spark),
    )


def _build_grammar_workload(row_count: int) -> Workload:
    rules = grammars.ENGLISH_GRAMMAR
    corpus = grammars.build_known_fit(rules).sample(row_count // 5)

    def run_peer(target: float) -> peers.PeerResult:
        """Time only parsing, since NLTK cannot train."""
        sentences = corpus[:MAX_NLTK_SENTENCES]
        seconds = grammars.time_nltk_parser(rules, sentences).seconds
        score_seconds = seconds * len(corpus) / len(sentences)
        return peers.PeerResult(np.nan, target, score_seconds=score_seconds)

    table = pd.DataFrame({"sentence": corpus})
    return Workload("grammar", em.Grammar, {"rules": rules}, table, "NLTK", run_peer)


def generate_model_workloads(row_count: int) -> Iterator[Workload]:
    """Yield a workload of about `row_count` rows for every model."""
    yield from _generate_array_workloads(row_count)
    yield from _generate_table_workloads(row_count)
    yield _build_hmm_workload(row_count)
    yield _build_local_level_workload(row_count)
    grouped_rows = model_problems.draw_grouped_rows(row_count, row_count // 20, 1)
    yield _build_mixed_workload("mixed model", grouped_rows)
    yield _build_tomography_workload(row_count)
    yield _build_grammar_workload(row_count)


def generate_extreme_workloads() -> Iterator[Workload]:
    """Yield workloads with many components, columns or partitions, or with skewed groups."""
    rows = generate_mixture(4, 256, SEPARATED, SEED).draw_rows(200_000)
    yield _build_gaussian_workload("k 256", 256, "full", rows)

    rng = np.random.default_rng(SEED)
    means = 0.3 * rng.normal(size=(8, 512))
    deviations = rng.uniform(0.6, 1.4, (8, 512))
    components = rng.integers(0, 8, 50_000)
    rows = means[components] + deviations[components] * rng.normal(size=(len(components), 512))
    yield _build_gaussian_workload("d 512 and diagonal", 8, "diag", rows)

    rows = generate_mixture(6, 5, MODERATE, seed=8).draw_rows(1_000_000)
    yield _build_gaussian_workload("2000 tiny partitions", 5, "full", rows, file_count=2000)
    yield _build_gaussian_workload("one partition", 5, "full", rows, file_count=1)

    table = model_problems.draw_grouped_rows(500_000, 50_000, 1)
    groups = np.minimum(rng.zipf(1.3, len(table)), 50_000)
    intercepts, slopes = rng.normal(size=(2, 50_001))[:, groups]
    y = intercepts + (1 + 0.5 * slopes) * table.x + rng.normal(size=len(table))
    yield _build_mixed_workload("skewed groups", table.assign(a=groups, y=y))
