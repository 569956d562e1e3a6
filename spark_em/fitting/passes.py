"""One pass over the data, shared by any number of requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from spark_em.core.blocks import Block
from spark_em.core.model import BoundModel, PreparedModel
from spark_em.core.records import Params, Statistics
from spark_em.core.segments import LinkedModel
from spark_em.execution.backend import Backend
from spark_em.execution.views import Reweighting
from spark_em.fitting.outliers import OutlierFilter, OutlierRows
from spark_em.fitting.strategies import BlockScorer, Strategy, select_strategy
from spark_em.optimizers.problem import Point, Problem

#: The statistics that one task may return: half a Connect message. More requests take more passes.
MAX_PASS_BYTES = 64 << 20


@dataclass(frozen=True)
class Request:
    """An E step of `model` at `params`.

    Attributes:
        reweight: Applied to each block first.
        outlier_filter: Selects rows to return with the statistics.
    """

    model: PreparedModel
    params: Params
    reweight: Reweighting | None = None
    outlier_filter: OutlierFilter | None = None

    @property
    def result_bytes(self) -> int:
        """An estimate of the size of the statistics, which mirror the parameters."""
        return sum([value.nbytes for value in self.params.values()])


@dataclass(frozen=True)
class Result:
    """The result of a request.

    Attributes:
        pass_bytes: The `result_bytes` of its pass. On a cluster this determines the shape of the
            summation tree, and so the last bits of `stats`.
    """

    stats: Statistics
    outliers: OutlierRows | None
    pass_bytes: int

    def __add__(self, other: Result) -> Result:
        outliers = None
        if self.outliers is not None and other.outliers is not None:
            outliers = self.outliers + other.outliers
        return Result(self.stats + other.stats, outliers, self.pass_bytes)


@dataclass(frozen=True)
class Evaluator:
    """Evaluates models on the rows of `backend`, each by its strategy."""

    backend: Backend
    has_split_sequences: bool = False

    def evaluate_requests(
        self, requests: Sequence[Request], pass_bytes: int | None = None
    ) -> list[Result]:
        """Return a result for each request, from as few passes as `MAX_PASS_BYTES` allows.

        To reproduce earlier results to the bit, give their `pass_bytes`.
        """
        results: dict[int, Result] = {}
        groups = self._group_by_strategy([request.model for request in requests])
        for strategy, indices in groups.items():
            group_results = self._run_passes(strategy, [requests[i] for i in indices], pass_bytes)
            results.update(zip(indices, group_results, strict=True))
        return [results[index] for index in range(len(requests))]

    def evaluate_points(self, problem: Problem, all_params: Sequence[Params]) -> list[Point]:
        results = self.evaluate_requests([Request(problem.model, params) for params in all_params])
        pairs = zip(all_params, results, strict=True)
        return [Point(problem, params, result.stats) for params, result in pairs]

    def link_scorers(self, cases: Sequence[tuple[BoundModel, Params]]) -> list[BlockScorer]:
        """Return for each model one that scores the backend's blocks at the paired parameters."""
        scorers: dict[int, BlockScorer] = {}
        for strategy, indices in self._group_by_strategy([model for model, _ in cases]).items():
            linked = strategy.link_models(self.backend.aggregate, [cases[i] for i in indices])
            scorers.update(zip(indices, linked, strict=True))
        return [scorers[index] for index in range(len(cases))]

    def _group_by_strategy(self, models: Sequence[BoundModel]) -> dict[Strategy, list[int]]:
        indices: dict[Strategy, list[int]] = {}
        for index, model in enumerate(models):
            indices.setdefault(select_strategy(model, self.has_split_sequences), []).append(index)
        return indices

    def _run_passes(
        self, strategy: Strategy, requests: list[Request], pass_bytes: int | None
    ) -> list[Result]:
        aggregate = self.backend.aggregate
        cases = [(request.model, request.params) for request in requests]
        models = strategy.link_models(aggregate, cases)
        request_bytes = max(request.result_bytes for request in requests)
        batch_size = max((pass_bytes or MAX_PASS_BYTES) // request_bytes, 1)
        results = []
        for start in range(0, len(requests), batch_size):
            batch = slice(start, start + batch_size)
            result_bytes = pass_bytes or request_bytes * len(requests[batch])
            task = _PassTask(requests[batch], models[batch], result_bytes)
            results += strategy.run_e_steps(aggregate, task, result_bytes).results
        return results


@dataclass(frozen=True)
class _ResultList:
    results: list[Result]

    def __add__(self, other: _ResultList) -> _ResultList:
        pairs = zip(self.results, other.results, strict=True)
        return _ResultList([first + second for first, second in pairs])


@dataclass(frozen=True)
class _PassTask:
    """The task that is sent to the executors. `models` holds each request's linked model."""

    requests: Sequence[Request]
    models: Sequence[PreparedModel | LinkedModel]
    pass_bytes: int

    def __call__(self, block: Block) -> _ResultList:
        pairs = zip(self.requests, self.models, strict=True)
        return _ResultList([self._run_e_step(request, model, block) for request, model in pairs])

    def _run_e_step(
        self, request: Request, model: PreparedModel | LinkedModel, block: Block
    ) -> Result:
        if request.reweight is not None:
            block = request.reweight(block)
        stats = model.e_step(request.params, block)
        outliers = None
        if request.outlier_filter is not None:
            outliers = request.outlier_filter.find_outliers(model, request.params, block)
        return Result(stats, outliers, self.pass_bytes)
