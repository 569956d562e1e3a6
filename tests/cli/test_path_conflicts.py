"""The command rejects an output that would overwrite an input or another output."""

import shlex
from pathlib import Path

import pytest

from tests.cli.support import write_file

pytestmark = pytest.mark.classic
FIT = "fit gaussian-mixture --k 1"
CONFLICTS = [
    (f"{FIT} data/a.json --metrics data/a.json", 'is the data "data/a.json"'),
    (f"{FIT} data/a.json --metrics other/../data/a.json", "is the data"),
    (f"{FIT} data/a.json --metrics file://CWD/data/a.json", "is the data"),
    (f"{FIT} data/a.json --metrics link/a.json", "is the data"),
    (f"{FIT} link --output data/model", 'is inside the data "link"'),
    (f"{FIT} links --metrics data/a.json", 'is the data "links"'),
    (f"{FIT} 'data/*.{{csv,json}}' --metrics link/new.json", "matches the data"),
    (f"{FIT} 'd*' --checkpoint data/checkpoint", "is inside the data"),
    (f"{FIT} data --output model --report model/r.html", 'is inside --output "model"'),
    (f"{FIT} data --output model --checkpoint ./model/", 'is --checkpoint "./model/"'),
    (f"{FIT} data --start model --output model", "is the model of --start"),
    (f"{FIT} out/part-0 --by key --output out", "contains the data"),
    ("fit mixed-model data --formula y --pedigree p.json --metrics p.json", "is --pedigree"),
    ("select grammar data --rules a b.json --metrics b.json", "is --rules"),
    ("score model data --metrics model/model-000001.json", "is inside the model"),
    ("score model out/part-0 --output out --overwrite", "contains the data"),
    ("sample model --rows 1 --like out --output out --overwrite", "is the data"),
    ("run job.json --metrics job.json", "is the job file"),
]


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "message"), CONFLICTS)
def test_conflict_is_rejected_before_any_write(run_command, tmp_path, command, message):
    data_path = write_file('{"x": 1}\n', "data/a.json")
    write_file('command = "score"\nmodel = "model"\ndata = "data"\n', "job.json")
    Path("link").symlink_to("data")
    Path("links").mkdir()
    Path("links/b.json").symlink_to(data_path)
    original_files = read_files()
    result = run_command(*shlex.split(command.replace("CWD", str(tmp_path))))
    assert result.exit_code == 2
    assert message in result.stderr
    assert read_files() == original_files


def test_output_inside_the_location_of_a_table_is_rejected(run_command, spark, tmp_path):
    spark.sql(f"CREATE TABLE visits (x double) USING parquet LOCATION '{tmp_path}/visits'")
    try:
        result = run_command(*FIT.split(), "table:visits", "--metrics", "visits/m.json")
    finally:
        spark.sql("DROP TABLE visits")
    assert 'is inside the data "table:visits"' in result.stderr


def test_outputs_beside_the_inputs_are_accepted(run_command):
    write_file("x\n1\n2\n4\n", "data/a.csv")
    options = ["--output", "data/a", "--metrics", "data/a.csv.json"]
    result = run_command(*FIT.split(), "data/*.csv", *options)
    assert result.exit_code == 0, result.stderr
