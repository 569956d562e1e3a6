"""A standalone cluster, or a Connect server, on 127.0.0.1 from the pip package of pyspark.

`python -m cluster.local` runs a master and two workers until Ctrl-C.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyspark

from spark_em.core.settings import Json

HOST = "127.0.0.1"
SPARK_HOME = Path(pyspark.__file__).parent
_WORKER_COUNT = 2

# The timeouts are long enough for a JVM on a busy machine.
_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 15
_REQUEST_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.3
#: The end of a service's log that an error quotes: about one stack trace.
_LOG_TAIL_LENGTH = 3000


@dataclass(frozen=True)
class Cluster:
    """A running standalone cluster.

    Attributes:
        url: The master's URL, for `--master`.
        web_url: The URL of the master's web UI.
        directory: Holds the logs, and the workers' work and scratch directories.
    """

    url: str
    web_url: str
    directory: Path

    def get_status(self) -> dict[str, Json]:
        """Return the master's report of its workers and applications."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.web_url}/json/", timeout=_REQUEST_TIMEOUT_SECONDS) as response:
            return json.load(response)


def build_environment(**variables: str) -> dict[str, str]:
    """Return the environment for a Spark process that uses this Python, with `variables` added."""
    return {
        **os.environ,
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_LOCAL_IP": HOST,
        "PYSPARK_PYTHON": sys.executable,
        **variables,
    }


@contextlib.contextmanager
def run_standalone_cluster(
    port: int = 0, web_port: int = 0, worker_memory: str = "1g"
) -> Iterator[Cluster]:
    """Run a master and two workers of one core each. Port 0 selects a free port."""
    port = port or _find_free_port()
    web_port = web_port or _find_free_port()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="spark-cluster-")))
        cluster = Cluster(f"spark://{HOST}:{port}", f"http://{HOST}:{web_port}", directory)

        master_log = directory / "master.log"
        master_command = _build_daemon_command(
            "master.Master", {"--port": port, "--webui-port": web_port}
        )
        master_options = "-Dspark.master.rest.enabled=false"
        master = stack.enter_context(
            _run_service(master_command, master_log, SPARK_MASTER_OPTS=master_options)
        )
        _wait_until(cluster.get_status, master, master_log)

        for number in range(1, _WORKER_COUNT + 1):
            stack.enter_context(_run_worker(cluster, f"worker-{number}", worker_memory))
        _wait_until(
            lambda: cluster.get_status()["aliveworkers"] == _WORKER_COUNT,
            master,
            directory / "worker-1.log",
        )
        yield cluster


@contextlib.contextmanager
def run_connect_server(properties: Mapping[str, str]) -> Iterator[str]:
    """Run a Spark Connect server on `local[2]` with the Spark `properties`, and yield its URL."""
    port = _find_free_port()
    properties = {
        **properties,
        "spark.connect.grpc.binding.address": HOST,
        "spark.connect.grpc.binding.port": str(port),
    }
    command = [str(SPARK_HOME / "bin" / "spark-submit"), "--master", "local[2]"]
    for key, value in properties.items():
        command += ["--conf", f"{key}={value}"]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    command.append("spark-internal")  # In place of an application's JAR.
    with tempfile.TemporaryDirectory(prefix="spark-connect-") as directory:
        log_path = Path(directory, "server.log")
        with _run_service(command, log_path) as process:
            _wait_until(lambda: _is_listening(port), process, log_path)
            yield f"sc://{HOST}:{port}"


def _run_worker(
    cluster: Cluster, name: str, memory: str
) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
    directory = cluster.directory / name
    options = {
        "--webui-port": 0,
        "--cores": 1,
        "--memory": memory,
        "--work-dir": directory / "work",
    }
    return _run_service(
        [*_build_daemon_command("worker.Worker", options), cluster.url],
        cluster.directory / f"{name}.log",
        SPARK_LOCAL_DIRS=str(directory / "scratch"),
    )


def _build_daemon_command(class_name: str, options: Mapping[str, object]) -> list[str]:
    launcher = str(SPARK_HOME / "bin" / "spark-class")
    command = [launcher, f"org.apache.spark.deploy.{class_name}", "--host", HOST]
    for flag, value in options.items():
        command += [flag, str(value)]
    return command


@contextlib.contextmanager
def _run_service(
    command: Sequence[str], log_path: Path, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` in a new process group, and end the whole group afterwards."""
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            command,
            stdout=log_file,
            stderr=log_file,
            cwd=log_path.parent,
            env=build_environment(**variables),
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its executors and their Python workers.
        process.wait()


def _wait_until(
    is_ready: Callable[[], object], process: subprocess.Popen[bytes], log_path: Path
) -> None:
    """Poll `is_ready` until it is true, or raise if `process` exits or the timeout passes."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):  # The service does not accept connections yet.
            if is_ready():
                return
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise RuntimeError(f"Spark did not start:\n{log_path.read_text()[-_LOG_TAIL_LENGTH:]}")


def _find_free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        run_standalone_cluster(port=7077, web_port=8080, worker_memory="2g") as cluster,
    ):
        print(f"master {cluster.url}, web UI {cluster.web_url}, logs in {cluster.directory}")
        print("Press Ctrl-C to stop.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
