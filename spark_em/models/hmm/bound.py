"""A hidden Markov model that knows its columns: its scores, forecasts, draws and summary."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.figure import Figure

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block, get_entries
from spark_em.core.capabilities import Conditioning, PlotRequest
from spark_em.core.model import FitContext
from spark_em.core.records import Params
from spark_em.core.sequence_model import (
    Boundaries,
    SequenceModel,
)
from spark_em.core.sequences import IS_FIRST
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.core.validation import ValidationErrors
from spark_em.families import capabilities
from spark_em.families.base import BoundFamily
from spark_em.kernels import markov
from spark_em.models.hmm import segments
from spark_em.models.hmm.space import (
    build_hidden_markov_space,
)
lazy from spark_em.models.hmm.model import HiddenMarkov
lazy from spark_em.models.hmm.plots import plot_states
lazy from spark_em.models.hmm.prepared import PreparedHiddenMarkov, prepare_hidden_markov

#: The less the states' emissions overlap, the sooner the chain mixes. The longer window is still
#: under a tenth of a segment.
_MIXING_LENGTHS = (48, 384)
#: A step of a window costs k³. From this many states up, a shorter window is worth a further try.
_MANY_STATE_COUNT = 32
_SHORT_MIXING_LENGTH = 8


@dataclass(frozen=True, eq=False)
class BoundHiddenMarkov(SequenceModel):
    """A hidden Markov model that knows its columns."""

    viterbi_outputs: ClassVar[tuple[str, ...]] = ("prediction",)

    settings: HiddenMarkov
    family: BoundFamily

    @property
    def state_count(self) -> int:
        return self.settings.states

    @functools.cached_property
    def is_allowed(self) -> Mask:
        """Which transitions are possible, (k, k)."""
        return self.settings.build_transition_mask()

    @property
    def conditioning(self) -> Conditioning:
        return self.family.conditioning

    def constraints(self, width: int) -> ParameterSpace:
        return build_hidden_markov_space(self.family, self.is_allowed)

    def check(self, block: Block, errors: ValidationErrors) -> None:
        self.family.check(block, errors)

    # Split sequences. A segment's summary is its transfer matrix.

    @property
    def mixing_lengths(self) -> tuple[int, ...]:
        if self.state_count < _MANY_STATE_COUNT:
            return _MIXING_LENGTHS
        return (_SHORT_MIXING_LENGTH, *_MIXING_LENGTHS)

    def summarize_segments(
        self, params: Params, block: Block, is_first: Mask, viterbi: bool
    ) -> Array:
        return segments.compute_transfer_matrices(self.family, params, block, is_first, viterbi)

    def has_mixed(self, summaries: Array) -> Mask:
        return segments.has_rank_one(summaries)

    def join_summaries(self, heads: Array, tails: Array) -> Array:
        return heads[:, :, :1] + tails[:, :1]

    def compute_messages(
        self, params: Params, descriptors: Array, summaries: Array, viterbi: bool
    ) -> dict[str, NDArray]:
        is_first = descriptors[IS_FIRST] > 0
        return segments.scan_transfer_matrices(params, summaries, is_first, viterbi)

    # Scores, forecasts and draws.

    def score_segments(
        self, params: Params, block: Block, outputs: Collection[str], boundaries: Boundaries
    ) -> dict[str, NDArray]:
        """`prediction` is the Viterbi path, and `log_density` is given the earlier steps."""
        parts: dict[str, list[NDArray]] = {
            "prediction": [np.empty(0, np.int32)],
            "probability": [np.empty((0, self.state_count))],
            "log_density": [np.empty(0)],
        }
        build_tiles = functools.partial(segments.build_linked_tiles, self.family, params, block)
        if "prediction" in outputs:
            for tile in build_tiles(boundaries.viterbi):
                parts["prediction"].append(tile.trellis.decode_path())
        if "probability" in outputs or "log_density" in outputs:
            for tile in build_tiles(boundaries.marginal):
                trellis = tile.trellis
                parts["log_density"].append(trellis.run_forward())
                if "probability" in outputs:
                    trellis.run_backward(np.ones(len(tile.rows)))
                    parts["probability"].append(trellis.scores.T[trellis.step_slots])
        return {name: np.concatenate(parts[name]) for name in outputs}

    def forecast_steps(
        self, params: Params, block: Block, step_count: int, boundaries: Boundaries
    ) -> dict[str, Array]:
        """Return each state's `probability` and, if the family has means, each column's `mean`."""
        posterior = self.score_segments(params, block, ["probability"], boundaries)["probability"]
        current = posterior[get_entries(block).offsets[1:] - 1]
        probabilities = np.empty((len(block), step_count, self.state_count))
        for step in range(step_count):
            current = current @ params.transition
            probabilities[:, step] = current
        if self.conditioning.needs_template_rows or not capabilities.can_impute(self.family):
            return {"probability": probabilities}
        means = probabilities @ self._compute_state_means(params)
        return {"probability": probabilities, "mean": means}

    def _compute_state_means(self, params: Params) -> Array:
        """Return (k, d): each state's expected values for a row in which all are missing."""
        row = Block(np.full((self.family.width, 1), np.nan), np.ones(1), has_missing=True)
        cache = self.family.compute_cache(params, row)
        return capabilities.compute_expected_values(self.family, params, row, cache)[:, :, 0]

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        steps = rows.flatten_steps()
        sequence_length = int(get_entries(rows).lengths.max(initial=1))
        cumulative = np.vstack([params.transition, params.initial]).cumsum(axis=1)
        states = markov.draw_states(cumulative, rng.random(len(steps)), sequence_length)
        self.family.draw(params, states, steps, rng)

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        row_names = ["first", *(f"after {state}" for state in range(self.state_count))]
        probabilities = np.vstack([params.initial, params.transition])
        chain = build_component_table("Next state", row_names, probabilities.T)
        return [chain, *self.family.describe_params(params)]

    def plot_fit(self, request: PlotRequest) -> Figure | None:
        return plot_states(self, request)

    def prepare(self, context: FitContext) -> PreparedHiddenMarkov:
        return prepare_hidden_markov(self, context)
