"""The format of block files, and the imports of the workers that read them."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from spark_em.core.blocks import Block, RaggedBlock, SparseBlock
from spark_em.core.ragged import Ragged
from spark_em.core.sequences import build_whole_sequences
from spark_em.execution.packed_blocks import PackedBlock, pack_block
from spark_em.execution.spark.block_files import count_values, read_blocks, write_blocks

VALUES = np.array([[1.0, np.nan, 3.0], [4.0, 5.0, 6.0]])
WEIGHTS = np.array([0.5, 1.0, 2.0])
ENTRIES = Ragged(np.array([0, 2, 2, 3]), np.array([[0.0, 7.0, 4.0], [1.0, 2.0, 3.0]]))
NO_ENTRIES = Ragged(np.zeros(4, np.int64), np.empty((2, 0)))
BLOCKS = {
    "dense": Block(VALUES, WEIGHTS, has_missing=True),
    "labelled": Block(VALUES, WEIGHTS, labels=np.array([0.0, np.nan, 1.0]), has_missing=True),
    "sparse": SparseBlock(VALUES[1:], WEIGHTS, entries=ENTRIES),
    "sparse without entries": SparseBlock(VALUES[1:], WEIGHTS, entries=NO_ENTRIES),
    "sequences": build_whole_sequences(VALUES, np.array([2, 1]), WEIGHTS[:2], has_missing=True),
}


def assert_blocks_equal(actual, expected):
    assert isinstance(actual, type(expected))
    assert isinstance(actual, RaggedBlock) == isinstance(expected, RaggedBlock)
    assert actual.has_missing == expected.has_missing
    np.testing.assert_array_equal(actual.values, expected.values)
    np.testing.assert_array_equal(actual.weights, expected.weights)
    np.testing.assert_array_equal(actual.labels, expected.labels)
    if isinstance(expected, RaggedBlock):
        np.testing.assert_array_equal(actual.entries.offsets, expected.entries.offsets)
        np.testing.assert_array_equal(actual.entries.values, expected.entries.values)


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_block_file_and_pickle_preserve_type_and_content(block, tmp_path):
    path = write_blocks([block, block[1:]], tmp_path / "blocks", has_weights=True)
    with path.open("rb") as file:
        first, second = read_blocks(file, partition=7)
    assert_blocks_equal(first, block)
    assert_blocks_equal(second, block[1:])
    assert [first.position, second.position] == [(7, 0), (7, 1)]
    assert_blocks_equal(pickle.loads(pickle.dumps(first)), block)


@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("name", BLOCKS)
def test_block_file_preserves_float32_columns(name, has_weights, tmp_path):
    block = BLOCKS[name] if has_weights else BLOCKS[name].with_weights(np.ones(len(BLOCKS[name])))
    all_indices = [[0]] if isinstance(block, SparseBlock) else [[0], [1], [0, 1]]
    packed_blocks = [pack_block(block, np.array(indices)) for indices in all_indices]
    assert all(isinstance(packed, PackedBlock) for packed in packed_blocks)
    with write_blocks(packed_blocks, tmp_path / "blocks", has_weights).open("rb") as file:
        blocks = list(read_blocks(file, partition=0))
    assert len(blocks) == len(packed_blocks)
    for actual in blocks:
        assert_blocks_equal(pickle.loads(pickle.dumps(actual)), block)
        assert_blocks_equal(actual, block)


def test_float32_file_has_half_the_bytes_and_the_same_value_count(tmp_path):
    """The value count decides whether the rows move to the driver, which changes the last bits."""
    block = Block(np.ones((8, 20_001)), np.ones(20_001))
    paths = [
        write_blocks([stored, stored], tmp_path / "blocks", has_weights=False)
        for stored in (block, pack_block(block, np.arange(8)))
    ]
    float64_bytes, float32_bytes = (path.stat().st_size for path in paths)
    assert float32_bytes == pytest.approx(float64_bytes / 2, rel=0.03)
    for path in paths:
        with path.open("rb") as file:
            assert count_values(file) == float64_bytes // 8


def test_rdd_tasks_do_not_import_pyarrow():
    code = "import sys, spark_em.execution.spark.tasks; print('pyarrow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
