"""The stored form of a checkpoint, and when one is written.

Every stored key is spelled out here, so renaming anything in the code cannot change the format.
Statistics are not stored: a resumed fit recomputes them. `checkpoint_migrations` converts older
versions.
"""

import base64
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array
from spark_em.core.errors import SettingError, StorageError
from spark_em.core.records import Params
from spark_em.core.settings import Json
from spark_em.optimizers.alpha import AlphaEM, AlphaMemory
from spark_em.optimizers.annealing import (
    AnnealingMemory,
    DeterministicAnnealing,
    SimulatedAnnealing,
)
from spark_em.optimizers.base import Algorithm
from spark_em.optimizers.conjugate_gradient import ConjugateGradient, LineSearchMemory
from spark_em.optimizers.online import OnlineEM, OnlineMemory, OrderedSubsets
from spark_em.optimizers.plain import PlainEM, PlainMemory
from spark_em.optimizers.quasi_newton import QuasiNewton, QuasiNewtonMemory
from spark_em.optimizers.squarem import Phase, Squarem, SquaremMemory
from spark_em.persistence.checkpoint_migrations import migrate_v1_to_v2, migrate_v2_to_v3
from spark_em.persistence.documents import Content, DocumentFormat, compute_digest
from spark_em.persistence.stores import Store

logger = logging.getLogger("spark_em")

#: The previous file is retained in case the newest is truncated.
CHECKPOINT_FORMAT = DocumentFormat(
    "checkpoint", version=3, retained_count=2, migrations={1: migrate_v1_to_v2, 2: migrate_v2_to_v3}
)
#: Passes run this many times as long as the last write took, so writing is under a tenth of a fit.
_WRITE_INTERVAL_FACTOR = 10

#: The stored name of each built-in algorithm, and its settings, which are public attributes.
_ALGORITHM_SCHEMAS: dict[type[Algorithm], tuple[str, tuple[str, ...]]] = {
    QuasiNewton: ("QuasiNewton", ()),
    Squarem: ("Squarem", ()),
    PlainEM: ("PlainEM", ()),
    ConjugateGradient: ("ConjugateGradient", ()),
    AlphaEM: ("AlphaEM", ("alpha",)),
    OnlineEM: ("OnlineEM", ("subsets", "sweeps")),
    OrderedSubsets: ("OrderedSubsets", ("subsets", "sweeps")),
    DeterministicAnnealing: ("DeterministicAnnealing", ("temperature", "steps")),
    SimulatedAnnealing: ("SimulatedAnnealing", ("temperature", "steps", "seed")),
}
#: A phase of SQUAREM is stored as its index here.
_SQUAREM_PHASES = (Phase.ORIGIN, Phase.EM_UPDATE, Phase.EXTRAPOLATION)


@dataclass(frozen=True)
class RunSnapshot:
    """The state of a `fitting.runs.Run`. `accepted` holds the accepted point's parameters."""

    is_warming_up: bool
    trial: Params
    accepted: Params | None
    accepted_pass_bytes: int | None
    remaining_gain: float
    memory: object
    history: Sequence[float]
    recent_gains: tuple[float, ...]
    start_count: int
    is_pruned: bool


@dataclass(frozen=True)
class FitSnapshot:
    """The state of a `fitting.model_fit.ModelFit`."""

    pass_count: int
    iteration_count: int
    start_count: int
    runs: list[RunSnapshot]


class Checkpoint:
    """The checkpoint of one job. `open_checkpoint` creates one.

    Attributes:
        snapshots: What an earlier attempt at this job has saved, by the index of each plan.
    """

    def __init__(
        self, store: Store, digests: dict[str, str], snapshots: Mapping[int, FitSnapshot]
    ) -> None:
        self.snapshots = snapshots
        self._store = store
        self._digests = digests
        self._next_write_time = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_write_time

    def write_snapshots(self, snapshots: Mapping[int, FitSnapshot], is_finished: bool) -> None:
        start_time = time.monotonic()
        _write_job(self._store, _StoredJob(self._digests, is_finished, snapshots))
        end_time = time.monotonic()
        self._next_write_time = end_time + _WRITE_INTERVAL_FACTOR * (end_time - start_time)


