"""Default fits of the other models in memory, beside the peers.

The arguments select cases by a prefix of the name.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import spark_em as em
from benchmarks import model_problems, peers
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call
from spark_em.core.model import ModelSettings

ROW_COUNT = 1_000_000


class Case(NamedTuple):
    """A problem. Each of `peer_runners` takes the rows and our mean log-likelihood."""

    name: str
    model: ModelSettings
    rows: np.ndarray | pd.DataFrame
    peer_runners: dict[str, Callable[..., peers.PeerResult]]


def generate_cases() -> Iterator[Case]:
    for family, measurement, item_count, k, level_count in [
        ("Bernoulli", "binary", 20, 4, 2),
        ("Categorical", "categorical", 12, 5, 4),
    ]:
        yield Case(
            f"{family}, {item_count} columns, k {k}",
            em.Mixture(getattr(em, family)(), k),
            model_problems.draw_latent_classes(ROW_COUNT, item_count, k, level_count),
            {
                "StepMix": partial(peers.run_stepmix, measurement, k),
                "pomegranate": partial(peers.run_pomegranate, family, k),
            },
        )
    for family, d, k in [("Poisson", 8, 5), ("Gamma", 4, 4)]:
        yield Case(
            f"{family}, {d} columns, k {k}",
            em.Mixture(getattr(em, family)(), k),
            model_problems.draw_nonnegative_rows(family, ROW_COUNT, d, k),
            {"pomegranate": partial(peers.run_pomegranate, family, k)},
        )
    for predictor_count, fraction in [(8, 0.4), (20, 0.9)]:
        yield Case(
            f"Censored, {predictor_count} predictors, {fraction:.0%}",
            em.CensoredRegression("~ .", "0", "1"),
            pd.DataFrame(model_problems.draw_censored_rows(ROW_COUNT, predictor_count, fraction)),
            {"survreg": peers.run_survreg},
        )
    for d, factor_count in [(30, 5), (100, 10)]:
        yield Case(
            f"Factors, {d} columns, {factor_count}",
            em.FactorAnalysis(factor_count),
            model_problems.draw_factor_rows(ROW_COUNT, d, factor_count),
            {"scikit-learn": partial(peers.run_factor_analysis, factor_count)},
        )
    for form, item_count, grade_count in [("2PL", 12, 2), ("graded", 6, 4)]:
        yield Case(
            f"Items, {form}, {item_count}",
            em.ItemResponse(form),
            model_problems.draw_item_responses(ROW_COUNT, item_count, grade_count),
            {"girth": partial(peers.run_girth, form)},
        )


def main(name_prefixes: list[str]) -> None:
    print_header(
        "1M rows in memory, seconds; the last column in nats a row",
        ["model", "spark-em", "passes", "peer", "its seconds", "speed-up", "it ends lower by"],
    )
    for case in generate_cases():
        if name_prefixes and not case.name.startswith(tuple(name_prefixes)):
            continue
        seconds, fit = time_call(partial(em.fit, case.model, case.rows), 3)
        target = fit.log_likelihood / ROW_COUNT
        for peer_name, run_peer in case.peer_runners.items():
            peer = run_peer(case.rows, target)
            print_row(
                case.name,
                seconds,
                fit.passes,
                peer_name,
                peer.fit_seconds,
                format_ratio(peer.fit_seconds, seconds),
                f"{target - peer.mean_log_likelihood:.0e}",
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
