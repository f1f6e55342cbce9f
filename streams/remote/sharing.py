"""Pickling the main script's globals so that they share in a worker what they share in the parent.

pickle keeps one object that is held twice. It would part a view of an array from that array, and an
object from its `__dict__`.
"""

import functools
import weakref
from types import GetSetDescriptorType
from typing import TYPE_CHECKING, Any

from millstream.streams.remote.namespace import adopt, apart
from millstream.streams.remote.script import ScriptPickler

if TYPE_CHECKING:
    from millstream.streams.remote.arrays import HostArray

_HUGE = 64 << 20  # Bytes.

# The huge arrays met so far, by their ids. The first meeting decides, so that all globals agree.
_whole: "weakref.WeakValueDictionary[int, HostArray]" = weakref.WeakValueDictionary()
_apart: "weakref.WeakValueDictionary[int, HostArray]" = weakref.WeakValueDictionary()


class GlobalsPickler(ScriptPickler):
    has_met_frame = True  # Another global may have one, in another pickle.

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and _is_usual(type(value)):  # type: ignore[arg-type]
            make, args, state, *items = value.__reduce_ex__(5)
            if state is None or state is vars(value):
                return make, args, vars(value), *items, adopt
        return reduced

    def reduce_array(self, array: "HostArray") -> Any:
        from millstream.streams.remote import arrays

        owner = arrays.owner_of(array)
        if _goes_apart(array, owner):
            reduced = super().reduce_array(array)
            whole: Any = array.__reduce__() if reduced is NotImplemented else reduced
            return apart, whole
        return super().reduce_array(array) if owner is array else arrays.reduce_view(array, owner)


def _goes_apart(array: "HostArray", owner: "HostArray") -> bool:
    """A huge array is not worth sending for the sake of a small slice."""
    if owner.nbytes < _HUGE or id(owner) in _whole:
        return False
    if id(owner) in _apart or array.nbytes * 4 < owner.nbytes:
        _apart[id(owner)] = owner
        return True
    _whole[id(owner)] = owner
    return False


@functools.lru_cache(maxsize=256)
def _is_usual(kind: type) -> bool:
    """Whether its instances have a plain `__dict__`, and leave their pickling to `object`."""
    hooks = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
    if any(getattr(kind, name, None) is not getattr(object, name, None) for name in hooks):
        return False
    spaces = map(vars, kind.__mro__)
    found = next((space["__dict__"] for space in spaces if "__dict__" in space), None)
    is_special = kind.__module__ == "builtins" or type in kind.__mro__
    is_registered = kind in ScriptPickler.dispatch_table
    return type(found) is GetSetDescriptorType and not (is_special or is_registered)
