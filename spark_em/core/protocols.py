"""Runtime checks of capability protocols that are cheap enough for every pass."""

import weakref
from typing import TYPE_CHECKING, Protocol, get_protocol_members, is_protocol

if TYPE_CHECKING:
    from abc import ABCMeta as _ProtocolMeta
else:
    _ProtocolMeta = type(Protocol)


class CapabilityMeta(_ProtocolMeta):
    """The metaclass of a protocol whose `isinstance` result is cached for each class.

    The standard check inspects the instance every time, which takes as long as a small E step.
    An instance that holds a member of the protocol as its own attribute is still inspected.
    """

    def __init__(cls, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        cls._results_by_class = weakref.WeakKeyDictionary[type, bool]()
        cls._member_names = get_protocol_members(cls) if is_protocol(cls) else frozenset()

    def __instancecheck__(cls, instance: object) -> bool:
        if not cls._member_names.isdisjoint(getattr(instance, "__dict__", ())):
            return super().__instancecheck__(instance)
        result = cls._results_by_class.get(type(instance))
        if result is None:
            result = super().__instancecheck__(instance)
            cls._results_by_class[type(instance)] = result
        return result
