"""An interrupted fit resumes from its checkpoint and ends in the same bits."""

import functools
import json
import logging
import operator
import shutil
from dataclasses import dataclass

import numpy as np
import pytest

import spark_em as em
from spark_em.execution.memory import MemoryBackend
from spark_em.fitting import running
from spark_em.fitting.passes import Evaluator
from spark_em.optimizers.catalogue import ALGORITHMS
from spark_em.optimizers.squarem import Phase
from spark_em.persistence import checkpoints
from spark_em.persistence.checkpoint_migrations import migrate_v2_to_v3
from spark_em.persistence.stores import open_store
from tests.models.cases import CASES, SEQUENCE_CASES, SPECIAL_CASES
from tests.support import DATA, draw_mixture_rows, load_faithful

ROWS, _, TRUE_PARAMS = draw_mixture_rows(50_000, distance=1.0)
MODEL = em.GaussianMixture(3)
JOBS = {
    "default": (MODEL, {}),
    "plain": (MODEL, {"algorithm": em.PlainEM(), "start": TRUE_PARAMS}),
    "squarem": (MODEL, {"algorithm": em.Squarem(), "fixed": {"weights": TRUE_PARAMS["weights"]}}),
    "annealing": (MODEL, {"algorithm": em.DeterministicAnnealing(steps=3), "start": TRUE_PARAMS}),
    "stochastic": (MODEL, {"algorithm": em.SimulatedAnnealing(steps=3), "start": TRUE_PARAMS}),
    "online": (MODEL, {"algorithm": em.OnlineEM(4, sweeps=2)}),
    "variational": (em.BayesianGaussianMixture(3), {}),
}
#: The stored examples are of three passes from this start, with each algorithm's default settings.
FAITHFUL_START = {
    "weights": [0.5, 0.5],
    "means": [[2, 80], [4.5, 62]],
    "covariances": np.diag([1, 150]),
}

ignore_convergence_warnings = pytest.mark.filterwarnings("ignore::spark_em.ConvergenceWarning")


@dataclass
class PassCounter:
    count: int = 0
    limit: int | None = None

    def interrupt_job(self, pass_count, run_job):
        self.count = 0
        self.limit = pass_count
        with pytest.raises(KeyboardInterrupt):
            run_job()


@pytest.fixture
def passes(monkeypatch):
    """Count the full passes, and write a checkpoint after each."""
    counter = PassCounter()
    run_pass = running.run_pass

    def run_counted_pass(evaluator, groups):
        if counter.count == counter.limit:
            counter.limit = None
            raise KeyboardInterrupt
        counter.count += 1
        run_pass(evaluator, groups)

    monkeypatch.setattr(running, "run_pass", run_counted_pass)
    monkeypatch.setattr(checkpoints, "_WRITE_INTERVAL_FACTOR", 0)
    return counter


def fit_faithful(algorithm_class, **options):
    model = em.GaussianMixture(2)
    algorithm = algorithm_class()
    return em.fit(model, load_faithful(), start=FAITHFUL_START, algorithm=algorithm, **options)


def read_newest_checkpoint(directory):
    return json.loads(max(directory.iterdir()).read_text())


def find_stored_example(version, algorithm_class):
    name = f"checkpoint-{algorithm_class.__name__}"
    released = DATA / "saved" / str(version) / name
    return released if released.exists() else DATA / f"checkpoints-v{version}" / name


@pytest.mark.parametrize("pass_count", [1, 2, 4])
@pytest.mark.parametrize(("model", "options"), JOBS.values(), ids=JOBS)
def test_resumed_fit_repeats_no_pass_and_is_bit_identical(
    model, options, pass_count, passes, tmp_path
):
    expected = em.fit(model, ROWS, **options)
    run_job = functools.partial(em.fit, model, ROWS, checkpoint=tmp_path, **options)
    passes.interrupt_job(pass_count, run_job)
    assert run_job().to_json() == expected.to_json()
    assert passes.count == expected.passes
    assert len(list(tmp_path.iterdir())) == 2


