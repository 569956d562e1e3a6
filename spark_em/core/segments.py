"""The first stage of a pass over split sequences: from segment summaries to boundary messages."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spark_em.core.aggregation import Aggregate
from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block, get_entries
from spark_em.core.errors import DataError
from spark_em.core.records import Params, Statistics
from spark_em.core.sequence_model import (
    NO_MESSAGES,
    Boundaries,
    BoundaryMessages,
    PreparedSequenceModel,
    SequenceModel,
    compute_segment_keys,
)
from spark_em.core.sequences import IS_FIRST, SEQUENCE_KEY, extract_windows

#: Reading only a segment's two end windows saves time if it is this many windows long.
_MIN_WINDOWS_PER_SEGMENT = 3


@dataclass(frozen=True)
class LinkedModel:
    """A sequence model with the boundary messages for one value of its parameters."""

    model: SequenceModel
    boundaries: Boundaries

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        return self.model.score_segments(params, block, outputs, self.boundaries)

    def e_step(self, params: Params, block: Block) -> Statistics:
        assert isinstance(self.model, PreparedSequenceModel)
        return self.model.compute_segment_statistics(params, block, self.boundaries)


def link_segments(
    aggregate: Aggregate, cases: Sequence[tuple[SequenceModel, Params]]
) -> list[LinkedModel]:
    """Link each model for its E step, in one pass that all `cases` share."""
    all_messages = _compute_all_messages(aggregate, cases, viterbi=False)
    return [
        LinkedModel(model, Boundaries(messages))
        for (model, _), messages in zip(cases, all_messages, strict=True)
    ]


def link_for_outputs(
    aggregate: Aggregate, model: SequenceModel, params: Params, outputs: Collection[str]
) -> LinkedModel:
    """Link a model for scoring, with one pass for each kind of message that `outputs` need."""
    messages = {
        viterbi: _compute_all_messages(aggregate, [(model, params)], viterbi)[0]
        for viterbi in {output in model.viterbi_outputs for output in outputs}
    }
    boundaries = Boundaries(messages.get(False, NO_MESSAGES), messages.get(True, NO_MESSAGES))
    return LinkedModel(model, boundaries)


def link_within_block(model: SequenceModel, params: Params, block: Block) -> LinkedModel:
    """Link a model for a block that holds all segments of its sequences, such as the sample."""
    summaries = _summarize_block(model, params, block, viterbi=False)
    return LinkedModel(model, Boundaries(_scan_summaries(model, params, summaries, viterbi=False)))


@dataclass(frozen=True)
class _SegmentSummaries:
    """For n segments: their `SequenceBlock.values` (6, n), weights (n,) and summaries (n, …)."""

    descriptors: Array
    weights: Array
    summaries: Array


@dataclass(frozen=True)
class _SummariesByCase:
    parts: list[list[_SegmentSummaries]]

    def __add__(self, other: _SummariesByCase) -> _SummariesByCase:
        pairs = zip(self.parts, other.parts, strict=True)
        return _SummariesByCase([first + second for first, second in pairs])


@dataclass(frozen=True)
class _SummaryTask:
    cases: Sequence[tuple[SequenceModel, Params]]
    viterbi: bool

    def __call__(self, block: Block) -> _SummariesByCase:
        return _SummariesByCase(
            [_summarize_block(model, params, block, self.viterbi) for model, params in self.cases]
        )


def _compute_all_messages(
    aggregate: Aggregate, cases: Sequence[tuple[SequenceModel, Params]], viterbi: bool
) -> list[BoundaryMessages]:
    by_case = aggregate(_SummaryTask(cases, viterbi))
    return [
        _scan_summaries(model, params, parts, viterbi)
        for (model, params), parts in zip(cases, by_case.parts, strict=True)
    ]


def _summarize_block(
    model: SequenceModel, params: Params, block: Block, viterbi: bool
) -> list[_SegmentSummaries]:
    """Summarize each segment from its two end windows if the chain mixes there, else in full."""
    rows = np.flatnonzero(block.values[SEQUENCE_KEY])
    if not len(rows):
        return []
    starts = get_entries(block).offsets[rows]
    lengths = get_entries(block).lengths[rows]
    is_first = block.values[IS_FIRST, rows] > 0
    is_pending = np.ones(len(rows), bool)
    parts = []

    def summarize_windows(first_steps: Integers, step_counts: Integers, is_start: Mask) -> Array:
        windows = extract_windows(block, first_steps, step_counts)
        return model.summarize_segments(params, windows, is_start, viterbi)

    def add_summaries(indices: Integers, summaries: Array) -> None:
        is_pending[indices] = False
        selected = rows[indices]
        parts.append(
            _SegmentSummaries(block.values[:, selected], block.weights[selected], summaries)
        )

    for window in model.mixing_lengths:
        indices = np.flatnonzero(is_pending & (lengths > _MIN_WINDOWS_PER_SEGMENT * window))
        if not len(indices):
            continue
        step_counts = np.full(len(indices), window)
        tail_starts = starts[indices] + lengths[indices] - window
        heads = summarize_windows(starts[indices], step_counts, is_first[indices])
        tails = summarize_windows(tail_starts, step_counts, np.zeros(len(indices), bool))
        has_mixed = model.has_mixed(heads) & model.has_mixed(tails)
        add_summaries(indices[has_mixed], model.join_summaries(heads[has_mixed], tails[has_mixed]))

    if len(indices := np.flatnonzero(is_pending)):
        add_summaries(
            indices, summarize_windows(starts[indices], lengths[indices], is_first[indices])
        )
    return parts


def _scan_summaries(
    model: SequenceModel, params: Params, parts: Sequence[_SegmentSummaries], viterbi: bool
) -> BoundaryMessages:
    if not parts:
        return NO_MESSAGES
    descriptors = np.hstack([part.descriptors for part in parts])
    order = np.argsort(compute_segment_keys(descriptors))
    descriptors = descriptors[:, order]
    weights = np.concatenate([part.weights for part in parts])[order]
    summaries = np.concatenate([part.summaries for part in parts])[order]

    is_first = descriptors[IS_FIRST] > 0
    is_new_sequence = np.diff(descriptors[SEQUENCE_KEY], prepend=0) != 0
    # A sequence lacks its first segment if only that one has weight zero.
    if np.diff(weights)[~is_first[1:]].any() or (is_first != is_new_sequence).any():
        raise DataError("all rows of a sequence need the same weight")

    messages = model.compute_messages(params, descriptors, summaries, viterbi)
    is_last = np.append(is_first[1:], True)
    return BoundaryMessages(compute_segment_keys(descriptors), messages, is_last)
