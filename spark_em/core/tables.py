"""The tables of a summary."""

from collections.abc import Sequence
from dataclasses import dataclass

from spark_em.core.arrays import Array


@dataclass(frozen=True)
class Table:
    """Text and HTML summaries show only the first `max_displayed_rows` rows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    max_displayed_rows: int | None = None

    def truncate_rows(self) -> Table:
        limit = self.max_displayed_rows
        if limit is None or len(self.rows) <= limit:
            return self
        title = f"{self.title}, the first {limit} of {len(self.rows):,}"
        return Table(title, self.header, self.rows[:limit])


def build_component_table(title: str, row_names: Sequence[str], values: Array) -> Table:
    """Return `values` (k, len(row_names)) as a table with a column for each component."""
    header = ["", *map(str, range(len(values)))]
    rows = zip(row_names, values.reshape(len(values), -1).T, strict=True)
    return Table(title, header, [(name, *row) for name, row in rows])
