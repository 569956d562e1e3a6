"""The command's exit codes."""

from enum import IntEnum

from spark_em.core.errors import SetupError, SparkEmError


class ExitCode(IntEnum):
    SUCCESS = 0
    #: Spark or Java failed.
    FAILURE = 1
    INVALID_INPUT = 2
    #: The result was saved, but a fit did not converge or most keys have no model.
    UNRELIABLE_RESULT = 3
    #: The shell's code for SIGINT. SIGTERM gives it too.
    INTERRUPTED = 130


def get_exit_code(error: BaseException) -> ExitCode:
    if isinstance(error, KeyboardInterrupt):
        return ExitCode.INTERRUPTED
    if isinstance(error, SparkEmError) and not isinstance(error, SetupError):
        return ExitCode.INVALID_INPUT
    return ExitCode.FAILURE
