"""What a subcommand returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from spark_em.cli.exit_codes import ExitCode
from spark_em.core.settings import Json


@dataclass(frozen=True)
class CommandResult:
    """The result of a subcommand that saved its outputs.

    Attributes:
        text: What is printed on standard output.
        metrics: What is added to the `--metrics` file.
        warning: Why the saved result is unreliable, if it is.
    """

    text: str
    metrics: Mapping[str, Json] = field(default_factory=dict)
    warning: str | None = None

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.SUCCESS if self.warning is None else ExitCode.UNRELIABLE_RESULT
