"""Parameters and statistics: immutable sets of named float64 arrays."""

from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array


class Record(Mapping[str, Any]):
    """Fields are read as attributes or by name. A single number is a NumPy scalar."""

    __slots__ = ("__dict__", "_cache")
    _cache: dict[object, Any]

    def __init__(self, **fields: ArrayLike) -> None:
        object.__setattr__(self, "_cache", {})
        for name, value in fields.items():
            array = np.asarray(value, np.float64, order="C")
            array.setflags(write=False)
            self.__dict__[name] = array if array.ndim else array[()]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"no field {name!r}; the fields are {', '.join(self.__dict__)}")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} cannot be changed; use replace()")

    def __getitem__(self, name: str) -> Any:
        return self.__dict__[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    # The inherited views would look up each field again, in Python.

    def items(self) -> ItemsView[str, Any]:
        return self.__dict__.items()

    def values(self) -> ValuesView[Any]:
        return self.__dict__.values()

    def __len__(self) -> int:
        return len(self.__dict__)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record) or set(self) != set(other):
            return False
        return all(np.array_equal(self[name], other[name], equal_nan=True) for name in self)

    def __reduce__(self) -> tuple[type[Self], tuple[()], dict[str, ArrayLike]]:
        return type(self), (), self.__dict__

    def __setstate__(self, fields: dict[str, ArrayLike]) -> None:
        Record.__init__(self, **fields)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.items())
        return f"{type(self).__name__}({fields})"

    def replace(self, **changes: ArrayLike) -> Self:
        if not changes:
            return self
        record = type(self)(**changes)
        # The other fields are already read-only arrays, and need no conversion.
        object.__setattr__(record, "__dict__", self.__dict__ | record.__dict__)
        return record


class Params(Record):
    """A model's parameters: read-only arrays, accessed as attributes or by name."""

    def get_cached[Value](self, compute: Callable[[Params], Value]) -> Value:
        """Return `compute(self)`, computed once for all blocks. `compute` is the cache key."""
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        return self._cache[compute]

    def flatten(self) -> Array:
        """Return all values as one vector, with the fields in alphabetical order."""
        fields = self.__dict__
        return np.concatenate([fields[name] for name in sorted(fields)], axis=None)

    def unflatten(self, vector: Array) -> Params:
        """Return parameters of the same shapes as these, with the values of `vector`."""
        fields = dict(self.__dict__)
        start = 0
        for name, value in sorted(self.__dict__.items()):
            fields[name] = vector[start : start + value.size].reshape(value.shape)
            start += value.size
        return Params(**fields)


class Statistics(Record):
    """The result of an E step on some rows. It has a `log_likelihood`, and adds field by field."""

    def __add__(self, other: Statistics) -> Statistics:
        return Statistics(**{name: value + other[name] for name, value in self.__dict__.items()})

    def __mul__(self, factor: float) -> Statistics:
        return Statistics(**{name: value * factor for name, value in self.__dict__.items()})
