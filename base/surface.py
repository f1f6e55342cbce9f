"""What `dir()`, `help()` and a notebook's completion show of a public class."""

from collections.abc import Iterable


class Public(type):
    """The metaclass of a class whose plain bases are for the rest of the library, not for programs.

    What it inherits from those is left out of the listing.
    """

    def __init__(cls, name: str, bases: tuple[type, ...], members: dict[str, object]) -> None:
        super().__init__(name, bases, members)
        cls.__dir__ = _dir_of_instance  # type: ignore[assignment, method-assign]

    def __dir__(cls) -> Iterable[str]:
        return _shown(super().__dir__(), cls)


def _dir_of_instance(instance: object) -> Iterable[str]:
    return _shown(object.__dir__(instance), type(instance))


def _shown(names: Iterable[str], kind: type) -> list[str]:
    inner = {name for each in kind.__mro__ if not isinstance(each, Public) for name in vars(each)}
    own = {name for each in kind.__mro__ if isinstance(each, Public) for name in vars(each)}
    return [name for name in names if name.startswith("_") or name in own or name not in inner]
