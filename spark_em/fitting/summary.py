"""What a fit needs to know about the data in advance: its size, its checksum and a sample.

The first read counts the rows, and sketches the distinct and the frequent ones. The second read
collects the sample.
"""

from dataclasses import dataclass, field

from spark_em.core.sample import Sample
from spark_em.core.sequences import SequenceSpec
from spark_em.execution.backend import Backend
from spark_em.fitting.passes import Evaluator
from spark_em.fitting.row_statistics import ROW_STATISTICS_BYTES, compute_row_statistics
from spark_em.fitting.sampling import SMALL_MODEL, ModelSize, draw_sample


@dataclass(frozen=True)
class DataSummary:
    """The result of `summarize_data`.

    Attributes:
        row_count, total_weight: The number and total weight of the table's rows.
        missing_counts: For each value of a row, the number of rows in which it is missing.
        labels: The labels that occur, in ascending order.
        unit_count: The number of rows, or of the sequences and segments that they form.
        distinct_count: An estimate of the number of distinct units.
        backend: Holds the rows.
    """

    row_count: int
    total_weight: float
    checksum: int
    missing_counts: list[int]
    labels: list[float]
    unit_count: int
    distinct_count: float
    has_split_sequences: bool
    sample: Sample = field(repr=False)
    backend: Backend = field(repr=False)

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.backend, self.has_split_sequences)


def summarize_data(
    backend: Backend,
    feature_names: list[str],
    sequences: SequenceSpec | None = None,
    model_size: ModelSize = SMALL_MODEL,
) -> DataSummary:
    """Summarize the rows, with a sample that suits a model of `model_size`."""
    statistics = backend.aggregate(compute_row_statistics, ROW_STATISTICS_BYTES)
    return DataSummary(
        row_count=statistics.row_count,
        total_weight=statistics.total_weight,
        checksum=statistics.checksum,
        missing_counts=statistics.count_missing_values(len(feature_names)),
        labels=sorted(statistics.label_counts),
        unit_count=statistics.unit_count,
        distinct_count=statistics.distinct_count,
        has_split_sequences=statistics.segment_count > 0,
        sample=draw_sample(backend, statistics, feature_names, sequences, model_size),
        backend=backend,
    )
