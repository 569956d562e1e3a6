"""`em.Updater`: a fit that follows a stream."""

import logging
from collections.abc import Sized
from dataclasses import replace

from spark_em.api.fitting import warn_if_unconverged
from spark_em.api.result import Fit
from spark_em.data.table_types import UserTable
from spark_em.persistence.models import MODEL_FORMAT, read_model
from spark_em.persistence.stores import Location, open_store

logger = logging.getLogger("spark_em")


class Updater:
    """A callback for `foreachBatch` that updates a fit with each batch and saves it to `path`.

    If `path` already holds a model, that one is continued instead of `fit`. A batch that Spark
    replays after a failure is not counted twice.

    Args:
        keep, like: As for `Fit.update`.
    """

    def __init__(
        self, fit: Fit, path: Location, *, keep: float = 1.0, like: UserTable | None = None
    ) -> None:
        self._initial_record = fit.record
        self._path = path
        self._keep = keep
        self._template = fit.typical_rows(like)

    @property
    def fit(self) -> Fit:
        """The latest fit."""
        store = open_store(self._path)
        record = self._initial_record
        if MODEL_FORMAT.list_files(store):
            record = read_model(store, type(record.settings))
        return Fit(record, sample=self._template)

    def __call__(self, rows: UserTable, batch: int) -> None:
        is_empty_table = isinstance(rows, Sized) and not len(rows)
        is_empty = rows.isEmpty() if hasattr(rows, "isEmpty") else is_empty_table
        if is_empty:
            return
        previous = self.fit
        updated = previous.update(rows, keep=self._keep).record
        previous_data = previous.record.data
        if previous_data.batch_id == batch and previous_data.checksum == updated.data.checksum:
            logger.info("batch %d is already in the model", batch)
            return
        updated = replace(updated, data=replace(updated.data, batch_id=batch))
        warn_if_unconverged(Fit(updated)).save(self._path)
