"""A mixture whose E step tempers the posterior, for deterministic and simulated annealing."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.model import FitOptions, PreparedModel
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.space import ParameterSpace
from spark_em.kernels.hashing import hash_rows, to_uniforms
from spark_em.models.mixture.e_step import (
    Tile,
    compute_responsibilities,
    compute_statistics,
    draw_components,
    expand_assignments,
)
from spark_em.models.mixture.prepared import PreparedMixture


@dataclass(frozen=True, eq=False)
class AnnealedMixture(PreparedModel):
    """`mixture`, with its posterior raised to the power 1 / `temperature` in the E step.

    Attributes:
        seed: If it is not None, each row is assigned to one component, drawn from the tempered
            posterior. The draw depends only on `seed` and the row's content.
    """

    mixture: PreparedMixture
    temperature: float
    seed: int | None

    def e_step(self, params: Params, block: Block) -> Statistics:
        mixture = self.mixture
        log_weights = mixture.compute_log_weights(params)
        return compute_statistics(
            mixture.family, params, log_weights, block, mixture.is_supervised, self._temper_scores
        )

    def _temper_scores(self, tile: Tile) -> float:
        """Replace the scores by tempered responsibilities; return the untempered log-likelihood."""
        scores = tile.scores
        log_likelihood = compute_responsibilities(tile._replace(scores=scores.copy()))
        scores /= self.temperature
        compute_responsibilities(tile)
        if self.seed is not None:
            assignments = draw_components(scores, to_uniforms(hash_rows(tile.rows, self.seed)))
            scores[:] = expand_assignments(assignments, len(scores), tile.rows.weights)
        return log_likelihood

    # The rest of the contract does not depend on the temperature.

    @property
    def fit_options(self) -> FitOptions:
        return self.mixture.fit_options

    def constraints(self, width: int) -> ParameterSpace:
        return self.mixture.constraints(width)

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        return self.mixture.starts(sample, rng, initial_params)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        return self.mixture.m_step(stats, params)

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        return self.mixture.score(params, block, outputs)
