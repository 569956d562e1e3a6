"""Progress on standard error: one updating line on a terminal, and log lines elsewhere."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

logger = logging.getLogger("spark_em")


class _StatusLineHandler(logging.Handler):
    """Shows the latest message in the status line, and prints warnings above it."""

    def __init__(self, display: Progress) -> None:
        super().__init__()
        self._display = display
        self._task_id = display.add_task("")

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            self._display.console.print(record.getMessage(), markup=False)
        else:
            self._display.update(self._task_id, description=record.getMessage())


@contextlib.contextmanager
def show_progress(quiet: bool) -> Iterator[None]:
    """Show spark-em's log messages or, if `quiet`, only its warnings."""
    with contextlib.ExitStack() as stack:
        handler: logging.Handler
        if sys.stderr.isatty() and not quiet:
            handler = _StatusLineHandler(stack.enter_context(_create_display()))
        else:
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING if quiet else logging.INFO)
        stack.enter_context(_attach_handler(logger, handler))
        # On an interrupt, Py4J logs a traceback to the root logger.
        stack.enter_context(_attach_handler(logging.root, logging.NullHandler()))
        yield


def _create_display() -> Progress:
    return Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )


@contextlib.contextmanager
def _attach_handler(target: logging.Logger, handler: logging.Handler) -> Iterator[None]:
    target.addHandler(handler)
    try:
        yield
    finally:
        target.removeHandler(handler)
