"""An iteration of MLEM beside SciPy's two sparse products, and sweeps of OSEM on Spark."""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from skimage import data, transform

import spark_em as em
from benchmarks.spark_setup import open_local_session
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call, time_iterations
from spark_em.core.probabilities import TINY

SHAPE = (256, 256)
ANGLES = np.arange(180.0)
TOTAL_COUNT = 5e6
MLEM = em.EmissionTomography(SHAPE, smoothing=0)


class Scan(NamedTuple):
    true_image: np.ndarray
    system: sparse.csr_array
    counts: np.ndarray
    bins: pd.DataFrame

    def compute_relative_error(self, image: np.ndarray) -> float:
        return float(np.linalg.norm(image - self.true_image) / np.linalg.norm(self.true_image))


def simulate_scan() -> Scan:
    image = transform.resize(data.shepp_logan_phantom(), SHAPE)
    system = em.parallel_beam(SHAPE[0], ANGLES)
    image *= TOTAL_COUNT / (system @ image.ravel()).sum()
    counts = np.random.default_rng(0).poisson(system @ image.ravel())
    return Scan(image, system, counts, em.detector_bins(system, counts))


def report_iteration(scan: Scan) -> None:
    image = np.ones(scan.true_image.size)

    def time_scipy(transposed: sparse.sparray) -> float:
        timing = time_call(lambda: transposed @ (scan.counts / (scan.system @ image + TINY)), 20)
        return timing.seconds

    peer_seconds = min(time_scipy(scan.system.T), time_scipy(scan.system.T.tocsr()))
    seconds = time_iterations(MLEM, scan.bins, None, 30).iteration_seconds
    # Our matrix has an index and a value for each entry.
    read_seconds = time_call(np.ones(2 * scan.system.nnz).max, 9).seconds
    print_header(
        f"An iteration of MLEM, {SHAPE[0]} × {SHAPE[1]}, {scan.system.nnz / 1e6:.0f}M entries, ms",
        ["SciPy", "spark-em", "speed-up", "one thread just reading our matrix"],
    )
    speedup = format_ratio(peer_seconds, seconds)
    print_row(1e3 * peer_seconds, 1e3 * seconds, speedup, 1e3 * read_seconds)


def report_reconstructions(scan: Scan) -> None:
    print_header(
        "The Shepp–Logan phantom from 5M counts", ["method", "passes", "seconds", "relative error"]
    )
    sinogram = scan.counts.reshape(len(ANGLES), -1).T.astype(float)
    for filter_name in ("ramp", "hann"):
        reconstruct = functools.partial(transform.iradon, sinogram, ANGLES, filter_name=filter_name)
        seconds, image = time_call(reconstruct)
        name = f"filtered back-projection, {filter_name}"
        print_row(name, "", seconds, scan.compute_relative_error(image))
    for name, model, options in [
        ("MLEM", MLEM, {"algorithm": em.PlainEM(), "max_passes": 32}),
        ("OSEM, 8 subsets", MLEM, {"algorithm": em.OrderedSubsets(), "max_passes": 4}),
        ("the default", em.EmissionTomography(SHAPE), {}),
    ]:
        seconds, fit = time_call(functools.partial(em.fit, model, scan.bins, **options))
        print_row(name, fit.passes, seconds, scan.compute_relative_error(fit.params.image))


def report_sweeps(scan: Scan) -> None:
    print_header("A sweep, seconds", ["", "MLEM", "OSEM, 8 subsets", "cost"])
    with open_local_session("4g") as spark:
        spark_bins = em.detector_bins(scan.system, scan.counts, spark=spark)
        for name, bins in [("memory", scan.bins), ("local[2]", spark_bins)]:
            time_sweeps = functools.partial(time_iterations, MLEM, bins, None, 9)
            mlem_seconds = time_sweeps(algorithm=em.PlainEM()).iteration_seconds
            osem_seconds = time_sweeps(algorithm=em.OrderedSubsets()).iteration_seconds
            print_row(name, mlem_seconds, osem_seconds, format_ratio(osem_seconds, mlem_seconds))


def main() -> None:
    warnings.simplefilter("ignore", em.ConvergenceWarning)
    scan = simulate_scan()
    report_iteration(scan)
    report_reconstructions(scan)
    report_sweeps(scan)


if __name__ == "__main__":
    main()
