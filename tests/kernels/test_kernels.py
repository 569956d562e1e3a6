import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from spark_em.core.blocks import Block
from spark_em.families import large_cholesky
from spark_em.kernels import cholesky
from spark_em.kernels.distances import compute_quadratic_scores
from spark_em.kernels.hashing import compute_checksum, hash_rows, sum_weights_by_key, to_uniforms
from spark_em.kernels.moments import add_moments
from spark_em.kernels.softmax import (
    LOG_NEGLIGIBLE,
    LOG_UNDERFLOW,
    apply_softmax,
    find_best_components,
)
from tests.support import ROOT

#: (n, d, k): rows, columns and components.
SHAPES = st.tuples(st.integers(1, 700), st.integers(1, 37), st.integers(1, 9))
#: More than the widest strip.
PADDING = 40
SENTINEL = 7.0


def pad_with_nan(values):
    """Return a view with NaN on both sides of each row, which exposes out-of-bounds reads."""
    padded = np.full((*values.shape[:-1], values.shape[-1] + 2 * PADDING), np.nan)
    padded[..., PADDING:-PADDING] = values
    return padded[..., PADDING:-PADDING]


@given(SHAPES, st.booleans(), st.booleans())
def test_quadratic_scores_match_numpy(shape, is_diagonal, has_rows_per_component):
    n, d, k = shape
    rng = np.random.default_rng(shape)
    x = rng.normal(size=(k if has_rows_per_component else 1, d, n))
    centers = rng.normal(size=(k, d))
    factors = rng.normal(size=(k, 1, d)) if is_diagonal else np.tril(rng.normal(size=(k, d, d)))
    offsets = rng.normal(size=k)
    buffer = np.full(k * n + 64, SENTINEL)
    scores = buffer[: k * n].reshape(k, n)

    compute_quadratic_scores(pad_with_nan(x), centers, factors, offsets, scores)

    matrices = factors * np.eye(d) if is_diagonal else factors
    whitened = matrices @ (x - centers[:, :, None])
    expected = offsets[:, None] - 0.5 * (whitened**2).sum(axis=1)
    assert_allclose(scores, expected, rtol=1e-12, atol=1e-13)
    assert (buffer[k * n :] == SENTINEL).all()


@given(SHAPES, st.booleans(), st.sampled_from([0.0, 0.03, 0.5, 1.0]))
def test_moments_match_numpy_for_any_fraction_of_zero_weights(shape, is_diagonal, nonzero_fraction):
    n, d, k = shape
    rng = np.random.default_rng(shape)
    x = rng.normal(size=(1, d, n))
    centers = rng.normal(size=(k, d))
    weights = rng.random((k, n))
    weights[rng.random((k, n)) >= nonzero_fraction] = 0.0
    counts = np.zeros(k)
    sums = np.zeros((k, d))
    squares = np.zeros((k, 1 if is_diagonal else d, d))

    for _ in range(2):
        add_moments(pad_with_nan(x), centers, weights, counts, sums, squares)

    z = x - centers[:, :, None]
    expected_squares = 2 * np.einsum("kan,kbn,kn->kab", z, z, weights)
    if is_diagonal:
        expected_squares = expected_squares.diagonal(axis1=1, axis2=2)[:, None]
    assert_allclose(counts, 2 * weights.sum(axis=1), rtol=1e-13)
    assert_allclose(sums, 2 * np.einsum("kan,kn->ka", z, weights), rtol=1e-12, atol=1e-11)
    assert_allclose(squares, expected_squares, rtol=1e-12, atol=1e-11)


