"""Selection among 126 Gaussian mixtures of the UCI wine data, against mclust."""

import subprocess
import tempfile

from sklearn.datasets import load_wine

import spark_em as em
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call
from spark_em.families.covariance_structures import CODES

REPEAT_COUNT = 3
#: Prints the median seconds, the best BIC (for which lower is better), its structure and its k.
MCLUST_SCRIPT = f"""
suppressMessages(library(mclust))
rows <- read.csv(commandArgs(trailingOnly = TRUE)[1])
time_fit <- function() system.time(fit <<- Mclust(rows, verbose = FALSE))[["elapsed"]]
seconds <- replicate({REPEAT_COUNT}, time_fit())
cat(median(seconds), -fit$bic, fit$modelName, fit$G)
"""


def main() -> None:
    rows = load_wine(as_frame=True).data
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        rows.to_csv(file.name, index=False)
        command = [".venv-r/bin/Rscript", "-e", MCLUST_SCRIPT, file.name]
        peer_seconds, peer_bic, *peer_choice = subprocess.check_output(command, text=True).split()

    candidates = [em.GaussianMixture(k, covariance=code) for k in range(1, 10) for code in CODES]
    em.select(candidates, rows)  # Warm-up.
    seconds, selection = time_call(lambda: em.select(candidates, rows), REPEAT_COUNT)
    best = selection.rows[0]
    print_header(
        f"{len(candidates)} candidates on {len(rows)} × {rows.shape[1]}",
        ["", "seconds", "BIC", "choice", "our speed-up"],
    )
    print_row("spark-em", seconds, best["bic"], f"{best['covariance']} {best['k']}", "")
    speed_up = format_ratio(float(peer_seconds), seconds)
    print_row("mclust", float(peer_seconds), float(peer_bic), " ".join(peer_choice), speed_up)


if __name__ == "__main__":
    main()