def open_checkpoint(store: Store, identity: Mapping[str, object]) -> Checkpoint:
    """Return the checkpoint of a job, or raise a StorageError if another is unfinished there.

    Args:
        identity: All that the result depends on, under names that an error message can show.
    """
    digests = {name: compute_digest(_encode_identity(value)) for name, value in identity.items()}
    job = CHECKPOINT_FORMAT.read_document(store, _decode_job)
    if job is None:
        return Checkpoint(store, digests, {})
    changed = [name for name, digest in job.digests.items() if digests.get(name) != digest]
    if not changed:
        logger.info("resuming from the checkpoint in %s", store.path)
        return Checkpoint(store, digests, job.snapshots)
    if not job.is_finished:
        raise StorageError(
            f'the checkpoint in "{store.path}" is of an unfinished fit that differs in its '
            f"{' and '.join(changed)}; rerun that fit, delete the checkpoint, or name another"
        )
    return Checkpoint(store, digests, {})


def release_checkpoint(store: Store) -> None:
    """Mark the job as finished, converged or not, so that another may replace its checkpoint."""
    job = CHECKPOINT_FORMAT.read_document(store, _decode_job)
    if job is not None and not job.is_finished:
        _write_job(store, _StoredJob(job.digests, is_finished=True, snapshots=job.snapshots))


def describe_algorithm(algorithm: Algorithm | None) -> str:
    """Return the text that stands for `algorithm` in a job's identity."""
    if algorithm is None:
        return "None"
    if type(algorithm) not in _ALGORITHM_SCHEMAS:
        return repr(algorithm)  # A user's subclass.
    name, keys = _ALGORITHM_SCHEMAS[type(algorithm)]
    settings = ", ".join(f"{key}={getattr(algorithm, key)!r}" for key in keys)
    return f"{name}({settings})"


@dataclass(frozen=True)
class _StoredJob:
    digests: dict[str, str]
    is_finished: bool
    snapshots: Mapping[int, FitSnapshot]


def _write_job(store: Store, job: _StoredJob) -> None:
    fits = {str(index): _encode_fit(snapshot) for index, snapshot in job.snapshots.items()}
    content = {"job": job.digests, "finished": job.is_finished, "fits": fits}
    CHECKPOINT_FORMAT.write_document(store, CHECKPOINT_FORMAT.encode_document(content))


def _decode_job(content: Content) -> _StoredJob:
    snapshots = {int(index): _decode_fit(stored) for index, stored in content["fits"].items()}
    return _StoredJob(content["job"], content["finished"], snapshots)


def _encode_fit(fit: FitSnapshot) -> Content:
    runs = [_encode_run(run) for run in fit.runs]
    return {
        "passes": fit.pass_count,
        "iterations": fit.iteration_count,
        "starts": fit.start_count,
        "runs": runs,
    }


def _decode_fit(stored: Content) -> FitSnapshot:
    runs = [_decode_run(run) for run in stored["runs"]]
    return FitSnapshot(
        pass_count=stored["passes"],
        iteration_count=stored["iterations"],
        start_count=stored["starts"],
        runs=runs,
    )


def _encode_run(run: RunSnapshot) -> Content:
    return {
        "is_warming_up": run.is_warming_up,
        "trial": _encode_params(run.trial),
        "accepted": None if run.accepted is None else _encode_params(run.accepted),
        "accepted_pass_bytes": run.accepted_pass_bytes,
        "remaining_gain": _encode_array(run.remaining_gain),
        "memory": _encode_memory(run.memory),
        "history": _encode_array(run.history),
        "recent_gains": _encode_array(run.recent_gains),
        "start_count": run.start_count,
        "is_pruned": run.is_pruned,
    }


def _decode_run(stored: Content) -> RunSnapshot:
    return RunSnapshot(
        is_warming_up=stored["is_warming_up"],
        trial=_decode_params(stored["trial"]),
        accepted=None if stored["accepted"] is None else _decode_params(stored["accepted"]),
        accepted_pass_bytes=stored["accepted_pass_bytes"],
        remaining_gain=_decode_float(stored["remaining_gain"]),
        memory=_decode_memory(stored["memory"]),
        history=_decode_floats(stored["history"]),
        recent_gains=_decode_floats(stored["recent_gains"]),
        start_count=stored["start_count"],
        is_pruned=stored["is_pruned"],
    )


