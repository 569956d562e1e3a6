"""jobs/fit.py, killed when half of the model's file is written."""

import os
import signal
import sys

from spark_em.cli.main import main
from spark_em.persistence import stores

write_and_sync = stores._write_and_sync


def kill_during_model_write(file, data):
    if b'"spark-em model"' in data:
        write_and_sync(file, data[: len(data) // 2])
        os.killpg(0, signal.SIGKILL)  # The test starts spark-submit in a new process group.
    write_and_sync(file, data)


stores._write_and_sync = kill_during_model_write
main(["fit", *sys.argv[1:]])
