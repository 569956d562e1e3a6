"""The bootstrap: refits to randomly reweighted rows, all in shared passes."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.capabilities import compute_public_estimates
from spark_em.core.errors import ConvergenceWarning
from spark_em.core.findings import Finding, mask_undefined_errors
from spark_em.core.records import Params
from spark_em.core.settings import validate_number
from spark_em.fitting.loop import optimize_groups
from spark_em.fitting.passes import Evaluator
from spark_em.fitting.plan import MAX_PASSES
from spark_em.fitting.runs import RunGroup, create_run
from spark_em.inference.resampling import BootstrapReweighting
from spark_em.inference.standard_errors import require_information
from spark_em.optimizers.default import select_default_algorithm
from spark_em.optimizers.problem import Problem

#: In nats. An error of z standard errors costs z² / 2 nats, so this is about 0.05 standard errors.
_REPLICATE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Bootstrap:
    """The result of `Fit.bootstrap`.

    Attributes:
        replicates: The estimates of each replicate.
        passes: The number of passes over the data, which all replicates share.
    """

    replicates: list[Params] = field(repr=False)
    passes: int
    _findings: Sequence[Finding] = field(default=(), repr=False)

    def standard_errors(self) -> Params:
        """Return the standard deviation of each estimate over the replicates."""
        return self._reduce_replicates(lambda values: values.std(axis=0, ddof=1))

    def interval(self, level: float = 0.95) -> tuple[Params, Params]:
        """Return the lower and upper limits of percentile intervals with coverage `level`."""
        tail = (1 - validate_number("level", level, 0, 1)) / 2
        lower = self._reduce_replicates(lambda values: np.quantile(values, tail, axis=0))
        upper = self._reduce_replicates(lambda values: np.quantile(values, 1 - tail, axis=0))
        return lower, upper

    def _reduce_replicates(self, statistic: Callable[[Array], Array]) -> Params:
        results = {
            name: statistic(np.array([replicate[name] for replicate in self.replicates]))
            for name in self.replicates[0]
        }
        return mask_undefined_errors(Params(**results), self._findings)


def run_bootstrap(
    evaluator: Evaluator,
    problem: Problem,
    params: Params,
    findings: Sequence[Finding],
    replicate_count: int,
    seed: int,
) -> Bootstrap:
    """Refit every replicate from `params`, which keeps the components in the same order."""
    require_information(findings)
    algorithm = select_default_algorithm(problem)
    runs = []
    for index in range(replicate_count):
        run = create_run(problem, algorithm, params, _REPLICATE_TOLERANCE)
        run.reweight = BootstrapReweighting(seed, index)
        runs.append(run)
    optimize_groups(evaluator, [RunGroup([run]) for run in runs], MAX_PASSES)

    if unconverged_count := sum(not run.has_converged for run in runs):
        message = f"{unconverged_count} of {replicate_count} bootstrap replicates did not converge"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    estimates = (problem.space.orient_params(run.point.em_update, keeps_signs=True) for run in runs)
    replicates = [
        compute_public_estimates(problem.model, item, problem.width) for item in estimates
    ]
    return Bootstrap(replicates, max(len(run.history) for run in runs), findings)