@ignore_convergence_warnings
@pytest.mark.parametrize("algorithm_class", ALGORITHMS.values())
def test_every_algorithm_resumes_after_every_pass(algorithm_class, tmp_path):
    expected = fit_faithful(algorithm_class)
    for max_passes in range(1, expected.passes + 1):
        fit = fit_faithful(algorithm_class, max_passes=max_passes, checkpoint=tmp_path)
    assert fit.to_json() == expected.to_json()


@ignore_convergence_warnings
@pytest.mark.parametrize("algorithm_class", ALGORITHMS.values())
def test_fit_without_passes_left_is_restored_exactly(algorithm_class, tmp_path):
    """Its result is an M step on the recomputed statistics, which annealing has tempered."""
    expected = fit_faithful(algorithm_class, max_passes=3, checkpoint=tmp_path)
    fit = fit_faithful(algorithm_class, max_passes=3, checkpoint=tmp_path)
    assert fit.to_json() == expected.to_json()


@ignore_convergence_warnings
@pytest.mark.parametrize("name", ["markov", "local level", "2PL", *SPECIAL_CASES])
def test_other_models_resume_bit_identically(name, tmp_path):
    model, rows = (CASES | SEQUENCE_CASES | SPECIAL_CASES)[name]
    em.fit(model, rows, max_passes=2, checkpoint=tmp_path)
    assert em.fit(model, rows, checkpoint=tmp_path).to_json() == em.fit(model, rows).to_json()


@pytest.mark.parametrize("criterion", ["bic", "holdout"])
def test_selection_resumes(criterion, passes, tmp_path):
    candidates = [em.GaussianMixture(k) for k in (2, 3, 4)]
    expected = em.select(candidates, ROWS, criterion)
    expected_pass_count = passes.count
    run_job = functools.partial(em.select, candidates, ROWS, criterion, checkpoint=tmp_path)
    passes.interrupt_job(3, run_job)
    assert run_job().rows == expected.rows
    assert passes.count == expected_pass_count


def test_resumed_selection_repeats_the_order_of_summation(monkeypatch, tmp_path):
    """On a cluster, that order depends on how many requests share a pass."""

    def aggregate_in_size_order(self, task, result_bytes=0):
        order = np.random.default_rng(result_bytes).permutation(len(self.blocks))
        return functools.reduce(operator.add, (task(self.blocks[index]) for index in order))

    def split_into_small_blocks(rows):
        return MemoryBackend(rows.split_rows(16))

    monkeypatch.setattr(MemoryBackend, "aggregate", aggregate_in_size_order)
    monkeypatch.setattr(MemoryBackend, "from_block", split_into_small_blocks)
    candidates = [em.GaussianMixture(k) for k in (1, 2, 3, 4)]
    expected = em.select(candidates, load_faithful(), checkpoint=tmp_path)
    assert em.select(candidates, load_faithful(), checkpoint=tmp_path).rows == expected.rows


def test_statistics_are_not_stored_and_take_one_read_to_recompute(monkeypatch, tmp_path):
    expected = em.fit(MODEL, ROWS, checkpoint=tmp_path)
    [run] = read_newest_checkpoint(tmp_path)["fits"]["0"]["runs"]
    assert set(run["accepted"]) == {"weights", "means", "covariances"}
    assert "log_likelihood" not in json.dumps(run)

    request_counts = []
    evaluate_requests = Evaluator.evaluate_requests

    def count_requests(self, requests, pass_bytes=None):
        request_counts.append(len(requests))
        return evaluate_requests(self, requests, pass_bytes)

    monkeypatch.setattr(Evaluator, "evaluate_requests", count_requests)
    assert em.fit(MODEL, ROWS, checkpoint=tmp_path).passes == expected.passes
    assert sum(request_counts) == 1


