"""A dict of columns, a dict that is one row, or a list of such rows, as a source."""

from collections.abc import Collection, Mapping, Sequence, Sized
from typing import TypeIs

import pyarrow as pa

from spark_em.core.errors import DataError
from spark_em.core.layout import Layout
from spark_em.data.column_conversion import convert_column
from spark_em.data.local_source import ArrowColumn, LocalSource
from spark_em.data.source import Columns, RowFunction
from spark_em.data.table_types import Record


class DictSource(LocalSource):
    """A dict of columns or, if any of its values is a single value, one row."""

    def __init__(self, content: Record) -> None:
        self._content = content
        columns = {str(key): value for key, value in content.items() if _is_column(value)}
        self._is_row = len(columns) < len(content)
        self._values = (
            {str(key): [value] for key, value in content.items()} if self._is_row else columns
        )
        lengths = {name: len(values) for name, values in self._values.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"the dict's columns must have the same length; got {lengths}")
        super().__init__(max(lengths.values(), default=0))

    @property
    def names(self) -> Sequence[str]:
        return list(self._values)

    def _convert_column(self, name: str) -> ArrowColumn:
        return convert_column(self._values[name], name)

    def _to_user_type(self, table: pa.Table) -> Record:
        return table.to_pydict()

    def _append_columns(self, columns: pa.Table) -> Record:
        return {
            **self._content,
            **(columns.to_pylist()[0] if self._is_row else columns.to_pydict()),
        }

    def with_columns(self, layout: Layout, function: RowFunction, template: Columns) -> Record:
        results = self.compute_columns(layout, function, template)
        if self._is_row:
            return {**self._content, **_to_records(results)[0]}
        return {**self._content, **results}


class RecordSource(LocalSource):
    """A list of dicts, one for each row. A key that a row lacks is null."""

    def __init__(self, records: Sequence[object]) -> None:
        super().__init__(len(records))
        self._records: list[Record] = []
        for index, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise DataError(f"row 0 is a dict, but row {index} is {record!r:.60}")
            self._records.append(record)
        self._keys = {str(key): key for record in self._records for key in record}

    @property
    def names(self) -> Sequence[str]:
        return list(self._keys)

    def _convert_column(self, name: str) -> ArrowColumn:
        return convert_column([record.get(self._keys[name]) for record in self._records], name)

    def _to_user_type(self, table: pa.Table) -> list[Record]:
        return table.to_pylist()

    def _append_columns(self, columns: pa.Table) -> list[Record]:
        return self._merge_records(columns.to_pylist())

    def with_columns(
        self, layout: Layout, function: RowFunction, template: Columns
    ) -> list[Record]:
        return self._merge_records(_to_records(self.compute_columns(layout, function, template)))

    def _merge_records(self, results: Sequence[Record]) -> list[Record]:
        return [{**old, **new} for old, new in zip(self._records, results, strict=True)]


def _is_column(value: object) -> TypeIs[Collection[object]]:
    if isinstance(value, Mapping):
        raise DataError(f"a dict's values must be columns or single values; got {value!r:.60}")
    is_array = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0
    return is_array and not isinstance(value, str | bytes)


def _to_records(columns: Columns) -> list[Record]:
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
