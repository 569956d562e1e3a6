import re
import runpy
import subprocess
import sys

import pytest

from tests.support import ROOT

EXPECTED_OUTPUTS = {
    "linkage": ["theta = 0.62682150 ± 0.0515"],
    "blood_groups": ["A: 0.2136 ± 0.0135", "O: 0.7363 ± 0.0145"],
    "two_colours": ["mean 2.910, standard deviation 0.854", "mean 6.838, standard deviation 2.227"],
    "old_faithful": ["log-likelihood -1130.264", "97", "175"],
    "sleep_study": ["10.47 ± 1.55 ms a day", "log-likelihood -871.814"],
    "parsing": ["largest error of a probability 0.0", "(PP (P with) (NP (Det a) (N telescope)))"],
    "choosing_k": ["tied  2314.29"],
    "animations": ["old_faithful.gif ends at log-likelihood -1130.264"],
}


def run_example(name, working_directory):
    process = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py"],
        cwd=working_directory,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "ConvergenceWarning" not in process.stderr
    return process.stdout


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_example_prints_expected_output(name, tmp_path):
    output = run_example(name, tmp_path)
    assert all(expected in output for expected in EXPECTED_OUTPUTS[name]), output


def test_portfolio_example_recovers_the_risk(tmp_path):
    true_risk, em_risk, *baselines = map(
        float, re.findall(r"([\d.]+)%", run_example("portfolio_risk", tmp_path))
    )
    assert em_risk == pytest.approx(true_risk, rel=0.02)
    assert max(baselines) < 0.8 * true_risk


def test_structure_example_recovers_the_modes(tmp_path):
    output = run_example("structure_modes", tmp_path)
    assert float(re.search(r"in frequency ([\d.]+)%", output)[1]) < 1
    assert float(re.search(r"MAC ([\d.]+)", output)[1]) > 0.98


def test_tomography_example_recovers_the_image(tmp_path):
    assert float(re.search(r"error ([\d.]+)%", run_example("pet_scan", tmp_path))[1]) < 20


def test_mixture_example_misclassifies_fewer_rows_than_k_means(tmp_path):
    k_means, mixture = map(float, re.findall(r"([\d.]+)%", run_example("beside_k_means", tmp_path)))
    assert mixture < 2 < 8 < k_means


@pytest.mark.classic
@pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))],
    ids=lambda page: page.name,
)
def test_documented_code_runs_and_links_resolve(page, spark, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)),
        {"spark": spark, "__name__": "__main__"},
    )
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_reference_matches_the_docstrings():
    page = runpy.run_path(str(ROOT / "docs" / "reference.py"))["build_page"]()
    assert (ROOT / "docs" / "reference.md").read_text() == page, "run make reference"
