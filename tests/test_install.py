"""The package installed outside the checkout, with no environment variable set for it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from tests.cli.support import FAITHFUL_LOG_LIKELIHOOD, FAITHFUL_PATH
from tests.support import ROOT, UV
from tests.test_examples import EXPECTED_OUTPUTS

pytestmark = pytest.mark.cluster
FIT_ARGUMENTS = [
    "gaussian-mixture",
    "faithful.csv",
    "--k",
    "2",
    "--distributed",
    "--output",
    "model",
]


def build_clean_environment(bin_directory):
    """Return the environment without the checkout's Python, and with any `bin_directory` first."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYSPARK", "SPARK_HOME", "VIRTUAL_ENV"))
    }
    excluded = ("", str(Path(sys.executable).parent))
    search_path = [entry for entry in os.environ["PATH"].split(os.pathsep) if entry not in excluded]
    if bin_directory is not None:
        search_path.insert(0, str(bin_directory))
    return environment | {"PATH": os.pathsep.join(search_path)}


def run_process(*command, cwd, bin_directory=None):
    """Return the standard output of `command`, which must succeed."""
    environment = build_clean_environment(bin_directory)
    process = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(output_directory):
    run_process(UV, "build", "--wheel", "--out-dir", output_directory, cwd=ROOT)
    [wheel] = output_directory.glob("*.whl")
    return wheel


def install_package(requirement, directory):
    """Create a virtual environment and a data file in `directory`, and return the `bin` path."""
    run_process(UV, "venv", "--python", sys.executable, "env", cwd=directory)
    run_process(UV, "pip", "install", "--python", "env", requirement, cwd=directory)
    shutil.copy(FAITHFUL_PATH, directory)
    return directory / "env" / "bin"


def test_wheel_provides_the_command_the_library_and_spark_submit(tmp_path):
    bin_directory = install_package(build_wheel(tmp_path), tmp_path)

    def submit_job(script, *arguments):
        command = ["spark-submit", "--master", "local[2]"]
        command += ["--properties-file", ROOT / "conf/spark-defaults.conf"]
        command += [ROOT / "jobs" / script, *arguments]
        return run_process(*command, cwd=tmp_path, bin_directory=bin_directory)

    output = run_process(bin_directory / "spark-em", "fit", *FIT_ARGUMENTS, cwd=tmp_path)
    assert FAITHFUL_LOG_LIKELIHOOD in output
    output = run_process(bin_directory / "python", ROOT / "examples/old_faithful.py", cwd=tmp_path)
    assert FAITHFUL_LOG_LIKELIHOOD in output
    assert FAITHFUL_LOG_LIKELIHOOD in submit_job("fit.py", *FIT_ARGUMENTS)
    submit_job("score.py", "model", "faithful.csv", "--output", "out")
    assert pd.read_parquet(tmp_path / "out").prediction.value_counts().to_dict() == {0: 97, 1: 175}


def test_wheel_is_typed_and_runs_every_example(tmp_path):
    wheel = build_wheel(tmp_path)
    assert "spark_em/py.typed" in zipfile.ZipFile(wheel).namelist()
    python = install_package(f"{wheel}[plot]", tmp_path) / "python"
    example_directory = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for example in sorted(example_directory.glob("*.py")):
        output = run_process(python, example, cwd=tmp_path)
        for expected in EXPECTED_OUTPUTS.get(example.stem, ()):
            assert expected in output


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_package_installs_from_a_git_url(tmp_path):
    bin_directory = install_package(f"git+{ROOT.as_uri()}", tmp_path)
    output = run_process(bin_directory / "spark-em", "fit", *FIT_ARGUMENTS, cwd=tmp_path)
    assert FAITHFUL_LOG_LIKELIHOOD in output
