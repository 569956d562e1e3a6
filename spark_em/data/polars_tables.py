"""A Polars DataFrame as a source. Its results are Polars DataFrames."""

from collections.abc import Sequence

import pyarrow as pa
lazy import polars as pl

from spark_em.core.layout import Layout
from spark_em.data.column_conversion import convert_column
from spark_em.data.local_source import ArrowColumn, LocalSource
from spark_em.data.results import to_arrow_column
from spark_em.data.source import Columns, RowFunction


class PolarsSource(LocalSource):
    def __init__(self, frame: pl.DataFrame) -> None:
        super().__init__(frame.height)
        self._frame = frame
        self._names = frame.columns

    @property
    def names(self) -> Sequence[str]:
        return self._names

    def _convert_column(self, name: str) -> ArrowColumn:
        return convert_column(self._frame.get_column(name), name)

    def _to_user_type(self, table: pa.Table) -> pl.DataFrame:
        return pl.DataFrame(table)

    def _append_columns(self, columns: pa.Table) -> pl.DataFrame:
        return self._frame.with_columns(pl.DataFrame(columns).get_columns())

    def with_columns(
        self, layout: Layout, function: RowFunction, template: Columns
    ) -> pl.DataFrame:
        results = self.compute_columns(layout, function, template)
        columns = {name: to_arrow_column(values) for name, values in results.items()}
        return self._append_columns(pa.table(columns))