@given(SHAPES, st.sampled_from([0.01, 1.0, 100.0]))
def test_softmax_is_exact_to_rounding(shape, score_scale):
    n, _, k = shape
    rng = np.random.default_rng(shape)
    scores = rng.normal(size=(k, n)) * score_scale
    weights = rng.random(n)
    terms = np.exp(scores - scores.max(axis=0))
    expected_log_totals = logsumexp(scores, axis=0)
    np.testing.assert_array_equal(find_best_components(scores), scores.argmax(axis=0))

    log_totals = np.empty(n)
    weighted_sum = apply_softmax(scores, pad_with_nan(weights), LOG_UNDERFLOW, log_totals)

    assert_allclose(scores, weights * terms / terms.sum(axis=0), rtol=2e-15, atol=1e-300)
    assert_allclose(log_totals, expected_log_totals, rtol=1e-15, atol=1e-15)
    assert weighted_sum == pytest.approx(weights @ expected_log_totals, rel=1e-12)


def test_softmax_gives_exact_zeros_below_the_cutoff():
    scores = np.array([[0.0], [-39.0], [-41.0], [-np.inf]])
    apply_softmax(scores, np.ones(1), LOG_NEGLIGIBLE, np.empty(1))
    assert scores[:, 0] == pytest.approx([1, np.exp(-39), 0, 0], rel=1e-14, abs=0)


@given(SHAPES)
def test_cholesky_kernels_match_lapack_and_flag_indefinite_matrices(shape):
    _, d, k = shape
    roots = np.random.default_rng(shape).normal(size=(k + 1, d, 2 * d))
    covariances = roots @ roots.swapaxes(1, 2)
    covariances[k] *= -1
    definite = covariances[:k]

    factors, log_determinants = cholesky.compute_whitening_factors(covariances)

    assert_allclose(factors[:k], np.linalg.inv(np.linalg.cholesky(definite)), rtol=1e-9, atol=1e-12)
    assert_allclose(log_determinants, [*np.linalg.slogdet(definite).logabsdet, np.nan])
    min_eigenvalues = np.linalg.eigvalsh(definite)[:, :1].repeat(d, axis=1)
    assert cholesky.is_above_floor(definite, 0.999 * min_eigenvalues).all()
    assert not cholesky.is_above_floor(definite, 1.001 * min_eigenvalues).any()


def test_row_keys_and_checksums_depend_only_on_content():
    values = np.array([[0.0, -0.0, np.nan, -np.nan, 1.0, 2.0], [5.0, 5.0, 1.0, 1.0, 2.0, 1.0]])
    block = Block(values, np.arange(1.0, 7.0))

    first_indices, total_weights = sum_weights_by_key(hash_rows(block), block.weights)
    assert first_indices.tolist() == [0, 2, 4, 5]
    assert total_weights.tolist() == [3, 7, 5, 6]

    checksum = compute_checksum(block)
    odd_checksum = compute_checksum(block[np.array([5, 3, 1])])
    even_checksum = compute_checksum(block[np.array([0, 2, 4])])
    assert checksum == (odd_checksum + even_checksum) % 2**64
    assert checksum != compute_checksum(block.with_weights(block.weights[::-1].copy()))


def test_keys_of_consecutive_integers_are_uniform():
    block = Block(np.arange(100_000.0)[None], np.ones(100_000))
    counts, _ = np.histogram(to_uniforms(hash_rows(block)), bins=20, range=(0, 1))
    assert np.abs(counts - 5000).max() < 300


def test_kernels_pass_on_generic_cpu(tmp_path):
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    test_files = [__file__, "tests/families/test_missing.py"]
    options = ["-q", "-p", "no:cacheprovider", "-k", "not generic_cpu", "-m", "not spark"]
    command = [sys.executable, "-m", "pytest", *options, *test_files]
    process = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_large_cholesky_agrees_with_the_kernels():
    roots = np.random.default_rng(0).normal(size=(4, 30, 60))
    matrices = roots @ roots.swapaxes(1, 2)
    matrices[2, 5, 5] = -1.0
    matrices[3, 7, 7] = np.nan
    floors = np.array([[0.01], [50.0], [0.01], [0.01]]).repeat(30, axis=1)
    assert large_cholesky.is_above_floor(matrices, floors).tolist() == [True, False, False, False]
    results = large_cholesky.compute_whitening_factors(matrices)
    for result, expected in zip(results, cholesky.compute_whitening_factors(matrices), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-12)
