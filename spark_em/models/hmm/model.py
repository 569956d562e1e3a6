"""The hidden Markov model, by Baum-Welch: a mixture whose component follows a Markov chain.

Parameters: `initial` (k,), `transition` (k, k), and the family's.
Statistics: `initial_counts`, the expected number of sequences that start in each state;
`transition_counts`, the expected number of each transition; and the family's.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Mask
from spark_em.core.constraints import Real
from spark_em.core.errors import SettingError
from spark_em.core.fields import Field
from spark_em.core.model import ModelSettings
from spark_em.core.schema import ColumnUsage, Schema
from spark_em.core.sequence_model import (
    validate_sequence_columns,
)
from spark_em.core.sequences import SequenceSpec
from spark_em.core.settings import (
    FrozenArray,
    assign_setting,
    declare_setting,
    freeze_array,
    to_float_array,
    validate_integer,
)
from spark_em.families.catalogue import FAMILY_HELP, FamilySpec, build_family, parse_families
from spark_em.models.hmm.bound import BoundHiddenMarkov
from spark_em.models.hmm.topology import Topology

#: A step costs k² operations, and k³ in the first stage of a pass over split sequences.
MAX_STATES = 256
_TOPOLOGIES = ("all", "left-to-right")


@dataclass(frozen=True)
class HiddenMarkov(ModelSettings):
    """A hidden Markov model of one or many sequences, with any family as its emissions.

    Parameters: `initial` (k,), `transition` (k, k) from row to column, and the family's.

    Args:
        family: Such as `em.Gaussian("x")`, or a list of families, as for `em.Mixture`.
        states: The number of hidden states.
        sequence: The column of sequence ids. By default all rows form one sequence.
        order: The column of times, of which only the order matters. For data in memory, the
            default is the order of the rows.
        allowed: "all", "left-to-right", or a (k, k) matrix that is 0 for a forbidden transition.
        initial_prior, transition_prior: Dirichlet concentrations, 1 or more: a number or an array.
    """

    kind: ClassVar[str] = "hidden-markov"
    outputs: ClassVar[tuple[str, ...]] = ("prediction", "probability", "log_density")

    family: FamilySpec = declare_setting(FAMILY_HELP, nargs="+")
    states: int = declare_setting("the number of hidden states", type=int)
    sequence: str | None = declare_setting(
        "the column of sequence ids (default: one sequence)", None
    )
    order: str | None = declare_setting("the column of times", None)
    allowed: str | ArrayLike = declare_setting(
        "the transitions that are possible", "all", choices=_TOPOLOGIES
    )
    initial_prior: ArrayLike = declare_setting(
        "the Dirichlet concentration of the first state (default: 1, no prior)", 1.0, type=float
    )
    transition_prior: ArrayLike = declare_setting(
        "the Dirichlet concentration of the transitions (default: 1, no prior)", 1.0, type=float
    )

    def __post_init__(self) -> None:
        assign_setting(self, "family", parse_families(self.family))
        k = validate_integer("states", self.states, maximum=MAX_STATES)
        assign_setting(self, "states", k)
        validate_sequence_columns(self.sequence, self.order)
        assign_setting(self, "allowed", _validate_allowed(self.allowed, k))
        for name, shape in (("initial_prior", (k,)), ("transition_prior", (k, k))):
            assign_setting(self, name, _validate_concentrations(name, getattr(self, name), shape))

    def build_transition_mask(self) -> Mask:
        """Return which transitions are allowed, (k, k)."""
        if not isinstance(self.allowed, str):
            return np.array(self.allowed, bool)
        all_transitions = np.ones((self.states, self.states), bool)
        return np.triu(all_transitions) if self.allowed == "left-to-right" else all_transitions

    def describe_columns(self) -> ColumnUsage:
        is_stationary = (
            self.states == 1 or Topology(self.build_transition_mask()).stage_order is None
        )
        sequences = SequenceSpec(self.sequence, self.order, is_stationary=is_stationary)
        return build_family(self.family).describe_columns().with_sequences(sequences)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        return build_family(self.family).select_fields(schema)

    def bind(self, fields: tuple[Field, ...]) -> BoundHiddenMarkov:
        return BoundHiddenMarkov(self, build_family(self.family).bind(fields))


def _validate_allowed(allowed: str | ArrayLike, state_count: int) -> str | FrozenArray:
    if isinstance(allowed, str) and allowed in _TOPOLOGIES:
        return allowed
    name = f"allowed, unless it is {' or '.join(_TOPOLOGIES)},"
    is_allowed = Real((state_count, state_count)).validate_value(name, allowed) != 0
    has_transition = is_allowed.any(axis=1)
    if not has_transition.all():
        raise SettingError(
            "allowed must leave each state a transition, if only to itself; "
            f"row {has_transition.argmin()} has none"
        )
    return freeze_array(is_allowed)


def _validate_concentrations(name: str, value: object, shape: tuple[int, ...]) -> FrozenArray:
    concentrations = to_float_array(name, value)
    Real(shape if concentrations.ndim else ()).validate_value(name, concentrations)
    if concentrations.min() < 1:
        raise SettingError(
            f"{name} must be 1 or more, or the posterior has no mode; got {concentrations.min():g}"
        )
    return freeze_array(concentrations)