def _encode_memory(memory: object) -> Content:
    match memory:
        case QuasiNewtonMemory():
            return {
                "type": "quasi-newton",
                "secants": _encode_array(memory.secants),
                "is_em_step": memory.is_em_step,
                "step_scale": _encode_array(memory.step_scale),
                "rejection_count": memory.rejection_count,
            }
        case SquaremMemory():
            return {
                "type": "squarem",
                "phase": _SQUAREM_PHASES.index(memory.phase),
                "max_step_length": _encode_array(memory.max_step_length),
                "recent_step_lengths": _encode_array(memory.recent_step_lengths),
            }
        case LineSearchMemory():
            return {
                "type": "conjugate-gradient",
                "direction": _encode_array(memory.direction),
                "recent_gains": _encode_array(memory.recent_gains),
                "step_length": _encode_array(memory.step_length),
                "retry_count": memory.retry_count,
            }
        case AlphaMemory():
            return {
                "type": "alpha",
                "recent_gains": _encode_array(memory.recent_gains),
                "is_em_step": memory.is_em_step,
            }
        case AnnealingMemory():
            return {
                "type": "annealing",
                "step_index": memory.step_index,
                "start_vector": _encode_array(memory.start_vector),
            }
        case OnlineMemory():
            return {"type": "online", "step_count": memory.step_count}
        case PlainMemory():
            return {"type": "plain", "previous_gain": _encode_array(memory.previous_gain)}
    raise SettingError(f"a checkpoint cannot hold the algorithm state {type(memory).__name__}")


def _decode_memory(stored: Content) -> object:
    match stored["type"]:
        case "quasi-newton":
            return QuasiNewtonMemory(
                secants=_decode_array(stored["secants"]),
                is_em_step=stored["is_em_step"],
                step_scale=_decode_float(stored["step_scale"]),
                rejection_count=stored["rejection_count"],
            )
        case "squarem":
            return SquaremMemory(
                phase=_SQUAREM_PHASES[stored["phase"]],
                max_step_length=_decode_float(stored["max_step_length"]),
                recent_step_lengths=_decode_floats(stored["recent_step_lengths"]),
            )
        case "conjugate-gradient":
            return LineSearchMemory(
                direction=_decode_array(stored["direction"]),
                recent_gains=_decode_floats(stored["recent_gains"]),
                step_length=_decode_float(stored["step_length"]),
                retry_count=stored["retry_count"],
            )
        case "alpha":
            return AlphaMemory(
                recent_gains=_decode_floats(stored["recent_gains"]),
                is_em_step=stored["is_em_step"],
            )
        case "annealing":
            return AnnealingMemory(
                step_index=stored["step_index"],
                start_vector=_decode_array(stored["start_vector"]),
            )
        case "online":
            return OnlineMemory(step_count=stored["step_count"])
        case "plain":
            return PlainMemory(previous_gain=_decode_float(stored["previous_gain"]))
    raise ValueError(f"its algorithm state has the unknown type {stored['type']!r}")


def _encode_identity(value: object) -> Json:
    """Return nested containers of numbers, arrays and strings as JSON's types, without rounding."""
    if isinstance(value, np.ndarray | float):
        return _encode_array(value)
    if isinstance(value, Mapping):
        return {str(key): _encode_identity(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode_identity(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _encode_params(params: Params) -> Content:
    return {name: _encode_array(value) for name, value in params.items()}


def _decode_params(stored: Content) -> Params:
    return Params(**{name: _decode_array(value) for name, value in stored.items()})


def _encode_array(values: ArrayLike) -> Content:
    """Encode floats as base64 of little-endian bytes, which is fast, exact and allows infinity."""
    array = np.asarray(values, "<f8")
    return {"shape": list(array.shape), "float64": base64.b64encode(array.tobytes()).decode()}


def _decode_array(stored: Content) -> Array:
    return np.frombuffer(base64.b64decode(stored["float64"]), "<f8").reshape(stored["shape"])


def _decode_float(stored: Content) -> float:
    return float(_decode_array(stored))


def _decode_floats(stored: Content) -> tuple[float, ...]:
    return tuple(_decode_array(stored).tolist())
