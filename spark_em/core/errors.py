"""The exceptions and warnings that spark-em raises on purpose."""


class SparkEmError(Exception):
    """The base class of every error that spark-em raises on purpose."""


class DataError(SparkEmError, ValueError):
    """The data is invalid, or does not determine an estimate."""


class SettingError(SparkEmError, ValueError):
    """An option, an initial value or a fixed value is invalid."""


class ShapeError(SettingError):
    """An array of parameters has the wrong shape."""


class StorageError(SparkEmError, OSError):
    """A model or a table cannot be read from, or written to, the given location."""


class SetupError(SparkEmError, RuntimeError):
    """A required dependency is not installed."""


class ContractError(SparkEmError, AssertionError):
    """A model violates the contract that the engine relies on."""


class ConvergenceWarning(UserWarning):
    """A fit reached `max_passes` before it converged."""
