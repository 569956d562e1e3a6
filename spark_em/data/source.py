"""The contract of a user's table, and of the functions that are applied to its rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Protocol, Self

import pyarrow as pa
from numpy.typing import NDArray

from spark_em.core.arrays import Integers
from spark_em.core.blocks import Block
from spark_em.core.errors import DataError
from spark_em.core.fields import Numeric
from spark_em.core.layout import Layout
from spark_em.core.messages import format_names
from spark_em.core.values import ValueType, get_value_type
from spark_em.data.declared_orders import DeclaredOrder
from spark_em.data.keyed import KeyedFunction, LevelReader
from spark_em.data.table_types import UserTable
from spark_em.execution.backend import Backend

#: A user's table, wrapped or not.
type TableInput = UserTable | Source
#: Result columns by name, each of shape (n,) or (n, m).
type Columns = Mapping[str, NDArray]


class SegmentLinking(Protocol):
    def link_segments(self, backend: Backend) -> Self:
        """Return a copy with the boundary messages of the split sequences in `backend`."""


class RowFunction(SegmentLinking, Protocol):
    @property
    def is_random(self) -> bool:
        """Whether a row's results depend on its position, and so must be computed only once."""

    def count_classes(self, layout: Layout) -> Mapping[str, int]:
        """Return the number of classes of each result that is the index of a class."""

    def __call__(self, block: Block) -> Columns:
        """Return new columns for the block's rows or, for sequences, its steps."""


class ForecastFunction(SegmentLinking, Protocol):
    def __call__(self, block: Block) -> tuple[Integers, Columns]:
        """Return new rows: the index of the block's row that each continues, and their columns."""


class Source(ABC):
    """A user's table. Methods that return a table return one of the user's type."""

    #: False for an array, whose columns are matched by position.
    has_column_names: ClassVar[bool] = True
    #: Whether the rows are in this process.
    is_local: ClassVar[bool]

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The names of the columns."""

    @abstractmethod
    def is_empty(self) -> bool:
        """Return whether the table has no rows. On Spark this runs a job."""

    @abstractmethod
    def has_scalars(self, name: str) -> bool:
        """Return whether a column's type is a single number or a boolean. This reads no rows."""

    @abstractmethod
    def has_times(self, name: str) -> bool:
        """Return whether a column's type is a date, a timestamp or a duration."""

    @abstractmethod
    def has_vectors(self, name: str) -> bool:
        """Return whether a column's type is an array or a vector of numbers. This reads no rows."""

    @abstractmethod
    def get_arrow_type(self, name: str) -> pa.DataType:
        """Return the type in which a column's values are encoded. This reads no rows."""

    def get_value_type(self, name: str) -> ValueType:
        """Return the type by which a column's values are compared."""
        return get_value_type(self.get_arrow_type(name))

    def get_declared_order(self, name: str) -> DeclaredOrder | None:
        """Return the order that a categorical column declares for its levels, if it does."""
        return None

    @abstractmethod
    def describe_numeric(self, name: str) -> Numeric:
        """Describe a column of numbers, arrays or vectors, or raise a DataError."""

    @abstractmethod
    def get_first_value(self, name: str) -> object:
        """Return a column's first value that is not null, or None."""

    @abstractmethod
    def read_distinct_values(self, name: str, max_count: int) -> pa.Array:
        """Return up to `max_count` of a column's distinct values, without null."""

    @abstractmethod
    def read_levels(
        self, names: Sequence[str], max_count: int, split_words: bool = False
    ) -> list[set[str]]:
        """Return each column's distinct values as text or, with `split_words`, its vocabulary.

        A set may be incomplete if it has `max_count` elements or more.
        """

    @abstractmethod
    def load(
        self, layout: Layout, keep_partitions: bool, purpose: str
    ) -> AbstractContextManager[Backend]:
        """Validate and encode all rows of non-zero weight. Exiting the context frees the blocks.

        Args:
            keep_partitions: False to let a local Spark master coalesce the partitions.
            purpose: Describes the jobs in the Spark UI.
        """

    @abstractmethod
    def with_columns(self, layout: Layout, function: RowFunction, template: Columns) -> UserTable:
        """Return the table with the columns of `function` added or replaced.

        `template` is the result of `function` for no rows, which gives the names and types.
        """

    @abstractmethod
    def forecast(self, layout: Layout, function: ForecastFunction, template: Columns) -> UserTable:
        """Return a table of the rows that `function` gives, each with the id of its sequence."""

    @abstractmethod
    def aggregate_by_key(
        self,
        keys: Sequence[str],
        columns: Sequence[str],
        function: KeyedFunction,
        schema: pa.Schema,
    ) -> UserTable:
        """Return the rows that `function` yields: the `keys`, followed by the columns of `schema`.

        `function` receives the `keys` and `columns`, grouped by key.
        """

    @abstractmethod
    def transform_by_key(
        self,
        models: Source,
        keys: Sequence[str],
        columns: Sequence[str],
        function: KeyedFunction,
        schema: pa.Schema,
        level_readers: Mapping[str, LevelReader],
    ) -> UserTable:
        """Return the table with the columns of `schema`, which `function` appends to its input.

        `function` receives at least the `keys` and `columns`, grouped by key. A key's rows are
        preceded by one row for each of its `models`, in `keyed.MODEL_COLUMN`. It must drop those
        rows, that column and the columns of `keyed.list_match_columns`.

        `level_readers` has the columns of categories and ids. If one has a collation, `function`
        receives, and must drop, the model's spellings in `keyed.format_level_column`.
        """

    def pin_rows(self, names: Sequence[str], keep_partitions: bool) -> AbstractContextManager[None]:
        """Return a context in which the levels and the loads of `names` all have the same rows.

        Only a lazy table needs this. `keep_partitions` is as for `load`.
        """
        return nullcontext()

    def require_column(self, name: str) -> None:
        """Raise a DataError unless exactly one column has this name."""
        match_count = list(self.names).count(name)
        if match_count > 1:
            raise DataError(f'the data has {match_count} columns called "{name}"; rename them')
        if not match_count:
            raise DataError(f'the data has no column "{name}"; it has {format_names(self.names)}')

    def require_same_location(self, models: Source) -> None:
        """Raise a DataError unless this table and `models` are both local or both on Spark."""
        if models.is_local != self.is_local:
            raise DataError("the models and the data must both be on Spark, or both in memory")


def build_not_numeric_error(name: str, data_type: object, example: object) -> DataError:
    example_text = "" if example is None else f", such as {example!r:.60}"
    return DataError(
        f'column "{name}" holds {data_type}{example_text}, not numbers; '
        "cast it, or name the columns to use without it"
    )


def build_not_categorical_error(name: str) -> DataError:
    return DataError(f'column "{name}" holds arrays or vectors, not categories')


def build_no_values_error(name: str) -> DataError:
    return DataError(f'column "{name}" has no values: it is missing in every row; leave it out')


def build_no_rows_error(is_weighted: bool = False) -> DataError:
    if is_weighted:
        return DataError("the data has no rows of positive weight")
    return DataError("the data has no rows")
