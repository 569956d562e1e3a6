"""The contract between a model and the engine.

A model passes through three types:

    ModelSettings --bind(fields)--> BoundModel --prepare(context)--> PreparedModel
    what the user wrote             scores and draws rows            runs E and M steps

`Model` is all three in one class. The optional protocols are in `capabilities`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from spark_em.core.aggregation import Aggregate
from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.constraints import Real
from spark_em.core.errors import SettingError
from spark_em.core.fields import Field
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import ColumnUsage, Schema, build_column_usage
from spark_em.core.validation import ValidationErrors

#: Enough rows to rank the local optima of a model with up to about a hundred parameters.
DEFAULT_SEARCH_ROW_COUNT = 4096
#: Conditioning on the observed values of a row makes it about this many times as expensive.
INCOMPLETE_ROW_COST = 3.0


@dataclass(frozen=True)
class FitContext:
    """The argument of `BoundModel.prepare`.

    Attributes:
        sample: The rows on the driver.
        aggregate: Sums a function of a block over all the data. Each call is a pass.
        fixed: The parameters that the engine holds at given values.
        is_supervised: Whether a labelled row must belong to the component that its label names.
        sample_size: The number of observations in all the data: see `compute_sample_size`.
        component_count: For a family, the number of components of the enclosing mixture.
    """

    sample: Sample
    aggregate: Aggregate
    fixed: Mapping[str, Array] = field(default_factory=dict)
    is_supervised: bool = False
    sample_size: float = math.inf
    component_count: int = 1


@dataclass(frozen=True)
class FitOptions:
    """How the engine should optimize a prepared model.

    Attributes:
        is_smooth: False if the likelihood is not differentiable everywhere. No gradient is then
            used, and standard errors come from the outer product of the rows' scores.
        needs_backtracking: Whether the M step is a Newton step, which may lower the objective.
        uses_multistart: False to go straight from the first start to the full data.
        is_multimodal: Whether there are many optima, separated by plateaus; runs get more steps.
        search_row_count: The number of rows on which starts are compared.
        state_count: The hidden states of a chain, which the search counts as it does components.
        extra_row_seconds: The cost of a row beyond what its parameters imply; see `budget`.
        incomplete_row_cost: The factor by which missing values slow the E step.
        step_cost: The time of an EM step, relative to a Gaussian mixture's of as many parameters.
        min_tolerance, max_tolerance: Bounds on the default stopping tolerance, in nats.
    """

    is_smooth: bool = True
    needs_backtracking: bool = False
    uses_multistart: bool = True
    is_multimodal: bool = False
    search_row_count: int = DEFAULT_SEARCH_ROW_COUNT
    state_count: int = 0
    extra_row_seconds: float = 0.0
    incomplete_row_cost: float = INCOMPLETE_ROW_COST
    step_cost: float = 1.0
    min_tolerance: float = 0.0
    max_tolerance: float = math.inf


class ModelSettings(ABC):
    """The base class of everything that `em.fit` accepts as a model: a frozen dataclass."""

    #: The name on the command line and in saved models. By default, the name of the class.
    kind: ClassVar[str]
    #: The columns that `score` can produce. `Fit.predict` returns the first.
    outputs: ClassVar[tuple[str, ...]] = ("log_density",)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" not in vars(cls):
            cls.kind = cls.__name__
        misplaced = sorted(PreparedModel.__abstractmethods__ & vars(cls).keys())
        if misplaced and not issubclass(cls, BoundModel):
            raise TypeError(
                f"{cls.__name__}.{misplaced[0]} would never be called, because its base class "
                "holds only settings; subclass em.Model instead"
            )

    def describe_columns(self) -> ColumnUsage:
        """Return the columns that the settings name. By default, the setting `columns`, or all."""
        return build_column_usage(getattr(self, "columns", None))

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        """Return the columns to read, with their types. By default all are numeric."""
        usage = self.describe_columns()
        ordering = usage.sequences.columns if usage.sequences else []
        names = [name for name in usage.exact_names or schema.names if name not in ordering]
        return tuple(map(schema.describe_numeric, names))

    @abstractmethod
    def bind(self, fields: tuple[Field, ...]) -> BoundModel:
        """Return the model for the `fields` that `select_fields` returned."""


class BoundModel(ABC):
    """A model that knows its columns. Given parameters, it scores and draws rows."""

    @abstractmethod
    def constraints(self, width: int) -> Mapping[str, Real]:
        """Return the parameters for rows of `width` values: a dict, or a `ParameterSpace`."""

    @abstractmethod
    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        """Return at least the requested `outputs`, each of shape (n,) or (n, m)."""

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        """Fill `rows.values` at random. Predictors, if the model has any, are already there."""
        raise SettingError(f"{type(self).__name__} does not draw rows")

    def check(self, block: Block, errors: ValidationErrors) -> None:  # noqa: B027
        """Record invalid values in `errors`. Every row is checked before it is fitted or scored."""

    @abstractmethod
    def prepare(self, context: FitContext) -> PreparedModel:
        """Return the model for one fit, or raise a DataError if the data has no estimate."""


class PreparedModel(BoundModel):
    """A model that knows what it needs of the data being fitted, such as variance floors."""

    @property
    def fit_options(self) -> FitOptions:
        return FitOptions()

    @abstractmethod
    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        """Yield starting points, the most reliable first.

        `initial_params` holds the values that the user gave; the engine substitutes them.
        """

    @abstractmethod
    def e_step(self, params: Params, block: Block) -> Statistics:
        """Return the block's expected statistics, with its `log_likelihood` under `params`."""

    @abstractmethod
    def m_step(self, stats: Statistics, params: Params) -> Params:
        """Return parameters at least as good as `params`, under which `stats` were computed."""

    def prepare(self, context: FitContext) -> PreparedModel:
        """Return itself, so that a bound model that needs nothing of the data can be this type."""
        return self


class ReducedModel(BoundModel):
    """A model whose rows are dependent, and whose `prepare` reduces them to sufficient statistics.

    Its E step runs on the driver and receives an empty block.
    """


class Model(ModelSettings, PreparedModel):
    """The base class for a model of your own: a frozen dataclass of settings.

    It turns a block of rows into statistics that add, and statistics into parameters. Define
    `constraints`, `starts`, `e_step`, `m_step` and `score`; optionally `draw`, `check` and the
    methods of any protocol in `spark_em.core.capabilities`, such as `gradient`.
    """

    def bind(self, fields: tuple[Field, ...]) -> BoundModel:
        return self
