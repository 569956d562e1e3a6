"""Timing of calls, and of the iterations of a fit."""

import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import spark_em as em
from benchmarks.problems import SyntheticMixture
from spark_em.api.planning import Start
from spark_em.core.model import ModelSettings
from spark_em.data.table_types import UserTable
from spark_em.optimizers.base import Algorithm


class Timing[Result](NamedTuple):
    """The median duration of some calls, and the result of the last."""

    seconds: float
    result: Result


class IterationTiming(NamedTuple):
    """The time before a fit's first pass, and the median duration of an E step and an M step."""

    load_seconds: float
    iteration_seconds: float
    fit: em.Fit


def time_call[Result](function: Callable[[], Result], repeat_count: int = 1) -> Timing[Result]:
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return Timing(float(np.median(durations)), result)


class _PassHandler(logging.Handler):
    def __init__(self, callback: Callable[[int], None]) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        # The progress log, "pass %d: ...", is the only public signal that a pass has ended.
        if str(record.msg).startswith("pass"):
            self._callback(record.args[0])


@contextlib.contextmanager
def observe_passes(callback: Callable[[int], None]) -> Iterator[None]:
    """Call `callback` with the number of each pass that a fit completes within the context."""
    logger = logging.getLogger("spark_em")
    previous_level = logger.level
    handler = _PassHandler(callback)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def time_iterations(
    model: ModelSettings,
    data: UserTable,
    start: Start | None,
    pass_count: int,
    *,
    algorithm: Algorithm | None = None,
    distributed: bool = False,
    checkpoint: Path | None = None,
) -> IterationTiming:
    """Time `pass_count` passes of `algorithm`, which is plain EM by default."""
    pass_times: list[float] = []
    with (
        observe_passes(lambda _: pass_times.append(time.perf_counter())),
        warnings.catch_warnings(action="ignore", category=em.ConvergenceWarning),
    ):
        start_time = time.perf_counter()
        fit = em.fit(
            model,
            data,
            start=start,
            algorithm=algorithm or em.PlainEM(),
            max_passes=pass_count,
            tol=0,
            distributed=distributed,
            checkpoint=checkpoint,
        )
    iteration_seconds = float(np.median(np.diff(pass_times)))
    load_seconds = pass_times[0] - start_time - iteration_seconds
    return IterationTiming(load_seconds, iteration_seconds, fit)


def time_mixture_iterations(
    mixture: SyntheticMixture,
    data: UserTable,
    pass_count: int,
    *,
    distributed: bool = False,
    checkpoint: Path | None = None,
) -> IterationTiming:
    """Time plain EM for a Gaussian mixture, from a start near the parameters of `mixture`."""
    model = em.GaussianMixture(len(mixture.weights))
    start = mixture.build_start()
    return time_iterations(
        model, data, start, pass_count, distributed=distributed, checkpoint=checkpoint
    )
