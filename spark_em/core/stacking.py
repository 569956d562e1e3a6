"""Many runs of one model, evaluated together so that none of them costs a call from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.model import BoundModel
from spark_em.core.protocols import CapabilityMeta
from spark_em.core.records import Params
from spark_em.core.sample import Sample


@dataclass(frozen=True)
class Stack:
    """The parameters of `run_count` runs, concatenated along their first axis."""

    params: Params
    run_count: int

    def select_runs(self, indices: Integers | Sequence[int]) -> Stack:
        if not len(indices):
            return EMPTY_STACK
        selected = {
            name: value.reshape(self.run_count, -1).take(indices, 0).reshape(-1, *value.shape[1:])
            for name, value in self.params.items()
        }
        return Stack(Params(**selected), len(indices))

    def split_runs(self, max_run_count: int) -> list[Stack]:
        """Return as few stacks as possible, of nearly equal sizes."""
        if self.run_count <= max_run_count:
            return [self]
        part_count = -(-self.run_count // max_run_count)
        return list(map(self.select_runs, np.array_split(np.arange(self.run_count), part_count)))


EMPTY_STACK = Stack(Params(), 0)


def concatenate_stacks(stacks: Sequence[Stack]) -> Stack:
    stacks = [stack for stack in stacks if stack.run_count] or [EMPTY_STACK]
    if len(stacks) == 1:
        return stacks[0]
    fields = {
        name: np.concatenate([stack.params[name] for stack in stacks]) for name in stacks[0].params
    }
    return Stack(Params(**fields), sum(stack.run_count for stack in stacks))


class StackProgress(NamedTuple):
    """Runs after some steps.

    Attributes:
        objectives, spurious_gains: One of each for each run, at the parameters in `stack`.
        recent_gains: The total absolute change in each objective over the last two steps.
    """

    stack: Stack
    objectives: Array
    spurious_gains: Array
    recent_gains: Array


def concatenate_progress(parts: Sequence[StackProgress]) -> StackProgress:
    if len(parts) == 1:
        return parts[0]
    stacks, *arrays = zip(*parts, strict=True)
    return StackProgress(concatenate_stacks(stacks), *map(np.concatenate, arrays))


class Solution(NamedTuple):
    """Parameters of a model of the same columns, from which another model can derive starts."""

    model: BoundModel
    params: Params


class StackedModel(Protocol):
    """A model on one sample, whose runs are stacked."""

    @property
    def max_run_count(self) -> int:
        """The number of runs in a stack that fit in the processor's cache."""

    def create_starts(self, count: int, neighbors: Sequence[Solution]) -> Stack:
        """Return the next `count` starts, and one from each of `neighbors`.

        Earlier starts are more reliable, and later ones more varied. A neighbor may have another
        number of classes.
        """

    def mutate_solutions(self, parents: Sequence[Solution], count: int) -> Stack:
        """Return `count` random changes of `parents`, which are optima of this model."""

    def run_steps(self, stack: Stack, step_count: int) -> StackProgress:
        """Advance each run by `step_count` steps of EM, and remove any that fails numerically.

        Several threads may call this at once.
        """


@runtime_checkable
class Stacking(Protocol, metaclass=CapabilityMeta):
    def stack_runs(self, sample: Sample, rng: np.random.Generator) -> StackedModel | None:
        """Return the model for stacked runs on `sample`, or None if these settings allow none."""
