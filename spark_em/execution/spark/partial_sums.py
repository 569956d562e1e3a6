"""Sums over partitions that keep their order of addition when some block files are lost."""

import functools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from spark_em.core.aggregation import Addable

#: Checksums add modulo this, like the unsigned 64-bit integers from which they come.
CHECKSUM_MODULUS = 2**64


@dataclass(frozen=True)
class _Placeholder:
    """Stands for the result of a partition whose file was not found."""

    partition: int


@dataclass(frozen=True)
class _DeferredSum[Result: Addable]:
    """Terms that include a placeholder. Adding them now would change the rounding errors."""

    terms: tuple[_Term[Result] | _Placeholder, ...]


#: None is the sum over no blocks.
type _Term[Result: Addable] = Result | _DeferredSum[Result] | None


def _add_terms[Result: Addable](first: _Term[Result], second: _Term[Result]) -> _Term[Result]:
    if first is None:
        return second
    if second is None:
        return first
    if isinstance(first, _DeferredSum):
        return _DeferredSum((*first.terms, second))
    if isinstance(second, _DeferredSum):
        return _DeferredSum((first, second))
    return first + second


def _resolve_term[Result: Addable](
    term: _Term[Result] | _Placeholder, recomputed: dict[int, _Term[Result]]
) -> _Term[Result]:
    """Evaluate `term`, popping the value of each of its placeholders from `recomputed`."""
    if isinstance(term, _Placeholder):
        return recomputed.pop(term.partition, None)
    if isinstance(term, _DeferredSum):
        values = (_resolve_term(inner, recomputed) for inner in term.terms)
        return functools.reduce(_add_terms, values)
    return term


@dataclass(frozen=True)
class PartialSum[Result: Addable]:
    """A task's sum over some partitions.

    Attributes:
        checksum: The checksum of the rows that were read.
        lost_partitions: The partitions whose files were not found.
        locations: The scratch spaces that held the files that were read.
    """

    value: _Term[Result] = None
    checksum: int = 0
    lost_partitions: list[int] = field(default_factory=list)
    locations: frozenset[str] = frozenset()

    @classmethod
    def from_lost_partition(cls, partition: int, preserves_order: bool) -> PartialSum[Result]:
        """Record a missing file. With `preserves_order`, later terms are kept but not added."""
        if not preserves_order:
            return cls(lost_partitions=[partition])
        return cls(_DeferredSum((_Placeholder(partition),)), lost_partitions=[partition])

    def __add__(self, other: PartialSum[Result]) -> PartialSum[Result]:
        return PartialSum(
            _add_terms(self.value, other.value),
            (self.checksum + other.checksum) % CHECKSUM_MODULUS,
            self.lost_partitions + other.lost_partitions,
            self.locations | other.locations,
        )

    def with_recomputed(self, sums: Mapping[int, PartialSum[Result]]) -> PartialSum[Result]:
        """Add the `sums` of the lost partitions: at their placeholders, or else at the end."""
        values = {partition: partial.value for partition, partial in sums.items()}
        total = replace(self, value=_resolve_term(self.value, values), lost_partitions=[])
        for partition in sorted(sums):
            total += replace(sums[partition], value=values.get(partition))
        return total

    def get_result(self) -> Result:
        """Return the value of a sum over at least one block, with no partition lost."""
        assert self.value is not None
        assert not isinstance(self.value, _DeferredSum)
        return self.value


def sum_by_index[Result: Addable](
    indexed_sums: Iterable[tuple[int, PartialSum[Result]]],
) -> PartialSum[Result]:
    """Add partial sums in the order of their partition indices."""
    total: PartialSum[Result] = PartialSum()
    for _, partial in sorted(indexed_sums, key=operator.itemgetter(0)):
        total += partial
    return total
