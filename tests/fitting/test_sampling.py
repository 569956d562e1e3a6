"""The driver's sample depends only on the content of the rows, and represents their weights."""

import numpy as np
import pytest

from spark_em.core.blocks import Block
from spark_em.execution.memory import MemoryBackend
from spark_em.fitting.sampling import SAMPLE_ROW_COUNT
from spark_em.fitting.summary import summarize_data


def summarize_values(values, weights=None, block_row_count=50_000):
    if weights is None:
        weights = np.ones(len(values))
    block = Block(np.ascontiguousarray(values[None]), weights)
    return summarize_data(MemoryBackend(block.split_rows(block_row_count)), ["x"])


def test_sample_is_invariant_to_row_order_and_block_size():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(size=200_000), rng.zipf(1.3, 200_000)])
    expected = summarize_values(values)
    summary = summarize_values(rng.permutation(values), block_row_count=777)
    np.testing.assert_array_equal(summary.sample.rows.values, expected.sample.rows.values)
    np.testing.assert_array_equal(summary.sample.rows.weights, expected.sample.rows.weights)
    assert summary.checksum == expected.checksum
    assert len(expected.sample.rows) == pytest.approx(SAMPLE_ROW_COUNT, rel=0.1)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_frequent_rows_keep_their_fraction_of_the_weight(is_weighted):
    frequent_values = np.array([100.0, 200.0])
    counts = np.array([400_000, 5_000])
    other_values = np.random.default_rng(0).normal(size=595_000)
    if is_weighted:
        weights = np.append(np.ones(len(other_values)), counts)
        summary = summarize_values(np.append(other_values, frequent_values), weights)
    else:
        summary = summarize_values(np.append(other_values, frequent_values.repeat(counts)))
    for sample in (summary.sample, summary.sample.select_subsample(4096)):
        is_frequent = np.isin(sample.rows.values[0], frequent_values)
        fractions = sample.rows.weights[is_frequent] / sample.total_weight
        np.testing.assert_allclose(fractions, [0.4, 0.005], rtol=0.03)


def test_few_distinct_rows_are_all_sampled_with_exact_counts():
    values = np.random.default_rng(0).integers(5000, size=300_000)
    sample = summarize_values(values.astype(float)).sample
    assert sample.is_complete
    np.testing.assert_array_equal(sample.rows.weights, np.bincount(values))
