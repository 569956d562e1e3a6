"""Emission tomography, compared with scikit-image and with direct maximization."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.stats import poisson
from skimage import data, transform

import spark_em as em
from tests.models.cases import draw_scan
from tests.support import is_nondecreasing, run_plain_em

pytestmark = pytest.mark.filterwarnings("ignore::spark_em.ConvergenceWarning")

SIZE = 64
ANGLES = np.arange(0, 180, 2.0)
PHANTOM = transform.resize(data.shepp_logan_phantom(), (SIZE, SIZE))
SYSTEM = em.parallel_beam(SIZE, ANGLES)
MLEM = em.EmissionTomography((SIZE, SIZE), smoothing=0)


def draw_counts(expected_total):
    """Return the counts, and the image from which they were drawn."""
    image = PHANTOM * expected_total / (SYSTEM @ PHANTOM.ravel()).sum()
    return np.random.default_rng(0).poisson(SYSTEM @ image.ravel()), image


COUNTS = draw_counts(500_000)[0]
BINS = em.detector_bins(SYSTEM, COUNTS)


def test_parallel_beam_matches_scikit_image_geometry():
    expected = transform.radon(PHANTOM, ANGLES).T.ravel()
    assert np.linalg.norm(SYSTEM @ PHANTOM.ravel() - expected) < 0.01 * np.linalg.norm(expected)


def test_mlem_matches_published_iteration_and_preserves_total_count():
    image = np.ones(SIZE**2)
    sensitivity = SYSTEM.sum(axis=0)
    for _ in range(12):
        image *= SYSTEM.T @ (COUNTS / np.maximum(SYSTEM @ image, 1e-300)) / sensitivity
    fit = run_plain_em(MLEM, BINS, 12)
    np.testing.assert_allclose(fit.params.image.ravel(), image, 1e-9, 1e-12)
    assert is_nondecreasing(fit.history)
    assert fit.params.image.min() >= 0
    assert fit.predict(BINS).sum() == pytest.approx(COUNTS.sum(), rel=1e-12)
    expected = poisson.logpmf(COUNTS, SYSTEM @ image).sum()
    assert fit.log_likelihood == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("expected_total", [30_000, 500_000, 20_000_000])
def test_error_is_below_filtered_back_projection_with_any_filter(expected_total):
    counts, image = draw_counts(expected_total)
    sinogram = counts.reshape(len(ANGLES), -1).T.astype(float)
    bins = em.detector_bins(SYSTEM, counts)
    baseline_error = min(
        np.linalg.norm(transform.iradon(sinogram, ANGLES, filter_name=name) - image)
        for name in ("ramp", "shepp-logan", "cosine", "hamming", "hann")
    )
    default_fit = em.fit(em.EmissionTomography((SIZE, SIZE)), bins)
    assert default_fit.converged
    assert np.linalg.norm(default_fit.params.image - image) < baseline_error
    early_stopped_fit = run_plain_em(MLEM, bins, int(expected_total**0.5 / 25) + 5)
    assert np.linalg.norm(early_stopped_fit.params.image - image) < baseline_error


def test_one_ordered_subset_equals_mlem():
    fit = em.fit(MLEM, BINS, algorithm=em.OrderedSubsets(1), max_passes=8)
    assert fit.params == run_plain_em(MLEM, BINS, 8).params


@pytest.mark.parametrize("pass_count", [2, 5, 8])
def test_eight_ordered_subsets_need_under_quarter_of_mlem_passes(pass_count):
    fit = em.fit(MLEM, BINS, algorithm=em.OrderedSubsets(8), max_passes=pass_count)
    assert fit.log_likelihood > run_plain_em(MLEM, BINS, 4 * pass_count).log_likelihood


@pytest.mark.parametrize("smoothing", [0, 2])
def test_fit_reaches_optimum_with_background_attenuation_and_dead_bins(smoothing):
    system, columns = draw_scan()
    bins = em.detector_bins(system, **columns)
    model = em.EmissionTomography((6, 6), "counts", "system", "scatter", "through", smoothing)
    fit = em.fit(model, bins)
    live_bins = pd.DataFrame(columns).dropna()
    matrix = system.toarray()[live_bins.index] * live_bins.through.to_numpy()[:, None]
    mean_activity = (live_bins.counts - live_bins.scatter).sum() / matrix.sum()

    def compute_loss(pixels):
        image = pixels.reshape(6, 6) / mean_activity
        variation = sum(
            (np.sqrt(0.01 + np.diff(image, axis=axis) ** 2) - 0.1).sum() for axis in (0, 1)
        )
        means = matrix @ pixels + live_bins.scatter
        return smoothing * variation - poisson.logpmf(live_bins.counts, means).sum()

    optimum = minimize(compute_loss, np.full(36, mean_activity), bounds=[(0, None)] * 36, tol=1e-14)
    assert -fit.history[-1] == pytest.approx(compute_loss(fit.params.image.ravel()), abs=1e-8)
    assert -fit.history[-1] < optimum.fun + 1e-4
    assert is_nondecreasing(run_plain_em(model, bins, 30).history)


def test_ordered_subsets_and_scores_on_spark_match_memory(spark):
    options = {"algorithm": em.OrderedSubsets(4), "max_passes": 1}
    frame = em.detector_bins(SYSTEM, COUNTS, spark=spark)
    spark_fit = em.fit(MLEM, frame, distributed=True, **options)
    local_fit = em.fit(MLEM, BINS, **options)
    np.testing.assert_allclose(spark_fit.params.image, local_fit.params.image, 1e-9)
    [(total,)] = spark_fit.transform(frame).groupBy().sum("log_density").collect()
    assert total == pytest.approx(local_fit.log_likelihood)


def test_unobserved_pixels_are_zero_and_volume_is_plotted_as_slice():
    bins = em.detector_bins(np.eye(8)[:5], range(5))
    fit = em.fit(em.EmissionTomography((2, 2, 2), smoothing=0), bins)
    np.testing.assert_allclose(fit.params.image.ravel(), [0, 1, 2, 3, 4, 0, 0, 0], atol=1e-9)
    assert fit.plot().axes[0].images[0].get_array().shape == (2, 2)


@pytest.mark.parametrize(
    ("system", "counts", "message"),
    [
        (np.eye(4), [1, -2, 3, 4], 'column "counts" holds -2'),
        (np.eye(4) - 0.1, [1, 2, 3, 4], 'column "system" holds -0.1'),
        (np.diag([1, 1, 1, 0]), [1, 2, 3, 4], "holds 4 in 1 row; no pixel or background reaches"),
        (np.eye(4), [0, 0, 0, 0], '"counts" has no positive count'),
        (np.eye(5), [1] * 5, "each of the 4 pixels; it has 5"),
        (np.eye(4), [1] * 5, "counts has 5 values"),
    ],
)
def test_invalid_bins_raise_data_error(system, counts, message):
    with pytest.raises(em.DataError, match=message):
        em.fit(em.EmissionTomography((2, 2)), em.detector_bins(system, counts))


def test_masked_count_becomes_null():
    bins = em.detector_bins(np.eye(2), np.ma.array([1, 65535], mask=[0, 1]))
    assert bins["counts"].to_pylist() == [1, None]
