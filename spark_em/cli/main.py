"""The command's entry point."""

import contextlib
import io
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from spark_em.cli.arguments import build_parser
from spark_em.cli.exit_codes import get_exit_code
from spark_em.cli.job_file import read_job_arguments
from spark_em.cli.progress import show_progress
from spark_em.core.errors import SparkEmError

# This imports pyspark, which `--help` and a usage error do not need.
lazy from spark_em.cli.runner import run_command


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default that of the process, and return the exit code."""
    try:
        options = _parse_options(argv)
        with show_progress(options.quiet), _treat_sigterm_as_interrupt():
            result = run_command(options)
    except (SparkEmError, KeyboardInterrupt) as error:
        print(f"spark-em: {str(error) or 'interrupted'}", file=sys.stderr)
        return get_exit_code(error).value
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A scheduler's locale may be ASCII.
    print(result.text)
    if result.warning is not None:
        print(f"spark-em: {result.warning}", file=sys.stderr)
    return result.exit_code.value


def _parse_options(argv: Sequence[str] | None) -> Namespace:
    """Parse `argv`, and replace the command `run` by the command in its job file."""
    parser = build_parser()
    options = parser.parse_args(argv)
    if options.command != "run":
        return options
    arguments = [*read_job_arguments(options.job, parser), *options.overrides]
    return parser.parse_args(arguments, Namespace(job=options.job))


@contextlib.contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, so that a job stopped by a scheduler cleans up."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
