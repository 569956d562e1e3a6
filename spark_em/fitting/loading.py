"""Loading the encoded rows, and moving them to the driver where passes are faster there."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from spark_em.core.blocks import Block, concatenate_blocks
from spark_em.core.layout import Layout
from spark_em.core.messages import format_count
from spark_em.data.source import Source, build_no_values_error
from spark_em.execution.backend import Backend
from spark_em.execution.memory import MemoryBackend
from spark_em.fitting.sampling import SMALL_MODEL, ModelSize, collect_distinct_units
from spark_em.fitting.summary import DataSummary, summarize_data

logger = logging.getLogger("spark_em")

#: Up to this many values, 32 MB, a pass on the driver is faster than starting a Spark job.
MAX_DRIVER_VALUES = 1 << 22
#: If a smaller fraction of the rows is distinct, merging the duplicates repays its cost.
_MAX_DISTINCT_FRACTION = 0.2


@contextlib.contextmanager
def load_data(
    source: Source,
    layout: Layout,
    purpose: str,
    distributed: bool = False,
    model_size: ModelSize = SMALL_MODEL,
) -> Iterator[DataSummary]:
    """Encode and summarize the rows. The summary's backend is valid inside the context.

    Args:
        purpose: The description of the Spark jobs.
        distributed: Leave the rows on the executors, however few they are.
        model_size: That of the largest model, with which the sample grows.
    """
    logger.info("loading the rows")
    with source.load(layout, distributed, purpose) as source_backend:
        backend = source_backend if distributed else collect_if_small(source_backend)
        summary = summarize_data(backend, layout.feature_names, layout.sequences, model_size)
        row_text = format_count(summary.row_count, "row")
        logger.info("loaded %s of %s", row_text, format_count(layout.width, "value"))
        _reject_empty_columns(summary, layout)
        yield summary if distributed else _deduplicate_if_faster(summary)


def collect_if_small(backend: Backend) -> Backend:
    """Return a backend with the same rows on the driver if they are few, else `backend`."""
    if backend.value_count > MAX_DRIVER_VALUES or isinstance(backend, MemoryBackend):
        return backend
    blocks = backend.aggregate(_collect_block).blocks
    return MemoryBackend.from_block(concatenate_blocks(blocks).sort_by_missing_pattern())


@dataclass(frozen=True)
class _BlockList:
    blocks: list[Block]

    def __add__(self, other: _BlockList) -> _BlockList:
        return _BlockList(self.blocks + other.blocks)


def _collect_block(block: Block) -> _BlockList:
    return _BlockList([block])


def _reject_empty_columns(summary: DataSummary, layout: Layout) -> None:
    if summary.row_count in summary.missing_counts:
        index = summary.missing_counts.index(summary.row_count)
        raise build_no_values_error(layout.feature_names[index])


def _deduplicate_if_faster(summary: DataSummary) -> DataSummary:
    """Return the summary with a backend of the distinct units, if passes over that are faster."""
    if summary.sample.is_complete:
        return replace(summary, backend=MemoryBackend.from_block(summary.sample.rows))
    backend = summary.backend
    distinct_fraction = summary.distinct_count / summary.unit_count
    fits_on_driver = (
        isinstance(backend, MemoryBackend)
        or distinct_fraction * backend.value_count <= MAX_DRIVER_VALUES
    )
    if distinct_fraction >= _MAX_DISTINCT_FRACTION or not fits_on_driver:
        return summary
    units = collect_distinct_units(backend, summary.unit_count, summary.distinct_count)
    return replace(summary, backend=MemoryBackend.from_block(units))
