"""The schema of a user's table, from which a model selects its fields."""

from collections.abc import Sequence
from dataclasses import dataclass

from spark_em.core.errors import DataError
from spark_em.core.fields import Category, Groups, Numeric, Sparse, Words
from spark_em.core.level_matching import sort_levels
from spark_em.core.messages import format_names
from spark_em.core.schema import Schema
from spark_em.data.source import (
    Source,
    build_no_rows_error,
    build_no_values_error,
    build_not_categorical_error,
)

#: Each level is a parameter of each component. A column with more is probably an id.
MAX_LEVELS = 100_000
#: Group ids and words are held as strings on the driver, and are sent to every task.
MAX_GROUPS = 5_000_000
#: Shorter vectors of counts are dense: indices would cost more than skipping zeros saves.
_MAX_DENSE_LENGTH = 32
_EXAMPLE_LEVEL_COUNT = 3


@dataclass
class _SparseSlot:
    """A block has one set of entries, so one column at most is sparse: the first that asks."""

    column: str | None = None

    def try_acquire(self, name: str) -> bool:
        if self.column is None:
            self.column = name
        return self.column == name


class TableSchema(Schema):
    """Describes the columns of a `Source`. Each column's levels are read only once.

    The copies that `with_names` makes share the levels and the choice of sparse column.
    """

    def __init__(self, source: Source, names: Sequence[str], allows_sparse: bool) -> None:
        """`allows_sparse` is false for sequences, whose steps are the entries of their blocks."""
        self.names = names
        self._source = source
        self._allows_sparse = allows_sparse
        self._sparse_slot = _SparseSlot()
        self._levels: dict[tuple[str, bool], tuple[str, ...]] = {}

    def is_numeric(self, name: str) -> bool:
        return self._source.has_scalars(name) or self._source.has_vectors(name)

    def is_time(self, name: str) -> bool:
        return self._source.has_times(name)

    def describe_numeric(self, name: str) -> Numeric:
        return self._source.describe_numeric(name)

    def describe_counts(self, name: str) -> Numeric | Sparse:
        field = self.describe_numeric(name)
        is_long = field.width > _MAX_DENSE_LENGTH
        if is_long and self._allows_sparse and self._sparse_slot.try_acquire(name):
            return Sparse(name, field.width)
        return field

    def describe_categories(self, names: Sequence[str]) -> list[Category]:
        levels = self._get_levels(names, MAX_LEVELS)
        return list(map(self._describe_category, names, levels, strict=True))

    def _describe_category(self, name: str, levels: tuple[str, ...]) -> Category:
        value_type = self._source.get_value_type(name)
        if (order := self._source.get_declared_order(name)) is None:
            return Category(name, levels, value_type=value_type)
        levels = order.sort_levels(set(levels))
        return Category(name, levels, value_type=value_type, is_ordered=order.is_ordered)

    def describe_groups(self, names: Sequence[str]) -> list[Groups]:
        return [
            Groups(name, levels, value_type=self._source.get_value_type(name))
            for name, levels in zip(names, self._get_levels(names, MAX_GROUPS), strict=True)
        ]

    def describe_words(self, name: str) -> Words:
        [vocabulary] = self._get_levels([name], MAX_GROUPS, split_words=True)
        return Words(name, vocabulary)

    def _get_levels(
        self, names: Sequence[str], max_count: int, split_words: bool = False
    ) -> list[tuple[str, ...]]:
        """Return each column's sorted levels. Those that are not cached are read in one scan."""
        unread_names = [name for name in names if (name, split_words) not in self._levels]
        if unread_names:
            level_sets = self._source.read_levels(unread_names, max_count + 1, split_words)
            for name, levels in zip(unread_names, level_sets, strict=True):
                if not levels and self._source.is_empty():
                    raise build_no_rows_error()
                _validate_level_count(name, levels, max_count)
                self._levels[name, split_words] = sort_levels(levels)
        return [self._levels[name, split_words] for name in names]


@dataclass
class PlaceholderLevels:
    """Stands in for the levels of every column. `is_used` is whether a model asked for any."""

    is_used: bool = False

    def get_levels(self, count: int) -> tuple[str, ...]:
        self.is_used = True
        return tuple(map(str, range(count)))


class PlaceholderSchema(TableSchema):
    """Describes the columns of a `Source` without reading their levels."""

    def __init__(
        self,
        source: Source,
        names: Sequence[str],
        allows_sparse: bool,
        placeholders: PlaceholderLevels,
    ) -> None:
        super().__init__(source, names, allows_sparse)
        self._placeholders = placeholders

    def describe_categories(self, names: Sequence[str]) -> list[Category]:
        return [Category(name, self._get_placeholders(name, 2)) for name in names]

    def describe_groups(self, names: Sequence[str]) -> list[Groups]:
        # A pedigree rejects every id that it lacks, so there are none.
        return [Groups(name, self._get_placeholders(name, 0)) for name in names]

    def describe_words(self, name: str) -> Words:
        self._source.require_column(name)
        return Words(name, self._placeholders.get_levels(2))

    def _get_placeholders(self, name: str, count: int) -> tuple[str, ...]:
        if self._source.has_vectors(name):
            raise build_not_categorical_error(name)
        return self._placeholders.get_levels(count)


def _validate_level_count(name: str, levels: set[str], max_count: int) -> None:
    if not levels:
        raise build_no_values_error(name)
    if len(levels) > max_count:
        examples = format_names(sorted(levels)[:_EXAMPLE_LEVEL_COUNT])
        raise DataError(
            f'column "{name}" has more than {max_count:,} different values, such as {examples}; '
            "that is too many for categories"
        )
