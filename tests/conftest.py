import os

import pytest
from hypothesis import settings

from cluster.local import run_connect_server

os.environ["MPLBACKEND"] = "agg"
os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--connect", action="store_true", help="use a local Spark Connect server")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.spark)


@pytest.fixture(scope="session")
def scratch_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("spark")


@pytest.fixture(scope="session")
def spark(scratch_directory, request):
    from pyspark.sql import SparkSession

    # Unset, so that the tests verify that workers use this interpreter by default.
    os.environ.pop("PYSPARK_PYTHON", None)
    options = {
        "spark.local.dir": str(scratch_directory),
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(scratch_directory / "warehouse"),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    if request.config.getoption("--connect"):
        with run_connect_server(options) as url:
            session = SparkSession.builder.remote(url).getOrCreate()
            yield session
            session.stop()
        return
    session = SparkSession.builder.master("local[2]").config(map=options).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()
