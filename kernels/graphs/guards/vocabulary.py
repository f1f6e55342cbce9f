"""Which attributes a function may use, going by all the code that it is known to reach."""

import functools
import types
from collections import Counter
from collections.abc import Iterable

import attrs

from millstream.kernels.graphs.guards import trust
from millstream.kernels.graphs.guards.code import Uses

_CLOCK_WORDS = {"now", "today"}  # Which NumPy reads as dates.
_SEARCHES = ("count", "index", "remove", "sort")  # Methods that compare a container's items.


@attrs.define(eq=False)
class Vocabulary:
    """It only grows. Where a method gives None for some names, that stands for all of them."""

    names: set[str] = attrs.field(factory=set)
    strings: set[str] = attrs.field(factory=set)  # Reflection may use any of these as a name.
    reflects: bool = False
    _formats: bool = False
    _compares: bool = False
    _made: set[type] = attrs.field(factory=set)  # The classes of which it may make objects.
    _makes_any: bool = False
    _objects: Counter[type] = attrs.field(factory=Counter)  # How many of each class it reaches.

    def add_code(self, uses: Uses) -> None:
        self.names |= uses.attributes
        self.strings |= uses.strings
        self.reflects |= uses.reflects
        self._formats |= uses.formats
        self._compares |= uses.compares or not uses.attributes.isdisjoint(_SEARCHES)
        self._makes_any |= "__class__" in uses.attributes

    def add_trusted(self, module: str, name: str) -> None:
        """A function or a class whose code is not looked into."""
        self.reflects |= trust.reflects(module, name)
        self._formats |= module == "builtins" and name in ("ascii", "format", "repr", "str")
        self._compares |= name in ("eq", "hash", "max", "min", "ne", "sorted")
        self._makes_any |= (module, name) == ("builtins", "type")

    def add_made(self, kind: type) -> None:
        self._made.update(kind.__mro__)

    def add_object(self, kind: type) -> None:
        self._objects[kind] += 1

    def spelled(self) -> set[str]:
        """The names that stand somewhere in the code, or in a string that it may reflect with."""
        return self.names | self.strings if self.reflects else self.names

    def may_use_any(self, names: set[str]) -> bool:
        return self.reflects or not names.isdisjoint(self.names)

    def may_read_clock(self) -> bool:
        return bool(self.strings & _CLOCK_WORDS and self.names & {"datetime64", "array", "asarray"})

    def attributes(self, also: Iterable[str] = ()) -> set[str] | None:
        return None if self.reflects else self.names.union(also) if also else self.names

    def fields(self, kind: type) -> set[str] | None:
        """The attributes that may be read from an object of this class."""
        if _has_trusted_code(kind):
            return None
        if issubclass(kind, types.SimpleNamespace) or any(map(_generated, kind.__mro__)):
            # Only one of its own class compares by its fields, as a dict's key does unasked.
            has_peer = self._objects[kind] > 1 or kind in self._made or self._makes_any
            is_key = kind.__hash__ not in (None, object.__hash__)  # type: ignore[comparison-overlap]
            if self._formats or (has_peer and (self._compares or is_key)):
                return None
        return self.attributes()

    def members(self, kind: type) -> set[str]:
        """The names in a class that may be used."""
        names = (self.names - trust.MAKING) | trust.OPERATORS
        if self._formats:
            names |= trust.SHOWING
        if self.reflects:
            names |= {name for name in vars(kind) if not name.startswith("__")}
        for base in kind.__mro__[1:-1]:
            if trust.is_transparent(base):  # Its own methods may call those that override them.
                names |= {name for name in vars(base) if not name.startswith("__")}
        makers = [name for name, each in vars(kind).items() if isinstance(each, classmethod)]
        if kind in self._made or self._makes_any or not names.isdisjoint(makers):
            names |= trust.MAKING
        return names - _generated(kind)


@functools.lru_cache(maxsize=256)
def _has_trusted_code(kind: type) -> bool:
    """Whether its objects have methods that are not looked into, and so may read any attribute."""
    return any(
        trust.is_transparent(base)
        and trust.module_of(base) not in ("abc", "typing", "argparse")
        and any(isinstance(each, types.FunctionType) for each in vars(base).values())
        for base in kind.__mro__
    )


@functools.lru_cache(maxsize=256)
def _generated(kind: type) -> frozenset[str]:
    """The methods that `dataclasses` or `attrs` has written for a class, which go by its fields."""
    if not (hasattr(kind, "__dataclass_fields__") or hasattr(kind, "__attrs_attrs__")):
        return frozenset()
    names = trust.COMPARING | trust.SHOWING | {"__setattr__", "__delattr__"}
    methods = {name: getattr(each := vars(kind).get(name), "__wrapped__", each) for name in names}
    return frozenset(
        name
        for name, method in methods.items()
        if not isinstance(method, types.FunctionType)
        or method.__code__.co_filename.startswith("<attrs")
        or "__create_fn__" in method.__code__.co_qualname
    )
