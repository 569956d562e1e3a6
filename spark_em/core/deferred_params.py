"""Parameters with one field that is too large to compute unless it is read."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from spark_em.core.arrays import Array
from spark_em.core.records import Params


class DeferredParams(Params):
    """`stored`, with `expand(stored[name])` in place of the field `name`.

    Reading another field by its name does not call `expand`. Anything else calls it, once.
    """

    __slots__ = ("_expand", "_name", "_stored")
    _stored: Params
    _name: str
    _expand: Callable[[Array], Array]

    def __init__(self, stored: Params, name: str, expand: Callable[[Array], Array]) -> None:
        super().__init__()
        object.__setattr__(self, "_stored", stored)
        object.__setattr__(self, "_name", name)
        object.__setattr__(self, "_expand", expand)

    @property
    def _expanded(self) -> Params:
        if self._name not in self._cache:
            value = self._expand(self._stored[self._name])
            self._cache[self._name] = self._stored.replace(**{self._name: value})
        return self._cache[self._name]

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """The fields, which every inherited method reads from here."""
        return self._expanded.__dict__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._expanded if name == self._name else self._stored, name)

    def __getitem__(self, name: str) -> Any:
        return (self._expanded if name == self._name else self._stored)[name]

    def __reduce__(self) -> Any:
        return self._expanded.__reduce__()

    def replace(self, **changes: ArrayLike) -> Any:
        return self._expanded.replace(**changes)
