"""spark-submit on a real master and two workers. A run with a fault gives the same model."""

import os
import re
import shutil
import signal
import site
import subprocess
import time
import venv
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

import spark_em as em
from cluster.local import SPARK_HOME, build_environment, run_standalone_cluster
from tests.support import ROOT, UV, assert_params_close, draw_mixture_rows, run_plain_em

pytestmark = pytest.mark.cluster
ROWS = draw_mixture_rows(120_000, distance=1.0)[0]
PASS_COUNT = 40
FILE_COUNT = 4
CLEANUP_TIMEOUT_SECONDS = 30
SUBMIT_OPTIONS = [
    "--properties-file",
    ROOT / "conf/spark-defaults.conf",
    "--driver-java-options",
    f"-Dlog4j.configurationFile={ROOT}/conf/log4j2.properties",
    "--conf",
    "spark.ui.enabled=false",
    "--conf",
    "spark.sql.files.maxPartitionBytes=1m",
]
FIT_OPTIONS = f"--k 3 --distributed --algorithm plain --max-passes {PASS_COUNT} --tol 0".split()


class CompletedJob(NamedTuple):
    exit_code: int
    log: str


@pytest.fixture(scope="module")
def cluster():
    with run_standalone_cluster() as running_cluster:
        yield running_cluster


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    """Return a directory with the data in `rows`. Each job adds a subdirectory of its name."""
    directory = tmp_path_factory.mktemp("job")
    (directory / "rows").mkdir()
    for index in range(FILE_COUNT):
        table = pd.DataFrame(ROWS[index::FILE_COUNT], columns=["a", "b", "c"])
        table.to_parquet(directory / f"rows/{index}.parquet")
    return directory