@pytest.mark.parametrize(("truncated_count", "repeated_pass_count"), [(1, 1), (2, 3)])
def test_truncated_checkpoint_costs_only_passes(
    truncated_count, repeated_pass_count, passes, tmp_path, caplog
):
    expected = em.fit(MODEL, ROWS)
    passes.interrupt_job(3, lambda: em.fit(MODEL, ROWS, checkpoint=tmp_path))
    for file in sorted(tmp_path.iterdir())[-truncated_count:]:
        file.write_bytes(file.read_bytes()[:500])
    assert em.fit(MODEL, ROWS, checkpoint=tmp_path).params == expected.params
    assert passes.count == expected.passes + repeated_pass_count
    assert "is not a usable checkpoint" in caplog.text


@pytest.mark.parametrize(
    ("model", "rows", "options", "cause"),
    [
        (MODEL, ROWS + np.eye(len(ROWS), 3), {}, "rows"),
        (em.GaussianMixture(3, covariance="tied"), ROWS, {}, "model"),
        (MODEL, ROWS, {"seed": 1}, "options"),
        (MODEL, ROWS, {"start": TRUE_PARAMS}, "options"),
    ],
)
def test_unfinished_checkpoint_of_another_job_is_rejected(
    model, rows, options, cause, passes, tmp_path
):
    passes.interrupt_job(2, lambda: em.fit(MODEL, ROWS, checkpoint=tmp_path))
    with pytest.raises(em.StorageError, match=f"differs in its {cause};"):
        em.fit(model, rows, checkpoint=tmp_path, **options)


def test_finished_checkpoint_is_reused_or_replaced(passes, tmp_path):
    fit = em.fit(MODEL, ROWS, checkpoint=tmp_path)
    assert em.fit(MODEL, ROWS[::-1], checkpoint=tmp_path).params == fit.params
    assert passes.count == fit.passes
    assert em.fit(MODEL, -ROWS, checkpoint=tmp_path).params == em.fit(MODEL, -ROWS).params


def test_unwritable_location_is_rejected_before_rows_are_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(em.StorageError, match=r"cannot keep a checkpoint.*is a file"):
        em.fit(MODEL, [np.inf] * 3, checkpoint=tmp_path / "file" / "progress")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("algorithm_class", ALGORITHMS.values())
def test_stored_examples_resume(algorithm_class, version, tmp_path, caplog):
    caplog.set_level(logging.INFO, "spark_em")
    directory = shutil.copytree(find_stored_example(version, algorithm_class), tmp_path / "copy")
    assert read_newest_checkpoint(directory)["version"] == version
    fit = fit_faithful(algorithm_class, checkpoint=directory)
    assert round(fit.log_likelihood, 3) == -1130.264
    assert "pass 4:" in caplog.text
    assert "pass 3:" not in caplog.text
    assert read_newest_checkpoint(directory)["version"] == 3


@pytest.mark.parametrize("algorithm_class", ALGORITHMS.values())
def test_migration_gives_the_content_of_version_2(algorithm_class, tmp_path):
    directory = shutil.copytree(find_stored_example(1, algorithm_class), tmp_path / "copy")
    checkpoints.release_checkpoint(open_store(directory))
    migrated = read_newest_checkpoint(directory)
    expected = migrate_v2_to_v3(read_newest_checkpoint(find_stored_example(2, algorithm_class)))
    assert migrated["finished"]
    assert migrated["job"] == expected["job"]

    def decode_values(document):
        [run] = checkpoints._decode_job(document).snapshots[0].runs
        memory = [value for value in vars(run.memory).values() if not isinstance(value, Phase)]
        values = [run.trial.flatten(), run.accepted.flatten(), run.history, run.recent_gains]
        return np.concatenate([*values, run.remaining_gain, *memory], axis=None)

    np.testing.assert_allclose(decode_values(migrated), decode_values(expected), 1e-8, 1e-12)
