"""The steps of a sample in time order. A *path* is an array of a state for each of those steps."""

import functools
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block, get_entries
from spark_em.core.model import BoundModel
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.core.segments import link_within_block
from spark_em.core.sequence_model import SequenceModel
from spark_em.core.sequences import IS_FIRST


@dataclass(frozen=True, eq=False)
class Timeline:
    """The sequences of `sample`, in which the segments of a split one are adjacent and sorted."""

    sample: Sample

    def __len__(self) -> int:
        return len(self.steps)

    @functools.cached_property
    def steps(self) -> Block:
        return self.sample.flatten_steps().rows

    @functools.cached_property
    def is_first(self) -> Mask:
        """Whether each step starts a sequence."""
        rows = self.sample.rows
        is_first = np.zeros(len(self), bool)
        is_first[get_entries(rows).offsets[:-1]] = rows.values[IS_FIRST] > 0
        return is_first

    @functools.cached_property
    def offsets(self) -> Integers:
        """The first step of each sequence, followed by the number of steps."""
        return np.append(np.flatnonzero(self.is_first), len(self))

    @property
    def sequence_count(self) -> int:
        return len(self.offsets) - 1

    @functools.cached_property
    def progress(self) -> Array:
        """For each step, the fraction of its sequence that precedes its middle."""
        return _compute_progress(self.is_first)

    def compute_posterior(self, model: BoundModel, params: Params) -> Array:
        """Return the state probabilities (k, n) under a hidden Markov `model`."""
        assert isinstance(model, SequenceModel)
        linked = link_within_block(model, params, self.sample.rows)
        return linked.score(params, self.sample.rows, ["probability"])["probability"].T

    def compute_visit_progress(self, path: Integers) -> Array:
        """Return `progress` within each visit: a run of steps that have the same state."""
        return _compute_progress(self.is_first | (path != np.roll(path, 1)))

    def count_transitions(self, probabilities: Array) -> Array:
        """Return the weighted counts (…, k, k), for independent state `probabilities` (…, k, n)."""
        weights = np.where(self.is_first, 0.0, self.steps.weights)
        return (probabilities[..., :-1] * weights[1:]) @ probabilities[..., 1:].mT


def _compute_progress(is_start: Mask) -> Array:
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(is_start))
    return (np.arange(len(is_start)) + 0.5 - starts.repeat(lengths)) / lengths.repeat(lengths)
