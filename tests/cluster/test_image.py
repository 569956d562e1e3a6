"""Checks of the Docker files that need no Docker engine. `make lint-docker` checks the rest."""

import re
import shutil
import subprocess

from tests.support import ROOT, UV

KNOWN_INSTRUCTIONS = {"FROM", "RUN", "WORKDIR", "COPY", "USER", "ENV", "CMD"}


def parse_dockerfile():
    """Return the words of each instruction."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return [line.split() for line in text.splitlines() if line and not line.startswith("#")]


def test_copied_files_suffice_to_build_the_package_and_run_the_job(tmp_path):
    for instruction, *arguments in parse_dockerfile():
        assert instruction in KNOWN_INSTRUCTIONS
        if instruction == "COPY":
            *sources, destination = arguments
            for source in sources:
                copy_path = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                copy_path(ROOT / source, tmp_path / destination)
        elif instruction == "RUN":
            subprocess.run(["sh", "-n", "-c", " ".join(arguments)], check=True)  # Syntax only.
            if "pip" in arguments:
                subprocess.run([UV, "build", "--quiet", "--wheel"], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("dist/*.whl"))

    job_text = (ROOT / "docker-compose.yml").read_text() + (ROOT / "conf/jobs/fit.toml").read_text()
    required_paths = set(re.findall(r"(?:conf|jobs|examples)/[\w/.-]*\w", job_text))
    assert len(required_paths) == 4
    assert [path for path in required_paths if not (tmp_path / path).exists()] == []
