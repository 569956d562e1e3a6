"""The store for cluster filesystems, exercised on Hadoop's local filesystem."""

import pytest

from spark_em.persistence.spark_stores import HadoopStore

pytestmark = pytest.mark.classic


def test_files_are_written_replaced_and_deleted(spark, tmp_path):
    store = HadoopStore(spark, (tmp_path / "store").as_uri())
    assert store.list_names() == []
    store.check_writable(100)
    store.write_file("model.json", b"first")
    store.write_file("model.json", b"second")
    assert store.list_names() == ["model.json"]
    assert store.read_file("model.json") == b"second"
    store.delete_file("model.json")
    assert store.list_names() == []
    with pytest.raises(OSError, match="FileNotFoundException"):
        store.read_file("model.json")


def test_directory_with_a_part_file_is_read_as_one_file(spark, tmp_path):
    (tmp_path / "model.json").mkdir()
    (tmp_path / "model.json" / "part-00000.txt").write_text("content")
    assert HadoopStore(spark, tmp_path.as_uri()).read_file("model.json") == b"content"
