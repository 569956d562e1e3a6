from typing import NamedTuple

import pytest

from spark_em.cli.main import main


class CompletedCommand(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_command(spark, capsys, tmp_path, monkeypatch):
    """Yield a function that runs the command on the shared session, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    hadoop = spark._jvm.org.apache.hadoop.fs
    filesystem = hadoop.FileSystem.getLocal(spark._jsc.hadoopConfiguration())
    original_directory = filesystem.getWorkingDirectory()
    filesystem.setWorkingDirectory(hadoop.Path(str(tmp_path)))
    original_keys = {row.key for row in spark.sql("set").collect()}

    def run_main(*arguments):
        exit_code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return CompletedCommand(exit_code, captured.out, captured.err)

    yield run_main
    filesystem.setWorkingDirectory(original_directory)
    for row in spark.sql("set").collect():
        if row.key.startswith("spark.sql.") and row.key not in original_keys:
            spark.conf.unset(row.key)
