"""Data and file helpers for the tests of the command."""

from pathlib import Path

import pandas as pd

from tests.support import ROOT

FAITHFUL_PATH = ROOT / "examples" / "data" / "faithful.csv"
FAITHFUL_TEXT = FAITHFUL_PATH.read_text()
#: The printed log-likelihood of two Gaussian components on that data.
FAITHFUL_LOG_LIKELIHOOD = "-1130.264"


def build_fit_command(data=FAITHFUL_PATH, *options, k=2):
    return ["fit", "gaussian-mixture", data, "--k", k, *options]


def write_file(content, name="data.csv"):
    """Write text or bytes under the working directory, and return the absolute path."""
    path = Path(name).resolve()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_csv_directory(directory, **options):
    return pd.concat(pd.read_csv(path, **options) for path in Path(directory).glob("*.csv"))
