"""Mixed models beside R's lme4, and at sizes beyond it."""

import pandas as pd

import spark_em as em
from benchmarks.model_problems import draw_grouped_rows, draw_pedigree_records
from benchmarks.peers import run_lme4
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call


def compare_with_lme4(name: str, formula: str, rows: pd.DataFrame) -> None:
    seconds, fit = time_call(lambda: em.fit(em.MixedModel(formula), rows), 3)
    peer_seconds, peer_log_likelihood = run_lme4(formula, rows)
    print_row(
        name,
        f"{len(rows):,}",
        peer_seconds,
        seconds,
        fit.passes,
        format_ratio(peer_seconds, seconds),
        f"{fit.log_likelihood - peer_log_likelihood:+.4f}",
    )


def report_lme4_comparison() -> None:
    print_header(
        "Mixed models in memory, seconds",
        ["groups", "rows", "lme4", "spark-em", "steps", "speed-up", "our log-likelihood less its"],
    )
    for name, formula, rows in [
        ("100,000 with a slope", "y ~ x + (x | a)", draw_grouped_rows(2_000_000, 100_000, 1)),
        (
            "30,000 with a slope, in 500",
            "y ~ x + (x | a) + (1 | b)",
            draw_grouped_rows(300_000, 30_000, 500, is_nested=True),
        ),
        (
            "3,000 crossed with 1,000",
            "y ~ x + (1 | a) + (1 | b)",
            draw_grouped_rows(75_000, 3000, 1000),
        ),
        ("18 with a slope", "y ~ x + (x | a)", draw_grouped_rows(180, 18, 1)),
    ]:
        compare_with_lme4(name, formula, rows)


def report_pedigree_fit(animal_count: int) -> None:
    records, pedigree = draw_pedigree_records(animal_count)
    seconds, fit = time_call(
        lambda: em.fit(em.MixedModel("y ~ (1 | id)", reml=True, pedigree=pedigree), records)
    )
    name = f"a pedigree of {animal_count:,} (heritability {fit.params.heritability:.2f})"
    print_row(name, seconds, fit.passes)


def report_large_fits() -> None:
    print_header("Larger mixed models", ["problem", "seconds", "steps"])
    rows = draw_grouped_rows(20_000_000, 1_000_000, 1)
    seconds, fit = time_call(lambda: em.fit(em.MixedModel("y ~ x + (x | a)"), rows))
    print_row("20M rows in 1M groups with a slope", seconds, fit.passes)
    for animal_count in (10_000, 100_000):
        report_pedigree_fit(animal_count)


def main() -> None:
    records, pedigree = draw_pedigree_records(1000)
    em.fit(em.MixedModel("y ~ (1 | id)", pedigree=pedigree), records)  # Warm-up.
    report_lme4_comparison()
    report_large_fits()


if __name__ == "__main__":
    main()