@pytest.fixture(scope="module")
def submit_job(cluster, job_directory):
    def run_job(name, *, triggers=None, script=ROOT / "jobs/fit.py", options=(), **variables):
        """Run a fit. `triggers` maps the start of a log message to a function of the process."""
        command = [SPARK_HOME / "bin/spark-submit", "--master", cluster.url]
        command += [*options, *SUBMIT_OPTIONS]
        command += [script, "gaussian-mixture", job_directory / "rows", *FIT_OPTIONS]
        command += ["--output", job_directory / name / "model"]
        command += ["--checkpoint", job_directory / name / "checkpoint"]
        pending_triggers = dict(triggers or {})
        log = ""
        with subprocess.Popen(
            command,
            cwd=job_directory,
            env=build_environment(**variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            for line in process.stdout:
                log += line
                for message in list(pending_triggers):
                    if f" {message}" in line:
                        pending_triggers.pop(message)(process)
        assert not pending_triggers, log
        return CompletedJob(process.returncode, log)

    return run_job


@pytest.fixture(scope="module")
def baseline_fit(submit_job, job_directory):
    """Fit without a fault, shipping the package by --py-files to a Python that lacks it."""
    build_command = [UV, "build", "--quiet", "--wheel", "--out-dir", job_directory]
    subprocess.run(build_command, cwd=ROOT, check=True)
    [wheel] = job_directory.glob("*.whl")
    archive = wheel.rename(job_directory / "spark_em.zip")

    venv.create(job_directory / "env", symlinks=True)
    [site_packages] = (job_directory / "env").glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    python = str(job_directory / "env/bin/python")
    assert subprocess.run([python, "-c", "import spark_em"], cwd=job_directory).returncode != 0

    log = submit_job("baseline", options=["--py-files", archive], PYSPARK_PYTHON=python).log
    assert "saved the model" in log, log
    return em.load(job_directory / "baseline/model")


@pytest.fixture
def assert_matches_baseline(baseline_fit, job_directory):
    def compare_model(name, log):
        assert "saved the model" in log, log
        assert em.load(job_directory / name / "model").to_json() == baseline_fit.to_json()

    return compare_model


@pytest.fixture(scope="module")
def copy_killed_job(submit_job, job_directory):
    """Kill a driver at pass 25, and return a function that copies its files to another job."""

    def kill_driver(process):
        os.killpg(process.pid, signal.SIGKILL)

    assert submit_job("killed", triggers={"pass 25:": kill_driver}).exit_code == -signal.SIGKILL
    assert not (job_directory / "killed/model").exists()
    return lambda name: shutil.copytree(job_directory / "killed", job_directory / name)


def list_block_directories(cluster):
    return list(cluster.directory.glob("worker-*/scratch/**/spark-em-*"))


def find_first_pass_number(log):
    return int(re.search(r" pass (\d+):", log)[1])


def test_cluster_fit_matches_the_in_memory_fit(baseline_fit):
    expected = run_plain_em(em.GaussianMixture(3), ROWS, PASS_COUNT)
    assert_params_close(baseline_fit.params, expected.params, 1e-10)


def test_fit_recovers_from_a_killed_executor(cluster, submit_job, assert_matches_baseline):
    def kill_executor(_):
        assert len(list_block_directories(cluster)) == 2
        [application] = cluster.get_status()["activeapps"]
        [log_path] = cluster.directory.glob(f"worker-1/work/{application['id']}/*/stderr")
        process_id = int(re.search(r"process name: (\d+)@", log_path.read_text())[1])
        os.kill(process_id, signal.SIGKILL)

    log = submit_job("executor", triggers={"pass 5:": kill_executor}).log
    assert "Lost executor" in log
    assert_matches_baseline("executor", log)


def test_fit_recovers_from_deleted_block_files(cluster, submit_job, assert_matches_baseline):
    def delete_block_files(_):
        for directory in list_block_directories(cluster):
            shutil.rmtree(directory)

    log = submit_job("blocks", triggers={"pass 5:": delete_block_files}).log
    assert re.search(r"encoding \d+ partitions again", log)
    assert_matches_baseline("blocks", log)


def test_rerun_resumes_after_a_killed_driver(submit_job, copy_killed_job, assert_matches_baseline):
    copy_killed_job("driver")
    log = submit_job("driver").log
    assert find_first_pass_number(log) > 15
    assert_matches_baseline("driver", log)


def test_rerun_skips_a_truncated_checkpoint(submit_job, copy_killed_job, assert_matches_baseline):
    newest_path = max(copy_killed_job("truncated").glob("checkpoint/checkpoint-*.json"))
    os.truncate(newest_path, newest_path.stat().st_size // 2)
    log = submit_job("truncated").log
    assert "is not a usable checkpoint" in log
    assert find_first_pass_number(log) > 1
    assert_matches_baseline("truncated", log)


def test_kill_during_the_save_keeps_the_previous_model(
    submit_job, copy_killed_job, assert_matches_baseline
):
    model_directory = copy_killed_job("saving") / "model"
    previous_fit = em.fit(em.GaussianMixture(1), ROWS[:100])
    previous_fit.save(model_directory)
    submit_job("saving", script=Path(__file__).with_name("fit_killed_during_save.py"))
    assert len(list(model_directory.iterdir())) == 2
    assert em.load(model_directory).params == previous_fit.params

    log = submit_job("saving").log
    assert " pass " not in log
    assert_matches_baseline("saving", log)
    assert len(list(model_directory.iterdir())) == 1


def test_interrupt_ends_the_job_and_deletes_the_block_files(cluster, submit_job):
    def send_interrupt(process):
        assert list_block_directories(cluster)
        os.killpg(process.pid, signal.SIGINT)

    exit_code, log = submit_job("interrupt", triggers={"pass 5:": send_interrupt})
    assert exit_code == 130, log
    assert "Traceback" not in log
    assert "saved the model" not in log
    deadline = time.monotonic() + CLEANUP_TIMEOUT_SECONDS
    while list_block_directories(cluster) and time.monotonic() < deadline:
        time.sleep(0.5)
    assert not list_block_directories(cluster)


def test_unwritable_output_is_rejected_before_the_fit(submit_job, job_directory):
    (job_directory / "unwritable").write_text("a file")
    exit_code, log = submit_job("unwritable")
    assert exit_code == 2
    assert "is a file" in log
    assert "loading" not in log


def test_concurrent_fits_in_one_session_are_independent(submit_job, assert_matches_baseline):
    log = submit_job("concurrent", script=Path(__file__).with_name("fit_concurrently.py")).log
    assert "the concurrent fit matches" in log, log
    assert_matches_baseline("concurrent", log)
